"""What an evaluation gives back: estimates, checks and warnings."""

from opegym_evaluators.results.check import (
    Check,
    Finding,
    assumed,
    most_telling,
    passed,
    tested,
    untested,
)
from opegym_evaluators.results.estimate import Estimate, Verdict
from opegym_evaluators.results.formatting import plain, short
from opegym_evaluators.results.interval import (
    NO_BIAS,
    BiasBound,
    Interval,
    around,
    intersection,
    towards,
)
from opegym_evaluators.results.score import (
    ESTIMATOR,
    Score,
    WeightSummary,
)
from opegym_evaluators.results.warnings import Notice
