"""Each file of options/ablations changes only the term or module that it names."""

import functools

import numpy as np
import pytest
import torch
import yaml

from adllie_arch import load_network
from adllie_arch.errors import UserError
from adllie_model.pds import PDS, apply_attack
from adllie_model.pds.pipeline import apply_srgb_noise
from adllie_model.plugin.builders import build_network, build_objective
from adllie_model.runtime.compilation import CompiledModule
from adllie_model.training.weights import save_checkpoint
from tests.arch.fill import fill_weights, make_dark_batch
from tests.conftest import ROOT
from tests.experiments.small_networks import thin_vgg  # noqa: F401

pytestmark = pytest.mark.usefixtures("thin_vgg")
MODULES = ["no_predictor", "no_gaussian", "no_poisson", "no_gate", "no_sft", "no_pds"]
RECONSTRUCTION = {"l_pix", "l_amplitude", "l_percep"}
OUTPUT_LOSSES = {"l_pix", "l_percep", "l_metric"}
CONSISTENCY = {"l_consist", "l_consist_normal", "l_consist_low"}


def load_options(name):
    path = ROOT / "options" / (name if name.endswith(".yml") else f"ablations/train_FourLLIE_plus_{name}.yml")
    opt = yaml.safe_load(path.read_text())
    opt["network_g"]["nf"] = 4
    return opt


@functools.cache
def create_full_state():
    torch.manual_seed(0)
    network = build_network(load_options("paper"))
    fill_weights(network.defence, 0.5)
    return network.state_dict()


def build_test_objective(opt):
    """Modules that a variant shares with the full network get the same weights."""
    network = build_network(opt)
    assert not network.load_state_dict(create_full_state(), strict=False).missing_keys
    return build_objective(opt, network)


def make_batch():
    rng = torch.Generator().manual_seed(0)
    rows = torch.stack([PDS().sample_parameters(np.random.default_rng(seed)) for seed in range(4)])
    return {"lq": make_dark_batch(4, 16, 16), "gt": torch.rand(4, 3, 16, 16, generator=rng), "draws": rows}


@functools.cache
def compute_losses(name):
    """Also checks that every parameter gets a gradient, which DDP requires."""
    objective = build_test_objective(load_options(name))
    total, log_values = objective(make_batch())
    total.backward()
    assert all(parameter.grad is not None for parameter in objective.parameters() if parameter.requires_grad)
    return {key: value.item() for key, value in log_values.items() if key.startswith("l_") and key != "l_total"}


@pytest.mark.parametrize(
    ("name", "removed", "changed"),
    [
        ("no_predictor", CONSISTENCY, OUTPUT_LOSSES),
        *((name, set(), OUTPUT_LOSSES) for name in MODULES[1:5]),
        ("no_pds", set(), {*CONSISTENCY, "l_metric"}),
        ("no_metric", {"l_metric"}, set()),
        ("no_consist", CONSISTENCY, set()),
        ("no_normal", {"l_consist_normal"}, {"l_consist"}),
        ("no_low", {"l_consist_low"}, {"l_consist"}),
    ],
)
def test_ablation_affects_only_its_loss_terms(name, removed, changed):
    full, ablated = compute_losses("paper"), compute_losses(name)
    assert full.keys() == {*RECONSTRUCTION, *CONSISTENCY, "l_metric"}
    assert ablated.keys() == full.keys() - removed
    assert {key for key in ablated if ablated[key] != full[key]} == changed


@pytest.mark.parametrize("name", ["con_0.3", "con_0.7", "met_0.001", "met_0.05", "met_0.1"])
def test_loss_weight_scales_only_its_term(name):
    scaled, default = (CONSISTENCY, 0.5) if name.startswith("con") else ({"l_metric"}, 0.01)
    expected = {
        key: value * (float(name[4:]) / default if key in scaled else 1)
        for key, value in compute_losses("paper").items()
    }
    assert compute_losses(name) == pytest.approx(expected, rel=1e-5)


def test_shipped_and_control_variants_add_their_loss_terms():
    paper, shipped = compute_losses("paper"), compute_losses("train_FourLLIE_plus.yml")
    assert shipped.keys() - paper.keys() == {"l_consist_dark"}
    assert shipped["l_pix"] != paper["l_pix"]  # some inputs were attacked
    control = dict(compute_losses("ablations/train_FourLLIE_control.yml"))
    assert control.pop("l_control") > 0
    assert control == compute_losses("train_FourLLIE.yml")


@pytest.mark.slow
def test_ablated_objective_traces_as_one_graph_without_host_sync():
    opt = load_options("no_pds")
    opt["network_g"]["without"], opt["train"]["consist_opt"] = ["predictor", "gate", "sft"], None
    objective = build_test_objective(opt)
    torch._dynamo.reset()
    traced = CompiledModule(objective, objective.network, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(make_batch()), objective(make_batch()))
    assert objective.to("meta")({key: value.to("meta") for key, value in make_batch().items()})[0].is_meta


@pytest.mark.parametrize("name", ["no_predictor", "no_gate"])
def test_checkpoint_restores_ablation_options(tmp_path, name):
    opt, image = load_options(name), make_dark_batch(1, 16, 16)
    network = build_test_objective(opt).network.eval()
    save_checkpoint({"params": network}, tmp_path / "net.pth", network=opt["network_g"])
    assert torch.equal(load_network(tmp_path / "net.pth")(image), network(image))


@pytest.mark.parametrize(
    ("without", "weight", "message"),
    [
        ("predictor", 0.5, "needs a noise predictor"),
        ("poisson", 0, "nothing trains"),
        (["gate", "sft"], 0, "nothing trains"),
    ],
)
def test_mismatched_predictor_and_consistency_loss_raise(without, weight, message):
    opt = load_options("paper")
    opt["network_g"]["without"], opt["train"]["consist_opt"]["loss_weight"] = without, weight
    with pytest.raises(UserError, match=message):
        build_test_objective(opt)


def test_srgb_noise_is_white_uniform_and_matches_pds_mean_variance():
    image = torch.tensor([0.2, 0.8]).repeat_interleave(128).expand(2, 3, 128, 256)
    attack = PDS().attack(image, torch.tensor([1e-4, 1e-3]), 2e-3, seed=0)
    physical, gaussian = apply_attack(image, attack, noise_only=True) - image, apply_srgb_noise(image, attack) - image
    torch.testing.assert_close(gaussian.var((1, 2, 3)), physical.var((1, 2, 3)), rtol=0.02, atol=0)

    def compute_dark_to_bright_ratio(noise):
        return (noise[..., :128].var() / noise[..., 128:].var()).item()

    def compute_neighbour_correlation(noise):
        return ((noise[..., 1:] * noise[..., :-1]).mean() / noise.var()).item()

    assert compute_dark_to_bright_ratio(gaussian) == pytest.approx(1, abs=0.04)
    assert compute_neighbour_correlation(gaussian) == pytest.approx(0, abs=0.02)
    assert compute_dark_to_bright_ratio(physical) > 1.3
    assert compute_neighbour_correlation(physical) > 0.3
