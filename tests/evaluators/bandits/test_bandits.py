import dataclasses
import json

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opegym
from opegym.studies.regret import true_matrices
from opegym_core.arrays import matvec
from opegym_core.data.spaces import Finite
from opegym_evaluators.bandits import kernels, offline
from opegym_evaluators.bandits.querying import ask
from support import ROOT, assert_mean_near

SMALL = {"features": 6, "observed": 4, "arms": 3, "noise": 1.0}
ENV = gym.make("Confounded-Bandit-v0", **SMALL).unwrapped
BEHAVIOR, ARMS = ENV.policies["behavior"], Finite(range(3))
LOG = opegym.collect(ENV, "behavior", 20_000, seed=0)
MATRICES = true_matrices(ENV, np.random.default_rng(0))
KINDS = [
    {"constraints": "none"},
    {"constraints": "naive"},
    {"constraints": "known", "matrices": MATRICES},
    {"constraints": "estimated", "behavior": BEHAVIOR},
    {"constraints": "estimated", "behavior": BEHAVIOR, "restart": True},
    {"behavior": BEHAVIOR},
    {"behavior": BEHAVIOR, "thompson": True},
    {},
]


def drawn(rounds, seed=0):
    rng = np.random.default_rng(seed)
    contexts = ENV.contexts(rounds, rng)
    return contexts, contexts @ ENV.weights.T + rng.standard_normal((rounds, 1))


def step_through(learner, contexts, rewards):
    actions = []
    for x, paid in zip(contexts, rewards, strict=True):
        actions.append(learner.choose(x))
        learner.update(x, actions[-1], paid[actions[-1]])
    return actions


def fit(log):
    return offline.fit_offline(log.observation, log.action, log.reward, ARMS)


def test_least_squares_converges_to_the_constraint_with_the_stated_covariance():
    limit, big = matvec(MATRICES, ENV.weights), opegym.collect(ENV, "behavior", 400_000, seed=1)
    errors = [np.sqrt(np.mean((fit(big[:n]).b - limit) ** 2)) for n in (400, 4000, 400_000)]
    assert errors[0] > errors[1] > 3 * errors[2]
    assert errors[2] < 0.02 < 0.1 < np.abs(limit - ENV.weights[:, :4]).max()
    parts = [fit(big[n : n + 2000]) for n in range(0, 400_000, 2000)]
    first = parts[0]
    covariance = first.residual_variance[0] / first.counts[0] * np.linalg.inv(first.r11[0])
    spread = np.var([part.b[0] for part in parts], axis=0)
    assert spread == pytest.approx(covariance.diagonal(), rel=0.35)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("regress", [False, True])
def test_queries_recover_the_matrices(sampled, regress):
    full = opegym.collect(ENV, "behavior", 100_000, seed=2, oracle=True)
    contexts, found = offline.contexts_of(full, True), fit(LOG)
    queries = offline.QueryMoments.empty(3, 4, 6).plus(
        contexts, np.eye(3)[full.action] if sampled else ask(BEHAVIOR, contexts, ARMS)
    )
    assert found.whitening @ offline.constraint_matrices(found, queries, regress)[
        0
    ] == pytest.approx(MATRICES, abs=0.06)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(0, 4), st.booleans())
def test_algorithm_1_acts_as_the_slides_literally_say(seed, rows, deficient):
    rng = np.random.default_rng(seed)
    matrices = rng.normal(size=(3, rows, 6))
    matrices[:, 1:2] = 2 * matrices[:, :1] if deficient and rows > 1 else matrices[:, 1:2]
    values, (contexts, rewards) = matvec(matrices, ENV.weights), drawn(120, seed)
    learner = opegym.OFUL(
        features=6, arms=3, constraints="known", matrices=matrices, values=values, noise=1.5
    )
    actions = step_through(learner, contexts, rewards)
    v, y = np.tile(2.25 * np.eye(6), (3, 1, 1)), np.zeros((3, 6))
    for x, paid, action in zip(contexts, rewards, actions, strict=True):
        scores = []
        for m, b, v_a, y_a in zip(matrices, values, v, y, strict=True):
            dagger = np.linalg.pinv(m, rcond=1e-9)
            projected = (p := np.eye(6) - dagger @ m) @ v_a @ p
            inverse, scales = np.linalg.pinv(projected, rcond=1e-9), np.linalg.eigvalsh(projected)
            estimate = inverse @ (y_a - (v_a - 2.25 * np.eye(6)) @ dagger @ b) + dagger @ b
            beta = 1.5 * np.sqrt(
                2 * np.log(3 / 0.05) + np.log(scales[scales > 1e-6] / 2.25).sum()
            ) + 1.5 * np.sqrt(6)
            scores.append(x @ estimate + 0.25 * beta * np.sqrt(x @ inverse @ x))
        assert action == np.argmax(scores)
        v[action] += np.outer(x, x)
        y[action] += x * paid[action]
    assert matvec(matrices, learner.weights) == pytest.approx(values, abs=1e-9)
    if rows == 0:
        assert (
            list(
                opegym.OFUL(features=6, arms=3, constraints="none", noise=1.5).run(
                    contexts, rewards
                )
            )
            == actions
        )


def test_the_confidence_set_holds_the_true_weights():
    held = []
    for seed in range(100):
        exact = {
            "matrices": MATRICES,
            "values": matvec(MATRICES, ENV.weights),
            "norm": np.linalg.norm(ENV.weights, axis=1).max(),
        }
        learner, inside = (
            opegym.OFUL(features=6, arms=3, constraints="known", noise=1, alpha=1, **exact),
            True,
        )
        for part in zip(*(np.split(array, 10) for array in drawn(500, seed)), strict=True):
            learner.run(*part)
            state, error = learner._state, learner.weights - ENV.weights
            radius = np.sqrt(state.tuning[2] + state.table[:, -3]) + state.tuning[3]
            inside &= (
                np.einsum("ai,aij,aj->a", error, state.view("gram") + np.eye(6), error) <= radius**2
            ).all()
        held.append(inside)
    assert np.mean(held) >= 0.95


@pytest.mark.parametrize("options", KINDS)
def test_one_round_at_a_time_a_whole_run_and_a_restored_learner_agree(options, tmp_path):
    contexts, rewards = drawn(700)
    first, second = (opegym.OFUL(LOG, features=6, **options) for _ in range(2))
    actions = step_through(first, contexts[:333], rewards[:333])
    first.save(tmp_path / "learner.npz")
    restored = opegym.OFUL.load(tmp_path / "learner.npz", behavior=options.get("behavior"))
    assert actions + step_through(restored, contexts[333:], rewards[333:]) == list(
        second.run(contexts, rewards)
    )
    assert restored.weights == pytest.approx(second.weights)
    assert restored.noise == pytest.approx(1, abs=0.12)


def test_format_1_still_opens():
    learner = opegym.OFUL.load(ROOT / "tests/stored/learner-v1.npz")
    expected = json.loads((ROOT / "tests/stored/learner-v1.json").read_text())
    assert (learner.version, learner.weights) == (40, pytest.approx(np.array(expected["weights"])))
    assert list(learner.run(expected["contexts"], expected["rewards"])) == expected["actions"]


def test_the_log_helps_and_the_naive_start_misleads():
    def regret(**options):
        envs = [
            gym.make("Confounded-Bandit-v0", instance=i, features=8, observed=6, arms=4)
            for i in range(4)
        ]
        runs = (
            opegym.run_oful(
                opegym.collect(e, "behavior", 50_000, seed=0), e, rounds=5000, **options
            )
            for e in envs
        )
        return sum(run.regret[-1] for run in runs)

    assert regret(behavior="behavior") < 0.6 * regret(constraints="none")
    assert regret(behavior="behavior") < regret(constraints="naive")


@pytest.mark.slow
@pytest.mark.parametrize("behavior", [None, "logged", "behavior"])
def test_replay_agrees_with_the_simulator(behavior):
    gaps = []
    for seed in range(25):
        full = opegym.collect(ENV, "behavior", 6000, seed=100 + seed, oracle=True)
        replayed = opegym.run_oful(LOG, full, rounds=300, behavior=behavior, seed=seed)
        simulated = opegym.run_oful(
            LOG, ENV, rounds=300, behavior=behavior and "behavior", seed=seed
        )
        gaps.append(replayed.rewards.mean() - simulated.rewards.mean())
    assert_mean_near(gaps, 0, sigmas=3.5)
    assert (replayed.regret, replayed.supported_rounds) == (None, pytest.approx(390, abs=20))
    with pytest.raises(opegym.OpegymError, match=r"supports about \d+ rounds"):
        opegym.run_oful(LOG, full, rounds=1000, behavior=behavior)


def test_runs_are_recorded_like_any_agents():
    log = opegym.collect(ENV, opegym.OFUL(LOG, features=6), 50, seed=0)
    assert (log.observation.shape, list(log.policy_version)) == ((50, 6), list(range(50)))
    recorder = opegym.RecordTrajectories(ENV)
    assert list(opegym.run_oful(LOG, recorder, rounds=9, observed=1).rewards) == list(
        recorder.log.reward
    )


@pytest.mark.parametrize("options", KINDS[1:])
def test_a_missing_arm_and_collinear_features_fall_back_with_a_warning(options):
    twins = np.column_stack([LOG.observation[:, :3], LOG.observation[:, 2]])
    for log, message in (
        (LOG[LOG.action != 1], "Arms 1 have fewer"),
        (dataclasses.replace(LOG, observation=twins), "collinear"),
    ):
        with pytest.warns(UserWarning, match=message):
            learner = opegym.OFUL(log, features=6, **options)
        learner.run(*drawn(3000))
        assert np.abs(learner.weights).max() < 20
    with pytest.warns(UserWarning, match="fewer"):
        empty = opegym.OFUL(LOG[:9], features=6, noise=1, **{**options, "thompson": False})
    if not options.get("restart"):
        assert list(empty.run(*drawn(200))) == list(
            opegym.OFUL(features=6, arms=3, constraints="none", noise=1).run(*drawn(200))
        )


def test_a_failed_update_changes_nothing():
    broken = []
    learner, twin = (
        opegym.OFUL(
            LOG,
            features=6,
            behavior=lambda x: broken[0] if broken else int(x[5] > 0),
            thompson=True,
        )
        for _ in range(2)
    )
    contexts, rewards = drawn(60)
    for x, paid in zip(contexts, rewards, strict=True):
        for bad in (
            (x[:5], 0, 1),
            (x * np.nan, 0, 1),
            (x, 7, 1),
            (x, 0, np.inf),
            (x, 0, "a lot"),
            ("x", 0, 1),
        ):
            with pytest.raises(opegym.OpegymError):
                learner.update(*bad)
        with pytest.raises(opegym.OpegymError, match="finite"):
            learner.choose(x * np.nan)
        if learner.version < 3:
            broken.append([0.5, 0.5])
            with pytest.raises(opegym.OpegymError, match="3 probabilities"):
                learner.update(x, 0, 1)
            broken.clear()
        assert step_through(learner, [x], [paid]) == step_through(twin, [x], [paid])
    assert (learner.weights == twin.weights).all()


@pytest.mark.parametrize(
    ("online", "options", "message"),
    [
        (gym.make("Confounded-Bandit-v0", features=3, arms=3), {}, "more than the 3"),
        (gym.make("Confounded-Bandit-v0", features=6, arms=2), {}, "do not match the arms"),
        (ENV, {"constraints": "hard"}, "Unknown constraints"),
        (ENV, {"constraints": "known"}, "needs matrices"),
        (ENV, {"constraints": "known", "matrices": MATRICES[:2]}, "shape"),
        (ENV, {"constraints": "estimated"}, "needs behavior"),
        (ENV, {"alpah": 1}, "Did you mean 'alpha'"),
        (LOG, {}, "needs a propensity"),
    ],
)
def test_refusals(online, options, message):
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.run_oful(LOG, online, rounds=5, **options)


def test_command_line(cli, tmp_path):
    LOG.save(tmp_path / "old.parquet")
    opegym.collect(ENV, "behavior", 3000, seed=1, oracle=True).save(tmp_path / "full.parquet")
    run = cli("oful", tmp_path / "old.parquet", "--rounds", 200, "--behavior", "behavior", "--json")
    assert (
        json.loads(run.out)["regret"]
        == opegym.run_oful(LOG, ENV, rounds=200, behavior="behavior").regret[-1]
    )
    run = cli(
        "oful",
        tmp_path / "old.parquet",
        "--replay",
        tmp_path / "full.parquet",
        "--save",
        tmp_path / "state.npz",
    )
    assert "supported rounds" in run.out
    assert opegym.OFUL.load(tmp_path / "state.npz").version > 150


@pytest.mark.parametrize("rare", [False, True])
def test_the_confidence_set_holds_the_weights_when_the_noise_is_estimated(rare):
    rng, weights, misses = np.random.default_rng(0), np.array([[0.6, 0.2], [0.1, 0.7]]), 0
    for _ in range(40):
        learner = opegym.OFUL(features=2, arms=2, constraints="none", alpha=1, norm=1)
        state, missed = learner._state, False
        for context in rng.dirichlet([1, 1], 30):
            arm = learner.choose(context)
            mean = weights[arm] @ context
            paid = 8 * mean * (rng.random() < 1 / 8) + 1e-3 if rare else rng.normal(mean, 3)
            learner.update(context, arm, paid)
            radii = [kernels._radius(state.tuning, gain) for gain in state.table[:, kernels.GAIN]]
            bonus = radii * np.sqrt(state.view("triangle")[:, 0])
            missed |= (np.abs(learner.weights - weights)[:, 0] > bonus).any()
        misses += missed
    assert misses <= 2
    learner.run(rng.dirichlet([1, 1], 20_000), rng.normal(size=(20_000, 2)))
    assert learner.noise == pytest.approx(1, abs=0.1)
