"""Non-learned tone mapping, applied after a network that preserves the input's exposure.

    thumbnail = compute_thumbnail(image)
    exposure = estimate_exposure(thumbnail)  # a series or a video shares or smooths this
    parameters = build_parameters(thumbnail, exposure)
    result = apply_parameters(image, parameters)  # or strip by strip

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
_EPSILON = 1e-6

# These constants were chosen on the development photos of docs/tone-mapping.md.
_MAX_GAIN, _MAX_SHADOW_GAIN = 32.0, 7.0
_TARGET_MEAN, _TARGET_HIGHLIGHT, _TARGET_SHADOW = 158 * LEVEL, 231 * LEVEL, 190 * LEVEL
_HIGHLIGHT_AREAS = (0.01, 0.06)  # the highlights lie between these fractions of the frame, brightest first
_DARK_LEVELS, _DAYLIGHT_LEVELS = (140, 60), (130, 180)  # where the masks are 0 and 1
_NIGHT_REDUCTION = 0.5  # of both log gains
_MAX_BLACK_LEVEL, _MAX_GREEN_CAST = 6 * LEVEL, 1.5 * LEVEL
_CHROMA_THRESHOLD = 3.2 * LEVEL  # colour this faint is mostly rounding error or a cast, and gets half of the gain

_LOG_GAIN_PER_EV = math.log(2) / 2.2  # gains multiply gamma-encoded values
_EXTRA_LOG_SHADOW_GAIN = math.log(2.5)  # added at shadows=2
_MAX_LOG_SHADOW_GAIN = 2.1  # the mapping is monotonic up to 2.25
_FIXED_BLACK = 16 * LEVEL  # darker results get less than half of a strong setting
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


def _apply_curve(value: Tensor, inverse_gain: Tensor) -> Tensor:
    """Divide small values by `inverse_gain`, which is at most 1, and roll off towards SHOULDER_END."""
    relative = (value * (1 / SHOULDER_END)).clamp_(max=1).square_()
    return relative.addcmul_(1 - relative, inverse_gain.square()).rsqrt_().mul_(value)


def _solve_gain(value: Tensor, target: float) -> Tensor:
    """Return the gain at which `_apply_curve` maps `value` to `target`, which is below SHOULDER_END."""
    relative = (value / SHOULDER_END).clamp(_EPSILON, 1)
    return ((1 / (relative * relative) - 1) / ((SHOULDER_END / target) ** 2 - 1)).sqrt()


def _compute_ramp(value: Tensor, start: float, end: float) -> Tensor:
    """Return 0 at `start` and 1 at `end`, linear between them and constant beyond."""
    return ((value - start) / (end - start)).clamp(0, 1)


def _compute_level_mask(brightness: Tensor, start_level: float, end_level: float) -> Tensor:
    return _compute_ramp(brightness, start_level * LEVEL, end_level * LEVEL)


def _compute_mean(plane: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return plane.mean((2, 3), keepdim=True)
    return _compute_mean(plane * weights) / (_compute_mean(weights) + _EPSILON)


def _compute_geometric_mean(plane: Tensor) -> Tensor:
    return _compute_mean((plane + _EPSILON).log()).exp()


def _dilate_plane(plane: Tensor) -> Tensor:
    """Return the maximum of each 3x3 neighbourhood."""
    plane = F.pad(plane, (1, 1, 1, 1), mode="replicate")
    plane = plane[..., :-2].maximum(plane[..., 1:-1]).maximum(plane[..., 2:])
    return plane[:, :, :-2].maximum(plane[:, :, 1:-1]).maximum(plane[:, :, 2:])


def _measure_highlights(brightness: Tensor) -> Tensor:
    """Return the geometric mean of the pixels that _HIGHLIGHT_AREAS selects, which a small light hardly changes."""
    start, end = (round(area * THUMBNAIL_SIZE**2) for area in _HIGHLIGHT_AREAS)
    return _compute_geometric_mean(brightness.flatten(2).topk(end).values[:, :, None, start:])


def _compute_coordinates(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the thumbnail's row and column coordinates, from -1 to 1."""
    column = torch.linspace(-1, 1, THUMBNAIL_SIZE, device=device).view(1, 1, 1, -1)
    return column.transpose(2, 3), column


def _estimate_night(relative: Tensor, eroded: Tensor, contrast: Tensor, unclipped: Tensor) -> Tensor:
    """Return 1 if the highlights are small and scattered or the sky is black, unless there is a window or daylight.

    `relative` is the dilated brightness over that of the highlights.
    """
    highlight_weights = _compute_ramp(relative, 0.5, 1) * _compute_ramp(relative, 5, 3) * unclipped
    scattered = _compute_ramp(_compute_mean(contrast, highlight_weights), 0.22, 0.5)
    top_weights = _compute_ramp(_compute_coordinates(relative.device)[0], -0.3, -0.7)
    black_sky = _compute_ramp(_compute_mean(_compute_ramp(relative, 0.3, 0.15), top_weights), 0.75, 0.97)
    daylight_area = _compute_mean(_compute_level_mask(eroded, *_DAYLIGHT_LEVELS))
    return scattered.maximum(black_sky) * _compute_ramp(daylight_area, 0.05, 0.012)


def _estimate_darkness(brightness: Tensor, dilated: Tensor, detail: Tensor) -> Tensor:
    """Return 1 if the subject is in shadow, as in an underexposed, backlit or night photo, and 0 if it is well lit.

    The weights of `score` are rounded from a logistic regression.
    """
    row, column = _compute_coordinates(brightness.device)
    centre_weights, shadow = (-(row * row + column * column)).exp(), _compute_level_mask(dilated, 80, 10)
    dark_area = _compute_mean(_compute_level_mask(dilated, *_DARK_LEVELS), centre_weights)
    daylight = _compute_level_mask(brightness, *_DAYLIGHT_LEVELS)
    # Daylight below the centre is a lit foreground, such as snow.
    score = _compute_mean(shadow, detail * centre_weights) + 0.55 * dark_area - _compute_mean(daylight * row)
    backlight = _compute_mean(shadow, centre_weights**3) * _compute_mean(daylight)
    return _compute_ramp(score, 0.53, 0.72).maximum(_compute_ramp(backlight, 0.06, 0.1))


def _estimate_black_level(brightness: Tensor) -> Tensor:
    """Return part of a soft minimum. Flare, and noise that was clipped at 0, lift black; a gain would make it grey."""
    minimum = _compute_mean((brightness / LEVEL + 0.1) ** -4) ** (-1 / 4) * LEVEL
    return ((minimum - 1.5 * LEVEL) / 2).clamp(0, _MAX_BLACK_LEVEL)


def _estimate_green_cast(thumbnail: Tensor, brightness: Tensor) -> Tensor:
    """Return the mean excess of green in the shadows. It is bounded per pixel, so a green object adds little."""
    red, green, blue = thumbnail.split(1, 1)
    excess = (green - (red + blue) / 2).clamp(-_MAX_GREEN_CAST, _MAX_GREEN_CAST)
    return _compute_mean(excess, _compute_level_mask(brightness, 30, 10) + 1e-3).clamp(min=0)


def _estimate_log_cast(exposed: Tensor, weights: Tensor) -> Tensor:
    """Return (B, 3, 1, 1): the log of the light's colour, by shades of grey (Finlayson and Trezzi, 2004)."""
    log_colour = (_compute_mean(exposed.square().square(), weights) + _EPSILON).log() / 4
    return (log_colour - log_colour.mean(1, keepdim=True)).clamp(-_MAX_LOG_CAST, _MAX_LOG_CAST)


def estimate_exposure(thumbnail: Tensor) -> Tensor:
    """Return (B, 7): log gain, log shadow gain, black level, green cast, and the log of the light's colour.

    Any weighted mean of rows is valid.
    """
    brightness = thumbnail.amax(1, keepdim=True)
    dilated, eroded = _dilate_plane(brightness), -_dilate_plane(-brightness)
    unclipped = _compute_level_mask(dilated, 250, 220)  # excludes lamps and windows, with their outlines
    contrast = (dilated - eroded) / (dilated + 12 * LEVEL)
    detail = (_compute_ramp(contrast, 0.04, 0.25) + 0.05) * unclipped  # a sky or a backdrop has little weight
    highlight = _measure_highlights(brightness * unclipped)
    night = _estimate_night(dilated / highlight, eroded, contrast, unclipped)
    weight = _estimate_darkness(brightness, dilated, detail) * (1 - _NIGHT_REDUCTION * night)

    mean = _compute_mean(brightness.minimum(highlight))
    gain = _solve_gain(mean, _TARGET_MEAN).minimum(_solve_gain(highlight, _TARGET_HIGHLIGHT)).clamp(1, _MAX_GAIN)
    # A frame that is only dim, or only partly dark, is left to the shadow gain, which does not overexpose the rest.
    dimness = _compute_level_mask(_compute_geometric_mean(brightness), 70, 22)
    dark_area = _compute_mean(_compute_level_mask(dilated, *_DARK_LEVELS))
    log_gain = weight * gain.log() * dimness * _compute_ramp(dark_area, 0.5, 0.85)
    exposed_thumbnail = _apply_curve(thumbnail, (-log_gain).exp())
    exposed = exposed_thumbnail.amax(1, keepdim=True)
    log_shadow = _compute_mean((exposed + 8 * LEVEL).log(), detail * _compute_level_mask(exposed, 130, 40) + 1e-3)
    statistics = [
        log_gain,
        weight * (math.log(_TARGET_SHADOW) - log_shadow).clamp(0, math.log(_MAX_SHADOW_GAIN)),
        _estimate_black_level(brightness),
        _estimate_green_cast(thumbnail, brightness),
        _estimate_log_cast(exposed_thumbnail, unclipped),
    ]
    return torch.cat(statistics, 1).flatten(1)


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
    log_offset, shadows = controls.exposure * _LOG_GAIN_PER_EV, controls.shadows
    automatic_lift = log_shadow_gain * min(shadows, 1)
    log_shadow_gain = (automatic_lift + max(shadows - 1, 0) * _EXTRA_LOG_SHADOW_GAIN).clamp(max=_MAX_LOG_SHADOW_GAIN)
    # The black level rises with any extra lift, and beyond +1 EV, or the darkest tones would turn into a grey haze.
    user_gain = (max(log_offset - _LOG_GAIN_PER_EV, 0) + log_shadow_gain - automatic_lift).exp()
    black_level = black_level + (user_gain - 1) * _FIXED_BLACK / (log_gain + automatic_lift).exp()
    log_gain = log_gain + log_offset
    gain, attenuation = log_gain.clamp(min=0).exp(), log_gain.clamp(max=0).exp()
    coefficients = _fit_illumination((thumbnail.amax(1, keepdim=True) * gain + _LOG_OFFSET).log())
    channel_gains = _compute_channel_gains(log_cast, controls)
    return ToneParameters(
        gain, attenuation, log_shadow_gain, black_level, green_cast, coefficients, channel_gains, controls
    )


def _upsample_rows(planes: Tensor, strip: Tensor, top: int, height: int) -> Tensor:
    """Resize thumbnail-sized `planes` bilinearly to a frame of `height`, and return the rows that `strip` covers."""
    row_index = torch.arange(strip.shape[2], device=planes.device) + top
    position = ((row_index.to(planes.dtype) + 0.5) * THUMBNAIL_SIZE / height - 0.5).clamp(0, THUMBNAIL_SIZE - 1)
    lower_index = position.floor().clamp(max=THUMBNAIL_SIZE - 2)
    lower, upper = (planes.index_select(2, lower_index.long() + offset) for offset in (0, 1))
    rows = lower + (upper - lower) * (position - lower_index)[:, None]
    # On a CPU, "linear" is more than twice as fast as "bilinear".
    rows = F.interpolate(rows.flatten(1, 2), [strip.shape[3]], mode="linear")
    return rows.reshape(-1, planes.shape[1], *strip.shape[2:])


def _compute_inverse_gain(peak: Tensor, slope: Tensor, offset: Tensor, parameters: ToneParameters) -> Tensor:
    """Return 1 / gain for each pixel. The gain rises as the illumination falls, but not below the black level."""
    illumination = offset.addcmul(slope, (peak * parameters.gain).add_(_LOG_OFFSET).log_()).exp_()
    darkness = (1 + _LOG_OFFSET - illumination).clamp_(0, 1).pow_(3)
    gain = darkness.mul_(parameters.log_shadow_gain).exp_().mul_(parameters.gain)
    black_level = parameters.black_level + _EPSILON
    return (peak + black_level).div_(black_level.addcmul(peak, gain))


def apply_parameters(strip: Tensor, parameters: ToneParameters, top: int = 0, height: int | None = None) -> Tensor:
    """Tone-map the `strip` of whole rows that starts at row `top` of a frame of `height`, by default its own.

    Strips need no overlap. On a CPU, strips that fit in the cache are several times faster than a large frame.
    """
    slope, offset = _upsample_rows(parameters.coefficients, strip, top, height or strip.shape[2]).split(1, 1)
    red, green, blue = strip.clamp(0, 1).split(1, 1)
    red_blue_peak, red_blue_minimum = red.maximum(blue), red.minimum(blue)
    inverse_gain = _compute_inverse_gain(red_blue_peak.maximum(green), slope, offset, parameters)
    amplified_fraction = 1 - inverse_gain
    # Green stays at or above the smallest channel, so grey cannot turn magenta.
    green = green.addcmul(amplified_fraction, -parameters.green_cast).clamp_(min=green.minimum(red_blue_minimum))
    peak, minimum = red_blue_peak.maximum(green), red_blue_minimum.minimum(green)
    chroma = peak - minimum
    step = amplified_fraction.mul_(chroma).div_(chroma + _CHROMA_THRESHOLD).mul_(_CHROMA_THRESHOLD / 2)
    # As in a camera, the curve lowers the saturation of highlights. The middle channel is interpolated, to keep hue.
    high, low = _apply_curve(peak.sub_(step), inverse_gain), _apply_curve(step.add_(minimum), inverse_gain)
    chroma_gain = high.sub_(low).div_(chroma.clamp_(min=_EPSILON))
    result = low.addcmul(torch.cat([red, green, blue], 1).sub_(minimum), chroma_gain)
    if parameters.controls.exposure < 0:
        result = result * parameters.attenuation
    return _adjust_colours(result, parameters.channel_gains, parameters.controls).clamp_(0, 1)


def tone_map(image: Tensor, controls: ToneControls = DEFAULT_CONTROLS) -> Tensor:
    """Tone-map each image of the batch by its own exposure."""
    thumbnail = compute_thumbnail(image)
    return apply_parameters(image, build_parameters(thumbnail, estimate_exposure(thumbnail), controls))


def tone_map_output(network: Backbone, output: Tensor) -> Tensor:
    """Return the (3, H, W) `output` of `network` as `adllie enhance` shows it by default."""
    return tone_map(output[None])[0] if network.needs_tone_mapping else output
