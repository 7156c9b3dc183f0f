"""The `ofax` command. Each subcommand is a module with `add_arguments` and `run`, imported only
when it is asked for, so that `--help` is instant.
"""

import argparse
import importlib
import importlib.metadata
import sys

from ofax.common.console import run_command
from ofax.errors import OfaxError

COMMANDS = {
    "demo": "draw a dataset, and shard, train, test and register on it",
    "shard": "turn a dataset's raw files into WebDataset shards",
    "inspect": "show, and check, what a folder of shards holds",
    "audit": "check data for leaks and wrong labels, and a model for bias and faithfulness",
    "fetch": "download what a run needs, for nodes without network",
    "train": "fine-tune a model on this machine, without a launcher",
    "plan": "estimate the memory of a run, and find settings that fit",
    "sweep": "search learning rate and batch size with Ray Tune",
    "label": "have a model explain the training rows that have no explanation",
    "export": "write a merged model or a PEFT adapter, with its model card",
    "convert": "turn a published checkpoint into a model folder",
    "predict": "answer one question, or every row of a table",
    "review": "have a person correct a model's answers, or doubtful labels",
    "evaluate": "run a model over a split, and score it",
    "score": "score saved predictions, without a model",
    "compare": "compare two systems' predictions, with intervals",
    "table": "set any number of systems side by side, over their seeds",
    "study": "have people rate explanations",
    "register": "register a run's model in MLflow",
    "serve": "serve a model behind a page and a JSON endpoint",
}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="ofax",
        usage="ofax COMMAND [--help] ...",
        description="Train, score and ship vision-language models that explain their answers.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("ofax"))
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    return run_command(lambda: _run(command, arguments[1:]))


def _run(command: str, arguments: list[str]) -> int | None:
    try:
        from ofax.cli.flags import Parser  # The first to import `trainer`.
    except ModuleNotFoundError as error:
        owners = set(importlib.metadata.packages_distributions().get("trainer", ())) - {"ofax"}
        if not owners:
            raise
        raise OfaxError(
            f"{', '.join(owners)} also installs a package named trainer, and hides ours. "
            "Install ofax in an environment of its own."
        ) from error
    module = importlib.import_module(f"ofax.cli.{command}")
    parser = Parser(prog=f"ofax {command}", description=module.__doc__)
    module.add_arguments(parser)
    return module.run(parser.parse(arguments))
