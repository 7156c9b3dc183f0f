import json
import shlex

import pytest
import torch

from tests.helpers import flags, ofax
from trainer.engine import Engine
from trainer.flags import Parser, add_training_flags, training_config


def plan(capsys, *arguments):
    assert ofax("plan", "--json", "--device", "cuda", *arguments) == 0
    return json.loads(capsys.readouterr().out)


def test_each_stage_divides_what_it_should(capsys):
    def at(ranks):
        return plan(
            capsys,
            "--model=huge",
            f"--ranks={ranks}",
            "--memory-gb=80",
            "--eval-every=0",
            "--batch-size=256",
        )

    few, many = at(8), at(64)

    assert few["parameters"] == 929_486_848
    quarter = few["trained_parameters"] * 4 / 2**30 * (1 / 8 - 1 / 64)
    saved = [few["stages"][s]["memory_gb"] - many["stages"][s]["memory_gb"] for s in "0123"]
    # Nothing; master weights and two moments; also gradients, held twice; or gradients and weights.
    assert [gib / quarter for gib in saved] == pytest.approx([0, 3, 5, 5.1], abs=0.05)


def test_the_printed_command_parses_and_fits(capsys):
    found = plan(
        capsys, "--model", "huge-caption", "--ranks", 4, "--memory-gb", 16, "--task", "vcr"
    )
    parser = Parser()
    add_training_flags(parser)

    given = shlex.split(found["command"].removeprefix("ofax train --ranks 4"))
    config = training_config(parser.parse(given))

    assert not any(stage["fits"] for stage in found["stages"].values())
    assert (config.model, config.task, config.batch_size) == ("huge-caption", "vcr", 64)
    assert found["command_memory_gb"] < 16 and config.micro_size(4) < 4
    assert plan(capsys, "--model", "huge", "--ranks", 1, "--memory-gb", 2)["command"] is None


def test_running_out_of_memory_ends_with_advice(shards, runs, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))

    assert ofax("train", *flags(shards, runs / "a", resolution=672)) == 1

    message = capsys.readouterr().err
    assert (
        "ran out of memory" in message
        and "--micro-batch-size" in message
        and "ofax plan" in message
    )
