"""Models behind an address."""

import base64
import io
import itertools
import json
import math
import threading

import pytest
from PIL import Image

import ofax as library
from ofax.errors import OfaxError
from tests.chat_server import chat_server, completion, question_in, refusal
from tests.helpers import lines, ofax

PICTURE = Image.new("RGB", (30, 20), "red")


def test_there_is_no_default_address(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises(OfaxError, match="Set OPENAI_BASE_URL"):
        library.load("openai:large")


def test_confidence_is_that_of_the_answers_tokens_and_absent_without_them(monkeypatch):
    tokens = [("dark", -0.1), (" red", -0.2), (" because", -1.0), (" it is", -3.0)]
    replies = iter([completion("dark red because it is", tokens), completion("red because so")])
    with chat_server(lambda _: next(replies), monkeypatch) as requests:
        model = library.load("openai:large", min_confidence=0.5)
        first, second = (model.ask(PICTURE, "What colour", task="vqax") for _ in range(2))

    assert (first.answer, first.explanation, first.needs_review) == ("dark red", "it is", False)
    assert first.confidence == pytest.approx(math.exp(-0.3))
    assert second.confidence is None and second.needs_review
    assert question_in(requests[0]).startswith("What colour?\nReply with a short answer")
    assert (requests[0]["model"], requests[0]["temperature"]) == ("large", 0)


def test_a_turned_photo_is_sent_upright_and_without_its_tags(monkeypatch):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    PICTURE.save(file, "JPEG", exif=exif)
    with chat_server(lambda _: completion("red"), monkeypatch) as requests:
        library.load("openai:large").ask(file.getvalue(), "Colour?")

    url = requests[0]["messages"][0]["content"][0]["image_url"]["url"]
    sent = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert sent.size == (20, 30) and not sent.getexif()


def test_requests_run_side_by_side_and_passing_errors_are_retried(monkeypatch):
    together, failed = threading.Barrier(4, timeout=60), set()

    def reply(request):
        question = question_in(request)
        if "logprobs" in request:
            return refusal(400, "logprobs is not supported")
        if question not in failed:
            failed.add(question)
            return refusal(429 if len(failed) % 2 else 503, "Later.")
        together.wait()
        return completion(f"{question[0]} because it was asked")

    rows = [{"image": PICTURE, "question": f"{n}?"} for n in range(4)]
    with chat_server(reply, monkeypatch):
        said = library.load("openai:large").ask_many(rows)

    assert [each.answer for each in said] == ["0", "1", "2", "3"]


def test_a_stopped_job_repeats_no_finished_request_and_the_key_is_written_nowhere(
    shards, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    turn, answered = itertools.count(), []

    def reply(request):
        if next(turn) == 3:
            return refusal(401, "The key sk-very-secret has expired.")
        answered.append(json.dumps(request))
        return completion("red because it is red")

    command = ["evaluate", "--model=openai:large", "--data", shards, "--task=vqax", "--split=val"]
    command += ["--out", tmp_path, "--batch-size=1", "--metrics"]
    with chat_server(reply, monkeypatch):
        assert ofax(*command) != 0
        written = b"".join(p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
        assert ofax(*command) == 0

    told = capsys.readouterr().err
    assert "has expired" in told and "The vqax row" in told
    assert "very-secret" not in told and b"very-secret" not in written
    assert len(answered) == len(set(answered)) == len(lines(tmp_path / "predictions.jsonl")) == 6
    assert not (tmp_path / ".replies").exists()


@pytest.mark.parametrize(
    "setting", [{"rank_answers": True}, {"beams": 2}, {"image_tiles": 2}, {"precision": "bf16"}]
)
def test_what_the_protocol_cannot_do_is_refused_by_name(setting, monkeypatch):
    with chat_server(None, monkeypatch), pytest.raises(OfaxError, match=next(iter(setting))):
        library.load("openai:large", **setting)


def test_it_cannot_train(shards, runs):
    with pytest.raises(OfaxError, match="cannot train"):
        library.train(model="openai:large", data=shards, task="vqax", out=runs / "run")


def test_the_audit_runs_without_ranking_and_without_covering(shards, tmp_path, monkeypatch):
    with chat_server(lambda _: completion("yes because it is"), monkeypatch):
        found = library.audit(
            "faithfulness", model="openai:x", data=shards, task="esnlive", out=tmp_path, examples=3
        )["tasks"]["esnlive"]

    assert found["cct"]["kind"] == "phi-CCT" and found["regions_shared"]["value"] is None
    assert found["swap_accuracy_drop"]["value"] == 0


@pytest.mark.parametrize(
    "content",
    [
        "Red, because it is",
        "**Red**, because it is",
        "<think>blue because no</think>\nRed because it is",
        [{"type": "text", "text": "Red because it is"}],
    ],
)
def test_a_chat_models_markup_is_no_part_of_its_answer(content, monkeypatch):
    with chat_server(lambda _: completion(content, [("Red", None)]), monkeypatch):
        said = library.load("openai:large").ask(PICTURE, "Colour?")

    assert (said.answer, said.explanation, said.confidence) == ("Red", "it is", None)


def test_a_reply_that_is_no_completion_is_told_and_not_kept(shards, tmp_path, monkeypatch, capsys):
    asked = {"model": "openai:x", "data": shards, "task": "vqax", "split": "val", "metrics": []}
    broken = chat_server(lambda _: refusal(200, "overloaded"), monkeypatch)
    with broken, pytest.raises(OfaxError, match="overloaded"):
        library.evaluate(**asked, out=tmp_path / "a")
    assert not list(tmp_path.rglob(".replies/*"))

    with chat_server(lambda _: completion(None), monkeypatch):
        library.evaluate(**asked, out=tmp_path / "b")
    assert "refused, or said nothing, on 6 of 6" in capsys.readouterr().err
