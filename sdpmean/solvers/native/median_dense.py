"""The fast phase for geometric medians in few columns: Newton's method on an explicit Hessian."""

import math
from dataclasses import replace

import numpy as np

from sdpmean._data.linear_operator import MAX_SAFE_NORM, MIN_SAFE_NORM
from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_clip_factors, make_slices
from sdpmean.solvers.native.median_descent import (
    COLLINEAR_COSINE,
    MeasuredMedians,
    compute_clipped_shares,
    is_converging,
)

# Above this residual Newton's step tends to overshoot, and Weiszfeld's, which cannot, is taken.
_MAX_NEWTON_RESIDUAL = 0.1
# Keeps the Hessian of collinear points invertible.
_HESSIAN_RIDGE = 1e-9
# A stack starts in float32, at twice the speed, with some of Weiszfeld's steps. Newton's follow,
# until one starts from a typical residual so small that it reaches the limit of that precision.
_WEISZFELD_STEPS, _MAX_FLOAT32_STEPS, _FLOAT32_RESIDUAL = 2, 8, 2e-3
# A step of a stack is at most this share of the harmonic mean distance, where the Hessian holds.
_TRUST_RADIUS = 0.4
# Transposing this many problems at a time keeps them in cache, which halves the time.
_TRANSPOSED_PROBLEMS = 128


def solve_small_median(
    points: Array, weights: Array, tol: float, max_iter: int
) -> MeasuredMedians | None:
    """Solve one small problem by undamped Newton steps, or return None as soon as one fails."""
    columns = np.array(points.T, dtype=np.float64, order="C")
    # At this size the calls dominate, and `dot` is the cheapest way to multiply or to sum.
    x, ones, previous = columns.dot(weights), np.ones(len(columns)), math.inf
    for iteration in range(1, max_iter + 1):
        offsets = columns - x[:, None]
        squares = ones.dot(offsets * offsets)
        distances = np.sqrt(squares)
        irls_weights = weights / distances
        descent = offsets.dot(irls_weights)
        residual = math.sqrt(descent.dot(descent))
        if residual <= tol:
            heaviest = weights.argmax()
            cosines = np.abs(offsets[:, heaviest].dot(offsets)) / distances
            is_regular = (
                distances.min() > MIN_SAFE_NORM
                and distances.max() < MAX_SAFE_NORM
                and cosines[weights > 0].min() < COLLINEAR_COSINE * distances[heaviest]
            )
            if not is_regular:
                return None
            return MeasuredMedians(
                primal=x[None],
                iterations=iteration,
                residual=np.array([residual]),
                converged=np.array([True]),
                distances=distances[None],
            )
        if not residual < previous:
            return None
        total = irls_weights.sum()
        if residual > _MAX_NEWTON_RESIDUAL:
            x = x + descent / total
        else:
            negative_hessian = (offsets * (irls_weights / squares)).dot(offsets.T)
            negative_hessian.ravel()[:: len(x) + 1] -= total * (1 + _HESSIAN_RIDGE)
            x, previous = x - np.linalg.solve(negative_hessian, descent), residual
    return None


def solve_narrow_stack(
    points: Array, weights: Array, origin: Array, tol: float, max_iter: int
) -> MeasuredMedians:
    """Solve many small problems from an origin near each, and leave the slow ones unconverged.

    The problems lie along the last axis of every array here, so that NumPy's loops run over them.
    """
    offsets, weights = np.empty(points.T.shape), weights.T.copy()
    for part in make_slices(len(points), _TRANSPOSED_PROBLEMS):
        offsets[..., part] = points[part].T
    float32_steps = min(_MAX_FLOAT32_STEPS, max_iter - 1)
    start, inverse, iteration = _run_in_float32(offsets, weights, origin.T, float32_steps)
    step, x = start, np.zeros(start.shape)
    result = MeasuredMedians.allocate(x.T, points.shape[1])
    indices, running = np.arange(len(points)), np.ones(len(points), bool)
    while iteration < max_iter:
        iteration += 1
        offsets -= step[:, None]
        distances, irls_weights, descent = _evaluate_stack(offsets, weights)
        residual = result.record(indices, running, x.T, descent.T, distances.T, tol)
        running &= is_converging(residual, tol, iteration)
        if not running.any():
            break
        if 2 * np.count_nonzero(running) <= len(running):
            indices, x, offsets, distances, irls_weights, descent = (
                array.compress(running, axis=-1)
                for array in (indices, x, offsets, distances, irls_weights, descent)
            )
            weights = weights.compress(running, axis=-1) if weights.shape[1] > 1 else weights
            running, inverse = running[running], None
        # The last Hessian in float32 serves for one more step.
        if inverse is None:
            inverse = _invert_hessians(offsets, distances, irls_weights)
        step, inverse = _compute_newton_steps(inverse, irls_weights, descent), None
        x += step
    result.primal[:] += start.T
    return replace(result, iterations=iteration)


def _run_in_float32(
    points: Array, weights: Array, origin: Array, max_iter: int
) -> tuple[Array, Array | None, int]:
    """Return approximate medians, the last inverse Hessians if any, and the number of steps."""
    offsets = np.subtract(points, origin[:, None], out=np.empty(points.shape, np.float32))
    weights, inverse, iteration = weights.astype(np.float32), None, 0
    norms = np.sqrt(np.einsum("jip,jip->ip", offsets, offsets))
    step = np.einsum("jip,pi->jp", offsets, compute_clipped_shares(norms.T, weights.T))
    x = origin + step
    for iteration in range(1, max_iter + 1):
        offsets -= step[:, None]
        distances, irls_weights, descent = _evaluate_stack(offsets, weights)
        if iteration <= _WEISZFELD_STEPS:
            step = descent / (irls_weights.sum(axis=0) * (1 - 1 / len(x)))
        else:
            inverse = _invert_hessians(offsets, distances, irls_weights)
            step = _compute_newton_steps(inverse, irls_weights, descent)
        x += step
        is_far = np.linalg.norm(descent, axis=0) > _FLOAT32_RESIDUAL
        if inverse is not None and is_far.mean() < 0.5:
            break
    return np.where(np.isfinite(x), x, origin), inverse, iteration


def _evaluate_stack(offsets: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the distances, the weights over them, and the negative gradients."""
    distances = np.einsum("jip,jip->ip", offsets, offsets)
    irls_weights = weights / np.sqrt(distances, out=distances)
    return distances, irls_weights, np.einsum("jip,ip->jp", offsets, irls_weights)


def _invert_hessians(offsets: Array, distances: Array, irls_weights: Array) -> Array:
    """Return the inverses of the Hessians, each divided by its total IRLS weight."""
    d, _, count = offsets.shape
    curvatures = irls_weights / -irls_weights.sum(axis=0)
    curvatures /= np.square(distances)
    matrix = np.empty((d, d, count), offsets.dtype)
    for j in range(d):
        matrix[j, : j + 1] = np.einsum("ip,kip->kp", offsets[j] * curvatures, offsets[: j + 1])
        matrix[:j, j] = matrix[j, :j]
        matrix[j, j] += 1
    # Gauss-Jordan elimination in place. `np.linalg.inv` would call LAPACK once for each problem.
    for j in range(d):
        column = matrix[:, j].copy()
        matrix[:, j], matrix[j, j] = 0, 1
        row = matrix[j] / column[j]
        matrix -= column[:, None] * row
        matrix[j] = row
    return matrix


def _compute_newton_steps(inverse: Array, irls_weights: Array, descent: Array) -> Array:
    """Return Newton's steps, clipped to the trust radius."""
    steps = np.einsum("jkp,kp->jp", inverse, descent)
    factors = compute_clip_factors(np.linalg.norm(steps, axis=0), _TRUST_RADIUS)
    return steps * (factors / irls_weights.sum(axis=0))
