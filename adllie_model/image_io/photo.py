"""Reads and writes photos. A file's content selects the decoder, and the output suffix selects the encoder."""

import importlib
import os
import re
import warnings
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from adllie_arch.errors import UserError
from adllie_model.files import open_atomic
from adllie_model.image_io.color import check_transfer, to_srgb
from adllie_model.image_io.formats.pillow import override_pillow_limits
from adllie_model.image_io.metadata import get_orientation, remove_stale_metadata
from adllie_model.image_io.pixels import (
    DecodedImage,
    InvalidImageError,
    add_path_to_errors,
    apply_orientation,
    from_unit_range,
    to_unit_range,
    undo_orientation,
)
from adllie_model.image_io.raw.development import read_raw

RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef", ".mos"}
    | {".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
# CR2, IIQ, CR3, CRW, ORF, RW2, RAF, X3F and MRW. The other formats start like any TIFF.
_RAW_SIGNATURE = (
    rb"II\*\0....(CR\x02\0|IIII.waR)|....ftypcrx |II\x1a\0\0\0HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|\0MRM"
)
_SIGNATURE_LENGTH = 48
# Data beside the primary image, by the XMP namespaces, HEIF item types and box headers that show it.
_AUXILIARY_MARKERS = {
    "HDR gain map": (b"/hdr-gain-map/", b"/HDRGainMap/", b"aux:hdrgainmap", b"iso:ts:21496", b"\0\0tmap"),
    "depth map": (b"/depthmap/", b"/depthData/", b"hevc:2015:auxid:2", b"auxiliary:depth"),
    "motion video": (b"ftypmp4", b"ftypiso", b"ftypqt "),
}


class Format(NamedTuple):
    module: str  # defines read_<name> and write_<name>
    signature: bytes
    suffixes: str
    features: str


FORMATS = {
    "jpeg": Format("jpeg", rb"\xff\xd8\xff", ".jpg .jpeg .jpe .jfif .mpo", "L CMYK exif"),
    "png": Format("png", rb"\x89PNG", ".png", "L alpha uint16 exif"),
    "tiff": Format("tiff", rb"II[*+]\0|MM\0[*+]", ".tif .tiff", "L CMYK alpha premultiplied uint16 float exif"),
    "webp": Format("pillow", rb"RIFF....WEBP", ".webp", "alpha exif"),
    "bmp": Format("pillow", rb"BM", ".bmp", "L alpha"),
    "netpbm": Format("pillow", rb"P[2356]\s", ".ppm .pgm", "L uint16"),
    "avif": Format("avif", rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])", ".avif", "L alpha uint16 exif"),
    "heif": Format("heif", rb"....ftyp(he..|m[is]f1)", ".heic .heif .hif", "L alpha premultiplied uint16 exif"),
}
SUFFIXES = {suffix: name for name, spec in FORMATS.items() for suffix in spec.suffixes.split()}


def is_raw_path(path: Path) -> bool:
    return path.suffix.lower() in RAW_SUFFIXES


def _load_codec(operation: str, format_name: str) -> Any:
    """Import on first use: HEIC is an optional dependency, and the TIFF library is slow to import."""
    module = importlib.import_module(f"{__package__}.formats.{FORMATS[format_name].module}")
    return getattr(module, f"{operation}_{format_name}")


def detect_format(content: bytes) -> str | None:
    """Return the name of the format whose signature `content` starts with."""
    return next((name for name, spec in FORMATS.items() if re.match(spec.signature, content, re.DOTALL)), None)


def decode_file(file: BinaryIO, suffix: str = "") -> DecodedImage:
    """Decode a file and apply its orientation. The caller adds the file's name to a UserError."""
    header = file.read(_SIGNATURE_LENGTH)
    format_name = detect_format(header)
    has_raw_suffix = suffix.lower() in RAW_SUFFIXES and format_name in (None, "tiff")
    if has_raw_suffix or re.match(_RAW_SIGNATURE, header, re.DOTALL):
        read_image = read_raw
    elif format_name:
        read_image = _load_codec("read", format_name)
    else:
        raise InvalidImageError(
            "it is not an image in JPEG, PNG, TIFF, WebP, AVIF, BMP, PPM or HEIC; convert it to one"
        )
    file.seek(0)
    try:
        with override_pillow_limits():
            image = read_image(file)
    except UserError:
        raise
    except Exception as error:  # each decoder raises its own exception types for corrupt data
        cause = getattr(error, "strerror", None) or f"it is damaged ({str(error).strip() or type(error).__name__})"
        raise InvalidImageError(f"{cause}; check the file") from error
    check_transfer(image)
    if format_name in ("jpeg", "avif", "heif"):
        file.seek(0)
        content = file.read()
        names = (name for name, markers in _AUXILIARY_MARKERS.items() if any(marker in content for marker in markers))
        image = image.replace_fields(ignored=(*image.ignored, *names))
    pixels = apply_orientation(image.pixels, get_orientation(image.exif))
    return image.replace_fields(pixels=pixels, format=image.format or format_name)


def _convert_for_format(image: DecodedImage, format_name: str) -> DecodedImage:
    """Convert or remove the color mode, channels, bit depth and metadata that the format does not support."""
    features = FORMATS[format_name].features.split()
    loses_profile = image.profile and "exif" not in features  # each format supports both ICC and EXIF, or neither
    loses_premultiplication = image.premultiplied and "premultiplied" not in features
    if loses_profile or loses_premultiplication or image.color_mode not in ("RGB", *features):
        mode = "L" if image.color_mode == "L" and "L" in features else "RGB"
        srgb = from_unit_range(to_unit_range(to_srgb(image)[..., : len(mode)]), image.pixels.dtype)
        image = image.replace_fields(
            pixels=np.dstack([srgb, image.alpha]), color_mode=mode, premultiplied=False, profile=None, color_codes=()
        )
    channel_count = None if format_name == "tiff" else len(image.color_mode) + ("alpha" in features)
    pixels = image.pixels[..., :channel_count]
    if ("float" if pixels.dtype.kind == "f" else pixels.dtype.name) not in ("uint8", *features):
        pixels = from_unit_range(to_unit_range(pixels), np.dtype(np.uint16 if "uint16" in features else np.uint8))
    if format_name != image.format:
        image = image.replace_fields(encoder_options={}, format_metadata={})
    return image.replace_fields(pixels=pixels, exif=image.exif if "exif" in features else None)


def encode_photo(path: Path, image: DecodedImage) -> bytes:
    """Return the content of `path` for an upright image, with pixels in the order of its EXIF orientation."""
    suffix = path.suffix.lower()
    format_name = image.format if suffix == image.suffix and image.format in FORMATS else SUFFIXES.get(suffix)
    if format_name is None:
        raise UserError(f"cannot write an image as '{path.suffix}': end the name in .png, .tif or .jpg")
    image = _convert_for_format(image, format_name)
    pixels = np.ascontiguousarray(undo_orientation(image.pixels, get_orientation(image.exif)))
    image = remove_stale_metadata(image.replace_fields(pixels=pixels))
    try:
        return _load_codec("write", format_name)(image)
    except Exception as error:  # each encoder raises its own exception types for its limits
        raise UserError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


class Photo(DecodedImage):
    """An upright image with the metadata of its file. `np.asarray(photo)` returns the pixels."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write atomically in the format that the suffix selects, with all metadata that the format supports."""
        path = Path(path).expanduser()
        content = encode_photo(path, self)
        try:
            with open_atomic(path) as file:
                file.write(content)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def read_photo(path: Path) -> Photo:
    """Read an image file. The pixels are upright, and keep the file's color space and bit depth."""
    with add_path_to_errors(path), path.open("rb") as file:
        image = decode_file(file, path.suffix)
    if image.ignored:
        warnings.warn(f"{path}: ignored its {', '.join(image.ignored)}; keep the original", stacklevel=2)
    return Photo(**vars(image.replace_fields(suffix=path.suffix.lower())))
