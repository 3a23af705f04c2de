import pytest

from support import run_python

LOOP = """
from opegym_core.arrays import lazily

@lazily(error_model="numpy")
def divide(a, b):
    return a / b

print(divide(1.0, 0.0), len(divide._compiled.signatures))
"""


@pytest.mark.slow
@pytest.mark.parametrize("writable", ["install", "home", None])
def test_loops_compile_and_are_cached_wherever_they_can_be(writable, tmp_path, monkeypatch):
    install, home = tmp_path / "install", tmp_path / "home"
    install.mkdir()
    (install / "loop.py").write_text(LOOP)
    # A file in a folder's place stops even root, who ignores permissions.
    if writable != "install":
        (install / "__pycache__").touch()
    if writable != "home":
        home.touch()
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(home))
    run = run_python(install / "loop.py")
    assert (run.stdout, run.stderr) == ("inf 1\n", "")
    cached_in = {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nbi")}
    assert cached_in == {writable} - {None}


LAZY = """
import sys
import numpy as np
from opegym_core.arrays import for_rows, lazily

@lazily()
def loop(values):
    return 2 * values[0]

for rows in (60_000, 60_000):
    print(for_rows(loop, rows)(np.ones(rows)), "numba" in sys.modules)
"""


def test_numba_is_loaded_only_for_many_rows_and_lazy_loops_are_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    (tmp_path / "lazy.py").write_text(LAZY)
    run = run_python(tmp_path / "lazy.py")
    assert (run.stdout, run.stderr) == ("2.0 False\n2.0 True\n", "")
    assert len(list(tmp_path.rglob("*.nbi"))) == 1


UNCOMPILED = """
import gymnasium as gym, opegym
env = gym.make("Maintenance-POMDP-v0")
log = opegym.collect(env, "expert", 9000, seed=0)
print(opegym.evaluate(log, "never-fix", method="latent").value)
print(len(opegym.collect(gym.make("Nonstationary-MDP-v0"), "ucb-vi", 5, seed=0)))
"""


@pytest.mark.slow
def test_numbas_switch_for_debugging_breaks_nothing(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    run = run_python("-c", UNCOMPILED)
    assert [float(x) for x in run.stdout.split()] == pytest.approx([-55.4, 5], abs=2), run.stderr
