"""Whether a chat model learns, from real photos, which of two pictures was turned upside down.

python benchmarks/before_after.py PHOTOS
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

import ofax
from ofax.common.images import decode_image

_SPLITS = {"train": 64, "test": 32}


def rows(photos: list[Path]) -> Iterator[dict[str, Any]]:
    splits = (name for name, count in _SPLITS.items() for _ in range(count))
    for number, (path, split) in enumerate(zip(photos, splits, strict=False)):
        upright = decode_image(path.read_bytes())
        pair = [upright.transpose(Image.Transpose.ROTATE_180), upright]
        answer = ("first", "second")[number % 2]
        yield {
            "image": pair if answer == "first" else pair[::-1],
            "question": "Which picture is upside down?",
            "choices": ["first", "second"],
            "answer": answer,
            "explanation": f"the ground is at the top of the {answer}",
            "split": split,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder of at least 96 JPEG files.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    photos = sorted(arguments.photos.rglob("*.jpg"))
    random.Random(0).shuffle(photos)
    with tempfile.TemporaryDirectory() as scratch:
        data = ofax.shard(task="turned", source=list(rows(photos)), out=f"{scratch}/shards")
        run = ofax.train(
            task="turned",
            data=data,
            model=arguments.model,
            out=f"{scratch}/run",
            lora=16,
            lr=1e-3,
            epochs=5,
            batch_size=4,
            fit_schedule=False,
            label_smoothing=0,
            max_new_tokens=16,
            test=True,
        )
    assert run.scores
    found = run.scores["tasks"]["turned"]
    print("accuracy", found["accuracy"], found["intervals"]["accuracy"], "where chance is 50")


if __name__ == "__main__":
    main()
