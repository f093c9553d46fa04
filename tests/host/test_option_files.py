"""The shipped option files."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from adllie.cli import main
from adllie.experiments.rows import select_presets
from tests.conftest import ROOT, get_logged_values, load_checkpoint, write_pairs
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS, thin_vgg  # noqa: F401

OPTIONS = ROOT / "options"
FILES = sorted(path.relative_to(OPTIONS) for path in OPTIONS.rglob("*.yml"))
EARLY_STAGES = ("train_FDN_lpnet.yml", "train_FDN_mar.yml", "train_fast_first_stage.yml", "train_fast_second_stage.yml")
FINAL_STAGES = [file for file in FILES if file.name.startswith("train_") and file.name not in EARLY_STAGES]
DATASET_NAMES = ("LOLv1", "LOLv2-real", "LOLv2-syn", "LOLBlur", "RealLOLBlur", "GoPro", "SID", "LSRW")


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    root = write_pairs(tmp_path_factory.mktemp("set"), ["a.png"], size=(32, 32))
    main(["lmdb", str(root / "low"), str(root / "high"), "-o", str(root / "lmdb")])
    return root / "lmdb"


def load_options(file):
    return yaml.load((OPTIONS / file).read_text(), yaml.CSafeLoader)


def load_small_options(file):
    opt = load_options(file)
    opt["num_gpu"] = 0
    opt["network_g"].update(SMALL_NETWORK_OPTIONS.get(opt["network_g"]["type"].removesuffix("Plus"), {}))
    for dataset in opt["datasets"].values():
        dataset["hold_out"] = 0
    if opt["name"] == "default_last_stage":  # its initial weights are in the git history
        opt["path"]["pretrain_network_g"] = None
    if "train" in opt:
        dataset = opt["datasets"]["train"]
        dataset.update(gt_size=dataset["gt_size"] and 32, batch_size_per_gpu=2, num_worker_per_gpu=0)
        opt["train"]["total_iter"] = 1
        opt["logger"].update(print_freq=1, use_tb_logger=False)
    return opt


def get_recipe_files(final_stage):
    """Return a recipe's training files in order, and the tests of its checkpoint."""
    stem = final_stage.stem.removeprefix("train_")
    tests = (
        final_stage.with_name(f"test_{stem}.yml"),
        Path(f"RealLOLBlur/test_{stem}_{final_stage.parent.name or 'LOLv1'}.yml"),
    )
    stages = [final_stage.with_name(stage) for stage in EARLY_STAGES if stage.split("_")[1] == stem.split("_")[0]]
    return [*stages, final_stage], [test for test in tests if test in FILES]


def list_features(file):
    """Return what selects code paths: the backbone, each active loss with its output, and the keys of each block."""
    opt = load_options(file)
    train = opt["train"]
    losses = [loss for key, loss in train.items() if key.endswith("_opt") and loss.get("loss_weight", 1)]
    return {
        opt["network_g"]["type"].removesuffix("Plus"),
        *(f"{loss['type']} {loss.get('output')}" for loss in losses),
        *(key for block in (opt["network_g"], train, opt["datasets"]["train"]) for key in block),
    }


def parametrize_recipes():
    """Select quick recipes greedily until they have every feature of all recipes. The others are slow."""
    new_features = {file: list_features(file) for file in sorted(FINAL_STAGES, key=lambda file: len(file.parts))}
    while new_features:
        file = max(new_features, key=lambda file: len(new_features[file]))
        features = new_features.pop(file)
        yield pytest.param(file, id=file.as_posix(), marks=[] if features else [pytest.mark.slow])
        new_features = {other: others - features for other, others in new_features.items()}


def test_files_match_generator_output(monkeypatch):
    monkeypatch.syspath_prepend(OPTIONS)
    on_disk = {file.as_posix(): (OPTIONS / file).read_text() for file in FILES if not file.stem.endswith("_lol")}
    assert on_disk == importlib.import_module("generate").render_option_files()


def test_every_file_belongs_to_a_recipe_and_run_names_are_unique():
    assert {file for final_stage in FINAL_STAGES for files in get_recipe_files(final_stage) for file in files} == set(
        FILES
    )
    names = [(file.name[:4], load_options(file)["name"]) for file in FILES]
    assert len(set(names)) == len(names)


def test_table_rows_have_every_stage_of_their_recipe():
    for row in (row for preset in select_presets() for row in preset.rows):
        files = [Path(f"{name}.yml") for name in row.files]
        assert files[-1] in FILES and get_recipe_files(files[-1])[0] == files


@pytest.mark.usefixtures("thin_vgg")
@pytest.mark.parametrize("final_stage", list(parametrize_recipes()))
def test_recipe_trains_with_all_losses_and_test_files_score_its_checkpoint(run_pipeline, database, final_stage):
    for name in DATASET_NAMES:
        Path("datasets", name).mkdir(parents=True)
        for split in ("train", "test"):
            Path("datasets", name, split).symlink_to(database)
    Path("datasets", "clean").symlink_to(database.with_name("high"))
    stages, tests = get_recipe_files(final_stage)
    weights = []
    for opt in map(load_small_options, stages):
        lines = run_pipeline(opt)
        log_names = {"pixel_opt": "pix", "perceptual_opt": "percep"}
        keys = [key for key, loss in opt["train"].items() if key.endswith("_opt") and loss["loss_weight"]]
        keys += ["exposure_opt"] * opt["network_g"].get("meter", False)
        terms = [get_logged_values(lines, "l_" + log_names.get(key, key[:-4])) for key in keys]
        assert np.min(terms) > 0
        assert np.sum(terms, 0) == pytest.approx(get_logged_values(lines, "l_total"), rel=1e-3)
        weights.append(load_checkpoint(name=opt["name"])["params"])
    for test in map(load_small_options, tests):
        test_lines = run_pipeline(test, runner="test")
        if "psnr" in test["val"]["metrics"]:
            assert get_logged_values(test_lines, "psnr") == get_logged_values(lines, "psnr")
        assert any(f"Loaded experiments/{opt['name']}/" in line for line in test_lines)
        assert Path("results", test["name"], "visualization", test["datasets"]["val"]["name"], "a.png").is_file()
    for earlier, prefix in zip(
        weights[:-1], ("lpnet.", "net_a."), strict=False
    ):  # FDN's parts stay frozen in later stages
        assert all(torch.equal(weights[-1][key], earlier[key]) for key in earlier if key.startswith(prefix))
