import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym_evaluators.data.dataset import MOST_TERMS, Clusters, DistinctIds


def independent(count):
    return Clusters.of_episodes_at(np.arange(count), count)


@given(st.integers(2, 3 * MOST_TERMS), st.floats(0, 1), st.integers(1, 7))
def test_a_batch_has_the_terms_and_folds_that_the_whole_gives_it(count, share, folds):
    first = int(share * (count - 1))
    whole = Clusters.of(
        opegym.read_log({"action": np.arange(count) % 2, "reward": np.zeros(count)})
    )
    batch = Clusters.of_episodes_at(np.arange(first, count), count)
    assert (batch.term == whole.term[first:]).all()
    assert (batch.folds(folds, 3) == whole.folds(folds, 3)[first:]).all()


def test_a_million_units_in_batches_are_counted_from_a_sample_of_their_ids():
    batches = [DistinctIds.of(np.arange(first, first + 400_000)) for first in (0, 300_000, 600_000)]
    assert (batches[0] + batches[1] + batches[2]).count == pytest.approx(1_000_000, rel=0.006)


def test_folds_are_even_and_do_not_follow_a_rotation_of_actions():
    fold = independent(1000).folds(5, 0)
    assert np.bincount(fold).tolist() == [200] * 5
    assert np.bincount(5 * fold + np.arange(1000) % 5).min() > 20


def test_differences_pair_the_blocks_that_both_estimates_have():
    units, values = independent(1000), np.random.default_rng(0).normal(size=1000)
    by_hundreds, by_eights = (np.bincount(units.blocks(n), values) for n in (100, 8))
    for pair, blocks in [((units.sums(values), by_hundreds), 100), ((by_eights, by_hundreds), 4)]:
        assert np.subtract(*units.aligned(*pair)) == pytest.approx(np.zeros(blocks))


@pytest.mark.parametrize("count", [MOST_TERMS + 4000, 8 * MOST_TERMS])
def test_a_large_table_that_is_sorted_by_its_outcome_keeps_its_noise(count):
    rows = np.arange(count)
    table = {"action": rows % 2, "reward": rows // (count // 2), "propensity": np.full(count, 0.5)}
    found = opegym.evaluate(opegym.read_log(table, ordered=False, unit=False), 1, method="wis")
    assert np.ptp(found.interval) == pytest.approx(2 * 1.96 * 0.5 / (count / 2) ** 0.5, rel=0.03)


def test_the_blocks_of_a_sorted_table_keep_its_noise():
    class Refitted(opegym.Estimator):
        premises = (opegym.Premise.KNOWN_PROPENSITIES, opegym.Premise.OVERLAP)

        def estimate(self, data, nuisances):
            return opegym.Score(data.mean(lambda x: nuisances.ratio(x) * x.log.reward).value)

    reward = np.sort(np.random.default_rng(0).normal(size=1000))
    table = {"action": [0] * 1000 + [1] * 1000, "reward": [*reward, *reward], "propensity": 0.5}
    log = opegym.read_log(pd.DataFrame(table), ordered=False, unit=False)
    error = opegym.evaluate(log, 1, method=Refitted()).diagnostics["standard_error"]
    assert error == pytest.approx(1000**-0.5, rel=0.4)  # Twenty blocks measure it to about 16%.
