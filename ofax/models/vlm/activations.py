"""The memory that a transformers model's passes need, from its description alone.

The coefficients count the tensors that autograd keeps. benchmarks/memory.py checks them against
peaks that are measured on a CPU.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

from ofax.common.images import encode_image
from ofax.models.vlm.processor import ChatProcessor
from ofax.records import Example
from ofax.tasks import get_task

SOURCE_TOKENS, TARGET_TOKENS = 200, 56
_PHOTO = (2048, 1536)
"""Where a model takes pictures at their own size, ones like this are assumed."""


@dataclass(frozen=True)
class Sizes:
    text: Any
    tower: Any
    picture_tokens: int
    patches: int
    value: int
    """Bytes of one number."""

    @classmethod
    def of(cls, config: Any, processor: ChatProcessor, *, half: bool) -> Self:
        photo, tower = encode_image(Image.new("RGB", _PHOTO)), config.vision_config
        prompt = get_task("vqax").prompt(Example("", "vqax", "?", photo))
        encoded = processor.encode(prompt, processor.prepare_image(photo))
        side = tower.patch_size if isinstance(tower.patch_size, int) else tower.patch_size[0]
        values = max(tensor.numel() for tensor in processor.pixels(photo).values())
        patches = math.ceil(values / (3 * side**2 * getattr(tower, "temporal_patch_size", 1)))
        tokens = encoded.source.count(getattr(config, "image_token_id", -1)) or patches
        return cls(config.get_text_config(), tower, tokens, patches, 2 if half else 4)

    def _layer(self, part: Any) -> int:
        """What one layer keeps for each token."""
        inner = getattr(part, "intermediate_size", None) or 4 * part.hidden_size
        return self.value * (7 * part.hidden_size + 4 * inner) + 8 * part.hidden_size

    def _stack(self, part: Any, tokens: int, *, recompute: bool) -> int:
        layers = getattr(part, "num_hidden_layers", None) or part.depth
        if recompute:  # Each layer's input stays, and one layer is recomputed with its gradients.
            return tokens * (layers * 4 * part.hidden_size + 2 * self._layer(part))
        return tokens * (layers + 1) * self._layer(part)

    def training_bytes(self, *, recompute: bool, tower_trains: bool, replies: int) -> int:
        """For each example. Recomputed layers cannot share a prompt between its replies."""
        prompt = (self.picture_tokens + SOURCE_TOKENS) * (replies if recompute else 1)
        language = self._stack(self.text, prompt + replies * TARGET_TOKENS, recompute=recompute)
        language += replies * TARGET_TOKENS * self.text.vocab_size * (12 + self.value)
        if tower_trains:
            return language + self._stack(self.tower, self.patches, recompute=recompute)
        return max(language, self.patches * self._layer(self.tower) // 2)

    def generation_bytes(self, new_tokens: int) -> int:
        """For each example: the widest layer's moment, the keys and values, and a loss's logits."""
        text, tokens = self.text, self.picture_tokens + SOURCE_TOKENS
        shared = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        keys = text.hidden_size * shared // text.num_attention_heads
        cache = 2 * text.num_hidden_layers * (tokens + new_tokens) * keys * self.value
        widest = max(tokens * self._layer(text), self.patches * self._layer(self.tower)) // 2
        return cache + max(widest, TARGET_TOKENS * text.vocab_size * (8 + self.value))

    def feature_bytes(self) -> int:
        return self.picture_tokens * self.text.hidden_size * self.value
