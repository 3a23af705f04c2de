"""How often the intervals of `by=` hold together, over every group's value and gain.

Each fresh log has 600 customers in three regions of unequal size. The logger makes an offer more
often to the loyal, and records its propensity. The target makes it to everyone, which helps in one
region, does nothing in another and harms in the third. The outcome is a purchase.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

import opegym
from timing import report


class Region(NamedTuple):
    """Its share of customers, its log odds of a purchase, and what an offer adds to those."""

    share: float
    base: float
    effect: float


REGIONS = {
    "north": Region(0.5, -0.5, 1.0),
    "south": Region(0.3, 0.0, 0.0),
    "west": Region(0.2, -0.3, -0.7),
}
LOGS, ROWS = 500, 600


def offer_chance(loyalty):
    return 0.2 + 0.6 * expit(2 * loyalty)


def purchase_chance(region, loyalty, offer):
    return expit(region.base + 0.8 * loyalty + region.effect * offer)


def true_value_and_gain(region):
    loyalty, weight = np.polynomial.hermite_e.hermegauss(60)
    without, offered = (purchase_chance(region, loyalty, offer) for offer in (0, 1))
    gain = (1 - offer_chance(loyalty)) * (offered - without)
    return np.average(offered, weights=weight), np.average(gain, weights=weight)


def draw_log(rng):
    regions = np.array(list(REGIONS.values()))
    place, loyalty = rng.choice(len(regions), ROWS, p=regions[:, 0]), rng.normal(size=ROWS)
    chance = offer_chance(loyalty)
    offer = 1 * (rng.random(ROWS) < chance)
    buys = rng.random(ROWS) < purchase_chance(Region(*regions[place].T), loyalty, offer)
    table = {"region": np.array(list(REGIONS))[place], "loyalty": loyalty, "action": offer}
    table |= {"reward": 1.0 * buys, "propensity": np.where(offer, chance, 1 - chance)}
    return opegym.read_log(table, observation=["region", "loyalty"])


def judged(seed):
    """Return, for each group's value and gain, whether it covers, is supported, and its width."""
    groups = opegym.evaluate(draw_log(np.random.default_rng(seed)), [0, 1], by="region").groups
    return [
        (truth in found.interval, found.verdict == "supported", found.interval.width)
        for name, region in REGIONS.items()
        for found, truth in zip(
            (groups[name].value, groups[name].gain), true_value_and_gain(region), strict=True
        )
    ]


def main():
    covers, supported, width = np.transpose([judged(seed) for seed in range(LOGS)])
    names = [f"{name}'s {what}" for name in REGIONS for what in ("value", "gain")]
    for name, *figures in zip(names, covers, supported, width, strict=True):
        print(
            "    {:<14} covers {:.1%}, supported {:.1%}, width {:.3f}".format(
                name, *map(np.mean, figures)
            )
        )
    report(
        f"Share of {LOGS} logs in which all six intervals cover", covers.all(axis=0).mean(), 0.93
    )
