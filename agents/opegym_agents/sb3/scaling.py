"""Signs that a model was trained under `VecNormalize`, of which its file keeps no record.

The file does keep two observations. With `VecNormalize` they are the last one, scaled and raw.
Without it, an off-policy model keeps the last two, and an on-policy model only the last.
"""

from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import obs_as_tensor

from opegym_core.arrays import Array, FloatArray, ratio
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.policies.base import Doubt
from opegym_envs.describe import core_space

MISSING_STATISTICS = Doubt(
    "missing-normalization",
    "This model seems to have been trained under VecNormalize, but it is given raw observations. "
    "Pass the statistics with from_sb3(model, normalize=...), or normalize=False if its "
    "observations were never scaled.",
)
# In deviations of the log's own steps. A scaled observation is typically tens of them away.
_IMPLAUSIBLE = 5.0
_MOST_NUMBERS = 2_000_000


def may_have_been_scaled(model: Any) -> bool:
    """Return whether nothing rules `VecNormalize` out for a model that has no statistics."""
    if model._last_original_obs is None or not _boxes(model):
        return False
    trained_on_its_env = model.get_env() is not None and model._last_obs is not None
    return isinstance(model, OnPolicyAlgorithm) or not trained_on_its_env


def shows_scaling(model: Any) -> bool:
    """Return whether the model alone shows it."""
    if isinstance(model, OnPolicyAlgorithm):
        return True
    if model._last_obs is None:
        return False
    for key, box in _boxes(model).items():
        seen, raw = (
            _component(batch, key) for batch in (model._last_obs, model._last_original_obs)
        )
        if (seen.shape, seen.dtype) != (raw.shape, raw.dtype):
            return True
        if _within(raw, box) and not _within(seen, box):
            return True
    return False


def log_shows_scaling(model: Any, log: Log) -> bool:
    """Return whether the model's last observation is like neither a logged step nor a start."""
    space, own = log.info.observation_space, core_space(model.observation_space)
    if model._last_obs is None or not log.steps:
        return False

    def as_numbers(rows: Array) -> FloatArray:
        return spaces.to_numbers(space, rows[: max(_MOST_NUMBERS // space.width, 2)])

    seen, earlier = (
        spaces.to_numbers(own, own.encode(batch))
        for batch in (model._last_obs, model._last_original_obs)
    )
    starts, logged = as_numbers(log.observation[log.first_rows]), as_numbers(log.observation)
    same_episode = log.step[1 : len(logged)] > 0
    moves = np.diff(logged, axis=0)[same_episode]
    z_score = np.minimum(_z_score(seen, starts), _z_score(seen - earlier, moves))
    unscaled = (seen == earlier).all()  # As when only rewards were normalised.
    return bool(not unscaled and np.median(z_score) > _IMPLAUSIBLE)


def _z_score(values: FloatArray, usual: FloatArray) -> FloatArray:
    """Return each row's root mean square z-score, or infinity if nothing says what is usual."""
    if not len(usual):
        return np.full(len(values), np.inf)
    mean, deviation = usual.mean(axis=0), usual.std(axis=0)
    of_constants = 2 * _IMPLAUSIBLE * ~np.isclose(values, mean)
    scores = np.where(np.ptp(usual, axis=0) > 0, ratio(values - mean, deviation), of_constants)
    return np.asarray(np.sqrt((scores**2).mean(axis=1)))


def _boxes(model: Any) -> dict[str | None, gym_spaces.Box]:
    """Return the parts of the observation that can be scaled. An only part has the key None."""
    space = model.observation_space
    parts: Any = space.spaces if isinstance(space, gym_spaces.Dict) else {None: space}
    boxes = {key: part for key, part in parts.items() if isinstance(part, gym_spaces.Box)}
    # `VecNormalize` declares a scaled image as floats, so one that is still an image was not scaled.
    return {key: box for key, box in boxes.items() if not is_image_space(box)}


def _component(batch: Any, key: str | None) -> Array:
    return np.asarray(batch if key is None else batch[key])


def _within(batch: Array, box: gym_spaces.Box) -> bool:
    return batch.shape[1:] == box.shape and bool(((box.low <= batch) & (batch <= box.high)).all())


def extractor_input(extractor: BaseFeaturesExtractor, observation: Any, device: Any) -> Any:
    """Return observations as a policy gives them to its extractor: scaled, with channels first."""
    space: Any = extractor._observation_space
    if isinstance(observation, dict):
        observation = {key: maybe_transpose(x, space[key]) for key, x in observation.items()}
    else:
        observation = maybe_transpose(observation, space)
    return preprocess_obs(obs_as_tensor(observation, device), space)
