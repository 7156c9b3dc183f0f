"""One function says whether two answers are the same."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ofax.records import Example
from ofax.tasks import get_task
from ofax.tasks.sameness import same_answer, told_apart_by_case


@pytest.mark.parametrize(
    ("said", "gold"),
    [
        ("Yes.", "yes"),
        ("True", "true"),
        ("TRUE", "yes"),
        ("2", "2.0"),
        ("5cm", "5 cm"),
        ("< 10", "<10"),
        ("\u22124", "-4"),
        ("\u20135", "-5"),
        ("2.50", "2.5"),
        ("2,0", "2"),
        (".5", "0.5"),
        ("3 MEN", "3 Men"),
        ("5 KG", "5 Kg"),
        ("STRASSE", "Straße"),
        ("cafe\u0301", "café"),
    ],
)
def test_spellings_of_one_answer_are_the_same(said, gold):
    assert same_answer(said, gold) and same_answer(gold, said)


@pytest.mark.parametrize(
    ("said", "gold"),
    [
        ("The dog!", "dog"),
        ("Two.", "2"),
        ("1,000", "1000"),
        ("2,5", "2.5"),
        ("t-shirt", "T shirt"),
        ('"5"', "5"),
    ],
)
def test_only_a_lenient_score_forgives_articles_and_punctuation(said, gold):
    assert same_answer(said, gold, lenient=True) and not same_answer(said, gold)


@pytest.mark.parametrize(
    ("said", "gold"),
    [
        ("4", "-4"),
        (">10", "<10"),
        ("15", "1,5"),
        ("15", "1.5"),
        ("5", ".5"),
        ("3-4", "3/4"),
        ("A+", "A-"),
        ("C", "C#"),
        ("5", "5%"),
        ("vitamin", "vitamin A"),
        ("5 MW", "5 mW"),
        ("1,000", "1"),
        ("1.2.30", "1.2.3"),
        ("5 Mb", "5 MB"),
        ("\u20135", "5"),
        ("-$5", "$5"),
        ("-x", "x"),
        ("1e-5", "1e5"),
        (",5", "5"),
        ("1½", "1"),
        ("CO₂", "CO"),
        ("5 m²", "5 m³"),
        ("5'", '5"'),
        ("x/y", "x*y"),
        ("?", "!"),
        ("", "a"),
    ],
)
def test_a_sign_a_comparison_or_a_decimal_mark_always_counts(said, gold):
    assert not same_answer(said, gold, lenient=True)
    assert not same_answer(gold, said, lenient=True)


def test_letter_case_counts_where_it_tells_two_answers_apart():
    apart = told_apart_by_case(["CO", "Co", "Yes", "yes"])

    assert same_answer("CO", "Co")
    assert not same_answer("CO", "Co", told_apart=apart, lenient=True)
    assert not same_answer("CO", "Co", choices=["CO", "Co"], lenient=True)
    assert same_answer("YES", "yes", told_apart=apart)
    assert not same_answer("3.1", "3.10", told_apart=told_apart_by_case(["3.1", "3.10"]))


def test_several_choices_may_be_named_in_any_order():
    example = Example("1", "mine", "?", choices=("red", "blue", "tan"), answers={"red, blue": 1})

    credits = [get_task("mine").credit(said, example) for said in ("Blue, red.", "red", "red, tan")]

    assert credits == [1, 0, 0]


NUMBERS = st.tuples(st.sampled_from(["", "<", ">"]), st.integers(-300, 300))


@given(NUMBERS, NUMBERS, st.sampled_from(["", " cm", "%"]), st.booleans())
def test_two_numbers_are_the_same_only_if_they_are_equal(first, second, unit, lenient):
    for other in (second, first, (first[0], -first[1]), (first[0], 10 * first[1])):
        said, gold = (f"{sign}{tenths / 10:g}{unit}" for sign, tenths in (first, other))

        assert same_answer(f"{said}.", gold, lenient=lenient) == (first == other)


@given(st.text(max_size=12), st.text(max_size=12))
def test_leniency_takes_nothing_away_and_the_order_does_not_matter(first, second):
    assert same_answer(first, second) <= same_answer(first, second, lenient=True)
    assert same_answer(first, second, lenient=True) == same_answer(second, first, lenient=True)
