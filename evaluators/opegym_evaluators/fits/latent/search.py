"""EM from several starts, and the choice of the number of states and the logger by BIC."""

from dataclasses import dataclass

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray
from opegym_evaluators.fits.latent.kernel import LANES
from opegym_evaluators.fits.latent.parameters import GAUSSIAN, Family, Tables, normalised
from opegym_evaluators.fits.latent.symbols import Sequences, Symbols

_MOST_SEARCHED_STATES = 8
_SEARCH_ROWS = 25_000
# Rounds of three passes, and the gain in log-likelihood at which they stop.
_ROUGH, _FINE = (25, 0.2), (80, 0.005)


@dataclass(frozen=True)
class Candidates:
    """The fits from each start, best first."""

    family: Family
    tables: Tables
    likelihood: FloatArray

    @property
    def best(self) -> Tables:
        return {name: table[:1] for name, table in self.tables.items()}

    @property
    def bic(self) -> float:
        episodes = len(self.family.symbols.cells.log)
        return float(self.family.free_parameters * np.log(episodes) - 2 * self.likelihood[0])


def search(
    symbols: Symbols, states: int | None, rng: np.random.Generator
) -> tuple[Candidates, dict[str, float]]:
    """Return the family that BIC prefers, fitted closely, and the BIC of each that was tried."""
    log = symbols.cells.log
    everything = sample = symbols.sequences(np.arange(len(log)))
    if len(everything.symbol) > 1.5 * _SEARCH_ROWS:
        sample = symbols.sequences(
            rng.permutation(len(log))[: 1 + _SEARCH_ROWS * len(log) // log.steps]
        )

    def fit(family: Family, tables: Tables) -> Candidates:
        limits.check_table(
            "The latent model", family.free_parameters**2, "Use 'bounds', or fewer observations."
        )
        found = climb(family, tables, sample, *_ROUGH)
        return (
            found if sample is everything else climb(family, found.tables, everything, 8, _ROUGH[1])
        )

    tried: list[Candidates] = []
    smaller = None
    for count in [states] if states else range(1, _MOST_SEARCHED_STATES + 1):
        family = Family(symbols, count, False)
        blind = fit(family, _starts(family, rng, smaller))
        tried.append(blind)
        if symbols.observations > 1:
            family = Family(symbols, count, True)
            starts = _starts(family, rng, None)
            for name, table in starts.items():
                table[: LANES // 2] = blind.tables[name][: LANES // 2]
            tried.append(fit(family, starts))
        smaller = blind
        if min(tried, key=lambda found: found.bic).family.states < count:
            break
    chosen = min(tried, key=lambda found: found.bic)
    names = (f"{c.family.states} states" + ", logger reads" * c.family.logger_reads for c in tried)
    return climb(chosen.family, chosen.tables, everything, *_FINE), dict(
        zip(names, (c.bic for c in tried), strict=True)
    )


def _starts(family: Family, rng: np.random.Generator, smaller: Candidates | None) -> Tables:
    """Start at random, and also from a smaller model with one of its states split in two."""
    s, k = family.symbols, family.states
    tables = {
        name: normalised(rng.gamma(2.0, size=(LANES, *shape)))
        for name, shape in family.shapes.items()
    }
    if s.gaussian:
        tables["mean"] = rng.choice(s.cells.log.reward, (LANES, k, s.actions)) / s.scale
        tables["deviation"] = np.ones((LANES, k, s.actions))
    for lane in range(min(k - 1, LANES // 2) if smaller else 0):
        assert smaller is not None
        source = np.append(np.arange(k - 1), lane if k - 1 <= LANES // 2 else rng.integers(k - 1))
        for name, table in tables.items():
            split = smaller.tables[name][0][source]
            split = split[..., source] if name == "moves" else split
            table[lane] = (
                0.8 * (split if name in GAUSSIAN else normalised(split)) + 0.2 * table[lane]
            )
    return tables


def climb(
    family: Family, tables: Tables, data: Sequences, rounds: int, tolerance: float
) -> Candidates:
    """Run EM with squared extrapolation (Varadhan and Roland), never accepting a loss."""
    reach, last = np.full(LANES, 4.0), np.full(LANES, -np.inf)
    for number in range(rounds):
        _, once = family.improve(tables, data)
        plain, twice = family.improve(once, data)
        first = {name: once[name] - tables[name] for name in tables}
        second = {name: twice[name] - once[name] - first[name] for name in tables}
        length = np.clip(np.sqrt(_squares(first) / (_squares(second) + 1e-300)), 1, reach)
        leap = {}
        for name, table in tables.items():
            step = length.reshape(-1, *[1] * (table.ndim - 1))
            moved = table + 2 * step * first[name] + step**2 * second[name]
            moved = moved if name == "mean" else np.maximum(moved, twice[name] / 4)
            leap[name] = moved if name in GAUSSIAN else normalised(moved)
        leapt, after = family.improve(leap, data)
        good = leapt >= plain
        reach = np.where(
            good, np.where(length == reach, 3 * reach, reach), np.maximum(length / 3, 2)
        )
        tables = {
            name: np.where(good.reshape(-1, *[1] * (t.ndim - 1)), t, twice[name])
            for name, t in after.items()
        }
        likelihood = np.where(good, leapt, plain)
        # Go on while any start could still overtake the best at its present pace.
        gain, behind, last = likelihood - last, likelihood.max() - likelihood, likelihood
        if ((gain < tolerance) | (gain * (rounds - number) < behind)).all():
            break
    order = np.argsort(-last)
    return Candidates(family, {name: table[order] for name, table in tables.items()}, last[order])


def _squares(tables: Tables) -> FloatArray:
    return np.asarray(sum((table**2).reshape(LANES, -1).sum(axis=1) for table in tables.values()))
