"""A run's settings, in groups that check themselves. The defaults are the paper's recipe, and
`trainer.settings.choosing` replaces those that are marked as chosen.

Each group is a section of `--help`. Those of the model are in `ofax.models.options`, and each
objective has its own.
"""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ofax.common.config import (
    Chosen,
    Config,
    ElsewhereCalled,
    Essential,
    Formerly,
    MayChangeOnResume,
    SameInEveryTrial,
)
from ofax.errors import OfaxError
from ofax.models.options import Rate
from ofax.tasks import task_names
from ofax.tracking.store import check_registry_names

GPU_WORKERS = 4


class Mix(Config):
    """Which rows train, and how they are mixed."""

    task: Annotated[str, Essential, SameInEveryTrial]
    """vqax, esnlive, vcr, combined for those three, or any sharded tasks, as in vqax,mine."""

    data: Annotated[
        str | None, Essential, MayChangeOnResume, SameInEveryTrial, ElsewhereCalled("train_dataset")
    ] = None
    """The --out of `ofax shard`: a folder, s3://... or https://... Without it, the demo's data
    and settings are used."""

    temperature: PositiveFloat = 1.0
    """Of the mix of tasks, and not of sampling: a task with n examples is drawn in proportion to
    n^(1/T). 1 is the paper's mix, and higher values lift the small tasks."""

    weights: str | None = None
    """The tasks' shares, in place of the temperature, as in vqax=1,mine=3."""

    max_epochs_per_task: PositiveFloat | None = None
    """No task's rows are seen more often than this. The other tasks share what it leaves."""

    exclude: Annotated[Path | None, MayChangeOnResume] = None
    """A CSV of task and id, as `ofax audit` writes: rows to leave out of training."""

    rows_per_picture: Annotated[PositiveInt, Chosen, Formerly(1)] = 1
    """Up to this many rows about one picture are drawn together, and share its cost. 1 draws and
    computes each row alone."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of examples, fresh weights and dropout."""

    @model_validator(mode="after")
    def _one_mix(self) -> Self:
        if self.task_weights() and self.temperature != 1:
            raise OfaxError("--weights and --temperature both set the mix. Give one of them.")
        return self

    @property
    def tasks(self) -> tuple[str, ...]:
        return task_names(self.task)

    def task_weights(self) -> dict[str, float] | None:
        if self.weights is None:
            return None
        try:
            pairs = [part.split("=") for part in self.weights.split(",")]
            weights = {task.strip(): float(weight) for task, weight in pairs}
        except ValueError:
            weights = {}
        if set(weights) != set(self.tasks) or not all(0 < w < math.inf for w in weights.values()):
            example = ",".join(f"{task}=1" for task in self.tasks)
            raise OfaxError(f"--weights must give each task a number above 0, like {example}.")
        return weights


class Targets(Config):
    """What the model learns to say."""

    objective: str = "likelihood"
    """What a step optimises. Giving one of an objective's own settings also selects it."""

    label_smoothing: Annotated[Rate, Chosen, ElsewhereCalled("label_smoothing_factor")] = 0.1
    """The share of each target's probability that is spread over the vocabulary. With --reward,
    none unless it is given."""

    answer_weight: Annotated[PositiveFloat, Chosen] = 1
    """What each token of the answer counts in the gradient, where one of the reason counts 1."""

    keep_explaining: Annotated[bool, Chosen] = False
    """In a task that has reasons, a row without one does not teach the model to give none."""

    moved_copies: Annotated[NonNegativeInt, Chosen, Formerly(0)] = 0
    """Boxes are also taught on this many shifted and scaled copies of each picture."""

    explanations: bool = True
    """--no-explanations trains on answers alone, the paper's baseline."""

    all_answers: bool = False
    """Where a question accepts several answers, train on another in each epoch."""

    all_explanations: bool = False
    """Where a question has several explanations, train on another in each epoch."""

    shuffle_choices: Annotated[bool | None, Formerly(False)] = None
    """Put a question's choices in a new order each time that it is drawn. Default: for your own
    tasks, where choices such as "all of the above" keep their places."""

    cut_long_rows: Annotated[bool, Formerly(True)] = False
    """Train on a row of your own whose question or reply OFA must cut short, and do not stop."""

    @model_validator(mode="after")
    def _explanations_are_on(self) -> Self:
        if self.all_explanations and not self.explanations:
            raise OfaxError(
                "--all-explanations and --no-explanations contradict each other. Drop one."
            )
        return self


class Schedule(Config):
    """How long a run is, and how its learning rate moves."""

    epochs: Annotated[
        PositiveFloat | None, Essential, SameInEveryTrial, ElsewhereCalled("num_train_epochs")
    ] = None
    """Passes over the training rows, in place of --max-steps. Unless they are given, the warm-up
    is then a thirtieth of the run, and validation follows each epoch, at most ten times."""

    max_steps: Annotated[PositiveInt, Essential, Chosen, SameInEveryTrial] = 30_000
    """The run's length in optimizer steps, or its cap where validation ends it. Outside the paper's
    recipe, a larger one lengthens a finished run."""

    lr: Annotated[PositiveFloat, Essential, Chosen, ElsewhereCalled("learning_rate")] = 5e-5
    """The learning rate at the end of the warm-up."""

    batch_size: Annotated[PositiveInt, Essential, Chosen] = 128
    """Rows in each optimizer step, over all ranks. It does not decide the memory that a run needs:
    --micro-batch-size does. The paper takes 16 for vqax alone, and 64 for vcr."""

    warmup_steps: Annotated[NonNegativeInt, Chosen, ElsewhereCalled("warmup_ratio")] = 1000
    """Steps over which the learning rate rises from zero."""

    decay_steps: Annotated[PositiveInt | None, Chosen] = None
    """The learning rate stays level, and falls to zero over this many last steps. Without it, it
    falls over the whole run, which then cannot be lengthened."""

    fit_schedule: Annotated[bool | None, Formerly(False)] = None
    """Choose the settings that are not given from the model and the data, and not from the paper.
    Default: on, except for OFA on the paper's tasks."""

    weight_decay: NonNegativeFloat = 0.01
    """AdamW's, on every trained parameter."""

    stop_after: Annotated[PositiveInt | None, MayChangeOnResume, SameInEveryTrial] = None
    """Pause at this step. The schedule is unchanged."""


class Validating(Config):
    """Validation, which picks the model that is kept."""

    eval_every: Annotated[
        NonNegativeInt, Chosen, MayChangeOnResume, SameInEveryTrial, ElsewhereCalled("eval_steps")
    ] = 1000
    """Validate at every so many steps and at the last. 0 never does, and keeps the last weights."""

    val_rows: Annotated[NonNegativeInt, SameInEveryTrial, Formerly(0)] = 4000
    """Validate on a fixed sample of this many rows of each task. 0 takes all."""

    stop_when_learnt: Annotated[bool, Chosen, SameInEveryTrial] = False
    """End the run before --max-steps, once the model beats guessing and has stopped improving."""

    keep_best: Annotated[bool, Chosen] = True
    """Keep the weights that did best in validation, and not the last."""

    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a better score."""

    bertscore_model: Annotated[str | None, MayChangeOnResume] = None
    """The model behind BERTScore, as NAME or NAME:LAYER. For languages other than English, take
    google-bert/bert-base-multilingual-cased. Default: DistilBERT."""


class Hardware(Config):
    """How the work is divided. A run chooses what is not given."""

    micro_batch_size: Annotated[
        PositiveInt | None, MayChangeOnResume, ElsewhereCalled("per_device_train_batch_size")
    ] = None
    """Examples per forward pass on one rank. Default: on a GPU, the largest that fits;
    otherwise 4 or a given --rows-per-picture, or 16 for nano.
    It must divide a rank's share of a --batch-size that is given."""

    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], ElsewhereCalled("bf16")] = "auto"
    """Of matrix products and convolutions. auto is bf16 where the hardware has it, else fp32."""

    zero_stage: Annotated[Literal[0, 1, 2, 3] | None, MayChangeOnResume] = None
    """What ranks divide: 1 the optimizer, 2 also gradients, 3 also weights. Default: that of the
    DeepSpeed config, whose "auto" is 0 for one rank, and for several the lowest that fits."""

    offload_optimizer: Annotated[bool, MayChangeOnResume] = False
    """Keep the optimizer's state in the host's memory, not the GPU's."""

    deepspeed_config: Annotated[Path | None, MayChangeOnResume] = None
    """DeepSpeed's own settings. Default: the project's ds_config.json."""

    compile: Annotated[bool | None, MayChangeOnResume, ElsewhereCalled("torch_compile")] = None
    """Run the layers through torch.compile, which takes minutes to start. Default: for long runs of
    OFA on a GPU, if a check at the start finds it right and quicker."""

    workers: Annotated[
        NonNegativeInt | None, MayChangeOnResume, ElsewhereCalled("dataloader_num_workers")
    ] = None
    """Processes per rank that prepare batches. Default: 4 with a GPU, 1 without."""


class Outputs(Config):
    """What a run writes."""

    out: Annotated[
        Path | None, Essential, MayChangeOnResume, SameInEveryTrial, ElsewhereCalled("output_dir")
    ] = None
    """The run's folder. The same command with the same folder resumes. Default: runs/TASK-MODEL."""

    test: Annotated[bool, Essential, MayChangeOnResume, SameInEveryTrial] = False
    """Evaluate the finished model on the test splits, into RUN/eval."""

    register_as: Annotated[str | None, MayChangeOnResume, SameInEveryTrial] = Field(
        None, alias="register"
    )
    """Register the finished model in MLflow under this name."""

    save_every: Annotated[NonNegativeInt, MayChangeOnResume, ElsewhereCalled("save_steps")] = 500
    """Steps between checkpoints. One is always saved on a pause, a signal and at the end."""

    keep_checkpoints: Annotated[
        PositiveInt, MayChangeOnResume, ElsewhereCalled("save_total_limit")
    ] = 2
    """How many of the newest checkpoints stay."""

    log_every: Annotated[
        PositiveInt, Chosen, MayChangeOnResume, ElsewhereCalled("logging_steps")
    ] = 10
    """Steps between lines of metrics.jsonl."""

    profile: Annotated[bool, MayChangeOnResume] = False
    """Record three steps in RUN/trace.json, for Perfetto or chrome://tracing."""

    @model_validator(mode="after")
    def _registry_takes_the_name(self) -> Self:
        if self.register_as is not None:
            check_registry_names(self.register_as)
        return self
