"""From a `World` to a problem: draw a logger and a target, and write the log as a user would."""

from typing import Any

import numpy as np
import pandas as pd

from opegym.studies.generator.answerability import classify
from opegym.studies.generator.chance import coin, log_size, pick
from opegym.studies.generator.policies import Logger, draw_logger, draw_target, taken
from opegym.studies.generator.problem import Problem, Rng, Table, Traits
from opegym.studies.generator.world import World
from opegym.studies.generator.world_oracle import WorldOracle
from opegym_core.arrays import Array, FloatArray, draw_each

BATCHES = 8  # A logger that learns is updated after each.
_ALWAYS_LOGGED = ["episode", "step", "action", "reward", "terminated", "truncated"]


def pose(
    rng: Rng,
    world: World,
    traits: Traits,
    *,
    preferences: FloatArray | None = None,
    sees_state: float = 0.6,
    recorded: float = 0.5,
) -> Problem:
    """Return a problem in this world.

    `preferences` scores each (state, action) for the logger and the target, and defaults to the
    optimal action values. `sees_state` and `recorded` are the chances that the logger sees the
    hidden part and that it records its propensities.
    """
    q = world.optimal_q() if preferences is None else preferences
    logger = draw_logger(rng, world, q, sees_state)
    table, target_traits = draw_target(rng, world, q)
    mean_length = world.occupancy(logger.choices(world)).sum()
    episodes = BATCHES * round(log_size(rng) / mean_length / BATCHES)
    steps, loggers = simulate(world, logger, episodes, rng)

    propensities = coin(rng, recorded)
    versions = logger.learns and (propensities or coin(rng, 0.5))
    kept = _ALWAYS_LOGGED + ["propensity"] * propensities + ["policy_version"] * versions
    shown = _observation_columns(rng, world, steps)
    one_label = list(shown) == ["observation"]
    form = "columns" if coin(rng, 0.25) else pick(rng, "function", *["table"] * one_label)
    target, columns = _target(form, world, table, steps)
    written = Table(
        pd.concat([steps[kept], shown, columns], axis=1),
        observation=list(shown.columns),
        observations=table[..., 0].size if one_label else None,
        actions=world.actions,
        horizon=world.horizon,
    )

    kind, evidence = classify(
        world, loggers, table, episodes, propensities=propensities, versions=versions
    )
    sizes: Traits = {
        "steps": len(steps),
        "horizon": world.horizon,
        "observations": table[..., 0].size if world.gauge is None else "features",
        "hidden": world.hidden,
        "actions": world.actions,
        "noise": world.noise.name,
    }
    logging: Traits = logger.traits() | {"propensities": propensities, "target": form}
    traits = sizes | traits | logging | target_traits | evidence
    oracle = WorldOracle(world, loggers, written.log, list(shown.columns))
    return Problem(written, target, world.value(table), kind, traits, oracle)


def _observation_columns(rng: Rng, world: World, steps: pd.DataFrame) -> pd.DataFrame:
    emissions = world.emissions.shape[1]
    if world.gauge is not None:
        features = [f"x{i}" for i in range(len(world.gauge.axes))]
        return steps[features + ["place"] * (world.n_observed > 1)]
    if world.n_observed > 1 and emissions > 1 and coin(rng, 0.6):
        return steps[["place", "reading"]]
    return pd.DataFrame({"observation": steps.place * emissions + steps.reading})


def _target(
    form: str, world: World, table: FloatArray, steps: pd.DataFrame
) -> tuple[object, pd.DataFrame]:
    """Return the target in the given form, and any columns that the log needs for it."""
    by_label = table.reshape(-1, world.actions)

    def function(observation: Any) -> FloatArray:
        if world.gauge is not None:
            parts = observation if isinstance(observation, dict) else {"x0": observation}
            features = np.array([parts[f"x{i}"] for i in range(len(world.gauge.axes))])
            return np.asarray(table[parts.get("place", 0), world.gauge.read(features)])
        if isinstance(observation, dict):
            return np.asarray(table[observation["place"], observation["reading"]])
        return np.asarray(by_label[observation])

    if form != "columns":
        return by_label if form == "table" else function, steps[[]]
    rows = table[steps.place.to_numpy(), steps.reading.to_numpy()]
    if (table.max(axis=2) == 1).all():
        return "proposed", pd.DataFrame({"proposed": rows.argmax(axis=1)})
    names = [f"p{action}" for action in range(world.actions)]
    return names, pd.DataFrame(rows, columns=names)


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
        emission, features = world.observe(state, rng)
        probabilities = logger.probabilities(state, emission, last)
        action = draw_each(probabilities, rng)
        branch = (state, action, draw_each(world.chances[state, action], rng))
        ended = world.ends[branch]
        steps.append(
            {
                "episode": episode,
                "step": np.full(len(state), step),
                "state": state,
                "place": state // world.hidden,
                "reading": emission,
                "action": action,
                "propensity": taken(probabilities, action),
                "reward": world.noise.draw(world.pays[branch], rng),
                "terminated": ended,
                "truncated": ~ended & (step == world.horizon - 1),
            }
            | {f"x{i}": column for i, column in enumerate(features.T)}
        )
        episode, state, last = episode[~ended], world.successors[branch][~ended], action[~ended]
    frame = pd.DataFrame({name: np.concatenate([s[name] for s in steps]) for name in steps[0]})
    return frame.sort_values(["episode", "step"], ignore_index=True)
