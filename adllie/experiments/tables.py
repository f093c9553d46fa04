"""Applies the flags of `adllie table` to a preset, and saves its table. A changed recipe is always labelled."""

import functools
import itertools
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from adllie.experiments.jobs import Job
from adllie.experiments.markup import escape_markdown
from adllie.experiments.options import (
    PHASE_KEYS,
    Options,
    describe_differences,
    flatten_options,
    get_vgg_losses,
    rescale_schedule,
)
from adllie.experiments.planner import PlannedRow, Planner, build_options
from adllie.experiments.report import Report
from adllie.experiments.results import Result, add_digest_suffix, build_manifest, read_manifest, write_manifest
from adllie.experiments.rows import Preset, Row
from adllie_arch.errors import UserError
from adllie_model.files import open_atomic
from adllie_model.option_files import SHIPPED_DIRECTORY
from adllie_model.yaml_loading import load_yaml

TABLES_DIRECTORY = Path("results", "tables")
_DATAROOT_KEYS = ("dataroot_lq", "dataroot_gt")
_OFFICIAL_GPU_COUNTS = {"train_LEDNet": 4, "train_FDN": 4, "train_Restormer": 8}  # every other recipe uses 1
_LOL_V1_TEST_NAMES = set(map(str, (1, 22, 23, 55, 79, 111, 146, 179, 493, 547, 665, 669, 748, 778, 780)))
_parse_document = functools.cache(load_yaml)


@functools.cache
def _render_recipes(directory: Path) -> dict[str, str]:
    """Return the unedited text of each option file. A wheel has no generator, and its files are not edited."""
    script = "import generate, json; print(json.dumps(generate.render_option_files()))"
    process = subprocess.run([sys.executable, "-B", "-c", script], cwd=directory, capture_output=True)
    return {} if process.returncode else json.loads(process.stdout)


def _find_parent_block(opt: Options, key: str) -> Options | None:
    """Return the parent block of a key such as train:optim_g:lr, or None if `opt` has no such block."""
    block: Any = opt
    for name in key.split(":")[:-1]:
        block = block.get(name) if isinstance(block, dict) else None
    return block if isinstance(block, dict) else None


@dataclass(frozen=True)
class TableFlags:
    """The flags that apply to every row. The defaults leave a recipe unchanged."""

    iters: int | None = None
    crop: int | None = None
    batch: int | None = None
    workers: int | None = None
    vgg: str = "vgg19"
    vgg_weights: Path | None = None
    data_root: Path = Path("datasets")
    hold_out: int = 0
    additions: bool = False  # the input attack and dark supervision
    settings: Mapping[str, Any] = field(default_factory=dict)

    def build_stage(self, preset: Preset, row: Row, path: Path, text: str) -> Options:
        """Return the options of one training stage, whose file at `path` has `text`."""
        opt = build_options(_parse_document(text, path), [*preset.settings, *row.settings], path)
        dataset = opt["datasets"]["train"]
        if self.iters:
            rescale_schedule(opt, self.iters)
        for (key, phases_key), value in zip(PHASE_KEYS.items(), (self.crop, self.batch), strict=True):
            if value and phases_key in dataset:
                dataset[phases_key] = [max(round(size * value / dataset[key]), 1) for size in dataset[phases_key]]
            dataset[key] = value or dataset[key]
        if self.workers is not None:
            dataset["num_worker_per_gpu"] = self.workers
        dataset["hold_out"] = self.hold_out or dataset.get("hold_out", 0)
        opt["logger"]["keep_checkpoints"] = 2
        if preset.omits_additions and "consist_opt" in opt["train"]:
            dataset["input_attack"] = 0.5 if self.additions else 0
            opt["train"]["consist_opt"]["dark"] = self.additions
        for loss in get_vgg_losses(opt):
            loss["network"] = min(loss["network"], self.vgg)  # CWNet always uses VGG-16
        for key in self.settings.keys() - {assignment.partition("=")[0] for assignment in row.settings}:
            if (block := _find_parent_block(opt, key)) is not None:
                block[key.rpartition(":")[2]] = self.settings[key]
        return opt

    def relocate_inputs(self, opt: Options) -> None:
        """Apply, in place, the flags that select files without changing the recipe."""
        for dataset, key in itertools.product(opt["datasets"].values(), _DATAROOT_KEYS):
            if dataset.get(key) and Path(dataset[key]).is_relative_to("datasets"):
                dataset[key] = str(self.data_root / Path(dataset[key]).relative_to("datasets"))
        for loss in get_vgg_losses(opt):
            if self.vgg_weights and loss["network"] == self.vgg:
                loss["weights"] = str(self.vgg_weights)
        if self.hold_out and opt["datasets"]["val"]["dataroot_gt"]:
            held_out = {key: opt["datasets"]["train"][key] for key in (*_DATAROOT_KEYS, "hold_out")}
            opt["datasets"]["val"].update(held_out, name="held_out")


class Table:
    """The planned jobs of a preset, and the notes on how its rows differ from their recipes."""

    def __init__(
        self, preset: Preset, planner: Planner, flags: TableFlags, metrics: Sequence[str], notes: Sequence[str] = ()
    ) -> None:
        self.preset, self.planner, self.flags, self.metrics, self.notes = preset, planner, flags, metrics, notes
        self.path = planner.output_directory / TABLES_DIRECTORY / f"table_{preset.name}_{preset.dataset}.json"
        self.changes: dict[str, list[str]] = {}
        self.unused_keys = set(flags.settings)
        self.plan = [self._plan_row(row) for row in preset.rows]

    def _plan_row(self, row: Row) -> PlannedRow:
        """Jobs are named without the row, so that tables share their common rows."""
        stages, changes = [], []
        for name in row.files:
            path = SHIPPED_DIRECTORY / f"{name}.yml"
            opt = self.flags.build_stage(self.preset, row, path, text := path.read_text("utf-8"))
            recipe_text = _render_recipes(SHIPPED_DIRECTORY).get(f"{name}.yml", text)
            recipe = TableFlags().build_stage(self.preset, row, path, recipe_text)
            recipe["GPUs"] = _OFFICIAL_GPU_COUNTS.get(path.stem.removesuffix("_plus"), 1)
            options = flatten_options(opt) | {"GPUs": self.planner.gpu_count}
            changes += describe_differences(options, flatten_options(recipe))
            self.unused_keys -= {key for key in self.unused_keys if _find_parent_block(opt, key) is not None}
            self.flags.relocate_inputs(opt)
            without_test_set = opt | {"datasets": {"train": opt["datasets"]["train"]}, "val": None}
            stages.append((f"{opt['network_g']['type']}_{self.preset.dataset}", without_test_set))
        self.changes[row.name] = list(dict.fromkeys(changes))
        test_opt = self.planner.build_test_options(opt) | {"path": {"param_key_g": opt["path"].get("param_key_g")}}
        return PlannedRow(row, options, self.planner.plan_tests(stages, test_opt))

    def read_results(self) -> list[Result]:
        (results,) = read_manifest(self.path, build_manifest(self.plan, self.path.parent)).values()
        return results

    def _iterate_notes(self, results: Sequence[Result]) -> Iterator[str]:
        names_by_note: dict[str, list[str]] = {}
        for row, options, _ in self.plan:
            changes = "; ".join(self.changes[row.name])
            note = f"NOT the official recipe, with {changes}." if changes else "the recipe is unmodified."
            names_by_note.setdefault(note, []).append(row.name)
            if options.get("train:consist_opt:dark") is False and options.get("datasets:train:input_attack") == 0:
                names_by_note.setdefault("no input attack and no dark supervision, as in the paper.", []).append(
                    row.name
                )
        yield from (f"{', '.join(names)}: {note}" for note, names in names_by_note.items())
        yield from (*(row.note for row in self.preset.rows if row.note), *self.notes)
        if not (runs := [run for result in results for run in result.runs]):
            return
        if hold_out := runs[0].protocol["dataset"].get("hold_out"):
            yield f"{hold_out} scenes were held out and scored. The paper's figures are for the test set."
        elif runs[0].protocol["dataset"]["name"] == "eval15":
            if any(run.images.keys() != _LOL_V1_TEST_NAMES for run in runs):
                yield "The scored images are NOT LOL-v1's 15 test images, which the paper's figures are for."
            else:
                yield "LOL-v1's test scenes recur in its official training set: compare methods with --hold-out."

    def format_markdown(self) -> str:
        """Return the table of the finished runs."""
        results = {
            result.name: replace(result, name=f"{result.name} (modified)") if self.changes[result.name] else result
            for result in self.read_results()
        }
        rows = list(results.values())
        report = Report(rows, results.get(self.preset.baseline), self.metrics, extra_notes=[*self._iterate_notes(rows)])
        return f"## {escape_markdown(self.preset.title)}\n\n{report.format_text()}"

    def save_manifest(self, command_line: Sequence[str]) -> None:
        """Write the manifest, and set `path` to it. It replaces only a table whose runs are all among this one's."""
        manifest = build_manifest(self.plan, self.path.parent) | {"arguments": list(command_line)}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name(".tables.lock")):  # several commands may share the directory
            if self.path.exists() or self.path.with_suffix(".md").exists():
                saved_paths = {path for _, path in _read_saved_paths(self.path)}
                if not saved_paths or saved_paths - {path for row in self.read_results() for path in row.planned_paths}:
                    self.path = add_digest_suffix(self.path, manifest)
            write_manifest(self.path, manifest)

    def save_markdown(self) -> str:
        """Write `format_markdown` beside the manifest, and return it."""
        text = self.format_markdown()
        with open_atomic(self.path.with_suffix(".md")) as file:
            file.write(text.encode())
        return text


def _iterate_metric_subsets(test: Job) -> Iterator[Job]:
    """Yield the variants of a test job, from the one with all of its metrics. There are none before any has started."""
    training, val = test.dependency, test.opt["val"]
    if training and any(test.output_directory.glob(f"results/{training.name}_*")):
        for count in range(len(val["metrics"]), 0, -1):
            for metrics in itertools.combinations(val["metrics"].items(), count):
                opt = test.opt | {"val": val | {"metrics": dict(metrics)}}
                yield Job.from_options(training.name, opt, test.output_directory, dependency=training)


def format_finished_runs(tables: Sequence[Table]) -> str:
    """Return the tables without running a job. If a run is missing, also name the saved tables of other flags."""
    for _, _, tests in (row for table in tables for row in table.plan):
        for seed, test in tests.items():  # the finished test omits the metrics that were unavailable
            tests[seed] = next((job for job in _iterate_metric_subsets(test) if job.output_path.exists()), test)
    lines = [table.format_markdown() for table in tables]
    results, directory = [row for table in tables for row in table.read_results()], tables[0].planner.output_directory
    if any(len(result.runs) < len(result.planned_paths) for result in results):
        remedy = "repeat every flag of the command that ran them, including -o"
        lines.append(f"--report counts only runs in {directory} with the same flags, options, data and code: {remedy}.")
        lines += [f"- {line}" for line in describe_other_tables(directory, [table.preset for table in tables], results)]
    return "\n".join([*lines, ""])


def _read_saved_paths(path: Path) -> list[tuple[str, Path]]:
    """Return the row name and score file of each planned run. A missing file, or one of another kind, has none."""
    try:
        return [(row.name, file) for rows in read_manifest(path).values() for row in rows for file in row.planned_paths]
    except (UserError, OSError):
        return []


def describe_other_tables(
    directory: Path, presets: Sequence[Preset], shown_results: Sequence[Result] = ()
) -> Iterator[str]:
    """Yield a line for each table under `directory` with a finished run of the presets' rows that is not shown."""
    names = {row.name for preset in presets for row in preset.rows}
    shown_paths = {path for result in shown_results for path in result.planned_paths}
    for path in sorted((directory / TABLES_DIRECTORY).glob("table_*.json")):
        if any(name in names and file not in shown_paths and file.exists() for name, file in _read_saved_paths(path)):
            command = shlex.join(json.loads(path.read_bytes()).get("arguments", []))
            yield f"{path} has runs with other settings, data or code, from `adllie {command}`"
