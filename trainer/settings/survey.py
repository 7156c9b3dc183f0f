"""What a run's model and data are like, as far as its settings depend on that.

Each fact is found only if it is asked for, so a resumed run reads nothing.
"""

import functools
import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import training_records, training_texts
from ofax.common.hub import SETUP_FILES, has_config, hub_folder
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.models.base import Processor
from ofax.models.lessons import Lesson, learnt_from
from ofax.models.loading import is_hub_id, local_folder, names_ofa
from ofax.models.ofa.config import SIZES
from ofax.models.store import CONFIG, backbone_of, is_pretrained, model_notes
from ofax.records import Example, Target
from ofax.replies.boxes import MARK
from ofax.tasks import get_task, task_names
from ofax.tasks.choices import choices_named
from sharding.remembered import stored_choices
from trainer.settings.config import TrainConfig

_MOST_RANKED = 100
_TOKENISED = 32


@dataclass(frozen=True)
class Start:
    """The model that a run starts from."""

    is_ofa: bool
    pretrained: bool
    width: int | None = None
    explains: tuple[str, ...] = ()
    """The tasks in which ofax has taught it to give reasons."""


def start_of(config: TrainConfig) -> Start:
    """It loads no weights. A model that cannot be found is left for its loader to refuse."""
    name = config.model
    if name in SIZES:
        return Start(True, config.pretrained, SIZES[name].width)
    with suppress(OfaxError), local_folder(name) as folder:
        if folder or is_hub_id(name):
            return _in_folder(folder or hub_folder(name, SETUP_FILES, has_config))
    return Start(names_ofa(name), pretrained=True)


def _in_folder(folder: Path) -> Start:
    is_ours = backbone_of(folder) is not None
    described = read_stored_object(folder / CONFIG)
    text = described.get("text_config") or described
    return Start(
        is_ofa=names_ofa(str(folder.resolve())),
        pretrained=not is_ours or is_pretrained(folder),
        width=text.get("hidden_size") or text.get("width"),
        explains=_explained_tasks(model_notes(folder)) if is_ours else (),
    )


def _explained_tasks(notes: Mapping[str, Any]) -> tuple[str, ...]:
    validated = (notes.get("validation") or {}).get("tasks", {})
    bare = [
        task for task, found in validated.items() if found.get("unexplained") == found["examples"]
    ]
    bare += notes.get("bare_tasks", ())
    trained = task_names(notes["task"]) if notes.get("task") else ()
    return tuple(task for task in trained if task not in bare)


@dataclass(frozen=True)
class Survey:
    config: TrainConfig
    train: Mapping[str, ShardDataset]
    val_rows: int

    @property
    def rows(self) -> int:
        return sum(map(len, self.train.values()))

    @functools.cached_property
    def start(self) -> Start:
        return start_of(self.config)

    def _examples(self, task: str) -> Iterable[Example]:
        return training_texts(self.train[task]) or ()

    def rows_to_a_picture(self) -> int:
        """In the task that has the most, rounded."""
        with_pictures = (rows for rows in self.train.values() if rows.manifest.inputs.most_pictures)
        return max(
            (round(rows.split.examples / max(rows.split.images, 1)) for rows in with_pictures),
            default=1,
        )

    def can_rank(self) -> bool:
        """Whether the user's own tasks have choices, and each answer is one of them."""
        own = (task for task in self.train if not get_task(task).published)
        with_choices = (row for task in own for row in self._examples(task) if row.choices)
        return set(map(_is_rankable, with_choices)) == {True}

    def bare_tasks(self) -> tuple[str, ...]:
        """Those in which neither a row nor the start model has a reason to give."""

        def is_explained(task: str) -> bool:
            reasons = (row.explanations or row.model_explanation for row in self._examples(task))
            return self.config.explanations and (task in self.start.explains or any(reasons))

        return tuple(task for task in self.train if not is_explained(task))

    def pointing_tasks(self, earlier: Collection[str]) -> tuple[str, ...]:
        """Those with boxes to learn from, and those in which the start model has learnt them."""

        def has_boxes(task: str) -> bool:
            shown = (row.evidence or row.model_evidence for row in self._examples(task))
            return self.train[task].manifest.has_evidence and any(shown)

        taught = filter(has_boxes, self.train) if self.config.explanations else ()
        return tuple(dict.fromkeys([*earlier, *taught]))

    def pictures_to_point_in(self) -> int:
        records = (training_records(self.train[task]) for task in self.pointing_tasks(()))
        return sum(
            any(row.evidence or row.model_evidence for row in record)
            for record in itertools.chain.from_iterable(records)
        )

    def lessons(self, earlier: Mapping[str, Lesson]) -> dict[str, Lesson]:
        """Of the user's own tasks. It still knows the questions of its `earlier` lessons."""
        found = {}
        for task, dataset in self.train.items():
            if not get_task(task).published:
                lesson = earlier.get(task, Lesson()).replace(inputs=dataset.manifest.inputs)
                if columns := stored_choices(dataset.storage, task):
                    lesson = lesson.replace(**columns._asdict())
                found[task] = learnt_from(_with_pictures_named(dataset), lesson)
        return found

    def longest_reply(self, processor: Processor) -> int:
        """In tokens, with any of a row's choices for its answer."""

        def reply(example: Example) -> str:
            answer = max([*example.answers, *example.choices], key=len, default="")
            reason = max([*example.explanations, example.model_explanation], key=len)
            evidence = example.evidence or example.model_evidence
            target = Target(answer, reason, points=True, evidence=evidence)
            boxes = processor.box_text(example, target, example.canvas or (1, 1))
            return processor.reply_format.write(target) + (boxes and f"{MARK} {boxes}")

        replies = (reply(row) for task in self.train for row in self._examples(task))
        longest = heapq.nlargest(_TOKENISED, replies, key=lambda text: len(text.encode()))
        return max(len(processor.reply_ids(text)) for text in longest) + 1


def _with_pictures_named(dataset: ShardDataset) -> Iterator[Example]:
    """A picture that came as bytes has no name, and is known by its record."""
    has_pictures = dataset.manifest.inputs.most_pictures > 0
    for number, record in enumerate(training_records(dataset)):
        for example in record:
            yield replace(example, file=example.file or str(number)) if has_pictures else example


def _is_rankable(example: Example) -> bool:
    others = (answer for answer in example.answers if answer not in example.choices)
    names_several = any(len(choices_named(answer, example.choices)) > 1 for answer in others)
    return not names_several and len(example.choices) <= _MOST_RANKED
