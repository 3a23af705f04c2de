"""Estimators that users write, with exported names only."""

import dataclasses
import functools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.dummy import DummyClassifier
from sklearn.tree import DecisionTreeClassifier

import opegym
from opegym import Premise
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.estimators.methods import METHODS
from support import assert_close, codes, maintenance, random_mdp, random_table

TARGET = [0.35, 0.65]


@dataclasses.dataclass
class PerDecision(opegym.Estimator):
    premises = (Premise.KNOWN_PROPENSITIES, Premise.OVERLAP)

    def sums(self, batch, nuisances):
        weighted = nuisances.cumulative_ratio(batch) * batch.log.reward
        return batch.discounted_sums(weighted, nuisances.gamma)

    def estimate(self, data, nuisances):
        return data.mean(lambda batch: self.sums(batch, nuisances))


class DoublyRobust(PerDecision):
    doubly_robust = True

    def ratio(self, batch, nuisances):
        return nuisances.cumulative_ratio(batch)

    def sums(self, batch, nuisances):
        (q, v), log = nuisances.q_and_v(batch), batch.log
        ahead = np.roll(v, -1)
        ahead[log.last_rows] = 0
        residual = log.reward - q + nuisances.gamma * ahead
        weighted = self.ratio(batch, nuisances) * residual
        return v[log.first_rows] + batch.discounted_sums(weighted, nuisances.gamma)


class Marginal(DoublyRobust):
    premises = (
        Premise.NO_CONFOUNDING,
        Premise.OBSERVED_STATE,
        Premise.FIXED_LOGGER,
        Premise.OVERLAP,
    )

    def ratio(self, batch, nuisances):
        return nuisances.marginal_ratio(batch)


class Normalised(PerDecision):
    def estimate(self, data, nuisances):
        def last(batch):
            return nuisances.cumulative_ratio(batch)[batch.log.last_rows]

        def weighted(batch):
            return last(batch) * batch.discounted_sums(batch.log.reward, nuisances.gamma)

        return data.mean(weighted) / data.mean(last)


class Direct(opegym.Estimator):
    def estimate(self, data, nuisances):
        return data.mean(lambda batch: nuisances.q_and_v(batch)[1][batch.log.first_rows])


class ValueAlone(PerDecision):
    def estimate(self, data, nuisances):
        return opegym.Score(super().estimate(data, nuisances).value)


@functools.cache
def plain_log():
    return opegym.collect(random_mdp(np.random.default_rng(0)), "uniform", 1500, seed=0)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.sampled_from([1.0, 0.9, 0.3]))
def test_a_formula_of_a_few_lines_equals_the_built_in_method(seed, units, weights, gamma):
    rng = np.random.default_rng(seed)
    log = opegym.collect(random_mdp(rng), random_table(rng, 3, 2), 120, seed=rng)
    declared = {
        "unit": rng.integers(40, size=120) if units else None,
        "weight": rng.uniform(0.2, 3, 120) if weights else None,
    }
    log, target = dataclasses.replace(log, **declared), random_table(rng, 3, 2)
    for name, own in {"pdis": PerDecision(), "dr": DoublyRobust(), "wis": Normalised()}.items():
        ours, theirs = (opegym.evaluate(log, target, method=x, gamma=gamma) for x in (own, name))
        assert ours.value == pytest.approx(theirs.value, rel=1e-9, abs=1e-12)
        error = theirs.diagnostics["standard_error"]
        assert ours.diagnostics["standard_error"] == pytest.approx(error, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "own", [PerDecision, DoublyRobust, Marginal, Normalised, Direct, ValueAlone]
)
def test_a_sound_estimator_conforms(own):
    outcomes = {check.name: check.outcome for check in opegym.check_estimator(own())}
    assert set(outcomes.values()) <= {"passed", "untested"}
    assert [name for name in outcomes if outcomes[name] != "passed"] == ["drop-out", "pending"] * (
        own is Marginal
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wis", "wdr", "model", "weighted-model", "adaptive"])
def test_the_built_in_methods_conform(name):
    assert opegym.check_estimator(METHODS[name])[0].outcome == "passed"


class Undiscounted(PerDecision):
    def sums(self, batch, nuisances):
        return batch.discounted_sums(nuisances.cumulative_ratio(batch) * batch.log.reward, 1)


class NormalisedInABatch(PerDecision):
    def sums(self, batch, nuisances):
        return super().sums(batch, nuisances) / nuisances.ratio(batch).mean()


class TooSure(PerDecision):
    def estimate(self, data, nuisances):
        score = super().estimate(data, nuisances)
        return opegym.Score(score.value, score.influence / 5)


class Unweighted(PerDecision):
    def estimate(self, data, nuisances):
        total, count = data.sum(lambda batch: (self.sums(batch, nuisances).sum(), batch.episodes))
        return opegym.Score(total / count)


class WithoutPremises(opegym.Estimator):
    def estimate(self, data, nuisances):
        if data.subsample.log.propensity is None:
            raise opegym.NotApplicableError("It needs propensities.")

        def sums(batch):
            ratio = np.log(nuisances.target(batch) / batch.log.propensity)
            so_far = np.cumsum(ratio)
            so_far -= (so_far - ratio)[batch.log.first_rows][batch.log.episode]
            return batch.discounted_sums(np.exp(so_far) * batch.log.reward, nuisances.gamma)

        return data.mean(sums)


class OwnModel(PerDecision):
    """It treats a number that it fitted as known."""

    def estimate(self, data, nuisances):
        fitted = super().estimate(data, nuisances).value
        return data.mean(lambda batch: fitted + 1e-3 * batch.log.reward[batch.log.first_rows])


class Unseeded(PerDecision):
    rng = np.random.default_rng(0)

    def sums(self, batch, nuisances):
        return super().sums(batch, nuisances) + self.rng.normal(0, 0.1, batch.episodes)


class BlindToDropOut(PerDecision):
    allows_for_drop_out = doubly_robust = True

    def sums(self, batch, nuisances):
        ratio = np.log(nuisances.target(batch) / nuisances.propensity(batch))
        so_far = np.cumsum(ratio)
        so_far -= (so_far - ratio)[batch.log.first_rows][batch.log.episode]
        return batch.discounted_sums(np.exp(so_far) * batch.log.reward, nuisances.gamma)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "failure"),
    [
        (Undiscounted, "discount"),
        (NormalisedInABatch, "shards"),
        (TooSure, "coverage"),
        (OwnModel, "coverage"),
        (Unweighted, "weights"),
        (WithoutPremises, "premises"),
        (Unseeded, "repeatable"),
        (BlindToDropOut, "drop-out"),
    ],
)
def test_a_faulty_estimator_fails_by_name(own, failure):
    with pytest.raises(opegym.OpegymError, match=f"(?m)^{failure}: "):
        opegym.check_estimator(own())


def test_an_estimator_that_lists_no_premise_is_never_supported():
    found = opegym.evaluate(plain_log(), TARGET, method=WithoutPremises())
    assert (found.method, found.verdict, codes(found)) == (
        "WithoutPremises",
        "doubtful",
        {"untested"},
    )


def test_the_checks_of_its_premises_come_for_free():
    log = opegym.collect(maintenance(horizon=5), "expert", 2000, seed=0)
    found = opegym.evaluate(log, TARGET, method=Marginal())
    assert (found.verdict, "hidden-state" in codes(found)) == ("doubtful", True)


@pytest.mark.parametrize(("most", "verdict"), [(100, "supported"), (1, "doubtful")])
def test_it_may_have_an_option_and_a_check_of_its_own(most, verdict):
    @dataclasses.dataclass
    class Watchful(PerDecision):
        most: float

        def check(self, data, nuisances, score):
            largest = float(nuisances.cumulative_ratio(data.subsample).max())
            outcome = "passed" if largest < self.most else "failed"
            return [
                opegym.Check("large-weight", outcome, largest, f"The largest is {largest:.3g}.")
            ]

    found = opegym.evaluate(plain_log(), TARGET, method=Watchful(most))
    assert (found.verdict, "large-weight" in codes(found)) == (verdict, most == 1)
    assert "large-weight" in {check.name for check in found.checks}


@pytest.mark.parametrize("own", [PerDecision, ValueAlone])
def test_the_bias_of_smoothing_a_fixed_dose_is_allowed_for(own):
    dose = np.random.default_rng(0).uniform(0, 2, 8000)
    log = opegym.read_log(
        {"action": dose, "reward": -10 * abs(dose - 1), "propensity": dose * 0 + 0.5}
    )
    found = opegym.evaluate(log, 1.0, method=own(), reward_range=(-10, 1))
    assert found.value < -0.5
    assert 0 in found.interval


def test_a_model_that_it_asks_for_is_checked_whatever_it_lists():
    class Careless(PerDecision):
        premises = (Premise.NO_CONFOUNDING, Premise.OVERLAP)

    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    action = 1 * (rng.random(4000) < np.where(x > 0, 0.8, 0.2))
    log = opegym.read_log({"observation": x, "action": action, "reward": x + rng.normal(size=4000)})
    found = opegym.evaluate(log, 1, method=Careless(), propensity_model=DummyClassifier())
    assert found.value > 0.3
    assert found.verdict != "supported" or 0 in found.interval


@pytest.mark.parametrize("cause", ["estimator", "no-overlap", "mine"])
def test_its_bound_on_bias_is_kept_under_any_name(cause):
    class Biased(PerDecision):
        def estimate(self, data, nuisances):
            return dataclasses.replace(
                super().estimate(data, nuisances), bias_bounds={cause: (0.5, 0.5)}
            )

    found = opegym.evaluate(
        plain_log(), TARGET, method=Biased(), propensity_model=DummyClassifier()
    )
    assert found.interval.width > 1


def test_it_may_change_the_arrays_that_it_gets_and_mix_scores_with_numbers():
    class InPlace(PerDecision):
        def estimate(self, data, nuisances):
            def ratio(batch):
                found = nuisances.target(batch)
                found /= nuisances.propensity(batch)
                return found

            return (
                data.mean(lambda batch: ratio(batch) * batch.log.reward) / data.mean(ratio) + 1
            ) / 2

    log = opegym.collect(random_mdp(np.random.default_rng(0), horizon=1), "uniform", 500, seed=0)
    ours, theirs = (opegym.evaluate(log, TARGET, method=x).value for x in (InPlace(), "wis"))
    assert ours == pytest.approx((theirs + 1) / 2)


def leaving_after_low_rewards(rng, people=4000):
    rows = pd.DataFrame({"episode": np.arange(people).repeat(3), "step": np.tile(range(3), people)})
    rows = rows.assign(action=rng.integers(2, size=len(rows)), propensity=0.5)
    rows["reward"] = rng.normal(size=people)[rows.episode] + rows.action
    rows["truncated"] = (rng.random(len(rows)) < np.where(rows.reward < 0.5, 0.4, 0.05)) | (
        rows.step == 2
    )
    gone = rows.groupby("episode").truncated.shift(fill_value=False).groupby(rows.episode).cummax()
    return opegym.read_log(rows[~gone], horizon=3)


def test_its_ratios_allow_for_drop_out_that_follows_the_reward():
    found = opegym.evaluate(
        leaving_after_low_rewards(np.random.default_rng(0)), TARGET, method=PerDecision()
    )
    assert (found.verdict, 3 * TARGET[1] in found.interval) == ("supported", True)


def test_a_users_model_of_drop_out_must_balance_those_who_stay():
    log = leaving_after_low_rewards(np.random.default_rng(0))
    poor, good = (
        opegym.evaluate(log, TARGET, method="wpdis", dropout_model=x)
        for x in (DummyClassifier(), DecisionTreeClassifier(max_depth=2))
    )
    assert (poor.verdict, poor.value > 3 * TARGET[1] + 0.2) == ("doubtful", True)
    assert (good.verdict, 3 * TARGET[1] in good.interval) == ("supported", True)


def test_without_influence_it_is_refitted_and_its_differences_still_cancel():
    policies = {"a": TARGET, "b": [0.37, 0.63]}
    refitted, exact = (
        opegym.compare(plain_log(), policies, method=x()) for x in (ValueAlone, PerDecision)
    )
    for part in (
        lambda x: x.estimates["a"],
        lambda x: x.difference("a", "b"),
        lambda x: x.gain("a"),
    ):
        assert part(refitted).interval.width == pytest.approx(part(exact).interval.width, rel=0.5)


@pytest.mark.slow
def test_it_runs_on_shards_and_on_a_cluster_with_fitted_models(tmp_path, scheduler):
    log = opegym.collect(gym.make("CartPole-v1", max_episode_steps=3), "uniform", 400, seed=0)
    for number, episodes in enumerate((slice(150), slice(150, 300), slice(300, None))):
        log[episodes].save(tmp_path / f"{number}.parquet")

    class Local(opegym.Estimator):  # Workers cannot import a test's module, so it travels whole.
        premises = (Premise.KNOWN_PROPENSITIES, Premise.OVERLAP)

        def estimate(self, data, nuisances):
            def sums(batch):
                q, v = nuisances.q_and_v(batch)
                return batch.discounted_sums(nuisances.ratio(batch) * (q - v) + batch.log.reward, 1)

            return data.mean(sums)

    asked = functools.partial(
        opegym.evaluate, policy=TARGET, method=Local(), propensity="estimated"
    )
    for where in ({}, {"scheduler": scheduler}):
        assert_close(
            asked(ShardedLog(tmp_path, rows_in_part=1), **where).to_dict(), asked(log).to_dict()
        )


@pytest.mark.parametrize(
    ("gives", "message"),
    [
        (lambda data: 1.0, "must return a Score; found float"),
        (lambda data: data.mean(lambda batch: batch.log.reward), "one number for each"),
        (lambda data: opegym.Score(1.0, np.zeros(data.steps)), "influence of shape"),
        (lambda data: data.mean(data.subsample.weights), "takes a function"),
        (lambda data: opegym.Score(1.0, assumes="Effects end."), "list or tuple of str"),
        (lambda data: opegym.Score(1.0, bias_bounds=(0.1, 0.1)), "must be a dict"),
    ],
)
def test_a_wrong_kind_of_answer_is_named(gives, message):
    class Wrong(opegym.Estimator):
        def estimate(self, data, nuisances):
            return gives(data)

    with pytest.raises(opegym.OpegymError, match=message):
        opegym.evaluate(plain_log(), TARGET, method=Wrong())
    with pytest.raises(opegym.OpegymError, match=r"write Wrong\(\)"):
        opegym.evaluate(plain_log(), TARGET, method=Wrong)
