import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opegym_evaluators.data.clusters import MOST_TERMS, Clusters


@given(st.integers(2, 3 * MOST_TERMS), st.floats(0, 1), st.integers(1, 7))
def test_a_part_has_the_terms_and_folds_that_the_whole_gives_it(count, share, folds):
    first = int(share * (count - 1))
    whole, part = Clusters(count, 0, count), Clusters(count, first, count - first)
    assert (part.term == np.arange(first, count) % MOST_TERMS).all()
    assert (part.folds(folds, 3) == whole.folds(folds, 3)[first:]).all()


def test_folds_are_even_and_do_not_follow_a_rotation_of_actions():
    fold = Clusters(1000, 0, 1000).folds(5, 0)
    assert np.bincount(fold).tolist() == [200] * 5
    assert np.bincount(5 * fold + np.arange(1000) % 5).min() > 20


def test_differences_pair_the_blocks_that_both_estimates_have():
    units, values = Clusters(1000, 0, 1000), np.random.default_rng(0).normal(size=1000)
    by_hundreds, by_eights = (np.bincount(units.blocks(n), values) for n in (100, 8))
    assert units.difference(units.sums(values), by_hundreds) == pytest.approx(np.zeros(100))
    assert units.difference(by_eights, by_hundreds) == pytest.approx(np.zeros(4))
