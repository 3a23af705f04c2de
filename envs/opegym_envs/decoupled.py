"""Decoupled-POMDP-v0: what is a treatment worth, if clinicians saw an infection that the log omits?"""

import numpy as np

from opegym_core.arrays import FloatArray, distributions, numbers
from opegym_core.errors import OpegymError, number
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.tables import StatePolicy
from opegym_envs.tabular import TabularEnv
from opegym_envs.vector import vector_maker

# By symptoms, infection and action.
_INFECTED_NEXT = tuple(((0.05 + 0.05 * z,) * 2, (0.95, 0.7)) for z in range(3))
_GOOD_DAY = tuple(
    ((0.9 - 0.05 * z, 0.85 - 0.05 * z), (0.2 - 0.05 * z, 0.3 - 0.05 * z)) for z in range(3)
)
_CLINICIAN_TREATS = tuple((0.15 + 0.05 * z, 0.75 + 0.05 * z) for z in range(3))


class DecoupledEnv(TabularEnv):
    """A patient has symptoms z (0 to 2) and a hidden infection u. Wait (0) or treat (1).

    The observation is (z, a rapid test of u). The `clinician` sees u and ignores the test. The
    state is numbered 2z + u, and `prior_observation` is an earlier reading of the symptoms.
    """

    state_names = tuple(f"{z}, {u}" for z in range(3) for u in ("well", "ill"))
    observation_names = tuple(f"{z}, {test}" for z in range(3) for test in ("-", "+"))

    def __init__(
        self,
        *,
        horizon: int = 5,
        start_infected: float = 0.5,
        test_accuracy: float = 0.85,
        symptom_persistence: float = 0.1,
        symptoms: object = ((0.7, 0.2, 0.1), (0.1, 0.2, 0.7)),
        infected_next: object = _INFECTED_NEXT,
        good_day: object = _GOOD_DAY,
        clinician_treats: object = _CLINICIAN_TREATS,
        observe_step: bool = False,
        render_mode: str | None = None,
        **unexpected: object,
    ) -> None:
        law = distributions("symptoms", _table("symptoms", symptoms, (2, 3)))
        stay = number("symptom_persistence", symptom_persistence, 0, 1)
        next_symptoms = stay * np.eye(3)[:, None] + (1 - stay) * law  # By z, u′ and z′.
        next_infection = _coins("infected_next", infected_next, (3, 2, 2))
        wrong, right = _coins("test_accuracy", test_accuracy, ())
        model = TabularModel(
            start=(law.T * _coins("start_infected", start_infected, ())).ravel(),
            transitions=np.einsum("zuav,zvy->zuayv", next_infection, next_symptoms).reshape(
                6, 2, 6
            ),
            rewards=_coins("good_day", good_day, (3, 2, 2)).reshape(6, 2, 2),
            reward_values=[0, 1],
            emissions=np.kron(np.eye(3), [[right, wrong], [wrong, right]]).reshape(6, 3, 2),
            prior_emissions=np.tile(law, (3, 1)),
            horizon=horizon,
        )
        policies = {
            "clinician": StatePolicy(
                _coins("clinician_treats", clinician_treats, (3, 2)).reshape(6, 2)
            ),
            "treat-if-positive": [[[1, 0], [0, 1]]] * 3,
            "always-treat": [[[0, 1], [0, 1]]] * 3,
            "never-treat": [[[1, 0], [1, 0]]] * 3,
        }
        super().__init__(model, policies, observe_step, render_mode, **unexpected)


def _table(name: str, given: object, shape: tuple[int, ...]) -> FloatArray:
    table = numbers(name, given)
    if table.shape != shape or table.min() < 0 or table.max() > 1:
        raise OpegymError(f"{name} must be probabilities of shape {shape}; found {given!r}.")
    return table


def _coins(name: str, given: object, shape: tuple[int, ...]) -> FloatArray:
    table = _table(name, given, shape)
    return np.stack([1 - table, table], axis=-1)


make_vector = vector_maker(DecoupledEnv)
