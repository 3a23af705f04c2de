"""Text shows the digits that an interval warrants, and data keeps them all."""

from math import inf, nan

import pytest

from opegym import Estimate
from opegym_evaluators.results import Interval
from opegym_evaluators.results.formatting import span


@pytest.mark.parametrize(
    ("value", "low", "high", "text"),
    [
        (0.123456, 0.101234, 0.145678, "0.123 [0.101, 0.146]"),
        (-131.62, -144.81, -118.49, "-132 [-145, -118]"),
        (123456.7, 121111.1, 125802.3, "123500 [121100, 125800]"),
        (-0.0004, -0.5, 0.5, "0.00 [-0.50, 0.50]"),
        (1.0, 0.9001, 1.0999, "1.00 [0.90, 1.10]"),
        (1000.00123, 1000.001, 1000.00146, "1000.00123 [1000.00100, 1000.00146]"),
        (2.345e-9, 1.1e-9, 3.6e-9, "2.3e-09 [1.1e-09, 3.6e-09]"),
        (2.346e20, 2.21e20, 2.48e20, "2.35e+20 [2.21e+20, 2.48e+20]"),
        (0.0, -1.7e308, 1.7e308, "0 [-1.7e+308, 1.7e+308]"),
        (1e308, -1.79e308, 1.79e308, "1e+308 [-1.79e+308, 1.79e+308]"),
        (-0.0, -0.0, 0.0, "0 [0, 0]"),
        (2.5, 2.5, 2.5 + 1e-15, "2.5 [2.5, 2.5]"),
        (1.23456, -inf, inf, "1.23 [-inf, inf]"),
        (12345.6, 0.0, inf, "12300 [0, inf]"),
        (nan, nan, nan, "unknown [nan, nan]"),
    ],
)
def test_digits(value, low, high, text):
    estimate = Estimate(value, Interval(low, high), "is", "supported", 0.95)
    assert f"{estimate.rounded()} {estimate.interval}" == text


def test_the_headline_is_rounded_and_the_data_is_not():
    estimate = Estimate(0.123456, Interval(0.101234, 0.145678), "is", "supported", 0.95)
    assert estimate.headline() == "supported: value 0.123, 95% interval [0.101, 0.146] (method is)"
    assert estimate.to_dict()["value"] == 0.123456


def test_a_real_gain_does_not_seem_to_start_at_nothing():
    assert span(Interval(0.0004, 0.62)) == "0.0004 to 0.62"
    assert span(Interval(0.0, 6200), commas=True) == "0 to 6,200"
