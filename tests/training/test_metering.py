import numpy as np
import pytest
import torch

from adllie_arch import RetinexFormer, load_network
from adllie_arch.defence.predictor import CellPredictor, noise_to_unit
from adllie_arch.errors import UserError
from adllie_arch.exposure import Meter, apply_gain, compute_exposure_loss
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.pds import PDS, AttackParameters
from adllie_model.plugin.builders import build_training_config
from adllie_model.runtime.acceleration import Tuning
from adllie_model.runtime.compilation import CompiledModule
from adllie_model.training.step import TrainingStep
from tests.conftest import TINY_RETINEXFORMER, get_logged_values, load_checkpoint
from tests.training.test_step import CPU, build_seeded_objective, flatten_gradients, make_batch


@pytest.fixture
def metered_opt(opt):
    opt["network_g"].update(meter=True, predictor="cells")
    opt["datasets"]["train"].update(frames=True, attack_on_device=True)
    opt["train"]["mixing_augs"] = {"mixup": True, "darken": 0.3, "relight": 0.3, "shuffle_colours": 0.5}
    return opt


def test_frames_cover_full_pair_and_leave_crops_unchanged(opt):
    plain, framed = (PDSPairedDataset(opt["datasets"]["train"] | {"frames": frames}) for frames in (False, True))
    full_pairs = {item["name"]: item for item in PDSPairedDataset(opt["datasets"]["train"] | {"phase": "val"})}
    for before, item in zip(plain, framed, strict=True):
        assert all(torch.equal(before[key], item[key]) for key in ("lq", "gt", "draws"))
        for key in ("lq", "gt"):
            assert item[f"{key}_frame"].mean() == pytest.approx(full_pairs[item["name"]][key].mean().item(), rel=0.01)


def test_synthetic_darkening_is_equal_for_crop_and_frame(opt):
    for item in PDSPairedDataset(opt["datasets"]["train"] | {"frames": True, "dataroot_lq": None}):
        crop, frame = (item[f"lq{suffix}"].mean() / item[f"gt{suffix}"].mean() for suffix in ("", "_frame"))
        assert frame == pytest.approx(crop.item(), rel=0.2)


def test_darken_replaces_inputs_with_quantized_darkened_references(opt):
    plain = make_batch(opt, size=200)
    opt["train"]["mixing_augs"] = {"darken": 0.4}
    batch = make_batch(opt, size=200)
    changed = (batch["lq"] != plain["lq"]).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.4, abs=0.1)
    assert torch.equal(batch["gt"], plain["gt"])
    torch.testing.assert_close(255 * batch["lq"], (255 * batch["lq"]).round())
    for low, high in zip(batch["lq"][changed], batch["gt"][changed], strict=True):
        assert (low.flatten()[high.flatten().argsort()].diff() >= 0).all()
        assert 0.02 < low.mean() / high.mean() < 0.7


def test_augmentations_apply_equally_to_frame_and_crop(metered_opt):
    """Without cropping, the means of the crops and of the frames must agree."""
    metered_opt["datasets"]["train"].update(gt_size=None, use_hflip=False, use_rot=False)
    batch = make_batch(metered_opt, size=40)
    for key in ("lq", "gt"):
        torch.testing.assert_close(batch[f"{key}_frame"].mean((2, 3)), batch[key].mean((2, 3)), atol=0.01, rtol=0)


def test_network_receives_reference_exposure_and_meter_trains_independently(metered_opt):
    metered_opt["datasets"]["train"]["input_attack"] = 0
    metered_opt["train"]["mixing_augs"] = {}

    def compute_meter_gradient(pixel_weight):
        metered_opt["train"]["pixel_opt"]["loss_weight"] = pixel_weight
        objective, batch, captured = build_seeded_objective(metered_opt), make_batch(metered_opt), []
        network = objective.network
        network.body.register_forward_pre_hook(lambda module, inputs: captured.extend(inputs))
        network.hints = network.side_targets = lambda image, reference: captured.append(image) or {}
        batch["gt_frame"] = apply_gain(batch["lq_frame"], log_gains := torch.tensor([1.0, 2.0]))
        TrainingStep(objective, build_training_config(metered_opt), Tuning(), CPU)(batch, 0)
        torch.testing.assert_close(captured, [apply_gain(batch["lq"], log_gains)] * 3)
        return flatten_gradients(network.defence.meter)

    metered_opt["train"]["grad_clip"] = 1e-4
    assert torch.equal(compute_meter_gradient(1), compute_meter_gradient(100))
    assert compute_meter_gradient(1).norm() > 1e-3


def test_meter_learns_to_brighten_only_dark_frames():
    meter = Meter()
    optimizer = torch.optim.Adam(meter.parameters(), 1e-2)
    for _ in range(150):
        reference = torch.rand(8, 3, 8, 8) ** 0.6
        dark = apply_gain(reference, -2 - 2 * torch.rand(8))
        optimizer.zero_grad()
        compute_exposure_loss(meter, dark, reference, torch.rand(8, 1, 1, 1))[1].backward()
        optimizer.step()
    assert meter.predict_mean(dark).mean().item() == pytest.approx(1 / 1.6, abs=0.02)
    assert meter(reference)[:, 0].max() < 0.1


def test_cell_predictor_learns_shot_noise_in_dark_images():
    predictor, pds, rng = CellPredictor(), PDS(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(predictor.parameters(), 3e-3)

    def compute_errors(count):
        draws = AttackParameters(torch.stack([pds.sample_parameters(rng) for _ in range(count)]))
        clean = torch.nn.functional.interpolate(torch.rand(count, 3, 2, 2), 16, mode="bilinear")
        expected = noise_to_unit(draws.dark.noise)
        return (predictor(draws.darken_image(clean)) - expected).square().mean(0) / expected.var(0)

    for _ in range(200):
        optimizer.zero_grad()
        compute_errors(16).sum().backward()
        optimizer.step()
    assert 1 - compute_errors(300)[0] > 0.5  # explained variance: 0 for a constant estimate


@pytest.mark.slow
def test_metered_objective_compiles_as_one_graph(metered_opt):
    objective, batch = build_seeded_objective(metered_opt), make_batch(metered_opt)
    torch._dynamo.reset()
    compiled = CompiledModule(objective, objective.network, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(batch), objective(batch))


def test_metered_objective_keeps_float32_and_needs_no_host_sync(metered_opt):
    objective, batch = build_seeded_objective(metered_opt), make_batch(metered_opt)
    expected = objective(batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(objective(batch)[1]["l_exposure"], expected[1]["l_exposure"])
    objective.to("meta")({key: value.to("meta") for key, value in batch.items()})[0].backward()
    assert flatten_gradients(objective).is_meta


def test_metered_run_enables_frames_and_accepts_plain_weights_only_for_training(opt, run_pipeline, tmp_path):
    torch.save(RetinexFormer(**TINY_RETINEXFORMER).state_dict(), tmp_path / "plain.pth")
    opt["network_g"]["meter"], opt["path"]["pretrain_network_g"] = True, "plain.pth"
    lines = run_pipeline(opt)
    assert any("frames: True" in line for line in lines)
    assert len(get_logged_values(lines, "l_exposure")) == 4
    assert load_checkpoint()["params"]["defence.meter.judge.2.bias"].any()
    with pytest.raises(UserError, match="has no meter"):
        run_pipeline(opt, runner="test")


def test_quoted_no_is_stored_as_false(opt, run_pipeline):
    opt["network_g"]["meter"] = "no"
    assert any("frames: False" in line for line in run_pipeline(opt))
    assert not load_network("experiments/run/models/net_g_latest.pth").meters_exposure
