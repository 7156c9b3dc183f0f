"""Runs a model over a split, and writes predictions.jsonl, scores.json and report.html. The same
command resumes after an interruption.
"""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_json, add_model, add_scoring, count, model_options, scoring
from ofax.common.console import print_json
from ofax.records import SPLITS
from ofax.tasks import task_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, help="The --out of `ofax shard`, or its address.")
    add("--task", required=True, help="One task, several as in vqax,mine, or combined.")
    add("--split", required=True, choices=SPLITS)
    add("--out", required=True, type=Path, metavar="DIR")
    add("--ranks", type=count, default=1, help="Processes, one per GPU. Default: 1.")
    add("--batch-size", type=count, help="Examples per pass. Default: 16, or on a GPU what fits.")
    add_model(parser)
    add_scoring(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from trainer.distributed.launch import launch

    return launch(arguments.ranks, _evaluate, arguments)


def _evaluate(arguments: argparse.Namespace) -> None:
    from datasets_wds.dataset import ShardDataset
    from ofax.common.hardware import tune_allocator
    from ofax.evaluation.tables import render_scores
    from ofax.predict import Predictor
    from sharding.manifest import read_manifest
    from sharding.storage import Storage
    from trainer.distributed.ranks import join
    from trainer.evaluate import generate, score_folders

    ranks, storage = join(), Storage(arguments.data)
    datasets = {
        task: ShardDataset(storage, read_manifest(storage, task), arguments.split)
        for task in task_names(arguments.task)
    }
    predictor = Predictor.load(model_options(arguments), arguments.precision)
    tune_allocator(ranks.device, return_freed=False)
    generate(predictor, datasets, arguments.out, ranks, arguments.batch_size)
    if ranks.first:
        model = Path(arguments.model)
        run = next((path for path in (model, model.parent) if (path / "run.json").is_file()), None)
        scores = score_folders({arguments.out: datasets}, scoring(arguments), run)
        if arguments.json:
            print_json(scores)
        else:
            print(f"{render_scores(scores)}\nThe report is {arguments.out / 'report.html'}")
