"""Intercepts BasicSR's train and test runners, which both start by calling `parse_options`.

`python basicsr/train.py` defines its functions in `__main__`, after BasicSR is imported, so the wrapper replaces them
in its caller's globals. A run that uses no adllie class is passed through unchanged.
"""

import contextvars
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from basicsr.utils import get_time_str
from basicsr.utils import options as basicsr_options

from adllie_arch.errors import UserError
from adllie_arch.user_modules import import_user_modules, list_imported_modules
from adllie_model.files import remove_partial_files
from adllie_model.host import dataloader, distributed, image_names, messages, option_file, resume, run_setup
from adllie_model.host.command_line import CommandLine, parse_command_line
from adllie_model.host.detection import is_adllie_run, mentions_adllie_type
from adllie_model.host.patches import Stage, apply_patches, apply_runner_patches, apply_temporary_patches
from adllie_model.host.rollback import archive_stale_files
from adllie_model.host.run_lock import list_output_directories, lock_output_directories
from adllie_model.host.wandb_logger import start_wandb_run
from adllie_model.option_files import resolve_imports
from adllie_model.overrides import override_items

_is_adllie_command = contextvars.ContextVar("is_adllie_command", default=False)

ParseResult = tuple[dict[str, Any], Any]  # the options and the parsed command line


def _replace_for_adllie_runs(runner_globals: dict[str, Any], name: str, replacement: Callable[..., Any]) -> None:
    """Dispatch a runner function to `replacement(original_function, opt, ...)` if `opt` uses adllie."""
    # Not inspect.unwrap, which would also remove BasicSR's @master_only.
    original_function = getattr(runner_globals[name], "original_function", runner_globals[name])

    @functools.wraps(original_function)
    def dispatch(opt: dict[str, Any], *args: Any) -> Any:
        if opt.get("uses_adllie"):
            return replacement(original_function, opt, *args)
        return original_function(opt, *args)

    vars(dispatch)["original_function"] = original_function
    runner_globals[name] = dispatch


def _start_training(option_path: str, original_function: Any, opt: dict[str, Any]) -> dict[str, Any] | None:
    """Validate the run, and return the state to resume from, if any."""
    # train_pipeline has just reset it, and puts tb_logger/ there.
    opt["root_path"] = str(opt.get("tensorboard_root") or Path.cwd())
    lock_output_directories(opt, only_existing=True)  # before a state is read, which a live run could prune
    state = resume.load_resume_state(opt)
    run_setup.validate_run(opt)
    lock_output_directories(opt)
    distributed.require_same_start_iteration(state["iter"] if state else 0)
    if state is None:
        run_setup.reject_inputs_in_run_directory(option_path, opt)
    elif opt["rank"] == 0:  # the runner creates no directories when it resumes, even under a new name
        for directory in (Path(opt["path"][key]) for key in ("models", "training_states")):
            directory.mkdir(parents=True, exist_ok=True)
            remove_partial_files(directory)
        if not opt["resumed"]["is_automatic"]:
            archive_stale_files(opt["path"], state["iter"])
    return state


def _create_run_directory(original_function: Any, opt: dict[str, Any]) -> None:
    lock_output_directories(opt)
    while any(Path(f"{path}_archived_{get_time_str()}").exists() for path in list_output_directories(opt)):
        time.sleep(0.1)  # BasicSR's archive names have a resolution of one second
    original_function(opt)


def patch_directory_creation(runner_globals: dict[str, Any]) -> None:
    _replace_for_adllie_runs(runner_globals, "make_exp_dirs", _create_run_directory)


def patch_model_factory(runner_globals: dict[str, Any]) -> None:
    _replace_for_adllie_runs(runner_globals, "build_model", image_names.build_model)


def patch_wandb_logger(runner_globals: dict[str, Any], option_path: str) -> None:
    _replace_for_adllie_runs(runner_globals, "init_wandb_logger", start_wandb_run)


def patch_resume_loader(runner_globals: dict[str, Any], option_path: str) -> None:
    _replace_for_adllie_runs(runner_globals, "load_resume_state", functools.partial(_start_training, option_path))


def patch_dataloader_factory(runner_globals: dict[str, Any], option_path: str) -> None:
    _replace_for_adllie_runs(runner_globals, "create_train_val_dataloader", dataloader.create_dataloaders)


def patch_option_file_copy(runner_globals: dict[str, Any], option_path: str) -> None:
    runner_globals["copy_opt_file"] = option_file.copy_option_file


def _read_document(command_line: CommandLine) -> dict[str, Any] | None:
    """Return the options of a run that uses adllie or its command line. For any other program, return None."""
    try:
        document = option_file.read_option_file(command_line)
    except (UserError, OSError):
        if not _is_adllie_command.get() and not mentions_adllie_type(command_line):
            return None
        messages.install_exception_hooks()
        raise
    return document if _is_adllie_command.get() or is_adllie_run(document) else None


def _parse_document(
    original_function: Any, command_line: CommandLine, document: dict[str, Any], root_path: str, is_train: bool
) -> ParseResult:
    messages.install_exception_hooks()
    document = option_file.normalize_options(document, is_train)
    import_user_modules(resolve_imports(document, command_line.option_path))
    if modules := list_imported_modules():  # with those of --import, for the run's log
        document["imports"] = modules
    directories = {key: document["path"].pop(key, None) for key in ("experiments_root", "results_root")}
    with apply_temporary_patches(Stage.OPTION_PARSING, command_line, document):
        opt, args = original_function(root_path, is_train)
    opt["uses_adllie"] = True
    run_setup.apply_run_defaults(opt, root_path, directories["experiments_root" if is_train else "results_root"])
    return opt, args


def check_run(option_path: Path) -> dict[str, Any]:
    """Parse and validate a training file as `adllie train` does, without writing any file. Return its options."""
    with override_items(vars(sys), argv=["adllie train", "-opt", str(option_path)]):
        command_line = parse_command_line()
    document = option_file.read_option_file(command_line)
    opt, _ = _parse_document(inspect.unwrap(basicsr_options.parse_options), command_line, document, os.getcwd(), True)
    run_setup.validate_run(opt)
    return opt


def patch_option_parser() -> None:
    original_function = inspect.unwrap(basicsr_options.parse_options)

    @functools.wraps(original_function)
    def parse_options(root_path: str, is_train: bool = True) -> ParseResult:
        distributed.normalize_local_rank_flag()
        command_line = parse_command_line()
        if (document := _read_document(command_line)) is None:
            return original_function(root_path, is_train)
        opt, args = _parse_document(original_function, command_line, document, root_path, is_train)
        runner_globals = sys._getframe(1).f_globals
        apply_runner_patches(Stage.RUN_START, runner_globals)
        if is_train:
            apply_runner_patches(Stage.TRAINING_START, runner_globals, args.opt)
        else:
            run_setup.validate_run(opt)
        return opt, args

    for name in ("basicsr.utils.options", "basicsr.train", "basicsr.test"):
        if name in sys.modules:
            vars(sys.modules[name])["parse_options"] = parse_options


def patch_runners() -> None:
    """Patch BasicSR's runners, unless this is a fork with another `parse_options` signature."""
    parser = getattr(basicsr_options, "parse_options", None)
    if parser and list(inspect.signature(parser).parameters) == ["root_path", "is_train"]:
        apply_patches(Stage.AFTER_IMPORT)


def run_pipeline(runner: str, arguments: list[str]) -> None:
    """Run BasicSR's `train` or `test` pipeline as an adllie run, whichever types its option file selects."""
    sys.argv = [f"adllie {runner}", *arguments]
    token = _is_adllie_command.set(True)
    try:
        getattr(sys.modules[f"basicsr.{runner}"], f"{runner}_pipeline")(os.getcwd())
    finally:
        _is_adllie_command.reset(token)
