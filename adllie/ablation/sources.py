"""Reads the RUN arguments of a report: sweeps, test results, score files and directories of output images."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import torch

from adllie.ablation.manifest import MANIFEST_NAME, MANIFEST_PATTERN, read_manifest
from adllie.ablation.methods import Method, read_scores
from adllie_arch.errors import UserError
from adllie_model.data.layouts import StorePair, find_split_stores
from adllie_model.data.pairing import PairedImages, find_split, match_pairs, normalize_without_role
from adllie_model.data.storage import DirectoryStore, Entry, open_store
from adllie_model.evaluation.image_sets import score_images
from adllie_model.evaluation.scoring import Scorer, Scores
from adllie_model.metrics.metric import Metric
from adllie_model.metrics.registry import METRIC_NAMES, PYIQA_PREFIX, build_metrics
from adllie_model.options import look_up_entry
from adllie_model.runtime.device import choose_device

T = TypeVar("T")
_PIXELWISE_METRICS = ("psnr", "psnr_y", "ssim", "ssim_rgb", "ssim_y")


@dataclass(frozen=True)
class SourceOptions:
    """`dataset` selects among a run's test sets. The other fields apply to directories of images."""

    dataset: str | None = None
    references: Path | None = None
    metrics: Sequence[str] = ()
    metric_weights: Mapping[str, str] = field(default_factory=dict)
    suffix: str = ""
    match_mean: bool = False
    device: str | None = None


def _split_name(argument: str) -> tuple[str, Path]:
    """Parse [NAME=]PATH. Both may contain `=`, so PATH is the longest suffix that exists."""
    for index in (-1, *(index for index, character in enumerate(argument) if character == "=")):
        text = os.path.expanduser(argument[index + 1 :])
        if os.path.exists(text):
            return argument[: max(index, 0)], Path(text)
    raise UserError(
        f"there is no {argument}: pass a sweep, a results directory, a scores file or a directory of images"
    )


def _select_dataset(entries: Mapping[str, T], dataset: str | None, path: Path) -> T:
    if dataset is None and len(entries) != 1:
        raise UserError(f"{path} has the test sets {', '.join(entries)}: select one with --dataset")
    return look_up_entry(dataset or next(iter(entries)), entries, f"for {path}, --dataset")


def _find_score_file(path: Path, dataset: str | None) -> Path | None:
    """Return None for a directory of images."""
    if path.is_file():
        return path
    if (path / "robustness.json").is_file():
        return path / "robustness.json"
    if (path / "training_states").is_dir():
        run_directory = path.resolve()
        results_directory = run_directory.parent.parent / "results" / run_directory.name
        if not any(results_directory.glob("scores_*.json")):
            remedy = "pass its sweep's directory, or score it with `adllie test`"
            raise UserError(f"{path} is a training run with no scores in {results_directory}: {remedy}")
        path = results_directory
    files = {file.stem.removeprefix("scores_"): file for file in sorted(path.glob("scores_*.json"))}
    if files:
        return _select_dataset(files, dataset, path)
    for pattern in (
        MANIFEST_NAME,
        "scores_*.json",
        "training_states",
        "robustness.json",
    ):  # their saved images are not one method's
        if nested_path := next(path.glob(f"*/{pattern}"), None):
            raise UserError(f"{path} is a directory of runs: pass each one, such as {nested_path.parent}")
    return None


def _build_directory_metrics(runs: Sequence[Scores], options: SourceOptions, is_paired: bool) -> dict[str, Metric]:
    """Build the metrics of `runs` under their keys, which an option file chooses freely."""
    definitions = {key: text for run in runs for key, text in run.protocol["metrics"].items()}
    names_by_definition = {metric.definition: name for name, metric in build_metrics(_PIXELWISE_METRICS, {}).items()}
    keys = options.metrics or definitions or (("psnr", "ssim") if is_paired else ("niqe",))
    names = {key: names_by_definition.get(definitions.get(key, ""), key) for key in keys}
    # A user's own metric cannot be built here, so these rows show n/a for it.
    names = {key: name for key, name in names.items() if name in METRIC_NAMES or name.startswith(PYIQA_PREFIX)}
    for key in keys:
        look_up_entry(key, dict.fromkeys([*METRIC_NAMES, *definitions, *names]), "--metrics")
    metrics = build_metrics(names.values(), options.metric_weights)
    if not is_paired and (paired_names := [name for name, metric in metrics.items() if metric.needs_reference]):
        raise UserError(f"{paired_names[0]} needs references to score a directory: pass --references")
    return {key: metrics[name] for key, name in names.items()}


def _select_entries(store: DirectoryStore, keys: Collection[str], suffix: str = "") -> list[Entry]:
    return [entry for entry in store.list_entries() if normalize_without_role(entry[0].removesuffix(suffix)) in keys]


def _pair_outputs(directory: Path, references: str | Path | None, suffix: str, run: Scores | None) -> PairedImages:
    """Use the split that `run` scored. If its images are a part of it, such as held-out scenes, ignore the others."""
    outputs = open_store(directory)
    if not references:  # so no pairing shows that these are a method's outputs
        if checkpoint := next(directory.rglob("*.pth"), None):
            raise UserError(f"{directory} contains the checkpoint {checkpoint}: pass a directory of outputs only")
        images = match_pairs(StorePair(outputs, outputs))
    else:
        dataset = run.protocol.get("dataset", {}) if run else {}
        split = "train" if dataset.get("hold_out") else dataset.get("phase")
        store, keys = open_store(references), set(map(normalize_without_role, run.images if run else ()))
        store = sides.high if (sides := find_split_stores(store, split)) else store
        if 0 < len(entries := _select_entries(store, keys)) == len(keys) < len(store.list_entries()):
            outputs = outputs.make_subset(_select_entries(outputs, keys, suffix))
            images = match_pairs(StorePair(outputs, store.make_subset(entries)), template="{}" + suffix)
        else:
            images = find_split(directory, references, split, "{}" + suffix)
    return replace(images, pairs=[pair._replace(name=pair.name.removesuffix(suffix)) for pair in images.pairs])


def _score_directories(directories: Sequence[Path], runs: Sequence[Scores], options: SourceOptions) -> list[Scores]:
    """Score each directory with the references and metrics of `runs`, unless `options` has others."""
    roots = [run.protocol["roots"]["references"] for run in runs if "references" in run.protocol["roots"]]
    references = options.references or next((root for root in roots if isinstance(root, Path)), None)
    if roots and not references:
        raise UserError(f"cannot find {roots[0]}, the references of the other runs: pass --references")
    first_run = runs[0] if runs else None
    image_sets = [_pair_outputs(directory, references, options.suffix, first_run) for directory in directories]
    metrics = _build_directory_metrics(runs, options, bool(references))
    scores = []
    for images in image_sets:
        scorer = Scorer(metrics, options.match_mean)
        score_images(scorer, images, bool(references), choose_device(options.device, torch.float64))
        scores.append(scorer.finish(roots={"references": references} if references else {}))
    return scores


def _read_sweep(name: str, path: Path, dataset: str | None) -> list[Method]:
    methods = _select_dataset(read_manifest(path), dataset, path)
    if not name:
        return methods
    return [replace(method, name=name if len(methods) == 1 else f"{name}: {method.name}") for method in methods]


def load_methods(arguments: Sequence[str], options: SourceOptions) -> list[Method]:
    """Return the rows of the RUN arguments, in order. Arguments with the same NAME are the seeds of one row."""
    rows: dict[str, Method | list[Path]] = {}
    runs: dict[Path, Scores] = {}
    for name, path in map(_split_name, arguments):
        manifest_path = path if path.is_file() else path / MANIFEST_NAME
        new_rows: Mapping[str, Method | list[Path]]
        if manifest_path.is_file() and manifest_path.match(MANIFEST_PATTERN):
            new_rows = {method.name: method for method in _read_sweep(name, manifest_path, options.dataset)}
        else:
            source = (_find_score_file(path, options.dataset) or path).resolve()
            if source.is_file():
                runs[source] = read_scores(source)
            if isinstance(paths := rows.get(name), list):
                if source in paths:
                    raise UserError(f"{path} is passed twice as '{name}', so it would count as two seeds: remove one")
                paths.append(source)
                continue
            new_rows = {name or str(path): [source]}
        if duplicates := rows.keys() & new_rows.keys():
            raise UserError(f"two rows are named '{min(duplicates)}': pass {path} as NAME=PATH with another name")
        rows |= new_rows
    sources = dict.fromkeys(path for row in rows.values() if isinstance(row, list) for path in row)
    if directories := [path for path in sources if path not in runs]:
        known_runs = [*(run for row in rows.values() if isinstance(row, Method) for run in row.runs), *runs.values()]
        runs |= zip(directories, _score_directories(directories, known_runs, options), strict=True)
    return [
        row if isinstance(row, Method) else Method(name, [runs[path] for path in row], len(row))
        for name, row in rows.items()
    ]
