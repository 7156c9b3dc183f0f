"""Shared fixtures. Everything is real and tiny: drawn scenes, nano, true processes and servers."""

import gc
import os
import shutil
import signal
from pathlib import Path

import hypothesis
import pytest
from filelock import FileLock

from ofax.common.console import configure
from ofax.readers.scenes import draw_dataset
from ofax.tasks import COMBINED
from sharding.writer import shard_task

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("quick")

configure()
# A script's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["OFAX_CHECKPOINT_URL"] = "file:///no-downloads-in-tests"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

_LONG_FIXTURES = {"sample", "learnt", "reasoner", "seaweed"}
"""They read the real sample, train for long, or start a cluster. A test that needs one is long."""


def pytest_configure(config):
    """A process keeps the device that it first trained on, so a session has only one."""
    if "gpu" not in config.option.markexpr.replace("not gpu", ""):
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _LONG_FIXTURES.intersection(item.fixturenames) and "slow" not in item.keywords:
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def sample():
    """Real rows, outputs and ratings, which may not be redistributed. See CONTRIBUTING.md."""
    if not os.environ.get("OFAX_SAMPLE"):
        pytest.skip("OFAX_SAMPLE does not name the folder of the real sample")
    return Path(os.environ["OFAX_SAMPLE"])


@pytest.fixture(autouse=True)
def _keep_collections_short():
    """Each run collects garbage, and would search the libraries' lasting objects every time."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Gives a folder that `make` has filled. Of several workers, the first to ask makes it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def made(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                (root / name).mkdir()
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return made


@pytest.fixture(scope="session")
def scenes(once) -> Path:
    sizes = {"train": 20, "val": 3, "test": 3}
    return once("scenes", lambda folder: draw_dataset(folder / "source", scenes=sizes)) / "source"


@pytest.fixture(scope="session")
def shards(once, scenes) -> Path:
    def make(folder):
        for task in COMBINED:
            shard_task(task, scenes / task, folder, shard_bytes=20_000)

    return once("shards", make)


@pytest.fixture(scope="session")
def _empty_store(once) -> Path:
    from ofax.tracking.store import connect

    return once("store", lambda folder: connect(f"sqlite:///{folder}/mlflow.db")) / "mlflow.db"


@pytest.fixture
def runs(tmp_path, _empty_store) -> Path:
    """A folder for runs, with an MLflow store in it, which would take seconds to create anew."""
    (tmp_path / "runs").mkdir()
    shutil.copy(_empty_store, tmp_path / "runs")
    return tmp_path / "runs"


@pytest.fixture(scope="session")
def trained(once, shards, _empty_store) -> Path:
    """A finished run, which has learnt to say an answer and a reason, if not the right ones."""
    from tests.helpers import settings
    from trainer.loop import fit

    def make(folder):
        shutil.copy(_empty_store, folder)
        long_enough = {"max_steps": 120, "lr": 4e-3, "warmup_steps": 10, "eval_every": 120}
        fit(settings(shards, folder / "run", **long_enough, micro_batch_size=8, log_every=10))

    return once("trained", make) / "run"


@pytest.fixture(scope="session")
def tiny_qwen(once) -> Path:
    """A Qwen2.5-VL of random weights, whose pictures cost tokens by their size."""
    from tests.models.tiny_vlm import save_tiny_vlm

    return once("tiny-qwen", lambda folder: save_tiny_vlm(folder, "qwen2.5"))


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
