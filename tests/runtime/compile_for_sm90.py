"""Compiles every Triton kernel for an H100 without a GPU, and checks the properties that its speed depends on."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget

from adllie_arch.scan import fused
from adllie_arch.scan.operands import Operands
from adllie_arch.scan.routes import scan_routes
from adllie_model.runtime.kernels import dense, depthwise, spectrum


class OfflineDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def create_map(channels, size, dtype=torch.bfloat16):
    return torch.empty(8, channels, size, size, dtype=dtype, device="meta", memory_format=torch.channels_last)


def compile_kernels():
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, **options):
        compiled[self.__name__] = run(self, *args, **options | {"warmup": True})

    triton.runtime.driver.set_active(OfflineDriver())
    triton.JITFunction.run = compile_only
    shapes = (2, 64, 80), (2, 64, 4, 35), (4, 80, 3), (4, 80), (4, 16, 80), (4, 80)
    operands = Operands(*map(torch.empty, shapes), *scan_routes(8, 8, 4, "cpu"))
    y, starts = fused.forward(operands, 32, save=True)
    fused.backward(operands, 32, starts, y)
    x, weight = create_map(16, 64), create_map(16, 3, torch.float32)
    dense.convolve_dense(x, weight, None, 1, 1, True, 0.1, x, False)
    y = dense.convolve_dense(x, weight, None, 1, 1, False, 0.1, None, False)
    dense.differentiate_dense_weight(x, y, 3, 1, 1, True)
    depthwise.differentiate_depthwise(x, x, torch.empty(16, 1, 3, 3, device="meta"))
    spectrum.invert_spectrum(weight, weight, 4)
    return compiled


def check_compiled_kernels():
    kernels = compile_kernels()
    assert len(kernels) == 9, list(kernels)
    for name in ("summarize_segments", "scan_forward", "scan_backward"):
        assert kernels[name].metadata.shared == 0, f"{name} converts a layout through shared memory"
    for name in ("_convolve_dense", "_correlate"):
        assert "mma" in kernels[name].asm["ptx"], f"{name} does not use tensor cores"
    assert not re.search(r"ld\.global\.b16", kernels["_convolve_depthwise"].asm["ptx"]), "loads are not vectorized"
