"""One EM pass against hmmlearn's, on 10,000 episodes of 12 steps with 2 states."""

import gymnasium as gym
import numpy as np

import opegym
import peers
from opegym_evaluators.data import Batch, examples
from opegym_evaluators.nuisance.latent.family import Factor, Family, Structure, spans
from opegym_evaluators.nuisance.latent.readings import view_of
from opegym_evaluators.nuisance.latent.steps import Steps
from opegym_evaluators.nuisance.latent.sweep import LANES
from timing import report, seconds


def main():
    # With one action, a model of the readings is a plain hidden Markov model, which hmmlearn can fit.
    log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "never-fix", 10_000, seed=0)
    data = Batch(log)
    steps = Steps(data, view_of(data, frozenset(), seed=0))
    family = Family(steps, Structure(2, (Factor("reading"),)))
    parameters = family.normalised(np.random.default_rng(0).random((family.size, LANES)))
    first, reading = parameters[:, 0], steps.columns["reading"]
    theirs = peers.run(
        "hmmlearn",
        "em_pass",
        symbol=reading,
        lengths=log.lengths,
        start=first[:2],
        moves=family.moves_after(first, np.array([0]))[0],
        emitted=family.emitted(first, "reading", examples(reading)).T,
    )
    if theirs:
        episodes = spans(steps, np.arange(len(log)))
        likelihood, _ = family.improve(parameters, episodes)
        peers.same("log-likelihood", likelihood[0], theirs["likelihood"])
        speed = theirs["seconds"] / seconds(lambda: family.improve(parameters, episodes))
        report("One EM pass (ours for 8 starts at once) / hmmlearn (for one)", speed, 10)
