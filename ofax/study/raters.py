"""How each rater worked, and leaving some out."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ofax.common.console import figure, log
from ofax.common.csv_files import field_key, from_cell
from ofax.common.text import read_lines
from ofax.errors import OfaxError, abridge
from ofax.evaluation.reporting.formats import Table
from ofax.study.protocol import SIDES, VERDICTS, Rating, Ratings

AGREEMENT = (
    "A rater's agreement is how often their verdict is on the same side, yes or no, as another "
    "rater's kept verdict on the same explanation. Their time is the median for an item."
)
_HEADERS = ("rater", "raters", "ratercode", "participant", "participantid", "workerid", "id")


def read_excluded(path: Path, ratings: Sequence[Rating]) -> set[str]:
    """Participants' ids or raters' codes, one on each line or between commas."""
    known = {name.casefold(): name for r in ratings for name in (r.rater, r.participant) if name}
    found, unknown = set(), []
    for number, line in read_lines(path):
        cells = (from_cell(cell.strip().strip('"')) for cell in re.split("[,;\t]", line))
        for name in filter(None, cells):
            if name.casefold() in known:
                found.add(known[name.casefold()])
            elif field_key(name) not in _HEADERS:
                unknown.append(f"line {number}: {name:.80}")
                found.add(name)  # They may yet come.
    if unknown and found.isdisjoint(known.values()):
        raise OfaxError(
            f"{path} names none of this study's raters. List their ids or codes:{abridge(unknown)}"
        )
    if unknown:
        log.warning(f"{path} names some who have no ratings here:{abridge(unknown)}")
    return found


def is_among(rating: Rating, names: Collection[str]) -> bool:
    return rating.rater in names or rating.participant in names


def describe_raters(ratings: Sequence[Rating], excluded: Collection[str]) -> list[dict[str, Any]]:
    """The least accurate come first."""
    by_rater, kept = defaultdict(list), defaultdict(list)
    for rating in ratings:
        by_rater[rating.rater].append(rating)
        if rating.answered_right and not is_among(rating, excluded):
            kept[rating.task, rating.example].append(rating)
    found = []
    for rater, own in by_rater.items():
        pairs = (
            (mine.judgements[side].verdict, other.judgements[side].verdict)
            for mine in own
            for other in kept[mine.task, mine.example]
            for side in SIDES
            if other.rater != rater
        )
        agrees = [(VERDICTS[a] > 0.5) == (VERDICTS[b] > 0.5) for a, b in pairs if a and b]
        times = [rating.seconds for rating in own if rating.seconds is not None]
        found.append(
            {
                "rater": rater,
                "participant": own[0].participant,
                "ratings": len(own),
                "task_accuracy": 100 * fmean(rating.answered_right for rating in own),
                "seconds": median(times) if times else None,
                "agreement": 100 * fmean(agrees) if agrees else None,
                "excluded": is_among(own[0], excluded),
            }
        )
    return sorted(found, key=lambda rater: (rater["task_accuracy"], rater["rater"]))


def rater_table(raters: Sequence[Mapping[str, Any]], most: int | None = None) -> Table:
    rows = [
        [
            (r["participant"] or r["rater"]) + (" (excluded)" if r["excluded"] else ""),
            str(r["ratings"]),
            *(figure(r[name], 0) for name in ("task_accuracy", "seconds", "agreement")),
        ]
        for r in raters[:most]
    ]
    shown = f" ({len(rows)} of {len(raters)}; --json has all)" if len(rows) < len(raters) else ""
    header = ["rater", "ratings", "task accuracy", "seconds", "agreement"]
    return Table(f"Raters, the least accurate first{shown}", header, rows, 1)


def replacing_exclusions(path: Path, gathered: Ratings) -> set[str]:
    """A file of exclusions takes the place of the stored ones, and says whom that lets back in."""
    excluded = read_excluded(path, gathered.rows)
    still_out = {
        name for r in gathered.rows if is_among(r, excluded) for name in (r.rater, r.participant)
    }
    back = sorted(gathered.excluded - excluded - still_out)
    if back:
        log.warning(f"{path} replaces the stored exclusions, and lets back in:{abridge(back, 50)}")
    return excluded
