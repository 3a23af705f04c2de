"""Doses, many items and slates."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import opegym
from opegym_evaluators.data.kernel import Kernel
from support import codes, slate_log


def dose_log(rng, recorded=True, rows=3000):
    """A dose d is worth -(d - x)², and x is standard normal."""
    x = rng.normal(size=rows)
    logger = stats.norm(x / 2, 1.2)
    dose = logger.rvs(random_state=rng)
    table = {"x": x, "action": dose, "reward": rng.normal(size=rows) - (dose - x) ** 2}
    table |= {"propensity": logger.pdf(dose)} if recorded else {}
    return opegym.read_log(pd.DataFrame(table), observation="x")


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("target", "truth"), [(0.5, -1.25), (stats.norm(0, 0.5), -1.25)])
@pytest.mark.slow
def test_intervals_for_a_dose_cover(recorded, target, truth):
    rng = np.random.default_rng(0)
    found = [opegym.evaluate(dose_log(rng, recorded), target) for _ in range(10)]
    assert sum(truth in each.interval for each in found) >= 8
    assert sum(each.verdict == "supported" for each in found) >= 8


def test_the_targets_draws_do_not_follow_a_log_made_with_the_same_seed():
    log = dose_log(np.random.default_rng(0))
    values = [opegym.evaluate(log, stats.norm(0, 0.5), seed=seed).value for seed in range(3)]
    assert np.ptp(values) < 0.05


def test_the_interval_holds_the_bias_of_a_wide_kernel():
    log = dose_log(np.random.default_rng(0), rows=50_000)
    found = opegym.evaluate(log, 0.5, method="wpdis", bandwidth=1.2)
    assert found.value == pytest.approx(-1.25 - 1.2**2 / 5, abs=0.08)  # The kernel's variance.
    assert -1.25 in found.interval


def test_a_dose_beyond_the_log_is_not_supported():
    assert opegym.evaluate(dose_log(np.random.default_rng(0)), 9.5).verdict != "supported"


@pytest.mark.parametrize("wanted", [0.0, 0.1, 0.5])
def test_the_kernel_keeps_its_mass_within_the_logged_doses(wanted):
    doses = np.linspace(0, 1, 2001)[:, None]
    densities = Kernel(*np.array([[0.3], [0], [1]])).densities(doses, np.full_like(doses, wanted))
    assert integrate.trapezoid(densities, doses[:, 0]) == pytest.approx(1, abs=1e-4)


def test_many_items_share_one_model():
    rng, rows = np.random.default_rng(0), 20_000
    x, item = rng.normal(size=rows), rng.integers(2000, size=rows)
    table = {"x": x, "action": item, "propensity": 1 / 2000, "reward": 3 * x + item % 2}
    log = opegym.read_log(pd.DataFrame(table), observation="x", actions=range(2000))
    even_items = np.tile([1 / 1000, 0], 1000)
    found, plain = (
        opegym.evaluate(log, even_items, method=m, level=0.999) for m in ("auto", "wis")
    )
    assert (0 in found.interval, found.verdict) == (True, "supported")
    assert found.interval.width < 0.8 * plain.interval.width


@pytest.mark.slow
def test_fitted_propensities_of_many_features_leave_a_narrow_interval():
    rng, rows = np.random.default_rng(0), 1200
    features, action = rng.normal(size=(rows, 60)), rng.integers(5, size=rows)
    table = pd.DataFrame(features).add_prefix("f")
    columns = list(table)
    table = table.assign(action=action, reward=1.0 * (rng.random(rows) < 0.2 + 0.1 * action))
    log = opegym.read_log(table, observation=columns)
    found = opegym.evaluate(log, "4")
    known = opegym.evaluate(opegym.read_log(table.assign(propensity=0.2)), "4")
    assert found.verdict == "supported"
    assert found.interval.width < 1.25 * known.interval.width


@pytest.mark.slow
def test_intervals_for_a_slate_cover():
    rng = np.random.default_rng(0)
    found = [opegym.evaluate(slate_log(rng, rows=600), (1, 1)) for _ in range(60)]
    assert {each.method for each in found} == {"pseudo-inverse"}
    assert sum(3 in each.interval for each in found) >= 53
    assert sum(each.verdict == "supported" for each in found) >= 54


def rankings(rng, repeats=40):
    """Every ranking of three of five items, equally often. The reward adds up over the slots."""
    items = rng.permutation(np.tile(list(itertools.permutations(range(5), 3)), (repeats, 1)))
    return pd.DataFrame(items, columns=["s1", "s2", "s3"]).assign(reward=items @ [1, 0.5, 0.25])


@pytest.mark.parametrize("propensity", [["slot"] * 3, "whole"])
@pytest.mark.parametrize(
    "target", [(4, 3, 2), lambda seen: {(4, 3, 2): 1}, lambda seen: {"s1": 4, "s2": 3, "s3": 2}]
)
def test_a_ranking_without_noise_gets_its_value(propensity, target):
    table = rankings(np.random.default_rng(0), repeats=60).assign(slot=1 / 5, whole=1 / 60)
    log = opegym.read_log(table, action=["s1", "s2", "s3"], propensity=propensity)
    assert opegym.evaluate(log, target).value == pytest.approx(6, abs=0.01)


def test_items_that_earn_more_together_are_noticed():
    found = opegym.evaluate(slate_log(np.random.default_rng(0), together=3.0), (1, 1))
    assert (found.verdict, "slots-interact" in codes(found)) == ("doubtful", True)


def test_slates_are_compared_and_reported(tmp_path):
    log = slate_log(np.random.default_rng(0))
    report = opegym.report(log, policies={"both": (1, 1), "copy": (1, 1), "one": (0, 1)})
    assert report.comparison.difference("both", "copy").interval == (0, 0)
    assert 1 in report.comparison.difference("both", "one").interval
    report.save(tmp_path / "slates.html")
    assert "pseudo-inverse" in (tmp_path / "slates.html").read_text()


def test_people_who_keep_one_slate_do_not_discredit_its_propensities():
    rng = np.random.default_rng(0)
    person = np.arange(60).repeat(100)
    table = pd.DataFrame(rng.integers(5, size=(60, 2))[person], columns=["s1", "s2"])
    table = table.assign(person=person, chance=0.2, reward=rng.normal(size=6000))
    log = opegym.read_log(table, action=["s1", "s2"], propensity=["chance"] * 2, unit="person")
    assert "wrong-propensities" not in codes(opegym.evaluate(log, "uniform"))


def test_one_item_among_many_is_doubtful_by_its_weights_alone():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=2000), "action": rng.integers(200, size=2000)}
    table = pd.DataFrame(table).assign(propensity=1 / 200, reward=rng.normal(size=2000))
    found = opegym.evaluate(opegym.read_log(table, observation="x"), 7)
    assert (found.verdict, "low-sample-size" in codes(found)) == ("doubtful", True)
    assert "fqe" not in found.diagnostics["other_methods"]


def uniform_doses(rng, response):
    dose = rng.uniform(0, 4, 2000)
    table = {
        "action": dose,
        "propensity": 0.25,
        "reward": response(dose) + rng.normal(0, 0.5, 2000),
    }
    return opegym.read_log(pd.DataFrame(table))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "dose"), [(lambda d: -2 * abs(d - 2.5), 2.5), (lambda d: 3 * d / (0.3 + d), 0.0)]
)
def test_the_interval_holds_the_bias_at_a_kink_or_an_edge(response, dose):
    rng = np.random.default_rng(0)
    found = [opegym.evaluate(uniform_doses(rng, response), dose) for _ in range(20)]
    assert sum(response(dose) in each.interval for each in found) >= 17


def test_doses_outside_the_log_may_earn_anything():
    log = uniform_doses(np.random.default_rng(0), lambda dose: dose)
    inside, beyond = (opegym.evaluate(log, stats.norm(centre, 0.3)) for centre in (2, 3.5))
    assert codes(beyond) - codes(inside) == {"no-overlap"}
    assert beyond.interval.width > 0.04 * 2 * 4


@pytest.mark.slow
def test_intervals_cover_a_click_on_any_slot():
    rng, appeal, covered = np.random.default_rng(0), np.linspace(0.02, 0.35, 10), 0
    for _ in range(40):
        items = rng.integers(10, size=(5000, 3))
        clicked = (rng.random(items.shape) < appeal[items]).any(axis=1)
        table = pd.DataFrame(items, columns=["s1", "s2", "s3"]).assign(reward=1 * clicked, p=0.1)
        log = opegym.read_log(table, action=["s1", "s2", "s3"], propensity=["p"] * 3)
        covered += 1 - np.prod(1 - appeal[-3:]) in opegym.evaluate(log, (9, 8, 7)).interval
    assert covered >= 36


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "wdr", "fqe"])
def test_a_peak_that_the_outcome_model_flattens_is_within_the_interval(method):
    covered = 0
    for seed in range(4):
        rng = np.random.default_rng(seed)
        dose = rng.uniform(0, 10, 3000)
        reward = 3 * np.exp(-2 * abs(dose - 5)) + 0.1 * rng.normal(size=3000)
        rows = {"observation": rng.normal(size=3000), "action": dose, "reward": reward}
        log = opegym.read_log(pd.DataFrame(rows).assign(propensity=0.1))
        covered += 3 in opegym.evaluate(log, 5.0, method=method).interval
    assert covered >= 3
