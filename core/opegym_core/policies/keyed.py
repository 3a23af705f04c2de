"""Looking an observation up in a policy that was given as a dict."""

from collections.abc import Mapping
from typing import Any

from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError


def entry_for(table: Mapping[Any, Any], observations: Space, observation: Any) -> Any:
    """Return the dict's value for one observation. One of several parts is keyed by a tuple."""
    parts = observation.values() if isinstance(observation, dict) else observation
    key = tuple(parts) if isinstance(observations, spaces.Product) else observation
    if key not in table and observations == spaces.CONSTANT:
        raise OpegymError(
            "The policy depends on the observation, but the log has no observation column. "
            "Name yours with observation= (--observation on the command line)."
        )
    if key not in table:
        raise OpegymError(f"The policy has no entry for the observation {key!r}.")
    return table[key]
