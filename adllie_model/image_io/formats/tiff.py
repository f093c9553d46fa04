"""TIFF. tifffile handles pixels, as OpenCV misreads alpha and planar files, and Pillow handles EXIF directories."""

import io
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from adllie_arch.errors import UserError
from adllie_model.image_io.formats.pillow import check_single_frame
from adllie_model.image_io.metadata import (
    EXIF_PREFIX,
    get_writable_entries,
    parse_tags,
    remove_photoshop_previews,
    serialize_tags,
)
from adllie_model.image_io.pixels import (
    ColorMode,
    DecodedImage,
    check_size,
    check_unit_range,
    from_unit_range,
    get_max_value,
)
from adllie_model.image_io.raw.development import read_raw
from adllie_model.image_io.raw.tags import RAW_PHOTOMETRICS

_COLOR_MODES: dict[int, ColorMode] = {
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
_PREVIEW_OR_MASK = tifffile.FILETYPE.REDUCEDIMAGE | tifffile.FILETYPE.MASK
_PHOTOMETRICS = {"L": PHOTOMETRIC.MINISBLACK, "RGB": PHOTOMETRIC.RGB, "CMYK": PHOTOMETRIC.SEPARATED}
_PRESERVED_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS)  # the others become Deflate
_Tag = ExifTags.Base
# A TIFF stores EXIF tags and pixel layout tags in one directory. These are the EXIF tags.
_DESCRIPTIVE_TAGS = {
    *(_Tag.DocumentName, _Tag.ImageDescription, _Tag.Make, _Tag.Model, _Tag.Orientation, _Tag.Software, _Tag.DateTime),
    *(_Tag.Artist, _Tag.HostComputer, _Tag.Copyright, _Tag.Rating, _Tag.RatingPercent, _Tag.ExifOffset, _Tag.GPSInfo),
    *(_Tag.XPTitle, _Tag.XPComment, _Tag.XPAuthor, _Tag.XPKeywords, _Tag.XPSubject),
}
_BINARY_TAGS = (_Tag.XMLPacket, _Tag.IPTCNAA, _Tag.ImageResources)


def _get_color_mode(page: Any) -> ColorMode | None:
    """Return None for a page that `_read_pixels` cannot read."""
    if page.dtype is None or page.dtype.char not in "?BHefd" or page.samplesperpixel > 8:
        return None
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    return "RGB" if is_jpeg else _COLOR_MODES.get(page.photometric)


def _read_pixels(page: Any) -> np.ndarray:
    """Return (H, W, C) in stored order: the color channels, then any alpha."""
    pixels = np.atleast_3d(np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray())
    if page.photometric == PHOTOMETRIC.PALETTE:
        shift = 8 if page.colormap.max() > 255 else 0  # some writers store 8-bit values in the 16-bit map
        color = (page.colormap.T >> shift).astype(np.uint8)[pixels[..., 0].astype(np.uint16)]
        return np.dstack([color, from_unit_range(pixels[..., 1:] / np.float32(2**page.bitspersample - 1), color.dtype)])
    if pixels.dtype.kind == "f":
        check_unit_range(pixels)
    elif page.bitspersample not in (8, 16):
        pixels = from_unit_range(pixels / np.float32(2**page.bitspersample - 1), np.dtype(f"u{pixels.itemsize}"))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels[..., 0] = get_max_value(pixels.dtype) - pixels[..., 0]
    return pixels


def _read_tag_bytes(file: BinaryIO, tag: tifffile.TiffTag) -> bytes:
    """Ignore the declared type: Photoshop declares IPTC data as a list of integers."""
    file.seek(tag.valueoffset)
    return file.read(tag.valuebytecount)


def _select_descriptive_tags(tags: Image.Exif) -> dict[int, Any]:
    return {tag: value for tag, value in get_writable_entries(tags).items() if tag in _DESCRIPTIVE_TAGS}


def _read_exif(file: BinaryIO, tiff: tifffile.TiffFile, page: Any) -> bytes | None:
    tags = Image.Exif()
    tags.bigtiff, tags.endian = tiff.is_bigtiff, tiff.byteorder
    tags.load_from_fp(file, page.offset)
    return serialize_tags(descriptive_tags) if (descriptive_tags := _select_descriptive_tags(tags)) else None


def read_tiff(file: BinaryIO) -> DecodedImage:
    with tifffile.TiffFile(file) as tiff:
        first_page = tiff.pages.first
        pages = [page for entry in tiff.pages if not (page := entry.aspage()).subfiletype & _PREVIEW_OR_MASK]
        if first_page.is_dng or not pages or pages[0].photometric in RAW_PHOTOMETRICS:
            return read_raw(file)
        page = pages[0]
        check_size(page.imagewidth, page.imagelength * page.imagedepth)
        check_single_frame(page.imagedepth * len(pages))
        if not (color_mode := _get_color_mode(page)):
            raise UserError("it is not grayscale, RGB or CMYK with float samples or at most 16 bits; convert it")
        blocks = {tag.code: _read_tag_bytes(file, tag) for tag in page.tags if tag.code in _BINARY_TAGS}
        xmp = blocks.pop(_Tag.XMLPacket, None)
        compression = page.compression if page.compression in _PRESERVED_COMPRESSIONS else COMPRESSION.ADOBE_DEFLATE
        has_dpi = page.resolutionunit != tifffile.RESUNIT.NONE and _Tag.XResolution in page.tags
        return DecodedImage(
            _read_pixels(page),
            color_mode,
            premultiplied=page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,),
            profile=page.iccprofile,
            exif=_read_exif(file, tiff, page),
            xmp=xmp,
            dpi=page.get_resolution(tifffile.RESUNIT.INCH) if has_dpi else None,
            encoder_options={"compression": compression, "extrasamples": page.extrasamples or None},
            stored_max_value=2**page.bitspersample - 1 if 8 < page.bitspersample < 16 else None,
            format_metadata={"blocks": {tag: remove_photoshop_previews(block) for tag, block in blocks.items()}},
        )


def _insert_exif(content: bytes, tags: Image.Exif) -> bytes:
    """tifffile cannot write EXIF, so prepend a directory that includes it. Pillow adjusts the strip offsets."""
    layout = Image.Exif()
    layout.load_from_fp(io.BytesIO(content))
    return serialize_tags({**layout, **_select_descriptive_tags(tags)}).removeprefix(EXIF_PREFIX) + content


def write_tiff(image: DecodedImage) -> bytes:
    alpha = EXTRASAMPLE.ASSOCALPHA if image.premultiplied else EXTRASAMPLE.UNASSALPHA
    defaults = {"compression": COMPRESSION.ADOBE_DEFLATE, "extrasamples": [alpha] * image.alpha.shape[2] or None}
    options: dict[str, Any] = defaults | image.encoder_options
    blocks = {_Tag.XMLPacket: image.xmp, **image.format_metadata.get("blocks", {})}
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        np.asarray(image),
        photometric=_PHOTOMETRICS[image.color_mode],
        planarconfig="contig" if image.pixels.shape[2] > 1 else None,
        predictor=image.pixels.dtype.kind == "u" and options["compression"] not in (1, COMPRESSION.PACKBITS),
        iccprofile=image.profile,
        resolution=image.dpi,
        extratags=[(tag, "B", len(block), block, True) for tag, block in blocks.items() if block],
        byteorder="<",
        metadata=None,
        software=False,
        **options,
    )
    return _insert_exif(file.getvalue(), parse_tags(image.exif)) if image.exif else file.getvalue()
