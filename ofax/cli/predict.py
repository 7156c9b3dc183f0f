"""Answers one question about one picture, or every row of a table, and explains each answer."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_json, keywords, print_result
from ofax.cli.flags import add_flags, given_settings
from ofax.common.console import log, print_json, show, table
from ofax.errors import OfaxError
from ofax.jobs.settings import Predicting
from ofax.replies import boxes_in_words, in_words

_OF_ONE = ("image", "box")
_OF_A_TABLE = ("out", "images", "column", "ignore_column")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("One question").add_argument
    add("--image", action="append", metavar="FILE", help="Its picture; may be repeated.")
    add("--context", metavar="TEXT", help="Text that the model reads before the question.")
    add(
        "--text",
        help="The question, or for esnlive the hypothesis. With --input, it is every row's.",
    )
    add("--choice", action="append", default=[], metavar="TEXT", help="A choice; vcr takes four.")
    add(
        "--box",
        action="append",
        default=[],
        metavar="NAME=X1,Y1,X2,Y2",
        help="An object that the text or a choice names, in pixels.",
    )
    add_flags(parser, Predicting)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    given = keywords(arguments)
    is_whole = "out" in given if "input" in given else "text" in given or "image" in given
    others = _OF_ONE if "input" in given else _OF_A_TABLE
    if not is_whole or any(map(given.get, others)):
        raise OfaxError(
            "Give either --image and --text, with any --choice and --box, or --input and --out, "
            "with any --images and --column."
        )
    settings = Predicting.parse(given_settings(arguments, Predicting))
    if settings.input and settings.out:
        from ofax.jobs.predict import predict_table

        cells = {"question": arguments.text, "choices": arguments.choice}
        cells["context"] = arguments.context
        asked = {field: cell for field, cell in cells.items() if cell}
        rows = predict_table(settings.input, settings.out, settings, asked)
        result = {"rows": rows, "out": str(settings.out)}
        print_result(arguments, result, lambda: f"Wrote {rows:,} rows to {settings.out}")
    elif arguments.image or settings.optional_pictures:
        _one(arguments, settings)
    else:
        raise OfaxError("Give the question's --image, or --optional-pictures to ask without one.")


def _one(arguments: argparse.Namespace, settings: Predicting) -> None:
    from ofax.predict import Predictor

    boxes = {
        name: box.split(",") for name, _, box in (text.partition("=") for text in arguments.box)
    }
    if len(boxes) < len(arguments.box):
        raise OfaxError("Two --box flags give the same name. Give each object its own.")
    for image in arguments.image or ():  # Before the model is loaded, which can take minutes.
        if not Path(image).is_file():
            raise OfaxError(f"There is no image {image}. Check the path.")
    model = Predictor.load(settings)
    asked = {"choices": arguments.choice, "boxes": boxes, "answer": settings.answer}
    if arguments.text is None and not model.prompter.questions(settings.task):
        raise OfaxError("Give the question, with --text.")
    asked |= {"task": settings.task, "context": arguments.context}
    said = model.ask(arguments.image, arguments.text, **asked)
    if model.told_to_rank and not said.probabilities:
        log.warning("This question is open, so --rank-answers had nothing to rank. Give --choice.")
    if arguments.json:
        print_json(said.as_json())
        return
    show(in_words(said.answer, said.explanation, said.choice))
    if said.evidence is not None:
        show(f"Boxes: {boxes_in_words(said.evidence)}")
    if said.unfamiliar:
        show(f"Needs review. {said.unfamiliar}")
        return
    if said.needs_review:
        log.warning("This answer needs review: its confidence is under --min-confidence.")
    ranked = [[name, f"{share:.1%}"] for name, share in (said.probabilities or {}).items()]
    if ranked:
        log.info(table(["answer", "probability"], ranked))
    elif said.confidence is not None:
        log.info(f"Confidence: {said.confidence:.1%}")
