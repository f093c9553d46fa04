"""Probes and decodes a video, and refuses a damaged or unsupported one."""

import contextlib
import itertools
import math
import struct
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import av.filter
import av.logging
from av.container import InputContainer
from av.stream import Disposition, Stream
from av.video.reformatter import ColorTrc

from adllie.video.pixels import FrameFormat
from adllie_arch.errors import UserError

MAX_FRAME_PIXELS = 8192**2
_DEMUXERS = "mov,matroska,avi,mpegts"  # excludes playlists and concat scripts, which open other files or URLs
_RESYNCHRONIZING_DEMUXERS = ("avi", "matroska,webm")  # they skip damaged data, and only log an error
_HDR_NAMES: dict[int, str] = {ColorTrc.SMPTE2084: "HDR10 (PQ)", ColorTrc.ARIB_STD_B67: "HLG"}
_DEFAULT_FRAME_RATE = Fraction(30)
_MAX_BACKWARD_SECONDS = 1  # a smaller step back is a recorder's jitter


class DamagedVideoError(UserError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"{path} is damaged or incomplete ({cause}): copy it again, or salvage it with `ffmpeg -i IN OUT.mp4`"
        )


def is_cover_art(stream: Stream) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


class Track:
    """Summarizes a stream and its packets. `start` and `end` are the extreme timestamps, in seconds."""

    def __init__(self, stream: Stream) -> None:
        self.index, self.codec, self.tags = stream.index, stream.name, dict(stream.metadata)
        self.kind = "cover art" if is_cover_art(stream) else stream.type
        self.side_data: set[str] = set(stream.codec_context.coded_side_data if stream.codec_context else ())
        self.is_avi = stream.container.format.name == "avi"  # it has only decoding times
        self.packet_count, self.start, self.end, self.max_packet_seconds = 0, math.inf, -math.inf, 0.0

    def add_packet(self, packet: av.Packet) -> None:
        self.packet_count += 1
        self.side_data.update(entry.data_type for entry in packet.iter_sidedata())
        timestamp, tick_seconds = packet.dts if self.is_avi else packet.pts, float(packet.time_base)
        if timestamp is not None:
            self.start, self.end = min(self.start, timestamp * tick_seconds), max(self.end, timestamp * tick_seconds)
            self.max_packet_seconds = max(self.max_packet_seconds, (packet.duration or 0) * tick_seconds)


class VideoInfo(NamedTuple):
    path: Path
    video: Track  # the one to enhance
    other_tracks: list[Track]


@contextlib.contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """The `file:` prefix keeps FFmpeg from taking the part of a name before a colon for a protocol."""
    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "file"}
    if not path.is_file():
        raise UserError(f"{path} is not a file: check the path")
    try:
        container = av.open(f"file:{path}", "r", options=options)
    except av.error.PermissionError:
        raise UserError(f"cannot read {path}: make it readable") from None
    except av.FFmpegError:
        raise UserError(
            f"{path} is not a complete MP4, MOV, MKV, WebM, AVI or MPEG-TS video: copy it again, or convert another "
            "container with `ffmpeg -i IN -c copy OUT.mkv`"
        ) from None
    with container:
        yield container


@contextlib.contextmanager
def report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise DamagedVideoError(path, error.strerror) from None


def _check_dynamic_range(path: Path, transfer: int, is_dolby_vision: bool) -> None:
    if name := "Dolby Vision" if is_dolby_vision else _HDR_NAMES.get(transfer):
        raise UserError(f"{path} is {name} HDR video, which is not supported: record or export it as SDR")


def _select_stream(path: Path, container: InputContainer) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not is_cover_art(stream)]
    if not streams:
        raise UserError(f"{path} has no video track: check the path")
    stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
    if (decoder := stream.codec_context) is None:
        raise UserError(f"{path} has a video codec that FFmpeg cannot decode: export it as H.264 or HEVC")
    if decoder.width * decoder.height > MAX_FRAME_PIXELS:
        raise UserError(f"{path} has frames of {decoder.width}x{decoder.height}: scale it to 8192x8192 or less")
    _check_dynamic_range(path, decoder.color_trc, "dovi_conf" in decoder.coded_side_data)
    return stream


@contextlib.contextmanager
def _capture_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect FFmpeg's error messages of this thread, as (level, source, text)."""
    with contextlib.ExitStack() as stack:
        stack.callback(av.logging.set_level, av.logging.get_level())
        stack.callback(av.logging.set_skip_repeated, av.logging.get_skip_repeated())
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        yield stack.enter_context(av.logging.Capture())


def _check_declared_size(path: Path, stream: av.VideoStream, is_avi: bool) -> None:
    """Check the top-level chunks or boxes: AVI and MOV demuxers accept a file cut between packets or in its index."""
    offset, file_size = 0, path.stat().st_size
    declared_size = 0 if is_avi else max((entry.pos + entry.size for entry in stream.index_entries), default=0)
    with path.open("rb") as file:
        while offset + 16 <= file_size:
            file.seek(offset)
            size, name, large_size = struct.unpack(">I4sQ", header := file.read(16))
            if is_avi:
                name, size = struct.unpack_from("<4sI", header)
                size = size + 8 if size != 0xFFFFFFFF else 0  # the placeholder of a piped file
            elif size == 1:
                size = large_size
            if size < 8:
                break
            offset += size
            if name in (b"RIFF", b"moov", b"moof", b"mdat"):  # cameras append trailers that are not boxes
                declared_size = max(declared_size, offset)
    if file_size < declared_size:
        raise DamagedVideoError(path, f"it has {file_size} bytes of at least {declared_size}")


def probe_video(path: Path) -> VideoInfo:
    """Read every packet, without decoding. Raises UserError for a damaged, HDR or otherwise unsupported file."""
    with _capture_errors() as messages, open_container(path) as container, report_damage(path):
        stream, tracks = _select_stream(path, container), list(map(Track, container.streams))
        if container.format.name.startswith(("avi", "mov")):
            _check_declared_size(path, stream, container.format.name == "avi")
        for packet in container.demux():
            if packet.is_corrupt:
                raise DamagedVideoError(path, f"a packet of track {packet.stream_index} is incomplete")
            if packet.size and not packet.is_discard:
                tracks[packet.stream_index].add_packet(packet)
        causes = [text for _, source, text in messages if source == container.format.name]
        if causes and container.format.name in _RESYNCHRONIZING_DEMUXERS:
            raise DamagedVideoError(path, causes[0].strip())
        return VideoInfo(path, tracks.pop(stream.index), tracks)


def _choose_frame_rate(stream: av.VideoStream, track: Track) -> Fraction:
    """Return the nominal rate, or the mean of a variable one. x265 lowers its quality as this rate rises."""
    guess = stream.guessed_rate or stream.average_rate  # for a variable rate, a common multiple of all rates
    rate = Fraction(guess.numerator, guess.denominator) if guess else _DEFAULT_FRAME_RATE
    mean_rate = (track.packet_count - 1) / (track.end - track.start) if track.end > track.start else rate
    return Fraction(math.ceil(100 * mean_rate), 100) if mean_rate < 0.9 * rate else rate


def _describe_layout(frame: av.VideoFrame) -> str:
    return f"{frame.width}x{frame.height} {frame.format.name}"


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
    """Yields progressive frames once, in display order, each with a duration and an increasing timestamp.

    `frame_format` is that of `first_frame`. `conversions` describes what the frames so far have lost.
    """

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

    def __iter__(self) -> Iterator[av.VideoFrame]:
        # A broadcast changes both at any frame, and a filter graph takes only one layout.
        runs = itertools.groupby(self.frames, lambda frame: (frame.interlaced_frame, _describe_layout(frame)))
        with report_damage(self.path):
            for (is_interlaced, layout), frames in runs:
                if is_interlaced:
                    self.conversions.add("the interlacing (two fields become one progressive frame)")
                if layout != (first_layout := _describe_layout(self.first_frame)):
                    self.conversions.add(f"the change to {layout} (all frames become {first_layout})")
                yield from _deinterlace_frames(frames) if is_interlaced else frames

    def _decode_frames(self, container: InputContainer) -> Iterator[av.VideoFrame]:
        # A broadcast recording starts between keyframes, with packets that cannot be decoded.
        packets = itertools.dropwhile(lambda item: item.size and not item.is_keyframe, container.demux(self.stream))
        frames, timing, number = (frame for packet in packets for frame in packet.decode()), None, 0
        with report_damage(self.path):
            for number, frame in enumerate(frames, 1):
                if frame.is_corrupt:
                    raise DamagedVideoError(self.path, f"frame {number} has decoding errors")
                _check_dynamic_range(self.path, frame.color_trc, number == 1 and "DOVI_RPU_BUFFER" in frame.side_data)
                frame.pts, frame.duration = timing = self._compute_timing(frame, timing)
                yield frame
        # With frame threads, PyAV drops an error in the last frames. Intact files can have surplus packets.
        if number < self.info.video.packet_count and not self.is_serial:
            check_frames(self.info)

    def _compute_timing(self, frame: av.VideoFrame, previous: tuple[int, int] | None) -> tuple[int, int]:
        """Return (pts, duration). Fills in missing values, and keeps the timestamps increasing, as encoders require."""
        pts = frame.best_effort_timestamp
        if self.stream.container.format.name == "avi":  # it has only decoding times, which include the decoder's delay
            pts = None if frame.dts is None else max(frame.dts - self.stream.codec_context.reorder_depth, 0)
        if pts is None:
            pts = sum(previous) if previous else 0
        elif previous and pts <= (last_pts := previous[0]):
            if (last_pts - pts) * self.time_base > _MAX_BACKWARD_SECONDS:
                raise DamagedVideoError(self.path, f"its timestamps restart at {last_pts * self.time_base // 1} s")
            pts = last_pts + 1
        duration = frame.duration if frame.duration > 0 else self.default_duration
        # With reordering and a variable rate, the last frame may be given an earlier frame's duration.
        return pts, min(duration, self.end_pts - pts) if pts < self.end_pts else duration


@contextlib.contextmanager
def open_decoder(info: VideoInfo, is_serial: bool = False) -> Iterator[VideoDecoder]:
    with open_container(info.path) as container:
        yield VideoDecoder(info, container, is_serial)


def check_frames(info: VideoInfo) -> None:
    """Raise UserError unless every frame decodes."""
    with open_decoder(info, is_serial=True) as decoder:
        deque(decoder, maxlen=0)
