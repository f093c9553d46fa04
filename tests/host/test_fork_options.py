"""Option files written for forks of BasicSR."""

import numpy as np
import pytest
import torch

from adllie_arch.errors import UserError
from adllie_model.data.forks import FORK_DATASETS
from tests.conftest import get_dataroots, load_checkpoint


@pytest.fixture
def fork_opt(opt):
    opt.update(model_type="ImageCleanModel", num_gpu=8, use_amp=True)
    for dataset in opt["datasets"].values():
        dataset.update(type="Dataset_PairedImage", io_backend={"type": "disk"})
    train = opt["datasets"]["train"]
    del train["use_hflip"], train["use_rot"], opt["train"]["consist_opt"]
    train.update(
        geometric_augs=True, use_shuffle=True, cache_data=True, iters=[2, 2], gt_sizes=[8, 16], mini_batch_sizes=[2, 1]
    )
    opt["train"].update(use_grad_clip=True, mixing_augs={"mixup": True, "mixup_beta": 1.2, "use_identity": True})
    opt["val"].update(window_size=4, rgb2bgr=True, use_image=False, max_minibatch=8, val_freq=1e3)
    opt["logger"].update(wandb={"project": "low_light", "resume_id": None})
    return opt


def test_fork_options_train_identically_to_their_translation(run_pipeline, fork_opt):
    assert any("Consistency loss: on" in line and "AMD: off" in line for line in run_pipeline(fork_opt))
    expected = load_checkpoint()["params"]
    fork_opt.update(model_type="ADLLIEModel", num_gpu=0)
    del (
        fork_opt["datasets"]["train"]["geometric_augs"],
        fork_opt["train"]["use_grad_clip"],
        fork_opt["val"],
        fork_opt["logger"]["wandb"],
    )
    del fork_opt["datasets"]["train"]["cache_data"]
    fork_opt["datasets"]["train"].update(type="PDSPairedDataset", use_hflip=True, use_rot=True)
    fork_opt["train"].update(grad_clip=0.01, consist_opt={"type": "NoiseConsistencyLoss", "loss_weight": 0.5})
    run_pipeline(fork_opt | {"name": "ours"})
    torch.testing.assert_close(load_checkpoint(name="ours")["params"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("val", {"rgb2bgr": False}, "val.rgb2bgr"),
        ("train", {"scheduler": {"type": "VibrateLR"}}, "VibrateLR"),
    ],
)
def test_unsupported_fork_option_is_reported(run_pipeline, fork_opt, section, change, message):
    fork_opt[section].update(change)
    with pytest.raises(UserError, match=message):
        run_pipeline(fork_opt)


@pytest.mark.parametrize(
    ("dataset_name", "expected_levels"), [("SID", [100, 100]), ("SMID", [100, 100]), ("SDSD", [100, 101])]
)
def test_scene_datasets_split_pair_resize_and_reverse_channels(tmp_path, dataset_name, expected_levels):
    for scene in ("0001", "1001", "2001"):
        for subdirectory, level in (("low", 10), ("high", 100)):
            (tmp_path / subdirectory / scene).mkdir(parents=True)
            for frame in range(2):
                np.save(
                    tmp_path / subdirectory / scene / f"{subdirectory}{frame}.npy",
                    np.full((6, 6, 3), [0, 0, level + frame], np.uint8),
                )
    (tmp_path / "test_list.txt").write_text("1001\n")
    options = {**get_dataroots(tmp_path), "train_size": [12, 8], "testing_dir": "1001,9", "gt_size": 4, "N_frames": 5}
    train, test = (
        FORK_DATASETS[f"Dataset_{dataset_name}Image"](options | {"phase": phase}) for phase in ("train", "val")
    )
    assert len(train) == 4
    assert train[0]["lq"].shape == (3, 8, 12)
    assert [round(255 * sample["gt"][0].mean().item()) for sample in test] == expected_levels
