"""Where a model fails, when to ask a person, and which system won."""

import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import ofax as library
from ofax.evaluation.metrics import bertscore, meteor, tokens
from ofax.evaluation.metrics.java import Aligner
from ofax.evaluation.predictions import write_predictions
from ofax.evaluation.statistics import Statistic
from ofax.evaluation.statistics.threshold import find_threshold
from ofax.request import parse_request
from tests.helpers import changed, lines, ofax, scored_row

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="there is no Java")


def saved(path, rows):
    write_predictions(path, rows)
    return path


def with_accuracy(right, count=300, **more):
    return [
        scored_row(str(n), "mine", "ab"[n >= right], "", {"a": 1}, (), **more) for n in range(count)
    ]


def test_each_answers_figures_are_scikit_learns(tmp_path):
    rng, names = np.random.default_rng(0), ["contradiction", "entailment", "neutral"]
    gold = rng.choice(names, 200).tolist()
    said = [g if rng.random() < 0.6 else rng.choice([*names[:2], "pardon"]).item() for g in gold]
    rows = [
        scored_row(str(n), "esnlive", s, "", {g: 1}, ())
        for n, (g, s) in enumerate(zip(gold, said, strict=True))
    ]

    found = library.score(saved(tmp_path / "a.jsonl", rows), metrics=[])["tasks"]["esnlive"]

    expected = np.array(precision_recall_fscore_support(gold, said, labels=names)).T * [
        100,
        100,
        100,
        1,
    ]
    assert np.array([list(found["labels"][name].values()) for name in names]) == pytest.approx(
        expected
    )
    table = confusion_matrix(gold, said, labels=[*names, "pardon"])[:3]
    assert [list(counts.values()) for counts in found["confusion"].values()] == table.tolist()
    open_rows = [changed(row, task="mine", answers={row.id: 1}) for row in rows]
    assert (
        "labels"
        not in library.score(saved(tmp_path / "b.jsonl", open_rows), metrics=[])["tasks"]["mine"]
    )


def test_slices_come_worst_first_with_intervals(tmp_path, capsys):
    sites = ["north"] * 50 + [None] * 50 + ["=south"] * 100
    rows = [
        changed(row, columns={"Site": site})
        for row, site in zip(with_accuracy(90, 200), sites, strict=True)
    ]
    path = saved(tmp_path / "a.jsonl", rows)

    found = library.score(path, by="site", metrics=[])["tasks"]["mine"]["by"]["site"]

    assert [(v, f["accuracy"], f["rows"]) for v, f in found.items()] == [
        ("=south", 0, 100),
        ("(blank)", 80, 50),
        ("north", 100, 50),
    ]
    assert found["(blank)"]["interval"] == pytest.approx([80 - 11.1, 80 + 11.1], abs=2)
    assert ofax("score", path, "--by", "shift", "--metrics") == 1
    assert "one of question, answer, Site" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "rows", "per_picture"), [(85, 400, 1), (95, 1000, 1), (85, 900, 3)]
)
def test_a_threshold_keeps_its_promise_on_new_rows_nine_times_in_ten(target, rows, per_picture):
    """Confidence is uniform from 0.4 to 1 and calibrated: above t, accuracy is (1 + t) / 2."""
    rng, kept, naive, coverages = np.random.default_rng(0), [], [], []
    groups = [str(row // per_picture) for row in range(rows)]
    for _ in range(200):
        confidence = rng.uniform(0.4, 1, rows // per_picture)
        right = (rng.random(len(confidence)) < confidence).repeat(per_picture).astype(float)
        confidence = confidence.repeat(per_picture)

        found = find_threshold(confidence, right, groups, target)

        coverages.append(found["coverage"])
        if found["confidence"] is not None:
            kept.append((1 + found["confidence"]) / 2 >= target / 100)
            assert found["coverage"] == pytest.approx(
                100 * np.mean(confidence >= found["confidence"])
            )
        order = np.argsort(-confidence)
        fitting = np.flatnonzero(right[order].cumsum() / np.arange(1, rows + 1) >= target / 100)
        naive.append((1 + confidence[order][fitting[-1]]) / 2 >= target / 100)

    print(np.mean(kept), len(kept), np.mean(naive), np.mean(coverages))
    assert (len(kept) - sum(kept)) / 200 <= 0.1 and np.mean(naive) < 0.65
    assert np.mean(coverages) > 0.2 * (100 - target) / 0.3  # A fifth of the most that can be had.


def test_too_few_rows_give_no_threshold_and_say_so(tmp_path, capsys):
    rows = [changed(row, confidence=1 - n / 100) for n, row in enumerate(with_accuracy(30, 40))]
    command = ("score", saved(tmp_path / "a.jsonl", rows), "--metrics")

    assert ofax(*command, "--target-accuracy=95") == 0
    assert "95% takes 45 pictures" in capsys.readouterr().out
    assert ofax(*command, "--target-accuracy=95", "--min-confidence=0.655", "--json") == 0
    found = json.loads(capsys.readouterr().out)["tasks"]["mine"]
    assert found["threshold"]["confidence"] is None
    assert (found["review"]["rows"], found["review"]["accuracy"]) == (
        5,
        pytest.approx(100 * 30 / 35),
    )
    assert ofax(*command, "--target-accuracy=0.95") == 1


def test_answers_under_a_confidence_need_review_at_every_door(trained, scenes, tmp_path):
    rows = [
        {"image": str(p), "question": "What colour is the shape?"}
        for p in sorted(scenes.glob("vqax/images/*"))[:4]
    ]
    plain = library.load(trained).ask_many(rows)
    limit = float(np.median([said.confidence for said in plain]))
    expected = [said.confidence < limit for said in plain]
    model = library.load(trained, min_confidence=limit)
    (tmp_path / "in.json").write_text(json.dumps(rows))
    table = ("--input", tmp_path / "in.json", "--out", tmp_path / "out.jsonl", "--task=vqax")

    assert ofax("predict", "--model", trained, *table, "--min-confidence", limit) == 0

    assert sum(expected) == 2 and "needs_review" not in plain[0].as_json()
    assert [row["needs_review"] for row in lines(tmp_path / "out.jsonl")] == expected
    assert [said.needs_review for said in model.ask_many(rows)] == expected
    sent = [row | {"image": open(row["image"], "rb").read()} for row in rows]  # noqa: PTH123, SIM115
    assert [
        model.answer(parse_request(r, "vqax", model.decoding)).needs_review for r in sent
    ] == expected


def test_the_spread_of_seeds_widens_a_comparison(tmp_path, capsys):
    weak, strong = (
        [saved(tmp_path / f"{n}.jsonl", with_accuracy(n)) for n in own]
        for own in ((82, 146, 114), (190, 191, 189))
    )

    one, three = (
        library.compare(*sides, metrics=[]) for sides in ((weak[0], strong[0]), (weak, strong))
    )

    assert one["tasks"]["mine"]["accuracy"]["interval"][0] > 30 and "seeds" in one["notes"][0]
    found = three["tasks"]["mine"]["accuracy"]
    welch = 4.303 * np.std([82, 146, 114], ddof=1) / 3 / 3**0.5
    assert found["difference"] == pytest.approx(76 / 3) and not three["notes"]
    assert np.diff(found["interval"])[0] / 2 == pytest.approx(welch, rel=0.2)
    two = library.compare(weak[:2], strong[:2], metrics=[])["tasks"]["mine"]["accuracy"]
    assert max(map(abs, two["interval"])) <= 100
    sides = (",".join(map(str, side)) for side in (weak, strong))
    assert ofax("compare", *sides, "--metrics", "--format=latex") == 0
    latex = capsys.readouterr().out
    assert r"\toprule" in latex and r"38.0 & \textbf{63.3}" in latex and "hline" not in latex


@needs_java
def test_the_lenient_protocol_takes_a_hosted_models_spelling(tmp_path):
    rows = [
        scored_row(
            str(n), "vqax", "Yellow.", "it is so", {"yellow": 1}, ("it is so",), confidence=0.9
        )
        for n in range(3)
    ]
    path = saved(tmp_path / "a.jsonl", rows)

    strict, lenient = (
        library.score(path, protocol=p, metrics=["rouge_l"])["tasks"]["vqax"]
        for p in ("ofax", "lenient")
    )

    assert (strict["accuracy"], strict["filtered"]["rouge_l"]) == (0, None)
    assert (
        lenient["accuracy"] == lenient["filtered"]["rouge_l"] == lenient["scaled"]["rouge_l"] == 100
    )
    assert lenient["calibration"]["ece"] == pytest.approx(10)


@needs_java
@pytest.mark.long
def test_kept_scores_need_no_scorer_and_follow_the_predictions(tmp_path, monkeypatch):
    texts = ["a man rides a wave", "he is surfing on the sea", "dogs ran", "a man rides a wave", ""]
    rows = [
        scored_row(str(n), "vqax", "a", text, {"a": 1}, ("a man rides a wave", f"the dog runs {n}"))
        for n, text in enumerate(texts)
    ]
    saved(tmp_path / "predictions.jsonl", rows)
    how = {"metrics": ["meteor", "bertscore", "cider"]}
    first = library.score(tmp_path, **how)
    with Aligner() as java:
        counts = np.array([java.counts(row.said.explanation, row.references) for row in rows])
        weights = np.vstack([np.eye(5), np.random.default_rng(0).integers(1, 4, (9, 5))])
        sums = [" ".join(f"{value:.1f}" for value in row) for row in weights @ counts]
        its_own = np.array(java.ask(["EVAL", *sums], len(sums) + 1))[:-1, 0]
        assert Statistic(counts, meteor.formula)(weights) == pytest.approx(its_own)

    for module, name in ((meteor, "Aligner"), (bertscore, "BertScore"), (tokens, "ptb_tokenize")):
        monkeypatch.setattr(module, name, lambda *_, **__: 1 / 0)

    assert library.score(tmp_path, **how) == first
    assert library.table({"a": tmp_path}, **how)["a"]["vqax"]["filtered"]["meteor"]["runs"] == 1
    saved(tmp_path / "predictions.jsonl", [changed(row, explanation="other") for row in rows])
    with pytest.raises(ZeroDivisionError):
        library.score(tmp_path, **how)


def test_each_question_gets_a_threshold_of_its_own(tmp_path, capsys):
    def row(number, question, confidence, is_right):
        said = "a" if is_right else "b"
        key = f"{question}{number}"
        return scored_row(
            key, "mine", said, "", {"a": 1}, (), question=question, confidence=confidence
        )

    easy = [row(n, "Easy?", 0.5 + n / 1000, True) for n in range(100)]
    hard = [row(n, "Hard?", 0.95 if n < 100 else 0.7, n < 100 or n % 2) for n in range(200)]
    path = saved(tmp_path / "a.jsonl", easy + hard)

    found = library.score(path, by="question", target_accuracy=90, metrics=[])["tasks"]["mine"]

    own = {name: each["threshold"] for name, each in found["by"]["question"].items()}
    assert (own["Easy?"]["confidence"], own["Easy?"]["coverage"]) == (0, 100)
    assert 0.7 < own["Hard?"]["confidence"] <= 0.95 and own["Hard?"]["coverage"] == 50
    assert ofax("score", path, "--by", "question", "--target-accuracy", 90, "--metrics") == 0
    assert "question: Hard?" in capsys.readouterr().out


def test_score_adds_slices_to_the_report_and_they_lead_to_their_examples(
    trained, scenes, tmp_path, page
):
    pictures = sorted(
        path for path in (scenes / "vqax").rglob("*") if path.suffix in (".png", ".jpg")
    )[:8]
    rows = [
        {"image": picture, "question": "Is it south?", "choices": ["yes", "no"], "split": "test"}
        | {"answer": "yes" if n < 5 else "no", "line": "south" if n < 3 else "north"}
        for n, picture in enumerate(pictures)
    ]
    data = library.shard(task="mine", source=rows, out=tmp_path / "shards")
    asking = {"model": trained, "data": data, "task": "mine", "rank_answers": True, "metrics": []}
    scores = library.evaluate(**asking, split="test", out=tmp_path / "eval")
    said, count = max(scores["tasks"]["mine"]["confusion"]["yes"].items(), key=lambda p: p[1])

    library.score(tmp_path / "eval", by="line", metrics=[])

    assert "line" in json.loads((tmp_path / "eval/scores.json").read_text())["tasks"]["mine"]["by"]
    page.goto((tmp_path / "eval/report.html").as_uri())
    page.fill("#search", "line: south")
    assert page.locator(".card").count() == 3
    page.click("a.filtered:text-is('north')")
    page.wait_for_selector(".count:text-is('1 to 5 of 5')")
    page.click(f"a.filtered[href$='right=yes&said={said}']")
    page.wait_for_function(f"document.querySelector('#said').value == '{said}'")
    assert page.locator(".card").count() == count
