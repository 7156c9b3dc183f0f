"""Serves a page to drop a picture on and ask, and the JSON endpoint POST /predict."""

import argparse

from ofax.cli.arguments import add_address, add_model, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address(parser)
    add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.common.web import listen
    from ofax.predict import Predictor
    from ofax.serving.server import serve

    with listen(arguments.host, arguments.port) as listener:
        predictor = Predictor.load(model_options(arguments), arguments.precision)
        print(f"Serving on http://{arguments.host}:{listener.getsockname()[1]}", flush=True)
        serve(predictor, arguments.model, listener)
