import os
from typing import NamedTuple

import pytest
from hypothesis import settings

# Tests already run in parallel, and threads on top of that only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process."""
    from opegym.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["opegym", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Run(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def brief_training(monkeypatch):
    """For tests of what the simulator does, and not of how well its networks learn."""
    from opegym_evaluators.nuisance.simulator import dynamics

    monkeypatch.setattr(dynamics, "_FEWEST_UPDATES", 200)
    monkeypatch.setattr(dynamics, "_MOST_UPDATES", 200)


@pytest.fixture(scope="session")
def scheduler():
    """The address of a real Dask cluster with two worker processes, on loopback."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        yield cluster.scheduler_address
