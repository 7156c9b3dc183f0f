"""Prompts as one turn of a chat, through the model's own processor and template.

    user: image, prompt, instruction    assistant: answer because explanation

Only the assistant's tokens, up to its end token, are targets.
"""

import dataclasses
import functools
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ofax.common.cache import DiskCache
from ofax.common.images import decode_image, encode_image, large_in_turn, upright_size
from ofax.errors import OfaxError
from ofax.models.base import Processor
from ofax.models.batch import Encoded, Picture, key_of, pad, target_places
from ofax.models.boxes import digit_strides, resized_size, text_with_boxes
from ofax.models.vlm.template import Template
from ofax.records import Prompt, Size, Target
from ofax.replies.boxes import MARK, PLAIN, Scale, form_of_family

_WORD_JOINER = "\u2060"
_REPLY_TOKENS = 256
"""The positions that a long context must leave for the reply."""
_REMEMBERED_SIZES = 4096
_PROBE = "ofaxquestion"


@dataclass(frozen=True)
class Head:
    """The start of a prompt, as far as its last special token before the question."""

    ids: list[int]
    per_token: Mapping[str, list[int]]
    picture: Picture
    """Only how it is cut up."""
    spelt: str
    """The template's text before the question,"""
    rest: str
    """and what is left of that after `ids`."""


@dataclass(frozen=True)
class Opened:
    picture: Picture
    head: Head | None
    """None if its prompts cannot be put together from parts."""


def limit_tiles(image_processor: Any, tiles: int, *, asked: bool) -> None:
    """transformers has no common setting for this, so each family that tiles is named here."""
    if hasattr(image_processor, "max_image_size"):  # Idefics3, SmolVLM
        image_processor.do_image_splitting = tiles > 1
        image_processor.size = {
            "longest_edge": tiles * image_processor.max_image_size["longest_edge"]
        }
    elif hasattr(image_processor, "crop_to_patches"):  # InternVL, GOT-OCR, Aya Vision
        image_processor.crop_to_patches, image_processor.max_patches = tiles > 1, tiles**2
    elif asked and hasattr(image_processor, "merge_size"):
        raise OfaxError("This model has no tiles. Limit its pictures with --max-pixels.")
    elif asked:
        raise OfaxError(f"{type(image_processor).__name__} has no tiles. Leave out --image-tiles.")


def limit_pixels(image_processor: Any, pixels: int) -> None:
    """For Qwen-VL and its like, whose "edges" are numbers of pixels."""
    if not hasattr(image_processor, "merge_size"):
        raise OfaxError(
            f"{type(image_processor).__name__} scales every picture to its own tiles. Leave out "
            "--max-pixels; --image-tiles sets their number."
        )
    if pixels < (token := (image_processor.patch_size * image_processor.merge_size) ** 2):
        raise OfaxError(f"One token of this model covers {token:,} pixels. Raise --max-pixels.")
    least = min(image_processor.size["shortest_edge"], pixels)
    image_processor.size = type(image_processor.size)(shortest_edge=least, longest_edge=pixels)


def check_tokenizer(tokenizer: Any, embeddings: int, folder: object) -> None:
    """Given no files, transformers makes an empty tokenizer. Models do keep some rows spare."""
    if not 0.9 * embeddings <= len(tokenizer) or tokenizer.vocab_size > embeddings:
        raise OfaxError(
            f"The tokenizer in {folder} has {len(tokenizer):,} tokens, and its model "
            f"{embeddings:,}. Copy the whole model folder again, or run `ofax fetch`."
        )


class ChatProcessor(Processor):
    follows_instructions = True

    def __init__(
        self,
        processor: Any,
        end_tokens: Sequence[int],
        positions: int | None,
        image_token: int | None = None,
        family: str = "",
    ) -> None:
        self.family_box_form = form_of_family(family, otherwise=PLAIN)
        self._image_token = image_token
        self._positions = positions
        self.processor, self.tokenizer = processor, processor.tokenizer
        self.template = Template.of(processor)
        turn_end = self.tokenizer.encode(self.template.tail, add_special_tokens=False)[:1]
        self._special = special = set(self.tokenizer.get_added_vocab().values())
        self.end_tokens = [*end_tokens, *(token for token in turn_end if token in special)]
        self.features: DiskCache | None = None
        """The tower's outputs. A picture that is among them needs no pixels."""
        self._heads: dict[tuple[tuple[int, int], ...], Head] = {}
        """By the sizes of a row's pictures, which decide their tokens."""
        padding = self.tokenizer.pad_token_id
        self.padding: int = self.end_tokens[0] if padding is None else padding
        control = [token for token in self.tokenizer.get_added_vocab() if token[:1] in "<["]
        self._control = re.compile("|".join(map(re.escape, control)) or "(?!)")
        self.coordinate_tokens = [self._ids(digit)[-1] for digit in string.digits]

    def box_scale(self, size: Size, pictures: int) -> Scale:
        if top := self.box_form.top:
            return top, top
        own = self.processor.image_processor
        limits = own.size["shortest_edge"], own.size["longest_edge"]
        return resized_size(size, own.patch_size * own.merge_size, *limits)

    def describe(self) -> str:
        return self.processor.image_processor.to_json_string()

    def needs_pixels(self, picture: Picture) -> bool:
        is_cached = self.features is not None and self.features.has(picture.key)
        return bool(picture.data) and not (picture.pixels or is_cached)

    def prepare_image(self, *files: bytes, with_pixels: bool = True) -> Opened:
        """A picture whose features are cached is not decoded, once one of its size has been."""
        sizes = tuple(map(upright_size, files))
        picture = Picture(files, key_of(files), sizes[0] if sizes else (1, 1))
        if not files:
            return Opened(picture, None)
        needed = with_pixels and self.needs_pixels(picture)
        head = self._heads.get(sizes)
        if head and not needed:
            cut = head.picture
            return Opened(dataclasses.replace(picture, layout=cut.layout, tokens=cut.tokens), head)
        probed = self._process(_PROBE, picture)
        head = head or self._head_of(probed)
        if head and len(self._heads) < _REMEMBERED_SIZES:
            self._heads[sizes] = head
        return Opened((probed if needed else probed.without_pixels()).picture, head)

    def _head_of(self, probed: Encoded) -> Head | None:
        """A tokenizer starts anew after a special token. This checks that it does."""
        spelt, _, after = self.template.open_turn(_PROBE, len(probed.picture.data)).partition(
            _PROBE
        )
        ids = probed.source
        before_question = ids[: len(ids) - len(self._ids(_PROBE + after)) + 1]
        cut = max(
            (n for n, token in enumerate(before_question, 1) if token in self._special), default=0
        )
        rest = self.tokenizer.decode(ids[cut:], clean_up_tokenization_spaces=False).partition(
            _PROBE
        )[0]
        is_text = not any(any(kinds[cut:]) for kinds in probed.per_token.values())
        if not (cut and is_text and ids[cut:] == self._ids(rest + _PROBE + after)):
            return None
        per_token = {name: kinds[:cut] for name, kinds in probed.per_token.items()}
        picture = dataclasses.replace(probed.picture, data=(), pixels=None)
        return Head(ids[:cut], per_token, picture, spelt, rest)

    def as_text(self, text: str) -> str:
        return self._control.sub(
            lambda m: m[0][0] + _WORD_JOINER + m[0][1:], " ".join(text.split())
        )

    def question(self, prompt: Prompt, image_size: tuple[int, int]) -> str:
        asked = self.as_text(text_with_boxes(prompt, image_size))
        parts = [self.as_text(prompt.example.context), asked, self.instruction_for(prompt)]
        if self.traits.told_to_point and prompt.example.pictures:
            parts.append(self.box_form.request)
        return "\n".join(filter(None, parts))

    def instruction_for(self, prompt: Prompt) -> str:
        return self.as_text(self.traits.instruction_for(prompt))

    def check_length(self, prompt: Prompt) -> None:
        tokens = len(self._ids(self.question(_with_context(prompt, ""), (1, 1))))
        if self._positions and tokens > self._positions:
            raise OfaxError(
                f"The text takes {tokens:,} tokens, and this model reads only "
                f"{self._positions:,}. Shorten it."
            )

    def encode(self, prompt: Prompt, opened: Opened) -> Encoded:
        encoded = self._encode_question(self.question(prompt, opened.picture.size), opened)
        if prompt.example.context and self._positions:
            excess = (
                len(encoded.source) + min(_REPLY_TOKENS, self._positions // 4) - self._positions
            )
            if excess > 0:
                encoded = self._with_shorter_context(prompt, opened, excess)
        if prompt.target is None:
            return encoded
        if boxes := self.box_text(prompt.example, prompt.target, opened.picture.size):
            return self._with_boxes(encoded, prompt.target, boxes)
        reply = self.as_text(self.reply_format.write(prompt.target))
        return dataclasses.replace(encoded, target=self._whole_reply(reply))

    def _whole_reply(self, text: str) -> list[int]:
        return self.up_to_end(self._ids(self.template.lead + text + self.template.tail))

    def _with_boxes(self, encoded: Encoded, target: Target, boxes: str) -> Encoded:
        before, after = map(self.as_text, self.reply_format.around_boxes(target))
        marked = before + MARK
        pointed = f"{marked} {boxes}"
        ids = self._whole_reply(pointed + after)
        start, stop = (len(self._ids(self.template.lead + part)) for part in (marked, pointed))
        tokens = [self.tokenizer.decode([token]) for token in ids[start:stop]]
        top = max(self.box_scale(encoded.picture.size, len(encoded.picture.data)))
        strides = {start + at: stride for at, stride in digit_strides(tokens, top).items()}
        return dataclasses.replace(
            encoded, target=ids, boxes=range(start, stop + 1), strides=strides
        )

    def _with_shorter_context(self, prompt: Prompt, opened: Opened, tokens: int) -> Encoded:
        kept = self._ids(self.as_text(prompt.example.context))[:-tokens]
        question = self.question(_with_context(prompt, self.decode(kept)), opened.picture.size)
        return dataclasses.replace(self._encode_question(question, opened), context_cut=True)

    def _encode_question(self, question: str, opened: Opened) -> Encoded:
        head = opened.head
        chat = self.template.open_turn(question, len(opened.picture.data))
        if head is None or not chat.startswith(head.spelt):
            whole = self._process(question, opened.picture)
            return dataclasses.replace(whole, picture=opened.picture)
        tail = self._ids(head.rest + chat.removeprefix(head.spelt))
        per_token = {name: kinds + [0] * len(tail) for name, kinds in head.per_token.items()}
        return Encoded(head.ids + tail, [], opened.picture, per_token, head=len(head.ids))

    def _process(self, question: str, picture: Picture) -> Encoded:
        files = picture.data
        chat = self.template.open_turn(question, len(files))
        with large_in_turn(*files):
            outputs = self.processor(
                text=[chat],
                images=[list(map(decode_image, files))] if files else None,
                add_special_tokens=not self.has_start(chat),
                padding=False,  # Or the tokenizer's state would change under other threads.
                return_tensors="pt",
            )
        ids = outputs.pop("input_ids")[0].tolist()
        outputs.pop("attention_mask", None)
        per_token = {n: outputs.pop(n)[0].tolist() for n in list(outputs) if "token_type" in n}
        pixels = {name: outputs.pop(name) for name in list(outputs) if "pixel" in name}
        made = {"pixels": pixels, "layout": dict(outputs), "tokens": ids.count(self._image_token)}
        return Encoded(ids, [], dataclasses.replace(picture, **made), per_token)

    @functools.cached_property
    def filler(self) -> Encoded:
        """A row with a small blank picture, and nothing to learn."""
        return self._process(
            "", Picture((encode_image(Image.new("RGB", (64, 64))),), b"", (64, 64))
        )

    def has_start(self, chat: str) -> bool:
        return bool(self.tokenizer.bos_token) and chat.startswith(self.tokenizer.bos_token)

    def make_pixels(self, *files: bytes) -> Mapping[str, Tensor]:
        return self._process("", Picture(files, b"", (1, 1))).picture.pixels or {}

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def reply_ids(self, text: str) -> list[int]:
        return self._ids(self.template.lead + self.as_text(text))

    def up_to_end(self, ids: list[int]) -> list[int]:
        ends = [place for place, token in enumerate(ids) if token in self.end_tokens]
        return ids[: ends[0] + 1] if ends else [*ids, self.end_tokens[0]]

    def token_inputs(self, examples: Sequence[Encoded], *, answered: bool) -> dict[str, Tensor]:
        """With the answers, padded on the right; or to generate from, padded on the left."""
        replies = [example.target[:-1] if answered else [] for example in examples]
        pairs = list(zip(examples, replies, strict=True))
        rows = {
            "input_ids": [example.source + reply for example, reply in pairs],
            "attention_mask": [
                [1] * (len(example.source) + len(reply)) for example, reply in pairs
            ],
        }
        for name in {name for example in examples for name in example.per_token}:
            rows[name] = [
                e.per_token.get(name, [0] * len(e.source)) + [0] * len(reply) for e, reply in pairs
            ]
        return {
            name: pad(values, self.padding if name == "input_ids" else 0, left=not answered)
            for name, values in rows.items()
        }

    def collate(self, examples: Sequence[Encoded]) -> dict[str, Any]:
        answered = self.token_inputs(examples, answered=True)
        lengths, starts = ([len(e.target) for e in examples], [len(e.source) - 1 for e in examples])
        pictures = [example.picture for example in examples]
        inputs: dict[str, Any] = {
            "target_places": target_places(lengths, answered["input_ids"].shape[1], starts),
            "pictures": pictures,
        }
        del answered["attention_mask"]  # Padding follows all that counts, and flash takes no mask.
        inputs |= {f"answered.{name}": value for name, value in answered.items()}
        inputs |= {f"open.{n}": v for n, v in self.token_inputs(examples, answered=False).items()}
        return inputs

    def decode(self, ids: Sequence[int]) -> str:
        points = self.traits.pointing_tasks or self.traits.told_to_point
        kept = self.box_form.tokens if points else ()
        hidden = self._hidden
        shown = [token for token in ids if token not in hidden or hidden[token] in kept]
        text = self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)
        return text.replace(_WORD_JOINER, "").strip()

    @functools.cached_property
    def _hidden(self) -> dict[int, str]:
        """The tokens that are no part of a text."""
        added = self.tokenizer.added_tokens_decoder
        return {number: token.content for number, token in added.items() if token.special}


def _with_context(prompt: Prompt, context: str) -> Prompt:
    return dataclasses.replace(prompt, example=dataclasses.replace(prompt.example, context=context))


def join_pictures(pictures: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {
        name: _join([picture[name] for picture in pictures])
        for name in (pictures[0] if pictures else ())
    }


def _join(tensors: list[Tensor]) -> Tensor:
    """Concatenates. An image with fewer tiles than another gets blank ones, which models skip."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        padded.append(tensor.new_zeros(len(tensor), *shape))
        padded[-1][tuple(map(slice, tensor.shape))] = tensor
    return torch.cat(padded)
