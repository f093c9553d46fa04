"""LEDNet (Zhou, Li and Loy, ECCV 2022, arXiv 2202.03373): the encoder brightens, and predicts the decoder's filters."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site
from adllie_arch.cpu.patches import add_residual, concat_and_apply, in_patches
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError, suggest_alternative
from adllie_arch.layers.basic import Float32Conv, conv
from adllie_arch.precision import float32, promote_to_float32

ValueRange = Literal["unit", "signed"]
_GRID_SIZES = (1, 2, 3, 6)
_KERNEL_SIZE = 5  # of the predicted kernels
_MAX_PROBE_ERROR, _MIN_PROBE_ERROR_RATIO = 0.8, 1.3  # for the value range that fits; of the other's error to it


class Blur(nn.Module):
    """Downsamples by 2 after a binomial low-pass filter."""

    filt: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        taps = torch.tensor([0.25, 0.5, 0.25])
        self.register_buffer("filt", taps.outer(taps).repeat(channels, 1, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(F.pad(features, (1, 1, 1, 1), mode="reflect"), self.filt, stride=2, groups=len(self.filt))


class Resample(nn.Module):
    """Changes size and width, as the sum of a learned path and a linear one."""

    def __init__(self, in_channels: int, out_channels: int, *, up: bool) -> None:
        super().__init__()
        top = [conv(in_channels, in_channels, 1, bias=False), nn.PReLU()]
        project = conv(in_channels, out_channels, 1, bias=False)
        if up:
            top += [
                nn.ConvTranspose2d(in_channels, in_channels, 3, 2, padding=1, output_padding=1, bias=False),
                nn.PReLU(),
            ]
            # Upstream upsamples first. The two commute, and the identity keeps the convolution's key.
            bot = [nn.Identity(), project, nn.Upsample(scale_factor=2, mode="bilinear")]
        else:
            top += [conv(in_channels, in_channels, 3, bias=False), nn.PReLU(), Blur(in_channels)]
            bot = [Blur(in_channels), project]
        self.top = nn.Sequential(*top, conv(in_channels, out_channels, 1, bias=False))
        self.bot = nn.Sequential(*bot)

    def _sum_paths(self, features: Tensor) -> Tensor:
        return self.top(features) + self.bot(features)

    def forward(self, features: Tensor) -> Tensor:
        return in_patches(self._sum_paths, features, halo=2, multiple=2)


def _build_body(channels: int) -> nn.Sequential:
    return nn.Sequential(conv(channels, channels, 3), nn.PReLU(), conv(channels, channels, 3))


class EncoderBlock(nn.Module):
    def __init__(self, channels: int, down_to: int | None = None) -> None:
        super().__init__()
        self.body1 = _build_body(channels)
        self.body2 = nn.Sequential(conv(channels, channels, 3), nn.PReLU())
        self.reshape_conv = Resample(channels, down_to, up=False) if down_to else nn.Identity()

    def _apply_body(self, features: Tensor) -> Tensor:
        return self.body2(features + self.body1(features))

    def forward(self, features: Tensor) -> Tensor:
        return self.reshape_conv(in_patches(self._apply_body, features, halo=3))


class DecoderBlock(nn.Module):
    def __init__(self, channels: int, up_from: int | None = None) -> None:
        super().__init__()
        self.reshape_conv = Resample(up_from, channels, up=True) if up_from else nn.Identity()
        self.body1, self.body2 = _build_body(channels), _build_body(channels)

    def forward(self, features: Tensor) -> Tensor:
        return add_residual(self.body2, add_residual(self.body1, self.reshape_conv(features), halo=2), halo=2)


def _apply_separable(features: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Multiply each channel by `rows` on the left and by the transpose of `columns` on the right."""
    pixels = features.permute(0, 2, 3, 1)
    return (columns @ (rows @ pixels.flatten(2)).unflatten(2, pixels.shape[2:])).permute(0, 3, 1, 2)


class GridPool(nn.Module):
    """Adaptive average pooling as two matrix products: PyTorch's own backward pass uses atomics on CUDA."""

    def __init__(self, cell_count: int) -> None:
        super().__init__()
        self.cell_count = cell_count

    def compute_matrix(self, size: int, like: Tensor) -> Tensor:
        cell, pixel = torch.arange(self.cell_count, device=like.device)[:, None], torch.arange(size, device=like.device)
        overlap = ((cell * size < (pixel + 1) * self.cell_count) & (pixel * self.cell_count < (cell + 1) * size)).to(
            like.dtype
        )
        return overlap / overlap.sum(1, keepdim=True)

    @float32
    def forward(self, features: Tensor) -> Tensor:
        return _apply_separable(features, *(self.compute_matrix(size, features) for size in features.shape[2:]))


@float32
def _resize_grid(grid: Tensor, height: int, width: int) -> Tensor:
    """Resize bilinearly with aligned corners. Uses matrix products: atomic adds would contend on a few cells."""

    def compute_matrix(cell_count: int, size: int) -> Tensor:
        position = torch.linspace(0, cell_count - 1, size, dtype=grid.dtype, device=grid.device)[:, None]
        return (1 - (position - torch.arange(cell_count, device=grid.device)).abs()).clamp_min(0)

    return _apply_separable(grid, compute_matrix(grid.shape[2], height), compute_matrix(grid.shape[3], width))


class Pyramid(nn.Module):
    """Pyramid pooling: adds global context to each pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.features = nn.ModuleList(
            nn.Sequential(GridPool(cell_count), conv(channels, channels // len(_GRID_SIZES), 1, bias=False), nn.PReLU())
            for cell_count in _GRID_SIZES
        )
        self.fuse = nn.Sequential(conv(2 * channels, channels, 3, bias=False), nn.PReLU())

    def forward(self, features: Tensor) -> Tensor:
        context = [_resize_grid(branch(features), *features.shape[2:]).to(features.dtype) for branch in self.features]
        return concat_and_apply(self.fuse, features, *context, halo=1)


class Curve(nn.Module):
    """Brightens features by three quadratic curves of predicted strength. The result lies in [0, 1]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.predict_a = nn.Sequential(
            conv(channels, channels, 5), nn.ReLU(), conv(channels, channels, 3), nn.ReLU(), conv(channels, 3, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        level = promote_to_float32(features).clamp(0, 1)  # bf16 is coarse near 1
        for strength in promote_to_float32(self.predict_a(features)).sigmoid().split(1, 1):
            level = level.addcmul(strength * level, 1 - level)
        return level


class DynamicFilter(nn.Module):
    """Filters each channel and pixel with a kernel of its own, predicted from the encoder's features."""

    def __init__(self, channels: int, connection: bool) -> None:
        super().__init__()
        self.connection = connection
        hidden = [layer for _ in range(3) for layer in (conv(channels, channels, 3), nn.ReLU())]
        for index, layer in enumerate([*hidden, conv(channels, _KERNEL_SIZE**2 * channels, 1)]):
            self.add_module(str(index), layer)

    def forward(self, features: Tensor, encoded: Tensor) -> Tensor:
        *layers, head = self.children()
        hidden = encoded
        for layer in layers:
            hidden = layer(hidden)
        # Regroup the head by kernel row, then column, so that kernels and unfolded features are never stored in full.
        weights, biases = (
            tensor.unflatten(0, (-1, _KERNEL_SIZE, _KERNEL_SIZE)).movedim(0, 2).flatten(1, 2)
            for tensor in head.parameters()
        )

        def filter_patch(features: Tensor, hidden: Tensor) -> Tensor:
            height, width = features.shape[2:]
            padded = F.pad(promote_to_float32(features), (_KERNEL_SIZE // 2,) * 4, mode="replicate")
            total = torch.zeros_like(features, dtype=padded.dtype)
            for row, (weight, bias) in enumerate(zip(weights.unbind(), biases.unbind(), strict=True)):
                for column, tap in enumerate(F.conv2d(hidden, weight, bias).chunk(_KERNEL_SIZE, 1)):
                    total = total.addcmul(tap, padded[..., row : row + height, column : column + width])
            return F.leaky_relu(total, 0.2)

        filtered = in_patches(filter_patch, features, hidden, halo=_KERNEL_SIZE // 2)
        return filtered + encoded if self.connection else filtered


def _make_dark_probe() -> Tensor:
    """Return a (1, 3, 64, 64) image of grey squares, with levels from black to 0.12."""
    levels = 0.12 * (7 * torch.arange(16) % 16) / 15
    return F.interpolate(levels.view(1, 1, 4, 4), scale_factor=16).expand(1, 3, -1, -1)


def _compute_probe_error(probe: Tensor, output: Tensor) -> float:
    """Return the L1 distance from `output` to the closest brightened `probe`, scaled so that a flat output has 1."""
    means = torch.linspace(0.1, 0.7, 31).view(-1, 1, 1, 1)
    curves = (probe**gamma for gamma in (0.5, 0.75, 1.0))
    targets = torch.cat([(means * curve / curve.mean()).clamp_max(1) for curve in curves])
    contrasts = (targets - targets.flatten(1).median(1).values.view(-1, 1, 1, 1)).abs().mean((1, 2, 3))
    errors = (targets - output).abs().mean((1, 2, 3)) / contrasts
    return errors.nan_to_num(torch.inf).min().item()


class LEDNet(Backbone):
    """Side output, in training mode: "side", the encoder's image at an eighth of the size.

    `value_range` belongs to the weights: "unit" for the paper's lednet.pth, "signed" for those that upstream's option
    files train on [-1, 1]. Inputs and outputs are on [0, 1] either way.
    """

    size_multiple = 8
    traceless = ("value_range", "connection")

    def __init__(
        self, channels: Sequence[int] = (32, 64, 128, 128), connection: bool = False, value_range: ValueRange = "unit"
    ) -> None:
        super().__init__()
        if len(channels) != 4 or min(channels) < 1 or any(width % len(_GRID_SIZES) for width in channels[1:]):
            raise UserError(f"channels must list 4 positive widths, the last 3 being multiples of 4, got {channels}")
        if value_range not in get_args(ValueRange):
            raise UserError(
                f"unknown value_range '{value_range}': {suggest_alternative(str(value_range), get_args(ValueRange))}"
            )
        self.channels, self.signed = tuple(channels), value_range == "signed"
        full, half, quarter, eighth = channels
        self.E_block1 = nn.Sequential(conv(3, full, 3), nn.PReLU(), EncoderBlock(full, down_to=half))
        self.E_block2 = EncoderBlock(half, down_to=quarter)
        self.E_block3 = EncoderBlock(quarter, down_to=eighth)
        self.side_out = Float32Conv(eighth, 3, 3, padding=1)
        self.bottleneck_input = nn.Identity()  # a site that affects neither the side image nor the kernels
        self.M_block1, self.M_block2 = EncoderBlock(eighth), EncoderBlock(eighth)
        self.conv_fac_k3, self.conv_fac_k2, self.conv_fac_k1 = (DynamicFilter(n, connection) for n in channels[:0:-1])
        self.conv_1c, self.conv_2c, self.conv_3c = (Curve(width) for width in channels[1:])
        self.PPM1, self.PPM2, self.PPM3 = (Pyramid(width) for width in channels[1:])
        self.D_block3 = DecoderBlock(eighth)
        self.D_block2 = DecoderBlock(quarter, up_from=eighth)
        self.D_block1 = DecoderBlock(half, up_from=quarter)
        # With no image residual, a bf16 result would move in steps of a whole 8-bit level.
        self.D_block0 = nn.Sequential(DecoderBlock(full, up_from=half), Float32Conv(full, 3, 3, padding=1))

    def restore(self, image: Tensor) -> Outputs:
        half = self.conv_1c(self.PPM1(self.E_block1(2 * image - 1 if self.signed else image)))
        quarter = self.conv_2c(self.PPM2(self.E_block2(half)))
        eighth = self.conv_3c(self.PPM3(self.E_block3(quarter)))
        features = self.M_block2(self.M_block1(self.bottleneck_input(eighth)))
        features = self.conv_fac_k3(self.D_block3(features), eighth)
        features = self.conv_fac_k2(self.D_block2(features), quarter)
        features = self.conv_fac_k1(self.D_block1(features), half)
        outputs = {"image": self.D_block0(features)}
        if self.training:
            side = self.side_out(eighth)
            # DDP waits for a gradient to side_out even when no loss reads the side image.
            outputs = {"image": outputs["image"] + 0 * side.mean(), "side": side}
        return {name: (output + 1) / 2 for name, output in outputs.items()} if self.signed else outputs

    @torch.no_grad()
    def infer_traceless_option(self, name: str) -> ValueRange | None:
        """Return the `value_range` under which the weights brighten a dark probe image and preserve its content."""
        if name != "value_range":
            return None
        probe, was_signed, errors = _make_dark_probe(), self.signed, []
        for value_range in get_args(ValueRange):
            self.signed = value_range == "signed"
            output = self.restore(probe.to(self.side_out.weight))["image"]
            errors.append((_compute_probe_error(probe, output.cpu()), value_range))
        self.signed = was_signed
        (error, value_range), (other_error, _) = sorted(errors)
        if error > _MAX_PROBE_ERROR or other_error < _MIN_PROBE_ERROR_RATIO * error:
            raise UserError(
                "LEDNet's value_range is not recorded and cannot be inferred from its output: pass value_range, "
                "--set value_range=... or network_g.value_range, as unit for lednet.pth or signed for a retrained model"
            )
        return value_range

    def side_targets(self, image: Tensor, reference: Tensor) -> Outputs:
        return {"side": F.interpolate(reference, scale_factor=1 / 8, mode="bicubic")}

    def sites(self) -> list[Site]:
        full, half, quarter, eighth = self.channels
        return [
            Site("bottleneck_input", eighth, bottleneck=True),
            Site("D_block2.reshape_conv", quarter),
            Site("D_block1.reshape_conv", half),
            Site("D_block0.0.reshape_conv", full),
        ]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """`connection` and `value_range` cannot be inferred from the state dict."""
        layers = ("E_block1.0", "PPM1.fuse.0", "PPM2.fuse.0", "PPM3.fuse.0")
        return {"channels": [state[f"{layer}.weight"].shape[0] for layer in layers]}


class LEDNetPlus(Plus, LEDNet):
    """LEDNet with the noise predictor and DA-MoE."""
