"""What every built-in method must do. A new entry in `METHODS` is tested here with no more work."""

import dataclasses
import functools
import json

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import opegym
from opegym import api
from opegym.studies.generator.catalogue import Catalogue
from opegym_core.data.log import concatenate
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.options import NAMES
from support import assert_close, codes, maintenance, random_mdp, slate_log

TARGET, SLATES = [0.4, 0.6], {(0, 1): 0.1, (1, 1): 0.9}
WEIGHTED = ("is", "pdis", "wis", "wpdis", "dr", "wdr")
PROXIES = ("proximal", "proximal-history", "decoupled")
BOUNDED = {"reward_range": (-20, 20)}
SETTINGS = {
    "propensity": "estimated",
    "pool": False,
    "clip": 1.2,
    "resamples": 20,
    "unvisited": "zero",
    "hidden_states": 2,
    "fit": "not a fit",
    "device": "cpu",
    "proxy": 0,
    "odds_ratio": 2,
    "confounder": "memoryless",
    "propensity_model": LogisticRegression(),
    "q_model": LinearRegression(),
    "q": "not a table",
    "folds": 2,
    "bandwidth": 0.5,
}
pytestmark = pytest.mark.usefixtures("brief_training")
every_method = pytest.mark.parametrize("name", METHODS)


@functools.cache
def episodes_log():
    """It has a prior reading, observations in parts and bounded rewards."""
    return opegym.collect(gym.make("Decoupled-POMDP-v0", horizon=4), "uniform", 1500, seed=0)


def items_log(rows=2000, own_effects=0.0):
    return Catalogue(np.random.default_rng(0), 200, "bilinear", own_effects).log(rows)


def usable_log(name=None):
    if name == "similar-items":
        return items_log()
    return slate_log(np.random.default_rng(0)) if name == "pseudo-inverse" else episodes_log()


def usual_target(name):
    return {"pseudo-inverse": SLATES, "similar-items": 7}.get(name, TARGET)


def evaluate(log, name, target=None, **options):
    if name == "simulator":
        pytest.importorskip("torch")
    target = usual_target(name) if target is None else target
    return opegym.evaluate(log, target, method=name, **BOUNDED, **options)


@functools.cache
def usual(name):
    return evaluate(usable_log(name), name)


@pytest.mark.slow
@every_method
def test_the_same_seed_gives_the_same_result(name):
    assert evaluate(usable_log(name), name).to_dict() == usual(name).to_dict()


@pytest.mark.slow
@every_method
def test_the_order_of_a_fixed_loggers_episodes_is_irrelevant(name):
    log, expected = usable_log(name), usual(name)
    shuffled = evaluate(log[np.random.default_rng(0).permutation(len(log))], name)
    if name == "bounds":
        assert shuffled.interval == pytest.approx(expected.interval, abs=0.1)
    elif name in ("dr", "wdr", "latent", "simulator", "pseudo-inverse", "similar-items"):
        assert abs(shuffled.value - expected.value) < expected.interval.width / 4
    else:
        assert shuffled.value == pytest.approx(expected.value)


@pytest.mark.slow
@every_method
def test_shards_agree_with_memory(name, tmp_path):
    for number, episodes in enumerate((slice(700), slice(700, None))):
        usable_log(name)[episodes].save(tmp_path / f"{number}.parquet")
    shards = ShardedLog(tmp_path, rows_in_part=1)
    assert_close(evaluate(shards, name).to_dict(), usual(name).to_dict())


@every_method
def test_checks_are_listed_and_decide_the_verdict(name):
    estimate = usual(name)
    listed = json.loads(json.dumps(estimate.to_dict(), allow_nan=False))["checks"]
    assert [list(check) for check in listed] == [["name", "outcome", "statistic", "reason"]] * len(
        listed
    )
    assert len({check.name for check in estimate.checks}) == len(listed) > 0
    assert all(check.reason for check in estimate.checks)
    failed = [check for check in estimate.checks if check.outcome == "failed"]
    assert {check.name for check in failed} <= codes(estimate)
    assert estimate.verdict != "supported" or {c.outcome for c in estimate.checks} == {"passed"}


def unidentified_log():
    """Nothing is observed and nothing lasts, so the action or the state may be what pays."""
    model = opegym.TabularModel(
        start=[0.5, 0.5],
        transitions=np.full((2, 2, 2), 0.5),
        rewards=[[0, 0], [5, 5]],
        emissions=[[1], [1]],
        horizon=3,
    )
    logger = opegym.StatePolicy([[0.2, 0.8], [0.8, 0.2]])
    return opegym.collect(gym.make("Tabular-v0", model=model), logger, 5000, seed=0)


@functools.cache
def log_that_breaks(assumption):
    """Return a log on which the assumption is plainly false, and the options to use it with."""
    rng, decoupled = np.random.default_rng(0), gym.make("Decoupled-POMDP-v0", horizon=4)
    plain = opegym.collect(random_mdp(rng), "uniform", 1000, seed=0)
    if assumption in ("observed_state", "unforeseeable_errors"):
        return opegym.collect(maintenance(horizon=5), "uniform", 3000, seed=0), {}
    if assumption == "no_confounding":
        return opegym.collect(maintenance(horizon=5), "expert", 3000, seed=0), {}
    if assumption in ("known_propensities", "true_propensities"):
        return dataclasses.replace(plain, propensity=plain.propensity / 2), {
            "propensity": "recorded"
        }
    if assumption == "fixed_logger":
        halves = [opegym.collect(decoupled, [p, 1 - p], 500, seed=rng) for p in (0.9, 0.1)]
        return concatenate(halves), {}
    if assumption in ("constant_dynamics", "faithful_simulator"):
        return dataclasses.replace(plain, reward=plain.reward + plain.step), {"pool": True}
    if assumption in ("finished_episodes", "accounted_episodes"):
        log = usable_log()
        ended, longer = np.arange(len(log)) % 2 == 0, dataclasses.replace(log.info, horizon=6)
        return dataclasses.replace(log, terminated=ended, truncated=ended & False, info=longer), {}
    if assumption == "sound_regressor":
        feature = rng.normal(size=2000)
        rows = {"observation": feature, "action": 1 * (feature > 2.5), "reward": np.sin(feature)}
        return opegym.read_log(rows), {}
    if assumption == "target_of_the_observation":
        expert = opegym.collect(maintenance(horizon=5), "expert", 1000, seed=0, oracle=True)
        return dataclasses.replace(expert, extras=pa.table({"state": expert.hidden_state})), {
            "target": "state"
        }
    if assumption == "identified_value":
        return unidentified_log(), {"hidden_states": 2}
    if assumption.startswith("visited") or assumption in (
        "overlap",
        "covered_region",
        "possible_actions",
        "limited_confounding",
    ):
        return opegym.collect(random_mdp(rng), 0, 1000, seed=0), {}
    if assumption == "true_slot_propensities":
        return slate_log(rng, chance=0.25), {}
    if assumption == "covered_slots":
        return slate_log(rng, rows=40), {}
    if assumption == "separate_slots":
        return slate_log(rng, together=4.0), {}
    if assumption == "described_items":
        return items_log(own_effects=1.0), {}
    if assumption == "covered_items":
        return items_log(rows=60), {}
    if assumption == "strong_proxy":
        noise = rng.permutation(usable_log().observation)
        return dataclasses.replace(usable_log(), observation=noise), {}
    assert assumption == "few_hidden_states", f"Add a log that breaks {assumption}."
    return opegym.collect(maintenance(horizon=5), "expert", 3000, seed=0), {"hidden_states": 1}


MARKOV = ["observed_state", "constant_dynamics", "visited_cells"]
ASSUMPTIONS = {
    **dict.fromkeys(WEIGHTED, ("known_propensities", "accounted_episodes", "overlap")),
    "model": [*MARKOV, "no_confounding", "fixed_logger"],
    "weighted-model": [*MARKOV, "true_propensities", "possible_actions"],
    **{
        name: ["sound_regressor", "no_confounding", "observed_state", "fixed_logger"]
        for name in ("drl", "fqe")
    },
    "adaptive": [*MARKOV, "no_confounding"],
    "certified": ["no_confounding", "observed_state"],
    **dict.fromkeys(PROXIES, ("strong_proxy", "fixed_logger", "finished_episodes")),
    "latent": [
        "few_hidden_states",
        "identified_value",
        "visited_states",
        "target_of_the_observation",
    ],
    "simulator": ["covered_region", "faithful_simulator", "unforeseeable_errors"],
    "pseudo-inverse": ["true_slot_propensities", "covered_slots", "separate_slots"],
    "similar-items": ["described_items", "covered_items"],
    "bounds": ["limited_confounding"],
}
#: The checks, one of which must fail when an assumption is false.
FAULTS = {
    "known_propensities": {"wrong-propensities"},
    "true_propensities": {"wrong-propensities"},
    "true_slot_propensities": {"wrong-propensities"},
    "accounted_episodes": {"drop-out"},
    "finished_episodes": {"drop-out"},
    "overlap": {"no-overlap"},
    "limited_confounding": {"no-overlap"},
    "visited_cells": {"no-overlap"},
    "visited_states": {"low-sample-size"},
    "covered_region": {"no-overlap", "low-sample-size"},
    "covered_slots": {"low-sample-size"},
    "possible_actions": {"no-overlap"},
    "observed_state": {"hidden-state"},
    "unforeseeable_errors": {"hidden-state"},
    "no_confounding": {"hidden-state"},
    "constant_dynamics": {"changing-dynamics"},
    "faithful_simulator": {"changing-dynamics", "failed-backtest"},
    "fixed_logger": {"adaptive-log"},
    "sound_regressor": {"low-sample-size", "diverged"},
    "strong_proxy": {"weak-proxy"},
    "few_hidden_states": {"poor-fit"},
    "identified_value": {"ambiguous-fit"},
    "target_of_the_observation": {"target-saw-more"},
    "separate_slots": {"slots-interact"},
    "described_items": {"items-differ"},
    "covered_items": {"low-sample-size"},
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "assumption"), [(x, y) for x in METHODS for y in ASSUMPTIONS[x]])
def test_a_log_that_breaks_an_assumption_is_not_supported(name, assumption):
    log, options = log_that_breaks(assumption)
    estimate = evaluate(log, name, **options)
    assert estimate.verdict != "supported"
    assert FAULTS[assumption] & {
        check.name for check in estimate.checks if check.outcome == "failed"
    }


@pytest.mark.slow
@every_method
def test_an_option_that_is_not_read_changes_nothing_and_is_named(name):
    estimand = api.estimands(usable_log(name), {"": usual_target(name)}, {})[""]
    read = set(METHODS[name].specialised(estimand).options) | (
        {"q"} if name in ("dr", "wdr") else set()
    )
    read |= (
        {"propensity_model", "q_model", "pool", "folds"} if name in ("fqe", *WEIGHTED) else set()
    )
    assert read <= set(NAMES)
    unread = {option: x for option, x in SETTINGS.items() if option not in read}
    found, expected = evaluate(usable_log(name), name, **unread), usual(name)
    notes = [warning for warning in found.warnings if warning.code == "unused-option"]
    assert len(notes) == len(unread)
    for option, note in zip(sorted(unread), notes, strict=True):
        assert (f" {option} " in note.message, note.serious) == (True, False)
    assert (found.interval, found.verdict) == (expected.interval, expected.verdict)


@every_method
@pytest.mark.parametrize(
    "bad",
    [
        {"target": [0.5, 0.6]},
        {"target": np.full((7, 3), 1 / 3)},
        {"target": lambda observation: [np.nan, 1]},
        {"gamma": 2},
        {"level": "high"},
        {"no_such_option": 1},
        {"log": "a path"},
        {"log": usable_log()[:0]},
    ],
)
def test_bad_input_is_an_opegym_error(name, bad):
    with pytest.raises(opegym.OpegymError):
        evaluate(**{"log": usable_log(name), "name": name} | bad)


@every_method
@pytest.mark.parametrize("episodes", [1, 2])
def test_a_tiny_log_is_refused_or_doubted(name, episodes):
    try:
        estimate = evaluate(usable_log(name)[:episodes], name)
    except opegym.OpegymError:
        return
    assert estimate.verdict != "supported"
