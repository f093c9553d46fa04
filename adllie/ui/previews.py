"""Reduces a restored photo, so that the time to render it does not depend on the photo's size."""

from typing import Any

import numpy as np
from PIL import Image

from adllie.photos.enhance import RestoredPhoto
from adllie.photos.input_gain import measure_input_gain, sample_photo
from adllie_model.image_io.photo import Photo
from adllie_model.image_io.pixels import DecodedImage, from_unit_range, to_unit_range

REDUCED_SIDE = 1400
FULL_SIDE = 10_000  # browsers fail to decode much larger images


def reduce_array(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Return (H, W, C) as uint16, averaged by area. 8 bits would quantize the mean of dark pixels visibly."""
    height, width, channel_count = pixels.shape
    scale = min(max_side / max(height, width), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    result = np.empty((*size[::-1], channel_count), np.uint16)
    for channel in range(channel_count):
        plane = Image.fromarray(to_unit_range(pixels[..., channel])).resize(size, Image.Resampling.BOX)
        result[..., channel] = from_unit_range(np.asarray(plane), result.dtype)
    return result


class Preview:
    """`source` in sRGB, without metadata, and with no side over `max_side`."""

    def __init__(self, source: RestoredPhoto, max_side: int, has_tone_mapping: bool) -> None:
        self.source, self.max_side, self._has_tone_mapping = source, max_side, has_tone_mapping
        self._samples: list[np.ndarray] = []  # the pixels that determine the automatic exposure, before and after
        self._reduced = source.map_edits(self._reduce_edit)

    def render(self, denoise: float = 1.0, lock_exposure: Any = None, **controls: Any) -> Photo:
        """Takes the keywords of `RestoredPhoto.render`.

        Averaging dims small highlights, which raises the automatic exposure, so that is measured at full size.
        """
        if lock_exposure is None and self._samples:
            before, after = self._samples
            lock_exposure = before + denoise * (after - before)
        return self._reduced.render(denoise=denoise, lock_exposure=lock_exposure, **controls)

    def _reduce_edit(
        self, photo: DecodedImage, before: np.ndarray, after: np.ndarray
    ) -> tuple[Photo, np.ndarray, np.ndarray]:
        if self._has_tone_mapping and measure_input_gain(photo) == 1:  # a locked exposure would replace the gain
            self._samples = [to_unit_range(sample_photo(Photo(pixels)).pixels) for pixels in (before, after)]
        alpha = photo.alpha[..., :1]
        has_alpha = photo.has_transparency and alpha.any()  # some programs leave an unused alpha channel at 0
        if has_alpha or max(before.shape[:2]) > self.max_side:
            before, after = reduce_array(before, self.max_side), reduce_array(after, self.max_side)
        return Photo(np.dstack([before, reduce_array(alpha, self.max_side)]) if has_alpha else before), before, after
