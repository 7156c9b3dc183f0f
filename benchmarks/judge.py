"""How far a judge follows the paper's raters, and whether it looks at the picture.

    python benchmarks/judge.py MODEL SHARDS RATINGS.csv... [--cache-dir FOLDER]

The prompt was chosen on the pictures whose SHA-256 starts with an even byte. This uses the others.
"""

import argparse
import dataclasses
import hashlib
from pathlib import Path
from statistics import fmean

import numpy as np

from ofax.evaluation.metrics.bertscore import BertScore
from ofax.evaluation.reporting.formats import RENDERERS
from ofax.jobs.study import rated_examples
from ofax.models.options import Asking
from ofax.predict.judge import Judge
from ofax.records import Example, Prediction
from ofax.study.judge import following, judge_table
from ofax.study.mturk import read_export
from ofax.study.protocol import UNNAMED, VERDICTS, Ratings

SWAPPED = 30
"""Rows of each task that also get another row's explanation, and another row's picture."""


def rate(judge: Judge, examples: list[Example], explanations: list[str]) -> np.ndarray:
    pairs = zip(examples, explanations, strict=True)
    return np.array(judge([(e, Prediction(e.id, e.best_answer, text, "")) for e, text in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("shards")
    parser.add_argument("ratings", nargs="+", type=Path)
    parser.add_argument("--cache-dir")
    given = parser.parse_args()
    judge = Judge(Asking.parse({"model": given.model, "cache_dir": given.cache_dir}))
    tasks = {}
    for path in given.ratings:
        kept = [r for r in read_export(path) if r.answered_right and r.judgements["model"].verdict]
        examples = rated_examples(Ratings("", UNNAMED, kept), given.shards)
        examples = [e for e in examples if hashlib.sha256(e.image).digest()[0] % 2]
        rated = [[r for r in kept if r.example == example.id] for example in examples]
        human = [fmean(VERDICTS[str(r.judgements["model"].verdict)] for r in own) for own in rated]
        texts = [own[0].explanation for own in rated]
        ratings = rate(judge, examples, texts)
        bertscore = BertScore()(texts, [list(own[0].references) for own in rated])
        tasks[path.stem] = np.array(human), {"judge": ratings, "bertscore": np.array(bertscore)}

        some, own, turn = examples[:SWAPPED], ratings[:SWAPPED], SWAPPED // 2
        lent = rate(judge, some, texts[turn:SWAPPED] + texts[:turn])
        pairs = zip(some, some[turn:] + some[:turn], strict=True)
        swapped = [dataclasses.replace(e, pictures=other.pictures) for e, other in pairs]
        elsewhere = rate(judge, swapped, texts[:SWAPPED])
        print(
            f"{path.stem}: the own explanation wins {(own > lent).sum()} of {SWAPPED}, and the own "
            f"picture {(own > elsewhere).sum()}. The mean falls from {own.mean():.1f} to "
            f"{elsewhere.mean():.1f} with another picture.",
            flush=True,
        )
    print(RENDERERS["text"]([judge_table(given.model, following(tasks))], []))


if __name__ == "__main__":
    main()
