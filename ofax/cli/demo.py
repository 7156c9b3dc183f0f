"""Draws scenes in the three raw formats, and takes them the way that real data goes: shard,
train combined under DeepSpeed, test on unseen scenes, register. Any training flag may be added.
"""

import argparse

from ofax.cli.flags import add_training_flags, training_config
from ofax.cli.train import exit_status
from ofax.common.console import only_bars_and_warnings, show, table
from ofax.jobs.train import start
from ofax.replies import boxes_in_words, in_words
from trainer.settings.config import TrainConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = add_training_flags(parser, without=("task", "data"))
    own.add_argument("--data-only", action="store_true", help="Stop after drawing and sharding.")


def run(arguments: argparse.Namespace) -> int:
    config = training_config(arguments, task="combined", out="runs/demo", register="ofax-demo")

    from trainer.data import make_demo_data

    if arguments.data_only:
        make_demo_data(config.run_folder, config.seed)
        show(f"The raw files are in {config.run_folder / 'source'}, the shards in {config.shards}")
        return 0

    show("Drawing scenes, then training, testing and registering. It takes a few minutes.")
    with only_bars_and_warnings():
        result = start(config, 1)
    if config.test and result.finished:
        _show_around(config)
    return exit_status(result)


def _show_around(config: TrainConfig) -> None:
    """One screen, which ends with the model's own words."""
    from ofax.evaluation.folder import SCORES, read_scores
    from ofax.evaluation.predictions import PREDICTIONS, read_predictions
    from trainer.run.folder import RunFolder
    from trainer.run.tracking import mlflow_command

    folder = RunFolder(config.run_folder)
    accuracies = []
    answers = []
    for task in config.tasks:
        out = folder.evaluation(task, "test")
        result = read_scores(out / SCORES)["tasks"][task]
        row = read_predictions(out / PREDICTIONS)[0]
        accuracies.append([task, f"{result['accuracy']:.1f}", str(result["rows"])])
        reply = in_words(row.said.answer, row.said.explanation, row.said.choice)
        answers.append(f"  {task:8}{row.rules.reference(row.example.question)}")
        answers.append(f"  {'':8}{reply} [{'right' if row.credit else 'wrong'}]")
        if row.said.evidence:
            answers.append(f"  {'':8}Boxes: {boxes_in_words(row.said.evidence)}")
    picture = max((folder.path / "source/vqax/images").iterdir())
    show(
        f"\n{table(['task', 'test accuracy', 'questions'], accuracies)}\n\n"
        f"Ask it:       ofax predict --model {folder.model} --task vqax --image {picture} "
        '--text "What colour is the shape?"\n'
        f"Read more:    {folder.evaluation('vqax', 'test') / 'report.html'}\n"
        f"Open MLflow:  {mlflow_command(folder)}\n\n"
        "Three answers about scenes that it has never seen:\n" + "\n".join(answers)
    )
