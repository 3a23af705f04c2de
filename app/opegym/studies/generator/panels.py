"""The families of several steps with features to develop the estimators on."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym.studies.generator.problem import Problem, Rng
from opegym.studies.generator.process import Process, pose
from opegym_core.arrays import Array, FloatArray
from opegym_envs.features import FeatureEnv
from opegym_envs.inventory import InventoryEnv
from opegym_envs.treatment import TreatmentEnv


def nearest(wanted: FloatArray, actions: int) -> FloatArray:
    """Return a score for each action, by how near its number is to the `wanted` one."""
    return np.asarray(-np.abs(wanted.clip(0, actions - 1)[:, None] - np.arange(actions)))


def _in(env: FeatureEnv, actions: int, *rules: Any) -> Process:
    """Return the process of a registered environment, under the rules that `Process` takes."""

    def move(state: FloatArray, action: Array, step: int, rng: Rng) -> Any:
        # At step 0 the horizon ends no episode, which is left to the process.
        outcome = env.step_many(state, np.zeros_like(action), action, rng)
        return outcome.state, outcome.reward, outcome.terminated

    names = tuple(gauge.name for gauge in env.gauges[: env.shown])
    return Process(names, env.horizon, actions, lambda *x: env.start_many(*x)[0], move, *rules)


def clinic(rng: Rng) -> Problem:
    """Return visits at which a dose lowers severity and raises toxicity. The sickest may die."""
    doses, horizon, deadly = pick(rng, 2, 2, 3, 4), log_uniform(rng, 8, 30), coin(rng, 0.6)
    potency, persistence, noise = rng.uniform([0.5, 0.7, 0.3], [1.2, 0.95, 1.5])
    usual, proposed = rng.uniform([-1, 0.5, 0], [1, 2.5, 1.5], (2, 3))
    env = TreatmentEnv(
        horizon=horizon,
        doses=doses,
        potency=potency,
        persistence=persistence,
        deadly=deadly,
        dropout=0,  # `pose` lets people leave, as in every family.
        reward_noise=noise,
    )

    def rule(lean: FloatArray) -> Callable[[FloatArray, int], FloatArray]:
        return lambda x, _: nearest(
            (doses - 1) * special.expit(lean[0] + lean[1] * x[:, 0] - lean[2] * x[:, 1]), doses
        )

    process = _in(env, doses, rule(usual), rule(proposed))
    return pose(rng, process, {"deadly": deadly}, idle=pick(rng, 0, 2, 9))


def _inventory(rng: Rng, lead_time: int, horizon: int) -> Problem:
    """Return a stock whose demand follows a season, and is perhaps intermittent."""
    actions, lumpy, masked = pick(rng, 3, 4), coin(rng, 0.4), coin(rng, 0.3)
    usual, proposed = rng.uniform(5, 11, 2)
    holding = rng.uniform(0.1, 0.4)
    env = InventoryEnv(
        horizon=horizon, lead_time=lead_time, actions=actions, holding_cost=holding, lumpy=lumpy
    )
    size = env.order_size

    def up_to(level: float) -> Callable[[FloatArray, int], FloatArray]:
        return lambda x, _: nearest((level + x[:, 1] - x[:, 0]) / size / (1 + lead_time), actions)

    def room(x: FloatArray) -> Any:
        return x[:, :1] + size * np.arange(actions) <= np.maximum(x[:, :1], 16)

    process = _in(env, actions, up_to(usual), up_to(proposed), room if masked else None)
    return pose(rng, process, {"lumpy": lumpy, "lead_time": lead_time}, idle=pick(rng, 0, 0, 3))


def warehouse(rng: Rng) -> Problem:
    """Return a stock whose orders arrive at once."""
    return _inventory(rng, 0, log_uniform(rng, 20, 80))


def lead_time(rng: Rng) -> Problem:
    """Return a stock whose orders arrive some days later. The log omits those in transit."""
    return _inventory(rng, pick(rng, 1, 2, 3), log_uniform(rng, 12, 40))


def subscribers(rng: Rng) -> Problem:
    """Return months with up to 50 features, along a few directions of which offers work and people quit."""
    width, offers = log_uniform(rng, 6, 50), pick(rng, 2, 2, 3)
    horizon, persistence = log_uniform(rng, 6, 24), rng.uniform(0.5, 0.95, width)
    spending, response, loyalty, other = rng.normal(size=(4, width)) / np.sqrt(width)
    usual, proposed = (response * x + other * y for x, y in rng.normal([1, 0], 0.7, (2, 2)))
    push = rng.uniform(0.1, 0.4) * loyalty

    def move(state: FloatArray, action: Array, step: int, rng: Rng) -> Any:
        offer = action / (offers - 1)
        reward = 2 + np.tanh(state @ spending) + offer * (state @ response - 0.4 * offer)
        noise = np.sqrt(1 - persistence**2) * rng.normal(size=state.shape)
        quits = rng.random(len(state)) < special.expit(-3 - state @ loyalty)
        following = persistence * state + offer[:, None] * push + noise
        return following, reward + rng.normal(size=len(state)), quits

    process = Process(
        tuple(f"x{i}" for i in range(width)),
        horizon,
        offers,
        lambda count, rng: rng.normal(size=(count, width)),
        move,
        lambda x, _: nearest((offers - 1) * special.expit(2 * x @ usual), offers),
        lambda x, _: nearest((offers - 1) * special.expit(2 * x @ proposed), offers),
    )
    return pose(rng, process, {})


def stages(rng: Rng) -> Problem:
    """Return a few stages, each with its own dynamics and rule, and one outcome at the end."""
    horizon, actions, width = log_uniform(rng, 3, 8), pick(rng, 2, 3, 4), pick(rng, 2, 3, 5)
    effects = rng.normal(0, 0.4, (horizon, actions, width + 1))
    usual, proposed = effects + rng.normal(0, 0.3, (2, *effects.shape))

    def linear(slopes: FloatArray, x: FloatArray, step: int) -> FloatArray:
        return np.asarray(slopes[step, :, 0] + x @ slopes[step, :, 1:].T)

    def move(state: FloatArray, action: Array, step: int, rng: Rng) -> Any:
        following = 0.8 * state + 0.5 * rng.normal(size=state.shape)
        following[:, 0] += np.tanh(linear(effects, state, step))[np.arange(len(state)), action]
        outcome = following[:, 0] - 0.3 * following[:, 1] ** 2 + rng.normal(size=len(state))
        return following, outcome * (step == horizon - 1), False

    process = Process(
        tuple(f"x{i}" for i in range(width)),
        horizon,
        actions,
        lambda count, rng: rng.normal(size=(count, width)),
        move,
        lambda x, step: linear(usual, x, step),
        lambda x, step: linear(proposed, x, step),
    )
    return pose(rng, process, {}, idle=pick(rng, 0, 4, 15))


def heating(rng: Rng) -> Problem:
    """Return a few long runs of a room's heater, which has a few levels or any power."""
    levels, horizon = pick(rng, None, None, 2, 3), log_uniform(rng, 100, 300)
    leak, price = rng.uniform([0.1, 0.1], [0.3, 0.6])
    usual, proposed = rng.uniform([-0.4, 0.3, 0], [0.4, 1, 0.5], (2, 3))

    def move(state: FloatArray, action: Array, step: int, rng: Rng) -> Any:
        (room, outside), luck = state.T, rng.normal(size=(2, len(state)))
        power = 2 * np.tanh(action / 2) if levels is None else 3 * action / (levels - 1) - 1.5
        room = room + leak * (outside - room) + 0.4 * power + 0.3 * luck[0]
        reward = -np.hypot(room, 0.5) - price * np.logaddexp(0, power)
        return np.column_stack([room, 0.9 * outside + 0.44 * luck[1]]), reward, False

    def rule(lean: FloatArray) -> Callable[[FloatArray, int], FloatArray]:
        def scores(x: FloatArray, step: int) -> FloatArray:
            power = lean[0] - x @ lean[1:]
            return (
                power[:, None] if levels is None else nearest((power + 0.5) * (levels - 1), levels)
            )

        return scores

    def start(count: int, rng: Rng) -> FloatArray:
        return rng.normal(size=(count, 2))

    process = Process(
        ("room", "outside"), horizon, levels, start, move, rule(usual), rule(proposed)
    )
    return pose(rng, process, {}, idle=pick(rng, 0, 2, 6))


def building_dose(rng: Rng) -> Problem:
    """Return visits at which a drug lowers a marker, while its harm adds up unseen."""
    horizon, only_last = log_uniform(rng, 5, 20), coin(rng, 0.5)
    harm, relief = rng.uniform(0.5, 2) / horizon, rng.uniform(0.2, 0.6)
    usual, proposed = rng.uniform(-0.3, 0.3), pick(rng, -9.0, -0.5, 0.0, 0.5, 9.0)

    def start(count: int, rng: Rng) -> FloatArray:
        return np.column_stack([rng.normal(size=(count, 2)), np.zeros(count)])

    def move(state: FloatArray, action: Array, step: int, rng: Rng) -> Any:
        (marker, age, doses), luck = state.T, rng.normal(size=(2, len(state)))
        marker = 0.6 * marker + 0.2 * age - relief * action + 0.2 + 0.6 * luck[0]
        reward = (luck[1] - marker - harm * (doses + action)) * (
            step == horizon - 1 or not only_last
        )
        return np.column_stack([marker, age, doses + action]), reward, False

    def above(threshold: float) -> Callable[[FloatArray, int], FloatArray]:
        return lambda x, _: (x[:, :1] - threshold) * np.array([0, 0.8])

    process = Process(("marker", "age"), horizon, 2, start, move, above(usual), above(proposed))
    return pose(rng, process, {"only_last": only_last}, idle=pick(rng, 0, 0, 4))


DRAWS: dict[str, Callable[[Rng], Problem]] = {
    "clinic": clinic,
    "warehouse": warehouse,
    "subscribers": subscribers,
    "stages": stages,
    "heating": heating,
    "lead-time": lead_time,
    "building-dose": building_dose,
}
