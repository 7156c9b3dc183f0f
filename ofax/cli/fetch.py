"""Downloads all that a run and its evaluation need, for nodes without network. Give it the run's
own flags, on a machine that shares their caches.
"""

import argparse

from ofax.cli import train
from ofax.cli.flags import training_config
from ofax.common.console import log, print_json, show, table

add_arguments = train.add_arguments


def run(arguments: argparse.Namespace) -> None:
    config = training_config(arguments, task="combined")
    if config.data is None and config.model == "nano":
        log.info("No --data, so this fetches what the demo needs. For a real run, give its flags.")

    from ofax.evaluation.metrics.base import Unavailable
    from ofax.evaluation.metrics.bertscore import BertScore, describe_model
    from ofax.evaluation.metrics.java import java_command
    from ofax.models.loading import load_model

    load_model(config)  # Opening each is also the proof that it came whole.
    BertScore("cpu", config.bertscore_model)
    try:
        java_command()
    except Unavailable as reason:
        log.warning(f"The n-gram metrics will not run here. {reason}")
    fetched = {"model": config.model, "bertscore": describe_model(config.bertscore_model)}
    if arguments.json:
        print_json(fetched)
    else:
        show(table(["Ready without network:", ""], [list(pair) for pair in fetched.items()], 2))
