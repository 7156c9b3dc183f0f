"""One WebDataset record: `KEY.jpg` (or `.png`, ...), the image's untouched bytes, and `KEY.json`,
the examples about that image. In version 2, a record's later pictures are `KEY.2.jpg` and so on,
and it may have no picture at all.

Keys are running numbers. Dataset ids cannot serve, because a key ends at its first dot.
"""

import hashlib
import io
import json
import tarfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ofax.records import Example
from sharding.pictures import Picture


@dataclass(frozen=True)
class Record:
    picture: Picture
    ids: list[str]
    examples: list[str]
    """As they are fingerprinted,"""
    stored: list[str]
    """and as they are written."""


def encode_example(example: Example) -> str:
    """The one spelling of an example's content, which is fingerprinted."""
    fields = {
        "id": example.id,
        "question": example.question,
        "choices": example.choices,
        "boxes": dict(example.boxes),
        "canvas": example.canvas,
        "answers": dict(example.answers),
        "explanations": example.explanations,
        "votes": dict(example.votes),
        "model_explanation": example.model_explanation,
        "labelled_by": example.labelled_by,
        "context": example.context,
        "instruction": example.instruction,
    }
    present = {name: value for name, value in fields.items() if value}
    pointed = {"evidence": example.evidence, "model_evidence": example.model_evidence}
    return _compact(present | {name: own for name, own in pointed.items() if own is not None})


def extras_of(example: Example) -> dict[str, Any]:
    """What is stored and not fingerprinted, since no model sees it."""
    names = ("file", "columns", "picture_in_train", "added", "other_boxes")
    return {name: value for name in names if (value := getattr(example, name))}


def with_extras(encoded: str, extras: Mapping[str, Any]) -> str:
    return _compact({**json.loads(encoded), **extras})


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def encode_examples(encoded: Iterable[str]) -> bytes:
    return ('{"examples":[' + ",".join(encoded) + "]}").encode()


def decode_examples(
    task: str, members: Mapping[str, bytes], part: slice = slice(None)
) -> list[Example]:
    pictures = [members[name] for name in picture_extensions(members)]
    examples = json.loads(members["json"])["examples"][part]
    return [decode_example(task, fields, pictures) for fields in examples]


def picture_extensions(members: Mapping[str, bytes]) -> list[str]:
    """In the order of the pictures."""
    return sorted(members.keys() - {"json"}, key=lambda name: ("." in name, name))


def picture_members(extensions: Sequence[str], files: Sequence[bytes]) -> dict[str, bytes]:
    names = (
        f"{number}.{each}" if number > 1 else each for number, each in enumerate(extensions, 1)
    )
    return dict(zip(names, files, strict=True))


def decode_example(task: str, fields: Mapping[str, Any], pictures: Sequence[bytes] = ()) -> Example:
    return Example(
        id=fields["id"],
        task=task,
        question=fields["question"],
        pictures=tuple(pictures),
        context=fields.get("context", ""),
        instruction=fields.get("instruction", ""),
        choices=tuple(fields.get("choices", ())),
        boxes={name: tuple(box) for name, box in fields.get("boxes", {}).items()},
        other_boxes={name: tuple(box) for name, box in fields.get("other_boxes", {}).items()},
        canvas=tuple(fields["canvas"]) if "canvas" in fields else None,
        answers=fields.get("answers", {}),
        explanations=tuple(fields.get("explanations", ())),
        votes=fields.get("votes", {}),
        model_explanation=fields.get("model_explanation", ""),
        labelled_by=fields.get("labelled_by", ""),
        evidence=fields.get("evidence"),
        model_evidence=fields.get("model_evidence"),
        file=fields.get("file", ""),
        columns=fields.get("columns", {}),
        added=fields.get("added", False),
        picture_in_train=fields.get("picture_in_train", False),
    )


def id_hash(example_id: str) -> int:
    """Lets training find the rows that it is to leave out, without reading the tars."""
    return int.from_bytes(hashlib.blake2b(example_id.encode(), digest_size=8).digest())


def checksum(members: Mapping[str, bytes]) -> int:
    """CRC-32 over the members' bytes, in the order of their extensions."""
    value = 0
    for extension in sorted(members):
        value = zlib.crc32(members[extension], value)
    return value


def untar(fragment: bytes) -> dict[str, bytes]:
    """The members, by extension, of a record cut out of its tar. Empty if it is not one."""
    try:
        with tarfile.open(fileobj=io.BytesIO(fragment), mode="r:") as archive:
            return {
                member.name.partition(".")[2]: fragment[member.offset_data :][: member.size]
                for member in archive
            }
    except tarfile.TarError:
        return {}
