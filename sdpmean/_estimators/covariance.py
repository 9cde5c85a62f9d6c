"""The covariance: a second moment of clipped rows, with the variance that clipping removed.

Every step works in standard units. Only the final second moment has d x d entries, so with d > n
all factorizations are in the span of the rows.
"""

import numpy as np
import scipy

from sdpmean._data.planning import open_input
from sdpmean._data.row_source import Chunk, RowSource, add_elementwise
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.adaptive.mean import fit_adaptive_mean
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED
from sdpmean._typing import Array, CellsPolicy, DataLike, RowMetadata, Seed
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.linalg import (
    compute_clip_factors,
    compute_principal_axes,
    compute_psd_factor,
    compute_row_norms,
    compute_second_moment,
    divide_or_zero,
    find_kth_largest,
    normalize_rows,
)
from sdpmean._utils.robust import Standardizer, clip_row_norms
from sdpmean._utils.validation import check_choice, check_number, compute_confidence_count
from sdpmean.results.covariance import Covariance
from sdpmean.results.formatting import get_column_name
from sdpmean.results.spread import measure_bulk_asymmetry
from sdpmean.solvers import SolverChoice, resolve_solver

# At this width the result takes 200 MB.
MAX_COLUMNS = 5000
# A pilot sample of 4 MB measures the distances well enough to rank the rows.
_PILOT_CELLS, _PILOT_ROW_RANGE = 2**19, (128, 8192)
# The share of Gaussian rows that are clipped, so light tails keep their sample covariance.
_GAUSSIAN_CLIP_RATE = 1e-2
# The most rows that are clipped for each column, so the bias vanishes as n / d grows.
_CLIPPED_ROWS_PER_COLUMN = 20
# No row counts as farther than this multiple of the ln(1/delta)-th largest distance. A tail that
# grows faster, from this many times that rank, is extrapolated over two such spans.
_MIN_TAIL_RATIO, _TAIL_SPAN = 2.5, 5
# Each variance stays within these multiples of its barely clipped value.
_VARIANCE_RANGE = 0.8, 1.1
# A variance is restored by the share 1 - (this / z)^4, where z is its deficit in standard errors.
# One row alone gives z = 1, and the days of a crash give 2 or more.
_RESTORATION_THRESHOLD = 1.35
# A column gets back none of its farthest rows up to the first asymmetry of its bulk, which a
# symmetric sample can show, and all of them from the second.
_ASYMMETRY_RANGE = 0.2, 0.4
# Automatic shrinkage fades out at this many rows per column, where noise is about 10% in norm.
_SHRINKAGE_ROWS_PER_COLUMN = 100
# From the pilot's principal axis, these suffice where a common factor exists.
_POWER_ITERATIONS = 4
# A variance below this share of a subtracted square has lost most of its digits.
_MIN_RESOLVED_SHARE = 1e-9


def covariance(
    X: DataLike,
    *,
    contamination: float = 0.0,
    weights: RowMetadata = None,
    shrinkage: float | str = "auto",
    delta: float = 0.01,
    solver: SolverChoice = "auto",
    nan_policy: CellsPolicy = "raise",
    rng: Seed = 0,
) -> Covariance:
    """Estimate the covariance of heavy-tailed or contaminated rows.

    The rows that `estimate` keeps are clipped by their Mahalanobis distance. The variance that
    this removes is restored: overall, and then along the principal axis and in each column as far
    as several rows show it. A skewed column keeps even its farthest rows. The answer does not
    depend on the columns' units, and with many light-tailed rows it is about the sample covariance.

    Parameters
    ----------
    X : data
        Rows of at most 5000 columns, in any form that `estimate` takes and that can be read again.
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary.
    weights : array-like or str, optional
        A non-negative relative weight for each row, or the name of the column that holds them.
    shrinkage : "auto" or float
        How far, from 0 to 1, the correlations move toward those of one common factor. Variances
        do not change. "auto" estimates the best value, and is 0 from 100 rows per column.
    delta : float
        Sets how many gross outliers are dropped or clipped: a few times ln(1/delta).
    solver : str or Solver
        The back end for the programs of the location: "auto", "native", a CVXPY solver's name,
        or a solver object.
    nan_policy : {"raise", "omit", "cells"}
        "omit" equals deleting the rows with NaN or infinity first. "cells" uses every cell that
        exists, and holds the rows in memory; incomplete columns are regressed on complete ones.
    rng : int or numpy.random.Generator
        The source of the pilot samples.

    Returns
    -------
    Covariance
        With a positive semidefinite `matrix`. `numpy.asarray` and `cvxpy.quad_form` take it as is.

    Raises
    ------
    ValueError, TypeError
        For bad input, naming the cause.

    Examples
    --------
    >>> import numpy as np, sdpmean as sm
    >>> X = np.random.default_rng(0).normal(size=(5000, 2)) * [1, 3]
    >>> X[:250] = 100
    >>> sm.covariance(X, contamination=0.1).matrix.diagonal().round()
    array([1., 9.])
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng, cells=True)
    intensity, dispatcher = _check_shrinkage(shrinkage), resolve_solver(solver)
    source = _open_rows(X, weights, options)
    corrupted_count = options.count_corrupted(source.row_count)
    with source.limit_blas_threads():
        mean = fit_adaptive_mean(source, options, dispatcher, corrupted_count, source.weights)
    shares = source.get_weights() * (mean.status < AMBIGUOUS_DROPPED)
    shares /= shares.sum()
    with source.limit_blas_threads(4 * source.column_count):
        matrix, intensity = _fit_matrix(source, mean.location, shares, intensity, options)
    if not np.isfinite(matrix).all():
        raise ValueError("the covariance of X overflows float64: rescale X")
    return Covariance(
        matrix, mean.location, source.columns, source.row_count, mean.report.dropped, intensity
    )


def _check_shrinkage(shrinkage: float | str) -> float | None:
    if isinstance(shrinkage, str):
        check_choice("shrinkage", shrinkage, "auto")
        return None
    if not 0 <= (intensity := check_number("shrinkage", shrinkage, -np.inf, np.inf)) <= 1:
        raise ValueError(f"shrinkage must be 'auto' or lie in [0, 1]: got {shrinkage}")
    return intensity


def _open_rows(X: DataLike, weights: RowMetadata, options: FitOptions) -> RowSource:
    source = open_input(X, options, weights=weights, multipass_reason="covariance")
    if not isinstance(source, RowSource):
        raise TypeError("covariance needs the rows themselves, not a BlockMeans")
    if (count := source.column_count) > MAX_COLUMNS:
        raise ValueError(f"covariance is limited to {MAX_COLUMNS} columns, and X has {count}")
    if source.has_missing:
        source = source.copy_to_memory()
        if (counts := np.isfinite(source.table.values).sum(axis=0)).min() < 2:
            name = get_column_name(source.columns, int(counts.argmin()))
            raise ValueError(f"covariance needs at least 2 cells in each column: {name} has 1")
    else:
        source.require_finite()
    if source.row_count < 2:
        raise ValueError("covariance needs at least 2 rows, but X has 1")
    return source


def _fit_matrix(
    source: RowSource, location: Array, shares: Array, intensity: float | None, options: FitOptions
) -> tuple[Array, float]:
    """Return the covariance under row weights that sum to 1, and the shrinkage intensity."""
    d, kept_rows = source.column_count, np.flatnonzero(shares)
    pilot_size = int(np.clip(_PILOT_CELLS // d, *_PILOT_ROW_RANGE))
    pilot = source.take(kept_rows[sample_indices(len(kept_rows), pilot_size, options.seed)])
    standardizer = Standardizer.fit(pilot, has_missing=source.has_missing)
    distances, axis, dof = _measure_distances(source, standardizer, pilot)
    plain, robust = _compute_row_factors(distances, shares, dof, options.delta)
    # A column that is constant in the pilot has no effect on the distances, so any unit will do.
    inverse_scales = np.where(standardizer.inverse_scales > 0, standardizer.inverse_scales, 1.0)
    centering = Standardizer(location, inverse_scales, source.has_missing)

    def summarize(chunk: Chunk) -> tuple[Array, Array]:
        points, rows = centering.transform(chunk.values)[0], chunk.rows
        weights, plain_weights = shares[rows] * robust[rows], shares[rows] * plain[rows]
        scores, both = np.column_stack([points @ axis, points]), np.stack([weights, plain_weights])
        squares = np.square(scores)
        deficits = squares * (plain_weights - weights)[:, None]
        sums = np.vstack([both @ scores, both @ squares, np.einsum("ij,ij->j", deficits, deficits)])
        return compute_second_moment(points, weights), sums

    matrix, sums = source.reduce(summarize, add_elementwise, min_rows=4 * d, dense=True)
    # The first column is for the axis, where a crash removes the most.
    clipped_sums, plain_sums, clipped_squares, targets, noise = sums
    row_count = 1 / (shares @ shares)
    if source.has_missing:
        values = source.take(np.arange(source.row_count))
        points = centering.transform(values)[0] * np.sqrt(robust)[:, None]
        matrix, row_count = _compute_incomplete_moment(points, np.isfinite(values), shares)
        corrections = divide_or_zero(
            np.append(axis @ matrix @ axis, matrix.diagonal()), clipped_squares
        )
    else:
        offset = clipped_sums[1:] / np.sqrt(shares @ robust)
        matrix -= np.outer(offset, offset)
        # Where that cancels nearly all of a variance, the column's correlations are only rounding.
        is_resolved = matrix.diagonal() > _MIN_RESOLVED_SHARE * offset**2
        corrections = divide_or_zero(row_count, row_count - 1)
        matrix *= np.outer(is_resolved, is_resolved * corrections)
        variances = targets - plain_sums**2 / (shares @ plain)
        targets = variances * (variances > _MIN_RESOLVED_SHARE * targets)
    deviations = _restore_variances(
        matrix, axis, targets * corrections, np.sqrt(noise) * corrections
    )
    if len(far_rows := np.flatnonzero(shares * (1 - plain))):
        # The tail of a skewed column is its variance, however few rows show it.
        asymmetry = measure_bulk_asymmetry(standardizer.transform(pilot)[0])
        excess = centering.transform(source.take(far_rows))[0]
        excess *= np.interp(asymmetry, _ASYMMETRY_RANGE, [0, 1])
        excess *= np.sqrt(shares * (1 - plain))[far_rows, None]
        deviations = _add_rows(matrix, deviations, excess)
    intensity = _shrink_correlations(matrix, axis, row_count, intensity)
    with np.errstate(over="ignore", invalid="ignore"):
        deviations /= inverse_scales
        matrix *= np.outer(deviations, deviations)
    return matrix, intensity


def _measure_distances(
    source: RowSource, standardizer: Standardizer, pilot: Array
) -> tuple[Array, Array, float]:
    """Return each row's regularized Mahalanobis distance, the principal axis, and the dofs."""
    points = clip_row_norms(standardizer.transform(pilot)[0])
    singular_values, axes = compute_principal_axes(points)
    if not len(axes):
        return np.zeros(source.row_count), np.zeros(source.column_count), 1.0
    variances = singular_values**2 / len(points)
    # The ridge dominates where the pilot is too short to whiten. An event in a mostly constant
    # column is measured by its size, and not by its rarity.
    ridge = variances.sum() * source.column_count / len(points) ** 2
    is_tied = 2 * np.count_nonzero(points, axis=0) < len(points)
    regularized = variances + ridge + axes**2 @ is_tied

    def measure_chunk(chunk: Chunk) -> Array:
        points, norms = standardizer.transform(chunk.values)
        squares = np.square(points @ axes.T)
        remainders = np.maximum(norms**2 - squares.sum(axis=1), 0)
        return np.sqrt(squares @ (1 / regularized) + remainders / (ridge + is_tied.mean()))

    whitened = variances / regularized
    whitened /= whitened.max()
    return source.collect(measure_chunk), axes[0], whitened.sum() ** 2 / (whitened @ whitened)


def _compute_row_factors(
    distances: Array, shares: Array, dof: float, delta: float
) -> tuple[Array, Array]:
    """Return two factors on each row's square: barely clipped, and clipped with the same trace."""
    varying = distances[(shares > 0) & (distances > 0)]
    if not len(varying):
        return np.ones(len(shares)), np.ones(len(shares))
    quantiles = scipy.special.chdtri(dof, [_GAUSSIAN_CLIP_RATE, 0.5])
    gaussian_radius = np.median(varying) * np.sqrt(quantiles[0] / quantiles[1])
    tail_count = compute_confidence_count(delta)
    radius, tail_radius, inner_radius = (
        max(find_kth_largest(varying, min(count, len(varying) // 2)), gaussian_radius)
        for count in (int(_CLIPPED_ROWS_PER_COLUMN * dof), tail_count, _TAIL_SPAN * tail_count)
    )
    widest_radius = tail_radius * max(_MIN_TAIL_RATIO, (tail_radius / inner_radius) ** 2)
    plain, clipped = compute_clip_factors(distances, np.array([[widest_radius], [radius]])) ** 2
    terms = shares * distances**2
    return plain, clipped * (plain @ terms) / (clipped @ terms)


def _compute_incomplete_moment(
    points: Array, is_present: Array, shares: Array
) -> tuple[Array, float]:
    """Return the covariance of points with missing cells, and a typical count of a column's cells.

    Each incomplete column is regressed on the complete ones, which extends it to their history.
    The residuals' correlations come from the rows that each pair shares.
    """
    cell_weights = divide_or_zero(shares[:, None] * is_present, shares @ is_present)
    inverse_counts = np.square(cell_weights).sum(axis=0)
    points = (points - (cell_weights * points).sum(axis=0)) * is_present
    is_complete = is_present[shares > 0].all(axis=0)
    columns, variances = np.flatnonzero(~is_complete), (cell_weights * points**2).sum(axis=0)
    predictors = divide_or_zero(points, np.sqrt(variances))[:, is_complete]
    fitted, residuals = points * is_complete, points[:, columns]
    for index, column in enumerate(columns if predictors.any() else ()):
        weights, response = cell_weights[:, column], points[:, column]
        centered = (predictors - weights @ predictors) * is_present[:, [column]]
        singular_values, axes = compute_principal_axes(centered * np.sqrt(weights)[:, None])
        ridge = predictors.shape[1] * inverse_counts[column]
        slopes = axes @ ((weights * response) @ centered) / (singular_values**2 + ridge) @ axes
        fitted[:, column], explained = predictors @ slopes, centered @ slopes
        residuals[:, index] -= explained
        variances[column] = max(variances[column] - weights @ explained**2, 0)
    matrix = compute_second_moment(fitted, shares)
    if len(columns):
        norms = np.sqrt(np.square(residuals).T * shares @ is_present[:, columns])
        correlations = divide_or_zero(compute_second_moment(residuals, shares), norms * norms.T)
        factor = normalize_rows(compute_psd_factor(correlations))
        factor *= np.sqrt(variances[columns, None])
        matrix[np.ix_(columns, columns)] += factor @ factor.T
    corrections = np.sqrt(divide_or_zero(1, np.maximum(1 - inverse_counts, 0)))
    return matrix * np.outer(corrections, corrections), 1 / inverse_counts.mean()


def _restore_variances(matrix: Array, axis: Array, targets: Array, errors: Array) -> Array:
    """Turn a clipped covariance into corrected correlations, in place, and return the deviations.

    `targets` are the barely clipped variances along the axis and of each column, and `errors` are
    the standard errors of what clipping took from those.
    """

    def move_toward_target(current: Array, part: int | slice) -> Array:
        deficits = targets[part] - current
        ratios = divide_or_zero(_RESTORATION_THRESHOLD * errors[part], np.abs(deficits))
        return targets[part] - deficits * np.minimum(ratios, 1) ** 4

    image = matrix @ axis
    if (gain := move_toward_target(axis @ image, 0) - axis @ image) > 0:
        loadings = divide_or_zero(image, axis @ image) * np.sqrt(gain)
        matrix += np.outer(loadings, loadings)
    variances = move_toward_target(matrix.diagonal(), slice(1, None))
    variances = np.clip(variances, *np.outer(_VARIANCE_RANGE, targets[1:]))
    inverse_deviations = divide_or_zero(1, np.sqrt(matrix.diagonal()))
    matrix *= np.outer(inverse_deviations, inverse_deviations)
    np.fill_diagonal(matrix, variances > 0)
    return np.sqrt(variances)


def _add_rows(correlation: Array, deviations: Array, rows: Array) -> Array:
    """Add the rows' outer products to a covariance, in place, and return its new deviations."""
    totals = np.hypot(deviations, compute_row_norms(rows.T))
    ratios, rows = divide_or_zero(deviations, totals), divide_or_zero(rows, totals)
    correlation *= np.outer(ratios, ratios)
    correlation += rows.T @ rows
    return totals


def _shrink_correlations(
    matrix: Array, axis: Array, row_count: float, intensity: float | None
) -> float:
    """Move correlations toward a one-factor model, in place, and return the intensity.

    The model has the same variance along the principal axis. The automatic intensity is the
    share of noise in the correlations that it leaves unexplained, as in Ledoit and Wolf's rule.
    """
    diagonal = matrix.diagonal().copy()
    count = np.count_nonzero(diagonal)
    fade = 1 - divide_or_zero(row_count, _SHRINKAGE_ROWS_PER_COLUMN * count)
    if count < 2 or intensity == 0 or (intensity is None and fade <= 0):
        return intensity or 0.0
    for _ in range(_POWER_ITERATIONS):
        axis = normalize_rows(matrix @ axis)
    image = matrix @ axis
    eigenvalue = axis @ image
    gain = divide_or_zero(eigenvalue - 1, eigenvalue**2 - axis**2 @ image**2)
    loadings = image * np.sqrt(np.clip(gain, 0, divide_or_zero(1, eigenvalue)))
    residuals = matrix - np.outer(loadings, loadings)
    np.fill_diagonal(residuals, 0)
    if intensity is None:
        precisions = divide_or_zero(diagonal, np.maximum(1 - loadings**2, 1 / row_count))
        energy = np.einsum("ij,ij,j->i", residuals, residuals, precisions) @ precisions
        noise = count * (count - 1) / max(row_count - 1, 1)
        intensity = float(fade * noise / max(energy, noise))
    residuals *= intensity
    matrix -= residuals
    return intensity
