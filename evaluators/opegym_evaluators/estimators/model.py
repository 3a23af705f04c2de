"""`model` and `adaptive`: the target's exact value in the counted model."""

from dataclasses import replace
from functools import partial

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.inference.disagreement import widest_gaps
from opegym_evaluators.inference.drift import drift_bias_bound
from opegym_evaluators.inference.paired_cells import CellPair
from opegym_evaluators.nuisance.pooling import homogeneity_p
from opegym_evaluators.nuisance.rollout import first_order_errors, roll_out
from opegym_evaluators.premises.assumptions import (
    constant_dynamics,
    fixed_logger,
    no_confounding,
    observed_state,
    true_propensities,
)
from opegym_evaluators.premises.overlap import possible_actions
from opegym_evaluators.premises.visits import visited_cells, visited_weighted_cells
from opegym_evaluators.results import ESTIMATOR, BiasBound, Pairing, Score


def estimate_model(estimand: Estimand, weighted: bool = False) -> Score:
    """Return Σ_t γ^t Σ_{s,a} d_t(s, a) r̂(s, a), where d_t is the target's occupancy under P̂.

    P̂ and r̂ are the counted transitions and mean rewards: by step, as in Yin and Wang (2020), or
    pooled over the steps.
    """
    data, rollout = estimand.data, roll_out(estimand, weighted)
    errors = first_order_errors(estimand, rollout)
    diagnostics = {"unvisited_mass": rollout.unvisited_mass}
    if data.discrete and data.summary.longest > 1:
        diagnostics |= {"pooled": rollout.model.pooled, "homogeneity_p": homogeneity_p(data)}
    unseen_variance = float(errors.unseen_variance.sum())
    return Score(rollout.value, errors.influence, unseen_variance, diagnostics=diagnostics)


def estimate_weighted_model(estimand: Estimand) -> Score:
    """Return `model`'s value when each row counts for 1 / μ(a_t), its inverse propensity.

    Within a cell, that undoes whatever else the logger saw at that step, so the model is right
    even with a confounder that has no memory (Kallus and Zhou, 2020).
    """
    if estimand.data.summary.known_propensities < estimand.data.steps:
        raise NotApplicableError("'weighted-model' needs a propensity on every step. Use 'model'.")
    return estimate_model(estimand, weighted=True)


def estimate_adaptive(estimand: Estimand) -> Score:
    """Return `model`'s value, with room of Σ_c exposure_c · standard error_c on each side.

    A cell's exposure grows with how unevenly its visits fall through the log. The estimator is that
    of Madhow, Qiao, Yin and Wang, and the room is our own heuristic: see docs/adaptive.md.
    """
    score, bias_bound = (
        estimate_model(estimand),
        drift_bias_bound(estimand, roll_out(estimand, False)),
    )
    heuristic = "A learner biases each cell by about a standard error. This is no guarantee; 'certified' is."
    diagnostics = {**score.diagnostics, "drift_allowance": max(bias_bound)}
    return replace(score, bias_bound=bias_bound, assumes=(heuristic,), diagnostics=diagnostics)


def pair_by_cell(
    a: Estimand, b: Estimand, apart: Pairing, *, weighted: bool = False, drifts: bool = False
) -> Pairing:
    """Both targets run in one model, so each cell's error counts only where they use it unequally."""
    if a.target.policy.has_memory or b.target.policy.has_memory:
        return apart  # Their values are by memory states that do not correspond.
    pair = CellPair(a, b, roll_out(a, weighted), roll_out(b, weighted))
    bias_bounds = dict(apart.bias_bounds)
    if drifts:
        bias_bounds[ESTIMATOR] = pair.drift_bias_bound()
    unvisited = bias_bounds["unvisited-cells"]
    if any(unvisited) and (gaps := widest_gaps(a, b)) is not None:
        below, above = pair.unvisited_saving(gaps)
        bias_bounds["unvisited-cells"] = BiasBound(unvisited.below - below, unvisited.above - above)
    return Pairing(float(pair.unseen_variance().sum()), bias_bounds)


_MARKOV = (no_confounding, observed_state, constant_dynamics, visited_cells)
_OPTIONS = ("pool", "unvisited")
MODEL = Method(
    "model",
    estimate_model,
    (*_MARKOV, fixed_logger),
    _OPTIONS,
    on_shards=True,
    honours=("unit", "weight"),
    pair=pair_by_cell,
    needs="Discrete observations that are the whole state",
)
WEIGHTED_MODEL = Method(
    "weighted-model",
    estimate_weighted_model,
    (
        true_propensities,
        observed_state,
        constant_dynamics,
        visited_weighted_cells,
        possible_actions,
    ),
    _OPTIONS,
    on_shards=True,
    honours=("unit", "weight"),
    pair=partial(pair_by_cell, weighted=True),
    needs="What `model` needs, and recorded propensities",
    under_confounding="If what it saw has no memory",
)
ADAPTIVE = Method(
    "adaptive",
    estimate_adaptive,
    _MARKOV,
    _OPTIONS,
    on_shards=True,
    allows_learned_target=True,
    pair=partial(pair_by_cell, drifts=True),
    needs="What `model` needs, but the logger may have learned as it went",
)
