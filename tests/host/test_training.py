"""ADLLIEModel under BasicSR's own runners."""

import copy
import math
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from adllie_arch import RetinexFormer, RetinexFormerPlus, load_network
from adllie_arch.errors import UserError
from adllie_model.image_io.images import decode_image
from tests.conftest import TINY_RETINEXFORMER, get_dataroots, get_logged_values, load_checkpoint, write_pairs

STOCK_DATASET = {"type": "PairedImageDataset", "io_backend": {"type": "disk"}}


def test_run_reduces_loss_logs_and_is_scored_by_test_runner(run_pipeline, opt, vgg_files, pairs):
    metric = {"type": "AMDLoss", "network": "vgg16", "weights": vgg_files["vgg16"], "layers": ["relu1_1"]}
    opt["train"].update(total_iter="3e1", ema_decay=0.5, metric_opt=metric, scheduler=None)
    opt["train"]["optim_g"]["lr"], opt["logger"]["use_tb_logger"] = "1e-2", True
    lines = run_pipeline(opt)
    losses = get_logged_values(lines, "l_pix")
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 2

    events = EventAccumulator("tb_logger/run").Reload()
    expected_tags = {
        "losses/l_pix",
        "losses/l_consist",
        "losses/l_metric",
        "noise/shot",
        "noise/read",
        "gate/2_poisson",
    }
    assert expected_tags <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("metrics/toy/psnr")] == [30]
    assert events.Images("toy/0")[0].width == 3 * 48

    opt["path"]["pretrain_network_g"], opt["val"]["save_img"] = "experiments/run/models/net_g_latest.pth", True
    (psnr,) = get_logged_values(run_pipeline(opt, runner="test"), "psnr")
    assert psnr == get_logged_values(lines, "psnr")[-1]  # the EMA, as in training
    directories = Path("results/run/visualization/toy"), pairs / "high"
    images = [
        [decode_image((directory / f"{n}.png").read_bytes(), n).astype(float) for directory in directories]
        for n in range(6)
    ]
    assert psnr == pytest.approx(sum(-10 * math.log10(((a - b) ** 2).mean() / 255**2) for a, b in images) / 6, abs=1e-3)
    assert isinstance(load_network(opt["path"]["pretrain_network_g"]), RetinexFormerPlus)
    assert not Path("site-packages").exists()


def test_resume_is_bit_identical_for_any_worker_count(run_pipeline, opt, vgg_files):
    metric = {"type": "AMDLoss", "network": "vgg16", "weights": vgg_files["vgg16"], "layers": ["relu1_1"]}
    opt["train"].update(
        total_iter=6, ema_decay=0.9, mixing_augs={"mixup": True}, metric_opt=metric | {"learnable_eta": True}
    )
    opt["logger"]["save_checkpoint_freq"], opt["manual_seed"] = 2, None
    run_pipeline(opt)
    expected = load_checkpoint()
    Path("experiments/run/training_states/6.state").write_text("truncated")
    Path("experiments/run/training_states/8.tmp.state").touch()
    Path("experiments/run/models/net_g_4.pth").unlink()
    opt["datasets"]["train"]["num_worker_per_gpu"] = 2
    assert len(get_logged_values(run_pipeline(opt, "--auto_resume"), "l_pix")) == 4
    for key in ("params", "params_ema"):
        torch.testing.assert_close(load_checkpoint()[key], expected[key], rtol=0, atol=0)


def test_finished_run_can_be_extended_in_place_or_under_new_name(run_pipeline, opt):
    run_pipeline(opt)
    opt["train"]["total_iter"] = 6
    extended = get_logged_values(run_pipeline(opt, "--auto_resume"), "l_pix")
    opt.update(name="other", path={"resume_state": "experiments/run/training_states/4.state"})
    assert len(extended) == 2
    assert get_logged_values(run_pipeline(opt), "l_pix") == extended


@pytest.mark.parametrize(("dataset", "batch"), [({}, 8), (STOCK_DATASET, 4)])
def test_exactly_total_iter_steps_run(run_pipeline, opt, dataset, batch):
    opt["datasets"]["train"].update(dataset, batch_size_per_gpu=batch)
    opt["train"]["total_iter"] = 7
    assert len(get_logged_values(run_pipeline(opt), "l_consist")) == 7


@pytest.mark.parametrize("dataset", [STOCK_DATASET, {"input_attack": 1}])
def test_stock_srmodel_trains_every_parameter_of_plus_network(run_pipeline, opt, dataset):
    del opt["train"]["consist_opt"]
    opt["model_type"], opt["logger"]["save_checkpoint_freq"], opt["train"]["total_iter"] = "SRModel", 1, 6
    opt["datasets"]["train"].update(dataset)
    run_pipeline(opt)
    first, last = load_checkpoint(1)["params"], load_checkpoint()["params"]
    assert [name for name in first if torch.equal(first[name], last[name])] == []


def test_plain_weights_initialize_plus_network(run_pipeline, opt):
    plain = RetinexFormer(**TINY_RETINEXFORMER).state_dict()
    torch.save({"params": plain}, "plain.pth")
    opt["path"]["pretrain_network_g"], opt["train"]["optim_g"]["lr"] = "plain.pth", 0
    assert any("plain weights" in line for line in run_pipeline(opt))
    torch.testing.assert_close({name: load_checkpoint()["params"][name] for name in plain}, dict(plain))


def test_defended_wraps_a_basicsr_network(run_pipeline, opt):
    network = {"type": "RRDBNet", "num_in_ch": 3, "num_out_ch": 3, "scale": 1, "num_feat": 4, "num_block": 1}
    opt["network_g"] = {"type": "Defended", "network": network, "size_multiple": 4}
    assert len(get_logged_values(run_pipeline(opt), "gate/2_poisson")) == 4
    assert load_checkpoint()["params"]["defence.blocks.2.poisson.conv2.weight"].any()
    assert "conv_first.weight" in load_checkpoint()["params"]
    recorded = load_checkpoint()["adllie"]["network"]
    assert (recorded["bottleneck"], recorded["sites"]) == (["conv_first"], ["conv_up1", "conv_up2"])


def test_diverged_run_stops_without_saving_weights(run_pipeline, opt):
    opt["train"]["optim_g"]["lr"], opt["logger"]["print_freq"] = 1e30, 100
    with pytest.raises(UserError, match="not finite"):
        run_pipeline(opt)
    assert not list(Path("experiments/run/models").iterdir())


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("datasets.train.dataroot_lq", "nowhere.lmdb", "no directory .*adllie lmdb"),
        ("datasets.val.dataroot_gt", "empty", "holds no images"),
        ("datasets.train.dataroot_gt", "other/high", "has no partner"),
        ("datasets.train.input_atack", 0.5, "did you mean 'input_attack'"),
        ("datasets.train.input_attack", 50, "less than or equal to 1"),
        ("datasets.train.pds", {"shoot": [1e-3, 1e-2]}, "pds.shoot .* did you mean 'shot'"),
        ("datasets.train.pds", {"shot": [1e-2, 1e-3]}, "smaller bound first"),
        ("datasets.train.type", "PDSPairDataset", "did you mean 'PDSPairedDataset'"),
        ("network_g.type", "RetinexformerPlus", "did you mean 'RetinexFormerPlus'"),
        ("network_g.type", "RetinexFormer", "needs a noise predictor"),
        ("network_g.nfeat", 8, "did you mean 'n_feat'"),
        ("train.ema_decy", 0.9, "did you mean 'ema_decay'"),
        ("train.consist_opts", {}, "did you mean 'consist_opt'"),
        ("train.consist_opt.drak", False, "did you mean 'dark'"),
        ("train.metrik_opt", {"type": "AMDLoss"}, "metric_opt go together"),
        ("train.metric_opt", {"type": "AMDLoss"}, "cannot download timm/vgg19.tv_in1k.*`weights:`"),
        ("train.metric_opt", {"type": "AMDLoss", "weights": "vgg.pth"}, "no file vgg.pth"),
        ("train.pixel_opt.output", "side", "choose from image"),
        ("train.scheduler.milestone", [1], "did you mean 'milestones'"),
        ("val.metrics.psnr.test_y_chanel", True, "did you mean 'test_y_channel'"),
        ("val.metrics.psnr.type", "calculate_psnr_pt", "val.metrics.psnr fails"),
        ("logger.use_tb_loger", True, "did you mean 'use_tb_logger'"),
        ("model_type", "SRModel", "would ignore train.consist_opt"),
        ("metric_opt", {"type": "AMDLoss"}, "indent it"),
        ("total_iter", 9, "override train:total_iter"),
        ("train.grad_clip", True, "cannot be true: write a number"),
        ("train.pixel_opt.loss_weight", "0,5", "loss_weight cannot be '0,5'"),
        ("scale", 2, "must agree at scale 2"),
        ("datasets.val", {**STOCK_DATASET, "dataroot_lq": "empty", "dataroot_gt": "empty"}, "missing or empty"),
        ("datasets.val", {**STOCK_DATASET, **get_dataroots(Path("other")), "mean": [0.5] * 3}, "has mean or std"),
        ("datasets.test", STOCK_DATASET, "cannot use datasets.test"),
        ("val.val_frq", 1, "did you mean 'val_freq'"),
        ("path.pretrain_network_g", "gone.pth", "no file gone.pth"),
        ("path.pretrain_netwrok_g", "a.pth", "did you mean 'pretrain_network_g'"),
    ],
)
def test_invalid_option_raises_one_line_error_before_any_write(run_pipeline, opt, monkeypatch, path, value, message):
    def raise_connection_error(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    Path("empty").mkdir()
    write_pairs(Path("other"), ["0.png"])
    *parents, key = path.split(".")
    block = opt
    for parent in parents:
        block = block[parent]
    block[key] = value
    with pytest.raises(UserError, match=message) as error:
        run_pipeline(opt)
    assert "\n" not in str(error.value)
    assert not Path("experiments").exists()


def test_evaluation_run_requires_weights_and_keeps_subdirectories(run_pipeline, opt):
    with pytest.raises(UserError, match="pretrain_network_g is not set"):
        run_pipeline(opt, runner="test")
    run_pipeline(copy.deepcopy(opt))
    opt["datasets"]["val"].update(get_dataroots(write_pairs(Path("clips"), ["a/1.png", "b/1.png"])))
    opt["path"]["pretrain_network_g"], opt["val"]["save_img"] = "experiments/run/models/net_g_latest.pth", True
    run_pipeline(opt, runner="test")
    assert sorted(path.parent.name for path in Path("results").rglob("1.png")) == ["a", "b"]
