"""Reads a written video back, and names or refuses each difference from its source. Muxers drop much silently."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from adllie.video.reading import Track, VideoDecoder, open_decoder, probe_video
from adllie.video.writing import AUDIO_REMEDY, filter_tags
from adllie_arch.errors import UserError

_TOLERANCE_SECONDS = 0.1  # beyond one packet's duration, as a muxer may regroup PCM samples
# FFmpeg's names for streams, packets and frames, without underscores. Any name that is not listed is reported as it is.
_SIDE_DATA_LABELS = {
    "a53cc": "the closed captions",
    "framecropping": "the crop",
    "matroskablockadditional": "the alpha channel or other block additions",
    "spherical": "the 360-degree tag",
    "stereo3d": "the stereo tag",
}
_ENCODING_SIDE_DATA = re.compile("cpbproperties|goptimecode|newextradata|palette|panscan|seiunregistered|skipsamples")


def _describe_features(side_data: Iterable[str], tags: dict[str, str], strip_metadata: bool) -> set[str]:
    names = {name.lower().replace("_", "") for name in side_data}
    labels = {_SIDE_DATA_LABELS.get(n, f"side data {n}") for n in names if not _ENCODING_SIDE_DATA.fullmatch(n)}
    keys = (re.sub("-[a-z]{3}$", "", key.lower()) for key in filter_tags(tags, strip_metadata))  # without a language
    return labels | {f"tag {key}" for key in keys}


def _describe_video(decoder: VideoDecoder, strip_metadata: bool) -> set[str]:
    """Return the features of the container and of the enhanced track."""
    frame, track = decoder.first_frame, decoder.info.video
    side_data = track.side_data | {key.name for key in frame.side_data}
    features = _describe_features(side_data, decoder.tags | track.tags, strip_metadata)
    if any(component.is_alpha for component in frame.format.components):
        features.add("the alpha channel")
    if decoder.chapter_count and not strip_metadata:
        features.add(f"the {decoder.chapter_count} chapters")
    return features


def _describe_timing_change(track: Track, copy: Track, offset_seconds: float) -> str | None:
    start, end = copy.start - offset_seconds, copy.end - offset_seconds
    tolerance = _TOLERANCE_SECONDS + max(track.max_packet_seconds, copy.max_packet_seconds)
    if abs(start - track.start) > tolerance or abs(end - track.end) > tolerance:
        spans = f"{track.start:.2f} to {track.end:.2f} s becomes {start:.2f} to {end:.2f} s"
        return f"the timing of {track.kind} track {track.index} ({spans})"
    return None


def verify_result(source: VideoDecoder, path: Path, strip_metadata: bool) -> None:
    """Warn of all that `path` lacks of the exhausted `source`. Raise UserError if its audio is out of sync."""
    with open_decoder(probe_video(path)) as result:
        losses = source.conversions | _describe_video(source, strip_metadata) - _describe_video(result, strip_metadata)
    if result.frame_format.bit_depth < source.frame_format.bit_depth:
        losses.add(f"the depth of {source.frame_format.bit_depth} bits (it has {result.frame_format.bit_depth})")
    offset_seconds = result.start_seconds - source.start_seconds  # a muxer shifts all tracks to avoid negative times
    if change := _describe_timing_change(source.info.video, result.info.video, offset_seconds):
        losses.add(change)  # a recording may start with packets that cannot be decoded
    unmatched = list(result.info.other_tracks)
    for track in source.info.other_tracks:
        name = f"{track.kind} track {track.index}"
        copy = next((other for other in unmatched if (other.kind, other.codec) == (track.kind, track.codec)), None)
        if copy is None:
            losses.add(name)
            continue
        unmatched.remove(copy)
        if track.kind in ("audio", "subtitle"):
            expected, actual = (_describe_features(t.side_data, t.tags, strip_metadata) for t in (track, copy))
            losses.update(f"{feature} of {name}" for feature in expected - actual)
            if change := _describe_timing_change(track, copy, offset_seconds):
                if track.kind == "audio":
                    raise UserError(f"the result for {source.path} would lose {change}: {AUDIO_REMEDY}")
                losses.add(change)
    if losses:
        warnings.warn(f"{source.path}: the result omits {', '.join(sorted(losses))}", stacklevel=2)
