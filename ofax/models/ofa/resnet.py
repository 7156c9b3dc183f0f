"""OFA's image trunk: timm's bottleneck ResNet with three stages, so a stride of 16.

Frozen BatchNorm is an affine map, so it is folded into the convolution before it. Its gain and
bias still get their gradients, and a pass over the feature map, and a copy of it, are saved.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from timm.models.resnet import Bottleneck, ResNet
from torch import Tensor, nn

from ofax.hardware import autocast_dtype
from ofax.models.ofa.block import Block
from ofax.models.ofa.convolution import convolve

Pair = tuple[nn.Conv2d, Any]
"""A convolution, and the BatchNorm after it."""
Filter = tuple[Tensor, Tensor]
"""The weight and the bias of one convolution that does the work of both."""


def fold(pairs: Sequence[Pair]) -> dict[nn.Conv2d, Filter]:
    """The trunk has up to 145 convolutions, but few shapes. Those of a shape are folded as one."""
    alike: dict[torch.Size, list[Pair]] = defaultdict(list)
    for conv, norm in pairs:
        alike[conv.weight.shape].append((conv, norm))
    filters: dict[nn.Conv2d, Filter] = {}
    for group in alike.values():
        convs, norms = zip(*group, strict=True)
        gain, bias, mean, variance = (
            torch.stack([getattr(norm, name) for norm in norms])
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        gain, dtype = gain * torch.rsqrt(variance + norms[0].eps), autocast_dtype(gain.device)
        weights = torch.stack([conv.weight for conv in convs]) * gain[..., None, None, None]
        folded = zip(weights.to(dtype), (bias - mean * gain).to(dtype), strict=True)
        filters.update(zip(convs, folded, strict=True))
    return filters


def _apply(pair: Pair, folded: Filter | None, x: Tensor) -> Tensor:
    conv, norm = pair
    return norm(conv(x)) if folded is None else convolve(conv, x, *folded)


class FoldedBottleneck(Block, Bottleneck):
    conv1: nn.Conv2d
    conv2: nn.Conv2d
    conv3: nn.Conv2d
    downsample: Any

    def pairs(self) -> list[Pair]:
        main = [(self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)]
        return main + (
            [] if self.downsample is None else [(self.downsample[0], self.downsample[1])]
        )

    def compute(self, x: Tensor, filters: Sequence[Filter | None]) -> Tensor:
        first, second, third, *shortcut = zip(self.pairs(), filters, strict=True)
        y = _apply(*third, _apply(*second, _apply(*first, x).relu_()).relu_())
        return y.add_(_apply(*shortcut[0], x) if shortcut else x).relu_()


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
        stem, blocks = (self.conv1, self.bn1), [*self.layer1, *self.layer2, *self.layer3]
        pairs = [stem, *(pair for block in blocks for pair in block.pairs())]
        filters = {} if self.bn1.training else fold(pairs)
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        x = _apply(stem, filters.get(self.conv1), pixels)
        x = self.maxpool(x).relu_()  # The two commute, and this order does a quarter of the work.
        for block in blocks:
            x = block(x, [filters.get(conv) for conv, _ in block.pairs()])
        return x.flatten(2).transpose(1, 2)
