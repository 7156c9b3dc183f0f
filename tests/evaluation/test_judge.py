"""The measure `judge`, as a metric and as a reward."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr

import ofax as library
from ofax.common.images import encode_image
from ofax.errors import OfaxError
from ofax.models.options import Asking
from ofax.predict.judge import Judge
from ofax.records import Example, Prediction
from ofax.study.judge import following
from tests.chat_server import chat_server, completion, question_in
from tests.helpers import lines, ofax


def by_length(request):
    reason = re.search(r"because (.*)\. How far", question_in(request))[1]
    return completion(str(min(len(reason), 100)))


def test_a_local_judge_gives_plain_transformers_odds_of_yes(tiny_qwen):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    picture = Image.effect_noise((56, 56), 60).convert("RGB")
    example = Example("1", "vqax", "Is it day", (encode_image(picture),))
    said, silent = Prediction("1", "yes", "the sun is up", ""), Prediction("1", "yes", "", "")
    judge = Judge(Asking.parse({"model": str(tiny_qwen), "precision": "fp32"}))

    found = judge([(example, said), (example, silent), (replace(example, pictures=()), said)])

    text = (
        "Question: Is it day? Answer: yes, because the sun is up. Is this reason true of the "
        "picture, and does it support the answer? Answer yes or no."
    )
    processor = AutoProcessor.from_pretrained(tiny_qwen)
    content = [{"type": "image", "image": picture}, {"type": "text", "text": text}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        logits = AutoModelForImageTextToText.from_pretrained(tiny_qwen)(**inputs).logits[0, -1]
    words = [processor.tokenizer.encode(w, add_special_tokens=False)[0] for w in ("Yes", "No")]
    assert found == [pytest.approx(100 * logits[words].softmax(0)[0].item(), abs=1e-3), 0, None]


def test_every_table_names_the_judge_and_no_row_is_judged_twice(
    trained, shards, tmp_path, monkeypatch, capsys
):
    judging = ["--judge=openai:critic", "--data", shards, "--metrics"]
    with chat_server(by_length, monkeypatch) as requests:
        asked = ["--model", trained, "--task=vqax", "--split=val", "--limit=12", "--out", tmp_path]
        assert ofax("evaluate", *asked, *judging) == 0
        made = len(requests)
        for command in (
            ["score", tmp_path],
            ["score", tmp_path, "--format=csv"],
            ["compare", tmp_path, tmp_path],
            ["table", f"mine={tmp_path}"],
        ):
            capsys.readouterr()
            assert ofax(*command, *judging) == 0
            shown = capsys.readouterr().out
            assert re.search("model.judged", shown) and "openai:critic" in shown
        with pytest.raises(OfaxError, match="no picture"):
            library.score(tmp_path, judge="openai:critic", metrics=[])

    lengths = [min(len(row["explanation"]), 100) for row in lines(tmp_path / "predictions.jsonl")]
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["tasks"]["vqax"]["unfiltered"]["judge"] == pytest.approx(np.mean(lengths))
    assert len(requests) == made == np.count_nonzero(lengths) > 0
    assert "model-judged, by openai:critic" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("reply", ["I cannot say", "8/10", "0.85", "-5", "101"])
def test_a_reply_that_is_no_rating_gets_no_number(reply, monkeypatch):
    example = Example("1", "vqax", "Why?", (encode_image(Image.new("RGB", (8, 8))),))
    server = chat_server(lambda _: completion(reply), monkeypatch)
    with server, pytest.raises(OfaxError, match=r"row 1: .* no number"):
        Judge("openai:critic")([(example, Prediction("1", "a", "b", ""))])


def test_the_judge_is_a_reward_from_0_to_1(trained, shards, runs, monkeypatch):
    asked = {"model": trained, "data": shards, "task": "vqax", "out": runs / "run"}
    with pytest.raises(OfaxError, match="go together"):
        library.train(**asked, reward="judge")
    with chat_server(lambda _: completion("40"), monkeypatch) as requests:
        short = {"max_steps": 1, "batch_size": 2, "samples": 2, "log_every": 1}
        library.train(**asked, **short, reward="accuracy judge", judge="openai:critic")

    (line,) = lines(runs / "run" / "metrics.jsonl")
    explained = len(requests) / 4  # A draw without a reason earns 0, and is not sent.
    assert line["rewards"]["judge"] == pytest.approx(0.4 * explained) and explained


def test_tasks_are_correlated_apart_and_rows_without_a_picture_are_left_out():
    rng, tasks, expected = np.random.default_rng(0), {}, []
    for level, task in enumerate("ab"):
        human = rng.random(40) + 5 * level
        judged = human + rng.normal(size=40)
        expected.append(spearmanr(human[5:], judged[5:]).statistic)
        judged[:5] = np.nan
        tasks[task] = human, {"judge": judged}

    mean = following(tasks)["mean"]

    assert mean["rows"] == 70 and mean["judge"] == pytest.approx(np.mean(expected))
    assert mean["intervals"]["judge"][0] < mean["judge"] < mean["intervals"]["judge"][1]
    assert mean["bertscore"] is None
