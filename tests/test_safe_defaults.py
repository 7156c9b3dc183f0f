"""With no flags, nothing of the user's is deleted, given away or taught wrongly."""

import functools
import http.server
import json
import re
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ofax
from datasets_wds.loader import StepLoader
from datasets_wds.sampler import Draw
from ofax.common.cache import DiskCache, delete_cache
from ofax.common.privacy import for_sharing, without_secrets
from ofax.models.loading import load_model
from ofax.models.traits import Traits
from ofax.predict.prompter import Prompter
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_ASK
from ofax.readers.questions import Defaults
from ofax.readers.rows import Fields
from ofax.serving import chat
from ofax.tasks import get_task
from tests import helpers
from tests.helpers import flags, settings
from tests.sharding.conftest import drawn_photo
from trainer.data import open_data
from trainer.loop import fit
from trainer.settings.stored import keeping_defaults

ROW = {"image": drawn_photo(0), "question": "Which?", "answer": "red", "split": "train"}


def loader_of(rows, folder, **changes):
    data = ofax.shard(task="mine", source=rows, out=folder / "shards")
    config = settings(data.folder, None, task="mine", **changes)
    opened = open_data(config)
    how = {"shuffle_choices": config.shuffle_choices, "cut_long_rows": config.cut_long_rows}
    processor = load_model(config).processor
    return StepLoader(opened.train, opened.sampler, processor, range(1), 1, 1, **how)


@pytest.mark.parametrize(
    ("choices", "answer", "orders"),
    [
        (["red", "blue", "green"], "red", 6),
        (["red", "blue", "green", "All of the above"], "red", 6),
        (["red", "blue", "both", "neither"], "both", 2),
        (["red", "blue", "Both A and B"], "red", 1),
        (["red", "blue", "(a) and (b)"], "red", 1),
        (["red", "blue", "green", "None of the previous"], "red", 6),
        (["red", "blue", "green"], "AC", 6),
    ],
)
def test_own_choices_are_shuffled_where_that_keeps_their_meaning(tmp_path, choices, answer, orders):
    loader = loader_of([ROW | {"choices": choices, "answer": answer}], tmp_path)

    prompts = [loader.prompt(Draw("mine", 0, epoch)) for epoch in range(240)]

    seen = Counter(prompt.example.choices for prompt in prompts)
    assert len(seen) == orders and min(seen.values()) > 120 / orders
    assert {order[3:] for order in seen} == {tuple(choices[3:])}
    for prompt in prompts:
        right = ("red", "green") if answer == "AC" else (answer,)
        assert prompt.target.answer == ", ".join(c for c in prompt.example.choices if c in right)
        stored = loader.datasets["mine"][0]
        assert get_task("mine").credit(prompt.target.answer, stored) == 1


def test_the_papers_tasks_and_stored_runs_keep_their_choices_in_order(shards):
    config = settings(shards, None)
    data = open_data(config)
    loader = StepLoader(data.train, data.sampler, None, range(1), 1, 1, shuffle_choices=None)
    stored = config.as_json() | {"shuffle_choices": False}
    del stored["cut_long_rows"]

    assert len({loader.prompt(Draw("vcr", 0, epoch)).text for epoch in range(9)}) == 1
    kept = keeping_defaults(config, stored)
    assert (config.shuffle_choices, kept.shuffle_choices, kept.cut_long_rows) == (None, False, True)


def test_an_instruction_is_the_same_in_training_and_in_prediction(tmp_path):
    row = ROW | {"instruction": "Answer in French."}
    loader = loader_of([row], tmp_path)
    asked = Prompter(Traits()).prompt(
        RowReader(TO_ASK).row(Fields(row, "")), [row["image"]], Defaults("mine")
    )

    texts = {
        loader.processor.question(p, (1, 1)) for p in (asked, loader.prompt(Draw("mine", 0, 0)))
    }

    assert texts == {"Which? Answer in French."}


@pytest.mark.parametrize("field", ["question", "explanation"])
def test_a_row_that_ofa_would_cut_stops_a_run_before_its_first_step(runs, field):
    rows = [ROW | {"id": n, "question": f"{n}?"} for n in range(200)]
    rows[150][field] = "why " * 1100
    data = ofax.shard(task="mine", source=rows, out=runs / "shards")

    with pytest.raises(ofax.OfaxError, match=r"The mine row 150: The \w+ takes \d,\d{3} tokens"):
        fit(settings(data.folder, runs / "a", task="mine", max_steps=1, batch_size=1))


def test_a_chats_earlier_turns_are_the_servers_context_too():
    picture = {"type": "image_url", "image_url": {"url": "data:a"}}
    messages = [
        {"role": "user", "content": "Which is it?"},
        {"role": "user", "content": [picture]},
        {"role": "assistant", "content": "red"},
        {"role": "user", "content": "And the other one?"},
    ]

    row = RowReader(TO_ASK).row(Fields(chat.as_fields({"messages": messages}), ""))

    assert (row.question(), row.get("image")) == ("And the other one?", ["data:a"])
    assert row.one("context") == "User: Which is it?\nAssistant: red"


def test_a_cache_deletes_only_in_a_folder_that_it_made(tmp_path):
    names = ("20240131120000123456-train.record", f"{'a' * 16}-{'b' * 32}.features", "bytes-used")
    for name in names:
        (tmp_path / name).write_text("mine")
    cache = DiskCache(tmp_path, 300 / 2**30, "record", "a store")

    for key in "abcdef":
        cache.put(key, bytes(100))
    assert cache.has("a") and cache.make_room(tmp_path)
    delete_cache(tmp_path)

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        names, "mine"
    )
    (tmp_path / "ofax-cache").mkdir()
    with pytest.raises(ofax.OfaxError, match="did not make"):
        DiskCache(tmp_path, 1, "record", "a store")


def test_a_cache_makes_room_for_any_result(tmp_path):
    script = """
import pathlib, sys
from ofax.common.cache import DiskCache
from ofax.common.files import open_for_writing, write_text
disk = pathlib.Path(sys.argv[1])
cache = DiskCache(disk, 1, "features", "a tower")
for key in range(100):
    cache.put(str(key), bytes(20_000))
write_text(disk / "predictions.jsonl", "x" * 400_000)
with open_for_writing(disk / "progress", "a") as file:
    file.write(bytes(400_000))
"""
    done = helpers.with_small_disk(tmp_path, "1m", sys.executable, "-c", script, tmp_path)

    assert done.returncode == 0 and "has filled its disk" in done.stderr, done.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["train", "--task=combined", "--data", ""],
        ["train", "--task=combined", "--out= "],
        ["shard", "--task=mine", "--out=a", "--source", ""],
        ["serve", "--model=nano", "--host", ""],
        ["inspect", ""],
    ],
)
def test_an_empty_value_is_refused(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    assert helpers.ofax(*command) == 2

    assert "is empty" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_so_is_one_from_python_or_from_a_file(tmp_path):
    (tmp_path / "a.toml").write_text('task = "combined"\ndata = ""')

    for call in (
        lambda: ofax.train(task="combined", data=""),
        lambda: ofax.train(config=tmp_path / "a.toml"),
        lambda: ofax.score([{"explanation": "a", "references": ["a"]}], data=""),
    ):
        with pytest.raises(ofax.OfaxError, match="`data` is empty"):
            call()


class _Ranges(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not span:
            return super().do_GET()
        with open(self.translate_path(self.path), "rb") as file:  # noqa: PTH123
            data = file.read()[int(span[1]) : int(span[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    handler = functools.partial(_Ranges, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_no_stored_file_holds_a_password(shards, runs, capsys):
    with serving(shards) as host:
        how = flags(
            f"http://user:hunter2@{host}", runs / "a", task="vqax", cache_gb=0, eval_every=4
        )
        assert helpers.ofax("train", *how, "--stop-after=2") == 0
        assert helpers.ofax("train", "--config", runs / "a/config.json", "--stop-after=3") == 1
        assert helpers.ofax("train", *how, "--register=m") == 0

    told = capsys.readouterr().err
    assert "Give it again" in told and "hunter2" not in told
    assert json.loads((runs / "a/config.json").read_text())["data"] == f"http://user:***@{host}"
    (described,) = runs.rglob("MLmodel")
    assert str(runs) not in described.read_text()
    assert not [f for f in runs.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]


@given(
    (st.text("ab:@%#?1", min_size=1) | st.text("ab:/%#?1", min_size=1)).map("hunter{}".format),
    st.sampled_from(
        [
            "https://user:{}@host/a",
            "Cannot read s3://key:{}@bucket/a: no.",
            "There is no http:/user:{}@host/a.",
            "postgresql://me:{}@db:5432/mlflow",
            "https://host/m.pt?X-Amz-Signature={}&b=1",
            "https://host/m.pt?a=1&access_token={}",
        ]
    ),
)
def test_a_secret_is_starred_wherever_an_address_holds_it(secret, address):
    assert "hunter" not in without_secrets({"a": [address.format(secret)]})["a"][0]


def test_other_names_stay_and_a_shared_one_has_no_folders():
    plain = [
        "models:/m@champion",
        "http://host:8000/a/@b",
        "http://[::1]:80/a@b",
        "makers/tiny",
        "a and/or b",
    ]

    assert without_secrets(plain) == for_sharing(plain) == plain
    assert without_secrets("http://a@b.org:pw@host/m@v2") == "http://a@b.org:***@host/m@v2"
    assert without_secrets("https://hf_token@host/m.pt") == "https://***@host/m.pt"
    assert for_sharing("2*x /home/ann/my.py:brief") == "2*x ./my.py:brief"


def test_a_server_beyond_loopback_makes_a_key_and_needs_it(monkeypatch, capsys):
    from starlette.testclient import TestClient

    from ofax.common.web import listen
    from ofax.serving import server

    apps = []
    monkeypatch.delenv("OFAX_API_KEY", raising=False)
    monkeypatch.setattr("ofax.common.web.is_loopback", lambda _: False)
    monkeypatch.setattr(server, "run_server", lambda app, *_: apps.append(app))
    with listen("127.0.0.1", 0) as listener:
        server.serve(ofax.load("nano"), "nano", listener)
    key = re.search(r"key is (\S{32})", capsys.readouterr().out)[1]
    client = TestClient(apps[0], "http://localhost")

    assert client.post("/predict", json={}).status_code == 401
    assert client.get("/v1/models").status_code == 401
    assert client.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code == 200


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["train", "--model=nano", "--out=."], "ds_config.json"),
        (["train", "--model=nano", "--out=."], "metrics.jsonl"),
        (["evaluate", "--model=nano", "--split=val", "--out=."], "report.html"),
        (["sweep", "--model=nano", "--lr", "1e-3", "1e-4", "--out=."], "trial_0/trial.json"),
        (["audit", "data", "--write-ids=rows.csv"], "rows.csv"),
    ],
)
def test_no_command_writes_over_a_file_of_the_users(
    shards, tmp_path, monkeypatch, capsys, command, name
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")

    assert helpers.ofax(*command, "--task=vqax", "--data", shards) == 1

    assert name in capsys.readouterr().err and (tmp_path / name).read_text() == "mine"
