"""Finds the settings that a user gave and that change nothing in their run."""

from collections.abc import Iterator

from ofax.common.config import flag_of
from trainer.settings.config import TrainConfig


def without_effect(config: TrainConfig, *, validates: bool = True) -> dict[str, str]:
    """Each such setting, with the reason. `validates` is False if the data has no val split."""
    return dict(_idle(config, validates and config.eval_every > 0))


def describe_idle(config: TrainConfig, *, validates: bool) -> list[str]:
    """A default that is only spelt out, as in a run's config.json, gets no warning."""
    fields = TrainConfig.fields()
    return [
        f"{flag_of(name)} does nothing: {reason}."
        for name, reason in without_effect(config, validates=validates).items()
        if config.stated(name) and getattr(config, name) != fields[name].default
    ]


def _idle(config: TrainConfig, validates: bool) -> Iterator[tuple[str, str]]:
    if len(config.tasks) == 1:
        one_task = "it sets the mix of several tasks, and this run has one"
        yield "temperature", f"{one_task}. It is not a temperature for sampling"
        yield "weights", one_task
    if set(config.tasks) <= {"vqax", "esnlive"}:
        for name in ("shuffle_choices", "rotate_choices"):
            yield name, "these tasks have no choices"
    if not validates:
        yield "val_rows", "this run does not validate"
    if config.objective_settings.generates:
        yield "answer_weight", "rewards weigh whole replies"
        yield "moved_copies", "rewards judge the answer too, which a move can make false"
    scores_explanations = (validates and config.explanations) or config.test
    if not (scores_explanations or "bertscore_model" in config.objective_settings.also_reads):
        yield "bertscore_model", "this run scores no explanations"
    if config.cache_gb == 0:
        yield "cache_dir", "--cache-gb 0 turns the cache off"
