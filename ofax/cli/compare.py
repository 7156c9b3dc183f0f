"""Scores two systems on the same rows, and gives the second's lead, with intervals."""

import argparse
from pathlib import Path

from ofax.cli.arguments import scoring
from ofax.cli.results import add_result_options, load_results
from ofax.common.console import log, print_json
from ofax.common.text import read_json_object
from ofax.evaluation.tables import RENDERERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions", type=Path, nargs=2, metavar="PREDICTIONS", help="Two files or folders."
    )
    add_result_options(parser, tuple(RENDERERS))


def run(arguments: argparse.Namespace) -> None:
    from ofax.evaluation.compare import compare, render_comparison
    from ofax.evaluation.score import SCORES, read_scores

    paths = arguments.predictions
    beside = [(path if path.is_dir() else path.parent) / SCORES for path in paths]
    ours = [path for path in beside if path.is_file() and "protocol" in read_json_object(path)]
    earlier = [read_scores(path)["protocol"] for path in ours]
    how = scoring(arguments, earlier[0] if len(set(earlier)) == 1 else "ofax")
    first, second = (load_results(path, arguments) for path in paths)
    result = compare(first, second, how)
    if len(set(earlier)) > 1:
        result["warnings"].append(
            f"The two were scored under different protocols ({earlier[0]} and {earlier[1]}), so "
            f"their {SCORES} cannot be compared. Here both are scored anew under {how.protocol}."
        )
    if arguments.json:
        for warning in result["warnings"]:
            log.warning(warning)
        print_json(result)
    else:
        print(render_comparison(result, arguments.format), end="")
