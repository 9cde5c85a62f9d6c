"""Intersections of slabs on any back end: a checked point, or a checked Farkas vector."""

from dataclasses import dataclass, replace

import numpy as np

from sdpmean._data.conversion import read_slabs, read_vector
from sdpmean._typing import Array, TableLike
from sdpmean._utils.linalg import compute_row_norms, divide_or_zero
from sdpmean.certificates.slabs import (
    compute_proven_widening,
    compute_rounding_error,
    compute_violations,
    is_inside,
    repair_farkas,
)
from sdpmean.problems import SlabProblem, Solution
from sdpmean.solvers import SolverChoice, SolverDispatcher, resolve_solver
from sdpmean.solvers.protocol import make_solver_error, read_witness

# Bounds this many violations away cannot bind, and are ill-conditioned for a general solver.
_MAX_BOUND_DISTANCE = 1e4
# Interior-point solvers leave small multipliers on every slab. Those below each share of the
# largest are zeroed in turn, until a vector proves nearly as much as the solver claims.
_SPARSITY_THRESHOLDS, _MIN_PROVEN_RATIO = (1e-3, 1e-6, 1e-9, 0), 0.999999
# A point that misses by the solver's tolerance is solved for again, while that gains this factor.
_MAX_SOLVES, _MIN_REFINEMENT_GAIN = 40, 10
# The accepted gap on the least widening, relative to the worst violation.
_WIDENING_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Intersection:
    """Either a point in every slab, or proof that there is none.

    Attributes
    ----------
    point : ndarray of shape (d,) or None
        A point in every slab, once they are widened by `widening`.
    farkas : ndarray of shape (m,) or None
        If the slabs share no point: weights of absolute sum 1 under which the directions cancel
        but the bounds do not, positive on lower bounds and negative on upper ones.
    widening : float
        How far every bound has to move outward before the slabs meet.
    multipliers : ndarray of shape (m,)
        The point's multipliers, with the signs of `farkas`.
    iterations : int
        The solver's iterations.
    """

    point: Array | None
    farkas: Array | None
    widening: float
    multipliers: Array
    iterations: int = 0


def intersect_slabs(
    directions: TableLike,
    lower: TableLike,
    upper: TableLike,
    *,
    anchor: TableLike | None = None,
    solver: SolverChoice = "auto",
) -> Intersection:
    """Find a point with ``lower <= directions @ x <= upper``, or prove that there is none.

    Parameters
    ----------
    directions : array-like of shape (m, d)
        One normal per slab.
    lower, upper : array-like of shape (m,)
        The bounds; -inf or inf leaves a side open.
    anchor : array-like of shape (d,), optional
        The point returned is the nearest to this one, by default to 0.
    solver : str or Solver
        The back end.

    Returns
    -------
    Intersection
        For empty slabs, a checked Farkas vector, the smallest widening and a point that needs
        no more.
    """
    directions, lower, upper = read_slabs(directions, lower, upper)
    d, backend = directions.shape[1], resolve_solver(solver, (SlabProblem,))
    anchor = np.zeros(d) if anchor is None else read_vector(anchor, "anchor", d)
    if (lower > upper).any():
        raise ValueError(f"lower exceeds upper in slab {np.argmax(lower > upper)}")
    if not directions.any(axis=1).all():
        raise ValueError(f"directions has a zero row at index {np.argmin(directions.any(axis=1))}")
    found = find_nearest_point(directions, lower, upper, anchor, backend)
    if found.farkas is None:
        return found
    return find_least_widening(directions, lower, upper, anchor, backend)


def find_nearest_point(
    directions: Array,
    lower: Array,
    upper: Array,
    anchor: Array,
    solver: SolverDispatcher,
    basis: Array | None = None,
) -> Intersection:
    """Return the point of the slabs nearest the anchor, or a Farkas vector and no point.

    Distance is measured in the coordinates of the rows of `basis`, if there is one.
    """
    slabs, zeros = (directions, lower, upper), np.zeros(len(lower))
    if is_inside(*slabs, anchor):
        return Intersection(anchor, None, 0.0, zeros)
    normals = directions if basis is None else directions @ basis.T
    sizes = compute_row_norms(normals)
    origin, violation = anchor, (compute_violations(*slabs, anchor) / sizes).max()
    iterations, multipliers = 0, zeros
    # The least widening decides only where the nearest point does not.
    for widen in (False, True):
        for _ in range(_MAX_SOLVES):
            solution = _solve_scaled(*slabs, normals, sizes, basis, solver, origin, widen=widen)
            point, iterations = solution.primal, iterations + solution.iterations
            if point is None or widen:
                farkas, widening = _extract_farkas(*slabs, sizes, solution.dual)
                if widening > 0:
                    return Intersection(None, farkas, widening, zeros, iterations)
            elif origin is anchor and solution.dual is not None:
                multipliers = solution.dual
            if point is None:
                break
            if is_inside(*slabs, point):
                return Intersection(point, None, 0.0, zeros if widen else multipliers, iterations)
            remaining = (compute_violations(*slabs, point) / sizes).max()
            if remaining > violation / _MIN_REFINEMENT_GAIN:
                break
            origin, violation = point, remaining
    reason = "it found neither a point nor proof that there is none"
    raise make_solver_error(solver, solution, reason, point)


def find_least_widening(
    directions: Array,
    lower: Array,
    upper: Array,
    origin: Array,
    solver: SolverDispatcher,
    basis: Array | None = None,
) -> Intersection:
    """Return a point that needs the least widening, with the Farkas vector that proves it."""
    slabs = directions, lower, upper
    if is_inside(*slabs, origin):
        return Intersection(origin, None, 0.0, np.zeros(len(lower)))
    normals = directions if basis is None else directions @ basis.T
    sizes = np.full(len(normals), compute_row_norms(normals).max())
    solution = _solve_scaled(*slabs, normals, sizes, basis, solver, origin, widen=True)
    if (point := solution.primal) is None:
        raise make_solver_error(solver, solution, "it returned no point")
    needed = max(_measure_violation(*slabs, point), 0.0)
    farkas, proven = _extract_farkas(*slabs, sizes, solution.dual)
    allowed = max(proven, 0) + _WIDENING_TOLERANCE * _measure_violation(*slabs, origin)
    allowed += 2 * compute_rounding_error(directions, point).max()
    if not is_inside(directions, lower - allowed, upper + allowed, point):
        reason = f"the least widening lies between {max(proven, 0):.6g} and {needed:.6g}"
        raise make_solver_error(solver, solution, reason, point)
    return Intersection(point, farkas if proven > 0 else None, needed, farkas, solution.iterations)


def _measure_violation(directions: Array, lower: Array, upper: Array, point: Array) -> float:
    products = directions @ point
    return float(np.maximum(lower - products, products - upper).max())


def _solve_scaled(
    directions: Array,
    lower: Array,
    upper: Array,
    normals: Array,
    sizes: Array,
    basis: Array | None,
    solver: SolverDispatcher,
    origin: Array,
    *,
    widen: bool,
) -> Solution:
    """Solve in units of the origin's worst violation, and return witnesses in the data's units."""
    products = directions @ origin
    below, above = lower - products, upper - products
    if not widen:
        # Rounding would make thinner slabs seem disjoint, and would hide smaller violations.
        is_met = compute_violations(directions, lower, upper, origin) <= 0
        tolerated = np.where(is_met, np.maximum(below, -above), 0)
        slack = np.maximum(tolerated, compute_rounding_error(directions, origin) / 2)
        below, above = below - slack, above + slack
    scale = (np.maximum(below, -above) / sizes).max()
    with np.errstate(over="ignore"):
        below, above = below / sizes / scale, above / sizes / scale
    below[below < -_MAX_BOUND_DISTANCE], above[above > _MAX_BOUND_DISTANCE] = -np.inf, np.inf
    solution = solver.solve(SlabProblem(normals / sizes[:, None], below, above, widen))
    if (point := read_witness(solution.primal, normals.shape[1:])) is not None:
        point = origin + scale * (point if basis is None else point @ basis)
    dual = read_witness(solution.dual, below.shape)
    return replace(solution, primal=point, dual=None if dual is None else dual * (scale / sizes))


def _extract_farkas(
    directions: Array, lower: Array, upper: Array, sizes: Array, dual: Array | None
) -> tuple[Array, float]:
    """Return weights near a solver's dual that cancel exactly, and the widening that they prove."""
    best, proven = np.zeros(len(lower)), float((lower - upper).max()) / 2
    if dual is None or not dual.any():
        return best, proven
    dual = dual / np.abs(dual).sum()
    terms = dual * np.nan_to_num(np.where(dual > 0, lower, upper), posinf=0, neginf=0)
    claimed, shares = terms.sum(), np.abs(dual * sizes)
    supports = [shares > threshold * shares.max() for threshold in _SPARSITY_THRESHOLDS]
    if np.count_nonzero(dual) <= directions.shape[1] + 1:
        supports.reverse()  # A vertex has no spurious multipliers.
    # A solver reads tiny coefficients as 0, and only slabs that it left out can cancel those.
    supports.append((dual != 0) | np.isfinite(upper - lower))
    for support in supports:
        weights = repair_farkas(directions, dual, support)
        weights = divide_or_zero(weights, np.abs(weights).sum())
        widening = compute_proven_widening(directions, lower, upper, weights)
        if widening > max(proven, 0):
            best, proven = weights, widening
        if proven > _MIN_PROVEN_RATIO * claimed > 0:
            break
    return best, proven
