"""The families that are kept out of development. Do not read them while tuning an estimator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

from opegym.studies.generator import one_step
from opegym.studies.generator.answerability import verdict
from opegym.studies.generator.chance import coin, log_size, log_uniform, pick
from opegym.studies.generator.noise import Noise, everyday_noise
from opegym.studies.generator.policies import epsilon_greedy, taken
from opegym.studies.generator.problem import Problem, Rng, Table, Traits
from opegym.studies.generator.random_worlds import with_features, with_labels
from opegym.studies.generator.sequential import pose
from opegym.studies.generator.world import World
from opegym_core.arrays import Array, FloatArray, draw_each


def queue(rng: Rng) -> Problem:
    """Return a queue to staff. Hidden demand drives its length, and each departure pays."""
    n_observed, hidden = log_uniform(rng, 4, 12), pick(rng, 1, *[2] * 7)
    actions = pick(rng, 2, 2, 2, 3, 4)
    length, demand, staff, came, left, later = np.indices(
        (n_observed, hidden, actions, 3, 2, hidden)
    )
    arrival_rate = np.linspace(rng.uniform(0.1, 0.3), rng.uniform(0.5, 0.8), hidden)[demand]
    service_rate = np.linspace(0.2, 0.9, actions)[staff] * (length + came > 0)
    switch = pick(rng, 0.0, 0.05, 0.15)
    chances = (
        stats.binom.pmf(came, 2, arrival_rate)
        * np.where(left, service_rate, 1 - service_rate)
        * ((1 - switch) * (later == demand) + switch / hidden)
    )
    next_length = np.clip(length + came - left, 0, n_observed - 1)
    fare, wage = 1 + 2 * demand, rng.uniform(1, 1.8) * staff / (actions - 1)
    pays = fare * left - wage - 0.5 * (length + came - left >= n_observed)
    shape = (n_observed * hidden, actions, -1)
    world = World(
        start=np.repeat(rng.dirichlet(8 * 0.5 ** np.arange(n_observed) + 0.05), hidden) / hidden,
        successors=(next_length * hidden + later).reshape(shape),
        chances=chances.reshape(shape),
        pays=pays.reshape(shape),
        ends=np.zeros(pays.shape, dtype=bool).reshape(shape),
        emissions=np.ones((n_observed * hidden, 1)),
        hidden=hidden,
        horizon=log_uniform(rng, 3, pick(rng, 4, 4, 10)),
        noise=everyday_noise(rng, exact=0.8),
    )
    traits: Traits = {"switch": switch}
    if hidden > 1 and coin(rng, 0.93):
        world, seen = pick(rng, with_labels, with_features, with_features)(rng, world)
        traits |= seen
    return pose(rng, world, traits, sees_state=0.9, recorded=0.15)


def river(rng: Rng) -> Problem:
    """Return a river with rocks to steer down. The distance is seen and the lane is not."""
    n_observed, lanes, slip = (
        pick(rng, 3, 3, 3, 4, 6),
        pick(rng, 2, 2, 3),
        pick(rng, 0.05, 0.15, 0.25),
    )
    distance, lane, steer, drifts, sinks = np.indices((n_observed, lanes, 3, 2, 2))
    next_lane = np.clip(lane + (steer - 1) * (1 - drifts), 0, lanes - 1)
    rocks = (
        rng.uniform(0.1, 0.35, (n_observed, 1))
        * np.eye(lanes)[rng.integers(lanes, size=n_observed)]
    )
    danger = rocks[distance, next_lane]
    chances = np.where(drifts, slip, 1 - slip) * np.where(sinks, danger, 1 - danger)
    arrived = (distance == n_observed - 1) & (sinks == 0)
    pays = arrived * rng.uniform(1, 5, lanes)[next_lane] - 2.0 * sinks - 0.1 * (steer != 1)
    shape = (n_observed * lanes, 3, -1)
    world = World(
        start=np.outer(np.eye(n_observed)[0], rng.dirichlet(np.full(lanes, 8.0))).ravel(),
        successors=(np.minimum(distance + 1, n_observed - 1) * lanes + next_lane).reshape(shape),
        chances=chances.reshape(shape),
        pays=pays.reshape(shape),
        ends=(arrived | (sinks == 1)).reshape(shape),
        emissions=np.ones((n_observed * lanes, 1)),
        hidden=lanes,
        horizon=n_observed,
        noise=everyday_noise(rng, exact=0.85),
    )
    world, seen = pick(rng, with_labels, with_features, with_features)(rng, world)
    return pose(rng, world, {"slip": slip} | seen, sees_state=0.9, recorded=0.15)


# The truth's standard error is then at most a sixth of that of the mean of the largest log.
_ROLLOUTS = 400_000
_DOSING_COLUMNS = ["severity", "toxicity"]
_Rule = Callable[[FloatArray, FloatArray], FloatArray]


@dataclass(frozen=True)
class _Patients:
    """A dose lowers severity and builds up toxicity. Severity is charted with normal `error`."""

    doses: int
    horizon: int
    persistence: float
    potency: float
    error: float
    noise: Noise

    def nearness(self, severity: FloatArray, toxicity: FloatArray, lean: FloatArray) -> FloatArray:
        """Return a score for each dose, by how near it is to what a logistic rule calls for."""
        wanted = special.expit(lean[0] + lean[1] * severity - lean[2] * toxicity)
        return np.asarray(-np.abs(wanted[:, None] - np.linspace(0, 1, self.doses)))

    def run(self, rule: _Rule, count: int, rng: Rng) -> Iterator[dict[str, Array]]:
        """Yield each step of a rule that takes the true severity and the chart."""
        severity, toxicity = rng.normal(0.5, 1, count), rng.exponential(0.3, count)
        for _ in range(self.horizon):
            chart = np.column_stack([severity + self.error * rng.normal(size=count), toxicity])
            probabilities = rule(severity, chart)
            action = draw_each(probabilities, rng)
            step = {"state": severity, "chart": chart, "action": action}
            dose = action / (self.doses - 1)
            relief = self.potency * dose * special.expit(2 * severity)
            severity = self.persistence * severity + 0.2 - relief + 0.3 * rng.normal(size=count)
            toxicity = 0.7 * toxicity + 0.5 * dose
            mean = 2 - np.logaddexp(0, 2 * severity) - toxicity**2
            yield step | {"propensity": taken(probabilities, action), "mean": mean}


def dosing(rng: Rng) -> Problem:
    """Return ordered doses for a continuous state. The truth comes from rollouts."""
    patients = _Patients(
        doses=pick(rng, 2, 2, 2, 3, 4),
        horizon=pick(rng, 3, 3, 3, 4, 6),
        persistence=rng.uniform(0.7, 1),
        potency=rng.uniform(0.5, 1.5),
        error=pick(rng, 0.0, 0.5, 1.0, 1.0),
        noise=everyday_noise(rng),
    )
    sees_state, propensities = patients.error > 0 and coin(rng, 0.85), coin(rng, 0.4)
    sharpness, exploration = pick(rng, 1.0, 2.0, 4.0, 4.0), pick(rng, 0.0, 0.2, 0.5, 0.8)
    usual, proposed = rng.uniform([-1, 1, 0], [1, 3, 2], (2, 3))

    def logger(severity: FloatArray, chart: FloatArray) -> FloatArray:
        scores = patients.nearness(severity if sees_state else chart[:, 0], chart[:, 1], usual)
        return np.asarray(special.softmax(sharpness * scores, axis=1))

    def target(chart: FloatArray) -> FloatArray:
        return epsilon_greedy(patients.nearness(chart[:, 0], chart[:, 1], proposed), exploration)

    episodes = log_size(rng) // patients.horizon
    frame = pd.concat(
        pd.DataFrame(step["chart"], columns=_DOSING_COLUMNS).assign(
            episode=np.arange(episodes),
            step=number,
            action=step["action"],
            reward=patients.noise.draw(step["mean"], rng),
            propensity=step["propensity"],
        )
        for number, step in enumerate(patients.run(logger, episodes, rng))
    )
    form = pick(rng, "function", "columns")
    given, frame = one_step.in_form(form, target, frame, _DOSING_COLUMNS)
    table = Table(
        frame.drop(columns=[] if propensities else "propensity").reset_index(drop=True),
        observation=_DOSING_COLUMNS,
        actions=patients.doses,
        horizon=patients.horizon,
    )

    truth, weights = 0.0, np.ones(_ROLLOUTS)
    for step in patients.run(lambda _, chart: target(chart), _ROLLOUTS, rng):
        truth += float(step["mean"].mean())
        weights *= step["propensity"] / taken(logger(step["state"], step["chart"]), step["action"])
    # The mean of W under the target is the mean of W² under the logger.
    routes = {"weights": episodes / float(weights.mean())} if propensities or not sees_state else {}
    kind, evidence = verdict(routes, paying_steps=patients.horizon, unseen=False)
    traits: Traits = {
        "steps": len(frame),
        "horizon": patients.horizon,
        "observations": "features",
        "actions": patients.doses,
        "noise": patients.noise.name,
        "error": patients.error,
        "sharpness": sharpness,
        "sees_state": sees_state,
        "propensities": propensities,
        "target": form,
        "target_exploration": exploration,
    }
    return Problem(table, given, truth, kind, traits | evidence)


class _Clicks(Noise):
    """A reward of 1, whose chance is the mean."""

    def draw(self, means: FloatArray, rng: Rng) -> FloatArray:
        return (rng.random(len(means)) < means).astype(np.float64)

    def paying_steps(self, means: FloatArray, steps: FloatArray) -> float:
        return float((steps * means).sum())


def catalogue(rng: Rng) -> Problem:
    """Return items to recommend to people in segments of unequal size, with skewed features."""
    features, items = pick(rng, 3, 4, 6), log_uniform(rng, 4, pick(rng, 10, 24))
    segments = pick(rng, 3, 5, 8)
    edges = np.cumsum(rng.dirichlet(np.ones(segments)))[:-1]
    centres = rng.normal(size=(segments, features))
    tastes = rng.normal(size=(features, items)) / np.sqrt(features)
    niches = centres[rng.integers(segments, size=items)]
    popularity, base = rng.normal(0, 0.5, items), pick(rng, -3.0, -2.0, -1.0)
    believed = tastes + 0.5 * rng.normal(size=tastes.shape) / np.sqrt(features)

    def contexts(cube: FloatArray) -> FloatArray:
        segment = np.searchsorted(edges, cube[:, 0])
        return np.asarray(centres[segment] - 0.5 * np.log(np.roll(cube, -1, axis=1)) - 0.5)

    def clicks(x: FloatArray) -> FloatArray:
        distances = (x**2).sum(axis=1, keepdims=True) - 2 * x @ niches.T + (niches**2).sum(axis=1)
        appeal = base + popularity + np.tanh(x @ tastes) + 2 * np.exp(-distances / 2)
        return np.asarray(special.expit(appeal))

    population = one_step.Population(
        features=features,
        contexts=contexts,
        outcomes=clicks,
        logger_scores=lambda x: 0.5 * (popularity + x @ believed),
        target_scores=lambda x: x @ (tastes + 0.5 * niches.T / np.sqrt(features)),
        noise=_Clicks("clicks"),
    )
    return one_step.pose(rng, population, {"features": features, "segments": segments})


DRAWS: dict[str, Callable[[Rng], Problem]] = {
    "queue": queue,
    "river": river,
    "dosing": dosing,
    "catalogue": catalogue,
}
