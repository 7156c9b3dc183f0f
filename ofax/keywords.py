"""The keywords of the Python functions, for editors and mypy. `make docs` writes this file."""

import os
from typing import Literal, TypedDict

from ofax.measures import Measures

Location = str | os.PathLike[str]
"""A path, or where the setting takes one, an address or a name."""


class DecodingKeywords(TypedDict, total=False):
    rank_answers: bool | None
    """Where the possible answers are known, score each, and explain the likeliest."""
    rotate_choices: bool | None
    """With `rank_answers`: average over each rotation of the choices, so that no place is favoured.
    It takes one more pass for each choice."""
    beams: int | None
    """Search this many texts at once. 1 is greedy. Default: 1."""
    ask_why: bool | None
    """If an answer comes without a reason, have the model go on from it and 'because'."""
    sample: bool | None
    """Draw each token by its probability, among those at least 1% as likely as the likeliest."""
    seed: int | None
    """Decides what `sample` draws. Default: 0."""
    min_confidence: float | None
    """Mark each answer under this confidence as needs_review. `ofax score` finds a value."""


class OpeningKeywords(TypedDict, total=False):
    ema: bool | None
    """Take a .pt file's moving-average weights."""
    trained_on: Literal["vqax", "esnlive", "vcr", "combined"] | None
    """Marks an OFA-X checkpoint whose file does not say so, and selects its conventions."""
    resolution: int | None
    """OFA's image side in pixels, a multiple of 16 up to 672. Default: the model's own, which is
    480 for a size and 64 for nano."""
    boxes: Literal["tokens", "text"] | None
    """OFA reads boxes as location tokens, or spelt out as the authors' code does. Default: tokens,
    or what the checkpoint was trained with."""
    image_tiles: int | None
    """How many tiles a transformers model may cut an image's longer side into. Default: 1."""
    max_pixels: int | None
    """The most pixels that a Qwen-VL model sees of a picture. Default: the model's own limit."""
    instruction: str | None
    """How to answer: words that follow every question. Default: what the model was trained with, or
    else the task's own for a chat model, and none for OFA."""
    reason_first: bool | None
    """Give the reason, and then the answer. Default: the order that the model was trained with, or
    else the answer first."""
    max_new_tokens: int | None
    """Where generating stops. Default: what the model was trained with, or else 200."""
    trust_remote_code: bool | None
    """Let a transformers model run the Python code in its repository."""


class ExportKeywords(OpeningKeywords, total=False):
    from_scratch: bool | None
    """Start from random weights of that size, not the published ones. nano always does."""


class AskingKeywords(OpeningKeywords, DecodingKeywords, total=False):
    cache_dir: Location | None
    """Where a frozen tower's outputs are kept for later jobs, and in training also records from
    object storage. Without it, only a run or a sweep keeps those outputs, until it finishes."""
    cache_gb: float | None
    """The most that the cache may hold, for all ranks and trials together. 0 turns it off. Default:
    20."""


class _RunKeywords(TypedDict, total=False):
    weights: str | None
    """The tasks' shares, in place of the temperature, as in vqax=1,mine=3."""
    max_epochs_per_task: float | None
    """No task's rows are seen more often than this. The other tasks share what it leaves."""
    exclude: Location | None
    """A CSV of task and id, as `ofax audit` writes: rows to leave out of training."""
    seed: int | None
    """Decides the order of examples, fresh weights and dropout. Default: 0."""
    from_scratch: bool | None
    """Start from random weights of that size, not the published ones. nano always does."""
    ema: bool | None
    """Take a .pt file's moving-average weights."""
    trained_on: Literal["vqax", "esnlive", "vcr", "combined"] | None
    """Marks an OFA-X checkpoint whose file does not say so, and selects its conventions."""
    resolution: int | None
    """OFA's image side in pixels, a multiple of 16 up to 672. Default: the model's own, which is
    480 for a size and 64 for nano."""
    boxes: Literal["tokens", "text"] | None
    """OFA reads boxes as location tokens, or spelt out as the authors' code does. Default: tokens,
    or what the checkpoint was trained with."""
    image_tiles: int | None
    """How many tiles a transformers model may cut an image's longer side into. Default: 1."""
    max_pixels: int | None
    """The most pixels that a Qwen-VL model sees of a picture. Default: the model's own limit."""
    instruction: str | None
    """How to answer: words that follow every question. Default: what the model was trained with, or
    else the task's own for a chat model, and none for OFA."""
    reason_first: bool | None
    """Give the reason, and then the answer. Default: the order that the model was trained with, or
    else the answer first."""
    max_new_tokens: int | None
    """Where generating stops. Default: what the model was trained with, or else 200."""
    trust_remote_code: bool | None
    """Let a transformers model run the Python code in its repository."""
    lora: int | None
    """Train only LoRA adapters of this rank on a transformers model. The export is merged."""
    lora_alpha: float | None
    """The adapters' output is scaled by alpha over rank. Default: twice the rank."""
    lora_targets: str | None
    """The layers to adapt, as in q_proj,v_proj. Default: the language model's linear layers."""
    quantize: Literal["4bit"] | None
    """Hold the language model's frozen layers in 4 bits. With `lora`, this is QLoRA."""
    train_embeddings: bool | None
    """Train the token embeddings, which are also the output layer. Default: only when they are not
    pretrained."""
    train_vision: bool | None
    """Train the image encoder. Default: OFA's trains, a transformers model's is frozen."""
    train_connector: bool | None
    """Train the layers between a transformers model's image encoder and its language model.
    Default: only with `train_vision`, so that each picture need be encoded only once."""
    frozen_fp32: bool | None
    """Hold a transformers model's frozen weights in fp32. Default: in the run's `precision`."""
    dropout: float | None
    """The dropout rate. Default: 0.1 for OFA, and a transformers model's own."""
    drop_path: float | None
    """Chance of skipping a branch of OFA's last layer. Default: 0.1, and 0.2 for vqax alone."""
    batch_norm: Literal["frozen", "train"] | None
    """Whether OFA's BatchNorm statistics update. Default: frozen for pretrained weights, so that
    the micro-batch size changes nothing."""
    activation_checkpointing: bool | None
    """Recompute each block in the backward pass: about a third slower, in far less memory."""
    objective: str | None
    """What a step optimises. Giving one of an objective's own settings also selects it. Default:
    likelihood."""
    label_smoothing: float | None
    """The share of each target's probability that is spread over the vocabulary. With `reward`,
    none unless it is given. Default: 0.1."""
    explanations: bool | None
    """explanations=False trains on answers alone, the paper's baseline."""
    all_answers: bool | None
    """Where a question accepts several answers, train on another in each epoch."""
    all_explanations: bool | None
    """Where a question has several explanations, train on another in each epoch."""
    shuffle_choices: bool | None
    """Put a question's choices in a new order each time that it is drawn. Default: for your own
    tasks, where choices such as 'all of the above' keep their places."""
    cut_long_rows: bool | None
    """Train on a row of your own whose question or reply OFA must cut short, and do not stop."""
    epochs: float | None
    """Passes over the training rows, in place of `max_steps`. Unless they are given, the warm-up is
    then a thirtieth of the run, and validation follows each epoch, at most ten times."""
    max_steps: int | None
    """The run's length in optimizer steps. The learning rate falls to zero over it. Default:
    30000."""
    warmup_steps: int | None
    """Steps over which the learning rate rises from zero. A short run gets fewer. Default: 1000."""
    fit_schedule: bool | None
    """Suit the batch size and the warm-up, where they are not given, to the run's length, and keep
    the last step's learning rate above zero. Default: on, except for OFA on the paper's tasks."""
    weight_decay: float | None
    """AdamW's, on every trained parameter. Default: 0.01."""
    stop_after: int | None
    """Pause at this step. The schedule is unchanged."""
    eval_every: int | None
    """Validate at every so many steps and at the last. 0 never does, and keeps the last weights.
    Default: 1000."""
    val_rows: int | None
    """Validate on a fixed sample of this many rows of each task. 0 takes all. Default: 4000."""
    patience: int | None
    """Stop after this many validations in a row without a better score."""
    bertscore_model: str | None
    """The model behind BERTScore, as NAME or NAME:LAYER. For languages other than English, take
    google-bert/bert-base-multilingual-cased. Default: DistilBERT."""
    rank_answers: bool | None
    """Where the possible answers are known, score each, and explain the likeliest."""
    rotate_choices: bool | None
    """With `rank_answers`: average over each rotation of the choices, so that no place is favoured.
    It takes one more pass for each choice."""
    beams: int | None
    """Search this many texts at once. 1 is greedy. Default: 1."""
    ask_why: bool | None
    """If an answer comes without a reason, have the model go on from it and 'because'."""
    micro_batch_size: int | None
    """Examples per forward pass on one rank. Default: on a GPU, the largest that fits; otherwise 4,
    or 16 for nano. It must divide a rank's share of a step."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    """Of matrix products and convolutions. auto is bf16 where the hardware has it, else fp32.
    Default: auto."""
    zero_stage: Literal[0, 1, 2, 3] | None
    """What ranks divide: 1 the optimizer, 2 also gradients, 3 also weights. Default: that of the
    DeepSpeed config, whose 'auto' is 0 for one rank, and for several the lowest that fits."""
    offload_optimizer: bool | None
    """Keep the optimizer's state in the host's memory, not the GPU's."""
    deepspeed_config: Location | None
    """DeepSpeed's own settings. Default: the project's ds_config.json."""
    compile: bool | None
    """Run the layers through torch.compile, which takes minutes to start. Default: for long runs of
    OFA on a GPU, if a check at the start finds it right and quicker."""
    workers: int | None
    """Processes per rank that prepare batches. Default: 4 with a GPU, 1 without."""
    cache_dir: Location | None
    """Where a frozen tower's outputs are kept for later jobs, and in training also records from
    object storage. Without it, only a run or a sweep keeps those outputs, until it finishes."""
    cache_gb: float | None
    """The most that the cache may hold, for all ranks and trials together. 0 turns it off. Default:
    20."""
    test: bool | None
    """Evaluate the finished model on the test splits, into RUN/eval."""
    register: str | None
    """Register the finished model in MLflow under this name."""
    save_every: int | None
    """Steps between checkpoints. One is always saved on a pause, a signal and at the end. Default:
    500."""
    keep_checkpoints: int | None
    """How many of the newest checkpoints stay. Default: 2."""
    log_every: int | None
    """Steps between lines of metrics.jsonl. Default: 10."""
    profile: bool | None
    """Record three steps in RUN/trace.json, for Perfetto or chrome://tracing."""
    reward: Measures | None
    """Train on rewards, each as NAME or NAME=WEIGHT: accuracy, cider, bertscore, judge, or a
    function of your own as FILE.py:FUNCTION or package.module:FUNCTION."""
    samples: int | None
    """Outputs drawn for each prompt. Default: 8."""
    likelihood_weight: float | None
    """The weight of the loss on the target reply, which holds the model near its start. Default:
    0.1."""
    judge: str | None
    """The model behind the reward judge, which rates each explanation by its picture. It may be
    openai:NAME."""


class TrainKeywords(_RunKeywords, total=False):
    lr: float | None
    """The learning rate at the end of the warm-up. Default: 5e-05."""
    batch_size: int | None
    """Examples per step over all ranks. For one task it is 16, but 64 for vcr and 128 for esnlive.
    A run of few `epochs` on few rows gets a smaller one. Default: 128."""
    temperature: float | None
    """Of the mix of tasks, and not of sampling: a task with n examples is drawn in proportion to
    n^(1/T). 1 is the paper's mix, and higher values lift the small tasks. Default: 1.0."""


class SweepKeywords(_RunKeywords, total=False):
    trials: int | None
    """How many trials to run. A range needs it; a grid runs whole without it."""
    metric: str | None
    """What to optimise: score, accuracy or loss, or one task's, such as vcr/accuracy. Default:
    score."""
    ranks_per_trial: int | None
    """Above 1, each trial is a DeepSpeed job that Ray Train places. Default: 1."""
    cpus_per_rank: float | None
    """What Ray reserves for each rank. Default: 1, and with a GPU one more for each of its loader's
    workers, as far as the nodes have them."""
    gpus_per_rank: Literal[0, 1] | None
    """Default: 1 if the cluster has GPUs."""
    address: str | None
    """A Ray cluster to join. Default: RAY_ADDRESS, or else an embedded Ray on loopback."""
