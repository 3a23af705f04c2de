"""A policy that is a small decision tree, and prints as rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.data.labels import for_print
from opegym_core.data.lazy import pd
from opegym_core.policies.learned.base import NOTHING, Inputs, LearnedPolicy
from opegym_core.policies.learned.schema import Column, Features, Schema

_CHOICES_PRINTED = 4


class Below(NamedTuple):
    """Is the number below a threshold? `missing` is the answer for a row that has none."""

    column: int
    threshold: float
    missing: bool
    #: Whether the log had such rows. Otherwise they follow the majority.
    met_missing: bool = False

    def holds(self, features: Features, rows: IntArray) -> BoolArray:
        numbers = features.numbers(self.column)[rows]
        return np.asarray(np.where(np.isnan(numbers), self.missing, numbers < self.threshold))


class Among(NamedTuple):
    """Is the label at one of these places among the column's? For an unseen category, it is not."""

    column: int
    places: tuple[int, ...]

    def holds(self, features: Features, rows: IntArray) -> BoolArray:
        return np.isin(features.codes(self.column)[rows], self.places)


Test = Below | Among
Answer = tuple[Test, bool]


def in_words(answers: Sequence[Answer], schema: Schema) -> str:
    """Return what the answers say together, with one clause for each column."""
    by_column: dict[tuple[int, type], list[Answer]] = {}
    for test, answer in answers:
        by_column.setdefault((test.column, type(test)), []).append((test, answer))
    clauses = []
    for (index, kind), alike in by_column.items():
        column = schema.columns[index]
        clauses.append(_range(column, alike) if kind is Below else _labels(column, alike))
    return " and ".join(clauses) or "always"


def _range(column: Column, answers: Sequence[Answer]) -> str:
    name, words = column.name, column.in_words
    tests = [(test, answer) for test, answer in answers if isinstance(test, Below)]
    low = max((test.threshold for test, below in tests if not below), default=-math.inf)
    high = min((test.threshold for test, below in tests if below), default=math.inf)
    takes_missing = all(test.missing == answer for test, answer in tests)
    if low >= high:
        return f"{name} is missing"
    if low == -math.inf and high == math.inf:
        return f"{name} is not missing"
    if low == -math.inf:
        clause = f"{name} < {words(high)}"
    else:
        clause = (
            f"{name} >= {words(low)}"
            if high == math.inf
            else f"{words(low)} <= {name} < {words(high)}"
        )
    return f"({clause} or missing)" if takes_missing and tests[0][0].met_missing else clause


def _labels(column: Column, answers: Sequence[Answer]) -> str:
    assert column.labels is not None
    sets = [(set(test.places), answer) for test, answer in answers if isinstance(test, Among)]
    wanted = [codes for codes, answer in sets if answer]
    unwanted = {code for codes, answer in sets if not answer for code in codes}
    shown = sorted(set.intersection(*wanted) - unwanted if wanted else unwanted)
    labels = [str(for_print(column.labels[code])) for code in shown]
    listed = labels[0] if len(labels) == 1 else f"in {{{', '.join(labels)}}}"
    return f"{column.name} is {'' if wanted else 'not '}{listed}"


class Choice(NamedTuple):
    """With this `chance`, take the first action of `ranking` that the row allows."""

    chance: float
    ranking: tuple[int, ...]


class Leaf(NamedTuple):
    """It has several choices only where a budget does not stretch to all of its rows."""

    choices: tuple[Choice, ...]

    @classmethod
    def taking(cls, *ranking: int) -> "Leaf":
        return cls((Choice(1.0, ranking),))


class Split(NamedTuple):
    test: Test
    yes: "Node"
    no: "Node"


Node = Leaf | Split


class Rule(NamedTuple):
    """A leaf, the answers that lead to it, and the rows that give them."""

    answers: tuple[Answer, ...]
    leaf: Leaf
    rows: IntArray


def rules_of(
    node: Node, features: Features | None, rows: IntArray, answers: tuple[Answer, ...] = ()
) -> Iterator[Rule]:
    """Yield the rules in order. Without features, the rows are not sorted into them."""
    if isinstance(node, Leaf):
        yield Rule(answers, node, rows)
        return
    holds = np.ones(len(rows), dtype=bool) if features is None else node.test.holds(features, rows)
    yield from rules_of(node.yes, features, rows[holds], (*answers, (node.test, True)))
    yield from rules_of(node.no, features, rows[~holds], (*answers, (node.test, False)))


def first_allowed(ranking: Sequence[int], allowed: BoolArray | None, rows: IntArray) -> IntArray:
    """Return each row's first allowed action of the ranking, or `NOTHING`."""
    if allowed is None:
        return np.full(len(rows), ranking[0])
    possible = allowed[np.ix_(rows, np.asarray(ranking))]
    return np.where(possible.any(axis=1), np.asarray(ranking)[possible.argmax(axis=1)], NOTHING)


@dataclass(eq=False, repr=False)
class TreePolicy(LearnedPolicy):
    """Rules, of which exactly one applies to each row."""

    kind = "tree"
    root: Node

    def _chances(self, inputs: Inputs) -> FloatArray:
        features = inputs.features
        chances = np.zeros((len(features), len(self.schema.action_labels)))
        for _, leaf, rows in rules_of(self.root, features, np.arange(len(features))):
            for chance, ranking in leaf.choices:
                action = first_allowed(ranking, inputs.allowed, rows)
                chances[rows[action != NOTHING], action[action != NOTHING]] += chance
        return chances

    def apply(self, observations: Array) -> IntArray:
        """Return the number of each row's rule, for rows of the log that it was learned on."""
        features, rule = Features(self.schema, observations), np.arange(len(observations))
        for number, (_, _, rows) in enumerate(rules_of(self.root, features, rule.copy())):
            rule[rows] = number
        return rule

    def _rules(self) -> list[Rule]:
        return list(rules_of(self.root, None, np.arange(0)))

    def _label_columns(self) -> list[int]:
        tests = (test for rule in self._rules() for test, _ in rule.answers)
        return sorted({test.column for test in tests if isinstance(test, Among)})

    def heading(self) -> str:
        rules = self._rules()
        tests = dict.fromkeys(test for rule in rules for test, _ in rule.answers)
        unmet = [
            in_words([(test, test.missing)], self.schema)
            for test in tests
            if isinstance(test, Below) and not test.met_missing
        ]
        heading = f"A tree of {len(rules)} rule{'s' * (len(rules) > 1)}."
        heading += (
            " An action after 'else' is for rows that forbid those before it." * self.obeys_masks
        )
        return heading + f" A missing number counts as {'; '.join(unmet)}." * bool(unmet)

    def to_pandas(self) -> "pd.DataFrame":
        rows = [
            (in_words(answers, self.schema), self._action_in_words(leaf))
            for answers, leaf, _ in self._rules()
        ]
        return pd.DataFrame(rows, columns=["rule", self.schema.action_name])

    def _action_in_words(self, leaf: Leaf) -> str:
        labels, shown = self.schema.action_labels, _CHOICES_PRINTED if self.obeys_masks else 1
        texts = [
            ", else ".join(str(labels[action]) for action in ranking[:shown])
            for _, ranking in leaf.choices
        ]
        if len(texts) == 1:
            return texts[0]
        pairs = zip(leaf.choices, (f"({x})" if ", else" in x else x for x in texts), strict=True)
        return "at random " + "; ".join(f"{100 * c.chance:.3g}% {text}" for c, text in pairs)
