"""Times the selective scan at the shapes of the three Mamba networks. ADLLIE_SCAN selects the backend."""

import argparse
import functools
import math

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from adllie_arch.scan.op import selective_scan
from adllie_arch.scan.operands import Operands
from adllie_arch.scan.routes import scan_routes

# (batch, directions, channels, states, height, width). A batch of one is inference, and has no backward pass.
SHAPES = [
    (8, 4, 80, 16, 128, 128),
    (8, 4, 160, 32, 64, 64),
    (8, 4, 320, 64, 32, 32),
    (8, 4, 64, 16, 256, 256),
    (24, 6, 32, 16, 128, 128),
    (1, 4, 80, 16, 400, 600),
    (1, 4, 64, 16, 200, 300),
    (1, 4, 80, 16, 1080, 1920),
]


def create_operands(shape: tuple[int, ...], device: torch.device) -> Operands:
    """Draw inputs with the step sizes and decays of an untrained network."""
    batch, K, E, N, height, width = shape
    rank = math.ceil(E / 32)
    with device:
        values = [
            torch.randn(batch, height * width, E),
            torch.randn(batch, height * width, K, rank + 2 * N),
            torch.randn(K, E, rank) / 10,
            torch.empty(K, E).uniform_(math.log(0.001), math.log(0.1)),
            -torch.arange(1.0, N + 1)[:, None].repeat(K, 1, E),
            torch.ones(K, E),
        ]
    return Operands._make([*(x.requires_grad_() for x in values), *scan_routes(height, width, K, device)])


def run_both_passes(operands: Operands) -> tuple[Tensor, ...]:
    return torch.autograd.grad(selective_scan(operands), operands[:6], operands.u.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divide each height and width by this")
    shrink = parser.parse_args().shrink
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{device}: batch, directions, channels, states, height, width | forward, ms | with backward, ms")
    for *sizes, height, width in SHAPES:
        shape = (*sizes, height // shrink, width // shrink)
        operands, times = create_operands(shape, device), []
        for function in (torch.no_grad()(selective_scan), run_both_passes)[: 2 if shape[0] > 1 else 1]:
            run = functools.partial(function, operands)
            if device.type == "cuda":
                run()  # compiles the kernels
            timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
            times.append(f"{1000 * timer.blocked_autorange(min_run_time=0.5).median:.2f}")
        print(", ".join(map(str, shape)), *times, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
