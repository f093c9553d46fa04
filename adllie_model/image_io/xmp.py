"""XMP packets: removal of stale properties, and JPEG's split into a standard and an extended packet."""

import hashlib
import re
from collections.abc import Iterator
from xml.dom import XMLNS_NAMESPACE, minidom
from xml.parsers.expat import ExpatError

_RDF, _NOTE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#", "http://ns.adobe.com/xmp/note/"
# Properties that embed the unedited image, or describe appended data that is not written: (namespace, local name).
_STALE_PROPERTIES = (
    (r"ns\.adobe\.com/hdr-gain-map/", ""),
    (r"ns\.apple\.com/(?:HDRGainMap|pixeldatainfo)/", ""),
    (r"ns\.google\.com/photos/(?:dd/|1\.0/(?:container|depthmap|focus|image)/)", ""),
    (r"ns\.\w+\.com/photos/1\.0/camera/", "MotionPhoto|MicroVideo|OLivePhoto|VideoLength|RelitInputImage|XMPMeta"),
    (r"ns\.adobe\.com/xap/1\.0/", "Thumbnails"),
    (r"ns\.adobe\.com/xap/1\.0/g/img/", ""),
)
_STALE_NAME = re.compile("|".join(f"https?://{namespace}(?:{name})" for namespace, name in _STALE_PROPERTIES))
# A raw converter's settings, which it would apply again, and the raw file's layout and format.
_DEVELOPMENT_NAME = re.compile(
    r"https?://(?:ns\.adobe\.com/(?:camera-raw-|tiff/)|darktable\.sf\.net/|purl\.org/dc/elements/1\.1/format)"
)
_PARSE_ERRORS = (ExpatError, ValueError, LookupError, RecursionError)

_Property = minidom.Attr | minidom.Element


def _parse_packet(packet: bytes) -> minidom.Document:
    if b"<!DOCTYPE" in packet:
        raise ValueError("XMP must not declare entities")
    return minidom.parseString(packet.strip(b"\0 \t\r\n"))


def _serialize_packet(document: minidom.Document) -> bytes:
    """Omit the XML declaration, which XMP does not use."""
    return "".join(node.toxml() for node in document.childNodes).encode()


def _iterate_members(element: minidom.Element) -> Iterator[_Property]:
    """Yield the attributes and child elements, either of which may store a property."""
    yield from [node for node in element.attributes.values() if isinstance(node, minidom.Attr)]
    yield from [node for node in element.childNodes if isinstance(node, minidom.Element)]


def _remove_member(element: minidom.Element, member: _Property) -> None:
    if isinstance(member, minidom.Attr):
        element.removeAttributeNode(member)
    else:
        element.removeChild(member)


def _remove_matching_members(element: minidom.Element, pattern: re.Pattern[str]) -> None:
    """Remove the descendants whose namespace and local name match, and the declarations of matching namespaces."""
    for member in _iterate_members(element):
        is_declaration = member.namespaceURI == XMLNS_NAMESPACE
        if pattern.match(str(member.nodeValue) if is_declaration else f"{member.namespaceURI}{member.localName}"):
            _remove_member(element, member)
        elif isinstance(member, minidom.Element):
            _remove_matching_members(member, pattern)


def _get_rdf_element(document: minidom.Document) -> minidom.Element:
    return document.getElementsByTagNameNS(_RDF, "RDF")[0]


def _list_properties(document: minidom.Document) -> list[tuple[minidom.Element, _Property]]:
    """Return each top-level property with its rdf:Description."""
    return [
        (description, member)
        for description in _get_rdf_element(document).childNodes
        if isinstance(description, minidom.Element)
        for member in _iterate_members(description)
        if member.namespaceURI not in (XMLNS_NAMESPACE, _RDF, None)
    ]


def has_stale_properties(packet: bytes) -> bool:
    """A textual test, so that other packets are copied without being parsed."""
    text = packet.decode("latin-1")
    return any(re.search(namespace, text) and re.search(name, text) for namespace, name in _STALE_PROPERTIES)


def _remove_properties(packet: bytes, pattern: re.Pattern[str]) -> bytes | None:
    try:
        document = _parse_packet(packet)
        _remove_matching_members(document.getElementsByTagName("*")[0], pattern)
        return _serialize_packet(document)
    except _PARSE_ERRORS:
        return None


def remove_stale_properties(packet: bytes) -> bytes | None:
    """Remove previews, and references to gain maps, depth maps and video. Return None if such a packet is malformed."""
    return _remove_properties(packet, _STALE_NAME) if has_stale_properties(packet) else packet


def remove_development_settings(packet: bytes) -> bytes | None:
    """Return a raw file's packet for its developed image, or None if it is malformed."""
    return _remove_properties(packet, _DEVELOPMENT_NAME)


def merge_packets(standard: bytes, extended: bytes) -> bytes | None:
    """Return one packet with the properties of both, or None if either is malformed."""
    try:
        document, extension = _parse_packet(standard), _parse_packet(extended)
        target, source = _get_rdf_element(document), _get_rdf_element(extension)
        _remove_matching_members(target, re.compile(re.escape(_NOTE) + "HasExtendedXMP"))
        declarations = {
            name: value
            for ancestor in (extension.getElementsByTagName("*")[0], source)
            for name, value in ancestor.attributes.items()
            if name.startswith("xmlns")
        }
        for description in [node for node in source.childNodes if isinstance(node, minidom.Element)]:
            for name, value in (declarations | dict(description.attributes.items())).items():
                description.setAttribute(name, value)
            target.appendChild(description)
        return _serialize_packet(document)
    except _PARSE_ERRORS:
        return None


def _measure_property(member: _Property) -> int:
    """Return a lower bound of the serialized size in bytes."""
    return len((member.name + member.value if isinstance(member, minidom.Attr) else member.toxml()).encode())


def compute_guid(extended: bytes) -> bytes:
    """Return the identifier that links an extended packet to its standard packet."""
    return hashlib.md5(extended, usedforsecurity=False).hexdigest().upper().encode()


def split_packet(packet: bytes, max_bytes: int) -> tuple[bytes, bytes]:
    """Return a standard packet of at most `max_bytes`, and an extended one with the largest properties, or b""."""
    if len(packet) <= max_bytes:
        return packet, b""
    try:
        standard, extension = _parse_packet(packet), _parse_packet(packet)
        pairs = list(zip(_list_properties(standard), _list_properties(extension), strict=True))
    except _PARSE_ERRORS:
        raise ValueError(f"its XMP is malformed and exceeds {max_bytes} bytes; write a .png or .tif") from None
    # Indentation alone may exceed the limit.
    for parent in (_get_rdf_element(standard), *{description for (description, _), _ in pairs}):
        for text in [node for node in parent.childNodes if isinstance(node, minidom.Text)]:
            parent.removeChild(text)
    note = standard.createElement(_get_rdf_element(standard).tagName.removesuffix("RDF") + "Description")
    note.setAttribute(note.tagName.replace("Description", "about"), "")
    note.setAttribute("xmlns:xmpNote", _NOTE)
    note.setAttribute("xmpNote:HasExtendedXMP", compute_guid(b"").decode())
    _get_rdf_element(standard).appendChild(note)
    excess_bytes = len(_serialize_packet(standard)) - max_bytes
    for in_standard, in_extension in sorted(pairs, key=lambda pair: -_measure_property(pair[0][1])):
        if excess_bytes > 0:
            excess_bytes -= _measure_property(in_standard[1])
            _remove_member(*in_standard)
        else:
            _remove_member(*in_extension)
    extended = extension.getElementsByTagName("*")[0].toxml().encode()  # without the xpacket wrapper
    note.setAttribute("xmpNote:HasExtendedXMP", compute_guid(extended).decode())
    return _serialize_packet(standard), extended
