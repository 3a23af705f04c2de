"""The benchmark scores any estimator fairly, on problems that do not change."""

import hashlib
import json
import math
import sys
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


@pytest.mark.slow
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
    for place, path in enumerate(tmp_path.rglob("*.json")):
        path.write_bytes([b'[{"val', b"\xff\xfe\x00", b"7"][place % 3])
    assert (
        run({"shaky": shaky}, arms, resume=tmp_path, replications=3)
        .to_pandas()
        .value.equals(second.value)
    )


@pytest.mark.slow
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


def test_true_values_that_differ_only_by_noise_are_refused():
    env = gym.make("CartPole-v1", max_episode_steps=30)
    twins = {"a": "uniform", "b": lambda observation: [0.501, 0.499]}
    with pytest.raises(opegym.OpegymError, match="true values differ"):
        run({"ours": "auto"}, opegym.Problem("x", env, "uniform", 10, twins, simulations=300))


def test_a_folder_of_another_problem_with_the_same_name_is_refused(arms, tmp_path):
    run({"ours": "wpdis"}, arms, resume=tmp_path)
    changed = opegym.Problem("arms", arms.env, "uniform", 300, {**arms.policies, "a": "uniform"})
    with pytest.raises(opegym.OpegymError, match="another problem named 'arms'"):
        run({"ours": "wpdis"}, changed, resume=tmp_path)


def test_an_estimator_that_exits_has_failed_and_covers_nothing(arms):
    table = run({"quits": lambda log, policy: sys.exit("no GPU")}, arms).to_pandas()
    assert set(table.message) == {"SystemExit: no GPU"}
    assert not table.covered.any()


def test_copies_that_each_drift_have_no_one_true_value():
    def drifting():
        return opegym.DriftParameters(gym.make("Maintenance-POMDP-v0"), {"fix_cost": (1, 3)})

    with pytest.raises(opegym.OpegymError, match="its own count"):
        opegym.true_value(gym.vector.SyncVectorEnv([drifting] * 2), "always-fix")


def test_a_target_that_reads_the_hidden_state_is_refused():
    seeing = {"blind": "uniform", "seeing": opegym.StatePolicy([[1, 0], [0, 1]])}
    problem = opegym.Problem("x", gym.make("Maintenance-POMDP-v0"), "uniform", 10, seeing)
    with pytest.raises(opegym.OpegymError, match="'seeing' reads the hidden state"):
        run({"ours": "auto"}, problem)


def test_the_truth_under_drift_is_that_of_the_logged_episodes():
    env = gym.make("Maintenance-POMDP-v0", horizon=1, broken_cost=0)
    env = opegym.DriftParameters(env, {"fix_cost": (1, 3)}, episodes=101)
    problem = opegym.Problem("x", env, "uniform", 51, {"fix": "always-fix"}, simulations=500)
    assert problem.truths["fix"] == pytest.approx(-1.5)


def test_a_measure_with_one_replication_of_a_problem_has_no_standard_error(arms):
    other = opegym.Problem("other", arms.env, "uniform", 301, arms.policies)
    once = iter([(0, (-9, 9))])

    def fickle(log, policy):
        return next(once, None) if len(log) == 301 else (0, (-9, log.reward.mean()))

    found = run({"fickle": fickle}, [arms, other]).summary.iloc[0]
    assert found.width > 0
    assert math.isnan(found.width_se)


@pytest.mark.slow
def test_auto_finds_the_state_behind_a_logger_whose_memory_is_too_faint_to_see():
    problem = PROBLEMS["sensors-expert"]
    found = opegym.evaluate(problem.log(102, 1), problem.targets["never-fix"])
    assert (found.verdict, found.method) == ("supported", "latent")
    assert problem.truths["never-fix"] in found.interval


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
