import itertools
import json

import pytest
import torch
from torch import nn

from adllie.cli import main
from adllie_arch import RetinexFormer, RetinexFormerPlus
from adllie_arch.defence.defend import as_backbone
from adllie_arch.errors import UserError
from adllie_model.inference import profiling
from adllie_model.inference.profiling import count_flops, count_parameters, measure_latency, profile_network

CPU = torch.device("cpu")


class ValueDependent(nn.Conv2d):
    def forward(self, image):
        return super().forward(image / max(image.max().item(), 1))


class PixelAttention(nn.Module):
    def __init__(self, reads_values):
        super().__init__()
        self.reads_values, self.attention = reads_values, nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, image):
        tokens = image.reshape(1, -1, 8) * (image.max().item() if self.reads_values else 1)
        return self.attention(tokens, tokens, tokens, need_weights=False)[0]


@pytest.mark.parametrize("layer_class", [nn.Conv2d, ValueDependent])
def test_profile_of_a_convolution_equals_the_formulas(layer_class):
    network = as_backbone(nn.Sequential(layer_class(3, 64, 3, padding=1), nn.Conv2d(64, 3, 1, bias=False)))
    profile, pixel_count = profile_network(network, (2, 3, 20, 30), CPU, min_seconds=0), 2 * 20 * 30
    assert (profile.parameters, profile.defence_parameters, profile.weight_bytes) == (64 * 31, 0, 4 * 64 * 31)
    assert profile.flops == 2 * pixel_count * 64 * 30
    assert 64 + 3 <= (profile.peak_bytes - profile.weight_bytes) / 4 / pixel_count <= 64 + 15


@pytest.mark.parametrize("reads_values", [False, True])
def test_fused_attention_is_counted(reads_values):
    token_count = 3 * 4 * 4 // 8
    expected = 2 * (4 * token_count * 8**2 + 2 * token_count**2 * 8)
    assert count_flops(PixelAttention(reads_values), (1, 3, 4, 4)) == expected


def test_latency_is_the_median_after_the_warm_up(monkeypatch):
    clock, durations = [0.0], itertools.chain([60, 1, 2, 9], itertools.repeat(100))
    monkeypatch.setattr(profiling.time, "perf_counter", lambda: clock[0])

    def advance_clock(image):
        clock[0] += next(durations)
        return image

    assert measure_latency(advance_clock, torch.zeros(1, 3, 2, 2), min_seconds=4) == (2000, 60, 3)


def test_size_beyond_the_free_memory_is_refused(monkeypatch):
    monkeypatch.setattr(profiling, "get_free_bytes", lambda device: 1e6)
    with pytest.raises(UserError, match="pass a smaller --size"):
        profile_network(as_backbone(nn.Conv2d(3, 3, 1)), (1, 3, 500, 500), CPU)


def test_option_file_checkpoint_and_type_name_give_equal_counts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plain, plus = (network(n_feat=4, num_blocks=[1, 1, 1]) for network in (RetinexFormer, RetinexFormerPlus))
    torch.save({"params": plus.state_dict()}, "plus.pth")
    (tmp_path / "plus.yml").write_text("network_g: {type: RetinexFormerPlus, n_feat: 8}")
    settings = ["--set", "n_feat=4", "--set", "num_blocks=[1,1,1]", "--size", "16x24", "--seconds", "0"]
    main(["profile", "plus.yml", "plus.pth", "RetinexFormerPlus", *settings, "--json"])
    rows = json.loads(capsys.readouterr().out)["profiles"]
    expected = (
        count_parameters(plus),
        count_parameters(plus) - count_parameters(plain),
        count_flops(plus, (1, 3, 16, 24)),
    )
    assert [(row["parameters"], row["defence_parameters"], row["flops"]) for row in rows] == [expected] * 3
    main(["profile", "plus.pth", *settings])
    assert f"16x24 {expected[0]:,}" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [("name: a", "has no network_g"), ("network_g: {type: Restormr}", "did you mean 'Restormer'")],
)
def test_invalid_option_file_is_reported(tmp_path, content, message):
    (tmp_path / "options.yml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        main(["profile", str(tmp_path / "options.yml")])


@pytest.mark.parametrize(("source", "message"), [("absent.yml", "no option file"), ("Restormr", "mean 'Restormer'")])
def test_unknown_source_is_reported(source, message):
    with pytest.raises(SystemExit, match=message):
        main(["profile", source])
