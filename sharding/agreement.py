"""Makes a user's rows agree: one spelling for each answer, and one answer to each question."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from ofax.errors import OfaxError, abridge
from ofax.readers.reviewed import OUTDATED_ANSWER, REMOVED, REVIEW_OF
from ofax.readers.rows import OUTDATED_EXPLANATION
from ofax.records import Evidence, Example, lacking_phrases
from ofax.tasks.spelling import TRUTHS, variant_key
from sharding.dividing import most_held_out
from sharding.spool import Held, Spool

Conflicts = Literal["latest", "both"]
_OPEN = "json_extract(body, '$.choices') IS NULL"


def unify_answers(spool: Spool, *, with_earlier: bool) -> dict[str, str]:
    """Variants take the commonest spelling, or the one that the earlier rows have. Returns the
    answers that were respelt, each with its new spelling.
    """

    def commonest_last(table: str) -> list[str]:
        query = f"""
            SELECT answer.key FROM {table}, json_each(body, '$.answers') AS answer WHERE {_OPEN}
            GROUP BY 1 ORDER BY count(*), 1
        """
        return [answer for (answer,) in spool.database.execute(query)]

    answers = commonest_last("rows")
    earlier = commonest_last("earlier") if with_earlier else []
    usual = {variant_key(answer): answer for answer in (*answers, *earlier)}
    known = set(map(variant_key, earlier))
    if known.isdisjoint(TRUTHS):  # A task that says yes and no goes on doing so.
        usual |= {truth: usual[word] for truth, word in TRUTHS.items() if word in known}
    respelt = {answer: new for answer in answers if (new := usual[variant_key(answer)]) != answer}
    for row in spool.each("rows", _OPEN) if respelt else ():
        if respelt.keys() & row.example.answers.keys():
            own = {respelt.get(each, each): n for each, n in row.example.answers.items()}
            spool.update(replace(row, example=replace(row.example, answers=own)))
    return respelt


def agree(examples: Sequence[Example]) -> bool:
    """Whether one answer is right in all that have any."""
    accepted = [{TRUTHS.get(a, a) for a in each.answers} for each in examples if each.answers]
    return not accepted or bool(set.intersection(*accepted))


def conflicts(spool: Spool) -> Iterator[list[Held]]:
    """Groups of rows that ask the same, and have different answers."""
    for group in spool.asking_the_same("sha256"):
        answered = [row for row in group if row.example.answers]
        if not agree([row.example for row in answered]):
            yield answered


def first_two(group: Sequence[Held]) -> list[Held]:
    first = group[0]
    return [first, next(row for row in group if row.example.answers != first.example.answers)]


def refuse(groups: Sequence[Sequence[Held]]) -> OfaxError:
    pairs = [
        " and ".join(f"{row.origin} ({row.example.best_answer:.40})" for row in first_two(group))
        for group in groups
    ]
    return OfaxError(
        f"{sum(map(len, groups)):,} rows ask the same as another row, and have another answer:"
        f"{abridge(pairs)}\nCorrect them. Or give --conflicts latest to keep the last of each, or "
        "--conflicts both to keep all."
    )


def keep_latest(spool: Spool, group: Sequence[Held]) -> int:
    """A train row never corrects a held-out one. Returns how many rows went."""
    latest = ([row for row in group if row.split != "train"] or group)[-1]
    others = (row for row in group if row is not latest)
    outdated = [
        row
        for row in others
        if row.example.id == latest.example.id or not agree([row.example, latest.example])
    ]
    example = corrected(latest.example, [row.example for row in outdated])
    split = most_held_out(row.split for row in (latest, *outdated))
    spool.remove("rows", outdated)
    spool.update(replace(latest, example=example, split=split))
    return len(outdated)


def corrected(new: Example, old: Sequence[Example]) -> Example:
    """`new`, without the reasons that argued for another answer. If it gives none, it takes those
    of the old rows that have its answer.
    """
    outdated: list[str] = []
    still_right = []
    for example in old:
        if agree([example, new]):
            outdated += example.columns.get(OUTDATED_EXPLANATION) or ()
            still_right.append(example)
        else:
            outdated += example.explanations
    is_reviewed = REVIEW_OF in new.columns and bool(old)
    if is_reviewed:
        still_right = [_without(example, new.columns.get(REMOVED) or ()) for example in still_right]
        outdated = [text for text in outdated if text not in new.explanations]  # It was seen.
    valid = [text for example in still_right for text in example.explanations]
    outdated = [text for text in dict.fromkeys(outdated) if text not in valid]
    explanations = [text for text in new.explanations if text not in outdated] or valid
    columns = {name: cell for example in old for name, cell in example.columns.items()}
    columns.pop(OUTDATED_EXPLANATION, None)
    filled = {name: cell for name, cell in new.columns.items() if cell not in (None, "")}
    columns = {**new.columns, **columns, **filled}
    if outdated:
        columns[OUTDATED_EXPLANATION] = outdated
    new = replace(new, explanations=tuple(dict.fromkeys(explanations)), columns=columns)
    if is_reviewed:
        new = _as_reviewed(new, old[0])
    new = _with_fitting_boxes(new, still_right, outdated)
    if still_right and not (explanations or new.model_explanation):
        labelled = still_right[0]
        return replace(
            new,
            model_explanation=labelled.model_explanation,
            model_evidence=labelled.model_evidence,
            labelled_by=labelled.labelled_by,
            canvas=new.canvas or labelled.canvas,
        )
    return new


def _without(example: Example, fields: Collection[str]) -> Example:
    if "explanation" in fields:
        example = replace(example, explanations=(), model_explanation="", labelled_by="")
    return replace(example, evidence=None, model_evidence=None) if fields else example


def _as_reviewed(new: Example, old: Example) -> Example:
    """It keeps its picture's name, and notes the label that it first had."""
    columns = dict(new.columns)
    first = columns.pop(OUTDATED_ANSWER, old.best_answer)
    if first and not agree([replace(old, answers={first: 1.0}), new]):
        columns[OUTDATED_ANSWER] = first
    new = replace(new, file=old.file or new.file, columns=columns)
    if not (new.explanations and new.model_explanation):
        return new
    # A reason that a person wrote earlier wins over one that was only accepted.
    evidence = new.evidence if _fit(new.evidence or {}, new.explanations) else None
    return replace(
        new, model_explanation="", labelled_by="", model_evidence=None, evidence=evidence
    )


def _with_fitting_boxes(
    new: Example, still_right: Sequence[Example], outdated: Sequence[str]
) -> Example:
    """Boxes go with their reason. Unknown ones are those of an old row, if they fit the new one."""
    if new.evidence is not None:
        own = new.explanations or tuple(filter(None, [new.model_explanation]))
        is_outdated = _fit(new.evidence, outdated) and not _fit(new.evidence, own)
        return replace(new, evidence=None) if is_outdated else new
    for old in still_right:
        if old.evidence is not None and _fit(old.evidence, new.explanations):
            return replace(new, evidence=old.evidence, canvas=old.canvas)
    return new


def _fit(evidence: Evidence, reasons: Sequence[str]) -> bool:
    return any(not lacking_phrases(evidence, reason) for reason in reasons)
