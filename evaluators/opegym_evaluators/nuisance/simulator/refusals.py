"""The logs and targets that the simulator cannot serve. Each is refused before any training."""

import importlib.util
import math

import numpy as np

from opegym_core import limits
from opegym_core.data.spaces import Box, Product, Space
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_core.policies.columns import ColumnPolicy
from opegym_evaluators.data import Batch, Estimand, cached
from opegym_evaluators.nuisance.simulator.training import MEMBERS
from opegym_evaluators.nuisance.simulator.transitions import (
    MOST_MASKS,
    arrived,
    as_matrix,
    distinct_masks,
    endings,
    finite_columns,
)

_NEGLIGIBLE_DISCOUNT = 1e-4


def require_simulator(estimand: Estimand) -> None:
    """Raise unless the simulator can value this target on this log."""
    require_learnable(estimand.data)
    policy = estimand.target.policy
    if estimand.options.interval == "bootstrap":
        raise NotApplicableError(
            "The simulator has no bootstrap, which would train it hundreds of times. Leave out interval=."
        )
    if isinstance(policy, ColumnPolicy):
        raise NotApplicableError(
            "The simulator must ask the target about observations that the log lacks, and a "
            "target given as columns cannot answer. Give it as a function or a model."
        )
    if isinstance(policy, Policy) and policy.obeys_masks and not distinct_masks(estimand.data):
        raise NotApplicableError(
            "This target needs to know which actions are allowed. To learn that, the simulator "
            f"needs a log with action masks, of which at most {MOST_MASKS} differ."
        )
    if (steps := steps_to_run(estimand)) > limits.SIMULATED_STEPS:
        what = "steps in a simulated episode"
        raise limits.too_many(what, steps, limits.SIMULATED_STEPS, "Use a smaller gamma.")


def steps_to_run(estimand: Estimand) -> int:
    """Return how many steps matter to the value."""
    if estimand.gamma == 1:
        return estimand.returns.steps
    fades = math.log(_NEGLIGIBLE_DISCOUNT) / math.log(max(estimand.gamma, 1e-9))
    return min(estimand.returns.steps, math.ceil(fades))


@cached
def require_learnable(data: Batch) -> None:
    """Raise unless networks can learn from this log."""
    log = data.log
    if _has_images(log.info.observation_space):
        raise NotApplicableError(
            "The simulator does not learn from images. Record the state, or an encoding of the "
            "images, as the observation."
        )
    features = _feature_count(data)
    if features > limits.SIMULATOR_FEATURES:
        what = "numbers and labels for the simulator to read in an observation and action"
        raise limits.too_many(what, features, limits.SIMULATOR_FEATURES, "Drop some features.")
    limits.check_table("The simulator's inputs", features * log.steps, "Use fewer episodes.")
    used = (log.observation, log.action, log.final_observation[log.final_known])
    if not all(np.isfinite(values).all() for values in used):
        raise NotApplicableError(
            "The simulator cannot learn from observations with missing values. Fill them in."
        )
    if data.clusters.count < MEMBERS:
        kind = "episodes" if log.unit is None else "units"
        raise NotApplicableError(
            f"The simulator needs at least {MEMBERS} {kind}, since each of its networks holds "
            f"some out; the log has {data.clusters.count}."
        )
    ends, at_horizon = endings(data), log.step + 1 == data.horizon
    kinds = {
        "at an ending": ends,
        "at the horizon": at_horizon,
        "before an episode's last step": ~ends & ~at_horizon,
    }
    for where, rows in kinds.items():
        if rows.any() and not arrived(log)[rows].any():
            raise NotApplicableError(
                f"Every reward {where} is pending, so the simulator has none to learn those from."
            )
    if importlib.util.find_spec("torch") is None:
        raise NotApplicableError(
            "The simulator needs PyTorch: install opegym with its 'neural' extra."
        )


def _feature_count(data: Batch) -> int:
    """Return the count of numbers, and of the values that each label takes."""
    log, count = data.log, 0
    pairs = ((log.info.observation_space, log.observation), (log.info.action_space, log.action))
    for space, rows in pairs:
        labels = as_matrix(rows.reshape(len(rows), -1)[:, finite_columns(space)]).T
        count += space.width - len(labels) + sum(len(np.unique(column)) for column in labels)
    return count


def _has_images(space: Space) -> bool:
    if isinstance(space, Product):
        return any(map(_has_images, space.parts))
    return isinstance(space, Box) and len(space.shape) >= (2 if space.dtype == "uint8" else 3)
