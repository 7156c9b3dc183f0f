from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datasets_wds.sampler import TemperatureSampler, shuffled

SIZES = st.dictionaries(st.sampled_from("abcd"), st.integers(1, 150), min_size=1)
TEMPERATURES = st.sampled_from([0.01, 0.5, 1.0, 2.0, 5.0, 1e6])
SEEDS = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize(
    ("temperature", "share"),
    [(1.0, 0.1), (2.0, 0.25), (0.5, 1 / 82), (1e6, 0.5)],  # 1:9, 1:3, 1:81, 1:1
)
def test_temperature_sets_the_small_tasks_share(temperature, share):
    sampler = TemperatureSampler({"vqax": 100, "vcr": 900}, temperature, seed=0)

    tasks = [sampler.at(position).task for position in range(3000)]

    assert tasks.count("vqax") == pytest.approx(3000 * share, abs=1.01)
    assert sampler.share("vqax") == pytest.approx(share, abs=1e-5)


@given(st.integers(1, 300), st.text(max_size=5))
def test_a_shuffle_is_a_bijection(size, key):
    assert sorted(shuffled(index, size, key) for index in range(size)) == list(range(size))


@given(SIZES, TEMPERATURES, SEEDS)
def test_within_a_task_every_example_comes_before_any_repeats(sizes, temperature, seed):
    sampler = TemperatureSampler(sizes, temperature, seed)

    draws = [sampler.at(position) for position in range(600)]

    for task, size in sizes.items():
        own = [draw.example for draw in draws if draw.task == task]
        for start in range(0, len(own), size):
            epoch = own[start : start + size]
            assert len(set(epoch)) == len(epoch) and set(epoch) <= set(range(size))


@given(SIZES, SEEDS, st.integers(0, 10**6))
def test_at_temperature_one_each_pass_holds_every_example_once(sizes, seed, epoch):
    sampler, total = TemperatureSampler(sizes, 1.0, seed), sum(sizes.values())

    seen = Counter(sampler.at(epoch * total + position) for position in range(total))

    assert seen == Counter((task, i, epoch) for task, size in sizes.items() for i in range(size))


@given(SIZES, TEMPERATURES, SEEDS, st.lists(st.integers(0, 10**9), min_size=2, max_size=4))
def test_a_position_does_not_depend_on_what_was_asked_before(sizes, temperature, seed, positions):
    sampler = TemperatureSampler(sizes, temperature, seed)
    reordered = dict(reversed(sizes.items()))

    for position in positions:
        assert sampler.at(position) == TemperatureSampler(reordered, temperature, seed).at(position)


def test_seeds_and_epochs_shuffle_anew_and_tasks_mingle():
    def order(seed, epoch):
        sampler = TemperatureSampler({"a": 500, "b": 500}, 1.0, seed)
        return [sampler.at(1000 * epoch + position)[:2] for position in range(1000)]

    first = order(0, 0)

    for other in (order(1, 0), order(0, 1)):
        assert sum(a == b for a, b in zip(first, other, strict=True)) < 10
    changes = sum(first[i][0] != first[i + 1][0] for i in range(999))
    assert changes == pytest.approx(500, abs=60)  # As in a fair coin's tosses.
