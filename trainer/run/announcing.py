"""What a run says at its start: what ofax has chosen for it, and how long it will take."""

from collections.abc import Collection

from ofax.common.console import duration, log, table
from ofax.models.base import Backbone
from trainer.data import Data
from trainer.hardware.plan import as_flags
from trainer.settings.config import TrainConfig

_TIMED_STEPS = 4


def describe_choices(config: TrainConfig, chosen: Collection[str], model: Backbone) -> str:
    """Each as the flag that would give it."""
    length = f"{config.max_steps * config.batch_size:,} rows"
    if config.stop_when_learnt:
        length = f"the cap, {length}: it ends sooner if it beats guessing and stops improving"
    meanings = {
        "lora": "the rank of the adapters, which alone train"
        if config.lora
        else "all weights train",
        "lr": f"level until the last {config.decay_steps or 0:,} steps",
        "batch_size": "rows in a step",
        "rows_per_picture": "so many rows about a picture come together, and read it once"
        if config.rows_per_picture > 1
        else "",
        "label_smoothing": "",
        "answer_weight": "the answer counts more than the reason",
        "moved_copies": "boxes are also taught on so many moved copies of each picture",
        "keep_explaining": "rows without a reason do not teach it to give none",
        "rank_answers": "it answers with one of the choices" if config.rank_answers else "",
        "max_new_tokens": "the longest reply",
        "eval_every": "steps between validations",
        "keep_best": f"it keeps the {'best' if config.keep_best else 'last'} weights",
        "max_steps": length,
    }
    values = config.as_json() | {"max_new_tokens": model.traits.max_new_tokens}
    shown = {*chosen, *(["max_new_tokens"] if config.max_new_tokens is None else [])}
    if not config.moved_copies:
        del meanings["moved_copies"]
    rows = [[as_flags({name: values[name]}), meanings[name]] for name in meanings if name in shown]
    return table(["Chosen for this model and data:", ""], rows, labels=2) if rows else ""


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
            why = ", since each picture is encoded only once" if pictures else ""
            log.info(f"At this speed, expect {most} {duration(total)}{why}.")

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
        versions = {"train": 1 + self._config.moved_copies, "val": 1, "test": 0}
        pictures = sum(split.images * versions[name] for name, split in splits)
        return min(pictures, last_step * self._config.batch_size)
