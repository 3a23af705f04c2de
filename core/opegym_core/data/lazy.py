"""Heavy libraries that load when they are first used, even if that is by `typing.get_type_hints`."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["pa", "pd"]


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Tools probe for such names as __wrapped__.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
else:
    pd, pa = _Module("pandas"), _Module("pyarrow")
