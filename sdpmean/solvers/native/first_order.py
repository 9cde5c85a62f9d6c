"""A first-order method for the programs that minimise a top eigenvalue over weights.

It is the proximal method of multipliers. With a penalty on moving the weights from their last
values, the best weights for a density matrix M = FF' / |F|^2 are a clipped ramp in y'My, and the
dual function is smooth. L-BFGS maximises it over F, at two products with the points per step, so
the cost is linear in their number. Each round adds to F the eigenvectors that M lacks.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import TINY, compute_second_moment, make_cache_slices
from sdpmean._utils.progress import track_progress
from sdpmean.certificates.eigenvalue import compute_dual_bound, compute_quadratic_forms
from sdpmean.problems import Solution, SpectralProblem, WeightsProblem
from sdpmean.solvers.native.quasi_newton import (
    History,
    append_curvature_pair,
    apply_inverse_hessian,
)

# Of many points, every eighth gives nearly the same density matrix, solved to a looser tolerance.
_SUBSAMPLE_STEP, _MIN_SUBSAMPLE_SIZE, _SUBSAMPLE_TOL_RATIO = 8, 1000, 3
# That matrix is close to the optimum, so the first weights come from a narrower ramp.
_WARM_WIDTH_RATIO = 0.25
# A round adds at least this many axes, with a trace that disturbs the current matrix little.
_MIN_NEW_AXES, _NEW_AXES_TRACE = 8, 0.02
# An axis of a smaller relative eigenvalue costs products and changes no bound.
_MIN_EIGENVALUE_RATIO = 1e-6
# The first rounds freeze weights this far beyond a bound; later ones free all, so as to converge.
_MAX_ACTIVE_SET_ROUNDS, _ACTIVE_MARGIN = 6, 0.4
# The ramp spans the forms from this share of the threshold's rank up, and no less than the ratio.
_WIDTH_QUANTILE_RATIO, _MIN_WIDTH_RATIO, _QUANTILE_SAMPLE_SIZE = 0.7, 0.05, 2000
# A round needs only a rough maximum, since the next one moves the anchor.
_MAX_STEPS_PER_ROUND, _HISTORY_LENGTH, _MIN_RELATIVE_SLOPE = 16, 8, 0.01
# Armijo's rule, with a safeguarded quadratic interpolation.
_MAX_SHORTFALL, _BACKTRACK_RANGE, _MAX_BACKTRACKS = 0.9999, (0.1, 0.5), 20
# The shift meets the total up to rounding, which bisection alone would reach in this many steps.
_COUNT_TOLERANCE, _MEAN_TOLERANCE, _MAX_BISECTIONS = 1e-9, 1e-10, 60


def solve_first_order(
    problem: SpectralProblem | WeightsProblem, tol: float, max_iter: int
) -> Solution:
    """Run rounds until the best weights are within `tol` of the best density matrix's bound."""
    points, (k, d) = problem.points, problem.points.shape
    is_long = k > _SUBSAMPLE_STEP * max(d * d, _MIN_SUBSAMPLE_SIZE)
    # The rounds work with weights in [0, 1], which `unit` maps to the problem's own.
    if isinstance(problem, WeightsProblem):
        unit, prices, start = 1.0, problem.prices, 1.0
    else:
        unit, prices, start = problem.cap, None, min(1 / (problem.cap * k), 1.0)
    weights, factor = np.full(k, start), np.empty((d, 0))
    if prices is None and is_long:
        weights, factor = _find_warm_start(points, unit, weights, tol, max_iter)

    upper, lower, best_weights, best_factor = math.inf, -math.inf, weights, factor
    for iteration in track_progress(range(max_iter + 1), "spectral iterations"):
        moment = compute_second_moment(points, weights)
        values, axes = np.linalg.eigh(moment)
        if (value := unit * values[-1] + _compute_drop_cost(prices, weights)) < upper:
            upper, best_weights = value, weights
        if not factor.size:
            factor = _factor_leading(values, axes) if start < 1 else axes[:, -1:]
        forms = compute_quadratic_forms(points, factor)
        if (value := compute_dual_bound(problem, forms)) > lower:
            lower, best_factor = value, factor
        if (done := upper - lower <= tol * upper) or iteration == max_iter:
            break
        factor = _add_axes(factor, axes[:, values > weights @ forms])
        width = _choose_width(weights, prices, forms)
        active: Array | slice = slice(None)
        frozen_moment = np.zeros((d, d))
        # Among very many points the matrix moves little, so those far from the ramp are frozen.
        if is_long and iteration < _MAX_ACTIVE_SET_ROUNDS:
            ramp = _compute_ramp(weights, prices, width, forms)
            active = ~((weights == 1) & (ramp > 1 + _ACTIVE_MARGIN))
            active &= ~((weights == 0) & (ramp < -_ACTIVE_MARGIN))
            frozen_moment = moment - compute_second_moment(points[active], weights[active])
        active_prices = None if prices is None else prices[active]
        evaluate = partial(
            _evaluate_dual, points[active], weights[active], active_prices, width, frozen_moment
        )
        steps, weights = min(2 ** (iteration + 2), _MAX_STEPS_PER_ROUND), weights.copy()
        factor, weights[active] = _maximize(evaluate, factor, tol, steps)
    density = best_factor @ best_factor.T / np.vdot(best_factor, best_factor)
    status = "converged" if done else "iteration limit"
    return Solution(unit * best_weights, density, iteration, status)


def _find_warm_start(
    points: Array, cap: float, weights: Array, tol: float, max_iter: int
) -> tuple[Array, Array]:
    """Return better weights than these, and the factor of a subsample's density matrix."""
    subsample = points[::_SUBSAMPLE_STEP].copy()
    problem = SpectralProblem(subsample, cap * len(points) / len(subsample))
    density = solve_first_order(problem, _SUBSAMPLE_TOL_RATIO * tol, max_iter).dual
    factor = _factor_leading(*np.linalg.eigh(np.asarray(density)))
    forms = compute_quadratic_forms(points, factor)
    width = _WARM_WIDTH_RATIO * _choose_width(weights, None, forms)
    return _compute_ramp(weights, None, width, forms).clip(0, 1), factor


def _factor_leading(values: Array, axes: Array) -> Array:
    """Return a factor of unit norm for a matrix's eigenvalues that are not negligible."""
    keep = values >= _MIN_EIGENVALUE_RATIO * values.max()
    values = np.maximum(values[keep], TINY)
    return axes[:, keep] * np.sqrt(values / values.sum())


def _add_axes(factor: Array, axes: Array) -> Array:
    """Return a factor with a little of the last of these axes mixed in."""
    axes = axes[:, -max(_MIN_NEW_AXES, factor.shape[1]) :]
    factor = np.hstack([factor, axes * math.sqrt(_NEW_AXES_TRACE / max(axes.shape[1], 1))])
    vectors, sizes, _ = np.linalg.svd(factor, full_matrices=False)
    return _factor_leading(sizes**2, vectors)


def _choose_width(anchor: Array, prices: Array | None, forms: Array) -> float:
    """Return about the spread of the forms y'My near the threshold at which weight is dropped."""
    if prices is not None:
        return float(prices.mean()) / 2
    sample = np.sort(forms[:: len(forms) // _QUANTILE_SAMPLE_SIZE + 1])
    rank = min(anchor.mean(), 1) * (len(sample) - 1)
    below, threshold = sample[round(_WIDTH_QUANTILE_RATIO * rank)], sample[round(rank)]
    return float(max(threshold - below, _MIN_WIDTH_RATIO * threshold) or sample.mean() or 1.0)


def _compute_ramp(anchor: Array, prices: Array | None, width: float, forms: Array) -> Array:
    """Return the best weights, before clipping, if a move from `anchor` costs width / 2 squared.

    Without prices, the clipped weights keep their total instead.
    """
    if prices is not None:
        return anchor + (prices - forms) / width
    values = anchor - forms / width
    return values + _find_shift(values, float(anchor.sum()))


def _compute_drop_cost(prices: Array | None, weights: Array) -> float:
    return 0.0 if prices is None else float(prices @ (1 - weights))


def _evaluate_dual(
    points: Array,
    anchor: Array,
    prices: Array | None,
    width: float,
    frozen_moment: Array,
    factor: Array,
) -> tuple[float, Array, Array]:
    """Return the least of sum w_i y_i'My_i plus the costs, its gradient in F, and the weights."""
    forms = compute_quadratic_forms(points, factor)
    weights = _compute_ramp(anchor, prices, width, forms).clip(0, 1)
    product, size, moves = frozen_moment @ factor, np.vdot(factor, factor), weights - anchor
    for rows in make_cache_slices(points):
        product += points[rows].T @ (points[rows] @ factor * weights[rows, None])
    level = np.vdot(factor, product) / size
    value = level + _compute_drop_cost(prices, weights) + width / 2 * (moves @ moves)
    return float(value), 2 * (product - level * factor) / size, weights


def _maximize(
    evaluate: Callable[[Array], tuple[float, Array, Array]], factor: Array, tol: float, steps: int
) -> tuple[Array, Array]:
    """Return the factor, of unit norm, and the weights after some L-BFGS steps."""
    value, gradient, weights = evaluate(factor)
    history, curvature = History(maxlen=_HISTORY_LENGTH), 2 * value or 1.0
    for _ in range(steps):
        direction = apply_inverse_hessian(gradient.reshape(1, -1), curvature, history)
        direction = direction.reshape(factor.shape)
        slope = np.vdot(direction, gradient)
        if slope <= _MIN_RELATIVE_SLOPE * tol**2 * value:
            break
        length = min(1.0, math.sqrt(np.vdot(factor, factor) / np.vdot(direction, direction)))
        for _ in range(_MAX_BACKTRACKS):
            step = length * direction
            new_value, new_gradient, weights = evaluate(factor + step)
            shortfall = value + length * slope - new_value
            if shortfall <= _MAX_SHORTFALL * length * slope:
                break
            length *= np.clip(length * slope / (2 * shortfall), *_BACKTRACK_RANGE)
        change = gradient - new_gradient
        if (product := np.vdot(step, change)) > 0:
            append_curvature_pair(history, step.reshape(1, -1), change.reshape(1, -1))
            curvature = np.vdot(change, change) / product
        factor, value, gradient = factor + step, new_value, new_gradient
    return factor / np.linalg.norm(factor), weights


def _find_shift(values: Array, total: float) -> float:
    """Return the t at which the values plus t, clipped to [0, 1], add up to `total`."""
    if not len(values):
        return 0.0
    rank = len(values) - min(max(math.ceil(total - _COUNT_TOLERANCE), 1), len(values))
    pivot = float(np.partition(values, rank)[rank])
    values = values - pivot
    total -= np.count_nonzero(values >= 1)
    near, low, high, shift = values[np.abs(values) < 1], 0.0, 1.0, 0.5
    for _ in range(_MAX_BISECTIONS):
        clipped = (near + shift).clip(0, 1)
        if abs(excess := clipped.sum() - total) < _MEAN_TOLERANCE * len(values):
            break
        low, high = (low, shift) if excess > 0 else (shift, high)
        shift -= excess / max(np.count_nonzero((clipped > 0) & (clipped < 1)), _COUNT_TOLERANCE)
        if not low < shift < high:
            shift = (low + high) / 2
    return shift - pivot
