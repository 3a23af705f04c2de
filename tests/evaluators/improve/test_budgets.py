"""Counts, sums of costs and the curve of gain against budget, on problems with known answers."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.linear_model import Ridge

import opegym
from support import public_data


def people(count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"x": rng.normal(size=count), "miles": rng.choice([1.0, 8.0], count)})


def logged(effect, rows=1500, **declared):
    """Training earns `effect` of the rows."""
    table, rng = people(rows, 0), np.random.default_rng(1)
    trained = rng.random(rows) < 0.5
    table["reward"] = trained * effect(table) + 0.5 * rng.normal(size=rows)
    table = table.assign(action=np.where(trained, "train", "none"), propensity=0.5)
    return opegym.read_log(table, observation=["x", "miles"], **declared)


@pytest.fixture(scope="module", params=[None, Ridge()])
def places(request):
    budget = opegym.Budget("train", total=50, rows=500)
    return opegym.improve(logged(lambda t: 0.5 + t.x), budget=budget, model=request.param)


@pytest.mark.slow
def test_no_batch_passes_a_count_even_from_a_file(places, tmp_path):
    places.policy.save(tmp_path / "policy.json")
    loaded, used = opegym.load_policy(tmp_path / "policy.json"), []
    for seed, size in enumerate([500] * 20 + [5000]):
        batch = people(size, 10 + seed)
        chosen = loaded.act(batch, seed=seed)
        assert chosen.equals(places.policy.act(batch, seed=seed))
        assert batch.x[chosen == "train"].mean() > 1
        used.append((chosen == "train").sum())
    assert max(used) == used[-1] == 50
    assert np.mean(used) > 40
    assert loaded.act(people(0, 0)).empty


def test_the_curve_is_that_of_the_best_rows_beside_random_ones(places):
    curve = pd.DataFrame(places.curve)[1:]
    share = curve.budget / 500
    truth = 0.5 * share + norm.pdf(norm.ppf(1 - share.clip(upper=1)))
    assert curve.budget.tolist() == pytest.approx(np.arange(25, 501, 25))
    assert truth.between(curve.low, curve.high).all()
    assert (curve.high - curve.low).max() < 0.2
    assert curve.at_random.to_numpy() == pytest.approx(share * curve.gain.iloc[-1])
    assert json.loads(json.dumps(places.to_dict()))["curve"][2]["budget"] == pytest.approx(50)


@pytest.mark.parametrize("model", [None, Ridge()])
def test_a_sum_of_costs_goes_where_it_buys_most(model):
    # Those who live far gain twice as much, at eight times the cost.
    log = logged(lambda t: 1 + (t.miles > 1))
    budget = opegym.Budget({"train": "miles"}, total=80, rows=200)
    found = opegym.improve(log, budget=budget, model=model, baseline="none", level=0.99)
    assert 0.4 in found.gain.interval
    assert "of a budget of 80" in found.explanation
    for seed in range(10):
        batch = people(200, 10 + seed)
        miles = batch.miles[found.policy.act(batch, seed=seed) == "train"]
        assert 55 < miles.sum() <= 80
        assert (miles == 1).all()
    with pytest.raises(opegym.OpegymError, match="'miles' holds a cost"):
        found.policy.act({"x": [0.0], "miles": [np.nan]})


def test_actions_share_one_total_by_their_own_costs():
    rng = np.random.default_rng(0)
    action = rng.integers(3, size=1500)
    table = people(1500, 0).assign(action=np.array(["none", "mail", "call"])[action])
    table["reward"] = -rng.normal(np.array([0, 1, 2])[action], 0.2)
    budget = opegym.Budget({"mail": 1, "call": 5}, total=300, rows=100)
    found = opegym.improve(opegym.read_log(table, observation="x"), budget=budget, minimize=True)
    chances = found.policy.action_probabilities(table).mean()
    assert chances[["none", "mail", "call"]].tolist() == pytest.approx([0, 0.5, 0.5])
    curve = pd.DataFrame(found.curve)
    assert np.interp([100, 300], curve.budget, curve.gain) == pytest.approx([1, 1.5], abs=0.06)


def test_rows_that_allow_no_free_action_come_first_or_are_refused():
    table = logged(lambda t: 1.0).to_table().assign(allowed="none|train")
    log = opegym.read_log(table, observation="x", action_mask="allowed")
    policy = opegym.improve(log, budget=opegym.Budget("train", total=2, rows=4)).policy
    only = ["none|train"] * 8 + ["train"] * 2
    chosen = policy.act(people(10, 0).assign(allowed=only), allowed="allowed")
    assert chosen.tolist() == ["none"] * 8 + ["train"] * 2
    with pytest.raises(opegym.OpegymError, match="allow no free action cost 3"):
        policy.act(people(3, 0).assign(allowed="train"), allowed="allowed")


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ("teach", "action in the budget"),
        (["train", "none"], "a free one"),
        ({"train": "price"}, "observation="),
        ({"train": "x"}, "at least 0"),
        ({"train": -1}, "cost of 'train'"),
    ],
)
def test_bad_budgets_are_refused(costs, message):
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.improve(logged(lambda t: 1, 100), budget=opegym.Budget(costs, total=5, rows=10))


@pytest.mark.slow
def test_the_report_draws_the_curve_and_repeats_the_gain_on_the_baseline():
    log = logged(lambda t: 0.5 + t.x, 600)
    found = opegym.improve(log, budget={"train": 0.3}, baseline="none")
    page = opegym.report(log, found, baseline="none")
    assert page.comparison.gain("the learned policy").interval == pytest.approx(found.gain.interval)
    drawn = page.figures["budget"].axes[0].lines[0].get_ydata()
    assert drawn.tolist() == [point.gain for point in found.curve]
    assert "is taken to be “none”" in page.html()


@pytest.mark.slow
def test_the_command_takes_a_count_a_baseline_and_a_report(cli, tmp_path):
    logged(lambda t: 1, 300).to_table().to_csv(path := tmp_path / "log.csv", index=False)
    flags = ("--cost", "train=1", "--budget", "20/100", "--baseline", "none", "--json")
    done = cli("improve", path, "--observation", "x", *flags, "--report", tmp_path / "page.html")
    low, high = json.loads(done.out)["gain"]["interval"].values()
    assert low < 0.2 < high
    assert "What a budget buys" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.slow
def test_on_hillstroms_data_the_learned_mail_beats_no_mail():
    table = pd.read_csv(public_data("hillstrom.csv.gz")).assign(propensity=1 / 3)
    roles = {"observation": list(table.columns[:8]), "action": "treatment", "reward": "spend"}
    found = opegym.improve(opegym.read_log(table, **roles), baseline="No E-Mail")
    means = table.groupby("treatment").spend.mean()
    assert (found.safe, found.scored_on) == (True, len(table))
    assert means["Mens E-Mail"] - means["No E-Mail"] in found.gain.interval


def coupons(rows=4000):
    """Nobody buys without a coupon, and one in a thousand of the old would with one."""
    rng = np.random.default_rng(0)
    young, action = rng.random(rows) < 0.5, rng.integers(2, size=rows)
    table = {
        "young": young,
        "action": action,
        "reward": 1.0 * (rng.random(rows) < 0.4 * young * action),
    }
    return opegym.read_log(pd.DataFrame(table).assign(propensity=0.5), observation="young")


def test_a_rule_whose_rows_show_no_reward_leaves_room_for_a_rare_one():
    rules = opegym.improve(coupons(), budget={1: 0.5}).rules
    assert 0.001 in min(rules, key=lambda rule: rule.value.value).value.interval


def test_costs_that_add_up_to_the_total_are_all_paid():
    policy = opegym.improve(coupons(), budget=opegym.Budget({1: 0.1}, total=0.3, rows=3)).policy
    assert policy.act({"young": [True] * 5}).sum() == 3


def test_a_method_that_needs_a_table_doubts_a_policy_on_the_log_that_taught_it():
    log = coupons()
    policy = opegym.improve(log).policy
    assert opegym.evaluate(log, policy).verdict == "supported"
    counted = opegym.evaluate(log, policy, method="model")
    assert (counted.verdict, counted.value) == ("doubtful", pytest.approx(0.2, abs=0.03))
    assert len(opegym.observation_table(log, policy)) == 2
    assert len(pickle.dumps(policy)) < log.steps


def test_the_page_shows_the_rules_that_it_recommends():
    found = opegym.improve(log := coupons(), depth=1)
    assert found.rules[0].condition in opegym.report(log, found).html()


@pytest.mark.slow
@pytest.mark.parametrize("model", [None, Ridge()])
@pytest.mark.parametrize(("costs", "total", "rows"), [(1, 1, 4), (1, 3, 10), ({1: "cost"}, 6, 20)])
def test_a_small_budget_is_valued_as_act_spends_it(costs, total, rows, model):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"x": rng.normal(size=4000), "cost": rng.uniform(0.5, 1.5, 4000)})
    action, effect = rng.integers(2, size=4000), 3 + people.x
    table = people.assign(action=action, reward=rng.normal(action * effect, 0.1), propensity=0.5)
    log, budget = (
        opegym.read_log(table, observation=list(people)),
        opegym.Budget(costs, total=total, rows=rows),
    )
    found = opegym.improve(log, budget=budget, baseline=0, model=model)
    batches = (people[start : start + rows] for start in range(0, 4000, rows))
    given = pd.concat([found.policy.act(batch, seed=rng) for batch in batches])
    assert found.gain.value == pytest.approx((given * effect).mean(), rel=0.07)
    fresh = opegym.read_log(table[::-1], observation=list(people))
    assert opegym.evaluate(fresh, found.policy).value == pytest.approx(found.gain.value, rel=0.04)


def test_a_baseline_that_breaks_the_budget_is_not_recommended():
    found = opegym.improve(coupons(), budget={1: 0.05}, baseline=1)
    assert "baseline itself breaks the budget" in " ".join(str(found).split())
