"""The peers' side of each benchmark. This file runs in a peer's environment, without opegym."""

import itertools
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from timing import peak_bytes, seconds


def em_pass(symbol, lengths, start, moves, emitted):
    from hmmlearn.hmm import CategoricalHMM

    def model():
        hmm = CategoricalHMM(len(start), n_iter=1, init_params="", implementation="scaling")
        hmm.n_features = emitted.shape[1]
        hmm.startprob_, hmm.transmat_, hmm.emissionprob_ = start, moves, emitted
        return hmm

    rows = symbol[:, None]
    return {
        "likelihood": model().score(rows, lengths),
        "seconds": seconds(lambda: model().fit(rows, lengths)),
    }


def neural_fqe(observation, action, reward, terminal, timeout, start, gamma, updates, **target):
    """d3rlpy's FQE with its default settings, on standardised observations."""
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    d3rlpy.seed(0)
    discrete, mean, deviation = action.ndim == 1, observation.mean(axis=0), observation.std(axis=0)
    target |= {"mean": mean, "deviation": deviation}
    net = {name: torch.tensor(array, dtype=torch.float32) for name, array in target.items()}

    def act(standardised):
        x = (standardised * net["deviation"] + net["mean"] - net["centre"]) / net["scale"]
        x = x.clamp(-net["clip"], net["clip"])
        for layer in range(3):
            x = (x.tanh() if layer else x) @ net[f"weight{layer}"].T + net[f"bias{layer}"]
        return (
            x.argmax(dim=1) if discrete else x.clamp(-net["largest_action"], net["largest_action"])
        )

    began, inputs = time.process_time(), ((observation - mean) / deviation).astype(np.float32)
    dataset = d3rlpy.dataset.MDPDataset(inputs, action, reward, terminal, timeout)
    # FQE takes one of d3rlpy's own algorithms, so the checkpoint acts in one's place.
    stand_in = (d3rlpy.algos.DQNConfig if discrete else d3rlpy.algos.DDPGConfig)().create()
    stand_in.build_with_dataset(dataset)
    stand_in.impl.predict_best_action = act
    kind = d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE
    fqe = kind(algo=stand_in, config=d3rlpy.ope.FQEConfig(gamma=float(gamma)))
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    fqe.fit(dataset, n_steps=int(updates), n_steps_per_epoch=int(updates), **quiet)
    first_actions = act(torch.tensor(inputs[start])).numpy()
    return {
        "value": float(fqe.predict_value(inputs[start], first_actions).mean()),
        "seconds": time.process_time() - began,
        "first_actions": first_actions.ravel().tolist(),
    }


def offline_rl(observation, action, reward, terminal, timeout, start, advice, updates, folder):
    """d3rlpy's FQE of the `advice`, and its learners, whose policies go into the `folder`."""
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    d3rlpy.seed(0)
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    found, algos = {}, d3rlpy.algos

    def fit(name, learner, dataset):
        began = time.process_time()
        learner.fit(dataset, n_steps=int(updates), n_steps_per_epoch=int(updates), **quiet)
        found[name] = {"seconds": time.process_time() - began}

    # The target's action rides along as a last column, from which a stand-in reads it.
    scaled = (observation - observation.mean(axis=0)) / observation.std(axis=0)
    inputs = np.column_stack([scaled, advice]).astype(np.float32)
    dataset = d3rlpy.dataset.MDPDataset(inputs, action, reward, terminal, timeout)
    stand_in = algos.DQNConfig().create()
    stand_in.build_with_dataset(dataset)
    stand_in.impl.predict_best_action = lambda x: x[:, -1].long()
    fqe = d3rlpy.ope.DiscreteFQE(algo=stand_in, config=d3rlpy.ope.FQEConfig(gamma=1.0))
    fit("FQE", fqe, dataset)
    found["FQE"]["value"] = float(fqe.predict_value(inputs[start], advice[start]).mean())

    dataset = d3rlpy.dataset.MDPDataset(observation, action, reward, terminal, timeout)
    configs = {
        "DiscreteCQL": algos.DiscreteCQLConfig,
        "DiscreteBCQ": algos.DiscreteBCQConfig,
        "DoubleDQN": algos.DoubleDQNConfig,
        # The default copies the target network once in so few updates, and so looks two steps ahead.
        "DoubleDQN-100": partial(algos.DoubleDQNConfig, target_update_interval=100),
    }
    for name, config in configs.items():
        scaler = d3rlpy.preprocessing.StandardObservationScaler()
        fit(name, learner := config(observation_scaler=scaler).create(), dataset)
        learner.save_policy(f"{folder}/{name}.pt")
    return found


def linucb(contexts, rewards):
    from obp.policy import LinUCB

    def run():
        learner = LinUCB(dim=contexts.shape[1], n_actions=rewards.shape[1], epsilon=1.0)
        actions = []
        for x, paid in zip(contexts[:, None], rewards, strict=True):
            actions.append(int(learner.select_action(x)[0]))
            learner.update_params(actions[-1], paid[actions[-1]], x)
        learner.select_action(x)  # It refreshes its weights only when it chooses.
        return actions, learner.theta_hat.T.tolist()

    return {"seconds": seconds(run, 2), **dict(zip(("actions", "weights"), run(), strict=True))}


def measured(work, repeats=5):
    return {"value": work(), "seconds": seconds(work, repeats), "bytes": peak_bytes(work)}


def episodic(state, action, reward, propensity, target, q, horizon, gamma):
    from scope_rl.ope import discrete

    given = {
        "step_per_trajectory": int(horizon),
        "action": action,
        "reward": reward,
        "pscore": propensity,
        "evaluation_policy_action_dist": target[state],
        "state_action_value_prediction": q[state],
        "gamma": float(gamma),
    }
    found = {}
    for method, estimator in {
        "pdis": discrete.PerDecisionImportanceSampling(),
        "wpdis": discrete.SelfNormalizedPDIS(),
        "dr": discrete.DoublyRobust(),
    }.items():
        found[method] = measured(partial(estimator.estimate_policy_value, **given))
        resampling = {"ci": "bootstrap", "n_bootstrap_samples": 1000, "random_state": 0}
        found[method]["bootstrap"] = seconds(
            partial(estimator.estimate_interval, **given, **resampling), 1
        )
    return found


def vowpal_ips(examples, options):
    """Vowpal Wabbit's choices as it learns, and its own IPS estimate of their average cost."""
    import vowpalwabbit

    learner, chosen = vowpalwabbit.Workspace(f"{options} --cb_type ips --quiet"), []
    for text in examples.tolist():
        parsed = learner.parse(text)
        learner.learn(parsed)
        if isinstance(parsed, list):
            chosen.append(int(np.argmin(parsed[0].get_action_scores())))
        else:
            chosen.append(parsed.get_multiclass_prediction() - 1)
        learner.finish_example(parsed)
    return {"chosen": chosen, "cost": learner.get_sum_loss() / learner.get_weighted_examples()}


def bandit_feedback(slots):
    """Feedback that Open Bandit Pipeline made, a target, and its own IPW estimate."""
    from obp import dataset, ope

    if slots == 1:
        source = dataset.SyntheticBanditDataset(n_actions=10, dim_context=5, beta=1, random_state=0)
        feedback = source.obtain_batch_bandit_feedback(10_000)
    else:  # The sample of the Open Bandit Dataset that comes with the package.
        feedback = dataset.OpenBanditDataset("bts", "men").obtain_batch_bandit_feedback()
    shape = feedback["n_rounds"], int(slots)
    target = (
        np.random.default_rng(0).dirichlet(np.ones(feedback["n_actions"]), shape).swapaxes(1, 2)
    )
    value = ope.InverseProbabilityWeighting().estimate_policy_value(action_dist=target, **feedback)
    lists = {name: np.asarray(values).tolist() for name, values in feedback.items()}
    return {"feedback": lists, "target": target.tolist(), "value": value}


def one_step(state, action, reward, propensity, target, q):
    from obp import ope

    given = {
        "action": action,
        "reward": reward,
        "pscore": propensity,
        "action_dist": target[state][..., None],
        "estimated_rewards_by_reg_model": q[state][..., None],
    }
    found = {}
    for method, estimator in {
        "is": ope.InverseProbabilityWeighting(),
        "wis": ope.SelfNormalizedInverseProbabilityWeighting(),
        "dr": ope.DoublyRobust(),
    }.items():
        found[method] = measured(partial(estimator.estimate_policy_value, **given))
        resampling = {"n_bootstrap_samples": 100, "random_state": 0}
        found[method]["bootstrap"] = seconds(
            partial(estimator.estimate_interval, **given, **resampling), 1
        )
    return found


def average_outcomes(features, reward, agrees, propensity=None):
    """Return DoubleML's value and 95% interval for each log.

    A deterministic target's value is the average outcome under one treatment: that the logged
    action `agrees` with it. Both models choose their penalty by cross-validation.
    """
    from doubleml import DoubleMLAPO, DoubleMLData
    from sklearn.linear_model import LogisticRegressionCV, RidgeCV
    from sklearn.preprocessing import scale

    outcomes = RidgeCV(np.logspace(-1, 4, 6))
    choices = LogisticRegressionCV(Cs=[0.01, 0.1, 1], cv=3, scoring="neg_log_loss")
    found = []
    for log, x in enumerate(features):
        np.random.seed(log)  # noqa: NPY002  DoubleML draws its folds from the global generator.
        # It refuses to fit 0/1 rewards that are all 1. Adding 1, then taking it off, changes nothing else.
        data = DoubleMLData.from_arrays(scale(x), reward[log] + 1, agrees[log].astype(int))
        known = None if propensity is None else {"d": {"ml_m": propensity[log][:, None]}}
        fit = DoubleMLAPO(data, outcomes, choices, treatment_level=1).fit(
            external_predictions=known
        )
        found.append((np.append(fit.coef, fit.confint()) - 1).tolist())
    return found


def effects(features, action, reward):
    """Return DoubleML's effect, the ends of its interval and its seconds, by its models and by log."""
    from doubleml import DoubleMLData, DoubleMLIRM
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.linear_model import LogisticRegressionCV, RidgeCV
    from sklearn.preprocessing import scale

    shallow = {"num_leaves": 8, "learning_rate": 0.05, "n_jobs": 1, "verbose": -1}
    choices = LogisticRegressionCV(Cs=[0.01, 0.1, 1], cv=3, scoring="neg_log_loss")
    learners = {
        "linear": (RidgeCV(np.logspace(-1, 4, 6)), choices),
        "boosted": (LGBMRegressor(**shallow), LGBMClassifier(**shallow)),
    }

    def fit(log, models):
        np.random.seed(log)  # noqa: NPY002
        start = time.process_time()
        data = DoubleMLData.from_arrays(scale(features[log]), reward[log] + 1, action[log])
        found = DoubleMLIRM(data, *models).fit()
        return [*np.append(found.coef, found.confint()).tolist(), time.process_time() - start]

    logs = [0, *range(len(features))]  # The first only warms up.
    return {name: [fit(log, models) for log in logs][1:] for name, models in learners.items()}


def policy_trees(features, action, reward, new, uniform, logs_by_default):
    """Return the actions of EconML's tree on new rows and its seconds, by its models and by log."""
    from econml.policy import DRPolicyTree
    from sklearn.dummy import DummyClassifier
    from sklearn.linear_model import LogisticRegression, RidgeCV

    known = {"model_propensity": DummyClassifier()} if uniform else {}
    linear = {"model_regression": RidgeCV(), "model_propensity": LogisticRegression(), "cv": 5}

    def fit(log, models):
        start = time.process_time()
        tree = DRPolicyTree(max_depth=2, honest=False, random_state=0, **models | known)
        tree.fit(reward[log], action[log], X=features[log])
        seconds = time.process_time() - start
        return tree.predict(new).tolist(), seconds

    fit(0, linear)  # To warm up.
    found = {"linear EconML": [fit(log, linear) for log in range(len(features))]}
    if logs_by_default:
        found["default EconML"] = [fit(log, {}) for log in range(logs_by_default)]
    return found


def minari_recording(actions):
    os.environ["MINARI_DATASETS_PATH"] = str(Path.cwd())
    import gymnasium as gym
    import minari

    names = itertools.count()

    def record():
        env = minari.DataCollector(gym.make("FrozenLake-v1"))
        walk(env, actions.tolist())
        return env.create_dataset(f"lake-v{next(names)}")

    found = measured(record, 1)
    found["value"] = [int(x) for episode in found["value"] for x in episode.observations[1:]]
    return found


def walk(env, actions):
    """Both sides' loop. Minari reseeds every reset that has no seed, unless told not to."""
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset(options={"minari_autoseed": False})


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**np.load(sys.argv[2]))))
