"""The stages that enhance a photo or a frame: input gain, restoration, tone mapping, and blending."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adllie.options import EnhanceOptions
from adllie_arch import tone_mapping
from adllie_arch.cpu.patches import run_tasks
from adllie_arch.errors import UserError
from adllie_arch.tone_mapping import ToneControls
from adllie_model.image_io.color import apply_visible_edit, get_intermediate_dtype, to_visible_srgb
from adllie_model.image_io.metadata import strip_metadata
from adllie_model.image_io.pixels import (
    DecodedImage,
    ImageT,
    from_unit_range,
    iterate_row_slices,
    to_unit_range,
)
from adllie_model.inference.batch_runner import Smoother
from adllie_model.inference.engine import Engine, Item, ignore_progress
from adllie_model.inference.tiling import ProgressCallback
from adllie_model.inference.transfer import Image, quantize_images, upload_images, upload_tensor
from adllie_model.runtime.device import use_precision
from adllie_model.srgb import apply_soft_gain, decode_srgb, encode_srgb

_CPU, _UINT16, _FLOAT32 = torch.device("cpu"), np.dtype(np.uint16), np.dtype(np.float32)
_RESIDUAL_GAIN = 3  # the part of the automatic gain, on sRGB values, that the input gain leaves to the tone mapping
_HIGHLIGHT_QUANTILE, _HIGHLIGHT_LEVEL = 0.99, 0.6  # it leaves less while the highlights are below this level
# The camera curve of raw files, fitted by eye to Nikon's and Canon's previews. The pivot is the value that it keeps.
_CURVE_TOE, _CURVE_SLOPE, _CURVE_PIVOT = 8 / 255, 1.45, 0.35
_RAW_LOG_GAIN_WEIGHTS = (0.6, 0.3)  # of the global and the shadow gain; in full, they would undo that curve
_CPU_STRIP_PIXELS = 2**16  # fits in the cache
_GPU_STRIP_PIXELS = 2**22  # amortizes the kernel launches, in about 0.4 GB

_get_stream = functools.cache(torch.cuda.Stream)  # one for each device, as each stream has its own memory pool


def sample_pixels(pixels: Any) -> Any:
    """Return the pixels of an (H, W, 3) array or tensor that determine its input gain and automatic exposure."""
    return pixels[np.ix_(*(tone_mapping.compute_sample_indices(side).numpy() for side in pixels.shape[:2]))]


def _apply_camera_curve(image: Tensor) -> Tensor:
    """Give a (B, 3, H, W) development the black and contrast of a camera's JPEG, which the tone mapping expects.

    Without a toe, the gain would turn flare, dark current and the network's residual errors into a colored veil.
    """
    squared_level = image.mean(1, keepdim=True).square()
    image = (image * (squared_level * (1 + _CURVE_TOE**2) / (squared_level + _CURVE_TOE**2))).clamp(0, 1)
    return (_CURVE_SLOPE * image.logit() + (1 - _CURVE_SLOPE) * math.log(_CURVE_PIVOT / (1 - _CURVE_PIVOT))).sigmoid()


def _estimate_exposure(thumbnail: Tensor, has_camera_curve: bool) -> Tensor:
    exposure = tone_mapping.estimate_exposure(thumbnail)
    for index, weight in enumerate(_RAW_LOG_GAIN_WEIGHTS if has_camera_curve else ()):
        exposure[:, index] *= weight
    return exposure


def _measure_exposure(srgb: np.ndarray, needs_camera_curve: bool = False) -> Tensor:
    with use_precision(_CPU):
        samples = upload_images([sample_pixels(srgb)], _CPU)
        samples = _apply_camera_curve(samples) if needs_camera_curve else samples
        return _estimate_exposure(tone_mapping.compute_thumbnail(samples), needs_camera_curve)


def _to_linear_gain(srgb_gain: float, level: float) -> float:
    before, after = decode_srgb(max(level, 1e-9) * np.array([1, srgb_gain]))
    return float(after / before)


def measure_input_gain(photo: DecodedImage, needs_tone_mapping: bool = True) -> float:
    """Return the linear gain that precedes the network, which is 1 unless `photo` is from a raw file and dark.

    The network and the tone mapping are made for 8-bit photos, whose lowest levels are mostly rounding error and
    compression artifacts. They would smooth away the detail and color that a raw file has there. The camera curve
    needs a nearly normal exposure, or it would make the shadows black.
    """
    if not photo.is_raw:
        return 1.0
    samples = sample_pixels(to_visible_srgb(photo))
    automatic_gain = math.exp(_measure_exposure(samples)[0, 0])
    gain = max(_to_linear_gain(automatic_gain / _RESIDUAL_GAIN, float(to_unit_range(samples).mean())), 1.0)
    if not needs_tone_mapping:
        return gain
    thumbnail = tone_mapping.compute_thumbnail(upload_images([samples], _CPU))
    highlight = max(float(thumbnail.amax(1).quantile(_HIGHLIGHT_QUANTILE)), 1e-9)
    return max(gain, _to_linear_gain(min(_HIGHLIGHT_LEVEL / highlight, automatic_gain), highlight))


def _apply_input_gain(srgb: np.ndarray, gain: float) -> np.ndarray:
    """Return `srgb` itself for a linear `gain` of 1, and uint16 sRGB otherwise."""
    if gain == 1:
        return srgb
    table = from_unit_range(encode_srgb(apply_soft_gain(decode_srgb(np.linspace(0, 1, 2**16)), gain)), _UINT16)
    result = np.empty(srgb.shape, _UINT16)
    for rows in iterate_row_slices(srgb):
        result[rows] = table[from_unit_range(to_unit_range(srgb[rows]), _UINT16)]
    return result


def _to_array(restored: Image, dtype: np.dtype) -> np.ndarray:
    """Return the engine's output as clamped (H, W, 3), with at least the precision of `dtype`."""
    if isinstance(restored, Tensor):
        return quantize_images(restored[None], dtype)[0].cpu().numpy()
    return from_unit_range(restored, dtype) if restored.dtype.kind == "f" else restored


class Restoration(NamedTuple):
    """A photo after the network, from which `Pipeline.render_photo` makes the result for any options."""

    photo: DecodedImage
    srgb: np.ndarray  # from `to_visible_srgb`
    restored: np.ndarray  # includes `input_gain`; float32 unless it was tiled, so that a result is rounded only once
    input_gain: float


def restore_photos(
    engine: Engine, photos: list[DecodedImage], progress_callback: ProgressCallback = ignore_progress
) -> Iterator[Restoration | UserError]:
    """Run the stages that depend on no option, and yield each photo's restoration or error."""
    gains = (measure_input_gain(photo, engine.network.needs_tone_mapping) for photo in photos)
    items = zip(photos, map(to_visible_srgb, photos), gains, strict=True)
    inputs = (((photo, srgb, gain), _apply_input_gain(srgb, gain)) for photo, srgb, gain in items)
    for (photo, srgb, gain), output in engine.restore_arrays(inputs, len(photos), progress_callback):
        yield output if isinstance(output, UserError) else Restoration(photo, srgb, _to_array(output, _FLOAT32), gain)


class Pipeline:
    """The stages for one set of `options`, after a network that runs on `device`. Its methods are thread-safe.

    With a `reference`, every photo gets its input gain and automatic exposure.
    """

    def __init__(
        self,
        options: EnhanceOptions,
        needs_tone_mapping: bool,
        device: torch.device,
        reference: DecodedImage | None = None,
    ) -> None:
        if options.has_tone_changes and not needs_tone_mapping:
            raise UserError(
                "these weights set the exposure themselves, so the controls of tone, colour and denoising do not "
                "apply: omit them and adjust strength, or use the default weights"
            )
        self.options, self._needs_tone_mapping = options, needs_tone_mapping
        self._controls = ToneControls(*(getattr(options, name) for name in ToneControls._fields))
        # The network may be running in another thread, and MPS operators in two threads abort the process.
        self._device = _CPU if device.type == "mps" else device
        self._locked_gain = self._locked_exposure = None
        # Any other reference has no input gain, without which the curve would make a dark raw file's shadows black.
        self._allows_camera_curve = reference is None or reference.is_raw
        if reference is not None:
            self._locked_gain = measure_input_gain(reference, needs_tone_mapping)
            srgb = _apply_input_gain(to_visible_srgb(reference), self._locked_gain)
            self._locked_exposure = _measure_exposure(srgb, reference.is_raw)

    def prepare_input(self, photo: DecodedImage) -> tuple[np.ndarray, np.ndarray]:
        """Return the photo's sRGB pixels before the input gain, for `blend_result`, and after it."""
        srgb = to_visible_srgb(photo)
        return srgb, _apply_input_gain(srgb, self._locked_gain or measure_input_gain(photo, self._needs_tone_mapping))

    def enhance_arrays(
        self,
        engine: Engine,
        inputs: Iterable[tuple[Item, np.ndarray]],
        image_count: int,
        progress_callback: ProgressCallback = ignore_progress,
        get_frame_weight: Callable[[Item], float] | None = None,
        is_raw: Callable[[Item], bool] = lambda item: False,
    ) -> Iterator[tuple[Item, np.ndarray | UserError]]:
        """Restore and tone-map each input, as `Engine.restore_arrays` describes. A video's exposure is averaged too."""

        def finish_output(entry: tuple[Item, np.ndarray], output: Image | UserError) -> tuple[Item, Any]:
            if isinstance(output, UserError) or not self.options.strength:
                return entry[0], output
            return entry[0], self._tone_map(entry[1], output, is_raw(entry[0]), smoother, entry)

        get_weight = (lambda entry: get_frame_weight(entry[0])) if get_frame_weight else None
        smoother, entries = Smoother(get_weight), (((item, image), image) for item, image in inputs)
        if not (self.options.strength and self.options.denoise):  # the network's output would have no weight
            return itertools.starmap(finish_output, entries)
        # Unlike a loop, `starmap` does not keep an output in memory while the next image is restored.
        outputs = engine.restore_arrays(entries, image_count, progress_callback, get_weight)
        return itertools.starmap(finish_output, outputs)

    def blend_result(self, photo: ImageT, srgb: np.ndarray, enhanced: np.ndarray) -> ImageT:
        """Return `enhanced` at the options' strength, in the color space, dtype and alpha of `photo`."""
        if self.options.strength:
            gamut_weight = min(1 + self.options.saturation, 1)
            result = apply_visible_edit(photo, srgb, enhanced, self.options.strength, gamut_weight)
            if photo.is_raw:  # enhancing the result again must not repeat the camera curve
                result = result.replace_fields(format=None)
        else:
            result = photo.replace_fields(pixels=photo.pixels.copy())
        return strip_metadata(result) if self.options.strip_metadata else result

    def render_photo(self, restoration: Restoration) -> DecodedImage:
        """Run the stages that follow the network."""
        photo, srgb, restored, restored_gain = restoration
        if self.options.strength:
            gain = self._locked_gain or restored_gain
            noisy, restored = _apply_input_gain(srgb, gain), _apply_input_gain(restored, gain / restored_gain)
            restored = self._tone_map(noisy, restored, photo.is_raw, Smoother())
        return self.blend_result(photo, srgb, restored)

    def _tone_map(
        self, noisy: np.ndarray, restored: Image, is_raw: bool, smoother: Smoother, item: Any = None
    ) -> np.ndarray:
        """Mix `restored` with `noisy` by `denoise`, and tone-map it. Only one strip at a time is converted to float."""
        device, options, (height, width) = self._device, self.options, noisy.shape[:2]
        # An 8-bit result that is blended needs more precision.
        dtype = noisy.dtype if noisy.dtype == np.uint8 and options.strength == 1 else get_intermediate_dtype(noisy)
        output = restored.to(device).permute(1, 2, 0) if isinstance(restored, Tensor) else restored

        def upload_mix(select: Callable[[Any], Any]) -> Tensor:
            part = select(output)
            values = part.permute(2, 0, 1)[None].clamp(0, 1) if torch.is_tensor(part) else upload_images([part], device)
            if options.denoise != 1:
                values.lerp_(upload_images([select(noisy)], device).to(values.dtype), 1 - options.denoise)
            values = values.contiguous()
            return _apply_camera_curve(values) if is_raw and self._allows_camera_curve else values

        def map_strip(top: int) -> None:
            strip = upload_mix(lambda pixels: pixels[top : top + row_count])
            strip = tone_mapping.apply_parameters(strip, parameters, top, height)
            torch.from_numpy(result[top : top + row_count]).copy_(quantize_images(strip, dtype)[0])

        # On the current stream, the download would wait for the network's next batch, and then leave the device idle.
        stream = torch.cuda.stream(_get_stream(device)) if device.type == "cuda" else contextlib.nullcontext()
        with stream, use_precision(device):
            if not self._needs_tone_mapping:
                return _to_array(restored, dtype)
            thumbnail = tone_mapping.compute_thumbnail(upload_mix(sample_pixels))
            if self._locked_exposure is None:
                statistics = {"exposure": _estimate_exposure(thumbnail, is_raw)}
                exposure = smoother.smooth_statistics([item], statistics)["exposure"]
            else:
                exposure = upload_tensor(self._locked_exposure, device)
            parameters = tone_mapping.build_parameters(thumbnail, exposure, self._controls)
            result = np.empty(noisy.shape, dtype)
            row_count = max((_CPU_STRIP_PIXELS if device == _CPU else _GPU_STRIP_PIXELS) // width, 1)
            run_tasks(map_strip, range(0, height, row_count), use_workers=device == _CPU)
        return result
