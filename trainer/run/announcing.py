"""What a run says at its start: what ofax has chosen for it, and how long it will take."""

from collections.abc import Collection

from ofax.common.config import flag_of
from ofax.common.console import duration, log, table
from ofax.models.base import Backbone
from trainer.data import Data
from trainer.settings.config import TrainConfig

_TIMED_STEPS = 4


def describe_choices(config: TrainConfig, chosen: Collection[str], model: Backbone) -> str:
    """Each with the flag that overrules it."""
    rows = config.max_steps * config.batch_size
    length = f"{config.max_steps:,} steps, which is {rows:,} rows"
    if config.stop_when_learnt:
        length = f"a cap of {length}. It ends sooner once it beats guessing and stops improving"
    lines = {
        "lora": f"adapters of rank {config.lora}" if config.lora else "all weights train",
        "lr": f"{config.lr:g}, level until the last {config.decay_steps or 0:,} steps",
        "batch_size": f"{config.batch_size} rows in a step",
        "label_smoothing": f"{config.label_smoothing:g}",
        "answer_weight": f"a token of the answer counts as {config.answer_weight:g} of the reason",
        "rank_answers": "the choices are ranked"
        if config.rank_answers
        else "answers are free text",
        "max_new_tokens": f"replies of up to {model.traits.max_new_tokens:,} tokens",
        "eval_every": f"validation after every {config.eval_every:,} steps",
        "keep_best": f"the {'best' if config.keep_best else 'last'} weights are kept",
        "max_steps": length,
    }
    shown = {*chosen, *(["max_new_tokens"] if config.max_new_tokens is None else [])}
    cells = [[flag_of(name), words] for name, words in lines.items() if name in shown]
    return (
        f"Chosen for this model and data:\n{table(cells[0], cells[1:], labels=2)}" if cells else ""
    )


class Pace:
    """Times a job's first steps, but for the very first, and then says what to expect."""

    def __init__(self, config: TrainConfig, data: Data, model: Backbone) -> None:
        self._config = config
        self._data = data
        self._model = model
        self._marks: list[float] = []

    def note(self, step: int, seconds: float, last_step: int) -> None:
        if len(self._marks) > _TIMED_STEPS:
            return
        pictures, encoding = self._model.encoding_so_far()
        self._marks.append(seconds - encoding)
        if len(self._marks) > _TIMED_STEPS and step < last_step:
            a_step = (self._marks[-1] - self._marks[0]) / _TIMED_STEPS
            total = self._seconds_left(last_step - step, a_step)
            total += self._pictures(last_step) * encoding / (pictures or 1)
            most = "up to" if self._config.stop_when_learnt else "about"
            log.info(f"At this speed, expect {most} {duration(total)}.")

    def _seconds_left(self, steps: int, a_step: float) -> float:
        """A val row takes about as long as a training row."""
        config = self._config
        validations = -(-steps // config.eval_every) if config.eval_every else 0
        return a_step * (
            steps + validations * self._data.val_rows(config.val_rows) / config.batch_size
        )

    def _pictures(self, last_step: int) -> int:
        """A frozen tower encodes each only once."""
        splits = (pair for each in self._data.manifests.values() for pair in each.splits.items())
        pictures = sum(split.images for name, split in splits if name != "test")
        return min(pictures, last_step * self._config.batch_size)
