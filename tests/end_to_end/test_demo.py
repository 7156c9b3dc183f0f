import dataclasses
import io
import json
from collections import Counter

import pytest
from PIL import Image

import ofax as library
from datasets_wds.stream import stream
from ofax.tasks import COMBINED
from ofax.tracking.store import connect
from tests.helpers import ofax, settings
from trainer.data import open_data


@pytest.mark.long
def test_the_demo_goes_all_the_way(scenes, runs, capsys):
    import shutil

    shutil.copytree(scenes, runs / "demo/source")  # Few scenes, to be quick.

    assert ofax("demo", "--out", runs / "demo", "--max-steps", 3, "--warmup-steps", 1) == 0

    shown = capsys.readouterr().out
    assert (
        "test accuracy" in shown
        and f"mlflow ui --backend-store-uri sqlite:///{runs}/mlflow.db" in shown
    )
    for task in COMBINED:
        written = {path.name for path in (runs / f"demo/eval/{task}-test").iterdir()}
        assert {"predictions.jsonl", "scores.json", "report.html"} <= written
    (version,) = connect(f"sqlite:///{runs}/mlflow.db").search_model_versions("name = 'ofax-demo'")
    assert {"test/vcr/accuracy", "val/score", "fingerprint"} <= set(version.tags)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.long),
        *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2)),
    ],
)
def test_the_demo_learns_and_needs_the_picture(runs, seed):
    assert ofax("demo", "--out", runs / "demo", "--seed", seed) == 0

    model, blank = library.load(runs / "demo/model"), io.BytesIO()
    Image.new("RGB", (96, 96), (40, 40, 40)).save(blank, "PNG")
    for task, dataset in open_data(settings(runs / "demo/shards", None)).held_out("test").items():
        scores = json.loads((runs / f"demo/eval/{task}-test/scores.json").read_text())
        examples = [dataclasses.replace(e, pictures=(blank.getvalue(),)) for e in stream(dataset)]
        blind = sum(
            p.answer in e.answers for e, p in zip(examples, model.predict(examples), strict=True)
        )
        answers = {example.question: Counter() for example in examples}
        for example in examples:
            answers[example.question].update(list(example.answers))
        best_guess = sum(max(counts.values()) for counts in answers.values())
        print(
            task,
            scores["tasks"][task]["accuracy"],
            *(100 * n / len(examples) for n in (blind, best_guess)),
        )
        assert scores["tasks"][task]["accuracy"] >= 85
        assert blind <= best_guess + 0.05 * len(examples)
