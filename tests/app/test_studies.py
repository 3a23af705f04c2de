import os
import signal

import pandas as pd
import pytest

import opegym
from opegym import studies


@pytest.mark.parametrize("name", studies.STUDIES)
@pytest.mark.slow
def test_each_study_writes_its_tables_and_plot(cli, tmp_path, name):
    only = [
        word
        for pair in studies.find(name).cases[0].items()
        for word in ("--only", "{}={}".format(*pair))
    ]
    run = cli("study", name, "--replications", 2, "--workers", 1, "-o", tmp_path, *only)
    assert run.status == 0, run.err
    assert set(pd.read_csv(tmp_path / f"{name}.csv").replication) == {0, 1}
    assert len(pd.read_csv(tmp_path / f"{name}-summary.csv"))
    assert (tmp_path / f"{name}.png").stat().st_size > 5000


def test_the_table_follows_the_seed_and_not_the_workers():
    one, two, other = (
        opegym.study("fixed-loggers", replications=3, workers=w, seed=s).table
        for w, s in ((1, 0), (2, 0), (1, 1))
    )
    assert one.equals(two)
    assert not one.equals(other)


def test_a_cluster_gives_the_same_table(scheduler):
    here, there = (
        opegym.study("fixed-loggers", replications=3, **where).table
        for where in ({"workers": 1}, {"scheduler": scheduler})
    )
    assert here.equals(there)


@pytest.mark.parametrize("cluster", [False, True])
def test_a_study_finishes_if_a_worker_is_killed(request, tmp_path, cluster):
    mark, parent = tmp_path / "killed", os.getpid()

    def dies_once(log, policy):
        if os.getpid() != parent and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return log.reward.mean(), -9, 9

    common = {"replications": 4, "only": {"scenario": "tiny"}, "estimator": dies_once}
    where = {"scheduler": request.getfixturevalue("scheduler")} if cluster else {"workers": 2}
    survived = opegym.study("trust", **common, **where).table
    assert mark.exists()
    assert survived.equals(opegym.study("trust", **common, workers=1).table)
