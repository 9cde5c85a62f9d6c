"""The general fast phase for geometric medians: L-BFGS on Weiszfeld's step.

An iteration takes two matrix-vector products, since |y - x|^2 is expanded about the operator's
origin. The phase abandons a problem that converges slowly or ends too near a data point.
"""

from dataclasses import dataclass, replace

import numpy as np

from sdpmean._data.linear_operator import MAX_SAFE_NORM, MIN_SAFE_NORM, CenteredPointsOperator
from sdpmean._typing import Array
from sdpmean.certificates.median import compute_irls_shares
from sdpmean.problems import Solution
from sdpmean.solvers.native.quasi_newton import (
    History,
    append_curvature_pair,
    apply_inverse_hessian,
)

# Points whose directions all have this cosine may have a segment of minimisers.
COLLINEAR_COSINE = 0.9999
# The expansion loses five digits at a distance of this share of |x|.
_MIN_DISTANCE_RATIO = 3e-3
# After the grace iterations, a residual has to fall at this rate, or `median_newton` is faster.
_MIN_CONVERGENCE_RATE, _GRACE_ITERATIONS = 0.7, 4
# Each L-BFGS pair is as large as two rows of x, so from this many cells on only one is kept.
_LARGE_ITERATE_CELLS = 2**19
# The starting point clips at a multiple of the median of about this many norms.
_NORM_SAMPLE_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class MeasuredMedians(Solution):
    """The solution of a batch, with the residuals and the distances measured at its points."""

    primal: Array
    residual: Array
    converged: Array
    distances: Array

    @classmethod
    def allocate(cls, start: Array, point_count: int) -> MeasuredMedians:
        """Return a solution that has not converged, in the memory layout of `start`."""
        count, distances = len(start), np.empty_like(start, shape=(len(start), point_count))
        converged = np.zeros(count, bool)
        return cls(
            primal=start.copy("K"),
            residual=np.ones(count),
            converged=converged,
            distances=distances,
        )

    def record(
        self, indices: Array, running: Array, x: Array, descent: Array, distances: Array, tol: float
    ) -> Array:
        """Store the running problems that are solved at x, and return the residuals.

        x is measured from the origin about which the distances were computed.
        """
        residual = np.sqrt(np.einsum("pj,pj->p", descent, descent))
        is_solved = running & (residual <= tol)
        if is_solved.any():
            min_distance = _MIN_DISTANCE_RATIO * np.sqrt(np.einsum("pj,pj->p", x, x))
            is_accurate = distances.min(axis=1) > np.maximum(min_distance, MIN_SAFE_NORM)
            is_accurate &= distances.max(axis=1) < MAX_SAFE_NORM
            (solved,) = np.nonzero(is_solved & is_accurate)
            indices = indices[solved]
            self.primal[indices], self.residual[indices] = x[solved], residual[solved]
            self.converged[indices], self.distances[indices] = True, distances[solved]
        return residual


def is_converging(residual: Array, tol: float, iteration: int) -> Array:
    """Return which problems are not yet solved, but fall fast enough to continue."""
    return (residual > tol) & (residual < _MIN_CONVERGENCE_RATE ** (iteration - _GRACE_ITERATIONS))


def compute_clipped_shares(norms: Array, weights: Array) -> Array:
    """Return the weights of a robust mean, which clips at twice a typical norm."""
    sample = np.array(norms[:, :: norms.shape[1] // _NORM_SAMPLE_SIZE + 1], order="C")
    sample.sort(axis=1)
    return compute_irls_shares(
        weights, np.maximum(norms, 2 * sample[:, sample.shape[1] // 2, None])
    )


def run_descent(
    operator: CenteredPointsOperator,
    weights: Array,
    x: Array,
    running: Array,
    tol: float,
    max_iter: int,
) -> MeasuredMedians:
    """Start from x, in the operator's coordinates, on the problems that are marked as running."""
    (count, n), squares = operator.norms.shape, operator.norms**2
    result, indices = MeasuredMedians.allocate(x, n), np.arange(count)
    pair_count = 6 if count == 1 else 3
    history = History(maxlen=1 if x.size >= _LARGE_ITERATE_CELLS else pair_count)
    # In the points' span, the Hessian's mean eigenvalue is 1 - 1/rank of the total IRLS weight.
    rank = max(min(x.shape[1], n - 1), 2)
    step, previous, iteration = None, None, 0
    while running.any() and iteration < max_iter:
        iteration += 1
        distances, total, descent = _evaluate(operator, weights, squares, x)
        residual = result.record(indices, running, x, descent, distances, tol)
        running = running & is_converging(residual, tol, iteration)
        if not running.any():
            break
        if step is not None and previous is not None:
            append_curvature_pair(history, step, np.subtract(previous, descent, out=previous))
        step, previous = apply_inverse_hessian(descent, total * (1 - 1 / rank), history), descent
        x += step
        if 2 * np.count_nonzero(running) <= len(running):
            kept = np.flatnonzero(running)
            operator = CenteredPointsOperator(operator.rows[kept])
            weights = weights[kept] if len(weights) > 1 else weights
            history = History(((s[kept], y[kept], r[kept]) for s, y, r in history), history.maxlen)
            indices, running, x, squares, step, previous = (
                array[kept] for array in (indices, running, x, squares, step, previous)
            )
    return replace(result, iterations=iteration)


def _evaluate(
    operator: CenteredPointsOperator, weights: Array, squares: Array, x: Array
) -> tuple[Array, Array, Array]:
    """Return the distances from x, the total IRLS weight, and the negative gradient."""
    distances, doubled = squares + np.vecdot(x, x)[:, None], 2 * x
    total, descent = np.zeros((len(x), 1)), np.zeros_like(x)
    for rows, part in operator.split_rows():
        part_distances = distances[:, rows]
        part_distances -= part.matvec(doubled)
        irls_weights = weights[:, rows] / np.sqrt(part_distances, out=part_distances)
        descent += part.rmatvec(irls_weights)
        total += irls_weights.sum(axis=1, keepdims=True)
    descent -= total * x
    return distances, total, descent
