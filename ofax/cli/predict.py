"""Answers one question about one picture, and explains the answer."""

import argparse

from ofax.cli.arguments import add_json, add_model, model_options
from ofax.common.console import print_json
from ofax.errors import OfaxError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--task",
        required=True,
        help="vqax, esnlive, vcr, or another that the model was trained on.",
    )
    add("--image", required=True, metavar="FILE")
    add("--text", required=True, help="The question, or for esnlive the hypothesis.")
    add("--choice", action="append", default=[], metavar="TEXT", help="A choice; vcr takes four.")
    add(
        "--box",
        action="append",
        default=[],
        metavar="NAME=X1,Y1,X2,Y2",
        help="An object that the text or a choice names, in pixels.",
    )
    add_model(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.predict import Predictor, make_example

    boxes = {
        name: box.split(",") for name, _, box in (text.partition("=") for text in arguments.box)
    }
    if len(boxes) < len(arguments.box):
        raise OfaxError("Two --box flags give the same name. Give each object its own.")
    example = make_example(arguments.image, arguments.text, arguments.task, arguments.choice, boxes)
    said = Predictor.load(model_options(arguments), arguments.precision).answer(example)
    if arguments.json:
        print_json({"answer": said.answer, "explanation": said.explanation, "text": said.text})
    else:
        print(f"{said.answer} because {said.explanation}" if said.explanation else said.answer)
