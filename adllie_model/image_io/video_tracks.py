"""Copies a video's audio, subtitles, attachments, chapters and tags to its result, without decoding them."""

import contextlib
import io
import math
import re
from collections.abc import Iterator

import av
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from adllie_arch.errors import UserError
from adllie_model.image_io.video_input import VideoInfo, is_cover_art, open_container, report_damage

# These describe the input's encoding, so they would be false for the result.
_STALE_TAG = re.compile(
    r"(encoder|major_brand|minor_version|compatible_brands|vendor_id|alpha_mode|duration|bps|number_of_\w+"
    r"|_statistics_\w+)(-\w+)?",
    re.IGNORECASE,
)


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
