"""Plans the training jobs and the test job of each row and seed, for a sweep or a table."""

import contextlib
import copy
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import yaml

from adllie.experiments.jobs import Job, compute_source_digest, run_jobs
from adllie.experiments.options import Options, flatten_options, remove_inactive_keys, rescale_schedule
from adllie.experiments.rows import Row
from adllie_arch.errors import UserError, format_truncated_list, suggest_alternative, summarize_error
from adllie_arch.user_modules import list_imported_modules
from adllie_model.host.command_line import apply_overrides
from adllie_model.host.dependency import import_basicsr
from adllie_model.metrics.registry import get_metric_options
from adllie_model.option_files import read_option_document, resolve_imports
from adllie_model.options import convert_numeric_strings, parse_block
from adllie_model.runtime.progress import track_progress

_TEST_KEYS = ("imports", "scale", "num_gpu", "network_g")
_BLOCK_KEYS = ("datasets", "path", "train", "logger")
_TOP_LEVEL_KEYS = ("model_type", "val", *_TEST_KEYS, *_BLOCK_KEYS)
_RESERVED_KEYS = {"name": "rows are named by --grid or --rows", "manual_seed": "use --seeds"}
_MAX_STEM_BYTES = 100


class PlannedRow(NamedTuple):
    row: Row
    options: Options  # flat
    tests: dict[int, Job]  # by seed; the dependency chain of each holds its training stages


def build_options(document: Options, assignments: Sequence[str], path: Path) -> Options:
    """Return a copy of the training file at `path`, whose content is `document`, after each KEY=VALUE."""
    for key in (assignment.partition("=")[0].strip() for assignment in assignments):
        if key in _RESERVED_KEYS:
            raise UserError(f"{key} cannot be set in a sweep: {_RESERVED_KEYS[key]}")
        if key.isidentifier() and key not in (*document, *_TOP_LEVEL_KEYS):  # a run would ignore it
            remedy = suggest_alternative(key, _TOP_LEVEL_KEYS)
            raise UserError(f"{key} is not a top-level key: write its path, such as train:optim_g:lr, or {remedy}")
    apply_overrides(opt := copy.deepcopy(document), list(assignments))
    opt = convert_numeric_strings(opt) | {key: parse_block(opt.get(key), key) for key in _BLOCK_KEYS}
    opt |= {"name": "sweep", "imports": resolve_imports(opt, path)}
    opt["logger"].setdefault("use_tb_logger", True)
    if opt["path"].get("resume_state"):
        raise UserError("path.resume_state would give every run the same seed: use path.pretrain_network_g")
    if not any(block for key, block in opt["datasets"].items() if key != "train"):
        raise UserError("there is no datasets.val to score the runs on: add one")
    return opt


def _convert_to_stem(name: str) -> str:
    """Return a name that is safe in a run's directory. BasicSR disables TensorBoard if it contains "debug"."""
    stem = re.sub(r"[^\w=+.-]+", "_", name).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return stem.strip("_=+.-").replace("debug", "Debug") or "row"


@dataclass(frozen=True)
class Planner:
    output_directory: Path
    seeds: Sequence[int]
    gpu_count: int = 1
    metrics: Mapping[str, Options] = field(default_factory=dict)  # replaces val.metrics in the test jobs

    def plan_tests(self, stages: Sequence[tuple[str, Options]], test_opt: Options) -> dict[int, Job]:
        """Return the test job of each seed. Each stage has a name, and starts from the previous one's checkpoint."""
        tests = {}
        for seed in self.seeds:
            job = None
            for name, opt in stages:
                stem, seeded_opt = f"{_convert_to_stem(name)}_seed{seed}", opt | {"manual_seed": seed}
                job = Job.from_options(stem, seeded_opt, self.output_directory, self.gpu_count, job)
            assert job
            tests[seed] = Job.from_options(job.name, test_opt, self.output_directory, dependency=job)
        return tests

    def build_test_options(self, opt: Options) -> Options:
        """Every run is tested with one seed, so that synthesized inputs are the same for all."""
        datasets = {key: block for key, block in opt["datasets"].items() if block and key != "train"}
        val = {key: value for key, value in parse_block(opt.get("val"), "val").items() if key != "val_freq"}
        default_metrics = {name: get_metric_options(name) for name in ("psnr", "ssim")}
        val["metrics"] = dict(self.metrics or val.get("metrics") or default_metrics)
        shared = {key: opt[key] for key in _TEST_KEYS if key in opt}
        blocks = {"datasets": datasets, "path": {}, "val": {"save_img": False} | val}
        return {"model_type": "ADLLIEModel", "manual_seed": 0, **shared, **blocks}

    def plan_sweep(
        self, path: Path, rows: Sequence[Row], settings: Sequence[str], total_iter: int | None
    ) -> list[PlannedRow]:
        """Validate and plan each row of the option file at `path`, after `settings`. Nothing is written."""
        document = read_option_document(path, "train")
        plan, imports = [], list_imported_modules()  # those of --import: checking a row adds its own
        for row in track_progress(rows, "Checking"):
            try:
                opt = build_options(document, [*settings, *row.settings], path)
                opt["imports"] += imports
                options = _resolve_options(opt, total_iter) | {
                    "GPUs": self.gpu_count,
                    "source": compute_source_digest(opt),
                }
                plan.append(PlannedRow(row, options, self.plan_tests([(row.name, opt)], self.build_test_options(opt))))
            except UserError as error:
                raise UserError(f"row '{row.name}': {str(error).replace('--force_yml', 'the sweep')}") from None
        _reject_ineffective_keys(plan)
        return plan


def _resolve_options(opt: Options, total_iter: int | None) -> Options:
    """Run the checks of `adllie train`, scale `opt` to `total_iter` in place, and return its flat effective options.

    They have every default. A key that another one overrides or disables has its default too.
    """
    import_basicsr()
    from adllie_model.host.runner import check_run  # these import BasicSR
    from adllie_model.plugin.defaults import fill_defaults

    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(None):
        (option_file := Path(directory, "options.yml")).write_text(yaml.safe_dump(opt, sort_keys=False))
        try:
            checked_opt = check_run(option_file)
        except (UserError, OSError):
            raise
        except Exception as error:  # a user's constructor can raise anything
            cause = f"its options fail with {type(error).__name__}: {summarize_error(error)}"
            raise UserError(f"{cause}: correct them; `adllie train` shows the traceback") from error
    for key, block in checked_opt["datasets"].items():  # the check renames a set that contains training images
        opt["datasets"][key]["name"] = block["name"]
    if total_iter:  # after the check, which guarantees the types of the keys that are scaled
        rescale_schedule(opt, total_iter)
        rescale_schedule(checked_opt, total_iter)
    remove_inactive_keys(checked_opt)
    keys = _TOP_LEVEL_KEYS if opt["model_type"] == "ADLLIEModel" else checked_opt  # another model may read any key
    return flatten_options({key: block for key, block in fill_defaults(checked_opt).items() if key in keys})


def _reject_ineffective_keys(plan: Sequence[PlannedRow]) -> None:
    """Raise UserError for a key if all rows that differ only in that key have equal effective options."""
    for key in sorted({assignment.partition("=")[0] for item in plan for assignment in item.row.settings}):
        groups: dict[frozenset[str], list[PlannedRow]] = {}
        for item in plan:
            other_settings = frozenset(text for text in item.row.settings if text.partition("=")[0] != key)
            groups.setdefault(other_settings, []).append(item)
        pairs = [
            (first, item)
            for first, *rest in groups.values()
            for item in rest
            if item.row.settings != first.row.settings
        ]
        if pairs and all(first.options == item.options for first, item in pairs):
            names = " and ".join(f"'{item.row.name}'" for item in pairs[0])
            remedy = "remove it, or change the option that overrides or disables it"
            raise UserError(f"{key} has no effect, so the rows {names} are equivalent: {remedy}")


@contextlib.contextmanager
def run_plan(plan: Sequence[PlannedRow], directory: Path) -> Iterator[None]:
    """Run the jobs in seed order, so that one seed's table is complete early. Their option files go to `directory`.

    A failure is raised after the `with` block, which can therefore report the other runs.
    """
    tests_by_seed = zip(*(item.tests.values() for item in plan), strict=True)
    jobs = list({job.name: job for tests in tests_by_seed for job in tests}.values())
    counts = f"{sum(job.output_path.exists() for job in jobs)} of {len(jobs)}"
    logging.getLogger(__name__).info(f"{counts} runs have finished, in {jobs[0].output_directory}")
    failed_names = run_jobs(jobs, directory / "options")
    yield
    if failed_names:
        raise UserError(f"{format_truncated_list(failed_names, 1)} did not finish: fix the error above, and run again")
