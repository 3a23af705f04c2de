import pytest

import opegym
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.premises import echoes
from support import maintenance


@pytest.mark.parametrize("rows", [1, 101])
def test_blocks_may_cut_an_episode_anywhere(rows, monkeypatch):
    log = opegym.collect(maintenance(), "expert", 100, seed=0)
    whole = echoes.echo(Batch(log))
    monkeypatch.setattr(echoes, "_ROWS_AT_ONCE", rows)
    assert whole.size > 0
    assert echoes.echo(Batch(log)) == pytest.approx(whole, rel=1e-9, abs=0)
