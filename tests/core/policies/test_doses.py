import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import opegym
from opegym.targets import target_policy
from opegym_core.policies.replay import replay


def doses():
    rng = np.random.default_rng(0)
    x, dose = rng.uniform(1, 2, 200), rng.normal(2, 1, 200)
    rows = {"episode": np.arange(200) // 2, "step": np.arange(200) % 2, "x": x, "action": dose}
    rows |= {"reward": dose, "twice": 2 * x, "q": stats.norm.pdf(dose, 2 * x, 0.5)}
    return pd.DataFrame(rows).sample(frac=1, random_state=0).reset_index(drop=True)


TABLE = doses()
LOG = opegym.read_log(TABLE, observation="x")
RESAMPLE = LOG[np.random.default_rng(1).integers(100, size=100)]


def on(log, form):
    policy = target_policy(LOG, form)
    assert policy.description
    return policy, next(replay(policy, log))[1]


@pytest.mark.parametrize(
    "form", ["twice", ["twice"], TABLE.twice, lambda x: 2 * x, lambda df: 2 * df["x"]]
)
def test_a_dose_for_each_row(form):
    policy, situations = on(RESAMPLE, form)
    assert policy.deterministic
    drawn = policy.draw_actions(situations, np.random.default_rng(0))
    assert drawn == pytest.approx(2 * RESAMPLE.observation)


@pytest.mark.parametrize("form", [2.5, "2.5", [2.5]])
def test_a_constant_dose(form):
    policy, situations = on(LOG, form)
    assert policy.deterministic
    assert (policy.draw_actions(situations, np.random.default_rng(0)) == 2.5).all()


@pytest.mark.parametrize(
    "form",
    [
        stats.norm(TABLE.twice, scale=0.5),
        lambda x: stats.norm(2 * x, 0.5),
        lambda x: stats.norm(2 * float(x), 0.5) if x > 1.5 else stats.norm(loc=2 * x, scale=0.5),
        lambda x: stats.norm(x + x.ravel().mean(), 0.5),  # This means something else on a batch.
        lambda x: stats.multivariate_normal(2 * x, 0.25),
        lambda df: stats.norm(df.twice, 0.5),
    ],
)
def test_a_distribution_for_each_row(form):
    policy, situations = on(RESAMPLE, form)
    assert not policy.deterministic
    density = policy.action_probability(situations, RESAMPLE.action)
    assert density == pytest.approx(RESAMPLE.extras["q"].to_numpy())
    noise = policy.draw_actions(situations, np.random.default_rng(0)) - 2 * RESAMPLE.observation
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.5), abs=0.1)


def test_one_distribution_for_all_rows():
    policy, situations = on(LOG, stats.uniform(1, 2))
    inside = (LOG.action[:, 0] > 1) & (LOG.action[:, 0] < 3)
    assert policy.action_probability(situations, LOG.action) == pytest.approx(inside / 2)
    assert len(np.unique(policy.draw_actions(situations, np.random.default_rng(0)))) == 200


def test_the_density_of_the_logged_dose():
    policy, situations = on(RESAMPLE, {"density": "q"})
    density = policy.action_probability(situations, RESAMPLE.action)
    assert density == pytest.approx(RESAMPLE.extras["q"].to_numpy())


def test_arithmetic_is_frozen_once_for_a_batch():
    calls = []
    policy, situations = on(LOG, lambda x: (calls.append(x), stats.norm(2 * x, 0.5))[1])
    policy.action_probability(situations, LOG.action)
    assert len(calls) < 25


@pytest.mark.parametrize(
    ("form", "words"),
    [(stats.norm(np.ones(7)), "each of 200 row"), (stats.norm, "its parameters")],
)
def test_bad_distributions(form, words):
    with pytest.raises(opegym.OpegymError, match=words):
        target_policy(LOG, form)


@pytest.mark.parametrize("form", [2.5, "2.5", "twice", lambda x: 2.5, stats.norm(2, 1)])
def test_whole_doses_are_labels_and_the_error_says_how_to_change_that(form):
    whole = TABLE.assign(action=TABLE.action.round())
    with pytest.raises(opegym.OpegymError, match="doses=True"):
        target_policy(opegym.read_log(whole, observation="x"), form)
    target_policy(opegym.read_log(whole, observation="x", doses=True), form)


@pytest.mark.parametrize(
    "form", [{0: 0.5, 1: 1.5}, [0.5, 1.5], pd.Series({1: 1.5, 0: 0.5}), pl.Series([0.5, 1.5])]
)
def test_a_dose_for_each_observation(form):
    log = opegym.read_log(TABLE.assign(x=1 * (TABLE.x > 1.5)), observation="x")
    policy = target_policy(log, form)
    drawn = policy.draw_actions(next(replay(policy, log))[1], np.random.default_rng(0))
    assert (drawn[:, 0] == log.observation + 0.5).all()
