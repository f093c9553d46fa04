"""`python -m adllie.weights CHECKPOINT [NAME]`: stores a checkpoint's EMA weights, in float16, as a packaged model."""

import argparse

from adllie_arch.checkpoint import read_checkpoint
from adllie_arch.checkpoint_file import FORMAT
from adllie_arch.weights import MODEL_NAMES, get_packaged_path
from adllie_model.training.weights import save_atomically

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m adllie.weights", description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("name", nargs="?", choices=MODEL_NAMES, default="default")
    arguments = parser.parse_args()

    state, network_options = read_checkpoint(arguments.checkpoint)
    half_state = {name: value.half() if value.is_floating_point() else value for name, value in state.items()}
    content = {"params": half_state, "adllie": {"format": FORMAT, "network": network_options}}
    save_atomically(content, get_packaged_path(arguments.name))
