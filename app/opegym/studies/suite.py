"""The frozen problems. Any change to a log, a target or a truth needs a new `VERSION`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import special

from opegym.studies import generator
from opegym.studies.generator.policies import epsilon_greedy
from opegym.studies.generator.problem import Rng, Table
from opegym.studies.generator.spoilers import tables
from opegym.studies.problem import Problem
from opegym.studies.problems import Env, random_mdp, random_pomdp, random_table
from opegym_core.arrays import Array, FloatArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.base import Policy
from opegym_envs.nonstationary import optimal_table
from opegym_envs.truth import tables_of

VERSION = 1
Selection = str | Problem | Sequence[str | Problem] | None


def benchmark_problems(problems: Selection = None) -> dict[str, Problem]:
    """Return the benchmark's problems by name.

    Parameters
    ----------
    problems : str, Problem or list of them, optional
        Names of tracks or problems, and problems of your own. The default is the whole frozen set.

    Returns
    -------
    dict of str to Problem
        Each has its `track`, `log()`, `targets` and `truths`.

    Examples
    --------
    >>> import opegym
    >>> opegym.benchmark_problems("confounded")["maintenance-expert"].log()
    <Log of 1,500 episodes, 18,000 steps>
    """
    if problems is None:
        problems = _frozen()
    chosen: dict[str, Problem] = {}
    for given in [problems] if isinstance(problems, str | Problem) else problems:
        found = [given] if isinstance(given, Problem) else _named(given)
        if any(chosen.setdefault(x.name, x) is not x for x in found):
            raise OpegymError(f"Two problems have one name: rename {given!r}.")
    if not chosen:
        raise OpegymError("Give at least one problem.")
    return chosen


def _named(name: str) -> list[Problem]:
    if found := [x for x in _frozen() if name in (x.name, x.track)]:
        return found
    known = [x.track for x in _frozen()] + [x.name for x in _frozen()]
    raise unknown("track or problem", name, dict.fromkeys(known))


@cache
def _frozen() -> list[Problem]:
    tracks = {"clean": _clean, "long": _long, "hidden state": _hidden_state}
    tracks |= {"confounded": _confounded, "adaptive": _adaptive, "spoiled": _spoiled}
    return [
        replace(problem, track=track)
        for number, (track, problems) in enumerate(tracks.items())
        for problem in problems(np.random.default_rng(number))
    ]


def _clean(rng: Rng) -> Iterator[Problem]:
    env = random_mdp(rng, 10, 3, 10)
    yield _tabular("random-mdp", env, random_table(rng, 10, 3, concentration=5), 1000, rng)
    env = gym.make("Nonstationary-MDP-v0")
    yield _tabular("nonstationary", env, "uniform", 1000, rng)
    yield _bandit("linear-bandit", 20, rng)


def _long(rng: Rng) -> Iterator[Problem]:
    env = random_mdp(rng, 10, 3, 100)
    yield _tabular("long-mdp", env, random_table(rng, 10, 3, concentration=5), 200, rng)
    for name, env, episodes in [
        ("frozen-lake", gym.make("FrozenLake-v1"), 1000),
        ("cliff-walking", gym.make("CliffWalking-v1", max_episode_steps=50), 400),
    ]:
        best = optimal_table(tables_of(env))[0]
        targets = {f"explores-{x}": epsilon_greedy(best, x) for x in (0.0, 0.1, 0.2, 0.3)}
        yield Problem(name, env, epsilon_greedy(best, 0.5), episodes, targets)


def _hidden_state(rng: Rng) -> Iterator[Problem]:
    """Yield logs whose logger saw no more than they show, and recorded its propensities."""
    yield _repairs("maintenance", [[0.8, 0.2], [0.4, 0.6]])
    yield _tabular("random-pomdp", random_pomdp(rng, 3, 12), "uniform", 1500, rng)


def _confounded(rng: Rng) -> Iterator[Problem]:
    """Yield logs whose logger saw what they omit. Only the bandit's has propensities."""
    yield _repairs("maintenance-expert", "expert")
    yield _tabular("random-pomdp-expert", random_pomdp(rng, 3, 8), "logger", 2000, rng)
    yield _tabular("decoupled", gym.make("Decoupled-POMDP-v0"), "clinician", 3000, rng)
    yield replace(_bandit("confounded-bandit", 15, rng), oracle=True)


def _adaptive(rng: Rng) -> Iterator[Problem]:
    yield _tabular("ucb-vi", gym.make("Nonstationary-MDP-v0"), "ucb-vi", 1000, rng)
    yield _tabular("sarsa", random_mdp(rng, 5, 3, 5), "sarsa", 2000, rng)
    yield _tabular("thompson-mdp", random_mdp(rng, 4, 2, 8), "thompson", 1000, rng)
    yield _tabular("thompson-bandit", random_mdp(rng, 8, 4, 1), "thompson", 3000, rng)


def _spoiled(rng: Rng) -> Iterator[Problem]:
    for name, spoiler, amount, horizon in [
        ("wrong-propensities", tables.chance_of_treatment, 1, 1),
        ("repeated-people", tables.repeat, 1, 1),
        ("drifting-rewards", tables.drift, 1, 5),
        ("cut-episodes", tables.cut, 0.4, 5),
    ]:
        env, logger = random_mdp(rng, 6, 2, horizon), random_table(rng, 6, 2, concentration=3)
        problem = _tabular(name, env, logger, 3000, rng)
        yield replace(problem, spoil=partial(_with_fault, spoiler, amount))


def _with_fault(spoiler: Callable[..., Any], amount: float, log: Log, rng: Rng) -> Log:
    """Return the log as an unsuspecting user would read it, from a table with a fault."""
    rows = log.to_pandas()[["episode", "step", "observation", "action", "reward", "propensity"]]
    sizes = {"observations": spaces.size(log.info.observation_space), "horizon": log.info.horizon}
    table = Table(rows, observation=["observation"], **sizes)
    spoiled: generator.Problem = spoiler(generator.Problem(table, 0, 0, "spoiled", {}), amount, rng)
    return spoiled.log


def _tabular(name: str, env: Env, logger: object, episodes: int, rng: Rng) -> Problem:
    """Return a problem whose targets mix a good guess at the best action with more or less noise."""
    model = tables_of(env)
    best = optimal_table(model)[0]
    guess = best if model.emissions is None else model.emissions.T @ best
    guess = guess.reshape(*spaces.table_shape(model.observation_space), -1)
    targets = {
        "greedy": epsilon_greedy(guess, 0.1),
        "soft": epsilon_greedy(guess, 0.6),
        "random": random_table(rng, *guess.shape),
        "contrary": epsilon_greedy(-guess, 0.4),
    }
    return Problem(name, env, logger, episodes, targets)


def _repairs(name: str, logger: object) -> Problem:
    targets = {x: x for x in ("fix-if-hot", "always-fix", "uniform", "never-fix")}
    return Problem(name, gym.make("Maintenance-POMDP-v0"), logger, 1500, targets)


@dataclass
class _Softmax(Policy):
    """Its `weights`, by (action, feature), may leave out the last features."""

    weights: FloatArray
    uses_step = False

    def probabilities(self, observation: Any, step: Array, memory: Array) -> FloatArray:
        scores = observation[:, : self.weights.shape[1]] @ self.weights.T
        return np.asarray(special.softmax(scores, axis=1))


def _bandit(name: str, observed: int, rng: Rng) -> Problem:
    env: Any = gym.make("Confounded-Bandit-v0", observed=observed, confounding=1.0, noise=1.0)
    true = env.weights[:, :observed]
    guesses = {f"noise-{x}": true + x * rng.normal(size=true.shape) for x in (0, 0.5, 1, 2, 4)}
    targets = {name: _Softmax(3 * guess) for name, guess in guesses.items()}
    logger = "behavior" if observed < env.features else _Softmax(guesses["noise-1"] / 2)
    return Problem(name, env, logger, 5000, targets)
