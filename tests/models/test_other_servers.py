"""The ways in which hosted services and local servers stray from OpenAI's first protocol."""

import base64
import io
import json
import math
import signal
import threading

import numpy as np
import pytest
from PIL import Image

import ofax as library
from ofax.common.images import encode_image
from ofax.errors import OfaxError
from ofax.predict import chat_transport, waiting
from ofax.predict.judge import Judge
from ofax.records import Example, Prediction
from tests.chat_server import chat_server, completion, refusal
from tests.helpers import lines, started, wait_until

PICTURE = Image.new("RGB", (30, 20), "red")
RED = completion("red because it is")


def ask(name="openai:m", picture=PICTURE, **how):
    return library.load(name, **how).ask(picture, "Colour?")


def evaluate(shards, out):
    return library.evaluate(
        model="openai:m", data=shards, task="vqax", split="val", out=out, metrics=[]
    )


def thinking(content, needed=300):
    """Its thoughts count toward the limit, and come apart from the text."""

    def reply(request):
        has_room = request.get("max_tokens", request.get("max_completion_tokens")) > needed
        message = {"content": content if has_room else None, "reasoning_content": "Let me see"}
        return 200, {
            "choices": [{"message": message, "finish_reason": "stop" if has_room else "length"}]
        }

    return reply


def test_a_reasoning_model_is_asked_as_it_wants_and_that_is_recorded(shards, tmp_path, monkeypatch):
    refusals = {
        "max_tokens": "This model takes 'max_completion_tokens', and not 'max_tokens'.",
        "temperature": "Only the default `temperature` can be had.",
        "logprobs": "Logprobs cannot be had from this model.",
    }

    def reply(request):
        refused = next((words for field, words in refusals.items() if field in request), None)
        return refusal(400, refused) if refused else thinking("red because it is")(request)

    with chat_server(reply, monkeypatch) as requests:
        scores = evaluate(shards, tmp_path)

    assert {row["answer"] for row in lines(tmp_path / "predictions.jsonl")} == {"red"}
    assert requests[-1].keys() == {"model", "messages", "max_completion_tokens"}
    assert json.loads((tmp_path / "evaluation.json").read_text())["refused"] == sorted(refusals)
    assert scores["decoding"] == "the server's own temperature"


def test_a_row_that_is_too_long_does_not_change_how_the_next_is_asked(monkeypatch):
    too_long = refusal(400, "The prompt and max_tokens are too long.")
    replies = iter([too_long, too_long, too_long, RED, RED])
    with chat_server(lambda _: next(replies), monkeypatch) as requests:
        model = library.load("openai:m")
        with pytest.raises(OfaxError, match="too long"):
            model.ask(PICTURE, "Colour?")
        for _ in range(2):
            model.ask(PICTURE, "Colour?")

    assert requests[-1]["max_tokens"] == 200


@pytest.mark.parametrize(
    ("before", "answer", "expected"),
    [
        ([("Is it red", -1.0), ("? Yes.", -2.0)], [("red", -0.1)], math.exp(-0.1)),
        ([("Hm", -1.0), ("</think>", 0), ("\n\n", 0)], [("r", -0.1), ("ed", -0.2)], math.exp(-0.3)),
        ([], [("blue", -0.1)], None),
    ],
)
def test_confidence_leaves_out_thoughts_that_the_text_lacks(before, answer, expected, monkeypatch):
    tokens = [*before, *answer, (" because it is red", -0.7), ("<|end|>", -0.5)]
    with chat_server(lambda _: completion("red because it is red", tokens), monkeypatch):
        assert ask().confidence == pytest.approx(expected)


def test_a_letter_is_not_found_within_the_end_token(monkeypatch):
    with chat_server(lambda _: completion("d", [("d", -1.2), ("<|im_end|>", -0.001)]), monkeypatch):
        assert ask().confidence == pytest.approx(math.exp(-1.2))


def test_a_judge_may_think_and_can_be_told_not_to(monkeypatch):
    said = [
        (Example("1", "mine", "Colour?", (encode_image(PICTURE),)), Prediction("1", "red", "so"))
    ]
    name = "openai:m?reasoning_effort=none&chat_template_kwargs.enable_thinking=false"

    for reply in (thinking("80"), lambda _: completion("<think>Is it 20?</think>\n80")):
        with chat_server(reply, monkeypatch) as requests:
            assert Judge(name)(said) == [80]
    with (
        chat_server(thinking("80", 10**6), monkeypatch),
        pytest.raises(OfaxError, match="limit of 8,192"),
    ):
        Judge("openai:m")(said)

    assert (requests[0]["model"], requests[0]["reasoning_effort"]) == ("m", "none")
    assert requests[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_an_error_in_a_reply_of_200_is_tried_again_and_a_blocked_reply_is_a_refusal(monkeypatch):
    busy = 200, completion(None)[1] | {"error": {"message": "Busy.", "code": 429}}
    replies = iter([busy, RED, (200, {"choices": [{"finish_reason": "content_filter"}]})])
    with chat_server(lambda _: next(replies), monkeypatch, models=[{"id": "m"}]):
        assert (ask().answer, ask().answer) == ("red", "")


def test_a_rate_limit_is_waited_out_for_over_a_minute_and_an_empty_account_is_named(monkeypatch):
    class Clock(threading.Event):
        waited = 0

        def wait(self, seconds):
            self.waited += seconds

    clock, request = Clock(), {"model": "m", "messages": []}
    monkeypatch.setattr(chat_transport, "_pause_asked_for", lambda _: None)
    with chat_server(
        lambda _: RED if clock.waited > 60 else refusal(429, "Slow down."), monkeypatch
    ):
        assert chat_transport.Transport("m").send(request, clock) == RED[1]

    empty = 429, {"error": {"message": "No.", "code": "insufficient_quota"}}
    with (
        chat_server(lambda _: empty, monkeypatch) as requests,
        pytest.raises(OfaxError, match="Add credit"),
    ):
        ask()
    assert len(requests) == 1


def test_pictures_go_small(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    photo = io.BytesIO()
    Image.fromarray(noise).resize((1600, 1200)).save(photo, "WEBP")
    with chat_server(lambda _: RED, monkeypatch) as requests:
        ask(picture=photo.getvalue())
        ask(picture=photo.getvalue(), max_pixels=30_000)

    urls = (request["messages"][0]["content"][0]["image_url"]["url"] for request in requests)
    whole, limited = (base64.b64decode(url.partition(",")[2]) for url in urls)
    assert len(whole) < 2 * len(photo.getvalue())
    assert [Image.open(io.BytesIO(each)).size for each in (whole, limited)] == [
        (1600, 1200),
        (200, 150),
    ]


def test_a_finished_evaluation_of_an_address_is_kept_and_never_reused(
    shards, tmp_path, monkeypatch
):
    behind = ["red"]
    with chat_server(lambda _: completion(behind[0]), monkeypatch):
        evaluate(shards, tmp_path)
        behind[0] = "blue"
        evaluate(shards, tmp_path)

    for place, answer in ((tmp_path, "blue"), (tmp_path / "earlier-1", "red")):
        assert {row["answer"] for row in lines(place / "predictions.jsonl")} == {answer}


def test_a_stall_is_said_and_the_request_is_made_again(monkeypatch, capsys):
    monkeypatch.setattr(waiting, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(chat_transport, "_TIMEOUTS", (1, 60))
    stalls, over = iter([True]), threading.Event()

    with chat_server(lambda _: (next(stalls, False) and over.wait(60), RED)[1], monkeypatch):
        assert ask().answer == "red"
        over.set()

    told = capsys.readouterr().err
    assert "has stalled" in told and "no reply in 1 seconds" in told


@pytest.mark.long
def test_ctrl_c_ends_a_job_whose_server_has_stalled(shards, tmp_path, monkeypatch):
    over = threading.Event()
    command = ("evaluate", "--model=openai:m", "--data", shards, "--task=vqax", "--split=val")
    with (
        chat_server(lambda _: (over.wait(), RED)[1], monkeypatch) as requests,
        started("ofax", *command, "--out", tmp_path / "out", log=tmp_path / "log") as job,
    ):
        wait_until(lambda: requests)
        job.send_signal(signal.SIGINT)
        try:
            assert job.wait(60) != 0  # The server answers only after that.
        finally:
            over.set()
    assert "Traceback" not in (tmp_path / "log").read_text()
