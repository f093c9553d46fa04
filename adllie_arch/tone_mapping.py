"""Non-learned tone mapping, applied after a network that preserves the input's exposure.

    thumbnail = compute_thumbnail(image)
    exposure = estimate_exposure(thumbnail)  # a series or a video shares or smooths this
    parameters = build_parameters(thumbnail, exposure)
    result = apply_parameters(image, parameters)  # or tile by tile

Images are (B, 3, H, W) sRGB on [0, 1]. No step reads a tensor on the host, so all export to ONNX at any image size.
The estimates are (B, 1, 1, 1), and continuous in the pixels, so they suit video.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adllie_arch.backbone import Backbone
from adllie_arch.precision import promote_to_float32

THUMBNAIL_SIZE = 128
_POOL_SIZE = 4
_SAMPLE_COUNT = THUMBNAIL_SIZE * _POOL_SIZE

LEVEL = 1 / 255  # one 8-bit level
SHOULDER_END = 245 * LEVEL  # no value is raised above this, and values above it are unchanged
_CHROMA_OFFSET = 4 * LEVEL
_EPSILON = 1e-6

# The constants of the estimates were chosen on the development photos of docs/results.md.
_MAX_GAIN, _MAX_SHADOW_GAIN = 24.0, 7.0
_TARGET_MEAN, _TARGET_HIGHLIGHT, _TARGET_SHADOW = 125 * LEVEL, 180 * LEVEL, 120 * LEVEL
_NIGHT_LOG_OFFSET = 0.25  # lowers the log of _TARGET_SHADOW in a night scene
_BACKLIGHT_LOG_OFFSET = 0.4  # raises it for a subject in front of daylight
_MAX_BLACK_LEVEL, _MIN_GREEN_CAST, _MAX_GREEN_EXCESS = 6 * LEVEL, LEVEL, 3 * LEVEL

_LOG_GAIN_PER_EV = math.log(2) / 2.2  # gains multiply gamma-encoded values
_EXTRA_LOG_SHADOW_GAIN = math.log(2.5)  # added at shadows=2
_MAX_LOG_SHADOW_GAIN = 2.1  # the mapping is monotonic up to 2.25
_LOG_OFFSET = 5 * LEVEL
_FILTER_RADIUS = 6  # in thumbnail pixels
_EDGE_VARIANCE = 0.02  # of log brightness; the guided filter preserves variations above this
_DETAIL_WEIGHT = 0.6  # 0 is one global curve; 1 preserves all local contrast


_LUMA_WEIGHTS = (0.2126, 0.7152, 0.0722)
_LOG_GAIN_PER_TEMPERATURE, _LOG_GAIN_PER_TINT = 0.25, 0.2  # of red against blue, and of both against green
_MAX_LOG_CAST = 0.35


class ToneControls(NamedTuple):
    """The user's adjustments, as `adllie.enhance` describes them. Each step is skipped at its default."""

    exposure: float = 0
    shadows: float = 1
    contrast: float = 0
    saturation: float = 0
    auto_white_balance: bool = False
    temperature: float = 0
    tint: float = 0


DEFAULT_CONTROLS = ToneControls()


class ToneParameters(NamedTuple):
    """The first five are (B, 1, 1, 1). `gain` is at least 1, and `attenuation` at most 1."""

    gain: Tensor
    attenuation: Tensor
    log_shadow_gain: Tensor
    black_level: Tensor
    green_cast: Tensor
    coefficients: Tensor  # thumbnail-sized slope and offset, from log brightness to log illumination
    channel_gains: Tensor | None  # (B, 3, 1, 1), for the white balance
    controls: ToneControls


def compute_sample_indices(length: int, device: torch.device | None = None) -> Tensor:
    """Return the rows or columns that `compute_thumbnail` reads along a side of `length` pixels.

    An image reduced to these rows and columns has the same thumbnail, so a large array needs no conversion.
    """
    return (2 * torch.arange(_SAMPLE_COUNT, device=device) + 1) * length // (2 * _SAMPLE_COUNT)


def compute_thumbnail(image: Tensor) -> Tensor:
    """Reduce (B, 3, H, W) to (B, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE), whatever the aspect ratio."""
    for axis in (2, 3):
        image = image.index_select(axis, compute_sample_indices(image.shape[axis], image.device))
    return F.avg_pool2d(promote_to_float32(image).clamp(0, 1), _POOL_SIZE)


def _upsample_axis(planes: Tensor, axis: int, start: int, count: int, length: int) -> Tensor:
    """Linearly resize `axis` (2 or 3) of thumbnail-sized `planes` to `length`; return `count` pixels from `start`."""
    pixel_index = torch.arange(count, device=planes.device) + start
    position = ((pixel_index.to(planes.dtype) + 0.5) * THUMBNAIL_SIZE / length - 0.5).clamp(0, THUMBNAIL_SIZE - 1)
    lower_index = position.floor().clamp(max=THUMBNAIL_SIZE - 2)
    weight = position - lower_index
    lower, upper = (planes.index_select(axis, lower_index.long() + offset) for offset in (0, 1))
    return lower + (upper - lower) * (weight[:, None] if axis == 2 else weight)


def _compute_brightness(image: Tensor) -> Tensor:
    """Return (B, 1, H, W), halfway between the largest channel and the channel mean."""
    red, green, blue = image.split(1, 1)
    return torch.maximum(torch.maximum(red, green), blue) / 2 + (red + green + blue) / 6


def _compute_green_excess(red: Tensor, green: Tensor, blue: Tensor) -> Tensor:
    return (green - (red + blue) / 2).clamp(min=0)


def _apply_curve(value: Tensor, gain: Tensor) -> Tensor:
    """Multiply small values by `gain`, which is at least 1, and roll off towards SHOULDER_END."""
    relative = (value / SHOULDER_END).clamp(max=1)
    return value * gain * (1 + (gain * gain - 1) * relative * relative).rsqrt()


def _solve_gain(value: Tensor, target: float) -> Tensor:
    """Return the gain at which `_apply_curve` maps `value` to `target`, which is below SHOULDER_END."""
    relative = (value / SHOULDER_END).clamp(_EPSILON, 1)
    return ((1 / (relative * relative) - 1) / ((SHOULDER_END / target) ** 2 - 1)).sqrt()


def _brighten_image(image: Tensor, gain: Tensor, black_level: Tensor, green_cast: Tensor) -> Tensor:
    """Apply `gain` without amplifying the black level or the green cast. All three broadcast to (B, 1, H, W)."""
    red, green, blue = image.split(1, 1)
    amplified_fraction = 1 - 1 / gain
    # Only an excess of green is reduced, so grey cannot turn magenta, and red, orange and blue light keep their colour.
    excess, threshold = _compute_green_excess(red, green, blue), green_cast * amplified_fraction
    green = green - excess * threshold * (excess * excess + threshold * threshold + _EPSILON**2).rsqrt()

    peak = torch.maximum(torch.maximum(red, green), blue)
    black_weight = black_level / (peak + black_level + _EPSILON)
    new_peak = _apply_curve(peak, gain + (1 - gain) * black_weight)
    # One factor for all channels preserves hue. sRGB is a power law with an offset, so a change of exposure scales
    # chroma by less than brightness; without the offset, dark colours would come out oversaturated.
    chroma_gain = (new_peak + _CHROMA_OFFSET) / (peak + _CHROMA_OFFSET)
    return torch.cat([red, green, blue], 1) * chroma_gain + (new_peak - peak * chroma_gain)


def _compute_ramp(value: Tensor, start: float, end: float) -> Tensor:
    """Return 0 at `start` and 1 at `end`, linear between them and constant beyond."""
    return ((value - start) / (end - start)).clamp(0, 1)


def _compute_level_mask(brightness: Tensor, start_level: float, end_level: float) -> Tensor:
    return _compute_ramp(brightness, start_level * LEVEL, end_level * LEVEL)


def _compute_mean(plane: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return plane.mean((2, 3), keepdim=True)
    return _compute_mean(plane * weights) / (_compute_mean(weights) + _EPSILON)


def _dilate_plane(plane: Tensor, radius: int) -> Tensor:
    return F.max_pool2d(plane, 2 * radius + 1, 1, radius)


def _measure_detail(brightness: Tensor) -> Tensor:
    """Return 0 in flat regions, such as a sky or a backdrop, and 1 where relative contrast is high."""
    maximum, minimum = _dilate_plane(brightness, 1), -_dilate_plane(-brightness, 1)
    return _compute_ramp((maximum - minimum) / (maximum + 12 * LEVEL), 0.04, 0.25)


def _estimate_log_gain(thumbnail: Tensor, brightness: Tensor, detail: Tensor) -> Tensor:
    """Raise the mean to its target, unless the highlights reach theirs first: lamps keep a night scene dark."""
    mean = _compute_mean(brightness)
    # Flat black regions have little weight, so a subject on a black backdrop is metered by itself.
    weights = torch.maximum(detail, _compute_level_mask(brightness, 20, 60)) + 0.05
    peak = thumbnail.amax(1, keepdim=True)
    highlight = _compute_mean(peak**6, weights) ** (1 / 6)
    gain = torch.minimum(_solve_gain(mean, _TARGET_MEAN), _solve_gain(highlight, _TARGET_HIGHLIGHT))
    log_gain = gain.clamp(1, _MAX_GAIN).log()
    # A moderately low mean is underexposure only if the top of the range is unused; otherwise the subject is dark.
    headroom = _compute_level_mask(_compute_mean(peak**16) ** (1 / 16), 135, 100)
    weight = torch.maximum(_compute_level_mask(mean, 62, 35), headroom * _compute_level_mask(mean, 85, 55))
    return log_gain * weight * _compute_ramp(log_gain, 0.35, 0.8)  # well-exposed photos vary by a small gain


def _compute_coordinates(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the thumbnail's row and column coordinates, from -1 to 1."""
    column = torch.linspace(-1, 1, THUMBNAIL_SIZE, device=device).view(1, 1, 1, -1)
    return column.transpose(2, 3), column


def _estimate_shadow_weight(brightness: Tensor, detail: Tensor) -> Tensor:
    """Return 1 if the subject is in shadow, as in a backlit or night photo, and 0 if it is well lit."""
    row, column = _compute_coordinates(brightness.device)
    centre_weights = (-1.2 * (row * row + column * column)).exp()
    dark = _compute_level_mask(_dilate_plane(brightness, 2), 90, 40)  # excludes the outline of a lit subject
    midtone = _compute_level_mask(brightness, 60, 90) * _compute_level_mask(brightness, 180, 140)
    light, highlight = _compute_level_mask(brightness, 130, 180), _compute_level_mask(brightness, 160, 220)
    dark_area, midtone_area = _compute_mean(dark, centre_weights), _compute_mean(midtone, centre_weights)
    highlight_area = _compute_mean(highlight)

    # First cue: much of the detail is in shadow, in front of a smooth sky or window.
    backlight = 0.25 * _compute_mean(light * (1 - detail), centre_weights) + 0.4 * highlight_area
    score = 0.8 * _compute_mean(dark, detail * centre_weights) + 0.2 * dark_area - 0.35 * midtone_area
    score = score + backlight.clamp(max=0.22)  # a white backdrop alone is not enough
    detail_cue = _compute_ramp(score, 0.2, 0.36) * _compute_ramp(dark_area, 0.05, 0.2)

    # Second cue, for a textured background: large shadows and highlights, with few midtones between them.
    contrast_cue = _compute_ramp(dark_area + 1.2 * highlight_area - 0.6 * midtone_area, 0.18, 0.28)
    contrast_cue = contrast_cue * _compute_ramp(dark_area, 0.14, 0.22)
    contrast_cue = contrast_cue * _compute_ramp(_compute_mean(detail, dark), 0.28, 0.42)  # not a plain backdrop

    # Light regions only at the bottom are a lit foreground, such as snow, rather than a backlight.
    bottom, top = (_compute_mean(light, _compute_ramp(row, 0, end)) for end in (0.5, -0.5))
    return torch.maximum(detail_cue, contrast_cue) * _compute_ramp(bottom - top, 0.6, 0.3)


def _estimate_log_shadow_gain(brightness: Tensor, detail: Tensor, log_gain: Tensor) -> Tensor:
    """Compare the geometric mean of the shadows, after the global gain, with its target."""
    exposed = _apply_curve(brightness, log_gain.exp())
    weights = (detail + 0.1) * _compute_level_mask(exposed, 130, 40) + 1e-3
    deficit = math.log(_TARGET_SHADOW) - _compute_mean((exposed + 8 * LEVEL).log(), weights)
    # Highlights that limit the global gain but cover a small area are lamps, not daylight.
    light_area = _compute_mean(_compute_level_mask(brightness, 130, 180))
    night_weight, shadow_weight = _compute_ramp(light_area, 0.15, 0.05), _estimate_shadow_weight(brightness, detail)
    offset = _BACKLIGHT_LOG_OFFSET * shadow_weight * (1 - night_weight) - _NIGHT_LOG_OFFSET * night_weight
    deficit = deficit + offset * _compute_ramp(log_gain, 1.2, 0.6)
    weight = torch.maximum(shadow_weight, _compute_ramp(log_gain, 0.1, 0.8))
    return weight * deficit.clamp(0, math.log(_MAX_SHADOW_GAIN))


def _estimate_black_level(brightness: Tensor) -> Tensor:
    """Return part of a soft minimum. Flare, and noise that was clipped at 0, lift black; a gain would make it grey."""
    minimum = _compute_mean((brightness / LEVEL + 0.1) ** -4) ** (-1 / 4) * LEVEL
    return ((minimum - 1.5 * LEVEL) / 2).clamp(0, _MAX_BLACK_LEVEL)


def _estimate_green_cast(thumbnail: Tensor, brightness: Tensor) -> Tensor:
    """The cast is an offset of a few levels, so larger excesses are taken to be the scene's colour."""
    excess = _compute_green_excess(*thumbnail.split(1, 1)).clamp(max=_MAX_GREEN_EXCESS)
    return _MIN_GREEN_CAST + _compute_mean(excess, _compute_level_mask(brightness, 30, 10) + 1e-3)


def _estimate_log_cast(exposed: Tensor) -> Tensor:
    """Return (B, 3, 1, 1): the log of the light's colour, by shades of grey (Finlayson and Trezzi, 2004)."""
    weights = _compute_level_mask(exposed.amax(1, keepdim=True), 250, 235)  # a clipped pixel has lost its colour
    log_colour = (_compute_mean(exposed**4, weights) + _EPSILON).log() / 4
    return (log_colour - log_colour.mean(1, keepdim=True)).clamp(-_MAX_LOG_CAST, _MAX_LOG_CAST)


def estimate_exposure(thumbnail: Tensor) -> Tensor:
    """Return (B, 7): log gain, log shadow gain, black level, green cast, and the log of the light's colour.

    Any weighted mean of rows is valid.
    """
    brightness = _compute_brightness(thumbnail)
    detail = _measure_detail(brightness)
    log_gain = _estimate_log_gain(thumbnail, brightness, detail)
    statistics = [
        log_gain,
        _estimate_log_shadow_gain(brightness, detail, log_gain),
        _estimate_black_level(brightness),
        _estimate_green_cast(thumbnail, brightness),
        _estimate_log_cast(thumbnail * _apply_curve(brightness, log_gain.exp()) / (brightness + _EPSILON)),
    ]
    return torch.cat(statistics, 1).flatten(1)


def _compute_log_brightness(image: Tensor, gain: Tensor) -> Tensor:
    return (_apply_curve(_compute_brightness(image), gain) + _LOG_OFFSET).log()


def _apply_box_filter(planes: Tensor) -> Tensor:
    side = 2 * _FILTER_RADIUS + 1
    planes = F.avg_pool2d(planes, (1, side), 1, (0, _FILTER_RADIUS), count_include_pad=False)
    return F.avg_pool2d(planes, (side, 1), 1, (_FILTER_RADIUS, 0), count_include_pad=False)


def _fit_illumination(log_brightness: Tensor) -> Tensor:
    """Return the coefficients of a self-guided filter (He and Sun, 2015), which smooths texture but not edges."""
    mean = _apply_box_filter(log_brightness)
    variance = (_apply_box_filter(log_brightness * log_brightness) - mean * mean).clamp(min=0)
    smoothing = _DETAIL_WEIGHT * _EDGE_VARIANCE / (variance + _EDGE_VARIANCE)
    return _apply_box_filter(torch.cat([1 - smoothing, smoothing * mean], 1))


def _compute_luma(image: Tensor) -> Tensor:
    red, green, blue = (channel * weight for channel, weight in zip(image.split(1, 1), _LUMA_WEIGHTS, strict=True))
    return red + green + blue


def _compute_channel_gains(log_cast: Tensor, controls: ToneControls) -> Tensor | None:
    """Return the gains of the white balance, which keep the luma of grey, or None if it is not adjusted."""
    if not (controls.auto_white_balance or controls.temperature or controls.tint):
        return None
    warmth, tint = controls.temperature * _LOG_GAIN_PER_TEMPERATURE, controls.tint * _LOG_GAIN_PER_TINT
    red, green, blue = (-log_cast if controls.auto_white_balance else torch.zeros_like(log_cast)).split(1, 1)
    gains = torch.cat([red + warmth, green - tint, blue - warmth], 1).exp()
    return gains / _compute_luma(gains)


def _adjust_colours(image: Tensor, channel_gains: Tensor | None, controls: ToneControls) -> Tensor:
    """Apply the white balance, contrast and saturation. Each keeps black and white."""
    if channel_gains is not None:
        image = image * channel_gains * (1 + (channel_gains**4 - 1) * image.square().square()).sqrt().rsqrt()
    if controls.contrast:
        image = image.lerp(image * image * (3 - 2 * image), controls.contrast)
    if controls.saturation:
        image = image.lerp(_compute_luma(image), -controls.saturation)
    return image


def build_parameters(thumbnail: Tensor, exposure: Tensor, controls: ToneControls = DEFAULT_CONTROLS) -> ToneParameters:
    """`thumbnail` is this frame's. `exposure` has B rows or one, and may come from other frames."""
    log_gain, log_shadow_gain, black_level, green_cast, log_cast = exposure[:, :, None, None].split([1, 1, 1, 1, 3], 1)
    log_gain, shadows = log_gain + controls.exposure * _LOG_GAIN_PER_EV, controls.shadows
    extra_lift = max(shadows - 1, 0) * _EXTRA_LOG_SHADOW_GAIN
    log_shadow_gain = (log_shadow_gain * min(shadows, 1) + extra_lift).clamp(max=_MAX_LOG_SHADOW_GAIN)
    gain, attenuation = log_gain.clamp(min=0).exp(), log_gain.clamp(max=0).exp()
    coefficients = _fit_illumination(_compute_log_brightness(thumbnail, gain))
    channel_gains = _compute_channel_gains(log_cast, controls)
    return ToneParameters(
        gain, attenuation, log_shadow_gain, black_level, green_cast, coefficients, channel_gains, controls
    )


def apply_parameters(
    tile: Tensor, parameters: ToneParameters, origin: tuple[int, int] = (0, 0), size: tuple[int, int] | None = None
) -> Tensor:
    """Tone-map the `tile` whose (top, left) is `origin` in a frame of (height, width) `size`, by default its own.

    Tiles need no overlap. On a CPU, tiles that fit in the cache are several times faster than a large frame.
    """
    height, width = size or tile.shape[2:]
    coefficients = _upsample_axis(parameters.coefficients, 2, origin[0], tile.shape[2], height)
    slope, offset = _upsample_axis(coefficients, 3, origin[1], tile.shape[3], width).split(1, 1)
    tile = tile.clamp(0, 1)
    log_illumination = slope * _compute_log_brightness(tile, parameters.gain) + offset
    darkness = (1 + _LOG_OFFSET - log_illumination.exp()).clamp(0, 1)
    gain = parameters.gain * (parameters.log_shadow_gain * darkness**3).exp()
    brightened = _brighten_image(tile, gain, parameters.black_level, parameters.green_cast)
    return _adjust_colours(brightened * parameters.attenuation, parameters.channel_gains, parameters.controls).clamp(
        0, 1
    )


def tone_map(image: Tensor, controls: ToneControls = DEFAULT_CONTROLS) -> Tensor:
    """Tone-map each image of the batch by its own exposure."""
    thumbnail = compute_thumbnail(image)
    return apply_parameters(image, build_parameters(thumbnail, estimate_exposure(thumbnail), controls))


def tone_map_output(network: Backbone, output: Tensor) -> Tensor:
    """Return the (3, H, W) `output` of `network` as `adllie enhance` shows it by default."""
    return tone_map(output[None])[0] if network.needs_tone_mapping else output
