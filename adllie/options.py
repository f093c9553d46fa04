"""The options of a photo or video. Importing this module loads no torch, so `adllie --help` is fast."""

import dataclasses
from numbers import Real
from typing import Any

from adllie_arch.errors import UserError


def _define_option(default: float, label: str, description: str, *limits: float, is_tone_control: bool = True) -> Any:
    """An option with `limits`, its minimum and maximum, is a number; any other is a bool."""
    metadata = {"label": label, "description": description, "limits": limits, "is_tone_control": is_tone_control}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class EnhanceOptions:
    """Each field is a flag of `adllie enhance`, a keyword of `adllie.enhance`, and a control of the page."""

    exposure: float = _define_option(0.0, "Exposure (EV)", "in EV, relative to the automatic exposure", -5, 5)
    shadows: float = _define_option(1.0, "Shadows", "local lift of dark regions; 1 is automatic", 0, 2)
    contrast: float = _define_option(0.0, "Contrast", "an S-curve around mid-grey", -1, 1)
    saturation: float = _define_option(0.0, "Saturation", "-1 gives grey, and 1 doubles the colour", -1, 1)
    auto_white_balance: bool = _define_option(False, "Automatic white balance", "neutralize the colour of the light")
    temperature: float = _define_option(0.0, "Temperature", "negative is bluer, and positive is warmer", -1, 1)
    tint: float = _define_option(0.0, "Tint", "negative is greener, and positive is more magenta", -1, 1)
    denoise: float = _define_option(1.0, "Denoise", "0 keeps the input's noise", 0, 1)
    lock_exposure: bool = _define_option(
        False, "Lock exposure to the first photo", "give every photo and frame the automatic exposure of the first"
    )
    strength: float = _define_option(1.0, "Strength", "blends the input with the result", 0, 1, is_tone_control=False)
    strip_metadata: bool = _define_option(
        False, "Strip metadata (EXIF, GPS)", "omit EXIF, GPS, XMP, IPTC and comments", is_tone_control=False
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, limits = getattr(self, field.name), field.metadata["limits"]
            if limits and not (isinstance(value, Real) and limits[0] <= float(value) <= limits[1]):
                raise UserError(f"{field.name} must be a number from {limits[0]} to {limits[1]}, got {value!r}")
            object.__setattr__(self, field.name, float(value) if limits else bool(value))

    @property
    def has_tone_changes(self) -> bool:
        tone_fields = [field for field in dataclasses.fields(self) if field.metadata["is_tone_control"]]
        return any(getattr(self, field.name) != field.default for field in tone_fields)
