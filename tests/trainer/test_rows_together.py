"""However rows that share a picture are divided, their step is that of the same rows apart."""

import json

import pytest
from safetensors.torch import load_file

from datasets_wds.loader import StepLoader
from tests.helpers import EXACT, LORA, fit_on_two_ranks, lines, losses, settings
from trainer.loop import fit

TOGETHER = {"task": "vqax,esnlive", "rows_per_picture": 3, "max_steps": 3, "eval_every": 0}


@pytest.fixture(params=["ofa", "qwen"])
def config(request, shards, tiny_qwen, runs):
    how = {"ofa": EXACT, "qwen": LORA | {"model": str(tiny_qwen), "lora_start": "random"}}
    return settings(shards, runs / "together", **how[request.param] | TOGETHER)


def figures(run):
    return [row[name] for row in lines(run / "metrics.jsonl") for name in ("loss", "grad_norm")]


@pytest.fixture
def apart(config, runs, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StepLoader, "_shares", lambda *_: False)
        fit(config.replace(out=runs / "apart"))
    return pytest.approx(figures(runs / "apart"), rel=1e-3)


def test_one_rank_under_zero_3_and_an_exact_resume(config, runs, apart):
    config = config.replace(zero_stage=3, activation_checkpointing=True)
    fit(config.replace(out=runs / "calm"))

    fit(config.replace(stop_after=1))
    fit(config)

    assert figures(config.out) == apart and losses(config.out) == losses(runs / "calm")


@pytest.mark.long
def test_two_ranks_under_every_stage(config, runs, apart):
    divide_all = {"stage": 3, "stage3_param_persistence_threshold": 0}
    (runs / "ds.json").write_text(json.dumps({"zero_optimization": divide_all}))
    variants = [{"zero_stage": 0}, {"zero_stage": 1}, {"zero_stage": 2, "micro_batch_size": 2}]
    variants.append({"deepspeed_config": runs / "ds.json", "activation_checkpointing": True})
    variants[-1] |= {"eval_every": 1, "keep_best": False, "max_new_tokens": 3}
    configs = [config.replace(out=runs / str(n), **each) for n, each in enumerate(variants)]
    fit(configs[1].replace(stop_after=1))  # This one begins on a single rank.

    fit_on_two_ranks(runs, configs)

    for each in configs:
        assert figures(each.out) == apart
    first, last = (load_file(configs[n].out / "model/model.safetensors") for n in (0, -1))
    assert all((first[name] - last[name]).abs().float().mean() < 1e-3 for name in first)
