"""Weighted least squares that does not depend on the columns' units, offsets or rank."""

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import (
    EPS,
    TINY,
    apply_to_columns,
    compute_clip_factors,
    compute_row_norms,
    make_cache_slices,
    make_slices,
    round_row_count,
)

# Below this ratio of its eigenvalues the Gram matrix loses digits, and QR is worth its cost.
_MIN_GRAM_EIGENVALUE_RATIO = 1e-4
# Outside this range a column's squares have begun to underflow or overflow.
_SAFE_SCALES = 1e-140, 1e140
# Columns are collinear below this ratio of singular values, which rounding alone can leave.
_RANK_TOLERANCE = 1e-10
# Smaller entries of a unit null vector are rounding error.
_NULL_TOLERANCE = 1e-8
# A prediction is uncertain by this share of its terms' magnitudes.
_RESIDUAL_TOLERANCE = 64 * EPS
# Each step divides an outlier's effect by about the number of rows.
_REWEIGHTING_STEPS = 8


def factor_design(X: Array, weights: Array, intercept: bool) -> tuple[Array, Array]:
    """Return a basis of the coefficients that the rows with weight determine, and one of the rest.

    The first whitens the design: its predictions have the identity as their second moment under
    `weights`, which sum to 1. With an `intercept`, that is the first coefficient.
    """
    center = weights @ X if intercept else np.zeros(X.shape[1])
    roots = np.sqrt(weights)[:, None]
    gram = np.zeros((X.shape[1],) * 2)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in make_slices(len(X), round_row_count(make_cache_slices(X)[0].stop)):
            part = apply_to_columns(np.subtract, X[rows], center, np.empty(X[rows].shape))
            part *= roots[rows]
            gram += part.T @ part

    scales = np.sqrt(gram.diagonal())
    floors = np.maximum(_RANK_TOLERANCE * np.abs(center), _SAFE_SCALES[0])
    is_accurate = ((scales > floors) & (scales < _SAFE_SCALES[1])).all()
    is_accurate &= np.count_nonzero(weights) >= X.shape[1]
    if is_accurate:
        squares, vectors = np.linalg.eigh(gram / np.outer(scales, scales))
        is_accurate = squares[0] > _MIN_GRAM_EIGENVALUE_RATIO * squares[-1]
    if is_accurate:
        singular_values, axes = np.sqrt(squares), vectors.T
    else:
        used_rows = X[weights > 0]
        if intercept:  # A second pass makes the offsets of a constant column exactly 0.
            center += weights[weights > 0] @ (used_rows - center)
        offsets = (used_rows - center) * roots[weights > 0]
        scales = compute_row_norms(offsets.T)
        scales[scales == 0] = 1
        _, singular_values, axes = np.linalg.svd(np.linalg.qr(offsets / scales, mode="r"))
        singular_values = singular_values[singular_values > _RANK_TOLERANCE * singular_values[0]]

    rank = len(singular_values)
    basis = axes[:rank].T / singular_values / scales[:, None]
    null_axes = np.where(np.abs(axes[rank:]) > _NULL_TOLERANCE, axes[rank:], 0)
    null_basis = null_axes.T / scales[:, None]
    if not intercept:
        return basis, null_basis
    null_intercepts = -center @ null_basis
    magnitudes = np.abs(center) @ np.abs(null_basis)
    null_intercepts[np.abs(null_intercepts) <= _NULL_TOLERANCE * magnitudes] = 0
    basis = np.block([[1, -center @ basis], [np.zeros((len(basis), 1)), basis]])
    return basis, np.vstack([null_intercepts, null_basis])


def solve_least_squares(
    X: Array, y: Array, weights: Array, intercept: bool
) -> tuple[Array, Array, Array]:
    """Return the coefficients that minimise the weighted squares, and the bases of `factor_design`.

    Coefficients that the rows with weight leave free are fitted to the other rows, by least
    absolute deviations. A category whose rows all have weight 0 thus keeps its own coefficient.
    """
    basis, null_basis = factor_design(X, weights, intercept)
    is_unused = weights == 0
    coefficients, residuals = np.zeros(len(basis)), y
    if intercept:
        coefficients[0] = weights @ y
        residuals = y - coefficients[0]
    for _ in range(2):  # The second pass is iterative refinement.
        weighted_residuals = np.where(is_unused, 0, weights * residuals)
        # Residuals of size 1 keep their products with X in range.
        scale = np.abs(weighted_residuals).max(initial=TINY)
        weighted_residuals /= scale
        moments = (
            np.append(weighted_residuals.sum(), weighted_residuals @ X)
            if intercept
            else weighted_residuals @ X
        )
        coefficients += basis @ (moments @ basis * scale)
        residuals = y - compute_predictions(X, coefficients)

    if null_basis.size and is_unused.any():
        free = compute_predictions(X[is_unused], null_basis)
        magnitudes = compute_predictions(np.abs(X[is_unused]), np.abs(null_basis))
        free[np.abs(free) <= _NULL_TOLERANCE * magnitudes] = 0
        is_finite = np.isfinite(residuals[is_unused]) & np.isfinite(free).all(axis=1)
        if (is_free := free.any(axis=1) & is_finite).any():
            targets = residuals[is_unused][is_free]
            coefficients += null_basis @ _minimize_absolute_deviations(free[is_free], targets)
    return coefficients, basis, null_basis


def compute_predictions(X: Array, coefficients: Array) -> Array:
    """Return ``X @ coefficients``, plus the intercept if they have one more row than X columns."""
    if len(coefficients) == X.shape[1]:
        return X @ coefficients
    predictions = X @ coefficients[1:]
    predictions += coefficients[0]
    return predictions


def compute_residuals(X: Array, y: Array, coefficients: Array) -> Array:
    """Return y less the predictions, with 0 for a difference that is only rounding error."""
    residuals = y - compute_predictions(X, coefficients)
    # The coefficients' own error follows the typical row, even where a row's terms are small.
    typical = np.median(compute_predictions(np.abs(X[:: len(X) // 256 + 1]), np.abs(coefficients)))
    magnitudes = np.abs(y) + typical
    residuals[np.abs(residuals) < _RESIDUAL_TOLERANCE * magnitudes] = 0
    return residuals


def _minimize_absolute_deviations(design: Array, targets: Array) -> Array:
    """Approximate the minimiser of ``sum(abs(design @ x - targets))`` by reweighted squares."""
    roots = np.ones(len(targets))
    scales, unit = np.abs(design).max(axis=0, initial=TINY), np.abs(targets).max(initial=TINY)
    design, targets = design / scales, targets / unit
    for _ in range(_REWEIGHTING_STEPS):
        solution = np.linalg.lstsq(design * roots[:, None], targets * roots)[0]
        deviations = np.abs(targets - design @ solution)
        roots = np.sqrt(compute_clip_factors(deviations, np.median(deviations) + TINY))
    return solution * unit / scales
