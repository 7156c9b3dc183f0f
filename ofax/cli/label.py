"""Has a model explain the known answer of each training row that has no explanation, and writes
new shards with the explanations that pass. The same command resumes after an interruption.
"""

import argparse

from ofax.cli.arguments import add_json, keywords
from ofax.cli.flags import add_flags
from ofax.common.console import log, print_json, show
from ofax.jobs.label import label
from ofax.jobs.settings import Labelling
from ofax.models.options import REMOTE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Labelling)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.jobs.labelling import FILTERS

    result = label(**keywords(arguments))
    if not result:  # Only the first rank has it.
        return
    if arguments.json:
        print_json(result)
        return
    for task, found in result["tasks"].items():
        lacking, dropped = found["without_explanation"], found["dropped"]
        show(
            f"{task}: {lacking:,} of {found['rows']:,} training rows had no explanation, and "
            f"{found['labelled']:,} are now model-labelled."
        )
        for name, number in dropped.items():
            show(f"  dropped {number:,}: {FILTERS[name]}")
        if 2 * dropped["unlikely"] > lacking and not arguments.model.startswith(REMOTE):
            log.warning(
                "An untuned model may spell answers in its own way, and so find yours unlikely. "
                "Try --rank-answers. A lower --min-confidence filters the saved labels anew."
            )
    show(f"The shards, and lists of what was dropped, are in {arguments.out}")
