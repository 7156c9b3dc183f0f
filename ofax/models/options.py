"""The settings that say which model to open, and which parts of it train."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ofax.common.config import Config
from ofax.errors import OfaxError

Rate = Annotated[float, Field(ge=0, lt=1)]


class ModelOptions(Config):
    model: str = "large"
    """A size (nano, tiny, medium, base, large, huge), a named checkpoint such as large-caption,
    a model folder, a .pt file or its URL, a Hugging Face id, or models:/name@alias."""

    from_scratch: bool = False
    """Start from random weights of that size, not the published ones. nano always does."""

    ema: bool = False
    """Take a .pt file's moving-average weights."""

    trained_on: Literal["vqax", "esnlive", "vcr", "combined"] | None = None
    """Marks an OFA-X checkpoint whose file does not say so, and selects its conventions."""

    resolution: PositiveInt | None = None
    """OFA's image side in pixels, a multiple of 16 up to 672. Default: the model's own, which is
    480 for a size and 64 for nano."""

    boxes: Literal["tokens", "text"] | None = None
    """OFA reads boxes as location tokens, or spelt out as the authors' code does. Default: tokens,
    or what the checkpoint was trained with."""

    image_tiles: PositiveInt | None = None
    """How many tiles a transformers model may cut an image's longer side into. Default: 1."""

    max_pixels: PositiveInt | None = None
    """The most pixels that a Qwen-VL model sees of a picture. Default: the model's own limit."""
    instruction: str | None = None
    """How to answer: words that follow every question. Default: what the model was trained with,
    or else the task's own for a chat model, and none for OFA."""
    max_new_tokens: PositiveInt | None = None
    """Where generating stops. Default: what the model was trained with, or else 200."""

    trust_remote_code: bool = False
    """Let a transformers model run the Python code in its repository."""

    dropout: Rate | None = None
    """Default: 0.1 for OFA; a transformers model's own."""

    drop_path: Rate | None = None
    """Chance of skipping a branch of OFA's last layer. Default: 0.1, and 0.2 for vqax alone."""

    batch_norm: Literal["frozen", "train"] | None = None
    """Whether OFA's BatchNorm statistics update. Default: frozen for pretrained weights, so that
    the micro-batch size changes nothing."""

    train_embeddings: bool | None = None
    """Train the token embeddings, which are also the output layer. Default: only when they are
    not pretrained."""

    train_vision: bool | None = None
    """Train the image encoder. Default: OFA's trains, a transformers model's is frozen."""

    train_connector: bool | None = None
    """Train the layers between a transformers model's image encoder and its language model.
    Default: only with --train-vision, so that each picture need be encoded only once."""
    lora: PositiveInt | None = None
    """Train only LoRA adapters of this rank on a transformers model. The export is merged."""
    lora_alpha: PositiveFloat | None = None
    """The adapters' output is scaled by alpha over rank. Default: twice the rank."""
    lora_targets: str | None = None
    """The layers to adapt, as in q_proj,v_proj. Default: the language model's linear layers."""
    quantize: Literal["4bit"] | None = None
    """Hold the language model's frozen layers in 4 bits. With --lora, this is QLoRA."""
    frozen_fp32: bool | None = None
    """Hold a transformers model's frozen weights in fp32. Default: in the run's --precision."""

    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: about a third slower, in far less memory."""

    compile: bool | None = None
    """Run the layers through torch.compile, which takes minutes to start. Default: for long runs of
    OFA on a GPU, if a check at the start finds it right and quicker."""

    _implied: frozenset[str] = frozenset()
    """The settings that a recipe filled in, and the user did not."""

    def stated(self, name: str) -> bool:
        return getattr(self, name) is not None and name not in self._implied

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        changed._implied = self._implied - set(changes)
        return changed

    def implying(self, **changes: Any) -> Self:
        """With settings that the user did not state, and is not to be warned about."""
        changed = self.replace(**changes)
        changed._implied |= set(changes)
        return changed

    @property
    def pretrained(self) -> bool:
        return not self.from_scratch and self.model != "nano"


HOW_TO_OPEN = (
    "ema",
    "trained_on",
    "resolution",
    "boxes",
    "image_tiles",
    "max_pixels",
    "instruction",
    "max_new_tokens",
    "trust_remote_code",
)
"""Those of `ModelOptions` that matter outside training too."""


class Caching(Config):
    cache_dir: Path | None = None
    """Where a frozen tower's outputs are kept for later jobs, and in training also records from
    object storage. Without it, only a run or a sweep keeps those outputs, until it finishes."""

    cache_gb: NonNegativeFloat = 20
    """The most that the cache may hold, for all ranks and trials together. 0 turns it off."""


NO_CACHE = Caching()

MAX_BEAMS = 16


class Decoding(Config):
    """How a model's words are chosen. The defaults are the paper's: greedy."""

    rank_answers: bool = False
    """Where the possible answers are known, score each, and explain the likeliest."""
    rotate_choices: bool = False
    """With --rank-answers: average over each rotation of the choices, so that no place is favoured.
    It takes one more pass for each choice."""
    beams: Annotated[int, Field(ge=1, le=MAX_BEAMS)] = 1
    """Search this many texts at once. 1 is greedy."""
    sample: bool = False
    """Draw each token by its probability, among those at least 1% as likely as the likeliest."""
    seed: int | None = None
    """Decides what --sample draws. Default: 0."""
    ask_why: bool = False
    """If an answer comes without a reason, have the model go on from it and "because"."""

    def model_post_init(self, _context: Any) -> None:
        if self.sample and self.beams > 1:
            raise OfaxError("--sample and --beams are two ways to decode. Give one of them.")
        if self.rotate_choices and not self.rank_answers:
            raise OfaxError("--rotate-choices averages ranked answers. Add --rank-answers.")
        if self.seed is not None and not self.sample:
            raise OfaxError("--seed decides only what is sampled. Add --sample, or leave it out.")

    def overridden(self, own: Mapping[str, Any]) -> Self:
        """With one question's own settings. Those that they rule out are dropped."""
        kept, beams = self.model_dump(), own.get("beams", 1)
        if own.get("sample") is False or (beams != 1 and "sample" not in own):
            kept |= {"sample": False, "seed": None}
        if own.get("rank_answers") is False:
            kept["rotate_choices"] = False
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


@dataclass(frozen=True)
class Asking:
    """The settings of a model that is only to be asked."""

    options: ModelOptions
    decoding: Decoding = GREEDY
    caching: Caching = NO_CACHE
    precision: str = "auto"

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Of a command's flags, or a call's keywords."""
        rest = dict(values)

        def take(names: Iterable[str]) -> dict[str, Any]:
            return {name: rest.pop(name) for name in names if name in rest}

        precision = rest.pop("precision", "auto")
        options = ModelOptions.parse(take(["model", *HOW_TO_OPEN]), "the flags")
        caching = Caching.parse(take(Caching.model_fields), "the flags")
        return cls(options, Decoding.parse(rest, "the flags"), caching, precision)
