"""Decides which checkpoints of a run are kept: the most recent ones, and the best."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adllie_arch.checkpoint_file import read_file
from adllie_arch.errors import UserError


@dataclass(frozen=True)
class CheckpointManager:
    """Locates and prunes a run's files. Resuming from an iteration requires its checkpoint and its training state."""

    model_directory: Path
    state_directory: Path

    def get_checkpoint_path(self, label: int | str) -> Path:
        return self.model_directory / f"net_g_{label}.pth"

    def get_state_path(self, iteration: int) -> Path:
        return self.state_directory / f"{iteration}.state"

    def list_iterations(self) -> list[int]:
        """Return the iterations that have a training state, in descending order."""
        stems = (path.stem for path in self.state_directory.glob("*.state"))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def prune_files(self, keep_count: int, newest: int, fallback: int) -> None:
        """Keep the last `keep_count` iterations up to `newest`, and `fallback` in case `newest` is corrupt."""
        iterations = [iteration for iteration in self.list_iterations() if iteration <= newest]
        for iteration in set(iterations[keep_count:]) - {fallback}:
            # The checkpoint goes first: after a kill, the remaining state makes the next call prune it again.
            self.get_checkpoint_path(iteration).unlink(missing_ok=True)
            self.get_state_path(iteration).unlink(missing_ok=True)


@dataclass(frozen=True)
class BestScoreConfig:
    """The score that selects `net_g_best.pth`."""

    metric_name: str
    dataset_name: str
    lower_is_better: bool = False


class BestScoreTracker:
    """Tracks the best validation score. It is stored in `net_g_best.pth`, so both are written atomically."""

    def __init__(self, config: BestScoreConfig) -> None:
        self.config = config
        self.sign = -1 if config.lower_is_better else 1
        self.best_score = -self.sign * math.inf

    def load_best_score(self, path: Path) -> None:
        """Take the score in the checkpoint at `path`, if it is of the same metric and data set."""
        try:
            record = read_file(path).get("adllie", {}).get("best", {})
        except UserError:  # missing or corrupt, so any score is better
            return
        if (record.get("metric"), record.get("dataset")) == (self.config.metric_name, self.config.dataset_name):
            self.best_score = record["score"]

    def update_best_score(
        self, scores: Mapping[str, float], iteration: int, save_checkpoint: Callable[[dict[str, Any]], None]
    ) -> None:
        """Call `save_checkpoint` with the record of a new best score. NaN is never the best."""
        metric_name, dataset_name = self.config.metric_name, self.config.dataset_name
        score = float(scores[metric_name])
        if self.sign * score > self.sign * self.best_score:
            save_checkpoint({"metric": metric_name, "dataset": dataset_name, "score": score, "iter": iteration})
            self.best_score = score
