"""Times Zero-DCE, SCI, SNR-Aware and DarkIR against their authors' code, in CPU time on one thread.

    python benchmarks/baselines.py CLONES [LOL]

CLONES has a clone of each repository, whose code this runs. With LOL, the authors' Zero-DCE is also scored.
Subnormal numbers are flushed to zero, without which the authors' Zero-DCE is about 50 times slower.
"""

import argparse
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import torch
from torch import Tensor, nn

from adllie_arch import SCI, DarkIR, SNRAware, ZeroDCE
from adllie_arch.layers.basic import compute_luma
from adllie_model.data.pairing import find_split
from adllie_model.image_io.images import to_tensor

SIZES = (400, 608), (720, 1280)  # the authors' SNR-Aware needs multiples of 16
Forward = Callable[[Tensor], Tensor]


def load_class(directory: Path, file_name: str, class_name: str) -> type[nn.Module]:
    sys.path.insert(0, str(directory))
    return runpy.run_path(str(directory / file_name))[class_name]


def compute_snr_mask(image: Tensor) -> Tensor:
    luma = compute_luma(image)
    signal = torch.from_numpy(cv2.blur(luma[0, 0].numpy(), (5, 5)))
    ratio = signal / ((luma - signal).abs() + 1e-4)
    return ratio / (ratio.max() + 1e-4)


def iterate_networks(clones: Path) -> Iterator[tuple[nn.Module, Forward]]:
    """Yield each of our networks with the authors' forward pass, on the same weights."""

    def copy_weights(network: nn.Module, upstream: nn.Module) -> nn.Module:
        network.load_state_dict(network.state_dict() | upstream.eval().state_dict())
        return network.eval()

    directory = clones / "Zero-DCE/Zero-DCE_code"
    zero_dce = load_class(directory, "model.py", "enhance_net_nopool")()
    zero_dce.load_state_dict(torch.load(directory / "snapshots/Epoch99.pth", "cpu", weights_only=True))
    yield copy_weights(ZeroDCE(), zero_dce), lambda image: zero_dce(image)[1]
    directory = clones / "SCI/CVPR"
    sci = load_class(directory, "model.py", "Network")()
    sci.load_state_dict(torch.load(directory / "weights/medium.pt", "cpu", weights_only=True))
    yield copy_weights(SCI(), sci), lambda image: (image / sci.enhance(image)).clamp(0, 1)
    directory, name = clones / "SNR-Aware-Low-Light-Enhance", "low_light_transformer"
    snr_aware = load_class(directory, f"models/archs/{name}.py", name)(front_RBs=1, back_RBs=1, HR_in=True)
    yield copy_weights(SNRAware(), snr_aware), lambda image: snr_aware(image, compute_snr_mask(image))
    dark_ir = load_class(clones / "DarkIR/archs", "DarkIR.py", "DarkIR")()
    yield copy_weights(DarkIR(), dark_ir), dark_ir


def measure_seconds(forward: Forward, image: Tensor) -> float:
    """Return the shortest of the calls that fit in a second."""
    seconds: list[float] = []
    while sum(seconds) < 1:
        start_time = time.process_time()
        forward(image)
        seconds.append(time.process_time() - start_time)
    return min(seconds)


def compute_mean_psnr(forward: Forward, root: Path) -> float:
    images, scores = find_split(root, root, "test"), []
    for low, high in (map(to_tensor, images.load(pair)) for pair in images.pairs):
        result = (255 * forward(low[None].contiguous())[0].clamp(0, 1)).round() / 255
        scores.append(-10 * (result - high).square().mean().log10())
    return torch.stack(scores).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("lol", type=Path, nargs="?")
    parser.add_argument("--networks", nargs="+", default=["ZeroDCE", "SCI", "SNRAware", "DarkIR"])
    arguments = parser.parse_args()
    Tensor.cuda = lambda tensor: tensor  # the authors' SNR-Aware moves a constant to the GPU
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.set_grad_enabled(False)
    for network, upstream in iterate_networks(arguments.clones):
        if (name := type(network).__name__) not in arguments.networks:
            continue
        image = torch.rand(1, 3, 64, 64) / 5
        print(f"{name}: differs by {(network(image) - upstream(image)).abs().max():.1e}")  # also the warm-up
        for size in SIZES:
            ours, theirs = (measure_seconds(forward, torch.rand(1, 3, *size) / 5) for forward in (network, upstream))
            print(f"  {size}: {ours:.3f} s, the authors' {theirs:.3f} s, {theirs / ours:.1f}x", flush=True)
        if arguments.lol and name == "ZeroDCE":
            print(f"  the authors' PSNR: {compute_mean_psnr(upstream, arguments.lol):.3f} dB")
