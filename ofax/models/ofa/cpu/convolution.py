"""The trunk's convolutions in fp32, on a CPU without AVX-512.

There torch's gradient for the weights runs at a third to a half of the processor's peak, so it is
taken as a matrix product instead. Wide 3 x 3 convolutions take Winograd's route.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ofax.common.hardware import has_avx512
from ofax.models.ofa.cpu import winograd
from ofax.models.ofa.cpu.kernels import in_cpu_fp32

WINOGRAD_FROM = 128, 512
"""Channels, and pixels in all. With fewer, the transforms cost more than they save."""


def convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv` with another weight and a bias."""
    if in_cpu_fp32(x) and not has_avx512() and conv.kernel_size[0] <= 3:
        return _Convolution.apply(x, weight, bias, conv)
    return functional.conv2d(x, weight, bias, conv.stride, conv.padding)


def _takes_winograd(conv: nn.Conv2d, x: Tensor, *, for_weights: bool = False) -> bool:
    channels, pixels = WINOGRAD_FROM
    pays = (for_weights or conv.in_channels >= channels) and x[:, 0].numel() >= pixels
    return pays and (conv.kernel_size, conv.stride) == ((3, 3), (1, 1))


def _input_gradient(conv: nn.Conv2d, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if _takes_winograd(conv, x):
        return winograd.convolve(grad, weight.transpose(0, 1), flip=True)
    geometry = conv.stride, conv.padding, conv.dilation, False, conv.output_padding, conv.groups
    return torch.ops.aten.convolution_backward(
        grad, x, weight, None, *geometry, (True, False, False)
    )[0]


def _weight_gradient(conv: nn.Conv2d, grad: Tensor, x: Tensor) -> Tensor:
    if _takes_winograd(conv, x, for_weights=True):
        return winograd.weight_gradient(grad, x)
    side, step, pixels = conv.kernel_size[0], conv.stride[0], x.permute(0, 2, 3, 1)
    if side > 1:
        pixels = functional.pad(pixels, (0, 0) + (side // 2,) * 4)
    windows = pixels.unfold(1, side, step).unfold(2, side, step).movedim(3, 5)
    per_image = grad.flatten(2) @ windows.flatten(3).flatten(1, 2)  # [images, out, side² · in]
    return per_image.sum(0).unflatten(1, (side, side, -1)).movedim(3, 1).contiguous()


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, conv: nn.Conv2d) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.conv = conv
        if _takes_winograd(conv, x):
            # Detached, or autograd would take it for a view and forbid changing it in place.
            return winograd.convolve(x, weight).add_(bias[:, None, None]).detach()
        return functional.conv2d(x, weight, bias, conv.stride, conv.padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), conv = ctx.saved_tensors, ctx.conv
        x_grad = _input_gradient(conv, grad, x, weight) if ctx.needs_input_grad[0] else None
        return x_grad, _weight_gradient(conv, grad, x), grad.sum((0, 2, 3)), None
