"""What `opegym` exports is typed, complete, and loaded only when it is used."""

import inspect
import re
import typing

import pytest

import opegym
from opegym import logs
from opegym_core.files.reading.declarations import KEYWORDS
from opegym_evaluators import options
from opegym_evaluators.estimators.methods import METHODS
from support import run_python

FUNCTIONS = [name for name in opegym.__all__ if name.islower()]
#: Results hold these for opegym's own use, and no page or docstring offers them.
INTERNAL = {
    *(
        "Backtest",
        "Region",
        "Doubt",
        "Provenance",
        "Schema",
        "Precision",
        "BiasBound",
        "WeightSummary",
    ),
    *("Clusters", "Cells", "Numbering", "Pairs", "Summary"),
    *("Cap", "Estimand", "Folded"),
    *("Censoring", "Propensities", "QFunction"),
}


def classes_in(hint):
    parts = hint if isinstance(hint, list) else typing.get_args(hint)
    own = typing.get_origin(hint) or hint
    found = {own} if inspect.isclass(own) and own.__module__.startswith("opegym") else set()
    return found.union(*map(classes_in, parts))


def handed_out(thing):
    """Return the types that a function returns, or that a class's public members hold or return."""
    hints = typing.get_type_hints(thing)
    if not inspect.isclass(thing):
        return [hints["return"]]
    for name, member in inspect.getmembers_static(thing):
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("opegym")
        if is_ours and (name == "__init__" or not name.startswith("_")):
            hints[name] = typing.get_type_hints(function).get("return")
    return [hint for name, hint in hints.items() if not name.startswith("_")]


@pytest.mark.parametrize("name", [*opegym.__all__, "RecordCallback"])
def test_hints_resolve_and_name_only_exported_classes(name):
    if name == "RecordCallback":
        pytest.importorskip("stable_baselines3")
    found = classes_in(handed_out(getattr(opegym, name)))
    hidden = {x.__name__ for x in found if getattr(opegym, x.__name__, None) is not x}
    assert hidden <= INTERNAL


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"to_minari"}))  # Those are Minari's.
def test_keywords_are_typed(name):
    function = getattr(opegym, name)
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            (keywords,) = typing.get_args(typing.get_type_hints(function)[parameter.name])
            assert typing.is_typeddict(keywords)


def test_the_typed_keywords_are_those_that_are_accepted():
    assert set(logs.Keywords.__annotations__) == set(KEYWORDS)
    assert set(typing.get_args(options.MethodName)) == {"auto", *METHODS}
    for name in ("evaluate", "compare", "report", "return_distribution", "observation_table"):
        named = set(inspect.signature(getattr(opegym, name)).parameters) & set(options.NAMES)
        assert sorted([*named, *options.Keywords.__annotations__]) == sorted(options.NAMES)


def test_an_unknown_name_is_missing_and_the_others_are_listed():
    assert not hasattr(opegym, "evalute")
    assert set(opegym.__all__) <= set(dir(opegym))


LOADED = """
import sys
def loaded(*names):
    print(sorted(set(names) & set(sys.modules)))
import gymnasium as gym
import opegym
loaded("torch", "numba", "sklearn", "matplotlib", "pandas", "pyarrow", "scipy")
env = opegym.RecordTrajectories(gym.make("Maintenance-POMDP-v0"))
opegym.collect(env.env, "uniform", 5, seed=0).save("0.parquet")
opegym.read_log("0.parquet"), opegym.scan_log(".")
loaded("opegym_evaluators")
from opegym import *
loaded("torch")
"""


@pytest.mark.slow
def test_each_step_loads_only_what_it_needs(tmp_path):
    run = run_python("-c", LOADED, cwd=tmp_path)
    assert run.stdout.split() == ["[]"] * 3, run.stderr


def test_the_list_of_commands_loads_none_of_them():
    run = run_python("-X", "importtime", "-m", "opegym", "--help")
    assert "evaluate" in run.stdout
    assert not re.search(r"opegym_evaluators|pyarrow|pandas", run.stderr)
