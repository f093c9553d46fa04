"""The fine-tuning loop. The output directory always holds the best weights so far, and a state to resume from."""

import contextlib
import copy
import hashlib
import json
import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
import torch
from torch.utils.data import default_collate

from adllie.finetune.data import HeldOutImage
from adllie.finetune.recipe import (
    MAX_LOADED_PIXELS,
    FinetuneSettings,
    build_finetune_objective,
    choose_training_config,
    list_validation_steps,
)
from adllie.photos.manifest import compute_digest
from adllie_arch.backbone import Backbone
from adllie_arch.checkpoint_file import read_file
from adllie_arch.errors import UserError
from adllie_arch.loading import get_network_config
from adllie_arch.registry import build_network, read_user_sources
from adllie_model.data.dataset import PairedDataset
from adllie_model.evaluation.scoring import Scorer, convert_to_8bit_range
from adllie_model.files import remove_partial_files
from adllie_model.inference.batch_runner import RunOptions
from adllie_model.inference.engine import Engine
from adllie_model.losses.reconstruction import compute_display_gain
from adllie_model.metrics.registry import build_metrics
from adllie_model.runtime.acceleration import choose_tuning
from adllie_model.runtime.device import get_network_device
from adllie_model.runtime.progress import track_progress
from adllie_model.training.batch import BatchPlanner
from adllie_model.training.guard import has_diverged
from adllie_model.training.shutdown import ShutdownHandler
from adllie_model.training.state import capture_state, restore_state
from adllie_model.training.step import TrainingStep, seed_global_generators
from adllie_model.training.weights import save_atomically, save_checkpoint

_logger = logging.getLogger(__name__)
_MAX_PSNR = 60.0  # of each image, or one exact result would make the mean infinite
_SSIM_TOLERANCE = 0.005
Validation = dict[str, float]  # step, psnr and ssim


def score_network(network: Backbone, images: list[HeldOutImage]) -> dict[str, float]:
    """Return the mean PSNR and SSIM. PSNR is NaN if an output is not finite.

    A network that keeps the input's exposure is scored with its output and its target brightened by the same gain.
    """
    device, scorer = get_network_device(network), Scorer(build_metrics(("psnr", "ssim"), {}))
    inputs = ((index, image.low) for index, image in enumerate(images))
    results = Engine(network, device).run_images(inputs, len(images), RunOptions())
    is_finite = True
    for index, result in track_progress(results, "Scoring", len(images)):
        is_finite &= bool(result.is_finite)
        target = images[index].target.to(device)
        gain = compute_display_gain(target[None])[0] if network.needs_tone_mapping else 1
        scorer.add(images[index].name, *(convert_to_8bit_range(gain * image) for image in (result.image, target)))
    scores = scorer.finish()
    psnr = statistics.fmean(min(row["psnr"], _MAX_PSNR) for row in scores.images.values())
    return scores.mean | {"psnr": psnr if is_finite else math.nan}


def find_best_validation(history: Sequence[Validation]) -> Validation:
    """Return the earliest entry with the highest PSNR, among those that keep the SSIM of the initial weights."""
    min_ssim = history[0]["ssim"] - _SSIM_TOLERANCE  # NaN, which excludes nothing, if the images are too small
    candidates = (entry for entry in history if not (math.isnan(entry["psnr"]) or entry["ssim"] < min_ssim))
    return max(candidates, key=lambda entry: entry["psnr"])


class OutputDirectory:
    """`state_path` exists only while a run is unfinished. A run resumes only with the same `fingerprint`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite
        self.model_path, self.comparison_path = path / "model.pth", path / "before_after.png"
        self.scores_path, self.state_path = path / "scores.json", path / "resume.state"
        self.fingerprint: dict[str, Any] = {}

    def _list_existing_results(self) -> list[Path]:
        return [path for path in (self.model_path, self.comparison_path, self.scores_path) if path.exists()]

    def check_usable(self, weight_files: Sequence[Path], data_roots: Sequence[Path]) -> None:
        """Raise UserError if the run would replace its own input, or an earlier result without `overwrite`."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file: pass a directory to -o")
        if any(path.resolve() == self.model_path.resolve() for path in weight_files):
            raise UserError(f"the result would replace --weights {self.model_path}: pass another directory to -o")
        for root in data_roots:
            if self.path.resolve().is_relative_to(root.resolve()):
                raise UserError(f"{self.path} is inside the data directory {root}: pass another directory to -o")
        if (results := self._list_existing_results()) and not self.overwrite and not self.state_path.exists():
            raise UserError(f"{results[0]} already exists: pass another directory to -o, or pass --overwrite")

    @contextlib.contextmanager
    def open_run(self, fingerprint: Mapping[str, Any]) -> Iterator[dict[str, Any] | None]:
        """Lock the directory, and yield the state to resume from, if any. Success removes the state."""
        self.fingerprint = dict(fingerprint)
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"another process is fine-tuning in {self.path}: stop it, or change -o") from None
        try:
            self.check_usable((), ())  # again, as another run may have finished since
            remove_partial_files(self.path)
            if (state := self._read_state()) is None:
                for path in self._list_existing_results():
                    path.unlink()
            yield state
            self.state_path.unlink(missing_ok=True)
        finally:
            lock.release()

    def _read_state(self) -> dict[str, Any] | None:
        """A matching run resumes even with `overwrite`, so that repeating an interrupted command loses nothing."""
        if not self.state_path.exists():
            return None
        try:
            state = read_file(self.state_path)
            for key, value in self.fingerprint.items():
                if state.get("fingerprint", {}).get(key) != value:
                    raise UserError(f"{self.path} has an unfinished run that differs in {key}: repeat its arguments")
        except UserError as error:
            if self.overwrite:
                return None
            raise UserError(f"{error}, or pass --overwrite to start again") from None
        return state


@dataclass
class FinetuneRun:
    """Trains a copy of `initial_network`. `metadata` is the `adllie` block of the checkpoint."""

    initial_network: Backbone
    training_set: PairedDataset
    held_out_images: list[HeldOutImage]
    settings: FinetuneSettings
    directory: OutputDirectory
    metadata: Mapping[str, Any]
    device: torch.device

    def __post_init__(self) -> None:
        self.network = copy.deepcopy(self.initial_network)
        self.has_inputs = bool(self.training_set.options.dataroot_lq)
        self.config = choose_training_config(self.settings, self.network, self.has_inputs)
        objective = build_finetune_objective(self.network, self.settings.defend)
        tuning = choose_tuning(self.config.fast, self.device, module=objective)
        self.step = TrainingStep(objective, self.config, tuning, self.device)
        assert self.step.ema is not None
        self.ema = self.step.ema
        self.shutdown_handler = ShutdownHandler(self.step.guard.streak, distributed=False)
        self.iteration, self.has_diverged = 0, False
        self.history: list[Validation] = []

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from a state that `train` saved."""
        self.network.load_state_dict(state["params"])
        self.ema.load_state_dict(state["params_ema"])
        restore_state(self.step, state)
        self.iteration, self.history = state["iter"], state["history"]

    def _save_state(self) -> None:
        state = capture_state(self.step, 0, self.iteration, self.settings.seed)
        state |= {"params": self.network.state_dict(), "params_ema": self.ema.state_dict(), "history": self.history}
        save_atomically(state | {"fingerprint": self.directory.fingerprint}, self.directory.state_path)

    def _validate(self) -> None:
        scores = None
        with self.shutdown_handler.allow_interrupt():
            scores = score_network(self.ema, self.held_out_images)
        if scores is None:  # the resumed run repeats it
            return
        if not self.history and math.isnan(scores["psnr"]):
            raise UserError("the initial weights give non-finite output on the held-out scenes: pass other --weights")
        self.history.append({"step": self.iteration, **scores})
        is_best = find_best_validation(self.history) is self.history[-1]
        if is_best:
            save_checkpoint({"params": self.ema}, self.directory.model_path, **self.metadata)
        self._save_state()
        note = ", the best so far" if is_best and self.iteration else ""
        _logger.info(
            "Step %d: held-out PSNR %.2f dB, SSIM %.4f%s", self.iteration, scores["psnr"], scores["ssim"], note
        )
        self.has_diverged |= math.isnan(scores["psnr"])

    def _iterate_batches(self) -> Iterator[dict[str, Any]]:
        """Load many batches at once, so that a pair that does not fit the cache is decoded once for all of them."""
        batch_size, steps = self.settings.batch_size, self.settings.steps
        chunk_steps = max(MAX_LOADED_PIXELS // (batch_size * max(self.settings.crop_size, 128) ** 2), 1)
        for first_step in range(self.iteration, steps, chunk_steps):
            sample_indices = range(first_step * batch_size, min(first_step + chunk_steps, steps) * batch_size)
            samples = self.training_set.load_samples(sample_indices)
            while samples:
                yield default_collate(samples[:batch_size])
                del samples[:batch_size]

    def _run_steps(self) -> None:
        validation_steps = {0, *list_validation_steps(self.settings.steps)}
        batches, planner = self._iterate_batches(), BatchPlanner(seed=self.settings.seed)
        with track_progress(None, "Fine-tuning", self.settings.steps, self.iteration) as progress_bar:
            while not self.shutdown_handler.signal_number:
                if self.iteration in validation_steps - {entry["step"] for entry in self.history}:
                    self._validate()
                    continue
                if self.iteration == self.settings.steps or self.has_diverged:
                    return
                data = None
                with self.shutdown_handler.allow_interrupt():
                    data = next(batches)
                if data is not None:
                    self.iteration += 1
                    seed_global_generators(self.settings.seed, self.iteration, 0, self.step.device)
                    self.step(planner(data, self.iteration), self.config.compute_learning_rate(self.iteration))
                    streak = self.shutdown_handler.poll(self.iteration).streak
                    self.has_diverged = has_diverged(streak, self.settings.steps)
                    progress_bar.update()

    def train(self) -> int:
        """Run the remaining steps. Return 0, or the number of the signal that stopped the run after it was saved."""
        start = f"Resuming at step {self.iteration}" if self.iteration else "Training"
        _logger.info(
            f"{start} on {len(self.training_set)} {'pairs' if self.has_inputs else 'clean photos'}, on {self.device}: "
            f"{self.settings.steps} steps, learning rate {self.config.optim_g.lr:.1e}, "
            f"{self.config.warmup_iter} warm-up steps, EMA decay {self.config.ema_decay:.3g}."
        )
        with contextlib.closing(self.shutdown_handler):
            self.shutdown_handler.install_handlers()
            self._save_state()  # before any other file, as it identifies the run that the directory belongs to
            self._run_steps()
            if self.shutdown_handler.signal_number:
                self._save_state()
        return self.shutdown_handler.signal_number


def build_trainable_copy(loaded: Backbone) -> Backbone:
    """Rebuild a loaded network, which is frozen, with only the parameters frozen that its constructor freezes."""
    network = build_network(get_network_config(loaded))
    network.load_state_dict(loaded.state_dict())
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UserError("the network has no trainable parameters: unfreeze some in its constructor")
    return network.eval()


def build_fingerprint(network: Backbone, config: Mapping[str, Any], settings: FinetuneSettings) -> dict[str, Any]:
    """Return the network and the settings that a resumed run must share, by their flags."""
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.real.float().numpy().tobytes())
    return {
        **{f"--{key.replace('_', '-')}": value for key, value in asdict(settings).items()},
        "--defend": settings.defend or None,  # a state may lack the key
        "--weights": digest.hexdigest(),
        "--set": json.dumps(config),
        "--import": compute_digest(sources) if (sources := read_user_sources()) else None,
    }
