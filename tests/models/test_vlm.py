"""What is particular to transformers backbones."""

import dataclasses
import json
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ofax.common.hardware import autocast
from ofax.errors import OfaxError
from ofax.models.loading import load_model
from ofax.models.options import Caching, ModelOptions
from ofax.models.store import save_model
from ofax.records import Target
from ofax.tasks import get_task
from tests.as_on_gpu import as_on_gpu
from tests.helpers import settings
from tests.models.tiny_vlm import save_tiny_vlm
from trainer.data import open_data


@pytest.fixture
def folder(tmp_path):
    return save_tiny_vlm(tmp_path / "tiny")


def prepared(folder, **options):
    options = ModelOptions(model=str(folder), **options)
    model = load_model(options)
    model.prepare_training(options)
    return model


def batch_of(model, shards, *indexes, **changes):
    train, task = open_data(settings(shards, None)).train["vqax"], get_task("vqax")
    examples = [dataclasses.replace(train[index], **changes) for index in indexes]
    return next(
        model.processor.batches([task.prompt(e, Target("red", "it is")) for e in examples], 8)
    )


def test_loss_falls_on_the_answer_explanation_and_end_token_only(folder, shards):
    model = prepared(folder)

    targets = model.processor.tokenizer.decode(batch_of(model, shards, 0).targets)

    assert targets == " red because it is<end_of_utterance>"


def test_an_image_costs_one_tile_unless_asked_otherwise(folder, shards, tmp_path):
    def tiles(model):
        return batch_of(model, shards, 0).inputs["pictures"][0].pixels["pixel_values"].shape[1]

    save_model(prepared(folder, image_tiles=2), tmp_path / "saved", {})

    assert tiles(prepared(folder)) == 1
    assert tiles(prepared(tmp_path / "saved")) == 5  # Two by two, and the whole.


def test_control_tokens_in_a_question_stay_text(folder, shards):
    model = prepared(folder)
    special = model.processor.tokenizer.convert_tokens_to_ids(["<image>", "<end_of_utterance>"])

    ids = batch_of(model, shards, 0, question="Is <image> an <end_of_utterance>?").inputs[
        "open.input_ids"
    ]

    assert [int((ids == token).sum()) for token in special] == [4, 1]


@pytest.mark.parametrize(("train_vision", "rows_seen"), [(None, [1, 1, 1]), (True, [3, 2])])
def test_a_frozen_tower_sees_each_image_once(folder, shards, tmp_path, train_vision, rows_seen):
    model, seen = prepared(folder, train_vision=train_vision), []
    model.cache_features(Caching(cache_dir=tmp_path / "cache"), "fp32", torch.device("cpu"))
    model.tower.post_layernorm.register_forward_hook(
        lambda _m, _i, output: seen.append(len(output))
    )

    for indexes in ((0, 1, 2), (3, 4)):  # Each image has two questions.
        model(batch_of(model, shards, *indexes)).sum().backward()

    assert seen == rows_seen
    assert (model.tower.post_layernorm.weight.grad is not None) == bool(train_vision)


@pytest.mark.gpu
def test_lora_trains_adapters_alone_and_exports_a_merged_transformers_model(
    folder, shards, tmp_path
):
    model = prepared(folder, lora=2)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    batch = batch_of(model, shards, 0)
    before = model(batch)
    for parameter in trained.values():
        parameter.data.normal_(std=0.1)

    save_model(model, tmp_path / "merged", {})

    assert trained and all(".lora_" in name and "vision_model" not in name for name in trained)
    merged = prepared(tmp_path / "merged")
    torch.testing.assert_close(merged(batch), model(batch), atol=1e-4, rtol=0)
    assert (merged(batch) - before).abs().max() > 0.1
    plain = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    assert torch.equal(
        plain.model.connector.modality_projection.proj.weight,
        merged.network.model.connector.modality_projection.proj.weight,
    )


def test_a_renamed_tensor_stops_the_load(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weights"] = tensors.pop("lm_head.weight")
    save_file(tensors, folder / "model.safetensors")

    with pytest.raises(OfaxError, match=r"(?s)missing: lm_head.weight.*unknown: lm_head.weights"):
        prepared(folder)


def test_a_models_own_code_is_not_run_unasked(tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": code}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    with pytest.raises(OfaxError, match="--trust-remote-code"):
        prepared(tmp_path)

    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])  # SiLU, and GELU.
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_recomputed_gates_save_memory_and_change_no_gradient(
    family, precision, shards, tmp_path, monkeypatch
):
    model = prepared(save_tiny_vlm(tmp_path, family), lora=2)
    batch = batch_of(model, shards, 0, 1, 2)

    def memory_and_gradients():
        with as_on_gpu(mib=1000) as memory, autocast(precision, torch.device("cpu")):
            total = model(batch).square().sum()
            kept = memory.used
        return kept, torch.autograd.grad(total, [p for p in model.parameters() if p.requires_grad])

    kept, gradients = memory_and_gradients()
    monkeypatch.setattr("ofax.models.vlm.passes.recomputing_gates", nullcontext)
    plainly_kept, plain_gradients = memory_and_gradients()

    torch.testing.assert_close(gradients, plain_gradients, rtol=0, atol=0)
    positions, width = batch.inputs["answered.input_ids"].numel(), 64
    two_tensors_in_two_layers = 4 * positions * width * (4 if precision == "fp32" else 2)
    assert plainly_kept - kept == two_tensors_in_two_layers
