"""Finds pictures that are the same, or that differ only in size, compression or brightness.

A perceptual hash proposes pairs. It sees only coarse grey structure, so each pair is then
confirmed on small colour thumbnails.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import imagehash
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ofax.common.images import decode_image

_HASH_BITS_APART = 10
_LEVELS_APART = 2.5
"""The mean difference, out of 255, once brightness and contrast have been made equal."""


@dataclass(frozen=True)
class Signature:
    digest: bytes
    phash: int
    thumbnail: NDArray[np.uint8]


def signature(data: bytes) -> Signature:
    image = decode_image(data).resize((64, 64), Image.Resampling.BOX)
    thumbnail = np.asarray(image.resize((12, 12), Image.Resampling.BOX)).flatten()
    return Signature(hashlib.sha256(data).digest(), int(str(imagehash.phash(image)), 16), thumbnail)


def copies(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Every pair of indexes, the lower first, whose pictures are alike."""
    hashes = np.array([entry.phash for entry in signatures], np.uint64)
    thumbnails = np.array([entry.thumbnail for entry in signatures])
    for index in range(len(hashes) - 1):
        bits_apart = np.bitwise_count(hashes[index + 1 :] ^ hashes[index])
        near = index + 1 + np.flatnonzero(bits_apart <= _HASH_BITS_APART)
        if len(near):
            pixels = thumbnails[[index, *near]].astype(np.float32)
            pixels -= pixels.mean(axis=1, keepdims=True)
            contrast = pixels.std(axis=1, keepdims=True) + 1
            gaps = np.abs(
                pixels[1:] * (contrast[0] / contrast[1:]).clip(0.7, 1.4) - pixels[0]
            ).mean(axis=1)
            yield from ((index, int(other)) for other in near[gaps <= _LEVELS_APART])
