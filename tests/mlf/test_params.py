"""The parameter file."""

import struct

import numpy as np
import pytest

from mlfc.errors import ArchiveError
from mlfc.mlf import read_params, write_params

LIST = bytes.fromhex("b79c04054f8de5f7") + bytes(8)
TENSOR = bytes.fromhex("3fa1b496f0405edd") + bytes(8)
ONE = write_params({"p0": np.array([[1, -2]], np.int16)})


def test_layout_byte_for_byte():
    assert write_params({}) == LIST + bytes(16)
    names = struct.pack("<QQ2sQ", 1, 2, b"p0", 1)
    record = struct.pack("<iiiBBHqqqhh", 1, 0, 2, 0, 16, 1, 1, 2, 4, 1, -2)
    expected = LIST + names + TENSOR + record
    assert expected == ONE


def test_round_trip():
    tensors = {
        "scalar": np.array(-0.0),
        "größe": np.array([True, False]),
        "strided": np.arange(6, dtype=np.uint8).reshape(2, 3).T,
        "big-endian": np.array([np.nan, np.inf], ">f4"),
        "empty": np.zeros((0, 3), np.float16),
    }
    read = read_params(write_params(tensors))
    assert list(read) == list(tensors)
    for name, array in tensors.items():
        assert (read[name].shape, read[name].dtype.name) == (array.shape, array.dtype.name)
        assert read[name].tobytes() == array.astype(array.dtype.name).tobytes()


def test_every_truncation_is_refused():
    for size in range(len(ONE)):
        with pytest.raises(ArchiveError, match="ends too soon"):
            read_params(ONE[:size])


@pytest.mark.parametrize(
    ("offset", "message"),
    [(0, "magic"), (23, "too soon"), (34, "one name"), (69, "record"), (70, "dtype"), (81, "fit")],
)
def test_damage_is_refused(offset, message):
    with pytest.raises(ArchiveError, match=message):
        read_params(ONE[:offset] + b"\xff" + ONE[offset + 1 :])


def test_a_dtype_without_a_code_is_refused():
    with pytest.raises(ArchiveError, match="complex64"):
        write_params({"p0": np.zeros(1, np.complex64)})
