"""The settings that determine an enhanced photo, apart from the network."""

import dataclasses

import numpy as np

from adllie.photos.input_gain import apply_input_gain, measure_input_gain
from adllie.photos.transparency import to_visible_srgb
from adllie_arch.errors import UserError
from adllie_model.image_io.color import get_intermediate_dtype
from adllie_model.image_io.pixels import DecodedImage
from adllie_model.inference.tone import DEFAULT_TONE, ToneOptions, measure_exposure


@dataclasses.dataclass(frozen=True)
class Settings:
    strength: float = 1.0
    strip_metadata: bool = False
    tone: ToneOptions = DEFAULT_TONE
    locked_input_gain: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.strength <= 1:
            raise UserError(f"strength must be from 0 to 1, got {self.strength}")

    def lock_exposure(self, reference: DecodedImage) -> "Settings":
        """Return a copy that gives every photo the automatic exposure of `reference`."""
        gain = measure_input_gain(reference)
        exposure = measure_exposure(apply_input_gain(to_visible_srgb(reference), gain))
        tone = dataclasses.replace(self.tone, locked_exposure=exposure)
        return dataclasses.replace(self, tone=tone, locked_input_gain=gain)

    def get_input_gain(self, photo: DecodedImage) -> float:
        """Return the linear gain that precedes the network."""
        return self.locked_input_gain or measure_input_gain(photo)

    def check_tone_options(self, needs_tone_mapping: bool) -> None:
        """Raise UserError if a tone control is set for a network that has no tone mapping."""
        if not needs_tone_mapping and self.tone != DEFAULT_TONE:
            raise UserError(
                "these weights set the exposure themselves, so exposure, shadows, denoise and lock-exposure do not "
                "apply: omit them and adjust strength, or use the default weights"
            )

    def get_output_dtype(self, srgb: np.ndarray) -> np.dtype:
        """Return the dtype of the engine's result. An 8-bit result that is blended needs more precision."""
        return srgb.dtype if srgb.dtype == np.uint8 and self.strength == 1 else get_intermediate_dtype(srgb)
