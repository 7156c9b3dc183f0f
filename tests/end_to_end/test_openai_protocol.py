"""The official client against `ofax serve`, and an export under `transformers serve`."""

import base64
import json
import urllib.error
import urllib.request

import openai
import pytest

import ofax as library
from ofax.models.store import model_digest
from ofax.tasks import get_task
from tests.helpers import INSTRUCTION, free_port, lines, listening, ofax, started, wait_until

KEY = "open-sesame"
pytestmark = pytest.mark.xdist_group("openai")


@pytest.fixture(scope="module")
def address(trained, tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("serve") / "log"
    command = ("ofax", "serve", "--model", trained, f"--port={port}", "--precision=fp32")
    with started(*command, log=log, OFAX_API_KEY=KEY):
        wait_until(lambda: listening(port))
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def client(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key=KEY)


@pytest.fixture
def picture(scenes):
    return min(scenes.glob("vqax/images/*"))


def turn(picture, text):
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": content}


def test_the_official_client_gets_what_predict_gives(client, trained, picture):
    model, text = library.load(trained, precision="fp32"), "What colour is it?"
    asked = {"model": client.models.list().data[0].id, "messages": [turn(picture, text)]}
    choices = ["red", "green", "blue", "yellow"]

    reply = client.chat.completions.create(**asked, seed=1, top_p=0.5)
    chunks = list(client.chat.completions.create(**asked, stream=True))
    extra = {"task": "vcr", "choices": choices, "rank_answers": True}
    ranked = client.chat.completions.create(**asked, extra_body=extra)

    said = model.ask(picture, text)
    assert reply.choices[0].message.content == said.text
    assert (reply.answer, reply.explanation) == (said.answer, said.explanation)
    assert reply.confidence == chunks[-1].confidence == pytest.approx(said.confidence, abs=1e-4)
    assert reply.ignored == ["seed without sample", "top_p"]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == said.text
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert ranked.choice == model.ask(picture, text, **extra).choice


def test_a_reply_counts_its_tokens_and_any_host_may_ask_with_the_key(client, trained, picture):
    model, text = library.load(trained, precision="fp32"), "What colour is it?"
    asked = {"model": "m", "messages": [turn(picture, text)]}
    docker = client.with_options(default_headers={"Host": "host.docker.internal"})

    usage = docker.chat.completions.create(**asked).usage
    *_, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )

    processor = model.local.model.processor
    prompt = get_task("vqax").prompt(library.Example("", "vqax", text, (picture.read_bytes(),)))
    assert usage.prompt_tokens == len(processor.encode_all([prompt])[0].encoded.source)
    assert usage.completion_tokens == len(processor.reply_ids(model.ask(picture, text).text)) + 1
    assert (last.usage, last.choices) == (usage, [])
    listed = client.models.list().data[0]
    assert (
        client.models.retrieve(listed.id).digest == listed.digest == model_digest(model.local.model)
    )


def test_refusals_are_the_protocols_own(client, picture):
    elsewhere = {"type": "image_url", "image_url": {"url": str(client.base_url)}}
    for settings, words in [
        ({"messages": [{"role": "user", "content": [elsewhere]}]}, "fetches no address"),
        ({"messages": [{"role": "user", "content": "Why?"}]}, "needs an image"),
        ({"messages": [{"role": "user", "content": 3}]}, "must be a text"),
        ({"messages": []}, "list of turns"),
        ({"messages": [turn(picture, "Why?")], "n": 2}, "one reply"),
        (
            {"messages": [turn(picture, "Why?")], "response_format": {"type": "json_object"}},
            "response_format",
        ),
        ({"messages": [turn(picture, "Why?")], "extra_body": {"answer": "red"}}, "given_answer"),
        ({"messages": [turn(picture, "It is red.")]}, "several tasks"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as refused:
            client.chat.completions.create(model="any", **settings)
        assert refused.value.type == "invalid_request_error"


def test_every_route_that_asks_needs_the_key_and_the_page_takes_it(address, client, picture, page):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    for route in ("predict", "picture", "form", "v1/chat/completions"):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{address}/{route}", b"{}")

    page.goto(address)
    assert KEY not in page.content()
    assert "digest" not in json.load(urllib.request.urlopen(f"{address}/health"))
    page.fill("#api_key", "wrong")
    page.press("#api_key", "Enter")
    page.wait_for_selector("#error:has-text('API key')")
    page.fill("#api_key", KEY)
    page.set_input_files("#file", picture)
    page.wait_for_selector("#photo:visible")
    page.fill("#text", "What colour is it?")
    page.click("#ask")
    page.wait_for_selector("#result :text('because')")


def test_evaluating_through_the_address_equals_evaluating_the_folder(
    address, trained, shards, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{address}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    asked = {"data": shards, "task": "combined", "split": "val", "limit": 8, "metrics": []}

    library.evaluate(model="openai:any", out=tmp_path / "far", **asked)
    library.evaluate(model=trained, out=tmp_path / "near", precision="fp32", **asked)

    far, near = (lines(tmp_path / name / "predictions.jsonl") for name in ("far", "near"))
    confidences = [[row.pop("confidence") for row in rows] for rows in (far, near)]
    assert far == near and confidences[0] == pytest.approx(confidences[1], abs=1e-4)


@pytest.fixture(scope="module")
def exported(tiny_qwen, shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    short = {"max_steps": 1, "batch_size": 3, "max_new_tokens": 8}
    library.train(model=tiny_qwen, data=shards, task="vqax,esnlive", out=folder / "run", **short)
    return library.export(folder / "run", out=folder / "model")


@pytest.mark.long
def test_an_exports_template_adds_the_instruction_once_and_ofaxs_prompts_stay(exported, tiny_qwen):
    from transformers import AutoProcessor

    def rendered(folder, content):
        chat = [{"role": "user", "content": content}]
        return AutoProcessor.from_pretrained(folder).apply_chat_template(chat)

    def parts(text):
        return [{"type": "image"}, {"type": "text", "text": text}]

    first, second = (
        f"Why?\n{INSTRUCTION.replace('a short answer', kind)}"
        for kind in ("a short answer", "yes, no or maybe")
    )
    assert rendered(exported, parts("Why?")) == rendered(tiny_qwen, parts(first))
    assert rendered(exported, "Why?") == rendered(tiny_qwen, first)
    for whole in (first, second):
        assert rendered(exported, parts(whole)) == rendered(tiny_qwen, parts(whole))
    ours, base = (library.load(f).local.model.processor.template for f in (exported, tiny_qwen))
    assert ours.open_turn("Why?") == base.open_turn("Why?")


@pytest.mark.long
def test_transformers_serve_gives_an_exports_own_replies_and_serves_as_a_labeller(
    exported, scenes, picture, tmp_path, monkeypatch
):
    port, name = free_port(), exported.name
    command = ("transformers", "serve", name, "--host=127.0.0.1", f"--port={port}", "--device=cpu")
    rows = [
        {"image": picture, "question": f"What is {n}?", "answer": "red", "split": "train"}
        for n in range(2)
    ]
    library.shard(source=rows, task="mine", out=tmp_path / "data")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}/v1")
    with started(
        *command, "--dtype=float32", log=tmp_path / "log", cwd=exported.parent, HF_HUB_OFFLINE="1"
    ) as server:
        wait_until(lambda: listening(port) or server.poll() is not None)
        bare = openai.OpenAI(api_key="none").chat.completions.create(
            model=name, messages=[turn(picture, "Why?")], temperature=0, max_tokens=8
        )
        asked = ("--data", tmp_path / "data", "--task=mine", "--max-new-tokens=8")
        assert ofax("label", f"--model=openai:{name}", *asked, "--out", tmp_path / "out") == 0

    own = library.load(exported, precision="fp32").ask(picture, "Why?")
    assert bare.choices[0].message.content.strip() == own.text != ""
    said = lines(tmp_path / "out" / ".labels-mine" / "predictions.jsonl")
    assert [row["answer"] for row in said] == ["red", "red"] and all(row["text"] for row in said)
