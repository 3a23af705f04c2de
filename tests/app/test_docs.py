"""The README's code, the docs' code and the examples all run."""

import importlib.util
import re
import shlex

import pytest

import opegym
from support import ROOT, run_python

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
TUTORIALS = sorted(DOCS.glob("tutorials/*.md"))
OPTIONAL = {name: name for name in ("stable_baselines3", "minari", "dask")} | {"simulator": "torch"}

# What each tutorial's words say of its results. These lines run after its code.
CONCLUSIONS = {
    "estimator.md": """
errors = result.to_pandas(by="problem").set_index(["problem", "estimator"]).rmse
assert errors["long-mdp", "mine"] < errors["long-mdp", "wpdis"] / 3
assert errors["maintenance-expert", "mine"] > 0.3
assert (result.summary.failed == 0).all()
""",
    "checkpoints.md": """
assert leader == max(real, key=real.get)
best = ranked.estimates[leader]
assert best.method == "simulator" and real[leader] in best.interval
""",
    "csv.md": """
means = visits.groupby("care").outcome.mean()
assert means["treat"] < means["wait"]
assert ranked.deploy == "severe only" and ("everyone", "nobody") in ranked.real_differences
assert 0 in close_call.interval
assert better.safe and true_gain in better.gain.interval
assert true_gain > np.mean(effect * severe) - np.mean(effect * treated)
assert list(opegym.load_policy("policy.json").act(patients)) == ["wait", "treat", "treat"]
""",
    "visits.md": """
assert found.safe and true_gain in found.gain.interval
assert simple.safe and true_simple_gain in simple.gain.interval
ill = pd.DataFrame({"severity": 1.0, "toxicity": [0.1, 1.4, 0.1], "step": [2, 9, 11]})
assert list(found.policy.act(ill)) == ["drug", "rest", "rest"]
""",
    "confounded.md": """
assert plain.verdict == "doubtful" and truth not in plain.interval
assert (estimate.verdict, estimate.method) == ("supported", "latent") and truth in estimate.interval
assert better.safe and true_gain in better.gain.interval
assert regret["soft"] < regret["none"] < regret["naive"]
""",
}


def skip_without_extras(code):
    for word, name in OPTIONAL.items():
        if word in code and importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed.")


def run_code_on(page, folder, afterwards=""):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    skip_without_extras(code)
    run = run_python("-c", code + afterwards, cwd=folder)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python\n" in p.read_text()], ids=lambda p: p.name
)
def test_code_on_page(page, tmp_path):
    run_code_on(page, tmp_path)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda path: path.name)
@pytest.mark.slow
def test_tutorial_runs_and_concludes_rightly(page, tmp_path):
    run_code_on(page, tmp_path, CONCLUSIONS[page.name])


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
@pytest.mark.slow
def test_example(example, tmp_path):
    skip_without_extras(example.read_text())
    run = run_python(example, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert run.stdout
    assert "In the interval: False" not in run.stdout


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_commands_on_their_page_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^opegym (.*)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        assert cli(*shlex.split(line)).status == 0, line


def test_the_references_are_complete():
    api, index = ((DOCS / name).read_text() for name in ("api.md", "index.md"))
    entries = " ".join(re.findall(r"<!-- docstrings: (.*?) -->", api, re.DOTALL))
    assert set(re.findall(r"opegym\.(\w+)", entries)) == {*opegym.__all__, "RecordCallback"}
    pages = [page.relative_to(DOCS).as_posix() for page in PAGES[1:] + TUTORIALS]
    assert [page for page in pages if f"({page})" not in index] == ["index.md"]
