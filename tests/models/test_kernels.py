"""Each quick route gives what the plain formula gives."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ofax.common import hardware
from ofax.models.loading import load_model
from ofax.models.ofa import attention, layers
from ofax.models.ofa.cpu import convolution, kernels, tiled_attention
from ofax.models.options import ModelOptions
from ofax.tasks import get_task
from tests.helpers import settings
from trainer.data import open_data


@pytest.fixture(params=[False, True], ids=["AVX2", "AVX-512"])
def routes(request, monkeypatch):
    """The routes chosen for either kind of processor run on any."""
    for module in (hardware, kernels, convolution, tiled_attention):
        monkeypatch.setattr(module, "has_avx512", lambda: request.param)


@pytest.mark.parametrize(("tiled_from", "queries"), [(0, 7), (0, 491), (10**9, 7), (10**9, 1)])
def test_attention_and_its_gradients(routes, monkeypatch, tiled_from, queries):
    monkeypatch.setattr(attention, "TILED_FROM", tiled_from)
    torch.manual_seed(0)
    shapes = [(2, 3, queries, 8), (2, 3, 9, 8), (2, 3, 9, 8), (3, queries, 9)]
    q, k, v, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    attention_mask, grad = torch.arange(9) < torch.tensor([[9], [4]]), torch.randn(shapes[0])

    ours = attention.attend(q, k, v, bias, attention_mask, 0.3)

    plain = (0.3 * q @ k.mT + bias).masked_fill(~attention_mask[:, None, None], -torch.inf).softmax(
        3
    ) @ v
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, grad),
        torch.autograd.grad(plain, inputs, grad),
        atol=5e-5,
        rtol=0,
    )


def test_attending_to_states_is_attending_to_their_keys_and_values():
    torch.manual_seed(0)
    layer = layers.Attention(24, 3)
    shapes = [(2, 5, 24), (2, 9, 24), (3, 5, 9)]
    x, states, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    attention_mask, grad = torch.arange(9) < torch.tensor([[9], [4]]), torch.randn(shapes[0])

    outputs = [layer(x, seen, bias, attention_mask) for seen in (states, layer.keys_values(states))]

    torch.testing.assert_close(*outputs)
    wanted = [*inputs, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y, wanted, grad) for y in outputs))


@pytest.mark.parametrize("winograd_from", [(0, 0), (256, 0), (0, 10**9)])
@pytest.mark.parametrize(("side", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_convolution_and_its_gradients(monkeypatch, side, stride, winograd_from):
    monkeypatch.setattr(convolution, "has_avx512", lambda: False)
    monkeypatch.setattr(convolution, "WINOGRAD_FROM", winograd_from)
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(128, 130, side, stride, side // 2)
    inputs = [torch.randn(2, 128, 7, 10, requires_grad=True), conv.weight, conv.bias]

    ours, plain = convolution.convolve(conv, *inputs).mul_(1), conv(inputs[0])

    grad = torch.randn_like(plain)
    torch.testing.assert_close(ours, plain, atol=3e-5, rtol=0)
    found, expected = (torch.autograd.grad(y, inputs, grad) for y in (ours, plain))
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("outputs", [3, 20, 1 << 16])
def test_linear_and_its_gradients(routes, outputs):
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, requires_grad=True) for shape in ((2, 5, 8), (outputs, 8), (outputs,))
    ]
    grad = torch.randn(5, 2, outputs).transpose(0, 1) / outputs**0.5

    ours, plain = kernels.linear(*inputs), torch.nn.functional.linear(*inputs)

    torch.testing.assert_close(ours, plain)
    found, expected = (torch.autograd.grad(y, inputs, grad) for y in (ours, plain))
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    torch.manual_seed(0)

    values = kernels.dropout(torch.ones(100_000, 4), 0.1)

    dropped = (values == 0).float()
    assert dropped.mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.004)
    assert (dropped[:, 0] * dropped[:, 3]).mean().item() == pytest.approx(0.01, abs=0.002)
    assert values.max().item() == pytest.approx(1 / 0.9, rel=1e-4)


def test_the_flop_count_agrees_with_torchs_own_counter(shards):
    options = ModelOptions(model="tiny", from_scratch=True, resolution=128)
    model, task = load_model(options), get_task("vcr")
    example = open_data(settings(shards, None)).train["vcr"][0]
    model.prepare_training(options)
    (batch,) = model.processor.batches([task.prompt(example, task.target(example))] * 2, 2)

    with kernels.stock_kernels(), FlopCounterMode(display=False) as counter:
        model(batch).sum().backward()

    assert model.flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.03)
