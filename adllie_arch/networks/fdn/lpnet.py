"""LPNet: a small squeeze-and-excitation ResNet that predicts one brightness per image."""

import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.layers.basic import conv, pool_with_padding
from adllie_arch.precision import float32


class BatchNorm(nn.BatchNorm2d):
    """Uses the running statistics for a batch with one value per channel, as a single 32 x 32 crop produces."""

    def forward(self, features: Tensor) -> Tensor:
        if features.numel() == self.num_features:
            return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(features)


def _build_normed_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        conv(in_channels, out_channels, kernel_size, stride=stride, bias=False), BatchNorm(out_channels)
    )


class Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        inner, squeezed = out_channels // 2, out_channels // 16
        self.conv1 = _build_normed_conv(in_channels, inner, 1, stride)
        self.conv2 = _build_normed_conv(inner, inner, 3)
        self.conv3 = _build_normed_conv(inner, out_channels, 1)
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else _build_normed_conv(in_channels, out_channels, 1, stride)
        )
        self.se = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            conv(out_channels, squeezed, 1),
            nn.ReLU(),
            conv(squeezed, out_channels, 1),
            nn.Sigmoid(),
        )

    def forward(self, features: Tensor) -> Tensor:
        branch = self.conv3(F.relu(self.conv2(F.relu(self.conv1(features)))))
        return F.relu(branch * self.se(branch) + self.shortcut(features))


def _build_stage(in_channels: int, block_count: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        Block(in_channels, 2 * in_channels, stride),
        *(Block(2 * in_channels, 2 * in_channels) for _ in range(block_count - 1)),
    )


class LPNet(nn.Module):
    """Maps an RGB batch to (B, 1) in (0, 1)."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = _build_normed_conv(3, 16, 7, stride=2)
        self.conv2 = _build_stage(16, block_count=3, stride=1)
        self.conv3 = _build_stage(32, block_count=3, stride=2)
        self.conv4 = _build_stage(
            64, block_count=6, stride=6
        )  # 6 is the stride that the published weights were trained with
        self.fc = nn.Sequential(nn.Linear(128, 128))
        self.fc2 = nn.Sequential(nn.Linear(128, 1), nn.Sigmoid())

    @float32  # the result scales the whole image
    def predict_brightness(self, features: Tensor) -> Tensor:
        return self.fc2(self.fc(features.mean((2, 3))))

    def forward(self, image: Tensor) -> Tensor:
        features = pool_with_padding(F.relu(self.conv1(image)), 1, stride=2)
        return self.predict_brightness(self.conv4(self.conv3(self.conv2(features))))
