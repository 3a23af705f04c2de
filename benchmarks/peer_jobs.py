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


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**np.load(sys.argv[2]))))
