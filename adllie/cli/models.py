"""`adllie models`"""

import argparse

from adllie import console
from adllie_arch.weights.published import PACKAGED_MODELS, PUBLISHED_WEIGHTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def _print_entry(name: str, fields: dict[str, str]) -> None:
    console.print_result(name)
    for label, value in fields.items():
        console.print_result(f"  {label:<14}{value}")


def run(arguments: argparse.Namespace) -> None:
    for name, model in PACKAGED_MODELS.items():
        fields = {
            "source": f"packaged with adllie: {model.network}, trained by {model.recipe}.yml",
            "licence": "MIT",
            "training set": model.training_set,
            "LOL-v1 PSNR": "not measured" if model.psnr is None else f"{model.psnr:.2f} dB",
        }
        _print_entry(name, fields)
    for name, weights in PUBLISHED_WEIGHTS.items():
        fields = {
            "source": weights.source,
            "SHA-256": weights.sha256 or "not pinned",
            "licence": weights.licence,
            "training set": weights.training_set,
            "LOL-v1 PSNR": weights.reference_psnr,
            "reproduced": "not tried" if weights.reproduced_psnr is None else f"{weights.reproduced_psnr:.2f} dB",
        }
        _print_entry(name, fields)
