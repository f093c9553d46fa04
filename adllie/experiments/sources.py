"""Reads the RUN arguments of a report: sweeps, test results, score files and directories of output images."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from adllie.experiments.results import MANIFEST_NAME, Result, read_manifest, read_robustness, read_scores
from adllie.robustness.measurement import SweepRun
from adllie_arch.errors import UserError
from adllie_model.data.layouts import StorePair, find_split_stores
from adllie_model.data.pairing import PairedImages, find_split, match_pairs, normalize_without_role
from adllie_model.data.storage import DirectoryStore, open_store
from adllie_model.evaluation.image_sets import find_images, score_images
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


def _has_first_key(path: Path, key: str) -> bool:
    """Each kind of JSON file starts with another key."""
    return path.is_file() and path.read_bytes().lstrip(b"{ \r\n").startswith(f'"{key}"'.encode())


def _find_source(path: Path, dataset: str | None) -> Path:
    """Return the JSON file that `path` stands for, or `path` itself for a directory of images."""
    for file in (path, path / MANIFEST_NAME, path / "robustness.json"):
        if file.is_file():
            return file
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
    for pattern in (MANIFEST_NAME, "scores_*.json", "training_states", "robustness.json"):
        if nested_path := next(path.glob(f"*/{pattern}"), None):  # their saved images are not one method's
            raise UserError(f"{path} is a directory of runs: pass each one, such as {nested_path.parent}")
    return path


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


def _select_images(store: DirectoryStore, keys: Collection[str], suffix: str = "") -> DirectoryStore:
    entries = store.list_entries()
    return store.make_subset([item for item in entries if normalize_without_role(item[0].removesuffix(suffix)) in keys])


def _get_split(dataset: Mapping[str, Any]) -> str | None:
    return "train" if dataset.get("hold_out") else dataset.get("phase")


def _pair_outputs(directory: Path, references: str | Path | None, suffix: str, run: Scores | None) -> PairedImages:
    """Use the split that `run` scored. If its images are a part of it, such as held-out scenes, ignore the others."""
    if not references:  # so no pairing shows that these are a method's outputs
        if checkpoint := next(directory.rglob("*.pth"), None):
            raise UserError(f"{directory} contains the checkpoint {checkpoint}: pass a directory of outputs only")
        images = find_images(directory, None)
    else:
        split = _get_split(run.protocol.get("dataset", {}) if run else {})
        store, keys = open_store(references), set(map(normalize_without_role, run.images if run else ()))
        store = sides.high if (sides := find_split_stores(store, split)) else store
        if 0 < len((subset := _select_images(store, keys)).list_entries()) == len(keys) < len(store.list_entries()):
            outputs = _select_images(open_store(directory), keys, suffix)
            images = match_pairs(StorePair(outputs, subset), template="{}" + suffix)
        else:
            images = find_split(directory, references, split, "{}" + suffix)
    return replace(images, pairs=[pair._replace(name=pair.name.removesuffix(suffix)) for pair in images.pairs])


def _score_directories(
    directories: Sequence[Path], runs: Sequence[Scores], options: SourceOptions
) -> dict[Path, Scores]:
    """Score each directory with the references and metrics of `runs`, unless `options` has others."""
    roots = [run.protocol["roots"]["references"] for run in runs if "references" in run.protocol["roots"]]
    references = options.references or next((root for root in roots if isinstance(root, Path)), None)
    if roots and not references:
        raise UserError(f"cannot find {roots[0]}, the references of the other runs: pass --references")
    first_run = runs[0] if runs else None
    image_sets = {path: _pair_outputs(path, references, options.suffix, first_run) for path in directories}
    metrics = _build_directory_metrics(runs, options, bool(references))
    scores = {}
    for path, images in image_sets.items():
        scorer = Scorer(metrics, options.match_mean)
        score_images(scorer, images, bool(references), choose_device(options.device, torch.float64))
        scores[path] = scorer.finish(roots={"references": references} if references else {})
    return scores


def load_results(arguments: Sequence[str], options: SourceOptions) -> list[Result]:
    """Return the rows of the RUN arguments, in order. Arguments with the same NAME are the seeds of one row."""
    rows: dict[str, Result] = {}
    sources: dict[str, list[Path]] = {}  # of each row that is not from a manifest
    for name, path in map(_split_name, arguments):
        source = _find_source(path, options.dataset)
        if _has_first_key(source, "rows"):  # a manifest
            results = _select_dataset(read_manifest(source), options.dataset, path)
            if name:
                results = [replace(row, name=f"{name}: {row.name}" if results[1:] else name) for row in results]
        else:
            paths = sources.setdefault(name or str(path), [])
            if source.resolve() in paths:
                raise UserError(f"{path} is passed twice, so it would count as two seeds: remove one")
            results = [] if paths else [Result(name or str(path), [], paths)]
            paths.append(source.resolve())
        if duplicates := rows.keys() & {row.name for row in results}:
            raise UserError(f"two rows are named '{min(duplicates)}': pass {path} as NAME=PATH with another name")
        rows |= {row.name: row for row in results}
    runs = {path: read_scores(path) for paths in sources.values() for path in paths if path.is_file()}
    if directories := [path for paths in sources.values() for path in paths if path not in runs]:
        known_runs = [*(run for row in rows.values() for run in row.runs), *runs.values()]
        runs |= _score_directories(directories, known_runs, options)
    return [
        replace(row, runs=[runs[path] for path in sources[name]]) if name in sources else row
        for name, row in rows.items()
    ]


def load_conditions(arguments: Sequence[str], options: SourceOptions) -> dict[str, list[Result]]:
    """Return the rows under each condition of a robustness result, or those of `load_results` under an empty name."""
    source = _find_source(_split_name(arguments[0])[1], options.dataset)
    if arguments[1:] or not _has_first_key(source, "protocol"):
        return {"": load_results(arguments, options)}
    conditions = read_robustness(source)
    return {"": _select_dataset(conditions, options.dataset, source)} if options.dataset else conditions


def find_manifest(path: Path) -> Path | None:
    """Return the manifest of a sweep's directory or a table's JSON, or None for any other path."""
    return next((file for file in (path, path / MANIFEST_NAME) if file.suffix == ".json" and file.is_file()), None)


def _read_finished_rows(manifest: Path) -> list[Result]:
    """Return the rows of the first test set."""
    if not (rows := [row for row in next(iter(read_manifest(manifest).values()), []) if row.runs]):
        raise UserError(f"{manifest} has no finished run: repeat the command that wrote it")
    return rows


def find_sweep_checkpoints(manifest: Path) -> dict[SweepRun, Path]:
    """Return the checkpoint of each finished run. It is located from the scores, as the sweep may have been moved."""
    return {
        SweepRun(row.name, seed): row.planned_paths[0].parents[2].joinpath(*Path(run.protocol["weights"]).parts[-4:])
        for row in _read_finished_rows(manifest)
        for seed, run in zip(row.seeds, row.runs, strict=True)
    }


def find_sweep_images(manifest: Path) -> PairedImages:
    """Return the pairs that the runs were scored on, such as held-out scenes."""
    run, *other_runs = (run for row in _read_finished_rows(manifest) for run in row.runs)
    roots, dataset = run.protocol["roots"], run.protocol["dataset"]
    if len(roots) == 2 and all(other.images.keys() == run.images.keys() for other in other_runs):
        images = find_split(roots["inputs"], roots["references"], _get_split(dataset))
        if len(pairs := [pair for pair in images.pairs if pair.name in run.images]) == len(run.images):
            return replace(images, pairs=pairs)
    raise UserError(f"cannot find one paired test set for {manifest}: pass INPUTS REFERENCES --weights {manifest}")
