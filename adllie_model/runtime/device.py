"""Chooses the device that a command runs on."""

import torch

from adllie_arch.errors import UserError


def choose_device(name: str | torch.device | None = None, dtype: torch.dtype = torch.float32) -> torch.device:
    """Return the named device, which must support `dtype`. The default is CUDA if it is available, else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, dtype=dtype, device=name)
        probe.item()  # the meta device allocates, but holds no values
    except Exception as error:  # each backend has its own exception type
        raise UserError(f"device '{name}' is unavailable: omit --device, or pass cpu or cuda:N") from error
    return probe.device
