"""How far a study has come. Only ratings that scoring will keep count towards its end."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ofax.evaluation.reporting.formats import Table
from ofax.pages import render_page
from ofax.study.database import ATTEMPTS, Study
from ofax.study.participants import participant_table, participants
from ofax.study.raters import AGREEMENT, describe_raters, is_among, rater_table


def progress(study: Study, excluded: Collection[str]) -> dict[str, Any]:
    gathered, due = study.gathered(), study.settings["raters"]
    ratings = [rating for rating in gathered.rows if not is_among(rating, excluded)]
    given = Counter((rating.task, rating.example) for rating in ratings)
    kept = Counter((rating.task, rating.example) for rating in ratings if rating.answered_right)
    tasks: dict[str, Counter[str]] = {}
    for item in study.items.values():
        own, tried = kept[item.task, item.id], given[item.task, item.id]
        given_up = own < due and tried >= ATTEMPTS * due
        tasks.setdefault(item.task, Counter()).update(
            items=1,
            items_complete=int(own >= due),
            items_given_up=int(given_up),
            kept=own,
            lacking=0 if given_up else max(due - own, 0),
        )
    return {
        "study": gathered.study,
        "names": gathered.names,
        **{name: sum(counts[name] for counts in tasks.values()) for name in tasks[item.task]},
        "ratings": len(gathered.rows),
        "tasks": tasks,
        "export": "ratings.csv",
        "ratings_by_completion_code": Counter(rating.rater for rating in gathered.rows),
        "participants": participants(study, excluded),
        "by_rater": describe_raters(gathered.rows, excluded),
    }


def progress_page(found: Mapping[str, Any], due: int) -> str:
    rows = [[task, *(f"{n:,}" for n in counts.values())] for task, counts in found["tasks"].items()]
    header = ["task", "items", "complete", "given up", "ratings kept", "still needed"]
    notes = [
        f"An item is complete with {due} kept rating(s). A rating is dropped if its rater got the "
        f"task wrong, or is excluded. An item is given up after {ATTEMPTS * due} ratings in all.",
        AGREEMENT,
    ]
    tables = [
        Table("Items", header, rows, 1),
        participant_table(found["participants"]),
        rater_table(found["by_rater"]),
    ]
    return render_page(
        "progress", title=f"Progress of {found['study']}", found=found, tables=tables, notes=notes
    )
