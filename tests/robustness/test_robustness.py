import csv
import json
import weakref

import numpy as np
import pytest
import torch

from adllie.cli import main
from adllie.robustness import measurement, plots
from adllie.robustness.measurement import (
    Condition,
    apply_condition,
    derive_image_seed,
    list_conditions,
    measure_robustness,
)
from adllie.robustness.summary import list_failures
from adllie_arch import RetinexFormer, RetinexFormerPlus
from adllie_arch.backbone import Backbone
from adllie_arch.defence.predictor import unit_to_noise
from adllie_model.data.pairing import PairedImages, find_pairs
from adllie_model.image_io.images import decode_image, to_tensor, write_image
from adllie_model.metrics.metric import Metric
from adllie_model.metrics.registry import build_metrics
from adllie_model.pds import PDS, apply_attack
from tests.conftest import TINY_RETINEXFORMER, write_pairs

CPU = torch.device("cpu")
CONDITIONS = list_conditions({"shot": [1e-3, 0, 1e-4], "read": [1e-3], "gaussian": [4], "jpeg": [30, 90]})


class RecordingGain(Backbone):
    """Restores the pairs of `write_pairs` exactly."""

    def __init__(self):
        super().__init__()
        self.batches = []

    def restore(self, image):
        self.batches.append(image.clone())
        return {"image": 4 * image}


@pytest.fixture
def images(pairs):
    return find_pairs(pairs / "low", pairs / "high")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current directory, with two pairs and two checkpoints."""
    monkeypatch.chdir(write_pairs(tmp_path, ["=a.png", "b.png"], (24, 28)))
    torch.save({"params": RetinexFormer(**TINY_RETINEXFORMER).state_dict()}, "plain.pth")
    torch.save({"params": RetinexFormerPlus(**TINY_RETINEXFORMER).state_dict()}, "plus.pth")
    return tmp_path


def measure_psnr(networks, images, conditions=CONDITIONS, **options):
    return measure_robustness(networks, images, conditions, build_metrics(["psnr"], {}), CPU, **options)


def read_json_output(capsys, *arguments):
    capsys.readouterr()
    main([*arguments, "--json"])
    return json.loads(capsys.readouterr().out)


def test_conditions_start_unattacked_and_increase_in_severity():
    expected = ["no attack", "shot 0.0001", "shot 0.001", "read 0.001", "gaussian 4", "jpeg 90", "jpeg 30"]
    assert list(map(str, CONDITIONS)) == expected


def test_attacks_have_their_stated_strength():
    ramp = torch.tensor([0.2, 0.8]).repeat_interleave(128).expand(1, 3, 128, -1)

    def measure_deviations(attack, strength):
        change = apply_condition(ramp, Condition(attack, strength), seed=1, levels=65535) - ramp
        return [255 * half.std().item() for half in change.chunk(2, 3)]

    assert measure_deviations("gaussian", 4) == pytest.approx([4, 4], rel=0.02)
    for attack, ratio in (("shot", 2), ("read", 4)):  # k is a variance, and sigma a deviation
        expected = [ratio * value for value in measure_deviations(attack, 1e-5)]
        assert measure_deviations(attack, 4e-5) == pytest.approx(expected, rel=0.15)


def test_networks_receive_equal_inputs_that_the_recorded_seeds_reproduce(images):
    first, second = RecordingGain(), RecordingGain()
    result = measure_psnr({"first": first, "second": second}, images, seed=5)
    inputs = torch.cat(first.batches)
    assert torch.equal(inputs, torch.cat(second.batches))
    for pair, row in zip(images.pairs, inputs.split(len(CONDITIONS)), strict=True):
        image = to_tensor(images.load(pair)[0])
        attack = PDS().attack(image, 1e-3, 0, result.image_seeds[pair.name])
        assert torch.equal(row[0], image)
        torch.testing.assert_close(row[2], apply_attack(image, attack, noise_only=True, levels=255))
    assert len({*result.image_seeds.values(), derive_image_seed(6, "0")}) == 7
    means = [scores.mean["psnr"] for scores in result.scores["first"].values()]
    assert np.inf == means[0] > means[1] > means[2] and means[5] > means[6]
    assert result.input_rms[Condition("gaussian", 4)] == pytest.approx(4, rel=0.03)


def test_batches_span_conditions_without_changing_scores(images):
    network = RecordingGain()
    batched = measure_psnr({"a": network, "b": RecordingGain()}, images, batch_pixels=4 * 40 * 48)
    assert [len(batch) for batch in network.batches] == [4] * 10 + [2]
    assert batched == measure_psnr({"a": RecordingGain(), "b": RecordingGain()}, images)


def test_each_pair_is_loaded_once_and_inputs_are_released(images, monkeypatch):
    loaded_names, references, live_counts = [], [], []
    original_load, original_upload = PairedImages.load, measurement.upload_8bit_image

    def record_load(self, pair):
        loaded_names.append(pair.name)
        return original_load(self, pair)

    def record_upload(*arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(tensor := original_upload(*arguments)))
        return tensor

    monkeypatch.setattr(PairedImages, "load", record_load)
    monkeypatch.setattr(measurement, "upload_8bit_image", record_upload)
    measure_psnr({"a": RecordingGain(), "b": RecordingGain()}, images)
    assert sorted(loaded_names) == list("012345") and max(live_counts) == 1


def test_truncated_image_is_reported_before_any_pass(workspace):
    (workspace / "low/b.png").write_bytes((workspace / "low/b.png").read_bytes()[:100])
    network = RecordingGain()
    with pytest.raises(ValueError, match=r"b\.png is damaged"):
        measure_psnr({"a": network}, find_pairs("low", "high"))
    assert not network.batches


def test_threshold_follows_the_metric_direction_and_fails_on_nan(images):
    class MeanError(Metric):
        better, definition = "lower", "mean absolute error"

        def __call__(self, image, reference):
            return (image.float() - reference).abs().mean()

    metrics = {"error": MeanError(), **build_metrics(["niqe"], {})}
    result = measure_robustness({"a": RecordingGain()}, images, CONDITIONS[:2], metrics, CPU)
    worst = result.scores["a"][CONDITIONS[1]].mean["error"]
    assert list_failures(result, {"error": worst}) == []
    error_line, niqe_line = list_failures(result, {"error": worst - 0.01, "niqe": 1000})
    assert "1 of 2 conditions" in error_line and error_line.endswith("shot 0.0001") and "n/a" in niqe_line


def test_plots_show_the_means_and_keep_names_as_text(images):
    networks = {"_plain $\\x$" + "/directory" * 9: RecordingGain(), "plus": RetinexFormerPlus(**TINY_RETINEXFORMER)}
    result = measure_psnr(networks, PairedImages(images.low, images.high, images.pairs[:2]), CONDITIONS[:3])
    figure, rows = plots.plot_scores(result), list(result.scores["plus"].values())
    assert list(figure.axes[0].lines[-1].get_ydata()) == [scores.mean["psnr"] for scores in rows[1:]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(networks)
    assert plots.render_figure(figure, "png").startswith(b"\x89PNG")
    assert 0 <= figure.legends[0].get_window_extent().x0 < figure.legends[0].get_window_extent().x1 <= figure.bbox.x1
    expected = [np.mean([record["gates"][0]["poisson"] for record in scores.noise.values()]) for scores in rows[1:]]
    assert list(plots.plot_gates(result).axes[2].lines[-1].get_ydata()) == pytest.approx(expected)


def test_command_writes_files_that_agree_with_evaluate(workspace, capsys, monkeypatch):
    monkeypatch.setattr(plots, "render_figure", lambda figure, file_format: b"plot")
    command = [
        "robustness",
        ".",
        "--weights",
        "plain.pth",
        "+1=plus.pth",
        "--shot",
        "1e-3",
        "--jpeg",
        "50",
        "-o",
        "out",
    ]
    with pytest.raises(SystemExit) as failure:
        main([*command, "--fail-under", "60"])
    assert failure.value.code == 3 and "+1: psnr fails the threshold 60 in 3 of 3" in capsys.readouterr().err
    content = json.loads((workspace / "out/robustness.json").read_text())
    assert [(row["shot"], row["jpeg_quality"]) for row in content["attacks"]] == [(0, None), (1e-3, None), (0, 50)]
    assert content["image_seeds"] == {name: derive_image_seed(0, name) for name in ("=a", "b")}
    for name, weights in (("plain.pth", "plain.pth"), ("+1", "plus.pth")):
        expected = read_json_output(capsys, "evaluate", "low", "high", "--weights", weights)
        unattacked = content["checkpoints"][name][0]
        assert all(unattacked.get(key) == expected.get(key) for key in ("mean", "images", "noise"))
    rows = list(csv.DictReader((workspace / "out/robustness.csv").read_text("utf-8-sig").splitlines()))
    assert [row["checkpoint"] for row in rows] == ["./plain.pth"] * 3 + ["./+1"] * 3
    assert float(rows[4]["psnr_change"]) == pytest.approx(float(rows[4]["psnr"]) - expected["mean"]["psnr"])
    assert rows[0]["gate_1_poisson"] == "" and 0 < float(rows[3]["gate_1_poisson"]) < 1
    assert (workspace / "out/gates.png").is_file()

    with pytest.raises(SystemExit, match="already exists: add --overwrite"):
        main(command)
    main([*command, "--overwrite", "--fail-under", "psnr=0"])
    assert json.loads((workspace / "out/robustness.json").read_text()) == content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("low", "has no references"),
        (". --shot 0", "every strength is 0"),
        (". --weights a=plain.pth a=plus.pth", "'a' twice"),
        (". --weights absent.pth", "absent.pth"),
        (". -o plain.pth", "cannot write"),
        (". --shot 1e-3,nan", "'nan' is not a number"),
        (". --gaussian 300", "from 0 to 255"),
        (". --fail-under psnr=high", "is not METRIC=VALUE"),
    ],
)
def test_invalid_arguments_get_one_line(workspace, capsys, arguments, message):
    with pytest.raises(SystemExit) as failure:
        main(["robustness", *arguments.split()])
    (line,) = (capsys.readouterr().err or failure.value.code).splitlines()
    assert message in line


@pytest.mark.parametrize(("without", "gate_count"), [(None, 2), ("gate", 0)])
def test_outputs_include_the_gate_weights_that_the_blocks_apply(without, gate_count):
    network, applied = RetinexFormerPlus(**TINY_RETINEXFORMER, without=without), {}
    gates = [block.gate for block in network.defence.blocks if block.gate]
    for gate in gates:
        gate.register_forward_hook(lambda module, inputs, logits: applied.setdefault(module, logits))
    outputs = network.outputs(torch.rand(3, 3, 16, 16))
    assert outputs["gate_weights"].shape == (3, gate_count, 2)
    assert torch.equal(outputs["noise_parameters"], unit_to_noise(outputs["estimate"]))
    for index, gate in enumerate(gates):
        assert torch.equal(outputs["gate_weights"][:, index], applied[gate].softmax(1))


def test_noise_command_reads_an_lmdb_and_agrees_with_the_scores_file(workspace, capsys):
    main(["lmdb", "low", "high", "-o", "database"])
    (database,) = workspace.rglob("lq.lmdb")
    rows = read_json_output(capsys, "noise", "low/b.png", str(database), "--weights", "plus.pth")
    assert [row.pop("path") for row in rows] == ["low/b.png", str(database / "=a"), str(database / "b")]
    assert rows[0] == rows[2] != rows[1]
    expected = read_json_output(capsys, "evaluate", "low", "high", "--weights", "plus.pth")["noise"]["b"]
    assert rows[0]["shot"] == pytest.approx(expected["shot"], rel=1e-4)
    assert rows[0]["gates"] == [pytest.approx(gate) for gate in expected["gates"]]


def test_added_matched_scores_of_a_crop_equal_those_of_cropped_files(workspace, capsys):
    for path in list(workspace.glob("*/*.png")):
        (workspace / "cropped" / path.parent.name).mkdir(parents=True, exist_ok=True)
        pixels = decode_image(path.read_bytes(), "")[4:20, 6:22]
        write_image(workspace / "cropped" / path.relative_to(workspace), pixels)
    command = ["robustness", "low", "high", "--weights", "plain.pth", "--jpeg", "50", "-o", "out"]
    main([*command, "--crop", "16", "--add-matched", "--metrics", "psnr", "--plot-format", "svg"])
    means = json.loads((workspace / "out/robustness.json").read_text())["checkpoints"]["plain.pth"][0]["mean"]
    for key, flags in (("psnr", []), ("psnr_matched", ["--match-mean"])):
        expected = read_json_output(capsys, "evaluate", "cropped/low", "cropped/high", "--weights", "plain.pth", *flags)
        assert means[key] == expected["mean"]["psnr"]
    assert means["psnr"] != means["psnr_matched"]
