"""`improve` on several steps with features, against values that are known in closed form."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import OpegymError
from opegym.studies.generator import FAMILIES
from opegym.studies.generator.process import Process, pose
from opegym_core.files.shards import ShardedLog
from support import ROOT

STEPS, LEVEL = 6, 0.999
#: What a step earns from treating exactly where `need` is positive.
HALF_NORMAL = 1 / math.sqrt(2 * math.pi)


def visits(people=600, steps=STEPS):
    """Treating earns `need`, a standard normal number that is drawn afresh. The logger earns 0."""
    rng, rows = np.random.default_rng(0), people * steps
    need, treats = rng.normal(size=rows), rng.random(rows) < 0.5
    table = pd.DataFrame({"episode": np.arange(rows) // steps, "step": np.arange(rows) % steps})
    table = table.assign(need=need, ward=rng.choice(["east", "west"], rows))
    return table.assign(
        action=np.where(treats, "treat", "wait"), reward=rng.normal(treats * need, 0.3)
    )


def read(table, **declared):
    return opegym.read_log(table, observation=["need", "ward"], **declared)


def treats(policy, need, step=0, ward="east", **keywords):
    rows = pd.DataFrame({"need": need, "ward": ward, "step": step})
    return (policy.act(rows, **keywords) == "treat").tolist()


@pytest.fixture(scope="module")
def found():
    return opegym.improve(read(visits()), level=LEVEL)


def test_it_finds_the_best_rule_and_its_gain(found):
    assert (found.route, found.policy.kind, found.safe) == ("regime", "regime", True)
    assert STEPS * HALF_NORMAL in found.gain.interval
    assert treats(found.policy, [-50, -0.3, 0.3, 50]) == [False, False, True, True]
    assert "need >= " in str(found) and json.dumps(found.to_dict(), allow_nan=False)


def test_it_needs_the_step_and_takes_it_either_way(found):
    rows = pd.DataFrame({"need": [-1, 1], "ward": "west"})
    assert found.policy.act(rows, step=99).tolist() == ["wait", "treat"]
    with pytest.raises(OpegymError, match="depends on the step"):
        found.policy.act(rows)


@pytest.mark.parametrize("steps", [2, STEPS])
def test_a_saved_regime_acts_alike(steps, tmp_path):
    policy, rows = opegym.improve(read(visits(200, steps))).policy, visits(50, steps)
    policy.save(tmp_path / "policy.json")
    loaded = opegym.load_policy(tmp_path / "policy.json")
    assert loaded.act(rows).equals(policy.act(rows)) and str(loaded) == str(policy)


@pytest.mark.parametrize("version", [2, 3])
def test_the_stored_regime_keeps_opening(version):
    policy = opegym.load_policy(ROOT / f"tests/stored/policy-v{version}-regime.json")
    assert treats(policy, [-1, 1, -1, 1], [0, 0, 3, 3]) == [False, True, False, True]


def test_minimize_turns_the_rule_round_and_gamma_discounts_the_gain():
    low = opegym.improve(read(visits()), minimize=True, gamma=0.5, level=LEVEL)
    assert treats(low.policy, [-1, 1]) == [True, False]
    assert HALF_NORMAL * (2 - 2 * 0.5**STEPS) in low.gain.interval


@pytest.mark.slow
@pytest.mark.parametrize("steps", [3, STEPS])
@pytest.mark.parametrize(("gamma", "invests"), [(1, True), (0.2, False)])
def test_it_pays_now_to_earn_later_unless_time_is_short(steps, gamma, invests):
    table = visits(800, steps)
    treated = table.action == "treat"
    table["need"] = 0.2 * table.need + treated.groupby(table.episode).shift(fill_value=False)
    table["reward"] = np.random.default_rng(1).normal(2 * table.need - treated, 0.3)
    policy = opegym.improve(read(table), gamma=gamma).policy
    assert treats(policy, [0, 1], [0, steps - 1]) == [invests, False]


@pytest.mark.slow
@pytest.mark.parametrize("labels", [False, True])
def test_an_effect_that_the_next_observation_hides_is_planned_for(labels):
    table = visits(800, 8)
    treated = table.action == "treat"
    earlier = treated.groupby(table.episode).shift(2, fill_value=False)
    table["reward"] = np.random.default_rng(1).normal(3 * earlier - treated, 0.3)
    table["need"] = (table.need > 0).astype(int) if labels else table.need
    late = opegym.improve(read(table), level=LEVEL)
    assert treats(late.policy, [0, 1, 0], [0, 2, 7]) == [True, True, False]
    # Six treatments earn 2 each, and the last two lose 1. The logger gives half of them all.
    value = sum(np.multiply(treats(late.policy, 1, range(8)), [2] * 6 + [-1] * 2))
    assert late.safe and value >= 11 and value - 5 in late.gain.interval


def test_few_stages_get_a_rule_each():
    table = visits(800, 2)
    west = np.where(table.ward == "west", 1, -1) * (table.action == "treat")
    table.loc[table.step == 1, "reward"] = np.random.default_rng(1).normal(west, 0.3)[1::2]
    rules = opegym.improve(read(table)).policy.to_pandas()
    assert rules.steps.tolist() == ["0", "0", "1 on", "1 on"]
    assert [rule.split()[0] for rule in rules.rule] == ["need", "need", "ward", "ward"]


def test_depth_gives_a_policy_that_is_its_rules():
    shallow = opegym.improve(read(visits()), depth=1)
    threshold = float(shallow.policy.to_pandas().rule[0].removeprefix("need < "))
    assert shallow.safe and abs(threshold) < 0.2
    assert treats(shallow.policy, [threshold - 1e-9, threshold]) == [False, True]


@pytest.mark.parametrize("steps", [2, STEPS])
def test_it_keeps_out_of_where_the_logger_never_went(steps):
    table = visits(3600 // steps, steps)
    table.loc[table.need > 1, ["action", "reward"]] = "wait", 0.0
    careful = opegym.improve(read(table))
    assert careful.safe and treats(careful.policy, [0.7, 1.2, 2]) == [True, False, False]


@pytest.mark.parametrize("steps", [2, STEPS])
def test_masks_are_obeyed(steps):
    table = visits(3600 // steps, steps).assign(may_wait=True)
    table["may_treat"] = np.random.default_rng(1).random(len(table)) < 0.7
    table.loc[~table.may_treat, ["action", "reward"]] = "wait", 0.0
    masked = opegym.improve(read(table, action_mask=["may_treat", "may_wait"]), level=LEVEL)
    assert 0.7 * steps * HALF_NORMAL in masked.gain.interval
    assert treats(masked.policy, [1], allowed={"treat": False, "wait": True}) == [False]
    assert treats(masked.policy, [1], allowed=True) == [True]


@pytest.mark.slow
def test_weights_decide_whose_good_counts():
    table = visits()
    table["stands_for"] = np.where(table.episode % 3 == 0, 8, 1)
    table["reward"] *= np.where(table.stands_for == 8, -1, 1)
    assert treats(opegym.improve(read(table, weight="stands_for")).policy, [-1, 1]) == [True, False]


def test_missing_numbers_and_text_shape_the_rule():
    table = visits(1000)
    treated = table.action == "treat"
    gap = np.random.default_rng(1).random(len(table)) < 0.2
    table["reward"] += treated * (3 * gap - (table.ward == "west"))
    policy = opegym.improve(read(table.assign(need=table.need.mask(gap)))).policy
    assert treats(policy, [0.5, 0.5, np.nan], ward=["east", "west", "west"]) == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("declared", ["drop-out", "unit", "shards", "history"])
def test_each_declaration_gives_the_true_gain(declared, tmp_path):
    table, options = visits(), {"history": 1} if declared == "history" else {}
    if declared == "drop-out":
        leaves = np.random.default_rng(1).random(len(table)) < 0.05 + 0.1 * (table.need > 0)
        leaves &= table.step < STEPS - 1
        stayed = leaves.groupby(table.episode).cumsum() == leaves
        log = read(table.assign(truncated=leaves)[stayed], horizon=STEPS)
    elif declared == "shards":
        table.to_parquet(tmp_path / "part-0.parquet")
        log = ShardedLog(tmp_path, rows_in_part=900, observation=["need", "ward"])
    else:
        log = read(table.assign(family=table.episode // 3), unit="family")
    result = opegym.improve(log, level=LEVEL, **options)
    assert result.safe and STEPS * HALF_NORMAL in result.gain.interval
    assert ("history" in result.estimate.diagnostics) == bool(options)


@pytest.mark.slow
def test_the_command_saves_a_regime_that_a_report_scores(cli, tmp_path):
    log, saved, page = (tmp_path / name for name in ("log.csv", "policy.json", "report.html"))
    visits(200).to_csv(log, index=False)
    columns = ("--observation", "need,ward")
    assert cli("improve", log, *columns, "--save", saved).status == 0
    assert cli("evaluate", log, *columns, "--policy", saved, "--report", page).status == 0
    assert "scored only on the 100 of 200 episodes" in page.read_text("utf-8")


def test_the_oracles_best_is_that_of_a_problem_solved_by_hand():
    def move(state, action, step, rng):
        following = rng.normal(size=state.shape)
        return following, action * state[:, 0], rng.random(len(state)) < 0.5

    def rule(shown, step):
        return np.zeros((len(shown), 2))

    def only_under_one(shown):
        return np.column_stack([np.ones(len(shown), bool), shown[:, 0] < 1])

    def start(count, rng):
        return rng.normal(size=(count, 2))

    process = Process(("x", "y"), 3, 2, start, move, rule, rule, only_under_one)
    oracle = pose(np.random.default_rng(0), process, {}).oracle
    assert oracle.best() == pytest.approx(1.75 * HALF_NORMAL * (1 - math.exp(-0.5)), abs=0.01)
    assert math.isnan(FAMILIES["building-dose"].draw(np.random.default_rng(0)).oracle.best())
