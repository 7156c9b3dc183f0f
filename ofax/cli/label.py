"""Has a model explain the known answer of each training row that has no explanation, and writes
new shards with the explanations that pass. The same command resumes after an interruption.
"""

import argparse
from pathlib import Path

from ofax.cli.arguments import (
    add_caching,
    add_decoding,
    add_json,
    add_judge,
    add_model,
    count,
    keywords,
)
from ofax.common.console import log, print_json
from ofax.jobs.label import label
from ofax.models.options import REMOTE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, help="The --out of `ofax shard`, or its address.")
    add("--task", required=True, help="One task, several as in vqax,mine, or combined.")
    add("--out", required=True, type=Path, metavar="DATA2", help="The folder for the new shards.")
    add(
        "--min-confidence",
        type=float,
        metavar="P",
        help="Keep a label only if the model finds the known answer this likely. Default: 0.5.",
    )
    add_judge(parser, "Keep a label only if this model finds it true of the picture.")
    add("--min-judged", type=float, metavar="N", help="The least rating to keep. Default: 50.")
    add("--ranks", type=count, help="Processes, one per GPU. Default: 1.")
    add("--batch-size", type=count, help="Examples per pass. Default: 16, or on a GPU what fits.")
    add_model(parser)
    add_decoding(parser, without=["min_confidence"])
    add_caching(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.jobs.labelling import FILTERS

    if not (result := label(**keywords(arguments))):  # Only the first rank has it.
        return
    if arguments.json:
        print_json(result)
        return
    for task, found in result["tasks"].items():
        lacking, dropped = found["without_explanation"], found["dropped"]
        print(
            f"{task}: {lacking:,} of {found['rows']:,} training rows had no explanation, and "
            f"{found['labelled']:,} are now model-labelled."
        )
        for name, number in dropped.items():
            print(f"  dropped {number:,}: {FILTERS[name]}")
        if 2 * dropped["unlikely"] > lacking and not arguments.model.startswith(REMOTE):
            log.warning(
                "An untuned model may spell answers in its own way, and so find yours unlikely. "
                "Try --rank-answers. A lower --min-confidence filters the saved labels anew."
            )
    print(f"The shards, and lists of what was dropped, are in {arguments.out}")
