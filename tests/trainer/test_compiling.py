"""Compiling is used only if it gives the plain route's loss and gradients, and sooner.

Most of these only capture the graphs, which takes seconds. The last ones take the real compiler.
"""

import functools
import json
import time

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from ofax.errors import OfaxError
from ofax.models.loading import load_model
from ofax.models.ofa.block import Block
from ofax.models.ofa.config import SIZES
from ofax.models.ofa.layers import EncoderLayer
from ofax.models.ofa.model import Ofa
from ofax.tasks import get_task
from tests.as_on_gpu import as_on_gpu
from tests.helpers import EXACT, LORA, flags, losses, ofax, settings
from trainer.data import open_data
from trainer.distributed.ranks import join
from trainer.hardware import compiling
from trainer.hardware.choices import tries_compiling
from trainer.hardware.counting import gpu_kernels
from trainer.loop import fit

pytestmark = pytest.mark.xdist_group("compiling")


@pytest.fixture
def adopt(shards, monkeypatch):
    """Runs the check on a compiler that passes each graph's output through `change`."""

    def with_compiler(change, **flags):
        config = settings(shards, None, dropout=0.1, batch_norm="train", **flags)
        model, task = load_model(config), get_task("vcr")
        model.prepare_training(config)
        examples = [open_data(config).train["vcr"][index] for index in range(4)]
        (batch,) = model.processor.batches([task.prompt(e, task.target(e)) for e in examples], 4)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

        def backend(graph, _inputs):
            return lambda *inputs: [change(output) for output in graph(*inputs)]

        torch.compiler.reset()
        monkeypatch.setattr(
            Ofa, "set_compiled", functools.partialmethod(set_compiled, backend=backend)
        )
        adopted = compiling.adopt(model, batch, config, join())
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert all(bool(m.compiled) == adopted for m in model.modules() if isinstance(m, Block))
        return adopted

    set_compiled = Ofa.set_compiled
    return with_compiler


def wrong_backwards(output):
    return 2 * output - output.detach()


def slow(output):
    time.sleep(0.05)
    return output


def test_a_compiler_that_agrees_is_adopted_with_dropout_on(adopt, capsys):
    assert adopt(lambda output: output, compile=True)

    assert "gradients within 0.0%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "reason"),
    [(torch.neg, "its loss is"), (wrong_backwards, "its gradient for"), (slow, "it is only 0.")],
)
def test_one_that_disagrees_or_is_slower_is_not(adopt, capsys, change, reason):
    assert not adopt(change)

    assert f"without the compiled model: {reason}" in capsys.readouterr().err


def test_with_the_flag_a_disagreement_is_an_error(adopt):
    with pytest.raises(OfaxError, match=r"its gradient.*--no-compile"):
        adopt(wrong_backwards, compile=True)


@pytest.mark.parametrize(
    ("device", "examples", "earlier", "flags", "tries"),
    [
        ("cuda", 480_000, {}, {}, True),
        ("cuda", 5_000, {}, {}, False),
        ("cpu", 480_000, {}, {}, False),
        ("cuda", 480_000, {}, {"compile": False}, False),
        ("cuda", 480_000, {}, {"zero_stage": 3}, False),
        ("cuda", 5_000, {"compiled": True}, {}, True),
        ("cuda", 480_000, {"ranks": 1}, {}, False),  # A run that began without.
    ],
)
def test_long_runs_on_a_gpu_try_it(device, examples, earlier, flags, tries):
    config, model = settings("shards", None, **flags), Ofa.outline(SIZES["nano"])

    assert tries_compiling(config, model, torch.device(device), examples, earlier) is tries


def test_inductor_keeps_every_random_operation_of_a_layer_as_it_is():
    """A rewritten one advances CUDA's generator otherwise, and all later dropout would differ."""
    layer = EncoderLayer(16, 2)
    layer.set_rates(dropout=0.1, drop_path=0.1)
    inputs = torch.ones(2, 8, 16), torch.zeros(2, 8, 8), torch.ones(2, 8, dtype=torch.bool)

    def random_operations(decompositions):
        trace = make_fx(lambda *x: layer.compute(*x), decompositions, "fake", True)
        graph = trace(*inputs).graph
        operations = [node.target for node in graph.nodes if hasattr(node.target, "tags")]
        return [each for each in operations if torch.Tag.nondeterministic_seeded in each.tags]

    with gpu_kernels(), torch._inductor.config.patch(fallback_random=True):
        plain, rewritten = random_operations({}), random_operations(select_decomp_table())

    assert len(plain) >= 4 and rewritten == plain


@pytest.mark.long
def test_a_long_run_on_a_gpu_compiles_with_dropout_and_trains_as_the_plain_route(
    shards, runs, monkeypatch, capsys
):
    monkeypatch.setattr("trainer.hardware.choices.LONG_RUN", 32)
    monkeypatch.setattr(compiling, "WORTHWHILE", 0)  # A CPU's speed says nothing of a GPU's.
    how = {
        "dropout": 0.1,
        "drop_path": 0.3,
        "batch_norm": "frozen",
        "eval_every": 4,
        "max_new_tokens": 4,
    }
    torch.compiler.reset()

    with as_on_gpu():
        assert ofax("train", *flags(shards, runs / "compiled", **how)) == 0
        assert ofax("train", *flags(shards, runs / "plain", **how, compile=False)) == 0

    assert "Training uses the compiled model" in capsys.readouterr().err
    assert losses(runs / "compiled") == pytest.approx(losses(runs / "plain"), abs=1e-3)
    assert (runs / "compiled/model/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_real_compiler_passes_and_trains_and_resumes_as_the_plain_route(
    shards, runs, precision
):
    torch.compiler.reset()
    plain = settings(shards, runs / "plain", **EXACT, precision=precision, zero_stage=1)
    compiled = plain.replace(out=runs / "compiled", compile=True)
    for config in (plain, compiled.replace(stop_after=2), compiled):
        fit(config)

    assert json.loads((runs / "compiled/run.json").read_text())["hardware"]["compiled"]
    assert losses(compiled.out) == pytest.approx(losses(plain.out), abs=0.01)


@pytest.mark.slow
def test_the_real_compiler_trains_a_transformers_model(shards, tiny_qwen, runs):
    plain = settings(shards, runs / "plain", model=str(tiny_qwen), **LORA)
    for config in (plain, plain.replace(out=runs / "compiled", compile=True)):
        fit(config)

    assert losses(runs / "compiled") == pytest.approx(losses(runs / "plain"), abs=1e-3)
