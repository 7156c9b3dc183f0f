import dataclasses
import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from ofax.audits.faithfulness import _together, audit_task
from ofax.common.images import decode_image, encode_image
from ofax.records import Example, Prediction
from sharding.writer import shard_task
from tests.helpers import ofax


class Scripted:
    """Answers by the brightness of one cell of the picture, and explains by that of a given one."""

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

    def complete(self, prompts):
        said = self.predict([prompt.example for prompt in prompts])
        return [
            dataclasses.replace(s, explanation=p.forced_prefix) if self.heeds_answer else s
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
                encode_image(Image.fromarray(cells)),
                answers={truth: 1},
            )
        )

    faithful, unfaithful = (
        {k: v["value"] for k, v in audit_task(m, examples, 40, 0)[0].items() if k != "examples"}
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

    assert _together(answers, explanations)(np.ones((1, 5000))) == pytest.approx(0, abs=0.03)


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


def test_the_command_audits_a_real_model_and_draws_heat_maps(trained, shards, tmp_path, capsys):
    tasks = audit(capsys, trained, shards, tmp_path, "--occluded", 3)

    assert list(tasks) == ["vqax", "esnlive", "vcr"]
    assert tasks["vcr"]["regions_shared"]["value"] is not None
    assert (tmp_path / "faithfulness.html").read_text().count("data:image/webp") == 18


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

    def bounds(name, figure):
        with capsys.disabled():
            print(name, figure, found[name][figure])
        return found[name][figure]["interval"]

    assert bounds("true", "swap_accuracy_drop")[0] > bounds("blank", "swap_accuracy_drop")[1]
    assert (
        bounds("true", "swap_explanation_changes")[0]
        > bounds("shuffled", "swap_explanation_changes")[1]
    )
