"""Several weighted sources in one training set."""

import collections
import pickle
import shutil

import pytest
import torch

from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset, check_split_overlap
from adllie_model.data.storage import DirectoryStore
from tests.conftest import get_dataroots, load_checkpoint, write_pairs


@pytest.fixture
def sources(tmp_path):
    """A paired, another paired and a clean source, of four different scenes each."""
    write_pairs(tmp_path / "all", [f"{name}_/{index}.png" for name in "abc" for index in range(4)])
    for name in "abc":
        for side in ("low", "high"):
            shutil.copytree(tmp_path / "all" / side / f"{name}_", tmp_path / name / side)
    return {
        "a": get_dataroots(tmp_path / "a"),
        "b": get_dataroots(tmp_path / "b") | {"weight": 3},
        "c": {"dataroot_gt": str(tmp_path / "c" / "high"), "weight": 4},
    }


def make_dataset(sources, **options):
    return PDSPairedDataset({"sources": sources, "gt_size": 8, "use_hflip": True, **options})


def get_source_name(sample):
    return sample["gt_path"].split("/")[-3]


def assert_equal_samples(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        assert first.keys() == second.keys()
        assert all(torch.equal(v, second[k]) if torch.is_tensor(v) else v == second[k] for k, v in first.items())


def test_sources_are_sampled_by_weight(sources):
    dataset = make_dataset(sources | {"unused": sources["a"] | {"weight": 0}, "removed": None})
    samples = [dataset[index] for index in range(400)]
    fractions = {name: count / 400 for name, count in collections.Counter(map(get_source_name, samples)).items()}
    assert fractions == pytest.approx({"a": 1 / 8, "b": 3 / 8, "c": 4 / 8}, abs=0.05)
    assert len({sample["gt_path"] for sample in samples}) == 12
    assert all(sample["lq"].mean() < 0.6 * sample["gt"].mean() for sample in samples)  # clean photos are darkened


@pytest.mark.parametrize("match_exposure", [False, True])
def test_sample_depends_only_on_seed_and_index(sources, match_exposure):
    dataset, indices = make_dataset(sources, match_exposure=match_exposure), [10**9, 7, 0, 31, 7, 12]
    expected = [dataset[index] for index in indices]
    other = pickle.loads(pickle.dumps(make_dataset(sources, match_exposure=match_exposure, cache_mb=0)))
    assert_equal_samples([other[index] for index in reversed(indices)], expected[::-1])
    assert_equal_samples(other.load_samples(indices), expected)
    assert not torch.equal(make_dataset(sources, seed=1)[7]["draws"], expected[1]["draws"])


def test_single_source_equals_a_plain_block(sources):
    plain = PDSPairedDataset({**sources["a"], "gt_size": 8, "use_hflip": True})
    assert_equal_samples(make_dataset({"a": sources["a"]}), plain)


@pytest.mark.parametrize("resample_clean", [False, True])
def test_resample_clean_controls_whether_crops_keep_their_pixels(sources, resample_clean):
    dataset = make_dataset(
        {"c": sources["c"]}, match_exposure=True, attack_on_device=True, resample_clean=resample_clean
    )
    levels = torch.stack([255 * sample["gt"] for sample in dataset]).round()
    assert bool((levels % 4).any()) == resample_clean  # the references have only multiples of 4


def test_load_samples_decodes_each_image_once(sources, monkeypatch):
    dataset, counts = make_dataset(sources, cache_mb=0), collections.Counter()
    read_bytes = DirectoryStore.read_bytes

    def count_read(store, address):
        counts[store.root / address] += 1
        return read_bytes(store, address)

    monkeypatch.setattr(DirectoryStore, "read_bytes", count_read)
    dataset.load_samples(range(60))
    assert set(counts.values()) == {1}


def test_each_source_has_its_own_hold_out(sources):
    sources["a"]["hold_out"], sources["c"]["hold_out"] = 1, 2
    datasets = {"train": make_dataset(sources)}
    for name in "ac":
        datasets[f"val_{name}"] = PDSPairedDataset({"dataroot_lq": None, **sources[name], "phase": "val"})
    check_split_overlap(datasets)
    trained = {sample["gt_path"] for sample in datasets["train"].load_samples(range(200))}
    held_out = {sample["gt_path"] for name in ("val_a", "val_c") for sample in datasets[name]}
    assert (len(trained), len(held_out), len(trained | held_out)) == (9, 3, 12)
    datasets["val_b"] = PDSPairedDataset({**sources["b"], "hold_out": 3, "phase": "val"})
    with pytest.raises(UserError, match="val_b holds out different scenes"):
        check_split_overlap(datasets)


@pytest.mark.parametrize(
    ("source_changes", "block_changes", "message"),
    [
        ({"wieght": 1}, {}, r"sources\.a\.wieght is not a known key: did you mean 'weight'"),
        ({"weight": -1}, {}, r"sources\.a\.weight cannot be -1"),
        ({"weight": 0}, {}, "no source with a weight above 0"),
        ({"dataroot_lq": None}, {"scale": 2}, r"sources\.a: scale must be 1"),
        ({}, {"hold_out": 1}, "hold_out applies to the block's own roots"),
        ({}, {"phase": "val"}, "sources is for datasets.train"),
    ],
)
def test_invalid_sources_are_rejected(sources, source_changes, block_changes, message):
    with pytest.raises(UserError, match=message):
        make_dataset({"a": sources["a"] | source_changes}, **block_changes)


@pytest.fixture
def mixed_opt(opt, sources):
    sources["a"]["hold_out"] = 1
    for key in ("dataroot_lq", "dataroot_gt"):
        del opt["datasets"]["train"][key]
    opt["datasets"]["train"]["sources"] = sources
    opt["datasets"]["val"].update(sources["a"])
    return opt


def test_resumed_run_equals_uninterrupted_run(mixed_opt, run_pipeline):
    mixed_opt["logger"]["save_checkpoint_freq"] = 2
    run_pipeline(mixed_opt)
    expected = load_checkpoint()
    assert len(expected["adllie"]["training_data"]) == 3
    mixed_opt["path"]["resume_state"] = "experiments/run/training_states/2.state"
    assert any("iter: 2" in line for line in run_pipeline(mixed_opt) if "Resuming" in line)
    torch.testing.assert_close(load_checkpoint()["params"], expected["params"], rtol=0, atol=0)


def test_held_out_reference_in_another_source_is_rejected(mixed_opt, run_pipeline, tmp_path):
    shutil.copytree(tmp_path / "a" / "high", tmp_path / "c" / "high" / "copies")
    with pytest.raises((UserError, SystemExit), match="val contains training images"):
        run_pipeline(mixed_opt)
