"""One problem of a benchmark."""

import copy
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from opegym import api
from opegym.studies.problems import Env
from opegym.target_rows import TargetRows
from opegym_agents.collecting import collect
from opegym_agents.resolve import resolve_in
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, whole_number
from opegym_core.files.atomic import atomic_write
from opegym_core.policies.base import BasePolicy, Learner
from opegym_envs import describe
from opegym_envs.truth import TrueValue
from opegym_envs.wrappers.drift import DriftParameters


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """An environment, the logger whose `episodes` make a log, and two or more targets to value.

    Parameters
    ----------
    name, track : str
        What the benchmark's tables call it, and the table that it counts in.
    env, logger, episodes, oracle
        These are as for `collect`. With `oracle`, a confounded log keeps its propensities.
    policies : dict of str to policy
        The targets, in any form that `true_value` takes but a `StatePolicy`.
    spoil : function, optional
        A function of a log and a random generator that returns the log with some fault.
    simulations : int, default 50,000
        How many episodes give each true value, if the environment has no tables.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = gym.make("Maintenance-POMDP-v0")
    >>> problem = opegym.Problem("repairs", env, "expert", 500, {"a": "uniform", "b": "never-fix"})
    >>> problem.log(), round(problem.truths["b"], 1)
    (<Log of 500 episodes, 6,000 steps>, -55.4)
    """

    name: str
    env: Env
    logger: object
    episodes: int
    policies: Mapping[str, object]
    _: KW_ONLY
    track: str = "your own"
    oracle: bool = False
    spoil: Callable[[Log, np.random.Generator], Log] | None = None
    simulations: int = 50_000

    @cached_property
    def targets(self) -> dict[str, object]:
        """The targets by name, each as `evaluate` and `TargetRows` take it."""
        targets: dict[str, object] = {}
        for name, policy in api.named(self.policies).items():
            targets[name] = resolve_in(self.env, policy)
            if not isinstance(targets[name], BasePolicy):
                raise OpegymError(
                    f"The target {name!r} reads the hidden state, which no log holds."
                )
        return targets

    @cached_property
    def truths(self) -> dict[str, float]:
        """Each target's true undiscounted value."""
        return {name: self._truth(x) for name, x in self.targets.items()}

    def _truth(self, target: object) -> float:
        if not any(isinstance(x, DriftParameters) for x in describe.layers(self.env)):
            return api.true_value(self.env, target, episodes=self.simulations)
        # Each run goes only as far into the drift as the log does.
        value = partial(api.true_value, self.env, target, episodes=self.episodes)
        runs = [value(seed=seed) for seed in range(max(self.simulations // self.episodes, 1))]
        return TrueValue(float(np.mean(runs)), runs[0].standard_error / np.sqrt(len(runs)))

    def log(self, seed: int = 0, replication: int = 0) -> Log:
        """Return a replication's log, without its hidden state or the name of its environment."""
        numbers = whole_number("seed", seed, 0), whole_number("replication", replication, 0)
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), *numbers])
        logger = copy.deepcopy(self.logger) if isinstance(self.logger, Learner) else self.logger
        log = collect(copy.deepcopy(self.env), logger, self.episodes, seed=rng, oracle=self.oracle)
        info = replace(log.info, environment=None, environment_keywords=None)
        log = replace(log, info=info, hidden_state=None)
        return log if self.spoil is None else self.spoil(log, rng)

    def save(self, folder: str | os.PathLike[str], seed: int = 0, replication: int = 0) -> None:
        """Write log.parquet, and targets.parquet with each target's truth and probabilities by row."""
        log, tables = self.log(seed, replication), []
        for name, target in self.targets.items():
            table = pd.DataFrame(TargetRows(log, target).probabilities()).add_prefix("p")
            tables.append(
                table.assign(row=table.index, target=name, truth=float(self.truths[name]))
            )
        log.save(Path(folder, "log.parquet"))
        with atomic_write(Path(folder, "targets.parquet")) as file:
            pd.concat(tables).to_parquet(file, index=False)

    def __repr__(self) -> str:
        return f"<Problem {self.name} ({self.track}) of {self.episodes:,} episodes>"
