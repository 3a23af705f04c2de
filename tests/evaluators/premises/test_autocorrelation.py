import pytest

import opegym
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.premises import autocorrelation
from support import maintenance


@pytest.mark.parametrize("rows", [1, 101])
def test_blocks_may_cut_an_episode_anywhere(rows, monkeypatch):
    log = opegym.collect(maintenance(), "expert", 100, seed=0)
    whole = autocorrelation.residual_autocorrelation(Batch(log))
    monkeypatch.setattr(autocorrelation, "_ROWS_AT_ONCE", rows)
    assert whole.size > 0
    assert autocorrelation.residual_autocorrelation(Batch(log)) == pytest.approx(
        whole, rel=1e-9, abs=0
    )
