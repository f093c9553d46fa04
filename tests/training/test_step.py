import copy
import dataclasses

import pytest
import torch
from torch.utils.data import default_collate

from adllie_arch import Defended, load_network
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.plugin.builders import build_batch_planner, build_network, build_objective, build_training_config
from adllie_model.runtime.acceleration import Tuning, choose_tuning
from adllie_model.runtime.compilation import CompiledModule
from adllie_model.training.batch import apply_mixup
from adllie_model.training.step import TrainingStep
from tests.arch.fill import fill_weights
from tests.conftest import load_checkpoint

CPU = torch.device("cpu")
FOURLLIE = {"type": "FourLLIEPlus", "nf": 4}


@pytest.fixture
def full_opt(opt, vgg_files):
    metric = {"type": "AMDLoss", "network": "vgg16", "weights": vgg_files["vgg16"], "layers": ["relu1_1", "relu2_1"]}
    opt["train"].update(metric_opt=metric, mixing_augs={"mixup": True}, ema_decay=0.9, grad_clip=0.01)
    return opt


def build_batch_norm_network():
    layers = torch.nn.Conv2d(3, 4, 3, padding=1, bias=False), torch.nn.BatchNorm2d(4), torch.nn.Conv2d(4, 3, 1)
    return Defended(torch.nn.Sequential(*layers), sites="1")


def build_seeded_objective(opt):
    torch.manual_seed(0)
    network = build_network(opt)
    fill_weights(network.defence.blocks, 0.3)  # the experts are initialized to output zero
    return build_objective(opt, network)


def make_batch(opt, iteration=1, size=2):
    data = PDSPairedDataset(opt["datasets"]["train"])
    samples = default_collate([data[size * iteration + number] for number in range(size)])
    return build_batch_planner(opt)(samples, iteration)


def flatten_gradients(module):
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters() if parameter.requires_grad])


def test_total_loss_matches_eq_14(full_opt):
    total, log_tensors = build_seeded_objective(full_opt)(make_batch(full_opt))
    assert total.item() == pytest.approx(log_tensors["l_pix"] + log_tensors["l_consist"] + log_tensors["l_metric"])
    assert log_tensors["l_consist"] == pytest.approx(
        sum(log_tensors[f"l_consist_{term}"] for term in ("normal", "low", "dark"))
    )


def test_only_consistency_loss_trains_predictor_when_enabled(opt):
    def compute_predictor_gradient(pixel_weight):
        opt["train"]["pixel_opt"]["loss_weight"] = pixel_weight
        objective = build_seeded_objective(opt)
        objective(make_batch(opt))[0].backward()
        return flatten_gradients(objective.network.defence.predictor)

    assert torch.equal(compute_predictor_gradient(1), compute_predictor_gradient(100))
    del opt["train"]["consist_opt"]
    torch.testing.assert_close(100 * compute_predictor_gradient(1), compute_predictor_gradient(100))
    assert compute_predictor_gradient(1).any()


@pytest.mark.parametrize(("probability", "min_count", "max_count"), [(0, 0, 0), (None, 20, 44), (1, 60, 64)])
def test_input_attack_follows_its_probability(opt, probability, min_count, max_count):
    opt["datasets"]["train"].update(input_attack=probability, attack_on_device=True)
    objective, batch, captured = build_seeded_objective(opt), make_batch(opt, size=64), []
    objective.network.body.register_forward_pre_hook(lambda module, inputs: captured.extend(inputs))
    objective(batch)
    assert min_count <= (captured[0] != batch["lq"]).flatten(1).any(1).sum() <= max_count


def test_mixup_blends_input_and_reference_equally_in_half_of_batches(opt):
    opt["train"]["mixing_augs"] = {"mixup": True, "use_identity": True}
    batches = [make_batch(opt, iteration, size=4) for iteration in range(40)]
    assert 12 <= sum(batch["mixup_weight"] == 0 for batch in batches) <= 28
    for batch in batches:
        weight = batch["mixup_weight"]
        torch.testing.assert_close(
            4 * apply_mixup(batch, "lq"), (1 - weight) * batch["gt"] + weight * batch["gt"][batch["mixup_indices"]]
        )


def test_progressive_phases_crop_aligned_pairs(opt):
    opt["datasets"]["train"].update(iters=[2, 1], gt_sizes=[8, 16], mini_batch_sizes=[4, 1])
    batches = [make_batch(opt, iteration, size=4) for iteration in (1, 2, 3, 9)]
    assert [(len(batch["draws"]), batch["lq"].shape[-1]) for batch in batches] == [(4, 8), (4, 8), (1, 16), (1, 16)]
    torch.testing.assert_close(4 * batches[0]["lq"], batches[0]["gt"])


def test_gradient_clipping_excludes_predictor(full_opt):
    objective, batch = build_seeded_objective(full_opt), make_batch(full_opt)
    unclipped = copy.deepcopy(objective)
    unclipped(batch)[0].backward()
    TrainingStep(objective, build_training_config(full_opt), Tuning(), CPU)(batch, 1e-3)
    network = objective.network
    assert torch.cat(
        [flatten_gradients(network.body), flatten_gradients(network.defence.blocks)]
    ).norm() == pytest.approx(0.01, rel=1e-3)
    assert torch.equal(
        flatten_gradients(network.defence.predictor), flatten_gradients(unclipped.network.defence.predictor)
    )


def test_relight_blends_inputs_towards_references(opt):
    plain = make_batch(opt, size=300)
    opt["train"]["mixing_augs"] = {"relight": 0.6}
    difference = make_batch(opt, size=300)["lq"] - plain["lq"]
    weights = (difference / (plain["gt"] - plain["lq"])).flatten(1)
    torch.testing.assert_close(weights.amin(1), weights.amax(1))
    assert (weights[:, 0] > 0).float().mean() == pytest.approx(0.6, abs=0.08)
    assert (weights[:, 0] > 0.9999).float().mean() == pytest.approx(0.2, abs=0.06)


def test_shuffle_colours_permutes_input_and_reference_equally(opt):
    plain = make_batch(opt, size=120)
    opt["train"]["mixing_augs"] = {"shuffle_colours": 0.6}
    shuffled = make_batch(opt, size=120)
    orders = [torch.cdist(shuffled[key].flatten(2), plain[key].flatten(2), p=1).argmin(2) for key in ("lq", "gt")]
    assert torch.equal(*orders)
    assert len(orders[0].unique(dim=0)) == 6
    assert (orders[0] != torch.arange(3)).any(1).float().mean() == pytest.approx(0.6 * 5 / 6, abs=0.12)


def test_ema_averages_parameters_and_copies_buffers(full_opt):
    objective = build_objective(full_opt, build_batch_norm_network())
    before = copy.deepcopy(objective.network)
    step = TrainingStep(objective, build_training_config(full_opt), Tuning(), CPU)
    step(make_batch(full_opt), 1e-2)
    for average, old, new in zip(
        step.ema.parameters(), before.parameters(), objective.network.parameters(), strict=True
    ):
        torch.testing.assert_close(average, 0.9 * old + 0.1 * new)
    torch.testing.assert_close(list(step.ema.buffers()), list(objective.network.buffers()), rtol=0, atol=0)
    assert not all(map(torch.equal, step.ema.buffers(), before.buffers()))


@pytest.mark.parametrize(
    ("network", "backend"),
    [(None, "eager"), *(pytest.param(network, "aot_eager", marks=pytest.mark.slow) for network in (None, FOURLLIE))],
)
def test_objective_compiles_as_one_graph_and_matches_eager(full_opt, network, backend):
    full_opt["network_g"] = network or full_opt["network_g"]
    eager, compiled = build_seeded_objective(full_opt), build_seeded_objective(full_opt)
    traced = CompiledModule(compiled, compiled.network, fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch._dynamo.reset()
        for iteration in (1, 2):
            results = [objective(make_batch(full_opt, iteration)) for objective in (eager, traced)]
            torch.testing.assert_close(*results)
            for total, _ in results:
                total.backward()
    torch.testing.assert_close(flatten_gradients(compiled), flatten_gradients(eager), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("network", [None, FOURLLIE], ids=["RetinexFormerPlus", "FourLLIEPlus"])
def test_objective_needs_no_host_sync_and_is_accurate_in_bf16(full_opt, network):
    full_opt["network_g"] = network or full_opt["network_g"]
    objective, batch = build_seeded_objective(full_opt), make_batch(full_opt)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = objective(batch)[1]
    torch.testing.assert_close(rounded, objective(batch)[1], rtol=0.03, atol=1e-5)
    # The meta device has no values to read, and refuses to mix with host tensors.
    objective.to("meta")({key: value.to("meta") for key, value in batch.items()})[0].backward()
    assert flatten_gradients(objective).is_meta


def test_compiled_backward_keeps_float32_layers_under_bf16(opt):
    eager = build_objective(opt, Defended(torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1)), sites="0"))
    compiled = copy.deepcopy(eager)
    for forward in (eager, CompiledModule(compiled, compiled.network, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            total, _ = forward(make_batch(opt))
        total.backward()
    torch.testing.assert_close(
        *(flatten_gradients(objective.network.defence.predictor) for objective in (eager, compiled)),
        rtol=1e-4,
        atol=1e-8,
    )


def test_third_party_network_keeps_memory_layout(opt):
    opt["network_g"] = {
        "type": "Defended",
        "network": {"type": "MSRResNet", "num_feat": 4, "num_block": 1},
        "sites": "conv_first",
    }
    step = TrainingStep(build_seeded_objective(opt), build_training_config(opt), Tuning(channels_last=True), CPU)
    assert all(parameter.is_contiguous() for parameter in step.objective.network.parameters())


def test_defended_basicsr_network_loads_from_its_checkpoint(opt, run_pipeline):
    inner = {"type": "RRDBNet", "num_in_ch": 3, "num_out_ch": 3, "scale": 1, "num_feat": 4, "num_block": 1}
    opt["network_g"] = {"type": "Defended", "network": inner, "sites": "conv_first"}
    run_pipeline(opt)
    network = load_network("experiments/run/models/net_g_latest.pth")
    assert type(network) is Defended
    torch.testing.assert_close(dict(network.state_dict()), load_checkpoint()["params"], rtol=0, atol=0)


def test_fused_update_matches_eager_after_loading_its_state(full_opt):
    config = build_training_config(full_opt)
    plain = TrainingStep(build_seeded_objective(full_opt), config, Tuning(), CPU)
    plain(make_batch(full_opt), 1e-3)
    tuning = dataclasses.replace(choose_tuning(True, CPU), compiled=False)
    tuned = TrainingStep(copy.deepcopy(plain.objective), config, tuning, CPU)
    tuned.load_optimizer_state(copy.deepcopy(plain.optimizer.state_dict()))
    for iteration, rate in ((2, 1e-3), (3, 1e-4)):
        for step in (plain, tuned):
            step(make_batch(full_opt, iteration), rate)
    torch.testing.assert_close(tuned.objective.state_dict(), plain.objective.state_dict(), rtol=0, atol=2e-5)
