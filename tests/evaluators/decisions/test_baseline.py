"""Gains on a baseline: what the level means, and ratios."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import opegym


def trial(rng, means, rows=3000, **keywords):
    action, north = rng.integers(len(means), size=rows), rng.random(rows) < 0.5
    table = pd.DataFrame({"action": action, "propensity": 1 / len(means), "north": north})
    table["reward"] = np.take(means, action) + rng.normal(size=rows)
    table["cost"] = action + 0.1 * rng.normal(size=rows)
    return table, opegym.read_log(table, **keywords)


def test_one_gain_on_a_baseline_is_welchs_interval():
    table, log = trial(np.random.default_rng(0), [1.0, 1.3])
    gain = opegym.compare(log, {"all": 1}, baseline=0, method="wis").gain("all")
    arms = [table.reward[table.action == each] for each in (1, 0)]
    expected = stats.ttest_ind(*arms, equal_var=False).confidence_interval()
    assert gain.interval == pytest.approx(tuple(expected), abs=1e-3)
    assert gain.family == 1 and "95% interval" in gain.headline()


def test_gains_on_one_baseline_share_dunnetts_correction():
    table, log = trial(np.random.default_rng(1), [1.0, 1.1, 1.2, 1.3, 1.4], rows=10_000)
    comparison = opegym.compare(log, {str(x): x for x in range(5)}, baseline="0", method="wis")
    control, *arms = (table.reward[table.action == each] for each in range(5))
    low, high = stats.dunnett(*arms, control=control).confidence_interval()
    widths = [comparison.gain(name).interval.width for name in "1234"]
    assert widths == pytest.approx(high - low, rel=0.04)
    assert "one of 4 that hold together at 95%" in comparison.gain("1").headline()
    assert comparison.difference("1", "2").family == 10
    assert "logger" not in comparison.estimates and comparison.deploy == "4"


def test_all_pairs_share_tukeys_correction_and_copies_cost_nothing():
    _, log = trial(np.random.default_rng(2), [1.0] * 4, rows=20_000)
    comparison = opegym.compare(log, {str(x): x for x in range(4)}, baseline="0", method="wis")
    level = comparison.difference("1", "2").diagnostics["level_of_this_interval"]
    tukey = stats.studentized_range.ppf(0.95, 4, np.inf) / np.sqrt(2)
    assert stats.norm.ppf((1 + level) / 2) == pytest.approx(tukey, rel=0.01)
    copies = opegym.compare(log, dict.fromkeys("abc", 1), baseline=0, method="wis")
    level = copies.gain("a").diagnostics["level_of_this_interval"]
    assert level == pytest.approx(0.95, abs=0.003)


def test_a_ratio_has_fiellers_interval():
    table, log = trial(np.random.default_rng(3), [0.2, 0.3])
    ratio = opegym.compare(log, {"all": 1}, baseline=0, method="wis").ratio("all")
    (b, vb), (a, va) = ((x.mean(), x.sem() ** 2) for _, x in table.groupby("action").reward)
    z = stats.norm.ppf(0.975) ** 2
    ends = np.sort(np.roots([b * b - z * vb, -2 * a * b, a * a - z * va]))
    assert ratio.verdict == "supported" and ratio.value == pytest.approx(a / b)
    assert ratio.interval == pytest.approx(tuple(ends), rel=0.01)


def test_a_ratio_to_a_baseline_near_zero_is_unidentified():
    _, log = trial(np.random.default_rng(4), [0.0, 0.3])
    comparison = opegym.compare(log, {"all": 1}, baseline=0)
    assert comparison.ratio("all").verdict == "unidentified"
    assert comparison.ratio("baseline").interval == (1, 1)


def test_groups_and_guardrails_are_measured_against_the_baseline():
    _, log = trial(np.random.default_rng(5), [1.0, 2.0])
    guardrails = {"cost": ("lower", 0.7)}
    comparison = opegym.compare(log, {"all": 1}, baseline=0, by="north", guardrails=guardrails)
    assert all(1 in group.gain["all"].interval for group in comparison.groups.values())
    assert 1 in comparison.guardrails["cost"]["all"].difference.interval
    assert "beats the baseline, but breaks" in comparison.conclusion()
    assert opegym.compare(log, {"all": 1}, guardrails=guardrails).deploy == "all"
    costs = opegym.compare(log, {"none": 0}, baseline=1, outcome="cost", minimize=True)
    assert 1 in costs.gain("none").interval and costs.to_dict()["baseline"] == "baseline"


def test_a_baseline_needs_a_name_of_its_own_and_another_policy():
    _, log = trial(np.random.default_rng(6), [1.0, 2.0], rows=200)
    with pytest.raises(opegym.OpegymError, match="Rename it"):
        opegym.compare(log, {"baseline": 1}, baseline=0)
    with pytest.raises(opegym.OpegymError, match="no policy to compare"):
        opegym.compare(log, {"all": 1}, baseline="all")
    assert opegym.compare(log, {"a": 0, "b": 1}, baseline="logger").gain("b").family == 2
