"""The compiled loops of large logs against the logarithms that small ones use."""

import dataclasses

import numpy as np
import pytest

import opegym
from opegym_core import compiling
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.data import clusters as units
from opegym_evaluators.estimators import weighted_loops, weighted_sums
from support import random_mdp, random_table

METHODS = ("pdis", "wpdis", "dr", "wdr")


def problem(horizon, episodes=150):
    """Some episodes are unfinished, and the others differ in length if they can."""
    rng = np.random.default_rng(0)
    logger = random_table(rng, 3, 2, concentration=20)
    log = opegym.collect(random_mdp(rng, horizon=horizon), logger, episodes, seed=rng)
    finished = rng.random(episodes) < 0.9
    ends = {"terminated": log.terminated & finished, "truncated": log.truncated & finished}
    return dataclasses.replace(log, **ends), random_table(rng, 3, 2), rng.normal(size=(3, 2))


def numbers(log, target, **options):
    found = opegym.evaluate(log, target, **options)
    facts = [x for x in found.diagnostics.values() if not isinstance(x, str)]
    statistics = [check.statistic or 0 for check in found.checks]
    return [found.value, *found.interval, *facts, *statistics]


@pytest.fixture
def agree(monkeypatch):
    """Both the slots and their blocks come round several times, and neither comes out even."""
    monkeypatch.setattr(units, "MOST_TERMS", 64)

    def check(log, target, compiled=True, methods=METHODS, **options):
        for method in methods:
            expected = numbers(log, target, method=method, **options)
            with monkeypatch.context() as patch:
                patch.setattr(compiling, "MANY_ROWS", 0)
                if compiled:
                    patch.delattr(weighted_sums, "log_weights")
                found = numbers(log, target, method=method, **options)
            assert found == pytest.approx(expected, rel=1e-9, abs=1e-12, nan_ok=True)

    return check


@pytest.mark.parametrize("horizon", [1, 5])
def test_the_loops_equal_the_logarithms(agree, horizon):
    log, target, q = problem(horizon)
    agree(log, target, q=q, gamma=0.9)
    agree(log, "uniform", methods=["wpdis"])
    agree(log, lambda observation: target[observation], methods=["wpdis"])


@pytest.mark.parametrize("horizon", [1, 5])
def test_propensities_may_vary_within_a_pair(agree, horizon):
    log, target, _ = problem(horizon)
    varied = log.propensity * np.random.default_rng(0).uniform(0.99, 1.01, log.steps)
    agree(dataclasses.replace(log, propensity=varied), target, methods=["wpdis"])


def test_tables_may_depend_on_the_step(agree):
    (log, target, q), rng = problem(5), np.random.default_rng(1)
    targets, qs = random_table(rng, 5, 3, 2), rng.normal(size=(7, 3, 2))
    for policy, values in ((targets, q), (target, qs), (targets, qs)):
        agree(log, policy, q=values, gamma=0.9, methods=["dr", "wdr"])


def test_a_steep_discount_lets_an_early_weight_decide(agree):
    log, target, _ = problem(5)
    agree(log, target, gamma=0.2, methods=["wpdis"])


@pytest.mark.parametrize("horizon", [1, 5])
def test_declared_units_gather_their_episodes(agree, horizon):
    log, target, q = problem(horizon)
    agree(dataclasses.replace(log, unit=np.arange(len(log)) % 70), target, q=q)


@pytest.mark.parametrize("horizon", [1, 5])
def test_shards_keep_their_episodes_terms(agree, horizon, tmp_path):
    log, target, q = problem(horizon)
    log[:70].save(tmp_path / "0.parquet")
    log[70:].save(tmp_path / "1.parquet")
    agree(ShardedLog(tmp_path, rows_in_part=1), target, q=q)


def test_more_slots_than_one_block(agree, monkeypatch):
    monkeypatch.setattr(units, "MOST_TERMS", weighted_loops._BLOCK + 100)
    log, target, q = problem(1, episodes=5000)
    agree(log, target, q=q)


@pytest.mark.parametrize("horizon", [1, 5])
def test_weights_too_small_for_plain_numbers_go_to_the_logarithms(agree, horizon):
    log = problem(horizon)[0]
    log = dataclasses.replace(log, action=np.zeros_like(log.action), propensity=np.ones(log.steps))
    agree(log, np.tile([1e-170, 1.0], (3, 1)), compiled=False, methods=["wpdis"])
