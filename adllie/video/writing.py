"""Encodes frames into a file that has the input's container, timestamps, orientation, colour tags and other tracks."""

import contextlib
import io
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from adllie.video.pixels import FrameFormat
from adllie.video.reading import (
    Timing,
    VideoDecoder,
    VideoInfo,
    is_cover_art,
    open_container,
    report_damage,
    to_file_url,
)
from adllie_arch.errors import UserError

# These describe the input's encoding, so they would be false for the result.
_STALE_TAG = re.compile(
    r"(encoder|major_brand|minor_version|compatible_brands|vendor_id|alpha_mode|duration|bps|number_of_\w+"
    r"|_statistics_\w+)(-\w+)?",
    re.IGNORECASE,
)
# Each has a constant quality, never a bit rate: brightening reveals detail that the input's bit rate did not cover.
_ENCODER_OPTIONS = {
    "libx264": {"crf": "17", "preset": "faster"},
    "libx265": {"crf": "19", "preset": "veryfast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"crf": "22", "b": "0", "cpu-used": "4", "row-mt": "1"},
    "libsvtav1": {"crf": "22", "preset": "8"},
    "prores_ks": {},
    "ffv1": {},
}
_ENCODERS_BY_CODEC = {"hevc": "libx265", "prores": "prores_ks", "ffv1": "ffv1"}
_MIN_X265_SIDE = 64  # its lookahead writes past a buffer for narrower frames
_WEBM_CODECS = ("vp8", "vp9", "av1")
_PRORES_PROFILES = {"apco": "proxy", "apcs": "lt", "apcn": "standard", "apch": "hq", "ap4h": "4444", "ap4x": "4444xq"}
_PROGRESSIVE = 1  # AV_FIELD_PROGRESSIVE


def filter_tags(tags: dict[str, str], strip_metadata: bool) -> dict[str, str]:
    if strip_metadata:
        return {key: value for key, value in tags.items() if key == "language" and re.fullmatch("[a-z]{2,3}", value)}
    tags = {key: value for key, value in tags.items() if not _STALE_TAG.fullmatch(key)}
    if "creation_time" in tags:  # FFmpeg joins the header's value and a tag's, and cannot parse the pair
        tags["creation_time"] = tags["creation_time"].partition(";")[0]
    return tags


def can_copy_stream(stream: Stream, muxer_name: str) -> bool:
    """Only writing a header shows whether a muxer accepts a stream's parameters."""
    if stream.codec_context is None:
        return False
    with contextlib.suppress(av.FFmpegError, ValueError), av.open(io.BytesIO(), "w", muxer_name) as trial:
        trial.add_stream_from_template(stream, opaque=True)
        trial.start_encoding()
        return True
    return False


class TrackCopier:
    """Reads `source` independently of the decoder, so no packet waits in memory for the network."""

    def __init__(self, info: VideoInfo, source: InputContainer, target: OutputContainer, strip_metadata: bool) -> None:
        self.path, self.source, self.target, self.strip_metadata = info.path, source, target, strip_metadata
        self.targets: dict[int, Stream] = {}
        self.last_dts: dict[int, int] = {}
        target.metadata.update(filter_tags(source.metadata, strip_metadata))
        if not strip_metadata:
            target.set_chapters(source.chapters())
        for stream in source.streams:
            # Any other track may hold a position: a drone's subtitles do, and so does an attached photo.
            if stream.type == "audio" or not strip_metadata:
                self._add_track(stream)
        if source.streams.audio and not target.streams.audio:
            raise UserError(
                f"the audio of {self.path} cannot be copied: convert it with `ffmpeg -i IN -c:v copy OUT.mp4`"
            )
        self.packets = self._read_packets()
        self.next_packet: av.Packet | None = None

    def _add_track(self, stream: Stream) -> None:
        """Add a copy if the container can hold one. The muxer writes timecode and chapter tracks itself."""
        muxer_name, is_cover = self.target.format.name, is_cover_art(stream)
        if stream.type == "attachment":  # such as the subtitles' fonts
            self.target.add_stream_from_template(stream)
        elif is_cover and muxer_name == "matroska":
            self._attach_cover(stream)
        elif muxer_name == "mp4" if is_cover else stream.type != "video" and can_copy_stream(stream, muxer_name):
            copy = self.targets[stream.index] = self.target.add_stream_from_template(stream, opaque=True)
            copy.time_base, copy.disposition = stream.time_base, stream.disposition
            copy.metadata.clear()
            copy.metadata.update(filter_tags(stream.metadata, self.strip_metadata))
            if muxer_name == "avi" and isinstance(copy, av.AudioStream):
                context = copy.codec_context
                if context.frame_size or context.name in ("ac3", "flac"):
                    context.options["block_align"] = "0"  # or the track would be timed by bytes, not by packets
                    context.open()

    def _attach_cover(self, stream: Stream) -> None:
        """Matroska's cover art is read as a track, but stored as an attachment."""
        with open_container(self.path) as container:
            content = bytes(next(container.demux(stream.index)))
        self.target.add_attachment(stream.metadata["filename"], stream.metadata["mimetype"], content)

    def _read_packets(self) -> Iterator[av.Packet]:
        if not self.targets:
            return
        with report_damage(self.path):
            for packet in self.source.demux(*self.targets):
                index = packet.stream_index
                # An edit list discards packets. Those before the start prime the decoder, and the muxer hides them.
                if not packet.size or (packet.is_discard and self.last_dts.get(index, -1) >= 0):
                    continue
                packet.rescale_ts(self.targets[index].time_base)
                if packet.dts is None or packet.dts <= self.last_dts.get(index, -math.inf):
                    packet.dts = packet.pts = self.last_dts.get(index, -1) + 1
                self.last_dts[index] = packet.dts
                yield packet

    def copy_until(self, seconds: float = math.inf) -> None:
        """Call it after the header is written, which fixes the time bases."""
        if self.next_packet is None:
            self.next_packet = next(self.packets, None)
        while (packet := self.next_packet) is not None and (packet.dts or 0) * packet.time_base <= seconds:
            packet.stream = self.targets[packet.stream_index]
            self.target.mux(packet)
            self.next_packet = next(self.packets, None)


class Muxer(NamedTuple):
    name: str
    options: dict[str, str]


class Encoder(NamedTuple):
    name: str
    pixel_format: str
    options: dict[str, str]


def choose_muxer(path: Path, stream: av.VideoStream, strip_metadata: bool) -> Muxer:
    """Return the input's container, by content, so that the copied tracks fit in it."""
    demuxer, metadata, suffix = stream.container.format.name, stream.container.metadata, path.suffix.lower()
    if demuxer == "avi":
        return Muxer("avi", {})
    if demuxer == "mpegts":
        return Muxer("mpegts", {"mpegts_copyts": "1", "mpegts_m2ts_mode": str(int(suffix in (".mts", ".m2ts")))})
    if "matroska" in demuxer:
        is_webm = suffix == ".webm" and stream.codec_context.codec.canonical_name in _WEBM_CODECS
        return Muxer("webm" if is_webm else "matroska", {"default_mode": "passthrough"})
    brand, streams = metadata.get("major_brand", "qt  "), stream.container.streams
    name = "mov" if brand.startswith("qt") else "3gp" if brand.startswith("3g") else "mp4"
    options = {"movflags": "+faststart"}
    if any(can_copy_stream(audio, "mov") and not can_copy_stream(audio, name) for audio in streams.audio):
        name, options["brand"] = "mov", brand  # surveillance cameras put QuickTime's G.711 under an MP4 brand
    # Phones' keys, such as com.apple.quicktime.model, need another kind of atom, in which FFmpeg writes no cover art.
    keeps_cover = name == "mp4" and any(map(is_cover_art, streams))
    if not (strip_metadata or keeps_cover) and any("." in key for key in metadata):
        options["movflags"] += "+use_metadata_tags"
    return Muxer(name, options)


def _choose_pixel_format(encoder_name: str, frame_format: FrameFormat) -> str:
    """Keep the depth if the encoder has it, and then the chroma subsampling."""
    if encoder_name not in av.codecs_available:
        raise UserError(f"this build of PyAV has no {encoder_name}: pip install --force-reinstall --only-binary av av")
    chroma, has_odd_side = frame_format.chroma, frame_format.width % 2 or frame_format.height % 2
    if has_odd_side and encoder_name in ("libx264", "libx265"):  # they subsample only even sizes
        chroma = "444"
    supported = {pixel_format.name for pixel_format in av.Codec(encoder_name, "w").video_formats or ()}
    depths = sorted(
        (8, 10, 12, 16), key=lambda bits: (bits < frame_format.bit_depth, abs(bits - frame_format.bit_depth))
    )
    names = (f"yuv{layout}p" + f"{bits}le" * (bits > 8) for bits in depths for layout in (chroma, "420"))
    return next(name for name in names if name in supported)


def choose_encoder(muxer: Muxer, stream: av.VideoStream, frame_format: FrameFormat) -> Encoder:
    codec = stream.codec_context.codec.canonical_name
    name = _ENCODERS_BY_CODEC.get(codec, "libx264")
    if muxer.name == "webm":  # PyAV's VP9 encoder has only 8 bits
        name = "libvpx-vp9" if frame_format.bit_depth <= 8 else "libsvtav1"
    elif name == "libx265" and (muxer.name == "avi" or min(frame_format.width, frame_format.height) < _MIN_X265_SIDE):
        name = "libx264"
    options = dict(_ENCODER_OPTIONS[name])
    if name == "prores_ks":
        options["profile"] = _PRORES_PROFILES.get(stream.codec_context.codec_tag, "auto")
    elif name == "libx264" and muxer.name == "avi":  # it cannot store the timestamps of reordered frames
        options["bf"] = "0"
    return Encoder(name, _choose_pixel_format(name, frame_format), options)


def _add_video_stream(target: OutputContainer, decoder: VideoDecoder, encoder: Encoder) -> av.VideoStream:
    os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 prints its configuration otherwise
    source, frame_format = decoder.stream, decoder.frame_format
    stream = target.add_stream(encoder.name, decoder.frame_rate, encoder.options)
    assert isinstance(stream, av.VideoStream)
    context = stream.codec_context
    context.width, context.height, context.pix_fmt = frame_format.width, frame_format.height, encoder.pixel_format
    context.colorspace, context.color_range = frame_format.matrix, frame_format.color_range
    context.color_primaries, context.color_trc = frame_format.primaries, frame_format.transfer
    context.chroma_sample_location = frame_format.chroma_location
    context.field_order, context.thread_type = _PROGRESSIVE, "AUTO"
    stream.time_base = context.time_base = decoder.time_base
    stream.disposition = source.disposition
    if source.sample_aspect_ratio:
        context.sample_aspect_ratio = source.sample_aspect_ratio
    if frame_format.display_matrix:
        stream.set_display_matrix(frame_format.display_matrix)
    if encoder.name == "libx265" and target.format.name in ("mov", "mp4"):
        context.codec_tag = "hvc1"  # Apple's players reject the default, hev1
    return stream


class VideoEncoder:
    """`convert_frame` is thread-safe. Call `encode_frame` in display order, from one thread at a time."""

    def __init__(
        self, decoder: VideoDecoder, stream: av.VideoStream, target: OutputContainer, copier: TrackCopier
    ) -> None:
        self.frame_format, self.time_base = decoder.frame_format, decoder.time_base
        self.stream, self.target, self.copier = stream, target, copier
        self.pixel_format = str(stream.codec_context.pix_fmt)
        self.durations: dict[int | None, int] = {}  # by timestamp, of the frames that the encoder holds

    def convert_frame(self, pixels: np.ndarray, timing: Timing) -> av.VideoFrame:
        frame = self.frame_format.to_frame(pixels, self.pixel_format)
        frame.time_base, (frame.pts, frame.duration) = self.time_base, timing
        return frame

    def encode_frame(self, frame: av.VideoFrame | None) -> None:
        """None flushes the encoder, and copies the rest of the other tracks."""
        if frame is not None:
            self.durations[frame.pts] = frame.duration
        for packet in self.stream.encode(frame):
            packet.duration = self.durations.pop(packet.pts, packet.duration)  # not every encoder passes it on
            self.copier.copy_until(float((packet.dts or 0) * self.time_base))
            self.target.mux(packet)
        if frame is None:
            self.copier.copy_until()


@contextlib.contextmanager
def _open_target(path: Path, muxer_name: str, options: dict[str, str]) -> Iterator[OutputContainer]:
    target = av.open(to_file_url(path), "w", muxer_name, container_options=options)
    try:
        yield target
    except BaseException:
        with contextlib.suppress(av.FFmpegError):  # it would replace the first error
            target.close()
        raise
    target.close()


@contextlib.contextmanager
def open_encoder(path: Path, info: VideoInfo, decoder: VideoDecoder, strip_metadata: bool) -> Iterator[VideoEncoder]:
    """Write to `path`, which the caller must remove after an exception."""
    muxer = choose_muxer(info.path, decoder.stream, strip_metadata)
    try:
        with open_container(info.path) as source, _open_target(path, *muxer) as target:
            stream = _add_video_stream(target, decoder, choose_encoder(muxer, decoder.stream, decoder.frame_format))
            stream.metadata.update(filter_tags(decoder.stream.metadata, strip_metadata))
            encoder = VideoEncoder(decoder, stream, target, TrackCopier(info, source, target, strip_metadata))
            target.start_encoding()
            yield encoder
            encoder.encode_frame(None)
    except av.FFmpegError as error:
        raise UserError(f"cannot write the result for {info.path}: {error.strerror}") from error
