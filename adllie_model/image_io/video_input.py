"""Opens a video, and refuses a damaged or unsupported one before any frame is enhanced."""

import contextlib
import dataclasses
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import av
import av.logging
from av.container import InputContainer
from av.stream import Disposition, Stream
from av.video.reformatter import ColorTrc

from adllie_arch.errors import UserError

MAX_FRAME_PIXELS = 8192**2
_DEMUXERS = "mov,matroska,avi,mpegts"  # excludes playlists and concat scripts, which open other files or URLs
_RESYNCHRONIZING_DEMUXERS = ("avi", "matroska,webm")  # they skip damaged data, and only log an error
_HDR_NAMES: dict[int, str] = {ColorTrc.SMPTE2084: "HDR10 (PQ)", ColorTrc.ARIB_STD_B67: "HLG"}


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


@dataclasses.dataclass(frozen=True)
class VideoInfo:
    path: Path
    video: Track  # the one to enhance
    other_tracks: list[Track]

    @property
    def frame_count(self) -> int:
        """An upper bound: an interlaced frame may have two packets."""
        return self.video.packet_count


def to_file_url(path: Path | str) -> str:
    """FFmpeg would take the part of a name before a colon for a protocol."""
    return f"file:{Path(path).absolute()}"


@contextlib.contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "file"}
    if not path.is_file():
        raise UserError(f"{path} is not a file: check the path")
    try:
        container = av.open(to_file_url(path), "r", options=options)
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


def check_dynamic_range(path: Path, transfer: int, is_dolby_vision: bool) -> None:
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
    check_dynamic_range(path, decoder.color_trc, "dovi_conf" in decoder.coded_side_data)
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


def _read_declared_size(path: Path, is_avi: bool) -> int:
    """Return the end offset of the last top-level RIFF chunk or MOV box that holds packets or an index."""
    offset, declared_size, file_size = 0, 0, path.stat().st_size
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
                declared_size = offset
    return declared_size


def probe_video(path: Path) -> VideoInfo:
    """Read every packet, without decoding. Raises UserError for a damaged, HDR or otherwise unsupported file."""
    with _capture_errors() as messages, open_container(path) as container, report_damage(path):
        stream, tracks = _select_stream(path, container), list(map(Track, container.streams))
        # These demuxers report nothing if a file ends between two packets, or inside its index.
        if container.format.name.startswith(("avi", "mov")):
            is_avi = container.format.name == "avi"
            packet_ends = () if is_avi else (entry.pos + entry.size for entry in stream.index_entries)
            declared_size = max([_read_declared_size(path, is_avi), *packet_ends])
            if (size := path.stat().st_size) < declared_size:
                raise DamagedVideoError(path, f"it has {size} bytes of at least {declared_size}")
        for packet in container.demux():
            if packet.is_corrupt:
                raise DamagedVideoError(path, f"a packet of track {packet.stream_index} is incomplete")
            if packet.size and not packet.is_discard:
                tracks[packet.stream_index].add_packet(packet)
        causes = [text for _, source, text in messages if source == container.format.name]
        if causes and container.format.name in _RESYNCHRONIZING_DEMUXERS:
            raise DamagedVideoError(path, causes[0].strip())
        return VideoInfo(path, tracks.pop(stream.index), tracks)
