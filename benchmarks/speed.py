"""Times ofax beside the OFA makers' own model, beside TRL, and beside itself.

The ratio is the peer's figure over ours, so above 1 ofax does better. Both sides get the same
weights, rows, precision and threads, take turns, and must first agree on a loss.
"""

import argparse
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from ofax.common.console import configure, print_json, run_command, table

configure()  # Before torch is imported, as in the product.

import torch

from benchmarks import peer, serving, sharing, trl_peer
from benchmarks.rows import add_source, shard_source
from benchmarks.sides import GENERATED_ROWS, TOKENS, Checked, Ours, Peer, Turn
from benchmarks.turns import Call, line, started
from ofax.common.hardware import has_native_bf16, local_device
from ofax.errors import OfaxError
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.models.store import save_model
from trainer.settings.config import TrainConfig, resolve

CASES: tuple[str, ...] = ("train-tiny", "train-base", "train-large", "generate", "defaults")
CASES += ("trl", "rank", "reward", "serve", "shared", "shared-trl", "shared-evaluate", "shared-ofa")


class Bench:
    def __init__(self, scratch: Path, repeats: int, precision: str, on_gpu: bool) -> None:
        self.scratch = scratch
        self.repeats = repeats
        self.precision = precision
        self.on_gpu = on_gpu
        self.runs = 0
        self.base_seconds: list[float] = []

    def config(self, size: str, **changes: Any) -> TrainConfig:
        folder, self.runs = self.scratch / size, self.runs + 1
        if not folder.exists():
            torch.manual_seed(0)
            resolution = 256 if size == "tiny" else 480
            model = load_model(ModelOptions(model=size, from_scratch=True, resolution=resolution))
            for parameter in model.parameters():  # Or every generated text would be the same.
                parameter.data.mul_(3 if parameter.ndim == 2 else 0.5 if parameter.ndim == 4 else 1)
            model.pretrained = True  # It stands for published weights, with their frozen parts.
            save_model(model, folder, {})
        settings = {"task": "combined", "data": str(self.scratch / "shards"), "model": str(folder)}
        settings |= {
            "boxes": "text",
            "precision": self.precision,
            "out": str(self.scratch / f"run{self.runs}"),
        }
        return resolve(
            {**settings, "batch_size": 16, "micro_batch_size": 4, "eval_every": 0, **changes}
        )

    @contextmanager
    def both(self, size: str) -> Iterator[tuple[Call, Call]]:
        with started(Ours, self.config(size)) as ours, started(Peer, self.config(size)) as other:
            _require_agreement(ours("check"), other("check"))
            yield ours, other

    def train_at_best(self, size: str) -> Iterator[dict[str, Any]]:
        """The paper's step of 128. Each side has the whole GPU, and so they cannot take turns."""
        whole = {"batch_size": 128, "micro_batch_size": None}
        with started(Ours, self.config(size, **whole, compile=True)) as ours:
            checked = ours("check")
            ours("start_training")
            routes = {"compiled": self.warm_steps(ours, self.repeats)}
            ours("stop_compiling")
            routes["not compiled"] = self.warm_steps(ours, self.repeats)
        if not all(routes.values()):
            raise OfaxError(f"ofax's {size} does not fit this GPU. Choose a smaller case.")
        with started(Peer, self.config(size, **whole)) as other:
            _require_agreement(checked, other("check"))
            other("start_training")
            best = self.best_micro_batch(other)
            other("take_micro_batches_of", best)
            theirs = [seconds for seconds, _ in self.warm_steps(other, self.repeats)]
        for route, turns in routes.items():
            figures = line(f"train-{size}, {route}", "s per step", [s for s, _ in turns], theirs)
            yield {**figures, "notes": {**_median_notes(turns), "the peer's micro-batch": best}}

    def best_micro_batch(self, peer_side: Call) -> int:
        seconds: dict[int, float] = {}
        for size in (4, 8, 16, 32, 64):
            peer_side("take_micro_batches_of", size)
            if not (turns := self.warm_steps(peer_side, 1)):
                break
            seconds[size] = turns[0][0]
        if not seconds:
            raise OfaxError("The peer does not fit this GPU. Choose a smaller case.")
        return min(seconds, key=seconds.__getitem__)

    def warm_steps(self, side: Call, count: int) -> list[Turn]:
        """After one that is not counted. Empty if memory runs out."""
        turns = []
        for step in range(1 + count):
            if (turn := side("train", step)) is None:
                return []
            turns.append(turn)
        return turns[1:]

    def train(self, size: str) -> Iterator[dict[str, Any]]:
        if self.on_gpu:
            yield from self.train_at_best(size)
            return
        with self.both(size) as sides:
            for side in sides:
                side("start_training")
            turns = [
                [side("train", step) for side in sides]
                for step in range(self.repeats * (5 if size == "tiny" else 1))
            ]
            seconds = [[turn[index][0] for turn in turns] for index in (0, 1)]
            extras = _median_notes([ours for ours, _ in turns])
            extras["loader examples/s"] = sides[0]("loader_rate")
            yield {**line(f"train-{size}", "s per step", *seconds), "notes": extras}
            if size == "base":
                self.base_seconds = seconds[0]
                yield line("train-memory", "GiB", *([side("memory")] for side in sides))

    def generate(self) -> Iterator[dict[str, Any]]:
        with self.both("base") as sides:
            turns = [[side("generate", turn) for side in sides] for turn in range(self.repeats)]
        same = sum(ours[1][row] == other[1][row] for ours, other in turns for row in ours[1])
        seconds = [[turn[index][0] / GENERATED_ROWS for turn in turns] for index in (0, 1)]
        notes = {"share of rows with the same text": same / (self.repeats * GENERATED_ROWS)}
        yield {**line("generate", "s per row", *seconds), "notes": notes}

    def defaults(self) -> Iterator[dict[str, Any]]:
        """What each default adds. The "peer" here is ofax with the line before's settings."""
        variants: dict[str, dict[str, str]] = {"location-tokens": {"boxes": "tokens"}}
        if self.precision == "fp32" and has_native_bf16(local_device()):
            variants["bf16"] = {"boxes": "tokens", "precision": "bf16"}

        def timed(changes: dict[str, str]) -> list[float]:
            with started(Ours, self.config("base", **changes)) as side:
                side("start_training")
                return [side("train", step)[0] for step in range(self.repeats)]

        before = self.base_seconds or timed({})
        for name, changes in variants.items():
            seconds = timed(changes)
            yield line(f"{name} (against ofax)", "s per step", seconds, before)
            before = seconds

    def trl(self) -> Iterator[dict[str, Any]]:
        return trl_peer.compare(self.scratch, self.precision)

    def shared(self) -> Iterator[dict[str, Any]]:
        return sharing.training(self.scratch, self.precision, with_trl=False)

    def shared_trl(self) -> Iterator[dict[str, Any]]:
        return sharing.training(self.scratch, self.precision, with_trl=True)

    def shared_evaluate(self) -> Iterator[dict[str, Any]]:
        return sharing.evaluating(self.scratch, self.precision)

    def shared_ofa(self) -> Iterator[dict[str, Any]]:
        """Both get the same e-SNLI-VE rows, and the peer keeps its micro-batches of 4."""
        shared = {"task": "esnlive", "rows_per_picture": 8}
        with (
            started(Ours, self.config("base", **shared, micro_batch_size=8)) as ours,
            started(Peer, self.config("base", **shared)) as other,
        ):
            _require_agreement(ours("check"), other("check"))
            for side in (ours, other):
                side("start_training")
            turns = [[side("train", n)[0] for side in (ours, other)] for n in range(self.repeats)]
            yield line("base, 8 rows together", "s per step", *map(list, zip(*turns, strict=True)))
            yield line("its memory", "GiB", *([side("memory")] for side in (ours, other)))

    def rank(self) -> Iterator[dict[str, Any]]:
        """Here and for rewards the "peer" is the dearer job, so the ratio is what that costs."""
        with started(Ours, self.config("base", boxes="tokens")) as side:
            turns = [side("rank", turn) for turn in range(self.repeats)]
        yield line("ranking (over greedy)", "s per row", *map(list, zip(*turns, strict=True)))

    def reward(self) -> Iterator[dict[str, Any]]:
        """Its reward differs for all outputs, so that none is spared the backward pass."""
        small = {"batch_size": 4, "boxes": "tokens", "max_new_tokens": TOKENS}
        rewarded = {"reward": lambda _, said: zlib.crc32(said.text.encode()) / 2**32, "samples": 8}
        with ExitStack() as stack:
            configs = self.config("base", **small), self.config("base", **small, **rewarded)
            sides = [stack.enter_context(started(Ours, config)) for config in configs]
            for side in sides:
                side("start_training")
            turns = [[side("train", step)[0] for side in sides] for step in range(1 + self.repeats)]
        yield line(
            "rewards (over likelihood)", "s per step", *map(list, zip(*turns[1:], strict=True))
        )

    def serve(self) -> Iterator[dict[str, Any]]:
        return serving.compare(self.repeats)


def _require_agreement(ours: Checked, theirs: Checked) -> None:
    if abs(ours[0] - theirs[0]) > 1e-3 or ours[1] != theirs[1]:
        raise OfaxError(f"The two sides disagree on a loss or a text: {ours} and {theirs}.")


def _median_notes(turns: list[Turn]) -> dict[str, float]:
    return {name: median(notes[name] for _, notes in turns) for name in turns[0][1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_source(parser)
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), help="Of both sides. Default: bf16 on a GPU."
    )
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, help="Default: all; train-large only on a GPU."
    )
    parser.add_argument(
        "--repeats",
        type=int,
        help="Turns for each side. Default: 3, or 7 on a GPU. On a CPU, tiny gets 5 times as many.",
    )
    parser.add_argument("--json", action="store_true")
    arguments, on_gpu = parser.parse_args(), local_device().type == "cuda"
    cases = arguments.cases or [case for case in CASES if on_gpu or case != "train-large"]
    peer.install("trl==1.20.0")
    peer.install("modelscope==1.40.2")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shard_source(arguments, scratch)
        precision = arguments.precision or ("bf16" if on_gpu else "fp32")
        bench = Bench(scratch, arguments.repeats or (7 if on_gpu else 3), precision, on_gpu)
        results: list[dict[str, Any]] = []
        for case in cases:
            results += (
                bench.train(case[6:])
                if case.startswith("train")
                else getattr(bench, case.replace("-", "_"))()
            )
    if arguments.json:
        print_json(results)
        return
    rows = [
        [
            r["case"],
            r["unit"],
            *(f"{r[k]:.2f}" for k in ("ours", "peer", "ratio")),
            "{:.2f} to {:.2f}".format(*r["spread"]),
        ]
        for r in results
    ]
    print(table(["case", "unit", "ours", "peer", "ratio", "spread"], rows, labels=2))
    for result in results:
        for name, value in result.get("notes", {}).items():
            print(f"{result['case']}, {name}: {value:.3f}")


if __name__ == "__main__":
    sys.exit(run_command(main))
