import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adllie_arch.errors import UserError
from adllie_model.data.convert import write_databases
from adllie_model.data.dataset import PairedDataset, PDSPairedDataset
from adllie_model.data.options import DatasetOptions
from adllie_model.data.pairing import find_pairs
from adllie_model.data.storage import make_lmdb_key
from adllie_model.image_io.images import write_image
from adllie_model.pds import AttackParameters
from tests.conftest import get_dataroots, write_pairs
from tests.data.helpers import are_samples_equal

UNUSUAL_FILE_NAMES = ["a.1.png", "night shot.PNG", "夜/é.png", "100%.bmp"]


def make_dataset(directory, **options):
    return PDSPairedDataset({**get_dataroots(directory), "gt_size": 16, "use_hflip": True, "use_rot": True, **options})


def convert_to_lmdb(directory, output):
    write_databases(find_pairs(directory / "low", directory / "high"), output, threads=2)
    return {"dataroot_lq": str(output / "lq.lmdb"), "dataroot_gt": str(output / "gt.lmdb")}


@given(sample_index=st.integers(0, 10**9))
def test_sample_is_deterministic_in_seed_and_index_and_aligned(pairs, sample_index):
    sample = make_dataset(pairs, seed=3)[sample_index]
    assert are_samples_equal(sample, pickle.loads(pickle.dumps(make_dataset(pairs, seed=3, cache_mb=0)))[sample_index])
    assert not are_samples_equal(sample, make_dataset(pairs, seed=4)[sample_index])
    assert sample["lq"].shape == (3, 16, 16)
    torch.testing.assert_close(4 * sample["lq"], sample["gt"])


def test_frozen_options_give_the_same_samples_as_opt(pairs):
    options = DatasetOptions(**get_dataroots(pairs), gt_size=16, use_hflip=True, use_rot=True)
    assert are_samples_equal(PairedDataset(options)[7], make_dataset(pairs)[7])


def test_each_epoch_visits_every_pair_with_new_order_and_crops(pairs):
    dataset = make_dataset(pairs)
    samples = [dataset[sample_index] for sample_index in range(18)]
    epochs = [tuple(sample["name"] for sample in samples[start : start + 6]) for start in (0, 6, 12)]
    assert all(sorted(epoch) == list("012345") for epoch in epochs)
    assert len(set(epochs)) == 3
    assert len({sample["lq"].numpy().tobytes() for sample in samples}) == 18


@pytest.mark.parametrize(("flips", "count"), [({}, 1), ({"use_hflip": True, "use_vflip": True}, 4), (None, 8)])
def test_flips_give_expected_orientation_count(tmp_path, flips, count):
    options = {} if flips is None else {"use_hflip": False, "use_rot": False, **flips}
    dataset = make_dataset(write_pairs(tmp_path, ["a.png"], (16, 16)), **options)
    assert len({dataset[sample_index]["gt"].numpy().tobytes() for sample_index in range(100)}) == count


def test_image_smaller_than_crop_is_padded_by_reflection(tmp_path):
    sample = make_dataset(write_pairs(tmp_path, ["a.png"], (10, 16)), use_hflip=False, use_rot=False)[0]
    assert torch.equal(sample["gt"][:, 10:], sample["gt"][:, 4:10].flip(1))


def test_cache_respects_size_limit(pairs):
    dataset = make_dataset(pairs, cache_mb=2.5 * 2 * 40 * 48 * 3 / 2**20)
    assert len(list(dataset)) == 6
    assert len(dataset.sources[0].cache.decoded_pairs) == 2


def test_input_attack_matches_the_on_device_attack(pairs):
    clean, noisy = make_dataset(pairs)[0], make_dataset(pairs, input_attack=1)[0]
    assert torch.equal(noisy["lq"], AttackParameters(clean["draws"][None]).attack_input(clean["lq"][None], 1.0)[0])
    assert not torch.equal(noisy["lq"], clean["lq"])
    torch.testing.assert_close(noisy["lq"] * 255, (noisy["lq"] * 255).round())
    assert are_samples_equal(make_dataset(pairs, input_attack=1, attack_on_device=True)[0], clean)


def test_16_bit_depth_is_preserved(tmp_path):
    for side in ("low", "high"):
        write_image(tmp_path / side / "a.tif", np.full((16, 16, 3), 100, np.uint16))
    sample = make_dataset(tmp_path, **convert_to_lmdb(tmp_path, tmp_path))[0]
    assert sample["lq"].unique().item() == pytest.approx(100 / 65535)
    assert AttackParameters(sample["draws"][None]).levels.item() == 65535


def test_pairing_ignores_hidden_files_case_suffix_and_unicode_form(tmp_path):
    write_pairs(tmp_path, ["Café.png", "b.png"])
    renamed = tmp_path / "high" / unicodedata.normalize("NFD", "café.BMP")
    Image.open(tmp_path / "high/Café.png").save(renamed)
    (tmp_path / "high/Café.png").unlink()
    for ignored_name in ("Thumbs.db", "._b.png", "__MACOSX/b.png", ".ipynb_checkpoints/b.png"):
        (tmp_path / "low" / ignored_name).parent.mkdir(exist_ok=True)
        (tmp_path / "low" / ignored_name).write_text("not an image")
    (tmp_path / "low/loop").symlink_to(tmp_path / "low")
    samples = list(make_dataset(tmp_path, phase="val"))
    assert [sample["name"] for sample in samples] == ["b", "Café"]
    torch.testing.assert_close(4 * samples[1]["lq"], samples[1]["gt"])


def test_template_meta_info_and_scale_match_basicsr(tmp_path):
    for name in "ab":
        low = np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype=np.uint8)
        write_image(tmp_path / f"low/{name}x2.png", low)
        write_image(tmp_path / f"high/{name}.png", low.repeat(2, 0).repeat(2, 1))
    (tmp_path / "list.txt").write_text("b.png (40,48,3)\n")
    (sample,) = make_dataset(tmp_path, scale=2, filename_tmpl="{}x2", meta_info_file=str(tmp_path / "list.txt"))
    assert sample["name"] == "bx2"
    assert torch.equal(sample["gt"][:, ::2, ::2], sample["lq"])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: shutil.rmtree(root / "low"), "there is no directory"),
        (lambda root: [path.unlink() for path in (root / "low").iterdir()], "holds no images"),
        (lambda root: (root / "high/b.png").unlink(), "b.png in .*low has no partner"),
        (lambda root: (root / "low/b.png").unlink(), "b.png in .*high has no partner"),
        (lambda root: shutil.copy(root / "low/a.png", root / "low/A.jpg"), "has both"),
        (lambda root: (root / "low/b.png").write_bytes((root / "low/b.png").read_bytes()[:200]), "b.png is damaged"),
        (lambda root: (root / "low/b.png").write_bytes(b""), "b.png is damaged"),
        (lambda root: write_image(root / "low/b.png", np.zeros((9, 9, 3), np.uint8)), "b.png is 9x9"),
    ],
)
def test_invalid_pair_is_reported_and_writes_no_database(tmp_path, corrupt, message):
    corrupt(write_pairs(tmp_path, ["a.png", "b.png"]))
    with pytest.raises(UserError, match=message):
        make_dataset(tmp_path)
    with pytest.raises(UserError, match=message):
        convert_to_lmdb(tmp_path, tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_database_matches_source_in_adllie_and_basicsr(tmp_path):
    from basicsr.data.paired_image_dataset import PairedImageDataset

    databases = convert_to_lmdb(write_pairs(tmp_path, UNUSUAL_FILE_NAMES), tmp_path / "ours")
    expected = list(make_dataset(tmp_path, phase="val"))
    for sample, expected_sample in zip(make_dataset(tmp_path, phase="val", **databases), expected, strict=True):
        assert are_samples_equal(sample, expected_sample)
        assert sample["name"] == expected_sample["name"]
    stock = PairedImageDataset(
        {**convert_to_lmdb(tmp_path, tmp_path / "stock"), "io_backend": {"type": "lmdb"}, "phase": "val", "scale": 1}
    )
    by_key = {stock[index]["lq_path"]: stock[index] for index in range(len(stock))}
    assert all(torch.equal(by_key[make_lmdb_key(sample["name"])]["gt"], sample["gt"]) for sample in expected)


def test_existing_and_truncated_databases_are_reported(tmp_path, pairs):
    databases = convert_to_lmdb(pairs, tmp_path)
    with pytest.raises(UserError, match="--overwrite"):
        convert_to_lmdb(pairs, tmp_path)
    with (tmp_path / "lq.lmdb/data.mdb").open("r+b") as file:
        file.truncate(16384)
    with pytest.raises(UserError, match="truncated"):
        make_dataset(tmp_path, **databases)


def test_batching_uncropped_images_requires_equal_sizes(tmp_path):
    write_pairs(write_pairs(tmp_path, ["a.png"], (8, 8)), ["b.png"], (8, 9))
    assert {sample["lq"].shape[-1] for sample in make_dataset(tmp_path, gt_size=None)} == {8, 9}
    with pytest.raises(UserError, match="gt_size"):
        make_dataset(tmp_path, gt_size=None, batch_size_per_gpu=2)
