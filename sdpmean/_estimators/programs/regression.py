"""Linear regression: the loop of all programs, with weighted least squares as its solve."""

from dataclasses import replace

import numpy as np

from sdpmean._data.conversion import MAX_MAGNITUDE, Table
from sdpmean._data.row_source import get_row_labels
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED, list_readings
from sdpmean._estimators.programs.reweighting import (
    find_central_rows,
    find_gross_outliers,
    find_row_weights,
    make_column_extractor,
    normalize,
    trim_rows,
)
from sdpmean._typing import Array, DataLike, RowMetadata, Seed
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.least_squares import compute_predictions, compute_residuals, solve_least_squares
from sdpmean._utils.linalg import TINY, compute_norm, compute_row_norms
from sdpmean._utils.validation import check_flag
from sdpmean.certificates.program import certify_least_squares
from sdpmean.results.programs import (
    DELTA,
    MAX_LEVERAGE,
    Regression,
    read_regression_data,
)

# The starts compete on this many rows, or on this many for each coefficient if that is more.
_START_ROWS, _START_ROWS_PER_COEFFICIENT = 1000, 10
# Random minimal subsets are drawn until none is clean with this probability, up to a limit.
_START_FAILURE_RATE, _MAX_RANDOM_STARTS = 1e-3, 100
# They hold at most this many cells in all. With more rows, the other starts are reliable.
_RANDOM_START_CELLS = 2**17
# In standard units, these keep the determinant of collinear or far rows above its rounding error.
_VOLUME_RIDGE, _MAX_POINT = 1e-6, 1e3
# Every start gets the first number of concentration steps, and the best gets the second.
_SCREENING_STEPS, _FINAL_STEPS = 2, 10


def fit_regression(
    X: DataLike,
    y: RowMetadata,
    *,
    contamination: float = 0.0,
    weights: RowMetadata = None,
    keys: RowMetadata = None,
    intercept: bool = True,
    rng: Seed = 0,
) -> Regression:
    """Estimate the least-squares coefficients, despite heavy tails and corrupted rows.

    The target is that of ordinary least squares, so skewed noise does not bias the intercept. The
    answer is weighted least squares, with the weights that `estimate` gives the rows' gradients.
    It does not depend on the units of X or y.

    Parameters
    ----------
    X : data
        The predictors: an array, a data frame, or any other input of `estimate` that fits in
        memory when dense. Columns may be collinear.
    y : array-like or str
        The response, or the name of its column in X. A pandas Series is matched to X's index.
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary, in X and in y. With
        `weights` it is a share of the total weight too.
    weights : array-like or str, optional
        A non-negative weight for each row's squared error, or the name of their column. Weights
        are relative, and do not count as repeated rows.
    keys : array-like or str, optional
        A label for each row, or the name of their column. Rows with one label may be correlated.
        Keys affect only the intervals.
    intercept : bool
        Whether to fit a constant, which is then the first coefficient.
    rng : int or numpy.random.Generator
        The source of subsamples and random starts.

    Returns
    -------
    Regression
        With the coefficients, one weight per row, intervals and a certificate.

    Raises
    ------
    ValueError, TypeError
        For bad input, naming the cause.

    Examples
    --------
    >>> import numpy as np, sdpmean as sm
    >>> X = np.random.default_rng(0).normal(size=(500, 2))
    >>> y = 1 + X @ [2, 3] + np.random.default_rng(1).normal(scale=0.1, size=500)
    >>> X[:20] = 50
    >>> sm.fit_regression(X, y, contamination=0.05).coefficients.round(1)
    array([1., 2., 3.])
    """
    options = FitOptions.validate(DELTA, contamination, "raise", rng)
    intercept = check_flag("intercept", intercept)
    source, rows, targets = read_regression_data(X, y, weights, keys)
    sample_weights = source.get_weights()
    count = options.count_corrupted(len(rows))

    last_weights = coefficients = basis = np.empty(0)

    def solve(row_weights: Array) -> tuple[Array, Array, Array]:
        nonlocal last_weights, coefficients, basis
        last_weights = row_weights
        coefficients, basis, _ = solve_least_squares(rows, targets, row_weights, intercept)
        residuals = compute_residuals(rows, targets, coefficients)
        design = compute_predictions(rows, basis)
        norms = compute_row_norms(design)
        design *= residuals[:, None]
        return _clip(_studentize(residuals, norms, row_weights)), _clip(design), norms**2

    with np.errstate(over="ignore", invalid="ignore"):
        if count:
            start = _find_start(rows, targets, sample_weights, intercept, options)
        else:
            start = ~find_gross_outliers(targets[:, None], sample_weights, options)
        row_weights, status = find_row_weights(
            solve, rows, sample_weights, start, options, is_least_squares=True
        )
        if not np.array_equal(row_weights, last_weights):
            coefficients, basis, _ = solve_least_squares(rows, targets, row_weights, intercept)
    if not np.isfinite(coefficients).all():
        raise ValueError("the coefficients overflow float64: rescale X or y")
    certificate = certify_least_squares(
        rows, targets, sample_weights, row_weights, coefficients, count, basis
    )
    positions = np.flatnonzero(is_used := source.find_used_rows())
    input_weights = np.zeros(len(is_used))
    input_weights[positions] = row_weights
    dropped = get_row_labels(source.read_index(), positions[status >= AMBIGUOUS_DROPPED])
    # The result keeps its own copy, for intervals on first use.
    table = Table(rows.copy(), source.columns, source.table.unit)
    samples = replace(source, table=table, batches=None, mask=None)
    return Regression(
        coefficients,
        input_weights,
        dropped,
        certificate,
        intercept,
        samples,
        targets,
        is_used,
        list_readings(status),
    )


def _clip(values: Array) -> Array:
    """Bring values of dropped rows that overflowed back into range."""
    if np.isfinite(values.sum()):
        return values
    return np.nan_to_num(values, nan=MAX_MAGNITUDE).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)


def _studentize(residuals: Array, norms: Array, weights: Array) -> Array:
    """Scale residuals to one variance, in the fit or not, given the whitened design's row norms."""
    fitted = np.sqrt(1 - np.minimum(weights * norms**2, MAX_LEVERAGE))
    predicted = np.hypot(1, norms * compute_norm(weights))
    return residuals / np.where(weights > 0, fitted, predicted)


def _find_start(
    X: Array, y: Array, sample_weights: Array, intercept: bool, options: FitOptions
) -> Array:
    """Return a mask of the rows of least trimmed squares, by concentration steps from many starts.

    The start that wins has the least determinant of the covariance of its rows of [X, y].
    """
    size = X.shape[1] + 1
    pilot = sample_indices(
        len(X), max(_START_ROWS, _START_ROWS_PER_COEFFICIENT * size), options.seed
    )
    rows, targets, pilot_weights = (
        X[pilot],
        y[pilot],
        sample_weights[pilot] / sample_weights[pilot].mean(),
    )
    points = make_column_extractor(rows)(rows).clip(-_MAX_POINT, _MAX_POINT)
    ridge = _VOLUME_RIDGE * np.eye(points.shape[1])

    def concentrate(is_kept: Array, step_count: int) -> tuple[float, Array]:
        for _ in range(step_count):
            weights = normalize(pilot_weights * is_kept)
            coefficients = solve_least_squares(rows, targets, weights, intercept)[0]
            deviations = _clip(np.abs(compute_residuals(rows, targets, coefficients)))
            was_kept, is_kept = is_kept, trim_rows(deviations, pilot_weights, options)
            if np.array_equal(is_kept, was_kept):
                break
        # Trimmed squares alone can prefer a fit through a cluster of leverage points.
        offsets = points[is_kept] - points[is_kept].mean(axis=0)
        volume = np.linalg.slogdet(offsets.T @ offsets / len(offsets) + ridge)[1] / 2
        noise = compute_norm(
            np.sqrt(normalize(pilot_weights * is_kept))[is_kept] * deviations[is_kept]
        )
        return volume + np.log(noise + TINY), is_kept

    starts = [
        np.ones(len(rows), bool),
        find_central_rows(rows, pilot_weights, options),
        find_central_rows(np.column_stack([rows, targets]), pilot_weights, options),
    ]
    clean_probability = (1 - options.contamination) ** size
    max_count = min(_MAX_RANDOM_STARTS, _RANDOM_START_CELLS // rows.size)
    if clean_probability * max_count > 1:
        random_count = np.log(_START_FAILURE_RATE) / np.log1p(-clean_probability)
        for seed in range(int(min(random_count + 1, max_count))):
            subset = sample_indices(len(rows), size, options.seed + 1 + seed)
            starts.append(np.isin(np.arange(len(rows)), subset))
    best = min((concentrate(start, _SCREENING_STEPS) for start in starts), key=lambda fit: fit[0])
    weights = normalize(pilot_weights * concentrate(best[1], _FINAL_STEPS)[1])
    coefficients = solve_least_squares(rows, targets, weights, intercept)[0]
    return trim_rows(_clip(np.abs(compute_residuals(X, y, coefficients))), sample_weights, options)
