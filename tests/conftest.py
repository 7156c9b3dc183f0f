"""Shared fixtures. Everything is real and tiny: drawn scenes, nano, true processes and servers."""

import os
import shutil
from pathlib import Path

import hypothesis
import pytest

from ofax.common.console import configure
from ofax.readers.scenes import draw_dataset
from ofax.tasks import COMBINED
from sharding.writer import shard_task
from tests.helpers import SHARED

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("quick")

configure()
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["OFAX_CHECKPOINT_URL"] = "file:///no-downloads-in-tests"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))


@pytest.fixture(scope="session")
def shared():
    """Real data, which may not be redistributed and so lies beside the checkout, if anywhere."""
    if not (SHARED / "data/evil-mini").is_dir():
        pytest.skip("the real sample data is not beside this checkout")
    return SHARED


@pytest.fixture(scope="session")
def scenes(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("scenes") / "source"
    draw_dataset(folder, scenes={"train": 20, "val": 3, "test": 3})
    return folder


@pytest.fixture(scope="session")
def shards(scenes) -> Path:
    for task in COMBINED:
        shard_task(task, scenes / task, scenes.parent / "shards", shard_bytes=20_000)
    return scenes.parent / "shards"


@pytest.fixture(scope="session")
def _empty_store(tmp_path_factory) -> Path:
    from ofax.tracking.store import connect

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    connect(f"sqlite:///{path}")
    return path


@pytest.fixture
def runs(tmp_path, _empty_store) -> Path:
    """A folder for runs, with an MLflow store in it, which would take seconds to create anew."""
    (tmp_path / "runs").mkdir()
    shutil.copy(_empty_store, tmp_path / "runs")
    return tmp_path / "runs"


@pytest.fixture(scope="session")
def trained(tmp_path_factory, shards, _empty_store) -> Path:
    """A finished run, which has learnt to say an answer and a reason, if not the right ones."""
    from tests.helpers import settings
    from trainer.loop import fit

    folder = tmp_path_factory.mktemp("trained")
    shutil.copy(_empty_store, folder)
    long_enough = {"max_steps": 120, "lr": 4e-3, "warmup_steps": 10, "eval_every": 120}
    fit(settings(shards, folder / "run", **long_enough, micro_batch_size=8, log_every=10))
    return folder / "run"


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    program = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not program:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        quiet = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page, errors = (
            playwright.chromium.launch(executable_path=program, args=quiet).new_page(),
            [],
        )
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []
