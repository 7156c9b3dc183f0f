"""Every common family of transformers models, beside plain transformers and PEFT."""

import json
import re
import shutil
import textwrap

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ofax
from ofax.common.images import decode_image
from ofax.errors import OfaxError
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.models.store import save_model
from ofax.models.tensors import WEIGHTS
from ofax.tasks import get_task
from tests.helpers import INSTRUCTION, LORA, lines, losses, settings
from tests.models.tiny_vlm import FAMILIES, MAKERS, save_tiny_vlm
from trainer.data import open_data
from trainer.loop import fit

LORA = LORA | {"batch_size": 4, "max_steps": 3, "warmup_steps": 1, "label_smoothing": 0}


def plain_loss(folder, examples):
    """The summed loss on the replies of whole conversations, by transformers alone."""
    network = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor, total, count = transformers.AutoProcessor.from_pretrained(folder), 0, 0
    limits = {"idefics3": {"do_image_splitting": False}, "internvl": {"max_patches": 1}}
    one_tile = limits.get(network.config.model_type, {})
    for example in examples:
        text = f"{example.question}\n{INSTRUCTION}"
        reply = f"{next(iter(example.answers))} because {example.explanations[0]}"
        chat = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]},
            {"role": "assistant", "content": [{"type": "text", "text": reply}]},
        ]
        asked = processor.apply_chat_template(
            chat[:1], add_generation_prompt=True, enable_thinking=False
        )
        # LLaVA-OneVision is taught where it is asked, which lacks that space.
        whole = processor.apply_chat_template(chat).replace("assistant \n", "assistant\n")
        start, inputs = (
            processor(
                text=[each], images=[[decode_image(example.image)]], return_tensors="pt", **one_tile
            )
            for each in (asked, whole.removesuffix("\n"))
        )
        labels = inputs["input_ids"].clone()
        labels[:, : start["input_ids"].shape[1]] = -100
        targets = int((labels >= 0).sum())
        total, count = (
            total + network(**inputs, labels=labels).loss.item() * targets,
            count + targets,
        )
    return total / count


def as_published(folder):
    """Published bases sample, and name SigLIP's tensors as transformers 4 did."""
    sampling = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 2.0}
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sampling))
    if "siglip" in (folder / "config.json").read_text():
        tensors = load_file(folder / WEIGHTS).items()
        renamed = {re.sub("^vision_tower.", "vision_tower.vision_model.", n): t for n, t in tensors}
        save_file(renamed, folder / WEIGHTS, {"format": "pt"})
    return folder


def bare_reply(folder, picture, question):
    """As a server asks: by the folder's template and settings, with none of its own."""
    network = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    chat = [{"role": "user", "content": [{"type": "text", "text": question}, {"type": "image"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(
        text=[text], images=[[decode_image(picture.read_bytes())]], return_tensors="pt"
    )
    reply = network.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(reply, skip_special_tokens=True).strip()


def run_card(folder, picture, monkeypatch, capsys):
    """What each piece of code in a model card prints."""
    usage = (folder / "README.md").read_text().partition("## Using it")[2]
    shutil.copy(picture, folder / "photo.jpg")
    if "The base is on no hub" in usage:
        (folder / "base").symlink_to(folder.with_name("base"))
    monkeypatch.chdir(folder)
    for code in re.split(r"\n\nWith .*:\n\n", usage)[1:]:
        capsys.readouterr()
        exec(textwrap.dedent(code), {})
        yield capsys.readouterr().out.strip()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_resumes_validates_and_ships(
    family, shards, scenes, runs, monkeypatch, capsys
):
    base = as_published(save_tiny_vlm(runs / "base", family))
    config = settings(shards, runs / "a", model=str(base), **LORA, eval_every=3, explanations=True)
    data = open_data(config)
    fit(config.replace(stop_after=1, eval_every=0))
    fit(config)
    if family == "smolvlm":
        fit(config.replace(out=runs / "calm"))
        assert losses(runs / "a") == losses(runs / "calm")

    first = [data.train["vqax"][draw.example] for draw in data.sampler.step(1, 4)]
    assert losses(runs / "a")[0] == pytest.approx(plain_loss(base, first), abs=1e-4)
    val = [data.held_out("val")["vqax"][index] for index in range(6)]
    merged = ofax.export(runs / "a", out=runs / "merged")
    assert load_file(merged / WEIGHTS).keys() == load_file(base / WEIGHTS).keys()
    tuned = lines(runs / "a/validation.jsonl")[0]["loss"]
    assert tuned == pytest.approx(plain_loss(merged, val), abs=1e-4)
    assert tuned < plain_loss(base, val) - 0.05

    where = {"data": shards, "task": "vqax", "split": "test", "out": runs / "eval"}
    scores = ofax.evaluate(model=merged, **where, precision="fp32", metrics=[])
    assert scores["tasks"]["vqax"]["rows"] == 6
    picture = min(scenes.glob("vqax/images/*"))
    said = ofax.load(merged, precision="fp32").ask(picture, "What is this?").text
    assert bare_reply(merged, picture, "What is this?") == said
    adapter = ofax.export(runs / "a", out=runs / "adapter", adapter=True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # So that the card's lines take fp32.
    printed = [
        text for f in (merged, adapter) for text in run_card(f, picture, monkeypatch, capsys)
    ]
    assert said and printed == [said] * 3


@pytest.mark.parametrize("told", [True, False])
def test_a_thinking_block_is_closed_before_the_model_is_asked(told):
    from ofax.models.vlm.instructing import as_trained, own_template
    from ofax.models.vlm.processor import ChatProcessor

    _, processor = MAKERS["qwen3.5"]()
    if not told:  # A template that thinks whatever it is told.
        processor.chat_template = processor.chat_template.replace("enable_thinking", "none")

    template = ChatProcessor(processor, [], None).template
    chat, own = template.open_turn("Why?\nSay."), processor.chat_template
    processor.chat_template = as_trained(own, ["Say."], {}, template.closing)
    bare = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}]

    assert processor.apply_chat_template(bare, add_generation_prompt=True) == chat
    assert own_template(processor.chat_template) == own
    assert chat.endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize("family", ["gemma3", "qwen2.5"])
def test_a_stored_model_that_never_noted_its_bases_names_is_exported_under_them(family, tmp_path):
    base = as_published(save_tiny_vlm(tmp_path / "base", family))
    model = load_model(ModelOptions(model=str(base)))
    del model.network.config.ofax_conversions
    save_model(model, tmp_path / "stored", {})

    exported = ofax.export(tmp_path / "stored", out=tmp_path / "export")

    assert load_file(exported / WEIGHTS).keys() == load_file(base / WEIGHTS).keys()


def test_max_pixels_limits_a_pictures_tokens_and_stays_with_the_model(tmp_path, scenes):
    base, picture = save_tiny_vlm(tmp_path / "base", "qwen2.5"), min(scenes.glob("vqax/images/*"))

    def tokens(folder):
        model = load_model(ModelOptions(model=str(folder)))
        prompt = get_task("vqax").prompt(
            ofax.records.Example("", "vqax", "?", (picture.read_bytes(),))
        )
        ids = next(model.processor.batches([prompt], 1)).inputs["open.input_ids"]
        return int((ids == model.network.config.image_token_id).sum())

    limited = ofax.export(base, out=tmp_path / "limited", max_pixels=32 * 32)

    assert (tokens(base), tokens(limited)) == (16, 4)  # A token covers 16 x 16 pixels.
    with pytest.raises(OfaxError, match="Leave out `max_pixels`"):
        ofax.load(save_tiny_vlm(tmp_path / "gemma", "gemma3"), max_pixels=1024)


def test_qlora_in_bf16_resumes_exactly_and_keeps_one_copy_of_the_frozen_weights(shards, runs):
    base = save_tiny_vlm(runs / "base", "qwen2.5")
    lean = {"quantize": "4bit", "lora_alpha": 4, "lora_targets": "q_proj,v_proj", "save_every": 1}
    config = settings(shards, runs / "a", model=str(base), **LORA, **lean, precision="bf16")
    fit(config.replace(out=runs / "calm"))
    fit(config.replace(out=runs / "whole", quantize=None, stop_after=1))

    fit(config.replace(stop_after=1))
    fit(config)

    assert losses(runs / "a") == losses(runs / "calm")
    assert 0 < abs(losses(runs / "a")[0] - losses(runs / "whole")[0]) < 0.3
    frozen = list(runs.glob("a/checkpoints/*/frozen.safetensors"))
    assert len(frozen) == 2 and frozen[0].samefile(frozen[1])
    assert {tensor.dtype for tensor in load_file(frozen[0]).values()} == {torch.bfloat16}
    adapter = ofax.export(runs / "a", out=runs / "adapter", adapter=True, dtype="bf16")
    described = json.loads((adapter / "adapter_config.json").read_text())
    assert (described["lora_alpha"], len(described["target_modules"])) == (4, 4)
    with pytest.raises(OfaxError, match="is a PEFT adapter"):
        ofax.load(adapter)
    half = ofax.export(runs / "a", out=runs / "half", dtype="bf16")
    opened = transformers.AutoModelForImageTextToText.from_pretrained(half)
    assert {parameter.dtype for parameter in opened.parameters()} == {torch.bfloat16}


def test_an_ofa_export_in_bf16_answers_and_its_card_has_the_runs_scores(
    trained, shards, scenes, runs, monkeypatch, capsys
):
    run, picture = shutil.copytree(trained, runs / "a"), min(scenes.glob("vqax/images/*"))
    where = {"data": shards, "task": "vqax", "split": "test", "out": run / "eval/vqax-test"}
    scores = ofax.evaluate(model=run, **where, protocol="paper", metrics=[])

    half = ofax.export(run, out=runs / "half", dtype="bf16")

    card = (half / "README.md").read_text()
    strict, lenient = (scores["tasks"]["vqax"]["accuracies"][n] for n in ("soft", "lenient"))
    assert re.search(rf"test +vqax +paper +greedy +6 +{strict:.1f} +{lenient:.1f} ", card)
    assert 'does the image describe " question "?' in card and "vqax, 40 rows" in card
    (said,) = run_card(half, picture, monkeypatch, capsys)
    assert " because " in said
    assert (half / "model.safetensors").stat().st_size < 0.55 * 4 * 1_790_440
    with pytest.raises(OfaxError, match="has no adapter"):
        ofax.export(run, out=runs / "adapter", adapter=True)
