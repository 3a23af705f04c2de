import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_evaluators.data import Batch
from opegym_evaluators.improve.tables import plan_in_tables
from opegym_evaluators.options import Options


def read(table):
    return opegym.read_log(table, observation="segment", action_mask="allowed")


def planned(table):
    rules = plan_in_tables(Batch(read(table)), Options()).to_pandas()
    return rules.query("basis == 'learned'")["action"].tolist()


def calls(rows=1200, seed=0):
    """A call adds 1, and those who may not be called earn 3 more anyway."""
    rng = np.random.default_rng(seed)
    eligible = rng.random(rows) < 0.5
    call = eligible & (rng.random(rows) < 0.5)
    table = pd.DataFrame({"segment": rng.choice(["a", "b"], rows)})
    return table.assign(
        action=np.where(call, "call", "none"),
        propensity=np.where(eligible, 0.5, 1),
        allowed=np.where(eligible, "call|none", "none"),
        reward=rng.normal(3 * ~eligible + call, 0.3),
    )


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("dropped", [[], ["propensity"]])
def test_actions_are_compared_where_both_were_allowed(steps, dropped):
    table = calls().assign(episode=np.arange(1200) // steps).drop(columns=dropped)
    found = opegym.improve(read(table))
    assert found.route == "table"
    assert found.policy.to_pandas()["action"].tolist() == ["call", "call"]
    assert found.safe


@pytest.mark.slow
def test_the_interval_covers_the_gain_under_masks():
    gains = [opegym.improve(read(calls(600, seed))).gain for seed in range(20)]
    assert sum(0.25 in gain.interval for gain in gains) >= 17


def test_an_action_pays_for_the_choice_that_it_takes_away():
    # The only coupon earns 1 at once, or 3 at the next step.
    early, late = np.random.default_rng(0).random((2, 400)) < 0.5
    used = np.column_stack([early, late & ~early])
    may = np.column_stack([np.ones(400, dtype=bool), ~early])
    table = pd.DataFrame({"episode": np.arange(800) // 2, "segment": ["new", "old"] * 400})
    table = table.assign(
        action=np.where(used.ravel(), "coupon", "none"),
        allowed=np.where(may.ravel(), "coupon|none", "none"),
        reward=(used * [1.0, 3.0]).ravel(),
    )
    policy, both = plan_in_tables(Batch(read(table)), Options()), {"coupon": True, "none": True}
    assert policy.act(["new", "old"], step=[0, 1], allowed=both).tolist() == ["none", "coupon"]


def test_a_third_action_that_sways_the_logger_does_not_bias_a_pair():
    # Mail beats a call by 0.5. Where a visit is allowed, all earn 5 more and the logger calls.
    rng = np.random.default_rng(0)
    near = rng.random(2000) < 0.5
    there = rng.choice(["call", "mail", "visit"], 2000, p=[0.8, 0.1, 0.1])
    action = np.where(near, there, rng.choice(["call", "mail"], 2000, p=[0.1, 0.9]))
    table = pd.DataFrame({"segment": "a", "action": action}).assign(
        allowed=np.where(near, "call|mail|visit", "call|mail"),
        reward=rng.normal(5 * near + 0.5 * (action == "mail"), 0.3),
    )
    assert planned(table) == ["mail"]


def test_masks_that_seldom_recur_still_rank_the_actions():
    # Later letters are better, and everything earns 20 less where the best is allowed.
    rng, letters = np.random.default_rng(0), np.array(list("abcdefghijkl"))
    allowed = rng.random((3000, 12)) < 0.5
    allowed[:, 0] = True
    action = (rng.random(allowed.shape) * allowed).argmax(axis=1)
    table = pd.DataFrame({"segment": "a", "action": letters[action]}).assign(
        allowed=["|".join(letters[row]) for row in allowed],
        reward=rng.normal(3 * action - 20 * allowed[:, -1], 0.3),
    )
    assert planned(table) == ["l"]


def test_the_table_of_observations_names_the_mask_in_its_refusal():
    with pytest.raises(opegym.OpegymError, match="action mask varies"):
        opegym.observation_table(read(calls()), "none")
