"""Self-critical training: its gradient, its rewards, and its place in the one loop."""

import dataclasses
import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocoevalcap.cider.cider import Cider as LibraryCider

import ofax as library
from ofax.errors import OfaxError
from ofax.models.batch import Batch
from ofax.models.decoding import Output
from ofax.records import Example, Prediction, Target
from ofax.tasks import get_task
from tests.helpers import QUICK, flags, lines, ofax, settings
from tests.models.tiny_vlm import save_tiny_vlm
from trainer.loop import fit
from trainer.objectives.reward.rewards import Cider


class Toy(torch.nn.Module):
    """Says up to two tokens of three, the last of which ends a text. So there are seven outputs."""

    processor = SimpleNamespace(reason_first=False)
    TEXTS = ([2], *map(list, itertools.product((0, 1), (0, 1, 2))))

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(
            torch.randn(3, 3, generator=torch.Generator().manual_seed(0))
        )

    def reply_logits(self, _batch, replies):
        return self.table[[before for reply in replies for before in (2, *reply[:-1])]]

    def probability(self, text):
        return self.reply_logits(None, [text]).softmax(1)[range(len(text)), text].prod()


@pytest.mark.parametrize("share", [0, 0.5])
def test_the_expected_gradient_is_that_of_the_exact_expected_reward(share):
    toy, worth = Toy(), np.array([0.3, 1.0, 1.0, -2.0, 0.0, 4.0, 0.7])
    config = settings(
        "-", None, reward="accuracy", samples=3, likelihood_weight=share, label_smoothing=0
    )
    prompt = get_task("vqax").prompt(Example("", "vqax", "?"), Target("a", "b"))
    objective, batch = (
        config.objective_settings.build(toy, config),
        Batch({}, torch.tensor([1, 2]), (0,), (2,), (prompt,)),
    )
    chances = [toy.probability(text) for text in Toy.TEXTS]
    exact = sum(float(w) * p for w, p in zip(worth, chances, strict=True))
    (expected,) = torch.autograd.grad(-exact - share * toy.probability([1, 2]).log(), toy.table)

    for drawn in itertools.product(range(7), repeat=3):
        step = objective.weighted(batch, [Output(Toy.TEXTS[i]) for i in drawn], worth[None, drawn])
        chance = math.prod(chances[i].item() for i in drawn)
        (chance * objective.losses(step).sum() / objective.count(step)).backward()

    assert sum(chances).item() == pytest.approx(1)
    torch.testing.assert_close(toy.table.grad, expected, atol=1e-5, rtol=0)


def test_cider_has_the_whole_splits_weights_and_a_dangling_end_costs():
    texts = ["a man is riding a wave", "a man is riding a horse", "the sky is blue", "it is wet"]
    train = [Example(str(i), "vqax", "?", explanations=(f"{t}.",)) for i, t in enumerate(texts)]
    cider = Cider({"vqax": train})

    def worth(text, example=train[0], **more):
        return cider([(example, Prediction("", "", text, "", **more))])[0]

    truths = {i: [f"{text} <end>"] for i, text in enumerate(texts)}
    expected = LibraryCider().compute_score(truths, {**truths, 0: ["a man is on a wave <end>"]})[1][
        0
    ]
    assert worth("A man is on a wave") == pytest.approx(expected)
    assert worth(texts[0]) == pytest.approx(10) and worth(texts[0], cut=True) < 9.5
    assert worth("") == 0
    labelled = dataclasses.replace(train[0], explanations=(), model_explanation=texts[0])
    assert worth(texts[0], labelled) is None


def from_trained(trained, **changes):
    return {"model": str(trained / "model"), "samples": 4, "max_new_tokens": 16, **changes}


@pytest.mark.gpu
def test_a_users_own_reward_changes_what_the_model_says(trained, shards, scenes, runs):
    def brief(example, prediction):
        return -len(prediction.text)

    how = from_trained(trained, task="vqax", max_steps=14, lr=2e-3, likelihood_weight=0)
    run = library.train(**{**QUICK, **how}, data=shards, out=runs / "a", reward={brief: 0.1})

    rows = [{"image": p, "text": "What colour is the shape?"} for p in scenes.glob("vqax/images/*")]
    before, after = (
        sum(len(s.text) for s in library.load(m).ask_many(rows)) for m in (trained, run.model)
    )
    assert after < 0.6 * before
    first, last = run.history[0], run.history[-1]
    assert first["reward"] == pytest.approx(0.1 * first["rewards"]["brief"])
    assert last["output_tokens"] < first["output_tokens"] and 0 <= last["flat_groups"] <= 1
    assert all(s["reward"] == pytest.approx(-0.1 * len(s["text"])) for s in first["samples"])


def test_a_failing_reward_saves_names_the_example_and_the_mended_run_is_the_same(
    trained, shards, runs, capsys
):
    code = "import itertools\ncalls = itertools.count()\ndef own(example, prediction):\n    return "
    (runs / "r.py").write_text(f"{code}len(prediction.text) / 50")

    def train(out, *rewards):
        how = flags(shards, runs / out, **from_trained(trained), save_every=0)
        return ofax("train", *how, "--reward", *(rewards or ("cider=0.5", f"{runs}/r.py:own")))

    assert train("calm") == 0
    (runs / "r.py").write_text(f"{code}len(prediction.text) / 50 if next(calls) < 70 else None")
    assert train("a") == 1
    message = capsys.readouterr().err
    assert "own returned None" in message and "example " in message and "saved at step 2" in message

    assert ofax("train", "--config", runs / "a/config.json") == 1
    assert "never from a file" in capsys.readouterr().err
    (runs / "r.py").write_text(f"{code}len(prediction.text) / 50")
    assert train("a") == 0
    calm, resumed = (
        [(row["loss"], row["rewards"]) for row in lines(runs / name / "metrics.jsonl")]
        for name in ("calm", "a")
    )
    assert calm == resumed and len(calm) == 4
    assert json.loads((runs / "a/config.json").read_text())["dropout"] == 0


@pytest.mark.gpu
def test_a_transformers_model_takes_the_same_step_in_any_micro_batches(shards, runs):
    how = {"model": str(save_tiny_vlm(runs / "base", "qwen3")), "resolution": None, "lora": 2}
    how |= {
        "reward": ["bertscore", lambda _, said: sum(map(ord, said.text)) / 999],
        "samples": 3,
        "max_new_tokens": 5,
        "max_steps": 2,
        "batch_size": 4,
    }
    fit(settings(shards, runs / "a", **how, micro_batch_size=4))
    fit(settings(shards, runs / "b", **how, micro_batch_size=1, activation_checkpointing=True))

    for one, other in zip(*(lines(runs / name / "metrics.jsonl") for name in "ab"), strict=True):
        for name in ("reward", "loss", "grad_norm", "output_tokens"):
            assert one[name] == pytest.approx(other[name], rel=1e-3)
        assert one["flat_groups"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": "cidre"}, "There is no reward 'cidre'"),
        ({"reward": "cider=half"}, "is no number"),
        ({"reward": ["cider", "cider=2"]}, "same name"),
        ({"reward": "none.py:f"}, "There is no file"),
        ({"reward": "cider", "dropout": 0.1}, "--dropout must be 0"),
        ({"samples": 4}, "need a --reward"),
    ],
)
def test_a_mistake_is_told_before_training(shards, runs, changes, message):
    with pytest.raises(OfaxError, match=message):
        fit(settings(shards, runs / "a", **changes))


def test_a_reward_that_teaches_nothing_is_told_and_one_that_raises_is_located(
    trained, shards, runs, capsys
):
    code = "import itertools\ncalls = itertools.count(-24)\ndef own(*_):\n    return "
    (runs / "r.py").write_text(f"{code}0 / next(calls)")
    how = flags(shards, runs / "a", **from_trained(trained, samples=3))

    assert ofax("train", *how, "--reward", f"{runs}/r.py:own") == 1

    message = capsys.readouterr().err
    assert "taught nothing in step 1" in message and "r.py, line 4" in message
