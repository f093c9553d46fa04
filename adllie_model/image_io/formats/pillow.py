"""Conversion to and from Pillow images."""

import contextlib
import io
import os
import sys
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from adllie_arch.errors import UserError
from adllie_model.image_io.decoded_image import DecodedImage
from adllie_model.image_io.pixels import ColorMode, check_size

QUALITY = 95  # of JPEG and WebP


def check_single_frame(frame_count: int) -> None:
    if frame_count > 1:
        raise UserError(f"it has {frame_count} pages or frames; save each as a separate file")


def from_pillow(image: Image.Image) -> DecodedImage:
    """Convert a palette to RGB, as an edit adds colors, and a transparent color to an alpha channel."""
    check_size(*image.size)
    image.load()  # a PNG's metadata may follow its pixels
    color_mode: ColorMode = "CMYK" if image.mode == "CMYK" else "L" if image.mode[0] in "1IF" else "RGB"
    if image.mode in ("L", "LA", "La"):
        color_mode = "L"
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
