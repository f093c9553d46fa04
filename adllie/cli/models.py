"""`adllie models`"""

import argparse

from adllie import console
from adllie_arch.weights import MODEL_NAMES
from adllie_arch.weights.published import PUBLISHED_WEIGHTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def run(arguments: argparse.Namespace) -> None:
    for name in MODEL_NAMES:
        console.print_result(f"{name}: packaged with adllie")
    for name, weights in PUBLISHED_WEIGHTS.items():
        fields = {
            "source": weights.source,
            "SHA-256": weights.sha256 or "not pinned",
            "licence": weights.licence,
            "training set": weights.training_set,
            "LOL-v1 PSNR": weights.reference_psnr,
            "reproduced": "not tried" if weights.reproduced_psnr is None else f"{weights.reproduced_psnr:.2f} dB",
        }
        console.print_result(name)
        for label, value in fields.items():
            console.print_result(f"  {label:<14}{value}")
