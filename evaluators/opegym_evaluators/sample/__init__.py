"""The log as estimators see it: its units, cells and parts, and a question about it."""

from opegym_evaluators.sample.caching import cached, cached_on_population
from opegym_evaluators.sample.cells import UNKNOWN, Cells
from opegym_evaluators.sample.groups import common, examples, indicator, mid_ranks
from opegym_evaluators.sample.independence import LEVEL, agreement_p, dependence, independence_p
from opegym_evaluators.sample.merging import Means, Peak, share
from opegym_evaluators.sample.question import Question
from opegym_evaluators.sample.returns import discounted_sums, logged_returns
from opegym_evaluators.sample.sample import Sample
from opegym_evaluators.sample.tally import Spreads, Tally, combine, places
from opegym_evaluators.sample.units import Units, effective_count, margin, mean_and_influence
from opegym_evaluators.sample.visits import Visits, count_visits, entries, is_shunned
