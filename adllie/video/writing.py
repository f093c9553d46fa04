"""Encodes frames into a file that has the input's container, timestamps, orientation, colour tags and other tracks."""

import contextlib
import io
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from adllie.video.pixels import FrameFormat
from adllie.video.reading import (
    VideoDecoder,
    is_cover_art,
    open_container,
    report_damage,
)
from adllie_arch.errors import UserError

AUDIO_REMEDY = "convert it with `ffmpeg -i IN -c:v copy OUT.mp4`"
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


def _can_copy_stream(stream: Stream, muxer_name: str) -> bool:
    """Only writing a header shows whether a muxer accepts a stream's parameters."""
    if stream.codec_context is None:
        return False
    with contextlib.suppress(av.FFmpegError, ValueError), av.open(io.BytesIO(), "w", muxer_name) as trial:
        trial.add_stream_from_template(stream, opaque=True)
        trial.start_encoding()
        return True
    return False


def _choose_muxer(decoder: VideoDecoder, strip_metadata: bool) -> tuple[str, dict[str, str]]:
    """Return the name and options of the input's container, by content, so that the copied tracks fit in it."""
    source, suffix = decoder.stream.container, decoder.path.suffix.lower()
    if source.format.name == "avi":
        return "avi", {}
    if source.format.name == "mpegts":
        return "mpegts", {"mpegts_copyts": "1", "mpegts_m2ts_mode": str(int(suffix in (".mts", ".m2ts")))}
    if "matroska" in source.format.name:
        is_webm = suffix == ".webm" and decoder.stream.codec_context.codec.canonical_name in _WEBM_CODECS
        return "webm" if is_webm else "matroska", {"default_mode": "passthrough"}
    brand, options = source.metadata.get("major_brand", "qt  "), {"movflags": "+faststart"}
    name = "mov" if brand.startswith("qt") else "3gp" if brand.startswith("3g") else "mp4"
    if any(_can_copy_stream(audio, "mov") and not _can_copy_stream(audio, name) for audio in source.streams.audio):
        name, options["brand"] = "mov", brand  # surveillance cameras put QuickTime's G.711 under an MP4 brand
    # Phones' keys, such as com.apple.quicktime.model, need another kind of atom, in which FFmpeg writes no cover art.
    keeps_cover = name == "mp4" and any(map(is_cover_art, source.streams))
    if not (strip_metadata or keeps_cover) and any("." in key for key in source.metadata):
        options["movflags"] += "+use_metadata_tags"
    return name, options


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
    names = (f"yuv{layout}p{bits}le".removesuffix("8le") for bits in depths for layout in (chroma, "420"))
    return next(name for name in names if name in supported)


def _choose_encoder(muxer_name: str, decoder: VideoDecoder) -> tuple[str, dict[str, str]]:
    """Return its name and options."""
    context, frame_format = decoder.stream.codec_context, decoder.frame_format
    name = _ENCODERS_BY_CODEC.get(context.codec.canonical_name, "libx264")
    if muxer_name == "webm":  # PyAV's VP9 encoder has only 8 bits
        name = "libvpx-vp9" if frame_format.bit_depth <= 8 else "libsvtav1"
    elif name == "libx265" and (muxer_name == "avi" or min(frame_format.width, frame_format.height) < _MIN_X265_SIDE):
        name = "libx264"
    options = dict(_ENCODER_OPTIONS[name])
    if name == "prores_ks":
        options["profile"] = _PRORES_PROFILES.get(context.codec_tag, "auto")
    elif name == "libx264" and muxer_name == "avi":  # it cannot store the timestamps of reordered frames
        options["bf"] = "0"
    return name, options


def _add_video_stream(target: OutputContainer, decoder: VideoDecoder) -> av.VideoStream:
    os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 prints its configuration otherwise
    source, frame_format = decoder.stream, decoder.frame_format
    name, options = _choose_encoder(target.format.name, decoder)
    pixel_format = _choose_pixel_format(name, frame_format)
    stream = target.add_stream(name, decoder.frame_rate, options)
    assert isinstance(stream, av.VideoStream)
    context = stream.codec_context
    context.width, context.height, context.pix_fmt = frame_format.width, frame_format.height, pixel_format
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
    if name == "libx265" and target.format.name in ("mov", "mp4"):
        context.codec_tag = "hvc1"  # Apple's players reject the default, hev1
    return stream


def _add_copied_stream(target: OutputContainer, stream: Stream, path: Path) -> Stream | None:
    """Return the stream for the packets, if any are to be copied. The muxer writes timecode and chapters itself."""
    muxer_name, is_cover = target.format.name, is_cover_art(stream)
    if stream.type == "attachment":  # such as the subtitles' fonts
        target.add_stream_from_template(stream)
    elif is_cover and muxer_name == "matroska":  # it is read as a track, but stored as an attachment
        with open_container(path) as container:
            content = bytes(next(container.demux(stream.index)))
        target.add_attachment(stream.metadata["filename"], stream.metadata["mimetype"], content)
    elif muxer_name == "mp4" if is_cover else stream.type != "video" and _can_copy_stream(stream, muxer_name):
        copy = target.add_stream_from_template(stream, opaque=True)
        copy.time_base, copy.disposition = stream.time_base, stream.disposition
        if muxer_name == "avi" and isinstance(copy, av.AudioStream):
            context = copy.codec_context
            if context.frame_size or context.name in ("ac3", "flac"):
                context.options["block_align"] = "0"  # or the track would be timed by bytes, not by packets
                context.open()
        return copy
    return None


def _read_copied_packets(path: Path, source: InputContainer, copies: dict[int, Stream]) -> Iterator[av.Packet]:
    """Yield the packets of `copies`, keyed by source index. Start after the header, which fixes the time bases."""
    last_dts: dict[int, int] = {}
    with report_damage(path):
        for packet in source.demux(*copies) if copies else ():
            index = packet.stream_index
            # An edit list discards packets. Those before the start prime the decoder, and the muxer hides them.
            if not packet.size or (packet.is_discard and last_dts.get(index, -1) >= 0):
                continue
            packet.rescale_ts(copies[index].time_base)
            if packet.dts is None or packet.dts <= last_dts.get(index, -math.inf):
                packet.dts = packet.pts = last_dts.get(index, -1) + 1
            last_dts[index], packet.stream = packet.dts, copies[index]
            yield packet


class VideoEncoder:
    """Interleaves frames with copied packets. `source` is not the decoder's, so no packet waits for the network."""

    def __init__(
        self, decoder: VideoDecoder, source: InputContainer, target: OutputContainer, strip_metadata: bool
    ) -> None:
        self.target, self.time_base, self.stream = target, decoder.time_base, _add_video_stream(target, decoder)
        self.pixel_format = str(self.stream.codec_context.pix_fmt)
        self.stream.metadata.update(filter_tags(decoder.stream.metadata, strip_metadata))
        target.metadata.update(filter_tags(source.metadata, strip_metadata))
        if not strip_metadata:
            target.set_chapters(source.chapters())
        copies = {}
        # Any track but audio may hold a position: a drone's subtitles do, and so does an attached photo.
        for stream in source.streams.audio if strip_metadata else source.streams:
            if copy := _add_copied_stream(target, stream, decoder.path):
                copies[stream.index] = copy
                copy.metadata.clear()
                copy.metadata.update(filter_tags(stream.metadata, strip_metadata))
        if source.streams.audio and not target.streams.audio:
            raise UserError(f"the audio of {decoder.path} cannot be copied: {AUDIO_REMEDY}")
        target.start_encoding()
        self.packets = _read_copied_packets(decoder.path, source, copies)
        self.next_packet = next(self.packets, None)
        self.durations: dict[int | None, int] = {}  # by timestamp, of the frames that the encoder holds

    def _copy_packets_until(self, seconds: float) -> None:
        while (packet := self.next_packet) is not None and (packet.dts or 0) * packet.time_base <= seconds:
            self.target.mux(packet)
            self.next_packet = next(self.packets, None)

    def encode_frame(self, frame: av.VideoFrame | None) -> None:
        """Call it in display order, from one thread at a time. None flushes the encoder and the copied tracks."""
        if frame is not None:
            frame.time_base, self.durations[frame.pts] = self.time_base, frame.duration
        for packet in self.stream.encode(frame):
            packet.duration = self.durations.pop(packet.pts, packet.duration)  # not every encoder passes it on
            self._copy_packets_until(float((packet.dts or 0) * self.time_base))
            self.target.mux(packet)
        if frame is None:
            self._copy_packets_until(math.inf)


@contextlib.contextmanager
def open_encoder(path: Path, decoder: VideoDecoder, strip_metadata: bool) -> Iterator[VideoEncoder]:
    """Write to `path`, which the caller must remove after an exception."""
    muxer_name, options = _choose_muxer(decoder, strip_metadata)
    target = av.open(f"file:{path}", "w", muxer_name, container_options=options)
    try:
        with open_container(decoder.path) as source:
            yield (encoder := VideoEncoder(decoder, source, target, strip_metadata))
            encoder.encode_frame(None)
        target.close()
    except av.FFmpegError as error:
        raise UserError(f"cannot write the result for {decoder.path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(av.FFmpegError):  # it would replace the first error
            target.close()
