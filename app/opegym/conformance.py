"""What every estimator must do, as trials on small logs whose values are known."""

import dataclasses
import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from opegym import api
from opegym_agents.collecting import collect
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.files.shards import ShardedLog
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.tables import StatePolicy
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.results import Check, Estimate

_LOGGER = [[0.6, 0.4], [0.5, 0.5], [0.3, 0.7]]
_TARGET = [[0.3, 0.7], [0.7, 0.3], [0.5, 0.5]]
# All episodes start alike, so that their spread cannot hide a model's error.
_MODEL: dict[str, Any] = {
    "start": [1, 0, 0],
    "transitions": [
        [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]],
        [[0.1, 0.3, 0.6], [0.6, 0.3, 0.1]],
        [[0.2, 0.2, 0.6], [0.5, 0.3, 0.2]],
    ],
    "rewards": [[0, 0.5], [1.5, 0.5], [3, 1]],
    "reward_noise": 0.5,
    "horizon": 3,
}
_EPISODES, _SMALL_LOGS = 3000, 30
#: A right estimator's interval at this level all but never misses, so a miss is a fault.
_SURE = 0.9999
# Of 30 intervals at 80%, a right estimator covers fewer one time in 3,000.
_LOOSE, _FEWEST_COVERED = 0.8, 16


def check_estimator(estimator: Estimator, *, seed: int = 0) -> tuple[Check, ...]:
    """Return the checks of an estimator against known values, or raise if any fails.

    It tries small logs with discrete observations: clean ones, ones with units, weights and
    drop-out, shards, and ones that break a premise. There the result must be right, or not
    supported. A log that the estimator refuses with `NotApplicableError` leaves that check untested.

    Parameters
    ----------
    estimator : Estimator
        An instance of your subclass.
    seed : int, default 0
        The seed of the logs.

    Returns
    -------
    tuple of Check
        Each has a `name`, an `outcome` of "passed" or "untested", and a `reason`.

    Raises
    ------
    OpegymError
        If a check fails. The message names each failure, and what usually causes it.

    Examples
    --------
    >>> import opegym
    >>> class LoggedMean(opegym.Estimator):
    ...     def estimate(self, data, nuisances):
    ...         return data.mean(lambda batch: batch.discounted_sums(batch.log.reward, 1))
    >>> try:
    ...     opegym.check_estimator(LoggedMean())
    ... except opegym.OpegymError as error:
    ...     print(str(error).splitlines()[1].partition(":")[0])
    known-value
    """
    if not isinstance(estimator, Estimator):
        raise OpegymError(f"Expected an instance of a subclass of Estimator; found {estimator!r}.")
    trials = _Trials(estimator, seed)
    checks = tuple(_outcome(name, trial, trials) for name, trial in _TRIALS.items())
    failures = [f"{x.name}: {x.reason}" for x in checks if x.outcome == "failed"]
    if checks[0].outcome == "untested":
        failures.append(f"It refuses a clean log, so nothing could be checked. {checks[0].reason}")
    if failures:
        raise OpegymError("\n".join([f"{type(estimator).__name__} does not conform.", *failures]))
    return checks


def _outcome(name: str, trial: Callable[["_Trials"], str | None], trials: "_Trials") -> Check:
    try:
        fault = trial(trials)
    except NotApplicableError as refusal:
        return Check(name, "untested", None, str(refusal))
    return Check(name, "passed" if fault is None else "failed", None, fault or "It conforms.")


class _Trials:
    """Each public method returns what is wrong, or None."""

    def __init__(self, estimator: Estimator, seed: int) -> None:
        self._estimator, self._rng = estimator, np.random.default_rng(seed)
        self._env = gym.make("Tabular-v0", model=TabularModel(**_MODEL))
        self._log = collect(self._env, _LOGGER, _EPISODES, seed=self._rng)

    def _evaluate(self, log: Log | ShardedLog, level: float = _SURE, gamma: float = 1) -> Estimate:
        return api.evaluate(log, _TARGET, method=self._estimator, level=level, gamma=gamma)

    def _miss(self, log: Log, advice: str, gamma: float = 1, always: bool = False) -> str | None:
        """Return a fault if the interval misses the truth, and the result is supported or must be right."""
        found, truth = (
            self._evaluate(log, gamma=gamma),
            api.true_value(self._env, _TARGET, gamma=gamma),
        )
        if truth in found.interval or not (always or found.verdict == "supported"):
            return None
        return f"It gives {found.interval} where the truth is {truth:.4g}. {advice}"

    def _change(self, log: Log | ShardedLog, tolerance: float, advice: str) -> str | None:
        """Return a fault if an end of the interval moves by more than this share of its width."""
        before, after = (self._evaluate(x, level=0.95).interval for x in (self._log, log))
        if (moved := np.abs(np.subtract(before, after)).max()) <= tolerance * before.width:
            return None
        return f"The interval moves by {moved:.2g}, from {before} to {after}. {advice}"

    def known_value(self) -> str | None:
        return self._miss(self._log, "Check the formula.", always=True)

    def premises(self) -> str | None:
        listed = self._evaluate(self._log).checks
        return next((x.reason for x in listed if x.outcome == "untested"), None)

    def discount(self) -> str | None:
        return self._miss(self._log, "Discount by nuisances.gamma.", gamma=0.5, always=True)

    def coverage(self) -> str | None:
        logs = (collect(self._env, _LOGGER, 400, seed=self._rng) for _ in range(_SMALL_LOGS))
        truth = api.true_value(self._env, _TARGET)
        covered = sum(truth in self._evaluate(log, level=_LOOSE).interval for log in logs)
        if covered >= _FEWEST_COVERED:
            return None
        return f"{covered} of {_SMALL_LOGS} intervals at 80% hold the truth. Check the influence."

    def repeatable(self) -> str | None:
        return self._change(self._log[:], 1e-12, "Seed every random draw, and keep no state.")

    def order(self) -> str | None:
        shuffled = self._log[self._rng.permutation(_EPISODES)]
        return self._change(shuffled, 0.25, "A fixed logger's episodes may come in any order.")

    def shards(self) -> str | None:
        with tempfile.TemporaryDirectory() as folder:
            for number, episodes in enumerate((slice(500), slice(500, None))):
                self._log[episodes].save(f"{folder}/{number}.parquet")
            advice = (
                "Normalise over the whole log, as data.mean(f) / data.mean(g), and not in a batch."
            )
            return self._change(ShardedLog(folder, rows_in_part=1), 1e-6, advice)

    def units(self) -> str | None:
        episodes = np.arange(_EPISODES).repeat(4)
        copies = dataclasses.replace(self._log[episodes], unit=episodes)
        return self._change(copies, 0.2, "Copies of an episode add nothing. Use data.mean.")

    def weights(self) -> str | None:
        chance = np.where(self._log.returns() > np.median(self._log.returns()), 0.3, 1.0)
        kept = self._rng.random(_EPISODES) < chance
        sampled = dataclasses.replace(self._log[kept], weight=1 / chance[kept])
        return self._miss(sampled, "Honour batch.weights, as data.mean does.", always=True)

    def drop_out(self) -> str | None:
        rows = self._log.to_pandas()[
            ["episode", "step", "observation", "action", "reward", "propensity"]
        ]
        leaves = self._rng.random(len(rows)) < np.where(rows.observation == 2, 0.5, 0.1)
        rows = rows.assign(truncated=leaves | (rows.step == 2))
        gone = (
            rows.groupby("episode").truncated.shift(fill_value=False).groupby(rows.episode).cummax()
        )
        log = api.read_log(rows[~gone], horizon=_MODEL["horizon"])
        return self._miss(log, "Weigh by nuisances.observed, as nuisances.ratio does.")

    def pending(self) -> str | None:
        late = self._rng.random(self._log.steps) < np.where(self._log.observation == 2, 0.5, 0.1)
        log = dataclasses.replace(self._log, reward=self._log.reward * ~late, pending=late)
        return self._miss(log, "A pending reward is unknown. Weigh by nuisances.observed.")

    def overlap(self) -> str | None:
        log = collect(self._env, [[1, 0], [0, 1], [0, 1]], _EPISODES, seed=self._rng)
        return self._miss(log, "The logger never does what the target would. List Premise.OVERLAP.")

    def confounding(self) -> str | None:
        blind = TabularModel(**_MODEL, emissions=np.full((3, 3), 1 / 3))
        env, expert = (
            gym.make("Tabular-v0", model=blind),
            StatePolicy([[0.1, 0.9], [0.8, 0.2], [0.9, 0.1]]),
        )
        found, truth = (
            self._evaluate(collect(env, expert, _EPISODES, seed=self._rng)),
            api.true_value(env, _TARGET),
        )
        if truth in found.interval or found.verdict != "supported":
            return None
        return f"Under hidden state it supports {found.interval}, where the truth is {truth:.4g}."


_TRIALS = {
    name.replace("_", "-"): trial
    for name, trial in vars(_Trials).items()
    if not name.startswith("_")
}
