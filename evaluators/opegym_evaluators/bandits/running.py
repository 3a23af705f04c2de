"""Running a learner against an environment, or on a log alone by rejection replay."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.data.log import Log
from opegym_core.data.spaces import Finite
from opegym_core.errors import OpegymError, number
from opegym_evaluators.bandits.learner import OFUL
from opegym_evaluators.bandits.offline import arms_of, contexts_of


@dataclass(frozen=True)
class BanditRun:
    """Per-round `rewards` and `actions`, and the `learner` as it ended.

    `regret` is cumulative, and None unless the environment reports it. `supported_rounds` is
    about how many rounds a replayed log can support.
    """

    rewards: FloatArray = field(repr=False)
    actions: Array = field(repr=False)
    learner: OFUL = field(repr=False)
    regret: FloatArray | None = field(default=None, repr=False)
    supported_rounds: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "rounds": len(self.rewards),
            "mean_reward": float(self.rewards.mean()),
            "regret": None if self.regret is None else float(self.regret[-1]),
            "noise": self.learner.noise,
            "supported_rounds": self.supported_rounds,
        }

    def __repr__(self) -> str:
        facts = (
            f"{name}={value:.6g}" for name, value in self.to_dict().items() if value is not None
        )
        return f"BanditRun({', '.join(facts)})"


def run_online(learner: OFUL, env: Any, rounds: Iterable[int], seed: int) -> BanditRun:
    """Return a run in an environment, which is reached only through `reset` and `step`."""
    rewards, actions, regrets = [], [], []
    ended = True
    for round_number in rounds:
        if ended:
            observation, _ = env.reset(seed=None if round_number else seed)
        context = np.array(observation)
        actions.append(learner.choose(context))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        learner.update(context, actions[-1], reward)
        rewards.append(reward)
        regrets.append(info.get("regret"))
        ended = terminated or truncated
    regret = None if None in regrets else np.cumsum(regrets, dtype=np.float64)
    return BanditRun(np.array(rewards, dtype=np.float64), np.array(actions), learner, regret)


class Replay:
    """Accept a row if the learner takes its action and a coin of chance floor / propensity agrees.

    Accepted rows are then distributed as the learner's own rounds, and each costs 1 / floor rows.
    If `queries` are wanted, the first rows are set aside as one query a round. Accepted rows
    cannot serve, since their actions are the learner's.
    """

    def __init__(self, log: Log, floor: float | None, queries: bool) -> None:
        self.contexts = contexts_of(log, with_hidden=True)
        self._log = log
        if log.propensity is None or not len(log) or np.isnan(log.propensity).any():
            raise OpegymError(
                "Replay needs a propensity on every row, as from collect(..., oracle=True)."
            )
        self._propensity = log.propensity
        least = float(log.propensity.min())
        self.floor = least if floor is None else number("floor", floor, 1e-12, least)
        self.reserved = int(np.ceil(len(log) * self.floor / (1 + self.floor))) if queries else 0
        self.supported_rounds = int((len(log) - self.reserved) * self.floor)

    def run(
        self, learner: OFUL, arms: Finite, rounds: int | None, rng: np.random.Generator
    ) -> BanditRun:
        log = self._log
        arm = arms_of(log, arms)
        if self.floor * len(arms.labels) > 1 + 1e-6 or len(np.unique(arm)) < len(arms.labels):
            raise OpegymError("Replay needs a logger that can take every arm in every context.")
        if (rounds or 1) > self.supported_rounds:
            raise OpegymError(
                f"This log supports about {self.supported_rounds:,} rounds, since each costs "
                f"{1 / self.floor:.0f} rows. Ask for fewer, or log "
                f"{(rounds or 1) / self.floor:,.0f} rows or more."
            )
        logged = arms.decode(arm).tolist()
        accepted: list[int] = []
        passed_coin = np.flatnonzero(rng.random(len(log)) <= self.floor / self._propensity)
        for row in passed_coin[passed_coin >= self.reserved].tolist():
            if learner.choose(self.contexts[row]) == logged[row]:
                if len(accepted) < self.reserved:
                    learner.add_query(self.contexts[len(accepted)], logged[len(accepted)])
                learner.update(self.contexts[row], logged[row], log.reward[row])
                accepted.append(row)
                if len(accepted) == rounds:
                    break
        if not accepted:
            raise OpegymError("No row was accepted. Replay needs a longer log.")
        if rounds is not None and len(accepted) < rounds:
            warnings.warn(
                f"The log ran out after {len(accepted):,} of {rounds:,} rounds.", stacklevel=3
            )
        return BanditRun(
            log.reward[accepted], arms.decode(arm[accepted]), learner, None, self.supported_rounds
        )
