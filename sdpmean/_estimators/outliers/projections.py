"""The views in which outliers are sought: normal scores, and directions across the columns."""

import math

import numpy as np
import scipy

from sdpmean._estimators.outliers.status import RejectionRule, select_columns
from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_row_norms, normalize_rows
from sdpmean._utils.robust import compute_whitening

# The principal axes that are searched, and that the spectral filter treats together.
LEADING_AXES = 8
# Whitening needs this many rows for each dimension, or every row looks like an outlier.
_WHITENING_ROWS_PER_RANK = 4
# With fewer distinct values, a column's ranks form a lattice, and so do projections of them.
_MIN_DISTINCT_VALUES = 10
# The normal scores of rows outside the pilot come from a table, which is 15 times as fast as
# interpolation. With this many bins it rounds a Gaussian column by about 0.003 deviations.
_BINS_PER_SIDE = 512


def find_continuous_columns(points: Array) -> Array:
    """Return the indices of the columns that take many values, and mostly not their median."""
    ordered, count = np.sort(points.T, axis=1), len(points)
    distinct_counts = 1 + np.count_nonzero(np.diff(ordered, axis=1) > 1e-9, axis=1)
    is_mostly_tied = (ordered[:, : count - count // 2] == ordered[:, count // 2 :]).any(axis=1)
    return np.flatnonzero((distinct_counts >= _MIN_DISTINCT_VALUES) & ~is_mostly_tied)


def compute_normal_scores(columns: Array) -> Array:
    """Replace each value by the Gaussian quantile of its rank among its row; ties share theirs."""
    count = columns.shape[1]
    order = np.argsort(columns, axis=1) + np.arange(0, columns.size, count)[:, None]
    ordered = columns.take(order)
    is_first = np.ones(columns.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] - ordered[:, :-1] > 1e-9
    # Entry k is the score of the rank k / 2, since a run of ties has its middle rank.
    quantiles = scipy.special.ndtri(np.arange(1, 2 * count) / (2 * count))
    ranked = np.tile(quantiles[::2], (len(columns), 1))
    if (tied := np.flatnonzero(~is_first.all(axis=1))).size:
        firsts = np.flatnonzero(is_first[tied])
        lengths = np.diff(firsts, append=len(tied) * count)
        middles = 2 * (firsts % count) + lengths - 1
        ranked[tied] = quantiles[middles].repeat(lengths).reshape(-1, count)
    scores = np.empty(columns.size)
    scores[order] = ranked
    return scores.reshape(columns.shape)


def make_score_table(points: Array, scores: Array) -> Array:
    """Return the mean normal score in each bin of each column, interpolated in empty bins."""
    bins, shape = _assign_bins(points).ravel(), (points.shape[1], 2 * _BINS_PER_SIDE + 1)
    counts = np.bincount(bins, minlength=math.prod(shape)).reshape(shape)
    table = np.bincount(bins, scores.ravel(), counts.size).reshape(shape)
    for column_counts, sums in zip(counts, table, strict=True):
        used = np.flatnonzero(column_counts)
        sums[:] = np.interp(np.arange(len(sums)), used, sums[used] / column_counts[used])
    return table


def look_up_scores(points: Array, table: Array) -> Array:
    """Return the normal scores of other rows than those that gave the table."""
    return table.take(_assign_bins(points), mode="clip")


def propose_projections(points: Array, columns: Array) -> tuple[list[RejectionRule], Array]:
    """Return rules without thresholds across these columns, and a row of scores for each.

    They are leading axes, skewed whitened directions, and the plain and the whitened distance.
    """
    if len(columns) < 2:
        return [], np.empty((0, len(points)))
    points = select_columns(points, columns)
    mean = points.mean(axis=0)
    offsets = points - mean
    can_whiten = len(points) >= _WHITENING_ROWS_PER_RANK * len(columns)
    whitening = compute_whitening(offsets, None if can_whiten else LEADING_AXES)
    directions = whitening.T[:LEADING_AXES]
    balls = [RejectionRule(columns, None, 0.0)]
    distances = [compute_row_norms(points)]
    if can_whiten and len(directions):
        whitened = offsets @ whitening
        balls.append(RejectionRule(columns, whitening, mean @ whitening))
        distances.append(compute_row_norms(whitened))
        skewed = _find_skewed_directions(whitened, distances[-1]) @ whitening.T
        directions = np.vstack([directions, skewed])
    directions = normalize_rows(directions)
    half_spaces = [RejectionRule(columns, direction, 0.0) for direction in directions]
    return half_spaces + balls, np.vstack([directions @ points.T, *distances])


def _assign_bins(points: Array) -> Array:
    """Return each cell's flat index in a table of scores, whose bins are even in z / (1 + |z|)."""
    positions = np.abs(points)
    positions += 1
    np.divide(points, positions, out=positions)
    positions *= _BINS_PER_SIDE
    positions += _BINS_PER_SIDE + 0.5 + (2 * _BINS_PER_SIDE + 1) * np.arange(points.shape[1])
    return positions.astype(np.intp)


def _find_skewed_directions(whitened: Array, norms: Array) -> Array:
    """Return directions that a cluster may hide in, though its variance is small.

    Whitened along with the others, a large tight cluster sits nearest the centre and a small one
    farthest out. Power iterations on the third moment sharpen these guesses.
    """
    guesses = np.vstack([whitened[[np.argmin(norms), np.argmax(norms)]], norms**2 @ whitened])
    sharpened = guesses
    for _ in range(3):
        sharpened = (normalize_rows(sharpened) @ whitened.T) ** 2 @ whitened
    return np.vstack([guesses, sharpened])
