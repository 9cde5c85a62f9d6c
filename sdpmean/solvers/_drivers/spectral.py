"""Spectral reweighting and the pair SDP on any back end."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sdpmean._data.scaling import Scaling
from sdpmean._typing import Array
from sdpmean._utils.linalg import (
    RowSpace,
    compute_norm,
    compute_psd_factor,
    compute_row_norms,
    find_kth_largest,
)
from sdpmean._utils.validation import floor_fraction
from sdpmean.certificates.eigenvalue import (
    compute_dual_bound,
    compute_pair_dual_bound,
    compute_pair_objective,
    compute_pair_violation,
    compute_quadratic_forms,
    compute_top_eigenvalue,
    repair_weights,
)
from sdpmean.problems import PairProblem, Solution, SpectralProblem
from sdpmean.solvers import SolverDispatcher
from sdpmean.solvers.protocol import ACCEPTED_GAP, make_solver_error, read_witness

# A point this many scales away could get 1% of full weight at best, and is ill-conditioned.
_MAX_SCALED_DISTANCE = 10.0
# The alternation ends once the centre moves by this share of a deviation, which gains little more.
_CENTER_TOLERANCE, _MAX_CENTRINGS = 0.25, 30
# The optimum may be 0; the points have unit scale.
_ABSOLUTE_GAP = 1e-7
# An axis with a smaller share of the density factor's norm is left out of the result.
_MIN_AXIS_SHARE = 1e-3
# A program whose cap leaves less relative slack than this has no interior.
_MIN_CAP_SLACK = 1e-6

# Feasible weights, the program's value at them, and a factor of the density matrix.
type Witnesses = tuple[Array, float, Array]


class Reweighted(NamedTuple):
    """Weights on the points, with their mean and the root of the program's value."""

    location: Array
    weights: Array
    deviation: float
    density_factor: Array
    share: float


def find_spectral_center(
    points: Array, start: Array, share: float, solver: SolverDispatcher
) -> Reweighted:
    """Alternate between the weights and their mean, until the mean settles.

    Each half lowers the top eigenvalue: the weights by their program, and the centre because a
    weighted mean minimises the second moment in every direction.
    """
    center, solve = start, partial(_solve_reweighting, solver)
    for _ in range(_MAX_CENTRINGS):
        result = _reweight_near_points(points, center, share, solve, recentre=False)
        if compute_norm(result.location - center) <= _CENTER_TOLERANCE * result.deviation:
            break
        center = result.location
    return result


def find_pair_weights(
    points: Array, center: Array, share: float, solver: SolverDispatcher
) -> Reweighted:
    """Solve the pair SDP, or raise. The centre serves only to scale the points."""
    solve = partial(_solve_pairs, solver)
    return _reweight_near_points(points, center, share, solve, recentre=True)


def _reweight_near_points(
    points: Array,
    center: Array,
    share: float,
    solve: Callable[[Array, float], Witnesses],
    *,
    recentre: bool,
) -> Reweighted:
    """Solve on the points that are near enough to matter, centred, scaled and in their span."""
    offsets, kept_count = points - center, (1 - share) * len(points)
    distances = compute_row_norms(offsets)
    scale = find_kth_largest(distances, floor_fraction(share, len(points)))
    is_near = distances / _MAX_SCALED_DISTANCE <= scale
    if not is_near.all():
        offsets, distances = offsets[is_near], distances[is_near]
    scaling = Scaling(center, scale or 1.0)
    offsets = scaling.shrink(offsets, distances, _MAX_SCALED_DISTANCE)[0]
    span, count = RowSpace.from_rows(offsets), len(offsets)

    if scale > 0 and count > kept_count * (1 + _MIN_CAP_SLACK):
        weights, value, factor = solve(span.coordinates, kept_count)
    else:
        # Only uniform weights are feasible.
        Y = span.coordinates - span.coordinates.mean(axis=0) if recentre else span.coordinates
        values, axes = np.linalg.eigh(Y.T @ Y / count)
        weights, value, factor = np.full(count, 1 / count), values[-1], axes[:, -1:]

    all_weights = np.zeros(len(points))
    all_weights[is_near] = weights
    # F'F is the density matrix, which itself would have d x d entries.
    is_leading = compute_row_norms(factor.T) > _MIN_AXIS_SHARE * compute_norm(factor.ravel())
    location, deviation = scaling.to_data(weights @ offsets), scale * np.sqrt(max(value, 0))
    return Reweighted(
        location, all_weights, float(deviation), span.lift(factor.T[is_leading]), share
    )


def _solve_reweighting(solver: SolverDispatcher, Y: Array, kept_count: float) -> Witnesses:
    problem = SpectralProblem(Y, 1 / kept_count)
    solution = solver.solve(problem)
    weights, factor = _read_witnesses(solver, solution, (len(Y),), Y.shape[1])
    weights = repair_weights(problem, weights)
    upper = compute_top_eigenvalue(Y, weights)
    lower = compute_dual_bound(problem, compute_quadratic_forms(Y, factor))
    _require_small_gap(solver, solution, lower, upper, weights)
    return weights, upper, factor


def _solve_pairs(solver: SolverDispatcher, Y: Array, kept_count: float) -> Witnesses:
    solution = solver.solve(PairProblem(Y, 1 - kept_count / len(Y)))
    pairs, factor = _read_witnesses(solver, solution, (len(Y), len(Y)), Y.shape[1])
    pairs = np.maximum(pairs + pairs.T, 0) / 2
    if (excess := compute_pair_violation(pairs, kept_count)) > ACCEPTED_GAP:
        reason = f"its pair weights break a constraint by {excess:.2g}"
        raise make_solver_error(solver, solution, reason)
    transfers = read_witness(solution.transfers, pairs.shape)
    transfers = np.zeros_like(pairs) if transfers is None else transfers
    upper = compute_pair_objective(Y, pairs, kept_count)
    lower = compute_pair_dual_bound(Y @ factor, transfers, kept_count)
    weights = pairs.sum(axis=1)
    weights /= weights.sum()
    _require_small_gap(solver, solution, lower, upper, weights)
    return weights, upper, factor


def _read_witnesses(
    solver: SolverDispatcher, solution: Solution, weights_shape: tuple[int, ...], side: int
) -> tuple[Array, Array]:
    """Return the weights, and F such that FF' is the dual, made semidefinite with trace 1."""
    weights = read_witness(solution.primal, weights_shape)
    matrix = read_witness(solution.dual, (side, side))
    if weights is None or matrix is None or not (factor := compute_psd_factor(matrix)).any():
        raise make_solver_error(
            solver, solution, "it returned no usable weights and density matrix"
        )
    return weights, factor / compute_norm(factor.ravel())


def _require_small_gap(
    solver: SolverDispatcher, solution: Solution, lower: float, upper: float, weights: Array
) -> None:
    if upper - lower > ACCEPTED_GAP * upper + _ABSOLUTE_GAP:
        reason = f"the bounds on the top eigenvalue differ by {1 - lower / upper:.2%}"
        raise make_solver_error(solver, solution, reason, weights)
