"""Input past a stated limit is refused, with what would work."""

import re
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym_core import limits
from opegym_core.data.log import EPISODE_FIELDS, STEP_FIELDS
from opegym_core.data.spaces import Finite
from opegym_envs.truth import tables_of
from support import ROOT, maintenance


class WholeHistory(opegym.Policy):
    def probabilities(self, observation, step, memory):
        return np.full((len(observation), 2), 0.5)

    def remember(self, memory, observation, action):
        return memory * 4 + observation * 2 + action


@pytest.fixture(autouse=True)
def machine_of_4_gb(monkeypatch):
    monkeypatch.setattr(limits, "usable_memory", lambda: 4 * 2**30)


def test_limits_on_bytes_grow_with_the_machine(monkeypatch):
    monkeypatch.setattr(limits, "usable_memory", lambda: 16 * 2**30)
    limits.check_fit("The fit", 4 * limits.FIT_BYTES, "")
    with pytest.raises(opegym.OpegymError, match="the limit is 8,000,000,000"):
        limits.check_fit("The fit", 4 * limits.FIT_BYTES + 1, "")


@pytest.fixture(scope="module")
def log():
    return opegym.collect(maintenance(), "uniform", 200, seed=0)


@pytest.mark.slow
def test_policy_memory(log):
    with pytest.raises(opegym.OpegymError, match=r"limit is 10,000.*wpdis"):
        opegym.evaluate(log, WholeHistory(), method="model")
    weighted = opegym.evaluate(log, WholeHistory(), method="wpdis")
    assert weighted.value == pytest.approx(log.returns().mean())
    assert (
        opegym.true_value(maintenance(), "uniform") in opegym.evaluate(log, WholeHistory()).interval
    )


def test_hidden_states(log):
    with pytest.raises(opegym.OpegymError, match=r"hidden_states.*32"):
        opegym.fit_latent(log, hidden_states=limits.HIDDEN_STATES + 1)


def test_horizons(log):
    for name in ("Maintenance-POMDP-v0", "Nonstationary-MDP-v0", "Decoupled-POMDP-v0"):
        with pytest.raises(opegym.OpegymError, match=r"horizon.*1,000,000"):
            gym.make(name, horizon=10**12)
    with pytest.raises(opegym.OpegymError, match=r"horizon.*1,000,000"):
        opegym.read_log(log, horizon=10**12)


def test_table_sizes():
    rows = np.arange(200_000)
    table = {
        "observation": rows % 10_000,
        "action": rows // 20,
        "reward": rows % 2,
        "propensity": 0 * rows + 1e-4,
    }
    log = opegym.read_log(table, observations=10_000, actions=10_000)
    with pytest.raises(opegym.OpegymError, match=r"limit is 50,000,000.*wpdis"):
        opegym.evaluate(log, "uniform", method="model")
    assert opegym.evaluate(log, "uniform", method="wpdis").value == pytest.approx(0.5)


def test_policies(log):
    with pytest.raises(opegym.OpegymError, match=r"limit is 200.*shortlist"):
        opegym.compare(log, {str(n): "uniform" for n in range(limits.POLICIES + 1)})


def bandit(**options):
    return gym.make("Confounded-Bandit-v0", **options)


@pytest.mark.parametrize("size", [10**10, 10**30])
@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda log, n: opegym.collect(maintenance(), "uniform", n), limits.RUN_BYTES),
        (lambda log, n: opegym.collect(maintenance(), ["uniform", "expert"], n), limits.RUN_BYTES),
        (lambda log, n: opegym.collect(maintenance(), "sarsa", n), limits.RUN_BYTES),
        (lambda log, n: opegym.collect(gym.make("CartPole-v1"), "uniform", n), limits.RUN_BYTES),
        (lambda log, n: gym.make_vec("Maintenance-POMDP-v0", num_envs=n), limits.RUN_BYTES),
        (lambda log, n: bandit(features=n), limits.TABLE_ENTRIES),
        (lambda log, n: bandit(arms=n), limits.LABELS),
        (lambda log, n: opegym.OFUL(features=n, arms=2), limits.TABLE_ENTRIES),
        (lambda log, n: opegym.OFUL(features=1, arms=n), limits.LABELS),
        (lambda log, n: opegym.OFUL(features=1, arms=range(10**10)), limits.LABELS),
        (lambda log, n: opegym.run_oful(None, bandit(), rounds=n), limits.ROUNDS),
        (lambda log, n: opegym.read_log({"action": [0], "reward": [1]}, actions=n), limits.LABELS),
        (lambda log, n: opegym.evaluate(log, "uniform", resamples=n), limits.RESAMPLES),
        (lambda log, n: opegym.evaluate(log, "uniform", workers=n), limits.WORKERS),
        (lambda log, n: opegym.study("fixed-loggers", replications=n), limits.REPLICATIONS),
        (lambda log, n: opegym.study("fixed-loggers", workers=n), limits.WORKERS),
    ],
)
def test_a_huge_size_is_refused_with_its_limit(log, call, limit, size):
    with pytest.raises(opegym.OpegymError, match=f" {limit:,}[.;]"):
        call(log, size)


def test_folds_count_up_to_one_for_each_episode(log):
    each, more = (opegym.evaluate(log[:20], "uniform", method="wdr", folds=n) for n in (20, 10**30))
    assert more.value == each.value
    many = opegym.collect(maintenance(), "uniform", limits.FOLDS + 1, seed=0)
    with pytest.raises(opegym.OpegymError, match="folds; the limit is 1,000"):
        opegym.evaluate(many, "uniform", folds=10**30)


def test_collect_counts_the_bytes_that_its_log_has(monkeypatch):
    log = opegym.collect(maintenance(), "uniform", 50, seed=0)
    arrays = (getattr(log, name) for name in STEP_FIELDS + EPISODE_FIELDS)
    size = sum(array.nbytes for array in arrays if array is not None)
    monkeypatch.setattr(limits, "RUN_BYTES", 2 * size)
    assert len(opegym.collect(maintenance(), "uniform", 50)) == 50
    with pytest.raises(opegym.OpegymError, match="Collecting 51 episodes"):
        opegym.collect(maintenance(), "uniform", 51)


def test_collect_forecasts_from_its_first_episodes():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    with pytest.raises(opegym.OpegymError, match="Collecting 5,000,000 episodes"):
        opegym.collect(env, "uniform", 5_000_000, seed=0)
    assert env.episode_count == 100


@pytest.mark.parametrize(
    ("make", "agent"),
    [
        (lambda: gym.make("FrozenLake-v1"), "uniform"),
        (lambda: gym.make("FrozenLake-v1"), "sarsa"),
        (lambda: gym.make_vec("FrozenLake-v1", num_envs=2), "uniform"),
        (lambda: gym.make("Tabular-v0", model=tables_of(gym.make("FrozenLake-v1"))), "uniform"),
    ],
)
def test_collect_stops_when_episodes_of_unknown_length_pass_the_limit(monkeypatch, make, agent):
    monkeypatch.setattr(limits, "RUN_BYTES", 20_000)
    assert len(opegym.collect(make(), agent, 2, seed=0)) == 2
    with pytest.raises(opegym.OpegymError, match=r"Collecting 50 episodes, with \d+ steps"):
        opegym.collect(make(), agent, 50, seed=0)


def test_a_model_is_refused_by_its_memory_before_its_entries():
    rows = np.arange(1000)
    table = {"episode": rows // 500, "observation": rows % 400, "action": rows % 101}
    log = opegym.read_log(table | {"reward": rows % 2, "propensity": 0 * rows + 1 / 101})
    with pytest.raises(opegym.OpegymError, match=r"The model .* limit is 2,000,000,000.*wpdis"):
        opegym.evaluate(log, "uniform", method="model", pool=False)


def test_unused_labels_cost_no_table():
    rng, count = np.random.default_rng(0), 1_000_000
    table = {"episode": np.arange(2000) // 4, "observation": rng.permutation(2000) * 500}
    table |= {"action": rng.integers(2, size=2000), "reward": np.ones(2000)}
    log = opegym.read_log(table | {"propensity": np.full(2000, 0.5)}, actions=count)
    tracemalloc.start()
    try:
        assert opegym.evaluate(log, 0, method="wpdis").value == pytest.approx(4)
        assert tracemalloc.get_traced_memory()[1] < 500e6  # Observations × actions take 16 GB.
    finally:
        tracemalloc.stop()


def test_a_long_range_of_labels_is_never_listed():
    space = Finite(range(-1, 10**12))
    assert space.encode([3.0, -1.0]).tolist() == [4, 0]
    for wrong in (0.5, -2.0, np.nan, "3"):
        with pytest.raises(opegym.OpegymError, match="Expected one of -1, 0, 1"):
            space.encode([wrong])


def test_the_docs_state_each_limit_once():
    page = (ROOT / "docs" / "large-logs.md").read_text().partition("## Limits")[2]
    stated = re.findall(r"^\|[^|]+\| ([\d,]+) \|", page, flags=re.MULTILINE)
    coded = [
        f"{value:,}" for name, value in vars(limits).items() if name[0].isupper() and name.isupper()
    ]
    assert sorted(stated) == sorted(coded)
