"""Our OFA computes the authors' function."""

import csv
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from ofax.common.hardware import autocast, has_native_bf16, reliable_kernels
from ofax.models.ofa.config import SIZES, authors_conventions
from ofax.models.ofa.cpu.kernels import stock_kernels
from ofax.models.ofa.model import Ofa
from ofax.models.options import ModelOptions
from tests.helpers import REFERENCE, needs_gpu
from tests.models.goldens import arrays, golden_batch, greedy, logit_error, seeded_model, unpadded
from trainer.objectives.likelihood import summed_loss

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


@pytest.fixture(autouse=True)
def _as_in_training():
    with reliable_kernels():
        yield


def assert_golden_step(model, batch, golden):
    logits = model(batch)
    loss = summed_loss(logits, batch.targets, 0.1) / len(batch.targets)
    loss.backward()

    assert logit_error(logits, golden) < 1e-4
    assert loss.item() == pytest.approx(float(golden["loss"]), abs=2e-5)
    gradients = [model.get_parameter(str(name)).grad for name in golden["grad_names"]]
    norms = [0.0 if g is None else g.double().norm().item() for g in gradients]
    np.testing.assert_allclose(norms, golden["grad_norms"], rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("tiny", 33_488_336),
        ("medium", 92_892_000),
        ("base", 182_238_536),
        ("large", 472_977_152),
        ("huge", 929_486_848),
    ],
)
def test_each_size_has_the_published_parameters(size, count):
    with (REFERENCE / f"keys/{size}.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] == "parameter"]

    parameters = dict(Ofa.outline(SIZES[size]).named_parameters())

    assert sum(p.numel() for p in parameters.values()) == count
    shapes = {name: "x".join(map(str, p.shape)) for name, p in parameters.items()}
    assert shapes == {row["key"]: row["shape"] for row in rows}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("size", "recompute"),
    [("tiny", False), ("tiny", True), pytest.param("base", False, marks=pytest.mark.slow)],
)
def test_logits_loss_and_gradients_match(size, recompute, device):
    golden, model = arrays(size), seeded_model(size).to(device)
    batch = golden_batch(golden).to(device)
    model.prepare_training(
        ModelOptions(
            dropout=0, drop_path=0, train_embeddings=True, activation_checkpointing=recompute
        )
    )

    assert_golden_step(model, batch, golden)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", ["tiny", pytest.param("base", marks=pytest.mark.slow)])
def test_greedy_ids_match_from_one_start_token_and_from_two(size, device):
    golden, model = arrays(size), seeded_model(size).to(device)
    batch = golden_batch(golden).to(device)

    with model.inference():
        assert logit_error(model(batch), golden) < 1e-4
        assert greedy(model, batch) == unpadded(golden["greedy_ids"])
        model.config = model.config.replace(conventions=authors_conventions("combined", size))
        assert greedy(model, batch) == unpadded(golden["greedy_two_bos_ids"])


@pytest.mark.parametrize("recompute", [False, True])
def test_training_batch_norm_matches_and_counts_a_batch_once(recompute):
    golden, model = arrays("tiny"), seeded_model("tiny")
    batch = golden_batch(golden)
    model.prepare_training(
        ModelOptions(dropout=0, drop_path=0, batch_norm="train", activation_checkpointing=recompute)
    )
    trunk = model.encoder.embed_images

    loss = summed_loss(model(batch), batch.targets, 0.1) / len(batch.targets)
    after_forward = trunk.layer2[0].bn1.running_mean.clone()
    loss.backward()

    assert loss.item() == pytest.approx(float(golden["bn_train_loss"]), abs=1e-4)
    np.testing.assert_allclose(trunk.bn1.running_mean, golden["bn_train_running_mean"], atol=1e-5)
    assert torch.equal(trunk.layer2[0].bn1.running_mean, after_forward)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", [nullcontext, stock_kernels])
def test_bf16_stays_within_the_authors_own_error(route, device):
    if not has_native_bf16(torch.device(device)):
        pytest.skip("emulated bf16 takes minutes")
    golden, model = arrays("tiny"), seeded_model("tiny").to(device)
    batch = golden_batch(golden).to(device)

    with route(), autocast("bf16", torch.device(device)):
        logits = model(batch)
    loss = summed_loss(logits, batch.targets, 0.1) / len(batch.targets)
    loss.backward()

    assert 1e-3 < logit_error(logits, golden) < 0.3
    assert loss.item() == pytest.approx(float(golden["loss"]), abs=0.02)
    for name, expected in zip(golden["grad_names"], golden["grad_norms"], strict=True):
        if expected > 1e-3 and (gradient := model.get_parameter(str(name)).grad) is not None:
            assert gradient.norm().item() == pytest.approx(expected, rel=0.25), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_fused_route_that_gpus_take_matches(compiled, device):
    golden, model = arrays("tiny"), seeded_model("tiny").to(device)
    batch = golden_batch(golden).to(device)
    model.prepare_training(ModelOptions(dropout=0, drop_path=0, train_embeddings=True))
    model.set_compiled(compiled)

    with stock_kernels():
        assert_golden_step(model, batch, golden)
        with model.inference():
            assert greedy(model, batch) == unpadded(golden["greedy_ids"])
