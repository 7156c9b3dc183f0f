"""Has people rate explanations, as the paper does: build a study, serve its form, score it."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_address, add_formats, count, keywords, print_result
from ofax.cli.flags import add_flags, given_settings
from ofax.common.console import log, show
from ofax.evaluation.reporting.formats import RENDERERS
from ofax.evaluation.settings import Measuring, Scoring
from ofax.records import SPLITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True)

    build = steps.add_parser("build", help="draw the items from an evaluation")
    add = build.add_argument
    add(
        "predictions",
        type=Path,
        nargs="+",
        metavar="PREDICTIONS",
        help="Files, evaluations' folders, or a tested run.",
    )
    add("--data", required=True, help="The shards that were evaluated.")
    add("--out", required=True, type=Path, metavar="STUDY", help="A new folder.")
    add(
        "--against",
        type=Path,
        nargs="+",
        metavar="PREDICTIONS",
        help="A second model's. Default: the dataset's own explanations.",
    )
    add(
        "--names", nargs="+", metavar="NAME", help="Of the one or two models. Default: their runs'."
    )
    add("--size", type=count, default=300, help="Examples of each task. Default: 300.")
    add("--raters", type=count, default=5, help="Kept ratings for each. Default: 5.")
    add("--seed", type=int, default=0, help="Decides which are drawn. Default: 0.")
    add("--split", choices=SPLITS, help="Default: the one that the predictions are from.")

    serve = steps.add_parser("serve", help="host the form")
    add = serve.add_argument
    add("study", type=Path, metavar="STUDY", help="The --out of `ofax study build`.")
    add("--per-rater", type=count, help="Give the completion code after this many items.")
    add("--completion-code", metavar="CODE", help="The study's own, as Prolific gives you one.")
    add(
        "--return-url",
        metavar="URL",
        help="The way back for a rater who has finished; {code} is filled in. Default: Prolific's.",
    )
    add_address(serve)

    score = steps.add_parser("score", help="give the paper's tables")
    score.add_argument(
        "ratings",
        type=Path,
        metavar="FILE",
        help="A study's folder, database or ratings.csv, or a Mechanical Turk export.",
    )
    score.add_argument(
        "--log-to", type=Path, metavar="RUN", help="Also log the figures to this run in MLflow."
    )
    for step in (serve, score):
        step.add_argument(
            "--exclude-raters",
            type=Path,
            metavar="FILE",
            help="Participants' ids or raters' codes, one to a line, whose ratings do not count.",
        )
    add_flags(score, Measuring)
    score.add_argument("--data", help="Shards with the rated rows' pictures, for --judge.")
    add_formats(score, RENDERERS)


def run(arguments: argparse.Namespace) -> None:
    {"build": _build, "serve": _serve, "score": _score}[arguments.step](arguments)


def _build(arguments: argparse.Namespace) -> None:
    from ofax.jobs.study import build_study

    items = build_study(**keywords(arguments, "step"))
    show(f"Wrote {items} items. Host them with: ofax study serve {arguments.out}")


def _serve(arguments: argparse.Namespace) -> None:
    from ofax.common.web import address_of, listen, run_server
    from ofax.jobs.study import open_study
    from ofax.study.serve import create_app

    with (
        listen(arguments.host, arguments.port) as listener,  # First, so a failure stores nothing.
        open_study(**keywords(arguments, "step", "host", "port")) as (study, excluded),
    ):
        address = address_of(listener, arguments.host)
        form = f"{address}/rate/{study.settings['rater_key']}/"
        show(f"For raters:    {form}\nFor Prolific:  {form}?PROLIFIC_PID={{{{%PROLIFIC_PID%}}}}")
        show(f"For you alone: {address}/results/{study.settings['results_key']}/")
        run_server(create_app(study, excluded), listener, connections=1000)


def _score(arguments: argparse.Namespace) -> None:
    from ofax.jobs.study import log_study, score_ratings
    from ofax.study.score import render_study

    scoring = Scoring.parse(given_settings(arguments, Measuring))
    result = score_ratings(arguments.ratings, scoring, arguments.exclude_raters, arguments.data)
    if arguments.json and result["excluded_ratings"]:
        log.info(f"{result['excluded_ratings']:,} ratings by excluded raters are left out.")
    print_result(arguments, result, lambda: render_study(result, arguments.format))
    if arguments.log_to:
        log_study(arguments.log_to, result)
