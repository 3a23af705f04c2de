import itertools

import numpy as np
import pytest
from scipy.optimize import linprog

import opegym
from opegym.api import estimands
from opegym_evaluators.inference.sensitivity import Sensitivity
from support import codes, log_of, random_mdp, random_table


def sensitivity_of(log, policy, **options):
    return Sensitivity(estimands(log, {"": policy}, options)[""])


def test_the_fixture_on_exact_probabilities():
    episodes, chances = [], []
    for start, path in itertools.product(
        (0, 1), itertools.product(itertools.product((0, 1), repeat=2), repeat=5)
    ):
        state, chance, steps = start, 0.5, []
        for action, following in path:
            treats, rises = (
                (1 + np.arange(2)) / 3,
                0.4 + 0.2 * state - 0.3 * np.arange(2) + 0.3 * action,
            )
            chance *= np.mean(
                (treats if action else 1 - treats) * (rises if following else 1 - rises)
            )
            steps.append((state, action, float(following), None))
            state = following
        episodes.append(steps), chances.append(chance)
    bounds, weight = (
        sensitivity_of(log_of(episodes, reward_range=(0, 1)), 1),
        np.array(chances),
    )
    for bound, at_two, breakdown in (
        (bounds.memoryless, (2.282368, 3.634951), 1.666667),
        (bounds.persistent, (1.033861, 4.492506), 1.175311),
    ):
        assert bounds.both_ends(bound, 1, weight) == pytest.approx((3.09376, 3.09376), abs=1e-6)
        assert bounds.both_ends(bound, 2, weight) == pytest.approx(at_two, abs=1e-6)
        assert bounds.both_ends(bound, breakdown, weight).low == pytest.approx(2.5, abs=1e-5)
    assert bounds.both_ends(bounds.assumption_free, 1, weight) == pytest.approx(
        (0.59158, 4.62283), abs=1e-5
    )


def test_a_confounder_with_memory_breaks_the_memoryless_bound():
    six = [(0, 0), (0, 0), (0, 1), (1, 0), (1, 1), (1, 1)]
    log = log_of(
        [[(0, a, 0.0, None), (a, 1, float(u), None)] for u, a in six] * 500, reward_range=(0, 1)
    )
    found = {
        kind: opegym.evaluate(log, 1, method="bounds", odds_ratio=2, confounder=kind)
        for kind in ("memoryless", "persistent")
    }
    assert found["memoryless"].diagnostics["memoryless_bound"] == pytest.approx((2 / 3, 2 / 3))
    assert found["persistent"].diagnostics["persistent_bound"] == pytest.approx((0.5, 0.8))
    assert found["persistent"].diagnostics["assumption_free_bound"] == pytest.approx((1 / 3, 4 / 3))
    assert 0.5 in found["persistent"].interval
    assert 0.5 not in found["memoryless"].interval
    assert (found["persistent"].verdict, codes(found["persistent"])) == (
        "unidentified",
        {"bound-only"},
    )
    breakdown = found["persistent"].diagnostics["breakdown_odds_ratio"]
    assert breakdown == pytest.approx(2, abs=1e-3)


def test_one_step_of_the_memoryless_bound_equals_a_linear_program():
    rewards = np.random.default_rng(0).normal(size=30)
    log = log_of([[(0, 1, r, None)] for r in rewards] + [[(0, 0, 0.0, None)]] * 20)
    best = linprog(
        rewards / 30, A_eq=np.ones((1, 30)), b_eq=[30], bounds=(0.6 + 0.4 / 3, 0.6 + 0.4 * 3)
    )
    bounds = sensitivity_of(log, 1)
    assert bounds.both_ends(bounds.memoryless, 3).low == pytest.approx(best.fun)


def test_without_confounding_the_bounds_are_the_plain_estimates_on_unequal_episodes():
    rng = np.random.default_rng(0)
    log, policy = opegym.collect(random_mdp(rng), "uniform", 2000, seed=0), random_table(rng, 3, 2)
    bounds = sensitivity_of(log, policy, gamma=0.9)
    for bound, options in (
        (bounds.memoryless, {"method": "model", "pool": False}),
        (bounds.persistent, {"method": "wpdis", "propensity": "estimated"}),
    ):
        value = opegym.evaluate(log, policy, gamma=0.9, **options).value
        assert bounds.both_ends(bound, 1) == pytest.approx((value, value))


@pytest.mark.parametrize("seed", range(5))
def test_bounds_hold_the_truth_at_the_true_odds_ratio(seed):
    rng = np.random.default_rng(seed)
    env = random_mdp(rng, states=4, horizon=3, emissions=np.ones((4, 1)), reward_noise=0)
    treats = rng.uniform(0.35, 0.65, 4)
    log = opegym.collect(
        env, opegym.StatePolicy(np.column_stack([1 - treats, treats])), 1000, seed=seed
    )
    odds = treats / (1 - treats)
    narrow, free = (
        opegym.evaluate(log, [0.2, 0.8], method="bounds", odds_ratio=g)
        for g in (odds.max() / odds.min(), None)
    )
    assert opegym.true_value(env, [0.2, 0.8]) in narrow.interval
    assert narrow.interval.width < free.interval.width
