"""Downloads outlast a bad connection, and what has been fetched needs no network again."""

import hashlib
import http.server
import json
import os
import shutil
import threading
import time

import pytest

from ofax.common.hub import pretrained_folder
from ofax.errors import OfaxError
from ofax.evaluation.metrics import bertscore
from ofax.models.download import published_checkpoint
from tests.helpers import SAMPLES, flags, ofax, run
from tests.models.test_convert import assert_golden, load, save_fairseq, save_hub
from tests.reference import seeded

MEGABYTE = 1 << 20


class _Files(http.server.BaseHTTPRequestHandler):
    """Serves a folder with ranges, also as a Hugging Face repository. Each of the server's
    `troubles` spoils one request: it is a status, or after how many bytes the line breaks.
    """

    def do_GET(self):
        server, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append(start)
        server.paths.append(self.path)
        trouble = server.troubles.pop(0) if server.troubles else None
        if "/tree/" in self.path:
            files = [{"path": p.name, "size": p.stat().st_size} for p in server.folder.iterdir()]
            data = json.dumps(
                [{**file, "type": "file", "oid": "0" * 40} for file in files]
            ).encode()
        elif "/api/" in self.path:
            data = json.dumps({"id": "a/b", "sha": "0" * 40}).encode()
        elif trouble in (403, 503) or not (server.folder / name).exists():
            return self.send_error(trouble or 404)
        else:
            data = (server.folder / name).read_bytes()
        self.send_response(206 if start else 200)
        self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.send_header("Content-Length", len(data) - start)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(name.encode()).hexdigest()[:40])
        self.end_headers()
        return self.wfile.write(data[start:][:trouble] if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Files) as httpd:
        httpd.folder, httpd.requests, httpd.troubles = tmp_path / "served", [], []
        httpd.paths = []
        httpd.folder.mkdir()
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        monkeypatch.setenv("OFAX_CHECKPOINT_URL", httpd.url)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        yield httpd
        httpd.shutdown()


def test_a_size_downloads_once_into_the_cache(server):
    save_fairseq(server.folder / "ofa_tiny.pt", seeded.state_dict("tiny"), task="unify_task")
    load("tiny")

    assert_golden(load("tiny", resolution=256), "greedy_ids")

    assert server.requests == [0]


def test_a_download_goes_on_where_it_stopped_within_a_command_and_between_two(server, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    (server.folder / "ofa_huge.pt").write_bytes(data := b"PK" + os.urandom(35 * MEGABYTE))
    server.troubles = [10 * MEGABYTE, 503, 10 * MEGABYTE, 403]

    with pytest.raises(OfaxError, match=r"(?s)403.*20,971,520 bytes that came are kept"):
        published_checkpoint("huge")
    path = published_checkpoint("huge")

    assert path.read_bytes() == data
    assert [start / MEGABYTE for start in server.requests] == [0, 10, 10, 20, 20]


@pytest.mark.parametrize(("content", "cause"), [(None, "404"), ("<html>Log in", "a web page")])
def test_a_failed_download_says_where_the_file_is_published(server, tmp_path, content, cause):
    if content:
        (server.folder / "caption_large_best_clean.pt").write_text(content)

    with pytest.raises(
        OfaxError, match=rf"(?s){cause}.*published at https://\S+clean.pt.*--model PATH/"
    ):
        load("large-caption")

    assert not list(tmp_path.glob("cache/**/*.pt"))


@pytest.mark.long
def test_a_hub_id_is_fetched_once_and_then_opens_without_asking_the_hub(server, tmp_path):
    save_hub(server.folder, seeded.state_dict("tiny"), rename=True)
    load("tiny", from_scratch=True).processor.tokenizer.backend_tokenizer.model.save(
        str(server.folder)
    )
    script = """if True:
        import os, sys, urllib.request
        from ofax.cli import main
        assert main(["fetch", "--model", "OFA-Sys/OFA-tiny"]) == 0
        urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/api/mark").close()
        sys.exit(main(["convert", "OFA-Sys/OFA-tiny", "--resolution=256", "--out", sys.argv[1]]))
    """
    bert = str(pretrained_folder(bertscore.MODEL))
    hub = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path / "hub"),
        "OFAX_BERTSCORE_MODEL": bert,
    }

    done = run("python", "-c", script, tmp_path / "m", **hub)

    assert done.returncode == 0, done.stderr
    assert server.paths[-1] == "/api/mark"
    assert_golden(load(tmp_path / "m"), "greedy_ids")


def test_with_an_empty_cache_and_no_network_training_is_refused(shards, runs):
    nothing = {"HF_HOME": str(runs / "empty"), "HF_HUB_OFFLINE": "1"}

    done = run("ofax", "train", *flags(shards, runs / "a"), **nothing)

    assert done.returncode == 1 and "`ofax fetch`" in done.stderr.splitlines()[-1]
    assert not (runs / "a/metrics.jsonl").exists()


def test_a_model_from_the_hub_knows_its_tasks_and_an_untuned_one_takes_any(
    server, trained, tmp_path
):
    shutil.copytree(trained / "model", server.folder, dirs_exist_ok=True)
    script = "import ofax; print(ofax.load('someone/tuned').traits.trained_tasks)"
    picture = SAMPLES / "cases/bool-choice/a.png"

    done = run("python", "-c", script, HF_ENDPOINT=server.url, HF_HOME=str(tmp_path / "hub"))

    assert done.stdout == "('vqax', 'esnlive', 'vcr')\n", done.stderr
    asked = ("--image", picture, "--text=Is it?", "--max-new-tokens=2")
    assert ofax("predict", "--model=nano", "--task=welds", *asked) == 0
