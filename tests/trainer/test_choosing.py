"""What ofax chooses from the model and the data, and where validation ends a run."""

import dataclasses

import pytest

from ofax.errors import OfaxError
from trainer.optim import learning_rate
from trainer.settings.choosing import choose
from trainer.settings.config import resolve
from trainer.settings.stored import differences, keeping_defaults
from trainer.settings.survey import Start
from trainer.stopping import last_step, looks_allowed_for

SMALL, WIDE, NANO = Start(False, True, 576), Start(False, True, 3584), Start(True, False, 96)


@dataclasses.dataclass
class Facts:
    rows: int
    val_rows: int
    start: Start
    boxed: int = 0

    def pictures_to_point_in(self):
        return self.boxed

    def can_rank(self):
        return True

    def rows_to_a_picture(self):
        return 13


def chosen(rows=400, val_rows=80, start=SMALL, boxed=0, **given):
    config = resolve({"task": "mine", "data": "d", "model": "m", **given})
    return choose(config, Facts(rows, val_rows, start, boxed))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"lora": 16, "lr": 5e-4, "batch_size": 8, "label_smoothing": 0, "rank_answers": True}),
        ({}, {"max_steps": 1000, "stop_when_learnt": True, "eval_every": 40, "decay_steps": 40}),
        ({"start": WIDE}, {"lora": 16, "lr": 2e-4}),
        ({"start": NANO}, {"lora": 0, "lr": 1e-3, "batch_size": 16, "dropout": 0}),
        ({"rows": 400_000, "val_rows": 4000}, {"batch_size": 128, "max_steps": 31_250}),
        ({"rows": 20, "val_rows": 2}, {"max_steps": 50, "eval_every": 50, "keep_best": False}),
        ({"val_rows": 19}, {"max_steps": 150, "stop_when_learnt": False}),
        ({"eval_every": 0}, {"max_steps": 150, "eval_every": 0, "stop_when_learnt": False}),
        ({}, {"moved_copies": 0}),
        ({"boxed": 200}, {"moved_copies": 3, "eval_every": 80}),
        ({"boxed": 1000}, {"moved_copies": 0}),
        ({"boxed": 200, "start": NANO}, {"moved_copies": 0}),
        ({"boxed": 200, "reward": "pointing"}, {"moved_copies": 0}),
        ({"lr": 1e-5}, {"lora": 0, "lr": 1e-5}),
        ({}, {"rows_per_picture": 2}),
        ({"rows": 400_000}, {"rows_per_picture": 8}),
        ({"start": NANO}, {"rows_per_picture": 1}),
        ({"start": Start(True, True), "batch_norm": "train"}, {"rows_per_picture": 1}),
        ({"task": "vqax", "max_steps": 90}, {"fit_schedule": True, "lora": 16, "warmup_steps": 3}),
        ({"epochs": 2, "batch_size": 10, "warmup_steps": 7}, {"max_steps": 80, "warmup_steps": 7}),
        (
            {"task": "vqax", "start": Start(True, True), "epochs": 64},
            {"max_steps": 64 * 400 // 16, "lr": 5e-5},
        ),
        ({"lora": 0}, {"lora": 0, "lr": 5e-5}),
        ({"train_vision": True}, {"lora": 0, "lr": 5e-5}),
        ({"quantize": "4bit"}, {"lora": 16}),
        ({"reward": "accuracy"}, {"lr": 5e-5}),
        ({"rank_answers": False, "batch_size": 5}, {"rank_answers": False, "max_steps": 1600}),
        ({"micro_batch_size": 16}, {"batch_size": 8}),
        ({"max_steps": 900, "stop_when_learnt": True}, {"max_steps": 900, "eval_every": 40}),
        ({"max_epochs_per_task": 2}, {"max_steps": 100}),
        ({"patience": 2}, {"max_steps": 1000, "stop_when_learnt": False}),
        ({"max_steps": 90}, {"max_steps": 90, "warmup_steps": 3, "stop_when_learnt": False}),
        ({"rows": 20, "epochs": 3}, {"batch_size": 4, "max_steps": 15, "warmup_steps": 1}),
        ({"epochs": 3}, {"batch_size": 8, "max_steps": 150, "warmup_steps": 5, "eval_every": 50}),
    ],
)
def test_the_choices_suit_the_model_and_the_data_and_what_is_stated_wins(given, expected):
    config = chosen(**given)

    assert {name: getattr(config, name) for name in expected} == expected
    assert choose(config, Facts(9, 9, NANO)).as_json() == config.as_json()


@pytest.mark.parametrize("given", [{"task": "combined"}, {"task": "vqax", "max_steps": 90}])
def test_the_papers_recipe_is_left_as_it_is(given):
    stated = resolve({"data": "d", "model": "m", **given}).as_json()

    config = chosen(start=Start(True, True, 1024), **given)

    assert config.as_json() == stated | {"fit_schedule": False}
    assert (config.lr, config.label_smoothing, config.warmup_steps) == (5e-5, 0.1, 1000)


def test_a_setting_of_adapters_is_refused_where_there_are_none():
    with pytest.raises(OfaxError, match="--quantize needs adapters"):
        chosen(task="vqax", start=Start(True, True), quantize="4bit")


def test_a_micro_batch_is_only_a_limit_on_a_chosen_batch():
    assert [chosen(micro_batch_size=4).micro_size(ranks) for ranks in (1, 2, 4)] == [4, 4, 2]
    with pytest.raises(OfaxError, match="Try --batch-size 16"):
        chosen(micro_batch_size=4, batch_size=8).micro_size(4)


def test_a_cpus_micro_batch_grows_only_for_rows_that_the_user_asked_to_have_together():
    own, given = chosen(batch_size=32), chosen(batch_size=32, rows_per_picture=8)

    assert (own.rows_per_picture, own.micro_size(1), given.micro_size(1)) == (8, 4, 8)


def test_the_risks_of_all_validations_add_up_to_under_five_percent():
    config = chosen(val_rows=20)

    risks = [0.025 / looks_allowed_for(config, number) for number in range(1, 41)]

    assert config.max_steps == 40 * config.eval_every and sum(risks) < 0.05
    assert looks_allowed_for(chosen(val_rows=2), 1) == 1


def test_the_rate_stays_level_and_then_falls_to_its_last_step():
    config = chosen(max_steps=20, lr=1, warmup_steps=2, decay_steps=3)

    rates = [learning_rate(step, config, last_step=7) for step in range(1, 8)]

    assert rates == [0.5, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("fitted", "rates"), [(None, [1, 2 / 3, 1 / 3, 0]), (True, [1, 0.75, 0.5, 0.25])]
)
def test_a_run_that_an_earlier_release_stored_keeps_its_settings(fitted, rates):
    asked = resolve({"task": "mine", "data": "d", "model": "m", "epochs": 3})
    stored = asked.as_json() | {
        "epochs": None,
        "max_steps": 4,
        "warmup_steps": 1,
        "fit_schedule": fitted,
    }
    stored |= {"reward": [], "samples": None, "likelihood_weight": None}
    later = ("decay_steps", "stop_when_learnt", "keep_best", "keep_explaining", "lora_start")
    for name in (*later, *([] if fitted else ["fit_schedule"])):
        del stored[name]

    resumed = choose(keeping_defaults(asked, stored), Facts(20, 2, SMALL))

    assert differences(resumed, stored) == differences(resumed.replace(lora=0), stored) == []
    assert (resumed.lora, resumed.label_smoothing, resumed.rank_answers) == (None, 0.1, False)
    assert [learning_rate(step, resumed) / 5e-5 for step in (1, 2, 3, 4)] == pytest.approx(rates)
    assert resolve(stored).objective == "likelihood"


def validations(*accuracies):
    """One for each 40 steps. Guessing gets 50, and 70 is shown to beat it."""
    return [
        {
            "step": 40 * number,
            "score": accuracy,
            "loss": 1,
            "criterion": "accuracy",
            "tasks": {"mine": {"accuracy": accuracy, "guess": {"ahead": 70 <= accuracy < 100}}},
        }
        for number, accuracy in enumerate(accuracies, 1)
    ]


@pytest.mark.parametrize(
    ("accuracies", "lengthened_at", "end"),
    [
        ([50] * 20, 0, 1000),
        ([60, 75, 76, 77, 78, 79], 0, 1000),
        ([50, 90, 88, 90], 0, 200),
        ([50, 90, 88, 90, 99], 0, 200),
        ([50] * 9 + [80] * 5, 0, 1000),
        ([50] * 9 + [80] * 6, 0, 640),
        ([100] * 3, 0, 160),
        ([50] + [90] * 6, 200, 1000),
        ([50] + [90] * 7, 200, 360),
    ],
)
def test_a_run_goes_on_while_it_improves_or_does_not_beat_guessing(accuracies, lengthened_at, end):
    assert last_step(chosen(), validations(*accuracies), lengthened_at) == end
