"""The choice of structure: the number of states, what the logger saw, and what depends on what."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import Batch
from opegym_evaluators.data.correlation import Correlation
from opegym_evaluators.nuisance.latent.adequacy import Predictions, misfit
from opegym_evaluators.nuisance.latent.candidates import MOST_EXCESS, Candidate, Fitter
from opegym_evaluators.nuisance.latent.counts import sums
from opegym_evaluators.nuisance.latent.family import Factor, Structure
from opegym_evaluators.nuisance.latent.readings import View, views
from opegym_evaluators.nuisance.latent.steps import Steps

#: A logger that sees the state seems to depend on these, until the model has that state.
SIGNS_OF_A_STATE = frozenset({"emission", "previous emission", "previous action"})
_MOST_SEARCHED_STATES = 8
_MORE_STATES_FOR_A_MISFIT = 2
#: A smaller log may spend as much as one of so many rows.
_WORK_A_ROW, _FEWEST_ROWS = 15_000, 20_000
_NOISELESS = 0.98
_CLOSE_EVIDENCE = 5.0  # In log-evidence.
_HOPELESS = 300  # A kind of logger that trails by this much log-evidence is not tried again.
_FAR_BEHIND = 100  # A blind logger that trails by this much offers nothing to borrow.


class Choice(NamedTuple):
    """The fit that is adopted, how well it predicts the log, and all that were tried."""

    candidate: Candidate
    predictions: Predictions
    misfit: Correlation
    tried: list[Candidate]

    @property
    def is_adequate(self) -> bool:
        return not self.misfit.matters and self.candidate.excess <= MOST_EXCESS

    @property
    def mimics_observed_states(self) -> bool:
        """Whether the states seem spent on what is observed: they ran out, or emit without noise."""
        steps = self.predictions.steps
        if self.candidate.structure.states >= _MOST_SEARCHED_STATES:
            return True
        usual = sums(steps.columns["emission"], self.predictions.smoothed).max(axis=0)
        return not steps.varies("observed") and bool(usual.sum() > _NOISELESS * steps.log.steps)

    @property
    def near_optimal(self) -> list[Candidate]:
        """The structures with about as much evidence, and those that fit clearly better."""
        ours = self.candidate
        close = [
            other
            for other in self.tried
            if other.structure != ours.structure
            and (abs(other.evidence - ours.evidence) < _CLOSE_EVIDENCE or _fits_better(other, ours))
        ]
        if ours.structure.logger_sees_state:
            return close
        # A blind logger can mimic one that sees the state, above all with a memory.
        remembers = ours.structure.factor("choice").extra & {"previous action", "previous emission"}

        def is_plausible(other: Candidate) -> bool:
            fits_as_well = other.likelihood[0] > ours.likelihood[0] + ours.logger_evidence
            is_as_large = other.structure.states == ours.structure.states
            return other.evidence > ours.evidence or bool(
                is_as_large and (remembers or fits_as_well)
            )

        seeing = [c for c in self.tried if c.structure.logger_sees_state and is_plausible(c)]
        return close + _best_first(seeing)[:1]


def choose(data: Batch, states: int | None, logger_is_blind: bool, seed: int) -> Choice:
    """Return the best adequate fit, or else the one with most evidence in the likeliest view."""
    choices = []
    for rank, view in enumerate(views(data, seed), 1):
        choices.append(Search(data, view, logger_is_blind, seed, 1 / rank).choose(states))
        if states or (choices[-1].is_adequate and not choices[-1].mimics_observed_states):
            break
    adequate = [choice for choice in choices if choice.is_adequate] or choices[:1]
    # Evidence can be compared only between fits that class the rewards alike.
    classes = adequate[-1].predictions.steps.columns["reward"]
    alike = [c for c in adequate if np.array_equal(c.predictions.steps.columns["reward"], classes)]
    return max(alike, key=lambda choice: choice.candidate.evidence)


class Search:
    """The fits in one view. Each size starts from the best fit so far, with a state split in two.

    Its `share` of a budget of work stops it only while the best fit fails its checks. So a search
    that is cut short ends in doubt, and never with a lesser model that passes.
    """

    def __init__(
        self, data: Batch, view: View, logger_is_blind: bool, seed: int, share: float = 1
    ) -> None:
        self._steps = Steps(data, view)
        self._budget = share * _WORK_A_ROW * max(data.steps, _FEWEST_ROWS)
        self._fitter = fitter = Fitter(self._steps, np.random.default_rng(seed))
        self._tried, self._states = [fitter.one_state], 1
        blind = fitter.one_state.structure.factor("choice")
        #: The structure to grow next, by whether its logger sees the state.
        self._latest = {False: fitter.plainest.with_factor(blind)}
        if self._steps.varies("choice") and not logger_is_blind:
            seeing = Factor("choice", True, blind.extra - SIGNS_OF_A_STATE)
            self._latest[True] = fitter.plainest.with_factor(seeing)

    def choose(self, states: int | None) -> Choice:
        """Return the best fit with so many states, or with as many as the evidence favours."""
        if states:
            return self._judged(states)
        while self._best.structure.states == self._states < _MOST_SEARCHED_STATES:
            if self._is_spent and not (rough := self._checked(self._best)).is_adequate:
                return rough
            self._grow()
        states = self._best.structure.states
        likeliest = choice = self._judged(states)
        # The evidence is sparing, and too few states show as patterns that the model misses.
        for more in range(states + 1, states + _MORE_STATES_FOR_A_MISFIT + 1):
            if choice.is_adequate or self._is_spent:
                break
            if self._with_states(more)[0] is self._best and more <= _MOST_SEARCHED_STATES:
                return self.choose(None)  # The search had stopped on a plateau.
            choice = self._judged(more)
        return choice if choice.is_adequate else likeliest

    def _judged(self, states: int) -> Choice:
        """Return the best fit with so many states, fitted closely and checked.

        A logger may remember in ways that no factor describes, and so pass for one that sees the state.
        It shows when the model that conditions on its actions predicts the outcomes clearly better.
        """
        candidates = self._with_states(states)
        choice = self._checked(self._fitter.finished(candidates[0]))
        best = choice.candidate
        blind = next((c for c in candidates if not c.structure.logger_sees_state), None)
        if (
            best.structure.logger_sees_state
            and blind
            and blind.structure.tied == best.structure.tied
        ):
            given_actions = best.likelihood[0] - choice.predictions.likelihood["choice"]
            if blind.likelihood[0] > given_actions + max(blind.used / 2, _CLOSE_EVIDENCE):
                return self._checked(self._fitter.finished(blind))
        return choice

    def _checked(self, candidate: Candidate) -> Choice:
        predictions = Predictions(candidate.family, candidate.parameters[:, 0])
        return Choice(candidate, predictions, misfit(predictions), self._tried)

    @property
    def _is_spent(self) -> bool:
        """Whether one more state would pass the budget. The work so far grows as their number cubed."""
        return self._steps.work * (1 + 1 / self._states) ** 3 > self._budget

    @property
    def _best(self) -> Candidate:
        return _best_first(self._tried)[0]

    def _with_states(self, states: int) -> list[Candidate]:
        """Return the fits with so many states, best first."""
        while self._states < states:
            self._grow()
        return _best_first([c for c in self._tried if c.structure.states == states])

    def _grow(self) -> None:
        starts = self._fitter.splits(self._with_states(self._states)[0])
        self._states += 1
        found: dict[bool, Candidate] = {}
        for sees_state in sorted(self._latest, reverse=True):
            structure = self._latest[sees_state]._replace(states=self._states)
            found[sees_state] = self._try(structure, starts)
            # The other kind of logger also starts from this one's answer.
            starts[..., -1] = self._fitter.best_belief(found[sees_state])
        if len(found) == 2:
            found[True] = self._seeing_more(found[True], found[False], starts)
        if True in found:
            found[True] = self._seeing_only(found[True])
        self._latest = {
            sees_state: candidate.structure
            for sees_state, candidate in found.items()
            if candidate.evidence > self._best.evidence - _HOPELESS or self._states < 3
        } or self._latest
        self._try_steering(starts)
        self._try_other_tie()

    def _try(self, structure: Structure, starts: FloatArray) -> Candidate:
        self._tried.append(self._fitter.polished(self._fitter.fit(structure, starts)))
        return self._tried[-1]

    def _try_steering(self, starts: FloatArray) -> None:
        """Let the hidden state steer the observed one. Beliefs fitted without that hardly show it."""
        leader = self._with_states(self._states)[0]
        observed = leader.structure.factor("observed")
        if self._steps.varies("observed") and not observed.hidden:
            starts[..., -1] = self._fitter.best_belief(leader)
            steering = leader.structure.with_factor(observed._replace(hidden=True))
            found = self._fitter.fit(steering, starts)
            if found.evidence > leader.evidence:
                found = self._fitter.polished(found)
                self._latest[steering.logger_sees_state] = found.structure
            self._tried.append(found)

    def _try_other_tie(self) -> None:
        """Refit the leader with rewards tied to moves if they were not, and the reverse."""
        steps, leader = self._steps, self._with_states(self._states)[0]
        # A tie takes a table for each observed state, so it needs a sign of rewards paid on arrival.
        on_arrival = leader.structure.factor("observed").extra or not steps.varies("observed")
        if steps.varies("reward") and on_arrival:
            other = leader.structure._replace(tied=not leader.structure.tied)
            self._tried.append(self._fitter.refit(other, leader))
            if self._tried[-1].evidence > leader.evidence:
                self._latest[other.logger_sees_state] = other
            tied = self._with_states(self._states)[0].structure.tied
            self._latest = {kind: last._replace(tied=tied) for kind, last in self._latest.items()}

    def _seeing_more(self, seeing: Candidate, blind: Candidate, starts: FloatArray) -> Candidate:
        """Return the better of `seeing` and a logger that also sees all that the blind one acts on.

        Otherwise the states may be spent on mimicking a logger that reads or has habits.
        """
        choice = blind.structure.factor("choice")._replace(hidden=True)
        is_new = not choice.extra <= seeing.structure.factor("choice").extra
        if not is_new or blind.evidence < seeing.evidence - _FAR_BEHIND:
            return seeing
        starts[..., -2] = self._fitter.best_belief(seeing)
        return _best_first([seeing, self._try(blind.structure.with_factor(choice), starts)])[0]

    def _seeing_only(self, seeing: Candidate) -> Candidate:
        """Return the better of `seeing` and its logger without the emission and habits.

        A fit that has them comes to rely on them.
        """
        choice = seeing.structure.factor("choice")
        if choice.extra.isdisjoint(SIGNS_OF_A_STATE):
            return seeing
        plain = seeing.structure.with_factor(choice._replace(extra=choice.extra - SIGNS_OF_A_STATE))
        self._tried.append(self._fitter.refit(plain, seeing))
        return _best_first([seeing, self._tried[-1]])[0]


def _best_first(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.evidence)


def _fits_better(larger: Candidate, ours: Candidate) -> bool:
    """Return whether it does by Akaike's criterion, which a needless dependence seldom meets."""
    if larger.structure.logger_sees_state != ours.structure.logger_sees_state:
        return False
    more = larger.used - ours.used
    return bool(larger.likelihood[0] - ours.likelihood[0] > max(more, 0) + _CLOSE_EVIDENCE)
