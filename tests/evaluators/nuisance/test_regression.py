"""The default outcome models."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import opegym
from opegym import api
from opegym_evaluators.nuisance import cross_fit
from opegym_evaluators.nuisance.logistic import FittedLogistic, Logistic
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.nuisance.regression import ridge


def log_with(mean, rng, rows=3000, items=2):
    features, action = rng.normal(size=(rows, 3)), rng.integers(items, size=rows)
    table = pd.DataFrame(features, columns=["x", "y", "z"])
    reward = mean(*features.T) * (1 + action) + rng.normal(size=rows) / 4
    table = table.assign(action=action, reward=reward, propensity=1 / items)
    return opegym.read_log(table, observation=["x", "y", "z"])


def test_ridge_solves_one_large_least_squares_problem(monkeypatch):
    penalties = {"item_slopes": [100.0], "shared_slopes": [2.0], "item_means": [3.0]}
    monkeypatch.setattr(ridge, "_PENALTIES", penalties)
    monkeypatch.setattr(cross_fit, "_MOST_SPLITS", 1)
    log = log_with(lambda x, y, z: x - y, np.random.default_rng(0), rows=150, items=4)
    found = linear_model(api.estimands(log, {"": "uniform"}, {})[""].data, 3, 0)
    seen = log.observation
    shared = np.column_stack([np.ones(150), (seen - seen.mean(axis=0)) / seen.std(axis=0)])
    columns = np.hstack([shared, *(shared * (log.action == item)[:, None] for item in range(4))])
    penalty = np.diag([1e-6, 2, 2, 2, *[3, 100, 100, 100] * 4])
    for fold in range(3):
        test = found.data.clusters.folds(3, 0) == fold
        train = columns[~test]
        solution = np.linalg.solve(train.T @ train + penalty, train.T @ log.reward[~test])
        assert found.held_out[test] == pytest.approx(columns[test] @ solution)


@pytest.mark.parametrize(
    ("mean", "suited"),
    [
        (lambda x, y, z: x - y, {"linear", "smooth"}),
        (lambda x, y, z: np.exp(-(x**2 + y**2 + z**2) / 2), {"smooth"}),
        (lambda x, y, z: 3.0 * (x > 0.3) * (y < 0), {"boosted"}),
    ],
)
def test_held_out_loss_chooses_the_model_that_suits(mean, suited):
    found = opegym.evaluate(log_with(mean, np.random.default_rng(0)), "uniform", method="dr")
    assert found.diagnostics["outcome_model"] in suited


def test_penalties_chosen_on_the_first_folds_do_as_well(monkeypatch):
    rng, rows, names = np.random.default_rng(0), 3000, [f"x{place}" for place in range(40)]
    features, action = rng.normal(size=(rows, 40)), rng.integers(3, size=rows)
    mean = (features * rng.normal(0.2, 0.1, size=(3, 40))[action]).sum(axis=1)
    table = pd.DataFrame(features, columns=names)
    table = table.assign(action=action, reward=mean + rng.normal(size=rows))
    errors = []
    for wide in (1000, 10):
        monkeypatch.setattr(ridge, "_WIDE", wide)
        log = opegym.read_log(table, observation=names)
        found = linear_model(api.estimands(log, {"": "uniform"}, {})[""].data, 5, 0)
        errors.append(np.mean((found.held_out - mean) ** 2))
    assert errors[1] < 1.1 * errors[0] < 0.1 * mean.var()


@pytest.mark.parametrize("classes", [2, 4])
def test_logistic_fits_in_one_search_are_scikit_learns(classes):
    rng = np.random.default_rng(0)
    inputs, weights = rng.normal(size=(600, 3)), rng.integers(3, size=(2, 600)) * 1.0
    label = (inputs @ rng.normal(size=(3, classes)) + rng.gumbel(size=(600, classes))).argmax(1)
    for slopes, weight in zip(Logistic(0.1).fit(inputs, label, weights), weights, strict=True):
        theirs = LogisticRegression(C=0.1).fit(inputs, label, weight).predict_proba(inputs)
        ours = FittedLogistic(Logistic(0.1), slopes).predict_proba(inputs)
        assert ours == pytest.approx(theirs, abs=0.005)
