"""The definition of the scan, one step at a time. The other paths are tested against it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from adllie_arch.scan.operands import Operands


def compute_reference_scan(operands: Operands) -> Tensor:
    """Compute `selective_scan` slowly, differentiable by autograd."""
    result = torch.zeros_like(operands.u)
    for k, (read, write) in enumerate(zip(operands.reads, operands.writes, strict=True)):
        u = operands.u[:, read]
        r, B, C = operands.split(operands.coefficients[:, read, k])
        step = F.softplus(r @ operands.weight[k].mT + operands.bias[k])
        h, y = u.new_zeros(()), []
        for t in range(len(read)):
            h = (step[:, t, None] * operands.A[k]).exp() * h + B[:, t, :, None] * (step[:, t] * u[:, t])[:, None]
            y.append((C[:, t, :, None] * h).sum(1) + operands.D[k] * u[:, t])
        result = result.index_add(1, write, torch.stack(y, 1))
    return result
