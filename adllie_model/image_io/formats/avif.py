"""AVIF. Pillow handles metadata and 8-bit pixels, and imagecodecs reads 10-bit and 12-bit pixels."""

import re
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import AvifImagePlugin, Image

from adllie_model.image_io import exif
from adllie_model.image_io.decoded_image import DecodedImage
from adllie_model.image_io.formats.pillow import check_single_frame, encode_with_pillow, from_pillow
from adllie_model.image_io.pixels import from_unit_range

_QUALITY, _SPEED = 90, 8
# Pillow exposes neither of these boxes.
_CODEC_FLAGS = re.compile(rb"\0\0\0.av1C\x81.(.)", re.DOTALL)
_COLOR_CODES = re.compile(rb"(?<=\0\0\0\x13colrnclx)....", re.DOTALL)  # the primaries and the transfer function
_HIGH_BIT_DEPTH, _TWELVE_BITS = 0x40, 0x20


def read_avif(file: BinaryIO) -> DecodedImage:
    avif = AvifImagePlugin.AvifImageFile(file)
    check_single_frame(avif.n_frames)
    image = from_pillow(avif)
    file.seek(0)
    content = file.read()
    flags = max((match[0] & (_HIGH_BIT_DEPTH | _TWELVE_BITS) for match in _CODEC_FLAGS.findall(content)), default=0)
    if flags and (levels := np.atleast_3d(imagecodecs.avif_decode(content))).dtype == np.uint16:
        pixels = from_unit_range(levels / np.float32(4095 if flags & _TWELVE_BITS else 1023), levels.dtype)
        image = image.replace_fields(pixels=pixels, color_mode="L" if pixels.shape[2] < 3 else "RGB")
    color_codes = _COLOR_CODES.search(content)
    return image.replace_fields(encoder_options={"color_codes": color_codes[0]} if color_codes else {})


class _TypedExif(Image.Exif):
    """Keeps the types and the non-ASCII text of its tags when Pillow serializes it."""

    def tobytes(self, offset: int = 8) -> bytes:
        return exif.serialize_tags(self)


def write_avif(image: DecodedImage) -> bytes:
    # Pillow moves the orientation into the container and serializes the other tags again, so they must be valid.
    tags = _TypedExif()
    tags.update(exif.get_writable_entries(exif.parse_tags(image.exif)))
    subsampling = "4:0:0" if image.pixels.shape[2] == 1 else "4:4:4"
    content = encode_with_pillow(
        image.replace_fields(exif=None), "AVIF", quality=_QUALITY, speed=_SPEED, subsampling=subsampling, exif=tags
    )
    return _COLOR_CODES.sub(lambda match: image.encoder_options.get("color_codes", match[0]), content, count=1)
