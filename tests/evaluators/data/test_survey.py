import dataclasses

import numpy as np
import pytest

import opegym
from opegym_core import compiling
from opegym_evaluators.data.survey import survey
from support import random_mdp, random_table


def with_propensities(log, kind):
    propensity = log.propensity.copy()
    if kind == "last differs":
        propensity[-1] /= 2
    elif kind == "some unknown":
        propensity[::7] = np.nan
    elif kind == "one action unknown":
        propensity[log.action == 0] = np.nan
    return dataclasses.replace(log, propensity=None if kind == "none" else propensity)


@pytest.mark.parametrize("many_rows", [0, 10**9])
@pytest.mark.parametrize("horizon", [1, 5])
@pytest.mark.parametrize(
    "kind", ["fixed", "last differs", "some unknown", "one action unknown", "none"]
)
def test_the_survey_equals_a_count_of_the_table(kind, horizon, many_rows, monkeypatch):
    monkeypatch.setattr(compiling, "MANY_ROWS", many_rows)
    rng = np.random.default_rng(0)
    log = opegym.collect(random_mdp(rng, horizon=horizon), random_table(rng, 3, 2), 201, seed=rng)
    reward, terminated = rng.normal(size=log.steps).round(), rng.random(len(log)) < 0.3
    truncated = ~terminated & (rng.random(len(log)) < 0.5)
    log = dataclasses.replace(log, reward=reward, terminated=terminated, truncated=truncated)
    log = with_propensities(log, kind)
    found, last = survey(log), reward[log.last_rows]

    counts = [sum(x) for x in (reward != 0, reward > 0, last != 0, last > 0)]
    assert found.rewards == (min(reward), max(reward), *counts)
    for length, row in enumerate(found.by_length):
        some = log.lengths == length
        assert row.tolist() == [sum(some), sum(some & log.finished), sum(some & truncated)]
    assert found.by_length[:, 0].sum() == len(log)

    inverse = np.zeros((3, 2, 3))
    if log.propensity is not None:
        for state, action, p in zip(log.observation, log.action, log.propensity, strict=True):
            inverse[state, action] += [1, 1 / p, 1 / p**2] if p > 0 else 0
        assert found.propensity_range == (np.nanmin(log.propensity), np.nanmax(log.propensity))
        assert (found.pair == 2 * log.observation + log.action).all()
    assert found.inverse_propensities == pytest.approx(inverse, rel=1e-12)
    if kind in ("fixed", "one action unknown"):
        by_row = found.fixed_propensities[log.observation, log.action]
        np.testing.assert_array_equal(by_row, log.propensity)
    else:
        assert found.fixed_propensities is None
