"""Previews, references to dropped data, large XMP and `strip_metadata`."""

import hashlib
import io
import re
import struct
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

from adllie_model.image_io.metadata import get_orientation, parse_tags, strip_metadata
from adllie_model.image_io.photo import Photo, read_photo

pillow_heif.register_heif_opener()
Tag, IFD = ExifTags.Base, ExifTags.IFD
PIXELS = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
SUFFIXES = [".jpg", ".png", ".tif", ".webp", ".avif", ".heic"]
EXTENSION_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "note": "http://ns.adobe.com/xmp/note/",
    "img": "http://ns.adobe.com/xap/1.0/g/img/",
    "gain": "http://ns.adobe.com/hdr-gain-map/1.0/",
    "Container": "http://ns.google.com/photos/1.0/container/",
    "Item": "http://ns.google.com/photos/1.0/container/item/",
    "Camera": "http://ns.google.com/photos/1.0/camera/",
    "GImage": "http://ns.google.com/photos/1.0/image/",
}


def make_xmp(attributes="", elements=""):
    body = f'<rdf:Description rdf:about="" {attributes}>{elements}</rdf:Description>'
    declarations = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items() if f"{prefix}:" in body)
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF {declarations}>{body}</rdf:RDF></x:xmpmeta>'.encode()


def parse_xmp(packet):
    """Return the top-level properties by local name."""
    properties = {}
    for description in ElementTree.fromstring(packet).iterfind("rdf:RDF/rdf:Description", NAMESPACES):
        properties |= description.attrib | {child.tag: child.text for child in description}
    return {name.rpartition("}")[2]: value for name, value in properties.items() if not name.endswith("about")}


def make_segment(marker, content):
    return bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content


def make_preview():
    file = io.BytesIO()
    Image.fromarray(PIXELS[::-1]).save(file, "JPEG")
    return file.getvalue()


def make_exif_with_thumbnail(thumbnail, offset_tag, length_tag, order="<", offset=56):
    def pack_directory(entries, next_offset):
        packed = b"".join(struct.pack(order + "HHI4s", *entry) for entry in entries)
        return struct.pack(order + "H", len(entries)) + packed + struct.pack(order + "I", next_offset)

    location = [
        (tag, 4, 1, struct.pack(order + "I", value))
        for tag, value in ((offset_tag, offset), (length_tag, len(thumbnail)))
    ]
    header = b"Exif\0\0" + (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8)
    return header + pack_directory([(Tag.Make, 2, 4, b"Cam\0")], 26) + pack_directory(location, 0) + thumbnail


def make_resources(preview):
    """Return Photoshop resources with a named thumbnail, and the same resources without it."""
    caption = b"8BIM\x04\x04\0\0" + struct.pack(">I", 9) + b"\x1c\x02\x78\0\x04dusk\0"
    thumbnail = b"8BIM\x04\x0c\x02ab\0" + struct.pack(">I", len(preview)) + preview + bytes(len(preview) % 2)
    return thumbnail + caption, caption


def copy_photo(source, suffix=None):
    read_photo(source).save(output := source.with_name("copy" + (suffix or source.suffix)))
    return output


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("tags", [(Tag.JpegIFOffset, Tag.JpegIFByteCount), (Tag.StripOffsets, Tag.StripByteCounts)])
def test_exif_thumbnail_is_erased(tmp_path, suffix, order, tags):
    thumbnail = make_preview() if Tag.JpegIFOffset in tags else PIXELS[::-1].tobytes()
    Photo(PIXELS, exif=make_exif_with_thumbnail(thumbnail, *tags, order)).save(output := tmp_path / f"a{suffix}")
    assert thumbnail[-100:] not in output.read_bytes()
    assert Image.open(output).getexif()[Tag.Make] == "Cam"


def test_outdated_thumbnail_offset_erases_no_tag(tmp_path):
    exif = make_exif_with_thumbnail(preview := make_preview(), Tag.JpegIFOffset, Tag.JpegIFByteCount, offset=10)
    Photo(PIXELS, exif=exif).save(output := tmp_path / "a.jpg")
    assert preview[-100:] not in output.read_bytes()
    assert Image.open(output).getexif()[Tag.Make] == "Cam"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_maker_note_preview_is_erased_in_place(tmp_path, suffix):
    exif, preview = Image.Exif(), make_preview()
    exif[IFD.Exif] = {Tag.MakerNote: b"lens\xff\xd8\xff\xdb" + preview + b"focus"}
    Photo(PIXELS, exif=exif.tobytes()).save(tmp_path / f"a{suffix}")
    maker_note = parse_tags(read_photo(tmp_path / f"a{suffix}").exif).get_ifd(IFD.Exif)[Tag.MakerNote]
    assert maker_note == b"lens\xff\xd8\xff\xdb" + bytes(len(preview)) + b"focus"


def test_photoshop_thumbnail_is_removed(tmp_path):
    resources, expected = make_resources(make_preview())
    segments = b"".join(make_segment(0xED, b"Photoshop 3.0\0" + part) for part in (resources[:99], resources[99:]))
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", extra=segments)
    assert Image.open(copy_photo(tmp_path / "a.jpg")).app["APP13"] == b"Photoshop 3.0\0" + expected
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, extratags=[(Tag.ImageResources, "B", len(resources), resources)])
    assert Image.open(copy_photo(tmp_path / "a.tif")).tag_v2[Tag.ImageResources] == expected


def test_previews_in_imagemagick_text_chunks_are_removed(tmp_path):
    resources, expected = make_resources(preview := make_preview())
    exif, text = make_exif_with_thumbnail(preview, Tag.JpegIFOffset, Tag.JpegIFByteCount), PngImagePlugin.PngInfo()
    for name, block in {"exif": exif, "8bim": resources, "xmp": make_xmp('xmp:Rating="5" GImage:Data="AA"')}.items():
        text.add_text(f"Raw profile type {name}", f"\n{name}\n{len(block):8}\n{block.hex()}\n", zip=True)
    Image.fromarray(PIXELS).save(tmp_path / "a.png", pnginfo=text)
    result = Image.open(copy_photo(tmp_path / "a.png"))
    assert result.text.keys() == {"Raw profile type 8bim", "XML:com.adobe.xmp"}
    assert bytes.fromhex(result.text["Raw profile type 8bim"].split("\n", 3)[3]) == expected
    assert (result.getexif()[Tag.Make], parse_xmp(result.info["xmp"])) == ("Cam", {"Rating": "5"})


@pytest.mark.parametrize(
    ("attributes", "elements"),
    [
        (
            'gain:Version="1.0"',
            '<Container:Directory><rdf:Seq><rdf:li Item:Length="9"/></rdf:Seq></Container:Directory>',
        ),
        (
            'Camera:MotionPhoto="1" Camera:MicroVideoOffset="9"',
            "<Camera:MotionPhotoVersion>1</Camera:MotionPhotoVersion>",
        ),
        ('GImage:Data="AAAA"', "<xmp:Thumbnails><rdf:Alt><rdf:li img:image='AAAA'/></rdf:Alt></xmp:Thumbnails>"),
    ],
    ids=["Ultra HDR", "motion photo", "previews"],
)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_stale_xmp_properties_are_removed(tmp_path, suffix, attributes, elements):
    packet = make_xmp(f'xmp:Label="Zoë &amp; Al" Camera:BurstID="7" {attributes}', elements)
    Photo(PIXELS, xmp=packet + b"\0").save(tmp_path / f"a{suffix}")
    result = read_photo(tmp_path / f"a{suffix}").xmp
    assert parse_xmp(result) == {"Label": "Zoë & Al", "BurstID": "7"}
    assert not re.search(b"gain-map|container", result)


def test_malformed_xmp_with_stale_properties_is_dropped(tmp_path):
    Photo(PIXELS, xmp=make_xmp('gain:Version="1.0"')[:-5]).save(tmp_path / "a.jpg")
    assert "xmp" not in Image.open(tmp_path / "a.jpg").info


def test_original_image_in_extended_xmp_is_removed(tmp_path):
    extended = make_xmp(f'GImage:Data="{"A" * 70_000}" xmp:Label="dusk"')
    guid = hashlib.md5(extended).hexdigest().upper()
    segments = [
        make_segment(0xE1, EXTENSION_PREFIX + struct.pack(">32sII", guid.encode(), len(extended), start) + part)
        for start, part in ((60_000, extended[60_000:]), (0, extended[:60_000]))
    ]
    standard = make_xmp(f'xmp:Rating="5" note:HasExtendedXMP="{guid}"')
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", xmp=standard, extra=b"".join(segments))
    output = copy_photo(tmp_path / "a.jpg")
    assert parse_xmp(Image.open(output).info["xmp"]) == {"Rating": "5", "Label": "dusk"}
    assert EXTENSION_PREFIX not in output.read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_large_xmp_is_preserved(tmp_path, suffix):
    packet, text = make_xmp('xmp:Rating="5"', f"<xmp:Label>{'é' * 600_000}</xmp:Label>"), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", packet.decode(), zip=True)
    Image.fromarray(PIXELS).save(tmp_path / "a.png", pnginfo=text)
    output = copy_photo(tmp_path / "a.png", suffix)
    assert parse_xmp(read_photo(output).xmp) == parse_xmp(packet)
    if suffix == ".jpg":
        image = Image.open(output)
        extended = b"".join(content[75:] for _, content in image.applist if content.startswith(EXTENSION_PREFIX))
        guid = hashlib.md5(extended).hexdigest().upper()
        assert parse_xmp(image.info["xmp"]) == {"Rating": "5", "HasExtendedXMP": guid}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_strip_metadata_keeps_only_orientation_and_color(tmp_path, suffix):
    exif, profile, text = Image.Exif(), imagecodecs.cms_profile("adobergb"), PngImagePlugin.PngInfo()
    exif.update({Tag.Orientation: 6, Tag.Artist: "private", IFD.GPSInfo: {ExifTags.GPS.GPSMapDatum: "private"}})
    if suffix == ".tif":
        exif.update({Tag.IPTCNAA: b"private!", Tag.XMLPacket: b"private"})
    text.add_text("Author", "private")
    text.add(b"gAMA", struct.pack(">I", 45455))
    iptc = make_segment(0xED, b"Photoshop 3.0\0private")
    options = {"xmp": make_xmp('xmp:Label="private"'), "comment": "private", "extra": iptc, "pnginfo": text}
    Image.fromarray(PIXELS).save(source := tmp_path / f"a{suffix}", exif=exif.tobytes(), icc_profile=profile, **options)
    assert b"private" in copy_photo(source).read_bytes()
    photo = read_photo(source)
    strip_metadata(photo).save(output := tmp_path / f"b{suffix}")
    result = read_photo(output)
    assert b"private" not in output.read_bytes()
    assert (result.pixels.shape, result.profile) == ((24, 16, 3), profile)
    assert get_orientation(result.exif) == get_orientation(photo.exif)
    assert suffix != ".png" or Image.open(output).info["gamma"] == 0.45455


def test_strip_metadata_keeps_exif_adobe_rgb_declaration():
    exif = Image.Exif()
    exif[IFD.Exif] = {Tag.ColorSpace: 0xFFFF, Tag.BodySerialNumber: "private", IFD.Interop: {1: "R03"}}
    stripped = strip_metadata(Photo(PIXELS, exif=exif.tobytes())).exif
    assert b"private" not in stripped
    assert parse_tags(stripped).get_ifd(IFD.Interop) == {1: "R03"}
    assert strip_metadata(Photo(PIXELS)).exif is None
