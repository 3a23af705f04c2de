"""A rule written as text, such as `treat if age > 60 else wait`.

Python's parser reads it, and nothing runs it: the few kinds of node below are applied to columns.
"""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray
from opegym_core.data.columns import find_column
from opegym_core.data.labels import UNSEEN, Matcher, places
from opegym_core.data.lazy import pd
from opegym_core.data.spaces import Finite, Space
from opegym_core.errors import OpegymError, listing, unknown

SYNTAX = (
    "A rule is like \"treat if age > 60 and ward in ('A', 'B') else wait\", with text in quotes and "
    "odd names of columns in `backticks`."
)
_LONGEST = 20_000
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`([^`]*)`""")
_CONSTANTS = {"true": True, "false": False}
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_ARITHMETIC = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}


class Expression:
    """A rule for these actions. A call with a data frame returns each row's action."""

    def __init__(self, text: str, actions: Space) -> None:
        self.text, self.actions = text, actions
        #: The column that each name for a pair of backticks stands for.
        self.quoted: dict[str, str] = {}
        if len(text) > _LONGEST:
            raise OpegymError(f"A rule has at most {_LONGEST:,} characters. Give a table instead.")
        try:
            self.tree = ast.parse(f"({_QUOTED.sub(self._as_name, text)}\n)", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            problem = getattr(error, "msg", "it is nested too deeply").partition(". ")[0]
            raise OpegymError(f"Cannot read the rule {text!r}: {problem}. {SYNTAX}") from error

    def _as_name(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        self.quoted[name := f"_column_{len(self.quoted)}_"] = match[1]
        return f" {name} "

    @property
    def names(self) -> list[str]:
        """The names that may be columns, which leaves out functions and the actions to take."""
        skipped, results = set[ast.AST](), [self.tree]
        for node in results:
            if isinstance(node, ast.IfExp):
                results += [node.body, node.orelse]
            elif self.label(node) is not None:
                skipped.add(node)
        nodes = list(ast.walk(self.tree))
        skipped |= {node.func for node in nodes if isinstance(node, ast.Call)}
        found = (x.id for x in nodes if isinstance(x, ast.Name) and x not in skipped)
        return [self.quoted.get(name, name) for name in found if name not in _CONSTANTS]

    def label(self, node: ast.expr) -> Any:
        """Return the action that a word or a constant spells, or None."""
        word = node.id if isinstance(node, ast.Name) else getattr(node, "value", None)
        if not isinstance(self.actions, Finite) or not isinstance(word, str | int | float):
            return None
        place = UNSEEN if word in self.quoted else Matcher(self.actions.labels).index(word)
        return None if place == UNSEEN else self.actions.labels[place]

    def __call__(self, frame: Any, is_whole: bool = False) -> Array:
        """Return the actions. In a frame that `is_whole`, text that no row has is an error."""
        try:
            with np.errstate(all="ignore"):
                return np.asarray(_OnFrame(self, frame, is_whole).action(self.tree).infer_objects())
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise OpegymError(f"In the rule {self.text!r}: {error}") from error


class _OnFrame:
    """The value of each part of a rule, on one frame's rows."""

    def __init__(self, rule: Expression, frame: Any, is_whole: bool) -> None:
        self._rule, self._frame, self._is_whole = rule, frame.reset_index(drop=True), is_whole

    def action(self, node: ast.expr) -> Any:
        if isinstance(node, ast.IfExp):
            return self._choice(node, self.action)
        if (label := self._rule.label(node)) is not None:
            return self._each(label)
        is_word = isinstance(node, ast.Name) and self._find(node.id) is None
        labels = getattr(self._rule.actions, "labels", None)
        if labels and (is_word or isinstance(node, ast.Constant)):
            raise unknown("action", self._text(node).strip("'"), labels)
        return self.value(node)

    def value(self, node: ast.expr) -> Any:
        """Return a Series with the value in each row."""
        match node:
            case ast.Constant(str() | int() | float() as constant):
                return self._each(constant)
            case ast.Name(name) if name in _CONSTANTS:
                return self._each(_CONSTANTS[name])
            case ast.Name(name):
                return self._column(name)
            case ast.IfExp():
                return self._choice(node, self.value)
            case ast.BoolOp(op, parts):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return self._each(reduce(join, map(self._flags, parts)))
            case ast.UnaryOp(ast.Not(), part):
                return self._each(~self._flags(part))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, part):
                return self._numbers(part) * (-1 if isinstance(op, ast.USub) else 1)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self._numbers(left), self._numbers(right))
            case ast.Compare(first, ops, others):
                links = map(self._compared, [first, *others], ops, others)
                return self._each(reduce(operator.and_, links))
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as parts, []):
                return reduce(
                    np.minimum if name == "min" else np.maximum, map(self._numbers, parts)
                )
            case ast.Call(ast.Name("abs" | "round" as name), [part], []):
                return (np.abs if name == "abs" else np.round)(self._numbers(part))
        raise OpegymError(
            f"Cannot use {self._text(node)!r}. A rule may have if and else, and, or, not, "
            "comparisons, in, is None, arithmetic, min, max, abs and round."
        )

    def _choice(self, node: ast.IfExp, of: Callable[[ast.expr], Any]) -> Any:
        sides = (np.asarray(of(side), dtype=object) for side in (node.body, node.orelse))
        return self._each(np.where(self._flags(node.test), *sides)).infer_objects()

    def _compared(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> BoolArray:
        """Return a comparison's flags. A gap is equal to nothing, and neither above nor below."""
        match op, right:
            case (ast.Eq() | ast.NotEq() | ast.Is() | ast.IsNot(), ast.Constant(None)):
                found = self.value(left).isna().to_numpy()
            case (ast.In() | ast.NotIn(), ast.Tuple(items) | ast.List(items) | ast.Set(items)):
                found = np.any([self._equal(left, item) for item in items], axis=0)
            case (ast.Eq() | ast.NotEq(), _) | (ast.In() | ast.NotIn(), ast.Constant()):
                found = self._equal(*sorted([left, right], key=_is_constant))
            case _ if type(op) in _ORDERS:
                sides = (self._ordered(left, right), self._ordered(right, left))
                found = _ORDERS[type(op)](*sides)
            case _:
                raise OpegymError(
                    "'in' needs a list in brackets, and 'is' needs None, which is a gap."
                )
        is_negated = isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot)
        flags: BoolArray = self._each(found).fillna(False).to_numpy(bool)
        return ~flags if is_negated else flags

    def _equal(self, left: ast.expr, right: ast.expr) -> BoolArray:
        """Return where two parts are equal. A constant finds its label however that is spelt."""
        one, other = self.value(left), self.value(right)
        if not _is_constant(right) or (_is_numeric(one) and _is_numeric(other)):
            if not _is_numeric(one):
                one, other = one.astype(object), other.astype(object)
            return np.asarray((one == other).fillna(False), dtype=bool)
        codes, known = pd.factorize(one)
        place = Matcher(known.tolist()).index(other[:1].tolist()[0])
        if place == UNSEEN and self._is_whole:
            raise OpegymError(
                f"No row has {self._text(right)} in {self._text(left)}, which holds "
                f"{listing(known.tolist(), 8)}."
            )
        return np.asarray((codes == place) & (place != UNSEEN))

    def _ordered(self, node: ast.expr, other: ast.expr) -> Any:
        """Return one side of an inequality. Text has an order only as dates or ordered categories."""
        if isinstance(node, ast.Constant):
            return node.value
        values = self.value(node)
        is_ranked = getattr(values.dtype, "ordered", False) or values.dtype.kind in "mM"
        if is_ranked or not isinstance(getattr(other, "value", None), str):
            return values if is_ranked else self._numbers(node)
        dates = pd.to_datetime(values.astype(str), format="ISO8601", errors="coerce")
        if _is_numeric(values) or (dates.isna() & values.notna()).any():
            raise OpegymError(
                f"{self._text(node)} has no order in which to place {self._text(other)}."
            )
        return dates

    def _numbers(self, node: ast.expr) -> Any:
        values = self.value(node)
        numbers = (
            pd.to_numeric(values.astype(object), errors="coerce")
            if not _is_numeric(values)
            else values
        )
        self._refuse(node, values[numbers.isna() & values.notna()], "numbers")
        return numbers.astype(np.float64)

    def _flags(self, node: ast.expr) -> BoolArray:
        values = self.value(node)
        if values.dtype == bool:
            return np.asarray(values)
        found = places(range(2), values)
        self._refuse(node, values[(found == UNSEEN) & values.notna()], "true or false")
        return np.asarray(found == 1)

    def _refuse(self, node: ast.expr, wrong: Any, kind: str) -> None:
        if len(wrong):
            raise OpegymError(f"{self._text(node)} must hold {kind}; found {wrong.tolist()[0]!r}.")

    def _find(self, name: str) -> str | None:
        return find_column(list(self._frame), self._rule.quoted.get(name, name))

    def _column(self, name: str) -> Any:
        if (found := self._find(name)) is None:
            error = unknown("column", self._rule.quoted.get(name, name), self._frame)
            raise OpegymError(f"{error} A rule cannot read the reward, and text needs quotes.")
        return self._frame[found]

    def _each(self, values: Any) -> Any:
        return pd.Series(values, index=self._frame.index)

    def _text(self, node: ast.expr) -> str:
        quoted = self._rule.quoted
        return re.sub(r"\w+", lambda word: quoted.get(word[0], word[0]), ast.unparse(node))


def _is_constant(node: ast.expr) -> bool:
    return all(x.id in _CONSTANTS for x in ast.walk(node) if isinstance(x, ast.Name))


def _is_numeric(values: Any) -> bool:
    return bool(values.dtype.kind in "biuf")


def is_rule(text: str, columns: Sequence[str], actions: Space) -> bool:
    """Return whether a policy's text is a rule, and not a name such as low-dose or p(treat)."""
    matcher = Matcher(getattr(actions, "labels", ()))

    def is_known(name: str) -> bool:
        return matcher.index(name) != UNSEEN or find_column(columns, name) is not None

    if is_known(text) or all(map(is_known, re.split("[,:]", text))):
        return False
    if re.search(r"\s(if|else)\b|^if\s|[<>`?]|[=!]=", text):
        return True
    try:
        rule = Expression(text, actions)
    except OpegymError:
        return False
    is_compound = not isinstance(rule.tree, ast.Name | ast.Tuple)
    return is_compound and any(find_column(columns, name) for name in rule.names)
