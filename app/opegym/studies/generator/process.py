"""Problems of several steps whose state is a few real numbers. The truth comes from rollouts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.spatial import KDTree

from opegym.studies.generator.answerability import counted_episodes, verdict
from opegym.studies.generator.chance import coin, log_size, pick
from opegym.studies.generator.policies import epsilon_greedy, taken
from opegym.studies.generator.population_oracle import Actor, RolloutOracle
from opegym.studies.generator.problem import Problem, Rng, Table, Traits
from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, draw_each
from opegym_core.policies.base import Policy

#: From the shown columns and the step to a score for each action, or to one column of doses.
Rule = Callable[[FloatArray, int], FloatArray]
#: From all the columns and the step to each row's action.
Chooser = Callable[[FloatArray, int], Array]

# The truth's error is then about a tenth of that of a mean over the log's own episodes.
_TRUTH_FACTOR = 100
_CELLS, _CELL_FACTOR = 60, 10
_PLANNED_MOVES, _MOST_STATES, _HINGES = 2_000_000, 50_000, 60
_STRETCH = 20  # These processes forget, so a long episode is worth one for each so many steps.


@dataclass(frozen=True)
class Process:
    """A state by (episode, column), of which the log shows the first columns under their `names`.

    Any further columns must be a function of the episode's logged past, such as orders in transit.
    `move` takes the state, the actions, the step and a generator. It gives the next state, the rewards
    and whether each episode ends. The logger leans to the `usual` rule, and the target follows the
    `proposed` one. If `actions` is None, the action is one dose, and the logger adds noise of
    deviation 1 to it. `allowed` gives the actions that the shown columns leave open.
    """

    names: tuple[str, ...]
    horizon: int
    actions: int | None
    start: Callable[[int, Rng], FloatArray]
    move: Callable[[FloatArray, Array, int, Rng], tuple[FloatArray, FloatArray, BoolArray | bool]]
    usual: Rule
    proposed: Rule
    allowed: Callable[[FloatArray], BoolArray] | None = None

    def run(self, choose: Chooser, count: int, rng: Rng, idle: int = 0) -> Iterator[dict[str, Any]]:
        """Yield each step of so many episodes. `choose` also sees `idle` columns that affect nothing."""
        episode, state = np.arange(count), self.start(count, rng)
        others = rng.normal(size=(count, idle))
        for step in range(self.horizon):
            seen = np.hstack([state[:, : len(self.names)], others])
            action = choose(seen, step)
            following, reward, ends = self.move(state, action, step, rng)
            goes_on = ~np.broadcast_to(ends, len(state))
            yield {"episode": episode, "step": step, "state": state, "seen": seen} | {
                "action": action,
                "reward": reward,
                "terminated": ~goes_on,
            }
            if not goes_on.any():
                return
            episode, state, others = episode[goes_on], following[goes_on], others[goes_on]
            others = 0.8 * others + 0.6 * rng.normal(size=others.shape)

    def value(self, choose: Chooser, count: int, rng: Rng, idle: int = 0) -> float:
        """Return the mean return of so many episodes."""
        return float(sum(x["reward"].sum() for x in self.run(choose, count, rng, idle)) / count)

    def chances(
        self, rule: Rule, sharpness: float, floor: float, seen: FloatArray, step: int
    ) -> Any:
        """Return the probability of each action, under a rule that strays with the chance `floor`."""
        shown = seen[:, : len(self.names)]
        scores = rule(shown, step)
        allowed = np.ones(scores.shape, bool) if self.allowed is None else self.allowed(shown)
        scores = np.where(allowed, scores, -np.inf)
        liked = special.softmax(sharpness * scores, 1) if sharpness else epsilon_greedy(scores, 0)
        return (1 - floor) * liked + floor * allowed / allowed.sum(axis=1, keepdims=True)


class _Target(Policy):
    def __init__(self, names: tuple[str, ...], chances: Rule) -> None:
        self._names, self._chances = names, chances

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        shown = np.column_stack([observation[name] for name in self._names])
        order = np.argsort(step, kind="stable")
        steps, starts = np.unique(step[order], return_index=True)
        parts = map(self._chances, np.split(shown[order], starts[1:]), steps.tolist())
        return np.concatenate(list(parts))[np.argsort(order)]


def pose(rng: Rng, process: Process, traits: Traits, *, idle: int = 0) -> Problem:
    """Return a problem in this process. Its table also has `idle` columns, some perhaps with gaps."""
    sharpness, floor = pick(rng, 0.5, 1.0, 2.0), pick(rng, 0.1, 0.2, 0.4)
    exploration, propensities = pick(rng, 0.0, 0.0, 0.2), coin(rng, 0.4)
    leaving = process.horizon <= 30 and coin(rng, 0.25)
    names = [*process.names, *(f"z{i}" for i in range(idle))]
    usual = partial(process.chances, process.usual, sharpness, floor)
    proposed = partial(process.chances, process.proposed, 0, exploration)
    if process.actions is None:
        usual, proposed = (partial(_dose, process, x) for x in (process.usual, process.proposed))
    logger, target = _choosing(process, usual, 1, rng), _choosing(process, proposed, 0, rng)

    length = sum(len(x["action"]) for x in process.run(logger, 2000, rng)) / 2000
    episodes = round(log_size(rng) * (1 + 0.2 * leaving) / length)
    rows = pd.concat(
        _as_rows(process, step, names, usual) for step in process.run(logger, episodes, rng, idle)
    ).sort_values(["episode", "step"], ignore_index=True)
    if leaving:
        rows = _with_drop_out(rows, names[0], process.horizon, rng)
    if idle and coin(rng, 0.3):
        rows.loc[rng.random(len(rows)) < 0.1, "z0"] = np.nan
    masks = [name for name in rows if str(name).startswith("allowed")]
    table = Table(
        rows.drop(columns=[] if propensities else "propensity"),
        observation=names,
        horizon=process.horizon,
        **({} if process.actions is None else {"actions": process.actions}),
        **({"action_mask": masks} if masks else {}),
    )
    given: object = _Target(process.names, proposed)
    if process.actions is None:
        given = partial(_proposed_dose, process)

    many = _TRUTH_FACTOR * episodes
    routes = {"observed-state": _effective_episodes(process, logger, target, episodes, rng)}
    kind, evidence = verdict(routes, paying_steps=1, unseen=False)
    drawn: Traits = {
        "steps": len(rows),
        "horizon": process.horizon,
        "features": len(names),
        "actions": process.actions or "dose",
        "late": process.start(1, rng).shape[1] > len(process.names),
        "sharpness": sharpness,
        "exploration": floor,
        "propensities": propensities,
        "drop_out": leaving,
        "target_exploration": exploration,
    }

    def run(act: Actor | None, rng: Rng) -> float:
        if act is None:
            return process.value(_choosing(process, usual, 1, rng), many, rng)
        return _played(process, act, names, many // 5, rng)

    def optimum() -> float:
        if drawn["late"]:  # No policy of the observation can match one that sees the state.
            return np.nan
        chances = partial(process.chances, _planned(process, usual), 0, 0)
        rng = np.random.default_rng(0)
        return process.value(lambda x, step: chances(x, step).argmax(axis=1), many // 5, rng, idle)

    oracle = RolloutOracle(table.log, run, "features" if process.actions else "other", optimum)
    truth = process.value(target, many, rng)
    return Problem(table, given, truth, kind, drawn | traits | evidence, oracle)


def _played(process: Process, act: Actor, names: list[str], count: int, rng: Rng) -> float:
    """Return the mean return of so many episodes that an actor plays."""
    total, kept, shown = 0.0, np.ones(count, dtype=bool), len(process.names)

    def choose(seen: FloatArray, step: int) -> Array:
        allowed = process.allowed and process.allowed(seen[:, :shown])
        return act(dict(zip(names, seen.T, strict=True)), step, kept, allowed)

    for step in process.run(choose, count, rng, len(names) - shown):
        total, kept = total + step["reward"].sum(), ~step["terminated"]
    return float(total / count)


def _planned(process: Process, usual: Rule) -> Rule:
    """Return nearly the best rule, by value iteration with the true `move` on random hinges.

    Every action is tried in every sampled state with the same luck, so their differences have little noise.
    """
    rng, actions = np.random.default_rng(2), process.actions or 0
    anything = partial(process.chances, process.usual, 0, 1)
    size = min(_PLANNED_MOVES // process.horizon, _MOST_STATES)
    count = size // process.horizon
    runs = (process.run(_choosing(process, x, 0, rng), count, rng) for x in (usual, anything))
    states = rng.permutation(np.concatenate([x["state"] for run in runs for x in run]))[:size]
    slopes = rng.normal(size=(states.shape[1], _HINGES)) / (states.std(axis=0)[:, None] + 1e-9)
    knots = (states[:_HINGES] * slopes.T).sum(axis=1)

    def hinges(x: FloatArray) -> FloatArray:
        constant = np.full((len(x), 1), 100)  # So large that the ridge spares it.
        return np.hstack([constant, x, np.maximum(x @ slopes - knots, 0)])

    design, low, high = hinges(states), states.min(axis=0), states.max(axis=0)
    fit = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T)
    q = np.zeros((process.horizon + 1, len(fit), actions))
    for step in reversed(range(process.horizon)):
        for action in range(actions):
            taken, luck = np.full(len(states), action), np.random.default_rng([3, step])
            following, reward, ends = process.move(states, taken, step, luck)
            ahead = hinges(following.clip(low, high)) @ q[step + 1]
            allowed = process.allowed(following) if process.allowed else True
            best = np.where(allowed, ahead, -np.inf).max(axis=1)
            q[step, :, action] = fit @ (reward + np.where(ends, 0, best))
    return lambda shown, step: hinges(shown) @ q[step]


def _dose(process: Process, rule: Rule, seen: FloatArray, step: int) -> FloatArray:
    return rule(seen[:, : len(process.names)], step)[:, 0]


def _proposed_dose(process: Process, observation: Mapping[str, float]) -> float:
    return float(process.proposed(np.array([[observation[x] for x in process.names]]), 0)[0, 0])


def _choosing(process: Process, rule: Rule, deviation: float, rng: Rng) -> Chooser:
    """Return what draws an action from a rule's chances, or adds noise to its dose."""
    if process.actions is None:
        return lambda seen, step: rule(seen, step) + deviation * rng.normal(size=len(seen))
    return lambda seen, step: draw_each(rule(seen, step), rng)


def _as_rows(process: Process, step: dict[str, Any], names: list[str], usual: Rule) -> pd.DataFrame:
    seen, action = step["seen"], step["action"]
    kept = {name: step[name] for name in ("episode", "step", "action", "reward", "terminated")}
    rows, expected = pd.DataFrame(seen, columns=names).assign(**kept), usual(seen, step["step"])
    if process.actions is None:
        return rows.assign(propensity=np.exp(-((action - expected) ** 2) / 2) / np.sqrt(2 * np.pi))
    if process.allowed is not None:
        rows = rows.assign(**{f"allowed{i}": chance > 0 for i, chance in enumerate(expected.T)})
    return rows.assign(propensity=taken(expected, action))


def _with_drop_out(rows: pd.DataFrame, column: str, horizon: int, rng: Rng) -> pd.DataFrame:
    """Return the rows that are left if about a third leave, and more so where a column is high."""
    rank = rows[column].rank(pct=True)
    may_leave = ~rows.terminated & (rows.step < horizon - 1)
    leaves = may_leave & (rng.random(len(rows)) < 0.8 * rank / horizon)
    left_before = leaves.groupby(rows.episode).cumsum() - leaves.astype(int)
    return rows.assign(truncated=leaves)[left_before == 0].reset_index(drop=True)


def _effective_episodes(
    process: Process, logger: Chooser, target: Chooser, episodes: int, rng: Rng
) -> float:
    """Return what the log is worth to the target, with their states and actions cut into cells."""
    logged, wanted = (
        [np.concatenate([step[name] for step in steps]) for name in ("state", "action")]
        for steps in (list(process.run(x, _CELL_FACTOR * episodes, rng)) for x in (logger, target))
    )
    if process.actions is None:
        logged, wanted = ([np.column_stack(x), np.zeros(len(x[1]), int)] for x in (logged, wanted))
    both = np.concatenate([logged[0], wanted[0]])
    scale = both.std(axis=0) + 1e-9
    centres, actions = KDTree(rng.choice(both, _CELLS) / scale), process.actions or 1
    visits, needed = (
        np.bincount(centres.query(state / scale)[1] * actions + action, minlength=_CELLS * actions)
        for state, action in (logged, wanted)
    )
    worth = counted_episodes(needed / _CELL_FACTOR / episodes, visits / _CELL_FACTOR)
    return worth * max(process.horizon / _STRETCH, 1)
