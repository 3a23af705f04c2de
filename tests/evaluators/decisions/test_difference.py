import functools

import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym import api
from opegym.studies import problems
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.inference.disagreement import widest_gaps
from opegym_evaluators.results import Interval, Score
from support import SecondHot, log_of, maintenance, random_mdp, random_table

BOUNDED = {"reward_range": (-20, 20)}
NEAR = {"a": [0.4, 0.6], "b": [0.401, 0.599]}


@functools.cache
def decoupled_log():
    return opegym.collect(gym.make("Decoupled-POMDP-v0", horizon=4), "uniform", 1500, seed=0)


@functools.cache
def learners_log():
    env = gym.make("Decoupled-POMDP-v0", horizon=4)
    return opegym.collect(env, opegym.SARSA(), 1500, seed=0)


def compared(log, policies, method, **options):
    try:
        return opegym.compare(log, policies, method=method, **options)
    except opegym.OpegymError as refusal:
        if method != "simulator":  # It may lack PyTorch, and is not meant for tables.
            raise
        pytest.skip(str(refusal))


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["auto", *sorted(set(METHODS) - {"pseudo-inverse", "similar-items"})]
)
@pytest.mark.parametrize("log", [decoupled_log, learners_log])
def test_a_policy_less_itself_is_nothing_and_less_its_neighbour_is_little(
    method, log, brief_training
):
    found = compared(log(), NEAR | {"copy": [0.4, 0.6]}, method, **BOUNDED)
    assert found.difference("a", "copy").interval == (0, 0)
    assert found.difference("logger", "logger").interval == (0, 0)
    assert ("a", "copy") not in found.real_differences
    assert 0 < found.difference("a", "b").interval.width < found.estimates["a"].interval.width / 4


@pytest.mark.parametrize("method", ["wpdis", "wdr", "fqe", "bounds"])
def test_a_policy_on_features_is_known_by_how_it_acts(method):
    log, _ = problems.feature_log(np.random.default_rng(0), 400, recorded=True)

    def treating(cut):
        return lambda seen: [0.7, 0.3] if seen["x0"] > cut else [0.3, 0.7]

    policies = {"a": treating(0), "copy": treating(0), "b": treating(0.5)}
    found = opegym.compare(log, policies, method=method)
    same = found.difference("a", "copy")
    assert same.interval == (0, 0)
    assert "act alike on every logged step" in same.assumptions[-1]
    assert found.difference("a", "b").interval.width > 0


@pytest.mark.parametrize("method", ["adaptive", "latent"])
def test_a_policy_with_a_memory_less_itself_is_nothing(method):
    log = opegym.collect(maintenance(horizon=4), "uniform", 400, seed=0)
    policies = {"a": SecondHot(), "copy": SecondHot(), "b": "fix-if-hot"}
    found = opegym.compare(log, policies, method=method)
    assert found.difference("a", "copy").interval == (0, 0)
    assert found.difference("a", "b").interval.width > 0


def test_policies_that_part_only_where_the_log_never_went_are_not_taken_for_one():
    rng = np.random.default_rng(0)
    episodes = [[(0, 0, rng.random(), 1), (0, 0, rng.random(), 1)] for _ in range(200)]
    log = log_of(episodes, observations=2, actions=2, horizon=2, reward_range=(0, 1))
    policies = {"a": [[0.98, 0.02], [1, 0]], "b": [[0.98, 0.02], [0, 1]]}
    found = opegym.compare(log, policies, method="model")
    # Action 1 may lead to observation 1, where one action may pay 1 and the other nothing.
    assert found.estimates["a"].value == found.estimates["b"].value
    assert 0.02 in found.difference("a", "b").interval
    assert -0.02 in found.difference("a", "b").interval


def test_the_widest_gap_holds_and_can_be_reached():
    rng = np.random.default_rng(0)
    for _ in range(20):
        env, first = random_mdp(rng, reward_noise=0), random_table(rng, 3, 2)
        policies = {"a": first, "b": 0.9 * first + 0.1 * random_table(rng, 3, 2)}
        log = opegym.collect(env, "uniform", 20, seed=rng)
        gaps = widest_gaps(*api.estimands(log, policies, {"gamma": 0.9}).values())
        a, b = (opegym.true_value(env, policy, gamma=0.9) for policy in policies.values())
        assert abs(a - b) <= gaps[0]
    log = log_of([[(0, 0, 0, 0.5)], [(0, 1, 1, 0.5)]])
    assert widest_gaps(*api.estimands(log, NEAR, {}).values())[0] == pytest.approx(0.001)


def test_shards_give_the_same_difference(tmp_path):
    for number, episodes in enumerate((slice(700), slice(700, None))):
        learners_log()[episodes].save(tmp_path / f"{number}.parquet")
    in_memory, in_shards = (
        opegym.compare(log, NEAR, method="adaptive").difference("a", "b").interval
        for log in (learners_log(), ShardedLog(tmp_path, rows_in_part=1))
    )
    assert in_shards == pytest.approx(in_memory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logger", "flat"), [("thompson", True), ("greedy", True), ("sarsa", False)]
)
def test_differences_on_a_learners_log_cover(logger, flat):
    env = problems.flat(5) if flat else gym.make("Nonstationary-MDP-v0", horizon=4)
    policies = {"a": [0.9, 0.1], "b": [0.8, 0.2]}
    truth = opegym.true_value(env, policies["a"]) - opegym.true_value(env, policies["b"])
    runs = [
        opegym.compare(opegym.collect(env, logger, 400, seed=s), policies, method="adaptive")
        for s in range(60)
    ]
    intervals = [run.difference("a", "b").interval for run in runs]
    assert np.mean([truth in interval for interval in intervals]) >= 0.95
    alone = np.median([run.estimates["a"].interval.width for run in runs])
    assert np.median([interval.width for interval in intervals]) < alone / 2


@pytest.mark.slow
def test_differences_in_the_hidden_state_model_cover():
    env, policies = maintenance(horizon=6), {"a": [0.5, 0.5], "b": [0.45, 0.55]}
    truth = opegym.true_value(env, policies["a"]) - opegym.true_value(env, policies["b"])
    logs = (opegym.collect(env, "expert", 1000, seed=s) for s in range(10))
    runs = [opegym.compare(log, policies, method="latent", hidden_states=2) for log in logs]
    assert sum(truth in run.difference("a", "b").interval for run in runs) >= 9
    assert runs[0].difference("a", "b").interval.width < runs[0].estimates["a"].interval.width / 2


@pytest.mark.parametrize(("reach", "least_width"), [(None, 0.04), (1.0, 4.0)])
def test_a_new_method_with_blocks_or_bounds_is_paired_with_no_code(reach, least_width):
    noise = np.random.default_rng(0).normal(0, 0.01, 20)

    class InBlocks(opegym.Estimator):
        def estimate(self, data, nuisances):
            rows = data.subsample
            value = float(nuisances.target(rows)[rows.log.action == 0].mean())
            bounds = () if reach is None else (Interval(value - reach, value + reach),)
            return Score(value, noise, bias_bounds={"own": (0.01, 0.01)}, bounds=bounds)

    policies = {"a": 0, "b": 1}
    found = opegym.compare(decoupled_log(), policies, method=InBlocks(), **BOUNDED)
    interval = found.difference("a", "b").interval
    assert 1 in interval
    assert least_width <= interval.width < 1.25 * least_width
