import tracemalloc

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym.targets import target_policy
from opegym_core.policies.replay import replay
from opegym_evaluators.data import Batch
from opegym_evaluators.data.estimand import Target

ROWS, ITEMS = 20_000, 2000
SLOTS = ["s1", "s2", "s3", "s4", "s5"]


def act(log, form):
    """Return the chances of the logged actions, one draw a row, and the peak of memory in MB."""
    rng, taken, drawn = np.random.default_rng(0), [], []
    tracemalloc.start()
    try:
        policy = target_policy(log, form)
        for rows, situations in replay(policy, log):
            taken.append(policy.action_probability(situations, log.action[rows]))
            drawn.append(policy.draw_actions(situations, rng))
        peak = tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
    return np.concatenate(taken), np.concatenate(drawn), peak


@pytest.fixture(scope="module")
def shop():
    rng = np.random.default_rng(0)
    user = rng.permutation(ROWS) % ITEMS
    rows = {"observation": user, "action": rng.integers(ITEMS, size=ROWS), "reward": 0.0}
    return opegym.read_log(pd.DataFrame(rows | {"same": user}), actions=ITEMS)


def test_an_action_for_each_user_builds_no_rows(shop):
    forms = ["same", shop.observation, np.arange(ITEMS), lambda o: o, lambda df: df.same]
    for form in [*forms, lambda o: {o: 1.0}, {user: user for user in range(ITEMS)}]:
        taken, drawn, peak = act(shop, form)
        assert (taken == (shop.action == shop.observation)).all()
        assert (drawn == shop.observation).all()
        assert peak < 8  # One block of rows over all items takes 16.


@pytest.mark.parametrize("form", ["uniform", 7, np.full(ITEMS, 1 / ITEMS)])
def test_a_constant_builds_no_rows(shop, form):
    assert act(shop, form)[2] < 8


def test_full_rows_come_in_small_blocks(shop):
    taken, _, peak = act(shop[:5000], lambda o: np.full(ITEMS, 1 / ITEMS))
    assert taken == pytest.approx(1 / ITEMS)
    assert peak < 100


def test_one_seed_draws_the_same_however_the_policy_is_written(shop):
    row = np.zeros(ITEMS)
    row[[3, 9]] = 0.25, 0.75
    forms = [row, lambda o: {9: 0.75, 3: 0.25}, lambda o: row]
    first, *others = (act(shop[:500], form)[1] for form in forms)
    assert all((drawn == first).all() for drawn in others)
    assert (first == 9).mean() == pytest.approx(0.75, abs=0.06)


def slates(items):
    shown = np.random.default_rng(0).integers(items, size=(3000, 5))
    shown[:40] = [1, 0, 1, 1, 0]
    new = dict(zip("abcde", [1, 0, 1, 1, 0], strict=True))
    frame = pd.DataFrame(shown, columns=SLOTS).assign(reward=shown[:, 0], **new)
    return opegym.read_log(frame, action=SLOTS)


@pytest.mark.parametrize("items", [2, 100])
@pytest.mark.parametrize(
    "form",
    [
        (1, 0, 1, 1, 0),
        ["1", "0", "1", "1", "0"],
        dict(zip(SLOTS, [1, 0, 1, 1, 0], strict=True)),
        {(1, 0, 1, 1, 0): 1},
        lambda o: [1, 0, 1, 1, 0],
        lambda o: {(1, 0, 1, 1, 0): 1},
        lambda o: {"s5": 0, "s4": 1, "s3": 1, "s2": 0, "s1": 1},
        list("abcde"),
        dict(zip(SLOTS, "abcde", strict=True)),
        lambda df: df[list("abcde")],
        np.tile([1, 0, 1, 1, 0], (3000, 1)),
    ],
)
def test_ways_of_writing_a_slate(items, form):
    log = slates(items)
    taken, drawn, peak = act(log, form)
    assert (taken == (log.action == [1, 0, 1, 1, 0]).all(axis=1)).all()
    assert (drawn == [1, 0, 1, 1, 0]).all()
    assert peak < 20


def test_uniform_slates():
    taken, drawn, _ = act(slates(100), "uniform")
    assert taken * 100**5 == pytest.approx(1)
    assert drawn.mean(axis=0) == pytest.approx([49.5] * 5, abs=2)


@pytest.mark.parametrize("form", [np.eye(32)[22], lambda o: np.eye(32)[22]])
def test_a_row_over_all_slates_keeps_its_reading(form):
    assert (act(slates(2), form)[1] == [1, 0, 1, 1, 0]).all()


def test_a_bad_slate_is_named():
    with pytest.raises(opegym.OpegymError, match=r"slot 's2'.*found 7"):
        target_policy(slates(2), (1, 7, 1, 1, 0))
    with pytest.raises(opegym.OpegymError, match="each of its 5 slots"):
        target_policy(slates(2), lambda o: (1, 0))


@pytest.mark.parametrize("observation", [[0.5, 1.5, 2.7], [0, 1, 1]])
@pytest.mark.parametrize("form", [[0.2] * 5, np.full((3, 5), 0.2), lambda o: [0.2] * 5])
def test_probabilities_for_unseen_actions_ask_for_their_declaration(observation, form):
    log = opegym.read_log({"observation": observation, "action": [0, 1, 1], "reward": [0, 0, 0]})
    with pytest.raises(opegym.OpegymError, match=r"5 probabilities.* 2 actions.*actions=5"):
        target_policy(log, form)


def test_rows_over_all_actions_come_in_small_blocks():
    table = {"observation": np.linspace(0, 1, 300), "action": [0] * 300, "reward": [0] * 300}
    log = opegym.read_log(table, actions=20_000)
    target = Target(Batch(log), target_policy(log, lambda o: 7), None)
    assert max(block.nbytes for _, block in target.probability_blocks()) <= 2**24


def test_a_vast_empty_table_is_never_counted():
    rng = np.random.default_rng(0)
    rows = {"episode": np.arange(ROWS) // 5, "reward": rng.normal(1, size=ROWS)}
    rows |= {name: rng.integers(ITEMS, size=ROWS) for name in ("observation", "action")}
    log = opegym.read_log(pd.DataFrame(rows).assign(propensity=1 / ITEMS), actions=ITEMS)
    with pytest.raises(opegym.OpegymError, match=r"2,000 actions.*nearly all unvisited.*'wpdis'"):
        opegym.evaluate(log, "uniform", method="model")
    estimate = opegym.evaluate(log, "uniform")
    assert estimate.verdict == "supported"
    assert estimate.value == pytest.approx(log.returns().mean())
