"""Opens a video, and refuses a damaged or unsupported one before any frame is enhanced."""

import contextlib
import dataclasses
import struct
from collections.abc import Iterator
from pathlib import Path

import av
import av.logging
from av.container import InputContainer
from av.stream import Disposition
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


@dataclasses.dataclass(frozen=True)
class VideoInfo:
    path: Path
    stream_index: int
    frame_count: int  # of packets; an interlaced frame may have two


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
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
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


def _check_declared_size(path: Path, container: InputContainer, stream: av.VideoStream) -> None:
    """The MOV and AVI demuxers report nothing if a file ends between two packets."""
    declared_size = max((entry.pos + entry.size for entry in stream.index_entries), default=0)
    if container.format.name == "avi":
        with path.open("rb") as file:
            (riff_size,) = struct.unpack("<4xI", file.read(8))
        declared_size = riff_size if riff_size != 0xFFFFFFFF else 0  # the placeholder of a piped file
    if declared_size > (size := path.stat().st_size):
        raise DamagedVideoError(path, f"it has {size} bytes of at least {declared_size}")


def probe_video(path: Path) -> VideoInfo:
    """Read every packet, without decoding. Raises UserError for a damaged, HDR or otherwise unsupported file."""
    with _capture_errors() as messages, open_container(path) as container, report_damage(path):
        stream, frame_count = _select_stream(path, container), 0
        _check_declared_size(path, container, stream)
        for packet in container.demux():
            if packet.is_corrupt:
                raise DamagedVideoError(path, f"a packet after frame {frame_count} is incomplete")
            frame_count += packet.stream_index == stream.index and packet.size > 0 and not packet.is_discard
        causes = [text for _, source, text in messages if source == container.format.name]
        if causes and container.format.name in _RESYNCHRONIZING_DEMUXERS:
            raise DamagedVideoError(path, causes[0].strip())
        return VideoInfo(path, stream.index, frame_count)
