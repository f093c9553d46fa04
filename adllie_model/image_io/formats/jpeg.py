"""JPEG, and the primary image of an MPO file."""

import contextlib
import struct
from typing import BinaryIO

from PIL import JpegImagePlugin

from adllie_model.image_io import xmp
from adllie_model.image_io.formats.pillow import QUALITY, encode_with_pillow, from_pillow
from adllie_model.image_io.metadata import EXIF_PREFIX, PARSE_ERRORS, remove_photoshop_previews
from adllie_model.image_io.pixels import DecodedImage

_APP1, _APP13 = b"\xff\xe1", b"\xff\xed"
_XMP, _EXTENDED_XMP = b"http://ns.adobe.com/xap/1.0/\0", b"http://ns.adobe.com/xmp/extension/\0"
_PHOTOSHOP = b"Photoshop 3.0\0"
_MAX_SEGMENT_BYTES = 65533
_MAX_STANDARD_XMP_BYTES = _MAX_SEGMENT_BYTES - len(_XMP)
_EXTENSION_HEADER = struct.Struct(">32sII")  # GUID, total length, offset
_MP_ENTRIES = 0xB002


def _make_segment(marker: bytes, content: bytes) -> bytes:
    return marker + (len(content) + 2).to_bytes(2, "big") + content


def _split_into_segments(marker: bytes, prefix: bytes, content: bytes) -> list[bytes]:
    step = _MAX_SEGMENT_BYTES - len(prefix)
    return [
        _make_segment(marker, prefix + content[start : start + step]) for start in range(0, len(content) or 1, step)
    ]


def _list_payloads(image: JpegImagePlugin.JpegImageFile, prefix: bytes) -> list[bytes]:
    return [content.removeprefix(prefix) for _, content in image.applist if content.startswith(prefix)]


def _read_xmp(image: JpegImagePlugin.JpegImageFile) -> tuple[bytes | None, list[bytes]]:
    """Return the packet with its extension merged in, and the segments of an extension that cannot be merged."""
    standard, payloads = image.info.get("xmp"), _list_payloads(image, _EXTENDED_XMP)
    if not (standard and payloads):
        return standard or None, []
    header_size = _EXTENSION_HEADER.size
    linked = [payload for payload in payloads if payload[:32] in standard] or payloads
    extended = b"".join(payload[header_size:] for payload in sorted(linked, key=lambda payload: payload[:header_size]))
    if merged := xmp.merge_packets(standard, extended):
        return merged, []
    if xmp.has_stale_properties(extended):
        return standard, []
    return standard, [_make_segment(_APP1, _EXTENDED_XMP + payload) for payload in linked]


def _has_other_views(image: JpegImagePlugin.JpegImageFile) -> bool:
    """Return True for stereo or multi-angle views after the first. Gain maps and previews have other types."""
    with contextlib.suppress(*PARSE_ERRORS):
        entries = (image._getmp() or {})[_MP_ENTRIES]
        return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries[1:])
    return False


def read_jpeg(file: BinaryIO) -> DecodedImage:
    image = JpegImagePlugin.JpegImageFile(file)
    packet, segments = _read_xmp(image)
    if resources := _list_payloads(image, _PHOTOSHOP):
        segments += _split_into_segments(_APP13, _PHOTOSHOP, remove_photoshop_previews(b"".join(resources)))
    return from_pillow(image).replace_fields(
        xmp=packet,
        format_metadata={"segments": segments, "comment": image.info.get("comment")},
        ignored=("secondary images",) if _has_other_views(image) else (),
    )


def _make_xmp_segments(packet: bytes) -> list[bytes]:
    standard, extended = xmp.split_packet(packet, _MAX_STANDARD_XMP_BYTES)
    segments, guid = [_make_segment(_APP1, _XMP + standard)], xmp.compute_guid(extended)
    step = _MAX_SEGMENT_BYTES - len(_EXTENDED_XMP) - _EXTENSION_HEADER.size
    for start in range(0, len(extended), step):
        header = _EXTENDED_XMP + _EXTENSION_HEADER.pack(guid, len(extended), start)
        segments.append(_make_segment(_APP1, header + extended[start : start + step]))
    return segments


def write_jpeg(image: DecodedImage) -> bytes:
    # Pillow would write neither EXIF nor XMP that spans several segments.
    segments = _split_into_segments(_APP1, EXIF_PREFIX, image.exif.removeprefix(EXIF_PREFIX)) if image.exif else []
    if image.xmp:
        segments += _make_xmp_segments(image.xmp)
    return encode_with_pillow(
        image.replace_fields(exif=None, xmp=None),
        "JPEG",
        extra=b"".join(segments + image.format_metadata.get("segments", [])),
        comment=image.format_metadata.get("comment"),
        **{"quality": QUALITY, "subsampling": "4:4:4"} | image.encoder_options,
    )
