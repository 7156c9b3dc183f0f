"""Finds the copies of a photo: pictures that differ only in size, compression or brightness.

Being alike is not enough, for the pictures of one fixed camera are all alike. Copies are also much
nearer to each other than to the next picture, as in Lowe's ratio test. Each picture is compared
with a fixed number of neighbours, so the cost follows the number of pictures.

Shapes: N pictures, K neighbours. A thumbnail is [SIDE, SIDE, 3] bytes.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ofax.common.images import THUMBNAIL_SIDE as SIDE

Pixels = NDArray[np.float32]
"""[..., SIDE, SIDE, 3], in levels out of 255."""

_NEIGHBOURS = 16
"""More pictures than this, all equally alike, are taken for a fixed camera's."""
_GAP = 2.5
"""How many times farther than a picture's copies the next picture must be."""
_TONES_OF_A_PHOTO = 48
"""A thumbnail with fewer is a drawing's."""
_CHUNK = 256


@dataclass(frozen=True)
class _Likeness:
    """One way of looking at thumbnails, and how far two copies may then differ."""

    view: Callable[[Pixels], Pixels]
    mean_gap: float
    widest_gap: float
    shift: float
    """Of the mean level, which scaling and compression change only by rounding."""


def _as_stored(pixels: Pixels) -> Pixels:
    return pixels


def _equally_bright(pixels: Pixels) -> Pixels:
    centred = pixels - pixels.mean((-3, -2, -1), keepdims=True)
    return 50 * centred / (centred.std((-3, -2, -1), keepdims=True) + 1)


_RESIZED_DRAWING = _Likeness(_as_stored, mean_gap=3, widest_gap=24, shift=0.6)
_RESIZED_PHOTO = _Likeness(_as_stored, mean_gap=3, widest_gap=24, shift=1.5)
_BRIGHTENED_PHOTO = _Likeness(_equally_bright, mean_gap=6, widest_gap=32, shift=1)


class CopyFinder:
    """Takes thumbnails one by one, and keeps them on disk."""

    def __init__(self, scratch: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._is_photo: list[bool] = []

    def add(self, thumbnail: bytes) -> None:
        self._file.write(thumbnail)
        self._is_photo.append(len(set(thumbnail)) >= _TONES_OF_A_PHOTO)

    def photos(self) -> list[int]:
        """A number for each picture, in the order of adding. Copies have the same."""
        count = len(self._is_photo)
        if count < 2:
            return list(range(count))
        self._file.flush()
        thumbnails = np.memmap(self._file, np.uint8, "r").reshape(-1, SIDE, SIDE, 3)
        photos = np.flatnonzero(self._is_photo)
        # Any two drawings with their few tones in the same places would pass for one, brightened.
        pairs = [
            *_pairs(thumbnails, np.arange(count), _RESIZED_DRAWING),
            *_pairs(thumbnails, photos, _RESIZED_PHOTO),
            *_pairs(thumbnails, photos, _BRIGHTENED_PHOTO),
        ]
        return components(count, pairs)

    def close(self) -> None:
        self._file.close()


def components(count: int, links: Sequence[tuple[int, int]]) -> list[int]:
    """A number for each of so many things, which is the same for those that are linked."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.array(links, np.intp).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links), bool), tuple(ends)), (count, count))
    return connected_components(graph, directed=False)[1].tolist()


def _pairs(
    thumbnails: NDArray[np.uint8], places: NDArray[np.intp], likeness: _Likeness
) -> Iterator[tuple[int, int]]:
    from scipy.spatial import KDTree

    def seen(some: NDArray[np.intp]) -> Pixels:
        return likeness.view(thumbnails[some].astype(np.float32))

    if len(places) < 2:
        return
    sketches = np.concatenate([_sketch(seen(some)) for some in _in_chunks(places)])
    tree = KDTree(sketches)
    reach = 8 * likeness.mean_gap
    nearest, _ = tree.query(sketches, k=[2], eps=1, distance_upper_bound=reach)
    count = min(_NEIGHBOURS + 1, len(places))
    for rows in _in_chunks(np.flatnonzero(np.isfinite(nearest))):
        _, found = tree.query(sketches[rows], k=count, eps=2)
        own, neighbours = places[rows], places[found]
        is_copy = _are_copies(
            seen(neighbours) - seen(own)[:, None], neighbours == own[:, None], likeness
        )
        for row, column in np.argwhere(is_copy):
            yield int(own[row]), int(neighbours[row, column])


def _in_chunks(places: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    return (places[start : start + _CHUNK] for start in range(0, len(places), _CHUNK))


def _sketch(pixels: Pixels) -> NDArray[np.float32]:
    """[N, 16]: the mean grey of each sixteenth, by which neighbours are sought."""
    blocks = pixels.reshape(-1, 4, SIDE // 4, 4, SIDE // 4 * 3)
    return blocks.mean((2, 4)).reshape(-1, 16)


def _are_copies(
    differences: Pixels, is_itself: NDArray[np.bool_], likeness: _Likeness
) -> NDArray[np.bool_]:
    """[N, K], from each neighbour's difference to its picture."""
    flat = differences.reshape(*is_itself.shape, -1)
    gaps = np.abs(flat)
    widest = gaps.max(2)  # A small object hardly moves the mean.
    alike = (gaps.mean(2) <= likeness.mean_gap) & (widest <= likeness.widest_gap)
    alike &= np.abs(flat.mean(2)) <= likeness.shift
    ordered = np.sort(widest, axis=1)
    nearer, farther = ordered[:, :-1], ordered[:, 1:]
    stands_apart = (farther > _GAP * nearer) & (nearer <= likeness.widest_gap)
    radius = np.where(stands_apart, nearer, 0).max(1, keepdims=True)
    return alike & (widest <= radius) & ~is_itself
