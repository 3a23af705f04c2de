"""What a policy is worth before you run it. Importing this registers the environments."""

import importlib
from typing import TYPE_CHECKING, Any

from opegym.api import (
    compare,
    evaluate,
    exploration,
    fit_latent,
    from_sb3,
    read_log,
    report,
    return_distribution,
    scan_log,
    true_value,
)
from opegym.bandits import run_oful
from opegym.checkpoints import load_checkpoints, plot_checkpoints
from opegym.improving import improve, load_policy
from opegym.minari_io import from_minari, to_minari
from opegym.next_data import episodes_needed, observation_table
from opegym.simulation import fit_simulator
from opegym.studies import study
from opegym_agents.collecting import collect
from opegym_agents.learners.tabular import SARSA, UCBVI
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.base import Policy
from opegym_core.policies.tables import StatePolicy
from opegym_envs.recording.wrappers import RecordTrajectories, RecordVectorTrajectories
from opegym_evaluators.results.estimate import Estimate

if TYPE_CHECKING:
    from opegym_agents.sb3.callback import RecordCallback as RecordCallback
    from opegym_evaluators.bandits.learner import OFUL

# These load PyTorch or Numba, so they are imported on first use.
_HEAVY = {
    "RecordCallback": "opegym_agents.sb3.callback",
    "OFUL": "opegym_evaluators.bandits.learner",
    "Batch": "opegym_evaluators.data",
    "Check": "opegym_evaluators.results",
    "Dataset": "opegym_evaluators.data",
    "Estimator": "opegym_evaluators.estimators.base",
    "NotApplicableError": "opegym_core.errors",
    "Nuisances": "opegym_evaluators.nuisance.nuisances",
    "Premise": "opegym_evaluators.premises.premise",
    "Score": "opegym_evaluators.results",
}

# RecordCallback is left out so that `import *` works without PyTorch.
__all__ = [
    "OFUL",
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
    "compare",
    "episodes_needed",
    "evaluate",
    "exploration",
    "fit_latent",
    "fit_simulator",
    "from_minari",
    "from_sb3",
    "improve",
    "load_checkpoints",
    "load_policy",
    "observation_table",
    "plot_checkpoints",
    "read_log",
    "report",
    "return_distribution",
    "run_oful",
    "scan_log",
    "study",
    "to_minari",
    "true_value",
]


def __getattr__(name: str) -> Any:
    if name not in _HEAVY:
        raise AttributeError(f"module 'opegym' has no attribute {name!r}")
    return getattr(importlib.import_module(_HEAVY[name]), name)
