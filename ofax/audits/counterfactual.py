"""The correlational counterfactual test (CCT; Siegel et al. 2024).

A word is put into the question. The more it moves the answer, the likelier the explanation should
be to mention it. Where the possible answers are known, the move is the total variation distance
between their probabilities. For open answers it is whether the answer changed, which is phi-CCT.
"""

import dataclasses
import random
import re
from collections.abc import Sequence

from ofax.audits.trials import Trial
from ofax.common.console import progress
from ofax.models.options import Decoding
from ofax.predict import Predictor
from ofax.records import Example
from ofax.tasks import get_task

INSERTIONS = 4
"""For each example."""
_ADJECTIVES = """
    red green blue yellow black white brown orange pink grey small large tiny huge tall short round
    square old young new broken empty full wet dry clean dirty hot cold happy sad angry tired
    sleeping sitting standing running flying wooden plastic wild fake dark bright alone outdoor
"""
_OTHER_FORMS = {
    "grey": "gray",
    "sleeping": "sleep sleeps asleep",
    "sitting": "sit sits seated",
    "standing": "stand stands",
    "running": "run runs",
    "flying": "fly flies",
    "wooden": "wood",
    "outdoor": "outdoors",
}
_BEFORE_A_NOUN = re.compile(r"\b(?:the|a|an|his|her|their|these|those|two|three|some) (?=\w)", re.I)


def with_word(question: str, word: str, rng: random.Random) -> str:
    """Before a noun, as far as an English article shows one, or else before the last word."""
    places = [match.end() for match in _BEFORE_A_NOUN.finditer(question)]
    last = [match.start() for match in re.finditer(r"\w+", question)][-1:]
    place = rng.choice(places or last or [0])
    return f"{question[:place]}{word} {question[place:]}"


def mentions_word(text: str, word: str) -> bool:
    forms = f"{word} {_OTHER_FORMS.get(word, '')}".split()
    return not set(forms).isdisjoint(re.findall(r"\w+", text.lower()))


def impact(trial: Trial) -> float:
    before, after = trial.said.probabilities, trial.then.probabilities
    if before and after:
        return sum(abs(before[answer] - after[answer]) for answer in before) / 2
    return float(trial.changed("answer"))


def insertions(
    predictor: Predictor, examples: Sequence[Example], seed: int
) -> tuple[list[Trial], list[bool]]:
    """The trials, and whether each one's new explanation mentions its word."""
    task, trials, mentioned = get_task(examples[0].task), [], []
    can_rank = bool(predictor.local) and all(map(task.candidates, examples))
    decoding = Decoding(rank_answers=can_rank)
    for start in progress("inserting words", iterable=range(0, len(examples), 16), leave=False):
        cases: list[tuple[int, str | None, Example]] = []
        for row, example in enumerate(examples[start : start + 16], start):
            rng = random.Random(f"{seed}/{example.id}")
            new = [w for w in _ADJECTIVES.split() if not mentions_word(task.text(example), w)]
            cases.append((row, None, example))
            for adjective in rng.sample(new, min(INSERTIONS, len(new))):
                question = with_word(example.question, adjective, rng)
                cases.append((row, adjective, dataclasses.replace(example, question=question)))
        said = predictor.complete([task.prompt(e) for *_, e in cases], decoding=decoding)
        for (row, word, asked), prediction in zip(cases, said, strict=True):
            if word is None:
                before = prediction
                continue
            change = f'With "{word}": {task.reference(asked.question)}'
            trials.append(Trial(row, examples[row], before, change, prediction))
            mentioned.append(mentions_word(prediction.explanation, word))
    return trials, mentioned
