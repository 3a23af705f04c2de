"""`cross_validate`, against sums by hand and problems whose values are known."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import opegym
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.data import shards


def stores(seed=0, rows=1000, count=10, effect=0.0):
    """An offer of 1 earns `effect` in odd stores, and loses it in even ones."""
    rng = np.random.default_rng(seed)
    store, action = rng.integers(count, size=rows), rng.integers(2, size=rows)
    reward = rng.normal(effect * action * (2 * (store % 2) - 1))
    table = pd.DataFrame({"store": store, "action": action, "reward": reward, "propensity": 0.5})
    return table.assign(user=np.arange(rows) % 97, stands_for=1 + store % 2)


def read(table, **declared):
    return opegym.read_log(table, observation="store", **declared)


def best(part):
    return part.to_table().pivot_table("reward", "store", "action").idxmax(axis=1).to_dict()


@pytest.mark.parametrize("declared", [{}, {"unit": "user"}, {"weight": "stands_for"}])
@pytest.mark.parametrize("scanned", [False, True])
def test_each_row_is_scored_once_under_a_policy_that_never_saw_its_unit(
    declared, scanned, tmp_path, monkeypatch
):
    table, parts = stores().assign(row=np.arange(1000)), []
    log = read(table, **declared)
    if scanned:
        monkeypatch.setattr(shards, "MOST_STEPS", 900)
        table.to_parquet(tmp_path / "part-0.parquet")
        log = ShardedLog(tmp_path, rows_in_part=400, observation="store", **declared)

    def train(part):
        parts.append(part.to_table())
        return best(part)

    found = opegym.cross_validate(log, train, method="is", folds=4)
    key = declared.get("unit", "row")
    unseen = np.array([~table[key].isin(part[key]) for part in parts])
    sampled = ~unseen.all(axis=0)
    assert (unseen.sum(axis=0)[sampled] == 1).all()
    assert (len(parts), found.diagnostics["episodes"]) == (4, 1000)
    if sampled.all():
        chosen = [table.store.map(best(read(part))) for part in parts]
        earned = 2 * table.reward * (np.choose(unseen.argmax(axis=0), chosen) == table.action)
        weights = table.stands_for if "weight" in declared else None
        assert found.value == pytest.approx(np.average(earned, weights=weights))
    assert 0 in found.interval


@pytest.mark.parametrize(
    "train",
    [
        best,
        lambda part: opegym.improve(part, folds=1).policy,
        lambda part: (lambda chosen: lambda rows: rows["store"].map(chosen))(best(part)),
        lambda part: DecisionTreeClassifier().fit(
            pd.DataFrame({"store": [*best(part)]}), [*best(part).values()]
        ),
    ],
)
def test_any_form_of_policy_gets_its_value_gain_and_groups(train):
    log = read(stores(effect=1, count=4))
    found = opegym.cross_validate(log, train, by="store", baseline=1, level=0.99)
    assert (found.verdict, 0.5 in found.interval) == ("supported", True)
    assert 1 in found.groups[0].gain.interval
    assert 1 in found.groups[1].value.interval


@pytest.mark.slow
def test_noise_is_covered_although_the_folds_depend_on_each_other():
    logs = (read(stores(seed, rows=400)) for seed in range(40))
    assert sum(0 in opegym.cross_validate(x, best, method="wis").interval for x in logs) >= 37


@pytest.mark.parametrize("shifts", [False, True])
def test_a_dose_is_cross_validated(shifts):
    rng = np.random.default_rng(0)
    x, dose = rng.normal(size=1500), rng.uniform(-2, 2, 1500)
    table = {"x": x, "action": dose, "reward": rng.normal(-((dose - 0.5) ** 2), 0.3)}
    log = opegym.read_log(table | {"propensity": np.full(1500, 0.25)}, observation="x")

    def peak(part):
        a, b, _ = np.polyfit(part.action.ravel(), part.reward, 2)
        top = float(-b / (2 * a))
        return opegym.Shift(lambda given, _: (given + top) / 2) if shifts else top

    # Half of the way to the peak leaves a quarter of the mean squared distance, 4 / 3 + 1 / 4.
    assert shifts * -19 / 48 in opegym.cross_validate(log, peak).interval


@pytest.mark.parametrize(("method", "calls"), [("auto", 1), ("wdr", 5)])
def test_several_steps_get_folds_only_under_weights(method, calls):
    env, sizes = gym.make("Nonstationary-MDP-v0", horizon=3), []
    log = opegym.collect(env, "uniform", 600, seed=0)
    found = opegym.cross_validate(log, lambda x: sizes.append(len(x)) or "optimal", method=method)
    assert sizes == ([300] if calls == 1 else [480] * calls)
    assert (found.verdict, opegym.true_value(env, "optimal") in found.interval) == (
        "supported",
        True,
    )


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [(0, {}, "function"), (lambda part: None, {}, "None"), (best, {"learned": True}, "no learned")],
)
def test_bad_input_is_refused(train, options, message):
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.cross_validate(read(stores(rows=100)), train, **options)


def test_the_warning_on_a_fitted_target_points_here():
    log = read(stores(count=100, rows=3000))
    assert "cross_validate" in str(opegym.evaluate(log, best(log)).warnings)
