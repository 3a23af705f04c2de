import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_core.errors import NotApplicableError


def calls(share=0.5, rows=1000):
    """A call earns 1, and the logger calls a `share` of the rows at random."""
    rng = np.random.default_rng(0)
    call = rng.random(rows) < share
    return pd.DataFrame({"city": rng.choice(list("abcde"), rows)}).assign(
        action=np.where(call, "call", "none"),
        propensity=np.where(call, share, 1 - share),
        reward=rng.normal(call, 0.5),
    )


def read(table):
    return opegym.read_log(table, observation="city")


@pytest.mark.parametrize("settings", [{}, {"depth": 2}])
def test_a_logger_that_never_explores_is_kept_to_and_told_to_explore(settings):
    table = calls().assign(propensity=1.0)
    table["action"] = np.where(table["city"] == "a", "call", "none")
    table["reward"] += 2 * (table["city"] == "a")
    found = opegym.improve(read(table), **settings)
    assert found.policy.act(table).tolist() == table["action"].tolist()
    assert "let the logger explore" in found.conclusion()
    assert "collect more" not in found.conclusion()


def test_only_a_logger_within_the_budget_is_to_be_kept():
    over = opegym.improve(read(calls(0.9)), budget={"call": 0.1}).conclusion()
    assert "itself breaks the budget" in over
    assert "Keep the logger" not in over
    within = opegym.improve(read(calls(0.5)), budget={"call": 0.5}).conclusion()
    assert "Keep the logger" in within


def test_a_safe_gain_names_what_it_assumes_only_without_propensities():
    recorded, guessed = (opegym.improve(read(calls().drop(columns=x))) for x in ([], "propensity"))
    assert (recorded.safe, guessed.safe) == (True, True)
    assert "all that the logger acted on" in guessed.conclusion()
    assert "all that the logger acted on" not in recorded.conclusion()


def test_one_step_is_not_said_to_show_no_hidden_state():
    log = read(calls())
    for result in (opegym.improve(log), opegym.evaluate(log, "call")):
        assert result.explanation.startswith("Episodes have one step")


@pytest.mark.parametrize("settings", [{}, {"depth": 1}])
def test_a_log_without_observations_is_told_how_to_name_them(settings):
    found = opegym.improve(opegym.read_log(calls().drop(columns="city")), **settings)
    assert "one action for everybody" in found.conclusion()
    assert "everybody" not in opegym.improve(read(calls()), **settings).conclusion()


def test_episodes_needed_takes_the_result_for_its_gain():
    found = opegym.improve(read(calls()))
    whole, gain = (opegym.episodes_needed(x, width=0.05) for x in (found, found.gain))
    assert (whole, whole.status) == (gain, "more")


def test_an_audit_that_refuses_has_not_passed():
    class OnlyForSmallLogs(opegym.Estimator):
        premises = (opegym.Premise.KNOWN_PROPENSITIES, opegym.Premise.OVERLAP)

        def estimate(self, data, nuisances):
            if data.episodes == 1000:
                raise NotApplicableError("The log is too large.")
            return data.mean(lambda batch: nuisances.ratio(batch) * batch.log.reward)

    found = opegym.improve(read(calls()), method=OnlyForSmallLogs(), folds=1)
    assert (found.safe, found.gain.verdict) == (False, "doubtful")
    assert [c.reason for c in found.gain.checks if c.outcome == "untested"] == [
        "The log is too large."
    ]
