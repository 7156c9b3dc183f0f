"""A page of some rows with their boxes drawn, on which boxes in a wrong form are plain to see."""

from collections.abc import Callable
from pathlib import Path

from ofax.common.files import write_text
from ofax.pages import render_page
from ofax.pages.pointing import figure_of
from ofax.replies import in_words
from sharding.evidence import WITH_BOXES
from sharding.pictures import file_names
from sharding.spool import Spool

_SHOWN = 24


def draw_sheet(spool: Spool, read: Callable[[str], bytes], path: Path) -> Path | None:
    """Of rows from all over the table that has just been read. None if it has no boxes."""
    new = f"NOT untouched AND {WITH_BOXES}"
    found = spool.database.execute(f"SELECT rowid, image FROM rows WHERE {new}").fetchall()
    if not found:
        if not spool.count("rows", WITH_BOXES):
            path.unlink(missing_ok=True)
        return None
    count = min(_SHOWN, len(found))
    cards = []
    for number, image in (found[len(found) * at // count] for at in range(count)):
        (row,) = spool.held("rows", "row.rowid = ?", number)
        example = row.example
        reply = in_words(example.best_answer, " / ".join(example.explanations))
        figure = figure_of(
            read(file_names(image)[0]), reply, example.evidence or {}, example.canvas
        )
        cards.append({"origin": row.origin, "question": example.question, "figure": figure})
    title = f"{spool.task}: {count} of the {len(found):,} rows that have boxes"
    write_text(path, render_page("sheet", title=title, cards=cards))
    return path
