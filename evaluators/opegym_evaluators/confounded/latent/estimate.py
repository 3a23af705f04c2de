"""`latent`: the target's exact value in the fitted model, with the fitted logger discarded."""

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray
from opegym_core.errors import OpegymError
from opegym_evaluators import validity
from opegym_evaluators.confounded.latent import adequacy
from opegym_evaluators.confounded.latent.fit import LatentFit
from opegym_evaluators.confounded.latent.parameters import GAUSSIAN, Tables, normalised
from opegym_evaluators.estimate import Notice
from opegym_evaluators.question import Answer, Question

_NUDGE = 1e-6
_EQUAL_LIKELIHOOD = 2.0
_FEWEST_VISITS, _MOST_THIN_MASS = 20, 0.05
_LONGEST_RUN = 5000


def fit_for(question: Question) -> LatentFit:
    options, evidence = question.options, question.evidence
    if options.fit is None:
        key = ("latent", options.hidden_states, options.seed)
        return evidence.once(key, lambda: LatentFit(evidence, options.hidden_states, options.seed))
    if not isinstance(options.fit, LatentFit) or options.fit.log is not question.log:
        raise OpegymError("fit must be the result of fit_latent on this same Log object.")
    return options.fit


def estimate_latent(question: Question) -> Answer:
    """The variance is gᵀ(Σ sᵢsᵢᵀ + Λ)⁻¹g, with sᵢ an episode's score and g the value's gradient."""
    fit = fit_for(question)
    posterior, candidates = fit.posterior, fit.candidates
    values, occupancy = _values(question, fit, candidates.tables)
    gradient = (_values(question, fit, _nudged(fit))[0] - values[0]) / _NUDGE
    direction = np.linalg.solve(posterior.information, gradient)
    influence = np.concatenate(
        [posterior.scores(block) @ direction for block in posterior.blocks()]
    )
    answer = Answer(float(values[0]), influence, float(posterior.prior @ direction**2))
    answer.diagnostics |= {
        "hidden_states": fit.hidden_states,
        "logger_reads": fit.family.logger_reads,
        "fit_p": fit.fit_p,
    }
    answer.assumptions += [
        f"{fit.hidden_states} hidden states explain the observations, the rewards and the logger's actions.",
        validity.NO_OTHER_CONFOUNDER,
        validity.SAME_EVERY_STEP,
    ]
    if fit.fit_p < adequacy.LEVEL:
        answer.warnings.append(
            Notice(
                "poor-fit",
                f"The fitted model misses how outcomes depend on {fit.worst_fitted} (p = {fit.fit_p:.2g}). "
                "Try other hidden_states=, or use 'bounds'.",
            )
        )
    rivals = values[candidates.likelihood > candidates.likelihood[0] - _EQUAL_LIKELIHOOD]
    if np.abs(rivals - values[0]).max() > 2.5 * np.sqrt(gradient @ direction):
        answer.warnings.append(
            Notice(
                "ambiguous-fit",
                f"Models that fit equally well give values from {rivals.min():.4g} to {rivals.max():.4g}. "
                "Collect more episodes, or log a better reading of the state.",
            )
        )
    symbols = fit.family.symbols
    if symbols.gaussian and fit.hidden_states > max(2 * symbols.observations, 4):
        answer.warnings.append(
            Notice(
                "ambiguous-fit",
                f"{fit.hidden_states} states for {symbols.observations} observations rest on rewards being "
                "Gaussian, and may only mimic another shape. Log a better reading, or use 'bounds'.",
            )
        )
    thin = float(occupancy[posterior.visits < _FEWEST_VISITS].sum())
    answer.diagnostics["unvisited_mass"] = thin
    if thin > _MOST_THIN_MASS:
        answer.warnings.append(
            Notice(
                "unvisited-cells",
                f"The target would take {thin:.2g} steps an episode with actions that the logger hardly "
                "ever took in that hidden state. Let the logger explore more.",
            )
        )
    return answer


def _nudged(fit: LatentFit) -> Tables:
    """Return one candidate for each parameter, moved a little on the scale of its score."""
    shapes, count = fit.family.shapes, len(fit.posterior.prior)
    nudges = np.split(
        _NUDGE * np.eye(count),
        np.cumsum([np.prod(shape) for shape in shapes.values()])[:-1],
        axis=1,
    )
    tables = {}
    for (name, shape), flat in zip(shapes.items(), nudges, strict=True):
        table, nudge = fit.posterior.tables[name], flat.reshape(count, *shape)
        moved = table + nudge if name == "mean" else table * np.exp(nudge)
        tables[name] = moved if name in GAUSSIAN else normalised(moved)
    return tables


def _values(question: Question, fit: LatentFit, tables: Tables) -> tuple[FloatArray, FloatArray]:
    """Return the target's value in each candidate, and its visits to (state, action) in the first."""
    rewards, moves = fit.mean_rewards(tables), tables["moves"]
    if "ending" in tables:
        moves = moves * tables["ending"][..., :1]
    mass = tables["start"][:, None]
    values, occupancy = np.zeros(len(mass)), np.zeros(rewards.shape[1:])
    for step in range(
        question.evidence.horizon or (_LONGEST_RUN if "ending" in tables else question.steps)
    ):
        table = question.target.tables.at(step)
        entries = table.next_memories * (
            table.probabilities.size + len(table.probabilities) * rewards.size
        )
        limits.check_table("The target's memory", entries, "Use a weighted method.")
        choice = table.joint()
        acted = np.einsum("bms,bsmaf->bfsa", mass, np.tensordot(tables["reading"], choice, (2, 1)))
        values += np.einsum("bfsa,bsa->b", acted, rewards)
        occupancy += acted[0].sum(axis=0)
        mass = question.gamma * np.einsum("bfsa,bsan->bfn", acted, moves)
        if mass.sum(axis=(1, 2)).max() < 1e-15:
            break
    return values, occupancy
