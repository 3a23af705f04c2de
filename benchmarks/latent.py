"""One EM pass against hmmlearn's, on 10,000 episodes of 12 steps with 2 states."""

import gymnasium as gym
import numpy as np
from opegym_evaluators.fits.latent.parameters import Family, normalised
from opegym_evaluators.fits.latent.symbols import Sequences, Symbols

import opegym
import peers
from opegym_evaluators.fits.latent.kernel import LANES
from opegym_evaluators.sample.sample import Sample
from timing import report, seconds


def main():
    # With one action the model is a plain hidden Markov model, which hmmlearn can fit.
    log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "never-fix", 10_000, seed=0)
    family, rng = Family(Symbols(Sample(log).cells), 2, False), np.random.default_rng(0)
    tables = {
        name: normalised(rng.random((LANES, *shape))) for name, shape in family.shapes.items()
    }
    data = Sequences(family.symbols.of_row, log.lengths.copy(), np.ones(len(log)))  # None merged.
    emitted = family.emitted(tables)[0][0]
    scale = emitted.sum(axis=1).max()
    theirs = peers.run(
        "hmmlearn",
        "em_pass",
        symbol=data.symbol,
        lengths=data.lengths,
        start=tables["start"][0],
        moves=tables["moves"][0, :, 0],
        # A last symbol, never seen, takes the probability of all that the log does not show.
        emitted=np.column_stack([emitted / scale, np.maximum(1 - emitted.sum(axis=1) / scale, 0)]),
    )
    if theirs:
        ours = family.improve(tables, data)[0][0] - log.steps * np.log(scale)
        peers.same("log-likelihood", ours, theirs["likelihood"])
        speed = theirs["seconds"] / seconds(lambda: family.improve(tables, data))
        report("One EM pass (ours for 8 starts at once) / hmmlearn (for one)", speed, 10)
