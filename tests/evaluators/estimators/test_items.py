"""Many items with a few rows each, learned and valued through their features."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import opegym
from opegym.studies.generator.catalogue import Catalogue


def earned(shop, policy):
    """Return what the policy, a random item and the best item earn on new people."""
    means = shop.means(people := shop.people(1000))
    return means[np.arange(1000), policy.act(people)].mean(), means.mean(), means.max(axis=1).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "recorded"), [("curved", True), ("steps", False)])
def test_improve_gets_most_of_the_best_gain_and_its_policy_is_saved(shape, recorded, tmp_path):
    shop = Catalogue(np.random.default_rng(0), 1000, shape)
    found = opegym.improve(shop.log(6000, recorded=recorded))
    ours, random, best = earned(shop, found.policy)
    assert ours - random > 0.8 * (best - random)
    assert (found.gain.verdict, found.estimate.method) == ("supported", "similar-items")
    assert ours in found.estimate.interval
    assert any("only through its features" in text for text in found.gain.assumptions)
    found.policy.save(tmp_path / "policy.json")
    loaded, people = opegym.load_policy(tmp_path / "policy.json"), shop.people(50)
    assert loaded.predictions(people).idxmax(axis=1).tolist() == found.policy.act(people).tolist()


def test_an_item_that_was_never_shown_is_ranked_by_its_features_and_masks_and_costs_hold():
    rng, size = np.random.default_rng(0), np.append(np.linspace(0, 1, 99), 1.02)
    item, taste = rng.integers(99, size=1500), rng.choice(["big", "small"], 1500)
    cost = size[item] * np.where(taste == "big", -1, 1) + rng.normal(size=1500) / 20
    table = pd.DataFrame({"taste": taste, "action": item, "reward": cost, "propensity": 1 / 99})
    log = opegym.read_log(table, observation="taste", action_features=pd.DataFrame({"size": size}))
    policy, rows = opegym.improve(log, minimize=True).policy, {"taste": ["big", "small"]}
    assert policy.act(rows).tolist() == [99, 0]
    assert policy.act(rows, allowed=np.tile(np.arange(100) % 10 == 5, (2, 1))).tolist() == [95, 5]
    assert policy.predictions(rows)[50].tolist() == pytest.approx([-size[50], size[50]], abs=0.02)


@pytest.mark.parametrize("asked", [{"depth": 2}, {"model": Ridge()}, {"budget": {0: 0.1}}])
def test_trees_models_and_budgets_learn_through_the_features_too(asked):
    shop = Catalogue(np.random.default_rng(1), 100, "bilinear")
    ours, random, best = earned(shop, opegym.improve(shop.log(1000), folds=2, **asked).policy)
    assert ours - random > 0.4 * (best - random)


@pytest.mark.slow
@pytest.mark.parametrize("own", ["means", "slopes"])
def test_items_with_strong_effects_of_their_own_are_not_supported(own):
    rng = np.random.default_rng(0)
    log, effect = Catalogue(rng, 500, "bilinear").log(4000), rng.normal(size=500)
    extra = effect[log.action] * (log.observation[:, 0] if own == "slopes" else 1)
    found = opegym.evaluate(dataclasses.replace(log, reward=log.reward + extra), effect.argmax())
    assert found.verdict == "doubtful"
    assert "items-differ" in {warning.code for warning in found.warnings}


def test_a_broad_target_keeps_the_weights_of_single_items():
    shop = Catalogue(np.random.default_rng(2), 500, "curved", own_effects=1.0)
    found = opegym.evaluate(shop.log(3000, recorded=False), "uniform")
    assert (found.method, found.verdict) == ("wdr", "supported")
    assert shop.means(shop.people(3000)).mean() in found.interval


def test_similar_items_needs_features():
    log = opegym.read_log({"action": [0, 1] * 50, "reward": np.arange(100.0)})
    with pytest.raises(opegym.NotApplicableError, match="action_features="):
        opegym.evaluate(log, 1, method="similar-items")
