"""Small logs wait for no library that they do not need."""

import opegym
from support import maintenance, run_python

SCRIPT = """
import contextlib, sys, typer
unavoidable = set(sys.modules)  # An old Typer loads Rich itself.
from opegym.cli import main

for flags in ([], ["--method", "pdis"]):
    sys.argv[2:] = [sys.argv[2], "--policy", "uniform", *flags]
    with contextlib.suppress(SystemExit):
        main()
print({"numba", "sklearn", "scipy.stats", "matplotlib", "rich", "torch"} & set(sys.modules) - unavoidable)
"""


def test_a_small_confounded_log_loads_nothing_heavy(tmp_path):
    opegym.collect(maintenance(), "expert", 500, seed=0).save(tmp_path / "log.parquet")
    run = run_python("-c", SCRIPT, "evaluate", tmp_path / "log.parquet")
    assert "method latent" in run.stdout
    assert "method pdis" in run.stdout
    assert run.stdout.endswith("\nset()\n")
