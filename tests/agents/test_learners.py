import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import opegym
from support import assert_mean_near, assert_same_rows, maintenance, random_mdp

NAMES = ["ucb-vi", "greedy", "thompson", "sarsa"]


def nonstationary(**keywords):
    return gym.make("Nonstationary-MDP-v0", **keywords)


def stepped(env):
    return gym.wrappers.RecordEpisodeStatistics(env)


@pytest.mark.parametrize("wrap", [lambda env: env, stepped])
def test_ucb_vi_acts_as_a_slow_transcription_does(wrap):
    log = opegym.collect(wrap(nonstationary(horizon=3)), opegym.UCBVI(0.7), 60, seed=0)
    s, a, r = (x.reshape(-1, 3) for x in (log.observation, log.action, log.reward))
    for episode in range(60):
        value = np.zeros(2)
        for step in (2, 1, 0):
            q, counts = np.full((2, 2), 3.0 - step), np.zeros((2, 2))
            for cell in np.ndindex(2, 2):
                seen = (s[:episode, step] == cell[0]) & (a[:episode, step] == cell[1])
                if seen.any():
                    counts[cell] = seen.sum()
                    mean = (r[:episode, step] + value[s[:episode, min(step + 1, 2)]])[seen].mean()
                    q[cell] = min(3 - step, mean + 0.7 * np.sqrt(np.log(episode + 2) / seen.sum()))
            value, state = q.max(axis=1), s[episode, step]
            assert a[episode, step] == min((0, 1), key=lambda x: (-q[state, x], counts[state, x]))


def test_sarsa_acts_as_a_slow_transcription_does():
    learner = opegym.SARSA()
    log, q = opegym.collect(nonstationary(horizon=3), learner, 80, seed=0), np.zeros((4, 2, 2))
    s, a, r, p = (
        x.reshape(-1, 3) for x in (log.observation, log.action, log.reward, log.propensity)
    )
    for i, t in np.ndindex(80, 3):
        best = q[t, s[i, t]] == q[t, s[i, t]].max()
        assert p[i, t] == pytest.approx(0.05 + 0.9 * best[a[i, t]] / best.sum())
        assert p[i, t] == pytest.approx(learner.policies[i][t, s[i, t], a[i, t]])
        ahead = q[t + 1, s[i, t + 1], a[i, t + 1]] if t < 2 else 0
        q[t, s[i, t], a[i, t]] += 0.1 * (r[i, t] + ahead - q[t, s[i, t], a[i, t]])
    assert (learner.greedy_policy.argmax(axis=-1) == q[:3].argmax(axis=-1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "env",
    [
        nonstationary(horizon=3),
        gym.make("Decoupled-POMDP-v0", horizon=2),
        random_mdp(np.random.default_rng(0)),
    ],
)
def test_compiled_and_stepped_runs_agree_in_distribution(name, env):
    runs = [
        [opegym.collect(runner, name, 25, seed=seed) for seed in range(100)]
        for runner in (env, stepped(env))
    ]
    for measure in (
        lambda log: log.reward.sum(),
        lambda log: log.action.sum(),
        lambda log: log.observation.sum(),
    ):
        assert stats.ttest_ind(*([measure(log) for log in logs] for logs in runs)).pvalue > 1e-4


@pytest.mark.parametrize("learner", [opegym.UCBVI(), opegym.UCBVI(thompson=True), opegym.SARSA()])
def test_learners_learn_and_the_shadow_log_reruns_their_policies(learner):
    env = nonstationary()
    opegym.collect(env, learner, 1000, seed=0)
    assert opegym.collect(env, learner, 2000, seed=1).policy_version[0] == 1000
    assert opegym.true_value(env, learner.greedy_policy) > 1.5
    shadow = opegym.collect(env, learner.policies[:200], 200, seed=2)
    expected = [
        learner.policies[i][t, s, a]
        for i, t, s, a in zip(
            shadow.episode, shadow.step, shadow.observation, shadow.action, strict=True
        )
    ]
    assert shadow.propensity == pytest.approx(expected)
    assert_mean_near(
        shadow.returns() - [opegym.true_value(env, policy) for policy in learner.policies[:200]], 0
    )


@pytest.mark.parametrize("name", NAMES)
def test_foreign_environments_and_seeds(name):
    env = (
        gym.make("Blackjack-v1", max_episode_steps=3)
        if name == "sarsa"
        else gym.make("FrozenLake-v1")
    )
    assert_same_rows(*(opegym.collect(env, name, 30, seed=0) for _ in range(2)))
    with pytest.raises(opegym.OpegymError, match="discrete"):
        opegym.collect(gym.make("CartPole-v1"), name, 1)


@pytest.mark.parametrize("policies", [["never-fix", "always-fix"], [[[1, 0]] * 2, [[0, 1]] * 2]])
def test_a_list_of_policies_takes_turns(policies):
    log = opegym.collect(maintenance(), policies, 5, seed=0)
    assert list(log.action) == list(log.episode % 2) == list(log.policy_version)
    by_step = opegym.collect(maintenance(horizon=2), [[[1, 0]] * 2, [[0, 1]] * 2], 5, seed=0)
    assert list(by_step.action) == list(by_step.step)
