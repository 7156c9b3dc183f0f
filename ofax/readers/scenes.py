"""Draws a small dataset in the raw layouts of VQA-X, e-SNLI-VE and VCR.

A scene is one coloured shape on a cloudy ground. Colour and form are drawn independently of
the wording and of the box, so no answer about them can be told from the text. Most explanations
name the form, which is the harder of the two to learn.
"""

import csv
import functools
import io
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ofax.common.files import atomic_folder

SIDE = 96
SCENES = {"train": 1500, "val": 40, "test": 150}
"""For each task."""

COLOURS = {
    "red": ((215, 45, 40), "a tomato"),
    "green": ((50, 170, 70), "grass"),
    "blue": ((50, 90, 225), "the sea"),
    "yellow": ((235, 215, 50), "a lemon"),
}
FORMS = {"ring": "it is round with a hole", "square": "it has four equal sides"}
_FEATURES = {"ring": "round with a hole", "square": "four equal sides"}
_KINDS = [["a", kind] for kind in ("ring", "star", "square", "cat")]
_UNKNOWABLE = ("old", "new", "heavy", "cheap", "lost", "a gift")


@dataclass(frozen=True)
class Scene:
    number: int
    colour: str
    form: str
    box: tuple[int, int, int, int]
    jpeg: bytes

    @property
    def colour_reason(self) -> str:
        return f"the {self.form} has the colour of {COLOURS[self.colour][1]}"


def draw_scene(number: int, rng: random.Random) -> Scene:
    colour, form = rng.choice(list(COLOURS)), rng.choice(list(FORMS))
    size = rng.randint(48, 64)
    left, top = rng.randint(4, SIDE - size - 4), rng.randint(4, SIDE - size - 4)
    box = (left, top, left + size, top + size)
    clouds = Image.frombytes("L", (6, 6), bytes(rng.randint(5, 65) for _ in range(36)))
    image = clouds.resize((SIDE, SIDE), Image.Resampling.BICUBIC).convert("RGB")
    pen = ImageDraw.Draw(image)
    fill = tuple(channel + rng.randint(-20, 20) for channel in COLOURS[colour][0])
    if form == "ring":
        pen.ellipse(box, outline=fill, width=size // 8)
    else:
        pen.rectangle(box, fill)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return Scene(number, colour, form, box, buffer.getvalue())


def draw_dataset(
    folder: Path, seed: int = 0, scenes: dict[str, int] = SCENES, *, pointing: bool = False
) -> None:
    """Writes `folder/<task>/`. No scene is in two splits or two tasks. With `pointing`, VQA-X's
    rows have evidence, which the real ones lack.
    """
    vqax = functools.partial(_vqax, pointing=pointing)
    rng, count = random.Random(seed), 0
    with atomic_folder(folder) as root:
        for task, write in (("vqax", vqax), ("esnlive", _esnlive), ("vcr", _vcr)):
            for split, size in scenes.items():
                drawn = [draw_scene(count + index, rng) for index in range(1, size + 1)]
                write(root / task, split, drawn, rng)
                count += size


def _save(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def _vqax(
    folder: Path, split: str, scenes: list[Scene], rng: random.Random, *, pointing: bool
) -> None:
    rows = []
    for scene in scenes:
        name = f"scene_{scene.number:06d}"
        _save(folder / "images" / f"{name}.jpg", scene.jpeg)
        questions = (
            ("What colour is the shape?", scene.colour, scene.colour_reason),
            ("What shape is this?", scene.form, FORMS[scene.form]),
        )
        for index, (question, answer, reason) in enumerate(questions):
            row = {"img_id": name, "question_id": 1000 * scene.number + index, "sent": question}
            if pointing:
                phrase = _FEATURES[scene.form] if index else scene.form
                row["evidence"] = {phrase: scene.box}
            rows.append({**row, "label": {answer: 1.0}, "explanation": [reason]})
    _save(folder / f"{split}_x.json", json.dumps(rows, indent=1))


def _esnlive(folder: Path, split: str, scenes: list[Scene], rng: random.Random) -> None:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["", "pairID", "Flickr30kID", "hypothesis", "gold_label", "explanation"])
    for scene in scenes:
        name = f"{scene.number}.jpg"
        _save(folder / "flickr30k_images" / name, scene.jpeg)
        other = rng.choice([colour for colour in COLOURS if colour != scene.colour])
        claims = [
            (scene.colour, "entailment", f"The {scene.form} is {scene.colour}."),
            (other, "contradiction", f"The {scene.form} is {scene.colour}, not {other}."),
        ]
        if rng.random() < 0.5:
            claims.append((rng.choice(_UNKNOWABLE), "neutral", f"A {scene.form} need not be so."))
        for index, (claim, label, reason) in enumerate(claims):
            hypothesis = f"The shape is {claim}."
            table.writerow(
                [3 * scene.number + index, f"{name}#{index}", name, hypothesis, label, reason]
            )
    _save(folder / f"esnlive_{'dev' if split == 'val' else split}.csv", text.getvalue())


def _vcr(folder: Path, split: str, scenes: list[Scene], rng: random.Random) -> None:
    """The choices keep one order: learning to match shuffled ones takes several times as long."""
    official = "val" if split == "test" else "train"
    rows: list[dict[str, Any]] = []
    for scene in scenes:
        stem = f"drawn/{scene.number}"
        _save(folder / "vcr1images" / f"{stem}.jpg", scene.jpeg)
        boxes = {"boxes": [[*scene.box, 1.0]], "names": ["thing"], "width": SIDE, "height": SIDE}
        _save(folder / "vcr1images" / f"{stem}.json", json.dumps(boxes))
        questions = (
            (
                ["What", "colour", "is", [0], "?"],
                [[c] for c in COLOURS],
                [scene.colour],
                scene.colour_reason,
            ),
            (["What", "is", [0], "?"], _KINDS, ["a", scene.form], FORMS[scene.form]),
        )
        for index, (question, options, answer, reason) in enumerate(questions):
            choices: list[list[Any]] = [[*option, "."] for option in options]
            choices[0] = [[0], "is", *choices[0]]
            rows.append(
                {
                    "annot_id": f"{official}-{2 * scene.number + index}",
                    "img_fn": f"{stem}.jpg",
                    "metadata_fn": f"{stem}.json",
                    "objects": ["thing"],
                    "question": question,
                    "answer_choices": choices,
                    "answer_label": options.index(answer),
                    "rationale_choices": [[*reason.split(), "."], *[["It", "just", "is", "."]] * 3],
                    "rationale_label": 0,
                }
            )
    _save(folder / f"{official}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    listing = {"train": "vcr_train_split", "val": "vcr_dev_split", "test": "vcr_valtest"}[split]
    _save(
        folder / f"{listing}.json", json.dumps([{"question_id": row["annot_id"]} for row in rows])
    )
