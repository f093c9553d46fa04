"""Selects the metadata that an output file receives."""

import contextlib
from typing import Any

from PIL import ExifTags

from adllie_model.image_io import exif
from adllie_model.image_io.decoded_image import ImageT
from adllie_model.image_io.previews import remove_exif_previews
from adllie_model.image_io.xmp import remove_stale_properties

_Tag, _IFD = ExifTags.Base, ExifTags.IFD
_UNCALIBRATED, _ADOBE_RGB_INDEX = 0xFFFF, "R03"


def remove_stale_metadata(image: ImageT) -> ImageT:
    """Remove previews of the unedited image, and references to data that is not written, from EXIF and XMP."""
    return image.replace_fields(
        exif=image.exif and remove_exif_previews(image.exif), xmp=image.xmp and remove_stale_properties(image.xmp)
    )


def strip_metadata(image: ImageT) -> ImageT:
    """Keep only what a viewer needs to display the pixels: orientation, color space and resolution."""
    kept: dict[int, Any] = {}
    if (orientation := exif.get_orientation(image.exif)) != 1:
        kept[_Tag.Orientation] = orientation
    with contextlib.suppress(*exif.PARSE_ERRORS):  # cameras declare Adobe RGB in EXIF, without a profile
        if exif.parse_tags(image.exif).get_ifd(_IFD.Interop).get(ExifTags.Interop.InteropIndex) == _ADOBE_RGB_INDEX:
            interoperability = {ExifTags.Interop.InteropIndex: _ADOBE_RGB_INDEX}
            kept[_IFD.Exif] = {_Tag.ColorSpace: _UNCALIBRATED, _IFD.Interop: interoperability}
    return image.replace_fields(exif=exif.serialize_tags(kept) if kept else None, xmp=None, format_metadata={})
