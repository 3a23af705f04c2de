import itertools
import os
import signal

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import studies
from opegym.studies import improvement, problems, pure_noise, runner
from opegym.studies.generator import FAMILIES, improving


@pytest.mark.parametrize("name", studies.STUDIES)
@pytest.mark.slow
def test_each_study_writes_its_tables_and_plot(cli, tmp_path, name):
    only = [
        word
        for pair in runner.find(name).cases[0].items()
        for word in ("--only", "{}={}".format(*pair))
    ]
    run = cli("study", name, "--replications", 2, "--workers", 1, "-o", tmp_path, *only)
    assert run.status == 0, run.err
    assert set(pd.read_csv(tmp_path / f"{name}.csv").replication) == {0, 1}
    assert len(pd.read_csv(tmp_path / f"{name}-summary.csv"))
    assert (tmp_path / f"{name}.png").stat().st_size > 5000


@pytest.mark.slow
def test_the_table_follows_the_seed_and_not_the_workers():
    one, two, other = (
        opegym.study("fixed-loggers", replications=3, workers=w, seed=s).table
        for w, s in ((1, 0), (2, 0), (1, 1))
    )
    assert one.equals(two)
    assert not one.equals(other)


@pytest.mark.slow
def test_a_cluster_gives_the_same_table(scheduler):
    here, there = (
        opegym.study("fixed-loggers", replications=3, **where).table
        for where in ({"workers": 1}, {"scheduler": scheduler})
    )
    assert here.equals(there)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [False, True])
def test_a_study_finishes_if_a_worker_is_killed(request, tmp_path, cluster):
    mark, parent = tmp_path / "killed", os.getpid()

    def dies_once(log, policy):
        if os.getpid() != parent and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return log.reward.mean(), -9, 9

    common = {"replications": 4, "only": {"scenario": "nonstationary"}, "estimator": dies_once}
    where = {"scheduler": request.getfixturevalue("scheduler")} if cluster else {"workers": 2}
    survived = opegym.study("trust", **common, **where).table.drop(columns="seconds")
    assert mark.exists()
    assert survived.equals(opegym.study("trust", **common, workers=1).table.drop(columns="seconds"))


def test_the_best_policy_without_memory_matches_a_search_of_them_all():
    env = gym.make("Maintenance-POMDP-v0", horizon=3, fix_success=0.7, fix_cost=4)
    choices = itertools.product(range(2), repeat=6)
    values = [opegym.true_value(env, np.eye(2)[np.reshape(each, (3, 2))]) for each in choices]
    assert problems.best_without_memory(env.unwrapped.model) == pytest.approx(max(values))
    usual = gym.make("Maintenance-POMDP-v0").unwrapped.model
    assert problems.best_without_memory(usual) == pytest.approx(-12, abs=0.005)


@pytest.mark.parametrize("draw", [pure_noise.tables, pure_noise.hidden_state, pure_noise.features])
def test_in_pure_noise_the_best_policy_gains_nothing(draw):
    problem = draw(np.random.default_rng(0))
    assert problem.oracle.best() == pytest.approx(problem.truth)
    assert problem.oracle.logger_values() == pytest.approx(problem.truth)
    assert problem.log.reward.std() > 0


def test_a_refusal_counts_against_improve_only_on_the_kinds_that_it_should_take(monkeypatch):
    def refuse(log, seed):
        raise opegym.OpegymError("No.")

    monkeypatch.setattr(improving, "improve", refuse)
    rows = [
        {"scenario": name, "source": "tables"} | improving.replicate({"scenario": name}, rng)[0]
        for name, rng in zip(("pending", "dose"), np.random.default_rng(0).spawn(2), strict=True)
    ]
    summary = improvement.summarise(pd.DataFrame(rows))
    total = summary.set_index("scenario").loc[improving.ALL]
    assert (total.logs, total.left_out, total.refused) == (1, 1, 1)
    assert (total.supported, total.share_of_best_gain) == (0, 0)
    assert improvement.plot(summary).axes


def test_the_summary_of_gains_counts_each_share_over_its_own_logs():
    columns = ["kind", "supported", "covered", "safe", "value", "best", "spread"]
    rows = [
        ("answerable", True, True, True, 10.0, 20.0, 10.0),
        ("answerable", True, False, False, 1.0, 1.0, 1.0),
        ("answerable", False, True, False, 0.0, 1.0, 1.0),
        ("unrevealable", True, False, True, -2.0, -1.0, 1.0),
    ]
    table = pd.DataFrame(rows, columns=columns).assign(
        scenario="some", source="development", setting="table", route="table", logger=0.0
    )
    expected = {
        "supported": 2 / 3,
        "covered": 1 / 2,
        "covered_on_all_logs": 1 / 3,
        "safe_and_worse": 1 / 4,
        "share_of_best_gain": 2 / 4,
        "share_if_safe": 1 / 4,
    }
    total = improving.summarise(table).set_index("scenario").loc[improving.ALL]
    assert total[list(expected)].to_dict() == pytest.approx(expected)


def test_a_gain_on_a_learning_logger_is_graded_against_its_later_episodes():
    drawn = (FAMILIES["rare-rewards"].draw(np.random.default_rng(seed)) for seed in range(100))
    problem = next(p for p in drawn if p.traits["learns"] and p.traits["propensities"])
    values = problem.oracle.logger_values()
    later = values[-opegym.improve(problem.log).scored_on :].mean()
    assert improving.graded(problem)["logger"] == pytest.approx(later)
    assert later != pytest.approx(values.mean())
