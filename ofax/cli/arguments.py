"""Arguments that several commands share."""

import argparse
from collections.abc import Collection
from typing import Any

from ofax.cli.flags import add_section, add_settings
from ofax.common.signatures import title
from ofax.evaluation.protocols import METRICS, PROTOCOLS
from ofax.models.options import Caching, Decoding, ModelOptions, Opening
from ofax.records import SPLITS
from trainer.settings.config import TrainConfig


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    field, _, name = text.partition("=")
    if not (field.strip() and name.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=NAME")
    return field.strip().lower().replace("-", "_"), name.strip()


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        type=_pair,
        action="append",
        default=[],
        metavar="FIELD=NAME",
        help="Which column of your table is the image, question, answer, ...; may be repeated. "
        "Several columns for the image, or for the choices, make one list.",
    )


def add_model_columns(parser: argparse.ArgumentParser) -> None:
    """For a table whose rows a model is to read."""
    parser.add_argument(
        "--ignore-column",
        action="append",
        metavar="NAME",
        help="Keep this column, and never show it to the model; may be repeated.",
    )
    parser.add_argument(
        "--optional-pictures", action="store_true", help="A row may have no picture."
    )


def columns(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """What the --column flags say. A field that is named again has several columns."""
    found: dict[str, list[str]] = {}
    for field, name in arguments.column:
        found.setdefault(field, []).append(name)
    return found


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def add_opening_options(parser: argparse.ArgumentParser) -> None:
    add_section(parser, Opening)


def add_model(parser: argparse.ArgumentParser) -> None:
    """`--model`, how to open it, and `--precision`."""
    parser.add_argument(
        "--model", required=True, help=ModelOptions.model_fields["model"].description
    )
    add_opening_options(parser)
    parser.add_argument(
        "--precision",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="auto is bf16 where the hardware has it, else fp32.",
    )


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000. 0 picks a free one.")
    parser.add_argument("--host", default="127.0.0.1", help="Default: this machine only.")


def add_scoring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--protocol", choices=PROTOCOLS, help="How to score. Default: ofax.")
    add_metrics(parser)
    help_text = TrainConfig.model_fields["bertscore_model"].description
    parser.add_argument("--bertscore-model", metavar="NAME", help=help_text)


def add_metrics(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metrics",
        nargs="*",
        default=list(METRICS),
        metavar="NAME",
        help=f"Only these of {', '.join(METRICS)}, and any functions of your own, as "
        "FILE.py:FUNCTION or package.module:FUNCTION. With no name, only the answers are scored.",
    )
    add_judge(parser, "Add the measure judge: this model rates each explanation by its picture.")


def add_judge(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--judge", metavar="MODEL", help=f"{purpose} It may be openai:NAME.")


def add_result_options(parser: argparse.ArgumentParser, formats: tuple[str, ...]) -> None:
    add_columns(parser)
    add = parser.add_argument
    add("--data", help="Shards with the right answers, for a file that lacks them.")
    add(
        "--task",
        help="Look only in this task of --data. For a table, the task whose rules score it.",
    )
    add("--split", choices=SPLITS, help="Look only in this split. Default: the one with the ids.")
    add("--format", choices=formats, default="text", help="Of the tables. Default: text.")
    add_scoring(parser)
    add_json(parser)


def add_decisions(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Where it fails, and when to ask a person").add_argument
    add(
        "--by",
        action="append",
        metavar="COLUMN",
        help="Also give the figures for each value of this column of yours; may be repeated.",
    )
    add(
        "--target-accuracy",
        type=float,
        metavar="PERCENT",
        help="Find the confidence above which answers are this accurate, on new rows too.",
    )
    add(
        "--min-confidence",
        type=float,
        metavar="P",
        help="Count the answers under this confidence, and give the accuracy of the rest.",
    )


def add_decoding(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    fields = {name: field for name, field in Decoding.fields().items() if name not in without}
    add_settings(parser.add_argument_group(title(Decoding)), fields)


def add_caching(parser: argparse.ArgumentParser) -> None:
    add_section(parser, Caching)


def keywords(arguments: argparse.Namespace, *without: str) -> dict[str, Any]:
    """The flags that were given, as a job's keywords. How to print is the command's own affair."""
    left_out = ("json", "format", *without)
    return {k: v for k, v in vars(arguments).items() if k not in left_out and v is not None}
