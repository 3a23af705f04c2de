import numpy as np
import pytest

import opegym
from opegym_core.data import spaces
from opegym_core.policies.base import BasePolicy, Situations
from opegym_core.policies.forms import from_form
from support import assert_mean_near

ITEMS = 1_000_000


class EvenItems(BasePolicy):
    """It has no row over all the items, which would take 8 MB for each logged step."""

    def action_probability(self, situations, action):
        return (action % 2 == 0) * 2 / ITEMS

    def draw_actions(self, situations, rng):
        return 2 * rng.integers(ITEMS // 2, size=len(situations.step))


def test_weights_need_no_row_over_all_actions():
    item = np.random.default_rng(0).integers(ITEMS, size=5000)
    rows = {"action": item, "reward": item % 4, "propensity": np.full(5000, 1 / ITEMS)}
    estimate = opegym.evaluate(opegym.read_log(rows, actions=ITEMS), EvenItems(), method="wis")
    assert estimate.value == pytest.approx((item % 4)[item % 2 == 0].mean())
    assert 1 in estimate.interval


@pytest.mark.parametrize("actions", [spaces.grid(3), spaces.grid(2, 2)])
def test_draws_follow_the_probabilities(actions):
    row = np.arange(spaces.size(actions)) / np.arange(spaces.size(actions)).sum()
    policy, zeros = from_form(row, spaces.CONSTANT, actions), np.zeros(4000, dtype=int)
    situations = Situations(zeros, zeros, zeros, actions)
    drawn = policy.draw_actions(situations, np.random.default_rng(0))
    assert_mean_near(policy.action_probability(situations, drawn), row @ row)
