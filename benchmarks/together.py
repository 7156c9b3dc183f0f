"""Whether drawing a picture's rows together costs quality: e-SNLI-VE's val rows after equal
numbers of training rows, for SmolVLM-256M with the settings that ofax chooses.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parent.parent))

import ofax
from benchmarks.no_flags import SMOLVLM
from ofax.common.console import run_command, show, table


def validated(
    arguments: argparse.Namespace, batch_size: int, together: int, seed: int
) -> list[float]:
    """The loss and the accuracy. Neither depends on the reasons, so those are cut short."""
    run = ofax.train(
        task="esnlive",
        data=arguments.data,
        model=SMOLVLM,
        out=arguments.out / f"batch{batch_size}-together{together}-seed{seed}",
        cache_dir=arguments.out / "cache",
        max_steps=arguments.steps,
        batch_size=batch_size,
        rows_per_picture=together,
        seed=seed,
        rank_answers=True,
        max_new_tokens=3,
    )
    return [run.validations[-1][name] or 0.0 for name in ("loss", "accuracy")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Shards that hold esnlive.")
    parser.add_argument("out", type=Path, help="For the runs. A finished one is not made again.")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    arguments = parser.parse_args()
    rows = []
    for batch_size in arguments.batch_sizes:
        for together in (1, batch_size // 4):
            results = [validated(arguments, batch_size, together, seed) for seed in range(3)]
            losses, accuracies = zip(*results, strict=True)
            rows.append(
                [str(batch_size), str(together), _spread(losses, 4), _spread(accuracies, 1)]
            )
    show(table(["batch", "together", "loss", "accuracy"], rows))


def _spread(values: tuple[float, ...], digits: int) -> str:
    return f"{fmean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


if __name__ == "__main__":
    sys.exit(run_command(main))
