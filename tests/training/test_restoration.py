"""Training at the input's exposure: matched targets, clean photos, and the objective of options/train_default.yml."""

import cv2
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from adllie_arch import NightUNetPlus, load_network
from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.data.targets import match_exposure, sample_photo_crop
from adllie_model.losses import DistillationLoss, NoiseConsistencyLoss, RelativeLoss
from adllie_model.pds import AttackParameters
from adllie_model.training.batch import BatchPlanner
from adllie_model.training.objective import LossTerm, Objective
from tests.conftest import get_dataroots

PDS_OPTIONS = {"scene": {"illumination": 0.8}, "output": {"correlated_noise": 0.6, "tone_curve": 0.4, "jpeg": 0.6}}


def make_photo(seed, size=(40, 56)):
    coarse = np.random.default_rng(seed).integers(60, 240, (6, 8, 3), np.uint8)
    return cv2.resize(coarse, size[::-1])


@pytest.fixture
def options(tmp_path):
    photos = {
        "low": [make_photo(seed) // 8 for seed in range(3)],
        "high": [make_photo(seed) for seed in range(3)],
        "clean": [make_photo(3, (90, 70)), make_photo(4, (9, 12)), 257 * make_photo(5).astype(np.uint16)],
    }
    for name, images in photos.items():
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            cv2.imwrite(str(tmp_path / name / f"{index}.png"), image)
    roots = {**get_dataroots(tmp_path), "sources": {"clean": {"dataroot_gt": str(tmp_path / "clean")}}}
    return {**roots, "gt_size": 24, "match_exposure": True, "input_attack": 0.5, "pds": PDS_OPTIONS}


@pytest.fixture
def batch(options):
    dataset = PDSPairedDataset({**options, "attack_on_device": True})
    return BatchPlanner()(default_collate([dataset[index] for index in range(6)]), 1)


@pytest.fixture
def objective():
    torch.manual_seed(0)
    network = NightUNetPlus(widths=(8, 8), blocks=(1, 1), predictor="cells")
    return Objective(network, {"l_pix": LossTerm(RelativeLoss())}, NoiseConsistencyLoss(low=False), None, 0.5)


def test_matched_target_has_input_exposure_without_its_noise():
    high = make_photo(0, (400, 600))
    clean = 30 * (high / 255) ** 1.5 * [1.0, 0.9, 0.7] * np.linspace(0.9, 1.1, 600)[:, None] + 5
    low = np.rint(clean + np.random.default_rng(0).normal(0, 2, clean.shape)).astype(np.uint8)
    assert (match_exposure(low, high) / 257 - clean).std() < 0.2 * (low - clean).std()


def test_matched_target_has_no_halo_beside_a_bright_region():
    high = make_photo(0, (200, 300))
    high[:, 100:] //= 4
    clean = 60 * (high / 255) ** 2 * np.linspace(0.7, 1.3, 200)[:, None, None]
    target = match_exposure(np.rint(257 * clean).astype(np.uint16), high) / 257
    assert np.abs(target - clean)[:, 102:120].mean() < 0.1 * clean[:, 102:120].mean()


def test_photo_crops_range_from_full_to_faint_contrast(monkeypatch):
    monkeypatch.setattr("adllie_model.data.targets._BLUR_PROBABILITY", 0)
    checkers = np.kron(np.indices((40, 40)).sum(0) % 2, np.ones((6, 6)))
    photo = np.repeat(100 + 40 * checkers[..., None], 3, 2).astype(np.uint8)
    crops = np.stack([sample_photo_crop(photo, 48, np.random.default_rng(seed)) for seed in range(100)])
    np.testing.assert_allclose(crops.mean((1, 2, 3)), 120, atol=2)
    faint, full = np.quantile(crops.std((1, 2, 3)), [0.05, 0.9])
    assert faint < 0.4 * photo.std() < 0.9 * photo.std() < full


def test_clean_photos_are_mixed_in_at_their_fraction(options):
    dataset = PDSPairedDataset({**options, "weight": 3, "attack_on_device": True})
    samples = default_collate([dataset[index] for index in range(200)])
    is_synthetic = AttackParameters.from_batch(samples).scene.is_synthetic.flatten()
    assert is_synthetic.float().mean().item() == pytest.approx(0.25, abs=0.07)
    clean_root = options["sources"]["clean"]["dataroot_gt"]
    assert is_synthetic.tolist() == [path.startswith(clean_root) for path in samples["gt_path"]]
    assert samples["gt"][is_synthetic].mean() > 0.5
    torch.testing.assert_close(samples["gt"][~is_synthetic], samples["lq"][~is_synthetic], rtol=0, atol=1.5 / 255)


def test_host_and_device_synthesize_the_same_pairs(options, batch):
    dataset = PDSPairedDataset({**options, "cache_mb": 0})
    on_host = default_collate([dataset[index] for index in range(6)])
    on_device = AttackParameters.from_batch(batch).degrade_pair(batch["lq"], batch["gt"], 0.5)
    torch.testing.assert_close((on_host["lq"], on_host["gt"]), on_device, rtol=0, atol=1e-6)
    assert not torch.equal(on_host["gt"], batch["gt"])


def test_swapped_roots_are_detected_despite_matching(options):
    with pytest.raises(UserError, match="look swapped"):
        PDSPairedDataset({**options, "dataroot_lq": options["dataroot_gt"], "dataroot_gt": options["dataroot_lq"]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gt_size": None}, "gt_size of at least 2"),
        ({"frames": True}, "without a meter"),
        ({"dataroot_gt": None, "sources": None, "phase": "val"}, "needs dataroot_gt"),
        ({"sources": {"clean": {"dataroot_gt": "missing_directory"}}}, "missing_directory"),
    ],
)
def test_invalid_options_are_rejected(options, changes, message):
    with pytest.raises(UserError, match=message):
        PDSPairedDataset(options | changes)


def test_relative_loss_is_similar_at_any_exposure():
    target = torch.full((1, 3, 13, 20), 0.4)
    bright, dark = (RelativeLoss()(1.1 * scale * target, scale * target).item() for scale in (1, 0.2))
    assert dark == pytest.approx(bright, rel=0.1)
    assert RelativeLoss()(target, target) < 0.1 * bright


def test_blotch_weight_penalizes_only_low_frequency_chroma():
    target, tint = torch.full((1, 3, 16, 16), 0.4), torch.tensor([0.02, -0.04, 0.02])[:, None, None]
    stripes = torch.tensor([1, -1]).repeat(8)
    blotch, gray, grain = (
        (RelativeLoss(blotch_weight=3)(target + error, target) / RelativeLoss()(target + error, target)).item()
        for error in (tint, 0.03, tint * stripes)
    )
    assert blotch > 1.3 and (gray, grain) == pytest.approx((1, 1))


def test_distillation_follows_a_frozen_teacher_and_not_the_reference():
    noisy = 0.1 + 0.05 * torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    loss = DistillationLoss("fast").train()
    assert loss(load_network("fast")(noisy), noisy, lq=noisy) < 0.1 * loss(noisy, noisy, lq=noisy)
    assert not loss.teacher.training and not any(parameter.requires_grad for parameter in loss.parameters())


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def test_objective_neither_reads_nor_creates_host_tensors(objective, batch):
    with OperatorRecorder() as recorder, torch.autocast("cpu", torch.bfloat16):
        loss, _ = objective(batch)
    assert "gather" in recorder.names  # the output stage ran
    assert recorder.names.isdisjoint({"_local_scalar_dense", "lift_fresh", "nonzero", "rand", "randn"})
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in objective.parameters())


@pytest.mark.slow
def test_objective_traces_as_one_graph(objective, batch):
    traced = torch.compile(objective, backend="eager", fullgraph=True)
    torch.testing.assert_close(traced(batch), objective(batch))
