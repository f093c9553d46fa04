from pathlib import Path

import numpy as np
import pytest
import torch

from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset, check_split_overlap
from adllie_model.data.storage import DirectoryStore
from adllie_model.image_io.images import write_image
from tests.conftest import get_logged_values
from tests.data.helpers import make_scene_image, run_lmdb_command

SCENE_COUNT = 8


def write_pair(root, name, scene, exposure=1.0):
    high = (make_scene_image(scene) * exposure).astype(np.uint8)
    write_image(root / f"low/{name}.png", high // 4)
    write_image(root / f"high/{name}.png", high)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each scene occurs three times, with different exposures and non-adjacent names."""
    root = tmp_path_factory.mktemp("scenes")
    for index in range(3 * SCENE_COUNT):
        write_pair(root / "train", index, index % SCENE_COUNT, 1 - index / 50)
    for name, scene in (("again", 3), ("new", "new"), ("twice", 5)):
        write_pair(root / "test", name, scene, 0.4)
    return root


def make_dataset(root, phase, **options):
    return PDSPairedDataset({"dataroot_lq": str(root), "dataroot_gt": str(root), "phase": phase, **options})


def get_names(data):
    return {item["name"] for item in data}


def test_hold_out_moves_whole_scenes_and_is_monotonic(root):
    previous_names = set()
    for count in range(1, SCENE_COUNT):
        held_out_names, training_names = (
            get_names(make_dataset(root, phase, hold_out=count, seed=count)) for phase in ("val", "train")
        )
        assert len(held_out_names) == 3 * count
        assert len({int(name) % SCENE_COUNT for name in held_out_names}) == count
        assert training_names == set(map(str, range(3 * SCENE_COUNT))) - held_out_names
        assert previous_names < held_out_names
        previous_names = held_out_names
    with pytest.raises(UserError, match=f"only {SCENE_COUNT} scenes"):
        make_dataset(root, "train", hold_out=SCENE_COUNT)


def test_databases_hold_out_same_scenes_and_report_overlap(root, tmp_path, capsys):
    expected = get_names(make_dataset(root, "val", hold_out=3))
    run_lmdb_command(root, "-o", tmp_path / "tiled", "--tiled")
    assert "2 of the 3 test scenes also occur in training: again, twice." in capsys.readouterr().out
    run_lmdb_command(root / "train/low", root / "train/high", "-o", tmp_path / "plain")
    (tmp_path / "plain/gt.lmdb/thumbnails.npz").unlink()  # as in a database from another tool
    assert get_names(make_dataset(tmp_path / "tiled", "val", hold_out=3)) == expected
    assert get_names(make_dataset(tmp_path / "plain", "test", hold_out=3)) == expected


def test_connected_clips_are_held_out_together_from_end_frames(tmp_path, monkeypatch):
    for clip in range(4):
        for frame in range(5):
            write_pair(tmp_path, f"{clip:04}/{frame}", (clip // 2, 4 * (clip % 2) + frame))
    read_addresses, read_thumbnail = [], DirectoryStore.read_thumbnail
    monkeypatch.setattr(
        DirectoryStore,
        "read_thumbnail",
        lambda store, address: read_addresses.append(address) or read_thumbnail(store, address),
    )
    held_out_names = get_names(make_dataset(tmp_path, "val", hold_out=1))
    assert len(held_out_names) == 10
    assert {name[:4] for name in held_out_names} in ({"0000", "0001"}, {"0002", "0003"})
    assert len(read_addresses) == 8


def test_camera_directory_is_not_a_clip(tmp_path):
    for name in ("Huawei/1", "Huawei/2", "Nikon/1", "Nikon/2"):
        write_pair(tmp_path, name, name)
    assert len(make_dataset(tmp_path, "val", hold_out=3)) == 3


@pytest.mark.parametrize(
    ("train_hold_out", "split", "val_hold_out", "message"),
    [
        (2, "train", 2, None),
        (2, "test", 0, None),
        (0, "train", 0, None),
        (2, "train", 3, "holds out different scenes"),
        (0, "train", 2, "holds out different scenes"),
        (2, "test", 2, "holds out different scenes"),
        (2, "train", 0, "contains training images"),
    ],
)
def test_inconsistent_hold_out_is_rejected(root, train_hold_out, split, val_hold_out, message):
    blocks = {
        "train": make_dataset(root, "train", hold_out=train_hold_out),
        "val": make_dataset(root / split, "val", hold_out=val_hold_out),
    }
    if message:
        with pytest.raises(UserError, match=message):
            check_split_overlap(blocks)
    else:
        assert check_split_overlap(blocks) is None


def test_inputs_are_synthesized_from_clean_photos(root, tmp_path):
    run_lmdb_command(root / "train/high", "-o", tmp_path, "--clean")
    assert [path.name for path in tmp_path.glob("train/*")] == ["gt.lmdb"]
    data, converted = (make_dataset(photos, "train", dataroot_lq=None, gt_size=24) for photos in (root, tmp_path))
    items = [data[index] for index in range(60)]
    assert all(torch.equal(item["lq"], converted[index]["lq"]) for index, item in enumerate(items))
    scales = [(item["lq"].mean() / item["gt"].mean()).item() for item in items]
    assert 0.04 < min(scales) < 0.08
    assert 0.35 < max(scales) < 0.55

    def measure_noise(shot):
        pds = {"dark_scale": [0.5, 0.5], "dark_shot": [shot, shot], "dark_read": [1e-9, 1e-9]}
        item = make_dataset(root, "val", dataroot_lq=None, hold_out=1, pds=pds)[0]
        return (item["lq"] - item["gt"] / 2).std()

    assert measure_noise(1.6e-4) / measure_noise(4e-5) == pytest.approx(2, rel=0.15)


def test_run_with_clean_photos_hold_out_and_unpaired_test_set(root, run_pipeline, opt):
    for block in opt["datasets"].values():
        block.update(dataroot_lq=None, dataroot_gt=str(root), hold_out=1)
    opt["val"]["save_img"] = True
    with pytest.raises(UserError, match="holds out different scenes"):
        run_pipeline(opt, "--force_yml", "datasets:train:hold_out=0")
    assert len(get_logged_values(run_pipeline(opt), "l_pix")) == 4
    saved = {path.stem.partition("_")[0] for path in Path("experiments/run/visualization").rglob("*.png")}
    assert saved == get_names(make_dataset(root, "val", hold_out=1))

    opt["datasets"] = {
        "test": {"name": "toy", "type": "PDSPairedDataset", "dataroot_lq": str(root), "dataroot_gt": None}
    }
    opt["path"], opt["val"] = {"pretrain_network_g": "experiments/run/models/net_g_latest.pth"}, {}
    run_pipeline(opt, runner="test")
    assert {path.stem for path in Path("results").rglob("*.png")} == {"again", "new", "twice"}
