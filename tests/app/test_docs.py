"""The README's code, the docs' code and the examples all run."""

import importlib.util
import re

import pytest

import opegym
from opegym_evaluators.options import NAMES
from support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {name: name for name in ("stable_baselines3", "minari", "dask")} | {"simulator": "torch"}


def skip_without_extras(code):
    for word, name in OPTIONAL.items():
        if word in code and importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed.")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python\n" in p.read_text()], ids=lambda p: p.name
)
def test_code_on_page(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    skip_without_extras(code)
    run = run_python("-c", code, cwd=tmp_path)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
@pytest.mark.slow
def test_example(example, tmp_path):
    skip_without_extras(example.read_text())
    run = run_python(example, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert run.stdout
    assert "In the interval: False" not in run.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_commands_on_their_page_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^opegym (.*)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        assert cli(*line.split()).status == 0, line


def test_the_references_are_complete():
    api, index = ((ROOT / "docs" / name).read_text() for name in ("api.md", "index.md"))
    names = [*opegym.__all__, *NAMES]
    assert [name for name in names if not re.search(rf"[` ]{name}[`(=]", api)] == []
    assert [page.name for page in PAGES[1:] if f"({page.name})" not in index] == ["index.md"]
