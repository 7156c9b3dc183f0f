"""Turns a published checkpoint into a model folder, which loads offline and holds no pickle."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_opening_options, model_options
from ofax.errors import OfaxError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="CHECKPOINT", help="Anything that --model takes.")
    parser.add_argument("--out", required=True, type=Path, metavar="FOLDER")
    add_opening_options(parser)


def run(arguments: argparse.Namespace) -> None:
    out, options = arguments.out, model_options(arguments)
    if out.is_file() or any(out.glob("*")):
        raise OfaxError(f"{out} is not empty. Choose another --out, or delete it.")

    from ofax.models.loading import load_model
    from ofax.models.store import save_model

    model = load_model(options)
    save_model(model, out.resolve(), {"converted_from": Path(options.model).name})
    print(f"Wrote {out}: {sum(p.numel() for p in model.parameters()):,} parameters.")
