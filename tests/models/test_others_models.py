"""Bases as other people save them, and what an export tells its next user."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ofax
from ofax.models.vlm.weights import import_bitsandbytes
from tests.helpers import LORA, losses, settings
from tests.models.test_families import run_card
from tests.models.tiny_vlm import save_tiny_vlm
from trainer.loop import fit


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def resumes_exactly(shards, runs, **how):
    config = settings(shards, runs / "a", **LORA, **how)
    fit(config.replace(stop_after=2))
    fit(config)
    fit(config.replace(out=runs / "calm"))
    return losses(runs / "a") == losses(runs / "calm")


def says_what_its_card_says(run, picture, monkeypatch, capsys):
    # With AVX-512, bitsandbytes repacks weights in blocks that are wider than a tiny model.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    said = ofax.load(run, precision="fp32").ask(picture, "What is this?").text
    adapter = ofax.export(run, out=run.parent / "adapter", adapter=True)
    return list(run_card(adapter, picture, monkeypatch, capsys)) == [said]


@pytest.mark.parametrize("family", ["smolvlm", "qwen3"])
def test_the_card_of_a_qlora_adapter_gives_the_runs_own_model(
    family, shards, scenes, runs, monkeypatch, capsys
):
    base = save_tiny_vlm(runs / "base", family)
    how = LORA | {"model": str(base), "quantize": "4bit", "max_new_tokens": 20}
    fit(settings(shards, runs / "a", **how))

    assert says_what_its_card_says(
        runs / "a", min(scenes.glob("vqax/images/*")), monkeypatch, capsys
    )


def test_a_base_that_was_saved_in_4_bits_trains_resumes_and_ships(
    shards, scenes, runs, monkeypatch, capsys
):
    import_bitsandbytes()
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["model.vision_model", "model.connector", "lm_head"],
    )
    whole, base = save_tiny_vlm(runs / "whole"), save_tiny_vlm(runs / "base")
    opening = transformers.AutoModelForImageTextToText.from_pretrained
    opening(whole, quantization_config=nf4).save_pretrained(base)
    assert torch.uint8 in {
        tensor.dtype for tensor in load_file(base / "model.safetensors").values()
    }

    assert resumes_exactly(shards, runs, model=str(base), quantize="4bit")

    assert "quantization_config" not in (runs / "a/model/config.json").read_text()
    assert says_what_its_card_says(
        runs / "a", min(scenes.glob("vqax/images/*")), monkeypatch, capsys
    )


def test_a_base_with_its_own_head_resumes_though_its_config_says_tied(shards, runs):
    base = save_tiny_vlm(runs / "base")

    def tie(config):
        config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True

    edit_json(base / "config.json", tie)

    assert resumes_exactly(shards, runs, model=str(base))
    head = "lm_head.weight"
    before, after = (load_file(f / "model.safetensors")[head] for f in (base, runs / "a/model"))
    assert torch.equal(before, after)


def test_an_export_lists_the_end_token_that_is_trained(tmp_path):
    base = save_tiny_vlm(tmp_path / "base")
    edit_json(base / "generation_config.json", lambda values: values.update(eos_token_id=1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    folder = ofax.export(base, out=tmp_path / "model")

    listed = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    assert listed == [1, tokenizer.convert_tokens_to_ids("<end_of_utterance>")]


def test_a_card_has_the_lineage_back_to_the_hub(shards, runs, monkeypatch):
    base = save_tiny_vlm(runs / "base")
    monkeypatch.setattr("ofax.models.loading.pretrained_folder", lambda *_, **__: base)
    fit(settings(shards, runs / "first", **LORA, model="makers/tiny", max_steps=1))
    second = settings(shards, runs / "second", **LORA, model=str(runs / "first"), max_steps=2)
    fit(second.replace(stop_after=1))
    fit(second)

    merged = ofax.export(runs / "second", out=runs / "merged")
    adapter = ofax.export(runs / "second", out=runs / "adapter", adapter=True)

    origin = [line.split() for line in (merged / "README.md").read_text().splitlines()]
    assert ["base", "makers/tiny"] in origin and ["then", "./first/model"] in origin
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "./first/model"
    for file in (*merged.iterdir(), *adapter.iterdir()):
        assert str(runs).encode() not in file.read_bytes(), file
