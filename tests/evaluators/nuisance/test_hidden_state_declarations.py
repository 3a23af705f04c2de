"""`latent` and the proxy methods under units, weights, lost outcomes, masks and shards."""

import dataclasses

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from opegym.studies.problems import strong_proxy_maintenance
from support import FIX_IF_HOT, maintenance

PROXIES = ["proximal", "proximal-history"]
COLUMNS = ["episode", "step", "prior_observation", "observation", "action", "reward"]


def problem(method):
    """An environment that suits the method, its logger and a target."""
    if method == "decoupled":
        return gym.make("Decoupled-POMDP-v0"), "clinician", "never-treat"
    if method in PROXIES:
        return strong_proxy_maintenance(), "expert", FIX_IF_HOT
    return maintenance(), "expert", 0


def repeated(log, rng):
    """Each person has one episode, recorded up to nine times."""
    people = np.arange(len(log) // 2)
    person = rng.permutation(people.repeat(rng.integers(1, 10, len(people))))
    return dataclasses.replace(log[person], unit=person)


def kept_by_return(log, rng):
    """All of the worst third of the episodes are kept, and a fifth of the others."""
    chance = np.where(log.returns() < np.quantile(log.returns(), 1 / 3), 1, 0.2)
    kept = rng.random(len(log)) < chance
    return dataclasses.replace(log[kept], weight=1 / chance[kept])


def table_of(log):
    columns = {name: getattr(log, name) for name in COLUMNS if name != "prior_observation"}
    return pd.DataFrame(columns | {"prior_observation": log.prior_observation[log.episode]})


def dropping_out(log, chance, rng, **columns):
    table, leaves = table_of(log).assign(**columns), rng.random(log.steps) < chance
    leaves[log.last_rows] = False
    gone = pd.Series(leaves).groupby(log.episode).cumsum() - leaves > 0
    table = table.assign(truncated=leaves, terminated=log.step + 1 == log.lengths.max())
    return opegym.read_log(table[~gone], horizon=int(log.lengths.max()))


def leaving(log, rng):
    """People leave after a hot reading, and above all after a large loss."""
    return dropping_out(log, 0.1 * log.observation + 0.3 * (log.reward < -5), rng)


def pending(log, rng):
    """A hot reading's reward is mostly late."""
    late = rng.random(log.steps) < 0.1 + 0.6 * log.observation
    table = table_of(log).assign(reward=np.where(late, np.nan, log.reward))
    return opegym.read_log(table, horizon=int(log.lengths.max()), pending=True)


def assert_right(estimate, truth, widest):
    """Twice the half-width, so that no seed has to be lucky."""
    assert estimate.verdict == "supported"
    assert abs(estimate.value - truth) < estimate.interval.width < widest


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "decoupled", *PROXIES])
def test_equal_weights_lone_units_and_shards_change_nothing(method, tmp_path):
    env, logger, policy = problem(method)
    log = opegym.collect(env, logger, 4000, seed=0)
    log[:1500].save(tmp_path / "0.parquet")
    log[1500:].save(tmp_path / "1.parquet")
    plain = opegym.evaluate(log, policy, method=method)
    for same in (
        dataclasses.replace(log, weight=np.full(4000, 3.0), unit=np.arange(4000)),
        opegym.scan_log(tmp_path),
    ):
        found = opegym.evaluate(same, policy, method=method)
        assert (found.value, *found.interval) == pytest.approx((plain.value, *plain.interval))
        if method == "auto":
            assert found.method == "latent"
            assert_right(found, -55.418658283, 4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["latent", *PROXIES])
def test_copies_of_a_person_add_nothing(method):
    env, logger, policy = problem(method)
    log, person = opegym.collect(env, logger, 1000, seed=0), np.arange(1000).repeat(6)
    once = opegym.evaluate(log, policy, method=method)
    copied = opegym.evaluate(dataclasses.replace(log[person], unit=person), policy, method=method)
    assert copied.verdict == once.verdict
    assert copied.diagnostics["hidden_states"] == 2
    assert copied.interval == pytest.approx(once.interval, abs=once.interval.width / 20)


@pytest.mark.slow
@pytest.mark.parametrize("declare", [repeated, kept_by_return, leaving, pending])
@pytest.mark.parametrize("method", ["auto", *PROXIES])
def test_the_value_is_the_populations(method, declare):
    env, logger, policy = problem(method)
    episodes = 4000 if method == "auto" else 20_000
    rng = np.random.default_rng(0)
    log = declare(opegym.collect(env, logger, episodes, seed=rng), rng)
    truth = opegym.true_value(env, policy)
    assert_right(opegym.evaluate(log, policy, method=method), truth, 0.25 * abs(truth))


@pytest.mark.slow
@pytest.mark.parametrize("declare", [repeated, kept_by_return, leaving, pending])
def test_shards_that_outgrow_their_subsample(declare, tmp_path, monkeypatch):
    """The proxy's counts still come from every row."""
    monkeypatch.setattr("opegym_evaluators.data.shards.MOST_STEPS", 10_000)
    (env, logger, policy), rng = problem("proximal"), np.random.default_rng(0)
    log = declare(opegym.collect(env, logger, 8000, seed=rng), rng)
    log[:1500].save(tmp_path / "0.parquet")
    log[1500:].save(tmp_path / "1.parquet")
    shards = opegym.scan_log(tmp_path)
    in_memory, found = (opegym.evaluate(x, policy, method="proximal") for x in (log, shards))
    assert found.diagnostics["fitted_steps"] < log.steps / 1.5
    assert found.value == pytest.approx(in_memory.value)
    fitted = opegym.evaluate(shards, policy, fit=opegym.fit_latent(shards))
    assert_right(fitted, opegym.true_value(env, policy), 7)


@pytest.mark.slow
@pytest.mark.parametrize("declare", [repeated, kept_by_return])
def test_the_interval_covers(declare):
    env, rng = maintenance(horizon=5), np.random.default_rng(0)
    logs = (declare(opegym.collect(env, "expert", 800, seed=rng), rng) for _ in range(30))
    found = [opegym.evaluate(log, "fix-if-hot", method="latent") for log in logs]
    assert sum(opegym.true_value(env, "fix-if-hot") in x.interval for x in found) >= 26
    assert sum(x.verdict == "supported" for x in found) >= 27


def test_a_weighted_fit_describes_the_population():
    rng = np.random.default_rng(0)
    log = opegym.collect(maintenance(), "expert", 6000, seed=rng)
    fit = opegym.fit_latent(kept_by_return(log, rng))
    value = opegym.true_value(gym.make("Tabular-v0", model=fit.model), fit.logger)
    assert value == pytest.approx(log.returns().mean(), abs=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["latent", "proximal-history"])
def test_leaving_for_the_next_observation_is_doubtful(method):
    env, logger, policy = problem(method)
    rng = np.random.default_rng(0)
    log = opegym.collect(env, logger, 2000, seed=rng)
    ahead = log.next_observation
    left = dropping_out(log, 0.3 * ahead, rng, next_observation=ahead)
    found = opegym.evaluate(left, policy, method=method)
    assert found.verdict == "doubtful"
    assert any("next observation" in warning.message for warning in found.warnings)


def masked_log(people, fixes):
    """A repair is often not allowed, least of all when the machine is broken."""
    rng, rows = np.random.default_rng(0), []
    broken = rng.random(people) < 0.3
    for step in range(6):
        hot, may_fix = broken ^ (rng.random(people) < 0.2), rng.random(people) < 0.9 - 0.5 * broken
        action = may_fix & (rng.random(people) < fixes(broken))
        columns = {"episode": range(people), "step": step, "observation": 1 * hot}
        columns |= {"action": 1 * action, "reward": -1.0 * action - 10 * broken}
        mask = np.column_stack([np.ones(people, dtype=bool), may_fix])
        rows.append(pd.DataFrame(columns | {"action_mask": list(mask)}))
        broken = ~action & (broken | (rng.random(people) < 0.2))
    return opegym.read_log(pd.concat(rows), horizon=6)


@pytest.mark.slow
def test_masks_that_follow_the_hidden_state_are_emissions():
    log = masked_log(3000, lambda broken: 0.2 + 0.6 * broken)
    truth = masked_log(50_000, lambda _: 0.5).returns().mean()
    assert_right(opegym.evaluate(log, "uniform", method="latent"), truth, 3)
    assert opegym.fit_latent(log).model.observations == 2
    with pytest.raises(opegym.NotApplicableError, match="allowed actions vary"):
        opegym.evaluate(log, "uniform", method="proximal-history")


def test_rewards_that_are_all_pending_cannot_be_fitted():
    log = opegym.collect(maintenance(), "expert", 30, seed=0)
    with pytest.raises(opegym.NotApplicableError, match="pending"):
        opegym.fit_latent(dataclasses.replace(log, pending=np.ones(log.steps, dtype=bool)))
