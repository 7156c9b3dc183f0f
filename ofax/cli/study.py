"""Has people rate explanations, as the paper does: build a study, serve its form, score it."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_address, add_json, add_metrics, count, keywords
from ofax.common.console import print_json
from ofax.evaluation.tables import RENDERERS
from ofax.jobs.study import build_study, log_study, score_ratings
from ofax.records import SPLITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True)

    build = steps.add_parser("build", help="draw the items from an evaluation")
    add = build.add_argument
    add("predictions", type=Path, metavar="PREDICTIONS", help="A file, or an evaluation's folder.")
    add("--data", required=True, help="The shards that were evaluated.")
    add("--out", required=True, type=Path, metavar="STUDY")
    add("--against", type=Path, metavar="PREDICTIONS", help="A second model. Default: the dataset.")
    add("--size", type=count, default=300, help="Examples of each task. Default: 300.")
    add("--raters", type=count, default=5, help="Different raters for each. Default: 5.")
    add("--seed", type=int, default=0)
    add(
        "--image-url",
        default="IMAGE_URL",
        help="Where you will host STUDY/images for Mechanical Turk.",
    )
    add("--split", choices=SPLITS, help="Default: the one that the predictions are from.")

    serve = steps.add_parser("serve", help="host the form")
    serve.add_argument("study", type=Path, metavar="STUDY")
    serve.add_argument(
        "--per-rater", type=count, help="Give the completion code after this many items."
    )
    add_address(serve)

    score = steps.add_parser("score", help="give the paper's tables")
    score.add_argument(
        "ratings",
        type=Path,
        metavar="FILE",
        help="A study's folder or database, or a Mechanical Turk export.",
    )
    score.add_argument(
        "--log-to", type=Path, metavar="RUN", help="Also log the figures to this run in MLflow."
    )
    score.add_argument("--format", choices=RENDERERS, default="text")
    add_metrics(score)
    add_json(score)


def run(arguments: argparse.Namespace) -> None:
    {"build": _build, "serve": _serve, "score": _score}[arguments.step](arguments)


def _build(arguments: argparse.Namespace) -> None:
    items = build_study(**keywords(arguments, "step"))
    print(f"Wrote {items} items. Host them with: ofax study serve {arguments.out}")
    print(f"The batch in {arguments.out / 'mturk'} expects the images at {arguments.image_url}.")


def _serve(arguments: argparse.Namespace) -> None:
    from ofax.common.web import listen, run_server
    from ofax.study.database import Study
    from ofax.study.serve import create_app

    study = Study(arguments.study)
    with listen(arguments.host, arguments.port) as listener:
        address = f"http://{arguments.host}:{listener.getsockname()[1]}"
        print(f"For raters:    {address}/rate/{study.settings['rater_key']}/")
        print(f"For you alone: {address}/results/{study.settings['results_key']}/", flush=True)
        run_server(create_app(study, arguments.per_rater), listener, connections=1000)


def _score(arguments: argparse.Namespace) -> None:
    from ofax.study.score import render_study

    result = score_ratings(arguments.ratings, arguments.metrics)
    if arguments.json:
        print_json(result)
    else:
        print(render_study(result, arguments.format), end="")
    if arguments.log_to:
        log_study(arguments.log_to, result)
