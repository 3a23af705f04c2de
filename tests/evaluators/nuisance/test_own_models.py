"""A user's own models: objects to cross-fit, fitted functions and columns of predictions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import config_context
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import opegym
from opegym_core.files.shards import ShardedLog

OUT_OF_FOLD = "was not fitted on the rows that it predicts"


def visits(rows=600):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, rows))
    treated = rng.random(rows) < expit(z / 2)
    return pd.DataFrame({"x": x, "z": z, "band": rng.choice(["[0, 30)", "<60"], rows)}).assign(
        action=np.where(treated, "treat", "wait"),
        reward=z + treated * (1 + x) + rng.normal(size=rows),
        p_treat=expit(z / 2),
        p_wait=expit(-z / 2),
        q_treat=z + 1 + x,
        q_wait=z,
        stands_for=rng.uniform(1, 3, rows),
    )


def courses(people=600):
    """Those who earn little at the first of two steps tend to leave. All would earn 0 on average."""
    rng = np.random.default_rng(0)
    x, first = rng.normal(size=(2, people))
    chance = expit(-1 - first)
    left = rng.random(people) < chance
    start = pd.DataFrame({"episode": range(people), "step": 0, "x": x, "reward": first})
    then = start.assign(step=1, x=first, reward=first + rng.normal(size=people), truncated=False)
    table = pd.concat([start.assign(p_leave=chance, truncated=left), then[~left]])
    table = table.assign(action=rng.integers(2, size=len(table)), propensity=0.5)
    table = table.assign(terminated=table.step == 1).sort_values(["episode", "step"])
    return opegym.read_log(table, observation="x", horizon=2)


def read(table, **keywords):
    return opegym.read_log(table, observation=["x", "z", "band"], **keywords)


def sharded(log, folder):
    for number, episodes in enumerate(np.array_split(np.arange(len(log)), 3)):
        log[episodes].save(folder / f"{number}.parquet")
    return ShardedLog(folder, rows_in_part=1)


class Wrapper:
    """No scikit-learn estimator: it has no get_params, and its fit returns nothing."""

    def __init__(self, inner):
        self.inner = inner

    def fit(self, inputs, outputs, sample_weight=None):
        assert not any(sign in name for name in inputs for sign in '[]<,:"')
        self.inner.fit(inputs, outputs, sample_weight=sample_weight)

    def predict(self, inputs):
        if hasattr(self.inner, "predict_proba"):
            return self.inner.predict_proba(inputs)[:, 1:]
        return self.inner.predict(inputs)[:, None]


@pytest.mark.parametrize("keywords", [{}, {"weight": "stands_for"}])
def test_a_plain_wrapper_is_cross_fitted_like_the_model_inside_it(keywords):
    log = read(visits(), **keywords)
    models = {"propensity_model": LogisticRegression(), "q_model": LinearRegression()}
    wrapped = {option: Wrapper(model) for option, model in models.items()}
    ours, theirs = (opegym.evaluate(log, "treat", method="dr", **x) for x in (wrapped, models))
    assert ours.value == pytest.approx(theirs.value, abs=1e-9)
    assert not any(hasattr(model, "coef_") for model in models.values())
    assert any("earlier fit" in sentence for sentence in ours.assumptions)
    assert pickle.loads(pickle.dumps(ours)).value == ours.value


@pytest.mark.parametrize("in_shards", [False, True])
@pytest.mark.parametrize(
    ("propensity_model", "q_model"),
    [
        ({"treat": "p_treat"}, {"wait": "q_wait", "treat": "q_treat"}),
        (["p_treat", "p_wait"], ["q_treat", "q_wait"]),
        (
            lambda rows: {"wait": expit(-rows.z / 2)},
            lambda rows: rows.assign(wait=rows.z, treat=rows.q_treat)[["wait", "treat"]][::-1],
        ),
        (
            lambda rows: rows[["p_treat", "p_wait"]].to_numpy(),
            lambda rows: np.column_stack([rows.z + 1 + rows.x, rows.z]),
        ),
    ],
    ids=["dicts", "lists", "functions by label", "functions in order"],
)
def test_ready_made_predictions_enter_the_formula(tmp_path, in_shards, propensity_model, q_model):
    table = visits()
    log = sharded(read(table), tmp_path) if in_shards else read(table)
    found = opegym.evaluate(
        log, "treat", method="dr", propensity_model=propensity_model, q_model=q_model
    )
    correction = (table.action == "treat") / table.p_treat * (table.reward - table.q_treat)
    assert found.value == pytest.approx((table.q_treat + correction).mean(), abs=1e-9)
    assert sum(OUT_OF_FOLD in sentence for sentence in found.assumptions) == 2


def test_a_function_of_a_dose_is_asked_about_the_targets():
    rng = np.random.default_rng(0)
    x, dose = rng.normal(size=(2, 500))
    table = {"x": x, "dose": dose, "reward": x + 2 * dose}
    log = opegym.read_log(table, observation="x", action="dose")
    found = opegym.evaluate(log, 0.5, method="dr", q_model=lambda rows: rows.x + 2 * rows.dose)
    assert found.value == pytest.approx(x.mean() + 1)
    with pytest.raises(opegym.OpegymError, match="a function, for doses"):
        opegym.evaluate(log, 0.5, method="dr", q_model="x")


@pytest.mark.slow
@pytest.mark.parametrize("in_shards", [False, True])
def test_every_form_of_drop_out_model_corrects_for_leaving(tmp_path, in_shards):
    log = courses()
    log = sharded(log, tmp_path) if in_shards else log
    forms = ["p_leave", lambda rows: expit(-1 - rows.reward), Wrapper(LogisticRegression())]
    found = [opegym.evaluate(log, "uniform", method="pdis", dropout_model=x) for x in forms]
    assert found[0].value == pytest.approx(found[1].value, abs=1e-9)
    assert all(0 in estimate.interval for estimate in found)
    ignored = opegym.evaluate(log, "uniform", method="pdis", dropout_model=lambda rows: 0 * rows.x)
    assert ignored.value > found[0].value + 0.1


def test_no_row_is_predicted_by_a_copy_that_saw_its_unit():
    """A nearest neighbour would find a row's twin, and leave no residual to weigh."""
    table = visits(300).assign(person=range(300))
    log = read(pd.concat([table, table], ignore_index=True), unit="person")
    models = {"q_model": KNeighborsRegressor(1), "propensity_model": {"treat": "p_treat"}}
    alone = opegym.evaluate(read(table), "treat", method="dr", **models)
    assert opegym.evaluate(log, "treat", method="dr", **models).value == pytest.approx(alone.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"q_model": 3}, "must be a model with fit"),
        ({"q_model": LinearRegression}, "must be a model with fit"),
        ({"q_model": LogisticRegression()}, "must be a regressor"),
        ({"q_model": {"treat": "q_treat"}}, "nothing for the action 'wait'"),
        ({"q_model": {"cure": "q_treat"}}, "'cure'"),
        ({"q_model": ["q_treat", "q_wiat"]}, "q_wiat"),
        ({"q_model": ["q_treat"]}, r"shape \(600, 2\)"),
        ({"q_model": lambda rows: rows.x}, "each row and each action"),
        ({"q_model": lambda rows: rows.reward}, "Cannot predict"),
        ({"q_model": lambda rows: np.full((len(rows), 2), np.nan)}, "must be finite"),
        ({"propensity_model": "p_treat"}, "needs each action's column"),
        ({"propensity_model": {"treat": "q_treat"}}, "from 0 to 1"),
        ({"propensity_model": ["p_treat", "p_treat"]}, "add up to 1"),
        ({"propensity_model": LinearSVC()}, "predict_proba"),
    ],
)
def test_a_bad_model_is_named(options, message):
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.evaluate(read(visits()), "treat", method="dr", **options)


def test_weights_that_vary_need_a_model_that_takes_them():
    options = {"method": "dr", "q_model": KNeighborsRegressor()}
    with pytest.raises(opegym.OpegymError, match="takes no sample_weight"):
        opegym.evaluate(read(visits(), weight="stands_for"), "treat", **options)
    even = opegym.evaluate(read(visits().assign(one=1), weight="one"), "treat", **options)
    assert even.value == pytest.approx(opegym.evaluate(read(visits()), "treat", **options).value)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "wrapped",
    [
        make_pipeline,
        lambda model: GridSearchCV(model, {}, cv=2),
        lambda model: GridSearchCV(make_pipeline(model), {}, cv=2),
        TransformedTargetRegressor,
        lambda model: VotingRegressor([("only", model)]),
    ],
)
def test_weights_reach_a_model_inside_another(wrapped, routing):
    rng, rows = np.random.default_rng(0), 200
    table = {"observation": rng.normal(size=rows), "action": rng.integers(2, size=rows)}
    table |= {"reward": rng.random(rows), "w": rng.integers(1, 9, rows)}
    log = opegym.read_log(pd.DataFrame(table).assign(propensity=0.5), weight="w")
    bare = opegym.evaluate(log, 1, method="dr", q_model=LinearRegression())
    with config_context(enable_metadata_routing=routing):
        found = opegym.evaluate(log, 1, method="dr", q_model=wrapped(LinearRegression()))
    assert found.value == pytest.approx(bare.value, rel=1e-9)


def test_fqe_refuses_predictions_that_it_cannot_refit():
    with pytest.raises(opegym.OpegymError, match="needs a fit method"):
        opegym.evaluate(read(visits()), "treat", method="fqe", q_model=["q_treat", "q_wait"])
