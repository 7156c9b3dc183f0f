"""However a step is divided, it is the step of a plain PyTorch loop."""

import json

import pytest
import torch
from safetensors.torch import load_file

from ofax.errors import OfaxError
from ofax.models.loading import load_model
from ofax.tasks import get_task
from tests.helpers import (
    EXACT,
    fit_on_two_ranks,
    free_port,
    lines,
    losses,
    needs_gpu,
    run,
    settings,
)
from trainer.data import open_data
from trainer.loop import fit

pytestmark = pytest.mark.xdist_group("equivalence")

RATES = [1.5e-3, 3e-3, 2.25e-3, 1.5e-3, 0.75e-3, 0.0]  # Two steps up, four down.
RUN = {**EXACT, "max_steps": 6, "lr": 3e-3, "train_embeddings": False}


@pytest.fixture(scope="module")
def plain(shards):
    """Losses, gradient norms and final weights, with one example per forward pass."""
    config = settings(shards, None, **RUN)
    data = open_data(config)
    torch.manual_seed(config.seed)
    model = load_model(config)
    model.prepare_training(config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, found, norms = torch.optim.AdamW(trained, weight_decay=0.01), [], []
    for step, rate in enumerate(RATES):
        logits, targets = [], []
        for position in range(8 * step, 8 * step + 8):
            name, index, _ = data.sampler.at(position)
            task, example = get_task(name), data.train[name][index]
            (batch,) = model.processor.batches([task.prompt(example, task.target(example))], 1)
            logits.append(model(batch))
            targets.append(batch.targets)
        loss = torch.nn.functional.cross_entropy(
            torch.cat(logits), torch.cat(targets), label_smoothing=0.1
        )
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        found.append(loss.item())
    # It learns, and clips at times.
    assert found[-1] < found[0] - 0.1 and max(norms) > 1 > min(norms)
    return found, norms, model.state_dict()


def assert_same(folder, plain):
    expected_losses, norms, weights = plain
    rows = lines(folder / "metrics.jsonl")
    assert [row["lr"] for row in rows] == pytest.approx(RATES)
    assert losses(folder) == pytest.approx(expected_losses, abs=1e-4)
    assert [row["grad_norm"] for row in rows] == pytest.approx(norms, rel=2e-3)
    exported = load_file(folder / "model/model.safetensors")
    assert exported.keys() == weights.keys()
    for name, tensor in weights.items():
        assert exported[name].dtype == tensor.dtype
        # Adam turns the rounding noise in a key bias's gradient, which is truly zero, into steps.
        if not name.endswith(("k_proj.bias", "k_linear.bias")):
            assert (exported[name] - tensor).abs().float().mean() < 1e-4, name


@pytest.mark.parametrize(("stage", "micro"), [(0, 8), (0, 1), (1, 4), (2, 2), (3, 4)])
def test_one_rank(shards, runs, plain, stage, micro):
    fit(settings(shards, runs / "a", **RUN, zero_stage=stage, micro_batch_size=micro))

    assert_same(runs / "a", plain)


def assert_same_reward_steps(config, start, runs):
    """Against one rank: the weights after step 1, and what step 2 then draws."""
    fit(config.replace(stop_after=1))
    before, after = (load_file(run / "model/model.safetensors") for run in (start, config.out))
    fit(config.replace(stop_after=2))
    fit(config.replace(out=runs / "unmoved", stop_after=2, lr=1e-12))
    alone, unmoved = (lines(run / "metrics.jsonl") for run in (config.out, runs / "unmoved"))
    assert alone[0]["samples"] == unmoved[0]["samples"] and alone[0]["flat_groups"] < 1
    stale_gap = abs(unmoved[1]["reward"] - alone[1]["reward"])
    assert stale_gap > 0.2
    for stage in (2, 3):
        ours = load_file(runs / f"rewarded-{stage}-1/model/model.safetensors")
        moved = sum((after[name] - before[name]).abs().sum() for name in after)
        apart = sum((after[name] - ours[name]).abs().sum() for name in after)
        assert apart < 0.01 * moved
        first, second = lines(runs / f"rewarded-{stage}-2/metrics.jsonl")
        assert first["rewards"] == pytest.approx(alone[0]["rewards"])
        assert first["grad_norm"] == pytest.approx(alone[0]["grad_norm"], rel=2e-3)
        # Rounding may tip a draw or two.
        assert abs(second["reward"] - alone[1]["reward"]) < 0.2 * stale_gap


@pytest.mark.long
def test_two_ranks(shards, runs, plain, trained):
    partition_all = runs / "ds.json"
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    partition_all.write_text(json.dumps({"zero_optimization": zero}))
    variants = {
        "0": {"zero_stage": 0, "micro_batch_size": 2},
        "1": {"zero_stage": 1, "micro_batch_size": 2},
        "2": {"zero_stage": 2, "micro_batch_size": 2, "workers": 2, "offload_optimizer": True},
        "3": {
            "offload_optimizer": True,
            "deepspeed_config": partition_all,
            "activation_checkpointing": True,
            "eval_every": 6,
            "max_new_tokens": 4,
        },
    }

    configs = [settings(shards, runs / name, **RUN, **v) for name, v in variants.items()]
    fit(configs[1].replace(stop_after=2))  # This one begins on a single rank.
    rewards = {"model": str(trained), "reward": ["accuracy", "cider=0.5"], "samples": 3}
    rewarded = settings(shards, runs / "rewarded", **rewards, max_new_tokens=10, lr=2e-2)
    for stage in (2, 3):
        for steps in (1, 2):
            how = {"zero_stage": stage, "micro_batch_size": 2, "stop_after": steps}
            configs.append(rewarded.replace(out=runs / f"rewarded-{stage}-{steps}", **how))
    fit_on_two_ranks(runs, configs, ("deepspeed", "--num_gpus", 2, "--master_port", free_port()))

    for name in variants:
        assert_same(runs / name, plain)
        received = json.loads((runs / name / "ds_config.json").read_text())
        assert received["zero_optimization"]["stage"] == int(name[0])
    assert_same_reward_steps(rewarded, trained, runs)
    # Under ZeRO-3, with one chunk for two ranks, validation still sees each example once.
    (validation,) = lines(runs / "3/validation.jsonl")
    assert validation["tasks"]["vqax"]["examples"] == validation["tasks"]["vcr"]["examples"] == 6
    opens = "import ofax, sys; ofax.load(sys.argv[1]); assert 'deepspeed' not in sys.modules"
    assert run("python", "-c", opens, runs / "3/model", HF_HUB_OFFLINE="1").returncode == 0


@pytest.mark.slow
def test_a_run_moves_between_numbers_of_ranks_and_stages(shards, runs, plain):
    several_groups = runs / "ds.json"  # As a large model has them.
    several_groups.write_text(
        json.dumps({"zero_optimization": {"sub_group_size": 2e5, "reduce_bucket_size": 2e6}})
    )
    common = {**RUN, "deepspeed_config": several_groups}
    kept = [settings(shards, runs / f"{s}", **common, zero_stage=s) for s in (0, 1, 3)]
    restaged = settings(shards, runs / "restaged", **common)
    for config in (*kept, restaged.replace(zero_stage=2)):
        fit(config.replace(stop_after=2))

    fit_on_two_ranks(runs, [c.replace(stop_after=3) for c in (*kept, restaged)])

    with pytest.raises(OfaxError, match="Resume with --zero-stage 2"):
        fit(restaged.replace(zero_stage=3))
    for config in (*kept, restaged.replace(zero_stage=1)):
        fit(config)
        assert_same(config.out, plain)


@pytest.mark.parametrize(("precision", "stage"), [("fp16", 0), ("fp16", 2), ("bf16", 1)])
@pytest.mark.gpu
def test_half_precision_trains_as_fp32_does(shards, runs, plain, precision, stage):
    fit(settings(shards, runs / "a", **RUN, precision=precision, zero_stage=stage, stop_after=3))

    rows = lines(runs / "a/metrics.jsonl")
    assert plain[0][:3] != losses(runs / "a") == pytest.approx(plain[0][:3], abs=0.02)
    assert [row["grad_norm"] for row in rows] == pytest.approx(plain[1][:3], rel=0.05)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_gpu_trains_resumes_and_validates_as_the_plain_loop_on_a_cpu(shards, runs, plain, stage):
    how = {"precision": "auto", "zero_stage": stage, "eval_every": 6, "workers": 2}
    config = settings(shards, runs / "a", **RUN, **how)

    fit(config.replace(stop_after=3))
    fit(config)

    assert json.loads((runs / "a/run.json").read_text())["hardware"]["device"] == "cuda"
    assert losses(runs / "a") == pytest.approx(plain[0], abs=0.05)
    assert lines(runs / "a/validation.jsonl")[0]["loss"] < plain[0][0]
