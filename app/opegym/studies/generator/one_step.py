"""Problems of one step, whose contexts are features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.stats import qmc

from opegym.studies.generator.answerability import verdict
from opegym.studies.generator.chance import coin, log_size, pick
from opegym.studies.generator.noise import Noise
from opegym.studies.generator.policies import epsilon_greedy, taken
from opegym.studies.generator.population_oracle import Everyone, PopulationOracle
from opegym.studies.generator.problem import Problem, Rng, Table, Traits
from opegym_core.arrays import FloatArray, draw_each

ByAction = Callable[[FloatArray], FloatArray]
# Sobol points leave an error under a fiftieth of the width of the largest log's interval.
_POINTS = 2**16
_BATCHES = 5


@dataclass(frozen=True)
class Population:
    """`contexts` turns points of the unit cube into features. The others give a column per action.

    `outcomes` are mean rewards. The logger favours high `logger_scores`, and the target high
    `target_scores`. If `private`, the log omits the last feature, which the target must not use.
    """

    features: int
    contexts: ByAction
    outcomes: ByAction
    logger_scores: ByAction
    target_scores: ByAction
    noise: Noise
    private: bool = False

    def points(self, rng: Rng) -> FloatArray:
        """Return contexts that cover the population evenly, to integrate over."""
        cube = qmc.Sobol(self.features, seed=int(rng.integers(2**32))).random(_POINTS)
        return self.contexts(np.clip(cube, 1e-9, 1 - 1e-9))


def pose(rng: Rng, population: Population, traits: Traits) -> Problem:
    """Return a problem in this population, with a logger and a target drawn for it."""
    sharpness = pick(rng, 1.0, 2.0, 2.0, 3.0, 4.0, 6.0)
    floor = pick(rng, 0.0, 0.0, 0.0, 0.02, 0.02, 0.2)
    learns, propensities = coin(rng, 0.1), coin(rng, 0.7)
    exploration = pick(rng, 0.0, 0.0, 0.2)
    batches = _BATCHES if learns else 1
    rows = log_size(rng) // batches * batches

    def target(contexts: FloatArray) -> FloatArray:
        padded = np.pad(contexts, [(0, 0), (0, population.features - contexts.shape[1])])
        return epsilon_greedy(population.target_scores(padded), exploration)

    def logger(scores: FloatArray) -> FloatArray:
        preferred = special.softmax(sharpness * scores, axis=1)
        return np.asarray((1 - floor) * preferred + floor / scores.shape[1])

    contexts = population.contexts(rng.random((rows, population.features)))
    steps, slopes = _collect(rng, population, contexts, logger, batches)
    shown = [f"x{i}" for i in range(population.features - population.private)]
    kept = ["action", "reward"] + ["propensity"] * propensities + ["policy_version"] * learns
    frame = steps[kept].join(pd.DataFrame(contexts[:, : len(shown)], columns=shown))
    form, actions = pick(rng, "function", "columns", "columns"), slopes[0].shape[1]
    given, frame = in_form(form, target, frame, shown)
    table = Table(frame, observation=shown, actions=actions, horizon=1)

    points = population.points(rng)
    wanted, means = target(points), population.outcomes(points)
    scores = population.logger_scores(points)
    loggers = [logger(scores + _with_intercept(points) @ slope) for slope in slopes]
    second_moment = np.mean([(wanted**2 / np.maximum(x, 1e-12)).sum() / _POINTS for x in loggers])
    unseen = population.private and not propensities
    routes = {} if unseen else {"weights": rows / float(second_moment)}
    kind, evidence = verdict(routes, population.noise.paying_steps(means, wanted / _POINTS), unseen)
    drawn: Traits = {
        "steps": rows,
        "horizon": 1,
        "observations": "features",
        "actions": actions,
        "noise": population.noise.name,
        "sharpness": sharpness,
        "exploration": floor,
        "sees_state": population.private,
        "learns": learns,
        "propensities": propensities,
        "target": form,
        "target_exploration": exploration,
    }
    truth = float((wanted * means).sum() / _POINTS)
    columns = dict(zip(shown, points.T, strict=False))
    oracle = PopulationOracle(table.log, lambda: Everyone(columns, means, loggers))
    return Problem(table, given, truth, kind, drawn | traits | evidence, oracle)


def in_form(
    form: str, target: ByAction, frame: pd.DataFrame, shown: list[str]
) -> tuple[object, pd.DataFrame]:
    """Return a target of the `shown` features as a "function" or "columns", and the table for it."""

    def function(observation: Any) -> FloatArray:
        return np.asarray(target(np.array([[observation[name] for name in shown]]))[0])

    if form == "function":
        return function, frame
    columns = {f"p{action}": x for action, x in enumerate(target(frame[shown].to_numpy()).T)}
    return list(columns), frame.assign(**columns)


def _with_intercept(contexts: FloatArray) -> FloatArray:
    return np.column_stack([np.ones(len(contexts)), contexts])


def _collect(
    rng: Rng, population: Population, contexts: FloatArray, logger: ByAction, batches: int
) -> tuple[pd.DataFrame, list[FloatArray]]:
    """Return the steps, and each batch's slopes.

    After each batch the logger adds to its scores a ridge regression of the standardised reward.
    """
    inputs, means = _with_intercept(contexts), population.outcomes(contexts)
    scores = population.logger_scores(contexts)
    count, actions = means.shape
    action, (reward, propensity) = np.full(count, -1), np.zeros((2, count))
    slope, slopes = np.zeros((inputs.shape[1], actions)), []
    for rows in np.split(np.arange(count), batches):
        slopes.append(slope.copy())
        probabilities = logger(scores[rows] + inputs[rows] @ slope)
        action[rows] = draw_each(probabilities, rng)
        propensity[rows] = taken(probabilities, action[rows])
        reward[rows] = population.noise.draw(means[rows, action[rows]], rng)
        so_far = reward[action >= 0]
        standardised = (reward - so_far.mean()) / (so_far.std() or 1)
        for each in range(actions):
            x, y = inputs[action == each], standardised[action == each]
            slope[:, each] = np.linalg.solve(x.T @ x + 50 * np.eye(len(slope)), x.T @ y)
    steps = {"action": action, "reward": reward, "propensity": propensity}
    return pd.DataFrame(steps | {"policy_version": np.arange(count) * batches // count}), slopes
