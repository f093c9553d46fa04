"""Recognizes and reads camera raw files. Many are TIFF containers whose first page is only a preview."""

from pathlib import Path
from typing import BinaryIO

import imagecodecs

from adllie_model.image_io.decoded_image import DecodedImage
from adllie_model.image_io.raw.development import develop_raw
from adllie_model.image_io.raw.libraw import open_raw
from adllie_model.image_io.raw.shot_metadata import build_exif, build_xmp

RAW_FORMAT = "raw"
RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef", ".mos"}
    | {".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
# CR2, IIQ, CR3, CRW, ORF, RW2, RAF, X3F and MRW. The other formats start like any TIFF.
RAW_SIGNATURE = (
    rb"II\*\0....(CR\x02\0|IIII.waR)|....ftypcrx |II\x1a\0\0\0HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|\0MRM"
)
_DPI = (300, 300)  # a sensor has none, and this is the convention of raw converters
_ICC_DATE_BYTES, _FIXED_ICC_DATE = slice(24, 36), b"\x07\xd0\0\1\0\1" + bytes(6)


def is_raw_path(path: Path) -> bool:
    return path.suffix.lower() in RAW_SUFFIXES


def _build_srgb_profile() -> bytes:
    """Little CMS stamps the current time, which would make equal results differ."""
    profile = bytearray(imagecodecs.cms_profile("srgb"))
    profile[_ICC_DATE_BYTES] = _FIXED_ICC_DATE
    return bytes(profile)


def read_raw(file: BinaryIO) -> DecodedImage:
    with open_raw(file) as (raw, tags):
        pixels, ignored = develop_raw(raw, tags)
        is_color = pixels.shape[2] > 1
        return DecodedImage(
            pixels,
            "RGB" if is_color else "L",
            profile=_build_srgb_profile() if is_color else None,
            exif=build_exif(raw, tags),
            xmp=build_xmp(tags),
            dpi=_DPI,
            format=RAW_FORMAT,
            ignored=tuple(dict.fromkeys(ignored)),
        )
