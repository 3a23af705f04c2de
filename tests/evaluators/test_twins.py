"""A compiled loop and its twin in NumPy give the same numbers."""

import numpy as np
import pytest

import opegym
from opegym_core import compiling
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.nuisance.latent import family as families
from opegym_evaluators.nuisance.latent.family import Factor, Family, Structure, spans
from opegym_evaluators.nuisance.latent.readings import view_of
from opegym_evaluators.nuisance.latent.steps import Steps
from opegym_evaluators.premises.echoes import echo
from support import maintenance, random_mdp


@pytest.fixture
def assert_twins_agree(monkeypatch):
    def check(work):
        monkeypatch.setattr(compiling, "MANY_ROWS", 0)
        compiled = work()
        monkeypatch.setattr(compiling, "MANY_ROWS", np.inf)
        for found, expected in zip(work(), compiled, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-9)

    return check


@pytest.mark.parametrize(("states", "tied"), [(1, False), (2, True), (3, False)])
def test_forward_backward(states, tied, assert_twins_agree):
    rng = np.random.default_rng(0)
    data = Batch(opegym.collect(random_mdp(rng, reward_noise=0), "uniform", 80, seed=0))
    assert np.ptp(data.log.lengths) > 0
    steps = Steps(data, view_of(data, frozenset(), 0))
    factors = (Factor("reading"), Factor("choice"), Factor("reward"), Factor("ending", False))
    family = Family(steps, Structure(states, factors, tied))
    parameters = family.normalised(rng.random((family.size, 8)))
    some, weights = rng.permutation(80)[:60], rng.poisson(1, (5, 8)).astype(float)
    weighted = spans(steps, some, rng.integers(5, size=60))

    def passes():
        (beliefs,) = family.beliefs(parameters, some)
        return (*beliefs, *family.expected_counts(parameters, weighted, weights))

    assert_twins_agree(passes)


def test_small_logs_are_compiled_once_earlier_ones_have_cost_as_much(monkeypatch):
    monkeypatch.setattr(families, "_COST_OF_A_ROW", 4)
    monkeypatch.setattr(families._Process, "spent", 0)
    log = opegym.collect(maintenance(), "uniform", 20, seed=0)
    # A pass costs a third of what is compiled outright, so six cost as much as compiling.
    monkeypatch.setattr(compiling, "MANY_ROWS", 3 * (4 * log.steps + 600 * log.lengths.max()))
    monkeypatch.setattr(families, "_PASSES_A_COMPILATION", 2)
    sweeps, sweep = [], families.Sweep.__call__
    monkeypatch.setattr(families.Sweep, "__call__", lambda *a: sweeps.append(1) or sweep(*a))

    def passes_in_numpy(passes):
        data = Batch(log)
        steps = Steps(data, view_of(data, frozenset(), 0))
        family = Family(steps, Structure(2, (Factor("reading"),)))
        sweeps.clear()
        for _ in range(passes):
            family.improve(
                family.normalised(np.ones((family.size, 8))), spans(steps, np.arange(20))
            )
        return len(sweeps)

    assert [passes_in_numpy(passes) for passes in (5, 10, 1)] == [5, 10, 0]


@pytest.mark.parametrize("logger", ["uniform", "expert"])
def test_echoes(logger, assert_twins_agree):
    log = opegym.collect(maintenance(), logger, 100, seed=0)
    assert echo(Batch(log)).size > 0
    assert_twins_agree(lambda: echo(Batch(log)))
