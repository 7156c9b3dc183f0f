"""The two sides of the speed benchmark. Each lives in a process of its own, so that its peak
memory is its own, and does one piece of work whenever it is asked.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.peer import peer_generate, peer_loss, peer_model
from datasets_wds.loader import StepLoader
from datasets_wds.stream import stream
from ofax.common.console import configure
from ofax.common.hardware import (
    autocast,
    local_device,
    measure_peak,
    peak_memory,
    reliable_kernels,
    tune_allocator,
)
from ofax.models.base import Backbone
from ofax.models.batch import Batch
from ofax.models.decoding import Search
from ofax.models.loading import load_model
from ofax.models.ofa.config import EOS
from ofax.models.options import Decoding
from ofax.predict import Predictor
from ofax.predict.local import LocalModel
from ofax.records import Prompt
from ofax.tasks import get_task
from trainer.data import open_data
from trainer.distributed.ranks import join
from trainer.objectives.likelihood import summed_loss
from trainer.settings.config import TrainConfig
from trainer.setup import build_engine, open_run, start_loader

TOKENS, GENERATED_ROWS, GENERATION_BATCH = 20, 16, 8

Checked = tuple[float, list[list[int]]]
"""A loss and some generated texts, on which both sides must agree."""
Turn = tuple[float, dict[str, float]]
"""A step's seconds, and notes on it."""


class Side:
    def __init__(self, config: TrainConfig) -> None:
        self.config, self.device, self.data = config, local_device(), open_data(config)
        self.stack = ExitStack()
        model = load_model(config)
        self.model: Any = model
        self.processor = model.processor
        task = get_task("esnlive")
        tests = self.data.held_out("test")
        self.test_rows = map(task.prompt, stream(tests["esnlive"]) if "esnlive" in tests else ())

    def prompts(self, step: int) -> list[Prompt]:
        draws = self.data.sampler.step(step + 1, self.config.batch_size)
        pairs = [(get_task(task), self.data.train[task][index]) for task, index, _ in draws]
        return [task.prompt(example, task.target(example)) for task, example in pairs]

    def spare(self) -> list[Prompt]:
        """Two rows that training never sees, so that checking on them fills no cache."""
        name = self.config.tasks[0]
        task, rows = get_task(name), stream(self.data.held_out("val")[name])
        return [task.prompt(row, task.target(row)) for row in itertools.islice(rows, 2)]

    def timed(self, work: Callable[[], Any]) -> tuple[float, Any]:
        began = time.perf_counter()
        result = work()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began, result

    def check_batch(self) -> Batch:
        return next(self.processor.batches(self.prompts(0)[:2], 2)).to(self.device)

    def memory(self) -> float:
        return peak_memory(self.device) / 2**30


class Ours(Side):
    """The product's own path: its loader and worker, and the DeepSpeed engine."""

    def check(self) -> Checked:
        batch, model = self.check_batch(), self.model.to(self.device)
        with model.inference():
            loss = summed_loss(model(batch), batch.targets, 0.1) / len(batch.targets)
            return loss.item(), _greedy(model, batch)

    def start_training(self) -> None:
        self.model, setup = None, self.stack.enter_context(open_run(self.config, join()))
        self.engine = build_engine(setup)
        self.steps = self.stack.enter_context(start_loader(setup, self.engine))

    def stop_compiling(self) -> None:
        self.engine.model.set_compiled(False)

    def train(self, _step: int) -> Turn:
        waited, step = self.timed(lambda: next(self.steps))
        engine = self.engine

        def work() -> None:
            batches = engine.objective.prepare(step, engine.ranks, engine.whole_model)
            engine.step(batches, self.config.lr)

        seconds = waited + self.timed(work)[0]
        flops = sum(self.engine.model.flops(batch) or 0 for batch in step.batches)
        peak = measure_peak(self.config.precision, self.device)
        notes = {"data wait": waited / seconds, "share of the peak": flops / seconds / peak}
        return seconds, {**notes, "micro-batch": self.engine.micro_batch_size}

    def generate(self, _turn: int) -> tuple[float, dict[int, list[int]]]:
        prompts = list(itertools.islice(self.test_rows, GENERATED_ROWS))
        tune_allocator(self.device, return_freed=False)  # As `ofax evaluate` does.

        def work() -> dict[int, list[int]]:
            said: dict[int, list[int]] = {}
            with self.model.inference(), autocast(self.config.precision, self.device):
                for batch in self.processor.batches(prompts, GENERATION_BATCH):
                    said |= zip(batch.rows, _greedy(self.model, batch.to(self.device)), strict=True)
            return said

        return self.timed(work)

    def rank(self, turn: int) -> list[float]:
        """Seconds for a VCR row: greedily, and with its four choices ranked."""
        rows = itertools.islice(stream(self.data.held_out("test")["vcr"]), 8 * turn, 8 * turn + 8)
        examples = list(rows)
        self.model.revise(max_new_tokens=TOKENS)
        tune_allocator(self.device, return_freed=False)
        local = LocalModel(self.model.to(self.device), self.config.precision, self.device)
        predictors = [Predictor(local, Decoding(rank_answers=on)) for on in (False, True)]
        if turn == 0:
            predictors[1].predict(examples)  # The first pass also pays for its memory.
        return [self.timed(partial(each.predict, examples))[0] / 8 for each in predictors]

    def loader_rate(self) -> float:
        """Examples per second from one core."""
        loader = StepLoader(self.data.train, self.data.sampler, self.processor, range(1, 17), 16, 4)
        return 256 / self.timed(lambda: sum(1 for _ in loader.load()))[0]


class Peer(Side):
    """Rows stay in the order in which they came, and preparing them is not timed."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.model = peer_model(self.model).to(self.device).eval()

    def in_order(self, prompts: list[Prompt], size: int) -> list[Batch]:
        groups = (prompts[start : start + size] for start in range(0, len(prompts), size))
        return [next(self.processor.batches(group, size)) for group in groups]

    @torch.no_grad()
    @reliable_kernels()
    def check(self) -> Checked:
        batch = self.check_batch()
        return peer_loss(self.model, batch).item() / len(batch.targets), peer_generate(
            self.model, batch, TOKENS
        )

    def start_training(self) -> None:
        self.model.train()
        for module in self.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eval()
        self.trained = [
            parameter for parameter in self.model.parameters() if parameter.requires_grad
        ]
        self.optimizer = torch.optim.AdamW(self.trained, self.config.lr)

    def take_micro_batches_of(self, size: int) -> None:
        self.config = self.config.replace(micro_batch_size=size)
        self.optimizer.zero_grad()  # A step that ran out of memory has left some.

    def train(self, step: int) -> Turn:
        batches = self.in_order(self.prompts(step), self.config.micro_size(1))
        tokens = sum(len(batch.targets) for batch in batches)

        def work() -> dict[str, float]:
            for batch in batches:
                with autocast(self.config.precision, self.device):
                    loss = peer_loss(self.model, batch.to(self.device))
                (loss / tokens).backward()
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            return {}

        return self.timed(work)

    def generate(self, _turn: int) -> tuple[float, dict[int, list[int]]]:
        batches = self.in_order(
            list(itertools.islice(self.test_rows, GENERATED_ROWS)), GENERATION_BATCH
        )

        def work() -> dict[int, list[int]]:
            said: dict[int, list[int]] = {}
            with torch.no_grad(), autocast(self.config.precision, self.device):
                for batch in batches:
                    rows = [len(said) + row for row in batch.rows]
                    said |= zip(
                        rows, peer_generate(self.model, batch.to(self.device), TOKENS), strict=True
                    )
            return said

        return self.timed(work)


def work_on_request(kind: type[Side], config: TrainConfig, pipe: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A peer must not print into --json.
    configure()
    side = kind(config)
    with side.stack:
        while request := pipe.recv():
            try:
                pipe.send(getattr(side, request[0])(*request[1:]))
            except torch.OutOfMemoryError:
                pipe.send(None)


def _greedy(model: Backbone, batch: Batch) -> list[list[int]]:
    """As the peer's outputs are: with an end token also where they were cut off."""
    outputs = model.generate(batch, Search(TOKENS))
    return [output.ids + [EOS] * (not output.ended([EOS])) for output in outputs]
