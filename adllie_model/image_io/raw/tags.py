"""Reads the EXIF and DNG tags of a raw file, whichever container stores them. It does not need rawpy."""

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from adllie_model.image_io import exif
from adllie_model.image_io.decoded_image import add_path_to_errors

_Tag, _IFD = ExifTags.Base, ExifTags.IFD
_TIFF_SIGNATURES = {b"II": b"II*\0", b"MM": b"MM\0*"}
_JPEG_EXIF = re.compile(rb"\xff\xe1(..)Exif\0\0(?=II|MM)", re.DOTALL)
_JPEG_EXIF_CONTAINERS = (b"FUJIFILM", b"IIU\0", b"FOVb")  # RAF, RW2 and X3F have their full EXIF in the preview
RAW_PHOTOMETRICS = (32803, 34892)  # CFA and LinearRaw
_MAX_SUB_IFDS = 16
_SATURATED_ISO = 65535


@dataclasses.dataclass(frozen=True)
class RawTags:
    """Pillow's values by tag number. A missing or malformed directory is empty, and a missing value is None."""

    main: dict[int, Any]  # IFD0, with the tags of the SubIFD that has the sensor's values
    exif: dict[int, Any]
    gps: dict[int, Any]

    def get_numbers(self, tag: int) -> np.ndarray:
        """Return the values of a tag of `exif` or `main` as floats, or none if any is not a finite number."""
        value = self.exif.get(tag, self.main.get(tag, ()))
        with contextlib.suppress(TypeError, ValueError):
            numbers = np.array(list(value) if isinstance(value, tuple | bytes) else [value], np.float64)
            if np.isfinite(numbers).all():
                return numbers
        return np.empty(0)

    def get_text(self, tag: int) -> str | None:
        value = self.exif.get(tag, self.main.get(tag))
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        return (text.partition("\0")[0].strip() or None) if isinstance(text, str) else None

    @property
    def make(self) -> str | None:
        return self.get_text(_Tag.Make)

    @property
    def model(self) -> str | None:
        return self.get_text(_Tag.Model) or self.get_text(_Tag.UniqueCameraModel)

    @property
    def iso(self) -> int | None:
        """ISOSpeedRatings has 16 bits, so a higher speed is in one of the other tags."""
        tags = (_Tag.ISOSpeedRatings, _Tag.RecommendedExposureIndex, _Tag.StandardOutputSensitivity, _Tag.ISOSpeed)
        speeds = [int(speed) for tag in tags for speed in self.get_numbers(tag)[:1] if speed > 0]
        return min(speeds, key=lambda speed: speed == _SATURATED_ISO, default=None)

    @property
    def exposure_time(self) -> float | None:
        """In seconds."""
        return next(map(float, self.get_numbers(_Tag.ExposureTime)), None)

    @property
    def noise_profile(self) -> np.ndarray | None:
        """(1 or one per color plane, 2): S and O, where a level x in [0, 1] has a variance of S * x + O."""
        values = self.get_numbers(_Tag.NoiseProfile)
        return values.reshape(-1, 2) if values.size and values.size % 2 == 0 else None


def _parse_directory(tags: Image.Exif, group: int | None = None) -> dict[int, Any]:
    values = {}
    with contextlib.suppress(*exif.PARSE_ERRORS):
        directory = tags.get_ifd(group) if group else tags
        for tag in directory:
            with contextlib.suppress(*exif.PARSE_ERRORS):  # Pillow decodes a value on access
                values[tag] = directory[tag]
    return values


def parse_tiff_tags(block: bytes) -> RawTags:
    signature = _TIFF_SIGNATURES.get(block[:2], b"")
    block = block if block.startswith(signature) else signature + block[4:]  # ORF and RW2 have another magic number
    tags = exif.parse_tags(block)
    result = RawTags(*(_parse_directory(tags, group) for group in (None, _IFD.Exif, _IFD.GPSInfo)))
    for offset in result.get_numbers(_Tag.SubIFDs)[:_MAX_SUB_IFDS]:
        sub_ifd = Image.Exif()
        sub_ifd.endian = tags.endian
        with contextlib.suppress(*exif.PARSE_ERRORS):
            sub_ifd.load_from_fp(tags.fp, int(offset))
        values = _parse_directory(sub_ifd)
        if values.get(_Tag.PhotometricInterpretation) in RAW_PHOTOMETRICS and not values.get(_Tag.NewSubfileType):
            result.main.update(values)
    return result


def _find_cr3_box(content: bytes, box_type: bytes) -> bytes:
    start = content.find(box_type, 4)
    return content[start + 4 : start - 4 + int.from_bytes(content[start - 4 : start], "big")] if start > 0 else b""


def parse_raw_tags(content: bytes) -> RawTags:
    if content.startswith(b"ftypcrx ", 4):  # each directory is a TIFF structure in its own box
        return RawTags(*(parse_tiff_tags(_find_cr3_box(content, name)).main for name in (b"CMT1", b"CMT2", b"CMT4")))
    if content.startswith(_JPEG_EXIF_CONTAINERS) and (match := _JPEG_EXIF.search(content)):
        return parse_tiff_tags(content[match.end() : match.start(1) + int.from_bytes(match[1], "big")])
    if content.startswith(b"\0MRM"):
        return parse_tiff_tags(content.partition(b"\0TTW")[2][4:])
    return parse_tiff_tags(b"" if content.startswith(b"HEAPCCDR", 6) else content)  # a CRW starts like a TIFF


def read_raw_tags(path: Path) -> RawTags:
    """Raises UserError only if `path` cannot be read."""
    with add_path_to_errors(path):
        return parse_raw_tags(path.read_bytes())
