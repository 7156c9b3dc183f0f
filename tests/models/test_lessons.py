"""What a model keeps of its training rows, and what it must not."""

import pytest

from ofax.models.lessons import Lesson, learnt_from
from ofax.records import Example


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
