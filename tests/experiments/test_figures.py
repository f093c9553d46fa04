"""adllie figure"""

import numpy as np
import pytest
import torch

from adllie import cli
from adllie.experiments.crops import build_comparisons, find_detailed_box, plot_comparisons
from adllie.experiments.noise_figures import NoiseEstimates, measure_estimates, plot_estimates, plot_variances
from adllie_arch import NETWORKS
from adllie_model.image_io.images import decode_image, to_array, to_tensor
from adllie_model.pds import PDS
from adllie_model.training.weights import save_checkpoint


def main(arguments):
    cli.main(["figure", *arguments])


def read_image(path):
    return decode_image(path.read_bytes(), path)


def save_network(path, network_type="FourLLIEPlus", **options):
    network = NETWORKS[network_type](nf=4, **options).eval()
    save_checkpoint({"params": network}, path, network={"type": network_type, "nf": 4, **options})
    return network


def test_ramp_variance_follows_eq_2_and_depends_on_intensity_only_for_pds():
    sensor_axes, srgb_axes, *_ = plot_variances(3e-3, 1e-3, seed=0, step_count=10).axes
    levels, variances = sensor_axes.lines[0].get_data()
    np.testing.assert_allclose(variances, 3e-3 * levels + 1e-3**2, rtol=0.04)
    pds, gaussian = (line.get_ydata()[2:8] for line in srgb_axes.lines)  # the ends are clipped
    assert gaussian.max() / gaussian.min() < 1.04 and pds.max() / pds.min() > 1.4


def test_r_squared_penalizes_bias():
    true = np.exp([[0.0, 0.0], [2.0, 2.0]])
    np.testing.assert_allclose(NoiseEstimates(true, true * [1, np.exp(2)]).compute_r_squared(), [1, -3])


def test_noise_plot_has_true_noise_on_x_and_estimates_on_y(pairs):
    cases = measure_estimates(lambda image: (1e-4, 1e-3), pairs / "high", 12, seed=0)
    shot_axes = plot_estimates(cases).axes[0]
    for points, (low, high) in zip(shot_axes.collections, (PDS().shot, PDS().dark_shot), strict=True):
        true, predicted = np.asarray(points.get_offsets()).T
        assert len(set(true)) == 12
        assert low <= true.min() < true.max() <= high
        np.testing.assert_allclose(predicted, 1e-4, rtol=1e-4)


def test_default_box_covers_highest_edge_energy():
    image = np.full((80, 120, 3), 128, np.uint8)
    image[50:70, 90:110] = ((np.indices((20, 20)) // 5).sum(0) % 2 * 255)[..., None]
    box = find_detailed_box(image)
    assert box[2] == 20
    assert box[:2] == pytest.approx((90, 50), abs=3)


@torch.no_grad()
def test_each_column_crops_its_image_at_the_same_box(tmp_path, pairs):
    network, low, high = (
        save_network(tmp_path / "net.pth"),
        read_image(pairs / "low/3.png"),
        read_image(pairs / "high/3.png"),
    )
    methods = {"$\\net$": tmp_path / "net.pth", "directory": pairs / "low"}
    axes = plot_comparisons(
        build_comparisons(pairs / "low", pairs / "high", methods.items(), [("3.PNG", (5, 9, 8))], "cpu")
    ).axes
    assert [panel.get_title() for panel in axes[:4]] == ["Input", "Reference", *methods]
    for panel, image in zip(axes[4:], (low, high, to_array(network(to_tensor(low)[None])[0]), low), strict=True):
        np.testing.assert_array_equal(panel.images[0].get_array(), image[9:17, 5:13])


def test_non_finite_output_raises(tmp_path, pairs):
    network = NETWORKS["FourLLIE"](nf=4)
    for parameter in network.parameters():
        parameter.data.fill_(1e30)
    save_checkpoint({"params": network}, tmp_path / "net.pth", network={"type": "FourLLIE", "nf": 4})
    with pytest.raises(SystemExit, match=r"failed on 3: .*finite"):
        main(["crops", str(pairs / "low"), f"A={tmp_path}/net.pth", "--images", "3", "-o", str(tmp_path / "a.png")])


@pytest.mark.parametrize(
    "command_line", ["variance", "noise net.pth {}/high --attacks 3", "crops {}/low $\\a$=net.pth"]
)
def test_each_figure_is_written(tmp_path, monkeypatch, pairs, command_line):
    monkeypatch.chdir(tmp_path)
    save_network(tmp_path / "net.pth")
    main(command_line.format(pairs).split())
    assert read_image(tmp_path / f"results/figures/{command_line.split()[0]}.png").std() > 10


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("noise net.pth {}/high", "no noise predictor"),
        ("crops {}/low A=net.pth --images 77", "no image '77'"),
        ("crops {}/low A=net.pth --images 1@40,0,9", "does not fit its 48x40"),
        ("crops {}/low A=net.pth --device tpu", "device 'tpu' is unavailable"),
        ("variance -o figure.docx", "suffix must be one of"),
    ],
)
def test_invalid_arguments_exit_with_message(tmp_path, monkeypatch, pairs, command_line, message):
    monkeypatch.chdir(tmp_path)
    save_network(tmp_path / "net.pth", without="predictor")
    with pytest.raises(SystemExit, match=message):
        main(command_line.format(pairs).split())
