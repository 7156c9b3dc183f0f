"""What a `Predictor` needs of a model, which may run here or behind an address."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from ofax.models.options import Decoding
from ofax.models.traits import Traits
from ofax.records import Prediction, Prompt


class Answerer(Protocol):
    precision: str
    digest: str | None
    """Tells this model from any other, if that was asked for when it was loaded."""
    is_identified: bool
    """Whether that follows the weights. Those behind an address may change unseen."""
    batch_size: int
    """The most rows that are tried together, unless the caller says."""

    @property
    def traits(self) -> Traits: ...

    @property
    def refused(self) -> Sequence[str]:
        """The fields of a request that its server has refused so far."""

    def check(self, prompt: Prompt, decoding: Decoding) -> None:
        """Refuses a prompt that it cannot answer in this way."""

    def answer(self, prompts: Sequence[Prompt], decoding: Decoding, size: int) -> list[Prediction]:
        """`size` rows are tried together."""

    def remembering(self, folder: Path) -> AbstractContextManager[None]:
        """Replies that cost a request are kept in `folder` until the block has ended well."""
