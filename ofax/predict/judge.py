"""A model looks at the picture, and says from 0 to 100 how far an explanation is true of it and
supports the answer. docs/results.md says how far that follows people.
"""

import re
from collections.abc import Sequence

from ofax.errors import OfaxError
from ofax.models.batch import Batch
from ofax.models.options import Loading
from ofax.predict import Predictor
from ofax.predict.chat_client import THINKING_TOKENS
from ofax.predict.chat_reply import Reply
from ofax.predict.local import LocalModel
from ofax.predict.remote import RemoteModel
from ofax.records import Example, Prediction, Prompt, Target
from ofax.tasks import rules_of

_CLAIM = "Question: {question} Answer: {answer}, because {explanation}."
_YES_OR_NO = "Is this reason true of the picture, and does it support the answer? Answer yes or no."
_A_NUMBER = (
    "How far is this reason true of the picture, and does it support the answer? Reply with one "
    "number alone, from 0 (not at all) to 100 (fully)."
)
_RATING = re.compile(r"[*\s]*(100|\d\d?)(?:%|/100)?[*.]*(?:$|\n)")
"""Not "8/10" or "0.85", which are on other scales."""
_RATING_TOKENS = 16


def _rating_in(reply: Reply) -> re.Match[str] | None:
    return _RATING.match(reply.spoken)


class Judge:
    """A local model's figure is its odds of "Yes" against "No", as a percentage. A server need not
    give probabilities, so a model behind one is asked for the number.
    """

    def __init__(self, model: str | Loading) -> None:
        self.name = model if isinstance(model, str) else model.model
        self.answerer = Predictor.load(model, with_digest=True).answerer
        if not self.answerer.traits.reply_format.answer_leads:
            raise OfaxError(f"{self.name} gives a reason first, so it cannot judge. Use its base.")

    def __call__(self, said: Sequence[tuple[Example, Prediction]]) -> list[float | None]:
        """None for a row without a picture. No explanation at all gets 0."""
        found: list[float | None] = [0.0 if example.image else None for example, _ in said]
        places = [n for n, (e, p) in enumerate(said) if e.image and p.explanation.strip()]
        prompts = [self.prompt(*said[place]) for place in places]
        if isinstance(self.answerer, LocalModel):
            ratings = self._from_odds(self.answerer, prompts)
        else:
            assert isinstance(self.answerer, RemoteModel)
            ratings = self._stated(self.answerer, prompts)
        for place, rating in zip(places, ratings, strict=True):
            found[place] = rating
        return found

    def prompt(self, example: Example, said: Prediction) -> Prompt:
        task = rules_of(example.task)
        is_possible = said.answer in task.candidates(example)
        spoken = task.spoken(said.answer) if is_possible else said.answer
        claim = _CLAIM.format(
            question=task.frame(example.question).strip(),
            answer=task.choice(example, said.answer) or spoken,
            explanation=said.explanation,
        )
        text = f"{claim} {_YES_OR_NO if isinstance(self.answerer, LocalModel) else _A_NUMBER}"
        asked = Example(example.id, example.task, text, example.pictures, context=example.context)
        return Prompt(asked, text, str, "", Target("Yes", ""), own_instruction="")

    def _from_odds(self, local: LocalModel, prompts: Sequence[Prompt]) -> list[float]:
        yes, no = (local.model.processor.reply_ids(word)[0] for word in ("Yes", "No"))
        if yes == no:
            raise OfaxError(f"{self.name} starts Yes and No with one token. Give another --judge.")

        def rate(batch: Batch) -> list[float]:
            replies = local.model(batch).float().split(list(batch.lengths))
            return [100 * float((reply[0, yes] - reply[0, no]).sigmoid()) for reply in replies]

        return local.in_batches(rate, prompts)

    def _stated(self, remote: RemoteModel, prompts: Sequence[Prompt]) -> list[float]:
        def rate(prompt: Prompt) -> float:
            fields = {"max_tokens": _RATING_TOKENS, "temperature": 0}
            pictures = remote.pictures(prompt.example)
            reply = remote.client.chat(remote.question(prompt), pictures, fields, _rating_in)
            rating = _rating_in(reply)
            if reply.cut and reply.thought and not rating:
                raise OfaxError(
                    f"{self.name} was still thinking at its limit of {THINKING_TOKENS:,} tokens. "
                    f"Have it think less, as with --judge '{self.name}?reasoning_effort=low'."
                )
            if not rating:
                raise OfaxError(
                    f"{self.name} replied {reply.text!r:.100}, which is no number from 0 to 100. "
                    "Give another --judge."
                )
            return float(rating[1])

        return remote.side_by_side(rate, prompts, remote.batch_size)
