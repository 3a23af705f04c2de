"""Collecting from one of our environments, thousands of episodes at a time."""

from typing import Any

import numpy as np

from opegym_agents.acting import Actor
from opegym_agents.run import Run
from opegym_core import limits
from opegym_core.arrays import Array
from opegym_core.data import spaces
from opegym_core.data.log import Log, concatenate
from opegym_core.errors import OpegymError
from opegym_envs.base import SimulatedEnv

_BATCH = 8192  # Small enough for the processor's cache.
_BATCH_BYTES = 1_000_000_000
_BYTES_AN_ACTION = 32  # A policy's probabilities, and the sums that draw from them.


def collect_batched(env: SimulatedEnv, actor: Actor, episodes: int, run: Run) -> Log:
    """Return a log with propensities, and with the state if asked."""
    each = env.bytes_an_episode + _BYTES_AN_ACTION * spaces.size(run.info.action_space)
    most = min(_BATCH, max(_BATCH_BYTES // each, 1))
    sizes = [min(most, episodes - done) for done in range(0, episodes, most)]
    return concatenate([_batch(env, actor, size, run) for size in sizes])


def _batch(env: SimulatedEnv, actor: Actor, count: int, run: Run) -> Log:
    info, rng = run.info, run.rng
    run.begin(count)
    state, observation, start_info = env.start_many(count, rng)
    memory, running = actor.initial_memory(count), np.arange(count)
    lengths, terminated = np.zeros(count, dtype=np.int64), np.zeros(count, dtype=bool)
    truncated, final = np.zeros(count, dtype=bool), np.empty_like(observation)
    keep_state = run.keep_state and hasattr(env, "hidden_space")
    steps: list[dict[str, Array]] = []
    present: list[Array] = []
    while len(running):
        run.spend(len(running))
        step = np.full(len(running), len(steps))
        action, propensity, memory = actor.act(observation, step, memory, rng, state)
        outcome = env.step_many(state, step, action, rng)
        row = {"observation": observation, "action": action, "reward": outcome.reward}
        hidden = {"hidden_state": state} if keep_state else {}
        steps.append(row | {"propensity": propensity} | hidden)
        present.append(running)
        state, observation = outcome.state, outcome.observation
        cut = len(steps) == info.horizon != env.horizon  # By a TimeLimit wrapper.
        stopped = np.broadcast_to(outcome.truncated | cut, len(running))
        ended = outcome.terminated | stopped
        if ended.any():
            done, going = running[ended], ~ended
            lengths[done], final[done] = len(steps), observation[ended]
            terminated[done], truncated[done] = outcome.terminated[ended], stopped[ended]
            running, state, observation, memory = (
                a[going] for a in (running, state, observation, memory)
            )
        endless = len(steps) >= run.longest or len(steps) * len(running) > limits.TABLE_ENTRIES
        if info.horizon is None and endless:
            raise OpegymError(f"Episodes still run after {len(steps):,} steps. Give a horizon.")

    first_rows = np.cumsum(lengths) - lengths
    equal = len(present[-1]) == count
    rows = None if equal else np.concatenate([first_rows[ids] + t for t, ids in enumerate(present)])
    columns: dict[str, Any] = {
        name: _by_episode([s.pop(name) for s in steps], rows) for name in list(steps[0])
    }
    return Log(
        info=info,
        lengths=lengths,
        terminated=terminated,
        truncated=truncated,
        final_observation=final,
        final_known=np.ones(count, dtype=bool),
        prior_observation=start_info.get("prior_observation"),
        **columns,
    )


def _by_episode(by_step: list[Array], rows: Array | None) -> Array:
    """Return one array a step as whole episodes, end to end."""
    if rows is None:
        return np.array(by_step).swapaxes(0, 1).reshape(-1, *by_step[0].shape[1:])
    values = np.concatenate(by_step)
    ordered = np.empty_like(values)
    ordered[rows] = values
    return ordered
