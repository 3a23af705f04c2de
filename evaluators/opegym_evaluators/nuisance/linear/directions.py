"""Where a Q-function's basis spends its curves: along the directions in which a rough fit changes.

Those are the leading axes of its gradients' mean outer product (Hristache and others, 2001), and of the
curvature that its residuals show (Li, 1992).
"""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_core.models.basis import Basis, with_bends
from opegym_evaluators.nuisance.features import amounts
from opegym_evaluators.nuisance.linear.q import LinearQ
from opegym_evaluators.nuisance.transitions import Transitions

_MOST_AXES, _MOST_BENT, _MOST_CENTRES = 8, 12, 150
_MOST_COEFFICIENTS, _ALL_LAYERS = 480, 2_000_000  # The second is for their squares.
_ROWS_A_COEFFICIENT = 10
_GROUPS, _CLEAR = 20, 9  # The second is a squared count of standard errors.
_CENTRES_AN_AXIS = 50
_REACH = 1.5  # A radius, over the distance to the nearest earlier centre.
_NEGLIGIBLE = 0.001  # Of the leading axis's squared gradient.
_ROWS_FOR_GRADIENTS, _ROWS_FOR_CURVATURE = 400, 20_000


def spare_curves(moves: Transitions) -> int:
    """Return how many curves each action can afford."""
    layers, inputs = moves.layout.layers, moves.logged.shape[1]
    rows = round(max(len(x.rows(moves.log)) for x in layers[:2]) * moves.inverse_design_effect)
    most = min(_MOST_COEFFICIENTS, (_ALL_LAYERS / len(layers)) ** 0.5, rows / _ROWS_A_COEFFICIENT)
    return max(int(most / moves.actions) - inputs - 1, 0)


def rough_basis(moves: Transitions) -> Basis:
    """Return the basis in which each input bends by itself, if there is room for that."""
    bent = _may_bend(moves)
    return Basis.additive(
        moves.logged.shape[1], bent if 3 * len(bent) <= spare_curves(moves) else bent[:0]
    )


def fine_basis(moves: Transitions, rough: LinearQ, residual: FloatArray) -> Basis:
    """Return the basis for the directions that matter to a `rough` fit, or to its `residual`."""
    # The seed already moves the folds, and need not move the basis too.
    rng, inputs = np.random.default_rng(0), moves.logged
    shuffled = rng.permutation(len(inputs))
    metric = _gradients(moves, rough, shuffled[:_ROWS_FOR_GRADIENTS])
    metric += _curvature(moves, residual, shuffled[:_ROWS_FOR_CURVATURE])
    metric += _leading_to(moves, metric, shuffled[:_ROWS_FOR_CURVATURE])
    if moves.layout.clock:
        metric[moves.layout.encoding.width] = metric[:, moves.layout.encoding.width] = 0
    spare, matters = spare_curves(moves), np.diag(metric)
    bent = _may_bend(moves)
    bent = bent[matters[bent] > _NEGLIGIBLE * matters.max(initial=0)]
    bent = np.sort(bent[np.argsort(-matters[bent])[: min(_MOST_BENT, spare // 6)]])
    sizes, axes = (x[..., ::-1] for x in np.linalg.eigh(metric))
    count = min(
        int((sizes > _NEGLIGIBLE * sizes.max(initial=0)).sum()), _MOST_AXES, int(spare**0.5 * 0.8)
    )
    axes = axes[:, :count] * sizes[:count] ** 0.25
    position = inputs[shuffled[:_ROWS_FOR_CURVATURE]] @ axes
    scale = float(ratio(count, position.var(axis=0).sum())) ** 0.5
    spare -= 3 * len(bent) + count * (count + 1) // 2
    return Basis(
        bent,
        axes * scale,
        *_spread_out(position * scale, min(spare, _MOST_CENTRES, _CENTRES_AN_AXIS**count - 1)),
    )


def _may_bend(moves: Transitions) -> IntArray:
    """Return the inputs that are amounts. Curves in the step would blur it, and grow with each backup."""
    found = amounts(moves.logged)
    return found[found != moves.layout.encoding.width] if moves.layout.clock else found


def _spread_out(points: FloatArray, count: int) -> tuple[FloatArray, FloatArray]:
    """Return centres, each the point farthest from those before, and radii that shrink as they crowd."""
    points = points[: 5 * count]
    chosen, radii = list[int](), list[float]()
    distance = np.full(len(points), float(points.shape[1]) ** 0.5)
    while len(chosen) < count and distance.max() > 1e-6:
        chosen.append(int(distance.argmax()))
        radii.append(distance.max())
        distance = np.minimum(
            distance, _REACH * np.linalg.norm(points - points[chosen[-1]], axis=1)
        )
    return points[chosen], np.array(radii)


def _gradients(moves: Transitions, rough: LinearQ, rows: IntArray) -> FloatArray:
    """Return the mean outer product of Q's gradients, less the part that the folds show to be noise."""
    inputs, bent, width = moves.logged[rows], rough.basis.bent, moves.logged.shape[1]
    slopes = (with_bends(inputs + 1e-3, bent) - with_bends(inputs, bent)) / 1e-3
    owner = np.eye(width)[np.concatenate([np.arange(width), *[bent] * 3])]
    step = np.minimum(moves.log.step[rows], rough.layout.steps - 1)
    by_fold = rough.coefficients[:, step, moves.action[rows], 1:] * slopes @ owner
    mean, folds = by_fold.mean(axis=0), len(by_fold)
    noise = (by_fold - mean).reshape(-1, width)
    return np.asarray((mean.T @ mean - (1 - 1 / folds) * noise.T @ noise) / len(rows))


def _curvature(moves: Transitions, residual: FloatArray, rows: IntArray) -> FloatArray:
    """Return the same for the residuals' quadratic part, whose noise groups of episodes show."""
    width = moves.logged.shape[1]
    total, group = np.zeros((width, width)), moves.log.episode[rows] % _GROUPS
    for action in np.unique(moves.action[rows]):
        own = moves.action[rows] == action
        centred = residual - residual[rows[own]].mean()
        parts = np.array(
            [
                (x := moves.logged[some].clip(-3, 3)).T * centred[some] @ x / own.sum()
                for some in (rows[own & (group == each)] for each in range(_GROUPS))
            ]
        )
        # Most pairs of columns have no part in it.
        found, variance = parts.sum(axis=0), _GROUPS * parts.var(axis=0, ddof=1)
        found *= found**2 > _CLEAR * variance
        total += own.mean() * found @ found
    return total


def _leading_to(moves: Transitions, metric: FloatArray, rows: IntArray) -> FloatArray:
    """Return the `metric` of the next step in terms of this one, since Q curves along what leads to it."""
    rows = rows[moves.continues[rows]]
    now, later = moves.logged[rows], moves.wanted[rows + 1]
    slopes = np.linalg.solve(
        now.T @ now + (1 + len(rows) / 100) * np.eye(len(metric)), now.T @ later
    )
    return np.asarray(slopes @ metric @ slopes.T)
