"""The first step of `estimate`: standard units from a pilot sample, without the outliers."""

from dataclasses import dataclass, replace
from operator import add

import numpy as np

from sdpmean._data.row_source import Chunk, RowSource
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.outliers.detection import compute_budget, detect_outliers
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED, OUTLIER
from sdpmean._typing import Array
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.linalg import divide_or_zero, find_kth_largest
from sdpmean._utils.robust import (
    MIN_SCALE_COUNT,
    OUTLIER_DISTANCE_RATIO,
    Standardizer,
    invert_scales,
)
from sdpmean._utils.validation import compute_confidence_count, compute_default_block_count

# A pilot sample of 4 MB and at most 8192 rows finds the medians to about 1% of a deviation.
_PILOT_CELLS, _MAX_PILOT_ROWS = 2**19, 8192
# How many of the farthest rows are sorted: this many and, to find distant groups, at most this
# part of all rows more.
_MIN_SORTED_ROWS, _SORTED_SHARE_DIVISOR = 4096, 16


@dataclass(frozen=True)
class StandardizedRows:
    """The standard units of a source, and which of its rows are outliers.

    Attributes
    ----------
    standardizer : Standardizer
        The standard units of the kept rows.
    status, weights, norms : ndarray of shape (n,)
        Each row's outlier status, its sample weight or 0 if it is dropped, and its norm.
    pilot_rows, pilot : ndarray of shape (m,) and (m, d)
        The indices of a random sample, and its rows in the data's units.
    farthest : ndarray
        The indices of the farthest kept rows, in descending order of their norms.
    distant_rows : ndarray
        The indices of the gross outliers that are kept, since they exceed the budget.
    """

    standardizer: Standardizer
    status: Array
    weights: Array
    norms: Array
    pilot_rows: Array
    pilot: Array
    farthest: Array
    distant_rows: Array


def standardize_rows(
    source: RowSource, options: FitOptions, corrupted_count: float = 0, costs: Array | None = None
) -> StandardizedRows:
    """Drop detected and gross outliers, and measure the other rows without them."""
    status = np.zeros(source.row_count, np.int8)
    if corrupted_count:
        status = detect_outliers(source, corrupted_count, options, costs)
    pilot_rows = sample_indices(source.row_count, _choose_pilot_size(source), options.seed)
    pilot, is_kept = source.take(pilot_rows), status < AMBIGUOUS_DROPPED
    weights = is_kept.astype(float) if source.weights is None else source.weights * is_kept

    standardizer = _fit_standardizer(source, pilot[is_kept[pilot_rows]], is_kept, options)
    norms = _measure_norms(source, standardizer)
    costs = np.broadcast_to(1.0, len(norms)) if costs is None else costs
    unspent = 0.0
    if corrupted_count:
        unspent = compute_budget(corrupted_count, costs.sum()) - costs[~is_kept].sum()
    far_count = min(
        _count_far_rows(norms, pilot_rows), len(norms) // _SORTED_SHARE_DIVISOR + int(unspent)
    )
    farthest = _sort_farthest(norms, weights, _MIN_SORTED_ROWS + far_count)
    outliers, distant_rows = _find_gross_outliers(
        farthest, norms, weights, costs, unspent, options.delta
    )
    if len(outliers):
        is_kept[outliers], weights[outliers] = False, 0
        is_covered = costs[~is_kept].sum() <= corrupted_count * (1 + 1e-9)
        status[outliers] = OUTLIER if is_covered else AMBIGUOUS_DROPPED
        refitted = _fit_standardizer(source, pilot[is_kept[pilot_rows]], is_kept, options)
        if not refitted.equals(standardizer):
            standardizer, norms = refitted, _measure_norms(source, refitted)
        farthest = _sort_farthest(norms, weights, _MIN_SORTED_ROWS)
    return StandardizedRows(
        standardizer, status, weights, norms, pilot_rows, pilot, farthest, distant_rows
    )


def _choose_pilot_size(source: RowSource) -> int:
    size = _PILOT_CELLS // source.column_count
    return min(max(size, min(8 * size, 128), 16), _MAX_PILOT_ROWS)


def _fit_standardizer(
    source: RowSource, pilot: Array, is_kept: Array, options: FitOptions
) -> Standardizer:
    """Return the standard units of the kept rows, from a pilot sample of those."""
    suspect_count = _get_outlier_budget(options.delta)
    standardizer = Standardizer.fit(pilot, suspect_count, source.has_missing)
    if len(pilot) < np.count_nonzero(is_kept):
        event_counts = np.count_nonzero(standardizer.subtract_center(pilot), axis=0)
        if (is_rare := event_counts < MIN_SCALE_COUNT).any():
            standardizer = _rescale_rare_columns(source, standardizer, is_rare, is_kept)
    return standardizer


def _measure_norms(source: RowSource, standardizer: Standardizer) -> Array:
    return source.collect(lambda chunk: standardizer.transform(chunk.values)[1])


def _rescale_rare_columns(
    source: RowSource, standardizer: Standardizer, is_rare: Array, is_kept: Array
) -> Standardizer:
    """Scale columns that the pilot hardly saw vary by the geometric mean of all their events."""
    center = standardizer.center[is_rare]

    def sum_logarithms(chunk: Chunk) -> Array:
        deviations = np.abs(chunk.values[:, is_rare] - center)
        is_event = (deviations > 0) & (deviations < np.inf) & is_kept[chunk.rows, None]
        logarithms = np.log(deviations, where=is_event, out=np.zeros_like(deviations))
        return np.stack([logarithms.sum(axis=0), is_event.sum(axis=0)])

    logarithms, counts = source.reduce(sum_logarithms, add, dense=True)
    inverse_scales = standardizer.inverse_scales.copy()
    inverse_scales[is_rare] = invert_scales(
        np.exp(divide_or_zero(logarithms, counts)) * (counts > 0)
    )
    return replace(standardizer, inverse_scales=inverse_scales)


def _get_outlier_budget(delta: float) -> int:
    """Return the weight, in average rows, that a median of the default blocks withstands."""
    return compute_default_block_count(delta) // 2


def _count_far_rows(norms: Array, pilot_rows: Array) -> int:
    """Return how many rows could be gross outliers, as seen from the pilot's lower quartile."""
    quartile = find_kth_largest(norms[pilot_rows], 3 * len(pilot_rows) // 4)
    return int(np.count_nonzero(norms > OUTLIER_DISTANCE_RATIO * quartile))


def _sort_farthest(norms: Array, weights: Array, count: int) -> Array:
    """Return the indices of the farthest rows that have weight and a norm, the farthest first."""
    norms = np.where(weights > 0, norms, 0.0) if weights.min() == 0 else norms
    floor = find_kth_largest(norms, count) if count < len(norms) else 0.0
    rows = np.flatnonzero(norms > floor)
    rows = rows[np.argsort(-norms[rows])]
    return np.append(rows, np.flatnonzero(norms == floor)[:count]) if floor else rows


def _find_gross_outliers(
    rows: Array, norms: Array, weights: Array, costs: Array, unspent: float, delta: float
) -> tuple[Array, Array]:
    """Return the rows beyond a wide gap that fit the budget, and any more that do not.

    `rows` lists the farthest rows in order. What outlier detection has left `unspent` of its own
    budget is added, and paid by `costs`.
    """
    ranks = np.arange(len(rows) - 1)
    other_counts = len(rows) - 1 - ranks
    windows = np.minimum(compute_confidence_count(delta), (other_counts + 1) // 2)
    # Where hardly any other row varies, the next one is a poor measure of the scale.
    min_others = min(max(np.count_nonzero(weights > 0) // 3, 2), MIN_SCALE_COUNT)
    ratios = np.where(other_counts < min_others, OUTLIER_DISTANCE_RATIO**3, OUTLIER_DISTANCE_RATIO)
    descending = norms[rows]
    is_far = np.append(descending[:-1] / ratios > descending[ranks + windows], False)
    if not (sizes := 1 + np.flatnonzero(is_far[:-1] & ~is_far[1:])).size:
        return rows[:0], rows[:0]
    weight_sums, budget = weights[rows].cumsum()[sizes - 1], _get_outlier_budget(delta)
    is_minority = weight_sums < weights.sum() / 2
    fits = is_minority & (weight_sums <= budget)
    if unspent > 0:
        fits |= costs[rows].cumsum()[sizes - 1] <= min(unspent + budget, costs.sum() / 2 - 1)
    dropped_count = sizes[fits].max(initial=0)
    return rows[:dropped_count], rows[dropped_count : sizes[is_minority].max(initial=0)]
