"""What a policy is worth before you run it. Importing this registers the environments."""

from typing import TYPE_CHECKING, Any

from opegym.api import evaluate, exploration, fit_latent, from_sb3, read_log, study, true_value
from opegym_agents.collecting import collect
from opegym_agents.learners.tabular import SARSA, UCBVI
from opegym_core.errors import OpegymError
from opegym_core.log import Log
from opegym_core.model import TabularModel
from opegym_core.policy import Policy, StatePolicy
from opegym_envs.recording.wrappers import RecordTrajectories, RecordVectorTrajectories
from opegym_evaluators.estimate import Estimate

if TYPE_CHECKING:
    from opegym_agents.sb3.callback import RecordCallback as RecordCallback

# RecordCallback is left out so that `import *` works without PyTorch.
__all__ = [
    "SARSA",
    "UCBVI",
    "Estimate",
    "Log",
    "OpegymError",
    "Policy",
    "RecordTrajectories",
    "RecordVectorTrajectories",
    "StatePolicy",
    "TabularModel",
    "collect",
    "evaluate",
    "exploration",
    "fit_latent",
    "from_sb3",
    "read_log",
    "study",
    "true_value",
]


def __getattr__(name: str) -> Any:
    if name != "RecordCallback":
        raise AttributeError(f"module 'opegym' has no attribute {name!r}")
    from opegym_agents.sb3.callback import RecordCallback

    return RecordCallback
