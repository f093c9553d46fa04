"""Converts the image types of the Python API to decoded images, and the results back to the same types."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adllie_arch.errors import UserError
from adllie_model.image_io.formats.pillow import from_pillow, to_pillow
from adllie_model.image_io.metadata import get_orientation, remove_stale_metadata
from adllie_model.image_io.photo import Photo, read_photo
from adllie_model.image_io.pixels import DecodedImage, apply_orientation, check_size, check_unit_range, undo_orientation

_DISPLAY_INFO_KEYS = {"icc_profile", "dpi", "gamma", "chromaticity", "srgb"}


class DecodedInput(NamedTuple):
    photos: list[DecodedImage]  # may share memory with the input
    build_result: Callable[[Iterator[DecodedImage]], Any]  # consumes one result for each photo


def _array_to_photo(array: np.ndarray) -> DecodedImage:
    if array.ndim not in (2, 3) or not 1 <= np.atleast_3d(array).shape[2] <= 4:
        raise UserError(
            "pass an array as (H, W) or (H, W, C), or a tensor as (C, H, W) or (B, C, H, W), with C of 1 to 4"
        )
    check_size(array.shape[1], array.shape[0])
    if array.dtype.kind == "f":
        check_unit_range(array)
    elif array.dtype.char not in "BH":
        raise UserError(f"{array.dtype} has no defined white level: pass uint8, uint16, or float on [0, 1]")
    pixels = np.atleast_3d(array)
    return Photo(pixels, "L" if pixels.shape[2] < 3 else "RGB")


def _tensor_to_array(tensor: Tensor) -> np.ndarray:
    """Transposes on the tensor's device, where it is fastest."""
    pixels = (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).detach().contiguous().cpu()
    return (pixels.float() if pixels.dtype == torch.bfloat16 else pixels).numpy()


def _decode_tensor(tensor: Tensor) -> DecodedInput:
    samples = tensor if tensor.ndim == 4 else tensor[None]
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    samples_shape = samples.shape

    def build_tensor(results: Iterator[DecodedImage]) -> Tensor:
        output = torch.empty(samples_shape, dtype=dtype, device=device)
        for sample in output:
            sample.copy_(torch.from_numpy(next(results).pixels).to(device).movedim(-1, 0).reshape(sample.shape))
        return output.view(shape)

    return DecodedInput([_array_to_photo(_tensor_to_array(sample)) for sample in samples], build_tensor)


def _decode_pillow(image: Image.Image) -> DecodedInput:
    photo = from_pillow(image)
    if image.mode == "F":
        check_unit_range(photo.pixels)
    orientation = get_orientation(photo.exif)
    info = {key: value for key, value in image.info.items() if key != "transparency"}

    def build_pillow(results: Iterator[DecodedImage]) -> Image.Image:
        result = remove_stale_metadata(next(results))
        output = to_pillow(result.replace_fields(pixels=undo_orientation(result.pixels, orientation)))
        is_stripped = not result.format_metadata
        output.info = {key: value for key, value in info.items() if not is_stripped or key in _DISPLAY_INFO_KEYS}
        for key, value in (("exif", result.exif), ("xmp", result.xmp)):
            if value and (is_stripped or key in info):
                output.info[key] = value
        return output

    # `strip_metadata` clears `format_metadata`.
    upright = photo.replace_fields(pixels=apply_orientation(photo.pixels, orientation), format_metadata={"info": info})
    return DecodedInput([upright], build_pillow)


def decode_input(image: Any) -> DecodedInput:
    """Raises UserError if `image` is not one of the types of `adllie.enhance`."""
    if isinstance(image, str | os.PathLike):
        return DecodedInput([read_photo(Path(image).expanduser())], next)
    if isinstance(image, Photo):
        return DecodedInput([image], next)
    if isinstance(image, Image.Image):
        return _decode_pillow(image)
    if isinstance(image, Tensor):
        return _decode_tensor(image)
    if isinstance(image, np.ndarray):
        shape = image.shape
        return DecodedInput([_array_to_photo(image)], lambda results: next(results).pixels.reshape(shape))
    if isinstance(image, list | tuple):
        items = [decode_input(item) for item in image]
        builders = [item.build_result for item in items]
        photos = [photo for item in items for photo in item.photos]
        return DecodedInput(photos, lambda results: [build_result(results) for build_result in builders])
    raise UserError(f"cannot enhance a {type(image).__name__}: pass a path, a PIL image, an array or a tensor")
