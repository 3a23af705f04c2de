"""Several steps with features. Each truth is exact, or the mean of many simulated episodes."""

import dataclasses
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import opegym
from opegym.studies.generator import FAMILIES
from opegym_core.files.shards import ShardedLog
from support import codes


def panel(people, steps, seed, choose=None, effect=lambda step: 1.0):
    """x' = 0.6x − 0.5a + noise, paying x + a · effect. The logger treats more where x is high."""
    rng = np.random.default_rng(seed)
    (x, habit), parts = rng.normal(size=(2, people)), []
    for step in range(steps):
        chance = 0.1 + 0.8 * expit(x) if choose is None else choose(x, step, habit)
        action = 1 * (rng.random(people) < chance)
        parts.append(
            pd.DataFrame({"episode": range(people), "step": step, "x": x, "action": action}).assign(
                reward=x + action * effect(step) + rng.normal(size=people),
                propensity=np.where(action, chance, 1 - chance),
                z=rng.normal(size=people),
            )
        )
        x = 0.6 * x - 0.5 * action + 0.8 * rng.normal(size=people)
    return pd.concat(parts).sort_values(["episode", "step"], ignore_index=True)


def exact(chances, effect=lambda step: 1.0, gamma=1.0):
    """Return the value of treating with these chances at each step, whatever x is."""
    mean, value = 0.0, 0.0
    for step, chance in enumerate(chances):
        value += gamma**step * (mean + chance * effect(step))
        mean = 0.6 * mean - 0.5 * chance
    return value


def read(table, **keywords):
    return opegym.read_log(table.drop(columns="propensity"), observation=["x", "z"], **keywords)


def assert_right(found, truth, method="drl"):
    assert (found.method, found.verdict) == (method, "supported"), found
    assert truth in found.interval


@pytest.mark.parametrize(("people", "steps", "gamma"), [(400, 20, 1), (30, 300, 1), (40, 200, 0.9)])
def test_auto_answers_a_panel_without_propensities(people, steps, gamma):
    found = opegym.evaluate(read(panel(people, steps, 0)), 1, gamma=gamma, level=0.99)
    assert_right(found, exact([1] * steps, gamma=gamma))


def test_fqe_is_the_plug_in_and_reaches_the_corrected_value():
    log = read(panel(400, 20, 0))
    corrected, plain = (opegym.evaluate(log, 1, method=x, level=0.99) for x in ("drl", "fqe"))
    assert plain.value == pytest.approx(corrected.diagnostics["plug_in_value"])
    assert (
        plain.interval.low
        <= corrected.interval.low
        < corrected.interval.high
        <= plain.interval.high
    )
    assert_right(plain, exact([1] * 20), "fqe")


@pytest.mark.slow
def test_intervals_cover_and_are_within_twice_those_of_a_trial_of_the_target():
    found = [opegym.evaluate(read(panel(150, 20, seed)), [0.2, 0.8]) for seed in range(60)]
    assert sum(x.verdict == "supported" and exact([0.8] * 20) in x.interval for x in found) >= 52
    trial = panel(5000, 20, 0, lambda *_: 0.8).groupby("episode").reward.sum()
    assert np.median([x.interval.width for x in found]) < 2 * 3.92 * trial.std() / np.sqrt(150)


@settings(max_examples=4)
@given(st.floats(-50, 50), st.floats(0.01, 100), st.floats(0.01, 100))
def test_units_of_rewards_and_features_do_not_matter(shift, scale, stretch):
    table = panel(100, 10, 0)
    other = table.assign(reward=scale * table.reward + shift, x=stretch * table.x - shift)
    plain, found = (opegym.evaluate(read(x), 1, method="drl") for x in (table, other))
    assert (found.value - 10 * shift) / scale == pytest.approx(
        plain.value, abs=0.02 * plain.interval.width
    )


@pytest.mark.parametrize(
    ("people", "steps", "effect"),
    [
        (1000, 12, lambda step: 3.0 * (step % 2)),
        (60, 120, lambda step: step / 20),
        (500, 15, lambda step: 8.0 * (step == 14)),
    ],
)
def test_dynamics_that_change_with_the_step(people, steps, effect):
    def later_more(x, step, habit):
        return 0.2 + 0.6 * step / steps

    log = read(panel(people, steps, 0, later_more, effect))
    assert_right(opegym.evaluate(log, 1, level=0.99), exact([1] * steps, effect))


def test_pooling_steps_that_differ_is_doubted():
    log = read(panel(1000, 12, 0, effect=lambda step: 3.0 * (step % 2)))
    assert "changing-dynamics" in codes(opegym.evaluate(log, 1, method="drl", pool=True))


class FromStep(opegym.Policy):
    def probabilities(self, observation, step, memory):
        return np.eye(2)[1 * (step >= 25)]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["policy", "rule", "column"])
def test_a_target_that_reads_the_step(form):
    table = panel(400, 30, 0, effect=lambda step: 3.0)
    target = {
        "policy": FromStep(),
        "rule": lambda rows: 1 * (rows["step"] >= 25),
        "column": 1 * (table.step >= 25),
    }[form]
    found = opegym.evaluate(read(table), target, level=0.99)
    assert_right(found, exact([0] * 25 + [1] * 5, lambda step: 3.0))


def test_the_last_step_of_those_who_survive_is_not_taken_for_an_ending():
    """Each step ends an episode with chance 0.3, and pays 1."""
    table = panel(3000, 8, 0).assign(reward=1.0)
    table["terminated"] = np.random.default_rng(1).random(len(table)) < 0.3
    table = table[table.groupby("episode").terminated.cumsum() == table.terminated]
    found = opegym.evaluate(read(table, horizon=8), 1, method="drl", level=0.99)
    assert_right(found, sum(0.7**step for step in range(8)))


def test_episodes_that_a_recording_cut_do_not_make_endings_seem_commoner():
    table = panel(4000, 4, 0).assign(reward=1.0)
    table["terminated"] = np.random.default_rng(1).random(len(table)) < 0.3
    table = table[table.groupby("episode").terminated.cumsum() == table.terminated]
    log = read(
        table[(table.step < 2) | (table.episode % 2 == 0)].assign(truncated=False), horizon=4
    )
    log = dataclasses.replace(log, info=dataclasses.replace(log.info, from_table=False))
    assert (~log.finished).mean() > 0.2
    assert (
        sum(0.7**step for step in range(4))
        in opegym.evaluate(log, 1, method="drl", level=0.99).interval
    )


def test_those_who_leave_after_a_bad_visit_are_stood_in_for():
    table = panel(1500, 12, 0)
    leaves = np.random.default_rng(1).random(len(table)) < 0.2 * expit(-2 * table.reward)
    table["truncated"] = leaves & (table.step < 11)
    table = table[table.groupby("episode").truncated.cumsum() == table.truncated]
    assert_right(opegym.evaluate(read(table, horizon=12), 1, level=0.99), exact([1] * 12))


def test_a_logger_that_never_treats_some_gives_no_supported_value():
    log = read(panel(500, 15, 0, lambda x, step, habit: 0.6 * (x > -0.5)))
    found = opegym.evaluate(log, 1, method="drl")
    assert found.verdict == "doubtful"
    assert "no-overlap" in codes(found)


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True])
def test_a_logger_that_saw_a_lasting_trait_is_not_answered_by_a_regression(recorded):
    table = panel(800, 12, 0, lambda x, step, habit: 0.1 + 0.8 * expit(2 * habit))
    table["reward"] += np.random.default_rng(0).normal(size=(2, 800))[1][table.episode]
    log = opegym.read_log(table, observation=["x", "z"]) if recorded else read(table)
    for history in (None, 2):
        assert opegym.evaluate(log, 1, method="drl", history=history).verdict == "doubtful"


def test_doctors_who_repeat_their_last_choice_are_answered_at_once():
    rng, last = np.random.default_rng(5), np.zeros(800)

    def habitual(x, step, habit):
        last[:] = rng.random(800) < expit(0.7 * x + 2.4 * last - 1.2)
        return last

    found = opegym.evaluate(read(panel(800, 12, 0, habitual)), 1, level=0.99)
    assert_right(found, exact([1] * 12))
    assert "other_methods" not in found.diagnostics


@pytest.mark.slow
def test_a_rare_outcome_is_not_taken_for_a_poor_fit():
    for seed in range(5):
        table = panel(1200, 12, seed)
        table["reward"] = 1 * (
            np.random.default_rng(seed).random(len(table)) < 0.02 + 0.05 * table.action
        )
        assert_right(opegym.evaluate(read(table), 1, method="drl", level=0.999), 12 * 0.07)


def test_recorded_propensities_show_a_confounder_without_memory():
    table = panel(800, 12, 0)
    tip = np.random.default_rng(1).choice([0.2, 0.8], len(table))
    action = 1 * (np.random.default_rng(2).random(len(table)) < tip)
    table = table.assign(action=action, propensity=np.where(action, tip, 1 - tip), x=table.z)
    log = opegym.read_log(table.assign(reward=2 * tip + table.z), observation="x")
    assert "logger-saw-more" in codes(opegym.evaluate(log, 1, method="drl"))


def test_a_confounder_shows_on_rows_that_the_target_hardly_weighs():
    """On its own rows the sign is faint, and the value is 26 where the truth is 17."""
    env = opegym.HideState(gym.make("Treatment-Dropout-v0"), show=[1, 2])
    log = opegym.collect(env, opegym.StatePolicy("clinician"), 400, seed=0, propensities=True)
    assert "logger-saw-more" in codes(opegym.evaluate(log, 0, method="drl"))


@pytest.mark.slow
def test_a_target_that_reads_an_omitted_column_is_right_or_doubted():
    """The treatment helps where z is positive, and harms elsewhere."""
    table = panel(1500, 12, 0)
    table["reward"] += 3 * table.action * np.sign(table.z)
    log = opegym.read_log(table.drop(columns="propensity"), observation="x")
    found = opegym.evaluate(log, 1 * (table.z > 0), method="drl")
    assert found.verdict == "doubtful" or exact([0.5] * 12, lambda step: 4.0) in found.interval


def test_a_control_task_is_left_to_the_simulator():
    log = opegym.collect(gym.make("Pendulum-v1", max_episode_steps=60), "uniform", 100, seed=0)
    found = opegym.evaluate(log, lambda x: np.sign(x[2:]), method="drl")
    assert found.verdict == "doubtful"
    assert "poor-fit" in codes(found)


def test_shards_give_the_result_of_memory(tmp_path):
    log = read(panel(300, 10, 0))
    for number in range(3):
        log[100 * number : 100 * (number + 1)].save(tmp_path / f"{number}.parquet")
    for history in (None, {"action": [2, "total"]}):
        whole, found = (
            opegym.evaluate(x, lambda rows: 1 * (rows["x"] > 0), history=history)
            for x in (log, ShardedLog(tmp_path, rows_in_part=1))
        )
        assert (found.value, *found.interval) == pytest.approx((whole.value, *whole.interval))


@pytest.mark.slow
def test_a_panel_needs_neither_pytorch_nor_scikit_learn(tmp_path):
    read(panel(300, 20, 0)).save(tmp_path / "log.parquet")
    code = (
        "import sys, opegym; found = opegym.evaluate(opegym.read_log(sys.argv[1]), 1); "
        "print(found.method, found.verdict, {'torch', 'sklearn'} & set(sys.modules))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "log.parquet"], text=True
    )
    assert printed.split() == ["drl", "supported", "set()"]


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name, x in FAMILIES.items() if x.source == "panels"])
def test_the_generators_panels_are_answered(family):
    drawn = (FAMILIES[family].draw(np.random.default_rng(seed)) for seed in range(100))
    problem = next(each for each in drawn if each.kind == "answerable")
    found = opegym.evaluate(problem.log, problem.target, level=0.999)
    assert found.verdict == "supported"
    assert problem.truth in found.interval
