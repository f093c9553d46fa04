"""WebP, BMP and Netpbm."""

import importlib
from typing import Any, BinaryIO

from PIL import BmpImagePlugin, PpmImagePlugin, WebPImagePlugin

from adllie_model.image_io.decoded_image import DecodedImage
from adllie_model.image_io.formats.pillow import QUALITY, check_single_frame, encode_with_pillow, from_pillow
from adllie_model.image_io.pixels import check_size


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
