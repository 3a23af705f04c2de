"""Do rewards and transitions stay the same from step to step?"""

from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.pooling import homogeneity_p, steps_agree
from opegym_evaluators.results import Finding, passed, tested, untested

SAME_EVERY_STEP = "The dynamics are the same at every step."


def changing_dynamics(p_value: float, fails: bool, advice: str = "Use pool=False.") -> Finding:
    message = (
        "Rewards or transitions change with the step, perhaps through a hidden state, so pooling "
        f"the steps is wrong. {advice}"
    )
    return tested(
        "changing-dynamics", p_value, fails=fails, message=message, assumes=(SAME_EVERY_STEP,)
    )


def check_changing_dynamics(data: Batch) -> Finding:
    if data.longest == 1:
        return passed("changing-dynamics", "Episodes have one step.")
    if not data.finite:
        return untested("changing-dynamics", "With features, 'fqe' makes it for its own regressor.")
    return changing_dynamics(homogeneity_p(data), fails=not steps_agree(data))
