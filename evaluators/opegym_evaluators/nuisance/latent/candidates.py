"""Fitting one structure from several starts, and the evidence for it."""

from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.nuisance.latent import calibration
from opegym_evaluators.nuisance.latent.climbing import Effort, climb
from opegym_evaluators.nuisance.latent.dependence import factor_evidence, plainest, revised
from opegym_evaluators.nuisance.latent.family import Family, Structure, spans
from opegym_evaluators.nuisance.latent.steps import Steps
from opegym_evaluators.nuisance.latent.sweep import LANES

_SEARCH_ROWS = 30_000
_ROUGH, _BRIEF, _FINE = Effort(15, 0.5), Effort(6, 0.5), Effort(50, 0.01)
#: In log-evidence. To take a habit for a state costs some precision, but the reverse leaves a bias.
_AGAINST_HABITS = 25


@dataclass(frozen=True, eq=False)
class Candidate:
    """The fits of one structure from each start, best first."""

    family: Family
    parameters: FloatArray
    #: Less a forfeit for contradicting the propensities.
    likelihood: FloatArray
    #: The log-evidence of a logger that the likelihood leaves out.
    logger_evidence: float
    #: For the best start: the evidence's penalty, the parameters in use, and `calibration.excess`.
    penalty: float
    used: int
    excess: float

    @property
    def structure(self) -> Structure:
        return self.family.structure

    @property
    def best(self) -> FloatArray:
        return self.parameters[:, 0]

    @property
    def evidence(self) -> float:
        """The log-probability of the log under this structure, which is about −BIC / 2."""
        has_habits = "previous action" in self.structure.factor("choice").extra
        prior = -_AGAINST_HABITS * has_habits
        return float(self.likelihood[0]) - self.penalty + self.logger_evidence + prior

    @property
    def name(self) -> str:
        structure = self.structure
        reads = structure.logger_sees_state and "reading" in structure.factor("choice").extra
        return (
            f"{structure.states} states"
            + ", observed place" * self.family.steps.varies("place")
            + ", logger reads" * reads
            + ", logger sees no state" * (not structure.logger_sees_state)
            + ", rewards tied to moves" * structure.tied
        )


class Fitter:
    """Rough fits use some of the episodes. Beliefs are about their `rows`, by (row, state, lane)."""

    def __init__(self, steps: Steps, rng: np.random.Generator) -> None:
        self._steps, log = steps, steps.log
        count = 1 + _SEARCH_ROWS * len(log) // log.steps
        self._episodes = np.sort(rng.permutation(len(log))[:count])
        self.rows = log.rows_of(self._episodes)
        self._latest: tuple[Candidate, FloatArray] | None = None
        certain = np.ones((len(self.rows), 1, LANES))
        blind = revised(steps, plainest(steps), self.rows, certain[..., 0])
        self._logger_evidence = factor_evidence(
            steps, blind.factor("choice"), np.arange(log.steps), np.ones((log.steps, 1))
        )
        self.one_state = self.fit(blind, certain, Effort(1, 0))

    def fit(self, structure: Structure, beliefs: FloatArray, effort: Effort = _ROUGH) -> Candidate:
        family = Family(self._steps, structure)
        found = self._climbed(family, family.from_beliefs(self.rows, beliefs), effort, whole=False)
        if len(self._episodes) == len(self._steps.log):
            return found
        return self._climbed(family, found.parameters, _BRIEF, whole=True)

    def _climbed(
        self, family: Family, parameters: FloatArray, effort: Effort, *, whole: bool
    ) -> Candidate:
        episodes = np.arange(len(self._steps.log)) if whole else self._episodes
        transitions = spans(self._steps, episodes)
        parameters = climb(family, parameters, transitions, effort)
        likelihood, counts = family.expected_counts(parameters, transitions)
        excess = calibration.excess(family, counts)
        likelihood -= np.maximum(excess**2 - calibration.MOST_EXCESS**2, 0)
        order = np.argsort(-likelihood)
        left_out = 0.0 if family.structure.logger_sees_state else self._logger_evidence
        judged = (*family.complexity(counts[:, order[0]]), float(excess[order[0]]))
        return Candidate(
            family, parameters.take(order, axis=1), likelihood[order], left_out, *judged
        )

    def beliefs(self, candidate: Candidate) -> FloatArray:
        # A candidate that has just been polished is often the start of the next fit.
        if self._latest is None or self._latest[0] is not candidate:
            blocks = candidate.family.beliefs(candidate.parameters, self._episodes)
            beliefs = np.concatenate([block.smoothed for block in blocks])
            beliefs.flags.writeable = False
            self._latest = candidate, beliefs
        return self._latest[1]

    def finished(self, candidate: Candidate) -> Candidate:
        """Return a candidate fitted closely."""
        return self._climbed(candidate.family, candidate.parameters, _FINE, whole=True)

    def polished(self, candidate: Candidate) -> Candidate:
        """Refit while the fit's beliefs favour another structure (Friedman's structural EM, 1998)."""
        for _ in range(2):
            beliefs = self.beliefs(candidate)
            structure = revised(self._steps, candidate.structure, self.rows, beliefs[..., 0])
            if structure == candidate.structure:
                break
            refit = self.fit(structure, beliefs)
            if refit.evidence < candidate.evidence:
                break
            candidate = refit
        return candidate
