"""AVIF. Pillow handles metadata and 8-bit pixels, and imagecodecs handles 10-bit and 12-bit pixels."""

import re
import struct
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import AvifImagePlugin, Image

from adllie_model.image_io.formats.pillow import check_single_frame, encode_with_pillow, from_pillow
from adllie_model.image_io.metadata import get_writable_entries, parse_tags, serialize_tags
from adllie_model.image_io.pixels import DecodedImage, from_unit_range

_QUALITY, _SPEED = 90, 8
# Pillow exposes neither of these boxes.
_CODEC_FLAGS = re.compile(rb"\0\0\0.av1C\x81.(.)", re.DOTALL)
_COLOR_CODES = re.compile(rb"(?<=\0\0\0\x13colrnclx)....", re.DOTALL)  # the primaries and the transfer function
# The properties that describe the coded pixels. Their sizes do not depend on the bit depth.
_CODING_BOXES = (rb"\0\0\0\x14ispe.{12}", rb"\0\0\0\x0epixi.{6}", rb"\0\0\0\x10pixi.{8}", rb"\0\0\0\x0cav1C.{4}")
_HIGH_BIT_DEPTH, _TWELVE_BITS = 0x40, 0x20


def read_avif(file: BinaryIO) -> DecodedImage:
    avif = AvifImagePlugin.AvifImageFile(file)
    check_single_frame(avif.n_frames)
    image = from_pillow(avif)
    file.seek(0)
    content = file.read()
    flags = max((match[0] & (_HIGH_BIT_DEPTH | _TWELVE_BITS) for match in _CODEC_FLAGS.findall(content)), default=0)
    if flags and (levels := np.atleast_3d(imagecodecs.avif_decode(content))).dtype == np.uint16:
        max_value = 4095 if flags & _TWELVE_BITS else 1023
        pixels = from_unit_range(levels / np.float32(max_value), levels.dtype)
        color_mode = "L" if pixels.shape[2] < 3 else "RGB"
        image = image.replace_fields(pixels=pixels, color_mode=color_mode, stored_max_value=max_value)
    match = _COLOR_CODES.search(content)
    return image.replace_fields(color_codes=struct.unpack(">2H", match[0]) if match else ())


class _TypedExif(Image.Exif):
    """Keeps the types and the non-ASCII text of its tags when Pillow serializes it."""

    def tobytes(self, offset: int = 8) -> bytes:
        return serialize_tags(self)


def _encode_8_bits(image: DecodedImage, quality: int) -> bytes:
    # Pillow moves the orientation into the container and serializes the other tags again, so they must be valid.
    tags = _TypedExif()
    tags.update(get_writable_entries(parse_tags(image.exif)))
    subsampling = "4:0:0" if image.pixels.shape[2] == 1 else "4:4:4"
    return encode_with_pillow(
        image.replace_fields(exif=None), "AVIF", quality=quality, speed=_SPEED, subsampling=subsampling, exif=tags
    )


def _list_extent_offsets(content: bytes) -> range:
    """Return where libavif's `iloc` box has the offset and length of each item: color, any alpha, then metadata."""
    start = content.index(b"iloc") + 12
    return range(start + 6, start + 14 * int.from_bytes(content[start - 2 : start], "big"), 14)


def _encode_16_bits(image: DecodedImage, quality: int) -> bytes:
    """Encode 10 or 12 bits. imagecodecs writes no metadata, so its items replace those of a Pillow file of 1 pixel."""
    bit_depth = 12 if (image.stored_max_value or 0) > 1023 else 10
    pixels = image.pixels[..., [0, 0, 0, 1]] if image.pixels.shape[2] == 2 else image.pixels
    levels = np.rint(pixels * np.float32((2**bit_depth - 1) / 65535)).astype(np.uint16, order="C")
    coded = bytes(
        imagecodecs.avif_encode(levels, quality, speed=_SPEED, bitspersample=bit_depth, pixelformat="444", matrix=6)
    )
    extent_offsets, data_offset = _list_extent_offsets(coded), coded.index(b"mdat") - 4
    channel_count = 4 if len(extent_offsets) > 1 else min(pixels.shape[2], 3)  # libavif omits an opaque alpha
    header = _encode_8_bits(image.replace_fields(pixels=np.zeros((1, 1, channel_count), np.uint8)), quality)
    content = bytearray(re.sub(b"MA1[AB]", b"miaf", header[:48]) + header[48:])  # these brands exclude 12 bits
    for box in (re.compile(pattern, re.DOTALL) for pattern in _CODING_BOXES):
        for match, replacement in zip(box.finditer(header), box.findall(coded, 0, data_offset), strict=False):
            content[match.start() : match.end()] = replacement
    for target, source in zip(_list_extent_offsets(header), extent_offsets, strict=False):
        offset, length = struct.unpack_from(">2I", coded, source)
        struct.pack_into(">2I", content, target, len(header) + offset - data_offset, length)
    return bytes(content) + coded[data_offset:]


def write_avif(image: DecodedImage) -> bytes:
    encode_pixels = _encode_8_bits if image.pixels.dtype == np.uint8 else _encode_16_bits
    content = encode_pixels(image, image.encoder_options.get("quality", _QUALITY))
    if image.color_codes:
        return _COLOR_CODES.sub(lambda _: struct.pack(">2H", *image.color_codes), content, count=1)
    return content
