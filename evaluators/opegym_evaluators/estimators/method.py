"""The record in which a method declares what it needs. The runner enforces it."""

from collections.abc import Callable
from dataclasses import dataclass

from opegym_evaluators.data import Estimand
from opegym_evaluators.inference.reported import Estimator
from opegym_evaluators.options import Options
from opegym_evaluators.premises.assumptions import Assumption
from opegym_evaluators.results import Pairing

_READ_FOR_ALL = {
    "gamma",
    "level",
    "seed",
    "reward_range",
    "learned",
    "minimize",
    "scheduler",
    "workers",
}


@dataclass(frozen=True)
class Method:
    """An estimator, the assumptions that the runner checks for it, and what it may read."""

    name: str
    estimator: Estimator
    assumptions: tuple[Assumption, ...]
    #: The options that it reads, besides those that the runner does. It never sees the others.
    options: tuple[str, ...] = ()
    on_shards: bool = False
    #: Whether its interval holds for a target that was trained on the log.
    allows_learned_target: bool = False
    #: Which of `read_log`'s unit, weight and pending it honours. It refuses a log with the others.
    honours: tuple[str, ...] = ()
    #: Whether it holds when people leave because of their rewards. If not, the runner checks that.
    allows_for_drop_out: bool = False
    #: Whether it gives bounds of its own, so that there is nothing to bootstrap.
    gives_bounds: bool = False
    #: Whether it values another policy than the logger, and so must check confounding and overlap.
    off_policy: bool = True
    #: A method that must confirm this one's value.
    confirmed_by: "Method | None" = None
    #: Returns the record for one question, where that depends on the kind of log.
    tailor: "Callable[[Method, Estimand], Method] | None" = None
    #: Narrows two targets' summed allowances to what their difference needs. Without it they add up.
    pair: Callable[[Estimand, Estimand, Pairing], Pairing] | None = None
    #: For the manual's table of methods: what it needs of the log, in words.
    needs: str = ""
    #: For that table too: whether it survives a logger that saw hidden state.
    under_confounding: str = "No"

    def for_estimand(self, estimand: Estimand) -> "Method":
        """Return the record that applies, or refuse a log in shards before any row is read."""
        if estimand.options.interval == "bootstrap":
            estimand.data.require_memory()
        method = self.tailor(self, estimand) if self.tailor else self
        estimand.data.require_honoured(f"The method '{method.name}'", method.honours)
        if not method.on_shards:
            estimand.data.require_memory()
        return method

    def unread(self, options: Options) -> frozenset[str]:
        """Return the options that the user set and that this method does not read."""
        read = _READ_FOR_ALL | set(self.options)
        if not self.gives_bounds:
            read |= {"interval", "resamples"} if options.interval == "bootstrap" else {"interval"}
        return options.given - read
