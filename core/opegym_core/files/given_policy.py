"""Whatever a user gives as a policy. A data frame is read as a policy's file would be."""

from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.forms import from_form
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.schema import Schema


def as_policy(
    given: object,
    observations: Space,
    actions: Space,
    names: tuple[str, str] = ("observation", "action"),
) -> BasePolicy:
    """Return the policy for a data frame, or for any of the forms that `from_form` takes.

    `names` are the log's own names for its observation and its action.
    """
    if isinstance(given, LearnedPolicy):
        return given._used_on(Schema(observations, actions, *names))
    is_frame = hasattr(given, "__arrow_c_stream__") or hasattr(given, "to_frame")
    if is_frame and not isinstance(given, type) and spaces.is_finite(actions):
        from opegym_core.files.reading.policies import from_frame  # Loads pandas.

        given = from_frame(given, observations, actions, names)
    return from_form(given, observations, actions)
