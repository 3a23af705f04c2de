"""The peers' side of each benchmark. This file runs in a peer's environment, without opegym."""

import json
import sys

import numpy as np

from timing import seconds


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


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**np.load(sys.argv[2]))))
