"""The joint noise of a mean, and the calibrated sets that follow from it."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from sdpmean._typing import Array, Columns
from sdpmean._utils.linalg import (
    compute_column_medians,
    compute_norm,
    compute_principal_axes,
    compute_smaller_gram,
    divide_or_zero,
    normalize_rows,
)
from sdpmean._utils.robust import measure_asymmetry, subsample_rows
from sdpmean.results.confidence import ConfidenceSet
from sdpmean.results.intervals import find_eventless_flags, get_counts
from sdpmean.results.margins import Margins

# A sample that shows a long tail has often missed a longer one, so sets allow for this multiple
# of the skewness that it shows.
_UNSEEN_SKEW = 2.5
# The asymmetry of a column is judged within this quantile of its terms, on this many of them.
_BULK_QUANTILE, _BULK_TERMS = 0.95, 2048
# The inverse of a correlation matrix is estimated only with this many dofs per column.
_DOFS_PER_COLUMN = 1.5
# A column without events gets the standard error of this many: for a flag, Wilson's limit at 95%.
_UNSEEN_EVENT_COUNT = 2.0
# A column consists of rare events if its mean is this skewed, as that of 10 equal events is, and
# its bulk is one-sided or constant.
_RARE_EVENT_SKEW, _RARE_EVENT_ASYMMETRY = 0.3, 0.9
# A column passes for a flag if its standard error is within this factor of a flag's at its mean.
_FLAG_ERROR_RATIO = 1.5
# With fewer degrees of freedom, Student's distribution has no variance.
_MIN_DOF = 3


@dataclass(frozen=True, eq=False)
class Spread:
    """The covariance of an estimate, as ``(factor * errors).T @ (factor * errors)``.

    Attributes
    ----------
    errors : ndarray of shape (d,)
        Each column's standard error.
    factor : ndarray of shape (r, d)
        A factor of the correlation matrix, with r at most d. A zero column is independent.
    dof : float
        The degrees of freedom behind the covariance.
    bias : ndarray of shape (d,)
        The estimate less the average to which the covariance refers.
    column_tails : ndarray of shape (d,)
        How far a few rows dominate each column's variance, from 0 (Gaussian) to 1.
    length_tail : float
        The same for the rows' lengths.
    """

    errors: Array
    factor: Array
    dof: float
    bias: Array
    column_tails: Array
    length_tail: float


def compute_spread(margins: Margins, location: Array, *, serial: bool) -> Spread:
    """Return the noise of the widest reading, with the bias of the farthest."""
    errors, terms = margins.errors[-1], np.asarray(margins.terms)[-1]
    term_count = len(terms)
    terms = divide_or_zero(terms[terms.any(axis=1)] if errors.any() else terms, errors)
    dofs, counts = margins.dofs[-1], get_counts(margins)[-1]
    dof = float(dofs.min())
    if serial:
        dof = len(terms) * float(divide_or_zero(dof, dofs.max()))
    # Very unequal weights still get a set, but a column with hardly any cells does not.
    has_short_column = counts.min() < counts.max() and round(counts.min()) <= _MIN_DOF
    dof = 0.0 if has_short_column else max(dof, min(term_count - 1, _MIN_DOF))
    biases = location - margins.centers
    with np.errstate(over="ignore"):
        farthest = np.abs(divide_or_zero(biases, errors)).max(axis=1).argmax()

    # Only skewed tails make a Student-type set undercover, so symmetric ones are discounted.
    squares, asymmetry = terms**2, measure_bulk_asymmetry(terms)
    variance_shares = divide_or_zero(errors, compute_norm(errors)) ** 2
    row_shares = squares @ variance_shares
    # A small sample of a skewed distribution may show no more kurtosis than a Gaussian one.
    unseen = asymmetry * np.sqrt(3 / (dof + 1))
    column_tails = _compute_tail_weight((squares**2).sum(axis=0), dof)
    column_tails = np.hypot(column_tails, unseen) * np.sqrt(asymmetry) * (errors > 0)
    length_tail = np.hypot(_compute_tail_weight(row_shares @ row_shares, dof), unseen.mean())
    length_tail *= np.sqrt(asymmetry @ variance_shares)

    return Spread(
        errors, _compress_rows(terms), dof, biases[farthest], column_tails, float(length_tail)
    )


def add_unseen_events(spread: Spread, margins: Margins) -> Spread:
    """Give constant columns an error, if the others suggest events that the sample has missed.

    Beside flags such an event has size 1, and beside other rare events it has their median size.
    Beside returns, a column of zeros is cash, and stays exact.
    """
    centers, errors, skews = margins.centers[-1], margins.errors[-1], np.abs(margins.skews[-1])
    if errors.all() or margins.terms is None:
        return spread
    counts, rates = get_counts(margins)[-1], np.clip(centers, 0, 1)
    ratios = divide_or_zero(np.sqrt(divide_or_zero(rates * (1 - rates), counts)), errors)
    has_flags = np.any((ratios > 1 / _FLAG_ERROR_RATIO) & (ratios < _FLAG_ERROR_RATIO))
    is_one_sided = measure_bulk_asymmetry(margins.terms[-1]) > _RARE_EVENT_ASYMMETRY
    is_rare = is_one_sided & (skews > _RARE_EVENT_SKEW)
    # One event moves a mean by about its standard error times its skewness.
    effects = np.median((errors * skews)[is_rare]) if is_rare.any() else 0.0
    is_flag = find_eventless_flags(margins) & (has_flags or not errors.any())
    effects = np.maximum(divide_or_zero(is_flag, counts), effects)
    return replace(
        spread, errors=np.where(errors > 0, spread.errors, _UNSEEN_EVENT_COUNT * effects)
    )


def subtract_spreads(first: Spread, second: Spread) -> Spread:
    """Return the spread of the difference of two independent estimates."""
    errors = np.hypot(first.errors, second.errors)
    own, other = divide_or_zero(first.errors, errors), divide_or_zero(second.errors, errors)
    share = float(divide_or_zero(compute_norm(first.errors), compute_norm(errors))) ** 2
    return Spread(
        errors,
        _compress_rows(np.vstack([first.factor * own, second.factor * other])),
        min(first.dof, second.dof),
        first.bias - second.bias,
        np.hypot(first.column_tails * own**2, second.column_tails * other**2),
        float(np.hypot(first.length_tail * share, second.length_tail * (1 - share))),
    )


def build_calibrated_set(
    spread: Spread, center: Array, level: float, shape: str, columns: Columns
) -> ConfidenceSet:
    """Return a Student-type set, widened for heavy tails and for the bias."""
    if spread.dof < _MIN_DOF:
        raise ValueError("a calibrated set needs at least 4 rows, 4 blocks and 4 cells per column")
    region = ConfidenceSet(center, np.abs(spread.bias), None, shape, "calibrated", level, columns)
    if not spread.errors.any():
        return region
    if shape == "box":
        return replace(region, scales=_compute_box(spread, level))
    if shape == "ball":
        return replace(region, scales=np.full(len(center), _compute_ball(spread, level)))
    scales, axes = _compute_ellipsoid(spread, level)
    region = replace(region, scales=scales, axes=axes)
    return replace(region, scales=scales * (1 + region.gauge(spread.bias)))


def measure_bulk_asymmetry(terms: Array) -> Array:
    """Return how one-sided the bulk of each column is about its median, from 0 to 1."""
    terms = subsample_rows(terms, _BULK_TERMS)
    offsets = terms - compute_column_medians(terms)
    limits = np.sort(np.abs(offsets), axis=0)[int(len(offsets) * _BULK_QUANTILE)]
    return measure_asymmetry(divide_or_zero(np.clip(offsets, -limits, limits), limits))


def _compute_tail_weight(sum_of_squared_shares: Array, dof: float) -> Array:
    """Return the root of the excess kurtosis of a sum, from its terms' shares of its variance."""
    return np.sqrt(np.maximum(sum_of_squared_shares - 3 / (dof + 1), 0))


def _compress_rows(rows: Array) -> Array:
    """Return at most d rows with the same Gram matrix."""
    if len(rows) <= rows.shape[1]:
        return rows
    singular_values, axes = compute_principal_axes(rows)
    return singular_values[:, None] * axes * rows.any(axis=0)


def _compute_widening(spread: Spread, tail: Array | float, level: float) -> Array:
    """Return the factor for the skew that a tail may have, at one column's level.

    It is the first Edgeworth term. The normal approximation is itself good only to 1 / sqrt(dof).
    """
    z = max(scipy.special.ndtri((1 + level) / 2), 1.0)
    return np.asarray(1 + _UNSEEN_SKEW * tail * (2 * z**2 + 1) / (6 * z) + spread.dof**-0.5)


def _compute_box(spread: Spread, level: float) -> Array:
    column_level = level ** (1 / np.count_nonzero(spread.errors))
    quantile = -scipy.special.stdtrit(spread.dof, (1 - column_level) / 2)
    widening = _compute_widening(spread, spread.column_tails, column_level)
    return spread.errors * quantile * widening + np.abs(spread.bias)


def _compute_ball(spread: Spread, level: float) -> float:
    total = compute_norm(spread.errors)
    widening = float(_compute_widening(spread, spread.length_tail, level))
    radius = _compute_norm_quantile(spread, spread.errors / total, level) * widening
    # Only the noise along the bias adds to it; the rest is at right angles.
    direction = normalize_rows(spread.bias[None])[0]
    along = compute_norm(spread.factor @ (direction * spread.errors / total)) * widening
    along = min(along * float(scipy.special.stdtrit(spread.dof, (1 + level) / 2)), radius)
    across = np.sqrt(radius**2 - along**2)
    return float(np.hypot(compute_norm(spread.bias) + total * along, total * across))


def _compute_ellipsoid(spread: Spread, level: float) -> tuple[Array, Array | None]:
    is_varying, dof = spread.errors > 0, spread.dof
    count = np.count_nonzero(is_varying)
    tail = compute_norm(spread.column_tails) / np.sqrt(count)
    scales = spread.errors * _compute_widening(spread, tail, level ** (1 / count))
    # One more row like each column's rarest may be unseen, and may break any linear relation.
    unseen = np.hypot(spread.column_tails, 1 / np.sqrt(dof + 1))
    if dof < _DOFS_PER_COLUMN * count + 2:
        radius = _compute_norm_quantile(spread, is_varying * 1.0, level) * dof / (dof - 2)
        return scales * radius, None
    unseen[~spread.factor.any(axis=0)] = 1
    singular_values, axes = compute_principal_axes(
        np.vstack([spread.factor, np.diag(unseen)[is_varying]])
    )
    residual_dof = dof - count + 1  # As in Hotelling's test.
    radius = np.sqrt(count * dof / residual_dof * scipy.special.fdtri(count, residual_dof, level))
    return scales * radius, singular_values[:, None] * axes * is_varying


def _compute_norm_quantile(spread: Spread, scales: Array, level: float) -> float:
    """Return a quantile of the norm of a Gaussian vector with these scales on the correlations.

    A shifted chi-square distribution matches three moments of the squared norm, and an F quantile
    in place of the chi-square one allows for the covariance being estimated.
    """
    variances = np.maximum(np.linalg.eigvalsh(compute_smaller_gram(spread.factor * scales)), 0)
    variances = np.append(variances, scales[~spread.factor.any(axis=0)] ** 2)
    first, second, third = (float((variances**power).sum()) for power in (1, 2, 3))
    degrees, step = second**3 / third**2, third / second
    quantile = degrees * scipy.special.fdtri(degrees, degrees * spread.dof, level)
    return float(np.sqrt(first + step * (quantile - degrees)))
