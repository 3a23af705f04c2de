"""`episodes_needed`, against textbook sample sizes and against logs of the size that it names."""

import dataclasses
import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import opegym


def played(logger, episodes, seed=0, name="Nonstationary-MDP-v0"):
    return opegym.collect(gym.make(name), logger, episodes, seed=seed)


def trial(rows, effect=0.0, seed=0):
    rng = np.random.default_rng(seed)
    treated = rng.random(rows) < 0.5
    action, reward = np.where(treated, "treat", "wait"), rng.normal(effect * treated)
    return pd.DataFrame({"action": action, "reward": reward, "propensity": 0.5})


@pytest.fixture(scope="module")
def treated():
    return opegym.evaluate(opegym.read_log(trial(4000)), "treat")


def test_a_width_takes_the_textbook_number(treated):
    needed = opegym.episodes_needed(treated, width=0.02)
    # Half of the rows are treated, and their rewards have variance 1.
    assert needed.episodes == pytest.approx(2 * (2 * 1.96 / 0.02) ** 2, rel=0.08)
    assert (needed.status, needed.more, needed.units) == ("more", needed.episodes - 4000, None)
    assert f"{needed.episodes:,} episodes in all" in str(needed)
    wider = opegym.episodes_needed(treated, width=2 * treated.interval.width)
    assert (wider.status, wider.more) == ("enough", 0)
    assert wider.episodes == pytest.approx(1000, rel=0.05)


@pytest.mark.parametrize(("distance", "power"), [(0.01, 0.8), (-0.02, 0.95)])
def test_a_decision_takes_the_textbook_number(treated, distance, power):
    needed = opegym.episodes_needed(treated, threshold=treated.value + distance, power=power)
    assert needed.episodes == pytest.approx(
        2 * ((1.96 + norm.ppf(power)) / distance) ** 2, rel=0.08
    )
    assert "if the truth is" in needed.notes[0]
    assert opegym.episodes_needed(treated, threshold=1).status == "enough"
    assert opegym.episodes_needed(treated, threshold=treated.value).status == "never"


@pytest.mark.parametrize("logger", ["uniform", [[0.9, 0.1]] * 2, opegym.UCBVI])
def test_a_slightly_narrower_interval_takes_one_more_episode(logger):
    log = played(logger() if logger is opegym.UCBVI else logger, 300)
    ranked = opegym.compare(log, {"a": "optimal", "b": "always-1"})
    for estimate in (*ranked.estimates.values(), ranked.gain("a"), ranked.difference("a", "b")):
        needed = opegym.episodes_needed(estimate, width=0.9999 * estimate.interval.width)
        assert needed.episodes == 301
        assert "precision" not in estimate.to_dict()


def test_collecting_that_many_gives_the_width():
    def gap(episodes, seed):
        log = played("uniform", episodes, seed)
        return opegym.compare(log, {"a": "optimal", "b": "always-1"}).difference("a", "b")

    pilot = gap(300, 0)
    wanted = pilot.interval.width / 3
    needed = opegym.episodes_needed(pilot, width=wanted)
    assert gap(needed.episodes, 1).interval.width == pytest.approx(wanted, rel=0.2)


def test_a_learner_that_is_still_improving_is_given_enough_episodes_and_told_that_it_is_rough():
    ratios = []
    for seed in range(5):
        run = played(opegym.SARSA(), 3000, seed)

        def gain(episodes, run=run):
            return opegym.compare(run[:episodes], {"a": "optimal"}, method="adaptive").gain("a")

        pilot = gain(500)
        wanted = pilot.interval.width / 3
        needed = opegym.episodes_needed(pilot, width=wanted)
        assert any("this is rough" in note for note in needed.notes)
        ratios.append(gain(needed.episodes).interval.width / wanted)
    assert np.median(ratios) < 1.2


def test_a_rough_forecast_says_so(treated):
    def notes(result):
        return " ".join(opegym.episodes_needed(result, width=result.interval.width / 2).notes)

    hidden = opegym.evaluate(played("expert", 800, name="Maintenance-POMDP-v0"), "fix-if-hot")
    assert hidden.method == "latent" and "varies from log to log" in notes(hidden)
    rare = trial(2000).assign(reward=(np.arange(2000) % 700 == 0) * 1.0)
    assert "too rare" in notes(opegym.evaluate(opegym.read_log(rare), "treat"))
    assert "rough" not in notes(treated)


def test_improve_is_answered_for_its_whole_log():
    def improved(rows):
        frame = trial(rows, effect=1.0).assign(age=np.linspace(20, 80, rows))
        return opegym.improve(opegym.read_log(frame, observation="age"))

    pilot = improved(2000)
    rules = [x for rule in pilot.rules for x in (rule.value, rule.gain)]
    for estimate in (pilot.estimate, pilot.gain, *rules):
        needed = opegym.episodes_needed(estimate, width=estimate.interval.width / 2)
        assert needed.episodes == pytest.approx(8000, rel=0.1)
        assert needed.more == needed.episodes - 2000
    wanted = pilot.gain.interval.width / 2
    again = improved(opegym.episodes_needed(pilot.gain, width=wanted).episodes)
    assert again.gain.interval.width == pytest.approx(wanted, rel=0.2)


def test_people_are_counted():
    log = opegym.read_log(trial(1000).assign(person=np.arange(1000) // 5), unit="person")
    needed = opegym.episodes_needed(opegym.evaluate(log, "treat"), width=0.05)
    assert needed.units == pytest.approx(needed.episodes / 5, abs=1)
    assert f"{needed.units:,} people" in str(needed)


@pytest.mark.parametrize("method", ["auto", "wpdis"])
def test_an_action_that_the_logger_never_takes_is_named(method):
    frame = trial(2000).assign(ward=np.resize(["east", "west"], 2000))
    frame.loc[frame.ward == "west", ["action", "propensity"]] = "wait", 1.0
    log, rewards = (
        opegym.read_log(frame, observation="ward"),
        (frame.reward.min(), frame.reward.max()),
    )
    unbounded = opegym.episodes_needed(opegym.evaluate(log, "treat", method=method), width=100)
    assert (unbounded.status, "reward_range=" in str(unbounded)) == ("never", True)
    estimate = opegym.evaluate(log, "treat", method=method, reward_range=rewards)
    needed = opegym.episodes_needed(estimate, width=0.5)
    assert (needed.status, needed.episodes) == ("never", None)
    assert needed.least_width == pytest.approx(np.ptp(frame.reward) / 2, rel=0.05)
    (gap,) = json.loads(json.dumps(needed.to_dict(), allow_nan=False))["explore"]
    assert gap == {"observation": "west", "action": "treat", "steps": 0.5, "lasting": True}
    between = (needed.least_width + estimate.interval.width) / 2
    assert opegym.episodes_needed(estimate, width=between).status == "more"


@pytest.mark.parametrize("propensity", ["propensity", False])
def test_a_gap_among_features_is_described(propensity):
    frame = trial(1000).assign(age=np.linspace(20, 80, 1000))
    frame.loc[frame.age > 60, ["action", "propensity"]] = "wait", 1.0
    log = opegym.read_log(frame, observation="age", propensity=propensity)
    needed = opegym.episodes_needed(opegym.evaluate(log, "treat"), width=0.1)
    assert (needed.status, needed.explore[0].action) == ("never", "treat")
    assert needed.explore[0].lasting
    low, high = map(float, needed.explore[0].observation.removeprefix("age is ").split(" to "))
    assert (low, high) == pytest.approx((60, 80), abs=5)


def test_a_cell_that_is_only_rare_will_be_filled():
    estimate = opegym.evaluate(
        played([[0.85, 0.15]] * 2, 30), "always-1", method="model", pool=False
    )
    needed = opegym.episodes_needed(estimate, width=0.3)
    assert (needed.status, needed.least_width) == ("more", 0)
    assert needed.explore and not any(gap.lasting for gap in needed.explore)


@pytest.mark.parametrize("method", ["model", "bounds"])
def test_hidden_state_outlasts_any_log(method):
    log = played("expert", 1000, name="Maintenance-POMDP-v0")
    needed = opegym.episodes_needed(opegym.evaluate(log, "fix-if-hot", method=method), width=0.1)
    assert needed.status == "never" and "Log what the logger acted on" in needed.notes[0]


def test_false_propensities_outlast_any_log():
    log = opegym.read_log(trial(2000).assign(propensity=0.2))
    estimate = opegym.evaluate(log, "treat", method="wis", propensity="recorded")
    needed = opegym.episodes_needed(estimate, width=0.01)
    assert needed.status == "never" and "propensities" in needed.notes[0]


def test_a_doubtful_result_is_marked():
    estimate = opegym.evaluate(opegym.read_log(trial(60)), "treat", method="wis")
    needed = opegym.episodes_needed(estimate, width=0.1)
    assert needed.status == "more" and str(needed).startswith("doubtful: ")


def test_only_typed_fields_are_read(treated):
    bare = dataclasses.replace(treated, diagnostics={}, explanation="", assumptions=())
    assert opegym.episodes_needed(bare, width=0.02) == opegym.episodes_needed(treated, width=0.02)
    assert opegym.episodes_needed(dataclasses.replace(treated, precision=None)).status == "unknown"


@pytest.mark.parametrize(
    "asked", [{"width": 0}, {"width": "1"}, {"width": 1, "threshold": 0}, {"power": 80}]
)
def test_bad_goals_are_refused(treated, asked):
    with pytest.raises(opegym.OpegymError, match=next(iter(asked))):
        opegym.episodes_needed(treated, **asked)


def test_the_command_line_asks_too(cli, tmp_path):
    log, path = played("uniform", 300), tmp_path / "log.parquet"
    log.save(path)
    found = json.loads(cli("evaluate", path, "--policy", "optimal", "--width", 0.1, "--json").out)
    expected = opegym.episodes_needed(opegym.evaluate(log, "optimal"), width=0.1)
    assert found["episodes_needed"] == expected.to_dict()
    assert "excludes 0" in cli("compare", path, "--policy", "always-1", "--threshold", 0).out
    assert "not both" in cli("evaluate", path, "--policy", "x", "--width", 1, "--threshold", 0).err
