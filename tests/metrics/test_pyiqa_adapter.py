"""Metrics by pyiqa's names."""

import json
import sys
from types import SimpleNamespace

import pyiqa
import pytest
import torch

from adllie.cli import main
from adllie_arch.errors import UserError
from adllie_model.evaluation.scoring import Scorer
from adllie_model.metrics import learned
from adllie_model.metrics.registry import build_metrics
from adllie_model.plugin.metrics import build_metric


class MockMetric(torch.nn.Module):
    def __init__(self, name, device, gain=1):
        super().__init__()
        self.gain = gain

    def forward(self, image, reference=None):
        assert image.shape[-1] > 8, "too small"
        score = image.mean() + torch.rand(()) if reference is None else (image - reference).abs().mean()
        return self.gain * score.view(1, 1)


@pytest.fixture
def mock_pyiqa(monkeypatch):
    configs = {"Error+": {"metric_mode": "FR", "lower_better": True}, "blind": {"metric_mode": "NR"}, "sfid": {}}
    monkeypatch.setitem(sys.modules, "pyiqa", SimpleNamespace(create_metric=MockMetric, __version__="0"))
    monkeypatch.setitem(sys.modules, "pyiqa.default_model_configs", SimpleNamespace(DEFAULT_CONFIGS=configs))
    monkeypatch.setattr(learned, "_load_pyiqa_metric", learned._load_pyiqa_metric.__wrapped__)


def test_evaluate_takes_direction_and_reference_mode_from_pyiqa(mock_pyiqa, pairs, capsys):
    main(["evaluate", str(pairs / "low"), str(pairs / "low"), "--metrics", "pyiqa:Error+,pyiqa:blind", "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["mean"]["pyiqa:Error+"] == 0
    assert scores["protocol"]["better"] == {"pyiqa:Error+": "lower", "pyiqa:blind": "higher"}
    with pytest.raises(SystemExit, match=r"Error\+ needs references"):
        main(["evaluate", str(pairs / "low"), "--metrics", "pyiqa:blind,pyiqa:Error+"])


def test_option_block_passes_options_and_a_rejected_image_has_no_score(mock_pyiqa, photo):
    scorer = Scorer({"a": build_metric({"type": "calculate_pyiqa", "metric": "Error+", "options": {"gain": 3}}, "a")})
    scorer.add("large", torch.full_like(photo, 51), torch.zeros_like(photo))
    scorer.add("small", photo[..., :4], photo[..., :4])
    scores = scorer.finish()
    assert scores.mean["a"] == pytest.approx(0.6) and "too small" in scores.not_computed["a"]["small"]


def test_random_metric_is_repeatable_and_preserves_the_generator(mock_pyiqa, photo):
    metric, state = build_metrics(["pyiqa:blind"], {})["pyiqa:blind"], torch.manual_seed(1).get_state()
    first_score = metric(photo, None)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(2)
    assert metric(photo, None) == first_score


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "blnd"}, "did you mean 'blind'"),
        ({"metric": "sfid"}, "whole directories"),
        ({"metric": "blind", "options": {"gian": 2}}, "gian.*correct its options"),
    ],
)
def test_invalid_block_is_reported(mock_pyiqa, options, message):
    with pytest.raises(UserError, match=message):
        build_metric({"type": "calculate_pyiqa", **options}, "a")


@pytest.mark.parametrize("name", ["ms_ssim", "gmsd"])
def test_score_equals_pyiqa(name, photo, degraded):
    expected = pyiqa.create_metric(name, device="cpu")(degraded[None] / 255, photo[None] / 255)
    (metric,) = build_metrics([f"pyiqa:{name}"], {}).values()
    assert metric(degraded, photo).item() == expected.item()
