"""Serves a page to drop a picture on and ask, and the JSON endpoint POST /predict."""

import argparse

from ofax.cli.arguments import add_model, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000. 0 picks a free one.")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="Default: this machine only. There is no login, so put a proxy before any other.",
    )
    add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.predict import Predictor
    from ofax.serve import listen, serve

    with listen(arguments.host, arguments.port) as listener:
        predictor = Predictor.load(model_options(arguments), arguments.precision)
        print(f"Serving on http://{arguments.host}:{listener.getsockname()[1]}", flush=True)
        serve(predictor, arguments.model, listener)
