"""The log as estimators see it: its units, cells and parts, and a question about it."""

from opegym_evaluators.data.caching import cached, cached_on_population
from opegym_evaluators.data.cells import UNKNOWN, Cells
from opegym_evaluators.data.clusters import Clusters, effective_count, margin, mean_and_influence
from opegym_evaluators.data.count_table import CountTable, Spreads, combine, places
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.data.estimand import Estimand
from opegym_evaluators.data.groups import common, examples, indicator, mid_ranks
from opegym_evaluators.data.independence import LEVEL, agreement_p, dependence, independence_p
from opegym_evaluators.data.merging import Means, Peak, share
from opegym_evaluators.data.returns import discounted_sums, logged_returns
from opegym_evaluators.data.visits import Visits, count_visits, entries, is_shunned
