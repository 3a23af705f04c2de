"""A policy that asks a few questions of each row, and prints as rules."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.questions import Among, Answer, Below, Features, Test, in_words
from opegym_core.policies.learned.schema import Schema

if TYPE_CHECKING:
    import pandas as pd

NOTHING = -1
_CHOICES_PRINTED = 4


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


class TreePolicy(LearnedPolicy):
    """Rules, of which exactly one applies to each row."""

    kind = "tree"
    uses_step = False

    def __init__(self, schema: Schema, root: Node, *, obeys_masks: bool = False) -> None:
        super().__init__(schema, obeys_masks=obeys_masks)
        self.root = root

    def _chances(self, inputs: Inputs) -> FloatArray:
        features = Features(self.schema, inputs.rows, inputs.values)
        chances = np.zeros((len(features), len(self.schema.action_labels)))
        for _, leaf, rows in rules_of(self.root, features, np.arange(len(features))):
            for chance, ranking in leaf.choices:
                action = first_allowed(ranking, inputs.allowed, rows)
                chances[rows[action != NOTHING], action[action != NOTHING]] += chance
        return chances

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
        return heading + f" A missing number counts as {'; '.join(unmet)}." * bool(unmet)

    def to_pandas(self) -> "pd.DataFrame":
        import pandas as pd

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
        pairs = zip(leaf.choices, texts, strict=True)
        return "at random " + "; ".join(f"{100 * c.chance:.3g}% {text}" for c, text in pairs)

    def _contents(self) -> dict[str, Any]:
        return {"root": _to_json(self.root)}

    @classmethod
    def _from_contents(cls, schema: Schema, contents: Mapping[str, Any]) -> Self:
        return cls(schema, _from_json(contents["root"], schema))


def _to_json(node: Node) -> dict[str, Any]:
    if isinstance(node, Leaf):
        return {"choices": [choice._asdict() for choice in node.choices]}
    test = node.test._asdict()
    if isinstance(node.test, Below):  # JSON has no infinity, which asks if there is a number.
        test["threshold"] = repr(node.test.threshold)
    return {**test, "yes": _to_json(node.yes), "no": _to_json(node.no)}


def _from_json(data: Mapping[str, Any], schema: Schema) -> Node:
    if "choices" in data:
        actions = len(schema.action_labels)
        choices = [
            Choice(float(c["chance"]), places_in(c["ranking"], actions)) for c in data["choices"]
        ]
        require_chances([choice.chance for choice in choices])
        return Leaf(tuple(choices))
    (column,) = places_in([data["column"]], len(schema.columns))
    test: Test
    if "places" in data:
        test = Among(column, places_in(data["places"], len(schema.columns[column].labels or ())))
    else:
        test = Below(column, float(data["threshold"]), data["missing"], data["met_missing"])
    return Split(test, _from_json(data["yes"], schema), _from_json(data["no"], schema))


def places_in(places: Sequence[Any], count: int) -> tuple[int, ...]:
    """Return places that were read from a file, once they are shown to be among `count`."""
    if not places or not all(isinstance(place, int) and 0 <= place < count for place in places):
        raise ValueError(f"expected places from 0 to {count - 1}, and found {places}")
    return tuple(places)


def require_chances(chances: Sequence[float]) -> None:
    if not (np.isclose(sum(chances), 1) and min(chances) >= 0):
        raise ValueError(f"expected chances that sum to 1, and found {chances}")
