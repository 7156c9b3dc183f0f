"""A store's refusals are named for what they are, and what passes is waited out."""

import http.server
import threading
from urllib.parse import urlsplit

import fsspec
import pytest

from ofax.errors import OfaxError
from sharding import storage
from sharding.manifest import read_manifests
from sharding.storage import Storage
from sharding.verify import verify


class _Store(http.server.BaseHTTPRequestHandler):
    """Serves shards, as a web server, a proxy or S3. A tar is first met with the `troubles`."""

    def do_GET(self):
        self.server.asked.append(self.path)
        path = self.server.folder / urlsplit(self.path).path.removeprefix("/shards/")
        status, code = 200 if path.is_file() else 404, "NoSuchKey"
        if self.server.troubles and path.suffix == ".tar":
            status, code = self.server.troubles.pop()
        body = (
            path.read_bytes() if status == 200 else f"<Error><Code>{code}</Code></Error>".encode()
        )
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def store(shards, monkeypatch):
    monkeypatch.setattr(storage, "BRIEF_SECONDS", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Store) as server:
        server.folder, server.troubles, server.asked = shards, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url, "anon": True})
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def check(address):
    verify(
        place := Storage(address), read_manifests(place, ["vqax"]), contents=False, splits=["val"]
    )


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_store_is_waited_for(store, status):
    store.troubles = [(status, "SlowDown")] * 3

    check(f"{store.url}/shards")

    assert store.troubles == []


@pytest.mark.parametrize(("scheme", "status"), [("http", 403), ("s3", 400), ("s3", 403)])
def test_a_refusal_is_not_taken_for_damage(store, scheme, status):
    address = "s3://shards" if scheme == "s3" else f"{store.url}/shards"
    store.troubles = [(status, "ExpiredToken")] * 100

    for attempt in (lambda: check(address), lambda: Storage(address).read("vqax/a.tar", 0, 9)):
        with pytest.raises(OfaxError, match=f"HTTP {status}.*have expired"):
            attempt()


def test_http_proxy_is_used(store, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", store.url)
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)

    check(f"{store.url}/shards")

    assert store.asked and all(path.startswith("http://") for path in store.asked)
