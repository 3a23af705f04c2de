import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import OpegymError
from support import ROOT

STORED = ROOT / "tests/stored"


def shoppers(rows=1200, seed=0, plans=("free", "paid"), offers=("coupon", "none")):
    """A coupon earns 1 on the free plan in the north, and loses 1 everywhere else."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"plan": rng.choice(plans, rows), "area": rng.choice(["n", "s"], rows)})
    table["offer"], table["propensity"] = rng.choice(offers, rows), 1 / len(offers)
    lift = np.where((table["plan"] == "free") & (table["area"] == "n"), 1, -1)
    return table.assign(reward=lift * (table["offer"] == "coupon") + rng.normal(0, 0.3, rows))


def read(table, observation=("plan", "area"), **declared):
    return opegym.read_log(table, observation=list(observation), action="offer", **declared)


def best_offers(table):
    return np.where((table["plan"] == "free") & (table["area"] == "n"), "coupon", "none")


@pytest.fixture(scope="module", params=[{}, {"depth": 2}], ids=["table", "tree"])
def policy(request):
    return opegym.improve(read(shoppers()), **request.param).policy


@pytest.fixture(scope="module")
def table_policy():
    return opegym.improve(read(shoppers())).policy


def test_acts_on_new_rows_by_name(policy):
    rows = shoppers(50, seed=1).set_axis(range(100, 150))
    actions = policy.act(rows[["reward", "area", "plan"]].rename(columns={"plan": "Plan"}))
    assert actions.to_dict() == dict(zip(rows.index, best_offers(rows), strict=True))
    assert policy.act({"plan": "free", "area": "n"}).tolist() == ["coupon"]
    assert policy.act([["free", "n"], ["free", "s"]]).tolist() == ["coupon", "none"]
    assert policy.act(rows[:0]).empty
    with pytest.raises(OpegymError, match="needs the column 'area'"):
        policy.act(rows[["plan"]])


@pytest.mark.parametrize("plans", [("free", "paid"), ("paid",)])
def test_is_the_same_target_on_a_log_with_other_labels_and_columns(policy, plans):
    other = shoppers(seed=1, plans=plans, offers=("call", "coupon", "none"))
    other = other.assign(day=np.arange(len(other)) % 2, by_hand=best_offers(other))
    log = read(other, ["area", "day", "plan"])
    ours, by_hand = (opegym.evaluate(log, x, method="is").value for x in (policy, "by_hand"))
    assert ours == pytest.approx(by_hand)


def test_refuses_a_log_that_lacks_its_column_or_action(policy):
    with pytest.raises(OpegymError, match="needs the column 'area'"):
        opegym.evaluate(read(shoppers(), ["plan"]), policy)
    with pytest.raises(OpegymError, match="takes the action 'coupon'"):
        opegym.evaluate(read(shoppers(offers=("call", "none"))), policy)


def test_obeys_the_masks_of_another_log(policy):
    other = shoppers(seed=1)
    may_coupon = (other["offer"] == "coupon") | (np.arange(len(other)) % 2 == 0)
    other = other.assign(coupon=may_coupon, none=True)
    log = read(
        other.assign(by_hand=np.where(may_coupon, best_offers(other), "none")),
        action_mask=["coupon", "none"],
    )
    ours, by_hand = (opegym.evaluate(log, x, method="is").value for x in (policy, "by_hand"))
    assert ours == pytest.approx(by_hand)


def test_a_table_acts_as_the_logger_on_an_unseen_observation(table_policy):
    chances = table_policy.action_probabilities({"plan": ["trial", None], "area": ["n", "n"]})
    assert chances.to_numpy() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("allowed", [[True], {"coupon": True}, [0, 0], "none", [2, 1]])
def test_bad_masks_are_refused(table_policy, allowed):
    with pytest.raises(OpegymError, match="allow"):
        table_policy.act(shoppers(3), allowed=allowed)


def test_a_table_by_step_needs_the_step_and_prints_a_bounded_text():
    env = gym.make("Nonstationary-MDP-v0", horizon=60)
    policy = opegym.improve(opegym.collect(env, "uniform", 200, seed=0)).policy
    with pytest.raises(OpegymError, match="step="):
        policy.act([0])
    rules = policy.to_pandas().query("probability == 1")
    for step in ("from_step", "to_step"):
        assert policy.act(rules, step=rules[step]).tolist() == rules["action"].tolist()
    assert len(str(policy).splitlines()) < 45 < len(rules)


def test_observations_of_several_parts_work_in_an_environment_and_in_its_frame():
    env = gym.make("Blackjack-v1")
    found = opegym.improve(opegym.collect(env, "uniform", 2000, seed=0))
    assert found.route == "table"
    run = opegym.collect(env, found.policy, 100, seed=1).to_pandas()
    chances = found.policy.action_probabilities(run, step=run["step"]).to_numpy()
    assert chances[np.arange(len(run)), run["action"]] == pytest.approx(run["propensity"])


def test_a_saved_policy_acts_alike_even_if_reformatted(policy, tmp_path):
    path, rows = tmp_path / "policy.json", shoppers(50, plans=("free", "paid", "trial"))
    policy.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), encoding="utf-8-sig")
    loaded = opegym.load_policy(path)
    assert loaded.action_probabilities(rows).equals(policy.action_probabilities(rows))
    assert str(loaded) == str(policy)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "JSON"),
        (lambda text: text.replace("paid", "pain"), "damaged"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "Upgrade"),
        (lambda text: text.replace('"policy":', '"other":'), "damaged"),
        (lambda text: "[1, 2]", "not a policy"),
    ],
)
def test_a_damaged_file_is_refused(table_policy, tmp_path, damage, message):
    path = tmp_path / "policy.json"
    table_policy.save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(OpegymError, match=message):
        opegym.load_policy(path)


@pytest.mark.parametrize("kind", ["table", "tree", "model"])
@pytest.mark.parametrize("version", [1, 3])
def test_stored_policies_keep_opening(kind, version):
    policy = opegym.load_policy(STORED / f"policy-v{version}-{kind}.json")
    assert policy.kind == kind
    assert policy.act({"segment": ["big", "new", "old"]}).tolist() == ["call", "mail", "none"]


def test_a_stored_policy_keeps_knowing_its_log():
    rewards = np.arange(200) * 37 % 101 / 100
    log = opegym.read_log(pd.DataFrame({"action": ["call", "mail"] * 100, "reward": rewards}))
    policy = opegym.load_policy(STORED / "policy-v2-table.json")
    assert opegym.evaluate(log, policy).diagnostics["episodes"] == 100


@pytest.mark.parametrize("version", [1, 3])
def test_the_stored_controller_keeps_opening(version):
    policy = opegym.load_policy(STORED / f"policy-v{version}-controller.json")
    env = gym.make("Maintenance-POMDP-v0", horizon=5)
    assert policy.kind == "controller"
    assert opegym.true_value(env, policy) == pytest.approx(-5)


def test_the_command_saves_what_evaluate_reads(cli, tmp_path):
    log, saved = tmp_path / "log.csv", tmp_path / "policy.json"
    shoppers().to_csv(log, index=False)
    columns = ("--observation", "plan,area", "--action", "offer")
    run = cli("improve", log, *columns, "--save", saved, "--budget", "coupon=10%", "--json")
    assert json.loads(run.out)["safe"]
    coupons = opegym.load_policy(saved).action_probabilities(shoppers(4000, 1))["coupon"]
    assert coupons.mean() == pytest.approx(0.1, abs=0.02)
    run = cli("evaluate", log, *columns, "--policy", saved, "--json")
    assert json.loads(run.out)["value"] == pytest.approx(0.1, abs=0.04)
    assert "plan" in cli("improve", log, *columns, "--minimize").out

    for flags in (["--save", log], ["--save", tmp_path / "policy.pkl"], ["--budget", "coupon"]):
        assert cli("improve", log, *columns, *flags).status == 2
