"""Every setting of a run. The defaults are the paper's recipe."""

import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
)

from ofax.common.text import open_text, read_json_object
from ofax.errors import OfaxError
from ofax.measures import OwnMeasure, label_of
from ofax.models.options import MAX_BEAMS, Asking, Caching, Decoding, ModelOptions, Rate
from ofax.tasks import task_names
from ofax.tracking.store import check_registry_names
from trainer.own_rewards import BUILT_IN, from_caller, split_weight

PAPER_BATCH_SIZES = {"vqax": 16, "esnlive": 128, "vcr": 64, "combined": 128}
MICRO_BATCH_SIZE = 4
VAL_ROWS = 4000
GPU_WORKERS = 4

DEMO = {
    "model": "nano",
    "max_steps": 600,
    "batch_size": 32,
    "lr": 1.5e-3,
    "warmup_steps": 60,
    "dropout": 0.0,
    "drop_path": 0.0,
    "precision": "fp32",
    "eval_every": 200,
    "save_every": 200,
    "workers": 0,
    "test": True,
}
"""The defaults when there is no --data."""

_ONE_POLICY = {"dropout": 0.0, "drop_path": 0.0, "batch_norm": "frozen"}
"""With rewards, the model that is scored must be the very one that drew the outputs."""

MAY_CHANGE = {
    "activation_checkpointing",
    "bertscore_model",
    "cache_dir",
    "cache_gb",
    "compile",
    "data",
    "deepspeed_config",
    "eval_every",
    "exclude",
    "keep_checkpoints",
    "log_every",
    "max_new_tokens",
    "micro_batch_size",
    "offload_optimizer",
    "out",
    "profile",
    "register",
    "save_every",
    "stop_after",
    "test",
    "workers",
    "zero_stage",
}
"""Settings that say where and how a run is computed, not what: a resume may differ in them."""


class TrainConfig(Caching, ModelOptions):
    task: str
    """vqax, esnlive, vcr, combined for those three, or any sharded tasks, as in vqax,mine."""

    data: str | None = None
    """The --out of `ofax shard`: a folder, s3://... or https://... Without it, the demo's data
    and settings are used."""

    out: Path | None = None
    """The run's folder. The same command with the same folder resumes. Default: runs/TASK-MODEL."""

    max_steps: PositiveInt = 30_000
    """Optimizer steps. The learning rate reaches zero at the last."""

    epochs: PositiveFloat | None = None
    """Passes over the training rows, in place of --max-steps. Unless they are given, the warm-up
    is then a thirtieth of the run, and validation follows each epoch, at most ten times."""
    stop_after: PositiveInt | None = None
    """Pause at this step. The schedule is unchanged."""

    batch_size: PositiveInt = 128
    """Examples per step over all ranks. For one task: 16, but 64 for vcr, 128 for esnlive."""

    micro_batch_size: PositiveInt | None = None
    """Examples per forward pass on one rank. Default: on a GPU, the largest that fits;
    otherwise 4, or 16 for nano. It must divide a rank's share of a step."""

    lr: PositiveFloat = 5e-5
    """The learning rate at the end of the warm-up."""

    warmup_steps: NonNegativeInt = 1000
    """Steps over which the learning rate rises from zero."""

    weight_decay: NonNegativeFloat = 0.01
    """Decoupled, on every trained parameter."""

    objective: str = "likelihood"
    """What a step optimises. --reward makes it reward."""

    reward: tuple[str, ...] = ()
    """Train on rewards, each as NAME or NAME=WEIGHT: accuracy, cider, bertscore, or a function of
    your own as FILE.py:FUNCTION."""

    samples: Annotated[int, Field(ge=2, le=64)] | None = None
    """With --reward: outputs drawn for each prompt. Default: 8."""

    likelihood_weight: NonNegativeFloat | None = None
    """With --reward: the weight of the taught reply's loss, which holds the model near its start.
    Default: 0.1."""

    label_smoothing: Rate = 0.1
    """The share of each target's probability that is spread over the vocabulary. With --reward,
    none unless it is given."""

    temperature: PositiveFloat = 1.0
    """A task with n examples is drawn in proportion to n^(1/T). 1 is the paper's mix, and higher
    values lift the small tasks."""

    weights: str | None = None
    """The tasks' shares, in place of the temperature, as in vqax=1,mine=3."""

    max_epochs_per_task: PositiveFloat | None = None
    """No task's rows are seen more often than this. The other tasks share what it leaves."""
    exclude: Path | None = None
    """A CSV of task and id, as `ofax audit` writes: rows to leave out of training."""

    explanations: bool = True
    """--no-explanations trains on answers alone, the paper's baseline."""

    all_answers: bool = False
    """Where a question accepts several answers, teach another in each epoch, not only the best."""

    all_explanations: bool = False
    """Where a question has several explanations, teach another in each epoch, not the first."""

    shuffle_choices: bool = False
    """Put a question's choices in a new order each time that it is drawn."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of examples, fresh weights and dropout."""

    zero_stage: Literal[0, 1, 2, 3] | None = None
    """What ranks divide: 1 the optimizer, 2 also gradients, 3 also weights. Default: that of the
    DeepSpeed config, whose "auto" is 0 for one rank, and for several the lowest that fits."""

    offload_optimizer: bool = False
    """Keep the optimizer's state in the host's memory, not the GPU's."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of matrix products and convolutions. auto is bf16 where the hardware has it, else fp32."""

    deepspeed_config: Path | None = None
    """Default: the project's ds_config.json."""

    workers: NonNegativeInt | None = None
    """Processes per rank that prepare batches. Default: 4 with a GPU, 1 without."""

    eval_every: NonNegativeInt = 1000
    """Validate at every so many steps and at the last. 0 never does, and keeps the last weights."""

    val_rows: NonNegativeInt | None = None
    """Validate on a fixed sample of this many rows of each task. 0 takes all. Default: 4000."""

    rank_answers: bool = False
    """In validation and --test: where the possible answers are known, score each."""
    rotate_choices: bool = False
    """In validation and --test: average ranked answers over each rotation of the choices."""
    beams: Annotated[int, Field(ge=1, le=MAX_BEAMS)] = 1
    """In validation and --test: search this many texts at once."""
    ask_why: bool = False
    """In validation and --test: go on from an answer that comes without a reason."""
    bertscore_model: str | None = None
    """The model behind BERTScore, as NAME or NAME:LAYER. For languages other than English, take
    google-bert/bert-base-multilingual-cased. Default: DistilBERT."""

    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a better score."""

    save_every: NonNegativeInt = 500
    """Steps between checkpoints. One is always saved on a pause, a signal and at the end."""

    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay."""

    log_every: PositiveInt = 10
    """Steps between lines of metrics.jsonl."""

    profile: bool = False
    """Record three steps in RUN/trace.json, for Perfetto or chrome://tracing."""

    test: bool = False
    """Evaluate the finished model on the test splits, into RUN/eval."""

    register_as: str | None = Field(None, alias="register")
    """Register the finished model in MLflow under this name."""

    _own_rewards: Mapping[str, OwnMeasure] = PrivateAttr(default_factory=dict)
    """Private, so that no file can set it."""

    @field_validator("reward", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value.split() if isinstance(value, str) else value

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        changed._own_rewards = self._own_rewards
        return changed

    def reward_weights(self) -> dict[str, float]:
        weights = dict(map(split_weight, self.reward))
        if len(set(map(label_of, weights))) < len(self.reward):
            raise OfaxError("Two rewards have the same name. Give each once, or rename a function.")
        for name in weights.keys() - {*BUILT_IN, *self._own_rewards}:
            if ":" in name:
                raise OfaxError(
                    f"The reward {name} is code, which ofax takes only from your own command or "
                    "call, as --reward FILE.py:FUNCTION, and never from a file of settings."
                )
            raise OfaxError(
                f"There is no reward {name!r}. Choose from {', '.join(BUILT_IN)}, or give "
                "FILE.py:FUNCTION."
            )
        return weights

    def own_rewards(self) -> dict[str, OwnMeasure]:
        return {
            name: self._own_rewards[name] for name in self.reward_weights() if name not in BUILT_IN
        }

    def sampling(self) -> tuple[int, float]:
        """The outputs drawn for each prompt, and the likelihood's weight."""
        return self.samples or 8, 0.1 if self.likelihood_weight is None else self.likelihood_weight

    @property
    def tasks(self) -> tuple[str, ...]:
        return task_names(self.task)

    @property
    def decoding(self) -> Decoding:
        return Decoding(**self.model_dump(include=Decoding.model_fields.keys() - {"seed"}))

    @property
    def run_folder(self) -> Path:
        return self.out or Path("runs", f"{self.task}-{Path(self.model).name}")

    @property
    def shards(self) -> str:
        return self.data or str(self.run_folder / "shards")

    def asking(self, folder: Path, precision: str) -> Asking:
        """How to ask the model that this run made."""
        kept = self.model_dump(include={"max_new_tokens", "trust_remote_code"})
        caching = Caching()
        if self.cache_dir:
            caching = Caching(cache_dir=self.cache_dir, cache_gb=self.cache_gb)
        return Asking(ModelOptions(model=str(folder), **kept), self.decoding, caching, precision)

    def task_weights(self) -> dict[str, float] | None:
        if self.weights is None:
            return None
        if self.temperature != 1:
            raise OfaxError("--weights and --temperature both set the mix. Give one of them.")
        try:
            pairs = [part.split("=") for part in self.weights.split(",")]
            weights = {task.strip(): float(weight) for task, weight in pairs}
        except ValueError:
            weights = {}
        if set(weights) != set(self.tasks) or not all(0 < w < math.inf for w in weights.values()):
            example = ",".join(f"{task}=1" for task in self.tasks)
            raise OfaxError(f"--weights must give each task a number above 0, like {example}.")
        return weights

    def micro_size(self, ranks: int) -> int:
        """Examples per forward pass. Without a setting, this is the size for a CPU."""
        per_pass = ranks * (self.micro_batch_size or 1)
        if self.batch_size % per_pass:
            raise OfaxError(
                f"A step of {self.batch_size} examples cannot be split into passes of {per_pass} "
                f"(ranks: {ranks}, micro-batch size: {self.micro_batch_size or 1}). "
                f"Try --batch-size {-(-self.batch_size // per_pass) * per_pass}."
            )
        limit = self.micro_batch_size or (16 if self.model == "nano" else MICRO_BATCH_SIZE)
        return max(size for size in range(1, limit + 1) if self.batch_size // ranks % size == 0)


def read_settings(path: Path) -> dict[str, Any]:
    """A TOML or JSON file of settings, named as the flags are."""
    if path.suffix.lower() == ".toml":
        with open_text(path) as file:
            try:
                values = tomllib.loads(file.read())
            except tomllib.TOMLDecodeError as error:
                raise OfaxError(f"{path}: {error}. Correct the TOML there.") from None
    else:
        values = read_json_object(path)
    return {name.replace("-", "_"): value for name, value in values.items()}


def resolve(
    flags: Mapping[str, Any], file: Path | None = None, defaults: Mapping[str, Any] | None = None
) -> TrainConfig:
    """Flags win over the file, that over a command's `defaults`, and those over the recipe."""
    in_file = read_settings(file) if file else {}
    if {"epochs", "max_steps"} & set(flags):  # They are two ways to give one length.
        in_file = {k: v for k, v in in_file.items() if k not in ("epochs", "max_steps")}
    rewards, own_rewards = from_caller(flags.get("reward", ()))
    given = {**in_file, **flags, **({"reward": rewards} if "reward" in flags else {})}
    if given.get("epochs") is not None and "max_steps" in given:
        raise OfaxError("--epochs and --max-steps both set the run's length. Give one of them.")
    given |= {name: value for name, value in (defaults or {}).items() if given.get(name) is None}
    if "task" not in given:
        raise OfaxError("Say what to train on, with --task vqax, esnlive, vcr or combined.")
    task = given["task"] = str(given["task"]).strip().lower()
    size = PAPER_BATCH_SIZES.get(task, 128 if len(task_names(task)) > 1 else 16)
    recipe = {"batch_size": size, "drop_path": 0.2 if task == "vqax" else 0.1}
    origin = f"{file} or the flags" if file else "the flags"
    implied = recipe if given.get("data") else DEMO
    if given.get("reward"):
        implied = {**implied, "objective": "reward", "label_smoothing": 0.0, **_ONE_POLICY}
    config = TrainConfig.parse({**implied, **given}, origin)
    config._own_rewards = own_rewards
    _check_rewards(config)
    config.decoding.describe()  # Refuses settings that contradict each other.
    config._implied = frozenset([*implied, "warmup_steps", "eval_every"]) - set(given)
    if config.all_explanations and not config.explanations:
        raise OfaxError("--all-explanations and --no-explanations contradict each other. Drop one.")
    if config.register_as is not None:
        check_registry_names(config.register_as)
    return config


def _check_rewards(config: TrainConfig) -> None:
    if not config.reward_weights():
        if config.objective == "reward" or config.samples or config.likelihood_weight is not None:
            raise OfaxError("--samples and --likelihood-weight need a --reward, such as accuracy.")
        return
    if config.objective == "likelihood":
        raise OfaxError("--objective likelihood takes no --reward. Leave one of them out.")
    for name, value in _ONE_POLICY.items():
        if getattr(config, name) != value:
            raise OfaxError(
                f"With --reward, --{name.replace('_', '-')} must be {value}, or the gradient "
                "would be for another model than the one that drew the outputs. Leave it out."
            )
