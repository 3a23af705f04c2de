"""The peers' side of the leaderboard. It runs in a peer's environment, without opegym.

Each line of input names a function and a file of arrays. The reply is a value, perhaps with the ends
of a 95% interval. Every function gets a log as arrays by row, and `target` by (row, action).
"""

import hashlib
import json
import os
import sys
import traceback
from functools import partial

import numpy as np

FOLDS, RESAMPLES = 3, 1000
FQE_UPDATES = 3000
_fits = {}


def shared(fit, *arrays):
    """Return a fit that several targets or estimators need, which the first of them pays for."""
    key = fit.__name__, hashlib.sha256(b"".join(x.tobytes() for x in arrays)).digest()
    if key not in _fits:
        _fits[key] = fit(*arrays)
    return _fits[key]


def regressor():
    """Return the better of a ridge regression and boosted trees, by cross-validation."""
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import Pipeline

    trees = HistGradientBoostingRegressor(max_iter=50, max_leaf_nodes=15, random_state=0)
    models = [RidgeCV(np.logspace(-1, 4, 6)), trees]
    return GridSearchCV(Pipeline([("model", trees)]), {"model": models}, cv=2)


def logger_model(inputs, action):
    """Return cross-fitted probabilities of the logged actions, from boosted trees."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import cross_val_predict

    trees = HistGradientBoostingClassifier(max_leaf_nodes=8, early_stopping=True, random_state=0)
    chances = cross_val_predict(trees, inputs, action, cv=FOLDS, method="predict_proba")
    return chances[np.arange(len(action)), np.unique(action, return_inverse=True)[1]]


def propensities(log):
    """Return the recorded propensities, or else the fitted ones that a user would have to supply."""
    return (
        log["propensity"] if "propensity" in log else shared(logger_model, log["x"], log["action"])
    )


def fqe(x, action, reward, step, terminal, target):
    """Return Q by (row, action), from d3rlpy's DiscreteFQE without a discount.

    It sees the step, and returns are scaled to about 1, where its Huber loss is a squared one. Its target
    network is copied often enough for values to travel the horizon, which the default would not allow.
    """
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    d3rlpy.seed(0)
    actions, horizon = target.shape[1], step.max() + 1
    scale = np.sqrt(np.mean(np.add.reduceat(reward, np.flatnonzero(step == 0)) ** 2)) or 1.0
    # FQE takes one of d3rlpy's algorithms. A stand-in draws from the target's row, which rides along.
    inputs = np.column_stack([x, 2 * step / horizon - 1, target]).astype(np.float32)
    timeout = np.append(step[1:] == 0, True) & ~terminal
    dataset = d3rlpy.dataset.MDPDataset(
        inputs,
        action,
        reward / scale,
        terminal,
        timeout,
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=actions,
    )
    stand_in = d3rlpy.algos.DQNConfig().create()
    stand_in.build_with_dataset(dataset)
    # The last observation of an episode is followed by zeros, whose action does not count.
    stand_in.impl.predict_best_action = lambda x: torch.multinomial(x[:, -actions:] + 1e-12, 1)[
        :, 0
    ]
    config = d3rlpy.ope.FQEConfig(
        gamma=1.0,
        learning_rate=1e-3,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([64, 64]),
        target_update_interval=int(min(100, FQE_UPDATES // (1.2 * horizon))),
    )
    fitted = d3rlpy.ope.DiscreteFQE(algo=stand_in, config=config)
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    fitted.fit(dataset, n_steps=FQE_UPDATES, n_steps_per_epoch=FQE_UPDATES, **quiet)
    columns = [fitted.predict_value(inputs, np.full(len(x), each)) for each in range(actions)]
    return scale * np.column_stack(columns).astype(np.float64)


def fitted_q(log):
    names = ("x", "action", "reward", "step", "terminal", "target")
    return shared(fqe, *(log[name] for name in names))


def d3rlpy_fqe(log):
    return [(fitted_q(log) * log["target"]).sum(axis=1)[log["step"] == 0].mean()]


def scope_rl(name, log):
    """Return an estimate of SCOPE-RL's. It needs equal lengths, so ended episodes are padded."""
    from scope_rl.ope import discrete

    episode, horizon = np.cumsum(log["step"] == 0) - 1, int(log["step"].max() + 1)

    def padded(rows, fill):
        whole = np.full(((episode[-1] + 1) * horizon, *rows.shape[1:]), fill, rows.dtype)
        whole[episode * horizon + log["step"]] = rows
        return whole

    even = 1 / log["target"].shape[1]
    given = {
        "step_per_trajectory": horizon,
        "action": padded(log["action"], 0),
        "reward": padded(log["reward"], 0),
        "pscore": padded(propensities(log), even),
        "evaluation_policy_action_dist": padded(log["target"], even),
        "gamma": 1.0,
    }
    if name.endswith("DR"):
        given["state_action_value_prediction"] = padded(fitted_q(log), 0)
    estimator = getattr(discrete, name)()
    ends = estimator.estimate_interval(**given, n_bootstrap_samples=RESAMPLES, random_state=0)
    return [estimator.estimate_policy_value(**given), *list(ends.values())[1:]]


def reward_model(x, action, reward, actions):
    from obp.ope import RegressionModel
    from sklearn.base import BaseEstimator, RegressorMixin

    class ByAction(RegressorMixin, BaseEstimator):
        """One model for each action. A single linear one would miss that they interact."""

        def fit(self, rows, y):
            taken = rows[:, -int(actions) :].argmax(axis=1)
            self.models_ = {
                each: regressor().fit(rows[taken == each], y[taken == each])
                for each in np.flatnonzero(np.bincount(taken) >= 4)
            }
            self.mean_ = y.mean()
            return self

        def predict(self, rows):
            model = self.models_.get(rows[0, -int(actions) :].argmax())
            return model.predict(rows) if model else np.full(len(rows), self.mean_)

    model = RegressionModel(base_model=ByAction(), n_actions=int(actions))
    return model.fit_predict(x, action, reward, n_folds=FOLDS, random_state=0)


def obp(name, log):
    from obp import ope

    given = {
        "action": log["action"],
        "reward": log["reward"],
        "pscore": propensities(log),
        "action_dist": log["target"][..., None],
    }
    if "Robust" in name:
        arrays = log["x"], log["action"], log["reward"], np.array(log["target"].shape[1])
        given["estimated_rewards_by_reg_model"] = shared(reward_model, *arrays)
    estimator = getattr(ope, name)()
    ends = estimator.estimate_interval(**given, n_bootstrap_samples=RESAMPLES, random_state=0)
    return [estimator.estimate_policy_value(**given), *list(ends.values())[1:]]


def potential_outcomes(x, action, reward, propensity, actions):
    """Return DoubleML's doubly robust score of each action in each row."""
    from doubleml import DoubleMLAPO, DoubleMLData
    from sklearn.linear_model import LogisticRegression

    data, scores = DoubleMLData.from_arrays(x, reward + 0.5, action), []  # 0.5: a real outcome.
    for each in range(int(actions)):
        np.random.seed(0)  # noqa: NPY002  DoubleML draws its folds from the global generator.
        fit = DoubleMLAPO(data, regressor(), LogisticRegression(), each, n_folds=FOLDS)
        # Its score reads the propensity, and the other actions' outcome, of no row that took another.
        unused = np.zeros((len(x), 1))
        fit.fit(external_predictions={"d": {"ml_m": propensity[:, None], "ml_g_d_lvl0": unused}})
        scores.append(fit.psi_elements["psi_b"].ravel() - 0.5)
    return np.column_stack(scores)


def doubleml(log):
    """Return the mean of the scores under the target, with DoubleML's normal interval."""
    arrays = log["x"], log["action"], log["reward"], propensities(log)
    scores = shared(potential_outcomes, *arrays, np.array(log["target"].shape[1]))
    values = (scores * log["target"]).sum(axis=1)
    return values.mean() + np.array([0, -1.96, 1.96]) * values.std() / np.sqrt(len(values))


JOBS = {
    "pdis": partial(scope_rl, "PerDecisionImportanceSampling"),
    "snpdis": partial(scope_rl, "SelfNormalizedPDIS"),
    "sndr": partial(scope_rl, "SelfNormalizedDR"),
    "fqe": d3rlpy_fqe,
    "snipw": partial(obp, "SelfNormalizedInverseProbabilityWeighting"),
    "dr": partial(obp, "DoublyRobust"),
    "apo": doubleml,
}


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The peers print as they work.
    for job, path in map(json.loads, sys.stdin):
        try:
            reply = [float(x) for x in JOBS[job](dict(np.load(path)))]
        except Exception:
            reply = traceback.format_exc()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
