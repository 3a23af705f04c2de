"""Stable-Baselines3 models as loggers and targets. Only this package imports PyTorch."""

import importlib.util

from opegym_core.errors import OpegymError

if importlib.util.find_spec("stable_baselines3") is None:
    raise OpegymError("This needs Stable-Baselines3: install opegym with its 'sb3' extra.")
