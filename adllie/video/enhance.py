"""`adllie.enhance_video`. Importing this module does not need PyAV."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from adllie.photos.enhance import OptionKeywords, open_engine, parse_keywords
from adllie.photos.network_loading import Weights
from adllie.photos.output_plan import plan_file_job
from adllie.pipeline import Pipeline
from adllie_arch.errors import require_extra

if TYPE_CHECKING:
    from typing_extensions import Unpack


def enhance_video(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    weights: Weights | nn.Module = None,
    *,
    progress_callback: Callable[[int, int], object] | None = None,
    temporal: bool = True,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    memory: float | None = None,
    **options: Unpack[OptionKeywords],
) -> None:
    """Denoise and brighten the video file `source`, as `adllie enhance` does. `destination` must have its suffix.

    `progress_callback(finished_count, frame_count)` is called in the caller's thread after each frame. An exception,
    including one that it raises, leaves `destination` as it was. An existing file is replaced only with `overwrite`,
    and `source` never. `temporal=False` denoises each frame by itself.

    The other arguments are those of `adllie.enhance`. `lock_exposure=True` takes the exposure from the frame at the
    90th percentile of brightness.
    """
    require_extra("av", "enhancing a video")
    from adllie.video.pipeline import read_exposure_reference, run_job

    source = Path(source).expanduser()
    (job,) = plan_file_job(source, Path(destination).expanduser(), overwrite).jobs
    frames = [read_exposure_reference(source)] if options.get("lock_exposure") is True else []
    enhance_options, reference = parse_keywords(options, [*frames])

    def count_frames(path: Path, frame_count: int) -> contextlib.nullcontext[Callable[[], object]]:
        numbers = itertools.count(1)
        return contextlib.nullcontext(lambda: progress_callback and progress_callback(next(numbers), frame_count))

    with open_engine(weights, device, memory) as engine:
        pipeline = Pipeline(enhance_options, engine.network.needs_tone_mapping, engine.device, reference)
        run_job(engine, job, pipeline, count_frames, temporal)
