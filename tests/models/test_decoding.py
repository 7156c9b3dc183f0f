"""Beams, samples, confidence and instructions. test_backbones.py checks every probability."""

import dataclasses
import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score

import ofax
from ofax.common.images import decode_image
from ofax.models.calibration import fit_temperature, softmax
from ofax.models.decoding import Picker, Search
from ofax.models.loading import load_model
from ofax.models.ofa.config import EOS
from ofax.models.options import ModelOptions
from ofax.records import Example, Target
from ofax.tasks import get_task
from tests.helpers import score, scored_row
from tests.models.tiny_vlm import save_tiny_vlm


@pytest.fixture(scope="module")
def pictures(scenes):
    return sorted(scenes.glob("vqax/images/*"))[:4]


@pytest.fixture(scope="module")
def model(trained):
    return ofax.load(trained, precision="fp32")


def test_wide_beams_find_what_an_exhaustive_search_of_a_tiny_vocabulary_does(pictures):
    torch.manual_seed(1)
    nano = load_model(ModelOptions(model="nano", resolution=32)).eval()
    for parameter in nano.parameters():
        parameter.data.mul_(8 if parameter.ndim == 2 else 1)
    table = nano.encoder.embed_tokens
    table.weight = torch.nn.Parameter(table.weight[:5].clone())  # <s>, padding, </s> and two more.
    texts = [[*text, EOS] for n in (1, 2) for text in itertools.product((0, 3, 4), repeat=n)]
    texts += map(list, itertools.product((0, 3, 4), repeat=3))
    beaten = 0
    for number in range(12):
        example = Example("", "vqax", "?", (pictures[number % 4].read_bytes(),))
        (batch,) = nano.processor.batches([get_task("vqax").prompt(example)], 1)
        batch.inputs["source"] = torch.randint(3, 5, (1, 6))
        table.weight.data.normal_(std=0.12)
        with nano.inference():
            each = nano.reply_logits(batch, texts).log_softmax(1).split(list(map(len, texts)))
            merit = [
                float(own[range(len(text)), text].mean())
                for own, text in zip(each, texts, strict=True)
            ]
            (found,), (greedy,) = (nano.generate(batch, Search(3, beams=n)) for n in (16, 1))

        assert found.ids == texts[np.argmax(merit)]
        beaten += greedy.ids != found.ids
    assert beaten


def test_a_transformers_models_beams_and_confidence_are_those_of_plain_transformers(
    tmp_path, pictures
):
    folder = ofax.export(save_tiny_vlm(tmp_path / "base"), out=tmp_path / "model")
    network = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = ofax.load(folder, precision="fp32", max_new_tokens=5, instruction="")
    content = [{"type": "image"}, {"type": "text", "text": "Why?"}]
    chat = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(
        text=[chat], images=[[decode_image(pictures[0].read_bytes())]], return_tensors="pt"
    )

    for beams in (1, 4):
        ids = network.generate(**inputs, max_new_tokens=5, num_beams=beams)
        said = model.ask(pictures[0], "Why?", beams=beams)

        new = ids[0, inputs["input_ids"].shape[1] :]
        assert said.text == processor.decode(new, skip_special_tokens=True).strip()
        logits = network(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0]
        expected = logits[-len(new) - 1 : -1].log_softmax(1)[range(len(new)), new].sum()
        assert math.log(said.confidence) == pytest.approx(expected.item(), abs=1e-3)


def test_samples_follow_the_distribution():
    shares = torch.tensor([0.5, 0.0, 0.3, 0.2])
    picker = Picker(Search(1, seeds=range(5000)), 5000, [0], torch.device("cpu"))

    counts = Counter(picker(shares.log().expand(5000, 4), 0)[:, 0].long().tolist())

    assert [counts[token] / 5000 for token in range(4)] == pytest.approx(shares.tolist(), abs=0.02)


def test_a_sample_depends_on_its_seed_and_question_and_not_on_its_neighbours(model, pictures):
    rows = [{"image": picture, "text": "What colour is the shape?"} for picture in pictures]

    together, other = (model.ask_many(rows, sample=True, seed=seed) for seed in (1, 2))

    alone = [model.ask(row["image"], row["text"], sample=True, seed=1) for row in rows]
    assert [s.text for s in together] == [s.text for s in alone] != [s.text for s in other]


def test_confidence_runs_through_because_and_a_temperature_changes_no_text(trained, pictures):
    model, question = ofax.load(trained, precision="fp32"), "What colour is the shape?"
    model.local.model.revise(temperatures={})
    said = model.ask(pictures[0], question)
    example = Example("", "vqax", question, (pictures[0].read_bytes(),))
    prompt = get_task("vqax").prompt(example, Target(said.answer, said.explanation))
    length = len(model.local.model.processor.reply_ids(f"{said.answer} because"))

    (plain,) = model.local.log_probabilities([prompt])

    assert said.explanation and said.confidence == pytest.approx(
        math.exp(sum(plain[:length])), rel=1e-3
    )
    model.local.model.revise(temperatures={"open": 0.5})
    squares = said.confidence**2, (1 - said.confidence) ** 2
    sharper = pytest.approx(squares[0] / sum(squares))
    assert model.ask(pictures[0], question) == dataclasses.replace(said, confidence=sharper)


def test_the_fitted_temperature_is_the_one_that_made_the_outcomes():
    rng = np.random.default_rng(0)
    logits = -np.sort(-rng.normal(0, 2, (4000, 3)))
    right = [rng.random() < softmax(row, 2.5)[0] for row in logits]

    assert fit_temperature([softmax(row) for row in logits], right) == pytest.approx(2.5, rel=0.1)


def test_ece_and_auroc_are_as_defined():
    rng = np.random.default_rng(0)
    confidence = rng.random(300).round(1) * 0.98 + 0.011  # With ties.
    right = rng.random(300) < confidence**2
    rows = [
        scored_row(
            str(i), "vcr", "ab"[int(not right[i])], "", {"a": 1}, (), confidence=confidence[i]
        )
        for i in range(300)
    ]

    found = score(rows, "paper", ())["tasks"]["vcr"]

    bins = [np.floor(10 * confidence) == number for number in range(10)]
    ece = sum(b.mean() * abs(right[b].mean() - confidence[b].mean()) for b in bins if b.any())
    expected = {"ece": 100 * ece, "auroc": 100 * roc_auc_score(right, confidence)}
    assert found["calibration"] == pytest.approx(expected)
    low, high = found["intervals"]["calibration"]["auroc"]
    assert low < expected["auroc"] < high < low + 15


def test_an_answer_may_be_given_by_its_text_and_one_outside_the_set_is_refused(model, pictures):
    asked = {"task": "vcr", "choices": ["red", "green", "blue", "yellow"]}

    said = model.ask(pictures[0], "What colour is it ?", **asked, answer="Blue")

    assert (said.answer, said.choice) == ("answer2", "blue") and 0 < said.confidence < 1
    with pytest.raises(ofax.OfaxError, match="Give one of: answer0"):
        model.ask(pictures[0], "What colour is it ?", **asked, answer="pink")


def test_an_instruction_and_temperatures_stay_with_the_model_and_a_bare_answer_is_asked_on(
    shards, runs, pictures
):
    from tests.helpers import QUICK

    bare = {"explanations": False, "instruction": "Be brief.", "max_steps": 30, "lr": 4e-3}
    run = ofax.train(
        **{**QUICK, **bare, "eval_every": 30, "max_new_tokens": 8}, data=shards, out=runs / "a"
    )
    model = ofax.load(run.model, precision="fp32")
    prompt = get_task("vqax").prompt(Example("", "vqax", "Why?"))

    plain, asked_on = (
        model.ask(pictures[0], "What shape is this?", ask_why=on) for on in (False, True)
    )

    assert model.local.model.processor.question(prompt, (1, 1)) == "why? be brief."
    assert model.traits.temperatures == run.validations[0]["temperatures"]
    assert plain.answer == plain.text and asked_on.text.startswith(f"{plain.answer} because")
    assert (asked_on.answer, asked_on.confidence) == (plain.answer, plain.confidence)
    assert not ofax.load(run.model, instruction="Be long.").traits.temperatures


def test_decoding_is_named_in_the_results_and_compare_flags_a_difference(trained, shards, tmp_path):
    where = {"model": trained, "data": shards, "task": "vcr", "split": "val", "metrics": []}

    greedy = ofax.evaluate(**where, out=tmp_path / "a", limit=3)
    ranked = ofax.evaluate(**where, out=tmp_path / "b", rank_answers=True, beams=2)

    assert (greedy["decoding"], greedy["tasks"]["vcr"]["rows"]) == (None, 3)
    assert "ranked answers, 2 beams" in (tmp_path / "b/report.html").read_text()
    assert ranked["tasks"]["vcr"]["calibration"]["ece"] is not None
    warnings = ofax.compare(tmp_path / "a", tmp_path / "b", metrics=[])["warnings"]
    assert any("decoded differently" in warning for warning in warnings)


def test_samples_of_a_model_that_learnt_with_smoothing_hold_no_random_tokens():
    smoothed = torch.full((1000,), 0.1 / 998)
    smoothed[:2] = torch.tensor([0.6, 0.3])
    picker = Picker(Search(1, seeds=range(3000), floor=0.01), 3000, [0], torch.device("cpu"))

    counts = Counter(picker(smoothed.log().expand(3000, -1), 0)[:, 0].long().tolist())

    assert set(counts) == {0, 1} and counts[0] / 3000 == pytest.approx(2 / 3, abs=0.03)


def test_a_questions_own_settings_win_and_its_instruction_drops_the_temperature(trained, pictures):
    sampling = ofax.load(trained, precision="fp32", sample=True, seed=1)
    sampling.local.model.revise(temperatures={"open": 0.2})
    asked = (pictures[0], "What shape is this?")

    said = sampling.ask(*asked, sample=False, instruction="Be brief.")

    assert said == ofax.load(trained, precision="fp32", instruction="Be brief.").ask(*asked)
    row = {"Image": pictures[0], "Question": asked[1], "Given Answer": 2}
    assert sampling.ask_many([row], beams=2)[0].answer == "2"


def test_a_models_own_generation_config_changes_nothing(tmp_path, pictures):
    model = ofax.load(save_tiny_vlm(tmp_path, "gemma3"), precision="fp32", max_new_tokens=8)
    before = model.ask(pictures[0], "Why?")

    model.local.model.network.generation_config.update(no_repeat_ngram_size=1, min_new_tokens=5)

    assert model.ask(pictures[0], "Why?") == before


@pytest.mark.parametrize("task", ["vcr", "aokvqa"])
def test_rotated_choices_get_their_mean_probability_over_the_places(model, pictures, task):
    choices = ["red", "green", "blue", "yellow"]

    def shares(order, **more):
        said = model.ask(
            pictures[0], "What colour ?", task=task, choices=order, rank_answers=True, **more
        )
        assert (
            said.confidence == said.probabilities[said.answer] == max(said.probabilities.values())
        )
        return dict(zip(order, said.probabilities.values(), strict=True))

    each = [shares(choices[turn:] + choices[:turn]) for turn in range(4)]

    means = {choice: np.mean([own[choice] for own in each]) for choice in choices}
    assert shares(choices, rotate_choices=True) == pytest.approx(means, abs=1e-4)
