"""The premise that the target was fixed before the log was seen."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import DecisionTreeRegressor

import opegym
from opegym import OpegymError
from support import codes

FEATURES = ["x0", "x1", "x2"]


def stores(seed=0, count=50, rows=4000, effects=None):
    """Return a randomised trial. Without `effects` by (store, action), every policy is worth 0."""
    rng = np.random.default_rng(seed)
    store, action = rng.integers(count, size=rows), rng.integers(4, size=rows)
    reward = rng.normal(size=rows) + (0 if effects is None else effects[store, action])
    return pd.DataFrame({"store": store, "action": action, "reward": reward, "propensity": 0.25})


def read(table, **declared):
    return opegym.read_log(table, observation="store", **declared)


def best_in(table):
    return table.groupby(["store", "action"]).reward.mean().unstack().idxmax(axis=1).to_dict()


def features(effect, seed=0, rows=2000):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=FEATURES)
    table["action"], table["propensity"] = rng.integers(2, size=rows), 0.5
    return table.assign(reward=table.action * effect(table) + rng.normal(size=rows))


@pytest.fixture(scope="module")
def taught():
    return stores(), opegym.improve(read(stores()), folds=1)


def test_a_learned_policy_is_scored_on_the_episodes_that_did_not_teach_it(taught, tmp_path):
    table, found = taught
    found.policy.save(tmp_path / "policy.json")
    table.to_csv(tmp_path / "log.csv", index=False)
    log, policy = read(tmp_path / "log.csv"), opegym.load_policy(tmp_path / "policy.json")
    result = opegym.evaluate(log, policy, folds=1)
    assert result.diagnostics["episodes"] == found.scored_on
    assert result.value == pytest.approx(found.estimate.value)
    assert result.verdict == "supported"
    assert 0 in result.interval
    assert "only on the 2,000 of 4,000 episodes" in " ".join(result.assumptions)
    assert opegym.compare(log, {"new": policy, "old": 0}).deploy is None
    assert opegym.report(log, policy, folds=1).result.value == result.value


def test_a_cross_validated_policy_gives_way_to_its_folds_and_its_file_is_doubted(tmp_path):
    log = read(stores())
    found = opegym.improve(log)
    assert opegym.evaluate(read(stores()), found.policy).interval == found.estimate.interval
    found.policy.save(tmp_path / "policy.json")
    loaded = opegym.load_policy(tmp_path / "policy.json")
    assert "learned-target" in codes(opegym.evaluate(log, loaded))
    grown = read(pd.concat([stores(), stores(1, rows=1000)], ignore_index=True))
    for policy in (found.policy, loaded):
        assert opegym.evaluate(grown, policy).diagnostics["episodes"] == 1000


def test_a_learned_policy_knows_its_log_after_that_has_grown_or_been_sharded(taught, tmp_path):
    table, found = taught
    grown = pd.concat([table, stores(1, rows=1000)], ignore_index=True)
    grown[:3000].to_parquet(tmp_path / "a.parquet")
    grown[3000:].to_parquet(tmp_path / "b.parquet")
    for log in (read(grown), opegym.scan_log(tmp_path, observation="store")):
        assert opegym.evaluate(log, found.policy).diagnostics["episodes"] == found.scored_on + 1000


def test_new_episodes_of_those_who_taught_it_are_left_out():
    table = stores().assign(person=np.arange(4000) % 1000)
    found = opegym.improve(read(table, unit="person"), folds=1)
    grown = pd.concat([table, stores(1).assign(person=table.person)], ignore_index=True)
    result = opegym.evaluate(read(grown, unit="person"), found.policy)
    assert result.diagnostics["episodes"] == 2 * found.scored_on


def test_a_fresh_log_of_the_same_discrete_episodes_is_used_whole():
    env = gym.make("Nonstationary-MDP-v0", horizon=2)
    policy = opegym.improve(opegym.collect(env, "uniform", 1000, seed=0)).policy
    result = opegym.evaluate(opegym.collect(env, "uniform", 1000, seed=1), policy)
    assert result.diagnostics["episodes"] == 1000


def test_a_learned_policy_is_doubted_if_no_other_episodes_are_left():
    log = read(stores(rows=400, count=5))
    policies = {str(seed): opegym.improve(log, seed=seed, folds=1).policy for seed in range(20)}
    for name, result in opegym.compare(log, policies).estimates.items():
        assert ("learned-target" in codes(result)) == (name != "logger")


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_action_in_each_of_many_stores_is_doubted(sign):
    table = stores(count=100)
    log, target = read(table), best_in(table.assign(reward=sign * table.reward))
    result = opegym.evaluate(log, target)
    assert (result.verdict, "learned-target" in codes(result)) == ("doubtful", True)
    assert opegym.evaluate(log, target, learned=False).verdict == "supported"


def test_with_few_stores_the_interval_allows_for_the_winners_curse():
    def misses(**options):
        tables = (stores(seed, count=8, rows=1000) for seed in range(20))
        return sum(
            0 not in opegym.evaluate(read(x), best_in(x), **options).interval for x in tables
        )

    assert misses() <= 2
    assert misses(learned=False) >= 12


def test_the_true_optimum_keeps_its_interval_and_lists_the_premise():
    effects = np.random.default_rng(1).normal(size=(50, 4))
    log, target = read(stores(effects=effects)), effects.argmax(axis=1)
    result = opegym.evaluate(log, target)
    assert result.verdict == "supported"
    assert result.interval == opegym.evaluate(log, target, learned=False).interval
    for each in (result, opegym.evaluate(log, 0)):
        assert any("not fitted on these episodes" in text for text in each.assumptions)


def test_a_plan_in_the_logs_own_model_is_not_confidently_wrong():
    rng = np.random.default_rng(0)
    model = opegym.TabularModel(
        start=np.full(40, 1 / 40),
        transitions=rng.dirichlet(np.ones(40), size=(40, 3)),
        rewards=np.zeros((40, 3)),
        reward_noise=1,
        horizon=5,
    )
    log = opegym.collect(gym.make("Tabular-v0", model=model), "uniform", 1000, seed=0)
    result = opegym.evaluate(log, best_in(log.to_pandas().rename(columns={"observation": "store"})))
    assert result.verdict != "supported" or 0 in result.interval


def test_trees_that_memorised_the_rewards_are_doubted():
    table = features(lambda x: -0.1)
    trees = ExtraTreesRegressor(20, min_samples_leaf=3, random_state=0)
    trees.fit(table[[*FEATURES, "action"]], table.reward)
    q = [trees.predict(table[FEATURES].assign(action=action)) for action in (0, 1)]
    log = opegym.read_log(table.assign(advice=np.argmax(q, axis=0)), observation=FEATURES)
    ranked = opegym.compare(log, {"trees": "advice"}, method="wdr")
    assert "learned-target" in codes(ranked.estimates["trees"])
    assert ranked.deploy is None


def test_an_honest_target_is_supported_where_a_linear_model_knows_nothing():
    table = features(lambda x: np.sign(x.x0 * x.x1))
    log = opegym.read_log(table, observation=FEATURES)
    result = opegym.evaluate(log, 1 * (table.x0 * table.x1 > 0), method="wpdis")
    assert result.verdict == "supported"
    assert 0.5 in result.interval


@pytest.mark.parametrize("exploration", [1, 0.1])
def test_a_function_that_samples_its_action_is_refused(exploration):
    env, rng = gym.make("Maintenance-POMDP-v0"), np.random.default_rng(0)
    log = opegym.collect(env, "uniform", 100, seed=0)

    def act(observation):
        return int(rng.integers(2)) if rng.random() < exploration else observation

    with pytest.raises(OpegymError, match=r"^The policy function gives different answers"):
        opegym.evaluate(log, act)
    with pytest.raises(OpegymError, match="each action's probability"):
        opegym.true_value(env, act)


@pytest.mark.parametrize("method", ["auto", "pdis", "wdr", "fqe"])
@pytest.mark.parametrize("recorded", [True, False])
def test_a_column_that_follows_the_logged_action_is_not_supported(method, recorded):
    table = stores(count=3, effects=np.tile(np.arange(4), (3, 1)))
    table["one_more"] = np.minimum(table.action + 1, 3)
    log = read(table if recorded else table.drop(columns="propensity"))
    result = opegym.evaluate(log, "one_more", method=method)
    assert result.verdict != "supported"
    assert "target-saw-more" in codes(result)


@pytest.mark.parametrize(("follows", "found"), [(1, True), (0, False)])
def test_a_dose_that_follows_the_logged_one_is_found(follows, found):
    rng = np.random.default_rng(0)
    dose, other = rng.uniform(0, 1, (2, 3000))
    table = pd.DataFrame({"action": dose, "reward": dose + rng.normal(size=3000), "propensity": 1})
    table["new"] = 0.1 + 0.8 * (dose if follows else other)
    result = opegym.evaluate(opegym.read_log(table), "new", method="wpdis")
    assert ("target-saw-more" in codes(result)) == found


@pytest.mark.parametrize(("target", "truth"), [("advice", 0.5), ({1: "chance"}, 0.3)])
def test_a_column_may_read_what_a_logger_with_recorded_propensities_read(target, truth):
    rng = np.random.default_rng(0)
    severity = rng.normal(size=4000)
    chance = np.where(severity > 0, 0.8, 0.2)
    action = 1 * (rng.random(4000) < chance)
    table = pd.DataFrame({"action": action, "severity": severity, "chance": chance})
    table["propensity"] = np.where(action, chance, 1 - chance)
    table["reward"] = action * np.sign(severity) + rng.normal(size=4000)
    log = opegym.read_log(table.assign(advice=1 * (severity > 0)), observation=[])
    result = opegym.evaluate(log, target)
    assert result.verdict == "supported"
    assert truth in result.interval


def test_a_later_outcome_among_the_columns_does_not_hide_a_fitted_target():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3000, 3)), columns=["x", "z", "reward"])
    table = table.assign(action=rng.integers(2, size=3000), propensity=0.5, loss=-table.reward)
    trees = [
        DecisionTreeRegressor().fit(x[["x", "z"]], x.reward) for _, x in table.groupby("action")
    ]
    table["best"] = np.argmax([tree.predict(table[["x", "z"]]) for tree in trees], axis=0)
    estimate = opegym.evaluate(opegym.read_log(table, observation=["x", "z"]), "best")
    assert estimate.verdict == "doubtful" and "learned-target" in codes(estimate)
