import dataclasses
import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.stats import pearsonr

from ofax.audits.faithfulness import LABELS, audit_task
from ofax.audits.findings import find, judge
from ofax.audits.trials import Trial, correlation
from ofax.common.images import decode_image, encode_image
from ofax.models.traits import Traits
from ofax.records import Example, Prediction
from ofax.tasks import get_task
from sharding.writer import shard_task
from tests.helpers import ofax


class Scripted:
    """Answers by the brightness of one cell of the picture, and explains by that of a given one."""

    traits = Traits()
    local = property(lambda self: self)

    def __init__(self, cell, heeds_answer):
        self.cell, self.heeds_answer = cell, heeds_answer

    def _levels(self, example):
        cells = np.asarray(
            decode_image(example.image).convert("L").resize((4, 4), Image.Resampling.BOX)
        ).flatten()
        looked_at = int(example.id) % 8
        return cells[looked_at] - 127.5, cells[looked_at + self.cell] - 127.5

    def predict(self, examples):
        words = [["light" if level > 0 else "dark" for level in self._levels(e)] for e in examples]
        return [
            Prediction("", answer, reason, f"{answer} because {reason}") for answer, reason in words
        ]

    def complete(self, prompts, decoding=None):
        said = self.predict([prompt.example for prompt in prompts])
        return [
            dataclasses.replace(s, explanation=p.given_answer or "") if self.heeds_answer else s
            for s, p in zip(said, prompts, strict=True)
        ]

    def log_probabilities(self, prompts):
        return [[abs(level) for level in self._levels(prompt.example)] for prompt in prompts]


def test_a_faithful_and_an_unfaithful_model_get_the_figures_that_they_must():
    rng, examples = np.random.default_rng(0), []
    for index in range(120):
        cells = rng.choice([100, 155], (4, 4)).astype(np.uint8)
        truth = "light" if cells.flat[index % 8] > 127 else "dark"
        examples.append(
            Example(
                str(index),
                "vqax",
                "Is it?",
                (encode_image(Image.fromarray(cells)),),
                answers={truth: 1},
            )
        )

    faithful, unfaithful = (
        {k: v["value"] for k, v in audit_task(m, examples, 40, 0)[0].items() if k in LABELS}
        for m in (Scripted(0, True), Scripted(8, False))
    )

    assert faithful["accuracy"] == 100 and faithful["swap_accuracy_drop"] == pytest.approx(
        50, abs=12
    )
    assert faithful["blank_accuracy_drop"] == pytest.approx(
        100 * np.mean(["dark" in e.answers for e in examples])
    )
    assert faithful["noise16_answer_changes"] < faithful["noise128_answer_changes"]
    assert [faithful["noise_together"], faithful["regions_shared"]] == pytest.approx([100, 100])
    assert abs(unfaithful["noise_together"]) < 25 and unfaithful["regions_shared"] == pytest.approx(
        -100 / 15
    )
    assert faithful["regions_above_chance"] > 90 and abs(unfaithful["regions_above_chance"]) < 1
    assert (faithful["forced_same_explanation"], unfaithful["forced_same_explanation"]) == (0, 100)


def test_changes_that_both_grow_with_the_noise_are_not_taken_for_changing_together():
    rng = np.random.default_rng(0)
    answers, explanations = (
        [(rng.random(5000) < rate).astype(float) for rate in rates]
        for rates in ((0.05, 0.15, 0.4, 0.7), (0.15, 0.35, 0.65, 0.9))
    )

    trials = [Trial(row, None, None, "", None) for row in range(5000)]

    def pooled(*pairs):
        return correlation([(trials, *pair) for pair in pairs], 5000).statistic(np.ones((1, 5000)))

    assert pooled(*zip(answers, explanations, strict=True)) == pytest.approx(0, abs=0.03)
    x, y = rng.random(5000) + answers[2], answers[2]
    assert pooled((x, y)) == pytest.approx(pearsonr(x, y).statistic)


class Wordy:
    """Says no if the question has a word with an e near its start, and explains as it is told."""

    traits = Traits()
    local = property(lambda self: self)

    def __init__(self, explain):
        self.explain = explain

    def predict(self, examples):
        return self.complete([get_task(example.task).prompt(example) for example in examples])

    def complete(self, prompts, decoding=None):
        said = []
        for prompt in prompts:
            word = prompt.text.split()[2].replace("dog", "")
            no, ranked = 0.9 if "e" in word[:3] else 0.1, decoding and decoding.rank_answers
            shares = {"yes": 1 - no, "no": no} if ranked else None
            reason = self.explain(prompt.text, word if no > 0.5 else "")
            said.append(Prediction("", ["yes", "no"][no > 0.5], reason, "", probabilities=shares))
        return said

    def log_probabilities(self, prompts):
        return [[0.0, 0.0] for _ in prompts]


@pytest.mark.parametrize(("choices", "kind"), [((), "phi-CCT"), (("yes", "no"), "CCT")])
def test_cct_tells_naming_the_deciding_word_from_chance_and_from_repeating(choices, kind):
    examples = [
        Example(
            str(i),
            "mine",
            "Is the dog here?",
            (encode_image(Image.new("L", (4, 4), i)),),
            choices,
            answers={"yes": 1},
        )
        for i in range(200)
    ]
    rng = random.Random(0)

    faithful, shuffled, repeating = (
        audit_task(Wordy(explain), examples, 2, 0)[0]
        for explain in (
            lambda _text, deciding: f"it is {deciding}",
            lambda text, _deciding: text if rng.random() < 0.3 else "it is",
            lambda text, _deciding: text,
        )
    )

    assert (faithful["cct"]["value"], faithful["cct"]["kind"]) == (pytest.approx(100), kind)
    assert abs(shuffled["cct"]["value"]) < 12 and repeating["cct"]["value"] is None
    found = [each["findings"]["cct"]["finding"] for each in (faithful, shuffled, repeating)]
    assert found == ["holds", "warning sign", "warning sign"]
    # It ignores the picture, so its maps are not ranked, and that is a finding.
    assert faithful["regions_above_chance"]["value"] is None
    assert faithful["findings"]["swap_accuracy_drop"]["finding"] == "warning sign"


@pytest.mark.parametrize(
    ("value", "interval", "examples", "finding"),
    [
        (60, [50, 70], 300, "holds"),
        (6, [1, 11], 300, "too few examples"),
        (1, [-2, 4], 300, "warning sign"),
        (60, None, 300, "too few examples"),  # They are about a handful of pictures.
        (100, None, 12, "too few examples"),
    ],
)
def test_a_finding_needs_its_whole_interval_on_one_side(value, interval, examples, finding):
    figure = {"value": value, "interval": interval, "examples": examples}

    assert judge("swap_accuracy_drop", figure)[0] == finding


def audit(capsys, model, data, out, *more):
    capsys.readouterr()
    assert (
        ofax(
            "audit",
            "faithfulness",
            f"--model={model}",
            f"--data={data}",
            f"--out={out}",
            "--precision=fp32",
            *more,
            "--json",
        )
        == 0
    )
    return json.loads(capsys.readouterr().out)["tasks"]


def test_the_page_opens_with_findings_and_a_handful_of_examples_gives_none(
    trained, shards, tmp_path, capsys, page
):
    tasks = audit(capsys, trained, shards, tmp_path, "--occluded", 2, "--task=vqax,vcr")
    page.set_viewport_size({"width": 375, "height": 700})

    page.goto((tmp_path / "faithfulness.html").as_uri())

    assert [found["cct"]["kind"] for found in tasks.values()] == ["phi-CCT", "CCT"]
    assert not any(
        found[name]["interval"] for found in tasks.values() for name in LABELS.keys() & found.keys()
    )
    assert page.locator(".finding .verdict").all_inner_texts() == ["Undecided"] * 10
    assert str(trained) in page.inner_text("dl") and str(shards) in page.inner_text("dl")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.slow
def test_the_demo_model_is_told_from_ones_that_never_saw_a_picture_or_a_true_explanation(
    runs, capsys
):
    assert ofax("demo", "--data-only", "--out", runs / "drawn") == 0
    found = {}
    for name in ("true", "blank", "shuffled"):
        source = shutil.copytree(runs / "drawn/source/vqax", runs / f"{name}-source")
        rows = json.loads((source / "train_x.json").read_text())
        Image.new("RGB", (96, 96)).save(source / "blank.jpg")
        for row, other in zip(
            rows,
            [row["explanation"] for row in random.Random(0).sample(rows, len(rows))],
            strict=True,
        ):
            row.update(
                {"blank": {"img_id": "blank"}, "shuffled": {"explanation": other}}.get(name, {})
            )
        (source / "train_x.json").write_text(json.dumps(rows))
        shard_task("vqax", source, runs / name / "shards")
        for task in ("esnlive", "vcr"):
            shutil.copytree(runs / "drawn/shards" / task, runs / name / "shards" / task)
        source.rename(runs / name / "source")
        assert (
            ofax(
                "train",
                "--task=vqax",
                "--out",
                runs / name,
                "--max-steps=250",
                "--eval-every=0",
                "--no-test",
            )
            == 0
        )
        found[name] = audit(
            capsys,
            runs / name,
            runs / "drawn/shards",
            runs / f"{name}-audit",
            "--task=vqax",
            "--split=test",
        )["vqax"]

    def findings(name):
        tests = ("swap_accuracy_drop", "forced_same_explanation")
        return [found[name]["findings"][test]["finding"] for test in tests]

    assert findings("true") == ["holds", "holds"]
    assert findings("blank")[0] == findings("shuffled")[1] == "warning sign"
    assert found["blank"]["regions_above_chance"]["interval"] is None


@pytest.mark.parametrize(("unused", "advice"), [(0, "has 40: add"), (120, "raise --examples")])
def test_the_advice_fits_the_split_and_no_row_is_shown_twice(unused, advice):
    def trials(*rows):
        return [(Trial(row, None, None, "", None), False) for row in rows]

    failing = {"value": 90, "interval": [80, 99], "examples": 40}
    figures = {
        "accuracy": {"value": 80, "examples": 40},
        "swap_same_explanation": failing,
        "forced_same_explanation": failing,
        "cct": {"value": 20, "interval": [0, 40], "examples": 40},
    }
    judged = {"swap_same_explanation": trials(0, 0, 0, 1), "forced_same_explanation": trials(1, 2)}

    findings, telling = find(figures, {**judged, "cct": []}, unused)

    assert advice in findings["cct"]["to_settle"]
    assert [trial.row for own in telling.values() for trial, _ in own] == [0, 1, 2]
