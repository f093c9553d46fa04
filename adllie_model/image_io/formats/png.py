"""PNG. Pillow handles metadata and 8-bit pixels, and libpng handles 16-bit pixels."""

import zlib
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import PngImagePlugin

from adllie_model.image_io.formats.pillow import check_single_frame, encode_with_pillow, from_pillow
from adllie_model.image_io.metadata import remove_photoshop_previews
from adllie_model.image_io.pixels import DecodedImage

TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_COLOR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_XMP_KEYWORD = "XML:com.adobe.xmp"
_RAW_PROFILE = "Raw profile type "  # ImageMagick's keywords for metadata blocks, which it stores as hexadecimal text
_EXIF_KEYWORDS = ("exif", _RAW_PROFILE + "exif")
_BIT_DEPTH_OFFSET, _HEADER_END = 24, 33
_SRGB_GAMMA = 1 / 2.2
_COMPRESSION_LEVEL = 3  # on photos, higher levels are 3x slower and only a few percent smaller


def list_chunks(content: bytes) -> list[tuple[bytes, int, int]]:
    """Return each chunk's type, and the start and end offsets of its data."""
    chunks, start = [], 16
    while start <= len(content):
        end = start + int.from_bytes(content[start - 8 : start - 4], "big")
        chunks.append((content[start - 4 : start], start, end))
        start = end + 12
    return chunks


def _decode_raw_profile(text: str) -> bytes:
    """Return the block that follows the name and the length, or b"" if it is malformed."""
    try:
        return bytes.fromhex(text.lstrip().split("\n", 2)[2])
    except (ValueError, IndexError):
        return b""


def _encode_raw_profile(keyword: str, block: bytes) -> bytes:
    lines = ["", keyword.removeprefix(_RAW_PROFILE), f"{len(block):8}", block.hex("\n", -36), ""]
    return keyword.encode("latin-1") + b"\0" + "\n".join(lines).encode("latin-1")


def _read_xmp(texts: dict[str, str]) -> bytes | None:
    if text := texts.get(_XMP_KEYWORD):
        return text.encode("utf-8" if isinstance(text, PngImagePlugin.iTXt) else "latin-1")
    return _decode_raw_profile(texts.get(_RAW_PROFILE + "xmp", "")) or None


def _select_text_chunks(chunks: list[tuple[bytes, bytes]], texts: dict[str, str]) -> list[tuple[bytes, bytes]]:
    """Omit EXIF and XMP, which are written as standard chunks, and remove the previews of other metadata blocks."""
    selected = []
    for chunk_type, content in chunks:
        keyword = content.partition(b"\0")[0].decode("latin-1")
        if keyword in (*_EXIF_KEYWORDS, _XMP_KEYWORD, _RAW_PROFILE + "xmp"):
            continue
        block = _decode_raw_profile(texts.get(keyword, "")) if keyword.startswith(_RAW_PROFILE) else b""
        filtered = remove_photoshop_previews(block)
        selected.append(
            (chunk_type, content) if filtered == block else (b"tEXt", _encode_raw_profile(keyword, filtered))
        )
    return selected


def read_png(file: BinaryIO) -> DecodedImage:
    png = PngImagePlugin.PngImageFile(file)
    check_single_frame(png.n_frames)
    image = from_pillow(png)
    file.seek(0)
    content = file.read()
    if content[_BIT_DEPTH_OFFSET] == 16:
        pixels = np.atleast_3d(imagecodecs.png_decode(content))
        image = image.replace_fields(pixels=pixels, color_mode="L" if pixels.shape[2] < 3 else "RGB")
    chunks = [
        (chunk_type, content[start:end])
        for chunk_type, start, end in list_chunks(content)
        if chunk_type in TEXT_CHUNKS + _COLOR_CHUNKS
    ]
    texts, color_codes = dict(png.text), tuple(dict(chunks).get(b"cICP", b"")[:2])
    gamma = None if image.profile or color_codes or "srgb" in png.info else png.info.get("gamma")
    return image.replace_fields(
        xmp=image.xmp if isinstance(image.xmp, bytes) else _read_xmp(texts),  # a str is a text chunk named xmp
        color_codes=color_codes,
        ignored=(f"gamma of {gamma:g}",) if gamma and abs(gamma - _SRGB_GAMMA) > 0.15 else (),
        encoder_options={"chunks": [chunk for chunk in chunks if chunk[0] in _COLOR_CHUNKS]},
        format_metadata={"chunks": _select_text_chunks([chunk for chunk in chunks if chunk[0] in TEXT_CHUNKS], texts)},
    )


def write_png(image: DecodedImage) -> bytes:
    info = PngImagePlugin.PngInfo()
    for chunk in (*image.encoder_options.get("chunks", ()), *image.format_metadata.get("chunks", ())):
        info.add(*chunk)
    if image.xmp:
        info.add_itxt(_XMP_KEYWORD, image.xmp)
    if image.pixels.dtype == np.uint8:
        # On photos, run-length matching takes a third less time than the default strategy and gives smaller files.
        return encode_with_pillow(
            image, "PNG", compress_level=_COMPRESSION_LEVEL, compress_type=zlib.Z_RLE, pnginfo=info
        )
    # libpng's binding writes no metadata, so take the chunks that Pillow writes for one pixel.
    one_pixel_png = encode_with_pillow(
        image.replace_fields(pixels=image.pixels[:1, :1].astype(np.uint8)), "PNG", pnginfo=info
    )
    metadata = one_pixel_png[
        _HEADER_END : next(start for chunk_type, start, _ in list_chunks(one_pixel_png) if chunk_type == b"IDAT") - 8
    ]
    content = memoryview(imagecodecs.png_encode(np.array(image), _COMPRESSION_LEVEL))
    return b"".join([content[:_HEADER_END], metadata, content[_HEADER_END:]])
