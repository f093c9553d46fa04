import sys

import numpy as np
import onnxruntime
import pytest
import torch

from adllie import enhance
from adllie_arch import NETWORKS
from adllie_arch.defence.defend import as_backbone
from adllie_arch.errors import UserError
from adllie_arch.layers.fft import irfft2, rfft2
from adllie_model.inference.onnx_export import export_network
from adllie_model.inference.onnx_fourier import MatrixFourier
from tests.arch.fill import fill_weights, make_dark_batch
from tests.conftest import TINY_RETINEXFORMER
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS
from tests.photos.conftest import get_error_lines, make_dark_image, run_cli

SMALL_OPTIONS = {
    "RetinexFormer": TINY_RETINEXFORMER,
    "Restormer": {"dim": 8, "num_blocks": [1, 0, 0, 1], "num_refinement_blocks": 0},
    "LEDNet": {"channels": [4, 4, 4, 4]},
}


@pytest.mark.parametrize(
    ("name", "extra_options"),
    [
        ("RetinexFormer", {}),  # the other plain networks are contained in their Plus forms
        ("RestormerPlus", {}),
        pytest.param("LEDNetPlus", {}, marks=pytest.mark.slow),
        ("RetinexFormerPlus", {"meter": True, "predictor": "cells"}),
    ],
)
def test_exported_model_accepts_unchecked_sizes(tmp_path, capsys, name, extra_options):
    keywords = SMALL_OPTIONS[name.removesuffix("Plus")] | extra_options
    network = NETWORKS[name](**keywords).eval().requires_grad_(False)
    for parameter in network.parameters():  # the experts start at zero
        parameter += 0.05 * torch.randn_like(parameter)
    options = {"format": 1, "network": {"type": name, **keywords}}
    torch.save({"params": network.state_dict(), "adllie": options}, tmp_path / "w.pth")
    command = ("export", "--weights", tmp_path / "w.pth", "-o", tmp_path / "a.onnx")
    run_cli(*command)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    for shape in [(1, 3, 64, 40), (3, 3, 33, 131), (1, 3, 9, 2), (1, 3, 5, 8)]:
        image = torch.rand(shape) / (5 if extra_options else 1)  # the meter applies no gain to a bright image
        expected = network(image).clamp(0, 1).numpy()
        assert expected.std() > 0.01
        np.testing.assert_allclose(session.run(["enhanced"], {"image": image.numpy()})[0], expected, atol=1e-4)
    assert "--overwrite" in get_error_lines(capsys, *command)[-1]


def test_packaged_model_exports(tmp_path):
    run_cli("export", "-o", tmp_path / "a.onnx")
    image = make_dark_image(dtype=np.float32)
    (result,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"image": image.transpose(2, 0, 1)[None]})
    np.testing.assert_allclose(result[0].transpose(1, 2, 0), enhance(image), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, "Fourier.*--size") for name in ("FourLLIEPlus", "DMFourLLIE", "FDN")),
        *((name, "selective scan") for name in ("RetinexMamba", "WaveMamba", "CWNet")),
    ],
)
def test_unsupported_operator_is_reported(name, reason):
    with pytest.raises(UserError, match=reason):
        export_network(NETWORKS[name](**SMALL_NETWORK_OPTIONS[name.removesuffix("Plus")]))


@pytest.mark.parametrize("size", [(6, 8), (5, 7), (4, 1), (1, 2)])
def test_matrix_transforms_match_fft(size):
    transform, invert = MatrixFourier().get_replacements().values()
    signal = torch.rand(2, 3, *size)
    torch.testing.assert_close(transform(signal), torch.ops.adllie.rfft2(signal), atol=1e-5, rtol=0)
    assert transform(torch.full(size, 0.3)).count_nonzero() == 1  # a zero bin's phase must not be noise
    real, imag = torch.randn(2, 3, size[0], size[1] // 2 + 1)  # not Hermitian
    expected = torch.ops.adllie.irfft2(real, imag, size[1])
    torch.testing.assert_close(invert(real, imag, size[1]), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "keywords", "gain", "size"),
    [
        ("FourLLIE", {"nf": 4}, 1.0, (21, 30)),
        pytest.param("DMFourLLIEPlus", {}, 1.0, (21, 30), marks=pytest.mark.slow),
        pytest.param("FDNPlus", {"dim": 4, "num_blocks": [1, 1, 1]}, 0.3, (32, 64), marks=pytest.mark.slow),
    ],
)
def test_fourier_network_exports_at_fixed_size(tmp_path, name, keywords, gain, size):
    network = NETWORKS[name](**keywords).eval().requires_grad_(False)
    fill_weights(network, gain)
    torch.save({"params": network.state_dict(), "adllie": {"network": {"type": name, **keywords}}}, tmp_path / "w.pth")
    run_cli("export", "--weights", tmp_path / "w.pth", "--size", f"{size[0]}x{size[1]}", "-o", tmp_path / "a.onnx")
    session, image = onnxruntime.InferenceSession(tmp_path / "a.onnx"), make_dark_batch(1, *size)
    assert session.get_inputs()[0].shape == [1, 3, *size]
    expected = network(image).clamp(0, 1).numpy()
    assert expected.std() > 0.01
    np.testing.assert_allclose(session.run(None, {"image": image.numpy()})[0], expected, atol=1e-4)


def test_file_does_not_store_the_dft_matrices():
    class RoundTrip(torch.nn.Module):
        def forward(self, image):
            return irfft2(*rfft2(image), image.shape[-1])

    content, difference = export_network(as_backbone(RoundTrip()), (200, 300))
    assert len(content) < 50_000 and difference < 1e-5  # one matrix has 160,000 bytes


class SpectralNet(torch.nn.Conv2d):
    def forward(self, image):
        spectrum = torch.fft.rfft2(image)
        filtered = torch.complex(super().forward(spectrum.real), spectrum.imag)
        return [torch.fft.irfft2(filtered, image.shape[-2:]) + 0.5]


@pytest.mark.slow
def test_network_that_calls_torch_fft_exports_at_fixed_size():
    content, difference = export_network(as_backbone(SpectralNet(3, 3, 1)), (12, 18))
    assert difference < 1e-4
    assert __file__.encode() not in content and sys.prefix.encode() not in content


class BranchingNet(torch.nn.Conv2d):
    def __init__(self, condition):
        super().__init__(3, 3, 1)
        self.condition = condition

    def forward(self, image):
        assert image.isfinite().all()
        return image if self.condition(self, image) else super().forward(image)


@pytest.mark.parametrize(
    ("condition", "size", "message"),
    [
        (lambda _, image: image.mean() > 0.9, None, "torch.where"),
        (lambda _, image: image.max().item() > 2, (8, 8), "torch.where"),
        (lambda _, image: max(image.shape[2:]) > 512, None, "--size"),
        (lambda _, image: image.size(2) * image.size(3) > 2e7, None, "--size"),
        (lambda _, image: len(image) > 4, None, "--size"),
    ],
)
def test_branch_that_the_file_would_freeze_is_refused(condition, size, message):
    with pytest.raises(UserError, match=rf"test_export\.py:\d+ .*{message}"):
        export_network(as_backbone(BranchingNet(condition)), size)


@pytest.mark.parametrize(
    ("condition", "size"),
    [
        (lambda _, image: image.shape[1] == 1, None),
        (lambda network, image: network.bias.sum().item() > 9, None),
        (lambda _, image: image.shape[2] > 512, (8, 8)),
    ],
)
def test_constant_branch_exports(condition, size):
    content, difference = export_network(as_backbone(BranchingNet(condition)), size)
    assert difference < 1e-5 and __file__.encode() not in content


@pytest.mark.parametrize(("size", "message"), [("400", "HEIGHTxWIDTH"), ("5000x10", "from 1 to 4096")])
def test_invalid_size_is_reported(tmp_path, capsys, size, message):
    assert message in "".join(get_error_lines(capsys, "export", "--size", size, "-o", tmp_path / "a.onnx"))
