import numpy as np
import pytest

from sharding.arrays import growing_array
from sharding.manifest import RECORD


@pytest.mark.parametrize("length", [0, 7, 1_000_003])
@pytest.mark.parametrize("dtype", [RECORD, np.dtype("<u8")])
def test_an_array_written_in_pieces_is_numpys_own_file(tmp_path, dtype, length):
    values = np.frombuffer(np.random.default_rng(0).bytes(length * dtype.itemsize), dtype)
    np.save(tmp_path / "whole.npy", values)

    with growing_array(tmp_path / "pieces.npy", dtype) as append:
        for piece in np.array_split(values, 3):
            append(piece)

    assert (tmp_path / "pieces.npy").read_bytes() == (tmp_path / "whole.npy").read_bytes()
