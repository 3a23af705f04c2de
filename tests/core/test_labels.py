import datetime

import numpy as np
import pandas as pd
import pytest

from opegym_core.data.labels import UNSEEN, for_print, places

DAYS = ["2020-01-01 00:00:00.000000000", "2020-01-01 12:00:00.000000000"]


@pytest.mark.parametrize(
    ("labels", "cells", "expected"),
    [
        (["false", "true"], [True, False], [1, 0]),
        ([False, True], ["TRUE", "false", "yes"], [1, 0, UNSEEN]),
        (["01", "02"], [2, 1.0, 3], [1, 0, UNSEEN]),
        (range(1, 3), ["02", " 1", "1,000"], [1, 0, UNSEEN]),
        (["(missing)", "a"], [None, np.nan, "", " "], [0, 0, 0, 0]),
        (["", "a"], [None, "(missing)"], [0, 0]),
        (["a", "none"], [None], [UNSEEN]),
        (["New York", "b"], ["new_york ", "B"], [0, 1]),
        (DAYS, pd.to_datetime(["2020-01-01 12:00", "2020-01-02 00:00"]), [1, UNSEEN]),
        (DAYS, ["2020-01-01", datetime.date(2020, 1, 1), "2020-13-45"], [0, 0, UNSEEN]),
        (["2020-01-01 00:00:00Z"], ["2020-01-01 01:00:00+01:00", "2020-01-01"], [0, UNSEEN]),
        # A cell that is as like one label as another is neither.
        (["Ab", "ab"], ["ab", "AB"], [1, UNSEEN]),
        (["001", "01"], ["01", 1], [1, UNSEEN]),
        (["1.1", "2"], ["1.10", 1.1], [UNSEEN, 0]),
        ([str(2**60), "x"], [2**60 + 1], [UNSEEN]),
    ],
)
def test_a_cell_finds_its_label_and_no_other(labels, cells, expected):
    assert places(labels, cells).tolist() == expected


def test_only_midnight_is_left_out_in_print():
    assert [for_print(label) for label in (*DAYS, 3)] == ["2020-01-01", DAYS[1], 3]
