"""The quadratic programs of `estimate` on any back end: the blend, and the calibration."""

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import RowSpace, compute_clip_factors, compute_row_norms
from sdpmean.problems import BlendProblem, CalibrationProblem
from sdpmean.solvers.native.quadratic import compute_intercept, measure_calibration
from sdpmean.solvers.protocol import ACCEPTED_GAP, SolverDispatcher, make_solver_error, read_witness

# A longer move gets nearly no weight, and is ill-conditioned for a general solver.
_MAX_MOVE_STD_ERRORS = 10.0
# Smaller coefficients are an interior-point solver's noise.
_MIN_COEFFICIENT = 1e-7
# The calibration's optimum may be 0. This gap moves the mean by under 1e-5 of the points' scale.
_ABSOLUTE_GAP = 1e-10


def find_best_blend(moves: Array, credits: Array, solver: SolverDispatcher) -> Array:
    """Return checked coefficients, for moves in standard errors of a first candidate at 0."""
    clip_factors = compute_clip_factors(compute_row_norms(moves), _MAX_MOVE_STD_ERRORS)
    clipped = moves * clip_factors[:, None]
    problem = BlendProblem(clipped @ clipped.T, credits * clip_factors)
    solution = solver.solve(problem)
    coefficients = read_witness(solution.primal, credits.shape)
    if coefficients is None or not coefficients.max() > 0:
        raise make_solver_error(solver, solution, "it returned no coefficients")
    coefficients = np.where(coefficients > _MIN_COEFFICIENT, coefficients, 0)
    coefficients /= coefficients.sum()
    # By convexity, no point of the simplex gains more than the best vertex does to first order.
    slopes = problem.gram @ coefficients - problem.credits
    if (gap := 2 * (coefficients @ slopes - slopes.min())) > ACCEPTED_GAP:
        raise make_solver_error(
            solver, solution, f"its blend may lose {gap:.2%} of the variance", coefficients
        )
    coefficients *= clip_factors
    coefficients[0] += max(1 - coefficients.sum(), 0)
    return coefficients


def find_calibration(
    points: Array, base_weights: Array, target: Array, ridge: float, solver: SolverDispatcher
) -> tuple[float, Array]:
    """Return the a and b for which ``base_weights * max(0, 1 + a + points @ b)`` is optimal.

    Those weights sum to 1, and their duality gap is checked. The points have about unit scale:
    beyond about 1e6, rounding in ``points @ b`` can exceed the weight that a far row should get.
    """
    used = base_weights > 0
    if not used.all():
        points, base_weights = points[used], base_weights[used]
    problem = CalibrationProblem(points, base_weights, target, ridge)
    if points.shape[1] > len(points) + 1:
        span = RowSpace.from_rows(np.vstack([points, target]))
        coordinates = span.coordinates
        reduced = CalibrationProblem(coordinates[:-1], base_weights, coordinates[-1], ridge)
    else:
        span, reduced = RowSpace(points), problem
    solution = solver.solve(reduced)
    slope = read_witness(solution.dual, reduced.target.shape)
    if slope is None:
        raise make_solver_error(solver, solution, "it returned no multipliers")
    slope = span.lift(slope)
    scores = points @ slope
    intercept = compute_intercept(scores, base_weights)
    gradient, objective = measure_calibration(problem, np.maximum(1 + intercept + scores, 0), slope)
    gap = gradient @ gradient / ridge
    if not gap <= ACCEPTED_GAP * objective + _ABSOLUTE_GAP:
        reason = f"the duality gap is {gap:.3g}, of an objective of {objective:.3g}"
        raise make_solver_error(solver, solution, reason, (intercept, slope))
    return intercept, slope
