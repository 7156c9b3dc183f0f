"""What every backbone promises."""

import dataclasses

import pytest
import torch

from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.models.store import model_digest, model_notes, save_model
from ofax.predict import Predictor
from ofax.tasks import get_task
from tests.helpers import EXACT, fit_on_two_ranks, lines, losses, settings
from tests.models.tiny_vlm import save_tiny_vlm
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
    return {"ofa": root / "ofa", **{f: save_tiny_vlm(root / f, f) for f in ("idefics3", "llava")}}


@pytest.fixture(params=["ofa", "idefics3", "llava"])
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
            said |= zip(batch.rows, model.generate(batch, 8), strict=True)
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


def test_cached_decoding_picks_what_a_full_forward_pass_would(model, prompts):
    _, said = outputs(model, prompts, 4)

    for row, prompt in enumerate(prompts):
        encoded = model.processor.encode(
            prompt, model.processor.prepare_image(prompt.example.image)
        )
        inputs = model.processor.collate([dataclasses.replace(encoded, target=said[row])])
        batch = dataclasses.replace(next(model.processor.batches([prompt], 1)), inputs=inputs)
        assert model(batch).argmax(1).tolist()[:8] == said[row][:8]


def test_a_forced_opening_is_continued_as_if_the_model_had_said_it(model, prompts):
    forced = [
        dataclasses.replace(p, target=None, forced_prefix="no because" * (i % 2))
        for i, p in enumerate(prompts)
    ]
    (batch,) = model.processor.batches(forced, 4)
    with model.inference():
        said = dict(zip(batch.rows, model.generate(batch, 8), strict=True))

    encoded = model.processor.encode(
        forced[1], model.processor.prepare_image(forced[1].example.image)
    )
    whole = dataclasses.replace(
        batch, inputs=model.processor.collate([dataclasses.replace(encoded, target=said[1])])
    )
    given = len(encoded.forced_prefix)
    assert model.processor.decode(said[1][:given]) == "no because"
    assert model(whole).argmax(1).tolist()[given:8] == said[1][given:8]
    assert said[0] == outputs(model, prompts, 4)[1][0]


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

    said = Predictor(model, "fp32", torch.device("cpu")).predict([p.example for p in prompts])

    for prediction, prompt in zip(said, prompts, strict=True):
        assert prompt.example.answers == {prediction.answer: 1}
        assert prediction.explanation == prompt.target.explanation


def test_zero_3_on_two_ranks_trains_resumes_validates_and_exports_as_one_rank(
    folders, shards, runs
):
    cases = {
        "ofa": {"model": str(folders["ofa"]), **EXACT, "train_embeddings": False},
        "vlm": {
            "model": str(folders["idefics3"]),
            "resolution": None,
            "activation_checkpointing": True,
        },
        "lora": {"model": str(folders["llava"]), "resolution": None, "lora": 2},
    }
    # One example at a time, so that a rank finds an image in its cache while the other does not.
    common = {
        "task": "vqax",
        "batch_size": 4,
        "max_steps": 4,
        "eval_every": 4,
        "explanations": False,
        "micro_batch_size": 1,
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
