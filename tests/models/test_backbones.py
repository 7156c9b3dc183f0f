"""What every backbone promises."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from ofax.common.hardware import autocast, has_native_bf16
from ofax.models.batch import Batch
from ofax.models.decoding import Search
from ofax.models.loading import load_model
from ofax.models.options import Decoding, ModelOptions
from ofax.models.store import model_digest, model_notes, save_model
from ofax.predict import Predictor
from ofax.predict.local import LocalModel
from ofax.records import Target
from ofax.tasks import get_task
from tests.helpers import EXACT, fit_on_two_ranks, lines, losses, settings
from tests.models.tiny_vlm import FAMILIES, save_tiny_vlm
from trainer.data import open_data
from trainer.loop import fit
from trainer.objectives.likelihood import summed_loss

pytestmark = pytest.mark.xdist_group("backbones")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("backbones")
    torch.manual_seed(0)
    ofa = load_model(ModelOptions(model="nano", resolution=32))
    for parameter in ofa.parameters():  # Fresh weights are so small that all outputs look alike.
        parameter.data.mul_(8 if parameter.ndim == 2 else 1)
    save_model(ofa, root / "ofa", {})
    return {"ofa": root / "ofa", **{f: save_tiny_vlm(root / f, f) for f in FAMILIES}}


@pytest.fixture(params=["ofa", *FAMILIES])
def model(request, folders):
    return load_model(ModelOptions(model=str(folders[request.param]))).eval()


@pytest.fixture(scope="module")
def prompts(shards):
    """Of three lengths, with one image twice."""
    train = open_data(settings(shards, None)).train
    examples = [train["vcr"][0], train["vqax"][0], train["esnlive"][0], train["vqax"][1]]
    return [get_task(e.task).prompt(e, get_task(e.task).target(e)) for e in examples]


def outputs(model, prompts, size):
    logits, said = {}, {}
    with model.inference():
        for batch in model.processor.batches(prompts, size):
            logits |= zip(batch.rows, model(batch).split(batch.lengths), strict=True)
            said |= zip(batch.rows, (o.ids for o in model.generate(batch, Search(8))), strict=True)
    return torch.cat([logits[row] for row in sorted(logits)]), said


def test_a_saved_model_loads_as_it_was(model, prompts, tmp_path):
    save_model(model, tmp_path / "model", {"step": 3})

    loaded = load_model(ModelOptions(model=str(tmp_path / "model")))

    torch.testing.assert_close(outputs(loaded, prompts, 4)[0], outputs(model, prompts, 4)[0])
    assert model_digest(loaded) == model_digest(model)
    assert model_notes(tmp_path / "model") == {"step": 3, "max_new_tokens": 200}


def test_a_padded_batch_gives_what_each_example_gives_alone(model, prompts):
    (together, said_together), (alone, said_alone) = (
        outputs(model, prompts, size) for size in (4, 1)
    )

    torch.testing.assert_close(together, alone, atol=2e-4, rtol=0)
    assert said_together == said_alone
    assert len({tuple(ids) for ids in said_alone.values()}) > 1


def teacher_forced(model, prompt, ids):
    """Log-probabilities [tokens, vocabulary], from one plain pass over a prompt and its reply."""
    processor = model.processor
    encoded = processor.encode(prompt, processor.prepare_image(prompt.example.image))
    inputs = processor.collate([dataclasses.replace(encoded, target=list(ids))])
    with torch.no_grad():
        return model(Batch(inputs, torch.tensor(ids), (0,))).log_softmax(1)


def log_probs(model, prompt, ids):
    return teacher_forced(model, prompt, ids)[range(len(ids)), ids].tolist()


@pytest.mark.parametrize("how", [{}, {"beams": 3}, {"seeds": range(8)}], ids=list)
def test_generated_tokens_have_the_probabilities_of_a_plain_pass(model, prompts, how):
    (batch,) = model.processor.batches(prompts, 4)
    with model.inference():
        said = model.generate(batch, Search(6, **how))

    for place, output in enumerate(said):
        prompt = batch.prompts[place * 4 // len(said)]
        if not how and getattr(model, "network", None):
            output.ids = output.ids[: next(placeholders(model, output.ids), len(output.ids)) + 1]
        found = teacher_forced(model, prompt, output.ids)
        expected = found[range(len(output.ids)), output.ids].tolist()
        assert output.log_probs[: len(expected)] == pytest.approx(expected, abs=1e-3)
        assert how or found.argmax(1).tolist() == output.ids


@pytest.mark.parametrize("model", FAMILIES, indirect=True)
def test_bf16_is_as_near_to_fp32_by_the_cpus_routes_as_by_the_plain_one(
    model, prompts, monkeypatch
):
    if not has_native_bf16(torch.device("cpu")):
        pytest.skip("those routes are for processors with bf16")
    exact = outputs(model, prompts, 4)[0]
    model.hold_for_inference("bf16")

    def error():
        with autocast("bf16", torch.device("cpu")):
            return (outputs(model, prompts, 4)[0] - exact).abs().mean().item()

    ours = error()
    monkeypatch.setattr("ofax.models.vlm.cpu._applies", lambda _: False)

    assert error() != ours < 1.5 * error() < 0.1


def placeholders(model, ids):
    return (at for at, token in enumerate(ids) if token == model.network.config.image_token_id)


def test_ranked_and_given_answers_have_the_probabilities_of_plain_passes(model, prompts):
    predictor = Predictor(
        LocalModel(model, "fp32", torch.device("cpu")), Decoding(rank_answers=True)
    )
    model.revise(max_new_tokens=12)
    processor = model.processor

    def probability(prompt, words):
        """Of the words, and then either "because" or the end."""
        ids = processor.reply_ids(words)
        endings = [processor.reply_ids(f"{words} because")]
        endings += [[*ids, end] for end in set(processor.end_tokens)]
        return sum(math.exp(sum(log_probs(model, prompt, reply))) for reply in endings)

    given = dataclasses.replace(prompts[1], given_answer="red")
    vcr, open_question, esnlive = predictor.complete([prompts[0], given, prompts[2]])

    for said, prompt, answers in (
        (vcr, prompts[0], [f"answer{index}" for index in range(4)]),
        (esnlive, prompts[2], ["yes", "maybe", "no"]),
    ):
        plain = np.array([probability(prompt, answer) for answer in answers])
        assert list(said.probabilities.values()) == pytest.approx(plain / plain.sum(), rel=2e-3)
        assert said.text.startswith(f"{answers[plain.argmax()]} because")
        assert said.confidence == max(said.probabilities.values())
    assert open_question.text.startswith("red because") and open_question.probabilities is None
    assert open_question.confidence == pytest.approx(probability(given, "red"), rel=2e-3)


@pytest.mark.parametrize("recompute", [False, True])
def test_replies_that_share_a_prompt_get_the_gradient_of_separate_passes(model, prompts, recompute):
    fixed = {"dropout": 0, "drop_path": 0, "batch_norm": "frozen"}
    model.prepare_training(ModelOptions(model="given", activation_checkpointing=recompute, **fixed))
    pairs = [
        dataclasses.replace(prompt, target=Target(answer, reason))
        for prompt in prompts[:2]
        for answer, reason in (("red", "it is a ring"), ("no", ""))
    ]

    def gradient(logits):
        model.zero_grad()
        sum(each.logsumexp(1).sum() for each in logits).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    singles = [next(model.processor.batches([pair], 1)) for pair in pairs]
    (batch,) = model.processor.batches(prompts[:2], 2)
    replies = [singles[2 * row + turn].targets.tolist() for row in batch.rows for turn in (0, 1)]

    shared, separate = gradient([model.reply_logits(batch, replies)]), gradient(map(model, singles))

    assert (shared - separate).norm() < 1e-3 * separate.norm()


@pytest.mark.parametrize("model", ["ofa", "smolvlm"], indirect=True)
def test_it_can_overfit_one_batch(model, prompts):
    model.prepare_training(
        ModelOptions(model="given", dropout=0, drop_path=0, train_embeddings=True)
    )
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 8e-3, fused=True
    )
    (batch,) = model.processor.batches(prompts, 4)
    for _ in range(200):
        logits = model(batch)
        if (logits.softmax(1).gather(1, batch.targets[:, None]) > 0.6).all():
            break
        optimizer.zero_grad()
        summed_loss(logits, batch.targets, 0).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    said = Predictor(LocalModel(model, "fp32", torch.device("cpu"))).predict(
        [p.example for p in prompts]
    )

    for prediction, prompt in zip(said, prompts, strict=True):
        assert prompt.example.answers == {prediction.answer: 1}
        assert prediction.explanation == prompt.target.explanation


@pytest.mark.slow
def test_zero_3_on_two_ranks_trains_resumes_validates_and_exports_as_one_rank(
    folders, shards, runs
):
    cases = {
        "ofa": {"model": str(folders["ofa"]), **EXACT, "train_embeddings": False},
        "vlm": {
            "model": str(folders["smolvlm"]),
            "resolution": None,
            "activation_checkpointing": True,
        },
        "lora": {"model": str(folders["qwen2.5"]), "resolution": None, "lora": 2},
    }
    # One example at a time, so that a rank finds an image in its cache while the other does not.
    common = {
        "task": "vqax",
        "batch_size": 4,
        "max_steps": 4,
        "eval_every": 4,
        "explanations": False,
        "micro_batch_size": 1,
        "max_new_tokens": 4,
        "label_smoothing": 0.1,
    }
    two = [
        settings(shards, runs / f"{name}-2", **common, **case, zero_stage=3)
        for name, case in cases.items()
    ]

    fit_on_two_ranks(runs, [*(config.replace(stop_after=1) for config in two[2:]), *two])

    for config in two:
        one = config.replace(out=config.out.with_suffix(".one"), zero_stage=0, micro_batch_size=4)
        fit(one)
        assert losses(config.out) == pytest.approx(losses(one.out), abs=2e-4)
        ours, theirs = (lines(c.out / "validation.jsonl")[0]["loss"] for c in (config, one))
        assert ours == pytest.approx(theirs, abs=1e-3)
        exported = load_model(ModelOptions(model=str(config.out / "model")))
        task, val = get_task("vqax"), open_data(config).held_out("val")["vqax"]
        prompts = [task.prompt(val[i], task.target(val[i], explain=False)) for i in range(6)]
        (batch,) = exported.processor.batches(prompts, 6)
        with exported.inference():
            loss = summed_loss(exported(batch), batch.targets, 0.1) / len(batch.targets)
        assert loss.item() == pytest.approx(ours, abs=1e-4)
