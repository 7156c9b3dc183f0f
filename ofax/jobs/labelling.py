"""A model explains the known answer of each training row that has no explanation."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import stream, without_images
from ofax.audits.data import is_stock, plain_words
from ofax.common.console import log
from ofax.common.csv_files import format_table
from ofax.common.files import write_json, write_text
from ofax.common.images import upright_size
from ofax.common.text import read_stored_object
from ofax.errors import naming
from ofax.evaluation.folder import differences
from ofax.evaluation.metrics.judge import ratings
from ofax.evaluation.predictions import PREDICTIONS, read_predictions
from ofax.evaluation.row_scores import RowScores
from ofax.evaluation.rows import Row
from ofax.models.answering import uncalibrated
from ofax.models.options import GREEDY
from ofax.predict import Predictor
from ofax.predict.judge import Judge
from ofax.records import Example, Prediction, Prompt, Target, lacking_phrases
from ofax.results import TaskLabels
from ofax.tasks import get_task
from sharding.manifest import Manifest
from sharding.rewrite import rewrite

FILTERS = {
    "unlikely": "the labeller finds the answer unlikely",
    "empty": "the explanation is empty",
    "cut": "it was cut off by --max-new-tokens",
    "stock": "it is a stock phrase",
    "judged": "the judge rates it under --min-judged",
}
"""A row counts under the first that drops it."""
_FILTERED_BY = "filters.json"


def lacks_explanation(example: Example) -> bool:
    return bool(example.answers) and not (example.explanations or example.model_explanation)


def _prompt(example: Example) -> Prompt:
    prompt = get_task(example.task).prompt(example)
    return dataclasses.replace(prompt, given_answer=example.best_answer)


def check_rows(labeller: Predictor, datasets: Iterable[ShardDataset]) -> None:
    """Refuses a row that cannot be labelled, before any is."""
    for dataset in datasets:
        for example in filter(lacks_explanation, without_images(dataset)):
            with naming(example.place):
                labeller.answerer.check(_prompt(example), labeller.decoding)


def explain(labeller: Predictor, examples: Sequence[Example]) -> list[Prediction]:
    """A row that needs no label gets an empty prediction."""
    prompts = list(map(_prompt, filter(lacks_explanation, examples)))
    said = iter(_whatever_their_length(labeller, prompts, labeller.complete(prompts)))
    return [next(said) if lacks_explanation(e) else Prediction(e.id) for e in examples]


def _whatever_their_length(
    labeller: Predictor, prompts: Sequence[Prompt], said: Sequence[Prediction]
) -> Sequence[Prediction]:
    """Uncalibrated, a long answer is improbable even if the model is sure of each of its tokens.
    So its confidence is then that of its least likely token.
    """
    local = labeller.local
    raw = [
        place
        for place, (prompt, own) in enumerate(zip(prompts, said, strict=True))
        if not own.probabilities and uncalibrated(labeller.traits, [prompt], GREEDY)
    ]
    if local is None or not raw:
        return said

    def target_at(place: int) -> Target:
        example = prompts[place].example
        return Target(get_task(example.task).spoken(example.best_answer), said[place].explanation)

    taught = [dataclasses.replace(prompts[place], target=target_at(place)) for place in raw]
    found = list(said)
    for place, log_probs in zip(raw, local.log_probabilities(taught), strict=True):
        span = local.model.processor.answer_span(target_at(place), len(log_probs))
        weakest = min((log_probs[at] for at in span), default=-math.inf)
        found[place] = dataclasses.replace(said[place], confidence=math.exp(weakest))
    return found


@dataclasses.dataclass(frozen=True)
class Filters:
    min_confidence: float
    judge: Judge | None
    min_judged: float


def reasons_to_drop(rows: Sequence[Row], min_confidence: float) -> dict[str, str]:
    """For the id of each row that fails a filter, the first that it fails."""
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        uses[plain_words(row.said.explanation)][row.said.answer] += 1
    found = {}
    for row in rows:
        said = row.said
        disagrees = bool(row.example.answers) and said.answer not in row.example.answers
        is_unsure = said.confidence is not None and not said.confidence >= min_confidence
        fails = {
            "unlikely": disagrees or is_unsure,
            "empty": not plain_words(said.explanation),
            "cut": said.cut,
            "stock": is_stock(uses[plain_words(said.explanation)], len(rows)),
        }
        if reason := next(filter(fails.get, FILTERS), None):
            found[row.id] = reason
    return found


def saved_in(out: Path, task: str) -> Path:
    """The folder of all that the labeller said, from which a later call filters anew."""
    return out / f".labels-{task}"


def note_finished(saved: Path, filters: Mapping[str, Any]) -> None:
    write_json(saved / _FILTERED_BY, filters)


def set_aside_if_repeated(
    saved: Path, settings: Mapping[str, Any], filters: Mapping[str, Any]
) -> None:
    """For a labeller behind an address, where another model may answer by now.

    Whoever repeats a finished job just as it was wants new labels. With other filters or
    settings, the saved ones are still meant.
    """
    finished = saved / _FILTERED_BY
    if not finished.exists():
        return
    if read_stored_object(finished) != filters or differences(saved, settings):
        finished.unlink()
        return
    places = (Path(f"{saved}.earlier-{number}") for number in itertools.count(1))
    earlier = saved.rename(next(place for place in places if not place.exists()))
    log.info(f"The model may have changed, so it is asked again. {earlier} has what it said.")


def write_labelled(
    dataset: ShardDataset, manifest: Manifest, labeller: str, filters: Filters, out: Path
) -> TaskLabels:
    """Writes the task's new shards, and a list of what was dropped. Returns the counts."""
    saved = saved_in(out, dataset.task)
    rows = read_predictions(saved / PREDICTIONS)
    rows = [row for row in rows if row.said.answer or row.said.confidence is not None]
    said = {row.id: row.said for row in rows}
    if any(each.confidence is None for each in said.values()):
        log.warning(f"{dataset.task}: the labeller gives no confidence, so that filter is skipped.")
    dropped = reasons_to_drop(rows, filters.min_confidence)
    left = [row for row in rows if row.id not in dropped]
    if filters.judge and left:
        with filters.judge.answerer.remembering(saved / ".replies"):
            rated = ratings(filters.judge, left, stream(dataset), RowScores(saved))
        dropped |= {key: "judged" for key, rating in rated.items() if rating < filters.min_judged}

    def labelled() -> Iterator[Example]:
        for example in stream(dataset):
            if example.id in said and example.id not in dropped:
                example = _with_label(example, said[example.id], labeller)
            yield example

    rewrite(dataset.storage, manifest, labelled(), out)
    listed = [
        (dataset.task, key, reason, said[key].answer, said[key].confidence, said[key].explanation)
        for key, reason in dropped.items()
    ]
    header = ["task", "id", "dropped_as", "answer", "confidence", "explanation"]
    write_text(out / f"{dataset.task}-dropped-labels.csv", format_table(header, listed))
    counts = Counter(dropped.values())
    return {
        "rows": len(dataset),
        "without_explanation": len(rows),
        "labelled": len(rows) - len(dropped),
        "dropped": {name: counts[name] for name in FILTERS if filters.judge or name != "judged"},
    }


def _with_label(example: Example, said: Prediction, labeller: str) -> Example:
    """Boxes are unknown if one was lost, or is for words that the explanation lacks."""
    example = dataclasses.replace(example, model_explanation=said.explanation, labelled_by=labeller)
    evidence = said.evidence
    if evidence is None or said.broken_boxes or lacking_phrases(evidence, said.explanation):
        return example
    canvas = example.canvas or (upright_size(example.image) if evidence else None)
    return dataclasses.replace(example, model_evidence=evidence, canvas=canvas)


def has_rows_to_label(dataset: ShardDataset) -> bool:
    return any(map(lacks_explanation, without_images(dataset)))
