"""The keywords of the Python functions, for editors and mypy. `make docs` writes this file."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Required, TypedDict

from ofax.measures import Function, Measures

Location = str | os.PathLike[str]
"""A path, or where the setting takes one, an address or a name."""


class RenamingKeywords(TypedDict, total=False):
    column: Mapping[str, str | Sequence[str]] | None


class ShowingKeywords(RenamingKeywords, total=False):
    images: Location | Iterable[Location] | None
    ignore_column: Collection[str] | None
    optional_pictures: bool | None


class BoxingKeywords(TypedDict, total=False):
    box_format: Literal["corners", "coco", "yolo", "fractions", "percent", "thousandths"] | None


class ShardingKeywords(ShowingKeywords, BoxingKeywords, total=False):
    task: Required[str]
    source: Required[Location | Iterable[Any]]
    out: Required[Location]
    split: Literal["train", "val", "test"] | None
    skip_bad: bool | None
    add: bool | None
    replace: bool | None
    conflicts: Literal["latest", "both"] | None
    workers: int | None
    shard_mb: int | None


class OpeningKeywords(TypedDict, total=False):
    ema: bool | None
    trained_on: Literal["vqax", "esnlive", "vcr", "combined"] | None
    resolution: int | None
    boxes: Literal["tokens", "text"] | None
    image_tiles: int | None
    max_pixels: int | None
    instruction: str | None
    reply_format: Literal["answer-first", "reason-first"] | None
    reason_first: bool | None
    max_new_tokens: int | None
    trust_remote_code: bool | None


class CachingKeywords(TypedDict, total=False):
    cache_dir: Location | None
    cache_gb: float | None


class LoadingKeywords(OpeningKeywords, CachingKeywords, total=False):
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    batch_size: int | None
    point: bool | None


class FixedDecodingKeywords(TypedDict, total=False):
    rank_answers: bool | None
    rotate_choices: bool | None
    beams: int | None
    ask_why: bool | None


class ReviewingKeywords(TypedDict, total=False):
    min_confidence: float | None


class DecodingKeywords(FixedDecodingKeywords, ReviewingKeywords, total=False):
    sample: bool | None
    seed: int | None


class AskingKeywords(LoadingKeywords, DecodingKeywords, total=False):
    pass


class GeneratingKeywords(AskingKeywords, total=False):
    data: Required[Location]
    task: Required[str]
    out: Required[Location]
    ranks: int | None


class MeasuringKeywords(TypedDict, total=False):
    metrics: Iterable[str | Function] | None
    bertscore_model: str | None
    judge: Location | None


class ScoringKeywords(MeasuringKeywords, total=False):
    protocol: Literal["ofax", "lenient", "paper", "evil", "nlxgpt"] | None


class DecidingKeywords(ReviewingKeywords, total=False):
    by: str | Sequence[str] | None
    target_accuracy: float | None


class EvaluatingKeywords(GeneratingKeywords, ScoringKeywords, DecidingKeywords, total=False):
    split: Required[Literal["train", "val", "test"]]
    limit: int | None


class LabellingKeywords(GeneratingKeywords, total=False):
    judge: Location | None
    min_judged: float | None


class ComparingKeywords(ScoringKeywords, RenamingKeywords, BoxingKeywords, total=False):
    data: Location | None
    task: str | None
    split: Literal["train", "val", "test"] | None
    predicted_box_format: str | Sequence[str] | None


class RescoringKeywords(ComparingKeywords, DecidingKeywords, total=False):
    pass


class ModelChoiceKeywords(TypedDict, total=False):
    from_scratch: bool | None


class ExportingKeywords(ModelChoiceKeywords, OpeningKeywords, total=False):
    out: Required[Location]
    dtype: Literal["fp32", "bf16"] | None
    adapter: bool | None


class _RunKeywords(OpeningKeywords, FixedDecodingKeywords, CachingKeywords, total=False):
    weights: str | None
    max_epochs_per_task: float | None
    exclude: Location | None
    rows_per_picture: int | None
    seed: int | None
    from_scratch: bool | None
    lora: int | None
    lora_start: Literal["random", "data"] | None
    lora_alpha: float | None
    lora_targets: str | None
    quantize: Literal["4bit"] | None
    train_embeddings: bool | None
    train_vision: bool | None
    train_connector: bool | None
    frozen_fp32: bool | None
    dropout: float | None
    drop_path: float | None
    batch_norm: Literal["frozen", "train"] | None
    activation_checkpointing: bool | None
    objective: str | None
    label_smoothing: float | None
    answer_weight: float | None
    keep_explaining: bool | None
    moved_copies: int | None
    explanations: bool | None
    all_answers: bool | None
    all_explanations: bool | None
    shuffle_choices: bool | None
    cut_long_rows: bool | None
    epochs: float | None
    max_steps: int | None
    warmup_steps: int | None
    decay_steps: int | None
    fit_schedule: bool | None
    weight_decay: float | None
    stop_after: int | None
    eval_every: int | None
    val_rows: int | None
    stop_when_learnt: bool | None
    keep_best: bool | None
    patience: int | None
    bertscore_model: str | None
    micro_batch_size: int | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    zero_stage: Literal[0, 1, 2, 3] | None
    offload_optimizer: bool | None
    deepspeed_config: Location | None
    compile: bool | None
    workers: int | None
    test: bool | None
    register: str | None
    save_every: int | None
    keep_checkpoints: int | None
    log_every: int | None
    profile: bool | None
    reward: Measures | None
    samples: int | None
    likelihood_weight: float | None
    judge: str | None


class TrainKeywords(_RunKeywords, total=False):
    lr: float | None
    batch_size: int | None
    temperature: float | None


class SweepKeywords(_RunKeywords, total=False):
    trials: int | None
    metric: str | None
    ranks_per_trial: int | None
    cpus_per_rank: float | None
    gpus_per_rank: Literal[0, 1] | None
    address: str | None
