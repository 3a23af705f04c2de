"""The benchmark scores any estimator fairly, on problems that do not change."""

import hashlib
import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from opegym.studies.suite import VERSION

PROBLEMS = opegym.benchmark_problems()
PINNED = Path(__file__).parents[1] / "stored" / f"benchmark-{VERSION}.json"


def fingerprint(problem):
    """Return a digest of a log's actions and lengths, and figures that rounding may move a little."""
    log = problem.log()
    chances = [opegym.TargetRows(log, x).logged().mean() for x in problem.targets.values()]
    propensity = 0 if log.propensity is None else log.propensity.mean()
    whole_numbers = np.concatenate([log.action, log.lengths]).astype("<i8")
    return {
        "track": problem.track,
        "digest": hashlib.sha256(whole_numbers.tobytes()).hexdigest()[:16],
        "means": [
            float(x) for x in (log.observation.mean(), log.reward.mean(), propensity, *chances)
        ],
        "truths": list(problem.truths.values()),
    }


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_problem_is_as_its_version_pinned_it(name):
    found, pinned = fingerprint(PROBLEMS[name]), json.loads(PINNED.read_text())[name]
    assert (found["track"], found["digest"]) == (pinned["track"], pinned["digest"])
    assert found["means"] == pytest.approx(pinned["means"], rel=1e-4, abs=1e-6)
    assert found["truths"] == pytest.approx(pinned["truths"], rel=1e-3)
    errors = [getattr(x, "standard_error", 0) for x in found["truths"]]
    assert max(errors) < 0.01 * np.ptp(found["truths"])


def test_the_set_is_whole():
    assert list(PROBLEMS) == list(json.loads(PINNED.read_text()))
    assert len(PROBLEMS) >= 20
    tracks = ["clean", "long", "hidden state", "confounded", "adaptive", "spoiled"]
    assert list(dict.fromkeys(x.track for x in PROBLEMS.values())) == tracks


@pytest.fixture(scope="module")
def arms():
    """Three arms that pay 0, 1 and 4."""
    model = opegym.TabularModel(
        start=[1], transitions=[[[1]] * 3], rewards=[[0, 1, 4]], reward_noise=1, horizon=1
    )
    targets = {name: np.eye(3)[[arm]] for arm, name in enumerate("abc")}
    return opegym.Problem("arms", gym.make("Tabular-v0", model=model), "uniform", 300, targets)


def saying(*answers):
    return lambda log, policy: answers[opegym.TargetRows(log, policy).sample()[0]]


def run(estimators, problems, **options):
    return opegym.benchmark(estimators, problems, **{"replications": 2, "workers": 1} | options)


def test_the_measures_of_known_answers(arms):
    answers = saying((0, (-1, 1)), (3, 2.5, 3.5), None)
    found = run({"some": answers}, arms).summary.iloc[0]
    expected = {
        "rmse": math.sqrt((0 + 0.5**2 + 1) / 3),
        "coverage": 1 / 2,
        "width": 1.5 / 4,
        "answered": 2 / 3,
        "confidently_wrong": 1 / 3,
        "rank_correlation": -0.5,
        "regret": 3 / 4,
        "rmse_se": 0,
    }
    assert found[list(expected)].to_dict() == pytest.approx(expected)


def test_a_refusal_is_never_better_than_the_wildest_answer(arms):
    answers = {
        "wild": saying(0, 1, -1e9),
        "silent": saying(0, 1, math.nan),
        "mute": saying(*[None] * 3),
    }
    found = run(answers, arms).summary.set_index("estimator")
    assert found.rmse.tolist() == pytest.approx([3**-0.5, 3**-0.5, 1])
    assert found.regret.tolist() == [0.75, 0.75, 1]
    assert found.coverage.isna().all()
    assert found.confidently_wrong.isna().tolist() == [True, True, False]


def test_the_standard_error_is_that_of_the_replications(arms):
    result = run({"mean": lambda log, policy: log.reward.mean()}, arms, replications=5)
    squares = (result.to_pandas().eval("(error / 4) ** 2")).to_numpy().reshape(5, 3).mean(axis=1)
    rmse, found = squares.mean() ** 0.5, result.summary.iloc[0]
    assert (found.rmse, found.rmse_se) == pytest.approx(
        (rmse, squares.std(ddof=1) / 5**0.5 / 2 / rmse)
    )


def test_names_estimators_and_functions_get_the_same_logs(arms):
    class Weighted(opegym.Estimator):
        def estimate(self, data, nuisances):
            return data.mean(lambda batch: nuisances.ratio(batch) * batch.log.reward)

    def weighted(log, policy):
        return np.mean(opegym.TargetRows(log, policy).logged() / log.propensity * log.reward)

    table = run({"name": "is", "class": Weighted(), "function": weighted}, arms).to_pandas()
    values = table.pivot(index=["replication", "target"], columns="estimator", values="value")
    assert np.ptp(values.to_numpy(), axis=1) == pytest.approx(0, abs=1e-9)
    log = arms.log(replication=1)
    assert values.name[1, "c"] == pytest.approx(weighted(log, arms.targets["c"]))
    assert (log.info.environment, log.hidden_state) == (None, None)


def test_a_crash_is_a_failure_and_the_rest_goes_on(arms):
    result = run(
        {"crash": lambda log, policy: 1 / 0, "odd": saying(*[(1, 2)] * 3), "ours": "auto"}, arms
    )
    found = result.summary.set_index("estimator")
    assert found.failed.tolist() == [1, 1, 0]
    assert (found.rmse["crash"], found.answered["ours"]) == (1, 1)
    assert "crash failed 6 times, first on arms: ZeroDivisionError" in str(result)


def test_a_run_resumes_and_tries_its_failures_again(arms, tmp_path):
    calls = []

    def shaky(log, policy):
        calls.append(1)
        return log.reward.mean() / (len(calls) != 1 or None)

    first = run({"shaky": shaky}, arms, resume=tmp_path).to_pandas()
    second = run({"shaky": shaky}, arms, resume=tmp_path, replications=3).to_pandas()
    assert len(calls) == 6 + 3 + 3
    assert first[3:6].equals(second[3:6])
    assert second.value.notna().all()
    run({"shaky": shaky}, arms, resume=tmp_path, seed=1)
    assert len(calls) == 12 + 6


def test_a_cluster_gives_the_same_estimates(arms, scheduler):
    here, there = (run({"ours": "wis"}, arms, **x).table for x in ({}, {"scheduler": scheduler}))
    assert here.drop(columns="seconds").equals(there.drop(columns="seconds"))


@pytest.mark.parametrize(
    ("estimators", "problems", "message"),
    [
        (["auto"], None, "dict from names"),
        ({"x": "wpids"}, None, "Did you mean 'wpdis'"),
        ({"x": 3}, None, "must be a method's name"),
        ({"x": "auto"}, "hidden-state", "Did you mean 'hidden state'"),
        ({"x": "auto"}, [], "at least one"),
    ],
)
def test_bad_input_is_refused_before_any_work(estimators, problems, message):
    with pytest.raises(opegym.OpegymError, match=message):
        run(estimators, problems)


def test_a_problem_needs_its_own_name_and_unequal_targets(arms):
    alike = opegym.Problem("arms", arms.env, "uniform", 10, {"only": "uniform"})
    with pytest.raises(opegym.OpegymError, match="true values differ"):
        run({"ours": "auto"}, alike)
    with pytest.raises(opegym.OpegymError, match="one name"):
        run({"ours": "auto"}, [arms, alike])


def test_the_command_runs_lists_and_exports(cli, tmp_path):
    chosen = ("--problem", "nonstationary", "-o", tmp_path)
    done = cli("benchmark", "wpdis", "model", "--replications", 2, "--workers", 1, *chosen)
    assert done.status == 0, done.err
    assert "rank correlation" in done.out
    assert set(pd.read_csv(tmp_path / "benchmark.csv").estimator) == {"wpdis", "model"}
    assert (tmp_path / "benchmark.png").stat().st_size > 5000
    assert "confounded-cartpole" in cli("benchmark", "--list").out

    assert cli("benchmark", "--export", *chosen).status == 0
    problem, log = (
        PROBLEMS["nonstationary"],
        opegym.read_log(tmp_path / "nonstationary/log.parquet"),
    )
    rows = pd.read_parquet(tmp_path / "nonstationary/targets.parquet").query("target == 'optimal'")
    assert np.array_equal(log.reward, problem.log().reward)
    assert np.array_equal(
        rows[["p0", "p1"]], opegym.TargetRows(log, problem.targets["optimal"]).probabilities()
    )
    assert set(rows.truth) == {problem.truths["optimal"]}


if __name__ == "__main__":  # This pins a new version. An old version's file is never rewritten.
    with PINNED.open("x") as file:
        json.dump({name: fingerprint(x) for name, x in PROBLEMS.items()}, file, indent=1)
