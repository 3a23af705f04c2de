"""A Stable-Baselines3 replay buffer as a table."""

import sys
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.errors import OpegymError
from opegym_core.files.reading.tools import HEADLESS, Adapted, table_of


def from_replay_buffer(buffer: Any) -> Adapted | None:
    """Return a buffer's steps, oldest first, with keywords and notes, or None if it is no buffer."""
    sb3 = sys.modules.get("stable_baselines3.common.buffers")  # Its owner has imported this.
    if not (sb3 and isinstance(buffer, sb3.ReplayBuffer)):
        return None
    from gymnasium import spaces

    rows = np.arange(buffer.size())
    kept = np.ones((len(rows), buffer.n_envs), dtype=bool)
    if buffer.full:  # The ring has overwritten the start of each environment's oldest episode.
        rows = np.roll(rows, -buffer.pos)
        kept = buffer.dones[rows].cumsum(axis=0) > buffer.dones[rows]
    if not kept.any():
        raise OpegymError("The replay buffer holds no episode from its start.")
    notes = [] if kept.all() else [HEADLESS.format((~kept).sum())]

    def steps(x: Any) -> Any:
        return {key: steps(x[key]) for key in x} if isinstance(x, dict) else x[rows][kept]

    names = ["observations", "actions", "rewards", "dones"]
    if not buffer.optimize_memory_usage:  # With it, a reset overwrites an episode's last one.
        names.append("next_observations")
    if buffer.handle_timeout_termination:
        names.append("timeouts")
    arrays = {name: steps(getattr(buffer, name)) for name in names}
    arrays["env_index"] = np.nonzero(kept)[1]
    arrays["episode"] = _episodes(buffer, rows, kept)
    if isinstance(buffer.action_space, spaces.Box):
        if (np.abs(arrays["actions"]) > 1 + 1e-5).any():
            raise OpegymError("The buffer's actions are not scaled to [-1, 1], as SB3 stores them.")
        low, high = buffer.action_space.low.ravel(), buffer.action_space.high.ravel()
        arrays["actions"] = low + (arrays["actions"] + 1) / 2 * (high - low)
        notes.append("Actions are scaled back from [-1, 1] to the action space's bounds.")
    sets = {"actions": buffer.action_space, "observations": buffer.observation_space}
    counts = {name: int(x.n) for name, x in sets.items() if isinstance(x, spaces.Discrete)}
    return Adapted(table_of(arrays), counts, notes)


def _episodes(buffer: Any, rows: Array, kept: Array) -> Array:
    """Return each step's episode. Another call of `learn` resets the environments without a flag."""
    starts = np.ones_like(kept)
    starts[1:] = buffer.dones[rows[:-1]]
    if not buffer.optimize_memory_usage:
        pair = buffer.observations, buffer.next_observations
        for now, later in zip(
            *(x.values() if isinstance(x, dict) else [x] for x in pair), strict=True
        ):
            starts[1:] |= (now[rows[1:]] != later[rows[:-1]]).any(axis=tuple(range(2, now.ndim)))
    numbers = np.cumsum(starts & kept).reshape(kept.shape)
    return np.asarray(np.maximum.accumulate(numbers * starts)[kept])
