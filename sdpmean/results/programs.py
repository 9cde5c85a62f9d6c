"""The results of `minimize_loss` and `fit_regression`, and the readers of their data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import narwhals as nw
import numpy as np

from sdpmean._data.block_means import sum_by_label
from sdpmean._data.conversion import (
    MAX_DENSIFIED_CELLS,
    has_moderate_values,
    is_sparse,
    read_array,
    read_table,
    require_finite,
    require_in_range,
    require_same_layout,
    to_complete_points,
    to_dense,
    wrap_frame,
)
from sdpmean._data.row_source import RowSource
from sdpmean._data.sources import attach_metadata, open_with_metadata
from sdpmean._typing import Array, Columns, DataLike, RowMetadata, TableLike
from sdpmean._utils.least_squares import (
    compute_predictions,
    compute_residuals,
    factor_design,
    solve_least_squares,
)
from sdpmean._utils.linalg import compute_row_norms, divide_or_zero, normalize_rows
from sdpmean._utils.validation import check_number
from sdpmean.certificates.loss_model import LossModel, Multipliers
from sdpmean.certificates.program import (
    ProgramCertificate,
    certify_least_squares,
    check_inputs,
)
from sdpmean.certificates.verification import Verification
from sdpmean.results.intervals import Intervals, compute_intervals
from sdpmean.results.margins import Margins, summarize_terms

if TYPE_CHECKING:
    import pandas as pd

# The default of `estimate`, which sets how many gross outliers may be dropped.
DELTA = 0.01
# A row with more leverage is fitted exactly, and its residual says nothing.
MAX_LEVERAGE = 1 - 1e-8
# With fewer degrees of freedom, one row or key holds over 95% of a coefficient's variance.
_MIN_DOF = 0.1
# A linear fit to the residuals' scale can reach 0, so it is kept above this share of their mean.
_MIN_SCALE_RATIO = 0.2


@dataclass(frozen=True, eq=False, repr=False)
class LossMinimum:
    """A solution of a convex program with a robust mean loss.

    Attributes
    ----------
    value : float
        The weighted mean loss plus the regulariser, at the solution.
    solution : ndarray
        The entries of all variables, as one vector; of a symmetric one, the upper triangle.
    weights : ndarray of shape (n,)
        Each row's weight in the mean loss, with sum 1.
    dropped : ndarray
        The index labels, or positions, of the rows that were dropped as outliers.
    certificate : ProgramCertificate
        Bounds the solution's excess loss on any n - o rows.
    multipliers : tuple
        For each constraint, the values of its dual variables.
    steps : ndarray
        For each entry of `solution`, the step of the certificate's difference quotients.
    model : object
        The loss, the regulariser, the constraints and their variables.
    """

    value: float
    solution: Array
    weights: Array
    dropped: Array
    certificate: ProgramCertificate
    multipliers: Multipliers
    steps: Array
    model: LossModel

    def restore_variables(self) -> None:
        """Give the variables this solution again, after another solve has changed them."""
        self.model.set_solution(self.solution)

    def verify(self, rows: TableLike) -> Verification:
        """Recompute the value and the certificate from the rows, with no solver.

        Parameters
        ----------
        rows : array-like
            As given to `minimize_loss`.

        Returns
        -------
        Verification
            Truthy only if every check holds, and the variables still hold the solution.
        """
        data, claim = read_loss_rows(rows)[0], self.certificate
        checks = check_inputs(claim, self.weights, len(data), data)
        checks += Verification.of("the steps are positive", (self.steps > 0).all())
        checks += Verification.of(
            "the variables hold the solution, as after restore_variables()",
            np.array_equal(self.model.get_solution(), self.solution),
        )
        if not checks:
            return checks
        recomputed, value, optimality = self.model.certify(
            data, self.weights, self.solution, self.multipliers, self.steps, claim.corrupted_count
        )
        checks += Verification.of("value", np.isclose(value, self.value, rtol=1e-9, atol=0))
        return checks + optimality + claim.check_claims(recomputed)

    def __repr__(self) -> str:
        counts = f"{len(self.weights):,} rows, {len(self.dropped):,} dropped"
        return f"Minimum loss {self.value:.6g} on {counts}\n{self.certificate}"


@dataclass(frozen=True, eq=False, repr=False)
class Regression:
    """A linear regression by weighted least squares, with robust weights.

    Attributes
    ----------
    coefficients : ndarray
        The intercept if there is one, and then one for each column of X. Among collinear columns
        they have the least norm, in units of each column's standard deviation.
    weights : ndarray of shape (n,)
        Each row's weight in the least squares, with sum 1.
    dropped : ndarray
        The index labels, or positions, of the rows that were dropped as outliers.
    certificate : ProgramCertificate
        Bounds the distance to least squares on any n - o of the rows with a sample weight.
    has_intercept : bool
        Whether the first coefficient is the intercept.
    """

    coefficients: Array
    weights: Array
    dropped: Array
    certificate: ProgramCertificate
    has_intercept: bool
    # A copy of the rows with a sample weight, their mask in X, and masks of the genuine ones.
    _samples: RowSource
    _targets: Array
    _is_used: Array
    _readings: list[Array]

    @property
    def columns(self) -> Columns:
        """The names of the columns of X."""
        return self._samples.columns

    def intervals(self, level: float = 0.95) -> Intervals:
        """Return a sandwich interval and a p-value for each coefficient.

        Parameters
        ----------
        level : float
            The coverage of each interval by itself, which is calibrated and not proven.

        Returns
        -------
        Intervals
            Unbounded for a coefficient that collinear columns leave undetermined.
        """
        level = check_number("level", level, 0, 1)
        names = self.columns or tuple(range(len(self.coefficients) - self.has_intercept))
        names = ("intercept", *names) if self.has_intercept else names
        return compute_intervals(self.coefficients, self._margins, level, names)

    def predict(self, X: TableLike) -> Array:
        """Return the fitted mean of y for each row.

        Parameters
        ----------
        X : array-like
            The predictors. If both it and the fit have column names, those are matched.

        Returns
        -------
        ndarray of shape (m,)
            NaN for a row with a missing cell.
        """
        frame = wrap_frame(X, "X")
        if self.columns and isinstance(frame, nw.DataFrame):
            if absent := [name for name in self.columns if name not in frame.columns]:
                raise ValueError(f"X has no column {absent[0]!r}")
            indices: dict[object, int] = {name: index for index, name in enumerate(frame.columns)}
            X = frame.select(nw.nth([indices[name] for name in self.columns])).to_native()
        table = read_table(X)
        require_same_layout(table, self._samples.table, "X")
        return compute_predictions(table.values, self.coefficients)

    def verify(self, X: DataLike, y: RowMetadata) -> Verification:
        """Recompute the certificate from the data, with no solve.

        Parameters
        ----------
        X : data
            The predictors, as given to `fit_regression`.
        y : array-like or str
            The response, as given there.

        Returns
        -------
        Verification
            Truthy only if every check holds.
        """
        claim, is_used, samples = self.certificate, self._is_used, self._samples
        named = samples.metadata_columns
        try:
            source, rows, targets = read_regression_data(
                X, y, named.get("weights", is_used), named.get("keys")
            )
            require_same_layout(source.table, samples.table, "X")
        except ValueError as error:
            return Verification.of("the rows are those of the fit", False, str(error))
        sample_weights = (source if "weights" in named else samples).get_weights()
        checks = check_inputs(claim, self.weights, len(is_used), rows, targets, sample_weights)
        if source.keys is not None and samples.keys is not None:
            has_same_keys = np.array_equal(source.keys, samples.keys)
            checks += Verification.of("the keys are those of the fit", has_same_keys)
        checks += Verification.of(
            "one finite coefficient per column",
            self.coefficients.shape == (rows.shape[1] + self.has_intercept,)
            and np.isfinite(self.coefficients).all(),
        )
        if not checks:
            return checks
        weights, count = self.weights[is_used], claim.corrupted_count
        basis = factor_design(rows, weights / weights.sum(), self.has_intercept)[0]
        recomputed = certify_least_squares(
            rows, targets, sample_weights, weights, self.coefficients, count, basis
        )
        return checks + claim.check_claims(recomputed)

    @cached_property
    def _margins(self) -> Margins:
        readings = [row for mask in self._readings for row in self._compute_sandwich(mask)]
        return Margins(*np.stack(readings, axis=1))

    def _compute_sandwich(self, is_genuine: Array) -> list[tuple[Array, Array, Array, Array]]:
        """Return the centres, errors, skews and dofs of least squares on the rows in a mask.

        A row's influence term is the change that deleting it would cause, as in the HC3 estimator.
        There are two readings of the skew: that of the terms, and that of the pooled residuals.
        """
        X, y = to_dense(self._samples.table.values)[is_genuine], self._targets[is_genuine]
        weights = self._samples.get_weights()[is_genuine]
        weights /= weights.sum()
        coefficients, basis, null_basis = solve_least_squares(X, y, weights, self.has_intercept)
        design = compute_predictions(X, basis)
        leverages = np.minimum(weights * compute_row_norms(design) ** 2, MAX_LEVERAGE)
        sensitivities = (design * weights[:, None]) @ basis.T
        residuals = compute_residuals(X, y, coefficients) / (1 - leverages)
        terms = sensitivities * residuals[:, None]

        # A slope rests on a few rows, which often lack the rare residuals of a skewed tail. All
        # rows together show that skew, once a linear fit has put their residuals on one scale.
        deviations = np.abs(residuals - np.median(residuals))
        scales = design @ (weights * deviations @ design)
        scales = np.maximum(scales, _MIN_SCALE_RATIO * (weights @ deviations))
        standardized = divide_or_zero(residuals, scales)[:, None]
        noise_skew = np.sqrt(len(X)) * summarize_terms(standardized - standardized.mean())[1]
        pooled_skews = noise_skew * summarize_terms(sensitivities * scales[:, None])[1]

        # Each row's share of a coefficient's variance, if the noise were homoskedastic.
        shares = normalize_rows(sensitivities.T).T ** 2
        if self._samples.keys is not None:
            distinct, keys = np.unique(self._samples.keys[is_genuine], return_inverse=True)
            terms = sum_by_label(terms, keys, np.ones(len(keys)), len(distinct))
            shares = sum_by_label(shares, keys, np.ones(len(keys)), len(distinct))
        errors, skews = summarize_terms(terms - terms.mean(axis=0))
        errors *= np.sqrt(divide_or_zero(len(terms), len(terms) - 1))
        # Satterthwaite's degrees of freedom: a coefficient that rests on few rows or keys has few.
        dofs = np.minimum(divide_or_zero(1, (shares**2).sum(axis=0)) - 1, len(X) - basis.shape[1])
        dofs[null_basis.any(axis=1) | (dofs < _MIN_DOF)] = 0
        return [(coefficients, errors, skew, dofs) for skew in (skews, pooled_skews)]

    def __repr__(self) -> str:
        counts = f"{len(self.weights):,} rows, {len(self.dropped):,} dropped"
        return f"Regression on {counts}\n{self.intervals()}"


def read_loss_rows(rows: object) -> tuple[Array, pd.Index | None]:
    """Return read-only, finite float64 rows with one or two dimensions, and their index."""
    table = read_array(rows, "rows")
    values = np.array(to_complete_points(read_table(table, "rows"), "rows"), order="C")
    require_in_range(values, "rows")
    values.flags.writeable = False
    return values.reshape(table.values.shape), table.index


def read_regression_data(
    X: object, y: object, weights: object, keys: object
) -> tuple[RowSource, Array, Array]:
    """Return the source, and the dense predictors and the responses of its rows with weight."""
    if y is None or isinstance(X, Iterator):
        cause = "y is None" if y is None else "X is an iterator, which cannot be matched to y"
        raise TypeError(f"{cause}: pass a table, and a response for each of its rows")
    given = {"y": y, "weights": weights, "keys": keys}
    given = {name: value for name, value in given.items() if value is not None}
    source, metadata = open_with_metadata(X, given, omit=False)
    row_count, table = source.row_count, read_table(metadata["y"], "y")
    if not row_count:
        raise source.make_empty_error()
    if table.values.shape != (row_count, 1):
        raise ValueError(
            f"y must have one value for each of the {row_count} rows of X: got shape "
            f"{np.shape(metadata['y'])}"
        )
    is_dense = source.is_in_memory and not is_sparse(source.table.values)
    if not is_dense and row_count * source.column_count > MAX_DENSIFIED_CELLS:
        raise ValueError(
            f"X would be made dense, beyond the limit of {MAX_DENSIFIED_CELLS:,} cells"
        )
    source = attach_metadata(source, metadata.get("weights"), metadata.get("keys"))
    is_used = source.find_used_rows()
    rows, targets = source.take(np.arange(source.row_count)), to_dense(table.values)[is_used]
    hint = "" if is_used.all() else ", counting the rows with positive weight"
    for name, values, columns in ("X", rows, source.columns), ("y", targets, table.columns):
        if not has_moderate_values(values):
            require_finite(values, name, columns, hint=hint)
            require_in_range(values, name)
    return source, rows, targets[:, 0]
