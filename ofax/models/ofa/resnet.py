"""OFA's image trunk: timm's bottleneck ResNet with three stages, so a stride of 16.

Frozen BatchNorm is an affine map, so it is folded into the convolution before it. Its gain and
bias still get their gradients, and a pass over the feature map, and a copy of it, are saved.
"""

from typing import Any

import torch
from timm.models.resnet import Bottleneck, ResNet
from torch import Tensor, nn

from ofax.models.ofa.block import Block
from ofax.models.ofa.convolution import convolve


def _convolve(conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    if norm.training:
        return norm(conv(x))
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    weight, bias = conv.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain
    return convolve(conv, x, weight, bias)


class FoldedBottleneck(Block, Bottleneck):
    conv1: nn.Conv2d
    conv2: nn.Conv2d
    conv3: nn.Conv2d
    bn1: nn.BatchNorm2d
    bn2: nn.BatchNorm2d
    bn3: nn.BatchNorm2d
    downsample: Any

    def compute(self, x: Tensor) -> Tensor:
        y = _convolve(self.conv1, self.bn1, x).relu_()
        y = _convolve(self.conv2, self.bn2, y).relu_()
        y = _convolve(self.conv3, self.bn3, y)
        if self.downsample is not None:
            x = _convolve(self.downsample[0], self.downsample[1], x)
        return y.add_(x).relu_()


class Trunk(ResNet):
    def __init__(self, blocks: tuple[int, int, int], width: int) -> None:
        channels = (width, 2 * width, 4 * width)
        super().__init__(
            FoldedBottleneck, blocks, channels=channels, num_classes=0, zero_init_last=False
        )
        self.frozen_statistics = False

    def train(self, mode: bool = True) -> "Trunk":
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.train(mode and not self.frozen_statistics)
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        """Images [B, 3, R, R] to patches [B, (R/16)², channels], row by row."""
        x = _convolve(self.conv1, self.bn1, pixels.contiguous(memory_format=torch.channels_last))
        x = self.maxpool(x).relu_()  # The two commute, and this order does a quarter of the work.
        return self.layer3(self.layer2(self.layer1(x))).flatten(2).transpose(1, 2)
