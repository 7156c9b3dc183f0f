"""Estimates the memory that each rank needs under each ZeRO stage, without loading any weights,
and prints a command that fits.
"""

import argparse
import functools
from typing import TYPE_CHECKING, Any

from ofax.cli.arguments import add_json, count
from ofax.cli.flags import add_training_flags, given_settings
from ofax.common.console import print_json, show, table
from ofax.errors import OfaxError
from trainer.settings.config import TrainConfig, read_settings, resolve

if TYPE_CHECKING:
    from trainer.hardware.plan import Planner

_RANKS_OF_A_MACHINE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = add_training_flags(parser)
    add = own.add_argument
    add("--ranks", type=count, required=True, help="Processes over all machines, one per GPU.")
    add("--memory-gb", type=float, required=True, metavar="G", help="What each rank has, in GiB.")
    add("--device", choices=("cuda", "cpu"), help="What the ranks run on. Default: this machine's.")
    add_json(own)


def run(arguments: argparse.Namespace) -> None:
    import torch

    from ofax.common.hardware import choose_precision, local_device
    from trainer.hardware.plan import Planner
    from trainer.settings.choosing import ADAPTERS, choose_for_model
    from trainer.settings.survey import start_of

    if not 0 < arguments.memory_gb < float("inf"):
        raise OfaxError("--memory-gb must be above 0.")
    in_file = read_settings(arguments.config) if arguments.config else {}
    placeholders = {"task": "combined", "data": "SHARDS"}
    flags: dict[str, Any] = {k: v for k, v in placeholders.items() if not in_file.get(k)}
    flags |= given_settings(arguments, TrainConfig)
    config = resolve(flags, arguments.config)
    config = choose_for_model(config, functools.partial(start_of, config))
    if (
        config.fit_schedule
        and not config.stated("batch_size")
        and ADAPTERS.batch_size % arguments.ranks
    ):
        flags["batch_size"] = arguments.ranks  # These ranks could not share a small table's step.
        config = config.replace(batch_size=arguments.ranks)
    device = arguments.device or local_device().type
    assumed = config.precision == "auto" and device == "cuda" and not torch.cuda.is_available()
    if config.precision == "auto":
        flags["precision"] = "bf16" if assumed else choose_precision("auto", torch.device(device))
        config = config.replace(precision=flags["precision"])
    planner = Planner(arguments.ranks, arguments.memory_gb, on_gpu=device == "cuda")
    if arguments.config:
        flags = {"config": arguments.config, **flags}
    plan = _plan(planner, config, flags)
    if arguments.json:
        print_json(plan)
        return
    micro_batch = plan["micro_batch_size"] or config.micro_size(arguments.ranks)
    show(
        f"{config.model}: {plan['parameters']:,} parameters, of which "
        f"{plan['trained_parameters']:,} train.\n{arguments.ranks} {device} rank(s), micro-batches "
        f"of {micro_batch}, {config.precision}:\n\n{_describe(plan, arguments.memory_gb)}"
    )
    if assumed:
        show("That assumes bf16. For a GPU without it, such as a T4, plan with --precision fp16.")


def _plan(planner: "Planner", config: TrainConfig, flags: dict[str, Any]) -> dict[str, Any]:
    from trainer.hardware.plan import HEADROOM

    choice = planner.choose(config)
    changes = choice.changes if choice else {}
    if choice:
        config = config.replace(micro_batch_size=changes["micro_batch_size"])
    weights = planner.footprint(config).weights
    return {
        "parameters": weights.trained + weights.frozen,
        "trained_parameters": weights.trained,
        "stages": {
            stage: {"memory_gb": gib, "fits": gib <= HEADROOM * planner.memory_gib}
            for stage, gib in planner.by_stage(config).items()
        },
        "micro_batch_size": changes.get("micro_batch_size"),
        "zero_stage": changes.get("zero_stage"),
        "precision": config.precision,
        "command": _command(planner.ranks, flags | changes) if choice else None,
        "command_memory_gb": choice.gib if choice else None,
    }


def _command(ranks: int, flags: dict[str, Any]) -> str:
    from trainer.hardware.plan import as_flags

    if ranks <= _RANKS_OF_A_MACHINE:
        return f"ofax train --ranks {ranks} {as_flags(flags)}"
    return f"deepspeed --hostfile HOSTS trainer/main.py {as_flags(flags)}"


def _describe(plan: dict[str, Any], memory_gb: float) -> str:
    from trainer.hardware.plan import HEADROOM, LAST_RESORTS

    rows = [
        [str(stage), f"{found['memory_gb']:.1f}", "yes" if found["fits"] else "no"]
        for stage, found in plan["stages"].items()
    ]
    stages = table(["ZeRO stage", "GiB per rank", f"fits {HEADROOM:.0%} of {memory_gb:g}"], rows)
    if not plan["command"]:
        return f"{stages}\n\nNo setting fits. {LAST_RESORTS}"
    needed = f"This needs about {plan['command_memory_gb']:.1f} GiB per rank:"
    return f"{stages}\n\n{needed}\n  {plan['command']}"
