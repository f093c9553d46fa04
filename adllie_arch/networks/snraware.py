"""SNR-Aware (Xu et al., CVPR 2022): convolutions restore regions of high SNR, and a transformer the others."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, count_children
from adllie_arch.cpu.patches import concat_and_apply
from adllie_arch.defence.plus import Plus
from adllie_arch.layers.basic import ResidualBlock, ShuffleUp, apply_leaky_relu, compute_luma, conv
from adllie_arch.precision import float32

_TOKEN_SIDE, _HEAD_COUNT = 4, 8


class MaskedAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_qs, self.w_ks, self.w_vs = (nn.Linear(width, width // 2, bias=False) for _ in range(3))
        self.fc = nn.Linear(width // 2, width, bias=False)
        self.layer_norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, tokens: Tensor, key_mask: Tensor) -> Tensor:
        """Attend to the keys that are True in the (B, 1, 1, N) `key_mask`, or uniformly to all if none is."""
        normalized = self.layer_norm(tokens)
        query, key, value = (
            layer(normalized).unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2)
            for layer in (self.w_qs, self.w_ks, self.w_vs)
        )
        has_keys = key_mask.any(3, keepdim=True)
        attended = F.scaled_dot_product_attention(query * has_keys, key, value, key_mask | ~has_keys)
        return tokens + self.fc(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.layer_norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.w_2(self.w_1(self.layer_norm(tokens)).relu())


class PatchTransformer(nn.Module):
    def __init__(self, channels: int, layer_count: int) -> None:
        super().__init__()
        width = channels * _TOKEN_SIDE**2
        self.layer_stack = nn.ModuleList(
            nn.ModuleDict({"slf_attn": MaskedAttention(width), "pos_ffn": FeedForward(width)})
            for _ in range(layer_count)
        )

    def forward(self, features: Tensor, snr: Tensor) -> Tensor:
        key_mask = F.avg_pool2d(snr, _TOKEN_SIDE).flatten(2)[:, None] > 0.5
        packed = F.pixel_unshuffle(features, _TOKEN_SIDE)
        tokens = packed.flatten(2).transpose(1, 2)
        for layer in self.layer_stack:
            tokens = layer.get_submodule("pos_ffn")(layer.get_submodule("slf_attn")(tokens, key_mask))
        return F.pixel_shuffle(tokens.transpose(1, 2).reshape(packed.shape), _TOKEN_SIDE)


@float32
def _compute_snr_map(image: Tensor) -> Tensor:
    """Return the signal-to-noise map at a quarter of the size, relative to each sample's maximum."""
    luma = compute_luma(image)
    signal = F.avg_pool2d(F.pad(luma, (2, 2, 2, 2), mode="reflect"), 5, 1)
    ratio = signal / ((luma - signal).abs() + 1e-4)
    return (ratio[..., ::4, ::4] / (ratio.amax((2, 3), keepdim=True) + 1e-4)).clamp(0, 1)


class SNRAware(Backbone):
    """Computes the SNR map itself, from the 5 x 5 box blur that upstream's data loader applies."""

    size_multiple = 4 * _TOKEN_SIDE

    def __init__(self, nf: int = 64, front_RBs: int = 1, back_RBs: int = 1, n_layers: int = 6) -> None:
        super().__init__()
        self.nf = nf
        self.conv_first_1 = conv(3, nf, 3)
        self.conv_first_2, self.conv_first_3 = (conv(nf, nf, 3, stride=2) for _ in range(2))
        self.feature_extraction, self.recon_trunk, self.recon_trunk_light = (
            nn.Sequential(*(ResidualBlock(nf) for _ in range(count))) for count in (front_RBs, back_RBs, 6)
        )
        self.transformer = PatchTransformer(nf, n_layers)
        self.upconv1, self.upconv2 = ShuffleUp(nf), ShuffleUp(nf)
        self.HRconv = conv(2 * nf, nf, 3)
        self.conv_last = conv(nf, 3, 3)

    def restore(self, image: Tensor) -> Outputs:
        full = F.leaky_relu_(self.conv_first_1(image), 0.1)
        half = apply_leaky_relu(self.conv_first_2(full))
        quarter = apply_leaky_relu(self.conv_first_3(half))
        features, snr = self.feature_extraction(quarter), _compute_snr_map(image)
        features = snr * self.recon_trunk_light(features) + (1 - snr) * self.transformer(features, snr)
        features = self.upconv2(self.upconv1(self.recon_trunk(features), quarter), half)
        return {"image": image + concat_and_apply(self._apply_head, features, full, halo=2)}

    def _apply_head(self, concatenated: Tensor) -> Tensor:
        return self.conv_last(apply_leaky_relu(self.HRconv(concatenated)))

    def sites(self) -> list[Site]:
        decoder = [Site(name, self.nf) for name in ("upconv1", "upconv2")]
        return [Site("feature_extraction", self.nf, bottleneck=True), *decoder]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {
            "nf": state["transformer.layer_stack.0.slf_attn.fc.weight"].shape[0] // _TOKEN_SIDE**2,
            "front_RBs": count_children(state, "feature_extraction"),
            "back_RBs": count_children(state, "recon_trunk"),
            "n_layers": count_children(state, "transformer.layer_stack"),
        }


class SNRAwarePlus(Plus, SNRAware):
    """SNR-Aware with the noise predictor and DA-MoE."""
