"""Both backends of the selective scan against its definition, and the operator's contract with PyTorch."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from adllie_arch.errors import UserError
from adllie_arch.layers.mixer import ScanMixer
from adllie_arch.scan import op, selection, tiled
from adllie_arch.scan.op import selective_scan
from adllie_arch.scan.operands import Operands
from adllie_arch.scan.reference import compute_reference_scan
from adllie_arch.scan.routes import scan_routes

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def create_operands(length, batch=2, channels=5, states=3, rank=2, directions=2, dtype=torch.float64):
    """Step sizes from 0.001 to past the knee of softplus, and unrelated routes for reading and writing."""
    torch.manual_seed(length)
    values = [
        torch.randn(batch, length, channels),
        torch.randn(batch, length, directions, rank + 2 * states),
        torch.randn(directions, channels, rank) / 2,
        torch.cat([torch.linspace(-7, 1, channels - 1), torch.tensor([21.0])]).repeat(directions, 1),
        -(torch.rand(directions, states, channels) * 4 - 1).exp(),
        torch.randn(directions, channels),
    ]
    routes = torch.rand(2, directions, length).argsort().to(DEVICE)
    return Operands(*(x.to(DEVICE, dtype).requires_grad_() for x in values), *routes)


def compute_with_gradients(scan, operands):
    y = scan(operands)
    dy = torch.arange(y.numel(), device=y.device).float().sin().view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, operands[:6], dy)]


def assert_matches_reference(operands):
    exact = Operands(*(x.double() for x in operands[:6]), *operands[6:])
    tolerance = 2e-5 if operands.u.dtype == torch.float32 else 1e-8  # softplus is cut off at exp(-20)
    results = zip(
        compute_with_gradients(selective_scan, operands),
        compute_with_gradients(compute_reference_scan, exact),
        strict=True,
    )
    for name, (actual, expected) in zip(("y", *Operands._fields), results, strict=False):
        assert actual.dtype == operands.u.dtype
        assert (actual - expected).abs().max() <= tolerance * max(expected.abs().max(), 1), name


@pytest.fixture(autouse=True)
def select_pytorch_backend(monkeypatch):
    monkeypatch.setenv("ADLLIE_SCAN", "torch")


def test_reference_matches_a_worked_example():
    """A step of 1 and a decay of 1/2, read from right to left."""
    u = torch.tensor([4.0, 2.0, 1.0]).view(1, 3, 1)
    coefficients = torch.tensor([0.0, 2.0, 3.0]).expand(1, 3, 1, 3)
    one, route = torch.ones(1, 1), torch.tensor([[2, 1, 0]])
    operands = Operands(u, coefficients, one[None], one.expm1().log(), (one[None] / 2).log(), 10 * one, route, route)
    assert compute_reference_scan(operands).flatten().tolist() == pytest.approx([3 * 10.5 + 40, 3 * 5 + 20, 3 * 2 + 10])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [1, 2, 3, 6, 63, 64, 130])
def test_one_tile_matches_the_reference(length, dtype):
    assert_matches_reference(create_operands(length, dtype=dtype))


@pytest.mark.parametrize("length", [7, 8, 21, 40])
@pytest.mark.parametrize("sizes", [{}, {"channels": 129, "states": 64}], ids=["narrow", "wide"])
def test_state_and_gradient_cross_tiles(monkeypatch, length, sizes):
    monkeypatch.setattr(op, "_choose_segment_length", lambda *_: 7)
    assert_matches_reference(create_operands(length, **sizes))


@torch.no_grad()
def test_inference_saves_no_states():
    operands = create_operands(9)
    y, starts = torch.ops.adllie.selective_scan(list(operands), 2, False, False)
    torch.testing.assert_close(y, compute_reference_scan(operands))
    assert starts.numel() == 0


def run_python(code, **variables):
    """Triton reads TRITON_INTERPRET when it is first imported, so each setting needs a process of its own."""
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, cwd=Path(__file__).parents[2], check=True)


def check_kernels():
    if DEVICE == "cpu":
        compute_with_gradients(selective_scan, create_operands(3))
        assert "triton" not in sys.modules  # the default on a CPU is PyTorch
    os.environ["ADLLIE_SCAN"] = "triton"
    assert_matches_reference(create_operands(20, batch=1, directions=1, dtype=torch.float32))
    assert "adllie_arch.scan.kernels" in sys.modules
    op._choose_segment_length = lambda *_: 3
    assert_matches_reference(create_operands(1, batch=1, rank=1))
    assert_matches_reference(create_operands(4))
    assert_matches_reference(create_operands(7, batch=1, channels=19, states=5, rank=3, directions=1))
    assert_matches_reference(create_operands(3, batch=1, channels=32, states=16, directions=1, dtype=torch.float32))
    op._choose_segment_length = lambda *_: 2  # several state tiles and rank groups
    assert_matches_reference(create_operands(3, batch=1, channels=3, states=19, rank=6, directions=1))


@needs_triton
def test_kernels_match_the_reference_and_a_cpu_imports_them_only_on_request():
    code = "from tests.arch.test_scan import check_kernels; check_kernels()"
    run_python(code, ADLLIE_SCAN="", TRITON_INTERPRET=str(int(DEVICE == "cpu")))


@pytest.mark.parametrize(
    ("variable", "can_build", "deterministic", "expected"),
    [("", True, False, True), ("", False, False, False), ("", True, True, False), ("torch", True, False, False)],
)
def test_cuda_uses_the_kernels_by_default(monkeypatch, variable, can_build, deterministic, expected):
    monkeypatch.setenv("ADLLIE_SCAN", variable)
    monkeypatch.setattr(selection, "can_build_kernels", lambda device: can_build)
    monkeypatch.setattr(selection, "_verify_kernels", lambda *_: True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    assert selection.should_use_kernels(torch.device("cuda"), (4, 16, 8, 1), True) is expected


@pytest.mark.parametrize(
    ("gradient_scale", "kernel_ms", "fault"),
    [(1, 0.1, None), (1.01, 0.1, "error is 1.0e-02"), (1, 2, "slower"), (None, 0.1, "TypeError")],
)
def test_start_up_comparison_rejects_wrong_slow_or_failing_kernels(monkeypatch, gradient_scale, kernel_ms, fault):
    def backward(*arguments):
        gradients = tiled.backward(*arguments)
        return gradients._replace(A=gradients.A * gradient_scale)

    kernels = SimpleNamespace(forward=tiled.forward, backward=backward)
    monkeypatch.setattr(selection, "import_backend", lambda use_kernels: kernels if use_kernels else tiled)
    monkeypatch.setattr(selection, "measure_milliseconds", lambda _, call: kernel_ms if call[0] is kernels else 1)
    with pytest.warns(match=fault) if fault else contextlib.nullcontext():
        assert selection._verify_kernels.__wrapped__(torch.device("cpu"), (7, 3, 5, 2), True) is (fault is None)


def test_unknown_backend_is_rejected(monkeypatch):
    monkeypatch.setenv("ADLLIE_SCAN", "tritan")
    with pytest.raises(UserError, match="did you mean 'triton'"):
        selective_scan(create_operands(3))


def test_wrong_shape_is_rejected():
    operands = create_operands(3)
    with pytest.raises(ValueError, match=r"reads of shape \(2, 3\), got \(2, 2\)"):
        selective_scan(operands._replace(reads=operands.reads[:, :2]))


def test_operator_passes_opcheck():
    torch.library.opcheck(torch.ops.adllie.selective_scan.default, (list(create_operands(9)), 4, False, True))


def test_autocast_changes_neither_pass():
    operands = create_operands(40, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        inside = compute_with_gradients(selective_scan, operands)
    torch.testing.assert_close(inside, compute_with_gradients(selective_scan, operands), rtol=0, atol=0)


def test_routes_of_a_two_by_three_map():
    reads, writes = scan_routes(2, 3, 6, torch.device("cpu"))
    straight = [[0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5], [5, 4, 3, 2, 1, 0], [5, 2, 4, 1, 3, 0]]
    assert reads.tolist() == [*straight, [0, 1, 3, 2, 4, 5], [2, 1, 5, 0, 4, 3]]
    assert writes.tolist() == [*straight, [0, 1, 3, 2, 4, 5], [5, 4, 2, 3, 1, 0]]


@pytest.mark.parametrize("directions", [4, 6])
def test_the_mixer_trains_on_the_meta_device(directions):
    mixer = ScanMixer(8, 16, 4, directions).to("meta")
    mixer(torch.empty(2, 8, 5, 7, device="meta")).sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in mixer.parameters())


def test_the_mixer_compiles_into_one_graph(monkeypatch):
    monkeypatch.delenv("ADLLIE_SCAN")
    mixer, features = ScanMixer(8, 16, 4, 6), torch.randn(2, 8, 5, 7)
    results = []
    for module in (mixer, torch.compile(mixer, fullgraph=True, backend="aot_eager")):
        output = module(features)
        results.append([output, *torch.autograd.grad(output.square().sum(), list(mixer.parameters()))])
    torch.testing.assert_close(*results)
