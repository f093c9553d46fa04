"""Reads and writes EXIF, and selects the metadata that an output file receives.

EXIF stays as bytes where possible, as serializing it again breaks the offsets in maker notes. Previews are removed, as
they show the unedited image, including any area that was cropped.
"""

import contextlib
import itertools
import re
import struct
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image, TiffImagePlugin, TiffTags

from adllie_model.image_io.pixels import ImageT
from adllie_model.image_io.xmp import remove_stale_properties

_Tag, _IFD = ExifTags.Base, ExifTags.IFD
EXIF_PREFIX = b"Exif\0\0"
_TIFF_HEADER = b"II*\0\x08\0\0\0"
_SIGNED_RATIONAL_TAGS = (_Tag.ShutterSpeedValue, _Tag.BrightnessValue, _Tag.ExposureBiasValue, _Tag.AmbientTemperature)
_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation\s*(?:=\s*["']|>)\s*)[2-8]""")
# Malformed EXIF is ignored: the pixels are still valid.
PARSE_ERRORS = (SyntaxError, ValueError, TypeError, AttributeError, LookupError, OSError, struct.error)
_SUB_IFDS = ((None, ExifTags.IFD.Exif), (None, ExifTags.IFD.GPSInfo), (ExifTags.IFD.Exif, ExifTags.IFD.Interop))
_JPEG_START = re.compile(rb".\xd8(?=\xff[\xc0-\xfe])", re.DOTALL)  # Minolta and Sony overwrite the first byte
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_MAX_HEADER_SEGMENTS = 64
_PHOTOSHOP_RESOURCE = re.compile(rb"8BIM(..)(.)", re.DOTALL)  # the identifier, and the length of the name
# Two thumbnails, and copies of the EXIF and XMP data, which may contain others.
_PREVIEW_RESOURCE_IDS = (1033, 1036, 1058, 1059, 1060)
_UNCALIBRATED, _ADOBE_RGB_INDEX = 0xFFFF, "R03"


def parse_tags(exif: bytes | None) -> Image.Exif:
    tags = Image.Exif()
    try:
        tags.load(exif or b"")
    except PARSE_ERRORS:
        return Image.Exif()
    return tags


def _build_directory(entries: Mapping[int, Any], group: int | None) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Pillow knows the types of few EXIF tags, and guesses wrongly for the others. A nested directory becomes 0."""
    directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II", group=group)
    for tag, value in entries.items():
        if isinstance(value, dict):
            directory.tagtype[tag], value = TiffTags.LONG, 0
        elif isinstance(value, str):  # as the original bytes: Pillow replaces what is not ASCII in a str
            directory.tagtype[tag], value = TiffTags.lookup(tag, group).type or TiffTags.ASCII, value.encode("latin-1")
        elif group == ExifTags.IFD.Exif and tag in _SIGNED_RATIONAL_TAGS:
            directory.tagtype[tag] = TiffTags.SIGNED_RATIONAL
        elif group == ExifTags.IFD.Exif and isinstance(value, bytes):
            directory.tagtype[tag] = TiffTags.UNDEFINED
        directory[tag] = value
    return directory


def _serialize_directory(entries: Mapping[int, Any], group: int | None, offset: int) -> bytes:
    """Return a directory that starts at `offset`, followed by its nested directories."""
    directory, nested = _build_directory(entries, group), b""
    end = offset + len(directory.tobytes(offset))
    for tag, value in entries.items():
        if isinstance(value, dict):
            directory[tag] = end + len(nested)
            nested += _serialize_directory(value, tag, end + len(nested))
    if nested and _Tag.StripOffsets in directory:  # Pillow makes them relative to the end of this directory alone
        directory[_Tag.StripOffsets] = tuple(start + len(nested) for start in directory[_Tag.StripOffsets])
    return directory.tobytes(offset) + nested


def select_writable_entries(entries: Mapping[int, Any], group: int | None = None) -> dict[int, Any]:
    """Return the entries of one directory that can be serialized, omitting those of an invalid type."""
    writable = {}
    for tag, value in entries.items():
        with contextlib.suppress(*PARSE_ERRORS):
            _serialize_directory({tag: value}, group, 0)
            writable[tag] = value
    return writable


def get_writable_entries(tags: Image.Exif, group: int | None = None) -> dict[int, Any]:
    """Return the tags as nested dictionaries that Pillow can serialize."""
    entries = dict(tags.get_ifd(group) if group else tags)
    for tag in [tag for tag in entries if (group, tag) in _SUB_IFDS]:
        del entries[tag]
        with contextlib.suppress(*PARSE_ERRORS):
            entries[tag] = get_writable_entries(tags, tag)
    return select_writable_entries(entries, group)


def serialize_tags(values: Mapping[int, Any]) -> bytes:
    return EXIF_PREFIX + _TIFF_HEADER + _serialize_directory(values, None, len(_TIFF_HEADER))


def get_orientation(exif: bytes | None) -> int:
    """Return the orientation tag, or 1 if it is absent or invalid."""
    with contextlib.suppress(*PARSE_ERRORS):  # Pillow decodes a tag's value on access
        if exif and (value := parse_tags(exif).get(_Tag.Orientation, 1)) in range(1, 9):
            return int(value)
    return 1


def remove_orientation(image: ImageT) -> ImageT:
    """Remove the tag from EXIF, and reset its copy in XMP, which some viewers apply."""
    if get_orientation(image.exif) == 1:
        return image
    tags = parse_tags(image.exif)
    del tags[_Tag.Orientation]
    return image.replace_fields(
        exif=serialize_tags(get_writable_entries(tags)), xmp=image.xmp and _XMP_ORIENTATION.sub(rb"\g<1>1", image.xmp)
    )


def update_dimensions(image: ImageT, old_size: tuple[int, ...], new_size: tuple[int, ...]) -> ImageT:
    """Replace the (height, width) of the stored pixels in EXIF and XMP. No EXIF offset changes."""
    exif, xmp = image.exif, image.xmp
    tags = ((_Tag.ExifImageHeight, b"Y"), (_Tag.ExifImageWidth, b"X"))
    for (tag, axis), *lengths in zip(tags, old_size, new_size, strict=True):
        for byte_order, (tag_type, code) in itertools.product("<>", ((TiffTags.SHORT, "H"), (TiffTags.LONG, "I"))):
            with contextlib.suppress(struct.error):  # a length that the type cannot store
                old, new = (struct.pack(f"{byte_order}HHI{code}", tag, tag_type, 1, length) for length in lengths)
                exif = exif and exif.replace(old, new)
        xmp = xmp and re.sub(rb"""(:Pixel%sDimension(?:=["']|>))\d+""" % axis, rb"\g<1>%d" % lengths[1], xmp)
    return image.replace_fields(exif=exif, xmp=xmp)


def _find_jpeg_end(block: bytes, offset: int) -> int | None:
    """Return the end of the JPEG stream whose first segment is at `offset`, or None if there is no such stream."""
    for _ in range(_MAX_HEADER_SEGMENTS):
        if block.startswith(_JPEG_SCAN, offset):
            end = block.find(_JPEG_END, offset)
            return len(block) if end < 0 else end + len(_JPEG_END)
        if not block.startswith(b"\xff", offset):
            break
        offset += 2 + int.from_bytes(block[offset + 2 : offset + 4], "big")
    return None


def erase_jpeg_streams(block: bytes) -> bytes:
    """Overwrite embedded JPEG files with zeros. This covers every vendor's maker note, and changes no offset."""
    erased, offset = bytearray(block), 0
    while match := _JPEG_START.search(block, offset):
        if end := _find_jpeg_end(block, match.end()):
            erased[match.start() : end] = bytes(end - match.start())
        offset = end or match.end()
    return bytes(erased)


def _list_thumbnail_ranges(exif: bytes) -> list[tuple[int, int]]:
    """Return the offset and length of a JPEG thumbnail, or of each strip of an uncompressed one."""
    tags = parse_tags(exif).get_ifd(ExifTags.IFD.IFD1)
    ranges: list[tuple[int, int]] = []
    for pair in ((_Tag.JpegIFOffset, _Tag.JpegIFByteCount), (_Tag.StripOffsets, _Tag.StripByteCounts)):
        values = [tags.get(tag, ()) for tag in pair]
        ranges += zip(*(value if isinstance(value, tuple) else (value,) for value in values), strict=False)
    return ranges


def remove_exif_previews(exif: bytes) -> bytes:
    """Unlink and erase the thumbnail, and erase the previews in maker notes."""
    original = re.sub(b"^(?:%s)+" % EXIF_PREFIX, b"", exif)
    block = bytearray(erase_jpeg_streams(original))
    byte_order = "<" if block.startswith(b"II") else ">"
    with contextlib.suppress(*PARSE_ERRORS):
        (ifd_offset,) = struct.unpack_from(byte_order + "I", block, 4)
        link_offset = ifd_offset + 2 + 12 * struct.unpack_from(byte_order + "H", block, ifd_offset)[0]
        (thumbnail_ifd_offset,) = struct.unpack_from(byte_order + "I", block, link_offset)
        struct.pack_into("I", block, link_offset, 0)
        previous_end = 0
        for start, length in sorted(_list_thumbnail_ranges(original)):
            # Editors leave outdated offsets, which may point into other tags.
            if start >= previous_end and (start > thumbnail_ifd_offset or original.startswith(b"\xff\xd8", start)):
                previous_end = start + length
                block[start:previous_end] = bytes(length if previous_end < len(block) else 0)
    return EXIF_PREFIX + bytes(block)


def remove_photoshop_previews(resources: bytes) -> bytes:
    """Filter Photoshop's image resources, which also store IPTC data and clipping paths."""
    kept, offset = [], 0
    while match := _PHOTOSHOP_RESOURCE.match(resources, offset):
        size_offset = match.end() + (match[2][0] | 1)  # the name and the data are padded to an even length
        size = int.from_bytes(resources[size_offset : size_offset + 4], "big")
        offset = size_offset + 4 + size + size % 2
        if int.from_bytes(match[1], "big") not in _PREVIEW_RESOURCE_IDS:
            kept.append(resources[match.start() : offset])
    return erase_jpeg_streams(b"".join(kept) + resources[offset:])


def remove_stale_metadata(image: ImageT) -> ImageT:
    """Remove previews of the unedited image, and references to data that is not written, from EXIF and XMP."""
    return image.replace_fields(
        exif=image.exif and remove_exif_previews(image.exif), xmp=image.xmp and remove_stale_properties(image.xmp)
    )


def strip_metadata(image: ImageT) -> ImageT:
    """Keep only what a viewer needs to display the pixels: orientation, color space and resolution."""
    kept: dict[int, Any] = {}
    if (orientation := get_orientation(image.exif)) != 1:
        kept[_Tag.Orientation] = orientation
    with contextlib.suppress(*PARSE_ERRORS):  # cameras declare Adobe RGB in EXIF, without a profile
        if parse_tags(image.exif).get_ifd(_IFD.Interop).get(ExifTags.Interop.InteropIndex) == _ADOBE_RGB_INDEX:
            interoperability = {ExifTags.Interop.InteropIndex: _ADOBE_RGB_INDEX}
            kept[_IFD.Exif] = {_Tag.ColorSpace: _UNCALIBRATED, _IFD.Interop: interoperability}
    return image.replace_fields(exif=serialize_tags(kept) if kept else None, xmp=None, format_metadata={})
