"""VCR: pick one of four answers about the people and things in a film still."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from ofax.errors import OfaxError
from ofax.records import Example, mentions
from ofax.tasks.base import Task
from ofax.tasks.esnlive import squeeze

CHOICES = 4


def choice_name(index: int) -> str:
    return f"answer{index}"


def _detokenise(text: str) -> str:
    """VCR's texts are lists of tokens. This is how the authors join them, full stops dropped."""
    return squeeze(text.replace(" , ", ", ").replace(" ' ", "'").replace(" .", ""))


def _tokenise(text: str, names: Iterable[str]) -> str:
    """A typed text as VCR would have it: with a space around each run of punctuation."""
    pieces = re.finditer(rf"{mentions(names).pattern}|\w+|[^\w\s]+", text.replace("\u2019", "'"))
    return " ".join(piece[0] for piece in pieces)


class Vcr(Task):
    name = "vcr"
    kind_of_answer = "answer0, answer1, answer2 or answer3"

    def check(self, example: Example) -> None:
        if len(example.choices) != CHOICES:
            raise OfaxError(
                f"A vcr question needs {CHOICES} choices, and this one has {len(example.choices)}."
            )

    def fits(self, example: Example) -> bool:
        return len(example.choices) == CHOICES

    def text(self, example: Example) -> str:
        texts = [example.question, *example.choices]
        if example.typed:
            texts = [_tokenise(text, example.boxes) for text in texts]
        question, *choices = map(_detokenise, texts)
        listed = ". ".join(
            f"{choice_name(index)}: {choice.removesuffix('.')}"
            for index, choice in enumerate(choices)
        )
        return f"{question} {listed}"

    def candidates(self, example: Example) -> Sequence[str]:
        return [choice_name(index) for index in range(len(example.choices))]

    def choice(self, example: Example, answer: str) -> str | None:
        texts = example.choices if example.typed else map(_detokenise, example.choices)
        return dict(zip(self.candidates(example), texts, strict=True)).get(answer)

    def named_in(self, answer: str, example: Example) -> str:
        """A model may copy a choice from the prompt, with its name."""
        copied = re.match(r"(?i)answer ?(\d)\s*:", answer)
        return choice_name(int(copied[1])) if copied else super().named_in(answer, example)

    def reordered(self, example: Example, order: Sequence[int]) -> Example:
        moved = {choice_name(old): choice_name(new) for new, old in enumerate(order)}
        answers = {moved[answer]: credit for answer, credit in example.answers.items()}
        return dataclasses.replace(super().reordered(example, order), answers=answers)

    def reference(self, explanation: str) -> str:
        return _detokenise(explanation)

    def taught(self, explanation: str) -> str:
        return self.reference(explanation)
