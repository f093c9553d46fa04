"""`adllie.enhance` and `adllie.restore`, and the conversion of their image types to photos and back."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from adllie.options import EnhanceOptions
from adllie.photos.network_loading import Weights, adapt_module, list_weight_files, open_network
from adllie.pipeline import Pipeline, restore_photos
from adllie_arch.errors import UserError
from adllie_model.image_io.formats.pillow import from_pillow, to_pillow
from adllie_model.image_io.metadata import get_orientation, remove_stale_metadata
from adllie_model.image_io.photo import Photo, read_photo
from adllie_model.image_io.pixels import (
    DecodedImage,
    apply_orientation,
    check_size,
    check_unit_range,
    undo_orientation,
)
from adllie_model.inference.engine import Engine
from adllie_model.runtime.device import choose_device, get_network_device

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Path = str | os.PathLike[str]
_Weights = Weights | nn.Module
_ImageT = TypeVar("_ImageT", Photo, Image.Image, np.ndarray, Tensor)
_ResultT = TypeVar("_ResultT")
_DISPLAY_INFO_KEYS = {"icc_profile", "dpi", "gamma", "chromaticity", "srgb"}


class OptionKeywords(TypedDict, total=False):
    """The fields of `EnhanceOptions`, for type checkers."""

    exposure: float
    shadows: float
    contrast: float
    saturation: float
    auto_white_balance: bool
    temperature: float
    tint: float
    denoise: float
    lock_exposure: Any
    strength: float
    strip_metadata: bool


class _Keywords(OptionKeywords, total=False):
    device: str | torch.device | None
    memory: float | None


class _DecodedInput(NamedTuple):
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


def _decode_tensor(tensor: Tensor) -> _DecodedInput:
    samples = tensor if tensor.ndim == 4 else tensor[None]
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    samples_shape = samples.shape

    def build_tensor(results: Iterator[DecodedImage]) -> Tensor:
        output = torch.empty(samples_shape, dtype=dtype, device=device)
        for sample in output:
            sample.copy_(torch.from_numpy(next(results).pixels).to(device).movedim(-1, 0).reshape(sample.shape))
        return output.view(shape)

    return _DecodedInput([_array_to_photo(_tensor_to_array(sample)) for sample in samples], build_tensor)


def _decode_pillow(image: Image.Image) -> _DecodedInput:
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
    return _DecodedInput([upright], build_pillow)


def _decode_input(image: Any) -> _DecodedInput:
    """Raises UserError if `image` is not one of the types of `adllie.enhance`."""
    if isinstance(image, str | os.PathLike):
        return _DecodedInput([read_photo(Path(image).expanduser())], next)
    if isinstance(image, Photo):
        return _DecodedInput([image], next)
    if isinstance(image, Image.Image):
        return _decode_pillow(image)
    if isinstance(image, Tensor):
        return _decode_tensor(image)
    if isinstance(image, np.ndarray):
        shape = image.shape
        return _DecodedInput([_array_to_photo(image)], lambda results: next(results).pixels.reshape(shape))
    if isinstance(image, list | tuple):
        items = [_decode_input(item) for item in image]
        builders = [item.build_result for item in items]
        photos = [photo for item in items for photo in item.photos]
        return _DecodedInput(photos, lambda results: [build_result(results) for build_result in builders])
    raise UserError(f"cannot enhance a {type(image).__name__}: pass a path, a PIL image, an array or a tensor")


@functools.lru_cache(1)
def _load_cached_engine(
    files: tuple[Path, ...], mtimes: tuple[object, ...], device: Any, memory: float | None
) -> Engine:
    return Engine(open_network(files), device, memory)


@contextlib.contextmanager
def open_engine(weights: _Weights, device: Any, memory: float | None) -> Iterator[Engine]:
    if isinstance(weights, nn.Module):
        device = choose_device(device or get_network_device(weights))
        with adapt_module(weights, device) as network:
            yield Engine(network, device, memory)
        return
    files = tuple(path.expanduser().absolute() for path in list_weight_files(weights))
    mtimes = tuple(path.exists() and path.stat().st_mtime_ns for path in files)
    yield _load_cached_engine(files, mtimes, device, memory)


def parse_keywords(keywords: OptionKeywords, photos: list[DecodedImage]) -> tuple[EnhanceOptions, DecodedImage | None]:
    """Return the options, and the reference photo of `lock_exposure`."""
    lock = keywords.get("lock_exposure")
    references = [] if lock is None or lock is False else photos if lock is True else _decode_input(lock).photos
    values: dict[str, Any] = {**keywords, "lock_exposure": bool(references)}
    return EnhanceOptions(**values), next(iter(references), None)


def _check_result(result: _ResultT | UserError, index: int, photo_count: int) -> _ResultT:
    if isinstance(result, UserError):
        raise UserError(f"cannot enhance image {index} of the batch: {result}") if photo_count > 1 else result
    return result


@overload
def enhance(image: _Path, weights: _Weights = None, **keywords: Unpack[_Keywords]) -> Photo: ...
@overload
def enhance(image: _ImageT, weights: _Weights = None, **keywords: Unpack[_Keywords]) -> _ImageT: ...
@overload
def enhance(image: list[_ImageT], weights: _Weights = None, **keywords: Unpack[_Keywords]) -> list[_ImageT]: ...
@overload
def enhance(image: Sequence[Any], weights: _Weights = None, **keywords: Unpack[_Keywords]) -> list[Any]: ...
def enhance(
    image: Any,
    weights: _Weights = None,
    *,
    device: str | torch.device | None = None,
    memory: float | None = None,
    **options: Unpack[OptionKeywords],
) -> Any:
    """Denoise and brighten an image of any size. The input is not modified.

    | `image` | the result |
    |---|---|
    | a path | a `Photo`: `.save(path)` writes it with its metadata, and `np.asarray` gives its upright pixels |
    | the path of a raw file | a `Photo` in 16-bit sRGB, to save under another suffix, such as .tif |
    | a PIL image | a PIL image with the same `info` |
    | an array, (H, W) or (H, W, C) | an array of the same shape and type |
    | a tensor, (H, W), (C, H, W) or (B, C, H, W) | a tensor of the same shape, type and device |
    | a list of these | a list of results |

    Channels are grey or RGB, then any alpha. Values are uint8, uint16, or float on [0, 1]. `weights` is a packaged
    model's name, a checkpoint, a list of its files, or any module from RGB to RGB, which keeps its modes and device.

    `exposure` is in EV, from -5 to 5, relative to the automatic exposure. `shadows` is the local lift, from 0 to 2.
    `contrast`, `saturation`, `temperature` (blue to amber) and `tint` (green to magenta) run from -1 to 1; the last two
    add to `auto_white_balance`. `denoise` runs from 0, the input's noise, to 1. `lock_exposure=True` gives a list or
    batch the automatic exposure and white balance of its first image; an image in place of True is the reference
    instead. All of these raise UserError for a network without `needs_tone_mapping`.

    `strength` blends the input, 0, with the final result, 1. `strip_metadata` omits EXIF, GPS, XMP, IPTC and comments.
    `memory` is the network's budget in GB. A larger image is tiled, or refused if the network has global context.
    """
    photos, build_result = _decode_input(image)
    enhance_options, reference = parse_keywords(options, photos)
    with open_engine(weights, device, memory) as engine:
        pipeline = Pipeline(enhance_options, engine.network.needs_tone_mapping, engine.device, reference)
        inputs = (((index, srgb), noisy) for index, (srgb, noisy) in enumerate(map(pipeline.prepare_input, photos)))
        results = pipeline.enhance_arrays(engine, inputs, len(photos), is_raw=lambda item: photos[item[0]].is_raw)
        return build_result(
            pipeline.blend_result(photos[index], srgb, _check_result(enhanced, index, len(photos)))
            for (index, srgb), enhanced in results
        )


class RestoredPhoto:
    """The result of `adllie.restore`. It holds a copy of the input and the network's output, but not the network."""

    def __init__(self, decoded: _DecodedInput, engine: Engine) -> None:
        self._photos = [photo.replace_fields(pixels=photo.pixels.copy()) for photo in decoded.photos]
        results = enumerate(restore_photos(engine, self._photos))
        self._restorations = [_check_result(result, index, len(self._photos)) for index, result in results]
        self._build_result = decoded.build_result
        self._needs_tone_mapping, self._device = engine.network.needs_tone_mapping, engine.device

    def render(self, **options: Unpack[OptionKeywords]) -> Any:
        """Return what `adllie.enhance` returns for these `options`, up to rounding, without running the network."""
        enhance_options, reference = parse_keywords(options, self._photos)
        pipeline = Pipeline(enhance_options, self._needs_tone_mapping, self._device, reference)
        return self._build_result(map(pipeline.render_photo, self._restorations))


def restore(
    image: Any, weights: _Weights = None, *, device: str | torch.device | None = None, memory: float | None = None
) -> RestoredPhoto:
    """Run the network once, for any number of calls to `RestoredPhoto.render`. The arguments are `enhance`'s."""
    decoded = _decode_input(image)
    with open_engine(weights, device, memory) as engine:
        return RestoredPhoto(decoded, engine)
