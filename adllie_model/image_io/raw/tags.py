"""Reads a raw file's tags from any container, without rawpy, and selects those that hold for its developed image."""

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from adllie_model.image_io.metadata import PARSE_ERRORS, parse_tags, select_writable_entries, serialize_tags
from adllie_model.image_io.pixels import add_path_to_errors
from adllie_model.image_io.xmp import remove_development_settings

_Tag, _IFD = ExifTags.Base, ExifTags.IFD
_TIFF_SIGNATURES = {b"II": b"II*\0", b"MM": b"MM\0*"}
_JPEG_EXIF = re.compile(rb"\xff\xe1(..)Exif\0\0(?=II|MM)", re.DOTALL)
_JPEG_EXIF_CONTAINERS = (b"FUJIFILM", b"IIU\0", b"FOVb")  # RAF, RW2 and X3F have their full EXIF in the preview
RAW_PHOTOMETRICS = (32803, 34892)  # CFA and LinearRaw
_MAX_SUB_IFDS = 16
_SATURATED_ISO = 65535
_MAIN_TAGS = (_Tag.Make, _Tag.Model, _Tag.DateTime, _Tag.Artist, _Tag.Copyright, _Tag.ImageDescription, _Tag.Rating)
# TIFF/EP, which Android's DNG files follow, has these in IFD0.
_TIFF_EP_TAGS = (
    *(_Tag.ExposureTime, _Tag.FNumber, _Tag.ExposureProgram, _Tag.ISOSpeedRatings, _Tag.DateTimeOriginal),
    *(_Tag.ExposureBiasValue, _Tag.MeteringMode, _Tag.Flash, _Tag.FocalLength),
)
_SUBJECT_AREA = 0x9214
# These describe the stored pixels. A maker note also has previews, and offsets into the raw file.
_STALE_EXIF_TAGS = (
    *(_Tag.MakerNote, _Tag.ExifImageWidth, _Tag.ExifImageHeight, _Tag.CFAPattern, _Tag.ComponentsConfiguration),
    *(_Tag.CompressedBitsPerPixel, _Tag.ExifInteroperabilityOffset, _Tag.Gamma, _Tag.SubjectLocation, _SUBJECT_AREA),
)
_SRGB_COLOR_SPACE = 1
_NIKON_HEADER, _NIKON_TIFF_OFFSET, _NIKON_LENS_TAG = b"Nikon\0\2", 10, 0x84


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
    def is_dng(self) -> bool:
        return _Tag.DNGVersion in self.main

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
    with contextlib.suppress(*PARSE_ERRORS):
        directory = tags.get_ifd(group) if group else tags
        for tag in directory:
            with contextlib.suppress(*PARSE_ERRORS):  # Pillow decodes a value on access
                values[tag] = directory[tag]
    return values


def parse_tiff_tags(block: bytes) -> RawTags:
    signature = _TIFF_SIGNATURES.get(block[:2], b"")
    block = block if block.startswith(signature) else signature + block[4:]  # ORF and RW2 have another magic number
    tags = parse_tags(block)
    result = RawTags(*(_parse_directory(tags, group) for group in (None, _IFD.Exif, _IFD.GPSInfo)))
    for offset in result.get_numbers(_Tag.SubIFDs)[:_MAX_SUB_IFDS]:
        sub_ifd = Image.Exif()
        sub_ifd.endian = tags.endian
        with contextlib.suppress(*PARSE_ERRORS):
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


def _read_nikon_lens(tags: RawTags) -> Any:
    """Nikon's SLRs give the focal lengths and apertures of the lens only in the maker note."""
    note = tags.exif.get(_Tag.MakerNote)
    with contextlib.suppress(*PARSE_ERRORS):
        if isinstance(note, bytes) and note.startswith(_NIKON_HEADER):
            return parse_tags(note[_NIKON_TIFF_OFFSET:]).get(_NIKON_LENS_TAG)
    return None


def _list_libraw_values(raw: Any) -> dict[int, Any]:
    """LibRaw also reads maker notes, and containers that have no EXIF."""
    shot, rational = raw.other, TiffImagePlugin.IFDRational
    numbers = {_Tag.ExposureTime: shot.shutter_speed, _Tag.FNumber: shot.aperture, _Tag.FocalLength: shot.focal_length}
    return {
        **{tag: rational(round(value * 10**5), 10**5) for tag, value in numbers.items() if 0 < value < 10**4},
        _Tag.ISOSpeedRatings: round(min(shot.iso_speed, 65535)) if shot.iso_speed > 0 else None,
        _Tag.DateTimeOriginal: f"{shot.timestamp:%Y:%m:%d %H:%M:%S}" if shot.timestamp.year > 1970 else None,
        _Tag.LensModel: raw.lens.model.encode().decode("latin-1"),
    }


def build_exif(raw: Any, tags: RawTags) -> bytes:
    """Return EXIF without an orientation, as the developed pixels are upright."""
    lens = tags.main.get(_Tag.LensInfo) or _read_nikon_lens(tags)
    fallbacks = _list_libraw_values(raw) | {_Tag.LensSpecification: lens}
    shot: dict[int, Any] = {_Tag.ExifVersion: b"0232", _Tag.FlashPixVersion: b"0100"}
    shot |= {tag: value for tag, value in fallbacks.items() if value}
    shot |= {tag: tags.main[tag] for tag in _TIFF_EP_TAGS if tag in tags.main}
    shot |= {tag: value for tag, value in tags.exif.items() if tag not in _STALE_EXIF_TAGS}
    entries = select_writable_entries({tag: tags.main[tag] for tag in _MAIN_TAGS if tag in tags.main})
    entries[_IFD.Exif] = select_writable_entries(shot | {_Tag.ColorSpace: _SRGB_COLOR_SPACE}, _IFD.Exif)
    if tags.gps:
        entries[_IFD.GPSInfo] = select_writable_entries(tags.gps, _IFD.GPSInfo)
    return serialize_tags(entries)


def build_xmp(tags: RawTags) -> bytes | None:
    packet = tags.main.get(_Tag.XMLPacket)
    return remove_development_settings(packet) if isinstance(packet, bytes) else None
