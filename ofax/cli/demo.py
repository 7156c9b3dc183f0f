"""Draws scenes in the three raw formats, and takes them the way that real data goes: shard,
train combined under DeepSpeed, test on unseen scenes, register. Any training flag may be added.
"""

import argparse

from ofax.common.console import table
from trainer.config import TrainConfig
from trainer.flags import add_training_flags, training_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-only", action="store_true", help="Stop after drawing and sharding.")
    add_training_flags(parser, without=("task", "data"))


def run(arguments: argparse.Namespace) -> int:
    config = training_config(arguments, task="combined", out="runs/demo", register="ofax-demo")

    from trainer.data import make_demo_data

    if arguments.data_only:
        make_demo_data(config.run_folder, config.seed)
        print(f"The raw files are in {config.run_folder / 'source'}, the shards in {config.shards}")
        return 0

    from trainer.command import train
    from trainer.distributed.launch import launch
    from trainer.run_folder import RunFolder

    status = launch(1, train, config)
    if config.test and RunFolder(config.run_folder).info()["finished"]:
        _show_around(config)
    return status


def _show_around(config: TrainConfig) -> None:
    from datasets_wds.stream import stream
    from ofax.evaluation.predictions import PREDICTIONS, read_predictions
    from ofax.evaluation.score import SCORES, read_scores
    from ofax.tasks import get_task
    from ofax.tracking.store import store_for_run, without_password
    from trainer.data import open_data
    from trainer.run_folder import RunFolder

    folder, accuracies = RunFolder(config.run_folder), []
    print("\nSome answers about unseen scenes:")
    for task, dataset in open_data(config).held_out("test").items():
        out = folder.evaluation(task, "test")
        for example, row in zip(
            stream(dataset), read_predictions(out / PREDICTIONS)[:2], strict=False
        ):
            mark = "right" if row.credit else "wrong"
            print(f"  {task:8}{get_task(task).text(example)}")
            print(f"  {'':8}-> {row.answer} because {row.explanation}  ({mark})")
        result = read_scores(out / SCORES)["tasks"][task]
        accuracies.append([task, f"{result['accuracy']:.1f}", str(result["rows"])])
    picture = max((folder.path / "source/vqax/images").iterdir())
    print(
        f"\n{table(['task', 'test accuracy', 'questions'], accuracies)}\n\n"
        f"Ask it:       ofax predict --model {folder.model} --task vqax --image {picture} "
        '--text "What colour is the shape?"\n'
        f"Read more:    {folder.evaluation('vcr', 'test') / 'report.html'}\n"
        "Open MLflow:  mlflow ui --backend-store-uri "
        f"{without_password(store_for_run(folder.path))}"
    )
