"""Counts, on a CPU, what a GPU would do in a training step: bf16, fused attention, real rows.

The real model and DeepSpeed engine run on tensors that have shapes and no data, and the ranks talk
through torch's fake process group. These are counts, not timings. It takes the training flags.
"""

import argparse
import dataclasses
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.counter import AsOnCuda, Operations, stand_in_for_real_tensors
from benchmarks.rows import add_source, shard_source
from datasets_wds.loader import StepLoader
from datasets_wds.stream import stream
from ofax.cli.flags import Parser, add_training_flags, training_config
from ofax.common.console import configure, print_json, run_command, table
from ofax.common.hardware import autocast
from ofax.errors import OfaxError
from ofax.models.batch import Batch
from ofax.models.ofa.block import Block
from ofax.models.ofa.config import SIZES
from ofax.models.ofa.cpu.kernels import stock_kernels
from ofax.models.ofa.model import Ofa, with_options
from ofax.models.ofa.tokenizer import new_tokenizer
from ofax.records import SPLITS
from ofax.tasks import get_task
from trainer.data import open_data
from trainer.distributed.ranks import Ranks
from trainer.engine import Engine
from trainer.hardware.plan import CONTEXT_BYTES, Planner
from trainer.hardware.zero import GIB
from trainer.settings.config import TrainConfig
from trainer.settings.ds_config import deepspeed_config

CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class StepCount:
    operations: float
    """Of a micro-batch, with its share of the optimizer's step."""
    casts: float
    waits: int
    reduced: float
    peak_gib: float


def outline(config: TrainConfig) -> Ofa:
    size = with_options(SIZES[config.model], config)
    model = Ofa.outline(size, new_tokenizer(size.vocabulary))
    model.prepare_training(config)
    return model


def without_data(model: Ofa, fake: FakeTensorMode) -> Ofa:
    with fake:
        for module in model.modules():
            held: Any
            for held in (module._parameters, module._buffers):
                for name, tensor in held.items():
                    if tensor is not None:
                        copy = torch.empty(tensor.shape, dtype=tensor.dtype)
                        trains, is_weight = tensor.requires_grad, held is module._parameters
                        held[name] = torch.nn.Parameter(copy, trains) if is_weight else copy
    return model


def count_step(config: TrainConfig, count: int) -> StepCount:
    """The first rank's second step, when the optimizer has its state."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(count), DS_ACCELERATOR="cpu")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    model, data, micro = outline(config), open_data(config), config.micro_size(count)
    loader = StepLoader(
        data.train, data.sampler, model.processor, range(1, 3), config.batch_size, micro, 0, count
    )
    steps, fake = list(loader.load()), FakeTensorMode(allow_non_fake_inputs=True)
    import deepspeed

    stand_in_for_real_tensors()
    with fake, stock_kernels(), Operations() as seen, AsOnCuda() as calls:
        ds_config = deepspeed_config(config, count)
        engine = Engine(without_data(model, fake), config, ds_config, Ranks(0, count, CPU))

        def synchronize(*_: Any) -> None:
            seen.waits += 1

        deepspeed.get_accelerator().synchronize = synchronize
        for step in steps:
            seen.counts.clear()
            seen.waits = calls.waits = seen.reduced_bytes = 0
            engine.step([batch._map(fake.from_tensor) for batch in step.batches], config.lr)
    passes = len(step.batches)
    return StepCount(
        seen.counts.total() / passes,
        seen.counts["_to_copy.default"] / passes,
        seen.waits + calls.waits,
        seen.reduced_bytes / (4 * engine.trained_parameters),
        (seen.peak_bytes + CONTEXT_BYTES) / GIB,
    )


def count_graphs(config: TrainConfig) -> dict[str, int]:
    """Compiles on one batch, and then runs every pair of lengths that the rows have."""
    model, fake, compiled, graphs_run = (
        outline(config),
        FakeTensorMode(allow_non_fake_inputs=True),
        [],
        [],
    )
    batches = one_of_each_length(model, config)

    def backend(graph: torch.fx.GraphModule, _inputs: Any) -> Callable[..., Any]:
        compiled.append(graph)

        def run(*inputs: Any) -> Any:
            graphs_run.append(graph)
            return graph(*inputs)

        return run

    eager: set[Block] = set()

    def note(block: Block, _inputs: Any, _output: Any) -> None:
        if len(graphs_run) != 1:  # None ran, or the block was broken into several.
            eager.add(block)
        graphs_run.clear()

    without_data(model, fake).set_compiled(True, backend)
    for block in model.modules():
        if isinstance(block, Block):
            block.register_forward_hook(note)
    counts = []
    with stock_kernels(), autocast(config.precision, CPU):
        for batch in batches:
            with fake:
                model(batch._map(fake.from_tensor))
            counts.append(len(compiled))
    recompiles = counts[-1] - counts[0]
    return {
        "graphs": counts[0],
        "recompiles": recompiles,
        "eager_blocks": len(eager),
        "lengths": len(counts),
    }


def one_of_each_length(model: Ofa, config: TrainConfig) -> list[Batch]:
    """A micro-batch is as long as its longest prompt and its longest target, of any two rows.
    The model pads both to multiples of 8, so one row stands for all that get the same length.
    """
    data, processor = open_data(config), model.processor
    sources, targets, image = {}, {}, None
    for split in SPLITS:
        for name, dataset in data.held_out(split).items():
            for example in stream(dataset):
                task, image = get_task(name), image or processor.prepare_image(example.image)
                row = processor.encode(task.prompt(example, task.target(example)), image)
                sources[-(-(len(row.source) + model.config.grid**2) // 8)] = row.source
                targets[-(-len(row.target) // 8)] = row.target
    pairs = [(source, next(iter(targets.values()))) for source in sources.values()]
    pairs += [(next(iter(sources.values())), target) for target in targets.values()]
    micro = config.micro_size(1)
    rows = [[dataclasses.replace(row, source=s, target=t)] * micro for s, t in pairs]
    return [Batch(processor.collate(same), torch.zeros(0), ()) for same in rows]


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Each count has a process, since a process has one group of ranks."""
    with multiprocessing.get_context("spawn").Pool(1, configure) as pool:
        return pool.apply(function, arguments)


def census(config: TrainConfig, memory_gb: float) -> dict[str, Any]:
    planner = Planner(1, memory_gb, on_gpu=True)
    default = planner.quickest(config)
    if default is None:
        raise OfaxError(f"This run does not fit {memory_gb:g} GiB. Raise --memory-gb.")
    small = config.replace(micro_batch_size=4)
    alone, spread = apart(count_step, default, 1), apart(count_step, small, 8)
    planned = planner.needs(default.replace(eval_every=0))
    return {
        "micro_batch_size": default.micro_batch_size,
        "operations_per_micro_batch": round(alone.operations),
        "casts_per_micro_batch": round(alone.casts),
        "operations_per_example": round(alone.operations / default.micro_size(1)),
        "device_waits_per_step": max(alone.waits, spread.waits),
        **apart(count_graphs, default),
        "reduced_bytes_over_gradient_bytes": round(spread.reduced, 3),
        "counted_memory_gb": round(alone.peak_gib, 2),
        "planned_memory_gb": round(planned, 2),
    }


def main() -> None:
    parser = Parser(description=__doc__)
    add_source(parser)
    parser.add_argument("--memory-gb", type=float, default=80, help="Of the GPU. Default: 80.")
    parser.add_argument("--json", action="store_true")
    add_training_flags(parser)
    arguments: argparse.Namespace = parser.parse()
    with tempfile.TemporaryDirectory() as scratch:
        data = getattr(arguments, "data", None) or shard_source(arguments, Path(scratch))
        config = training_config(arguments, task="combined", data=str(data), precision="bf16")
        counts = census(config, arguments.memory_gb)
    if arguments.json:
        print_json(counts)
    else:
        print(table(["counted", ""], [[k.replace("_", " "), f"{v:,}"] for k, v in counts.items()]))


if __name__ == "__main__":
    sys.exit(run_command(main))
