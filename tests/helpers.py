"""Small tools that several test files use."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from ofax.evaluation import score as scoring
from ofax.evaluation.rows import Results, Row
from ofax.jobs.settings import Rescoring
from ofax.records import SAID, Example, Prediction
from trainer.data import with_choices
from trainer.settings.config import resolve

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests/samples"
REFERENCE = ROOT / "tests/reference"
BIN = Path(sys.executable).parent

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device is in use")

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><b>bold</b>"

INSTRUCTION = 'Reply with a short answer, then "because" and a reason, all in one sentence.'

QUICK = {
    "task": "combined",
    "model": "nano",
    "resolution": 32,
    "max_steps": 4,
    "batch_size": 8,
    "lr": 1e-3,
    "warmup_steps": 2,
    "precision": "fp32",
    "eval_every": 0,
    "log_every": 1,
    "workers": 0,
}
LORA = {"task": "vqax", "resolution": None, "lora": 4, "lr": 2e-2, "max_new_tokens": 6}
"""For a tiny transformers model."""
EXACT = {"dropout": 0.0, "drop_path": 0.0, "batch_norm": "frozen"}
"""With these, the way a step is divided cannot change its result."""


def settings(data, out, **changes):
    return resolve({**QUICK, "data": str(data), "out": out, **changes})


def flags(data, out, **changes):
    found = []
    for name, value in {**QUICK, "data": data, "out": out, **changes}.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            found.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            found += [f"--{flag}", str(value)]
    return found


def scored_row(key, task, answer, explanation, gold, references, **more):
    """`more` are fields of the prediction, the example or the row."""
    said = {name: more.pop(name) for name in SAID if name in more}
    own = {name: more.pop(name) for name in ("picture", "decoding") if name in more}
    example = Example(
        key, task, more.pop("question", ""), answers=gold, explanations=references, **more
    )
    return Row(example, Prediction(key, answer, explanation, **said), **own)


def changed(row, **fields):
    """With other fields in its prediction or its example."""
    said = dataclasses.replace(
        row.said, **{name: fields.pop(name) for name in SAID if name in fields}
    )
    return dataclasses.replace(row, said=said, example=dataclasses.replace(row.example, **fields))


def score(rows, protocol=None, metrics=None, bertscore_model=None, samples=1000, **more):
    given = {"protocol": protocol, "metrics": metrics, "bertscore_model": bertscore_model, **more}
    settings = Rescoring.parse({name: value for name, value in given.items() if value is not None})
    return scoring.score(Results(rows), settings, settings, samples)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def losses(run):
    return [row["loss"] for row in lines(Path(run) / "metrics.jsonl")]


def ofax(*arguments):
    """Runs the command in this process, and returns its exit status."""
    from ofax.cli import main

    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def environment(**changes):
    """This process's, without the marks that a job of one rank leaves in it."""
    own = {k: v for k, v in os.environ.items() if k not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    path = f"{BIN}{os.pathsep}{own['PATH']}"
    modules = os.pathsep.join(filter(None, [str(ROOT), own.get("PYTHONPATH")]))
    return {**own, "PATH": path, "OMP_NUM_THREADS": "1", "PYTHONPATH": modules, **changes}


def run(*command, cwd=None, **variables):
    return subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=cwd,
        env=environment(**variables),
    )


def kill_tree(process):
    """Ends a process that a test started, and all that it started in turn."""
    with suppress(psutil.NoSuchProcess):
        family = [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, 9)
    process.wait()


@contextmanager
def started(*command, log, cwd=None, **variables):
    with Path(log).open("a") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=output,
            stderr=output,
            cwd=cwd,
            env=environment(**variables),
            start_new_session=True,
        )
    try:
        yield process
    finally:
        kill_tree(process)


def wait_until(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fit_on_two_ranks(folder, configs, launcher=("python",), **variables):
    """Runs each config in turn in one real launch, which takes seconds to start."""
    plan = Path(folder) / f"plan-{time.monotonic_ns()}.json"
    plan.write_text(json.dumps([with_choices(config).as_json() for config in configs]))
    done = run(*launcher, ROOT / "tests/fit_each.py", plan, **variables)
    assert done.returncode == 0, done.stderr[-4000:]


def with_small_disk(folder, size, *command, **variables):
    """Runs a command for which `folder` is an empty file system of that size."""
    if run("unshare", "--map-root-user", "--mount", "true").returncode:
        pytest.skip("this user may not make a mount namespace")
    mount = f'mount -t tmpfs -o size={size} small "$0" && exec "$@"'
    return run(
        "unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder, *command, **variables
    )
