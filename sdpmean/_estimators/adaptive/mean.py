"""The weighted mean behind `estimate`: drop gross outliers, blend clipped means, and calibrate.

Every decision is made in standard units, and its only effect is on the rows' weights.
"""

from dataclasses import dataclass
from operator import add
from typing import NamedTuple

import numpy as np

from sdpmean._data.row_source import Chunk, RowSource, add_elementwise
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.adaptive.blend import CELL_LIMITS, Candidates
from sdpmean._estimators.adaptive.standardize import standardize_rows
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED
from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_clip_factors, divide_or_zero, find_kth_largest
from sdpmean._utils.robust import (
    Standardizer,
    invert_scales,
    sample_stratified,
)
from sdpmean._utils.validation import compute_confidence_count
from sdpmean.results.diagnostics import Blend
from sdpmean.solvers._drivers.quadratic import find_calibration
from sdpmean.solvers.protocol import SolverDispatcher

# The base weights clip at this multiple of the tail radius. Less biases distributions with rare
# jumps, and more lets a few distant rows through.
_WIDEST_CLIP_RATIO = 10.0
# Beyond this many scales, the farthest rows make up the whole mean, and nothing is blended.
_MAX_TAIL_RADIUS = 1e50
# The calibration's penalty for missing the blend. At this value the weights reach 98% of a move.
_CALIBRATION_RIDGE = 0.02
# The dual cannot resolve the weight of a row that lies many more units out than this.
_MAX_CALIBRATED_DEVIATIONS = 1e3
# A pilot that is a subsample can calibrate only with this many rows for each column.
_CALIBRATION_ROWS_PER_COLUMN = 4
_REPORTED_SUSPECTS = 5


@dataclass(frozen=True)
class WeightedMean:
    """A location, the weights on the simplex that give it, and each row's outlier status.

    `is_clipped` and `distant_rows` identify the rows that the report only counts.
    """

    location: Array
    weights: Array
    status: Array
    report: Blend
    is_clipped: Array
    distant_rows: Array


class _FittedBlend(NamedTuple):
    """Candidates, their coefficients, and the blend's mean with its standard errors.

    The row candidates' weights, times the `multipliers`, are the base weights of the calibration.
    They give `base_mean`. All means are in standard units.
    """

    candidates: Candidates
    coefficients: Array
    mean: Array
    errors: Array
    multipliers: Array
    base_mean: Array

    def compute_base_weights(self, norms: Array, weights: Array) -> Array:
        return weights * self.multipliers.dot(self.candidates.compute_row_factors(norms))


def fit_adaptive_mean(
    source: RowSource,
    options: FitOptions,
    solver: SolverDispatcher,
    corrupted_count: float = 0,
    costs: Array | None = None,
) -> WeightedMean:
    """Estimate the mean of rows, of which `corrupted_count` may be arbitrary, by their `costs`."""
    # 1. Standardize, drop outliers, and clip the few farthest rows.
    rows = standardize_rows(source, options, corrupted_count, costs)
    standardizer, status, norms, weights = rows.standardizer, rows.status, rows.norms, rows.weights
    farthest, distant_rows = rows.farthest, rows.distant_rows
    without_distant = None
    if len(distant_rows):
        near_weights = weights.copy()
        near_weights[distant_rows] = 0
        without_distant = standardizer.center + _average(source, standardizer, near_weights)
    tail_radius = _find_tail_radius(norms[farthest], weights[farthest], options.delta)
    widest_radius = _WIDEST_CLIP_RATIO * tail_radius
    weights *= compute_clip_factors(norms, widest_radius)
    weights /= weights.sum()

    # 2. Blend clipped means, and find weights whose mean is that blend.
    pilot_rows, points = rows.pilot_rows, standardizer.transform(rows.pilot)[0]
    blend = _fit_blend(
        source, standardizer, pilot_rows, points, norms, weights, tail_radius, solver
    )
    dual = None
    if blend.coefficients[0] < 1 and _can_calibrate(source, len(points)):
        base_weights = blend.compute_base_weights(norms[pilot_rows], weights[pilot_rows])
        move, units = blend.mean - blend.base_mean, blend.candidates.bulk_scales
        intercept, slopes = calibrate(points, base_weights, move, units, _CALIBRATION_RIDGE, solver)
        dual = intercept - float(blend.base_mean @ slopes), slopes

    # 3. Apply them to all rows, and keep the part of the move that comes nearer to the blend.
    calibrated, means = _apply_dual(source, standardizer, blend, dual, norms, weights)
    step = _choose_step(means[:2], standardizer, blend)
    weights *= 1 - step
    weights += np.multiply(calibrated, step, out=calibrated)
    offset = (1 - step) * means[0] + step * means[1]
    if source.has_missing:
        offset = _average(source, standardizer, weights)

    # 4. Report what was done.
    radii = np.append(widest_radius, blend.candidates.radii)
    clip_radius = radii[blend.coefficients[: len(radii)] * step > 0].min(initial=widest_radius)
    is_kept = status < AMBIGUOUS_DROPPED
    is_clipped = is_kept & (norms > clip_radius)
    with np.errstate(over="ignore"):
        distances = np.abs(offset - means[2]) * standardizer.inverse_scales
        shifts = divide_or_zero(distances, blend.errors)
    given_weights = (1.0 if source.weights is None else source.weights) / len(weights)
    changes = np.subtract(weights, given_weights, out=calibrated)
    report = Blend(
        unit="rows",
        dropped=int(np.count_nonzero(~is_kept)),
        clipped=int(np.count_nonzero(is_clipped)),
        weight_removed=float(np.abs(changes, out=changes).sum() / 2),
        suspects=_rank_suspects(norms, is_kept, farthest[is_clipped[farthest]]),
        shift=0.0 if source.has_missing else float(shifts.max()),
        radii=radii,
        cell_limits=np.outer(blend.candidates.cell_limits, standardizer.scales),
        coefficients=blend.coefficients,
        in_doubt=int(np.count_nonzero(status == AMBIGUOUS_DROPPED)),
        carriers=len(distant_rows),
        without_carriers=without_distant,
    )
    location = standardizer.center + offset
    return WeightedMean(location, weights, status, report, is_clipped, distant_rows)


def _can_calibrate(source: RowSource, pilot_size: int) -> bool:
    return pilot_size >= min(source.row_count, _CALIBRATION_ROWS_PER_COLUMN * source.column_count)


def _find_tail_radius(descending: Array, weights: Array, delta: float) -> float:
    """Return the norm that ln(1/delta) rows exceed, by weight; at most half of those that vary."""
    if not len(descending):
        return 1.0
    weight_sums = weights.cumsum()
    tail_weight = min(compute_confidence_count(delta) * (1 + 1e-9), weight_sums[-1] / 2)
    return float(descending[np.searchsorted(weight_sums, tail_weight)])


def _fit_blend(
    source: RowSource,
    standardizer: Standardizer,
    pilot_rows: Array,
    points: Array,
    norms: Array,
    weights: Array,
    tail_radius: float,
    solver: SolverDispatcher,
) -> _FittedBlend:
    """Blend clipped means of the pilot's points and, if clipping pays there, of all rows."""
    pilot_norms, shares = norms[pilot_rows], weights[pilot_rows]
    shares = divide_or_zero(shares, shares.sum())
    clips_cells = _can_calibrate(source, len(points)) and source.column_count > 1
    cell_limits = CELL_LIMITS if clips_cells else CELL_LIMITS[:0]
    candidates = Candidates.fit(points, pilot_norms, shares, tail_radius, cell_limits)
    means, weight_sums = candidates.compute_sums(
        points.copy(), pilot_norms, shares, np.ones(points.shape[1])
    )
    covariances = candidates.compute_covariances(points, pilot_norms, shares**2, means)
    coefficients, mean, errors = candidates.choose(means, covariances, solver)
    errors *= np.sqrt(len(points) / len(norms))
    if tail_radius > _MAX_TAIL_RADIUS:
        coefficients = np.eye(len(coefficients))[0]
    if len(points) < len(norms) and coefficients[0] < 1:
        candidates = candidates.keep_used(coefficients)
        means, weight_sums, covariances = _measure_candidates(
            source, standardizer, candidates, pilot_rows, norms, weights
        )
        coefficients, mean, errors = candidates.choose(means, covariances, solver)
    # Clipped cells correspond to no row weights, so their share goes to the plain mean.
    row_coefficients = coefficients[: len(weight_sums)].copy()
    row_coefficients[0] += coefficients[len(weight_sums) :].sum()
    multipliers = divide_or_zero(row_coefficients, weight_sums)
    base_mean = multipliers @ means[: len(weight_sums)]
    return _FittedBlend(candidates, coefficients, mean, errors, multipliers, base_mean)


def _measure_candidates(
    source: RowSource,
    standardizer: Standardizer,
    candidates: Candidates,
    pilot_rows: Array,
    norms: Array,
    weights: Array,
) -> tuple[Array, Array, Array]:
    """Make one pass for the candidates' means, weights and covariances with the plain mean.

    The covariances need less accuracy, and come from a stratified sample.
    """
    sampled_rows, multiplicities = sample_stratified(weights * norms, pilot_rows)
    scales = standardizer.scales

    def summarize(chunk: Chunk) -> tuple[Array, Array, list[Array]]:
        rows, offsets = chunk.rows, standardizer.subtract_center(chunk.values)
        sums, weight_sums = candidates.compute_sums(offsets, norms[rows], weights[rows], scales)
        return sums, weight_sums, [chunk.take(sampled_rows)]

    sums, weight_sums, parts = source.reduce(summarize, add_elementwise, dense=True)
    means, sample = sums * standardizer.inverse_scales, standardizer.transform(np.vstack(parts))
    squared_weights = weights[sampled_rows] ** 2 * multiplicities
    return means, weight_sums, candidates.compute_covariances(*sample, squared_weights, means)


def calibrate(
    points: Array,
    base_weights: Array,
    move: Array,
    units: Array | float,
    ridge: float,
    solver: SolverDispatcher,
) -> tuple[float, Array]:
    """Return (a, b) such that the weights ``base * max(0, a + z @ b)`` move a mean by `move`.

    Here z is a point less the mean under the base weights. `ridge` is the penalty for missing the
    move by one of each column's `units`.
    """
    points, base_weights = points[base_weights > 0], base_weights[base_weights > 0]
    base_weights /= base_weights.sum()
    points -= base_weights @ points
    min_units = np.maximum(points.max(axis=0), -points.min(axis=0)) / _MAX_CALIBRATED_DEVIATIONS
    inverse_units = invert_scales(np.maximum(units, min_units))
    points *= inverse_units
    intercept, slopes = find_calibration(points, base_weights, move * inverse_units, ridge, solver)
    return 1 + intercept, slopes * inverse_units


def _apply_dual(
    source: RowSource,
    standardizer: Standardizer,
    blend: _FittedBlend,
    dual: tuple[float, Array] | None,
    norms: Array,
    plain_weights: Array,
) -> tuple[Array, Array]:
    """Make one pass for the calibrated weights, and for three means of the offsets.

    They are those under the plain weights, the calibrated ones and the sample weights.
    """

    def summarize(chunk: Chunk) -> tuple[list[Array], Array]:
        offsets, plain = standardizer.subtract_center(chunk.values), plain_weights[chunk.rows]
        weights = blend.compute_base_weights(norms[chunk.rows], plain)
        if dual is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                factors = dual[0] + offsets.dot(dual[1] * standardizer.inverse_scales)
            weights *= np.where((factors > 0) & (factors < np.inf), factors, 0)
        given = (np.ones(len(plain)) if chunk.weights is None else chunk.weights) / len(norms)
        return [weights], np.array([vector.dot(offsets) for vector in (plain, weights, given)])

    parts, means = source.reduce(summarize, add_elementwise, dense=True)
    weights = np.concatenate(parts)
    means[1] = divide_or_zero(means[1], total := weights.sum())
    weights *= divide_or_zero(1, total)
    return weights, means


def _choose_step(means: Array, standardizer: Standardizer, blend: _FittedBlend) -> float:
    """Return how far to go from the plain to the calibrated weights, to come nearest the blend.

    `means` has the mean offset under each. Calibrating on a subsample can overshoot, where the
    other rows have longer tails.
    """
    units = blend.candidates.bulk_scales
    with np.errstate(all="ignore"):
        start, end = means * standardizer.inverse_scales
        move, goal = divide_or_zero(end - start, units), divide_or_zero(blend.mean - start, units)
        step = (move @ goal) / (move @ move)
    return float(np.clip(step, 0, 1)) if np.isfinite(step) else 0.0


def _average(source: RowSource, standardizer: Standardizer, weights: Array) -> Array:
    """Make one pass for each column's weighted mean offset, over the cells that it has."""

    def summarize(chunk: Chunk) -> Array:
        cells = np.stack([standardizer.subtract_center(chunk.values), np.isfinite(chunk.values)])
        return weights[chunk.rows] @ cells

    return divide_or_zero(*source.reduce(summarize, add, dense=True))


def _rank_suspects(norms: Array, is_kept: Array, clipped_rows: Array) -> Array:
    """Return the farthest dropped rows, followed by the first of the clipped ones."""
    rows = np.flatnonzero(~is_kept)
    if len(rows) > _REPORTED_SUSPECTS:
        rows = rows[norms[rows] >= find_kth_largest(norms[rows], _REPORTED_SUSPECTS)]
    rows = rows[np.argsort(-norms[rows], kind="stable")]
    return np.concatenate([rows, clipped_rows])[:_REPORTED_SUSPECTS]
