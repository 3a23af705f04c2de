"""The log as estimators see it: its batches, clusters and cells, and an estimand in it."""

from opegym_evaluators.data.cells import UNKNOWN, Cells
from opegym_evaluators.data.count_table import (
    CLASSES,
    CountTable,
    Spreads,
    combine,
    common,
    examples,
    indicator,
    mid_ranks,
    places,
)
from opegym_evaluators.data.dataset import (
    MOST_TESTED,
    Batch,
    Clusters,
    Dataset,
    cached,
    cached_on_population,
)
from opegym_evaluators.data.estimand import Estimand
from opegym_evaluators.data.independence import agreement_p, dependence, independence_p
from opegym_evaluators.data.levels import CLEARLY, HINT, LEVEL, STRICT
from opegym_evaluators.data.returns import logged_returns, running_sum, sum_to_go
from opegym_evaluators.data.visits import Visits, count_visits, entries
from opegym_evaluators.results.score import effective_count, margin, mean_and_influence
