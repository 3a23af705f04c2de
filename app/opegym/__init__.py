"""What a policy is worth before you run it. Importing this registers the environments.

`__init__.pyi` lists the exports, for editors and type checkers too. Each is imported on first use,
so that recording waits for no evaluator, and nothing waits for Numba or PyTorch.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

import opegym_envs  # noqa: F401

_MODULES = {
    alias.name: str(statement.module)
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
# RecordCallback is left out so that `import *` works without PyTorch.
__all__ = sorted(_MODULES.keys() - {"RecordCallback"})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'opegym' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
