"""A model's explanations are taught, marked as its own, and never scored against."""

import csv
import itertools
import json
import re
import shutil

import pytest

import ofax as library
from datasets_wds.stream import stream
from ofax.evaluation.rows import make_row
from ofax.jobs.labelling import explain, reasons_to_drop
from ofax.records import Prediction
from ofax.tasks import get_task
from sharding.writer import shard_task
from tests.chat_server import chat_server, completion, question_in
from tests.helpers import ofax, run, scored_row, settings
from trainer.data import open_data


@pytest.fixture
def sparse(scenes, tmp_path):
    """Shards in which every fifth row has no explanation, in every split."""
    source = shutil.copytree(scenes / "vqax", tmp_path / "source")
    for path in source.glob("*_x.json"):
        rows = json.loads(path.read_text())
        kept = [
            {**row, "explanation": row["explanation"] * (i % 5 > 0)} for i, row in enumerate(rows)
        ]
        path.write_text(json.dumps(kept))
    shard_task("vqax", source, tmp_path / "sparse", shard_bytes=20_000)
    return tmp_path / "sparse"


def test_labelling_resumes_marks_its_work_and_leaves_held_out_rows_alone(
    trained, sparse, tmp_path, monkeypatch, capsys
):
    out, predict, seen = tmp_path / "labelled", explain, []
    command = ("label", "--model", trained, "--data", sparse, "--task=vqax", "--out", out)

    def interrupted(self, examples):
        seen.append(len(examples) * (len(seen) != 1))
        if not seen[-1]:
            raise KeyboardInterrupt
        return predict(self, examples)

    monkeypatch.setattr("ofax.jobs.labelling.explain", interrupted)
    assert ofax(*command) == 130 and not (out / "vqax").exists()
    assert ofax(*command, "--min-confidence=0.01", "--json") == 0

    result = json.loads(capsys.readouterr().out)
    counts = result["tasks"]["vqax"]
    assert sum(seen) == counts["rows"] == 40 and counts["without_explanation"] == 8
    assert 0 < counts["labelled"] == 8 - sum(counts["dropped"].values())
    with (out / "vqax-dropped-labels.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 8 - counts["labelled"]
    assert ofax("inspect", out, "--verify") == 0
    before, after = (open_data(settings(data, None, task="vqax")) for data in (sparse, out))
    for split in ("val", "test"):
        assert after.manifests["vqax"].splits[split] == before.manifests["vqax"].splits[split]
    assert after.fingerprints() != before.fingerprints()
    pairs = zip(stream(before.train["vqax"]), stream(after.train["vqax"]), strict=True)
    labelled = [new for old, new in pairs if new != old]
    assert len(labelled) == counts["labelled"]
    example, model = labelled[0], library.load(trained)
    said = model.ask(example.image, example.question, answer=next(iter(example.answers)))
    assert get_task("vqax").target(example).explanation == said.explanation
    assert example.labelled_by == result["labeller"] and str(trained) in example.labelled_by
    assert make_row(example, Prediction("", "", "", "")).references == []


def test_each_filter_drops_its_own():
    def row(name, text, answer="a", confidence=0.9, **more):
        return scored_row(name, "vqax", answer, text, {}, (), confidence=confidence, **more)

    stock = [row(f"stock{i}", "It just is.", "ab"[i % 2]) for i in range(6)]
    common = [row(f"common{i}", "it is round") for i in range(6)]
    others = [row("1", "x", confidence=0.4), row("2", " ."), row("3", "a man on a", cut=True)]

    assert reasons_to_drop([*stock, *common, *others], 0.5) == {
        "1": "unlikely",
        "2": "empty",
        "3": "cut",
        **{r.id: "stock" for r in stock},
    }


def test_data_that_needs_no_labels_is_refused_before_a_model_is_opened(shards, tmp_path):
    with pytest.raises(library.OfaxError, match="has an explanation already"):
        library.label(model="none", data=shards, task="vqax", out=tmp_path)


@pytest.mark.slow
def test_two_ranks_write_the_shards_of_one(trained, sparse, tmp_path):
    how = {"model": trained, "data": sparse, "task": "vqax", "precision": "fp32"}
    library.label(**how, out=tmp_path / "one", min_confidence=0)

    given = [f"--{name}={value}" for name, value in how.items()]
    done = run(
        "ofax", "label", *given, "--min-confidence=0", "--ranks=2", "--out", tmp_path / "two"
    )

    assert done.returncode == 0, done.stderr
    one, two = ((tmp_path / name / "vqax/manifest.json").read_text() for name in ("one", "two"))
    assert one == two


def test_a_labeller_behind_an_address_is_told_the_answer_and_a_judge_filters(
    sparse, tmp_path, monkeypatch, capsys
):
    numbers = itertools.count()

    def reply(request):
        question = question_in(request)
        if request["model"] == "critic":
            return completion("90" if "seen early" in question else "10")
        answer, number = re.search('The right answer is "(.*)"', question)[1], next(numbers)
        answer = "something else" if number == 7 else f"{answer.title()},"
        return completion(f"{answer} because seen {'early' if number < 3 else 'late'} {number}")

    with chat_server(reply, monkeypatch):
        models = ("--model=openai:teacher", "--judge=openai:critic")
        assert (
            ofax(
                "label",
                *models,
                "--data",
                sparse,
                "--task=vqax",
                "--out",
                tmp_path / "out",
                "--json",
            )
            == 0
        )

    printed = capsys.readouterr()
    counts = json.loads(printed.out)["tasks"]["vqax"]
    assert (counts["labelled"], counts["dropped"]["judged"], counts["dropped"]["unlikely"]) == (
        3,
        4,
        1,
    )
    assert "no confidence, so that filter is skipped" in printed.err


def test_a_finished_job_asks_an_address_again_unless_only_its_filters_change(
    sparse, tmp_path, monkeypatch
):
    numbers = itertools.count()
    out = tmp_path / "out"

    def reply(request):
        answer = re.search('The right answer is "(.*)"', question_in(request))[1]
        return completion(f"{answer} because {served} says {next(numbers)}")

    def authors(model="openai:teacher", **how):
        library.label(model=model, data=sparse, task="vqax", out=out, **how)
        rows = stream(open_data(settings(out, None, task="vqax")).train["vqax"])
        return {row.model_explanation.split()[0] for row in rows if row.model_explanation}

    with chat_server(reply, monkeypatch) as requests:
        served = "old"
        assert authors() == {"old"}
        served = "new"
        assert authors() == {"new"} and len(requests) == 16
        assert authors(min_confidence=0.9) == {"new"} and len(requests) == 16
        assert authors(min_confidence=0.9, max_new_tokens=999) and len(requests) == 16
        with pytest.raises(library.OfaxError, match="differ from these in model"):
            authors(min_confidence=0.9, max_new_tokens=999, model="openai:other")

    assert "old says" in (out / ".labels-vqax.earlier-1/predictions.jsonl").read_text()
