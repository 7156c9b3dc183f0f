"""Serves a page to drop a picture on, POST /predict, and OpenAI's chat protocol under /v1."""

import argparse

from ofax.cli.arguments import add_address, keywords
from ofax.cli.flags import add_flags
from ofax.common.console import show
from ofax.models.options import Asking, Caching


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address(parser)
    add_flags(parser, Asking, without=Caching.fields())


def run(arguments: argparse.Namespace) -> None:
    from ofax.common.web import address_of, listen
    from ofax.predict import Predictor
    from ofax.serving.server import serve

    with listen(arguments.host, arguments.port) as listener:
        predictor = Predictor.load(
            Asking.parse(keywords(arguments, "host", "port")), with_digest=True
        )
        show(f"Serving on {address_of(listener, arguments.host)}")
        serve(predictor, arguments.model, listener, has_batch_size="batch_size" in arguments)
