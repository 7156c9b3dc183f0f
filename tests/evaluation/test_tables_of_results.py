"""A user's table of predictions, in `score`, `compare` and `table`."""

import json

import pandas as pd
import pytest

import ofax
from ofax.evaluation.reporting.scores import render_scores
from tests import helpers


def rows(count=45, **changes):
    """A third are wrong, and all are about three pictures."""
    return pd.DataFrame(
        {
            "id": f"r{n}",
            "before": f"{n % 3}.png",
            "question": "Which?",
            "answer": "ab"[n % 2],
            "predicted_answer": "ab"[n % 2] if n >= count / 3 else "c",
            **{name: value(n) for name, value in changes.items()},
        }
        for n in range(count)
    )


def test_rows_about_few_pictures_get_a_wide_interval_or_a_warning(tmp_path, capsys):
    rows().to_csv(first := tmp_path / "a.csv")
    rows(predicted_answer=lambda n: "a").to_csv(second := tmp_path / "b.csv")

    def compared(*more):
        assert helpers.ofax("compare", first, second, "--json", *more, "--metrics") == 0
        out, err = capsys.readouterr()
        return json.loads(out)["tasks"]["table"]["accuracy"]["interval"], "no column image" in err

    interval, warned = compared()
    assert interval and warned
    wide, warned = compared("--column", "image=before")
    assert wide[0] < interval[0] - 30 and wide[1] > interval[1] + 30 and not warned
    assert helpers.ofax("table", f"a={first}", "--column", "image=before", "--metrics") == 0


def test_a_table_stands_beside_an_evaluation_of_the_users_task(tmp_path):
    said = {"task": "welds", "answer": "a", "explanation": "", "references": [], "image": "5e"}
    evaluated = (
        said | {"id": row.id, "gold_answers": {row.answer: 1}} for row in rows().itertuples()
    )
    (tmp_path / "predictions.jsonl").write_text("\n".join(map(json.dumps, evaluated)))

    found = ofax.compare(tmp_path, rows(), metrics=[], column={"image": "before"})

    assert found["warnings"] == []
    accuracy = found["tasks"]["welds"]["accuracy"]
    assert [accuracy["first"], accuracy["second"]] == pytest.approx([2300 / 45, 3000 / 45])


def test_a_confidence_that_misleads_or_cannot_be_read_is_named(capsys):
    def shown(confidence):
        return render_scores(ofax.score(rows(confidence=confidence), metrics=[]))

    assert "surer of its wrong answers" in shown(lambda n: 1 - (n + 9 * (n % 2)) / 60)
    assert "surer" not in shown(lambda n: (n + 9 * (n % 2)) / 60)
    assert "no number from 0 to 1" not in capsys.readouterr().err
    text = shown(lambda n: 50 + n)
    assert "AUROC" not in text and "no number from 0 to 1" in capsys.readouterr().err
    assert "Explanations" not in text


@pytest.mark.parametrize(
    ("right", "said", "accuracy"),
    [("Maße", "Masse", 0), ("Maße", "maße", 100), ("Straße", "STRASSE", 100)],
)
def test_letter_case_is_all_that_an_answer_may_differ_in(right, said, accuracy):
    table = rows(2, answer=lambda _: right, predicted_answer=lambda _: said)

    assert ofax.score(table, metrics=[])["tasks"]["table"]["accuracy"] == accuracy
