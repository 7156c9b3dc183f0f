"""Whatever `shard` accepts, a model that says it as it was taught scores 100."""

import dataclasses
import json

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from ofax.errors import OfaxError
from ofax.evaluation.rows import make_row
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.readers import read_task
from ofax.readers.assets import Assets
from ofax.tasks import get_task
from tests.helpers import ROOT, SAMPLES, ofax, score
from tests.models.tiny_vlm import save_tiny_vlm

CASES = SAMPLES / "cases"
PICTURE = (CASES / "bool-choice/a.png").read_bytes()
PIECES = [
    "because",
    "Because",
    "be-cause",
    " ",
    "  ",
    "\n",
    ".",
    "(",
    ")",
    "<bin_3>",
    "<s>",
    "</s>",
]
PIECES += [
    "<image>",
    "<end_of_utterance>",
    "-5",
    "İ",
    "ß",
    "e\u0301",
    "\u2060",
    "\x04",
    " ,",
    "狗",
    "😀",
    "dog0",
]
texts = st.lists(
    st.sampled_from(PIECES) | st.text(st.characters(exclude_categories=["Cs", "Cn"]), max_size=4),
    min_size=1,
    max_size=6,
).map("".join)


@pytest.fixture(scope="module", params=["ofa", "transformers"])
def processor(request, tmp_path_factory):
    name = "nano" if request.param == "ofa" else str(save_tiny_vlm(tmp_path_factory.mktemp("vlm")))
    return load_model(ModelOptions(model=name)).processor


def encoded(processor, row):
    (found,) = read_task("mine", [[{"image": "a.png", "split": "train", **row}]], Assets([]))
    task, accepted = get_task("mine"), dataclasses.replace(found.example, pictures=(PICTURE,))
    prompt = task.prompt(accepted, task.target(accepted))
    return accepted, processor.encode(prompt, processor.prepare_image(PICTURE))


@settings(max_examples=300)
@given(answer=texts, explanation=texts, other=st.none() | texts, boxed=st.booleans())
@example("Because it rained", "there are puddles", None, False)
@example("no (because of rain)", "the sky is grey.", None, False)
def test_awkward_texts(processor, answer, explanation, other, boxed):
    row = {"question": "Is dog0 wet?", "answer": answer, "explanation": explanation}
    row |= {"choices": [other, answer]} if other else {}
    row |= {"boxes": {"dog0": [1, 1, 5, 5]}} if boxed else {}
    try:
        accepted, ids = encoded(processor, row)
    except OfaxError:
        assume(False)

    said = get_task("mine").parse(accepted.id, processor.decode(ids.target))

    row = make_row(accepted, said)
    result = score([row], "paper", ["rouge_l"], samples=0)["tasks"]["mine"]
    assert result["accuracy"] == 100
    assert result["filtered"]["rouge_l"] == (pytest.approx(100) if row.references else None)


def test_different_questions_stay_different_except_in_a_model_stored_before(processor):
    stored = load_model(ModelOptions(model=str(ROOT / "tests/stored/1/model"))).processor
    questions = ["Is it below -5?", "Is it below 5?", "Is it below /5?", "Is it BELOW 5?"]

    def prompts(processor):
        return {
            tuple(encoded(processor, {"question": q, "answer": "a"})[1].source) for q in questions
        }

    assert (len(prompts(processor)), len(prompts(stored))) == (4, 1)


def test_a_tables_own_answers_score_100_whatever_their_case(tmp_path, capsys):
    case = CASES / "answer-case"
    assert ofax("shard", "--task=mine", "--source", case / "rows.csv", "--out", tmp_path) == 0
    capsys.readouterr()

    assert ofax("score", case / "said.jsonl", "--data", tmp_path, "--json", "--metrics") == 0

    assert json.loads(capsys.readouterr().out)["tasks"]["mine"]["accuracy"] == 100
