"""Prompts as one turn of a chat, through the model's own processor and template.

    user: image, prompt, instruction    assistant: answer because explanation

Only the assistant's tokens, up to its end token, are targets.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ofax.common.images import decode_image
from ofax.errors import OfaxError
from ofax.models.base import Encoded, Processor, pad
from ofax.models.boxes import scaled_boxes
from ofax.records import Prompt, mentions

_WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class Extras:
    """What the model's processor gave besides token ids."""

    per_token: dict[str, list[int]]
    per_image: dict[str, Tensor]


def limit_tiles(image_processor: Any, tiles: int, *, asked: bool) -> None:
    """transformers has no common setting for this, so each family that tiles is named here."""
    if hasattr(image_processor, "max_image_size"):  # Idefics3, SmolVLM
        image_processor.do_image_splitting = tiles > 1
        image_processor.size = {
            "longest_edge": tiles * image_processor.max_image_size["longest_edge"]
        }
    elif hasattr(image_processor, "crop_to_patches"):  # InternVL, GOT-OCR, Aya Vision
        image_processor.crop_to_patches, image_processor.max_patches = tiles > 1, tiles**2
    elif asked:
        raise OfaxError(f"{type(image_processor).__name__} has no tiles. Leave out --image-tiles.")


def check_tokenizer(tokenizer: Any, embeddings: int, folder: object) -> None:
    """Given no files, transformers makes an empty tokenizer. Models do keep some rows spare."""
    if not 0.9 * embeddings <= len(tokenizer) or tokenizer.vocab_size > embeddings:
        raise OfaxError(
            f"The tokenizer in {folder} has {len(tokenizer):,} tokens, and its model "
            f"{embeddings:,}. Copy the whole model folder again, or run `ofax fetch`."
        )


class ChatProcessor(Processor):
    def __init__(self, processor: Any, end_tokens: Sequence[int]) -> None:
        self.processor, self.tokenizer, self.end_tokens = processor, processor.tokenizer, end_tokens
        padding = self.tokenizer.pad_token_id
        self.padding: int = end_tokens[0] if padding is None else padding
        control = [token for token in self.tokenizer.get_added_vocab() if token[:1] in "<["]
        self._control = re.compile("|".join(map(re.escape, control)) or "(?!)")

    def describe(self) -> str:
        return self.processor.image_processor.to_json_string()

    def prepare_image(self, data: bytes) -> Image.Image:
        return decode_image(data)

    def _plain(self, text: str) -> str:
        """Keeps a text that spells `<image>` or the like from being read as that token."""
        return self._control.sub(
            lambda m: m[0][0] + _WORD_JOINER + m[0][1:], " ".join(text.split())
        )

    def _render(self, question: str, reply: str | None = None) -> str:
        chat = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        ]
        if reply is not None:
            chat.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
        return self.processor.apply_chat_template(chat, add_generation_prompt=reply is None)

    def encode(self, prompt: Prompt, image: Image.Image) -> Encoded:
        boxes, named = scaled_boxes(prompt.example, image.size, 100), set()

        def with_box(match: re.Match[str]) -> str:
            first = match[1] not in named
            named.add(match[1])
            return f"{match[1]} {boxes[match[1]]}" if first else match[1]

        asked = prompt.frame(mentions(boxes).sub(with_box, prompt.text))
        question = f"{self._plain(asked)}\n{prompt.instruction}"
        chat = self._render(question)
        has_start = bool(self.tokenizer.bos_token) and chat.startswith(self.tokenizer.bos_token)
        outputs = self.processor(
            text=[chat], images=[[image]], add_special_tokens=not has_start, return_tensors="pt"
        )
        ids = outputs.pop("input_ids")
        outputs.pop("attention_mask", None)
        extras = Extras(
            {name: value[0].tolist() for name, value in outputs.items() if "token_type" in name},
            {name: value for name, value in outputs.items() if "token_type" not in name},
        )
        if prompt.target is None:
            forced = (
                self._reply(question, prompt.forced_prefix)[:-1] if prompt.forced_prefix else []
            )
            return Encoded(ids[0].tolist(), [], extras, forced)
        reply = prompt.target.answer
        if prompt.target.explanation:
            reply += f" because {prompt.target.explanation}"
        return Encoded(ids[0].tolist(), self._reply(question, reply), extras)

    def _reply(self, question: str, reply: str) -> list[int]:
        """The tokens that the template puts after the open turn, up to the end token."""
        asked, whole = self._render(question), self._render(question, self._plain(reply))
        if not whole.startswith(asked):
            raise OfaxError(
                "This model's chat template writes a finished turn differently from an open one, "
                "so the answer cannot be told from the prompt. Use another model."
            )
        return self.up_to_end(self.tokenizer.encode(whole[len(asked) :], add_special_tokens=False))

    def up_to_end(self, ids: list[int]) -> list[int]:
        ends = [place for place, token in enumerate(ids) if token in self.end_tokens]
        return ids[: ends[0] + 1] if ends else [*ids, self.end_tokens[0]]

    def _token_inputs(self, examples: Sequence[Encoded], *, answered: bool) -> dict[str, Tensor]:
        """With the answers, padded on the right; or to generate from, padded on the left."""
        replies = [
            example.target[:-1] if answered else list(example.forced_prefix) for example in examples
        ]
        pairs = list(zip(examples, replies, strict=True))
        rows = {
            "input_ids": [example.source + reply for example, reply in pairs],
            "attention_mask": [
                [1] * (len(example.source) + len(reply)) for example, reply in pairs
            ],
        }
        for name in examples[0].image.per_token:
            rows[name] = [e.image.per_token[name] + [0] * len(reply) for e, reply in pairs]
        return {
            name: pad(values, self.padding if name == "input_ids" else 0, left=not answered)
            for name, values in rows.items()
        }

    def collate(self, examples: Sequence[Encoded]) -> dict[str, Any]:
        answered = self._token_inputs(examples, answered=True)
        width = answered["input_ids"].shape[1]
        places = [
            row * width + len(example.source) - 1 + offset
            for row, example in enumerate(examples)
            for offset in range(len(example.target))
        ]
        inputs: dict[str, Any] = {"target_places": torch.tensor(places, dtype=torch.long)}
        inputs["forced_prefixes"] = [list(example.forced_prefix) for example in examples]
        inputs |= {f"answered.{name}": value for name, value in answered.items()}
        inputs |= {f"open.{n}": v for n, v in self._token_inputs(examples, answered=False).items()}
        for name in examples[0].image.per_image:
            inputs[f"image.{name}"] = _join([example.image.per_image[name] for example in examples])
        return inputs

    def decode(self, ids: Sequence[int]) -> str:
        text = self.tokenizer.decode(
            list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text.replace(_WORD_JOINER, "").strip()


def _join(tensors: list[Tensor]) -> Tensor:
    """Concatenates. An image with fewer tiles than another gets blank ones, which models skip."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        padded.append(tensor.new_zeros(len(tensor), *shape))
        padded[-1][tuple(map(slice, tensor.shape))] = tensor
    return torch.cat(padded)
