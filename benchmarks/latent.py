"""One EM pass against hmmlearn's, on 10,000 episodes of 12 steps with 2 states."""

import gymnasium as gym
import numpy as np

import opegym
import peers
from opegym_evaluators.data import Batch, examples
from opegym_evaluators.nuisance.latent.family import STARTS, Factor, Family, Structure
from opegym_evaluators.nuisance.latent.readings import View
from opegym_evaluators.nuisance.latent.steps import Steps
from timing import report, seconds


def main():
    # With one action, a model of the readings is a plain hidden Markov model, which hmmlearn can fit.
    log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "never-fix", 10_000, seed=0)
    data = Batch(log)
    steps = Steps(data, View(0 * log.step, data.cells.state))
    family = Family(steps, Structure(2, (Factor("emission"),)))
    parameters = family.normalised(np.random.default_rng(0).random((family.size, STARTS)))
    first, reading = parameters[:, 0], steps.columns["emission"]
    theirs = peers.run(
        "hmmlearn",
        "em_pass",
        symbol=reading,
        lengths=log.lengths,
        start=first[:2],
        moves=family.moves_after(first, np.array([0]))[0],
        emitted=family.emitted(first, "emission", examples(reading)).T,
    )
    if theirs:
        sweeps = family.sweeps()
        likelihood, _ = family.expected_counts(parameters, sweeps)
        peers.same("log-likelihood", likelihood[0], theirs["likelihood"])
        speed = theirs["seconds"] / seconds(lambda: family.expected_counts(parameters, sweeps))
        report("One EM pass (ours for 8 starts at once) / hmmlearn (for one)", speed, 10)
