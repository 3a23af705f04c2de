"""The choice of structure: the number of states, what the logger saw, and what depends on what."""

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.nuisance.latent.candidates import Candidate, Fitter
from opegym_evaluators.nuisance.latent.dependence import plainest
from opegym_evaluators.nuisance.latent.family import Factor, Structure
from opegym_evaluators.nuisance.latent.starts import splits
from opegym_evaluators.nuisance.latent.steps import Steps

#: A logger that sees the state seems to depend on these, until the model has that state.
_SIGNS_OF_A_STATE = frozenset({"reading", "previous reading", "previous action"})
_HOPELESS = 300  # A kind of logger that trails by this much log-evidence is not tried again.
_FAR_BEHIND = 100  # A blind logger that trails by this much offers nothing to borrow.


class Search:
    """Each `grow` tries one more state, starting from the best fit so far with a state split in two."""

    def __init__(self, steps: Steps, logger_is_blind: bool, rng: np.random.Generator) -> None:
        self._steps, self._rng, self.fitter = steps, rng, Fitter(steps, rng)
        self.tried = [self.fitter.one_state]
        blind = self.fitter.one_state.structure.factor("choice")
        #: The structure to grow next, by whether its logger sees the state.
        self._latest = {False: plainest(steps).with_factor(blind)}
        if steps.varies("choice") and not logger_is_blind:
            seeing = Factor("choice", True, blind.extra - _SIGNS_OF_A_STATE)
            self._latest[True] = plainest(steps).with_factor(seeing)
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
            self.fitter.rows,
            self.fitter.beliefs(self.with_states(self.states)[0])[..., 0],
            self._rng,
        )
        self.states += 1
        found: dict[bool, Candidate] = {}
        for sees_state in sorted(self._latest, reverse=True):
            structure = self._latest[sees_state]._replace(states=self.states)
            found[sees_state] = self._try(structure, starts)
            # The other kind of logger also starts from this one's answer.
            starts[..., -1] = self.fitter.beliefs(found[sees_state])[..., 0]
        if len(found) == 2:
            found[True] = self._seeing_more(found[True], found[False], starts)
        if True in found:
            found[True] = self._seeing_only(found[True])
        self._latest = {
            sees_state: candidate.structure
            for sees_state, candidate in found.items()
            if candidate.evidence > self.best.evidence - _HOPELESS or self.states < 3
        } or self._latest
        self._try_hidden_places(starts)
        self._try_other_tie()

    def _try(self, structure: Structure, starts: FloatArray) -> Candidate:
        self.tried.append(self.fitter.polished(self.fitter.fit(structure, starts)))
        return self.tried[-1]

    def _try_hidden_places(self, starts: FloatArray) -> None:
        """Let the state steer the moves between places. Beliefs fitted without that hardly show it."""
        leader = self.with_states(self.states)[0]
        place = leader.structure.factor("place")
        if self._steps.varies("place") and not place.hidden:
            starts[..., -1] = self.fitter.beliefs(leader)[..., 0]
            steering = leader.structure.with_factor(place._replace(hidden=True))
            found = self.fitter.fit(steering, starts)
            if found.evidence > leader.evidence:
                found = self.fitter.polished(found)
                self._latest[steering.logger_sees_state] = found.structure
            self.tried.append(found)

    def _try_other_tie(self) -> None:
        """Refit the leader with rewards tied to moves if they were not, and the reverse."""
        leader = self.with_states(self.states)[0]
        # A tie takes a table for each place, so it needs a sign that rewards are paid on arrival.
        on_arrival = leader.structure.factor("place").extra or not self._steps.varies("place")
        if self._steps.varies("reward") and on_arrival:
            other = leader.structure._replace(tied=not leader.structure.tied)
            self.tried.append(self.fitter.fit(other, self.fitter.beliefs(leader)))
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
        starts[..., -2] = self.fitter.beliefs(seeing)[..., 0]
        both = self._try(blind.structure.with_factor(choice), starts)
        return max(seeing, both, key=lambda candidate: candidate.evidence)

    def _seeing_only(self, seeing: Candidate) -> Candidate:
        """Try the logger without its reading and habits. A fit that has them comes to rely on them."""
        choice = seeing.structure.factor("choice")
        if choice.extra.isdisjoint(_SIGNS_OF_A_STATE):
            return seeing
        plain = seeing.structure.with_factor(
            choice._replace(extra=choice.extra - _SIGNS_OF_A_STATE)
        )
        self.tried.append(self.fitter.fit(plain, self.fitter.beliefs(seeing)))
        return max(seeing, self.tried[-1], key=lambda candidate: candidate.evidence)
