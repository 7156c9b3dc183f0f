"""How doubtful each label is, to a model that has not seen it.

This is the ranking of confident learning (Northcutt et al. 2021), by the normalised margin.
"""

from collections.abc import Sequence
from dataclasses import replace

from ofax.audits.covering import answer_probabilities
from ofax.audits.doubts import Doubt, is_disputed
from ofax.evaluation.guessing import plain_question, question_of
from ofax.predict import Predictor
from ofax.records import Example, Prediction
from ofax.results import Guess
from ofax.tasks import get_task


def doubts_about(predictor: Predictor, examples: Sequence[Example], split: str) -> list[Doubt]:
    said = predictor.predict(examples)
    shares = [dict(each.probabilities or {}) for each in said]
    unranked = [
        (row, answer)
        for row, example in enumerate(examples)
        for answer in dict.fromkeys(
            [example.best_answer, "" if said[row].cut else said[row].answer]
        )
        if answer and answer not in shares[row]
    ]
    if unranked:
        asked = [examples[row] for row, _ in unranked]
        found = answer_probabilities(predictor, asked, [answer for _, answer in unranked])
        for (row, answer), probability in zip(unranked, found, strict=True):
            shares[row][answer] = probability
    return [_doubt(*row, split) for row in zip(examples, said, shares, strict=True)]


def _doubt(example: Example, said: Prediction, shares: dict[str, float], split: str) -> Doubt:
    task = get_task(example.task)
    accepted = {answer for answer in shares if task.credit(answer, example)}
    own = sum(shares[answer] for answer in accepted)
    rival = max((shares[answer] for answer in shares.keys() - accepted), default=0)
    likelier = example.best_answer if said.answer in accepted else said.answer
    return {
        "id": example.id,
        "split": split,
        "file": example.file,
        "question": task.reference(example.question),
        "answer": example.best_answer,
        "probability": own,
        "likelier": likelier,
        "likelier_probability": shares.get(likelier, 0.0),
        "margin": own - rival,
        "too_weak": True,  # Until all folds have shown otherwise.
    }


def weighed(doubt: Doubt, example: Example, guess: Guess | None) -> Doubt:
    """A fixed question has its own lead over guessing. Any other has the whole task's."""
    leads = guess.get("questions", ()) if guess else ()
    own = (lead for lead in leads if plain_question(lead["question"]) == question_of(example))
    lead = next(own, guess)
    return {**doubt, "too_weak": not (lead and lead["ahead"])}


def rank(doubt: Doubt) -> tuple[float, float]:
    """A model that only guesses is often sure and wrong, and its rows would bury the true finds.
    They go between the disputed labels and the confirmed ones.
    """
    return 0 if doubt["too_weak"] else doubt["margin"], doubt["margin"]


def with_reasons(
    predictor: Predictor, examples: Sequence[Example], doubts: Sequence[Doubt]
) -> list[Doubt]:
    """A model explains each likelier answer, so that a reviewer need not start from nothing."""
    prompts = [
        replace(predictor.prompter.stored_prompt(example), given_answer=doubt["likelier"])
        for example, doubt in zip(examples, doubts, strict=True)
    ]
    explained = []
    for doubt, said in zip(doubts, predictor.complete(prompts), strict=True):
        explained.append(doubt.copy())
        if said.cut:
            continue
        explained[-1]["explanation"] = said.explanation
        if said.evidence is not None:
            explained[-1]["evidence"] = dict(said.evidence)
    return explained


def conclusion(doubts: Sequence[Doubt], guess: Guess | None) -> str:
    if guess is None or all(doubt["too_weak"] for doubt in doubts):
        return (
            "The model is too weak to tell which labels are wrong: on rows that it had not seen, "
            "it is not shown to beat guessing. So this order means little. Start from a stronger "
            "model, or add rows."
        )
    disputed = sum(map(is_disputed, doubts))
    sentences = [
        f"Models that had not seen them dispute {disputed:,} of {len(doubts):,} labels.",
        f"They agree with {guess['accuracy'] + guess['lead']:.1f}%, and guessing agrees with "
        f"{guess['accuracy']:.1f}%.",
    ]
    for own in guess.get("questions", ()):
        if not own["ahead"]:
            sentences.append(f'They are too weak to tell for "{own["question"]:.80}".')
    return " ".join(sentences)
