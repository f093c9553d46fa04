"""Runs a network over a validation or test set: metrics, saved results and previews."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor
from tqdm import tqdm

from adllie_arch.backbone import Backbone
from adllie_model.evaluation.score_files import describe_missing_scores, list_protocol_flags, write_scores
from adllie_model.evaluation.scoring import Scorer, Scores, apply_self_ensemble, convert_to_8bit_range
from adllie_model.image_io.images import to_array, write_image
from adllie_model.inference.batch_runner import Result, RunOptions, check_finite, count_pixels
from adllie_model.inference.engine import Engine, compute_noise_row
from adllie_model.inference.profiling import count_parameters
from adllie_model.inference.threads import WriteQueue, choose_reader_pool, choose_writer_pool, prefetch_items
from adllie_model.inference.transfer import upload_tensor
from adllie_model.metrics.metric import Metric
from adllie_model.options import Count
from adllie_model.runtime.device import disable_cudnn_benchmark, get_network_device

_PREVIEW_COUNT = 4
_MAX_PREVIEW_SIDE = 600


@dataclass(frozen=True)
class ValidationOptions:
    """The `val` block."""

    val_freq: Count | None = None  # in iterations; by default logger.save_checkpoint_freq
    save_img: bool = False  # a test run defaults to true
    suffix: str | None = None  # of the names of saved images
    pbar: bool = False  # show a progress bar
    metrics: Mapping[str, dict[str, Any]] | None = None  # by label: `type`, its arguments and `better`
    use_image: bool = True  # false scores the output before it is rounded to 8 bits
    window_size: NonNegativeInt = 0  # pad to this multiple first, as some published scores did
    match_mean: bool = False  # scale to the reference's mean; changes the scores, never the saved results
    self_ensemble: bool = False  # average over eight flips and rotations


@dataclass(frozen=True)
class RunInfo:
    """The paths of the training or test run."""

    is_train: bool = False
    visualization_directory: str | Path | None = None  # required to save images
    results_directory: str | Path | None = None  # of a test run's score files
    weights_path: str | None = None  # only recorded


@dataclass(frozen=True)
class _Sample:
    """A loader's batch of one image."""

    item: Mapping[str, Any]

    def __str__(self) -> str:
        """Return the image's name as a relative path, which cannot leave the output directory."""
        name = self.item["name"][0] if "name" in self.item else PurePath(self.item["lq_path"][0]).stem
        return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".."))


@dataclass
class _Accumulator:
    """Values that stay on the device until the last image."""

    scorer: Scorer
    finite_flags: list[tuple[str, Tensor]] = field(default_factory=list)
    estimates: list[Tensor] = field(default_factory=list)
    previews: dict[str, Tensor] = field(default_factory=dict)  # input, result and reference side by side

    def check_finite_flags(self) -> None:
        for name, is_finite in self.finite_flags:
            check_finite(is_finite, name, "use an earlier checkpoint, or a lower learning rate")
        self.finite_flags.clear()


def _build_preview(images: list[Tensor]) -> Tensor:
    sides = images[-1].shape[1:]
    size = [max(side * min(_MAX_PREVIEW_SIDE, max(sides)) // max(sides), 1) for side in sides]
    return torch.cat([torch.nn.functional.interpolate(image[None], size, mode="area")[0] for image in images], 2)


@contextlib.contextmanager
def _validation_scope(network: Backbone) -> Iterator[None]:
    """Restore the network's mode on exit. Each new image size would repeat compilation and cuDNN's benchmark."""
    was_training = network.training
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), disable_cudnn_benchmark():
            yield
    finally:
        network.train(was_training)


def _prefetch_loader(loader: Collection[Any], device: torch.device) -> contextlib.AbstractContextManager[Iterator[Any]]:
    """BasicSR's validation loaders have no workers. One thread iterates them, as a data set need not be thread-safe."""
    items = iter(loader)
    if device.type != "cuda":
        return contextlib.nullcontext(items)
    pool_size = choose_reader_pool(device)._replace(thread_count=1)
    return prefetch_items(
        lambda _: next(items), range(len(loader)), pool_size, lambda item: count_pixels(item["lq"][0])
    )


def _format_summary(scores: Scores, title: str) -> list[str]:
    flags = " and ".join(list_protocol_flags(scores))
    means = [f"{key}: {value:.4f}" for key, value in scores.mean.items() if not math.isnan(value)]
    return [f"{title}, with {flags}" if flags else title, *means, *describe_missing_scores(scores)]


class Validator:
    """Scores a network on a data set, and passes a summary to `log`."""

    def __init__(
        self,
        options: ValidationOptions,
        metrics: Mapping[str, Metric],
        run: RunInfo,
        log: Callable[[str], object],
        batch_pixels: int | None = None,
    ) -> None:
        self.options, self.metrics, self.run, self.log, self.batch_pixels = options, metrics, run, log, batch_pixels

    def _score_result(self, network: Backbone, sample: _Sample, result: Result, accumulator: _Accumulator) -> None:
        name, item, device = str(sample), sample.item, result.image.device
        accumulator.finite_flags.append((name, result.is_finite))
        if result.pixels is not None or result.is_finite.is_cpu:
            accumulator.check_finite_flags()
        accumulator.estimates += result.estimates
        images = [result.image, *([upload_tensor(item["gt"][0], device)] if "gt" in item else [])]
        output, *references = (convert_to_8bit_range(image, self.options.use_image) for image in images)
        noise_row = compute_noise_row(network, result.estimates)
        accumulator.scorer.add(name, output, references[0] if references else None, noise_row)
        for role, key in (("inputs", "lq"), ("references", "gt")):
            if key in item:
                accumulator.scorer.record_checksum(role, item[key][0])
        if len(accumulator.previews) < _PREVIEW_COUNT:
            accumulator.previews[name] = _build_preview([upload_tensor(item["lq"][0], device), *images])

    def score_loader(
        self, network: Backbone, loader: Collection[Any], output_directory: Path | None = None, suffix: str = ""
    ) -> _Accumulator:
        """Run in float32, untiled, and save the results in `output_directory`. Scores stay on the device."""
        accumulator, device = _Accumulator(Scorer(self.metrics, self.options.match_mean)), get_network_device(network)
        options = RunOptions(
            pad_multiple=self.options.window_size or 1,
            ensemble=apply_self_ensemble if self.options.self_ensemble else None,
            get_output_dtype=(lambda _: np.dtype(np.uint8)) if output_directory else None,
            keep_estimates=True,
        )
        with (
            _validation_scope(network),
            _prefetch_loader(loader, device) as items,
            WriteQueue(choose_writer_pool(device)) as write_queue,
        ):
            engine = Engine(network, device, batch_pixels=self.batch_pixels)
            results = engine.run_images(((_Sample(item), item["lq"][0]) for item in items), len(loader), options)
            for sample, result in tqdm(
                results, total=len(loader), unit="image", leave=False, disable=not self.options.pbar
            ):
                self._score_result(network, sample, result, accumulator)
                if output_directory and result.pixels is not None:
                    task = functools.partial(write_image, output_directory / f"{sample}{suffix}.png", result.pixels)
                    write_queue.submit_task(task, count_pixels(result.pixels))
        return accumulator

    def _describe_sources(self, network: Backbone, dataset_options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the other settings that the scores depend on."""
        keys = ("name", "phase", "hold_out", "dataroot_lq", "dataroot_gt", "input_attack", "camera", "iso")
        blocks = self.options.metrics or {}
        return {
            "better": {key: blocks.get(key, {}).get("better", metric.better) for key, metric in self.metrics.items()},
            "weights": self.run.weights_path,
            "parameters": count_parameters(network),
            "dataset": {key: dataset_options[key] for key in keys if key in dataset_options},
            "window_size": self.options.window_size,
        }

    def __call__(
        self, network: Backbone, loader: Any, iteration: int | str, tb_logger: Any, save_img: bool
    ) -> dict[str, float]:
        """Return each metric's mean, or NaN. `loader.dataset.opt` has the data set's name and roots."""
        dataset_options, run = loader.dataset.opt, self.run
        name = dataset_options["name"]
        output_directory = Path(run.visualization_directory or "", name) if save_img else None
        suffix = iteration if run.is_train else self.options.suffix
        accumulator = self.score_loader(network, loader, output_directory, f"_{suffix}" if suffix else "")
        accumulator.check_finite_flags()
        sources = self._describe_sources(network, dataset_options)
        scores = accumulator.scorer.finish(self.options.self_ensemble, self.options.use_image, **sources)
        if not run.is_train and run.results_directory is not None:
            write_scores(scores, Path(run.results_directory, f"scores_{name}.json"))
        noise = network.summarize_noise(torch.cat(accumulator.estimates)) if accumulator.estimates else {}
        lines = _format_summary(scores, f"Validation {name}" + (f" at iteration {iteration}" if run.is_train else ""))
        if noise:
            lines.append(f"estimated noise: k {noise['noise/shot']:.2e}, sigma {noise['noise/read']:.2e}")
        self.log("\n\t # ".join(lines))
        if tb_logger:
            for tag, value in (scores.mean | {tag: float(value) for tag, value in noise.items()}).items():
                if not math.isnan(value):
                    tb_logger.add_scalar(f"metrics/{name}/{tag}", value, iteration)
            for tag, preview in accumulator.previews.items():
                tb_logger.add_image(f"{name}/{tag}", to_array(preview), iteration, dataformats="HWC")
        return scores.mean
