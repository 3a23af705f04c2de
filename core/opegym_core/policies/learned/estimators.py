"""Fitted scikit-learn models as text, in the format of skops, which runs no code from the file."""

import base64
import zipfile
from typing import Any

from opegym_core.errors import OpegymError, listing

# Parts of scikit-learn's own models that skops leaves to its caller to trust.
_TRUSTED = [
    "numpy.dtype",
    "sklearn.tree._tree.Tree",
]


def to_text(models: Any) -> str:
    """Refuse now what could not be loaded later."""
    from skops import io
    from skops.io.exceptions import UnsupportedTypeException

    instead = "Build the model from scikit-learn's own parts, or use the policy without saving it."
    try:
        data = io.dumps(models, compression=zipfile.ZIP_DEFLATED)
    except (TypeError, UnsupportedTypeException) as error:
        raise OpegymError(f"The policy's model cannot be saved: {error}. {instead}") from error
    _require_trusted(data, instead)
    return base64.b64encode(data).decode()


def from_text(text: str) -> Any:
    from skops import io

    data = base64.b64decode(text, validate=True)
    try:
        _require_trusted(data, "Learn the policy again.")
        return io.loads(data, trusted=_TRUSTED)
    except zipfile.BadZipFile as error:
        raise ValueError(f"its model is unreadable: {error}") from error


def _require_trusted(data: bytes, instead: str) -> None:
    from skops import io

    if others := [name for name in io.get_untrusted_types(data=data) if name not in _TRUSTED]:
        raise OpegymError(
            f"The policy's model holds {listing(others)}. A policy's file holds only known parts "
            f"of scikit-learn and NumPy, since others could run any code. {instead}"
        )
