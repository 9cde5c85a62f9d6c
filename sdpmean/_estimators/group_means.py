"""Weighted means of groups of samples, from one outlier detection and one blend.

Groups that are clipped one by one add up their biases. Here every decision is made once, on the
residuals from each group's median, so no group is shrunk toward another.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap
from typing import Self

import numpy as np

from sdpmean._data.block_means import sum_by_label
from sdpmean._data.conversion import Table
from sdpmean._data.row_source import RowSource
from sdpmean._data.sampling import FitOptions
from sdpmean._data.sources import normalize_weights
from sdpmean._estimators.adaptive.mean import WeightedMean, calibrate, fit_adaptive_mean
from sdpmean._estimators.outliers.detection import compute_budget
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED, AMBIGUOUS_KEPT, INLIER
from sdpmean._typing import Array
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.linalg import compute_column_medians, compute_row_norms, divide_or_zero
from sdpmean._utils.robust import (
    MIN_SCALE_COUNT,
    Standardizer,
    compute_robust_scales,
    invert_scales,
    sample_stratified,
    sort_deviations,
    subsample_rows,
)
from sdpmean.solvers import SolverDispatcher

# Without a contamination, this many of a group's samples may still be gross outliers.
_MIN_SUSPECT_COUNT = 2
# A group's own scale is accurate to about this factor, once it rests on enough deviations.
_SCALE_TOLERANCE, _RELIABLE_SCALE_COUNT = 2.0, 2 * MIN_SCALE_COUNT
# A group's scales come from at most this many of its samples.
_MAX_SCALE_ROWS = 1024
# The roll-up follows the table's estimate in full up to the first of these distances, in standard
# errors within groups, and not at all from the second: the table's fit then took a difference
# between groups for a tail.
_ROLL_UP_RANGE = 2.0, 3.0
# A smaller distance is not worth a calibration.
_MIN_ROLL_UP_SHIFT = 1e-3
# The calibration's penalty for missing the table's estimate, which it then reaches to 0.1%.
_ROLL_UP_RIDGE = 1e-3
# It runs on a sample of this many cells or rows per column, which adds a little sampling error.
_ROLL_UP_CELLS, _ROLL_UP_ROWS_PER_COLUMN = 2**20, 100


@dataclass(frozen=True)
class _Residuals:
    """The samples of consecutive groups, each in its own standard units.

    Attributes
    ----------
    samples : list of ndarray
        Each group's samples.
    labels : ndarray of shape (n,)
        Each sample's group.
    centers, scales : ndarray of shape (groups, d)
        Each group's standard units.
    points : ndarray of shape (n, d)
        The samples in standard units, with 0 for a missing cell.
    norms : ndarray of shape (n,)
        The points' norms.
    is_present : ndarray of shape (n, d), or None
        Which cells exist, if any is missing.
    """

    samples: list[Array]
    labels: Array
    centers: Array
    scales: Array
    points: Array
    norms: Array
    is_present: Array | None

    @classmethod
    def fit(cls, groups: list[RowSource], options: FitOptions) -> Self:
        """Read the groups' samples, and measure each group."""
        samples = [group.take(np.arange(group.row_count)) for group in groups]
        has_missing = any(group.has_missing for group in groups)
        centers, scales = _measure_groups(samples, options, has_missing)
        labels = np.repeat(np.arange(len(samples)), [len(rows) for rows in samples])
        points, norms = np.empty((len(labels), centers.shape[1])), np.empty(len(labels))
        for rows, part, center, inverse_scales in zip(
            samples, _slice_groups(samples), centers, invert_scales(scales), strict=True
        ):
            standardizer = Standardizer(center, inverse_scales, has_missing)
            points[part], norms[part] = standardizer.transform(rows)
        is_present = np.isfinite(np.vstack(samples)) if has_missing else None
        return cls(samples, labels, centers, scales, points, norms, is_present)

    def sum_groups(self, values: Array) -> Array:
        """Return each group's sum of one value per sample."""
        return np.bincount(self.labels, values)

    def sum_cells(self, cells: Array | None, weights: Array) -> Array:
        """Return each group's weighted sum in each column; None stands for cells that are all 1."""
        if cells is None:
            return self.sum_groups(weights)[:, None]
        return sum_by_label(cells, self.labels, weights, len(self.samples))

    def normalize(self, weights: Array, fallback: Array) -> Array:
        """Scale each group's weights to sum to 1; a group without any takes the fallback."""
        weights = np.where(self.sum_groups(weights)[self.labels] > 0, weights, fallback)
        return weights / self.sum_groups(weights)[self.labels]


def fit_group_means(
    groups: list[RowSource],
    group_weights: Array,
    table_location: Array,
    options: FitOptions,
    solver: SolverDispatcher,
    *,
    costs_by_weight: bool,
) -> Iterator[WeightedMean]:
    """Return each group's mean, such that their weighted mean is near `table_location`."""
    residuals = _Residuals.fit(groups, options)
    sample_weights = np.concatenate(
        [
            group.get_weights() * (weight / group.row_count)
            for group, weight in zip(groups, group_weights, strict=True)
        ]
    )
    points, is_present = residuals.points, residuals.is_present
    source = RowSource(
        Table(points if is_present is None else np.where(is_present, points, np.nan)),
        weights=normalize_weights(sample_weights),
        has_missing=is_present is not None,
    )
    corrupted_count = options.count_corrupted(source.row_count)
    costs = source.weights if costs_by_weight else None
    with source.limit_blas_threads():
        shared = fit_adaptive_mean(source, options, solver, corrupted_count, costs)

    # A group's median is that of its majority, so only a minority can be outliers from it.
    is_dropped = shared.status >= AMBIGUOUS_DROPPED
    is_majority = residuals.sum_groups(is_dropped) >= residuals.sum_groups(~is_dropped)
    is_exempt = is_majority[residuals.labels]
    status = np.where(is_exempt & is_dropped, AMBIGUOUS_KEPT, shared.status)
    # Every reading of which rows are genuine has to leave some in each group.
    has_inliers = residuals.sum_groups(status == INLIER) > 0
    status[~has_inliers[residuals.labels] & (status == AMBIGUOUS_KEPT)] = INLIER
    kept_weights = sample_weights * (is_exempt | ~is_dropped)
    weights = residuals.normalize(shared.weights * ~is_exempt, kept_weights)

    # From here on, the points are deviations from their group's mean.
    offsets = divide_or_zero(
        residuals.sum_cells(points, weights), residuals.sum_cells(is_present, weights)
    )
    for part, offset in zip(_slice_groups(residuals.samples), offsets, strict=True):
        points[part] -= offset if is_present is None else offset * is_present[part]
    kept_shares = residuals.normalize(kept_weights, sample_weights)
    errors, spreads = _measure_deviations(residuals, kept_shares**2, weights)
    group_shares = residuals.sum_groups(kept_weights) / kept_weights.sum()
    cell_shares = group_shares[:, None] * residuals.sum_cells(is_present, kept_shares)
    gap = (cell_shares * (table_location - residuals.centers - offsets * residuals.scales)).sum(0)
    weights = _match_table(residuals, weights, group_shares, gap, errors, spreads, solver)
    shared = replace(shared, weights=weights, status=status)
    return _split_mean(shared, residuals, sample_weights, kept_shares, errors)


def _slice_groups(samples: list[Array]) -> Iterator[slice]:
    """Return each group's part of an array with one entry per sample."""
    return starmap(slice, pairwise(accumulate(map(len, samples), initial=0)))


def _measure_groups(
    groups: list[Array], options: FitOptions, has_missing: bool
) -> tuple[Array, Array]:
    """Return each group's medians and scales.

    A group takes the scale of all residuals, moved into the range that its own samples support.
    So a small group cannot hide an outlier in its scale, and a wide one is not all outliers.
    """
    centers, lows, highs, all_deviations = [], [], [], []
    for rows in groups:
        center = compute_column_medians(rows, skip_missing=has_missing)
        sample = subsample_rows(rows, _MAX_SCALE_ROWS, options.seed)
        offsets = Standardizer(center, center, has_missing).subtract_center(sample)
        deviations, count = sort_deviations(offsets, center), len(sample)
        if count < len(rows):
            _add_rare_events(deviations, rows, center, options.seed)
        budget = compute_budget(options.contamination * count, count)
        suspect_count = min(int(budget) + _MIN_SUSPECT_COUNT, (count - 1) // 2)
        scales = compute_robust_scales(deviations, suspect_count)
        # Where most values tie, the median deviation is 0, and the events have to set the scale.
        medians, largest = deviations[:, count // 2], deviations[:, count - 1 - suspect_count]
        is_reliable = np.count_nonzero(deviations, axis=1) >= _RELIABLE_SCALE_COUNT
        lows.append(np.where(medians > 0, medians, np.minimum(scales, largest)))
        highs.append(np.where(is_reliable, _SCALE_TOLERANCE * scales, np.inf))
        centers.append(center)
        all_deviations.append(deviations)
    pooled = np.sort(np.hstack(all_deviations))
    scales = compute_robust_scales(pooled, options.count_corrupted(pooled.shape[1]))
    # A column that is constant within every group has no scale, and any unit serves.
    return np.array(centers), np.clip(np.where(scales > 0, scales, 1), lows, highs)


def _add_rare_events(deviations: Array, rows: Array, center: Array, seed: int) -> None:
    """Where a subsample's deviations hold too few events for a scale, draw these from all rows."""
    for column in np.flatnonzero(np.count_nonzero(deviations, axis=1) < _RELIABLE_SCALE_COUNT):
        offsets = rows[:, column] - center[column]
        offsets = offsets[np.isfinite(offsets) & (offsets != 0)]
        events = subsample_rows(offsets, _RELIABLE_SCALE_COUNT, seed)
        padded = np.pad(events, (deviations.shape[1] - len(events), 0))
        deviations[column] = sort_deviations(padded[:, None], center[column])[0]


def _measure_deviations(residuals: _Residuals, *weightings: Array) -> Array:
    """Return the root of each group's weighted sum of squared points, for each weighting."""
    stacked, parts = np.array(weightings), _slice_groups(residuals.samples)
    sums = [stacked[:, part] @ np.square(residuals.points[part]) for part in parts]
    return np.sqrt(np.stack(sums, axis=1))


def _match_table(
    residuals: _Residuals,
    weights: Array,
    group_shares: Array,
    gap: Array,
    errors: Array,
    spreads: Array,
    solver: SolverDispatcher,
) -> Array:
    """Calibrate each group's weights, so that the groups' mean by their shares moves by `gap`.

    The tilt is along the deviations from each group's own mean, which leaves its share as it is.
    `errors` and `spreads` are each group's standard errors and deviations, in its standard units.
    This overwrites the residuals' points.
    """
    points, scales = residuals.points, residuals.scales
    units = compute_row_norms((spreads * scales).T * np.sqrt(group_shares))
    # Clipped rows can have a standard error far beyond what a tilt of their weights reaches.
    table_errors = np.minimum(compute_row_norms((errors * scales).T * group_shares), units)
    with np.errstate(over="ignore"):
        distances = divide_or_zero(np.abs(gap), table_errors)
    fractions = np.interp(distances, _ROLL_UP_RANGE, [1, 0])
    if not (distances[fractions > 0] > _MIN_ROLL_UP_SHIFT).any():
        return weights
    points[weights == 0] = 0
    for part, factors in zip(
        _slice_groups(residuals.samples), divide_or_zero(scales * (spreads > 0), units), strict=True
    ):
        points[part] *= factors
    base_weights, move = (
        weights * group_shares[residuals.labels],
        divide_or_zero(fractions * gap, units),
    )
    size = max(_ROLL_UP_CELLS // len(units), _ROLL_UP_ROWS_PER_COLUMN * len(units))
    rows, multiplicities = sample_stratified(
        base_weights * compute_row_norms(points), sample_indices(len(points), size, 0)
    )
    intercept, slopes = calibrate(
        points[rows], base_weights[rows] * multiplicities, move, 1.0, _ROLL_UP_RIDGE, solver
    )
    return residuals.normalize(weights * np.maximum(intercept + points @ slopes, 0), weights)


def _average(samples: Array, weightings: Array, center: Array, has_missing: bool) -> Array:
    """Return a group's mean under each row of weights, over the cells that it has."""
    # The median of two samples may lie far from both, so the origin is the heaviest sample.
    origin = samples[weightings[0].argmax()]
    origin = np.where(np.isfinite(origin), origin, center)
    sums = weightings @ Standardizer(origin, origin, has_missing).subtract_center(samples)
    weight_sums = (
        weightings @ np.isfinite(samples) if has_missing else weightings.sum(axis=1)[:, None]
    )
    return origin + divide_or_zero(sums, weight_sums)


def _split_mean(
    shared: WeightedMean,
    residuals: _Residuals,
    sample_weights: Array,
    kept_weights: Array,
    errors: Array,
) -> Iterator[WeightedMean]:
    """Yield each group's part of the shared weights, with its location and its report."""
    sample_weights = residuals.normalize(sample_weights, sample_weights)
    removed_weights = residuals.sum_groups(np.abs(sample_weights - shared.weights)) / 2
    is_distant = np.isin(np.arange(len(shared.weights)), shared.distant_rows)
    weightings = np.array([shared.weights, sample_weights, kept_weights * ~is_distant])
    norms, has_missing = residuals.norms, residuals.is_present is not None
    for index, rows in enumerate(_slice_groups(residuals.samples)):
        location, sample_mean, near_mean = _average(
            residuals.samples[index], weightings[:, rows], residuals.centers[index], has_missing
        )
        scales = residuals.scales[index]
        with np.errstate(over="ignore"):
            shifts = divide_or_zero(np.abs(location - sample_mean), errors[index] * scales)
        status, is_clipped = shared.status[rows], shared.is_clipped[rows]
        is_kept, distant_rows = status < AMBIGUOUS_DROPPED, np.flatnonzero(is_distant[rows])
        suspects = np.flatnonzero(~is_kept | is_clipped)
        suspects = suspects[np.lexsort([-norms[rows][suspects], is_kept[suspects]])]
        report = replace(
            shared.report,
            dropped=int(np.count_nonzero(~is_kept)),
            clipped=int(np.count_nonzero(is_clipped)),
            weight_removed=float(removed_weights[index]),
            suspects=suspects[: len(shared.report.suspects)],
            shift=0.0 if has_missing else float(shifts.max()),
            cell_limits=shared.report.cell_limits * scales,
            in_doubt=int(np.count_nonzero(status == AMBIGUOUS_DROPPED)),
            carriers=len(distant_rows),
            without_carriers=near_mean if len(distant_rows) else None,
        )
        weights = shared.weights[rows]
        yield WeightedMean(location, weights, status, report, is_clipped, distant_rows)
