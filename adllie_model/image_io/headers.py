"""Reads an image's orientation, ICC profile and size without decoding its pixels."""

import contextlib
import io
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from PIL import JpegImagePlugin, PngImagePlugin

from adllie_model.image_io.color import get_effective_profile
from adllie_model.image_io.exif import get_orientation
from adllie_model.image_io.formats import detect_format
from adllie_model.image_io.formats.pillow_limits import MAX_METADATA_BYTES, override_pillow_limits
from adllie_model.image_io.formats.png import TEXT_CHUNKS, list_chunks
from adllie_model.image_io.pixels import ColorMode, get_orientation_transform

_HEADER_READERS = {b"IEND\xaeB`\x82": PngImagePlugin.PngImageFile, b"\xff\xd9": JpegImagePlugin.JpegImageFile}
_HEADER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, zlib.error)
_PNG_FULL_DECODER_CHUNKS = (b"acTL", b"cICP")  # an animation, and a transfer function that may be HDR
_PNG_EXIF_KEYWORDS = (b"exif\0", b"Raw profile type exif\0")  # ImageMagick stores EXIF in a text chunk
_JPEG_FRAME_MARKERS, _JPEG_METADATA_MARKERS, _JPEG_SCAN_MARKER = b"\xc0\xc1\xc2", b"\xe1\xe2", 0xDA
# A simple WebP file, or an extended one whose flags are at most alpha (0x10) and XMP (0x04).
_WEBP_WITHOUT_METADATA = re.compile(rb"RIFF....WEBPVP8(?:[ L]|X....[\x00\x04\x10\x14])", re.DOTALL)


class _Header(NamedTuple):
    color_mode: ColorMode = "RGB"
    profile: bytes | None = None
    exif: bytes | None = None


def _parse_png_header(content: bytes) -> _Header | None:
    """Scan all chunks, as EXIF may follow the pixels. Return None for a file that only the full decoder interprets."""
    profile = exif = None
    for chunk_type, start, end in list_chunks(content):
        if chunk_type == b"iCCP":
            compressed = content[start:end].partition(b"\0")[2][1:]
            profile = zlib.decompressobj().decompress(compressed, MAX_METADATA_BYTES)
        elif chunk_type == b"eXIf":
            exif = content[start:end]
        elif chunk_type in _PNG_FULL_DECODER_CHUNKS or (
            chunk_type in TEXT_CHUNKS and content.startswith(_PNG_EXIF_KEYWORDS, start)
        ):
            return None
    return _Header("L" if content[25:26] in b"\x00\x04" else "RGB", profile, exif)  # byte 25 is the color type


def _parse_jpeg_header(content: bytes) -> _Header:
    """Scan the markers first: for a small file without metadata, Pillow's parser would slow the data loader down."""
    offset = 2
    while offset + 10 <= len(content) and content[offset] == 0xFF:
        marker = content[offset + 1]
        if marker == _JPEG_SCAN_MARKER:
            return _Header()
        is_cmyk_frame = marker in _JPEG_FRAME_MARKERS and content[offset + 9] == 4
        if is_cmyk_frame or marker in _JPEG_METADATA_MARKERS or marker == 0xFF:  # 0xFF is a fill byte
            break
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4], "big")
    with override_pillow_limits():
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    color_mode: ColorMode = "L" if image.mode == "L" else "CMYK" if image.mode == "CMYK" else "RGB"
    return _Header(color_mode, image.info.get("icc_profile"), image.info.get("exif"))


def _parse_header(content: bytes) -> _Header | None:
    format_name = detect_format(content)
    try:
        if format_name in ("png", "jpeg"):
            return _parse_png_header(content) if format_name == "png" else _parse_jpeg_header(content)
    except _HEADER_ERRORS:  # viewers ignore unreadable metadata too; the decoder reports corrupt pixels
        return _Header()
    is_simple_bmp = format_name == "bmp" and content[28:30] != b"\x10\0"  # OpenCV does not rescale 5-bit channels
    return _Header() if is_simple_bmp or format_name == "netpbm" or _WEBP_WITHOUT_METADATA.match(content) else None


def read_srgb_orientation(content: bytes) -> int | None:
    """Return the EXIF orientation if the header shows that the stored pixels are sRGB, and None otherwise."""
    header = _parse_header(content)
    if header is None or header.color_mode == "CMYK" or get_effective_profile(header.color_mode, header.profile):
        return None
    return None if b"cicp" in (header.profile or b"") else get_orientation(header.exif)  # the tag may declare HDR


def is_plain_png(content: bytes) -> bool:
    """Return True for a PNG whose stored pixels are upright sRGB, so that a decoder may ignore its metadata."""
    return detect_format(content) == "png" and read_srgb_orientation(content) == 1


def read_size_if_complete(path: Path) -> tuple[int, int] | None:
    """Return the upright (height, width) of a PNG or JPEG that has its end marker, and None for any other file."""
    with contextlib.suppress(*_HEADER_ERRORS), override_pillow_limits(), path.open("rb") as file:
        file.seek(-8, io.SEEK_END)
        trailer = file.read()
        file.seek(0)
        for image in (reader(file) for end_marker, reader in _HEADER_READERS.items() if trailer.endswith(end_marker)):
            is_transposed = get_orientation_transform(get_orientation(image.info.get("exif")))[0]
            return image.size if is_transposed else (image.height, image.width)
    return None
