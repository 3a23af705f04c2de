"""The logger's own value, which comparisons rank beside the targets."""

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Situations
from opegym_core.policies.columns import ColumnPolicy
from opegym_evaluators.data import Batch, Dataset, Estimand, logged_returns
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.estimators.weighted import weighted_score
from opegym_evaluators.nuisance.q_functions import regressed_q
from opegym_evaluators.nuisance.td_sums import Scheme
from opegym_evaluators.results import Score


class LoggersMean(Estimator):
    """The mean of Σ γ^t r_t. Under censoring, it is `wdr` for the logged actions."""

    name, options = "mean", ("dropout_model",)
    off_policy, allows_learned_target, allows_for_drop_out = False, True, True
    skips_unfinished = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        if not data.is_censored:
            return Score(*logged_returns(data, nuisances.gamma))
        as_logged, certain = Estimand(data, _AsLogged(), nuisances.estimand.options), _Certain()
        try:
            q_function = regressed_q(as_logged, certain)
        except NotApplicableError:
            q_function = None
        scheme = Scheme(certain, nuisances.censoring, q_function)
        score = weighted_score(as_logged, scheme, normalised=True)
        return Score(score.value, score.influence)


class _AsLogged(ColumnPolicy):
    """Takes each row's own action."""

    def probability_rows(self, situations: Situations) -> FloatArray:
        actions = situations.actions
        index = spaces.to_index(actions, self.draw_actions(situations, None))
        return np.asarray(index[:, None] == np.arange(spaces.size(actions)), dtype=np.float64)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        return np.ones(len(action))

    def draw_actions(self, situations: Situations, rng: np.random.Generator | None) -> Array:
        assert situations.logged is not None
        log, rows = situations.logged
        return np.asarray(log.action[rows])


class _Certain:
    def on_rows(self, batch: Batch) -> FloatArray:
        return np.ones(batch.steps)


LOGGERS_MEAN = LoggersMean()
