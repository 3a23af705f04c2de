"""The frozen problems. Any change to a log, a target or a truth needs a new `VERSION`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import special

from opegym.studies import generator
from opegym.studies.generator.policies import epsilon_greedy, taken
from opegym.studies.generator.problem import Rng, Table
from opegym.studies.generator.spoilers import tables
from opegym.studies.problem import Problem
from opegym.studies.problems import Env, random_mdp, random_pomdp, random_table
from opegym_core.arrays import Array, FloatArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.base import Policy
from opegym_core.policies.tables import StatePolicy
from opegym_envs.nonstationary import optimal_table
from opegym_envs.truth import tables_of
from opegym_envs.wrappers.hiding import HideState

VERSION = 1
_BALANCE = np.array([0, 0, 5, 1])  # The log-odds of pushing right, from the pole's angle and speed.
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
    yield _nonstationary("nonstationary", "uniform")
    yield _bandit("linear-bandit", 20, rng)
    yield _digits()


def _long(rng: Rng) -> Iterator[Problem]:
    env = random_mdp(rng, 10, 3, 100)
    yield _tabular("long-mdp", env, random_table(rng, 10, 3, concentration=5), 200, rng)
    # Older versions of Gymnasium have the same environment as v0.
    cliff = max(x for x in gym.registry if x.startswith("CliffWalking-v"))
    for name, env, episodes in [
        ("frozen-lake", gym.make("FrozenLake-v1"), 1000),
        ("cliff-walking", gym.make(cliff, max_episode_steps=50), 400),
    ]:
        best = optimal_table(tables_of(env))[0]
        targets = {f"explores-{x}": epsilon_greedy(best, x) for x in (0.0, 0.1, 0.2, 0.3)}
        yield Problem(name, env, epsilon_greedy(best, 0.5), episodes, targets)
    yield _treatment("long-treatment", 500, horizon=50, dropout=0)
    env = gym.make("CartPole-v1", max_episode_steps=100)
    gains = {f"gain-{x}": _balancing(x * _BALANCE) for x in (0.25, 0.5, 1.5, 4)}
    yield Problem("cartpole", env, _balancing(_BALANCE), 200, gains, simulations=4000)


def _hidden_state(rng: Rng) -> Iterator[Problem]:
    """Yield logs whose logger saw no more than they show, and recorded its propensities."""
    yield _repairs("maintenance", [[0.8, 0.2], [0.4, 0.6]])
    yield _tabular("random-pomdp", random_pomdp(rng, 3, 12), "uniform", 1500, rng)
    yield _repairs("sensors", "operator", "Maintenance-Sensors-v0")
    yield _inventory("inventory", "clerk", 800, 20)


def _confounded(rng: Rng) -> Iterator[Problem]:
    """Yield logs whose logger saw what they omit. Only the bandit's has propensities."""
    yield _repairs("maintenance-expert", "expert")
    yield _tabular("random-pomdp-expert", random_pomdp(rng, 3, 8), "logger", 2000, rng)
    yield _tabular("decoupled", gym.make("Decoupled-POMDP-v0"), "clinician", 3000, rng)
    yield replace(_bandit("confounded-bandit", 15, rng), oracle=True)
    yield _repairs("sensors-expert", "expert", "Maintenance-Sensors-v0")
    yield _inventory("inventory-planner", "planner", 400, 10)
    env = HideState(gym.make("CartPole-v1", max_episode_steps=50), show=[0, 2])
    targets = {f"gain-{x}": _balancing(np.array([0, x])) for x in (-10, 0, 10, 40)}
    logger = StatePolicy(_balancing(_BALANCE))
    yield Problem("confounded-cartpole", env, logger, 200, targets, simulations=5000)


def _adaptive(rng: Rng) -> Iterator[Problem]:
    yield _nonstationary("ucb-vi", "ucb-vi")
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
    yield _treatment("treatment-dropout", 1500)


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


def _registered(env: Env, episodes: int, targets: str, name: str, logger: object) -> Problem:
    """Return a problem whose targets are the uniform policy and some of the environment's own."""
    return Problem(name, env, logger, episodes, {x: x for x in ["uniform", *targets.split()]})


def _nonstationary(name: str, logger: str) -> Problem:
    env = gym.make("Nonstationary-MDP-v0")
    return _registered(env, 1000, "optimal always-0 always-1", name, logger)


def _repairs(name: str, logger: object, env: str = "Maintenance-POMDP-v0") -> Problem:
    return _registered(gym.make(env), 1500, "fix-if-hot always-fix never-fix", name, logger)


def _inventory(name: str, logger: str, episodes: int, horizon: int) -> Problem:
    env = gym.make("Inventory-LeadTime-v0", horizon=horizon)
    return _registered(env, episodes, "never-order up-to-7 up-to-11", name, logger)


def _treatment(name: str, episodes: int, **settings: Any) -> Problem:
    env = gym.make("Treatment-Dropout-v0", **settings)
    return _registered(env, episodes, "never-treat full-dose treat-if-severe", name, "clinician")


@dataclass
class _Softmax(Policy):
    """Its `weights`, by (action, feature), may leave out the last features."""

    weights: FloatArray
    uses_step = False

    def probabilities(self, observation: Any, step: Array, memory: Array) -> FloatArray:
        scores = observation[:, : self.weights.shape[1]] @ self.weights.T
        return np.asarray(special.softmax(scores, axis=1))


def _balancing(slopes: Array) -> Policy:
    return _Softmax(np.array([0 * slopes, slopes]))


def _bandit(name: str, observed: int, rng: Rng) -> Problem:
    env: Any = gym.make("Confounded-Bandit-v0", observed=observed, confounding=1.0, noise=1.0)
    true = env.weights[:, :observed]
    guesses = {f"noise-{x}": true + x * rng.normal(size=true.shape) for x in (0, 0.5, 1, 2, 4)}
    targets = {name: _Softmax(3 * guess) for name, guess in guesses.items()}
    logger = "behavior" if observed < env.features else _Softmax(guesses["noise-1"] / 2)
    return Problem(name, env, logger, 5000, targets)


class _Labelling(gym.Env[Any, Any]):
    """One step, which pays 1 for the label of a random row."""

    def __init__(self, rows: FloatArray, labels: Array) -> None:
        self.rows, self.labels = rows, labels
        self.observation_space = gym.spaces.Box(0, 1, rows.shape[1:], np.float64)
        self.action_space = gym.spaces.Discrete(labels.max() + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._row = self.np_random.integers(len(self.rows))
        return self.rows[self._row], {}

    def step(self, action: Any) -> Any:
        return self.rows[self._row], float(action == self.labels[self._row]), True, False, {}


class _Classification(Problem):
    @cached_property
    def truths(self) -> dict[str, float]:
        env: Any = self.env
        targets: dict[str, Any] = dict(self.policies)
        chances = {name: x.probabilities(env.rows, None, None) for name, x in targets.items()}
        return {name: float(taken(x, env.labels).mean()) for name, x in chances.items()}


def _digits() -> Problem:
    """Return scikit-learn's digits as a bandit. Policies match the mean images of the first rows."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)

    def learned(rows: int, sharpness: float) -> Policy:
        means = np.array([images[:rows][labels[:rows] == x].mean(axis=0) for x in range(10)])
        return _Softmax(sharpness * means / np.linalg.norm(means, axis=1, keepdims=True))

    env = _Labelling(images[300:] / 16, labels[300:])
    targets = {f"sharpness-{x}": learned(300, x) for x in (2, 5, 10, 50)}
    return _Classification("digits", env, learned(20, 3), 1000, targets)
