"""The families to develop the estimators on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from opegym.studies.generator import one_step
from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym.studies.generator.noise import everyday_noise, rare_heavy_noise
from opegym.studies.generator.problem import Problem, Rng
from opegym.studies.generator.random_worlds import (
    prize_world,
    random_world,
    treatment_world,
    with_features,
    with_labels,
    with_tip,
)
from opegym.studies.generator.sequential import pose
from opegym_core.arrays import FloatArray


def sparse_mdp(rng: Rng) -> Problem:
    """Return a problem whose log shows the whole state, which has up to 1,000 values."""
    n_observed, actions = log_uniform(rng, 2, pick(rng, 100, 1000)), pick(rng, 2, 2, 3, 4, 6)
    return pose(rng, *random_world(rng, n_observed, 1, actions, log_uniform(rng, 4, 30)))


def sparse_pomdp(rng: Rng) -> Problem:
    """Return a few hidden states, seen through a noisy label that may not tell them all apart."""
    hidden = pick(rng, 2, 2, 3, 3, 4, 5)
    world, traits = random_world(rng, 1, hidden, pick(rng, 2, 2, 3, 4), log_uniform(rng, 4, 16))
    world, seen = with_labels(rng, world, aliased=hidden > 2 and coin(rng, 0.25))
    return pose(rng, world, traits | seen, recorded=0.35)


def classic_pomdp(rng: Rng) -> Problem:
    """Return a few hidden stages that lead to a prize, and then start again."""
    world, traits = prize_world(rng)
    if coin(rng, 0.3):
        world, seen = with_features(rng, world)
    else:
        world, seen = with_labels(rng, world, aliased=world.hidden > 2 and coin(rng, 0.5))
    return pose(rng, world, traits | seen, sees_state=0.4, recorded=0.2)


def noisy_features(rng: Rng) -> Problem:
    """Return a few hidden states, seen through real-valued features."""
    hidden = pick(rng, 2, 2, 2, 2, 3, 4)
    world, traits = random_world(rng, 1, hidden, pick(rng, 2, 2, 2, 3), log_uniform(rng, 3, 5))
    world, seen = with_features(rng, world)
    return pose(rng, world, traits | seen, sees_state=0.9, recorded=0.1)


def hidden_type(rng: Rng) -> Problem:
    """Return a small hidden state that lasts, beside a large observed state."""
    n_observed, hidden = log_uniform(rng, 9, pick(rng, 16, 16, 16, 150)), pick(rng, 2, 2, 2, 3)
    world, traits = random_world(
        rng, n_observed, hidden, pick(rng, 2, 2, 2, 3, 3, 6), pick(rng, 3, 3, 4, 4, 8)
    )
    if coin(rng, 0.93):
        world, seen = pick(rng, with_labels, with_features, with_features)(rng, world)
        traits |= seen
    return pose(rng, world, traits, sees_state=0.85, recorded=0.2)


def final_outcome(rng: Rng) -> Problem:
    """Return many observations and treatments, a lasting hidden type, and one final reward."""
    n_observed, actions = log_uniform(rng, 8, 24), pick(rng, 5, 5, 5, 6, 8)
    world, traits = treatment_world(rng, n_observed, pick(rng, 2, 2, 2, 3), actions)
    world, seen = with_labels(rng, world)
    return pose(rng, world, traits | seen, sees_state=0.9, recorded=0.1)


def many_actions(rng: Rng) -> Problem:
    """Return short episodes with up to 200 actions, for people who may have a hidden taste."""
    n_observed, actions = log_uniform(rng, 2, 20), log_uniform(rng, 10, pick(rng, 40, 200))
    hidden = pick(rng, 1, 1, 1, 1, 1, 2, 3)
    horizon = pick(rng, 1, 1, 2, 3) if hidden == 1 else pick(rng, 2, 3, 4)
    return pose(rng, *random_world(rng, n_observed, hidden, actions, horizon), sees_state=0.85)


def rare_rewards(rng: Rng) -> Problem:
    """Return a problem in which few steps pay, and the amounts have a heavy tail."""
    n_observed, actions = log_uniform(rng, 2, 20), pick(rng, 2, 2, 3, 5)
    world, traits = random_world(rng, n_observed, 1, actions, pick(rng, 1, 1, 3, 8))
    return pose(rng, replace(world, pays=np.abs(world.pays), noise=rare_heavy_noise(rng)), traits)


def private_tip(rng: Rng) -> Problem:
    """Return a logger that follows a fresh, unlogged tip, perhaps beside a lasting hidden state."""
    lasting = coin(rng, 0.8)
    n_observed, hidden = (1, pick(rng, 2, 2, 3)) if lasting else (log_uniform(rng, 2, 50), 1)
    world, traits = random_world(
        rng, n_observed, hidden, pick(rng, 2, 2, 3), log_uniform(rng, 4, 10)
    )
    if lasting:
        world, seen = with_labels(rng, world)
        traits |= seen
    world = with_tip(rng, world)
    return pose(rng, world, traits, recorded=0.95)


_BENDS: dict[str, Callable[[FloatArray], FloatArray]] = {
    "hinge": lambda z: 2 * np.maximum(z, 0),
    "square": lambda z: z**2,
    "wave": lambda z: 1.5 * np.sin(2 * z),
    "threshold": lambda z: 2.0 * (z > 1),
    "exponential": lambda z: np.exp(0.7 * z),
    "product": lambda z: z * np.roll(z, 1, axis=1) + np.abs(z),
}


def nonlinear_outcomes(rng: Rng) -> Problem:
    """Return one step with features, whose outcome bends along the logger's own directions."""
    shown, actions, private = log_uniform(rng, 2, 12), pick(rng, 2, 2, 2, 3, 5), coin(rng, 0.08)
    bend, spread = pick(rng, *_BENDS), pick(rng, "normal", "normal", "uniform")

    def directions(features: int) -> FloatArray:
        """Return a unit vector for each action, along at most three of the first features."""
        used = min(features, 3)
        slopes = np.zeros((shown + private, actions))
        slopes[:used] = rng.normal(size=(used, actions))
        return np.asarray(slopes / np.linalg.norm(slopes, axis=0))

    logger_slopes = directions(shown)
    logger_slopes[shown:] = np.linspace(-0.7, 0.7, actions)
    # An action does something else for those who seldom get it.
    outcome_slopes = 0.5 * directions(shown) - logger_slopes
    target_slopes = directions(shown)
    offsets = pick(rng, 0.0, 1.0, 5.0, 5.0) * rng.normal(size=actions)
    population = one_step.Population(
        features=shown + private,
        contexts=special.ndtri if spread == "normal" else lambda cube: 3.5 * (cube - 0.5),
        outcomes=lambda x: _BENDS[bend](x @ outcome_slopes) + 0.5 * x[:, :1],
        logger_scores=lambda x: 0.7 * x @ logger_slopes,
        target_scores=lambda x: x @ target_slopes + offsets,
        noise=rare_heavy_noise(rng) if coin(rng, 0.1) else everyday_noise(rng, exact=0),
        private=private,
    )
    return one_step.pose(rng, population, {"features": shown, "bend": bend, "contexts": spread})


DRAWS: dict[str, Callable[[Rng], Problem]] = {
    "sparse-mdp": sparse_mdp,
    "sparse-pomdp": sparse_pomdp,
    "classic-pomdp": classic_pomdp,
    "noisy-features": noisy_features,
    "hidden-type": hidden_type,
    "final-outcome": final_outcome,
    "many-actions": many_actions,
    "rare-rewards": rare_rewards,
    "private-tip": private_tip,
    "nonlinear-outcomes": nonlinear_outcomes,
}
