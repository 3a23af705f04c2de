"""Every exported name has a full docstring, whose examples give the results that they show."""

import doctest
import importlib.util
import inspect
import re

import pytest

import opegym
from opegym_core.files.reading.declarations import KEYWORDS
from opegym_evaluators import options

#: Users get these from a function, whose example shows them, and do not make them.
RESULTS = {
    *(
        "BanditRun",
        "BasePolicy",
        "Batch",
        "Box",
        "Check",
        "Comparison",
        "Dataset",
        "EpisodesNeeded",
    ),
    *(
        "CurvePoint",
        "Exploration",
        "Finite",
        "Gap",
        "Group",
        "GuardrailResult",
        "History",
        "Improvement",
    ),
    *("Interval", "LatentFit", "LogInfo", "NotApplicableError", "Notice", "Nuisances"),
    *("Premise", "Product", "Report", "ReturnDistribution", "Score", "ScoredRule", "ShardedLog"),
    *("Simulator", "StudyResult", "BenchmarkResult", "Learner"),
}
NAMES = sorted({*opegym.__all__, "RecordCallback"} - RESULTS)
EXTRAS = {
    "RecordCallback": "stable_baselines3",
    "from_sb3": "stable_baselines3",
    "load_checkpoints": "stable_baselines3",
    "fit_simulator": "torch",
    "from_minari": "minari",
    "to_minari": "minari",
}


def exported(name):
    if name in EXTRAS and importlib.util.find_spec(EXTRAS[name]) is None:
        pytest.skip(f"{EXTRAS[name]} is not installed.")
    return getattr(opegym, name)


@pytest.mark.parametrize("name", NAMES)
def test_docstring_has_its_sections(name):
    thing = exported(name)
    sections = re.findall(r"^(.+)\n-{3,}$", inspect.cleandoc(thing.__doc__), re.MULTILINE)
    required = {"Examples"} if inspect.isclass(thing) else {"Parameters", "Returns", "Examples"}
    assert required <= set(sections)


@pytest.mark.parametrize("name", sorted(RESULTS))
def test_a_result_says_what_it_is(name):
    # A dataclass without a docstring is given its signature for one.
    assert not (vars(exported(name))["__doc__"] or name + "(").startswith(name + "(")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_examples_give_what_they_show(name):
    # The finder also visits a class's methods. Empty globals make each example do its own imports.
    tests = doctest.DocTestFinder().find(exported(name), name, globs={"__name__": "__main__"})
    assert any(example.want for test in tests for example in test.examples)
    runner, failures = doctest.DocTestRunner(verbose=False), []
    for test in tests:
        runner.run(test, out=failures.append)
    assert not failures, "".join(failures)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("evaluate", options.NAMES), ("read_log", KEYWORDS)],
)
def test_every_keyword_is_described(name, keywords):
    entries = re.findall(r"^(\w[\w, ]*) : ", inspect.getdoc(exported(name)), re.MULTILINE)
    assert set(keywords) <= set(", ".join(entries).split(", "))
