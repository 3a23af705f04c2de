"""What an evaluation gives back: estimates, checks and warnings."""

from opegym_evaluators.results.estimate import Estimate, with_finding
from opegym_evaluators.results.formatting import plain, short
from opegym_evaluators.results.score import (
    ESTIMATOR,
    NO_BIAS,
    BiasBound,
    Check,
    Finding,
    Interval,
    Score,
    Verdict,
    WeightSummary,
    around,
    assumed,
    intersection,
    most_telling,
    passed,
    tested,
    towards,
    untested,
    unused_options,
    verdict_of,
)
from opegym_evaluators.results.warnings import Notice
