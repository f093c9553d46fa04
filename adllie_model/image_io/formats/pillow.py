"""Conversion to and from Pillow images, and the formats that need little else: WebP, BMP and Netpbm."""

import contextlib
import importlib
import io
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import BmpImagePlugin, Image, PngImagePlugin, PpmImagePlugin, WebPImagePlugin

from adllie_arch.errors import UserError
from adllie_model.image_io.pixels import ColorMode, DecodedImage, check_size

MAX_METADATA_BYTES = 64 << 20  # of one decompressed PNG chunk; Photoshop's XMP can reach tens of megabytes
_LOCK = threading.Lock()
_saved_limits: list[tuple[int | None, int]] = []  # one entry per active reader; the first has the program's values
QUALITY = 95  # of JPEG and WebP


@contextlib.contextmanager
def override_pillow_limits() -> Iterator[None]:
    """Replace Pillow's global limits, which reject valid photos, by `check_size`. The last reader restores them."""
    with _LOCK:
        _saved_limits.append((Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK))
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, MAX_METADATA_BYTES
    try:
        yield
    finally:
        with _LOCK:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = _saved_limits.pop()


def check_single_frame(frame_count: int) -> None:
    if frame_count > 1:
        raise UserError(f"it has {frame_count} pages or frames; save each as a separate file")


def from_pillow(image: Image.Image) -> DecodedImage:
    """Convert a palette to RGB, as an edit adds colors, and a transparent color to an alpha channel."""
    check_size(*image.size)
    image.load()  # a PNG's metadata may follow its pixels
    color_mode: ColorMode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.mode[0] in "IF":  # Pillow loads some 16-bit files as 32-bit integers
        pixels = np.asarray(image) if image.mode == "F" else np.asarray(image).clip(0, 65535).astype(np.uint16)
    else:
        mode = color_mode + "A" * image.has_transparency_data
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    info = image.info
    exif = info.get("exif") or (image.getexif().tobytes() if "Raw profile type exif" in info else None)
    profile, xmp, dpi = (info.get(key) or None for key in ("icc_profile", "xmp", "dpi"))
    return DecodedImage(np.atleast_3d(pixels), color_mode, profile=profile, exif=exif, xmp=xmp, dpi=dpi)


def to_pillow(image: DecodedImage) -> Image.Image:
    """Convert an 8-bit image, or a grayscale image of any depth without alpha."""
    pixels = np.ascontiguousarray(image)
    if image.color_mode == "CMYK":
        return Image.frombytes("CMYK", pixels.shape[1::-1], pixels.data)
    return Image.fromarray(pixels)


def _open_memory_file() -> BinaryIO:
    """Pillow's JPEG encoder releases the GIL only for a file with a descriptor. Holding it stalls kernel launches."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # an old glibc, or a sandbox
            return open(os.memfd_create("adllie"), "w+b")
    return io.BytesIO()


def encode_with_pillow(image: DecodedImage, format: str, **options: Any) -> bytes:
    metadata = {"icc_profile": image.profile, "exif": image.exif, "xmp": image.xmp, "dpi": image.dpi}
    with _open_memory_file() if format == "JPEG" else io.BytesIO() as file:
        to_pillow(image).save(file, format, **{key: value for key, value in metadata.items() if value}, **options)
        file.seek(0)
        return file.read()


def _import_opencv_codecs() -> Any:
    """Only rare variants use OpenCV, as importing it may fail on a server without libGL."""
    return importlib.import_module("adllie_model.image_io.opencv")


def _is_lossless(file: BinaryIO) -> bool:
    file.seek(12)
    while (header := file.read(8)) and not header.startswith((b"VP8L", b"VP8 ")):
        size = int.from_bytes(header[4:], "little")
        file.seek(size + size % 2, 1)
    return header.startswith(b"VP8L")


def read_webp(file: BinaryIO) -> DecodedImage:
    image = WebPImagePlugin.WebPImageFile(file)
    check_single_frame(image.n_frames)
    # For a lossless file, `quality` sets the compression effort.
    return from_pillow(image).replace_fields(
        encoder_options={"lossless": True, "quality": 25} if _is_lossless(file) else {}
    )


def write_webp(image: DecodedImage) -> bytes:
    return encode_with_pillow(image, "WEBP", **{"quality": QUALITY, "exact": True, "method": 2} | image.encoder_options)


def read_bmp(file: BinaryIO) -> DecodedImage:
    return from_pillow(BmpImagePlugin.BmpImageFile(file))


def write_bmp(image: DecodedImage) -> bytes:
    if not image.alpha.size:
        return encode_with_pillow(image, "BMP")
    # Pillow would write a header that declares the alpha channel as padding.
    return _import_opencv_codecs().encode_rgb(
        image.pixels[..., [0, 0, 0, 1]] if image.color_mode == "L" else image.pixels, ".bmp"
    )


def read_netpbm(file: BinaryIO) -> DecodedImage:
    image = PpmImagePlugin.PpmImageFile(file)
    arguments = image.tile[0][3]
    max_value = arguments[-1] if isinstance(arguments, tuple) else None  # Pillow does not rescale 255 and 65535
    if image.mode != "RGB" or (max_value or 0) < 256:
        return from_pillow(image).replace_fields(stored_max_value=max_value)
    check_size(*image.size)
    file.seek(0)
    return DecodedImage(_import_opencv_codecs().decode_rgb(file.read()), stored_max_value=max_value)


def write_netpbm(image: DecodedImage) -> bytes:
    if image.color_mode == "RGB":
        return _import_opencv_codecs().encode_rgb(image.pixels, ".ppm")
    return encode_with_pillow(image, "PPM")
