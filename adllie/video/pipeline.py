"""Streams one video through the engine. Decoding, both colour conversions and encoding run in threads around it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch

from adllie.photos.input_gain import apply_input_gain
from adllie.photos.settings import Settings
from adllie.video.cells import compute_cells
from adllie.video.frame_weights import FrameWeights
from adllie.video.pulsing import PulseMeter, add_offset
from adllie.video.verification import verify_result
from adllie_arch.errors import UserError
from adllie_model.image_io.video_decoding import DecodedFrame, Timing, VideoDecoder, open_decoder
from adllie_model.image_io.video_encoding import VideoEncoder, open_encoder
from adllie_model.image_io.video_input import VideoInfo
from adllie_model.inference.engine import Engine
from adllie_model.inference.threads import PoolSize, WriteQueue, count_cores, prefetch_items, prefetch_iterator


class _Frame(NamedTuple):
    pixels: np.ndarray
    timing: Timing
    weight: float  # in the moving averages
    offset: np.ndarray


def _choose_conversion_pool(device: torch.device) -> PoolSize:
    """A 1080p frame takes 10 to 25 ms in each direction. On a CPU the network takes far longer."""
    return PoolSize(1, 1) if device.type == "cpu" else PoolSize(min(max(count_cores() // 4, 1), 4), 8)


def _measure_frames(
    converted: Iterator[tuple[np.ndarray, Timing, np.ndarray]], time_base: Fraction
) -> Iterator[_Frame]:
    weights, pulse_meter = FrameWeights(), PulseMeter()
    for pixels, timing, cells in converted:
        weight = weights.compute_weight(cells, float(timing.pts * time_base))
        yield _Frame(pixels, timing, weight, pulse_meter.compute_offset(cells, weight))


def _cancel_pulsing(frame: _Frame) -> _Frame:
    add_offset(frame.pixels, frame.offset)
    return frame


@contextlib.contextmanager
def _read_frames(decoder: VideoDecoder, pool: PoolSize) -> Iterator[Iterator[_Frame]]:
    def convert_frame(decoded: DecodedFrame) -> tuple[np.ndarray, Timing, np.ndarray]:
        pixels = decoder.frame_format.to_array(decoded.frame)
        return pixels, decoded.timing, compute_cells(pixels)

    with (
        prefetch_iterator(iter(decoder), pool.queue_length) as decoded_frames,
        prefetch_items(convert_frame, decoded_frames, pool) as converted,
        prefetch_items(_cancel_pulsing, _measure_frames(converted, decoder.time_base), pool) as frames,
    ):
        yield frames


def _convert_result(encoder: VideoEncoder, strength: float, result: tuple[_Frame, np.ndarray]) -> av.VideoFrame:
    frame, pixels = result
    if strength != 1:
        pixels = np.rint(np.float32(strength) * pixels + np.float32(1 - strength) * frame.pixels)
    return encoder.convert_frame(pixels, frame.timing)


def _enhance_frames(
    engine: Engine,
    frames: Iterator[_Frame],
    info: VideoInfo,
    settings: Settings,
    progress_callback: Callable[[], object],
) -> Iterator[tuple[_Frame, np.ndarray]]:
    gain = settings.locked_input_gain or 1  # above 1 if the exposure is locked to a very dark raw photo
    inputs = ((frame, apply_input_gain(frame.pixels, gain) if settings.strength else None) for frame in frames)
    results = engine.enhance_arrays(
        inputs, info.frame_count, tone=settings.tone, get_frame_weight=lambda frame: frame.weight
    )
    for index, (frame, result) in enumerate(results):
        if isinstance(result, UserError):
            raise UserError(f"cannot enhance frame {index + 1} of {info.path}: {result}")
        progress_callback()
        yield frame, frame.pixels if result is None else result


def enhance_video(
    engine: Engine, info: VideoInfo, path: Path, settings: Settings, progress_callback: Callable[[], object]
) -> None:
    """Write the result to `path`, which the caller must remove after an exception. Reports each enhanced frame."""
    pool = _choose_conversion_pool(engine.device)
    with (
        open_decoder(info) as decoder,
        open_encoder(path, info, decoder, settings.strip_metadata) as encoder,
        _read_frames(decoder, pool) as frames,
        prefetch_items(
            functools.partial(_convert_result, encoder, settings.strength),
            _enhance_frames(engine, frames, info, settings, progress_callback),
            pool,
        ) as converted_frames,
        WriteQueue(pool._replace(thread_count=1)) as write_queue,
    ):
        for frame in converted_frames:
            write_queue.submit_task(functools.partial(encoder.encode_frame, frame), frame.width * frame.height)
    verify_result(decoder, path, settings.strip_metadata)
