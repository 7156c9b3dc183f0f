"""Several pictures or none, a context, and the reason first: in training, and at every door."""

import base64
import dataclasses
import json
import math

import mlflow
import pandas as pd
import pytest
import torch
import transformers

import ofax
from datasets_wds.stream import stream
from ofax.common.images import decode_image
from ofax.jobs.splits import Selection
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.predict import Predictor
from ofax.records import Example, Inputs, Target
from ofax.replies import REASON_FIRST
from ofax.request import parse_request
from ofax.tasks import get_task
from tests import helpers, planted
from tests.helpers import INSTRUCTION, LORA, QUICK, fit_on_two_ranks, lines, losses, settings
from tests.models.test_families import run_card
from tests.models.tiny_vlm import FAMILIES, save_tiny_vlm
from trainer.data import open_data
from trainer.loop import fit

TASK = get_task("mine")
pytestmark = pytest.mark.xdist_group("rich")


@pytest.fixture(scope="session")
def rich(once):
    def make(folder):
        ofax.shard(task="mine", source=planted.mixed(300), out=folder, **planted.HOW)

    return once("rich", make)


def held_out(data, split="test"):
    return list(stream(Selection(data, "mine", split).open()["mine", split]))


@pytest.fixture(scope="session")
def reasoner(once, rich, _empty_store):
    """nano, trained reason first on all three kinds of row."""

    def make(folder):
        (folder / "mlflow.db").write_bytes(_empty_store.read_bytes())
        how = {"max_steps": 250, "batch_size": 16, "lr": 2e-3, "warmup_steps": 20, "dropout": 0.0}
        how |= {"task": "mine", "reason_first": True, "max_new_tokens": 24, "log_every": 50}
        ofax.train(**QUICK | how, drop_path=0.0, data=rich, out=folder / "run")

    return once("reasoner", make) / "run"


def accuracy(model, examples):
    said = model.predict(examples)
    return sum(p.answer in e.answers for e, p in zip(examples, said, strict=True)) / len(examples)


@pytest.mark.parametrize("kind", ["second", "context", "none"])
def test_nano_finds_the_answer_where_it_was_planted_and_nowhere_else(reasoner, rich, kind):
    model = ofax.load(reasoner, precision="fp32")
    examples = [e for split in ("val", "test") for e in held_out(rich, split) if kind in e.id]
    without = [dataclasses.replace(e, pictures=e.pictures[:1], context="") for e in examples]

    assert len(examples) > 40 and accuracy(model, examples) >= 0.95
    assert accuracy(model, without) < 0.45  # Chance is 0.25.


def test_a_reason_first_reply_is_parted_and_its_confidence_follows_its_reason(reasoner, rich):
    model, example = ofax.load(reasoner, precision="fp32"), held_out(rich)[0]
    (answer,) = example.answers
    asked = {"question": example.question, "context": example.context}

    said = model.ask(list(example.pictures), **asked)
    ranked = model.ask(list(example.pictures), **asked, choices=planted.COLOURS, rank_answers=True)

    def after(reason, given, example=example):
        (tokens,) = model.local.log_probabilities([TASK.prompt(example, Target(given, reason))])
        lead = model.local.model.processor.reply_ids(f"{reason}, so the answer is")
        return math.exp(sum(tokens[len(lead) :]))

    assert said.text == f"it is {answer}, so the answer is {answer}"
    assert (said.answer, said.explanation) == (answer, f"it is {answer}")
    assert said.confidence == pytest.approx(after(said.explanation, answer), rel=1e-3)
    offered = dataclasses.replace(example, choices=planted.COLOURS)
    each = {colour: after(ranked.explanation, colour, offered) for colour in planted.COLOURS}
    assert ranked.probabilities == pytest.approx(
        {c: p / sum(each.values()) for c, p in each.items()}, abs=1e-4
    )
    with pytest.raises(ofax.OfaxError, match="cannot explain an answer"):
        model.ask(list(example.pictures), **asked, answer="red")


def test_a_reason_that_is_cut_off_never_passes_for_the_answer(reasoner, rich):
    example = held_out(rich)[0]

    (said,) = ofax.load(reasoner, max_new_tokens=3).predict([example])

    assert said.cut and said.explanation.startswith("it is") and said.answer in planted.COLOURS


@pytest.mark.parametrize("reason", ["", "so", "the answer is red, so no", "it is because of it"])
def test_what_is_taught_reason_first_is_read_back(reason):
    target = TASK.target(
        Example("", "mine", "?", answers={"just because": 1}, explanations=(reason,))
    )

    said = TASK.parse("", REASON_FIRST.write(target), REASON_FIRST.read)

    assert (said.answer, said.explanation) == ("just because", reason)


@pytest.mark.gpu
def test_every_door_gives_the_same_answers(reasoner, rich, tmp_path, monkeypatch):
    examples = list({e.id[:2]: e for e in held_out(rich)}.values())
    model = ofax.load(reasoner)
    expected = [(said.answer, said.explanation) for said in model.predict(examples)]
    rows = [
        {
            "image": [base64.b64encode(p).decode() for p in e.pictures],
            "text": e.question,
            "context": e.context,
        }
        for e in examples
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = ("--input", tmp_path / "in.jsonl", "--out", tmp_path / "out.csv", "--optional-pictures")
    assert helpers.ofax("predict", "--model", reasoner, *table) == 0
    version = ofax.register(reasoner, name="rich")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{reasoner.parent}/mlflow.db")
    served = mlflow.pyfunc.load_model(version.uri).predict(pd.DataFrame(rows))

    for said in (model.ask_many(rows), [model.answer(parse_request(row, "mine")) for row in rows]):
        assert [(each.answer, each.explanation) for each in said] == expected
    written = pd.read_csv(tmp_path / "out.csv")
    assert (
        list(zip(written.predicted_answer, written.predicted_explanation, strict=True)) == expected
    )
    assert list(zip(served.answer, served.explanation, strict=True)) == expected


def test_pictures_that_a_table_fails_to_give_are_not_lost_silently(reasoner, tmp_path):
    (row,) = planted.rows("second", 1)
    for name, data in zip("ab", row["image"], strict=True):
        (tmp_path / f"{name}.png").write_bytes(data)
    pair = {"before": "a.png", "after": "b.png", "question": "What is after?"}
    model = ofax.load(reasoner)

    def unfamiliar(rows, *columns, **how):
        said = model.ask_many(rows, images=tmp_path, column={"image": columns}, **how)[0]
        assert bool(said.needs_review) == bool(said.unfamiliar)
        return said.unfamiliar or ""

    with pytest.raises(ofax.OfaxError, match=r'column=\{"image": \["before", "after"\]\}'):
        model.ask_many([pair], images=tmp_path)
    assert not unfamiliar([pair], "before", "after")
    assert "3 picture(s)" in unfamiliar([pair | {"c": "a.png"}], "before", "after", "c")
    two = Inputs(fewest_pictures=2, most_pictures=2)
    model.local.model.revise(lessons={}, inputs=two)  # As an earlier release stored it.
    model = Predictor(model.local)
    assert not unfamiliar([pair], "before", "after")
    assert "1 picture(s)" in unfamiliar([pair], "before", ignore_column="after")
    with pytest.raises(ofax.OfaxError, match="row 2: a picture is blank before one that is filled"):
        unfamiliar([pair, pair | {"before": ""}], "before", "after")
    assert "3 picture(s)" in unfamiliar([pair | {"c": "a.png"}], "before", "after", "c")


def test_a_threshold_on_an_uncalibrated_confidence_gets_a_warning(reasoner, capsys):
    model = ofax.load(reasoner)
    model.local.model.revise(temperatures={"open": 1.0})

    for rank, warned in ((False, 0), (True, 1), (True, 0)):
        model.ask(None, "Which?", choices=["red", "blue"], rank_answers=rank, min_confidence=0.5)
        assert capsys.readouterr().err.count("ranked answers is not calibrated") == warned


def test_evaluating_labelling_auditing_and_a_study_take_such_rows(reasoner, rich, tmp_path):
    where = {"model": reasoner, "task": "mine"}
    scores = ofax.evaluate(**where, data=rich, split="test", out=tmp_path / "eval", metrics=[])
    bare = [row | {"explanation": "", "split": "train"} for row in planted.mixed(2)]
    unlabelled = ofax.shard(task="mine", source=bare, out=tmp_path / "bare", **planted.HOW)
    ofax.label(**where, data=unlabelled, out=tmp_path / "labelled", min_confidence=0.3)
    how = {"data": rich, "out": tmp_path, "examples": 60, "occluded": 1}
    audit = ofax.audit("faithfulness", **where, **how)["tasks"]["mine"]
    other = [row | {"explanation": "just so"} for row in lines(tmp_path / "eval/predictions.jsonl")]
    (tmp_path / "other.jsonl").write_text("".join(json.dumps(row) + "\n" for row in other))
    study = (tmp_path / "eval", "--against", tmp_path / "other.jsonl", "--data", rich)

    assert scores["tasks"]["mine"]["accuracy"] >= 95
    assert "Context:" in (tmp_path / "eval/report.html").read_text()
    labelled = {
        e.id: (e.pictures, e.model_explanation) for e in held_out(tmp_path / "labelled", "train")
    }
    assert labelled == {
        e.id: (e.pictures, f"it is {next(iter(e.answers))}") for e in held_out(unlabelled, "train")
    }
    assert "swapped_reason_followed" in audit["findings"] and "forced_same_explanation" not in audit
    assert audit["swapped_reason_followed"]["examples"] == audit["examples"] > 30
    assert not ofax.audit("data", data=rich)["tasks"]["mine"]["test"]["conflicts"]
    assert helpers.ofax("study", "build", *study, "--out", tmp_path / "study") == 0


@pytest.mark.parametrize("kind", ["ofa", "qwen"])
def test_a_long_context_is_shortened_and_the_question_never(kind, tiny_qwen, capsys):
    model = ofax.load("nano" if kind == "ofa" else tiny_qwen, max_new_tokens=2)
    processor = model.local.model.processor
    if kind == "qwen":
        processor._positions = 400
    example = Example("", "mine", "What is this?", context="start " + "red ring " * 2000)

    (row,) = processor.encode_all([TASK.prompt(example)])
    said = model.ask(None, example.question, context=example.context, task="mine")

    text = processor.decode(row.encoded.source)
    assert "start red ring" in text and "What is this?" in text
    assert 290 < len(row.encoded.source) <= (1024 if kind == "ofa" else 300)
    assert said.as_json()["context_cut"] and "were shortened" in capsys.readouterr().err


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_model_has_plain_transformers_loss_on_such_rows(family, rich, tmp_path):
    folder = save_tiny_vlm(tmp_path, family)
    examples = list({e.id[:2]: e for e in held_out(rich)}.values())
    network = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    limits = {
        "idefics3": {"do_image_splitting": False, "size": {"longest_edge": 32}},
        "internvl": {"max_patches": 1},
    }
    model = load_model(options := ModelOptions(model=str(folder), lora=2))
    model.prepare_training(options)
    prompts = [TASK.prompt(example, TASK.target(example)) for example in examples]

    def plain(example, target):
        text = "\n".join(filter(None, [example.context, example.question, INSTRUCTION]))
        content = [*[{"type": "image"}] * len(example.pictures), {"type": "text", "text": text}]
        chat = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            enable_thinking=False,
        )
        images = [list(map(decode_image, example.pictures))] if example.image else None
        reply = processor.tokenizer.decode(target)
        one_tile = limits.get(network.config.model_type, {})
        inputs = processor(text=[chat + reply], images=images, return_tensors="pt", **one_tile)
        logits = network(**inputs).logits[0, -len(target) - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, target, reduction="sum").item()

    for size in (3, 1):  # Together, and with the row without a picture alone.
        for batch in model.processor.batches(prompts, size):
            ours = torch.nn.functional.cross_entropy(model(batch), batch.targets, reduction="sum")
            targets = batch.targets.split(list(batch.lengths))
            theirs = sum(plain(p.example, t) for p, t in zip(batch.prompts, targets, strict=True))
            assert ours.item() == pytest.approx(theirs, rel=1e-5)


def test_a_transformers_model_reasons_first_on_such_rows_and_its_card_agrees(
    rich, tiny_qwen, runs, monkeypatch, capsys
):
    how = LORA | {"task": "mine", "model": str(tiny_qwen), "reason_first": True, "max_steps": 2}
    fit(settings(rich, runs / "a", **how, reward="accuracy", samples=2, train_connector=True))
    model, examples = ofax.load(runs / "a", precision="fp32"), held_out(rich)[::15]

    together = model.predict(examples)

    assert [s.text for s in together] == [model.predict([e])[0].text for e in examples]
    assert all(", so the answer is" in said.text for said in together)
    folder = ofax.export(runs / "a", out=runs / "export")
    for name in ("picture.png", "export/photo2.jpg"):
        (runs / name).write_bytes(next(e.image for e in examples if e.image))
    ours, plain = run_card(folder, runs / "picture.png", monkeypatch, capsys)
    assert plain and ours.startswith(plain[:-1])


@pytest.mark.long
def test_under_zero_3_a_rank_may_draw_only_rows_without_pictures(tiny_qwen, runs):
    rows = [row | {"split": "train"} for row in planted.mixed(2)[::2] + planted.mixed(2)[-1:]]
    data = ofax.shard(task="mine", source=rows, out=runs / "data", **planted.HOW)
    (runs / "ds.json").write_text(
        '{"zero_optimization": {"stage3_param_persistence_threshold": 0}}'
    )
    qwen = {"model": str(tiny_qwen), "resolution": None}
    variants = {
        "ofa": helpers.EXACT,
        "frozen": qwen | {"lora": 2},
        "tower": qwen | {"train_vision": True},
        "rewards": qwen
        | {"train_vision": True, "reward": "cider", "samples": 2, "max_new_tokens": 3},
    }
    alone = [
        settings(data.folder, runs / name, task="mine", batch_size=2, lr=1e-4, **how)
        for name, how in variants.items()
    ]
    opened = open_data(alone[0])
    steps = [
        [bool(opened.train["mine"][d.example].image) for d in opened.sampler.step(n, 2)]
        for n in range(1, 5)
    ]
    assert any(sum(step) == 1 for step in steps)
    divided = [
        c.replace(out=f"{c.out}-{stage}", zero_stage=stage, deepspeed_config=runs / "ds.json")
        for c in alone
        for stage in ((2, 3) if c.out.name == "tower" else (3,))
    ]

    fit_on_two_ranks(runs, divided, DEEPSPEED_TIMEOUT="1")

    for config in alone:
        fit(config)
    for config in divided:
        assert losses(config.out) == pytest.approx(losses(str(config.out)[:-2]), abs=1e-5, rel=1e-6)


@pytest.mark.slow
def test_the_demo_does_as_well_with_the_reason_first(runs):
    assert helpers.ofax("demo", "--out", runs / "demo", "--reason-first") == 0

    for task, found in ofax.score(runs / "demo", metrics=[])["tasks"].items():
        print(task, found["accuracy"])
        assert found["accuracy"] >= 95
