"""The server with overlong texts, huge pictures, wide requests and clients that misbehave."""

import base64
import io
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

import ofax
from ofax.request import parse_request
from ofax.serving.batching import Batcher
from tests.end_to_end.test_pages import post
from tests.helpers import free_port, listening, started, wait_until
from tests.helpers import ofax as command


@pytest.fixture(scope="module")
def picture(scenes):
    return min(scenes.glob("vqax/images/*"))


def request_for(data, **fields):
    return {"task": "vqax", "text": "Why?", "image": base64.b64encode(data).decode(), **fields}


@contextmanager
def serving(model, folder):
    port = free_port()
    arguments = ("--model", model, f"--port={port}", "--precision=fp32", "--max-new-tokens=20")
    with started("ofax", "serve", *arguments, log=folder / "log") as process:
        wait_until(lambda: listening(port))
        yield process, port


def test_a_text_that_the_model_cannot_read_to_its_end_is_refused(
    trained, picture, tmp_path, capsys
):
    model, text = ofax.load(trained), "what colour is it " * 430
    told = "tokens, and OFA reads only 1,022"
    (tmp_path / "rows.csv").write_text(f"image,question\n{picture},Why?\n{picture},{text}\n")
    table = ("--input", tmp_path / "rows.csv", "--out", tmp_path / "out.csv", "--task=vqax")

    with pytest.raises(ofax.OfaxError, match=told):
        model.ask(picture, text)
    with pytest.raises(ofax.OfaxError, match=told):
        model.answer(parse_request(request_for(picture.read_bytes(), text=text)))
    assert command("predict", "--model", trained, *table) == 1
    assert told in capsys.readouterr().err


def test_a_wide_request_costs_its_neighbours_nothing(trained, picture, monkeypatch):
    model = ofax.load(trained, precision="fp32", max_new_tokens=12, rank_answers=True)
    generate, searches, busy = model.local.model.generate, [], threading.Event()

    def watched(batch, search):
        busy.wait()
        searches.append((len(batch.rows), len(search.prefixes)))
        return generate(batch, search)

    def question(choices):
        fields = request_for(picture.read_bytes(), choices=list(map(str, range(choices))))
        return parse_request(fields | {"task": "aokvqa"}, None, model.decoding)

    monkeypatch.setattr(model.local.model, "generate", watched)
    batcher = Batcher(model, 32)
    first = batcher.submit(question(2))
    wait_until(first.running)
    futures = [batcher.submit(question(choices)) for choices in (100, 100, 2, 2, 2, 2)]
    assert futures.pop().cancel()
    busy.set()

    assert [len(future.result(60).probabilities) for future in futures] == [100, 100, 2, 2, 2]
    ranking = searches[::2]
    assert ranking == [(1, 2), (3, 6), (1, 100), (1, 100)]


def test_an_error_in_the_batching_thread_fails_its_requests_and_no_later_ones(trained, picture):
    batcher = Batcher(ofax.load(trained), 4)

    with pytest.raises(AttributeError):
        batcher.submit(None).result(20)
    assert batcher.submit(parse_request(request_for(picture.read_bytes()))).result(60).text


@pytest.mark.long
def test_clients_that_hang_up_or_stall_hold_nothing(trained, picture, tmp_path):
    slow = request_for(picture.read_bytes(), text="is it " * 400, beams=16)
    body = json.dumps(slow).encode()
    head = (
        "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    ).encode()

    with serving(trained, tmp_path) as (process, port):
        assert post(port, slow)[0] == 200
        for _ in range(10):  # Ten times twenty is far over the limit of 64.
            clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(20)]
            for client in clients:
                client.sendall(head + body)
            assert post(port, b"{")[0] == 400  # By now it has read theirs.
            for client in clients:
                client.close()
        assert post(port, request_for(picture.read_bytes()))[0] == 200

        with socket.create_connection(("127.0.0.1", port)) as stalled:
            stalled.sendall(head + body[:10])
            assert post(port, b"{")[0] == 400
            process.send_signal(signal.SIGTERM)
            process.wait(60)


def largest_pictures():
    """Each has nearly the most pixels that are allowed, and fills the largest body."""
    for mode, form in (("RGB", "JPEG"), ("RGBA", "PNG"), ("I;16", "PNG")):
        file, exif = io.BytesIO(), Image.Exif()
        exif[274] = 6  # To be turned.
        Image.new(mode, (12_000, 9_990)).save(file, form, exif=exif, compress_level=1)
        yield file.getvalue().ljust(23 << 20, b"\0")


@pytest.mark.long
def test_forty_clients_with_the_largest_requests_stay_under_4_gb(trained, tmp_path):
    jpeg, *pngs = (json.dumps(request_for(data)).encode() for data in largest_pictures())

    with serving(trained, tmp_path) as (process, port), ThreadPoolExecutor(40) as clients:
        replies = list(clients.map(lambda body: post(port, body), [*pngs * 2, *[jpeg] * 36]))
        status = Path(f"/proc/{process.pid}/status").read_text()

    assert [code for code, _ in replies] == [200] * 40
    peak_kb = int(status.partition("VmHWM:")[2].split()[0])
    print(f"peak: {peak_kb / 2**20:.2f} GiB")
    assert peak_kb * 1024 < 4e9
