"""The order in which rows about one picture come together."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datasets_wds.loader import StepLoader
from datasets_wds.sampler import TemperatureSampler
from ofax.audits.exclusions import write_exclusions
from ofax.models.loading import load_model
from tests.helpers import settings
from trainer.data import open_data


def sampler(sizes, together, seed=0):
    return TemperatureSampler({"a": sum(sizes)}, 1, seed).together(together, {"a": np.array(sizes)})


@given(
    sizes=st.lists(st.integers(0, 20), min_size=1, max_size=12).filter(sum),
    together=st.integers(2, 9),
    seed=st.integers(0, 99),
)
def test_each_row_comes_once_in_a_pass_and_any_position_can_be_reached_first(sizes, together, seed):
    total, walked = sum(sizes), sampler(sizes, together, seed)

    draws = [walked.at(position) for position in range(3 * total)]

    for epoch in range(3):
        assert sorted(d.example for d in draws if d.epoch == epoch) == list(range(total))
    for position in (3 * total - 1, total, 0):
        assert sampler(sizes, together, seed).at(position) == draws[position]


@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_a_picture_fills_whole_steps_in_every_epoch_and_its_rows_change_company(epoch):
    order = sampler([13] * 51, 8)  # No epoch ends with a step.
    steps = [order.step(number, 8) for number in range(1, 251)]

    own = [[d.example for d in step] for step in steps if {d.epoch for d in step} == {epoch}]

    whole = [rows for rows in own if len({row // 13 for row in rows}) == 1]
    assert len(whole) == 51 and len({frozenset(row % 13 for row in rows) for rows in whole}) > 40


def test_the_order_is_pinned_and_follows_the_seed():
    first, second = ([d.example for d in sampler([3, 5, 2], 2, s).step(1, 10)] for s in (0, 1))

    assert first == [9, 8, 4, 6, 5, 1, 2, 0, 3, 7] and second != first


def test_ranks_divide_a_step_by_its_pictures_and_leave_out_what_is_excluded(shards, tmp_path):
    config = settings(shards, None, task="vqax", rows_per_picture=2)
    whole = open_data(config).train["vqax"]
    write_exclusions(tmp_path / "out.csv", [("vqax", whole[row].id) for row in (0, 1, 6, 7)])
    data, processor = (
        open_data(config.replace(exclude=tmp_path / "out.csv")),
        load_model(config).processor,
    )

    def batches(ranks):
        loaders = (
            StepLoader(data.train, data.sampler, processor, range(1, 5), 8, 2, r, ranks)
            for r in range(ranks)
        )
        return [batch for loader in loaders for step in loader.load() for batch in step.batches]

    seen = [Counter(p.example.id for b in batches(n) for p in b.prompts) for n in (1, 2, 4)]

    assert seen[0] == seen[1] == seen[2] and len(seen[0]) == 32 and whole[6].id not in seen[0]
    assert all(len({p.example.image for p in batch.prompts}) == 1 for batch in batches(2))
