"""scikit-learn estimators of location, covariance and regression. Needs the `sklearn` extra."""

import inspect
from collections.abc import Callable
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.covariance import EmpiricalCovariance
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from sdpmean._estimators.adaptive.estimate import estimate
from sdpmean._estimators.covariance import covariance
from sdpmean._estimators.median import geometric_median_of_means
from sdpmean._estimators.programs.regression import fit_regression
from sdpmean._estimators.sdp import sdp_mean, spectral_mean
from sdpmean._estimators.slabs import directional_mean, tournament_mean, trimmed_mean
from sdpmean._typing import Array, CellsPolicy, Seed, TableLike
from sdpmean._utils.linalg import divide_or_zero
from sdpmean._utils.validation import check_choice, check_flag
from sdpmean.results.estimate import Estimate
from sdpmean.solvers import SolverChoice

__all__ = ["RobustCovariance", "RobustMean", "RobustRegressor"]

_METHODS: dict[str, Callable[..., Estimate]] = {
    method.__name__: method
    for method in (
        estimate,
        sdp_mean,
        spectral_mean,
        geometric_median_of_means,
        tournament_mean,
        trimmed_mean,
        directional_mean,
    )
}
# An eigenvalue of the correlations under this share of the largest is rounding error.
_RANK_TOLERANCE = 1e-12


class RobustMean(BaseEstimator):  # type: ignore[misc]
    """Estimate the mean of the rows, with a certificate.

    Parameters
    ----------
    method : str
        The name of one of the library's estimators of the mean.
    delta : float
        The failure probability of the proven error bound.
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary.
    serial : bool
        Whether the rows are consecutive in time, so that intervals and calibrated sets have to
        allow for autocorrelation. Only the method "estimate" supports this.
    solver : str or Solver
        "auto", "native", the name of an installed CVXPY solver, or a solver object.
    nan_policy : {"raise", "omit", "cells"}
        Whether to refuse missing cells, to delete their rows, or to use the cells that exist.
    random_state : int, numpy.random.Generator or None
        The source of the random blocks.

    Attributes
    ----------
    location_ : ndarray of shape (n_features,)
        The estimate.
    estimate_ : sdpmean.Estimate
        The whole result, with its certificate and confidence sets.
    """

    def __init__(
        self,
        method: str = "estimate",
        *,
        delta: float = 0.01,
        contamination: float = 0.0,
        serial: bool = False,
        solver: SolverChoice = "auto",
        nan_policy: CellsPolicy = "raise",
        random_state: Seed = 0,
    ) -> None:
        self.method = method
        self.delta = delta
        self.contamination = contamination
        self.serial = serial
        self.solver = solver
        self.nan_policy = nan_policy
        self.random_state = random_state

    def fit(self, X: TableLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate the mean.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            Relative weights, which do not count as repeated rows.

        Returns
        -------
        RobustMean
            This estimator.
        """
        self._fit_rows(_validate_rows(self, X), sample_weight)
        return self

    def _fit_rows(self, X: TableLike, sample_weight: ArrayLike | None) -> None:
        method = _METHODS[check_choice("method", self.method, *_METHODS)]
        options: dict[str, object] = {}
        if sample_weight is not None:
            options["weights"] = sample_weight
        if check_flag("serial", self.serial):
            options["serial"] = True
        for name in options.keys() - inspect.signature(method).parameters.keys():
            parameter = "sample_weight" if name == "weights" else name
            raise ValueError(f"method={self.method!r} takes no {parameter}: use 'estimate'")
        self.estimate_ = method(
            X,
            delta=self.delta,
            contamination=self.contamination,
            solver=self.solver,
            nan_policy=self.nan_policy,
            rng=self.random_state,
            **options,
        )
        self.location_ = self.estimate_.location.copy()

    def __sklearn_tags__(self) -> Tags:
        return _add_input_tags(super().__sklearn_tags__(), self.nan_policy)


class RobustCovariance(EmpiricalCovariance):  # type: ignore[misc]
    """`sdpmean.covariance`, with the methods of scikit-learn's covariance estimators.

    Parameters
    ----------
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary.
    shrinkage : "auto" or float
        How far, from 0 to 1, the correlations move toward those of one common factor.
    delta : float
        Sets how many gross outliers are dropped or clipped: a few times ln(1/delta).
    solver : str or Solver
        The back end for the programs of the location.
    nan_policy : {"raise", "omit", "cells"}
        Whether to refuse missing cells, to delete their rows, or to use the cells that exist.
    random_state : int, numpy.random.Generator or None
        The source of the pilot samples.

    Attributes
    ----------
    covariance_, precision_ : ndarray of shape (n_features, n_features)
        The estimate, and its inverse or, if it is singular, a generalized inverse.
    location_ : ndarray of shape (n_features,)
        The estimate of the mean.
    shrinkage_ : float
        The shrinkage that was applied.
    """

    store_precision, assume_centered = True, False

    def __init__(
        self,
        *,
        contamination: float = 0.0,
        shrinkage: float | str = "auto",
        delta: float = 0.01,
        solver: SolverChoice = "auto",
        nan_policy: CellsPolicy = "raise",
        random_state: Seed = 0,
    ) -> None:
        self.contamination = contamination
        self.shrinkage = shrinkage
        self.delta = delta
        self.solver = solver
        self.nan_policy = nan_policy
        self.random_state = random_state

    def fit(self, X: TableLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate the covariance.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            Relative weights, which do not count as repeated rows.

        Returns
        -------
        RobustCovariance
            This estimator.
        """
        self._fit_rows(_validate_rows(self, X, min_rows=2), sample_weight)
        return self

    def _fit_rows(self, X: TableLike, sample_weight: ArrayLike | None) -> None:
        result = covariance(
            X,
            contamination=self.contamination,
            weights=sample_weight,
            shrinkage=self.shrinkage,
            delta=self.delta,
            solver=self.solver,
            nan_policy=self.nan_policy,
            rng=self.random_state,
        )
        self.location_, self.shrinkage_ = result.location, result.shrinkage
        self.covariance_, self.precision_ = result.matrix, self._invert(result.matrix)

    @staticmethod
    def _invert(matrix: Array) -> Array:
        """Invert the correlations, so that a column in a small unit is not taken for rounding."""
        inverse_deviations = divide_or_zero(1, np.sqrt(matrix.diagonal()))
        factors = np.outer(inverse_deviations, inverse_deviations)
        return np.linalg.pinv(matrix * factors, _RANK_TOLERANCE, hermitian=True) * factors

    def __sklearn_tags__(self) -> Tags:
        return _add_input_tags(super().__sklearn_tags__(), self.nan_policy)


class RobustRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Linear regression for the mean of y, despite heavy tails and corrupted rows.

    Parameters
    ----------
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary, in X and in y.
    fit_intercept : bool
        Whether to fit a constant.
    random_state : int, numpy.random.Generator or None
        The source of subsamples and random starts.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The slopes.
    intercept_ : float
        The constant, or 0 without `fit_intercept`.
    regression_ : sdpmean.results.Regression
        The whole result, with its weights, intervals, certificate and a copy of the data.
    """

    def __init__(
        self, *, contamination: float = 0.0, fit_intercept: bool = True, random_state: Seed = 0
    ) -> None:
        self.contamination = contamination
        self.fit_intercept = fit_intercept
        self.random_state = random_state

    def fit(self, X: TableLike, y: TableLike, sample_weight: TableLike | None = None) -> Self:
        """Fit the coefficients.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The predictors.
        y : array-like of shape (n_samples,)
            The response.
        sample_weight : array-like of shape (n_samples,), optional
            Relative weights, which do not count as repeated rows.

        Returns
        -------
        RobustRegressor
            This estimator.
        """
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64, y_numeric=True)
        self.regression_ = fit_regression(
            X,
            y,
            contamination=self.contamination,
            weights=sample_weight,
            intercept=self.fit_intercept,
            rng=self.random_state,
        )
        coefficients = self.regression_.coefficients
        self.coef_ = coefficients[-self.n_features_in_ :]
        self.intercept_ = float(coefficients[0]) if self.fit_intercept else 0.0
        return self

    def predict(self, X: TableLike) -> Array:
        """Return the fitted mean of y for each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The predictors.

        Returns
        -------
        ndarray of shape (n_samples,)
            ``X @ coef_ + intercept_``.
        """
        check_is_fitted(self)
        rows = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        return rows @ self.coef_ + self.intercept_

    def __sklearn_tags__(self) -> Tags:
        return _add_input_tags(super().__sklearn_tags__(), "raise")


def _add_input_tags(tags: Tags, nan_policy: str) -> Tags:
    tags.input_tags.sparse = True
    tags.input_tags.allow_nan = nan_policy != "raise"
    return tags


def _validate_rows(estimator: BaseEstimator, X: TableLike, min_rows: int = 1) -> TableLike:
    """Record the features on the estimator, and convert X unless that loses masks or labels."""
    rows = validate_data(
        estimator,
        X,
        skip_check_array=np.ma.isMaskedArray(X) or hasattr(X, "columns"),
        accept_sparse="csr",
        ensure_all_finite=False,
        ensure_min_samples=min_rows,
    )
    return cast("TableLike", rows)
