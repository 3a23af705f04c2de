import numpy as np
import pandas as pd
import pytest

import opegym
from opegym.targets import target_policy
from opegym_core.policies.columns import ColumnPolicy
from opegym_core.policies.replay import replay

ELIGIBLE = np.array([True, True, False, True, False, False])
TABLE = pd.DataFrame(
    {
        "episode": [2, 1, 2, 0, 1, 0],
        "step": [1, 0, 0, 1, 1, 0],
        "observation": ELIGIBLE.astype(int),
        "action": ["c", "a", "b", "c", "a", "b"],
        "reward": [3.0, 1, 2, 3, 1, 2],
        "action_mask": [[True, True, bool(eligible)] for eligible in ELIGIBLE],
    }
)
LOG = opegym.read_log(TABLE)


@pytest.mark.parametrize("form", ["uniform", lambda o: [1 / 3] * 3, np.full((6, 3), 1 / 3)])
def test_a_random_target_is_scaled_over_the_allowed_actions(form):
    policy = target_policy(LOG, form)
    _, situations = next(replay(policy, LOG))
    expected = LOG.action_mask / LOG.action_mask.sum(axis=1, keepdims=True)
    assert policy.obeys_masks
    assert "limited to the allowed actions" in policy.description
    assert policy.probability_rows(situations) == pytest.approx(expected)
    assert policy.action_probability(situations, LOG.action) == pytest.approx(expected.max(axis=1))


def test_a_limited_target_is_a_table_where_masks_follow_the_observation():
    by_hand = {0: {"a": 0.5, "b": 0.5}, 1: [1 / 3] * 3}
    assert not target_policy(LOG, by_hand).obeys_masks
    values = [opegym.evaluate(LOG, form, method="model").value for form in ("uniform", by_hand)]
    assert values[0] == pytest.approx(values[1])


def test_a_limited_matrix_is_still_known_only_on_the_rows():
    policy = target_policy(LOG, np.random.default_rng(0).dirichlet([1, 1, 1], 6))
    assert isinstance(policy, ColumnPolicy)
    assert policy.obeys_masks


def test_a_target_without_an_allowed_action_is_an_error():
    with pytest.raises(opegym.OpegymError, match=r"3 of 6 rows.*row 2 \(from 0\).*takes 'c'"):
        opegym.evaluate(LOG, "c")
