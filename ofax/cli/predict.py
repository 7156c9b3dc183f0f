"""Answers one question about one picture, or every row of a table, and explains each answer."""

import argparse
from pathlib import Path

from ofax.cli.arguments import (
    add_caching,
    add_columns,
    add_decoding,
    add_json,
    add_model,
    add_model_columns,
    columns,
    count,
    keywords,
)
from ofax.common.console import log, print_json, table
from ofax.errors import OfaxError
from ofax.records import in_words

_OF_ONE = ("image", "text", "context", "choice", "box")
_OF_A_TABLE = ("out", "images", "column", "ignore_column", "batch_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", help="vqax, esnlive, vcr, or your own. Default: the model's, if it has only one.")
    add(
        "--image",
        action="append",
        metavar="FILE",
        help="The picture of one question; may be repeated.",
    )
    add("--context", metavar="TEXT", help="Text that the model reads before the question.")
    add("--text", help="The question, or for esnlive the hypothesis.")
    add("--choice", action="append", default=[], metavar="TEXT", help="A choice; vcr takes four.")
    add(
        "--box",
        action="append",
        default=[],
        metavar="NAME=X1,Y1,X2,Y2",
        help="An object that the text or a choice names, in pixels.",
    )
    add("--answer", metavar="TEXT", help="Explain this answer, in place of the model's own.")
    add("--input", metavar="TABLE", help="Answer each row of this table of image and question.")
    add("--out", type=Path, metavar="FILE", help="Where its rows and answers go: .csv or .jsonl.")
    add("--images", action="append", metavar="PATH", help="Its pictures. Default: beside it.")
    add_columns(parser)
    add_model_columns(parser)
    add("--batch-size", type=count, help="Rows per pass. Default: 16, or on a GPU what fits.")
    add_model(parser)
    add_decoding(parser)
    add_caching(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    needed = "out" if arguments.input else "text"
    others = _OF_ONE if arguments.input else _OF_A_TABLE
    given = keywords(arguments)
    if needed not in given or any(map(given.get, others)):
        raise OfaxError(
            "Give either --image and --text, with any --choice and --box, or --input and --out, "
            "with any --images, --column and --batch-size."
        )
    if not (arguments.input or arguments.image or arguments.optional_pictures):
        raise OfaxError("Give the question's --image, or --optional-pictures to ask without one.")
    (_table if arguments.input else _one)(arguments)


def _table(arguments: argparse.Namespace) -> None:
    from ofax.jobs.predict import predict_table

    rows = predict_table(**keywords(arguments, *_OF_ONE, "column"), column=columns(arguments))
    if arguments.json:
        print_json({"rows": rows, "out": str(arguments.out)})
    else:
        print(f"Wrote {rows:,} rows to {arguments.out}")


def _one(arguments: argparse.Namespace) -> None:
    from ofax.jobs.predict import load

    boxes = {
        name: box.split(",") for name, _, box in (text.partition("=") for text in arguments.box)
    }
    if len(boxes) < len(arguments.box):
        raise OfaxError("Two --box flags give the same name. Give each object its own.")
    for image in arguments.image or ():  # Before the model is loaded, which can take minutes.
        if not Path(image).is_file():
            raise OfaxError(f"There is no image {image}. Check the path.")
    model = load(
        **keywords(arguments, *_OF_ONE, *_OF_A_TABLE, "task", "answer", "optional_pictures")
    )
    asked = {"choices": arguments.choice, "boxes": boxes, "answer": arguments.answer}
    task = arguments.task or model.only_task
    if not task:
        raise model.no_task()
    said = model.ask(arguments.image, arguments.text, task=task, context=arguments.context, **asked)
    if model.decoding.rank_answers and not said.probabilities:
        log.warning("This question is open, so --rank-answers had nothing to rank. Give --choice.")
    if arguments.json:
        print_json(said.as_json())
        return
    print(in_words(said.answer, said.explanation, said.choice))
    if said.needs_review:
        log.warning("This answer needs review: its confidence is under --min-confidence.")
    ranked = [[name, f"{share:.1%}"] for name, share in (said.probabilities or {}).items()]
    if ranked:
        log.info(table(["answer", "probability"], ranked))
    elif said.confidence is not None:
        log.info(f"Confidence: {said.confidence:.1%}")
