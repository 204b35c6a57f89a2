"""Observations keep float64 only where float32 would lose their variation."""

import base64
import json
import pickle

import lz4.frame
import numpy as np
import polars as pl
import pytest

from loopdt.data.readers.cells import Cells
from loopdt.data.readers.vocabulary import Role


def pack_row(row):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(row))).decode()


ENCODERS = {
    "numbers": lambda rows: pl.Series(rows[:, 0]),
    "text": lambda rows: pl.Series(map(str, rows[:, 0])),
    "lists": lambda rows: pl.Series(rows.tolist()),
    "printed vectors": lambda rows: pl.Series(map(json.dumps, rows.tolist())),
    "packed": lambda rows: pl.Series(map(pack_row, rows)),
}


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("role", [Role.OBSERVATION, Role.NEXT_OBSERVATION])
def test_only_an_observation_with_a_large_offset_keeps_float64(encoding, role):
    ordinary = np.random.default_rng(0).normal(size=(300, 2))
    cells = ENCODERS[encoding](ordinary)
    assert Cells().read(cells, role, lone=True).dtype == np.float32
    for offset in (1.7e9, -1e7):
        rows = ordinary + np.array([offset, 0])
        values = Cells().read(cells := ENCODERS[encoding](rows), role, lone=True)
        np.testing.assert_array_equal(values, rows if values.ndim == 2 else rows[:, 0])
        assert Cells().read(cells, Role.ACTION, lone=True).dtype == np.float32
