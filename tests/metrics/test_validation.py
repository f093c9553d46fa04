import json
import math
from types import SimpleNamespace

import pytest
import torch
from basicsr.metrics import calculate_psnr, calculate_ssim
from basicsr.utils.registry import METRIC_REGISTRY

from adllie_arch import RetinexFormerPlus
from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError
from adllie_model.plugin.metrics import to_bgr
from adllie_model.plugin.validation import build_validator
from tests.conftest import TINY_RETINEXFORMER, get_logged_values

DEVICE_METRICS = {
    "psnr": {"type": "calculate_psnr", "crop_border": 2, "test_y_channel": True},
    "ssim": {"type": "calculate_ssim", "crop_border": 1},
    "luma": {"type": "calculate_ssim_luma"},
}


class Gain(Backbone):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    def restore(self, image):
        return {"image": self.gain * image}


class Loader(list):
    dataset = SimpleNamespace(opt={"name": "set"})


def make_item(name, image, reference=None):
    return {"lq_path": [f"{name}.png"], "lq": image[None] / 255} | (
        {} if reference is None else {"gt": reference[None] / 255}
    )


@pytest.fixture
def validate(tmp_path):
    """Provide a function that returns the means and the parsed score file."""

    def run_validation(items, metrics, network=None, **keys):
        opt = {"is_train": False, "path": {"results_root": tmp_path}, "val": {"metrics": metrics, **keys}}
        means = build_validator(opt)(network or Gain(), Loader(items), "run", None, False)
        return means, json.loads((tmp_path / "scores_set.json").read_text())

    return run_validation


def test_basicsr_metric_types_give_basicsr_values(validate, photo, degraded):
    means, _ = validate([make_item("a", degraded, photo)], DEVICE_METRICS)
    arrays = to_bgr(degraded), to_bgr(photo)
    assert means["psnr"] == pytest.approx(calculate_psnr(*arrays, 2, test_y_channel=True), abs=1e-5)
    assert means["ssim"] == pytest.approx(calculate_ssim(*arrays, 1), abs=1e-6)


def test_srmodel_logs_the_same_scores(run_pipeline, opt):
    opt["val"]["metrics"] = DEVICE_METRICS
    adllie_log = run_pipeline(opt)
    opt["path"]["pretrain_network_g"], opt["val"]["suffix"] = "experiments/run/models/net_g_latest.pth", None
    del opt["datasets"]["train"], opt["train"]
    basicsr_log = run_pipeline(opt | {"model_type": "SRModel"}, runner="test")
    for name in DEVICE_METRICS:
        assert (
            get_logged_values(basicsr_log, name)
            == pytest.approx(get_logged_values(adllie_log, name)[-1:], abs=1e-4)
            != []
        )


def test_scoring_does_not_synchronize_with_the_device(photo, degraded):
    """The meta device has no values, so reading one raises."""
    validator = build_validator(
        {"is_train": False, "path": {}, "val": {"metrics": DEVICE_METRICS, "match_mean": True, "self_ensemble": True}}
    )
    accumulator = validator.score_loader(Gain().to("meta"), [make_item(name, degraded, photo) for name in "ab"])
    assert [score.is_meta for row in accumulator.scorer.rows.values() for score in row.values()] == [True] * 6


def test_validation_disables_compilation_and_cudnn_benchmark(validate, photo, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    network, events = Gain(), []
    compiled = torch.compile(network.restore, backend=lambda graph, inputs: events.append("compiled") or graph)
    network.restore = lambda image: events.append(torch.backends.cudnn.benchmark) or compiled(image)
    validate([make_item("a", photo), make_item("b", photo[:, :50])], {}, network)
    assert events == [False, False]
    assert network.training and torch.backends.cudnn.benchmark


def test_unpaired_set_gets_only_no_reference_scores(validate, photo):
    metrics = DEVICE_METRICS | {"niqe": {"type": "calculate_niqe", "convert_to": "gray"}}
    means, scores = validate([make_item("a", photo), make_item("black", 0 * photo)], metrics, match_mean=True)
    assert math.isnan(means["psnr"]) and scores["mean"]["psnr"] is None
    assert means["niqe"] == scores["images"]["a"]["niqe"] > 1
    assert scores["not_computed"]["psnr"]["a"] == "no reference"
    assert not scores["protocol"]["match_mean"]
    assert metrics["niqe"]["better"] == "lower" and metrics["psnr"]["better"] == "higher"


def test_fid_covers_the_set_including_duplicate_names(validate, photo, small_inception):
    items = [make_item("a", photo // divisor, photo // divisor + 64) for divisor in (2, 3, 4)]
    means, scores = validate(items, {"fid": {"type": "calculate_fid"}})
    assert means["fid"] == pytest.approx(3 * 0.5**2, rel=1e-3)
    assert len(scores["images"]) == 3


@pytest.mark.parametrize(
    ("name", "module"), [("own", "mine"), ("calculate_lpips", "mine"), ("calculate_ssim", "basicsr.metrics.forked")]
)
def test_third_party_metric_is_called_under_any_name(validate, photo, degraded, monkeypatch, name, module):
    def compute_blue_difference(img, img2, crop_border, **kwargs):
        return crop_border * (img2[..., 0].mean() - img[..., 0].mean())

    compute_blue_difference.__module__ = module
    monkeypatch.setitem(METRIC_REGISTRY._obj_map, name, compute_blue_difference)
    means, _ = validate(
        [make_item("a", degraded, photo), make_item("b", photo)], {"gap": {"type": name, "crop_border": 2}}
    )
    assert means["gap"] == pytest.approx(2 * (photo[2].double().mean() - degraded[2].double().mean()).item())


def test_unrounded_scores_resolve_errors_below_one_level(validate, photo):
    items, metrics = [make_item("a", photo, photo)], {"psnr": {"type": "calculate_psnr"}}
    assert validate(items, metrics, Gain(0.999))[0]["psnr"] == math.inf
    means, scores = validate(items, metrics, Gain(0.999), use_image=False)
    assert 60 < means["psnr"] < 70
    assert not scores["protocol"]["rounded_to_8_bits"]


def test_non_finite_result_raises_user_error(validate, photo):
    with pytest.raises(UserError, match="result for a is not finite"):
        validate([make_item("a", photo, photo)], DEVICE_METRICS, Gain(math.nan))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"type": "calculate_lpips", "net": "vgg19"}, "net cannot be"),
        ({"type": "calculate_ssim_luma", "test_y_channel": True}, "not a known key"),
        ({"type": "calculate_psnr", "crop_border": -1}, "crop_border cannot be"),
        ({"type": "calculate_niqe", "convert_to": "grey"}, "fails"),
        ({"type": "calculate_niqe", "better": "less"}, "better cannot be"),
    ],
)
def test_invalid_metric_option_fails_at_construction(keys, message):
    with pytest.raises(UserError, match=f"val.metrics.score.*{message}"):
        build_validator({"is_train": False, "path": {}, "val": {"metrics": {"score": keys}}})


def test_score_file_has_each_noise_estimate_and_the_metric_directions(validate, photo, degraded):
    network = RetinexFormerPlus(**TINY_RETINEXFORMER)
    images = {"a": photo[:, :24, :24], "b": degraded[:, :24, :24]}
    metrics = {"psnr": {"type": "calculate_psnr", "better": "lower"}, "ssim": {"type": "calculate_ssim_luma"}}
    _, scores = validate([make_item(name, image, image) for name, image in images.items()], metrics, network)
    assert scores["protocol"]["better"] == {"psnr": "lower", "ssim": "higher"}
    assert scores["protocol"]["parameters"] == sum(map(torch.numel, network.parameters()))
    for name, image in images.items():
        outputs, record = network.outputs(image[None] / 255), scores["noise"][name]
        assert [record["shot"], record["read"]] == pytest.approx(outputs["noise_parameters"][0].tolist(), rel=1e-5)
        assert [gate["poisson"] for gate in record["gates"]] == pytest.approx(outputs["gate_weights"][0, :, 1].tolist())
