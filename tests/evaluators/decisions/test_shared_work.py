"""A comparison skips work only where the result stays the same."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import opegym


def table(rows=600):
    rng = np.random.default_rng(0)
    action, (x, noise, harm) = rng.integers(2, size=rows), rng.normal(size=(3, rows))
    columns = {"x": x, "state": 1 * (x > 0), "action": action, "harm": harm}
    return pd.DataFrame(columns).assign(reward=noise + action * (x > 0))


@pytest.mark.parametrize("minimize", [False, True])
def test_real_differences_are_those_whose_intervals_exclude_zero(minimize):
    log = opegym.read_log(table().assign(propensity=0.5), observation="state")
    chances = itertools.product((0.1, 0.9), (0.1, 0.2, 0.9))
    policies = {f"{a} {b}": [[1 - a, a], [1 - b, b]] for a, b in chances}
    found = opegym.compare(log, policies, minimize=minimize)
    pairs = {pair: found.difference(*pair) for pair in itertools.combinations(found.ranking, 2)}
    real = [pair for pair, e in pairs.items() if e.verdict == "supported" and 0 not in e.interval]
    assert found.real_differences == real
    assert 0 < len(real) < len(pairs)


def test_guardrails_share_the_fit_of_the_logger():
    fits = []

    class Counting(LogisticRegression):
        def fit(self, inputs, labels):
            fits.append(len(labels))
            return super().fit(inputs, labels)

    log = opegym.read_log(table(), observation="x")
    options = {"method": "wis", "propensity_model": Counting(), "folds": 2}
    found = opegym.compare(log, {"treat": 1}, guardrails={"harm": ("lower", 1)}, **options)
    assert len(fits) == 2
    alone = opegym.evaluate(log, 1, outcome="harm", **options)
    assert found.guardrails["harm"]["treat"].value.value == pytest.approx(alone.value)
