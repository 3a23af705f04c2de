"""One evaluation, by a method's name, by an `Estimator`, or by the choice of "auto"."""

from opegym_core.errors import OpegymError, unknown
from opegym_evaluators.auto.choice import choose
from opegym_evaluators.auto.table import Plan, method_of_fit, plan
from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.options import Options
from opegym_evaluators.running import Result, run

AUTO = "auto"
#: A name, an estimator, or the plan that "auto" made for a larger log.
Method = str | Estimator | Plan


def evaluate(estimand: Estimand, method: Method) -> Result:
    """Return the result of the method, or of the one that the log's checks point to."""
    method = resolved(method, estimand.options)
    key = (evaluate, id(method))
    if key not in estimand.cache:
        if isinstance(method, Estimator):
            result = run(estimand, method)
        else:
            result = choose(estimand, method if isinstance(method, Plan) else plan(estimand))
        estimand.cache[key] = method, result
    found: Result = estimand.cache[key][1]
    return found


def resolved(method: Method, options: Options) -> Method:
    """Return the estimator that a name stands for. "auto" stays, unless a `fit` settles it."""
    if isinstance(method, Estimator | Plan):
        return method
    if isinstance(method, type) and issubclass(method, Estimator):
        raise OpegymError(f"method must be an instance: write {method.__name__}().")
    if not isinstance(method, str) or method not in (AUTO, *METHODS):
        raise unknown("method", method, [AUTO, *METHODS])
    if method != AUTO:
        return METHODS[method]
    return AUTO if options.fit is None else method_of_fit(options.fit)
