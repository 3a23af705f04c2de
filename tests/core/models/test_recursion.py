import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from opegym_core.data import spaces
from opegym_core.models.recursion import Dynamics, backward, forward
from opegym_core.policies.tabulated import TabulatedPolicy
from support import SecondHot, random_table


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([np.array, sparse.csr_array]))
def test_both_recursions_equal_a_sum_over_trajectories(seed, hidden, matrix):
    rng, gamma, policy = np.random.default_rng(seed), 0.9, SecondHot()
    start, rewards = random_table(rng, 2), rng.normal(size=(2, 2))
    moves, seen = 0.8 * random_table(rng, 2, 2, 2), random_table(rng, 2, 2) if hidden else np.eye(2)
    expected = 0
    for length in (1, 2, 3):
        for path in itertools.product(np.ndindex(2, 2), repeat=length):
            chance, memory = start, 0
            for state, reading in path:
                action = reading & memory
                weight, memory = chance[state] * seen[state, reading], reading & (action == 0)
                chance = weight * moves[state, action]
            expected += gamma ** (length - 1) * weight * rewards[state, action]

    dynamics = Dynamics(rewards, matrix(moves.reshape(4, 2)), seen if hidden else None)
    tables = TabulatedPolicy(policy, spaces.grid(2), spaces.grid(2)).at
    stages = forward(start[None], lambda _: dynamics, tables, range(3), gamma)
    assert sum(stage.reward for stage in stages) == pytest.approx(expected)
    assert start @ backward(lambda _: dynamics, tables, 3, gamma)[0].v[0] == pytest.approx(expected)
