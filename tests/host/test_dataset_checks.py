"""The `datasets` block: overlap of validation with training, and the names of saved images."""

import shutil
from pathlib import Path

import pytest
import torch

from adllie.cli import main
from adllie_arch import RetinexFormerPlus
from adllie_arch.errors import UserError
from tests.conftest import TINY_RETINEXFORMER, get_dataroots, write_pairs

STOCK_DATASET = {"type": "PairedImageDataset", "io_backend": {"type": "disk"}}


def link_roots(pairs):
    Path("link").symlink_to(pairs)
    return get_dataroots(Path("link"))


def copy_one_pair_under_new_name(pairs):
    directory = write_pairs(Path("subset"), ["a.png"], input_offset=2)
    for side in ("low", "high"):
        shutil.copy(pairs / side / "3.png", directory / side / "b.png")
    return get_dataroots(directory)


def convert_to_tiled_lmdb(pairs):
    main(["lmdb", str(pairs), "--tiled", "-o", "converted"])
    return {f"dataroot_{side}": str(next(Path("converted").rglob(f"{side}.lmdb"))) for side in ("lq", "gt")}


def select_stock_dataset(pairs):
    return get_dataroots(pairs) | STOCK_DATASET


def omit_inputs(pairs):
    return get_dataroots(pairs) | {"dataroot_lq": None}


@pytest.mark.parametrize(
    "create_options",
    [get_dataroots, link_roots, copy_one_pair_under_new_name, convert_to_tiled_lmdb, select_stock_dataset, omit_inputs],
)
def test_training_images_cannot_select_the_best_checkpoint(run_pipeline, opt, pairs, create_options):
    opt["datasets"]["val"].update(create_options(pairs))
    opt["logger"]["keep_best"] = "psnr"
    with pytest.raises(UserError, match=r"datasets\.val contains training images"):
        run_pipeline(opt)


def test_only_scores_of_training_images_are_labelled(run_pipeline, opt, pairs):
    opt["datasets"]["val_2"] = opt["datasets"]["val"] | get_dataroots(pairs) | {"name": "same"}
    names = [line.split()[1].rstrip(",") for line in run_pipeline(opt) if line.startswith("Validation ")]
    assert names == ["toy", "same_seen_in_training"]


@pytest.mark.parametrize(
    ("key", "message"), [("train_2", "train_2 is not supported.*one training set"), ("val_2", "both named 'toy'")]
)
def test_conflicting_block_is_rejected(run_pipeline, opt, key, message):
    opt["datasets"][key] = opt["datasets"]["val"]
    with pytest.raises(UserError, match=message):
        run_pipeline(opt)
    assert not Path("experiments").exists()


@pytest.fixture
def srmodel_opt(opt):
    del opt["train"]["consist_opt"], opt["logger"]["use_tb_logger"]
    return opt | {"model_type": "SRModel"}


@pytest.mark.parametrize(
    ("file_names", "expected_stems"),
    [
        (["a/0.png", "b/1.png"], {"0_run", "1_run"}),
        (["a/0.png", "b/0.png"], {"a_0_run", "b_0_run"}),
        (["a/b/0.png", "a_b/0.png", "1.2.png"], {"a_b_0_run", "a_b_0__run", "1.2_run"}),
    ],
)
def test_srmodel_test_without_val_block_saves_every_image(run_pipeline, srmodel_opt, file_names, expected_stems):
    torch.save({"params": RetinexFormerPlus(**TINY_RETINEXFORMER).state_dict()}, "weights.pth")
    del srmodel_opt["val"]
    srmodel_opt["path"]["pretrain_network_g"] = "weights.pth"
    srmodel_opt["datasets"]["val"].update(get_dataroots(write_pairs(Path("clips"), file_names)))
    run_pipeline(srmodel_opt, runner="test")
    assert {path.stem for path in Path("results").rglob("*.png")} == expected_stems


def test_srmodel_saves_every_image_of_a_single_image_dataset(run_pipeline, srmodel_opt):
    write_pairs(Path("clips"), ["a/0.png", "b/0.png"])
    Path("names.txt").write_text("a/0.png (40,48,3)\nb/0.png (40,48,3)\n")
    dataset = {"type": "SingleImageDataset", "dataroot_lq": "clips/low", "meta_info_file": "names.txt"}
    srmodel_opt["datasets"]["val"], srmodel_opt["val"] = STOCK_DATASET | dataset, {"save_img": True}
    run_pipeline(srmodel_opt)
    assert {path.parent.name for path in Path("experiments").rglob("*.png")} == {"a_0", "b_0"}


def test_srmodel_rejects_misspelled_parameter_key(run_pipeline, srmodel_opt):
    torch.save({"params": {}, "params_ema": {}}, "weights.pth")
    srmodel_opt["path"] = {"pretrain_network_g": "weights.pth", "param_key_g": "param_ema"}
    with pytest.raises(UserError, match="did you mean 'params_ema'"):
        run_pipeline(srmodel_opt, runner="test")


def test_srmodel_training_saves_images_of_each_validation_set(run_pipeline, srmodel_opt):
    srmodel_opt["datasets"]["val_2"] = srmodel_opt["datasets"]["val"] | STOCK_DATASET | {"name": "stock"}
    srmodel_opt["val"] = {"save_img": True, "metrics": {"psnr": {"type": "calculate_psnr"}}}
    run_pipeline(srmodel_opt)
    assert len(list(Path("experiments").rglob("*.png"))) == 12
