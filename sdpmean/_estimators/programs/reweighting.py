"""The loop of every program: solve, drop outliers, and give the gradients the weights of a mean.

The solutions' quality rests on heuristics. The certificate holds for any weights.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy

from sdpmean._data.conversion import Table
from sdpmean._data.row_source import RowSource
from sdpmean._data.sampling import FitOptions
from sdpmean._data.sources import normalize_weights
from sdpmean._estimators.adaptive.mean import fit_adaptive_mean
from sdpmean._estimators.adaptive.standardize import standardize_rows
from sdpmean._estimators.outliers import tails
from sdpmean._estimators.outliers.detection import compute_budget, detect_outliers
from sdpmean._estimators.outliers.projections import find_continuous_columns
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED, AMBIGUOUS_KEPT, INLIER, OUTLIER
from sdpmean._typing import Array
from sdpmean._utils.linalg import (
    compute_norm,
    compute_principal_axes,
    compute_row_norms,
    divide_or_zero,
    make_cache_slices,
)
from sdpmean._utils.robust import (
    OUTLIER_DISTANCE_RATIO,
    Standardizer,
    clip_row_norms,
    compute_whitening,
    sort_deviations,
    subsample_rows,
)
from sdpmean.solvers import resolve_solver

# From weights with sum 1 to each row's misfit (a residual or a loss), gradient and curvature (the
# trace of its Hessian) at the solution, in coordinates of comparable scale.
type WeightedSolver = Callable[[Array], tuple[Array, Array, Array]]

_MAX_ROUNDS = 4
# The loop has converged once the dropped rows change by at most this share.
_CONVERGED_SHARE = 0.1
# A group of k misfits beyond a gap of this height is dropped. A tail of index a leaves such a gap
# with probability 1.5^(-a k), so genuine rows go only a few at a time.
_MIN_GAP = math.log(1.5)
# A group must lie this many group scales out, which is 2.7 Gaussian standard deviations.
_MIN_DEVIATION = 2.0
# A group with leverage fits badly if this share of its misfits lie that far out.
_MIN_FAR_SHARE = 0.25
# A skewed tail's gradient is along the intercept. Rows whose whole gradient is this many times as
# large have leverage; a tail whose scale grows as exp(x / 2), for Gaussian x, gives about 1.6.
_MIN_GRADIENT_RATIO = 2.2
# If this many rows are within this ratio of the farthest one, no gross outliers are searched for.
_NEIGHBOR_COUNT, _NEIGHBOR_RATIO = 64, OUTLIER_DISTANCE_RATIO / 4
# A far row is dropped above this Cook's distance, where it alone moves the fit beyond its noise.
_MAX_COOK_DISTANCE = 1.0
# The Gaussian standard deviation, in median absolute deviations.
_DEVIATION_PER_MAD = 1.4826
# A move of fewer standard errors than this is not worth another solve.
_MIN_MOVE = 0.01
# The slope of the clipping is measured between this many bins of the gradients' norms.
_SLOPE_BINS = 24
# Scales, whitenings and slopes are measured on this many rows.
_PILOT_ROWS = 4096
_CONCENTRATION_STEPS = 3


def find_row_weights(
    solve: WeightedSolver,
    features: Array,
    sample_weights: Array,
    start: Array,
    options: FitOptions,
    *,
    is_least_squares: bool = False,
) -> tuple[Array, Array]:
    """Return the weights of the final solve, and each row's outlier status.

    `features` has the columns in which a row can be an outlier by itself, and `start` masks the
    rows of the first solve. Every round judges all misfits again, so a dropped row can return.
    """
    count = options.count_corrupted(len(start))
    budget = compute_budget(count, sample_weights.sum())
    is_gross = find_gross_outliers(features, sample_weights, options)
    is_kept, is_ever_kept = start & ~is_gross, np.zeros(len(start), bool)
    misfits, gradients, curvatures = solve(normalize(sample_weights * is_kept))
    detected = np.full(len(start), INLIER, np.int8)
    if count:
        # A loss is left out, since a tail that the model is about would look like outliers.
        points = np.column_stack([features, misfits]) if is_least_squares else features
        detected = detect_outliers(RowSource(Table(points)), count, options, sample_weights)
        group = _find_leverage_group(features, misfits, sample_weights, budget, options)
        detected[group] = np.maximum(detected[group], AMBIGUOUS_DROPPED)

    for _ in range(_MAX_ROUNDS):
        status = detected.copy()
        if count:
            whitened_gradients = gradients if is_least_squares else None
            status = _classify_rows(misfits, whitened_gradients, detected, sample_weights, budget)
        is_far = is_gross | find_gross_outliers(misfits[:, None], sample_weights, options)
        status[is_far] = OUTLIER if sample_weights[is_far].sum() <= count else AMBIGUOUS_DROPPED
        was_kept, is_kept = is_kept, status < AMBIGUOUS_DROPPED
        is_ever_kept |= is_kept
        if np.count_nonzero(is_kept != was_kept) <= _CONVERGED_SHARE * np.count_nonzero(~is_kept):
            break
        misfits, gradients, curvatures = solve(normalize(sample_weights * is_kept))
    else:
        # Where each solve exposes a new group, the loss itself makes that tail, as in CVaR.
        status[is_ever_kept & ~is_kept] = INLIER
        is_kept = is_ever_kept
        _, gradients, curvatures = solve(normalize(sample_weights * is_kept))

    kept = slice(None) if is_kept.all() else is_kept
    weights = np.zeros(len(start))
    weights[kept] = _weight_gradients(
        gradients[kept], curvatures[kept], sample_weights[kept], options
    )
    return weights, status


def find_gross_outliers(points: Array, sample_weights: Array, options: FitOptions) -> Array:
    """Return a mask of the rows that `estimate` drops even without a contamination."""
    pilot = subsample_rows(points, _PILOT_ROWS)
    standardizer = Standardizer.fit(pilot)
    if np.count_nonzero(standardizer.subtract_center(pilot), axis=0).min() > _NEIGHBOR_COUNT:
        norms = RowSource(Table(points)).collect(lambda c: standardizer.transform(c.values)[1])
        if sample_weights[norms > norms.max() / _NEIGHBOR_RATIO].sum() > _NEIGHBOR_COUNT:
            return np.zeros(len(points), bool)
    return (
        standardize_rows(_make_source(points, sample_weights), options).status >= AMBIGUOUS_DROPPED
    )


def make_column_extractor(rows: Array) -> Callable[[Array], Array]:
    """Return the function that keeps the columns that take many values here, in standard units."""
    pilot = subsample_rows(rows, _PILOT_ROWS)
    standardizer = Standardizer.fit(pilot)
    columns = find_continuous_columns(standardizer.transform(pilot)[0])
    return lambda part: standardizer.transform(part)[0].take(columns, axis=1)


def compute_robust_distances(rows: Array, options: FitOptions) -> Array:
    """Return Mahalanobis distances in the continuous columns, by the central rows' covariance."""
    extract_columns = make_column_extractor(rows)
    pilot = extract_columns(subsample_rows(rows, max(_PILOT_ROWS, 10 * rows.shape[1])))
    if not pilot.size:
        return np.zeros(len(rows))
    distances = compute_row_norms(pilot)
    for _ in range(_CONCENTRATION_STEPS):
        central = pilot[trim_rows(distances, np.ones(len(pilot)), options)]
        center = central.mean(axis=0)
        whitening = compute_whitening(clip_row_norms(central - center))
        distances = compute_row_norms((pilot - center) @ whitening)
    parts = (extract_columns(rows[part]) - center for part in make_cache_slices(rows))
    return np.concatenate([compute_row_norms(part @ whitening) for part in parts])


def find_central_rows(rows: Array, sample_weights: Array, options: FitOptions) -> Array:
    """Return a mask without the rows that are farthest out in the continuous columns."""
    distances = compute_robust_distances(rows, options)
    return trim_rows(distances, sample_weights, options) | (distances == 0)


def trim_rows(distances: Array, sample_weights: Array, options: FitOptions) -> Array:
    """Return a mask without the farthest rows, up to the stated share and one deviation of it."""
    order, count = np.argsort(-distances), options.contamination * sample_weights.sum()
    budget = min(count + math.sqrt(count), (sample_weights.sum() - 1) / 2)
    is_kept = np.ones(len(distances), bool)
    is_kept[order[sample_weights[order].cumsum() <= budget]] = False
    return is_kept


def normalize(weights: Array) -> Array:
    """Return weights with sum 1."""
    return weights / weights.sum()


def _find_leverage_group(
    features: Array, misfits: Array, costs: Array, budget: float, options: FitOptions
) -> Array:
    """Return the indices of a group that stands apart in its features, if it also fits badly."""
    order, ranked_status, _ = _test_tail(compute_robust_distances(features, options), costs, budget)
    group = order[ranked_status == OUTLIER]
    deviations = np.abs(misfits - np.median(misfits))
    far_count = np.count_nonzero(deviations[group] > 2 * _MIN_DEVIATION * np.median(deviations))
    return group if far_count > _MIN_FAR_SHARE * len(group) else group[:0]


def _classify_rows(
    misfits: Array, gradients: Array | None, detected: Array, costs: Array, budget: float
) -> Array:
    """Return each row's status by its misfit and, as far as the budget goes, as it was `detected`.

    `gradients` are those of least squares, in whitened coordinates.
    """
    status = np.full(len(misfits), INLIER, np.int8)
    order, ranked_status, far_count = _test_tail(
        misfits, costs, budget, has_variance=gradients is not None
    )
    status[order] = ranked_status
    # The far rows that remain are too close to the others for a gap, but may move the fit.
    tail = order[:far_count][ranked_status[:far_count] == INLIER]
    if gradients is not None and len(tail):
        deviation = _DEVIATION_PER_MAD * np.median(np.abs(misfits - np.median(misfits)))
        limit = deviation * math.sqrt(_MAX_COOK_DISTANCE * gradients.size)
        is_influential = compute_row_norms(gradients[tail]) > limit
        is_influential |= _shifts_slopes(misfits[tail], gradients[tail])
        status[tail[is_influential]] = AMBIGUOUS_DROPPED

    new_rows = order[(detected[order] >= AMBIGUOUS_DROPPED) & (status[order] == INLIER)]
    is_excess = costs[new_rows].cumsum() > budget - costs[status > INLIER].sum()
    status = np.maximum(status, detected)
    status[new_rows[is_excess]] = AMBIGUOUS_KEPT
    return status


def _test_tail(
    scores: Array, costs: Array, budget: float, *, has_variance: bool = True
) -> tuple[Array, Array, int]:
    """Return the rows by descending deviation, a status for each of those, and how many are far.

    A group is dropped beyond a gap in the deviations. `detect_outliers` allows a column several
    modes and so asks for a wide gap, whereas the misfits of a sound model have one mode. Without
    `has_variance`, as for a loss, the tail may be as heavy as it is within the group's inner half.
    """
    center = np.median(scores)
    order, status = np.argsort(-np.abs(scores - center)), np.full(len(scores), INLIER, np.int8)
    if not make_column_extractor(scores[:, None])(scores[:1, None]).size:
        return order, status, 0
    max_size = min(np.count_nonzero(costs[order].cumsum() <= budget), (len(order) - 1) // 2)
    deviations, dropped_count, far_count = sort_deviations((scores - center)[:, None], center), 0, 0
    while (size := max_size - dropped_count) > 0:
        ascending = deviations[:, : deviations.shape[1] - dropped_count]
        sizes = np.arange(1, size + 1)
        descending, scales = ascending[:, ::-1], tails.compute_group_scales(ascending, sizes)
        if not has_variance:
            # A loss that is flat on most rows has a median deviation near 0.
            means = ascending.cumsum()[-1 - sizes] / (ascending.size - sizes)
            scales = np.maximum(scales, means)
        gaps = tails.compute_gaps(descending, sizes, scales)
        # In a tail of index a these spacings are exponential with mean 1 / a.
        spacings, mean_spacings = sizes * gaps[0], np.full(size, 1 / 2)
        if not has_variance:
            totals, firsts = np.append(0, spacings.cumsum()), sizes // 2
            inner_means = divide_or_zero(totals[:-1] - totals[firsts], sizes - 1 - firsts)
            mean_spacings = np.maximum(mean_spacings, inner_means)
        evidence = spacings / mean_spacings
        is_far = descending[0, :size] > _MIN_DEVIATION * scales[0]
        far_count = dropped_count + np.count_nonzero(is_far)
        if not (is_significant := is_far & (evidence > -math.log(tails.FALSE_ALARM_RATE))).any():
            group_size = 1 + np.flatnonzero(is_far & (gaps[0] > _MIN_GAP)).max(initial=-1)
            status[dropped_count : dropped_count + group_size] = AMBIGUOUS_DROPPED
            break
        dropped_count += 1 + int(np.argmax(evidence * is_significant))
        status[:dropped_count] = OUTLIER
    return order, status, int(far_count)


def _shifts_slopes(residuals: Array, gradients: Array) -> bool:
    """Return whether these rows shift the slopes one way, and more than skewed noise would."""
    norm, dimension = compute_norm(gradients.sum(axis=0)), gradients.shape[1]
    noise = compute_norm(compute_row_norms(gradients)) / math.sqrt(dimension)
    quantile = math.sqrt(scipy.special.chdtri(dimension, tails.FALSE_ALARM_RATE))
    return bool(norm > quantile * noise and norm > _MIN_GRADIENT_RATIO * abs(residuals.sum()))


def _weight_gradients(
    gradients: Array, curvatures: Array, sample_weights: Array, options: FitOptions
) -> Array:
    """Return the weights of `estimate` on the whitened gradients, as far as they help."""
    plain = normalize(sample_weights)
    pilot = subsample_rows(np.arange(len(plain)), max(_PILOT_ROWS, 10 * gradients.shape[1]))
    center = plain @ gradients
    offsets = (gradients[pilot] - center) * np.sqrt(normalize(plain[pilot]))[:, None]
    if not offsets.any():
        return plain
    # Principal axes, unlike scaled columns, do not depend on the choice among equivalent bases.
    deviations, axes = compute_principal_axes(offsets)
    points = gradients @ (axes.T / deviations)
    points -= center @ (axes.T / deviations)
    mean = fit_adaptive_mean(_make_source(points, sample_weights), options, resolve_solver("auto"))
    if mean.report.dropped:
        # Those rows' misfits were judged genuine, so the loss itself makes their gradients far.
        return plain

    # `estimate` assumes that the truth shifts all rows alike, but a gradient responds to the
    # solution by its own curvature. Stein's risk estimate gives the step that allows for that.
    norms, factors = compute_row_norms(points[pilot]), mean.weights[pilot] / plain[pilot]
    shares = normalize(plain[pilot] ** 2)
    slopes = _compute_slopes(norms, factors * norms)
    curvature_weights = shares * (curvatures[pilot] if curvatures[pilot].any() else 1)
    saving = (shares @ norms**2) * (normalize(curvature_weights) @ slopes) - shares @ (
        factors * norms**2
    )
    move = compute_norm(mean.weights @ points) / compute_norm(plain)
    step = np.clip(divide_or_zero(saving, move**2), 0, 1) if move > _MIN_MOVE else 0
    return plain + step * (mean.weights - plain)


def _compute_slopes(x: Array, y: Array) -> Array:
    """Return each point's slope of a curve through the origin, from means over bins of x."""
    edges = np.quantile(x, np.arange(1, _SLOPE_BINS) / _SLOPE_BINS) * (1 + 1e-6)
    bins = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    x_means, y_means = (np.append(0, np.bincount(bins, v) / np.bincount(bins)) for v in (x, y))
    return divide_or_zero(np.gradient(y_means), np.gradient(x_means))[1 + bins]


def _make_source(points: Array, sample_weights: Array) -> RowSource:
    return RowSource(Table(points), weights=normalize_weights(sample_weights))
