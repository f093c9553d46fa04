"""Chooses the container, the encoder and the pixel format of a video's result."""

from pathlib import Path
from typing import NamedTuple

import av

from adllie_arch.errors import UserError
from adllie_model.image_io.video_input import is_cover_art
from adllie_model.image_io.video_pixels import FrameFormat
from adllie_model.image_io.video_tracks import can_copy_stream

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
