"""Writes a NumPy file piece by piece, so that it is never whole in memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy


@contextmanager
def growing_array(path: Path, dtype: np.dtype[Any]) -> Iterator[Callable[[Any], object]]:
    """Gives a function that appends values. The file is what `np.save` would have written."""
    header = npy.header_data_from_array_1_0(np.empty(0, dtype))
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, header)
        start = file.tell()
        yield lambda values: file.write(np.asarray(values, dtype).tobytes())
        length = (file.tell() - start) // dtype.itemsize
        file.seek(0)  # NumPy leaves room in a header for any length.
        npy.write_array_header_1_0(file, {**header, "shape": (length,)})
