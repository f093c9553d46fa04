"""Each supported data set, as a minimal directory tree with its exact layout."""

import shutil

import numpy as np
import pytest
import torch

from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.data.pairing import find_pairs
from adllie_model.image_io.images import to_array, write_image
from tests.data.helpers import make_scene_image, run_lmdb_command

CLIPS = {"train": ["0001/0001", "0001/0002", "0002/0001"], "test": ["0256/0001", "0256/0002"]}
SEQUENCES = {
    "train": ["GOPR0372_07_00/000047", "GOPR0372_07_00/000048", "GOPR0374_11_00/000047"],
    "test": ["GOPR0384_11_00/000001", "GOPR0854_11_00/000001"],
}
FLAT = {split: [name.replace("/", "-") for name in names] for split, names in SEQUENCES.items()}
NUMBERS = {"train": ["2", "5", "10"], "test": ["1", "111"]}
PADDED = {"train": ["00001", "00002", "00689"], "test": ["00690", "00789"]}
CAMERAS = {"train": ["Huawei/1", "Huawei/2", "Nikon/1"], "test": ["Huawei/1", "Nikon/1"]}
SCENES = {
    "train": ["00001/00001_00_0.04s", "00001/00001_01_0.1s", "20005/20005_00_0.1s"],
    "test": ["10003/10003_00_0.04s", "10003/10003_00_0.1s"],
}
CAPITALIZED_SPLITS = "Train", "Test"
LOWERCASE_SPLITS = "train", "test"

# Image names, split directories, path template, and roles: input, reference, then any that must be ignored.
LAYOUTS = {
    "LOL-v1": (NUMBERS, ("our485", "eval15"), "LOLdataset/{split}/{role}/{name}.png", "low high"),
    "LOL-v1 repack": (NUMBERS, CAPITALIZED_SPLITS, "{split}/{role}/{name}.png", "input target"),
    "LOL-v2": (PADDED, CAPITALIZED_SPLITS, "Real_captured/{split}/{role}/{prefix}{name}.png", "Low Normal"),
    "LOL-v2 repack": (PADDED, CAPITALIZED_SPLITS, "Synthetic/{split}/{role}/r{name}t.png", "Low Normal"),
    "LOL-Blur": (
        CLIPS,
        LOWERCASE_SPLITS,
        "{split}/{role}/{name}.png",
        "low_blur_noise high_sharp_scaled low_blur low_sharp high_sharp_original",
    ),
    "GoPro": (SEQUENCES, LOWERCASE_SPLITS, "{split}/{directory}/{role}/{stem}.png", "blur sharp blur_gamma"),
    "GoPro repack": (FLAT, ("train", "test/GoPro"), "{split}/{role}/{name}.png", "input target"),
    "SID": (SCENES, LOWERCASE_SPLITS, "sid_processed/{role}/{name}.npy", "short_sid2 long_sid2"),
    "LSRW": (CAMERAS, ("Training data", "Eval"), "{split}/{directory}/{role}/{stem}.jpg", "low high"),
    "roles above splits": (NUMBERS, LOWERCASE_SPLITS, "{role}/{split}/{name}.png", "LQ GT"),
}


def write_layout(root, layout):
    """Write a data set, and return the (low, high) arrays of each split."""
    names, directories, pattern, roles = LAYOUTS[layout]
    expected = {"train": [], "test": []}
    for split, directory in zip(expected, directories, strict=True):
        for name in names[split]:
            clip, _, stem = name.rpartition("/")
            high = make_scene_image(clip if layout == "SID" else split + name)
            low = high[::-1] if "GoPro" in layout else high // 4 + len(expected[split])
            expected[split].append((low, high))
            for role, image in zip(roles.split(), [low, high, *[255 - high] * 3], strict=False):
                file_name = f"{clip}/{clip}_00_10s" if role == "long_sid2" else name
                path = root / pattern.format(
                    split=directory, role=role, name=file_name, directory=clip, stem=stem, prefix=role.lower()
                )
                path.parent.mkdir(parents=True, exist_ok=True)
                np.save(path, image[..., ::-1].astype(np.float32)) if layout == "SID" else write_image(path, image)
                (path.parent / "._ignored.png").touch()
    return expected


def load_samples(low, high, phase, **options):
    low, high = (root and str(root) for root in (low, high))
    return list(PDSPairedDataset({"dataroot_lq": low, "dataroot_gt": high, "phase": phase, **options}))


def assert_contains_pairs(items, expected, tolerance):
    assert len(items) == len(expected)
    for pair in expected:
        errors = [
            [
                np.abs(to_array(item[key]) - image.astype(int)).mean()
                for key, image in zip(("lq", "gt"), pair, strict=True)
            ]
            for item in items
        ]
        assert min(map(max, errors)) <= tolerance


@pytest.mark.parametrize("layout", LAYOUTS)
def test_root_and_its_databases_give_the_split_of_each_phase(tmp_path, capsys, layout):
    root, out = tmp_path / "set", tmp_path / "out"
    expected = write_layout(root, layout)
    run_lmdb_command(root, "-o", out)
    write_image(out / "preview.png", make_scene_image("ignored"))
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()[:2]] == [["3", "pairs"], ["2", "pairs"]]
    for phase, split in (("train", "train"), ("val", "test"), ("test", "test")):
        source_samples = load_samples(root, root, phase)
        assert_contains_pairs(source_samples, expected[split], 4 if layout == "LSRW" else 0)
        for roots in ((out / split / "lq.lmdb", out / split / "gt.lmdb"), (out, out)):
            for source_sample, database_sample in zip(source_samples, load_samples(*roots, phase), strict=True):
                assert source_sample["name"] == database_sample["name"]
                assert torch.equal(source_sample["lq"], database_sample["lq"])
                assert torch.equal(source_sample["gt"], database_sample["gt"])


@pytest.mark.parametrize(
    ("layout", "low", "high"),
    [
        ("LOL-v1", "LOLdataset/eval15/low", "LOLdataset/eval15/high"),
        ("LOL-v2", "Real_captured/Test/Low", "Real_captured/Test/Normal"),
        ("LOL-Blur", "test/low_blur_noise", "test/high_sharp_scaled"),
        ("GoPro", "test", "test"),
        ("GoPro repack", "test/GoPro/input", "test/GoPro/target"),
        ("SID", "sid_processed/short_sid2", "sid_processed/long_sid2"),
        ("LSRW", "Eval", "Eval"),
    ],
)
def test_role_directories_are_valid_roots_and_pair_with_outputs(tmp_path, layout, low, high):
    root, outputs = tmp_path / "set", tmp_path / "outputs"
    expected = write_layout(root, layout)["test"]
    items = load_samples(root / low, root / high, "test")
    assert_contains_pairs(items, expected, 4 if layout == "LSRW" else 0)
    for item in items:
        write_image(outputs / f"{item['name']}.png", to_array(item["gt"]))
    run_lmdb_command(root, "-o", tmp_path / "out")
    for references in (root, root / high, tmp_path / "out/test/gt.lmdb"):
        images = find_pairs(outputs, references)
        assert len(images.pairs) == 2
        assert all(np.array_equal(*images.load(pair)) for pair in images.pairs)


def test_sid_splits_stay_separate_in_role_directories_and_databases(tmp_path):
    write_layout(tmp_path, "SID")
    roots = tmp_path / "sid_processed/short_sid2", tmp_path / "sid_processed/long_sid2"
    run_lmdb_command(*roots, "-o", tmp_path / "all")
    for low, high in (roots, (tmp_path / "all/lq.lmdb", tmp_path / "all/gt.lmdb")):
        for split, names in SCENES.items():
            assert sorted(item["name"] for item in load_samples(low, high, split)) == names


def test_multiple_datasets_convert_separately_and_are_rejected_for_training(tmp_path):
    root = tmp_path / "LOL-v2"
    write_layout(root, "LOL-v2"), write_layout(root, "LOL-v2 repack")
    run_lmdb_command(root, "-o", tmp_path / "out")
    for directory, first in (("Real_captured", "low00690"), ("Synthetic", "r00690t")):
        assert load_samples(*[tmp_path / "out" / directory] * 2, "test")[0]["name"] == first
    with pytest.raises(UserError, match="several data sets, Real_captured, Synthetic"):
        load_samples(root, root, "train")


def test_conversion_in_place_and_from_existing_databases(tmp_path):
    expected = write_layout(root := tmp_path / "set", "LOL-Blur")["train"]
    run_lmdb_command(root, "-o", root)
    assert_contains_pairs(load_samples(root, root, "train"), expected, 0)
    for directory in root.glob("*/*_*"):
        shutil.rmtree(directory)
    run_lmdb_command(root, "-o", root, "--tiled", "--overwrite")
    assert (root / "train/lq.lmdb/tiles.bin").is_file()
    assert_contains_pairs(load_samples(root, root, "train"), expected, 0)


def test_cameras_are_counted_and_other_benchmarks_excluded(tmp_path, capsys):
    write_layout(tmp_path / "LSRW", "LSRW")
    run_lmdb_command(tmp_path / "LSRW", "-o", tmp_path / "out")
    assert "3 pairs (Huawei 2, Nikon 1)" in capsys.readouterr().out
    write_layout(root := tmp_path / "GoPro", "GoPro repack")
    shutil.copytree(root / "test/GoPro", root / "test/HIDE")
    assert [item["name"] for item in load_samples(root, root, "test")] == FLAT["test"]


def test_dataset_without_references_returns_only_inputs(tmp_path):
    write_image(tmp_path / "set/RealBlur/075_blur_9.png", make_scene_image("a", (17, 21)))
    write_image(tmp_path / "set/sony/deeper/0031_0043.png", make_scene_image("b"))
    run_lmdb_command(tmp_path / "set", "-o", tmp_path / "out")
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("out/*/*")] == ["out/test/lq.lmdb"]
    for root in ("set", "out", "out/test/lq.lmdb"):
        first, second = load_samples(tmp_path / root, None, "test")
        assert np.array_equal(to_array(first["lq"]), make_scene_image("a", (17, 21)))
        assert second["name"] == "sony/deeper/0031_0043"
        assert not {"gt", "gt_path"} & first.keys()
    with pytest.raises(UserError, match="dataroot_gt is empty"):
        load_samples(tmp_path / "set", None, "train")


@pytest.mark.parametrize(
    ("layout", "removed", "message"),
    [
        ("LOL-v1", "LOLdataset/eval15/high", "eval15/low/1.png has no directory of references"),
        ("LOL-Blur", "test/low_blur_noise", "has no directory of inputs"),
        ("GoPro", "test/GOPR0384_11_00/sharp", "GOPR0384_11_00/blur/000001.png in .* has no partner"),
        ("LOL-v2", "Real_captured/Test/Low/low00690.png", "normal00690.png in .* has no partner"),
        ("SID", "sid_processed/long_sid2/10003", "10003_00_0.04s.npy"),
    ],
)
def test_missing_file_or_directory_is_reported(tmp_path, layout, removed, message):
    write_layout(root := tmp_path / "set", layout)
    (root / removed).rename(tmp_path / "removed")
    with pytest.raises(UserError, match=message):
        load_samples(root, root, "test")
    with pytest.raises(SystemExit, match=message):
        run_lmdb_command(root, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_clean_photo_splits_stay_separate(tmp_path):
    for name in ("Train/a", "Train/b", "test/c"):
        write_image(tmp_path / f"{name}.png", make_scene_image(name))
    assert [len(load_samples(None, tmp_path, phase)) for phase in ("train", "val")] == [2, 1]


@pytest.mark.parametrize("split", ["train", ""])
def test_unknown_role_names_are_rejected(tmp_path, split):
    for role in "AB":
        write_image(tmp_path / "set" / split / role / "1.png", make_scene_image(role))
    with pytest.raises(UserError, match="pass those two directories"):
        load_samples(tmp_path / "set", tmp_path / "set", "train")
    with pytest.raises(SystemExit, match="pass those two directories"):
        run_lmdb_command(tmp_path / "set", "-o", tmp_path / "out")
