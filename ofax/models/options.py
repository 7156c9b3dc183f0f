"""The settings that say which model to open, which parts of it train, and how it decodes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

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
    OnlyFor,
    Takes,
    flag_of,
)
from ofax.errors import OfaxError
from ofax.models.traits import Traits
from ofax.replies import ANSWER_FIRST, FORMATS, REASON_FIRST

Rate = Annotated[float, Field(ge=0, lt=1)]
MAX_BEAMS = 16
REMOTE = "openai:"
"""Starts the name of a model behind an address."""

LOCATION = Takes("Location")
_OFA = OnlyFor("ofa")
_TRANSFORMERS = OnlyFor("transformers")


class Opening(Config):
    """How the model is opened."""

    ema: bool | None = None
    """Take a .pt file's moving-average weights. Default: for an OFA-X model of vqax that has them,
    as its authors do, except to train on from it."""

    trained_on: Literal["vqax", "esnlive", "vcr", "combined"] | None = None
    """Marks an OFA-X checkpoint whose file does not say so, and selects its conventions."""

    resolution: Annotated[PositiveInt | None, _OFA] = None
    """OFA's image side in pixels, a multiple of 16 up to 672. Default: the model's own, which is
    480 for a size and 64 for nano."""

    boxes: Annotated[Literal["tokens", "text"] | None, _OFA] = None
    """OFA reads boxes as location tokens, or spelt out as the authors' code does. Default: tokens,
    or what the checkpoint was trained with."""

    image_tiles: Annotated[PositiveInt | None, _TRANSFORMERS] = None
    """How many tiles a transformers model may cut an image's longer side into. Default: 1."""

    max_pixels: Annotated[PositiveInt | None, _TRANSFORMERS] = None
    """The most pixels that a Qwen-VL model, or one behind an address, sees of a picture. Default:
    the model's own limit."""

    instruction: str | None = None
    """How to answer: words that follow every question. Default: what the model was trained with,
    or else the task's own for a chat model, and none for OFA."""

    reply_format: Literal[tuple(FORMATS)] | None = None  # type: ignore[valid-type]
    """The form of a reply. Default: what the model was trained with, or else answer-first."""

    reason_first: bool | None = None
    """Short for --reply-format reason-first: give the reason, and then the answer."""

    max_new_tokens: Annotated[
        PositiveInt | None, MayChangeOnResume, ElsewhereCalled("max_completion_length")
    ] = None
    """Where generating stops. Default: what the model was trained with, or else 200. Training
    raises that to suit its longest reply."""

    trust_remote_code: bool = False
    """Let a transformers model run the Python code in its repository."""

    def applied_to(self, traits: Traits) -> Traits:
        """A model's own traits, with those that the user has stated in their place."""
        form = traits.reply_format
        if self.reply_format:
            form = FORMATS[self.reply_format]
        elif self.reason_first is not None:
            form = REASON_FIRST if self.reason_first else ANSWER_FIRST
        if self.reason_first == form.answer_leads:
            raise OfaxError("--reply-format and --reason-first contradict each other. Drop one.")
        is_reinstructed = self._changes_instruction(traits)
        lessons = traits.lessons
        if is_reinstructed:
            lessons = {task: lesson.without_instructions() for task, lesson in lessons.items()}
        is_same_prompt = form == traits.reply_format and not is_reinstructed
        return dataclasses.replace(
            traits,
            instruction=traits.instruction if self.instruction is None else self.instruction,
            is_reinstructed=is_reinstructed,
            reply_format=form,
            lessons=lessons,
            max_new_tokens=self.max_new_tokens or traits.max_new_tokens,
            temperatures=traits.temperatures if is_same_prompt else {},
        )

    def _changes_instruction(self, traits: Traits) -> bool:
        stated = self.instruction
        if stated is None or stated == traits.instruction:
            return False
        own = {traits.is_its_own(stated, task) for task in traits.trained_tasks}
        return traits.inputs.instruction or own != {True}


class TrainedParts(Config):
    """Which weights train, and how they are held."""

    lora: Annotated[NonNegativeInt | None, Essential, Chosen, ElsewhereCalled("peft_config")] = None
    """Train only LoRA adapters of this rank on a transformers model, or with 0 all weights, as --lr
    alone also does. Default: 16. The export is merged."""

    lora_start: Annotated[Literal["random", "data"], Chosen] = "random"
    """With data, adapters start along the directions in which the first rows differ most."""

    lora_alpha: PositiveFloat | None = None
    """The adapters' output is scaled by alpha over rank. Default: twice the rank."""

    lora_targets: Annotated[str | None, ElsewhereCalled("target_modules")] = None
    """The layers to adapt, as in q_proj,v_proj. Default: the language model's linear layers."""

    quantize: Annotated[Literal["4bit"] | None, ElsewhereCalled("load_in_4bit")] = None
    """Hold the language model's frozen layers in 4 bits. With --lora, this is QLoRA."""

    train_embeddings: bool | None = None
    """Train the token embeddings, which are also the output layer. Default: only when they are
    not pretrained."""

    train_vision: bool | None = None
    """Train the image encoder. Default: OFA's trains, a transformers model's is frozen."""

    train_connector: Annotated[bool | None, _TRANSFORMERS, Formerly(True)] = None
    """Train the layers between a transformers model's image encoder and its language model.
    Default: only with --train-vision, so that each picture need be encoded only once."""

    frozen_fp32: Annotated[bool | None, _TRANSFORMERS, Formerly(True)] = None
    """Hold a transformers model's frozen weights in fp32. Default: in the run's --precision."""

    dropout: Annotated[Rate | None, Chosen] = None
    """The dropout rate. Default: 0.1 for OFA, and a transformers model's own."""

    drop_path: Annotated[Rate | None, Chosen, _OFA] = None
    """Chance of skipping a branch of OFA's last layer. Default: 0.1, and 0.2 for vqax alone."""

    batch_norm: Annotated[Literal["frozen", "train"] | None, _OFA] = None
    """Whether OFA's BatchNorm statistics update. Default: frozen for pretrained weights, so that
    the micro-batch size changes nothing."""

    activation_checkpointing: Annotated[bool, MayChangeOnResume] = False
    """Recompute each block in the backward pass: about a third slower, in far less memory."""

    @model_validator(mode="after")
    def _adapters_are_on(self) -> Self:
        for name in ("lora_alpha", "lora_targets", "quantize"):
            if getattr(self, name) and not (self.lora or self.may_get_adapters()):
                raise OfaxError(f"{flag_of(name)} needs adapters. Add --lora 16, say.")
        return self

    def may_get_adapters(self) -> bool:
        """Whether ofax has yet to choose."""
        return False


class ModelChoice(Config):
    """Which model."""

    model: Annotated[str, Essential, ElsewhereCalled("model_name_or_path")] = "large"
    """A size (nano, tiny, medium, base, large, huge), a named checkpoint such as large-caption,
    a Hugging Face id such as HuggingFaceTB/SmolVLM-256M-Instruct, a model folder, a .pt file or its
    URL, or models:/name@alias. One that is only asked may be openai:NAME, behind OPENAI_BASE_URL.
    """

    from_scratch: bool = False
    """Start from random weights of that size, not the published ones. nano always does."""

    @property
    def pretrained(self) -> bool:
        return not self.from_scratch and self.model != "nano"


class ModelOptions(ModelChoice, Opening, TrainedParts):
    """All that a backbone is told."""

    def stated(self, name: str) -> bool:
        """Whether the user gave this setting."""
        return getattr(self, name) is not None


class Caching(Config):
    """The cache of a frozen tower's outputs."""

    cache_dir: Annotated[Path | None, MayChangeOnResume] = None
    """Where a frozen tower's outputs are kept for later jobs, and in training also records from
    object storage. Without it, only a run or a sweep keeps those outputs, until it finishes."""

    cache_gb: Annotated[NonNegativeFloat | None, MayChangeOnResume] = None
    """The most that the cache may hold, for all ranks and trials together. 0 turns it off.
    Default: half of its disk's free space, from 20 to 500."""


class FixedDecoding(Config):
    """How validation and --test decode. A model does the same wherever it is asked later."""

    rank_answers: Annotated[bool, Chosen] = False
    """Where the possible answers are known, score each, and explain the likeliest."""

    rotate_choices: bool = False
    """Rank the answers in each rotation of the choices, and average, so that no place is favoured.
    It takes one more pass for each choice."""

    beams: Annotated[int, Field(ge=1, le=MAX_BEAMS), ElsewhereCalled("num_beams")] = 1
    """Search this many texts at once. 1 is greedy."""

    ask_why: bool = False
    """If an answer comes without a reason, have the model go on from it and "because"."""

    @model_validator(mode="before")
    @classmethod
    def _rotating_ranks(cls, given: Any) -> Any:
        rotates = isinstance(given, dict) and given.get("rotate_choices")
        return {"rank_answers": True, **given} if rotates else given

    @model_validator(mode="after")
    def _rotates_only_ranked_answers(self) -> Self:
        if self.rotate_choices and not self.rank_answers:
            raise OfaxError("--rotate-choices averages ranked answers. Drop --no-rank-answers.")
        return self


class Reviewing(Config):
    """When a person should take over."""

    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    """Answers under this confidence need review. Predictions are marked, scores count them, and
    `label` drops them, by default under 0.5. --target-accuracy finds a value."""


class Decoding(FixedDecoding, Reviewing):
    """How a model's words are chosen. Default: as it was validated, or else greedily."""

    sample: Annotated[bool, ElsewhereCalled("do_sample")] = False
    """Draw each token by its probability, among those at least 1% as likely as the likeliest."""

    seed: int | None = None
    """Decides what --sample draws. Default: 0."""

    @model_validator(mode="after")
    def _samples_or_searches(self) -> Self:
        if self.sample and self.beams > 1:
            raise OfaxError("--sample and --beams are two ways to decode. Give one of them.")
        if self.seed is not None and not self.sample:
            raise OfaxError("--seed decides only what is sampled. Add --sample, or leave it out.")
        return self

    def overridden(self, own: Mapping[str, Any]) -> Self:
        """With one question's own settings. Those that they rule out are dropped."""
        kept, beams = self.model_dump(), own.get("beams", 1)
        if own.get("sample") is False or (beams != 1 and "sample" not in own):
            kept |= {"sample": False, "seed": None}
        if own.get("rank_answers") is False:
            kept["rotate_choices"] = False
        if own.get("rotate_choices"):
            kept["rank_answers"] = True
        if own.get("sample"):
            kept["beams"] = 1
        return self.parse({**kept, **own}, "the question's settings")

    def describe(self) -> str | None:
        """None for the default."""
        parts = {
            "ranked answers": self.rank_answers,
            "rotated choices": self.rotate_choices,
            f"{self.beams} beams": self.beams > 1,
            f"sampling (seed {self.seed or 0})": self.sample,
            "reasons asked for": self.ask_why,
        }
        return ", ".join(words for words, on in parts.items() if on) or None


GREEDY = Decoding()


class Loading(Opening, Caching):
    """The model that is asked."""

    model: str = Field(description=ModelChoice.model_fields["model"].description)

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 where the hardware has it, else fp32."""

    batch_size: PositiveInt | None = None
    """The most rows that are answered together. Default: 16, or on a GPU what fits; 32 in a
    server, and 8 behind an address."""

    point: bool | None = None
    """Ask a chat model that ofax has not trained for the boxes that its reason rests on. Default:
    where the rows of --data have evidence. A model that was trained to point always does."""


class Asking(Loading, Decoding):
    """All the settings of a model that is only to be asked."""
