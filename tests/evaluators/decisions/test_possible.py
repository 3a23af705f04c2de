import dataclasses

import numpy as np
import pytest

import opegym
from opegym_evaluators.estimators.methods import METHODS
from support import codes, log_of, toy_text


@dataclasses.dataclass
class Fixed(opegym.Estimator):
    score: opegym.Score

    def estimate(self, data, nuisances):
        return self.score


def errands(step_reward, last_reward, count=40, **keywords):
    """Episodes of 2 to 5 steps, and one of 9, whose last step pays differently."""
    lengths = [*(2 + np.arange(count - 1) % 4), 9]
    episodes = [[(0, 0, step_reward, 1)] * (n - 1) + [(0, 0, last_reward, 1)] for n in lengths]
    return log_of(episodes, **keywords)


@pytest.mark.parametrize(
    ("log", "options", "expected"),
    [
        (errands(-1, 20, horizon=10), {}, (-10, 20)),
        (errands(1, -100, horizon=10), {}, (-100, 10)),
        (errands(-1, 20, horizon=10), {"reward_range": (-2, 50)}, (-20, 50)),
        (errands(-1, 20, count=5, horizon=10), {}, (-10, 200)),
        (errands(1, 2, horizon=10), {}, (1, 20)),
        (errands(1, 2), {}, (1, 18)),
        (errands(1, 2), {"gamma": 0.5}, (1, 4 - 2**-7)),
    ],
)
def test_an_interval_is_cut_to_the_returns_that_are_possible(log, options, expected):
    vague = Fixed(opegym.Score(1.0, np.array([1e6, -1e6])))
    assert opegym.evaluate(log, 0, method=vague, **options).interval == expected


@pytest.mark.slow
def test_auto_promises_no_more_than_one_fare_on_taxi():
    env = toy_text("Taxi")
    log = opegym.collect(env, "uniform", 400, seed=0)
    q = np.zeros((500, 6))
    moves = np.array([[env.unwrapped.P[s][a][0][1:] for a in range(6)] for s in range(500)])
    for _ in range(30):
        q = moves[..., 1] + (1 - moves[..., 2]) * q.max(axis=1)[moves[..., 0].astype(int)]
    best = np.eye(6)[q.argmax(axis=1)]
    chosen = opegym.evaluate(log, best, learned=True)
    named = opegym.evaluate(log, best, learned=True, method=chosen.method)
    assert chosen.interval.high == 20
    assert (chosen.value, chosen.interval) == (named.value, named.interval)
    assert opegym.true_value(env, best) in chosen.interval
    assert any("last step pays more than 0" in text for text in chosen.assumptions)


@pytest.mark.parametrize("value", [1.01, 50.0])
def test_auto_shows_the_nearest_possible_value_and_a_named_method_its_formula(monkeypatch, value):
    for name in ("model", "wdr"):
        kind = type(METHODS[name])

        def overshooting(*arguments, honest=kind.estimate):
            return dataclasses.replace(honest(*arguments), value=value)

        monkeypatch.setattr(kind, "estimate", overshooting)
    rng = np.random.default_rng(0)
    log = log_of([[(0, rng.integers(2), rng.integers(2), 0.5)] for _ in range(300)])
    chosen, named = opegym.evaluate(log, "uniform"), opegym.evaluate(log, "uniform", method="model")
    assert (named.value, chosen.diagnostics["formula_value"]) == (value, value)
    assert (chosen.value, chosen.interval.high, chosen.verdict) == (1, 1, "doubtful")
    assert 0 <= chosen.interval.low <= 1 - named.interval.width / 2.1
    assert "impossible-value" in codes(chosen)
    assert [check.name for check in chosen.checks].count("impossible-value") == 1
