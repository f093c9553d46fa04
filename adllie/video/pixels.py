"""Converts between a video's stored frames and upright 16-bit RGB arrays."""

import dataclasses
import threading

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

_RGB_FORMAT = "gbrp16le"  # 8 bits would round limited-range shadows again, ahead of a gain of up to 24
_INTERPOLATION = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
_RGB_MATRIX, _BT709_MATRIX = 0, 1  # code points of ITU-T H.273
_MATRICES = {
    _BT709_MATRIX: Colorspace.ITU709,
    4: Colorspace.FCC,
    5: Colorspace.ITU601,
    6: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
    9: Colorspace.BT2020,
}
_thread_state = threading.local()


def _get_reformatter(name: str) -> VideoReformatter:
    """A reformatter caches its filters, and is not thread-safe."""
    return vars(_thread_state).setdefault(name, VideoReformatter())


def _view_plane(plane: VideoPlane, bit_depth: int) -> np.ndarray:
    values = np.frombuffer(memoryview(plane), np.uint8 if bit_depth == 8 else np.uint16)
    return values.reshape(plane.height, -1)[:, : plane.width]


def _expand_range(limited: av.VideoFrame, pixel_format: str) -> av.VideoFrame:
    """Convert 16-bit limited range to full range. swscale would put chroma half a step too low: a green tint."""
    full = av.VideoFrame(limited.width, limited.height, pixel_format)
    bit_depth = full.format.components[0].bits
    maximum, chroma_levels = 2**bit_depth - 1, (128, 224, 2 ** (bit_depth - 1))
    levels = (16, 219, 0), chroma_levels, chroma_levels
    for source, target, (zero, span, full_zero) in zip(limited.planes, full.planes, levels, strict=True):
        values = (_view_plane(source, 16).astype(np.float32) - 256 * zero) * (maximum / (256 * span)) + full_zero
        _view_plane(target, bit_depth)[...] = values.round().clip(0, maximum)
    return full


@dataclasses.dataclass(frozen=True)
class FrameFormat:
    """The layout of a video's first frame, which every frame of the result gets. Tags are H.273 code points."""

    width: int
    height: int
    chroma: str  # "420", "422" or "444"
    bit_depth: int
    matrix: int
    color_range: int
    primaries: int
    transfer: int
    chroma_location: int
    display_matrix: tuple[int, ...] | None

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> "FrameFormat":
        pixel_format, matrix, color_range = frame.format, frame.colorspace, frame.color_range
        is_subsampled = pixel_format.chroma_width(4) < 4 or len(pixel_format.components) == 1
        chroma = "444" if not is_subsampled else "422" if "422" in pixel_format.name else "420"
        if pixel_format.is_rgb or pixel_format.has_palette or matrix == _RGB_MATRIX:  # few players decode RGB
            matrix, color_range = _BT709_MATRIX, ColorRange.MPEG
        side_data = frame.side_data.get("DISPLAYMATRIX")
        return cls(
            frame.width,
            frame.height,
            chroma,
            max(component.bits for component in pixel_format.components),
            matrix,
            color_range,
            frame.color_primaries,
            frame.color_trc,
            frame.chroma_location,
            None if side_data is None else tuple(np.frombuffer(bytes(side_data), np.int32).tolist()),
        )

    def _choose_matrix(self, tag: int) -> Colorspace:
        """Like players, take untagged video above standard definition for BT.709."""
        is_high_definition = self.width >= 1280 or self.height > 576
        return _MATRICES.get(tag, Colorspace.ITU709 if is_high_definition else Colorspace.ITU601)

    def _view_upright(self, pixels: np.ndarray) -> np.ndarray:
        """Return the view of stored (H, W, C) `pixels` that a player shows, to the nearest quarter turn."""
        xx, xy, _, yx, yy, *_ = self.display_matrix or (1, 0, 0, 0, 1)
        if abs(xy) > abs(xx):
            pixels, xx, yy = pixels.swapaxes(0, 1), yx, xy
        return pixels[:: -1 if yy < 0 else 1, :: -1 if xx < 0 else 1]

    def to_array(self, frame: av.VideoFrame) -> np.ndarray:
        """Return contiguous, writable, upright (H, W, 3) uint16. A frame of another size is scaled."""
        rgb = _get_reformatter("decode").reformat(
            frame,
            self.width,
            self.height,
            _RGB_FORMAT,
            src_colorspace=self._choose_matrix(frame.colorspace),
            dst_color_range=ColorRange.JPEG,
            interpolation=_INTERPOLATION,
            threads=1,
        )
        return np.require(self._view_upright(rgb.to_ndarray()), requirements=["C", "W"])

    def to_frame(self, pixels: np.ndarray, pixel_format: str) -> av.VideoFrame:
        """Invert `to_array`, for an encoder that takes `pixel_format`, which is planar YUV."""
        stored = np.empty((self.height, self.width, 3), np.uint16)
        self._view_upright(stored)[...] = pixels
        rgb = av.VideoFrame.from_ndarray(stored, _RGB_FORMAT)
        rgb.chroma_location = self.chroma_location  # swscale reads it from the converted frame, which inherits it
        is_full_range = self.color_range == ColorRange.JPEG
        frame = _get_reformatter("encode").reformat(
            rgb,
            format=f"{pixel_format[:7]}16le" if is_full_range else pixel_format,
            dst_colorspace=self._choose_matrix(self.matrix),
            dst_color_range=ColorRange.MPEG,
            interpolation=_INTERPOLATION,
            threads=1,
        )
        frame = _expand_range(frame, pixel_format) if is_full_range else frame
        frame.colorspace, frame.color_range = self.matrix, self.color_range
        frame.color_primaries, frame.color_trc = self.primaries, self.transfer
        return frame
