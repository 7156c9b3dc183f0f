"""Which spellings of a user's answer are one answer."""

import re
import unicodedata

INVISIBLE = re.compile("[\0-\x08\x0e-\x1b\x7f\u2060]")
"""Characters that some tokenizers cannot spell, or that a processor adds and removes."""
TRUTHS = {"true": "yes", "false": "no"}
_LETTERS = re.compile(r"(?P<number>\d\s?)?(?P<letters>[^\W\d_]+)(?P<numbered>\d)?")
_QUANTITY = re.compile(r"(\d ?[^\W\d_]{1,3}\b)")
_SHORT_WORDS = ("no", "ok")


def visible(text: str) -> str:
    """One spelling for texts that a model cannot be taught to tell apart."""
    return unicodedata.normalize("NFC", " ".join(INVISIBLE.sub("", text).split()))


def as_any_program_writes(answer: str) -> str:
    """One cell is TRUE, True or true, and 2 or 2.0, depending on the program that saved it."""
    if answer.lower() in TRUTHS:
        return answer.lower()
    return answer.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", answer) else answer


def variant_key(answer: str) -> str:
    """The same for Yes, YES and yes. A symbol's case is part of it: 5 MW and 5 mW, CO and Co."""
    is_phrase = " " in answer

    def lowered(match: re.Match[str]) -> str:
        letters = match["letters"]
        if match["numbered"]:  # As in BRCA1 and Brca1.
            is_word = False
        elif match["number"]:
            is_word = len(letters) > 3
        elif len(letters) > 2 or letters.lower() in _SHORT_WORDS:
            is_word = True
        else:  # As in "A cat" and "In front".
            is_word = is_phrase and match.start() == 0 and letters.istitle()
        has_usual_case = letters.istitle() or letters.isupper()
        return match[0].lower() if is_word and has_usual_case else match[0]

    return _LETTERS.sub(lowered, answer)


def question_key(question: str) -> str:
    """The same however a question is capitalised, spaced or ended. "5 MW" is still not "5 mW"."""
    pieces = _QUANTITY.split(visible(question).rstrip("?.!\uff1f\u3002 "))
    return "".join(piece if place % 2 else piece.casefold() for place, piece in enumerate(pieces))
