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

from ofax.common.hardware import autocast_dtype
from ofax.models.ofa.block import Block
from ofax.models.ofa.cpu.convolution import convolve
from ofax.models.ofa.cpu.kernels import on_plain_cpu

Pair = tuple[nn.Conv2d, Any]
"""A convolution, and the BatchNorm after it."""
Filter = tuple[Tensor, Tensor]
"""The weight and the bias of one convolution that does the work of both."""


def _tensors(pair: Pair) -> list[Tensor]:
    conv, norm = pair
    return [conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var]


def _folded(tensors: Sequence[Tensor], eps: float) -> Filter:
    """Of one pair's tensors, or of stacks of them."""
    weight, gain, bias, mean, variance = tensors
    gain, dtype = gain * torch.rsqrt(variance + eps), autocast_dtype(gain.device)
    return (weight * gain[..., None, None, None]).to(dtype), (bias - mean * gain).to(dtype)


def fold(pairs: Sequence[Pair]) -> dict[nn.Conv2d, Filter]:
    """The trunk has up to 145 convolutions, but few shapes. A GPU folds those of a shape as one."""
    eps = pairs[0][1].eps
    if on_plain_cpu(pairs[0][0].weight):
        return {pair[0]: _folded(_tensors(pair), eps) for pair in pairs}
    alike: dict[torch.Size, list[Pair]] = defaultdict(list)
    for pair in pairs:
        alike[pair[0].weight.shape].append(pair)
    filters: dict[nn.Conv2d, Filter] = {}
    for group in alike.values():
        stacks = [torch.stack(tensors) for tensors in zip(*map(_tensors, group), strict=True)]
        each = zip(*_folded(stacks, eps), strict=True)
        filters.update(zip((conv for conv, _ in group), each, strict=True))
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
