"""The two-dimensional Mamba block of RetinexMamba, Wave-Mamba and CWNet."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.cpu.patches import in_patches
from adllie_arch.layers.basic import ChannelNorm, PixelLinear, build_depthwise_conv
from adllie_arch.precision import promote_to_float32
from adllie_arch.scan.op import selective_scan
from adllie_arch.scan.operands import Operands
from adllie_arch.scan.routes import scan_routes


def _init_uniform(*shape: int) -> nn.Parameter:
    bound = shape[-1] ** -0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class ScanMixer(nn.Module):
    """Mixes the pixels of (B, C, H, W) by a gated selective scan in four directions, or in CWNet's six."""

    def __init__(self, channels: int, inner_channels: int, state_size: int, directions: int = 4) -> None:
        super().__init__()
        if directions not in (4, 6):
            raise ValueError(f"directions must be 4 or 6, got {directions}")
        rank = math.ceil(channels / 16)
        self.x_proj_weight = _init_uniform(directions, rank + 2 * state_size, inner_channels)
        self.dt_projs_weight = _init_uniform(directions, inner_channels, rank)
        step = torch.empty(directions, inner_channels).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_projs_bias = nn.Parameter(step.expm1().log())  # the inverse of softplus
        self.A_logs = nn.Parameter(torch.arange(1.0, state_size + 1).log().repeat(directions * inner_channels, 1))
        self.Ds = nn.Parameter(torch.ones(directions * inner_channels))
        self.in_proj = PixelLinear(channels, 2 * inner_channels, bias=False)
        self.conv2d = build_depthwise_conv(inner_channels)
        self.out_norm = ChannelNorm(inner_channels)
        self.out_proj = PixelLinear(inner_channels, channels, bias=False)

    def _scan(self, features: Tensor) -> Tensor:
        height, width = features.shape[2:]
        directions, inner_channels = self.dt_projs_bias.shape
        u = features.flatten(2).mT
        # The projection acts on each pixel alone, so one product serves all directions before any reordering.
        coefficients = F.linear(u, self.x_proj_weight.flatten(0, 1)).unflatten(2, (directions, -1))
        A, D = (
            -promote_to_float32(self.A_logs).exp().view(directions, inner_channels, -1).mT,
            self.Ds.view(directions, inner_channels),
        )
        routes = scan_routes(height, width, directions, u.device)
        y = selective_scan(Operands(u, coefficients, self.dt_projs_weight, self.dt_projs_bias, A, D, *routes))
        return y.unflatten(1, (height, width)).permute(0, 3, 1, 2)

    def _project_values(self, features: Tensor, weight: Tensor) -> Tensor:
        return F.silu(self.conv2d(F.conv2d(features, weight)))

    def _gate_and_project(self, features: Tensor, scanned: Tensor, weight: Tensor) -> Tensor:
        return self.out_proj(self.out_norm(scanned) * F.silu(F.conv2d(features, weight)))

    def forward(self, features: Tensor) -> Tensor:
        # The gate is projected only after the scan, which lowers peak memory.
        value_weight, gate_weight = self.in_proj.weight[:, :, None, None].chunk(2)
        scanned = self._scan(in_patches(partial(self._project_values, weight=value_weight), features, halo=1))
        return in_patches(partial(self._gate_and_project, weight=gate_weight), features, scanned)
