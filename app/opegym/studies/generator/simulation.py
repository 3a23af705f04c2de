"""Running a logger in a `World`, with all of a batch's episodes side by side."""

import numpy as np
import pandas as pd

from opegym.studies.generator.policies import Logger
from opegym.studies.generator.problem import Rng
from opegym.studies.generator.world import World
from opegym_core.arrays import Array, draw_each

BATCHES = 8  # A logger that learns is updated after each.


def simulate(
    world: World, logger: Logger, episodes: int, rng: Rng
) -> tuple[pd.DataFrame, list[Logger]]:
    """Return every step, hidden state included, and the logger of each of the equal batches."""
    if not logger.learns:
        return _batch(world, logger, episodes, rng), [logger]
    size = episodes // BATCHES
    totals, visits = np.zeros((2, *logger.table.shape))
    batches, loggers = [], []
    for version in range(BATCHES):
        steps = _batch(world, logger, size, rng)
        batches.append(steps.assign(episode=steps.episode + version * size, policy_version=version))
        loggers.append(logger)
        cells = tuple(steps[["state", "reading", "action"]].to_numpy().T)
        returns_to_go = steps[::-1].groupby("episode").reward.cumsum().to_numpy()[::-1]
        np.add.at(totals, cells, returns_to_go)
        np.add.at(visits, cells, 1)
        logger = logger.improved(world, totals, visits)
    return pd.concat(batches, ignore_index=True), loggers


def _batch(world: World, logger: Logger, episodes: int, rng: Rng) -> pd.DataFrame:
    episode = np.arange(episodes)
    state = rng.choice(world.states, episodes, p=world.start)
    last = None
    steps: list[dict[str, Array]] = []
    for step in range(world.horizon):
        reading, features = world.observe(state, rng)
        probabilities = logger.probabilities(state, reading, last)
        action = draw_each(probabilities, rng)
        branch = (state, action, draw_each(world.chances[state, action], rng))
        ended = world.ends[branch]
        steps.append(
            {
                "episode": episode,
                "step": np.full(len(state), step),
                "state": state,
                "place": state // world.hidden,
                "reading": reading,
                "action": action,
                "propensity": probabilities[np.arange(len(state)), action],
                "reward": world.noise.draw(world.pays[branch], rng),
                "terminated": ended,
                "truncated": ~ended & (step == world.horizon - 1),
            }
            | {f"x{i}": column for i, column in enumerate(features.T)}
        )
        episode, state, last = episode[~ended], world.successors[branch][~ended], action[~ended]
    frame = pd.DataFrame({name: np.concatenate([s[name] for s in steps]) for name in steps[0]})
    return frame.sort_values(["episode", "step"], ignore_index=True)
