import numpy as np
import pytest

import opegym
from support import assert_close, codes


def half_covered():
    """In observation 0 the logger never takes action 1."""
    rng = np.random.default_rng(1)
    state = rng.integers(2, size=2000)
    rows = {"observation": state, "action": state * rng.integers(2, size=2000)}
    return opegym.read_log(
        rows | {"reward": rng.random(2000), "propensity": np.where(state, 0.5, 1)}
    )


@pytest.mark.parametrize("method", ["is", "wpdis", "dr"])
@pytest.mark.parametrize("target", [[0, 1], [0.98, 0.02], [1, 0]])
def test_a_clip_that_never_binds_changes_nothing(method, target):
    plain, clipped = (
        opegym.evaluate(half_covered(), target, method=method, clip=clip) for clip in (None, 100)
    )
    assert_close(clipped.to_dict(), plain.to_dict())


def test_a_clip_that_binds_does_not_hide_what_the_log_lacks():
    estimate = opegym.evaluate(half_covered(), [0, 1], method="is", clip=1.5)
    assert (estimate.verdict, "no-overlap" in codes(estimate)) == ("unidentified", True)


def test_the_interval_allows_for_the_clipped_mass():
    action = np.arange(4000) % 2
    log = opegym.read_log(
        {"action": action, "reward": 1.0 * action, "propensity": np.full(4000, 0.5)}
    )
    estimate = opegym.evaluate(log, [0.1, 0.9], method="is", clip=1.2)
    assert (estimate.value, estimate.verdict) == (pytest.approx(0.6), "supported")
    assert 0.9 in estimate.interval
