"""What a model keeps of its training rows, and what it must not."""

import pytest
from PIL import Image

import ofax
from ofax.common.images import encode_image
from ofax.models.answering import uncalibrated
from ofax.models.lessons import Lesson, learnt_from
from ofax.models.options import GREEDY, Asking
from ofax.models.traits import Traits
from ofax.predict.prompter import Prompter
from ofax.readers.questions import Defaults
from ofax.readers.rows import Fields
from ofax.records import Example, Inputs
from tests.helpers import settings
from trainer.data import open_data


def rows(question, count, **cells):
    return [
        Example(f"{question}{n}", "mine", question, (b"?",), file=f"{n}.jpg", **cells)
        for n in range(count)
    ]


def asked(question, **cells):
    return Example("", "mine", question, cells.pop("pictures", (b"?",)), **cells)


def test_fixed_questions_keep_their_usual_spelling_choices_and_instruction():
    sides = rows("Which side?", 20, choices=("left", "right"), instruction="Be brief.")
    sides += rows("which side", 5, choices=("right", "left"), instruction="Be brief.")
    lesson = learnt_from([*sides, *rows("Is Mrs Rare ill?", 2)], Lesson())

    whole = lesson.completed(asked("WHICH  side"))

    assert (whole.question, whole.choices, whole.instruction) == (
        "Which side?",
        ("left", "right"),
        "Be brief.",
    )
    assert lesson.unfamiliar(whole) is None and "Rare" not in lesson.model_dump_json()
    assert lesson.completed(asked("Which side?", choices=("Right", "LEFT"))).choices == (
        "right",
        "left",
    )
    assert "left; right" in lesson.unfamiliar(asked("Which side?", choices=("up", "down")))
    assert "0 picture" in lesson.unfamiliar(asked("Which side?", pictures=()))


@pytest.mark.parametrize(
    "table",
    [
        [row for n in range(21) for row in rows(f"Is patient {n} ill?", 3)],
        rows("Is the patient ill?", 10)
        + [row for n in range(9) for row in rows(f"{n} patient?", 1)],
        [Example(str(n), "mine", "Is the patient ill?", file="one.jpg") for n in range(9)],
    ],
)
def test_no_free_text_is_kept(table):
    lesson = learnt_from(table, Lesson())

    assert "patient" not in lesson.model_dump_json() and lesson.unfamiliar(asked("Why?")) is None


def test_choices_that_vary_are_not_kept_and_those_of_a_whole_task_are():
    varying = [
        Example(str(n), "mine", "Who?", choices=(f"patient {n}", "nobody")) for n in range(9)
    ]
    always = [Example(str(n), "mine", f"Is it {n}?", choices=("yes", "no")) for n in range(30)]

    named, rated = learnt_from(varying, Lesson()), learnt_from(always, Lesson())

    assert "patient" not in named.model_dump_json()
    assert "always given choices" in named.unfamiliar(named.completed(asked("Who?")))
    assert rated.completed(asked("Is it new?")).choices == ("yes", "no")


def test_training_on_keeps_the_earlier_questions_and_a_units_case_tells_two_apart():
    first = learnt_from(rows("Is it over 5 MW?", 5), Lesson())

    both = learnt_from(rows("Is it over 5 mW?", 5), first)

    assert [each.question for each in both.questions] == ["Is it over 5 MW?", "Is it over 5 mW?"]


PICTURE = encode_image(Image.new("RGB", (8, 8)))
WELDS = learnt_from(rows("Is it cracked?", 5, instruction="Be brief."), Lesson())


def prompts(traits, *cells, **defaults):
    prompter = Prompter(traits)
    found = prompter.reader().read([Fields(each, "A row") for each in cells], "A table")
    return [prompter.prompt(row, [PICTURE], Defaults(**defaults)) for row in found]


def test_rows_about_one_picture_without_a_name_make_no_fixed_question(tmp_path):
    pictures = [Image.new("RGB", (8, 8), (n, 0, 0)) for n in range(40)]
    table = [{"image": each, "question": "Cracked?"} for each in pictures]
    table += [
        {"image": pictures[0], "question": "Is Jane ill?", "context": str(n)} for n in range(3)
    ]
    data = ofax.shard(
        task="mine", source=[row | {"answer": "no"} for row in table], split="train", out=tmp_path
    )
    config = settings(data.folder, None, task="mine")

    lesson = open_data(config).survey(config).lessons({})["mine"]

    assert [each.question for each in lesson.questions] == ["Cracked?"]


def test_a_context_reaches_the_one_task_that_reads_it_and_a_chat_keeps_its_turns():
    notes = Lesson(inputs=Inputs(context=True))
    both = Traits(("welds", "notes"), notes.inputs, lessons={"welds": WELDS, "notes": notes})
    turns = [("user", "<image>What is it?"), ("assistant", "a weld"), ("user", "Is it long?")]
    chat = {"image": PICTURE, "messages": [{"role": r, "content": text} for r, text in turns]}

    (noted,) = prompts(both, {"image": PICTURE, "question": "What is in it?", "context": "a note"})
    _, later = prompts(Traits(("welds",), lessons={"welds": WELDS}), chat)

    assert (noted.example.task, noted.example.context) == ("notes", "a note")
    assert "a weld" in later.example.context


def test_the_only_question_never_stands_in_for_one_under_another_name():
    traits = Traits(("welds",), lessons={"welds": WELDS})

    (bare,) = prompts(traits, {"image": PICTURE, "site": "north"})
    (silent,) = prompts(traits, {"image": PICTURE}, instruction="")

    assert (bare.example.question, bare.own_instruction) == ("Is it cracked?", "Be brief.")
    assert silent.own_instruction == ""
    with pytest.raises(ofax.OfaxError, match="asked looks like the question"):
        prompts(traits, {"image": PICTURE, "asked": "Is it rusty?"})


def test_a_row_with_choices_and_no_question_gets_the_question_that_they_belong_to():
    table = rows("Side?", 5, choices=("left", "right")) + rows("Wet?", 5, choices=("yes", "no"))
    traits = Traits(("mine",), lessons={"mine": learnt_from(table, Lesson())})

    (prompt,) = prompts(traits, {"image": PICTURE, "choices": "no | yes"})

    assert prompt.example.question == "Wet?"


def unfamiliar(traits, **cells):
    (prompt,) = prompts(traits, {"image": PICTURE, "question": "Is it cracked?", **cells})
    return Prompter(traits).unfamiliar(prompt) or ""


def test_a_model_without_lessons_marks_only_what_no_training_row_can_have_had():
    reader = Traits(("notes",), Inputs(context=True))

    assert not unfamiliar(reader) and not unfamiliar(reader, context="a note")
    assert "1 picture" in unfamiliar(Traits(("pairs",), Inputs(2, 2)))
    assert "never trained with a context" in unfamiliar(Traits(("vqax",)), context="a note")
    assert not unfamiliar(Traits(), context="a note")


ON_THE_CARD = 'Reply with a short answer, then "because" and a reason, all in one sentence.'


def test_stating_the_instruction_that_a_model_gets_anyway_keeps_its_calibration():
    traits = Traits(("welds",), temperatures={"open": 2.0})
    row = {"image": PICTURE, "question": "Is it cracked?"}

    for instruction, lost in ((ON_THE_CARD, []), ("Rhyme.", ["open"])):
        opened = Asking(model="any", instruction=instruction).applied_to(traits)
        assert uncalibrated(opened, prompts(opened, row), GREEDY) == lost
        in_the_row = prompts(traits, row | {"instruction": instruction})
        assert uncalibrated(traits, in_the_row, GREEDY) == lost


@pytest.mark.parametrize("door", ["cell", "keyword", "flag"])
def test_an_instruction_that_training_never_gave_is_unfamiliar_however_it_is_given(door):
    plain = learnt_from(rows("Is it cracked?", 5), Lesson())
    brief = WELDS.replace(inputs=Inputs(instruction=True))
    told = Traits(("welds",), instruction="Say why.", lessons={"welds": plain})

    def is_marked(traits, instruction):
        given = {"instruction": instruction}
        traits = Asking(model="any", **given).applied_to(traits) if door == "flag" else traits
        row = {"image": PICTURE, "question": "Is it cracked?", **(given if door == "cell" else {})}
        (prompt,) = prompts(traits, row, **(given if door == "keyword" else {}))
        return "instruction" in (Prompter(traits).unfamiliar(prompt) or "")

    assert is_marked(told, "Rhyme.") and not is_marked(told, "Say why.")
    assert is_marked(Traits(("welds",), brief.inputs, lessons={"welds": brief}), "Rhyme.")
    assert is_marked(told, "") == (door != "cell")  # A blank cell is no instruction.
    assert not is_marked(Traits(("welds",), lessons={"welds": plain}), ON_THE_CARD)
    assert not is_marked(Traits(("vqax",)), "Rhyme.")


def test_the_instruction_that_its_rows_had_is_familiar():
    brief = WELDS.replace(inputs=Inputs(instruction=True))
    traits = Traits(("welds",), brief.inputs, lessons={"welds": brief})

    assert not unfamiliar(traits) and not unfamiliar(traits, instruction="Be brief.")


def test_a_misspelt_task_is_not_asked_as_another():
    both = Traits(("welds", "notes"))
    row = {"image": PICTURE, "question": "What is it?"}

    rows = (row | {"task": task} for task in ("notes", "counting", "weld"))

    found = prompts(both, *rows, task="welds")

    assert [prompt.example.task for prompt in found] == ["notes", "welds", "welds"]
    with pytest.raises(ofax.OfaxError, match="If that means notes, correct it"):
        prompts(both, row | {"task": "ntoes"}, task="welds")
    with pytest.raises(ofax.OfaxError, match="If that means vcr"):
        fixed = Traits(("welds", "vcr"), lessons={"welds": WELDS})
        prompts(fixed, {"image": PICTURE, "task": "vrc"}, task="welds")
