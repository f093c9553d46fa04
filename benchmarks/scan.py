"""Times the selective scan at the shapes of the three Mamba networks. ADLLIE_SCAN selects the backend."""

import argparse
import functools
import math

import torch

from adllie.diagnostics import measure_throughput, run_scan
from adllie_arch.scan.selection import create_operands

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divide each height and width by this")
    shrink = parser.parse_args().shrink
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{device}: batch, directions, channels, states, height, width | forward, ms | with backward, ms")
    for *sizes, height, width in SHAPES:
        shape = (*sizes, height // shrink, width // shrink)
        operands, times = create_operands(device, shape, rank=math.ceil(shape[2] / 32)), []
        for with_backward in (False, True) if shape[0] > 1 else (False,):
            for tensor in operands[:6]:
                tensor.requires_grad_(with_backward)
            run_scan(operands)  # compiles the kernels
            times.append(f"{measure_throughput(functools.partial(run_scan, operands), device):.2f}")
        print(", ".join(map(str, shape)), *times, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
