"""Stable-Baselines3 models as loggers and targets. Only this package imports PyTorch."""

import importlib.util
from typing import Any

from opegym_core.errors import OpegymError

if importlib.util.find_spec("stable_baselines3") is None:
    raise OpegymError("This needs Stable-Baselines3: install opegym with its 'sb3' extra.")

#: The package sb3-contrib, or None. It is optional.
CONTRIB: Any = importlib.util.find_spec("sb3_contrib") and importlib.import_module("sb3_contrib")
