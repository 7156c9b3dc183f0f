"""Who has finished, and so whom to pay."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ofax.common.csv_files import format_table
from ofax.evaluation.reporting.formats import Table
from ofax.study.database import Study

_COLUMNS = ("participant", "rater_code", "status", "rated", "of", "completion_code", "excluded")


def participants(study: Study, excluded: Collection[str]) -> list[dict[str, Any]]:
    found = []
    for rater in study.raters():
        is_excluded = rater.code in excluded or rater.participant in excluded
        status = "sent away" if is_excluded or rater.sent_away else "in progress"
        terms = study.terms_of(rater)
        code = terms.completion_code or rater.code
        values = (
            rater.participant,
            rater.code,
            "finished" if rater.finished else status,
            rater.rated,
            terms.items,
            code if rater.finished else None,
            is_excluded,
        )
        found.append(dict(zip(_COLUMNS, values, strict=True)))
    return found


def format_participants(found: Sequence[Mapping[str, Any]]) -> str:
    return format_table(list(_COLUMNS), [list(each.values()) for each in found])


def participant_table(found: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        [
            each["participant"] or each["rater_code"],
            each["status"] + (" (excluded)" if each["excluded"] else ""),
            f"{each['rated']} of {each['of']}",
            each["completion_code"] or "-",
        ]
        for each in found
    ]
    return Table("Participants", ["participant", "status", "rated", "code given"], rows, 2)
