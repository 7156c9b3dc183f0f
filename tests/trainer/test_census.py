"""What a GPU would be asked to do, counted by benchmarks/census.py."""

import json

import pytest
import torch

from benchmarks.counter import READS
from ofax.models.ofa.cpu.kernels import stock_kernels
from tests.helpers import ROOT, run
from tests.models.goldens import arrays, golden_batch, greedy, seeded_model


def test_large_meets_its_counts_and_the_plan(sample):
    done = run(
        "python", ROOT / "benchmarks/census.py", "--source", sample / "data/evil-mini", "--json"
    )

    found = json.loads(done.stdout)
    assert found["operations_per_micro_batch"] <= 4622 and found["operations_per_example"] < 220
    assert (found["device_waits_per_step"], found["eager_blocks"], found["recompiles"]) == (1, 0, 0)
    assert found["reduced_bytes_over_gradient_bytes"] == 1
    assert found["planned_memory_gb"] == pytest.approx(found["counted_memory_gb"], rel=0.1)


def test_decoding_reads_its_tokens_once_in_eight():
    model, batch, reads = seeded_model("tiny"), golden_batch(arrays("tiny")), []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.extend([func] * (func in READS))
            return func(*args, **(kwargs or {}))

    with stock_kernels(), model.inference(), Reads():
        longest = max(map(len, greedy(model, batch)))

    assert (longest, len(reads)) == (33, 4)
