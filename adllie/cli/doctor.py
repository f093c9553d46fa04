"""`adllie doctor`: reports the installation, or checks the fast paths on a device."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
from pathlib import Path

from adllie import console
from adllie.cli.argument_types import parse_path
from adllie.cli.shared_arguments import add_device_argument
from adllie_arch.errors import UserError


def _is_hook_active() -> bool:
    """Check in a new interpreter, because this one has imported adllie explicitly."""
    probe = "import sys; sys.exit('adllie_model.host.hook' not in sys.modules)"
    return subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    gpu_help = "check and time tiling, the kernels, a training step and a resume; a failed check exits with status 1"
    parser.add_argument("--gpu", action="store_true", help=gpu_help)
    add_device_argument(parser)
    option_help = "check and time only the training step of these option files, such as train_FourLLIE_plus"
    parser.add_argument("-opt", type=parse_path, nargs="+", default=[], metavar="FILE", help=option_help)


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie_model.host.dependency import import_basicsr
    from adllie_model.runtime.acceleration import choose_tuning
    from adllie_model.runtime.device import choose_device

    device = choose_device(arguments.device)
    device_name = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if device.type == "cuda" else "CPU"
    if arguments.gpu or arguments.opt:
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        elif arguments.device == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
        else:
            raise UserError("the checks need a CUDA device that PyTorch supports: pass --device cpu to run them there")
        import_basicsr()
        from adllie.diagnostics import generate_report

        for line in generate_report(device, arguments.opt):
            console.print_result(line)  # at once, as a fault in a driver can end the process
        return
    console.print_result(f"Python    {platform.python_version()}, PyTorch {torch.__version__}")
    console.print_result(f"adllie    {Path(__file__).parents[1]}")
    console.print_result(f"device    {device_name}; training step: {choose_tuning('auto', device)}")
    inactive_status = "not active (ADLLIE_HOOK=0, or no adllie.pth): use `adllie train` and `adllie test`, or reinstall"
    console.print_result(f"hook      {'active' if _is_hook_active() else inactive_status}")
    basicsr = import_basicsr()
    console.print_result(
        f"BasicSR   {getattr(basicsr, '__version__', '(unknown version)')} in {', '.join(basicsr.__path__)}"
    )
    try:
        registries = importlib.import_module("basicsr.utils.registry")
        components = importlib.import_module("adllie_model.host.registry").COMPONENTS
        builders = importlib.import_module("adllie_model.plugin.builders")
    except ImportError as error:
        raise UserError(f"this BasicSR is incompatible with adllie ({error}): install stock BasicSR") from error
    for registry_name, entries in components.items():
        registered_entries = builders.get_registry_entries(getattr(registries, registry_name))
        names = [
            name + ("" if registered_entries.get(name) is entry else " (registered by other code)")
            for name, entry in entries.items()
        ]
        console.print_result(f"{registry_name.partition('_')[0].lower():9} {', '.join(names)}")
