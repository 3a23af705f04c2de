import dataclasses
import re
import zlib

import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym.studies import problems
from opegym_evaluators.results.warnings import CODES
from scenarios import SCENARIOS
from support import ROOT, codes, maintenance

CHOICES = {
    "clean": {"model"},
    "long-horizon": {"model"},
    "wrong-propensities": {"model"},
    "maintenance": {"latent"},
    "memoryless-with-propensities": {"weighted-model", "wdr", "wpdis"},
    "ucb-vi": {"adaptive"},
    "confounded-learner": {"wdr", "wpdis", "latent"},
    "features": {"wdr"},
}


def evaluated(scenario, seed=0):
    log, target, truth = SCENARIOS[scenario](np.random.default_rng(seed))
    return opegym.evaluate(log, target), truth


@pytest.mark.slow
@pytest.mark.parametrize("scenario", CHOICES)
def test_picks_a_valid_method_and_says_why(scenario):
    estimate, truth = evaluated(scenario)
    assert (estimate.method in CHOICES[scenario], estimate.verdict) == (True, "supported")
    assert f"'{estimate.method}'" in estimate.explanation
    assert abs(estimate.value - truth) < estimate.interval.width


def test_says_when_the_log_cannot_tell():
    assert "few-episodes" in codes(evaluated("tiny")[0])
    estimate, truth = evaluated("no-overlap")
    assert (estimate.verdict, truth in estimate.interval) == ("unidentified", True)
    short = opegym.evaluate(
        opegym.collect(
            maintenance(horizon=2, start_broken=0.5, fix_success=0.1), "expert", 5000, seed=0
        ),
        "never-fix",
    )
    assert short.method in ("proximal-history", "bounds")


def test_false_propensities_are_reported_whichever_method_answers():
    assert "wrong-propensities" in codes(evaluated("wrong-propensities")[0])


def test_an_unrevealable_confounder_is_named_with_its_breakdown():
    estimate, _ = evaluated("memoryless-unrecorded")
    assert any("confounder without memory" in assumption for assumption in estimate.assumptions)
    assert 1 <= estimate.diagnostics["breakdown_odds_ratio"] < 1000


def test_valid_methods_that_disagree_are_doubtful(monkeypatch):
    from opegym_evaluators.estimators.weighted import Weighted

    def shifted(*arguments, honest=Weighted.estimate):
        score = honest(*arguments)
        return dataclasses.replace(score, value=score.value + 0.8)

    monkeypatch.setattr(Weighted, "estimate", shifted)
    log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 10_000, seed=0)
    assert codes(opegym.evaluate(log, [0.2, 0.8])) == {"methods-disagree"}


def test_every_warning_code_is_documented():
    documented = set(
        re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/warnings.md").read_text(), re.MULTILINE)
    )
    assert set(CODES) == documented


@pytest.mark.slow
def test_compare_ranks_from_one_fit(monkeypatch):
    from opegym_evaluators.nuisance.latent import fit

    searches, search = [], fit.choose
    monkeypatch.setattr(fit, "choose", lambda *arguments: searches.append(1) or search(*arguments))
    names = ("fix-if-hot", "always-fix", "uniform", "never-fix")
    found = opegym.compare(
        opegym.collect(maintenance(), "expert", 3000, seed=0), {name: name for name in names}
    )
    assert (found.ranking[-2:], len(searches), found.best) == (["uniform", "never-fix"], 1, None)
    assert -17.074 + 55.419 in found.difference("uniform", "never-fix").interval
    assert ("logger", "uniform") in found.real_differences


@pytest.mark.parametrize("method", ["auto", "pdis", "certified"])
def test_compare_finds_the_policy_to_deploy(method):
    log = opegym.collect(gym.make("Nonstationary-MDP-v0", horizon=4), "uniform", 30_000, seed=0)
    found = opegym.compare(log, {"best": "optimal", "worst": "always-0"}, method=method)
    assert (found.best, found.deploy, found.safe, found.ranking) == (
        "best",
        "best",
        ["best"],
        ["best", "logger", "worst"],
    )
    assert found.estimates["logger"].value == pytest.approx(log.returns().mean())
    assert found.to_dict()["differences"][0]["real"]
    assert found.difference("best", "worst").interval == pytest.approx(
        [-x for x in found.difference("worst", "best").interval[::-1]]
    )


@pytest.mark.slow
def test_paired_intervals_are_narrow_cover_and_crown_no_equal():
    env, policies = (
        gym.make("Nonstationary-MDP-v0", horizon=4),
        {"a": [0.5, 0.5], "b": [0.45, 0.55]},
    )
    truth = opegym.true_value(env, policies["a"]) - opegym.true_value(env, policies["b"])
    runs = [
        opegym.compare(opegym.collect(env, "uniform", 500, seed=s), policies, method="wpdis")
        for s in range(1500)
    ]
    # The three differences move as one, so each needs just the 95% of them all.
    assert 0.935 < np.mean([truth in run.difference("a", "b").interval for run in runs]) < 0.965
    assert runs[0].difference("a", "b").interval.width < runs[0].estimates["a"].interval.width / 2
    equals = [
        opegym.compare(
            opegym.collect(problems.flat(3), "uniform", 300, seed=s), policies, method="model"
        )
        for s in range(150)
    ]
    assert np.mean([bool(run.real_differences) for run in equals]) <= 0.07


def test_a_doubtful_policy_is_never_safe():
    log = opegym.collect(maintenance(), "expert", 3000, seed=0)
    found = opegym.compare(log, {"never": "never-fix"}, method="pdis")
    assert (found.ranking[0], found.best, found.deploy) == ("never", None, None)
    with pytest.raises(opegym.OpegymError, match="'logger'"):
        opegym.compare(log, {"logger": "uniform"})


def test_users_run_their_own_estimator_through_the_trust_study():
    def credulous(log, policy):
        assert log.info.environment is None
        return log.returns().mean() + np.array([0, -0.01, 0.01])

    summary = opegym.study(
        "trust", replications=3, workers=1, only={"scenario": "random-mdp"}, estimator=credulous
    ).summary
    assert (
        summary.set_index(["scenario", "method"]).supported_and_wrong["random-mdp", "yours"] > 0.5
    )


@pytest.fixture(scope="module")
def faint_state():
    """An environment whose rewards barely show its state, and logs of a logger that sees it."""
    model = opegym.TabularModel(
        start=[0.5, 0.5],
        transitions=[[[0.3, 0.7], [0.7, 0.3]]] * 2,
        rewards=[[0, 0.6], [0, -0.6]],
        reward_noise=1,
        emissions=[[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]],
        horizon=4,
    )
    env = gym.make("Tabular-v0", model=model)
    logger = opegym.StatePolicy([[0.9, 0.1], [0.1, 0.9]])
    return env, [opegym.collect(env, logger, 700, seed=seed) for seed in range(12)]


@pytest.mark.slow
def test_a_loggers_memory_reveals_a_hidden_state_that_rewards_barely_show(faint_state):
    env, logs = faint_state
    estimates = [opegym.evaluate(log, 1) for log in logs]
    assert {estimate.method for estimate in estimates} == {"latent"}
    assert any("acted on a state" in estimate.explanation for estimate in estimates)
    assert sum(opegym.true_value(env, 1) in e.interval for e in estimates) >= 10


@pytest.mark.slow
def test_a_state_that_only_a_fit_reveals_is_found_on_shards_too(faint_state, tmp_path):
    _, logs = faint_state
    log = next(x for x in logs if "acted on a state" in opegym.evaluate(x, 1).explanation)
    log[:350].save(tmp_path / "0.parquet")
    log[350:].save(tmp_path / "1.parquet")
    scanned = opegym.evaluate(opegym.scan_log(tmp_path), 1)
    assert "acted on a state" in scanned.explanation
    assert scanned.interval == pytest.approx(opegym.evaluate(log, 1).interval)


@pytest.mark.slow
def test_a_loggers_habit_is_not_taken_for_hidden_state():
    for seed in range(3):
        log, target, truth = SCENARIOS["habitual-logger"](np.random.default_rng(seed))
        assert opegym.evaluate(log, target).method == "model"
        latent = opegym.evaluate(log, target, method="latent")
        assert truth in latent.interval
        assert not latent.diagnostics["logger_sees_state"]


@pytest.mark.parametrize(("ceiling", "heavy"), [(np.inf, True), (150, False)])
def test_weights_that_crowd_under_a_ceiling_are_not_a_heavy_tail(ceiling, heavy):
    quantiles = (np.arange(4000) + 0.5) / 4000
    weights = quantiles**-0.75 if heavy else np.minimum(quantiles**-1.6 / 100, ceiling)
    weights = np.maximum(weights / weights.mean(), 0.01)
    rows = {"observation": np.zeros(4000), "action": np.arange(4000) % 2, "reward": quantiles}
    log = opegym.read_log(rows | {"propensity": np.minimum(0.5 / weights, 1)})
    found = opegym.evaluate(log, "uniform", method="wis", propensity="recorded")
    assert (found.diagnostics["weight_tail_index"] > 0.7) == heavy


@pytest.mark.slow
def test_a_chance_sign_of_drift_does_not_hide_a_logger_that_sees_the_state():
    log, target, truth = SCENARIOS["random-hidden-state"](
        np.random.default_rng([3, zlib.crc32(b"{'scenario': 'random-hidden-state'}"), 52])
    )
    found = opegym.evaluate(log, target)
    assert found.method == "latent"
    assert truth in found.interval
    assert truth not in opegym.evaluate(log, target, method="adaptive").interval
