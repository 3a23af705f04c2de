"""The planner against a search over every history, and against the tiger problem's known answer."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from opegym_core.models.recursion import Dynamics
from opegym_evaluators.improve.policy_graph import Pomdp, plan

LISTEN, OPEN_LEFT, OPEN_RIGHT = range(3)


def random_pomdp(seed, steps=3, gamma=1.0, places=1):
    """Two hidden states and two readings in each place. Episodes may end, and the last step differs."""
    rng, states, actions = np.random.default_rng(seed), 2 * places, 2
    moves = rng.dirichlet(np.full(states, 0.4), states * actions)
    moves *= rng.uniform(0.8, 1, (len(moves), 1))
    emissions = np.kron(np.eye(places), [[0.8, 0.2], [0.3, 0.7]])
    guessing = np.tile(2 * np.eye(2), (places, 1))
    usual, last = (
        Dynamics(guessing + 0.5 * rng.normal(size=(states, actions)), moves, emissions)
        for _ in range(2)
    )
    allowed = np.ones((states, actions), dtype=bool)
    return Pomdp(rng.dirichlet(np.full(states, 5)), usual, last, 2, allowed, steps, True, gamma)


def over_histories(pomdp, found=None, mass=None, step=0, memory=0):
    """Return a plan's value, or with none the optimum, by walking the whole tree of histories."""
    if step == pomdp.steps:
        return 0.0
    mass = pomdp.start if mass is None else mass
    dynamics = pomdp.last if step + 1 == pomdp.steps else pomdp.usual
    actions, total = pomdp.allowed.shape[1], 0.0
    for seen, likelihood in enumerate(dynamics.emissions.T):
        options = [(action, 0) for action in np.flatnonzero(pomdp.allowed[seen])]
        if found is not None:
            table = found.tables[np.searchsorted(found.first_steps, step, side="right") - 1]
            action = table.ranking[memory, seen, 0]
            options = [(action, table.next_memory[memory, seen, action])]
        joint = mass * likelihood
        total += max(
            joint @ dynamics.rewards[:, action]
            + pomdp.gamma
            * over_histories(
                pomdp, found, joint @ dynamics.transitions[action::actions], step + 1, following
            )
            for action, following in options
        )
    return total


def planned(pomdp, tolerance=1e-9):
    return plan(pomdp, tolerance, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(8))
def test_it_finds_the_best_policy_of_the_history(seed):
    pomdp = random_pomdp(seed, steps=4, gamma=[1.0, 0.8][seed % 2])
    found = planned(pomdp)
    assert found.value == pytest.approx(over_histories(pomdp, found))
    assert found.value == pytest.approx(over_histories(pomdp), rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_with_places_it_comes_close(seed):
    """A memory is shared between places, so it blurs what the move to a place says of the state."""
    pomdp = random_pomdp(seed, places=3)
    found, optimum = planned(pomdp), over_histories(pomdp)
    assert found.value == pytest.approx(over_histories(pomdp, found))
    assert 0.99 * optimum <= found.value <= optimum + 1e-9


def test_sparse_tables_give_the_same_plan():
    pomdp = random_pomdp(0, places=3)
    usual, last = (
        Dynamics(x.rewards, sparse.csr_array(x.transitions), sparse.csr_array(x.emissions))
        for x in (pomdp.usual, pomdp.last)
    )
    in_sparse = planned(replace(pomdp, usual=usual, last=last))
    assert in_sparse.value == pytest.approx(planned(pomdp).value)


def test_it_plans_around_forbidden_actions():
    free = random_pomdp(1)
    pomdp = replace(free, allowed=np.array([[False, True], [True, True]]))
    found = planned(pomdp)
    assert over_histories(pomdp, found) == pytest.approx(over_histories(pomdp))
    assert found.value < over_histories(free) - 0.1


def tiger(steps, gamma, *, has_horizon):
    """Kaelbling, Littman and Cassandra (1998). States 2 and 3 follow a listen, and give a growl."""
    rewards = np.tile([[-1.0, -100, 10], [-1, 10, -100]], (2, 1))
    moves = np.zeros((4, 3, 4))
    moves[:, LISTEN, 2:], moves[:, OPEN_LEFT:, :2] = np.tile(np.eye(2), (2, 1)), 0.5
    emissions = np.array([[1, 0, 0], [1, 0, 0], [0, 0.85, 0.15], [0, 0.15, 0.85]])
    dynamics = Dynamics(rewards, moves.reshape(12, 4), emissions)
    start, allowed = np.array([0.5, 0.5, 0, 0]), np.ones((3, 3), dtype=bool)
    return Pomdp(start, dynamics, dynamics, 2, allowed, steps, has_horizon, gamma)


def test_the_tiger_is_heard_twice_more_on_one_side_before_a_door_is_opened():
    found = planned(tiger(300, 0.95, has_horizon=False), tolerance=1e-3)
    assert found.value == pytest.approx(19.3714, abs=1e-3)
    assert np.sort(found.beliefs[:, 0]) == pytest.approx([0.15, 0.5, 0.85], abs=1e-6)
    (table,), memory, actions = found.tables, 0, []
    for seen in (0, 1, 2, 1, 1):
        actions.append(table.ranking[memory, seen, 0])
        memory = table.next_memory[memory, seen, actions[-1]]
    assert actions == [LISTEN] * 4 + [OPEN_RIGHT]


def test_the_tiger_with_a_horizon():
    pomdp = tiger(4, 1.0, has_horizon=True)
    assert planned(pomdp).value == pytest.approx(over_histories(pomdp))


def test_a_tolerance_buys_a_smaller_controller():
    pomdp = random_pomdp(0, steps=5)
    best, small = planned(pomdp), planned(pomdp, tolerance=0.1)
    assert best.value - 0.1 <= small.value
    assert len(small.tables) * len(small.beliefs) < len(best.tables) * len(best.beliefs)


def test_a_long_horizon_keeps_its_last_step_apart():
    last = Dynamics(np.array([[0.0, 1e3]]), np.ones((2, 1)), np.ones((1, 1)))
    usual = replace(last, rewards=np.array([[1.0, 0]]))
    found = planned(Pomdp(np.ones(1), usual, last, 1, np.ones((1, 2), bool), 10**6, True, 1.0))
    assert found.first_steps == [0, 10**6 - 1]
    assert [table.ranking[0, 0, 0] for table in found.tables] == [0, 1]
