"""The losses of Zero-DCE and SCI, and training without references."""

import pytest
import torch

from adllie_arch import SCI, ZeroDCE, load_network
from adllie_arch.errors import UserError
from adllie_model import losses
from adllie_model.plugin.builders import build_network, build_objective
from tests.arch.fill import fill_weights, make_dark_batch
from tests.host.recipes import load_recipe


def load_recipe_without_references(name, pairs):
    opt = load_recipe(name, pairs)
    opt["datasets"]["train"]["dataroot_gt"] = None
    return opt


@pytest.mark.parametrize(
    ("network_class", "name", "expected", "tolerance"),  # `expected` is from the authors' networks and losses
    [
        (ZeroDCE, "SpatialConsistencyLoss", 6.26384e-05, 1e-4),
        (ZeroDCE, "ExposureControlLoss", 0.248566, 1e-4),
        (ZeroDCE, "ColourConstancyLoss", 0.00293753, 1e-4),
        (ZeroDCE, "CurveSmoothnessLoss", 0.0573642, 1e-4),
        (SCI, "IlluminationFidelityLoss", 0.624524, 1e-4),
        (SCI, "IlluminationSmoothnessLoss", 44.932, 1e-3),  # the authors' YCbCr conversion mixes pixels
    ],
)
def test_loss_matches_upstream_and_has_finite_gradients_on_black(network_class, name, expected, tolerance):
    network, loss = SCI(stage=3) if network_class is SCI else ZeroDCE(), getattr(losses, name)()
    fill_weights(network, 1.0)

    def compute_loss(image):
        return loss(*map((network.outputs(image) | {"lq": image}).get, loss.argument_names))

    assert compute_loss(make_dark_batch(2, 36, 40)).item() == pytest.approx(expected, rel=tolerance)
    compute_loss(torch.zeros(1, 3, 8, 8)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_illumination_may_change_across_an_edge_of_the_input():
    edge, loss = torch.zeros(1, 3, 8, 8), losses.IlluminationSmoothnessLoss(sigma=0.1)
    edge[..., 4:] = 1
    assert loss(edge, edge) < 1e-6 < 1 < loss(edge, edge.mT)


def test_edge_loss_matches_upstream():
    image = make_dark_batch(2, 17, 20)
    assert losses.EdgeLoss()(image, image.flip(3)).item() == pytest.approx(0.00152787, rel=1e-4)


def test_dark_photos_alone_train_a_network_to_brighten(run_pipeline, pairs):
    opt = load_recipe_without_references("train_ZeroDCE", pairs)
    opt["datasets"]["train"]["gt_size"] = 16
    opt["train"].update(total_iter=12, optim_g={"type": "Adam", "lr": 0.03})
    image = make_dark_batch(1, 16, 16)
    initial_mean = build_network(opt).eval()(image).mean()
    run_pipeline(opt)
    assert load_network("experiments/train_ZeroDCE/models/net_g_latest.pth")(image).mean() > 1.2 * initial_mean


@pytest.mark.parametrize(
    ("block", "changes", "message"),
    [
        ("train", {"pixel_opt": {"type": "L1Loss"}}, "dataroot_gt is empty: set it, or remove train.pixel_opt$"),
        ("train", {"consist_opt": {"type": "NoiseConsistencyLoss"}}, "remove train.consist_opt$"),
        ("train", {"mixing_augs": {"darken": 0.5}}, "remove train.mixing_augs.darken$"),
        ("network_g", {"type": "ZeroDCEPlus", "meter": True}, "remove network_g.meter$"),
        ("train", {"a_opt": {"type": "IlluminationFidelityLoss"}}, "needs the output 'illuminations'"),
        ("train", {"a_opt": {"type": "ExposureControlLoss", "output": "curves"}}, "output does not apply"),
    ],
)
def test_options_that_need_a_missing_tensor_are_refused(pairs, block, changes, message):
    opt = load_recipe_without_references("train_ZeroDCE", pairs)
    opt[block].update(changes)
    with pytest.raises(UserError, match=message):
        build_objective(opt, build_network(opt))
