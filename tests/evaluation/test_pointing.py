"""The scores of boxes, against values that were worked out by hand."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ofax
from ofax.errors import OfaxError
from ofax.evaluation.metrics.boxes import match
from tests.helpers import score, scored_row

BOTH = ["pointing", "boxes_found"]
A, HALF_OF_A, B = [0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 40, 40]


def row(number, said, true, answer="yes"):
    made = scored_row(str(number), "mine", answer, "it is", {"yes": 1}, ("it is",), evidence=said)
    example = type(made.example)(**vars(made.example) | {"evidence": true, "canvas": (40, 40)})
    return type(made)(example, made.said, picture=str(number))


def test_extra_repeated_and_missing_boxes_cost_and_unknown_rows_are_left_out():
    rows = [
        row(0, {"other words": [A]}, {"it": [A]}),  # 1
        row(1, {"it": [A, A, A]}, {"it": [A]}),  # 2 / 4
        row(2, {"it": [HALF_OF_A]}, {"it": [A, B]}),  # 1 / 3
        row(3, {"it": [A]}, {}),  # 0
        row(4, {}, {"it": [B]}, answer="no"),  # 0
        row(5, {}, {}),
        row(6, {"it": [A]}, None),
    ]

    found = score(rows, metrics=BOTH)["tasks"]["mine"]

    assert found["unfiltered"]["pointing"] == pytest.approx(100 * (1 + 1 / 2 + 1 / 3) / 5)
    assert found["filtered"]["pointing"] == pytest.approx(100 * (1 + 1 / 2 + 1 / 3) / 4)
    assert (found["unfiltered"]["boxes_found"], found["filtered"]["boxes_found"]) == (60, 75)
    assert [found["boxes"][name] for name in ("rows", "true_boxes", "predicted_boxes")] == [6, 5, 6]


SPAN = st.lists(st.integers(0, 8), min_size=2, max_size=2, unique=True).map(sorted)
BOXES = st.lists(
    st.tuples(SPAN, SPAN).map(lambda s: [s[0][0], s[1][0], s[0][1], s[1][1]]), max_size=4
)


@given(BOXES, BOXES)
def test_the_match_is_the_best_of_all_pairings_by_counted_pixels(said, true):
    def iou(*boxes):
        one, other = (set(itertools.product(range(*b[::2]), range(*b[1::2]))) for b in boxes)
        return len(one & other) / len(one | other)

    fewer, more = sorted((said, true), key=len)
    best = max(sum(map(iou, fewer, order)) for order in itertools.permutations(more))

    expected = 2 * best / (len(said) + len(true)) if more else 1
    assert match({"a": said}, {"b": true}).pointing == pytest.approx(expected)


def test_a_fixed_box_is_not_ahead_of_the_floor_and_true_ones_are():
    truths = [[n % 3, 0, 30 + n % 5, 30] for n in range(30)]

    def boxes(said):
        rows = [row(n, {"it": [said or box]}, {"it": [box]}) for n, box in enumerate(truths)]
        return score(rows, metrics=BOTH)["tasks"]["mine"]["boxes"]["pointing"]

    fixed, true = boxes([1, 0, 32, 30]), boxes(None)
    assert fixed["value"] == pytest.approx(fixed["floor"], abs=0.01) and not fixed["ahead"]
    assert true["value"] == 100 and true["floor"] == fixed["floor"] and true["ahead"]


def test_scores_without_evidence_do_not_name_boxes():
    found = score([row(0, None, None)], metrics=["bleu1"])
    assert "pointing" not in json.dumps(found)


@pytest.mark.parametrize(
    "reply",
    [
        "yes because the ring is red; boxes: ring [10 10 50 50]",
        'yes because the ring is red [{"bbox_2d": [100, 100, 500, 500], "label": "ring"}]',
        "yes because the <ref>ring</ref><box>[[100, 100, 500, 500]]</box> is red",
        "yes because the ring [100, 100, 500, 500] is red",
    ],
)
def test_another_systems_boxes_are_scored_and_no_text_metric_sees_them(tmp_path, reply):
    Image.new("RGB", (400, 200)).save(tmp_path / "a.png")
    asked = {"id": "1", "image": "a.png", "question": "Red?"}
    true = {"answer": "yes", "explanation": "the ring is red"}
    true["evidence"] = {"ring": [40, 20, 200, 180]}
    data = ofax.shard(
        task="mine", source=[asked | true], images=tmp_path, split="test", out=tmp_path / "shards"
    )
    said = asked | {"response": reply, "predicted_evidence": {"ring": [100, 100, 500, 500]}}

    found = ofax.score(
        [said], data=data, predicted_box_format="thousandths", metrics=["bleu1", *BOTH]
    )

    expected = {"bleu1": 100, "pointing": 50, "boxes_found": 100}
    own = found["tasks"]["mine"]["unfiltered"]
    assert {name: own[name] for name in expected} == pytest.approx(expected, abs=0.01)


def test_a_few_broken_boxes_are_counted_and_many_are_another_form(tmp_path):
    Image.new("RGB", (400, 200)).save(tmp_path / "a.png")
    box = [40, 20, 200, 180]
    asked = [{"id": str(n), "image": "a.png", "question": f"{n}?"} for n in range(10)]
    true = {"answer": "yes", "explanation": "a ring", "evidence": {"ring": box}}
    rows = [each | true for each in asked]
    data = ofax.shard(task="mine", source=rows, images=tmp_path, split="test", out=tmp_path / "s")
    how = {"data": data, "metrics": BOTH}

    def system(*boxes):
        said = ({"predicted_answer": "yes", "predicted_evidence": {"ring": b}} for b in boxes)
        return [row | own for row, own in zip(asked, said, strict=True)]

    found = ofax.score(system([200, 20, 40, 180], [0, 0, 900, 900], *[box] * 8), **how)
    assert found["tasks"]["mine"]["boxes"]["broken"] == 2
    assert found["tasks"]["mine"]["unfiltered"]["boxes_found"] == 80
    with pytest.raises(OfaxError, match=r"row 1: a predicted box.*predicted_box_format"):
        ofax.score(system(*[[100, 100, 500, 900]] * 10), **how)

    sides = system(*[box] * 10), system(*[[40, 20, 160, 160]] * 10)
    with pytest.raises(OfaxError, match="for each of the 2"):
        ofax.compare(*sides, **how, predicted_box_format="coco")
    compared = ofax.compare(*sides, **how, predicted_box_format=["corners", "coco"])
    pointing = compared["tasks"]["mine"]["unfiltered"]["pointing"]
    assert (pointing["first"], pointing["second"]) == (100, 100)
