"""Text, boxes and pixels to OFA's tensors.

source        = <s> prompt </s>
decoder input = <s> answer because explanation
target        =     answer because explanation </s>
"""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ofax.common.console import log
from ofax.common.images import decode_image, grid_for, large_in_turn, upright_size
from ofax.errors import OfaxError
from ofax.models.base import Processor
from ofax.models.batch import Encoded, Picture, key_of, pad, target_places
from ofax.models.boxes import scaled_boxes
from ofax.models.ofa.config import BINS, BOS, EOS, MAX_POSITIONS, PAD, OfaConfig
from ofax.records import Prompt, Size, Target, mentions
from ofax.replies import ANSWER_FIRST, ReplyFormat
from ofax.replies.answer_first import AuthorsSplit
from ofax.replies.boxes import LOCATION_TOKENS, MARK, Scale

Bins = Mapping[str, list[int]]

_GREY = (128, 128, 128)
_PRETRAINED_SIDE = 512
"""The pixels that the location tokens span, at any lower resolution too."""
_MAX_SOURCE_TOKENS = MAX_POSITIONS - 2  # <s> and </s> take the other two.


def spell_boxes(text: str, bins: Bins) -> str:
    """Writes each object's box after its name, in plain characters, as the authors' code does."""

    def spell(match: re.Match[str]) -> str:
        return f"{match[1]} ( {' '.join(f'<bin_{value}>' for value in bins[match[1]])} )"

    return mentions(bins).sub(spell, text)


def decoder_inputs(targets: Sequence[Sequence[int]], starts: int = 1) -> tuple[Tensor, Tensor]:
    """The tokens that come before each target token, and where the targets stand."""
    before = pad([[*[BOS] * starts, *target[:-1]] for target in targets], PAD)
    lengths = list(map(len, targets))
    return before, target_places(lengths, before.shape[1], [starts - 1] * len(targets))


class OfaProcessor(Processor):
    end_tokens = (EOS,)
    family_box_form = LOCATION_TOKENS

    def __init__(self, config: OfaConfig, tokenizer: Any) -> None:
        self.tokenizer, self.resolution = tokenizer, config.resolution
        self.conventions = config.conventions
        self._first_code, self._first_bin = len(tokenizer), config.vocabulary - BINS
        self.coordinate_tokens = range(self._first_bin, config.vocabulary)

    def box_scale(self, size: Size, pictures: int) -> Scale:
        per_pixel = (BINS - 1) / max(self.resolution, _PRETRAINED_SIDE)
        columns, rows = grid_for(pictures)
        return self.resolution // columns * per_pixel, self.resolution // rows * per_pixel

    @property
    def reply_format(self) -> ReplyFormat:
        if self.traits.reply_format is ANSWER_FIRST and not self.conventions.whole_word_because:
            return AuthorsSplit()
        return self.traits.reply_format

    def describe(self) -> str:
        # Stored evaluations know a model by this text, so it names only the rule's absence.
        unsaid = {"tidies_own_tasks"} if self.conventions.tidies_own_tasks else None
        return f"{self.resolution} {self.conventions.model_dump_json(exclude=unsaid)}"

    def prepare_image(self, *files: bytes, with_pixels: bool = True) -> Picture:
        """OFA sees one square. Several pictures share it, and a grey one stands for none."""
        if files and not with_pixels:
            return Picture(files, key_of(files), upright_size(files[0]))
        columns, rows = grid_for(len(files))
        cell = self.resolution // columns, self.resolution // rows
        square = Image.new("RGB", (self.resolution, self.resolution), _GREY)
        sizes = []
        for place, data in enumerate(files):
            with large_in_turn(data), closing(decode_image(data)) as image:
                sizes.append(image.size)
                corner = place % columns * cell[0], place // columns * cell[1]
                square.paste(image.resize(cell, Image.Resampling.BICUBIC), corner)
        # [R, R, 3]. They stay bytes, a quarter of the size of floats, until they reach the device.
        pixels = {"pixels": torch.from_numpy(np.array(square))}
        return Picture(files, key_of(files), sizes[0] if sizes else square.size, pixels)

    def make_pixels(self, *files: bytes) -> Mapping[str, Tensor]:
        return self.prepare_image(*files).pixels or {}

    def stack_pixels(self, pictures: Sequence[Picture]) -> Tensor:
        """[B, 3, R, R]"""
        each = self.pixels_of(pictures)
        return torch.stack([tensors["pixels"] for tensors in each]).permute(0, 3, 1, 2)

    def _words(self, text: str) -> list[str]:
        """The form in which OFA met questions during pre-training."""
        text = text.lower().lstrip(",.!?*#:;~").replace("-", " ").replace("/", " ")
        if not self.conventions.keep_person_tag:
            text = text.replace("<person>", "person")
        return re.sub(r"\s{2,}", " ", text).strip().split(" ")

    def _clean(self, text: str) -> str:
        return " ".join(self._words(text)[: self.conventions.source_words])

    def _ids(self, text: str, bins: Bins) -> list[int]:
        """Token ids, with the location tokens of its box after each object's name."""
        encode = self.tokenizer.backend_tokenizer.encode
        ids, rest, start = [], "", 0
        for match in mentions(bins).finditer(text):
            ids += encode(f"{rest}{text[start : match.end()]} (", add_special_tokens=False).ids
            ids += [self._first_bin + value for value in bins[match[1]]]
            rest, start = " )", match.end()
        return ids + encode(rest + text[start:], add_special_tokens=False).ids

    def _boxes(self, prompt: Prompt, image_size: tuple[int, int]) -> tuple[Bins, Bins]:
        """The boxes to spell out, and those to give as location tokens."""
        bins = scaled_boxes(prompt.example, image_size, BINS - 1)
        if len(prompt.example.pictures) > 1:  # The first picture has the top left cell.
            divisors = grid_for(len(prompt.example.pictures)) * 2
            bins = {
                name: [value // by for value, by in zip(box, divisors, strict=True)]
                for name, box in bins.items()
            }
        return (bins, {}) if self.conventions.boxes == "text" else ({}, bins)

    def cuts_words(self, prompt: Prompt) -> bool:
        words = self._words(spell_boxes(prompt.text, self._boxes(prompt, (1, 1))[0]))
        return len(words) > (self.conventions.source_words or len(words))

    def check_length(self, prompt: Prompt) -> None:
        tokens = len(self.source(prompt, (1, 1)))
        if tokens > _MAX_SOURCE_TOKENS:
            raise OfaxError(
                f"The text takes {tokens:,} tokens, and OFA reads only {_MAX_SOURCE_TOKENS:,}. "
                "Shorten it."
            )
        if self.cuts_words(prompt):
            raise OfaxError(
                f"The text is too long: this model reads only {self.conventions.source_words} "
                "words. Shorten it."
            )

    def check_reply(self, prompt: Prompt) -> None:
        target = prompt.target or Target("", "")
        as_text, as_tokens = self._boxes(prompt, (1, 1))
        reply = self.reply_format.write(target)
        tokens = len(self._ids(spell_boxes(f" {reply}", as_text), as_tokens))
        tokens += len(self._box_ids(self.box_text(prompt.example, target, (1, 1))))
        if tokens >= MAX_POSITIONS:
            raise OfaxError(
                f"The reply takes {tokens:,} tokens, and OFA writes only {MAX_POSITIONS - 1:,}. "
                "Shorten it."
            )

    def source(self, prompt: Prompt, image_size: tuple[int, int]) -> list[int]:
        as_text, as_tokens = self._boxes(prompt, image_size)
        as_typed = prompt.verbatim and not self.conventions.tidies_own_tasks
        clean = (lambda text: " ".join(text.split())) if as_typed else self._clean
        text = prompt.frame(clean(spell_boxes(prompt.text, as_text)))
        if instruction := prompt.own_instruction or self.traits.instruction:
            text += f" {clean(instruction)}"
        return self._ids(text, {clean(name): box for name, box in as_tokens.items()})

    def _context(self, prompt: Prompt) -> list[int]:
        words = prompt.example.context.split()
        return self._ids(f" {' '.join(words)}", {}) if words else []

    def question(self, prompt: Prompt, image_size: tuple[int, int]) -> str:
        return self.decode(self._context(prompt) + self.source(prompt, image_size))

    def encode(self, prompt: Prompt, image: Picture) -> Encoded:
        question = _fit(self.source(prompt, image.size), _MAX_SOURCE_TOKENS, prompt)
        context = self._context(prompt)
        room = _MAX_SOURCE_TOKENS - len(question)
        source = context[:room] + question
        if self.conventions.source_markers:
            source = [BOS, *source, EOS]
        encoded = Encoded(source, [], image, context_cut=len(context) > room)
        return self._with_target(encoded, prompt, prompt.target) if prompt.target else encoded

    def _with_target(self, encoded: Encoded, prompt: Prompt, target: Target) -> Encoded:
        size = encoded.picture.size
        text = self.box_text(prompt.example, target, size)
        boxes = self._box_ids(text)
        before, after = self._words_around(prompt, target, size, MAX_POSITIONS - 1 - len(boxes))
        encoded = dataclasses.replace(encoded, target=[*before, *boxes, *after, EOS])
        if not boxes:
            return encoded
        listed = range(len(before) + len(self._ids(MARK, {})), len(before + boxes) + 1)
        stride = 1 / max(self.box_scale(size, len(prompt.example.pictures)))
        places = (at for at, token in enumerate(boxes, len(before)) if token >= self._first_bin)
        return dataclasses.replace(encoded, boxes=listed, strides=dict.fromkeys(places, stride))

    def _box_ids(self, text: str) -> list[int]:
        """With the mark before them."""
        parts = re.split(r"<bin_(\d{1,3})>", f"{MARK} {text}") if text else []
        ids = []
        for place, part in enumerate(parts):
            ids += [self._first_bin + int(part)] if place % 2 else self._ids(part.rstrip(), {})
        return ids

    def as_text(self, text: str) -> str:
        return text.replace("<bin_", "< bin_")

    def _words_around(
        self, prompt: Prompt, target: Target, image_size: tuple[int, int], room: int
    ) -> tuple[list[int], list[int]]:
        """The reply as far as the end of its reason, and the rest."""
        as_text, as_tokens = self._boxes(prompt, image_size)
        pieces = [p for p in self.reply_format.pieces(target) if p.text or not p.is_reason]
        pieces[0] = pieces[0]._replace(text=f" {pieces[0].text}")
        ids = {}
        for piece in sorted(pieces, key=lambda piece: piece.is_reason):  # The reason gives way.
            if piece.is_reason:
                whole = self._ids(spell_boxes(piece.text, as_text), as_tokens)
                ids[piece] = _fit(whole[: self.conventions.explanation_tokens], room, prompt)
            else:
                ids[piece] = _fit(self._ids(piece.text, {}), room, prompt)
            room -= len(ids[piece])
        cut = next((place for place, piece in enumerate(pieces, 1) if piece.is_reason), 0)
        before = [token for piece in pieces[:cut] for token in ids[piece]]
        return before, [token for piece in pieces[cut:] for token in ids[piece]]

    def reply_ids(self, text: str) -> list[int]:
        return self._ids(f" {text}", {})

    def collate(self, examples: Sequence[Encoded]) -> dict[str, Any]:
        decoder_input, places = decoder_inputs([example.target for example in examples])
        pictures = [example.picture for example in examples]
        prepared = all(picture.pixels for picture in pictures)
        return {
            **({"pixels": self.stack_pixels(pictures)} if prepared else {"pictures": pictures}),
            "image_keys": [picture.key for picture in pictures],
            "source": pad([example.source for example in examples], PAD),
            "decoder_input": decoder_input,
            "target_places": places,
        }

    def decode(self, ids: Sequence[int]) -> str:
        kept = (token for token in ids if token not in (BOS, PAD, EOS))
        parts = []
        for is_text, run in itertools.groupby(kept, key=lambda token: token < self._first_code):
            if is_text:
                parts.append(self.tokenizer.backend_tokenizer.decode(list(run), False))
            else:
                parts.extend(map(self._special_name, run))
        return "".join(parts).strip()

    def _special_name(self, token: int) -> str:
        if token >= self._first_bin:
            return f"<bin_{token - self._first_bin}>"
        return f"<code_{token - self._first_code}>"


def _fit(ids: list[int], limit: int, prompt: Prompt) -> list[int]:
    if len(ids) > limit:
        log.warning(
            f"{prompt.example.id}: a text of {len(ids):,} tokens is cut to OFA's {limit:,}."
        )
    return ids[:limit]
