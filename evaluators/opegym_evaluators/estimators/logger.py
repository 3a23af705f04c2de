"""The logger's own value, which comparisons rank beside the targets."""

from opegym_evaluators.estimators.method import Method
from opegym_evaluators.results import Score
from opegym_evaluators.sample import Question, logged_returns


def estimate_logger(question: Question) -> Score:
    """Return the mean of Σ γ^t r_t over the finished episodes."""
    return Score(*logged_returns(question.sample, question.gamma))


LOGGERS_MEAN = Method(
    "mean", estimate_logger, (), on_shards=True, off_policy=False, allows_learned_target=True
)
