"""`adllie.enhance`, and `adllie.restore`, which separates the network from the tone mapping."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from adllie.photos.image_types import DecodedInput, decode_input
from adllie.photos.input_gain import apply_input_gain, measure_input_gain
from adllie.photos.module_adapter import adapt_module
from adllie.photos.network_loading import Weights, list_weight_files, open_network
from adllie.photos.settings import Settings
from adllie.photos.transparency import apply_visible_edit, to_visible_srgb
from adllie_arch.errors import UserError
from adllie_arch.tone_mapping import ToneControls
from adllie_model.image_io import metadata
from adllie_model.image_io.pixels import DecodedImage, from_unit_range
from adllie_model.inference.engine import Engine
from adllie_model.inference.forward import get_network_device
from adllie_model.inference.tiling import ProgressCallback, ignore_progress
from adllie_model.inference.tone import ToneOptions, tone_map_array
from adllie_model.runtime.device import choose_device

_Edit = tuple[DecodedImage, np.ndarray, np.ndarray]  # a photo, and its sRGB pixels before and after


@functools.lru_cache(1)
def _load_cached_engine(
    files: tuple[Path, ...], mtimes: tuple[object, ...], device: Any, memory: float | None
) -> Engine:
    return Engine(open_network(files), device, memory)


@contextlib.contextmanager
def _open_engine(weights: Weights | nn.Module, device: Any, memory: float | None) -> Iterator[Engine]:
    if isinstance(weights, nn.Module):
        device = choose_device(device or get_network_device(weights))
        with adapt_module(weights, device) as network:
            yield Engine(network, device, memory)
        return
    files = tuple(path.expanduser().absolute() for path in list_weight_files(weights))
    mtimes = tuple(path.exists() and path.stat().st_mtime_ns for path in files)
    yield _load_cached_engine(files, mtimes, device, memory)


def _run_engine(
    engine: Engine,
    photos: list[DecodedImage],
    tone: ToneOptions | None,
    get_output_dtype: Callable[[np.ndarray], np.dtype],
    input_gains: Iterable[float],
    progress_callback: ProgressCallback = ignore_progress,
) -> Iterator[_Edit]:
    inputs = (
        ((photo, srgb), apply_input_gain(srgb, gain))
        for photo, srgb, gain in zip(photos, map(to_visible_srgb, photos), input_gains, strict=True)
    )
    results = engine.enhance_arrays(inputs, len(photos), progress_callback, tone, get_output_dtype)
    for index, ((photo, before), after) in enumerate(results):
        if isinstance(after, UserError):
            raise UserError(f"cannot enhance image {index} of the batch: {after}") if len(photos) > 1 else after
        assert after is not None
        yield photo, before, after


def _apply_exposure_lock(settings: Settings, lock_exposure: Any, photos: list[DecodedImage]) -> Settings:
    if lock_exposure is None or lock_exposure is False:
        return settings
    references = photos if lock_exposure is True else decode_input(lock_exposure).photos
    return settings.lock_exposure(references[0]) if references else settings


def _build_result(decoded: DecodedInput, edits: Iterator[_Edit], settings: Settings) -> Any:
    """`edits` is lazy, and is not computed at a strength of 0."""
    if settings.strength:
        results = (apply_visible_edit(*edit, settings.strength) for edit in edits)
    else:
        results = (photo.replace_fields(pixels=photo.pixels.copy()) for photo in decoded.photos)
    return decoded.build_result(map(metadata.strip_metadata, results) if settings.strip_metadata else results)


def enhance(
    image: Any,
    weights: Weights | nn.Module = None,
    *,
    exposure: float = 0.0,
    shadows: float = 1.0,
    denoise: float = 1.0,
    lock_exposure: Any = False,
    strength: float = 1.0,
    strip_metadata: bool = False,
    device: str | torch.device | None = None,
    memory: float | None = None,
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
    `denoise` runs from 0, the input's noise, to 1. `lock_exposure=True` gives a list or batch the automatic exposure
    of its first image; an image in place of True is the reference instead. These four raise UserError for a network
    without `needs_tone_mapping`.

    `strength` blends the input, 0, with the final result, 1. `strip_metadata` omits EXIF, GPS, XMP, IPTC and comments.
    `memory` is the network's budget in GB. A larger image is tiled, or refused if the network has global context.
    """
    settings = Settings(strength, strip_metadata, ToneOptions(ToneControls(exposure, shadows), denoise))
    decoded = decode_input(image)
    settings = _apply_exposure_lock(settings, lock_exposure, decoded.photos)
    with _open_engine(weights, device, memory) as engine:
        settings.check_tone_options(engine.network.needs_tone_mapping)
        input_gains = map(settings.get_input_gain, decoded.photos)
        edits = _run_engine(engine, decoded.photos, settings.tone, settings.get_output_dtype, input_gains)
        return _build_result(decoded, edits, settings)


class RestoredPhoto:
    """The result of `adllie.restore`. It holds a copy of the input and the network's output, but not the network."""

    def __init__(
        self, decoded: DecodedInput, engine: Engine, progress_callback: ProgressCallback = ignore_progress
    ) -> None:
        photos = [photo.replace_fields(pixels=photo.pixels.copy()) for photo in decoded.photos]
        self._decoded = decoded._replace(photos=photos)
        self._input_gains = list(map(measure_input_gain, photos))
        # An untiled result stays float32, as in `enhance`, so that both round only once.
        edits = _run_engine(engine, photos, None, lambda _: np.dtype(np.float32), self._input_gains, progress_callback)
        self._edits = [(photo, before, after.copy()) for photo, before, after in edits]  # releases pinned memory
        # `render` may run while another thread runs the network, and MPS operators in two threads abort the process.
        self._device = torch.device("cpu") if engine.device.type == "mps" else engine.device
        self._needs_tone_mapping = engine.network.needs_tone_mapping

    def map_edits(self, function: Callable[[DecodedImage, np.ndarray, np.ndarray], _Edit]) -> "RestoredPhoto":
        """Return a copy with each (photo, its sRGB pixels, network output) replaced by its result under `function`."""
        result = copy.copy(self)
        result._edits = [function(*edit) for edit in self._edits]
        result._decoded = self._decoded._replace(photos=[photo for photo, _, _ in result._edits])
        return result

    def render(
        self,
        *,
        exposure: float = 0.0,
        shadows: float = 1.0,
        denoise: float = 1.0,
        lock_exposure: Any = False,
        strength: float = 1.0,
        strip_metadata: bool = False,
    ) -> Any:
        """Return what `adllie.enhance` returns for these keywords, up to rounding, without running the network."""
        settings = Settings(strength, strip_metadata, ToneOptions(ToneControls(exposure, shadows), denoise))
        settings = _apply_exposure_lock(settings, lock_exposure, self._decoded.photos)
        settings.check_tone_options(self._needs_tone_mapping)

        def finish_edit(edit: _Edit, restored_gain: float) -> _Edit:
            photo, before, after = edit
            gain = settings.locked_input_gain or restored_gain
            noisy, restored = apply_input_gain(before, gain), apply_input_gain(after, gain / restored_gain)
            dtype = settings.get_output_dtype(noisy)
            if self._needs_tone_mapping:
                return photo, before, tone_map_array(noisy, restored, settings.tone, self._device, dtype)
            return photo, before, from_unit_range(restored, dtype) if restored.dtype.kind == "f" else restored

        return _build_result(self._decoded, map(finish_edit, self._edits, self._input_gains), settings)


def restore(
    image: Any,
    weights: Weights | nn.Module = None,
    *,
    device: str | torch.device | None = None,
    memory: float | None = None,
) -> RestoredPhoto:
    """Run the network once, for any number of calls to `RestoredPhoto.render`. The arguments are `enhance`'s."""
    decoded = decode_input(image)
    with _open_engine(weights, device, memory) as engine:
        return RestoredPhoto(decoded, engine)
