"""Tables about people, each read with the declaration that it needs. All can be answered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from opegym.studies.generator.chance import coin, pick
from opegym.studies.generator.market import POPULATION, Market
from opegym.studies.generator.policies import taken
from opegym.studies.generator.population_oracle import Actor, Everyone, RolloutOracle
from opegym.studies.generator.problem import Oracle, Problem, Rng, Table, Traits
from opegym_core.arrays import FloatArray, draw_each
from opegym_core.data.log import Log

_ROWS = 4000
_SLOTS = 3


def _truths(
    market: Market, rng: Rng, link: Callable[[Any], Any] = np.asarray, even_odds: bool = False
) -> tuple[float, Callable[[Log], Oracle]]:
    """Return the advice's value, and what makes the oracle. With `even_odds` the logger tosses a coin."""
    everyone = market.contexts(POPULATION, rng)
    means = market.means(everyone)

    def describe() -> Everyone:
        logger = np.full(means.shape, 0.5) if even_odds else market.logger(everyone)
        return Everyone(market.shown(everyone), link(means), [logger])

    return float(link(taken(means, market.advice(everyone))).mean()), market.oracle(describe)


def _steps(market: Market, contexts: FloatArray, rng: Rng) -> dict[str, Any]:
    """Return the columns of one step, with its mean outcome as the reward."""
    chances = market.logger(contexts)
    action = draw_each(chances, rng)
    return {
        "context": contexts,
        "action": action,
        "propensity": taken(chances, action),
        "reward": taken(market.means(contexts), action),
        "advice": market.advice(contexts),
    }


def repeated(rng: Rng, people: int, rows_each: int) -> Problem:
    """Return people with levels and responses of their own. Some logs assign actions by person."""
    by_person = coin(rng, 0.2)
    market = Market(rng, 2 if by_person else pick(rng, 2, 3))
    person = np.arange(people).repeat(rows_each)
    same_context = coin(rng, 0.5)
    contexts = market.contexts(people if same_context else len(person), rng)
    columns = _steps(market, contexts[person] if same_context else contexts, rng)
    if by_person:
        market.recorded, action = True, rng.integers(2, size=people)[person]
        means = taken(market.means(columns["context"]), action)
        columns |= {"action": action, "propensity": 0.5, "reward": means}
    own = rng.normal(size=(people, 1)) + rng.normal(size=(people, market.actions)) / 2
    columns["reward"] += own[person, columns["action"]] + rng.normal(size=len(person))
    traits: Traits = {"by_person": by_person, "same_context": same_context}
    truth, oracle = _truths(market, rng, even_odds=by_person)
    return market.problem(
        columns | {"person": person}, "advice", truth, oracle, traits, unit="person"
    )


def sampled(rng: Rng) -> Problem:
    """Return rare clicks. Most other rows were dropped, at a rate that may follow the action."""
    market = Market(rng, pick(rng, 2, 3))

    def click_rate(means: FloatArray) -> FloatArray:
        return np.asarray(special.expit(means - 3))

    columns = _steps(market, market.contexts(10 * _ROWS, rng), rng)
    clicked = rng.random(10 * _ROWS) < click_rate(columns["reward"])
    rates = rng.choice([0.03, 0.05, 0.1], market.actions)
    rate = np.where(clicked, pick(rng, 1.0, 0.5), rates[columns["action"]])
    kept = rng.random(len(rate)) < rate
    columns |= {"reward": 1.0 * clicked, "w": 1 / rate}
    rows = {name: column[kept] for name, column in columns.items()}
    return market.problem(rows, "advice", *_truths(market, rng, click_rate), {}, weight="w")


def pending(rng: Rng) -> Problem:
    """Return outcomes that arrive later after some actions and in some contexts."""
    market = Market(rng, pick(rng, 2, 3))
    columns = _steps(market, market.contexts(_ROWS, rng), rng)
    lateness = rng.normal(-1, 0.7, market.actions)[columns["action"]] + columns["context"][:, 0] / 2
    late = rng.random(_ROWS) < special.expit(lateness)
    columns["reward"] = np.where(late, np.nan, columns["reward"] + rng.normal(size=_ROWS))
    return market.problem(columns, "advice", *_truths(market, rng), {}, pending=True)


def masked(rng: Rng) -> Problem:
    """Return actions for members only, who spend more. The observation omits who they are."""
    market, uniform = Market(rng, pick(rng, 3, 4, 6)), coin(rng, 0.4)

    def draw(count: int) -> tuple[FloatArray, Any, FloatArray, Any]:
        contexts, member = market.contexts(count, rng), rng.random((count, 1)) < 0.5
        allowed = member | (np.arange(market.actions) < 2)
        advice = np.where(allowed, market.scores(contexts), -np.inf).argmax(axis=1)
        return contexts, allowed, market.means(contexts) + member, advice

    def logger(contexts: FloatArray, allowed: Any) -> FloatArray:
        chances = market.logger(contexts) * allowed
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))

    contexts, allowed, means, advice = draw(_ROWS)
    chances = logger(contexts, allowed)
    action = draw_each(chances, rng)
    columns = {
        "context": contexts,
        "action": action,
        "propensity": taken(chances, action),
        "reward": taken(means, action) + rng.normal(size=_ROWS),
        "advice": advice,
        "action_mask": list(allowed),
    }
    everyone, allowed, means, advice = draw(POPULATION)
    values = (
        (means * allowed).sum(axis=1) / allowed.sum(axis=1) if uniform else taken(means, advice)
    )
    target = "uniform" if uniform else "advice"
    oracle = market.oracle(
        lambda: Everyone(market.shown(everyone), means, [logger(everyone, allowed)], allowed)
    )
    return market.problem(columns, target, values.mean(), oracle, {"target": target})


def drop_out(rng: Rng) -> Problem:
    """Return a trial of a costly drug. The sick leave, and so may those it disagrees with."""
    horizon, patients = pick(rng, 3, 4), 2500
    graded, recorded, after_bad_visits = coin(rng, 0.5), coin(rng, 0.6), coin(rng, 0.5)
    relief, cost, threshold = rng.uniform(0.2, 0.6), rng.uniform(0, 0.5), rng.uniform(-0.8, 0.5)
    side_effects = rng.uniform(0, 1)

    def logger(sickness: FloatArray, step: int) -> Any:
        return special.expit(0.7 * sickness)

    def visits(
        count: int, chance_of_drug: Callable[[FloatArray, int], Any], rng: Rng
    ) -> pd.DataFrame:
        sickness, tables = rng.normal(size=count), []
        for step in range(horizon):
            sickness = np.clip(np.rint(sickness), -1, 1) if graded else sickness
            chance = chance_of_drug(sickness, step)
            drug, luck = rng.random(count) < chance, rng.normal(size=count)
            odds = sickness - 2.2 + side_effects * drug - after_bad_visits * luck / 2
            visit = {
                "episode": np.arange(count),
                "step": step,
                "sickness": sickness,
                "action": 1 * drug,
                "propensity": np.where(drug, chance, 1 - chance),
                "reward": luck - sickness - cost * drug,
                "truncated": (rng.random(count) < special.expit(odds)) & (step + 1 < horizon),
            }
            tables.append(pd.DataFrame(visit))
            sickness = 0.7 * sickness + 0.3 - relief * drug + rng.normal(size=count) / 2
        return pd.concat(tables, ignore_index=True)

    def value(chance_of_drug: Callable[[FloatArray, int], Any], rng: Rng) -> float:
        return float(visits(POPULATION, chance_of_drug, rng).reward.mean() * horizon)

    def run(act: Actor | None, rng: Rng) -> float:
        if act is None:
            return value(logger, rng)
        return value(lambda sickness, step: act({"sickness": sickness}, step), rng)

    def optimum() -> float:
        """Return the best value over three grades, by backward induction."""
        grades, cuts = np.arange(-1.0, 2), np.array([-np.inf, -0.5, 0.5, np.inf])
        drug, values = np.arange(2), np.zeros(3)
        centres = 0.7 * grades[:, None] + 0.3 - relief * drug
        moves = np.diff(special.ndtr(2 * (cuts - centres[..., None])))
        for _ in range(horizon):
            values = (moves @ values - grades[:, None] - cost * drug).max(axis=1)
        return float(np.diff(special.ndtr(cuts)) @ values)

    truth = value(lambda sickness, step: 1.0 * (sickness > threshold), rng)
    rows = visits(patients, logger, rng)
    rows = rows[rows.groupby("episode").truncated.cumsum() == rows.truncated]
    rows = rows.assign(advice=1 * (rows.sickness > threshold))
    table = Table(rows, observation=["sickness"], horizon=horizon, propensity=recorded and None)
    log = table.log
    traits: Traits = {"graded": graded, "propensities": recorded, "after_bad": after_bad_visits}
    oracle = RolloutOracle(log, run, "table", optimum) if graded else RolloutOracle(log, run)
    return Problem(table, "advice", truth, "answerable", traits, oracle)


def dose(rng: Rng) -> Problem:
    """Return an outcome that peaks, smoothly or in a point, at a dose that depends on the context."""
    market, fixed, pointed = Market(rng, 2), coin(rng, 0.6), coin(rng, 0.3)
    shift, spread = rng.uniform(-0.5, 0.5), rng.uniform(0.3, 0.6)

    def outcome(contexts: FloatArray, doses: FloatArray) -> FloatArray:
        level, peak = market.means(contexts).T
        gap = doses - peak / 2
        return np.asarray(level + (-np.abs(gap) if pointed else 2 * np.exp(-(gap**2))))

    def wanted(contexts: FloatArray) -> FloatArray:
        return np.asarray(shift + np.tanh(market.scores(contexts)[:, 1]) / 2)

    def logger(contexts: FloatArray) -> Any:
        return stats.norm(2 * market.logger(contexts)[:, 0] - 1, 1)

    def run(act: Actor | None, rng: Rng) -> float:
        doses = act(market.shown(everyone), 0) if act else logger(everyone).rvs(random_state=rng)
        return float(outcome(everyone, doses.ravel()).mean())

    contexts = market.contexts(_ROWS, rng)
    doses = logger(contexts).rvs(random_state=rng)
    columns = {
        "context": contexts,
        "action": doses,
        "propensity": logger(contexts).pdf(doses),
        "reward": outcome(contexts, doses) + rng.normal(size=_ROWS),
        "advice": wanted(contexts),
    }
    everyone = market.contexts(POPULATION, rng)
    given = wanted(everyone) + (not fixed) * spread * rng.normal(size=POPULATION)
    target = "advice" if fixed else stats.norm(wanted(contexts), spread)
    traits: Traits = {"fixed": fixed, "pointed": pointed}
    truth = outcome(everyone, given).mean()
    return market.problem(columns, target, truth, partial(RolloutOracle, run=run), traits)


def slate(rng: Rng) -> Problem:
    """Return slots filled apart or as a ranking. Items interact only in slates weighed whole."""
    form = pick(rng, "whole", "slots", "slots", "ranking")
    market = Market(rng, 3 if form == "whole" else pick(rng, 5, 10))
    market.recorded, attention = True, np.array([1, 0.6, 0.3])

    def outcome(contexts: FloatArray, items: Any) -> FloatArray:
        clash = (form == "whole") * (items[:, 0] == items[:, 1])
        return np.asarray(np.take_along_axis(market.means(contexts), items, 1) @ attention - clash)

    def wanted(contexts: FloatArray) -> Any:
        return np.argsort(-market.scores(contexts), axis=1)[:, :_SLOTS]

    def logged(contexts: FloatArray, rng: Rng) -> tuple[Any, FloatArray]:
        chances = market.logger(contexts)
        items = np.column_stack([draw_each(chances, rng) for _ in range(_SLOTS)])
        if form == "ranking":
            chances = np.full_like(chances, 1 / market.actions)
            items = np.argsort(rng.random(chances.shape), axis=1)[:, :_SLOTS]
        return items, chances

    def run(act: Actor | None, rng: Rng) -> float:
        if act is None:
            return float(outcome(everyone, logged(everyone, rng)[0]).mean())
        by_name: Any = act(market.shown(everyone), 0)
        return float(outcome(everyone, np.column_stack([by_name[slot] for slot in slots])).mean())

    contexts = market.contexts(_ROWS, rng)
    items, chances = logged(contexts, rng)
    by_slot = np.take_along_axis(chances, items, 1)
    slots, shares, advice = ([f"{name}{k}" for k in range(_SLOTS)] for name in ("item", "p", "new"))
    columns = {"context": contexts, "reward": outcome(contexts, items) + rng.normal(size=_ROWS)}
    columns |= dict(zip(slots + advice, [*items.T, *wanted(contexts).T], strict=True))
    if form == "whole":
        columns["propensity"] = by_slot.prod(axis=1)
    else:
        columns |= dict(zip(shares, by_slot.T, strict=True))
    everyone = market.contexts(POPULATION, rng)
    truth = outcome(everyone, wanted(everyone)).mean()
    propensity = "propensity" if form == "whole" else shares
    oracle = partial(RolloutOracle, run=run)
    return market.problem(
        columns, advice, truth, oracle, {"form": form}, action=slots, propensity=propensity
    )


DRAWS: dict[str, Callable[[Rng], Problem]] = {
    "200-people": partial(repeated, people=200, rows_each=25),
    "40-people": partial(repeated, people=40, rows_each=200),
    "drop-out": drop_out,
    "pending": pending,
    "sampled-rows": sampled,
    "masks": masked,
    "dose": dose,
    "slate": slate,
}
