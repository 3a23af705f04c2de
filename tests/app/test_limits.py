"""Input past a stated limit is refused, with what would work."""

import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym_core import limits
from support import ROOT, maintenance


class WholeHistory(opegym.Policy):
    def probabilities(self, observation, step, memory):
        return np.full((len(observation), 2), 0.5)

    def remember(self, memory, observation, action):
        return memory * 4 + observation * 2 + action


@pytest.fixture(scope="module")
def log():
    return opegym.collect(maintenance(), "uniform", 200, seed=0)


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


def test_the_docs_state_each_limit():
    page = (ROOT / "docs" / "large-logs.md").read_text()
    for name in ("HORIZON", "TABLE_ENTRIES", "MEMORY_STATES", "HIDDEN_STATES", "POLICIES"):
        assert f"| {getattr(limits, name):,} |" in page
