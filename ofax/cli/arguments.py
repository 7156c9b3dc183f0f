"""Arguments that belong to the command line, and to no job's settings."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from ofax.common.console import print_json, show


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000. 0 picks a free one.")
    parser.add_argument("--host", default="127.0.0.1", help="Default: this machine only.")


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def add_formats(parser: argparse.ArgumentParser, formats: Iterable[str]) -> None:
    help_text = "Of the tables. Default: text."
    parser.add_argument("--format", choices=list(formats), default="text", help=help_text)
    add_json(parser)


def keywords(arguments: argparse.Namespace, *without: str) -> dict[str, Any]:
    """The flags that were given, as a job's keywords. How to print is the command's own affair."""
    left_out = ("json", "format", *without)
    return {k: v for k, v in vars(arguments).items() if k not in left_out and v is not None}


def print_result(
    arguments: argparse.Namespace, result: object, in_words: Callable[[], str]
) -> None:
    if arguments.json:
        print_json(result)
    else:
        show(in_words().rstrip("\r\n"))
