"""Geometric medians on any back end, with their certificate."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from sdpmean._data.conversion import is_sparse, to_dense
from sdpmean._data.point_batch import Batch, PointSets, compute_shares, upscale_tiny_points
from sdpmean._data.row_source import CHUNK_CELLS
from sdpmean._data.scaling import Scaling
from sdpmean._typing import Array
from sdpmean._utils.linalg import EPS, compute_row_norms, divide_or_zero
from sdpmean._utils.parallel import map_in_threads
from sdpmean._utils.progress import track_progress
from sdpmean.certificates.median import (
    MAX_ROUNDING_RESIDUAL,
    MedianCertificate,
    MedianSubgradient,
    compute_irls_shares,
    compute_objective_gap,
)
from sdpmean.exceptions import SolverError
from sdpmean.problems import MAX_COEFFICIENTS, MedianProblem, Solution
from sdpmean.solvers import SolverDispatcher
from sdpmean.solvers.native.median_descent import MeasuredMedians
from sdpmean.solvers.native.median_newton import refine_medians
from sdpmean.solvers.protocol import make_solver_error, read_witness

# A batch's indices; its centres, residuals, gaps and row weights; and counts over its problems.
type _Summary = tuple[Array, Sequence[Array], dict[str, int]]

DEFAULT_TOL = 1e-10
_STARTING_TOL = 1e-6
# Newton's method converges in under ten steps from a point that passes the check below.
_MAX_POLISH_STEPS = 50
# Polishing must not hide a failed solve, so a back end's own point needs this residual, with the
# rows within this many scales counted as at the point.
_MAX_UNPOLISHED_RESIDUAL = 1e-2
# Over half the weight, so that a scale of 0 proves the centre to be the median.
_SCALE_QUANTILE = 0.6
# BLAS's own threads are faster on problems that are larger than this.
_MAX_THREADED_CELLS = 4 * CHUNK_CELLS


def find_starting_point(points: Array, solver: SolverDispatcher) -> Array:
    """Return an approximate geometric median, which is robust enough to start any search."""
    sets = PointSets(points, None, False)
    try:
        return find_median(sets, solver, _STARTING_TOL, auxiliary=True)[0].center
    except SolverError as error:
        if error.best is None:
            raise
        return np.asarray(error.best)


def find_median(
    sets: PointSets, solver: SolverDispatcher, tol: float = DEFAULT_TOL, *, auxiliary: bool = False
) -> tuple[MedianCertificate, Array, int, int]:
    """Solve every problem of a stack, or raise.

    Returns the certificate, the weights that make each median a weighted mean, and the counts of
    rows used and omitted.
    """
    n, d = sets.values.shape[-2:]
    backend = solver.select_backend(_make_template(n, d, tol, auxiliary))
    solve_batch = getattr(backend, "solve_batch", None)
    if not solve_batch and is_sparse(sets.values) and n * d > MAX_COEFFICIENTS:
        raise ValueError(
            f"solver {solver.name} takes dense points, which is limited to {MAX_COEFFICIENTS:,} "
            f"coefficients, and these have {n * d:,}: use solver='native'"
        )

    def summarize(batch: Batch) -> _Summary:
        indices, points, weights, omitted_count = batch
        shares, totals = compute_shares(weights)
        scaled, factors = upscale_tiny_points(points)
        stack = MedianProblem(scaled, shares, tol, auxiliary)
        solution = solve_batch(stack) if solve_batch else None
        if not isinstance(solution, MeasuredMedians):
            solution = _polish(stack, solution, solver)
        center, distances = solution.primal / factors[:, None], solution.distances
        objective = np.vecdot(shares, distances) * totals / factors
        gap = compute_objective_gap(solution.residual, objective)
        row_weights = compute_irls_shares(shares, distances)
        counts = {
            "used": int(np.count_nonzero(shares)),
            "omitted": omitted_count,
            "iterations": solution.iterations,
            "unconverged": len(center) - int(np.count_nonzero(solution.converged)),
            "coarse": int(scaled is not points or _is_coarse(center, shares, distances)),
        }
        return indices, (center, solution.residual, gap, row_weights), counts

    is_thread_safe = solve_batch and getattr(backend, "thread_safe", False)
    threaded = bool(is_thread_safe) and n * d <= _MAX_THREADED_CELLS
    # Where missing cells are expected, a late one would waste the solves before it.
    expects_missing = sets.omit and bool(sets.stack_shape)
    scan = expects_missing or not (solve_batch and getattr(backend, "detects_non_finite", False))
    try:
        arrays, counts = _join_batches(sets, summarize, threaded, scan)
    except FloatingPointError:
        if scan:
            raise
        arrays, counts = _join_batches(sets, summarize, threaded, scan=True)

    shape = sets.stack_shape
    center, residual, gap, row_weights = (
        array.reshape(shape + array.shape[1:])[()] for array in arrays
    )
    if solve_batch:
        solver.record(MedianProblem, backend, counts["iterations"])
    if counts["unconverged"]:
        reason = f"the residual is {np.fmax.reduce(np.ravel(residual)):.3g}, above tol={tol:g}"
        raise make_solver_error(solver, Solution(None), reason, center)
    certificate = MedianCertificate(center, residual, gap, sets.weights, sets.omit)
    if counts["coarse"]:
        certificate = certificate.add_rounding_error(sets)
    return certificate, row_weights, counts["used"], counts["omitted"]


@lru_cache(maxsize=16)
def _make_template(n: int, d: int, tol: float, auxiliary: bool) -> MedianProblem:
    """Return a problem of zeros, by whose shape a back end is selected before any data is read."""
    return MedianProblem(np.broadcast_to(0.0, (n, d)), np.broadcast_to(1.0, n), tol, auxiliary)


def _join_batches(
    sets: PointSets, summarize: Callable[[Batch], _Summary], threaded: bool, scan: bool
) -> tuple[Sequence[Array], dict[str, int]]:
    """Join the batches' summaries. A problem that is in no batch has no rows, and gets NaN."""
    batches = sets.iter_batches(scan=scan)
    if not sets.stack_shape:
        return summarize(next(batches))[1:]
    count, (n, d) = sets.problem_count, sets.values.shape[-2:]
    joined = [np.full((count, d), np.nan), *np.full((2, count), np.nan), np.zeros((count, n))]
    totals: Counter[str] = Counter()
    batches = track_progress(batches, "batches of medians")
    with map_in_threads(summarize, batches, threaded) as results:
        for indices, arrays, counts in results:
            for output, array in zip(joined, arrays, strict=True):
                output[indices] = array
            # The problems of a stack iterate together.
            totals["iterations"] = max(totals["iterations"], counts.pop("iterations"))
            totals.update(counts)
    return joined, totals


def _is_coarse(location: Array, weights: Array, distances: Array) -> bool:
    """Return whether rounding a location may cause more residual than `verify` allows."""
    roundings = 4 * EPS * np.abs(location).sum(axis=1)
    if roundings.max() <= MAX_ROUNDING_RESIDUAL * distances.min():
        return False
    with np.errstate(over="ignore"):
        residuals = roundings * divide_or_zero(weights, distances).sum(axis=1)
    return bool(np.any(residuals > MAX_ROUNDING_RESIDUAL))


def _polish(
    stack: MedianProblem, solution: Solution | None, solver: SolverDispatcher
) -> MeasuredMedians:
    """Check a batch's points, or solve its problems one by one, and finish by Newton's method."""
    shape = len(stack.weights), stack.points.shape[-1]
    if solution is not None and read_witness(solution.primal, shape) is None:
        raise make_solver_error(solver, solution, f"it returned no finite points of shape {shape}")
    starts = np.array([_find_checked_point(stack, i, solution, solver) for i in range(shape[0])])
    with np.errstate(all="ignore"):
        location, subgradient, _ = refine_medians(
            stack.points, stack.weights, starts, stack.tol, _MAX_POLISH_STEPS
        )
    return MeasuredMedians(
        primal=location,
        iterations=solution.iterations if solution else 0,
        residual=subgradient.residual,
        converged=subgradient.residual <= stack.tol + subgradient.allowance,
        distances=subgradient.offsets.norms,
    )


def _find_checked_point(
    stack: MedianProblem, index: int, solution: Solution | None, solver: SolverDispatcher
) -> Array:
    """Return a row of the solution, or solve at unit scale with the far points clipped."""
    used = stack.weights[index] > 0
    points = to_dense(stack.points if is_sparse(stack.points) else stack.points[index])[used]
    weights = stack.weights[index, used]
    quantile = partial(np.quantile, axis=0, weights=weights, method="inverted_cdf")
    origin = np.asarray(quantile(points, 0.5))
    scale = float(quantile(compute_row_norms(points - origin), _SCALE_QUANTILE))
    if scale == 0:
        return origin
    scaling = Scaling(origin, scale)
    scaled = scaling.points(points)
    if solution is not None:
        x = scaling.to_scaled(np.asarray(solution.primal)[index])
    else:
        solution = solver.solve(replace(stack, points=scaled, weights=weights * len(weights)))
        if (x := read_witness(solution.primal, origin.shape)) is None:
            raise make_solver_error(solver, solution, "it returned no point")
    subgradient = MedianSubgradient.compute(
        x[None], scaled[None], weights[None], _MAX_UNPOLISHED_RESIDUAL
    )
    if not stack.auxiliary and not subgradient.residual[0] <= _MAX_UNPOLISHED_RESIDUAL:
        reason = f"the residual at its point is {subgradient.residual[0]:.3g}"
        raise make_solver_error(solver, solution, reason, scaling.to_data(x))
    return scaling.to_data(x)
