"""Catoni's M-estimator, with a known variance or by Lepski's method."""

import math
from functools import partial

import numpy as np

from sdpmean._data.conversion import read_array, read_vector, to_dense
from sdpmean._typing import Array, NanPolicy, TableLike
from sdpmean._utils.linalg import EPS, compute_norm, compute_row_norms, divide_or_zero, make_slices
from sdpmean._utils.robust import OUTLIER_DISTANCE_RATIO
from sdpmean._utils.validation import check_choice, check_number, compute_confidence_count
from sdpmean.univariate.columns import (
    apply_along_axis,
    apply_to_column_groups,
    partition_tails,
    require_size,
)

# Without bounds on the variance, Lepski's method tries this many, upward from a clipped estimate.
_DEFAULT_LEVELS = 3
_TILE_CELLS = 2**15  # The three temporaries of the influence function stay in cache.
_MAX_ARGUMENT = 1e150  # Its square is finite.
# A root is found to this share of one value's influence, far below the statistical error.
_ROOT_TOLERANCE = 1e-7
_MIN_INFLUENCE = 1e-15  # A smaller mean influence is rounding error.
# Every fourth step bisects, so this limit leaves 125 halvings of the bracket.
_BISECTION_PERIOD, _MAX_ITERATIONS = 4, 500


def catoni(
    x: TableLike,
    *,
    delta: float = 0.01,
    axis: int | None = 0,
    variance: TableLike | None = None,
    variance_range: tuple[float, float] | None = None,
    influence: str = "narrow",
    nan_policy: NanPolicy = "raise",
) -> float | Array:
    """Return the root y of ``sum(psi(alpha * (x - y))) = 0``.

    Given an upper bound v on the variance, the error is at most ``h = sqrt(2 v l / (n - 2 l))``,
    where l = ln(2/delta), with probability 1 - delta. Given a range, Lepski's method tries J
    variances, each four times the last, at delta / J; the error is at most 2 h at the first that
    is large enough. Given neither, the range comes from the data, and no bound is proven.

    Parameters
    ----------
    x : array-like
        The values.
    delta : float
        The failure probability.
    axis : int or None
        The axis along which the samples run; None takes all values as one sample.
    variance : float or array-like, optional
        An upper bound on the variance, for all series or for each.
    variance_range : tuple of float, optional
        The least variance worth adapting to, and an upper bound on the variance.
    influence : {"narrow", "wide"}
        The narrow psi is bounded. The wide one grows like a logarithm, so by definition gross
        outliers still move its root.
    nan_policy : {"raise", "omit"}
        "omit" drops NaN and infinity from each series. Among several series, one that has no
        values left gives NaN.

    Returns
    -------
    float or ndarray
        The estimates, with `axis` removed.
    """
    delta = check_number("delta", delta, 0, 1)
    is_bounded = check_choice("influence", influence, "narrow", "wide") == "narrow"
    min_deviations, level_count = _read_variance_grid(x, axis, variance, variance_range)
    log_term = math.log(2 * level_count / delta)

    def estimate_columns(series: Array, indices: Array) -> Array:
        n = series.shape[1]
        require_size("catoni", n, math.floor(2 * log_term) + 1)
        t = min(compute_confidence_count(delta), (n - 1) // 2)
        partition_tails(series, t)
        origin = series[:, n // 2].copy()
        series -= origin[:, None]
        # The mean of the values clipped to their t-th ranks.
        start = (series[:, t : n - t].sum(axis=1) + t * (series[:, t] + series[:, -1 - t])) / n
        if min_deviations is None:
            deviation = _estimate_deviations(series, t, start, origin)
        else:
            deviation = min_deviations[indices % len(min_deviations)]

        low, high = np.full(len(series), -np.inf), np.full(len(series), np.inf)
        is_consistent = np.ones(len(series), bool)
        for level in reversed(range(level_count)):
            sigma = np.where(deviation > 0, deviation, 1.0) * 2.0**level
            error = sigma * math.sqrt(2 * log_term / (n - 2 * log_term))
            alpha = math.sqrt(2 * log_term / n) / np.hypot(sigma, error)
            start = _find_roots(series, alpha, start, is_bounded)
            below, above = np.maximum(low, start - error), np.minimum(high, start + error)
            is_consistent &= below <= above
            low, high = np.where(is_consistent, below, low), np.where(is_consistent, above, high)
        return origin + (start if level_count == 1 else (low + high) / 2)

    return apply_along_axis(partial(apply_to_column_groups, estimate_columns), x, axis, nan_policy)


def _read_variance_grid(
    x: TableLike,
    axis: int | None,
    variance: TableLike | None,
    variance_range: tuple[float, float] | None,
) -> tuple[Array | None, int]:
    """Return the least standard deviation to try, if it is given, and how many to try."""
    if variance is not None and variance_range is not None:
        raise ValueError("give variance or variance_range, not both")
    if variance is not None:
        values = to_dense(read_array(variance, "variance").values).ravel()
        if values.size > 1:
            table = read_array(x, "x")
            if axis is None or values.size * table.values.shape[axis] != table.values.size:
                raise ValueError("variance must be one number, or one for each series of x")
            if axis == 0 and table.columns and np.ndim(variance) == 1:
                values = read_vector(variance, "variance", values.size, table.columns)
        if not values.size or not np.all((values > 0) & (values < np.inf)):
            raise ValueError(f"variance must be positive and finite: got {variance!r}")
        return np.sqrt(values), 1
    if variance_range is None:
        return None, _DEFAULT_LEVELS
    if np.shape(variance_range) != (2,):
        raise ValueError(f"variance_range must be a pair: got {variance_range!r}")
    low = check_number("variance_range[0]", variance_range[0], 0, math.inf)
    high = check_number("variance_range[1]", variance_range[1], low, math.inf, include_low=True)
    return np.sqrt([low]), math.ceil(math.log(high, 4) - math.log(low, 4)) + 1


def _estimate_deviations(series: Array, t: int, means: Array, origins: Array) -> Array:
    """Return the standard deviation of each partitioned row, clipped to its t-th ranks."""
    n = series.shape[1]
    tail_norms = math.sqrt(t) * np.hypot(series[:, t], series[:, -1 - t])
    sizes = np.hypot(compute_row_norms(series[:, t : n - t]), tail_norms) / math.sqrt(n)
    deviations = sizes * np.sqrt(np.maximum(1 - divide_or_zero(means, sizes) ** 2, 0))
    # Where all but a few values tie, those few are the only evidence of any spread.
    for row in np.flatnonzero(deviations == 0):
        magnitudes, origin = np.abs(series[row]), abs(origins[row])
        nearest = magnitudes[magnitudes > 0].min(initial=origin or np.inf)
        inliers = magnitudes[magnitudes / OUTLIER_DISTANCE_RATIO**2 <= nearest]
        deviations[row] = compute_norm(inliers) / math.sqrt(n) or EPS * origin
    return deviations


def _compute_mean_influence(series: Array, alpha: Array, y: Array, is_bounded: bool) -> Array:
    """Return the mean of psi(alpha * (x - y)) for each row, a cache-sized tile at a time."""
    total = np.zeros(len(series))
    for tile in make_slices(series.shape[1], _TILE_CELLS // len(series) + 1):
        t = series[:, tile] - y[:, None]
        t *= alpha[:, None]
        magnitude = np.abs(t)
        np.minimum(magnitude, 1.0 if is_bounded else _MAX_ARGUMENT, out=magnitude)
        argument = magnitude / 2
        argument += -1 if is_bounded else 1
        argument *= magnitude
        argument += 1
        total += np.copysign(np.log(argument, out=argument), t, out=argument).sum(axis=1)
    return total / series.shape[1]


def _find_roots(series: Array, alpha: Array, start: Array, is_bounded: bool) -> Array:
    """Solve each row's equation by secant steps, kept inside a shrinking bracket."""
    low, high = np.full(len(start), -np.inf), np.full(len(start), np.inf)
    y, value = start, _compute_mean_influence(series, alpha, start, is_bounded)
    # The slope of psi is at most 1, and close to 1 unless the variance bound is far too small.
    slope, is_active = alpha, np.abs(value) >= _MIN_INFLUENCE
    for iteration in range(1, _MAX_ITERATIONS + 1):
        low, high = np.where(value > 0, y, low), np.where(value < 0, y, high)
        next_y = y + value / slope
        needs_bisection = (next_y <= low) | (next_y >= high) | (iteration % _BISECTION_PERIOD == 0)
        needs_bisection &= np.isfinite(high - low)
        step = is_active * (np.where(needs_bisection, low / 2 + high / 2, next_y) - y)
        # A secant step's own error is far smaller than the step.
        margin = np.where(needs_bisection | (slope < alpha / 2), 1, 1e3 if iteration > 1 else 10)
        tolerance = margin * _ROOT_TOLERANCE / series.shape[1] / alpha + 4 * EPS * np.abs(y)
        y = y + step
        if not (is_active := np.abs(step) > tolerance).any():
            break
        rows = slice(None) if is_active.all() else is_active
        last_value = value.copy()
        value[rows] = _compute_mean_influence(series[rows], alpha[rows], y[rows], is_bounded)
        slope = np.clip(divide_or_zero(last_value - value, step), slope / 8, alpha)
        is_active &= np.abs(value) >= _MIN_INFLUENCE
    # If every psi is saturated the roots fill an interval, whose midpoint is the median.
    for row in np.flatnonzero(is_bounded & (np.abs(value) < _MIN_INFLUENCE)):
        if np.abs(series[row] - y[row]).min() * alpha[row] >= 1 - 1e-4:
            y[row] = np.median(series[row])
    return y
