"""Tells a file's layout from its first characters, and its split from its name.

The marks are loose on purpose. A damaged file still reaches its reader, which names the row.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ofax.common.console import log
from ofax.common.text import first_characters
from ofax.errors import OfaxError
from ofax.readers.split_names import split_in_name

TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")

_MARKS = {
    "the OFA-X authors' TSV": r"\A(?:[ \t]*\n)*[^\n]*\t(b'|\")?[A-Za-z0-9+/_-]{60}",
    "VQA v2's annotations": r'"multiple_choice_answer"\s*:',
    "VQA v2's questions": r'"questions"\s*:\s*\[',
    "NLX-GPT's VCR": r'"boxes_data"\s*:',
    "official VCR": r'"(metadata_fn|rationale_choices)"\s*:',
    "e-ViL's VCR split list": r'"question_id"\s*:\s*"(train|val)-\d',
    "A-OKVQA": r'"difficult_direct_answer"\s*:',
    "e-ViL's VQA-X": r'"label"\s*:\s*\{|"img_id"\s*:\s*"COCO',
    "e-ViL's e-SNLI-VE JSON": r'"sent"\s*:',
    "NLX-GPT's e-SNLI-VE": r'"hypothesis"\s*:',
    "NLX-GPT's VQA-X": r'"answers"\s*:\s*\[',
    "NLX-GPT's ACT-X": r'"image_name"\s*:',
    "the original ACT-X": r'"iid"\s*:',
    "the original VQA-X": r'\A\s*\{\s*"\d+"\s*:\s*\[',
    "e-ViL's e-SNLI-VE CSV": r"(?i)pair\W?_?id|gold\W?_?label",
}


@dataclass(frozen=True)
class SourceFile:
    path: Path
    layout: str
    named_split: str | None

    @property
    def split(self) -> str:
        if self.named_split is None:
            raise OfaxError(
                f"The name of {self.path} does not say train, val or test. Give --split."
            )
        return self.named_split


def split_of(path: Path) -> str | None:
    return split_in_name(path.stem)


def files_in(sources: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    """The files given, and those directly in the folders given or in their `textual/`."""
    found = []
    for source in sources:
        if not source.exists():
            raise OfaxError(f"There is no {source}. Give --source the dataset's folder or file.")
        inside = sorted([*source.glob("[!.]*"), *source.glob("textual/[!.]*")])
        found += (
            [source] if source.is_file() else [p for p in inside if p.suffix.lower() in suffixes]
        )
    return found


def recognise(sources: Sequence[Path], split: str | None = None) -> list[SourceFile]:
    """A file that names a split but has no known layout is refused: it may be a damaged split.

    It is only passed over if that split is there in files of another type, as a vocabulary may be.
    """
    found, unknown = [], {}
    for path in files_in(sources, TEXT_SUFFIXES):
        head = first_characters(path)
        layout = next((name for name, mark in _MARKS.items() if re.search(mark, head)), None)
        if layout:
            found.append(SourceFile(path, layout, split or split_of(path)))
        elif path in sources or (split_of(path) and path.suffix != ".txt"):
            unknown[path] = (
                "is in none of the layouts in docs/data.md" if head.strip() else "holds no rows"
            )
    for path, what in unknown.items():
        suffixes = {file.path.suffix for file in found if split_of(file.path) == split_of(path)}
        if path in sources or not suffixes or path.suffix in suffixes:
            raise OfaxError(f"{path} {what}. Fetch it again, or move it out of the folder.")
        log.warning(f"{path} {what}, and is not read.")
    return found


def preferred(files: Sequence[SourceFile], layouts: Sequence[str]) -> list[SourceFile]:
    """For each split, the files in the first of `layouts` that it is there in."""
    usable = [file for file in files if file.layout in layouts]
    best = {
        file.split: file.layout for file in sorted(usable, key=lambda f: -layouts.index(f.layout))
    }
    return [file for file in usable if best[file.split] == file.layout]
