"""Episodes that are missing or cut give the right value, or a doubt that says what to do."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.data import Batch
from opegym_evaluators.premises.resets import unflagged_time_limit

pytestmark = pytest.mark.filterwarnings("ignore:The recorder left out", "ignore:Skipped a damaged")


def doubt(estimate):
    """Return the message of the failed check of drop-out."""
    assert estimate.verdict == "doubtful"
    (message,) = [x.message for x in estimate.warnings if x.code == "drop-out" and x.serious]
    return message


def assert_right(estimate, truth):
    assert (estimate.verdict, truth in estimate.interval) == ("supported", True)


def weekly_visits(lengths):
    """Treatment pays 1.2 at each step. No column flags an end."""
    rng, episode = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    treat = rng.integers(2, size=len(episode))
    reward = 1 + 0.2 * treat + rng.normal(size=len(episode))
    return pd.DataFrame({"episode": episode, "action": treat, "propensity": 0.5, "reward": reward})


LENGTHS = np.minimum(10, np.random.default_rng(1).integers(1, 20, 2000))


@pytest.mark.slow
@pytest.mark.parametrize("horizon", [10, None])
def test_short_episodes_without_flags_are_a_question_with_two_answers(horizon):
    table = weekly_visits(LENGTHS)
    asked = doubt(opegym.evaluate(opegym.read_log(table, horizon=horizon), 1))
    assert f"{(LENGTHS < 10).sum()} of 2,000" in asked
    for answer, truth in {"terminated": 1.2 * LENGTHS.mean(), "truncated": 12}.items():
        assert f"{answer}=True" in asked
        log = opegym.read_log(table, horizon=horizon, **{answer: True})
        assert_right(opegym.evaluate(log, 1, level=0.999), truth)


@pytest.mark.slow
@pytest.mark.parametrize("saved", [True, False])
def test_the_question_and_its_answers_reach_files_and_scans(tmp_path, saved):
    table = weekly_visits(LENGTHS)
    for number, rows in enumerate([table[table.episode < 900], table[table.episode >= 900]]):
        (opegym.read_log(rows).save if saved else rows.to_parquet)(tmp_path / f"{number}.parquet")
    for opener in (opegym.read_log, lambda x, **said: ShardedLog(x, rows_in_part=8000, **said)):
        assert "truncated=True" in doubt(opegym.evaluate(opener(tmp_path), 1, method="wdr"))
        for answer, truth in {"terminated": 1.2 * LENGTHS.mean(), "truncated": 12}.items():
            log = opener(tmp_path, **{answer: True})
            assert_right(opegym.evaluate(log, [0.5, 0.5], level=0.999), truth * 1.1 / 1.2)


def test_the_command_line_takes_both_answers(cli, tmp_path):
    weekly_visits(LENGTHS).to_csv(path := tmp_path / "log.csv", index=False)
    for flag, truth in {"--ended": 1.2 * LENGTHS.mean(), "--dropped-out": 12}.items():
        found = json.loads(cli("evaluate", path, "--policy", "1", flag, "--json").out)
        assert (found["verdict"], found["value"]) == ("supported", pytest.approx(truth, abs=0.4))
    assert "not both" in cli("inspect", path, "--ended", "--dropped-out").err


def test_a_few_short_episodes_only_widen_the_interval():
    whole, one_short = (
        opegym.evaluate(opegym.read_log(weekly_visits([first] + [10] * 1999)), 1, level=0.999)
        for first in (10, 2)
    )
    assert_right(one_short, 12)
    assert 1.1 < one_short.interval.width / whole.interval.width < 1.5


@pytest.mark.slow
def test_episodes_that_are_truncated_before_the_others_need_a_horizon():
    table = weekly_visits(LENGTHS)
    table["truncated"] = table.episode != table.episode.shift(-1)
    assert "truncated=True" in doubt(opegym.evaluate(opegym.read_log(table), 1))
    for said in ({"horizon": 10}, {"truncated": True}):
        assert_right(opegym.evaluate(opegym.read_log(table, **said), 1, level=0.999), 12)


def test_rows_that_are_missing_within_episodes_are_a_doubt():
    table = weekly_visits([10] * 500).assign(step=np.tile(range(10), 500))
    kept = table[(table.reward > -0.5) | table.step.isin([0, 9])]
    assert "skip a number" in doubt(opegym.evaluate(opegym.read_log(kept, terminated=True), 1))


def test_people_who_are_lost_before_the_final_score_do_not_score_zero():
    rng, here, visits = np.random.default_rng(0), np.ones(4000, dtype=bool), []
    for visit in range(4):
        drug, score = rng.integers(2, size=4000), rng.normal(10, 1, 4000) * (visit == 3)
        rows = {"episode": range(4000), "step": visit, "action": drug, "reward": score}
        visits.append(pd.DataFrame(rows)[here])
        here &= rng.random(4000) > np.where(drug, 0.01, 0.08)
    log, targets = opegym.read_log(pd.concat(visits), horizon=4), {"always": 1, "never": 0}
    ranked = opegym.compare(log, targets)
    assert (ranked.deploy, "truncated=True" in doubt(ranked.estimates["logger"])) == (None, True)
    ranked = opegym.compare(opegym.read_log(log, truncated=True), targets, level=0.999)
    assert_right(ranked.difference("always", "never"), 0)


class Ledge(gym.Env):
    """Action 1 pays 1, or with some `risk` crashes, at an observation that no log can hold."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def __init__(self, risk, cost=50):
        self.risk, self.cost = risk, cost

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        crash = bool(action == 1 and self.np_random.random() < self.risk)
        reward = (-self.cost if crash else action) + self.np_random.uniform(-1, 1)
        return -1 if crash else 0, reward, crash or self.steps == 5, False, {}


def test_episodes_left_out_for_a_bad_step_reach_every_verdict(tmp_path):
    log = opegym.collect(Ledge(0.1), "uniform", 2000, seed=0)
    log.save(tmp_path / "log.parquet")
    count = f"left out {2000 - len(log)} of"
    for same in (log, log[:500], opegym.read_log(tmp_path), opegym.scan_log(tmp_path)):
        assert count in doubt(opegym.evaluate(same, 1))
    assert opegym.compare(log, {"on": 1}).deploy is None
    assert count in doubt(opegym.improve(log).gain)


def test_a_few_episodes_left_out_are_bounded_only_by_a_declared_range():
    log = opegym.collect(Ledge(0.0004, cost=1), "uniform", 2000, seed=0)
    assert 0 < 2000 - len(log) < 4
    assert "reward_range=" in doubt(opegym.evaluate(log, 1))
    assert_right(opegym.evaluate(log, 1, reward_range=(-2, 2), method="wdr", level=0.999), 4.99)


class Survive(gym.Env):
    """Pays 1 at each step, and lasts 20 steps on average."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.np_random.normal(1, 0.1), bool(self.np_random.random() < 0.05), False, {}


def test_a_folder_that_is_read_during_a_run_counts_the_running_episodes(tmp_path):
    makers = [lambda: gym.wrappers.TimeLimit(Survive(), 200)] * 32
    envs = opegym.RecordVectorTrajectories(gym.vector.SyncVectorEnv(makers), tmp_path)
    envs.reset(seed=0)
    rng = np.random.default_rng(0)

    def run(steps):
        for _ in range(steps):
            envs.set_propensity(np.full(32, 0.5))
            envs.step(rng.integers(2, size=32))
        envs._destination.save()

    run(20), run(30)
    running = f"lacks {(~envs.log.finished).sum()} of {len(envs.log)} episodes"
    for opener in (opegym.read_log, opegym.scan_log):
        assert running in doubt(opegym.evaluate(opener(tmp_path), "uniform"))
    envs.close()
    log = opegym.read_log(tmp_path)
    assert log.info.notes == envs.log.info.notes == ()
    assert_right(opegym.evaluate(log, "uniform", level=0.999), 20)
    assert "have no ending" in doubt(opegym.evaluate(log, "uniform", method="wpdis"))
    run(1000)
    assert_right(opegym.evaluate(opegym.read_log(tmp_path), "uniform", level=0.999), 20)
    envs.close()


@pytest.mark.parametrize("after_a_bad_reward", [True, False])
def test_abandoned_episodes_of_one_length_matter_if_they_fared_otherwise(after_a_bad_reward):
    env, rng = opegym.RecordTrajectories(Ledge(0)), np.random.default_rng(0)
    for episode in range(1000):
        env.reset(seed=episode + 1)
        for _ in range(5):
            env.set_propensity(0.5)
            reward = env.step(rng.integers(2))[1]
            if reward < -0.7 if after_a_bad_reward else rng.random() < 0.08:
                break
    found = opegym.evaluate(env.log, "uniform", method="wpdis", level=0.999)
    if after_a_bad_reward:
        assert "have no ending" in doubt(found)
    else:
        assert_right(found, 2.5)


def test_skipped_files_are_counted(tmp_path):
    log = opegym.collect(Ledge(0), "uniform", 900, seed=0)
    for number in range(3):
        log[number::3].save(tmp_path / f"{number}.parquet")
    (tmp_path / "3.parquet").write_bytes(b"PAR1")
    for opener in (opegym.read_log, opegym.scan_log):
        assert "25.0% of the files" in doubt(
            opegym.evaluate(opener(tmp_path, skip_damaged=True), 1)
        )


def walks(limit, episodes=3000):
    """Return flat rows of walks that pay 5 at place 5, with no flag for the time limit."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        place = 0
        for _ in range(limit):
            action = int(rng.integers(2))
            after = max(place + (2 * action - 1) * (1 if rng.random() < 0.8 else -1), 0)
            rows.append((place, action, 5.0 * (after == 5) - 0.1, after == 5))
            if (place := after) == 5:
                break
    return pd.DataFrame(rows, columns=["observations", "actions", "rewards", "terminals"])


def test_a_time_limit_without_a_flag_is_named():
    table, value = walks(10), np.zeros(6)
    for _ in range(10):  # The target moves up with the chance 0.68.
        value[:5] = -0.1 + 0.68 * np.append(value[1:5], 5) + 0.32 * value[[0, 0, 1, 2, 3]]
    assert "horizon=10." in doubt(opegym.evaluate(opegym.read_log(table), [0.2, 0.8]))
    found = opegym.evaluate(opegym.read_log(table, horizon=10), [0.2, 0.8], level=0.999)
    assert_right(found, value[0])


@pytest.mark.parametrize(("limit", "expected"), [(7, 7), (60, 60), (10**6, None)])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_resets_are_found_in_labels_and_in_features(limit, expected, noise):
    table = walks(limit, 500)
    table["observations"] += noise * np.random.default_rng(0).normal(size=len(table))
    assert unflagged_time_limit(Batch(opegym.read_log(table))) == expected


@pytest.mark.parametrize("read", ["in memory", "in shards"])
def test_numbered_episodes_that_are_missing_are_asked_about(read, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"episode": range(4000), "action": rng.integers(2, size=4000)})
    table = table.assign(reward=rng.normal(size=4000), propensity=0.5)

    def evaluated(rows, **declared):
        if read == "in memory":
            return opegym.evaluate(opegym.read_log(rows, **declared), 1)
        for part in (0, 1):
            rows[rows.episode % 2 == part].to_parquet(tmp_path / f"{part}.parquet", index=False)
        return opegym.evaluate(opegym.scan_log(tmp_path, ordered=False, **declared), 1)

    assert not evaluated(table).warnings
    without_the_worst = evaluated(table[table.reward > -1])
    assert (without_the_worst.verdict, "weight=False" in str(without_the_worst)) == (
        "doubtful",
        True,
    )
    for found in (
        evaluated(table.drop(index=7)),
        evaluated(table[rng.random(4000) < 0.8], weight=False),
    ):
        assert found.verdict == "supported"
        assert 0 in found.interval


@pytest.mark.parametrize(("lost", "verdict"), [(0.0, "supported"), (0.1, "doubtful")])
def test_rows_that_are_lost_between_regular_dates_are_doubted(lost, verdict):
    rng = np.random.default_rng(0)
    episode, day = np.indices((800, 4)).reshape(2, -1)
    table = pd.DataFrame(
        {"episode": episode, "action": rng.integers(2, size=3200), "done": day == 3}
    )
    table["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(episode // 10 + 7 * day, "D")
    table = table.assign(reward=rng.normal(1, 1, 3200), propensity=0.5)
    kept = table[~np.isin(day, (1, 2)) | (rng.random(3200) >= lost)]
    found = opegym.evaluate(opegym.read_log(kept, step="date"), 1)
    assert found.verdict == verdict
    assert lost or 4 in found.interval


def test_a_code_for_an_unknown_reward_is_asked_about():
    rng = np.random.default_rng(0)
    unknown = rng.random(3000) < 0.03
    table = pd.DataFrame({"action": rng.integers(2, size=3000), "propensity": 0.5})
    coded = table.assign(reward=np.where(unknown, -99, rng.normal(size=3000)))
    assert "pending=True" in str(found := opegym.evaluate(opegym.read_log(coded), 1))
    assert found.verdict == "doubtful"
    assert opegym.evaluate(opegym.read_log(coded, reward_range=(-99, 9)), 1).verdict == "supported"
    mended = opegym.evaluate(opegym.read_log(coded.replace(-99, np.nan), pending=True), 1)
    assert (mended.verdict, 0 in mended.interval) == ("supported", True)


@pytest.mark.slow
def test_leaving_may_follow_all_the_rewards_so_far():
    rng, people, steps = np.random.default_rng(0), 20_000, 6
    treat = rng.integers(2, size=(people, steps))
    reward = rng.normal(size=(people, 1)) + 0.2 * treat + 2 * rng.normal(size=treat.shape)
    so_far = reward.cumsum(axis=1) / np.arange(1, steps + 1)
    leaves = (rng.logistic(size=treat.shape) < -2.5 - 0.8 * so_far) & (np.arange(steps) >= 2)
    rows = {"episode": np.arange(people).repeat(steps), "action": treat.ravel(), "propensity": 0.5}
    table = pd.DataFrame(rows).assign(reward=reward.ravel())
    table = table[(leaves.cumsum(axis=1) == leaves).ravel()]
    estimate = opegym.evaluate(opegym.read_log(table, horizon=steps, truncated=True), "uniform")
    assert_right(estimate, 0.6)
    assert estimate.value == pytest.approx(reward.sum(axis=1).mean(), abs=0.06)
