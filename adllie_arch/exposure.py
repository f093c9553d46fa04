"""Sets an image's exposure from its whole frame, leaving noise and detail to the network. Not in the paper.

A reading is (B, 4): the log gain, and the frame's mean R, G and B after that gain is applied.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.precision import float32

TYPICAL_MEAN = 0.45  # of a well-exposed photo
_MAX_LOG_GAIN = 6.0  # raises 8-bit level 1 above mid-grey
_NEWTON_STEPS = 8
_FRAME_SIZE = 192  # pixels
_BIN_COUNT = 8
_DIM_MEAN = 0.22  # the mean level at which an untrained meter applies half of the correction
_MAX_SUBJECT_MEAN = 0.68  # the limit on the mean of a photo's illuminated parts, after the gain
_MAX_LOW_KEY_LOG_GAIN = 0.4  # a reference darkened by up to this log gain still counts as well exposed
_DIMMING_RANGE = 0.25, 0.6


def apply_gain(image: Tensor, log_gain: Tensor) -> Tensor:
    """Multiply the odds x / (1 - x) of each value: shadows get the whole gain, and highlights roll off unclipped."""
    gain, image = log_gain.exp()[:, None, None, None], image.clamp(0, 1)
    return gain * image / (1 + (gain - 1) * image)


def compute_log_odds(level: Tensor) -> Tensor:
    level = level.clamp(1e-4, 1 - 1e-4)
    return (level / (1 - level)).log()


def compute_weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Return the (B, C) spatial means of (B, C, H, W) `values`, under optional (B, 1, H, W) `weights`."""
    return values.mean((2, 3)) if weights is None else (weights * values).mean((2, 3)) / weights.mean((2, 3))


def solve_gain(frame: Tensor, target_mean: Tensor, weights: Tensor | None) -> Tensor:
    """Return the log gain that raises each frame's mean to `target_mean`. It is never negative."""
    log_gain = torch.zeros_like(target_mean)
    for _ in range(_NEWTON_STEPS):  # on the log odds of the mean, which are nearly linear in the log gain
        brightened = apply_gain(frame, log_gain.detach())
        mean = compute_weighted_mean(brightened, weights).mean(1)
        slope = compute_weighted_mean(brightened * (1 - brightened), weights).mean(1) / (mean * (1 - mean) + 1e-6)
        step = (compute_log_odds(target_mean) - compute_log_odds(mean)) / slope.clamp_min(0.3)
        log_gain = (log_gain.detach() + step).clamp(0, _MAX_LOG_GAIN)
    return log_gain


def compute_reading(frame: Tensor, log_gain: Tensor, weights: Tensor | None) -> Tensor:
    return torch.cat([log_gain[:, None], compute_weighted_mean(apply_gain(frame, log_gain), weights)], 1)


@float32
def solve_reading(frame: Tensor, target_mean: Tensor) -> Tensor:
    """Return the reading that raises each frame's mean to `target_mean`."""
    return compute_reading(frame, solve_gain(frame, target_mean, None), None)


def _compute_grid_indices(length: int, count: int, device: torch.device | None = None) -> Tensor:
    return (2 * torch.arange(count, device=device) + 1) * length // (2 * count)


def sample_frame(image: Tensor) -> Tensor:
    """Return a regular grid of pixels. Averaging would remove the noise, which affects the mean after the curve."""
    for axis in (2, 3):
        image = image.index_select(axis, _compute_grid_indices(image.shape[axis], _FRAME_SIZE, image.device))
    return image


def sample_pixels(pixels: np.ndarray, side: int = _FRAME_SIZE) -> np.ndarray:
    """Return the grid of `sample_frame` for an (H, W, C) array that is too large to convert first."""
    rows, columns = (_compute_grid_indices(length, side).numpy() for length in pixels.shape[:2])
    return pixels[rows[:, None], columns]


def _compute_fractions_above(values: Tensor, weights: Tensor | None) -> Tensor:
    """Return (B, _BIN_COUNT): the soft fraction of (B, 1, H, W) `values` above each evenly spaced threshold."""
    thresholds = torch.arange(_BIN_COUNT, device=values.device)[:, None, None]
    return compute_weighted_mean((values * _BIN_COUNT - thresholds).clamp(0, 1), weights)


class Meter(nn.Module):
    """Maps an RGB batch to its (B, 4) reading."""

    def __init__(self) -> None:
        super().__init__()
        # The inputs are histograms only: colour and layout features overfit the training set's camera.
        # The attribute name is a state-dict key.
        self.judge = nn.Sequential(nn.Linear(2 * _BIN_COUNT + 1, 32), nn.SiLU(), nn.Linear(32, 2))
        for parameter in self.judge[-1].parameters():
            nn.init.zeros_(parameter)

    @float32
    def predict_mean(self, frame: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the target mean of each frame, which is its current mean if it is well exposed."""
        mean = compute_weighted_mean(frame, weights).mean(1)
        typical_log_gain = solve_gain(frame, torch.full_like(mean, TYPICAL_MEAN), weights)
        normalized = apply_gain(frame, typical_log_gain).mean(1, keepdim=True)
        highlights = (_compute_fractions_above(frame.amax(1, keepdim=True), weights) + 1e-3).log() / 3 + 1
        dimness = compute_log_odds(torch.full_like(mean, _DIM_MEAN)) - compute_log_odds(mean)
        features = [dimness[:, None], highlights, 4 * (_compute_fractions_above(normalized, weights) - 0.5)]
        darkness_logit, target_offset = self.judge(torch.cat(features, 1)).unbind(1)
        return mean + (darkness_logit + 4 * dimness).sigmoid() * (TYPICAL_MEAN + 0.1 * target_offset - mean)

    @float32
    def forward(self, image: Tensor) -> Tensor:
        """Black bars and night skies are handled by fixed rules, as paired training sets contain neither."""
        frame = sample_frame(image).clamp(0, 1)
        grey = frame.mean(1, keepdim=True)
        # Because of noise, no 5 x 5 area of the scene is exactly black.
        scene_mask = 1 + 1e-6 - F.max_pool2d((F.max_pool2d(grey, 5, 1, 2) == 0).to(grey.dtype), 5, 1, 2)
        log_gain = solve_gain(frame, self.predict_mean(frame, scene_mask), scene_mask)
        # Limit the gain, so that a black sky does not cause illuminated, unsaturated areas to be overexposed.
        max_log_gain = solve_gain(frame, torch.full_like(log_gain, _MAX_SUBJECT_MEAN), grey * (1 - grey) + 1e-9)
        return compute_reading(frame, torch.minimum(log_gain, max_log_gain), scene_mask)


def compute_exposure_loss(meter: Meter, frame: Tensor, reference: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
    """Return the reading that matches each frame's mean to its reference's, and the meter's loss.

    Each reference yields two more examples, by a random (B, 1, 1, 1) `strength` in [0, 1]: a low-key version with
    its highlights intact, whose mean must be kept, and a uniformly dimmed version, whose mean must be restored.
    The network trains under the returned reading, so that it and the meter learn independently.
    """
    low_key = apply_gain(reference, -_MAX_LOW_KEY_LOG_GAIN * strength.flatten().square())
    dimmed = reference * (_DIMMING_RANGE[0] + (_DIMMING_RANGE[1] - _DIMMING_RANGE[0]) * strength)
    target_mean = torch.cat([reference, low_key, reference]).mean((1, 2, 3))
    predicted_mean = meter.predict_mean(torch.cat([frame, low_key, dimmed]))
    # Quadratic near zero, so that an ambiguous image gets an intermediate gain instead of either extreme.
    errors = F.smooth_l1_loss(predicted_mean, target_mean, reduction="none", beta=0.1)
    input_loss, low_key_loss, dimmed_loss = errors.view(3, -1).mean(1)
    return solve_reading(frame, target_mean[: len(frame)]), input_loss + low_key_loss + 0.3 * dimmed_loss
