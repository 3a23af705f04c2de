"""Trees and users' models for one-step logs, against problems whose best policy is known."""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import opegym
from opegym_core.data.spaces import Box, Finite
from opegym_core.policies.learned.schema import Features, Schema
from opegym_evaluators.data import Batch
from opegym_evaluators.improve.scores import Scorer, missed_trends
from opegym_evaluators.improve.tree_search import best_split, roundest
from opegym_evaluators.options import Options


def people(count, seed):
    rng = np.random.default_rng(seed)
    plan = rng.choice(["basic", "family", "pro", "trial"], count)
    return pd.DataFrame({"age": rng.uniform(18, 80, count), "plan": plan})


def logged(rows, effect, chance=0.5, noise=0.3, seed=1, **declared):
    """Return a log in which a call earns `effect` more than none."""
    rng = np.random.default_rng(seed)
    call = rng.random(len(rows)) < chance
    table = rows.assign(
        action=np.where(call, "call", "none"),
        propensity=np.where(call, chance, 1 - chance),
        reward=call * effect + noise * rng.normal(size=len(rows)),
    )
    return opegym.read_log(table, observation=["age", "plan"], **declared)


ROWS, NEW = people(1100, 0), people(4000, 2)


def calls(policy, rows=NEW, **given):
    return policy.action_probabilities(rows, **given)["call"].to_numpy()


def older(rows):
    return (rows.age.to_numpy() - 50) / 20


def test_rules_are_in_the_users_words_and_survive_a_file(tmp_path):
    best = (ROWS.age >= 40) & ROWS.plan.isin(["family", "pro"])
    policy = opegym.improve(logged(ROWS, 2 * best - 1)).policy
    table = policy.to_pandas()
    (rule,) = table.rule[table.action == "call"]
    assert set(rule.split(" and ")) in (
        {"age >= 40", "plan is in {family, pro}"},
        {"age >= 40", "plan is not in {basic, trial}"},
    )
    assert len(table) == 3
    policy.save(tmp_path / "tree.json")
    assert np.array_equal(calls(opegym.load_policy(tmp_path / "tree.json")), calls(policy))


def test_the_search_finds_what_trying_every_tree_does():
    rng = np.random.default_rng(0)
    x, gains = rng.integers(4, size=(60, 3)).astype(float), rng.normal(size=(3, 60))
    features, rows = Features(Schema(Box((3,)), Finite(range(3))), x), np.arange(60)
    sides = [x[:, column] < cut for column, cut in itertools.product(range(3), (1, 2, 3))]

    def value(part, depth):
        if depth == 0:
            return gains[:, part].sum(axis=1).max()
        return max(value(part & s, depth - 1) + value(part & ~s, depth - 1) for s in sides)

    first = best_split(features, rows, gains, 2).holds(features, rows)
    assert value(first, 1) + value(~first, 1) == pytest.approx(value(rows >= 0, 2))


@pytest.mark.parametrize(
    ("low", "high", "number"),
    [(38.2, 41.7, 40), (-0.2, 0.1, 0), (3, 4, 4), (0.341, 0.362, 0.35), (-1260, -1190, -1200)],
)
def test_thresholds_are_round(low, high, number):
    assert roundest(low, high) == number


@pytest.mark.slow
def test_noise_seldom_gives_a_split():
    logs = (logged(ROWS[:380], 0, seed=seed) for seed in range(20))
    assert sum(len(opegym.improve(log).policy.to_pandas()) > 1 for log in logs) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("days", [40, 300])
def test_labels_that_are_many_or_rare_make_no_rule_by_luck(days):
    for seed in range(3):
        day = np.random.default_rng(seed).integers(days, size=len(ROWS))
        rows = ROWS.assign(plan=[f"day {each}" for each in day])
        policy = opegym.improve(logged(rows, older(ROWS), noise=1, seed=10 + seed)).policy
        assert "age" in str(policy)
        assert "day" not in str(policy)


def test_common_labels_make_a_rule_among_many_rare_ones():
    number = np.arange(len(ROWS))
    rows = ROWS.assign(plan=np.where(number % 2, [f"rare {n}" for n in number], number % 16))
    policy = opegym.improve(logged(rows, np.where(rows.plan.isin(["2", "6"]), 1, -1))).policy
    assert np.array_equal(calls(policy, rows), rows.plan.isin(["2", "6"]))
    assert "rare" not in str(policy)


def test_a_folds_scores_know_nothing_of_its_rewards():
    log = logged(ROWS[:180], older(ROWS[:180]))
    held_out = Batch(log).clusters.folds(5, 0) == 2
    # Too small a change to move the choice of a model, which all the rows make.
    nudged = dataclasses.replace(log, reward=log.reward + 1e-4 * held_out)
    ours, theirs = (Scorer(Batch(x), Options(), np.ones(2)) for x in (log, nudged))
    for fold in range(5):
        a, b = (each.scores(without=fold).robust / each.scale for each in (ours, theirs))
        assert np.allclose(a, b, rtol=0, atol=1e-10) == (fold == 2)


def test_a_rule_is_a_record_that_knows_its_own_precision():
    found = opegym.improve(logged(ROWS, np.where(ROWS.plan == "pro", 1, -1)))
    assert [(r.condition, r.action) for r in found.rules] == [
        *found.policy.to_pandas().itertuples(index=False)
    ]
    assert [*found.to_dict()["rules"][0]] == ["condition", "action", "share", "value", "gain"]
    for rule in found.rules:
        needed = opegym.episodes_needed(rule.gain, width=rule.gain.interval.width / 2)
        assert needed.episodes == pytest.approx(4 * len(ROWS), rel=0.15)


def test_only_a_clear_slope_is_given_back_to_the_predictions():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(4000, 5)), rng.normal(size=(4000, 2))
    missed = np.outer(x[:, 0], [0, 0.3])
    x[::50, 1], x[:, 2] = np.nan, 1
    features = Features(Schema(Box((5,)), Finite(range(2))), x)
    found = missed_trends(features, 0 * noise, missed + noise, np.ones(4000))
    assert np.std(found - missed) < 0.04
    assert not missed_trends(features, 0 * noise, noise, np.ones(4000)).any()


def test_missing_numbers_get_their_own_side():
    rows = ROWS.assign(age=ROWS.age.mask(np.arange(len(ROWS)) % 4 == 0))
    policy = opegym.improve(logged(rows, np.where(rows.age >= 30, -1, 1))).policy
    cut = policy.root.test.threshold
    assert cut == pytest.approx(30, abs=3)  # About seven rows a year are learned from.
    assert policy.to_pandas().to_numpy().tolist() == [
        [f"(age < {cut:g} or missing)", "call"],
        [f"age >= {cut:g}", "none"],
    ]
    assert policy.act({"age": [None, 70], "plan": ["new", None]}).tolist() == ["call", "none"]


def test_a_cost_is_minimised():
    policy = opegym.improve(logged(ROWS, older(ROWS)), minimize=True).policy
    assert np.mean(calls(policy) == (NEW.age < 50)) > 0.95


def test_weights_decide_which_action_is_best_for_all():
    pro = ROWS.plan == "pro"
    rows, effect = ROWS.assign(w=np.where(pro, 10, 1)), np.where(pro, 1, -1)
    assert calls(opegym.improve(logged(rows, effect, weight="w"), depth=0).policy).all()
    assert not calls(opegym.improve(logged(ROWS, effect), depth=0).policy).any()


def test_pending_outcomes_are_not_taken_for_typical_ones():
    table = ROWS.assign(action=np.resize(["call", "none"], len(ROWS)), propensity=0.5)
    late = (table.action == "call") & (np.random.default_rng(0).random(len(ROWS)) < 0.6)
    table["reward"] = ((table.action == "call") * older(ROWS)).mask(late)
    policy = opegym.improve(opegym.read_log(table, observation=[*ROWS], pending=True)).policy
    assert np.mean(calls(policy) == (NEW.age > 50)) > 0.95


@pytest.mark.parametrize("model", [None, Ridge()])
def test_an_action_is_not_chosen_where_the_logger_never_took_it(model, tmp_path):
    found = opegym.improve(logged(ROWS, 1, chance=0.5 * (ROWS.age > 40)), model=model)
    assert calls(found.policy)[NEW.age < 38].mean() == 0
    assert calls(found.policy)[NEW.age > 43].mean() == 1
    found.policy.save(tmp_path / "policy.json")
    assert np.array_equal(calls(opegym.load_policy(tmp_path / "policy.json")), calls(found.policy))
    assert found.gain.verdict == "supported"


@pytest.mark.parametrize("model", [None, Ridge()])
def test_a_forbidden_action_gives_way_to_the_next_best(model):
    rng = np.random.default_rng(0)
    has_phone = rng.random(len(ROWS)) < 0.6
    choice = rng.integers(np.where(has_phone, 0, 1), 3)
    table = ROWS.assign(
        action=np.array(["call", "mail", "none"])[choice],
        reward=2 - choice + 0.3 * rng.normal(size=len(ROWS)),
        propensity=1 / (2 + has_phone),
        allowed=[["call", "mail", "none"][1 - phone :] for phone in has_phone.tolist()],
    )
    log = opegym.read_log(table, observation=[*ROWS], action_mask="allowed")
    policy = opegym.improve(log, model=model).policy
    allowed = [[True, True, True], [False, True, True], [False, False, True]]
    assert policy.act(NEW[:3], allowed=allowed).tolist() == ["call", "mail", "none"]


FOREST = RandomForestRegressor(10, min_samples_leaf=3)


@pytest.mark.slow
@pytest.mark.parametrize("model", [None, FOREST, LogisticRegression(max_iter=500)])
def test_a_budget_goes_to_those_who_gain_most_and_holds_on_new_rows(model):
    log = logged(ROWS, 2 + older(ROWS), noise=0.1)
    chance = calls(opegym.improve(log, budget={"call": 0.3}, model=model).policy)
    assert chance.mean() == pytest.approx(0.3, abs=0.08)
    if not isinstance(
        model, LogisticRegression
    ):  # It learns which action is best, not by how much.
        assert np.average(NEW.age, weights=chance) > 60


def test_a_budget_is_shared_at_random_among_rows_that_gain_alike():
    found = opegym.improve(logged(ROWS, 1), budget={"call": 0.25})
    assert calls(found.policy) == pytest.approx(0.25)
    assert "25.0% get 'call', whose budget is 25.0%" in " ".join(str(found).split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        FOREST,
        HistGradientBoostingClassifier(max_iter=10),
        KNeighborsClassifier(25),
        make_pipeline(
            make_column_transformer((OneHotEncoder(), ["plan"]), remainder="passthrough"), Ridge()
        ),
    ],
)
def test_any_model_learns_and_survives_a_file(model, tmp_path):
    policy = opegym.improve(logged(ROWS, older(ROWS)), model=model).policy
    assert np.mean(calls(policy) == (NEW.age > 50)) > 0.8
    policy.save(tmp_path / "model.json")
    has_trees = not isinstance(model, Pipeline)  # Neighbours are kept in a tree too.
    if has_trees:
        with pytest.raises(opegym.OpegymError, match=r"Tree.*trust=True"):
            opegym.load_policy(tmp_path / "model.json")
    loaded = opegym.load_policy(tmp_path / "model.json", trust=has_trees)
    assert np.array_equal(calls(loaded), calls(policy))


def halved(x):
    return x / 2


def test_a_model_with_the_users_own_code_is_refused_when_saved(tmp_path):
    model = make_pipeline(FunctionTransformer(halved), Ridge())
    policy = opegym.improve(logged(ROWS, older(ROWS)), model=model).policy
    with pytest.raises(opegym.OpegymError, match="halved"):
        policy.save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


def test_the_best_of_many_actions_are_found_for_numbered_states():
    rng = np.random.default_rng(0)
    state, item = rng.integers(8, size=8000), rng.integers(60, size=8000)
    reward = (item == np.where(state % 2, 7, 41)) + 0.1 * rng.normal(size=8000)
    table = {"observation": state, "action": item, "reward": reward, "propensity": 1 / 60}
    policy = opegym.improve(opegym.read_log(pd.DataFrame(table)), depth=2).policy
    assert policy.act(np.arange(8)).tolist() == [41, 7] * 4


@pytest.mark.slow
def test_the_rules_intervals_hold_together():
    rows, hits = people(1100, 3), []
    for seed in range(20):
        found = opegym.improve(logged(rows, np.sign(older(rows)), seed=seed))
        # Either rule gains half of the effect on a logger that tosses a coin.
        gains = [rule.gain.interval for rule in found.rules]
        hits.append(len(gains) == 2 and all(low < 0.5 < high for low, high in gains))
        assert sum(rule.share for rule in found.rules) == pytest.approx(1)
    assert sum(hits) >= 17


def test_a_rules_gain_is_that_of_its_group():
    rows = ROWS.assign(pro=ROWS.plan == "pro")
    found = opegym.improve(logged(rows, np.where(rows.pro, 1, -1)), by="pro", minimize=True)
    for rule in found.rules:
        group = found.groups[rule.action == "none"]
        assert rule.share == pytest.approx(group.share)
        # The group has models of its own, and the rule those of the whole log.
        assert rule.gain.interval == pytest.approx(
            group.gain.interval, abs=0.1 * group.gain.interval.width
        )
        assert 0.5 in rule.gain.interval


@pytest.mark.slow
def test_a_rare_price_is_not_chosen_where_it_was_never_asked():
    rng = np.random.default_rng(0)
    rival = rng.uniform(60, 140, 6000)
    price = (rival * np.exp(rng.normal(0, 0.15, 6000))).round(-1)
    table = pd.DataFrame({"rival": rival, "action": price})
    table["reward"] = price * (rng.random(6000) < 1 / (1 + np.exp(1.5 * (price / rival - 1))))
    found = opegym.improve(opegym.read_log(table, observation="rival"))
    assert (found.policy.act(table) / rival).max() < 2
    assert found.gain.verdict != "unidentified"
