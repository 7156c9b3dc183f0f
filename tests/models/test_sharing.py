"""Rows about one picture read it once, and nothing but speed depends on that."""

import random
from contextlib import nullcontext

import pytest
import torch
from PIL import Image

from ofax.common.hardware import autocast
from ofax.common.images import encode_image
from ofax.models.decoding import Search
from ofax.models.loading import load_model
from ofax.models.options import Decoding, ModelOptions
from ofax.models.vlm.packing import is_worthwhile
from ofax.models.vlm.vision import FrozenTower
from ofax.predict import Predictor
from ofax.predict.local import LocalModel
from ofax.records import Example, Target
from ofax.tasks import get_task
from tests.as_on_gpu import as_on_gpu
from tests.models.tiny_vlm import FAMILIES, save_tiny_vlm

CPU = torch.device("cpu")


def noise(size, seed):
    return encode_image(
        Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))
    )


A, B, C = noise((64, 64), 0), noise((96, 32), 1), noise((64, 64), 2)
ROWS = [
    ((A,), "What colour is the shape?"),
    ((B,), "Is it a ring?"),
    ((A,), "What colour is this round hole of the sea, and has it four equal sides?"),
    ((), "Why?"),
    ((C,), "Is it red?"),
    ((A, B), "Is it the same?"),
    ((B,), "Is it a ring?"),
    ((A,), "Why?"),
    ((A, B), "Is it green?"),
]


def prompts():
    examples = (
        Example(str(n), "mine", text, own, ("yes", "no")) for n, (own, text) in enumerate(ROWS)
    )
    return [
        get_task("mine").prompt(e, Target("yes", "it is red" + " too" * int(e.id)))
        for e in examples
    ]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, once):
    return once(f"sharing-{request.param}", lambda made: save_tiny_vlm(made, request.param))


def loss_and_gradient(model, batches):
    model.zero_grad()
    loss = sum(
        torch.nn.functional.cross_entropy(model(b), b.targets, reduction="sum") for b in batches
    )
    loss.backward()
    return loss.item(), torch.cat(
        [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    )


def count_inputs(layer):
    """The vectors that a linear layer gets."""
    counts = []
    layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0][..., 0].numel()))
    return counts


@pytest.mark.parametrize("how", [{}, {"activation_checkpointing": True, "train_vision": True}])
def test_loss_and_gradient_equal_those_of_the_rows_apart(folder, how):
    options = ModelOptions(model=str(folder), dropout=0.0, **how)
    model = load_model(options)
    model.prepare_training(options)
    apart = loss_and_gradient(model, model.processor.batches(prompts(), 1))
    (batch,) = model.processor.batches(prompts(), len(ROWS), shares=True)
    tokens = count_inputs(model.network.get_decoder().layers[0].mlp.down_proj)

    loss, gradient = loss_and_gradient(model, [batch])

    assert loss == pytest.approx(apart[0], rel=1e-5)
    assert (gradient - apart[1]).norm() < 1e-4 * apart[1].norm()
    pictures = {each.picture.key: each.picture.tokens for each in batch.encoded}
    texts = sum(len(e.source) + len(e.target) - e.picture.tokens for e in batch.encoded)
    assert tokens[0] < texts + sum(pictures.values())


def test_a_batch_in_which_few_rows_share_trains_as_the_trial_did(tiny_qwen):
    processor = load_model(ModelOptions(model=str(tiny_qwen))).processor
    rows = [Example("", "mine", "Why?", (noise((64, 64), n % 7),)) for n in range(8)]
    (batch,) = processor.batches(map(get_task("mine").prompt, rows), 8, shares=True)

    assert [is_worthwhile(batch.encoded, training=on) for on in (True, False)] == [False, True]


def test_ofa_runs_its_trunk_once_for_each_picture():
    options = ModelOptions(model="nano", dropout=0.0, drop_path=0.0, batch_norm="frozen")
    model = load_model(options)
    model.prepare_training(options)
    apart = loss_and_gradient(model, model.processor.batches(prompts(), 1))
    patches = count_inputs(model.encoder.image_proj)

    loss, gradient = loss_and_gradient(
        model, model.processor.batches(prompts(), len(ROWS), shares=True)
    )

    assert loss == pytest.approx(apart[0], rel=1e-5)
    assert (gradient - apart[1]).norm() < 1e-4 * apart[1].norm()
    assert patches == [5 * model.config.grid**2]


@pytest.mark.parametrize("decoding", [{}, {"rotate_choices": True, "beams": 2}])
def test_answers_equal_those_of_transformers_own_route_one_row_at_a_time(folder, decoding):
    model = load_model(ModelOptions(model=str(folder), max_new_tokens=8))
    predictor = Predictor(LocalModel(model.eval(), "fp32", CPU), Decoding(**decoding))
    together = predictor.complete(prompts())
    model._packs = False

    alone = predictor.complete(prompts(), batch_size=1)

    assert [each.text for each in together] == [each.text for each in alone]
    assert [e.confidence for e in together] == pytest.approx(
        [e.confidence for e in alone], rel=1e-3
    )


def test_a_prompt_that_is_put_together_has_the_processors_own_tokens(folder):
    processor = load_model(ModelOptions(model=str(folder))).processor

    for _ in range(2):  # The second time, it knows these sizes.
        for _, prompt, encoded in processor.encode_all(prompts()):
            whole = processor._process(processor.question(prompt, (1, 1)), encoded.picture)
            assert (encoded.source, encoded.per_token) == (whole.source, whole.per_token)
            assert bool(encoded.head) == bool(prompt.example.pictures)


def test_on_a_gpu_the_tower_takes_all_pictures_in_one_call(folder, monkeypatch):
    model = load_model(ModelOptions(model=str(folder)))
    (batch,) = model.processor.batches(prompts(), len(ROWS))
    calls, encode = [], FrozenTower._encode
    monkeypatch.setattr(FrozenTower, "_encode", lambda *a: (calls.append(len(a[1])), encode(*a))[1])

    def logits(device):
        with device, model.inference():
            return model(batch)

    torch.testing.assert_close(logits(as_on_gpu()), logits(nullcontext()), atol=1e-4, rtol=1e-4)
    assert calls == [4, 1, 1, 1, 1]


@pytest.mark.parametrize("packs", [True, False])
def test_keys_are_cached_in_the_lowered_type_and_training_passes_no_mask(tiny_qwen, packs):
    model = load_model(ModelOptions(model=str(tiny_qwen)))
    model._packs = packs
    model.hold_for_inference("bf16")
    (batch,) = model.processor.batches(prompts(), len(ROWS))
    seen = []
    attention = model.network.get_decoder().layers[0].self_attn
    attention.register_forward_hook(lambda _, __, named, ___: seen.append(named), with_kwargs=True)

    with model.inference(), autocast("bf16", CPU):
        model(batch)
        model.generate(batch, Search(2))

    assert seen[0]["attention_mask"] is None
    assert seen[-1]["cache"].layers[0].keys.dtype == torch.bfloat16
