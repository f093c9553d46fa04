"""Applies a PDS attack to a photo of any size."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adllie_model.image_io.color import apply_visible_edit, get_intermediate_dtype, to_visible_srgb
from adllie_model.image_io.metadata import remove_orientation
from adllie_model.image_io.photo import SUFFIXES, Photo, encode_photo
from adllie_model.image_io.pixels import from_unit_range, to_unit_range
from adllie_model.pds import Attack, apply_attack, compress_jpeg

_STRIP_ROWS = 512
_DEMOSAIC_MARGIN_ROWS = 2  # even, to preserve the Bayer pattern
_JPEG_MARGIN_ROWS = 16  # one block of subsampled chroma


def _map_strips(pixels: np.ndarray, function: Callable[[Tensor, int], Tensor], margin_rows: int) -> np.ndarray:
    """Call `function` with each strip of rows and its index, as an attack needs about 100 bytes per pixel."""
    result = np.empty(pixels.shape, get_intermediate_dtype(pixels))
    for strip_index, top in enumerate(range(0, len(pixels), _STRIP_ROWS)):
        top_margin = min(top, margin_rows)
        strip = to_unit_range(pixels[top - top_margin : top + _STRIP_ROWS + margin_rows].transpose(2, 0, 1))
        output = function(torch.from_numpy(strip)[None], strip_index)[0].permute(1, 2, 0).numpy()
        result[top : top + _STRIP_ROWS] = from_unit_range(output[top_margin:][:_STRIP_ROWS], result.dtype)
    return result


def encode_attacked_photo(
    path: Path, photo: Photo, attack: Attack, noise_only: bool, jpeg_quality: int | None
) -> bytes:
    """Return the content of `path`. It has no EXIF orientation, as programs that score it seldom read one."""

    def attack_strip(strip: Tensor, strip_index: int) -> Tensor:
        return apply_attack(strip, attack._replace(seed=attack.seed.long() + strip_index), noise_only)

    srgb = to_visible_srgb(photo)
    attacked = _map_strips(srgb, attack_strip, _DEMOSAIC_MARGIN_ROWS)
    is_jpeg_file = SUFFIXES.get(path.suffix.lower()) == "jpeg"
    if jpeg_quality and not is_jpeg_file:
        attacked = _map_strips(attacked, lambda strip, _: compress_jpeg(strip, jpeg_quality), _JPEG_MARGIN_ROWS)
    result = remove_orientation(apply_visible_edit(photo, srgb, attacked))
    if jpeg_quality and is_jpeg_file:  # the file's own encoding is the only compression
        result = result.replace_fields(
            format="jpeg",
            suffix=None,
            encoder_options={"quality": jpeg_quality, "subsampling": "4:2:0"},
            format_metadata=photo.format_metadata if photo.format == "jpeg" else {},
        )
    return encode_photo(path, result)
