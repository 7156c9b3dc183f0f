"""OFA's sizes, and the conventions by which text reaches it."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from ofax.common.config import Config
from ofax.errors import OfaxError

BOS, PAD, EOS = 0, 1, 2
BINS = 1000
"""The vocabulary ends with one location token for each of this many steps along a side."""
MAX_POSITIONS = 1024
PATCH = 16
MAX_GRID = 42
FULL_VOCABULARY = 59_457


class Conventions(Config):
    """The defaults are ours. An imported OFA-X checkpoint keeps its authors'."""

    boxes: Literal["tokens", "text"] = "tokens"
    source_markers: bool = True
    """Whether <s> and </s> surround the source."""
    keep_person_tag: bool = False
    source_words: PositiveInt | None = None
    explanation_tokens: PositiveInt | None = None
    start_tokens: Literal[1, 2] = 1
    """How many <s> decoding starts from. Training always uses one."""
    whole_word_because: bool = True
    tidies_own_tasks: bool = True
    """Whether the prompts of a user's task lose case, hyphens and slashes, as the paper's do. It is
    off in new models, and on where a stored one does not say."""


def authors_conventions(task: str, size: str) -> Conventions:
    """What the OFA-X code does in its run on `task` at `size`."""
    limits = {
        "combined": {"base": (150, 150), "large": (120, 120)},
        "vcr": {"base": (180, 30), "large": (150, 150), "huge": (130, 130)},
    }.get(task)
    words, tokens = limits.get(size, limits["large"]) if limits else (80, None)
    return Conventions(
        boxes="text",
        source_markers=task != "vqax",
        keep_person_tag=task == "vqax",
        source_words=words,
        explanation_tokens=tokens,
        start_tokens=2,
        whole_word_because=False,
    )


class OfaConfig(Config):
    size: str
    width: PositiveInt
    heads: PositiveInt
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    trunk_blocks: tuple[PositiveInt, PositiveInt, PositiveInt]
    trunk_width: PositiveInt = 64
    """Inner channels of the ResNet's first stage. It ends with 16 times as many."""
    vocabulary: PositiveInt = FULL_VOCABULARY
    resolution: PositiveInt = 480
    learnt_grid: PositiveInt | None = None
    """If set, a larger grid's positions are stretched from this one's: `interpolate_position`."""
    conventions: Conventions = Conventions(tidies_own_tasks=False)

    @model_validator(mode="after")
    def _check_resolution(self) -> Self:
        if self.resolution % PATCH or not 2 * PATCH <= self.resolution <= MAX_GRID * PATCH:
            raise OfaxError(
                f"OFA cannot take images of {self.resolution} pixels. Give --resolution a "
                f"multiple of {PATCH} from {2 * PATCH} to {MAX_GRID * PATCH}."
            )
        return self

    @property
    def grid(self) -> int:
        return self.resolution // PATCH


def _size(
    name: str, width: int, heads: int, layers: tuple[int, int], blocks: tuple[int, int, int]
) -> OfaConfig:
    return OfaConfig(
        size=name,
        width=width,
        heads=heads,
        encoder_layers=layers[0],
        decoder_layers=layers[1],
        trunk_blocks=blocks,
    )


SIZES = {
    config.size: config
    for config in (
        _size("nano", 96, 4, (2, 2), (1, 1, 1)).replace(
            trunk_width=16, vocabulary=4096, resolution=64
        ),
        _size("tiny", 256, 4, (4, 4), (3, 4, 6)),
        _size("medium", 512, 8, (4, 4), (3, 4, 23)),
        _size("base", 768, 12, (6, 6), (3, 4, 23)),
        _size("large", 1024, 16, (12, 12), (3, 8, 36)),
        _size("huge", 1280, 16, (24, 12), (3, 8, 36)),
    )
}

PUBLISHED = {
    **{size: f"ofa_{size}.pt" for size in ("tiny", "medium", "base", "large", "huge")},
    "base-caption": "caption_base_best.pt",
    "large-caption": "caption_large_best_clean.pt",
    "huge-caption": "caption_huge_best.pt",
    "base-snli-ve": "snli_ve_base_best.pt",
    "large-snli-ve": "snli_ve_large_best.pt",
}
"""The file of each published checkpoint."""

NAMES = {*SIZES, *PUBLISHED}
