"""The settings that say which model to open, and which parts of it train."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt

from ofax.common.config import Config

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

    lora: PositiveInt | None = None
    """Train only LoRA adapters of this rank on a transformers model. The export is merged."""

    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: about a third slower, in far less memory."""

    compile: bool | None = None
    """Run OFA's blocks through torch.compile, which takes minutes to start. Default: for long runs
    on a GPU, if a check at the start finds it right and quicker."""

    _implied: frozenset[str] = frozenset()
    """The settings that a recipe filled in, and the user did not."""

    def stated(self, name: str) -> bool:
        return getattr(self, name) is not None and name not in self._implied

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        changed._implied = self._implied - set(changes)
        return changed

    @property
    def pretrained(self) -> bool:
        return not self.from_scratch and self.model != "nano"
