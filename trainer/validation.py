"""Each task's loss, accuracy and BERTScore on a fixed sample of its val split, and the score that
picks the best model: the mean over tasks of accuracy x BERTScore. Where rows have evidence, the
mean of BERTScore and pointing takes BERTScore's place.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from datasets_wds.dataset import ShardDataset
from datasets_wds.sampler import shuffled
from datasets_wds.stream import training_texts
from ofax.common.console import log, progress, table
from ofax.common.hardware import release_memory
from ofax.common.threads import ordered_map
from ofax.evaluation.answers import ACCURACIES
from ofax.evaluation.guessing import Guesser
from ofax.evaluation.metrics.base import Unavailable
from ofax.evaluation.metrics.bertscore import BertScore
from ofax.evaluation.reporting.notes import describe_flattering, describe_gap
from ofax.evaluation.rows import Row, by_task, flattering, make_row, templates
from ofax.evaluation.statistics.floor import against_a_fixed_box
from ofax.evaluation.statistics.lead import against_guessing
from ofax.models.answering import answer_batch
from ofax.models.batch import Batch
from ofax.models.batching import GPU_BATCH_SIZE
from ofax.models.calibration import FEWEST_ROWS, RANKED, fit_open, fit_temperature
from ofax.predict.local import LocalModel
from ofax.records import Example, Prediction, Prompt
from ofax.results import BoxScores
from ofax.tasks import get_task
from trainer.distributed.ranks import Ranks
from trainer.engine import Engine
from trainer.objectives.likelihood import token_losses
from trainer.run.folder import finite
from trainer.run.result import validation_table
from trainer.settings.config import TrainConfig

_READERS = 8


def sample(size: int, rows: int | None) -> list[int]:
    """The places of the rows to validate on. They depend on no seed, so runs can be compared."""
    if not rows or rows >= size:
        return list(range(size))
    return sorted(shuffled(index, size, "validation") for index in range(rows))


class Validator:
    def __init__(
        self, datasets: Mapping[str, ShardDataset], config: TrainConfig, ranks: Ranks
    ) -> None:
        self.datasets, self.config, self.ranks = datasets, config, ranks
        self._places = {task: sample(len(d), config.val_rows) for task, d in datasets.items()}
        self._guessers: dict[str, Guesser] = {}
        self._bertscore: BertScore | None = None
        if ranks.first and config.explanations:
            try:
                self._bertscore = BertScore(ranks.device, config.bertscore_model)
            except Unavailable as reason:
                log.warning(f"{reason} The best model is chosen by accuracy alone.")
        self.criterion = "accuracy x BERTScore" if self._bertscore else "accuracy"
        if self._bertscore and config.bertscore_model:
            self.criterion += f" from {config.bertscore_model}"
        if config.explanations and any(each.manifest.has_evidence for each in datasets.values()):
            self.criterion += " and pointing" if self._bertscore else " x pointing"
        if decoding := config.decoding.describe():
            self.criterion += f", with {decoding}"

    def __call__(
        self, engine: Engine, stopping: Callable[[], int], looks: int = 1
    ) -> dict[str, Any] | None:
        """Ranks take a share each, and meet only at the end. All get the same result,
        which is None if the job was asked to stop meanwhile.
        """
        total = sum(map(len, self._places.values())) // self.ranks.count
        with engine.whole_model() as model, progress("validating", total, leave=False) as bar:
            local = LocalModel(model, engine.precision, self.ranks.device)
            mine = {task: self._generate(local, task, bar, stopping) for task in self.datasets}
        release_memory()  # Generating fills torch's cache, and NCCL allocates outside it.
        if self.ranks.max(stopping()):
            return None
        parts = self.ranks.gather(mine)
        return self.ranks.on_first(lambda: self._summarise(parts, looks))

    def of_model(self, local: LocalModel, looks: int) -> dict[str, Any]:
        """Outside a run, in one process."""
        with progress("validating", sum(map(len, self._places.values())), leave=False) as bar:
            parts = {task: self._generate(local, task, bar, lambda: 0) for task in self.datasets}
        return self._summarise([parts], looks)

    def _generate(
        self, local: LocalModel, name: str, bar: Any, stopping: Callable[[], int]
    ) -> tuple[list[Row], float, int]:
        dataset, task, config = self.datasets[name], get_task(name), self.config
        rows: list[Row] = []
        loss, tokens = 0.0, 0

        def answers_and_losses(batch: Batch) -> list[tuple[Prediction, list[float]]]:
            """In one pass, so that the two share the encoder's work."""
            losses = token_losses(local.model(batch), batch.targets, config.label_smoothing).cpu()
            said = answer_batch(local.model, batch, config.decoding)
            taught = torch.ones_like(losses) if batch.weights is None else batch.weights.cpu()
            rows = zip(*(each.split(list(batch.lengths)) for each in (losses, taught)), strict=True)
            return list(zip(said, (own[counts > 0].tolist() for own, counts in rows), strict=True))

        def prompt_of(example: Example) -> Prompt:
            target = task.target(example, explain=config.explanations)
            explains = name in config.kept_explaining(local.traits)
            return task.prompt(
                example, target and target.weighted(config.answer_weight, explains=explains)
            )

        places, ranks = self._places[name], self.ranks
        share = -(-len(places) // ranks.count)
        mine = places[ranks.rank * share :][:share]
        fetched = ordered_map(dataset.__getitem__, mine, _READERS, ahead=GPU_BATCH_SIZE)
        while examples := list(itertools.islice(fetched, GPU_BATCH_SIZE)):
            if stopping():
                break
            prompts = list(map(prompt_of, examples))
            results = local.in_batches(answers_and_losses, prompts, decoding=config.decoding)
            for example, (prediction, losses) in zip(examples, results, strict=True):
                rows.append(make_row(example, prediction))
                loss += math.fsum(losses)
                tokens += len(losses)
            bar.update(len(examples))
        return rows, loss, tokens

    def _explanation_score(self, task: str, rows: list[Row]) -> float | None:
        rows = [row for row in rows if row.references]
        if not (self._bertscore and rows):
            return None
        references = [row.references for row in rows]
        try:
            if not get_task(task).published:
                self._bertscore.require_reading(itertools.chain.from_iterable(references))
        except Unavailable as reason:
            log.warning(f"{task} is judged by its accuracy alone: {reason}")
            return None
        said = [get_task(task).as_scored(row.said.explanation) for row in rows]
        return 100 * fmean(self._bertscore(said, references))

    def _summarise(
        self, parts: list[dict[str, tuple[list[Row], float, int]]], looks: int
    ) -> dict[str, Any]:
        tasks: dict[str, Any] = {}
        every_row: list[Row] = []
        for task in self.datasets:
            shares, losses, tokens = zip(*(part[task] for part in parts), strict=True)
            rows = by_task([row for share in shares for row in share])[task]
            every_row += rows
            accuracy = 100 * fmean(row.credit for row in rows)
            bertscore = self._explanation_score(task, rows)
            guessed = self._with_guesses(task, rows)
            boxes = against_a_fixed_box(guessed) if self.config.explanations else None
            tasks[task] = {
                "examples": len(rows),
                "loss": finite(sum(losses) / sum(tokens)) if sum(tokens) else None,
                "accuracy": accuracy,
                "lenient_accuracy": 100 * fmean(map(ACCURACIES["lenient"], rows)),
                "bertscore": bertscore,
                "guess": against_guessing([guessed], ACCURACIES["soft"], looks),
                **_box_figures(boxes),
                **flattering(rows),
                **templates(rows),
                "cut": sum(row.said.cut for row in rows),
                "unexplained": sum(not row.said.explanation.strip() for row in rows),
                "score": _score(accuracy, bertscore, boxes["pointing"]["value"] if boxes else None),
            }
            if len(rows) < len(self.datasets[task]):
                tasks[task]["sampled_from"] = len(self.datasets[task])
        means = {}
        for name in ("score", "loss", "accuracy"):
            values = [result[name] for result in tasks.values()]
            means[name] = None if None in values else fmean(values)
        fitted = _temperatures(every_row)
        return {
            **means,
            "criterion": self.criterion,
            "looks": looks,
            "tasks": tasks,
            "temperatures": fitted,
        }

    def _with_guesses(self, task: str, rows: list[Row]) -> list[Row]:
        if task not in self._guessers:
            self._guessers[task] = Guesser(training_texts(self.datasets[task]) or (), rows)
        return list(map(self._guessers[task], rows))


def _box_figures(boxes: BoxScores | None) -> dict[str, Any]:
    if not boxes:
        return {}
    values = {"pointing": boxes["pointing"]["value"], "boxes_found": boxes["boxes_found"]["value"]}
    return {**values, "boxes": boxes}


def _score(accuracy: float, bertscore: float | None, pointing: float | None) -> float:
    """Boxes that are not learnt must not bring it to zero, and so hide the accuracy."""
    words = 100 if bertscore is None else bertscore
    if pointing is not None:
        return accuracy * fmean([words, pointing]) / 100
    return accuracy if bertscore is None else accuracy * words / 100


def _temperatures(rows: Sequence[Row]) -> dict[str, float]:
    """For each kind of answer of which validation saw enough."""
    open_answers: list[tuple[float, bool]] = []
    ranked: list[tuple[list[float], bool]] = []
    for row in rows:
        if row.said.confidence is None or not math.isfinite(row.said.confidence):
            continue
        shares = sorted((row.said.probabilities or {}).values(), reverse=True)
        if not shares:
            open_answers.append((row.said.confidence, row.credit > 0))
        elif len(shares) > 1:
            ranked.append((shares, row.credit > 0))
    fitted: dict[str, float] = {}
    if len(open_answers) >= FEWEST_ROWS:
        fitted |= fit_open(*zip(*open_answers, strict=True))
    if len(ranked) >= FEWEST_ROWS:
        fitted[RANKED] = fit_temperature(*zip(*ranked, strict=True))
    return fitted


def describe(result: Mapping[str, Any], best: bool) -> str:
    figures = validation_table(result)
    verdict = ", the best so far" if best and result["score"] > 0 else ""
    heading = f"Step {result['step']:,}: {result['criterion']} = {result['score']:.1f}{verdict}"
    heading += describe_flattering(result["tasks"])
    lines = [heading, table(["val", *figures.header[1:]], figures.rows)]
    for task, found in result["tasks"].items():
        if gap := describe_gap(found["accuracy"], found["lenient_accuracy"]):
            lines.append(f"{task} scores {gap}.")
        if found["cut"]:
            lines.append(f"{task}: {found['cut']:,} output(s) were cut off by --max-new-tokens.")
    return "\n".join(lines)


def common_measure(results: Sequence[Mapping[str, Any]]) -> str:
    """The score, unless a resume on a machine without BERTScore has changed what that means."""
    return "score" if len({result["criterion"] for result in results}) == 1 else "accuracy"


def is_better(result: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """By score, and between equal scores by loss."""
    measure = common_measure([result, other])
    merits = [(r[measure], -math.inf if r["loss"] is None else -r["loss"]) for r in (result, other)]
    return merits[0] > merits[1]
