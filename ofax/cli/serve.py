"""Serves a page to drop a picture on, POST /predict, and OpenAI's chat protocol under /v1."""

import argparse

from ofax.cli.arguments import add_address, add_decoding, add_model, count, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address(parser)
    parser.add_argument(
        "--batch-size",
        type=count,
        help="The most waiting requests to answer together. 1 answers one at a time. Default: 32, "
        "or on a GPU what fits.",
    )
    add_model(parser)
    add_decoding(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.common.web import listen
    from ofax.jobs.predict import load
    from ofax.serving.server import serve

    with listen(arguments.host, arguments.port) as listener:
        predictor = load(**keywords(arguments, "host", "port", "batch_size"))
        print(f"Serving on http://{arguments.host}:{listener.getsockname()[1]}", flush=True)
        serve(predictor, arguments.model, listener, arguments.batch_size)
