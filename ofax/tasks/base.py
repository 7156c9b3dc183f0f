"""What a task decides: how an example is asked, what the model should say, and what it meant."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence

from ofax.errors import OfaxError
from ofax.records import Example, Prediction, Prompt, Target, lacking_phrases
from ofax.replies import ANSWER_FIRST
from ofax.replies.base import Reading
from ofax.tasks.choices import choice_by_letter, label_in
from ofax.tasks.sameness import same_answer

_DISGUISED = re.compile(r"(be)(-*)(cause)", re.IGNORECASE)
_BIN = r"<bin_\d+>"
_CUT_BIN = r"<(?:b(?:i(?:n(?:_\d*)?)?)?)?"
_BOXES = re.compile(
    rf"\s*\((?:\s*{_BIN})+\s*\)"  # A whole box.
    rf"|\s*\((?:\s*{_BIN})*\s*(?:{_CUT_BIN})?\s*$"  # One that the length limit cut off.
    rf"|\s*{_BIN}"  # A stray coordinate.
)


def strip_boxes(text: str) -> str:
    return _BOXES.sub("", text).strip()


class Task:
    """Free-text questions and answers. Subclasses change what differs."""

    name: str
    kind_of_answer = "a short answer"
    published = True
    """Published figures rest on how its texts are tidied and scored, so those rules are fixed."""

    def check(self, example: Example) -> None:
        """Refuses a question that does not fit the task."""
        if example.choices:
            raise OfaxError(f"The task {self.name} takes no choices. Leave them out, or use vcr.")

    def fits(self, example: Example) -> bool:
        """Whether a row that names no task may be meant for this one."""
        return not example.choices

    def text(self, example: Example) -> str:
        """The example's own words in the prompt."""
        return example.question

    def frame(self, text: str) -> str:
        """The whole prompt around those words."""
        return text

    def candidates(self, example: Example) -> Sequence[str]:
        """Every possible answer, or none if the question is open."""
        return example.choices

    def choice(self, example: Example, answer: str) -> str | None:
        """The text of the choice, if `answer` only names it."""
        return None

    def given(self, example: Example, typed: str) -> str:
        """The answer that a person means, who may type a choice's text or a model's word for it."""
        candidates, typed = self.candidates(example), " ".join(typed.split())
        if not candidates or typed in candidates:
            return typed
        for answer in candidates:
            if any(
                same_answer(typed, each, candidates) for each in self.spellings(example, answer)
            ):
                return answer
        raise OfaxError(f"{typed!r} is no answer to this. Give one of: {', '.join(candidates)}.")

    def movable(self, example: Example) -> list[range]:
        """The stretches of its choices that may be shuffled."""
        return [range(len(example.choices))]

    def order_of_choices(self, example: Example, move: Callable[[int, int], int]) -> list[int]:
        """For `reordered`. `move` permutes a stretch, given a place in it and its length."""
        order = list(range(len(example.choices)))
        for stretch in self.movable(example):
            for place, at in enumerate(stretch):
                order[at] = stretch[move(place, len(stretch))]
        return order

    def reordered(self, example: Example, order: Sequence[int]) -> Example:
        """The same question, with its choices in another order."""
        return dataclasses.replace(example, choices=tuple(example.choices[i] for i in order))

    def spoken(self, answer: str) -> str:
        """The words with which a model gives one of the dataset's answers.

        "because" ends an answer, so within one it gets a hyphen: "be-cause".
        """
        return _DISGUISED.sub(r"\1\2-\3", answer)

    def meant(self, words: str) -> str:
        """The reverse of `spoken`."""
        return _DISGUISED.sub(lambda match: match[1] + match[2][1:] + match[3], words)

    def spellings(self, example: Example, answer: str) -> list[str]:
        return [answer, self.spoken(answer), self.choice(example, answer) or answer]

    def credit(self, answer: str, example: Example, told_apart: Collection[str] = ()) -> float:
        """From 0 to 1. A gold answer can normalise to nothing, but saying nothing earns nothing."""
        return example.answers.get(answer, 0.0) if answer else 0.0

    def named_in(self, answer: str, example: Example) -> str:
        """What a model that was not taught means by a label, as in "(B) pink"."""
        if not example.choices and re.fullmatch("[A-Z]", example.best_answer):
            return label_in(answer)  # The question lists the choices itself.
        return choice_by_letter(answer, example.choices)

    def lenient_credit(
        self, answer: str, example: Example, told_apart: Collection[str] = ()
    ) -> float:
        """For a model that was not taught how the answers are spelt."""
        said = self.named_in(answer, example)
        candidates = self.candidates(example)
        earned = [self.credit(each, example, told_apart) for each in (answer, said)]
        for gold, credit in example.answers.items():
            for spelling in self.spellings(example, gold):
                if same_answer(said, spelling, candidates, told_apart, lenient=True):
                    earned.append(credit)
        return max(earned)

    def as_scored(self, explanation: str) -> str:
        """A model's explanation, or a reference, as the metrics see it."""
        return " ".join(strip_boxes(explanation).split())

    def reference(self, explanation: str) -> str:
        """One of the dataset's explanations, as outputs are scored against it."""
        return explanation

    def taught(self, explanation: str) -> str:
        """The same, as a model learns to say it."""
        return self.reference(explanation).rstrip(".")

    def prompt(self, example: Example, target: Target | None = None) -> Prompt:
        return Prompt(
            example,
            self.text(example),
            self.frame,
            self.kind_of_answer,
            target,
            own_instruction=example.instruction or None,
            verbatim=not self.published,
        )

    def target(
        self, example: Example, *, explain: bool = True, turn: int = 0, explanation_turn: int = 0
    ) -> Target | None:
        """The best answer and the first explanation, or with turns the next ones in rotation."""
        if not example.answers:
            return None
        ranked = sorted(example.answers, key=lambda answer: -example.answers[answer])
        reasons = (example.explanations or (example.model_explanation,)) if explain else ("",)
        evidence = example.model_evidence if example.evidence is None else example.evidence
        if explain and evidence:
            fitting = tuple(each for each in reasons if not lacking_phrases(evidence, each))
            reasons = fitting or reasons
        explanation = reasons[explanation_turn % len(reasons)]
        answer = self.spoken(ranked[turn % len(ranked)])
        return Target(answer, self.taught(explanation), points=True, evidence=evidence)

    def parse(
        self, example_id: str, text: str, read: Callable[[str], Reading] = ANSWER_FIRST.read
    ) -> Prediction:
        """What a model meant by its output."""
        answer, reason = read(text)
        return Prediction(example_id, self.meant(answer), strip_boxes(reason), text)
