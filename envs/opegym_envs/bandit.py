"""Confounded-Bandit-v0: what is an old log worth, if it shows only some of the features?"""

import math
from array import array
from typing import Any

import gymnasium as gym
import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.errors import OpegymError, number, whole_number
from opegym_core.policies.base import Policy
from opegym_core.policies.tables import ConstantPolicy
from opegym_envs.base import NEEDS_RESET, Draws, Outcome, SimulatedEnv
from opegym_envs.rendering import Scene
from opegym_envs.vector import vector_maker

_QUICK_ARMS = 10_000  # Looking an action up is quicker than checking it, but takes memory.
_BLOCK_BYTES = 200_000_000
# No Gaussian draw comes near this, and Gymnasium's checker objects to infinite bounds.
_FEATURE_BOUND = 100.0


class LinearPolicy(Policy):
    """Softmax of linear scores mixed with uniform choice, or their argmax if `exploration` is None.

    `visible` is how many features an onlooker sees while this policy acts, if not all.
    """

    uses_step = False

    def __init__(
        self, scores: FloatArray, exploration: float | None = None, visible: int | None = None
    ) -> None:
        self._scores, self._exploration, self.visible = scores, exploration, visible

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        arms, features = self._scores.shape
        if np.shape(observation)[1:] != (features,):
            raise OpegymError(
                f"This policy acts on all {features} features, but the observations have shape "
                f"{np.shape(observation)[1:]}. A target cannot use what the log hides."
            )
        scores = observation @ self._scores.T
        if self._exploration is None:
            return np.asarray(np.eye(arms)[scores.argmax(axis=1)])
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        odds *= (1 - self._exploration) / odds.sum(axis=1, keepdims=True)
        return np.asarray(odds + self._exploration / arms)


def _gaussians(count: int, rng: np.random.Generator) -> Array:
    """Return normal draws by Box and Muller's transform, which vectorises in single precision."""
    bits = rng.integers(2**64, size=(count + 1) // 2, dtype=np.uint64).view(np.int32)
    pairs = bits.astype(np.float32).reshape(2, -1)
    pairs *= 2.0**-31
    radius, angle = np.sqrt(-2 * np.log(np.abs(pairs[0]) + 2.0**-32)), np.pi * pairs[1]
    np.cos(angle, out=pairs[0])
    np.sin(angle, out=pairs[1])
    pairs *= radius
    return pairs.ravel()[:count]


class ConfoundedBanditEnv(SimulatedEnv):
    """A linear contextual bandit whose `behavior` policy acts on features that its log omits.

    An episode is one step. `instance` seeds the weights, which `reset` never changes.
    `info["regret"]` is the step's regret without noise.
    """

    horizon = 1
    reward_range = None

    def __init__(
        self,
        *,
        features: int = 20,
        observed: int | None = None,
        arms: int = 10,
        noise: float = 2.0,
        instance: int = 0,
        correlation: float = 0.3,
        confounding: float = 3.0,
        exploration: float = 0.2,
        render_mode: str | None = None,
        **unexpected: object,
    ) -> None:
        super().__init__(render_mode, unexpected)
        self.features = whole_number("features", features)
        self.arms = whole_number("arms", arms, 2, limits.LABELS)
        limits.check_table("The weights", self.features * self.arms, "Use fewer features or arms.")
        self.bytes_an_episode += 64 * self.features + 16 * self.arms
        observed = max(1, 3 * features // 4) if observed is None else observed
        self.observed = whole_number("observed", observed, 0, features)
        self.noise = number("noise", noise, 0)
        self._correlation = number("correlation", correlation, 0, 1)
        # The key keeps the weights apart from the contexts of reset(seed=instance).
        seed = np.random.SeedSequence(whole_number("instance", instance, 0), spawn_key=(0xBA4D17,))
        self.weights = np.random.default_rng(seed).standard_normal((arms, features))

        hidden = self.weights * (np.arange(features) >= observed)
        hidden /= np.maximum(np.linalg.norm(hidden, axis=1, keepdims=True), 1e-300)
        signs = (-1.0) ** np.arange(arms)[:, None]
        scores = number("confounding", confounding) * np.sqrt(features) * signs * hidden
        visible = observed if observed < features else None
        self.policies = {
            "uniform": ConstantPolicy(np.full(arms, 1 / arms)),
            "behavior": LinearPolicy(scores, number("exploration", exploration, 0, 1), visible),
            "optimal": LinearPolicy(self.weights),
        }
        self.observation_space = gym.spaces.Box(
            -_FEATURE_BOUND, _FEATURE_BOUND, (features,), np.float64
        )
        self.action_space = gym.spaces.Discrete(arms)
        self._arm_numbers = {arm: arm for arm in range(min(arms, _QUICK_ARMS))}
        self._rounds = Draws()
        self._round: Any = None
        self._context = np.zeros(features)

    def contexts(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return contexts: an intercept, then equally correlated Gaussians, all over √features."""
        draws = _gaussians(count * self.features, rng).reshape(self.features, count)
        shared = draws[0] * math.sqrt(self._correlation / self.features)
        draws *= math.sqrt((1 - self._correlation) / self.features)
        draws += shared
        contexts = draws.astype(np.float64)
        contexts[0] = 1 / math.sqrt(self.features)
        return contexts.T

    def _draw_rounds(self, count: int) -> list[tuple[Any, ...]]:
        count = min(count, max(_BLOCK_BYTES // self.bytes_an_episode, 1))
        contexts = np.ascontiguousarray(self.contexts(count, self.np_random))
        means = contexts @ self.weights.T
        noises = self.noise * self.np_random.standard_normal(count)
        shared = array("d", means.tobytes())  # Indexing it gives a float sooner than NumPy does.
        starts = range(0, means.size, self.arms)
        best = means.max(axis=1).tolist()
        return list(zip(contexts, [shared] * count, starts, best, noises.tolist(), strict=True))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[FloatArray, dict[str, Any]]:
        if seed is not None:
            super().reset(seed=seed)
            self._rounds = Draws()
        rounds = self._rounds
        self._round = rounds.pop() if rounds else rounds.refill(self._draw_rounds)
        self._context = context = self._round[0]
        return context, {}

    def step(self, action: Any) -> tuple[FloatArray, float, bool, bool, dict[str, Any]]:
        if self._round is None:
            raise OpegymError(NEEDS_RESET)
        try:
            arm = self._arm_numbers[action]
        except (KeyError, TypeError):
            arm = self.checked_action(action)
        _, means, start, best, noise = self._round
        self._round = None
        mean = means[start + arm]
        return np.zeros(self.features), mean + noise, True, False, {"regret": best - mean}

    def start_many(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array, dict[str, Array]]:
        contexts = self.contexts(count, rng)
        return contexts, contexts, {}

    def step_many(
        self, state: Array, step: IntArray, action: IntArray, rng: np.random.Generator
    ) -> Outcome:
        means = self.weights @ state.T
        mean = means.take(action * len(action) + np.arange(len(action)))
        reward = mean + self.noise * rng.standard_normal(len(action))
        ended = np.ones(len(action), dtype=bool)
        blank = np.zeros(state.shape, order="F")  # Laid out as the contexts are.
        return Outcome(state, blank, reward, ended, {"regret": means.max(axis=0) - mean})

    def scene(self, state: Any, step: int, observation: Any) -> Scene:
        return Scene(f"Context for {self.arms} arms", bars=tuple(state), visible_bars=self.observed)

    def render(self) -> Any:
        return self.scene(self._context, 0, None).render(self.render_mode)


make_vector = vector_maker(ConfoundedBanditEnv)
