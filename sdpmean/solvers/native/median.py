"""Geometric medians of a stack of problems: a fast phase, then a safeguarded one for the rest.

`median_dense` or `median_descent` solves most problems. `median_newton` finishes those that are
nearly collinear, at an extreme scale, close to a data point or slow to converge.
"""

from dataclasses import replace

import numpy as np

from sdpmean._data.conversion import MAX_MAGNITUDE, is_sparse, to_dense
from sdpmean._data.linear_operator import (
    MAX_NARROW_COLUMNS,
    center_points,
    select_problems,
)
from sdpmean._data.row_source import CHUNK_CELLS
from sdpmean._typing import Array, Matrix
from sdpmean._utils.linalg import compute_row_norms, factor_gram
from sdpmean.certificates.median import compute_irls_shares
from sdpmean.solvers.native.median_dense import solve_narrow_stack, solve_small_median
from sdpmean.solvers.native.median_descent import (
    COLLINEAR_COSINE,
    MeasuredMedians,
    compute_clipped_shares,
    run_descent,
)
from sdpmean.solvers.native.median_newton import find_median_on_line, refine_medians

# A problem that needs more steps than this is ill-conditioned, and suits `median_newton`.
_MAX_FAST_ITERATIONS = 30
# Below this many multiplications a Hessian costs less than the calls of one more iteration.
_MAX_HESSIAN_COST = 2**16
# Up to this cost for each, vectorising across the problems beats a BLAS call for each.
_MAX_STACKED_HESSIAN_COST = 2**13
# Up to this many rows, and this many columns for each, a Gram matrix costs less than it saves.
_MAX_GRAM_ROWS, _MIN_GRAM_COLUMNS_PER_ROW = 128, 16
# Below these sizes a centred copy is cheaper than the test of whether it is needed.
_MAX_CENTERED_NARROW_CELLS, _MAX_CENTERED_CELLS = 2**23, 2**17
# Data that lies more than this many spreads from 0 would cancel in the expansion of a distance.
_MAX_UNCENTERED_OFFSET = 10


def solve_medians(points: Matrix, weights: Array, tol: float, max_iter: int) -> MeasuredMedians:
    """Return the median of each problem, to a residual of `tol`.

    Raises `FloatingPointError` if the points hold NaN, infinity or values near overflow.
    """
    count, (n, d) = len(weights), points.shape[-2:]
    is_small = count == 1 and n * d * d <= _MAX_HESSIAN_COST and not is_sparse(points)
    fast_iterations = min(max_iter, _MAX_FAST_ITERATIONS)
    with np.errstate(all="ignore"):
        if is_small and (result := solve_small_median(points[0], weights[0], tol, fast_iterations)):
            return result
        result, collinear = _run_fast_phase(points, weights, tol, fast_iterations)
        (hard,) = np.nonzero(collinear | ~result.converged)
        if not hard.size:
            return result
        hard_points, location = select_problems(points, hard), result.primal
        if not max(float(hard_points.max()), -float(hard_points.min())) < MAX_MAGNITUDE:
            raise FloatingPointError("points holds NaN, infinity or values near overflow")
        if (lines := np.flatnonzero(collinear)).size:
            location[lines] = find_median_on_line(
                select_problems(points, lines), weights[lines], location[lines]
            )
        location[hard], subgradient, steps = refine_medians(
            hard_points, weights[hard], location[hard], tol, max_iter - result.iterations
        )
        result.residual[hard] = subgradient.residual
        result.converged[hard] = subgradient.residual <= tol + subgradient.allowance
        result.distances[hard] = subgradient.offsets.norms
    return replace(result, iterations=result.iterations + steps)


def _run_fast_phase(
    points: Matrix, weights: Array, tol: float, max_iter: int
) -> tuple[MeasuredMedians, Array]:
    """Return solutions, or else robust starting points, and which problems seem collinear."""
    count, (n, d) = len(weights), points.shape[-2:]
    weights = weights[:1] if weights.strides[0] == 0 else weights
    probes = _select_probes(points, weights)
    is_narrow = 1 < d <= MAX_NARROW_COLUMNS and n * d * d <= _MAX_STACKED_HESSIAN_COST
    is_narrow_stack = is_narrow and count > 1
    probes = np.asfortranarray(probes) if is_narrow_stack else probes
    a, b, c = probes.swapaxes(0, 1)
    origin = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    if is_narrow_stack:
        result = solve_narrow_stack(points, weights, origin, tol, max_iter)
        return result, _are_collinear(probes - result.primal[:, None])

    if not _needs_centering(a, b, c, origin, n):
        origin[:] = 0
    # The probes of wide data are as large as the iterates, so they are freed before the descent.
    del a, b, c
    operator = center_points(points, origin)
    is_wide = n <= min(_MAX_GRAM_ROWS, d // _MIN_GRAM_COLUMNS_PER_ROW) and n * d > CHUNK_CELLS
    gram = operator.compute_gram() if is_wide and count == 1 and not is_sparse(points) else None
    if gram is None:
        start = operator.rmatvec(compute_clipped_shares(operator.norms, weights))
    else:
        in_span = solve_medians(factor_gram(gram)[None], weights, tol / 10, max_iter)
        start = operator.rmatvec(compute_irls_shares(weights, in_span.distances))
    probes -= (origin + start)[:, None]
    collinear = _are_collinear(probes)
    del probes
    result = run_descent(operator, weights, start, ~collinear, tol, max_iter)
    result.primal[:] += origin
    return result, collinear


def _select_probes(points: Matrix, weights: Array) -> Array:
    """Return the first, middle and last of each problem's rows that have weight."""
    rows = np.array([[0, weights.shape[1] // 2, weights.shape[1] - 1]])
    if not weights.all():
        ranks = (weights > 0).cumsum(axis=1)
        targets = 1, ranks[:, -1:] // 2 + 1, ranks[:, -1:]
        rows = np.column_stack([np.argmax(ranks >= target, axis=1) for target in targets])
    if is_sparse(points):
        return to_dense(points[rows[0]])[None]
    return to_dense(points[np.arange(len(points))[:, None], rows])


def _needs_centering(a: Array, b: Array, c: Array, middle: Array, n: int) -> bool:
    """Return whether data is small, or three of its rows are far from 0 for their spread."""
    is_narrow = middle.shape[1] <= MAX_NARROW_COLUMNS
    if middle.size * n < (_MAX_CENTERED_NARROW_CELLS if is_narrow else _MAX_CENTERED_CELLS):
        return True
    spread = np.minimum(compute_row_norms(a - b), compute_row_norms(b - c))
    is_constant = (a == b) & (b == c) & (a != 0)
    is_far = compute_row_norms(middle) > _MAX_UNCENTERED_OFFSET * spread
    return bool(is_constant.any() or is_far.any())


def _are_collinear(offsets: Array) -> Array:
    """Return whether three offsets may lie on one line, or their squares leave the range."""
    norms = np.sqrt(np.einsum("pij,pij->pi", offsets, offsets))
    products = np.einsum("pij,pj->pi", offsets, offsets[:, 0])
    return ~(np.abs(products) < COLLINEAR_COSINE * norms * norms[:, :1]).any(axis=1)
