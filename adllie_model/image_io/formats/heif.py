"""HEIC, with 10-bit and 12-bit samples scaled to uint16."""

import io
from typing import BinaryIO

import numpy as np

from adllie_arch.errors import require_extra
from adllie_model.image_io.pixels import DecodedImage, check_size

pillow_heif = require_extra("pillow_heif", "a HEIC file")

_PRESERVED_KEYS = (
    "bit_depth",
    "nclx_profile",
    "icc_profile_type",
    "chroma",
    "content_light_level",
    "pixel_aspect_ratio",
)
_QUALITY = 80  # x265's scale: higher fidelity than JPEG's 95
_MAX_UNTILED_SIZE, _TILE_SIZE = 4096, 1024  # phones decode a large image only if it is tiled


def read_heif(file: BinaryIO) -> DecodedImage:
    images = pillow_heif.open_heif(file, convert_hdr_to_8bit=False)
    image = images[images.primary_index]
    check_size(*image.size)
    pillow_heif.set_orientation(image.info)  # resets the tag, as the decoder has already applied it
    nclx = image.info.get("nclx_profile")
    return DecodedImage(
        np.atleast_3d(np.array(image))[:, : image.size[0]],
        "RGB" if image.mode.startswith("RGB") else "L",
        premultiplied=image.premultiplied_alpha,
        profile=image.info.get("icc_profile"),
        exif=image.info.get("exif"),
        xmp=image.info.get("xmp"),
        encoder_options={key: image.info[key] for key in _PRESERVED_KEYS if image.info.get(key)},
        color_codes=(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else (),
        ignored=("secondary images",) if len(images) > 1 else (),
    )


def write_heif(image: DecodedImage) -> bytes:
    alpha = ("a" if image.premultiplied else "A") * image.alpha.shape[2]
    mode = image.color_mode + alpha + ";16" * (image.pixels.dtype == np.uint16)
    size, file = image.pixels.shape[1::-1], io.BytesIO()
    pillow_heif.encode(
        mode,
        size,
        image.pixels.tobytes(),
        file,
        enc_params={"preset": "superfast"},
        tile_size=_TILE_SIZE if max(size) > _MAX_UNTILED_SIZE else 0,
        icc_profile=image.profile,
        exif=image.exif,
        xmp=image.xmp,
        **{"quality": _QUALITY} | image.encoder_options,
    )
    return file.getvalue()
