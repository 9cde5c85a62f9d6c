"""The one-dimensional estimators that combine block means or discount the farthest values."""

import math
from functools import partial
from operator import add

import numpy as np

from sdpmean._data.block_means import (
    Blocks,
    apply_rules,
    make_labeler,
    sum_by_label,
)
from sdpmean._data.conversion import Table
from sdpmean._data.planning import make_block_rule
from sdpmean._data.row_source import Chunk, RowSource
from sdpmean._data.sampling import FitOptions
from sdpmean._typing import Array, NanPolicy, Seed, TableLike
from sdpmean._utils.linalg import TINY, compute_column_medians, divide_or_zero
from sdpmean._utils.robust import OUTLIER_DISTANCE_RATIO
from sdpmean._utils.validation import check_count, check_number, compute_confidence_count
from sdpmean.univariate.columns import (
    apply_along_axis,
    apply_to_column_groups,
    partition_tails,
    require_size,
)


def median_of_means(
    x: TableLike,
    *,
    delta: float = 0.01,
    axis: int | None = 0,
    blocks: int | None = None,
    contamination: float = 0.0,
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> float | Array:
    """Return the median of the means of random blocks.

    With the default blocks and no contamination, the error is at most ``2 sigma / sqrt(m)`` with
    probability 1 - delta, where m is the size of the smallest block.

    Parameters
    ----------
    x : array-like
        The values.
    delta : float
        The failure probability.
    axis : int or None
        The axis along which the samples run; None takes all values as one sample.
    blocks : int, optional
        The number of blocks; by default about 8 ln(1/delta), or four per contaminated value.
    contamination : float
        An upper bound on the share of values that may be arbitrary.
    nan_policy : {"raise", "omit"}
        "omit" drops NaN and infinity from each series. Among several series, one that has no
        values left gives NaN.
    rng : int or numpy.random.Generator
        The source of the random blocks.

    Returns
    -------
    float or ndarray
        The estimates, with `axis` removed.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    block_count = None if blocks is None else check_count("blocks", blocks)

    def estimate_columns(columns: Array, _: Array) -> Array:
        n = len(columns)
        require_size("median_of_means", n, block_count or math.ceil(-8 * math.log(options.delta)))
        count = block_count or options.choose_block_count(n)
        if count < (required_count := 2 * options.count_corrupted(n) + 1):
            raise ValueError(f"contamination needs at least {required_count} blocks, not {count}")
        return compute_column_medians(_compute_blocks(columns, count, options.seed).means)

    return apply_along_axis(estimate_columns, x, axis, nan_policy)


def minsker_ndaoud(
    x: TableLike,
    *,
    delta: float = 0.01,
    axis: int | None = 0,
    blocks: int | None = None,
    power: float = 2.0,
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> float | Array:
    """Return the mean of random blocks' means, weighted against their standard deviations.

    A typical block's variance is added to every block's, so that constant blocks cannot take all
    the weight. No finite-sample constant is known.

    Parameters
    ----------
    x : array-like
        The values.
    delta : float
        The failure probability.
    axis : int or None
        The axis along which the samples run; None takes all values as one sample.
    blocks : int, optional
        The number of blocks; by default ln(3/delta), rounded up.
    power : float
        Weights are standard deviations to the minus this power.
    nan_policy : {"raise", "omit"}
        "omit" drops NaN and infinity from each series. Among several series, one that has no
        values left gives NaN.
    rng : int or numpy.random.Generator
        The source of the random blocks.

    Returns
    -------
    float or ndarray
        The estimates, with `axis` removed.
    """
    options = FitOptions.validate(delta, 0, nan_policy, rng)
    default = math.ceil(math.log(3 / options.delta))
    count = default if blocks is None else check_count("blocks", blocks)
    power = check_number("power", power, 0, math.inf)

    def estimate_columns(columns: Array, _: Array) -> Array:
        require_size("minsker_ndaoud", len(columns), 2 * count)
        random_blocks = _compute_blocks(columns, count, options.seed)
        means, sizes = random_blocks.means, random_blocks.sizes[:, None]
        labeler = make_labeler(make_block_rule(len(columns), count, options.seed), len(columns))
        # Any unit within a hundred orders of the spread keeps the squares in range.
        scale = np.abs(means).min(axis=0) + np.abs(np.diff(means, axis=0, append=0)).min(axis=0)
        scale = np.where(scale > 0, scale, np.abs(means).max(axis=0) + TINY)

        def sum_squares(chunk: Chunk) -> Array:
            labels = labeler(chunk)
            deviations = (chunk.values - means.take(labels, axis=0)) / scale
            return sum_by_label(deviations**2, labels, np.ones(len(labels)), count)

        variances = np.minimum(RowSource(Table(columns)).reduce(sum_squares, add) / sizes, 1e300)
        # Among mostly constant blocks the least variance is used, unless it is a gross outlier's.
        max_deviation = np.abs(compute_column_medians(means)) / scale * OUTLIER_DISTANCE_RATIO**2
        is_gross = (variances * sizes > max_deviation**2) & (max_deviation > 0)
        is_usable = (variances > 0) & ~is_gross
        least_positive = np.where(is_usable, variances, np.inf).min(axis=0)
        least_positive[~is_usable.any(axis=0)] = TINY
        typical = np.maximum(np.sort(variances, axis=0)[(count - 1) // 2], least_positive)
        weights = sizes * (1 + variances / typical) ** (-power / 2)
        origin = np.take_along_axis(means, weights.argmax(axis=0)[None], axis=0)[0]
        return origin + (weights * (means - origin)).sum(axis=0) / weights.sum(axis=0)

    return apply_along_axis(estimate_columns, x, axis, nan_policy)


def trimmed_mean(
    x: TableLike,
    *,
    delta: float = 0.01,
    axis: int | None = 0,
    contamination: float = 0.0,
    nan_policy: NanPolicy = "raise",
) -> float | Array:
    """Return the mean without the t = ceil(ln(3/delta)) lowest and highest values.

    Without contamination the error is at most ``8.8 sigma sqrt(t n) / (n - 2 t)`` with
    probability 1 - delta.

    Parameters
    ----------
    x : array-like
        The values.
    delta : float
        The failure probability.
    axis : int or None
        The axis along which the samples run; None takes all values as one sample.
    contamination : float
        An upper bound on the share of values that may be arbitrary; t grows by their number.
    nan_policy : {"raise", "omit"}
        "omit" drops NaN and infinity from each series. Among several series, one that has no
        values left gives NaN.

    Returns
    -------
    float or ndarray
        The estimates, with `axis` removed.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, 0)
    min_trim = math.ceil(math.log(3 / options.delta))

    def estimate_columns(series: Array, _: Array) -> Array:
        n = series.shape[1]
        t = min_trim + options.count_corrupted(n)
        if n <= 2 * t:
            require_size("trimmed_mean", n, math.ceil((2 * min_trim + 1) / (1 - 2 * contamination)))
        partition_tails(series, t)
        core = series[:, t : n - t]
        origin = core[:, core.shape[1] // 2].copy()
        core -= origin[:, None]
        return origin + core.mean(axis=1)

    return apply_along_axis(partial(apply_to_column_groups, estimate_columns), x, axis, nan_policy)


def lee_valiant(
    x: TableLike,
    *,
    delta: float = 0.01,
    axis: int | None = 0,
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> float | Array:
    """Return the estimator of Lee and Valiant, whose constant tends to the optimal sqrt(2).

    It corrects a median of means, discarding a total weight of ln(1/delta) / 3 from the farthest
    values. So by definition it does not withstand more gross outliers than that: one, by default.

    Parameters
    ----------
    x : array-like
        The values.
    delta : float
        The failure probability.
    axis : int or None
        The axis along which the samples run; None takes all values as one sample.
    nan_policy : {"raise", "omit"}
        "omit" drops NaN and infinity from each series. Among several series, one that has no
        values left gives NaN.
    rng : int or numpy.random.Generator
        The source of the random blocks.

    Returns
    -------
    float or ndarray
        The estimates, with `axis` removed.
    """
    options = FitOptions.validate(delta, 0, nan_policy, rng)
    count, discarded = compute_confidence_count(options.delta), -math.log(options.delta) / 3
    top_count = math.ceil(discarded)

    def compute_correction(offsets: Array) -> Array:
        magnitudes = np.abs(offsets)
        magnitudes.partition(-top_count, axis=1)
        largest = np.sort(magnitudes[:, -top_count:], axis=1)
        scale = np.maximum(largest[:, :1], TINY)
        magnitudes /= scale
        # With j values discarded whole, alpha is linear in what is left; the root is the largest.
        core = magnitudes[:, :-top_count]
        tail_squares = ((largest / scale) ** 2).cumsum(axis=1)[:, ::-1]
        remaining = np.vecdot(core, core)[:, None] + tail_squares
        alpha = divide_or_zero(discarded - np.arange(top_count), remaining).max(axis=1)[:, None]
        kept = np.multiply(offsets, np.sqrt(alpha) / scale, out=magnitudes)
        np.minimum(np.square(kept, out=kept), 1, out=kept)
        np.subtract(1, kept, out=kept)
        return np.vecdot(offsets, kept) / offsets.shape[1] * (largest[:, 0] > 0)

    def estimate_columns(columns: Array, _: Array) -> Array:
        require_size("lee_valiant", len(columns), count)
        kappa = compute_column_medians(_compute_blocks(columns, count, options.seed).means)

        def correct_rows(series: Array, indices: Array) -> Array:
            series -= kappa[indices, None]
            return kappa[indices] + compute_correction(series)

        return apply_to_column_groups(correct_rows, columns, np.arange(len(kappa)))

    return apply_along_axis(estimate_columns, x, axis, nan_policy)


def _compute_blocks(columns: Array, count: int, seed: int) -> Blocks:
    """Return the same random blocks that the multivariate estimators would use."""
    rows = RowSource(Table(columns), name="x")
    rule = make_block_rule(len(columns), count, seed)
    return apply_rules(rule, rule, rows)[0]
