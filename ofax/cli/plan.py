"""Estimates the memory that each rank needs under each ZeRO stage, without loading any weights,
and prints a command that fits.
"""

import argparse

from ofax.cli.arguments import add_json, count
from ofax.cli.flags import add_training_flags, given_settings
from ofax.common.console import print_json, table
from ofax.errors import OfaxError
from trainer.settings.config import TrainConfig, read_settings, resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = add_training_flags(parser)
    add = own.add_argument
    add("--ranks", type=count, required=True, help="Processes over all machines, one per GPU.")
    add("--memory-gb", type=float, required=True, metavar="G", help="What each rank has, in GiB.")
    add("--device", choices=("cuda", "cpu"), help="What the ranks run on. Default: this machine's.")
    add_json(own)


def run(arguments: argparse.Namespace) -> int:
    import torch

    from ofax.common.hardware import choose_precision, local_device
    from trainer.hardware.plan import HEADROOM, LAST_RESORTS, Planner, as_flags

    if not 0 < arguments.memory_gb < float("inf"):
        raise OfaxError("--memory-gb must be above 0.")
    in_file = read_settings(arguments.config) if arguments.config else {}
    flags = {k: v for k, v in {"task": "combined", "data": "SHARDS"}.items() if not in_file.get(k)}
    flags |= given_settings(arguments, TrainConfig)
    config, device = resolve(flags, arguments.config), arguments.device or local_device().type
    planner, assumed = Planner(arguments.ranks, arguments.memory_gb, device == "cuda"), False
    if config.precision == "auto":
        assumed = device == "cuda" and not torch.cuda.is_available()
        flags["precision"] = "bf16" if assumed else choose_precision("auto", torch.device(device))
        config = config.replace(precision=flags["precision"])
    chosen = planner.choose(config)
    changes = chosen[0] if chosen else {}
    config = config.replace(
        micro_batch_size=changes.get("micro_batch_size", config.micro_batch_size)
    )
    needs = planner.by_stage(config)
    command = None
    if chosen:
        settings = {
            **({"config": arguments.config} if arguments.config else {}),
            **flags,
            **chosen[0],
        }
        one_machine, several = "ofax train --ranks", "deepspeed --hostfile HOSTS trainer/main.py"
        start = f"{one_machine} {arguments.ranks}" if arguments.ranks <= 8 else several
        command = f"{start} {as_flags(settings)}"
    model, limit = planner.footprint(config).weights, HEADROOM * arguments.memory_gb
    if arguments.json:
        print_json(
            {
                "parameters": model.trained + model.frozen,
                "trained_parameters": model.trained,
                "stages": {s: {"memory_gb": gib, "fits": gib <= limit} for s, gib in needs.items()},
                "micro_batch_size": changes.get("micro_batch_size"),
                "zero_stage": changes.get("zero_stage"),
                "precision": config.precision,
                "command": command,
                "command_memory_gb": chosen and chosen[1],
            }
        )
        return 0
    print(
        f"{config.model}: {model.trained + model.frozen:,} parameters, of which {model.trained:,} "
        f"train.\n{arguments.ranks} {device} rank(s), micro-batches of "
        f"{config.micro_size(arguments.ranks)}, {config.precision}:\n"
    )
    rows = [[str(s), f"{gib:.1f}", "yes" if gib <= limit else "no"] for s, gib in needs.items()]
    print(
        table(
            ["ZeRO stage", "GiB per rank", f"fits {HEADROOM:.0%} of {arguments.memory_gb:g}"], rows
        )
    )
    if chosen:
        print(f"\nThis needs about {chosen[1]:.1f} GiB per rank:\n  {command}")
    else:
        print(f"\nNo setting fits. {LAST_RESORTS}")
    if assumed:
        print("That assumes bf16. For a GPU without it, such as a T4, plan with --precision fp16.")
    return 0
