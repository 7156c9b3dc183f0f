import json
import shlex

import pytest
import torch

from ofax.cli.flags import Parser, add_training_flags, training_config
from tests.helpers import flags, ofax, run
from trainer.engine import Engine
from trainer.hardware.footprint import footprint
from tuning.cluster import place

pytestmark = pytest.mark.xdist_group("plan")
COUNTED = {}


@pytest.fixture(autouse=True)
def _count_each_model_once(monkeypatch):
    """A count at full size takes half a minute, and does not depend on how a step is divided."""

    def counted(config, *, on_gpu):
        division = {"batch_size", "micro_batch_size", "zero_stage", "task", "drop_path", "out"}
        key = (
            config.model_dump_json(exclude=division | ({"eval_every"} if on_gpu else set())),
            on_gpu,
        )
        if key not in COUNTED:
            COUNTED[key] = footprint(config, on_gpu=on_gpu)
        return COUNTED[key]

    monkeypatch.setattr("trainer.hardware.plan.footprint", counted)


def plan(capsys, *arguments):
    assert ofax("plan", "--json", "--device", "cuda", *arguments) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.long
def test_each_stage_divides_what_it_should(capsys):
    def at(ranks):
        return plan(
            capsys,
            "--model=huge",
            f"--ranks={ranks}",
            "--memory-gb=80",
            "--eval-every=0",
            "--batch-size=256",
            "--micro-batch-size=4",
        )

    few, many = at(8), at(64)

    assert few["parameters"] == 929_486_848
    quarter = few["trained_parameters"] * 4 / 2**30 * (1 / 8 - 1 / 64)
    saved = [few["stages"][s]["memory_gb"] - many["stages"][s]["memory_gb"] for s in "0123"]
    # Nothing; master weights and two moments; also gradients, held twice; or gradients and weights.
    assert [gib / quarter for gib in saved] == pytest.approx([0, 3, 5, 5.1], abs=0.05)


@pytest.mark.long
def test_the_printed_command_parses_and_fits(capsys):
    found = plan(
        capsys, "--model", "huge-caption", "--ranks", 4, "--memory-gb", 16, "--task", "vcr"
    )
    parser = Parser()
    add_training_flags(parser)

    given = shlex.split(found["command"].removeprefix("ofax train --ranks 4"))
    config = training_config(parser.parse(given))

    assert (config.model, config.task, config.batch_size) == ("huge-caption", "vcr", 64)
    assert found["command_memory_gb"] < 16 and config.micro_size(4) == found["micro_batch_size"]
    assert plan(capsys, "--model", "huge", "--ranks", 1, "--memory-gb", 2)["command"] is None


@pytest.mark.long
def test_the_default_micro_batch_is_the_largest_that_fits_and_the_command_states_its_precision(
    capsys,
):
    where = ("--model=large", "--ranks=1", "--memory-gb=40")

    found = plan(capsys, *where)
    larger = plan(capsys, *where, f"--micro-batch-size={2 * found['micro_batch_size']}")

    assert found["stages"]["0"]["fits"] and not larger["stages"]["0"]["fits"]
    assert (found["precision"], found["zero_stage"]) == ("bf16", 0)
    assert "--precision bf16" in found["command"]
    assert plan(capsys, *where, "--precision=fp32")["micro_batch_size"] < found["micro_batch_size"]
    on_eight = plan(capsys, "--model=large", "--ranks=8", "--memory-gb=80")
    assert (on_eight["micro_batch_size"], on_eight["zero_stage"]) == (16, 1)


def test_a_gpu_rank_of_a_sweep_reserves_cores_for_its_loader():
    def cores_and_workers(cores, gpus, asked=None):
        placement = place([{"CPU": cores, "GPU": gpus}], 1, asked, None)
        return placement.cpus, placement.loader_workers

    assert [cores_and_workers(64, 8), cores_and_workers(12, 4)] == [(5, 4), (3, 2)]
    assert [cores_and_workers(64, 8, 1), cores_and_workers(8, 0)] == [(1, 0), (1, None)]


def test_running_out_of_memory_ends_with_advice(shards, runs, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))

    assert ofax("train", *flags(shards, runs / "a", resolution=672)) == 1

    message = capsys.readouterr().err
    assert (
        "ran out of memory" in message
        and "--micro-batch-size" in message
        and "ofax plan" in message
    )


@pytest.mark.slow
def test_the_plan_is_near_a_measured_peak(shards, runs, capsys):
    how = {"model": "tiny", "from_scratch": True, "resolution": 384, "max_steps": 2}
    given = flags(shards, runs / "a", **how, batch_size=4, micro_batch_size=4)
    planned = plan(capsys, *given, "--ranks=1", "--memory-gb=20", "--device=cpu")

    run("ofax", "train", *given, CUDA_VISIBLE_DEVICES="").check_returncode()

    (peak,) = json.loads((runs / "a/run.json").read_text())["peak_memory_gb"]
    assert planned["stages"]["0"]["memory_gb"] == pytest.approx(peak, rel=0.2) and peak > 2
