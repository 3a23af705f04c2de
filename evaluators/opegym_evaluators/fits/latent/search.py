"""The choice of structure: the number of states, what the logger saw, and what depends on what."""

from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.fits.latent import calibration
from opegym_evaluators.fits.latent.climbing import Effort, climb
from opegym_evaluators.fits.latent.dirichlet import evidence
from opegym_evaluators.fits.latent.family import Factor, Family, Structure, spans
from opegym_evaluators.fits.latent.lanes import LANES
from opegym_evaluators.fits.latent.starts import splits
from opegym_evaluators.fits.latent.steps import ALWAYS_GIVEN, UNSEEN, Steps
from opegym_evaluators.sample import indicator

_SEARCH_ROWS = 30_000
_ROUGH, _BRIEF, _FINE = Effort(15, 0.5), Effort(6, 0.5), Effort(50, 0.01)
#: What else each outcome may depend on.
_EXTRAS = {
    "place": ("previous reward",),
    "reading": ("previous action", "place"),
    "choice": ("place", "reading", "previous action", "period", "step", "previous reading"),
    "reward": ("last",),
}
#: A logger that sees the state seems to depend on these, until the model has that state.
_SIGNS_OF_A_STATE = frozenset({"reading", "previous reading", "previous action"})
_HOPELESS = 300  # A kind of logger that trails by this much log-evidence is not tried again.
_FAR_BEHIND = 100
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


class Search:
    """Each `grow` tries one more state, starting from the best fit so far with a state split in two."""

    def __init__(self, steps: Steps, logger_is_blind: bool, rng: np.random.Generator) -> None:
        self._steps, self._rng, log = steps, rng, steps.log
        count = 1 + _SEARCH_ROWS * len(log) // log.steps
        self._episodes = np.sort(rng.permutation(len(log))[:count])
        self._rows = log.rows_of(self._episodes)
        plainest = self._plainest()
        certain = np.ones((len(self._rows), 1, LANES))
        blind = self._revised(plainest, certain[..., 0])
        self._logger_evidence = self._evidence(
            blind.factor("choice"), np.arange(log.steps), np.ones((log.steps, 1))
        )
        self.tried = [self._fit(blind, certain, Effort(1, 0))]
        #: The structure to grow next, by whether its logger sees the state.
        self._latest = {False: plainest.with_factor(blind.factor("choice"))}
        if steps.varies("choice") and not logger_is_blind:
            extra = blind.factor("choice").extra - _SIGNS_OF_A_STATE
            self._latest[True] = plainest.with_factor(Factor("choice", True, extra))
        self.states = 1

    @property
    def best(self) -> Candidate:
        return max(self.tried, key=lambda candidate: candidate.evidence)

    def with_states(self, states: int) -> list[Candidate]:
        """Return the fits with so many states, best first."""
        while self.states < states:
            self.grow()
        found = [candidate for candidate in self.tried if candidate.structure.states == states]
        return sorted(found, key=lambda candidate: -candidate.evidence)

    def grow(self) -> None:
        starts = splits(
            self._steps,
            self._rows,
            self._beliefs(self.with_states(self.states)[0])[..., 0],
            self._rng,
        )
        self.states += 1
        found: dict[bool, Candidate] = {}
        for sees_state in sorted(self._latest, reverse=True):
            structure = self._latest[sees_state]._replace(states=self.states)
            found[sees_state] = self._polished(self._fit(structure, starts, _ROUGH))
            # The other kind of logger also starts from this one's answer.
            starts[..., -1] = self._beliefs(found[sees_state])[..., 0]
        if len(found) == 2:
            found[True] = self._seeing_more(found[True], found[False], starts)
        self._latest = {
            sees_state: candidate.structure
            for sees_state, candidate in found.items()
            if candidate.evidence > self.best.evidence - _HOPELESS or self.states < 3
        } or self._latest
        self._try_hidden_places(starts)
        self._try_other_tie()

    def _try_hidden_places(self, starts: FloatArray) -> None:
        """Let the state steer the moves between places. Beliefs fitted without that hardly show it."""
        leader = self.with_states(self.states)[0]
        place = leader.structure.factor("place")
        if self._steps.varies("place") and not place.hidden:
            starts[..., -1] = self._beliefs(leader)[..., 0]
            steering = leader.structure.with_factor(place._replace(hidden=True))
            self.tried.append(self._fit(steering, starts, _ROUGH))
            if self.tried[-1].evidence > leader.evidence:
                self._latest[steering.logger_sees_state] = self._polished(
                    self.tried.pop()
                ).structure

    def _try_other_tie(self) -> None:
        """Refit the leader with rewards tied to moves if they were not, and the reverse."""
        leader = self.with_states(self.states)[0]
        # A tie takes a table for each place, so it needs a sign that rewards are paid on arrival.
        on_arrival = leader.structure.factor("place").extra or not self._steps.varies("place")
        if self._steps.varies("reward") and on_arrival:
            other = leader.structure._replace(tied=not leader.structure.tied)
            self.tried.append(self._fit(other, self._beliefs(leader), _ROUGH))
            if self.tried[-1].evidence > leader.evidence:
                self._latest[other.logger_sees_state] = other
            tied = self.with_states(self.states)[0].structure.tied
            self._latest = {kind: last._replace(tied=tied) for kind, last in self._latest.items()}

    def _seeing_more(self, seeing: Candidate, blind: Candidate, starts: FloatArray) -> Candidate:
        """Try a logger that sees the state as well as all that the blind one acts on.

        Otherwise the states may be spent on mimicking a logger that reads or has habits.
        """
        choice = blind.structure.factor("choice")._replace(hidden=True)
        is_new = not choice.extra <= seeing.structure.factor("choice").extra
        if not is_new or blind.evidence < seeing.evidence - _FAR_BEHIND:
            return seeing
        starts[..., -2] = self._beliefs(seeing)[..., 0]
        both = self._polished(self._fit(blind.structure.with_factor(choice), starts, _ROUGH))
        return max(seeing, both, key=lambda candidate: candidate.evidence)

    def finished(self, candidate: Candidate) -> Candidate:
        """Return a candidate fitted closely."""
        return self._climbed(candidate.family, candidate.parameters, _FINE, whole=True)

    def _plainest(self) -> Structure:
        """Beside many places, tables by hidden state are sparse, so they must earn their keep."""
        steps = self._steps
        hidden = {"reading", "reward", "ending"}
        if steps.varies("place"):
            hidden = {"reading"} if steps.varies("reading") else {"reward", "ending"}
        outcomes = filter(steps.varies, ALWAYS_GIVEN)
        return Structure(1, tuple(Factor(outcome, outcome in hidden) for outcome in outcomes))

    def _polished(self, candidate: Candidate) -> Candidate:
        """Refit while the fit's beliefs favour another structure (Friedman's structural EM, 1998)."""
        for _ in range(2):
            beliefs = self._beliefs(candidate)
            structure = self._revised(candidate.structure, beliefs[..., 0])
            if structure == candidate.structure:
                break
            revised = self._fit(structure, beliefs, _ROUGH)
            if revised.evidence < candidate.evidence:
                break
            candidate = revised
        self.tried.append(candidate)
        return candidate

    def _revised(self, structure: Structure, belief: FloatArray) -> Structure:
        """Change one dependence at a time, while that adds evidence."""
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
        if self._steps.varies("place") and factor.outcome not in ("reading", "choice"):
            variants.append(factor._replace(hidden=not factor.hidden))
        return variants

    def _evidence(self, factor: Factor, rows: IntArray, belief: FloatArray) -> float:
        entries = self._steps.entries(factor.outcome, factor.given)
        seen = entries.of_row[rows] != UNSEEN
        counts = indicator(entries.of_row[rows[seen]], len(entries.context)) @ belief[seen]
        counts = counts if factor.hidden else counts.sum(axis=1, keepdims=True)
        width = counts.shape[1]
        group = entries.context[:, None] * width + np.arange(width)
        return evidence(counts.ravel(), group.ravel(), entries.outcomes.repeat(width))

    def _fit(self, structure: Structure, beliefs: FloatArray, effort: Effort) -> Candidate:
        family = Family(self._steps, structure)
        found = self._climbed(family, family.from_beliefs(self._rows, beliefs), effort, whole=False)
        if len(self._episodes) == len(self._steps.log):
            return found
        return self._climbed(family, found.parameters, _BRIEF, whole=True)

    def _climbed(
        self, family: Family, parameters: FloatArray, effort: Effort, *, whole: bool
    ) -> Candidate:
        episodes = np.arange(len(self._steps.log)) if whole else self._episodes
        data = spans(self._steps, episodes)
        parameters = climb(family, parameters, data, effort)
        likelihood, counts = family.expected_counts(parameters, data)
        excess = calibration.excess(family, counts)
        likelihood -= np.maximum(excess**2 - calibration.MOST_EXCESS**2, 0)
        order = np.argsort(-likelihood)
        left_out = 0.0 if family.structure.logger_sees_state else self._logger_evidence
        judged = (*family.complexity(counts[:, order[0]]), float(excess[order[0]]))
        return Candidate(
            family, parameters.take(order, axis=1), likelihood[order], left_out, *judged
        )

    def _beliefs(self, candidate: Candidate) -> FloatArray:
        blocks = candidate.family.beliefs(candidate.parameters, self._episodes)
        return np.concatenate([block.smoothed for block in blocks])
