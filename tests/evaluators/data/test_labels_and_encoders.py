"""Observations that repeat are read as labels, and images through an encoder."""

import dataclasses
import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import opegym
from opegym_core.files.shards import ShardedLog
from support import codes, random_mdp, run_python

STATES = 6
PICTURES = np.random.default_rng(0).integers(256, size=(STATES, 9, 9, 1), dtype=np.uint8)
FORMS = {
    "image": PICTURES,
    "long vector": PICTURES.reshape(STATES, -1) / 255,
    "integers": np.column_stack(np.divmod(np.arange(STATES), 3)),
    "fraction": (np.arange(STATES, dtype=np.float32) / 10)[:, None],
}
TABLE = np.array([0, 1, 1, 0, 1, 0])


def world(values=None):
    env = random_mdp(np.random.default_rng(1), STATES, horizon=12)
    if values is None:
        return env
    space = gym.spaces.Box(0, 255, values.shape[1:], values.dtype)
    return gym.wrappers.TransformObservation(env, lambda state: values[state], space)


def logged(values=None, episodes=1000):
    return opegym.collect(world(values), [0.5, 0.5], episodes, seed=0)


def state_of(values, observation):
    assert observation.shape == values.shape[1:] and observation.dtype == values.dtype
    return next(state for state, x in enumerate(values) if np.array_equal(x, observation))


def in_shards(log, folder):
    for number in range(4):
        log[number * len(log) // 4 : (number + 1) * len(log) // 4].save(
            f"{folder}/{number}.parquet"
        )
    return ShardedLog(folder, rows_in_part=1)


def as_labels(log, values):
    """The same episodes as a table of numbered states."""
    frame = log.to_pandas()[
        ["episode", "action", "reward", "propensity", "terminated", "truncated"]
    ]
    seen = log.observation.reshape(-1, *values.shape[1:])
    frame["observation"] = [state_of(values, x) for x in seen]
    return opegym.read_log(frame, horizon=12)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_repeated_observations_give_what_their_labels_do(form, tmp_path):
    values = FORMS[form]
    log = logged(values)
    expected = opegym.evaluate(as_labels(log, values), dict(enumerate(TABLE)), method="model")
    targets = {"rule": lambda seen: TABLE[state_of(values, seen)], "first": 0}
    for source in (log, in_shards(log, tmp_path)):
        found = opegym.compare(source, targets, method="model").estimates["rule"]
        assert found.value == pytest.approx(expected.value)
        auto = opegym.evaluate(source, targets["rule"])
        assert auto.verdict == "supported"
        assert opegym.true_value(world(), np.eye(2)[TABLE]) in auto.interval


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_an_improved_policy_acts_on_the_observation_itself(form, tmp_path):
    values = FORMS[form]
    log = logged(values, 2000)
    found = opegym.improve(in_shards(log, tmp_path) if form == "image" else log)
    expected = opegym.improve(as_labels(log, values)).policy
    assert found.route == "table" and found.safe
    found.policy.save(tmp_path / "policy.json")
    policy, live = opegym.load_policy(tmp_path / "policy.json"), values[:-1]
    table = expected.action_probabilities(np.arange(len(live)), step=0).to_numpy()
    assert policy.action_probabilities(live, step=0).to_numpy() == pytest.approx(table)
    assert len(policy.act(log[:5].to_pandas(), step=0)) == log[:5].steps
    assert opegym.evaluate(log, policy).value == pytest.approx(found.estimate.value)
    assert (
        opegym.collect(world(values), policy, 300, seed=1).returns().mean() > log.returns().mean()
    )
    assert "A table" in str(found) and found.to_dict()["safe"]


@pytest.mark.slow
def test_inspect_and_report_count_the_images(tmp_path):
    log = logged(PICTURES)
    log.save(tmp_path / "log.parquet")
    done = run_python("-m", "opegym", "inspect", tmp_path / "log.parquet", "--json")
    assert json.loads(done.stdout)["observations"].endswith("read as 5 labels")
    assert "#0" in opegym.report(log, 0).html()


def test_a_function_that_samples_is_not_frozen_at_one_draw():
    log, rng = logged(FORMS["integers"]), np.random.default_rng(0)
    with pytest.raises(opegym.OpegymError, match="discrete"):
        opegym.evaluate(log, lambda _: int(rng.integers(2)), method="model")


def test_columns_of_fractions_keep_their_names(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"dose": rng.choice([0.5, 1.5], 2000), "sex": rng.choice(["f", "m"], 2000)}
    )
    table["action"] = rng.integers(2, size=2000)
    table["reward"] = table.action * table.dose + rng.normal(size=2000)
    table.to_parquet(tmp_path / "log.parquet")
    means = table[table.action == (table.dose > 1)].groupby(["dose", "sex"]).reward.mean()
    expected = (means * table.groupby(["dose", "sex"]).size()).sum() / 2000
    log = opegym.read_log(table, observation=["dose", "sex"])
    found = opegym.evaluate(log, lambda df: df.dose.gt(1) * 1, method="model", by="dose")
    assert found.value == pytest.approx(expected) and list(found.groups) == [0.5, 1.5]
    shards = ShardedLog(tmp_path / "log.parquet", rows_in_part=500, observation=["dose", "sex"])
    found = opegym.evaluate(shards, lambda df: df.dose.gt(1) * 1, method="pdis")
    assert found.value == pytest.approx(expected)


def test_features_that_are_mostly_zero_stay_features():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000) * (rng.random(4000) < 0.04)
    table = pd.DataFrame({"observation": x, "action": rng.integers(2, size=4000)})
    log = opegym.read_log(table.assign(reward=x + rng.normal(size=4000)))
    with pytest.raises(opegym.OpegymError, match="discrete"):
        opegym.evaluate(log, 1, method="model")


class Lamps(gym.Env):
    """Two noisy lamps, of which the left one is drawn afresh. Matching it pays 1."""

    observation_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def image(self):
        self.lit = self.np_random.integers(2, size=2)
        noise = self.np_random.integers(100, size=self.observation_space.shape)
        return (noise + 150 * self.lit.repeat(18)[:, None]).astype(np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.image(), {}

    def step(self, action):
        reward = float(action == self.lit[0]) + 0.1 * self.np_random.normal()
        return self.image(), reward, False, False, {}


def left(images):
    return images[..., :18, :].mean(axis=(-3, -2, -1)) / 100


def right(images):
    return images[..., 18:, :].mean(axis=(-3, -2, -1)) / 100


def matching(image):
    return int(left(image) > 1)


@pytest.fixture(scope="module")
def lamps():
    """Matching earns 2, and always taking the first action 1."""
    env = gym.wrappers.TimeLimit(Lamps(), 2)
    return opegym.collect(env, lambda x: np.roll([0.75, 0.25], matching(x)), 1000, seed=0)


def test_an_encoder_that_sees_the_state_narrows_the_interval(lamps, tmp_path):
    plain = opegym.evaluate(lamps, 0, method="wpdis")
    found = opegym.compare(lamps, {"first": 0, "match": matching}, encoder=left).estimates
    for name, truth in (("first", 1), ("match", 2)):
        assert found[name].verdict == "supported"
        assert abs(found[name].value - truth) < found[name].interval.width
    assert found["first"].interval.width < plain.interval.width
    sharded = opegym.evaluate(in_shards(lamps, tmp_path), matching, encoder=left, workers=1)
    assert sharded.value == pytest.approx(found["match"].value)


@pytest.mark.parametrize("encoder", [right, lambda images: right(images) > 1])
def test_an_encoder_that_drops_the_state_is_right_or_not_supported(lamps, encoder):
    found = opegym.evaluate(lamps, matching, encoder=encoder, learned=False)
    assert found.verdict == "supported" and abs(found.value - 2) < found.interval.width
    unrecorded = dataclasses.replace(lamps, propensity=None)
    for log, method in ((unrecorded, "auto"), (unrecorded, "wdr"), (lamps, "fqe")):
        found = opegym.evaluate(log, 0, encoder=encoder, method=method)
        assert found.value > 1.3 and found.verdict != "supported"
        assert codes(found) & {"untested", "logger-saw-more"}


def test_an_encoder_leaves_targets_over_doses_as_they_are():
    log = opegym.collect(gym.make("Pendulum-v1", max_episode_steps=1), "uniform", 500, seed=0)
    for target in (lambda x: stats.uniform(x[0] - 1, 2), lambda x: x[:1]):
        plain = opegym.evaluate(log, target, method="pdis")
        found = opegym.evaluate(log, target, method="pdis", encoder=lambda x: x[:, 1:])
        assert found.value == pytest.approx(plain.value)


def test_an_encoder_may_work_on_tensors(lamps):
    torch = pytest.importorskip("torch")
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(1296, 1))
    network[2].weight.data = torch.tensor((np.arange(1296) % 36 < 18) / 64800).float()[None]
    network[2].bias.data.zero_()
    expected = opegym.evaluate(lamps, 0, encoder=left, method="wdr").value
    for encoder in (network, lambda x: network[2](x.flatten(start_dim=1))):
        found = opegym.evaluate(lamps, 0, encoder=encoder, method="wdr")
        assert found.value == pytest.approx(expected, abs=1e-3)
    assert network.training


def test_an_sb3_extractor_gets_what_its_policy_would_give_it(lamps):
    sb3 = pytest.importorskip("stable_baselines3")
    small = {"features_extractor_kwargs": {"features_dim": 8}}
    model = sb3.PPO("CnnPolicy", Lamps(), policy_kwargs=small, seed=0)

    def by_hand(images):
        return model.policy.extract_features(model.policy.obs_to_tensor(images)[0])

    ours, theirs = (
        opegym.evaluate(lamps[:300], model, encoder=encoder, method="wdr").value
        for encoder in (model.policy.features_extractor, by_hand)
    )
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("encoder", ["resnet", lambda x: x.mean(), lambda x: left(x) * np.inf])
def test_a_bad_encoder_is_refused(lamps, encoder):
    with pytest.raises(opegym.OpegymError, match="encoder must"):
        opegym.evaluate(lamps, 0, encoder=encoder)


def test_improve_says_what_to_do_in_place_of_an_encoder(lamps):
    with pytest.raises(opegym.OpegymError, match="Record the features"):
        opegym.improve(lamps, encoder=left)
