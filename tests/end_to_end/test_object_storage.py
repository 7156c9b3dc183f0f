"""Shards on a real S3 server, and over plain HTTP."""

import json
import shutil
import threading
from contextlib import ExitStack

import fsspec
import pytest

from ofax.errors import OfaxError
from sharding.storage import Storage
from tests.helpers import free_port, listening, losses, ofax, settings, started, wait_until
from trainer.data import open_data
from trainer.engine import Engine
from trainer.loop import fit

pytestmark = pytest.mark.xdist_group("s3")


class SeaweedFs:
    def __init__(self, folder):
        self.folder, self._running = folder, ExitStack()
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        self.ports = {name: free_port() for name in names}
        self.url = f"http://127.0.0.1:{self.ports['s3.port']}"

    def start(self):
        options = [
            f"-dir={self.folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ]
        options += [
            "-s3",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=16",
            "-master.raftHashicorp",
        ]
        anyone = {"name": "anonymous", "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [anyone]}))
        options.append(f"-s3.config={self.folder}/s3.json")
        options += [f"-{name}={port}" for name, port in self.ports.items()]
        self._running.enter_context(
            started("weed", "server", *options, log=self.folder / "log", cwd=self.folder)
        )
        wait_until(lambda: listening(self.ports["s3.port"]), 120)

    def stop(self):
        self._running.close()


@pytest.fixture(scope="module")
def seaweed(shards, tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    server = SeaweedFs(tmp_path_factory.mktemp("seaweed"))
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url, "anon": True})
        stack.callback(server.stop)
        server.start()
        s3 = fsspec.filesystem("s3")
        s3.mkdir("bucket")
        for path in shards.glob("*/*"):
            s3.pipe(f"bucket/shards/{path.relative_to(shards)}", path.read_bytes())
        yield server


@pytest.mark.slow
def test_training_survives_the_stores_restart(seaweed, shards, runs, monkeypatch):
    options = {"max_steps": 14, "eval_every": 14, "task": "vqax", "explanations": False}
    fit(settings(shards, runs / "local", **options))
    step, count, restart = Engine.step, iter(range(1, 100)), threading.Timer(1, seaweed.start)

    def interrupted(*arguments):
        if next(count) == 2:
            seaweed.stop()
            restart.start()
        return step(*arguments)

    monkeypatch.setattr(Engine, "step", interrupted)

    fit(settings("s3://bucket/shards", runs / "remote", **options, cache_gb=0, workers=2))

    restart.join()
    assert losses(runs / "remote") == losses(runs / "local")


@pytest.mark.parametrize(("capacity", "most"), [(0.1, 1.2), (2, 0.7)])
def test_little_more_than_the_records_in_use_is_fetched(seaweed, runs, monkeypatch, capacity, most):
    data = open_data(settings("s3://bucket/shards", None, cache_gb=0))
    whole = sum(int(dataset.records["size"].sum()) for dataset in data.train.values())
    used = 0
    for task, example, _ in map(data.sampler.at, range(12 * 8)):
        records = data.train[task].records
        used += int(records["size"].repeat(records["examples"])[example])
    fetched, read = [], Storage.read
    monkeypatch.setattr(
        Storage, "read", lambda *a: (data := read(*a), fetched.append(len(data)))[0]
    )
    cache = {"cache_dir": runs / "cache", "cache_gb": capacity * whole / 2**30}

    fit(settings("s3://bucket/shards", runs / "a", max_steps=12, **cache))

    assert 0.3 * used < sum(fetched) < most * used
    assert (
        0 < sum(path.stat().st_size for path in runs.glob("cache/*/*.record")) <= capacity * whole
    )


def test_the_same_shards_open_over_http(seaweed, shards, capsys):
    ofax("inspect", shards, "--json")
    local = json.loads(capsys.readouterr().out)

    assert ofax("inspect", f"{seaweed.url}/bucket/shards", "--json", "--verify") == 0

    assert json.loads(capsys.readouterr().out) == local
    remote = open_data(settings(f"{seaweed.url}/bucket/shards", None, cache_gb=0))
    assert remote.train["vcr"][31] == open_data(settings(shards, None)).train["vcr"][31]


def test_a_shard_that_is_cut_in_the_store_is_named(seaweed, shards, runs):
    s3 = fsspec.filesystem("s3")
    for path in shards.glob("vqax/*"):
        s3.pipe(f"bucket/cut/vqax/{path.name}", path.read_bytes())
    config = settings("s3://bucket/cut", runs / "a", task="vqax", cache_gb=0)
    opened = open_data(config).train["vqax"]
    s3.pipe(
        "bucket/cut/vqax/train-000000.tar", (shards / "vqax/train-000000.tar").read_bytes()[:2048]
    )

    with pytest.raises(OfaxError, match=r"cut/vqax/train-000000\.tar is cut"):
        opened[6]
    with pytest.raises(OfaxError, match=r"cut/vqax/train-000000\.tar has 2,048 bytes"):
        fit(config)
