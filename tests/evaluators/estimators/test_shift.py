"""Targets that change the logged action, against values worked out by hand."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import opegym
from support import codes

LESS = opegym.Shift(lambda action, observation: action - 0.5)


def doses(seed=0, rows=3000):
    """Half a unit less has mean 1.5 and variance 1.25, and so is worth 1.5 − 0.2 · 3.5 = 0.8."""
    x, luck, noise = np.random.default_rng(seed).normal(size=(3, rows))
    dose = 2 + 0.5 * x + luck
    return pd.DataFrame({"x": x, "action": dose, "reward": dose - 0.2 * dose**2 + x + noise / 2})


def treatments(seed=0, rows=3000):
    rng = np.random.default_rng(seed)
    call, gift = rng.integers(2, size=(2, rows))
    mail = 1 * (rng.random(rows) < 0.3 + 0.4 * call)
    reward = mail * (1 + call) + 0.5 * call - 0.3 * gift + rng.normal(size=rows)
    return pd.DataFrame({"mail": mail, "call": call, "gift": gift, "reward": reward})


def assert_right(estimate, truth, width):
    assert estimate.verdict == "supported", estimate
    assert truth in estimate.interval and estimate.interval.width < width, estimate


def test_a_shifted_dose_has_a_narrow_interval():
    assert_right(
        opegym.evaluate(opegym.read_log(doses(rows=5000), observation="x"), LESS), 0.8, 0.1
    )


def test_a_column_that_follows_the_action_points_to_shift():
    table = doses().eval("less = action - 0.5")
    estimate = opegym.evaluate(opegym.read_log(table, observation="x"), "less")
    assert estimate.verdict != "supported" and "opegym.Shift" in str(estimate)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([None, 0, 1]))
def test_no_change_has_weights_of_one_and_the_loggers_value(seed, decimals):
    table = doses(seed, 150)
    if decimals is not None:
        table["action"] = table.action.round(decimals).clip(1.5, 3.5)
    same = opegym.Shift(lambda action, observation: action)
    estimate = opegym.evaluate(opegym.read_log(table, observation="x"), same)
    assert estimate.value == pytest.approx(table.reward.mean())
    assert estimate.diagnostics["largest_weight"] == pytest.approx(1)


def test_a_function_of_one_row_gives_what_one_of_arrays_does():
    log = opegym.read_log(doses(rows=500), observation="x")
    alone = opegym.Shift(lambda action, x: action + 0.3 if x > 0 else action)
    together = opegym.Shift(lambda action, x: np.where(x > 0, action + 0.3, action))
    assert opegym.evaluate(log, alone).interval == opegym.evaluate(log, together).interval


def test_a_dose_that_is_often_zero_can_be_lowered_to_zero():
    def draw(rng, rows):
        x = rng.normal(size=rows)
        return x, np.maximum(1 + x + rng.normal(size=rows), 0)

    rng = np.random.default_rng(1)
    (x, dose), everyone = draw(rng, 3000), draw(rng, 1_000_000)[1]
    table = pd.DataFrame({"x": x, "action": dose, "reward": np.sqrt(dose) + rng.normal(x, 0.3)})
    lower = opegym.Shift(lambda action, observation: np.maximum(action - 0.4, 0))
    estimate = opegym.evaluate(opegym.read_log(table, observation="x"), lower)
    assert_right(estimate, np.sqrt(np.maximum(everyone - 0.4, 0)).mean(), 0.15)


@pytest.mark.parametrize("follows_x", [0, 1])
def test_a_shift_past_the_edge_of_what_was_given_is_not_supported(follows_x):
    rng = np.random.default_rng(2)
    x = rng.normal(size=2000)
    table = pd.DataFrame({"x": x, "action": follows_x * x + rng.random(2000), "reward": x})
    estimate = opegym.evaluate(opegym.read_log(table, observation="x"), LESS)
    assert estimate.verdict != "supported" and "no-overlap" in codes(estimate)


@pytest.mark.parametrize("size", [0.05, 0.1, 0.15])
def test_a_small_shift_past_an_edge_that_follows_the_observation_is_noticed(size):
    rng = np.random.default_rng(0)
    x, own = rng.normal(size=4000), rng.random(4000)
    table = pd.DataFrame({"x": x, "action": 2 * x + own, "reward": rng.normal(own, 0.3)})
    more = opegym.Shift(lambda action, observation: action + size)
    assert "no-overlap" in codes(opegym.evaluate(opegym.read_log(table, observation="x"), more))


@pytest.mark.slow
@pytest.mark.parametrize("keeps_some", [False, True])
def test_a_shift_that_was_fitted_on_the_log_is_not_flattered(keeps_some):
    rng = np.random.default_rng(0)
    store, action = rng.integers(100, size=4000), rng.integers(2, size=4000)
    table = pd.DataFrame({"store": store, "action": action, "reward": rng.normal(size=4000)})
    lucky = table.pivot_table("reward", "store", "action").idxmax(axis=1).to_numpy()
    shift = opegym.Shift(lambda action, store: np.maximum(lucky[store], action * keeps_some))
    estimate = opegym.evaluate(opegym.read_log(table, observation="store"), shift)
    assert estimate.verdict != "supported" or 0 in estimate.interval


@pytest.mark.parametrize(("size", "verdict"), [(0.1, "doubtful"), (1, "supported")])
def test_a_shift_between_listed_prices_is_not_supported(size, verdict):
    x, luck, noise = np.random.default_rng(0).normal(size=(3, 4000))
    price = np.round(20 + 3 * x + 3 * luck) - 0.01
    table = pd.DataFrame({"x": x, "action": price, "reward": 3 * x - np.floor(price) + noise})
    more = opegym.Shift(lambda action, observation: action + size)
    assert opegym.evaluate(opegym.read_log(table, observation="x"), more).verdict == verdict


def test_a_product_of_features_behind_both_dose_and_reward_is_adjusted_for():
    x, (luck, noise) = np.split(np.random.default_rng(0).normal(size=(8, 4000)), [6])
    dose = x[2] * x[3] + 0.4 * luck
    table = pd.DataFrame(x.T).add_prefix("x")
    columns = {"action": dose, "reward": 0.3 * dose - 2 * x[2] * x[3] + noise}
    log = opegym.read_log(table.assign(**columns), observation=list(table))
    assert_right(opegym.compare(log, {"less": LESS}).gain("less"), -0.15, 0.2)


@pytest.mark.slow
def test_rows_that_were_sampled_by_their_reward_leave_no_bias():
    gaps = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x, luck = rng.normal(size=(2, 10_000))
        dose = x / 2 + luck
        table = pd.DataFrame(
            {"x": x, "action": dose, "reward": rng.random(10_000) < expit(x + dose - 3)}
        )
        table = table[table.reward | (rng.random(10_000) < 0.2)].assign(
            w=lambda t: 5 - 4 * t.reward
        )
        log = opegym.read_log(table, observation="x", weight="w")
        truth = np.mean(expit(x + dose - 2.7) - expit(x + dose - 3))
        more = opegym.Shift(lambda action, observation: action + 0.3)
        gaps.append(opegym.compare(log, {"more": more}).gain("more").value - truth)
    assert abs(np.mean(gaps)) < 3 * np.std(gaps) / np.sqrt(20)


def test_a_shift_is_a_baseline_for_improve():
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=2000), rng.integers(2, size=2000)
    table = pd.DataFrame({"x": x, "action": action, "reward": rng.normal(action * np.sign(x))})
    opposite = opegym.Shift(lambda action, observation: 1 - action)
    found = opegym.improve(opegym.read_log(table, observation="x"), baseline=opposite)
    assert_right(found.gain, 0.5, 0.3)
    assert [rule.gain.verdict for rule in found.rules] == ["unidentified"] * 2


def test_a_confounder_that_is_left_out_is_found():
    table = doses().rename(columns={"x": "severity"})
    estimate = opegym.evaluate(opegym.read_log(table), LESS)
    assert estimate.verdict != "supported" and "unused-confounder" in codes(estimate)


@pytest.mark.parametrize("recorded", [False, True])
def test_one_of_several_treatments_is_turned_on(recorded):
    table = treatments()
    if recorded:
        chance = 0.3 + 0.4 * table.call
        table["propensity"] = np.where(table.mail, chance, 1 - chance) / 4
    log = opegym.read_log(table, action=["mail", "call", "gift"])
    mailed = table[table.mail == 1].groupby(["call", "gift"]).reward.mean()
    standardised = mailed @ table.groupby(["call", "gift"]).size() / len(table)
    estimate = opegym.evaluate(log, opegym.Shift(lambda a, o: {"mail": 1}))
    assert_right(estimate, standardised, 0.16)
    assert estimate.value == pytest.approx(standardised, abs=0.005)


def test_one_of_several_doses_is_changed_by_name():
    log = opegym.read_log(doses().rename(columns={"action": "a", "x": "b"}), action=["a", "b"])
    assert_right(opegym.evaluate(log, opegym.Shift(lambda a, o: {"a": a["a"] - 0.5})), 0.8, 0.15)
    both = opegym.Shift(lambda a, o: {"a": a["a"] - 0.5, "b": a["b"] + 0.1})
    with pytest.raises(opegym.NotApplicableError, match="only one of several doses"):
        opegym.evaluate(log, both)


@pytest.mark.slow
@pytest.mark.parametrize("levels", [False, True])
@pytest.mark.parametrize("history", [None, 1])
def test_a_shift_acts_at_each_of_a_few_steps(levels, history):
    def run(rng, people, change):
        x, steps = rng.normal(size=people), []
        for step in range(3):
            action = 1 + 0.4 * x + rng.normal(size=people)
            action = change(np.rint(action).clip(0, 2).astype(int) if levels else action, x)
            reward = rng.normal(x + 0.3 * action, 0.5)
            columns = {"x": x, "action": action, "reward": reward}
            steps.append(pd.DataFrame(columns).assign(episode=range(people), step=step))
            x = rng.normal(0.5 * x - 0.4 * action, 0.7)
        return pd.concat(steps)

    def change(action, x):
        return np.minimum(action + (x > 0), 2) if levels else action + 0.3

    rng = np.random.default_rng(3)
    log = opegym.read_log(run(rng, 1500, lambda action, x: action), observation="x")
    truth = run(rng, 300_000, change).reward.sum() / 300_000
    assert_right(opegym.evaluate(log, opegym.Shift(change), history=history), truth, 0.35)


def test_units_weights_groups_and_shards_compose_with_a_shift(tmp_path):
    table = doses(4, 2000).assign(person=np.arange(2000) // 2, north=lambda t: t.x > 0)
    table["w"] = 1 + table.north  # Then x has the mean 0.266, and its square still 1.
    truth = 0.8 + 0.266 * (1 + 0.5 - 0.2 * 2 * 1.5 * 0.5)
    table.to_parquet(tmp_path / "log.parquet", row_group_size=500)
    keywords = {"observation": "x", "unit": "person", "weight": "w"}
    estimate = opegym.evaluate(opegym.read_log(table, **keywords), LESS, by="north")
    assert_right(estimate, truth, 0.16)
    assert 0.8 - 0.798 * 1.2 in estimate.groups[False].value.interval
    scanned = opegym.evaluate(opegym.scan_log(tmp_path / "log.parquet", **keywords), LESS)
    assert scanned.interval == pytest.approx(estimate.interval)


def test_a_shift_is_compared_and_reported(tmp_path):
    log = opegym.read_log(doses(5, 1500), observation="x")
    report = opegym.report(log, policies={"less": LESS})
    report.save(tmp_path / "page.html")
    assert_right(report.comparison.gain("less"), 0.8 - 0.95, 0.06)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda a, o: {"mail": a["mail"] + 1}, {}, "one of the log's actions"),
        (lambda a, o: {"post": 1}, {}, "action column 'post'"),
        (lambda a, o: o["age"], {}, "fails on one action"),
        (lambda a, o: {"mail": np.random.default_rng().integers(2)}, {}, "must not be random"),
        (lambda a, o: a, {"method": "pdis"}, "Use 'wdr'"),
        (lambda a, o: a, {"method": "model"}, "Use 'wdr'"),
    ],
)
def test_a_shift_that_cannot_be_valued_says_why(change, options, message):
    log = opegym.read_log(treatments(rows=200), action=["mail", "call", "gift"])
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.evaluate(log, opegym.Shift(change), **options)
