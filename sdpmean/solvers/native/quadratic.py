"""Active-set methods for the two quadratic programs on the simplex."""

import numpy as np

from sdpmean._typing import Array
from sdpmean.problems import BlendProblem, CalibrationProblem, Solution

# Keeps the KKT system regular where the moves lie on one line; the gap cannot fall much below it.
_RIDGE, _GAP_TOLERANCE = 1e-11, 1e-10
# The duality gap over the objective at which the slope has about nine correct digits.
_RELATIVE_GAP = 1e-18
# Above this condition number, the rounding in the Hessian would swamp the ridge.
_MAX_CONDITION = 1e11


def solve_blend(problem: BlendProblem) -> Solution:
    """Start at the best vertex, and admit the coefficient with the steepest descent."""
    k, credits = len(problem.credits), problem.credits
    # The KKT system.
    system = np.ones((k + 1, k + 1))
    system[:k, :k], system[k, k] = problem.gram + _RIDGE * np.eye(k), 0
    right, coefficients = np.append(credits, 1.0), np.zeros(k)
    coefficients[np.argmin(problem.gram.diagonal() - 2 * credits)] = 1
    for iteration in range(4 * k):  # noqa: B007
        slopes = system[:k, :k] @ coefficients - credits
        if coefficients @ slopes - slopes.min() < _GAP_TOLERANCE:
            break
        free = np.append(coefficients > 0, True)
        free[np.argmin(slopes)] = True
        coefficients = _minimize_on_face(system, right, coefficients, free)
    return Solution(coefficients, None, iteration)


def _minimize_on_face(system: Array, right: Array, start: Array, free: Array) -> Array:
    """Move toward the minimiser over the free coefficients, fixing any that reaches 0."""
    while True:
        target = np.zeros(len(right))
        target[free] = np.linalg.solve(system[free][:, free], right[free])
        target = target[:-1]
        if not (negative := np.flatnonzero(target < 0)).size:
            return target
        steps = start[negative] / (start - target)[negative]
        start = start + steps.min() * (target - start)
        free[negative[np.argmin(steps)]] = False


def solve_calibration(problem: CalibrationProblem, max_iter: int) -> Solution:
    """Take semismooth Newton steps on the dual until the gap is negligible, or is all rounding.

    With r = max(0, 1 + a + Z b), the dual minimises (u @ r^2 + ridge |b|^2) / 2 - a - t @ b. That
    is piecewise quadratic, so a step is exact once the set of rows with r > 0 stops changing. The
    intercept a is eliminated, which keeps the weights u * r on the simplex at every iterate.
    """
    points, base_weights, ridge = problem.points, problem.base_weights, problem.ridge
    slope, ratios = np.zeros(points.shape[1]), np.ones(len(points))
    gradient = base_weights @ points - problem.target
    status = "iteration limit"
    for iteration in range(1, max_iter + 1):  # noqa: B007
        active = ratios > 0
        active_weights = base_weights * active
        centered = points - active_weights @ points / active_weights.sum()
        step = -_solve_ridge_system(centered * np.sqrt(active_weights)[:, None], ridge, gradient)
        changes = centered @ step
        slope = slope + step * _search_line(base_weights, ratios, changes, -gradient @ step)

        scores = points @ slope
        ratios = 1 + compute_intercept(scores, base_weights) + scores
        previous_square = gradient @ gradient
        gradient, objective = measure_calibration(problem, np.maximum(ratios, 0), slope)
        square = gradient @ gradient
        # In exact arithmetic, a step that keeps the active set leaves no gradient.
        stalled = square >= previous_square / 4 and np.array_equal(ratios > 0, active)
        stalled = stalled or not base_weights @ (ratios > 0) > 0
        if square <= _RELATIVE_GAP * ridge * objective or stalled:
            status = "stalled" if stalled else "converged"
            break
    return Solution(base_weights * np.maximum(ratios, 0), slope, iteration, status)


def compute_intercept(scores: Array, base_weights: Array) -> float:
    """Return the a at which ``base_weights @ max(0, 1 + a + scores)`` is 1 (Michelot's method)."""
    while True:
        level = (1 - base_weights @ scores) / base_weights.sum()
        active = scores > -level
        if active.all() or not base_weights @ active > 0:
            return float(level - 1)
        scores, base_weights = scores[active], base_weights[active]


def measure_calibration(
    problem: CalibrationProblem, ratios: Array, slope: Array
) -> tuple[Array, float]:
    """Return the dual's gradient g and the objective; the duality gap is |g|^2 / ridge."""
    residual = (problem.base_weights * ratios) @ problem.points - problem.target
    objective = problem.base_weights @ (ratios - 1) ** 2 + residual @ residual / problem.ridge
    return residual + problem.ridge * slope, float(objective)


def _solve_ridge_system(rows: Array, ridge: float, right_side: Array) -> Array:
    """Solve ``(rows.T @ rows + ridge * I) x = right_side``."""
    identity = np.eye(rows.shape[1])
    gram = rows.T @ rows
    if gram.trace() <= _MAX_CONDITION * ridge:
        return np.linalg.solve(gram + ridge * identity, right_side)
    factor = np.linalg.qr(np.vstack([rows, np.sqrt(ridge) * identity]), mode="r")
    return np.linalg.solve(factor, np.linalg.solve(factor.T, right_side))


def _search_line(base_weights: Array, ratios: Array, changes: Array, decrement: float) -> float:
    """Return the length in (0, 1] that minimises the dual along a Newton step.

    The derivative starts at -decrement, and would reach 0 at length 1 but for the rows that enter
    or leave the active set on the way. Each of those changes the curvature at its breakpoint.
    """
    crossing = np.flatnonzero((ratios > 0) != (ratios + changes > 0))
    if not crossing.size:
        return 1.0
    crossing = crossing[np.argsort(-ratios[crossing] / changes[crossing])]
    ratios, changes = ratios[crossing], changes[crossing]
    jumps = base_weights[crossing] * changes * np.abs(changes)
    breakpoints = -ratios / changes
    curvatures = decrement + np.append(0, jumps.cumsum())
    offsets = decrement + np.append(0, (jumps * breakpoints).cumsum())
    derivatives = curvatures * np.append(breakpoints, 1) - offsets
    segment = np.argmax(derivatives > 0)
    return float(offsets[segment] / curvatures[segment]) if derivatives[segment] > 0 else 1.0
