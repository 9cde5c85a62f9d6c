"""Slab problems by SciPy's active-set and simplex codes."""

import numpy as np
import scipy

from sdpmean._typing import Array
from sdpmean.problems import SlabProblem, Solution

# The problem arrives at unit scale, where smaller values are rounding error.
_ZERO_TOLERANCE = 1e-12
# The tightest that HiGHS accepts.
_HIGHS_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
# Ten times SciPy's default, which degenerate slabs exhaust.
_NNLS_STEPS_PER_SIDE = 30


def solve_slabs(problem: SlabProblem) -> Solution:
    """Return the least-norm or least-widening point, or a Farkas vector."""
    m = len(problem.directions)
    # The sides Gx >= h: lower bounds first, then upper ones.
    normals = np.vstack([problem.directions, -problem.directions])
    bounds = np.append(problem.lower, -problem.upper)
    solve = _minimize_widening if problem.widen else _minimize_norm
    point, multipliers, iterations = solve(normals, bounds)
    dual = None if multipliers is None else multipliers[:m] - multipliers[m:]
    return Solution(point, dual, iterations)


def _minimize_norm(normals: Array, bounds: Array) -> tuple[Array | None, Array | None, int]:
    """Minimise |x| by non-negative least squares on a growing set of violated sides.

    The nearest non-negative combination of the rows [G | h] to (0, 1) either hits it, and is
    then a Farkas vector, or leaves a residual that is proportional to the least-norm point.
    """
    d = normals.shape[1]
    point, multipliers = np.zeros(d), np.zeros(len(bounds))
    target = np.append(np.zeros(d), 1.0)
    working = np.zeros(len(bounds), bool)
    rounds = 0
    while True:
        violation = np.where(working, 0, bounds - normals @ point)
        # At most d sides bind at the optimum, so a round adds a little over twice as many.
        worst = np.argsort(-violation)[: 2 * d + 8]
        worst = worst[violation[worst] > _ZERO_TOLERANCE]
        if not worst.size:
            return point, multipliers, rounds
        rounds += 1
        working[worst] = True
        sides = np.flatnonzero(working)
        system = np.vstack([normals[sides].T, bounds[sides]])
        try:
            combination = scipy.optimize.nnls(
                system, target, maxiter=_NNLS_STEPS_PER_SIDE * len(sides)
            )[0]
        except RuntimeError:
            return None, None, rounds
        residual = system @ combination - target
        multipliers[sides] = combination
        if -residual[d] < _ZERO_TOLERANCE:
            return None, multipliers, rounds
        point = residual[:d] / -residual[d]
        multipliers /= -residual[d]


def _minimize_widening(normals: Array, bounds: Array) -> tuple[Array | None, Array | None, int]:
    """Minimise t subject to Gx + t >= h and t >= 0."""
    d = normals.shape[1]
    sides = np.flatnonzero(np.isfinite(bounds))
    result = scipy.optimize.linprog(
        np.append(np.zeros(d), 1.0),
        -np.column_stack([normals[sides], np.ones(len(sides))]),
        -bounds[sides],
        bounds=[(None, None)] * d + [(0, None)],
        options=_HIGHS_OPTIONS,
    )
    if result.x is None:
        return None, None, result.nit
    multipliers = np.zeros(len(bounds))
    multipliers[sides] = -result.ineqlin.marginals
    return result.x[:d], multipliers, result.nit
