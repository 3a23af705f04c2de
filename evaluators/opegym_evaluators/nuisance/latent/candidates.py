"""Fitting one structure from several starts, and the evidence for it."""

from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import mid_ranks
from opegym_evaluators.nuisance.latent.ascent import Effort
from opegym_evaluators.nuisance.latent.counts import evidence, sums
from opegym_evaluators.nuisance.latent.family import STARTS, Factor, Family, Structure
from opegym_evaluators.nuisance.latent.readings import by_first_row
from opegym_evaluators.nuisance.latent.steps import ALWAYS_GIVEN, UNSEEN, Steps

_SEARCH_ROWS = 30_000
_ROUGH, _BRIEF = Effort(10, 0.5, heat=2), Effort(4, 0.5, heat=1)
#: On a flat ridge, gains are tiny until the ascent has learned its curvature.
_FINE = Effort(15, 1e-5)
#: In log-evidence. To take a habit for a state costs some precision, but the reverse leaves a bias.
_AGAINST_HABITS = 25
_WITHIN_REACH = 10  # In log-evidence.
_TOLERATED_EXCESS = 1.03
#: In standard errors, for the largest of all states and actions.
MOST_EXCESS = 3.5
#: What else each outcome may depend on.
_EXTRAS = {
    "observed": ("previous reward",),
    "emission": ("previous action", "observed"),
    "choice": ("observed", "emission", "previous action", "period", "step", "previous emission"),
    "reward": ("last",),
}
_CLUES = ("emission", "action", "reward", "previous emission", "previous action", "episode")


@dataclass(frozen=True, eq=False)
class Candidate:
    """The fits of one structure from each start, best first."""

    family: Family
    parameters: FloatArray
    #: Less a forfeit for contradicting the propensities.
    likelihood: FloatArray
    #: The log-evidence of a logger that the likelihood leaves out.
    logger_evidence: float
    #: For the best start: the evidence's penalty, the parameters in use, and `_excess`.
    penalty: float
    used: int
    excess: float

    @property
    def structure(self) -> Structure:
        return self.family.structure

    @property
    def evidence(self) -> float:
        """The log-probability of the log under this structure, which is about −BIC / 2."""
        prior = -_AGAINST_HABITS * ("previous action" in self.structure.factor("choice").extra)
        return float(self.likelihood[0]) - self.penalty + self.logger_evidence + prior

    @property
    def name(self) -> str:
        structure = self.structure
        reads = structure.logger_sees_state and "emission" in structure.factor("choice").extra
        return (
            f"{structure.states} states"
            + ", observed state" * self.family.steps.varies("observed")
            + ", logger reads" * reads
            + ", logger sees no state" * (not structure.logger_sees_state)
            + ", rewards tied to moves" * structure.tied
        )


class Fitter:
    """Rough fits use some of the episodes. Beliefs are about their rows, by (row, state, start)."""

    def __init__(self, steps: Steps, rng: np.random.Generator) -> None:
        self._steps, self._rng, log = steps, rng, steps.log
        count = 1 + _SEARCH_ROWS * len(log) // log.steps
        self._episodes = np.sort(rng.permutation(len(log))[:count])
        self._rows = log.rows_of(self._episodes)
        # Beside many observed states, tables by hidden state are sparse, and must earn their keep.
        hidden = {"emission", "reward", "ending"}
        if steps.varies("observed"):
            hidden = {"emission"} if steps.varies("emission") else {"reward", "ending"}
        outcomes = filter(steps.varies, ALWAYS_GIVEN)
        self.plainest = Structure(1, tuple(Factor(name, name in hidden) for name in outcomes))
        certain = np.ones((log.steps, 1, 1))
        blind = self._revised(self.plainest, certain[self._rows, 0])
        self._logger_evidence = self._evidence(
            blind.factor("choice"), np.arange(log.steps), certain[:, 0]
        )
        self.one_state = self.fit(blind, certain[self._rows], Effort(1, 0))

    def fit(self, structure: Structure, beliefs: FloatArray, effort: Effort = _ROUGH) -> Candidate:
        """Return a rough fit from each of the starting beliefs."""
        family = Family(self._steps, structure)
        parameters = family.from_beliefs(self._rows, beliefs)
        if len(self._episodes) < len(self._steps.log):
            parameters = self._fitted(family, parameters, effort, self._episodes).parameters
            effort = _BRIEF
        return self._fitted(family, parameters, effort)

    def refit(self, structure: Structure, rival: Candidate) -> Candidate:
        """Return a like structure's fit from the rival's starts, or from its best alone if that loses."""
        probe = self.fit(structure, self.beliefs(rival, 1))
        if probe.evidence < rival.evidence - _WITHIN_REACH:
            return probe
        return self.fit(structure, self.beliefs(rival))

    def finished(self, candidate: Candidate) -> Candidate:
        """Return a candidate fitted closely."""
        return self._fitted(candidate.family, candidate.parameters, _FINE)

    def _fitted(
        self, family: Family, start: FloatArray, effort: Effort, episodes: IntArray | None = None
    ) -> Candidate:
        def forfeit(counts: FloatArray) -> FloatArray:
            return np.asarray(np.maximum(_excess(family, counts) ** 2 - MOST_EXCESS**2, 0))

        sweeps = family.sweeps(episodes)
        parameters, likelihood, counts = family.fitted(start, sweeps, effort, forfeit=forfeit)
        excess, likelihood = _excess(family, counts), likelihood - forfeit(counts)
        order = np.argsort(-likelihood)
        left_out = 0.0 if family.structure.logger_sees_state else self._logger_evidence
        judged = (*family.complexity(counts[:, order[0]]), float(excess[order[0]]))
        return Candidate(family, parameters[:, order], likelihood[order], left_out, *judged)

    def beliefs(self, candidate: Candidate, starts: int = STARTS) -> FloatArray:
        """Return the smoothed beliefs of the candidate's best few starts."""
        sweeps = candidate.family.sweeps(self._episodes)
        return np.asarray(candidate.family.beliefs(candidate.parameters[:, :starts], sweeps)[1])

    def best_belief(self, candidate: Candidate) -> FloatArray:
        """Return the smoothed beliefs of the candidate's best start, by (row, state)."""
        return self.beliefs(candidate, 1)[..., 0]

    def polished(self, candidate: Candidate) -> Candidate:
        """Return the fit after structural EM (Friedman, 1998): refits while its beliefs favour one."""
        for _ in range(2):
            structure = self._revised(candidate.structure, self.best_belief(candidate))
            if structure == candidate.structure:
                break
            refit = self.refit(structure, candidate)
            if refit.evidence < candidate.evidence:
                break
            candidate = refit
        return candidate

    def _revised(self, structure: Structure, belief: FloatArray) -> Structure:
        """Return the structure after changing one dependence at a time, while that adds evidence."""
        for factor in structure.factors:
            if factor.outcome == "choice" and not factor.hidden and structure.states > 1:
                continue
            scores: dict[Factor, float] = {}
            while untried := [f for f in (factor, *self._variants(factor)) if f not in scores]:
                scores |= {f: self._evidence(f, self._rows, belief) for f in untried}
                factor = max(scores, key=scores.__getitem__)
            structure = structure.with_factor(factor)
        # Endings are modelled given the reward. If the state moves one, it must be free to move both.
        if structure.factor("reward").hidden:
            structure = structure.with_factor(structure.factor("ending")._replace(hidden=True))
        return structure

    def _variants(self, factor: Factor) -> list[Factor]:
        extras = filter(self._steps.varies, _EXTRAS.get(factor.outcome, ()))
        variants = [factor._replace(extra=factor.extra ^ {name}) for name in extras]
        if self._steps.varies("observed") and factor.outcome not in ("emission", "choice"):
            variants.append(factor._replace(hidden=not factor.hidden))
        return variants

    def _evidence(self, factor: Factor, rows: IntArray, belief: FloatArray) -> float:
        """Return the log-evidence of one factor's table, given beliefs about the hidden state."""
        entries = self._steps.entries(factor.outcome, factor.given)
        weighted = belief * self._steps.weights[self._steps.log.episode[rows], None]
        counts = sums(entries.of_row[rows] - UNSEEN, weighted, len(entries.context) + 1)[1:]
        counts = counts if factor.hidden else counts.sum(axis=1, keepdims=True)
        width = counts.shape[1]
        group = entries.context[:, None] * width + np.arange(width)
        return evidence(counts.ravel(), group.ravel(), entries.outcomes.repeat(width))

    def splits(self, candidate: Candidate) -> FloatArray:
        """Return starting beliefs with one more state than the candidate has.

        The first follows the order of the emissions, and the second is random. Each other one keeps
        the candidate's beliefs, and splits one of its states in two.
        """
        belief, k = self.best_belief(candidate), candidate.structure.states
        starts = np.zeros((len(self._rows), k + 1, STARTS))
        rank = mid_ranks(self._steps.columns["emission"][self._rows], np.zeros_like(self._rows))
        in_order = np.eye(k + 1)[(rank * (k + 1)).astype(np.int64)]
        starts[..., 0] = 0.7 * in_order + 0.3 * self._random_beliefs(k + 1)
        starts[..., 1] = self._random_beliefs(k + 1)
        for start, state in enumerate(np.resize(self._rng.permutation(k), STARTS - 2).tolist(), 2):
            starts[:, :k, start] = belief
            starts[:, [state, k], start] = belief[:, [state]] * self._random_beliefs(2)
        return starts

    def _random_beliefs(self, states: int) -> FloatArray:
        """Return random beliefs that follow a few of the clues."""
        steps, rng, logits = self._steps, self._rng, np.zeros((len(self._rows), states))
        for name in rng.choice(_CLUES, 3, replace=False):
            column = steps.log.episode if name == "episode" else steps.columns[name]
            clue = by_first_row(column[self._rows])
            if name == "action" and steps.log.propensity is not None and steps.has_propensities:
                # Each state gets a favourite action, with which a row's propensity may agree.
                likely = steps.log.propensity[self._rows, None] > 1 / steps.actions
                commonest = np.argsort(-np.bincount(clue), kind="stable")[: states + 1]
                favourites = np.resize(rng.permutation(commonest), states)
                logits += 3 * ((clue[:, None] == favourites) == likely)
            else:
                logits += rng.normal(size=(clue.max() + 1, states))[clue]
        odds = np.exp(logits)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _excess(family: Family, counts: FloatArray) -> FloatArray:
    """Return, by model, how many standard errors the worst (state, action) is too frequent.

    In any state that comes before the action, 1{action} / propensity averages at most 1. A state that
    breaks this partly describes the action itself, such as "the logger followed its tip". It may fit
    the log as well as the true one, and still be wrong about every other policy.
    """
    steps, factor = family.steps, family.structure.factor("choice")
    if not factor.hidden or steps.log.propensity is None or not steps.has_propensities:
        return np.zeros(counts.shape[1])
    entries, inverse = steps.entries("choice", factor.given), 1 / steps.log.propensity
    taken = family.table_of("choice", counts).reshape(len(entries.example), -1)
    weights = steps.row_weights

    def by_action(values: FloatArray) -> FloatArray:
        mean = totals(entries.of_row, weights * values, 0) / totals(entries.of_row, weights, 0)
        return sums(steps.columns["action"][entries.example], taken * mean[:, None])

    surplus = by_action(inverse) - _TOLERATED_EXCESS * taken.sum(axis=0)
    z = ratio(surplus, np.sqrt(by_action(inverse * (inverse - 1)) + 1))
    return np.asarray(z.reshape(-1, counts.shape[1]).max(axis=0, initial=0))
