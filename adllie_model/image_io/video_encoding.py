"""Encodes frames into a file that has the input's container, timestamps, orientation, colour tags and other tracks."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from adllie_arch.errors import UserError
from adllie_model.image_io.video_codecs import Encoder, choose_encoder, choose_muxer
from adllie_model.image_io.video_decoding import Timing, VideoDecoder
from adllie_model.image_io.video_input import VideoInfo, open_container, to_file_url
from adllie_model.image_io.video_tracks import TrackCopier, filter_tags

_PROGRESSIVE = 1  # AV_FIELD_PROGRESSIVE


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
