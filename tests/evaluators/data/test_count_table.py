"""Contingency tables, against counting one row at a time."""

from collections import Counter

import numpy as np
import pytest

from opegym_evaluators.data import CountTable, count_table


@pytest.mark.parametrize("spacing", [1, 10**12, 0.5], ids=["close", "far apart", "fractions"])
def test_rows_are_counted_summed_and_found(spacing, monkeypatch):
    monkeypatch.setattr(count_table, "_ROWS_AT_ONCE", 7)
    rng = np.random.default_rng(0)

    def draw(reach):
        wide = rng.integers(-reach, reach, size=60) * spacing
        return rng.random(60) < 0.5, wide, rng.choice(np.int8([-128, 127]), 60) // 64

    keys, values, others = draw(3), rng.normal(size=60), draw(5)
    rows, sums = list(zip(*keys, strict=True)), Counter()
    for row, value in zip(rows, values, strict=True):
        sums[row] += value
    distinct, found = sorted(sums), CountTable.of(keys, values)
    assert list(zip(*found.keys, strict=True)) == distinct
    assert [key.dtype for key in found.keys] == [key.dtype for key in keys]
    assert found.counts.tolist() == [rows.count(row) for row in distinct]
    assert found.sums[1] == pytest.approx([sums[row] for row in distinct])
    entries = [distinct.index(row) if row in sums else -1 for row in zip(*others, strict=True)]
    assert found.find(*others).tolist() == entries


def test_no_rows_make_an_empty_tally():
    empty = CountTable.of([np.arange(0), np.arange(0)], np.zeros(0))
    assert len(empty) == len(empty.sums[1]) == 0
    assert empty.find(np.arange(2), np.arange(2)).tolist() == [-1, -1]
