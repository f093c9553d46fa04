"""Reads and writes photos. A file's content selects the decoder, and the output suffix selects the encoder."""

import importlib
import os
import re
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from adllie_arch.errors import UserError
from adllie_model.files import open_atomic
from adllie_model.image_io.color import WIDE_PRIMARIES, build_profile, check_transfer, to_srgb
from adllie_model.image_io.formats.pillow import override_pillow_limits
from adllie_model.image_io.metadata import get_orientation, remove_stale_metadata, update_dimensions
from adllie_model.image_io.pixels import (
    DecodedImage,
    InvalidImageError,
    add_path_to_errors,
    apply_orientation,
    convert_pixels,
    from_unit_range,
    iterate_row_slices,
    make_contiguous,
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
    "jpeg": Format("jpeg", rb"\xff\xd8\xff", ".jpg .jpeg .jpe .jfif .mpo", "L CMYK exif quality"),
    "png": Format("png", rb"\x89PNG", ".png", "L alpha uint16 exif"),
    "tiff": Format("tiff", rb"II[*+]\0|MM\0[*+]", ".tif .tiff", "L CMYK alpha premultiplied uint16 float exif"),
    "webp": Format("pillow", rb"RIFF....WEBP", ".webp", "alpha exif quality"),
    "bmp": Format("pillow", rb"BM", ".bmp", "L alpha"),
    "netpbm": Format("pillow", rb"P[2356]\s", ".ppm .pgm", "L uint16"),
    "avif": Format("avif", rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])", ".avif", "L alpha uint16 exif quality"),
    "heif": Format("heif", rb"....ftyp(he..|m[is]f1)", ".heic .heif .hif", "L alpha premultiplied uint16 exif quality"),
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
    pixels = make_contiguous(apply_orientation(image.pixels, get_orientation(image.exif)))
    return image.replace_fields(pixels=pixels, format=image.format or format_name)


def _remove_alpha(image: DecodedImage) -> DecodedImage:
    """Composite straight alpha over white. Dropping the channel would reveal the hidden pixels."""
    if (opacity := image.get_opacity()) is None:
        return image.replace_fields(pixels=image.color)
    pixels, white = np.empty_like(image.color), float(image.color_mode != "CMYK")
    for rows in iterate_row_slices(pixels):
        values = white + (to_unit_range(image.color[rows]) - white) * to_unit_range(opacity[rows, :, None])
        pixels[rows] = from_unit_range(values, pixels.dtype)
    return image.replace_fields(pixels=pixels)


def _convert_for_format(image: DecodedImage, format_name: str) -> DecodedImage:
    """Convert or remove the color mode, channels, bit depth and metadata that the format does not support."""
    features = FORMATS[format_name].features.split()
    primaries = WIDE_PRIMARIES.get(image.color_codes[0]) if image.color_codes and image.color_mode == "RGB" else None
    if primaries and format_name != image.format and not image.profile:
        image = image.replace_fields(profile=build_profile(primaries))
    loses_profile = image.profile and "exif" not in features  # each format supports both ICC and EXIF, or neither
    loses_premultiplication = image.premultiplied and "premultiplied" not in features
    if loses_profile or loses_premultiplication or image.color_mode not in ("RGB", *features):
        mode = "L" if image.color_mode == "L" and "L" in features else "RGB"
        srgb = convert_pixels(to_srgb(image)[..., : len(mode)], image.pixels.dtype)
        image = image.replace_fields(
            pixels=np.dstack([srgb, image.alpha]), color_mode=mode, premultiplied=False, profile=None, color_codes=()
        )
    if format_name != "tiff" and not ("alpha" in features and image.has_transparency):
        image = _remove_alpha(image)
    pixels = image.pixels[..., : None if format_name == "tiff" else len(image.color_mode) + 1]
    if ("float" if pixels.dtype.kind == "f" else pixels.dtype.name) not in ("uint8", *features):
        pixels = convert_pixels(pixels, np.dtype(np.uint16 if "uint16" in features else np.uint8))
    if format_name != image.format:
        image = image.replace_fields(encoder_options={}, format_metadata={})
    return image.replace_fields(pixels=pixels, exif=image.exif if "exif" in features else None)


def _reduce_size(image: DecodedImage, max_size: int) -> DecodedImage:
    """Resample with a Lanczos filter, so that the longer side has `max_size` pixels. Opacity weights the colors."""
    old_size, opacity = image.pixels.shape[:2], None if image.premultiplied else image.get_opacity()
    height, width = (max(round(side * max_size / max(old_size)), 1) for side in old_size)
    values = np.empty((height, width, image.pixels.shape[2]), np.float32)
    for channel in range(values.shape[2]):
        plane = to_unit_range(image.pixels[..., channel])
        if opacity is not None and channel < len(image.color_mode):
            plane *= to_unit_range(opacity)
        values[..., channel] = Image.fromarray(plane).resize((width, height), Image.Resampling.LANCZOS)
    if opacity is not None:
        color, alpha = np.split(values, [len(image.color_mode)], 2)
        color /= alpha[..., :1].clip(1e-6)
    stored_sizes = (undo_orientation(array, get_orientation(image.exif)).shape[:2] for array in (image.pixels, values))
    return update_dimensions(image.replace_fields(pixels=from_unit_range(values, image.pixels.dtype)), *stored_sizes)


def is_lossy_path(path: Path) -> bool:
    """Return True if the suffix selects a format that has a quality setting."""
    return any(path.suffix.lower() in spec.suffixes.split() for spec in FORMATS.values() if "quality" in spec.features)


def encode_photo(path: Path, image: DecodedImage, quality: int | None = None, max_size: int | None = None) -> bytes:
    """Return the content of `path` for an upright image, with pixels in the order of its EXIF orientation.

    A format without a quality setting ignores `quality`.
    """
    suffix = path.suffix.lower()
    format_name = image.format if suffix == image.suffix and image.format in FORMATS else SUFFIXES.get(suffix)
    if format_name is None:
        raise UserError(f"cannot write an image as '{path.suffix}': end the name in .png, .tif or .jpg")
    if max_size and max_size < max(image.pixels.shape[:2]):
        image = _reduce_size(image, max_size)
    image = _convert_for_format(image, format_name)
    if quality and "quality" in FORMATS[format_name].features:
        options = {key: value for key, value in image.encoder_options.items() if key != "lossless"}
        image = image.replace_fields(encoder_options=options | {"quality": quality})
    pixels = make_contiguous(undo_orientation(image.pixels, get_orientation(image.exif)))
    image = remove_stale_metadata(image.replace_fields(pixels=pixels))
    try:
        return _load_codec("write", format_name)(image)
    except Exception as error:  # each encoder raises its own exception types for its limits
        raise UserError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


class Photo(DecodedImage):
    """An upright image with the metadata of its file. `np.asarray(photo)` returns the pixels."""

    def save(self, path: str | os.PathLike[str], *, quality: int | None = None, max_size: int | None = None) -> None:
        """Write atomically in the format that the suffix selects, with all metadata that the format supports.

        `quality`, from 1 to 100, applies to JPEG, WebP, AVIF and HEIC. `max_size` limits the longer side, in pixels.
        """
        path = Path(path).expanduser()
        if quality is not None and not (isinstance(quality, Integral) and quality in range(1, 101)):
            raise UserError(f"quality must be an integer from 1 to 100, got {quality!r}")
        if max_size is not None and not (isinstance(max_size, Integral) and int(max_size) > 0):
            raise UserError(f"max_size must be a positive integer, got {max_size!r}")
        content = encode_photo(path, self, quality and int(quality), max_size)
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
