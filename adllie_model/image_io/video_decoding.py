"""Decodes a video's frames in display order, each with an increasing timestamp."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import av
import av.filter
from av.container import InputContainer

from adllie_arch.errors import UserError
from adllie_model.image_io.video_input import (
    MAX_FRAME_PIXELS,
    DamagedVideoError,
    Track,
    VideoInfo,
    check_dynamic_range,
    open_container,
    report_damage,
)
from adllie_model.image_io.video_pixels import FrameFormat

_DEFAULT_FRAME_RATE = Fraction(30)
_MAX_BACKWARD_SECONDS = 1  # a smaller step back is a recorder's jitter


class Timing(NamedTuple):
    """In the stream's time base."""

    pts: int
    duration: int


class DecodedFrame(NamedTuple):
    frame: av.VideoFrame
    timing: Timing


def _choose_frame_rate(stream: av.VideoStream, track: Track) -> Fraction:
    """Return the nominal rate, or the mean of a variable one. x265 lowers its quality as this rate rises."""
    guess = stream.guessed_rate or stream.average_rate  # for a variable rate, a common multiple of all rates
    rate = Fraction(guess.numerator, guess.denominator) if guess else _DEFAULT_FRAME_RATE
    mean_rate = (track.packet_count - 1) / (track.end - track.start) if track.end > track.start else rate
    return Fraction(math.ceil(100 * mean_rate), 100) if mean_rate < 0.9 * rate else rate


def _describe_layout(frame: av.VideoFrame) -> str:
    return f"{frame.width}x{frame.height} {frame.format.name}"


def _is_dependent_packet(packet: av.Packet) -> bool:
    return packet.size > 0 and not packet.is_keyframe


def _deinterlace_frames(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield one progressive frame for each frame, with its timestamp. The network would blend the two fields."""
    graph, first = av.filter.Graph(), next(frames)
    source = graph.add_buffer(width=first.width, height=first.height, format=first.format, time_base=first.time_base)
    graph.link_nodes(source, graph.add("bwdif", "mode=send_frame"), graph.add("buffersink"))
    graph.configure()
    for frame in itertools.chain([first], frames, [None]):
        graph.vpush(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                result = graph.vpull()
                assert result.pts is not None
                result.pts, result.duration = result.pts // 2, result.duration // 2  # bwdif halves the time base
                yield result


class VideoDecoder:
    """Iterate over it once. `frame_format` is that of `first_frame`; `conversions` describes what other frames lose."""

    def __init__(self, info: VideoInfo, container: InputContainer, is_serial: bool) -> None:
        stream = container.streams[info.video.index]
        assert isinstance(stream, av.VideoStream)
        self.info, self.path, self.stream = info, info.path, stream
        self.time_base = Fraction(stream.time_base.numerator, stream.time_base.denominator)
        self.frame_rate = _choose_frame_rate(stream, info.video)
        self.default_duration = max(round(1 / (self.frame_rate * self.time_base)), 1)
        end_seconds = Fraction((container.start_time or 0) + (container.duration or 0), av.time_base)
        self.end_pts = round(end_seconds / self.time_base)
        # Decoders conceal errors by default. In H.264, "explode" would also reject a clip cut at an open GOP. That
        # decoder flags concealed frames instead, which is reliable only without threads.
        is_h264 = stream.codec_context.name == "h264"
        self.is_serial = is_serial or is_h264
        stream.codec_context.thread_type = "NONE" if self.is_serial else "AUTO"
        stream.codec_context.options["err_detect"] = "0" if is_h264 else "explode"
        stream.codec_context.options["max_pixels"] = str(MAX_FRAME_PIXELS)  # a later frame may exceed the header's size
        frames = self._decode_frames(container)
        if (first := next(frames, None)) is None:
            raise UserError(f"{self.path} has no frames: check the path")
        self.first_frame, self.frame_format = first, FrameFormat.from_frame(first)
        self.start_seconds = float((first.pts or 0) * self.time_base)
        self.frames: Iterator[av.VideoFrame] = itertools.chain([first], frames)
        self.conversions: set[str] = set()
        self.tags, self.chapter_count = dict(container.metadata), len(container.chapters())

    def __iter__(self) -> Iterator[DecodedFrame]:
        # A broadcast changes both at any frame, and a filter graph takes only one layout.
        runs = itertools.groupby(self.frames, lambda frame: (frame.interlaced_frame, _describe_layout(frame)))
        with report_damage(self.path):
            for (is_interlaced, layout), frames in runs:
                if is_interlaced:
                    self.conversions.add("the interlacing (two fields become one progressive frame)")
                if layout != (first_layout := _describe_layout(self.first_frame)):
                    self.conversions.add(f"the change to {layout} (all frames become {first_layout})")
                for frame in _deinterlace_frames(frames) if is_interlaced else frames:
                    assert frame.pts is not None
                    yield DecodedFrame(frame, Timing(frame.pts, frame.duration))

    def _decode_frames(self, container: InputContainer) -> Iterator[av.VideoFrame]:
        # A broadcast recording starts between keyframes, with packets that cannot be decoded.
        packets = itertools.dropwhile(_is_dependent_packet, container.demux(self.stream))
        frames, timing, number = (frame for packet in packets for frame in packet.decode()), None, 0
        with report_damage(self.path):
            for number, frame in enumerate(frames, 1):
                if frame.is_corrupt:
                    raise DamagedVideoError(self.path, f"frame {number} has decoding errors")
                check_dynamic_range(self.path, frame.color_trc, number == 1 and "DOVI_RPU_BUFFER" in frame.side_data)
                frame.pts, frame.duration = timing = self._compute_timing(frame, timing)
                yield frame
        # With frame threads, PyAV drops an error in the last frames. Intact files can have surplus packets.
        if number < self.info.frame_count and not self.is_serial:
            check_frames(self.info)

    def _compute_timing(self, frame: av.VideoFrame, previous: Timing | None) -> Timing:
        """Fill in missing values, and keep the timestamps increasing, as encoders require."""
        pts = frame.best_effort_timestamp
        if self.stream.container.format.name == "avi":  # it has only decoding times, which include the decoder's delay
            pts = None if frame.dts is None else max(frame.dts - self.stream.codec_context.reorder_depth, 0)
        if pts is None:
            pts = previous.pts + previous.duration if previous else 0
        elif previous and pts <= previous.pts:
            if (previous.pts - pts) * self.time_base > _MAX_BACKWARD_SECONDS:
                raise DamagedVideoError(self.path, f"its timestamps restart at {previous.pts * self.time_base // 1} s")
            pts = previous.pts + 1
        duration = frame.duration if frame.duration > 0 else self.default_duration
        # With reordering and a variable rate, the last frame may be given an earlier frame's duration.
        return Timing(pts, min(duration, self.end_pts - pts) if pts < self.end_pts else duration)


@contextlib.contextmanager
def open_decoder(info: VideoInfo, is_serial: bool = False) -> Iterator[VideoDecoder]:
    with open_container(info.path) as container:
        yield VideoDecoder(info, container, is_serial)


def check_frames(info: VideoInfo) -> None:
    """Raise UserError unless every frame decodes."""
    with open_decoder(info, is_serial=True) as decoder:
        deque(decoder, maxlen=0)
