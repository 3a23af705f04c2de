"""A log as transitions to learn from."""

import numpy as np

from opegym_core.arrays import Array
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.simulator.coding import Coding, as_matrix
from opegym_evaluators.nuisance.simulator.forecasts import MEMBERS
from opegym_evaluators.nuisance.simulator.refusals import require_learnable


class Transitions:
    """Each row's observation, action, reward and what came next, with the codings of the columns."""

    def __init__(self, data: Batch, seed: int) -> None:
        log = data.log
        require_learnable(data)
        self.horizon, self.longest = data.horizon, data.summary.longest
        self.observation, self.action = as_matrix(log.observation), as_matrix(log.action)
        self.reward, self.step, self.episode = log.reward, log.step, log.episode
        self.following = as_matrix(log.next_observation)
        self.following_known = np.ones(log.steps, dtype=bool)
        self.following_known[log.last_rows] = log.final_known
        #: Whether the episode ended here, for any reason but the horizon.
        self.ends = np.zeros(log.steps, dtype=bool)
        self.ends[log.last_rows] = log.finished
        self.at_horizon = log.step + 1 == self.horizon
        self.ends &= ~self.at_horizon
        self.fold = data.clusters.folds(MEMBERS, seed)[log.episode]

        self.seen = np.vstack([self.observation, self.following[self.following_known]])
        self.observations = Coding(log.info.observation_space, self.seen, find_labels=True)
        self.actions = Coding(log.info.action_space, self.action, find_labels=False)

    def __len__(self) -> int:
        return len(self.reward)

    def held_out(self) -> list[Array]:
        """Return the rows that each member did not learn from."""
        return [np.flatnonzero(self.fold == member) for member in range(MEMBERS)]
