"""Expected returns, covariances and uncertainty sets for skfolio. Needs the `skfolio` extra.

An asset with fewer than two returns gets NaN moments, which is how skfolio marks it as not
investable.
"""

from dataclasses import replace
from itertools import compress
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from skfolio.moments import BaseCovariance, BaseMu
from skfolio.prior import BasePrior, EmpiricalPrior, ReturnDistribution
from skfolio.uncertainty_set import BaseMuUncertaintySet, UncertaintySet
from sklearn.base import clone
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, process_routing

from sdpmean._data.conversion import Table, read_table, to_dense
from sdpmean._typing import Array, TableLike
from sdpmean.integrations import sklearn
from sdpmean.integrations.sklearn import RobustMean
from sdpmean.results.confidence import ConfidenceSet

_SET_OPTIONS = ("shape", "kurtosis", "value_range", "trace", "lambda_max", "covariance")
# An optimiser whose expected return is this many half-widths from the set's has another prior.
_MAX_CENTER_DISTANCE = 2.0


class RobustMu(RobustMean, BaseMu):  # type: ignore[misc]
    """Expected returns by `RobustMean`, whose parameters it takes.

    Attributes
    ----------
    mu_ : ndarray of shape (n_assets,)
        The expected returns.
    estimate_ : sdpmean.Estimate
        The whole result, for the assets that have returns.
    """

    def _fit_rows(self, X: TableLike, sample_weight: ArrayLike | None) -> None:
        returns, is_active = _select_active_assets(X)
        super()._fit_rows(returns, sample_weight)
        self.location_ = _expand_assets(self.location_, is_active)
        self.mu_ = self.location_.copy()


class RobustCovariance(BaseCovariance, sklearn.RobustCovariance):  # type: ignore[misc]
    """The covariance of returns, with skfolio's own checks and repair.

    It takes the parameters of `sdpmean.integrations.sklearn.RobustCovariance`.

    Attributes
    ----------
    covariance_, precision_ : ndarray of shape (n_assets, n_assets)
        The estimate, made positive definite, and its inverse.
    location_ : ndarray of shape (n_assets,)
        The expected returns.
    shrinkage_ : float
        The shrinkage that was applied.
    """

    nearest, higham, higham_max_iteration = True, False, 100
    __init__, fit = sklearn.RobustCovariance.__init__, sklearn.RobustCovariance.fit

    def _fit_rows(self, X: TableLike, sample_weight: ArrayLike | None) -> None:
        returns, is_active = _select_active_assets(X)
        super()._fit_rows(returns, sample_weight)
        self.location_ = _expand_assets(self.location_, is_active)
        self._set_covariance(_expand_assets(self.covariance_, is_active))
        precision = self._invert(self.covariance_[np.ix_(is_active, is_active)])
        self.precision_ = _expand_assets(precision, is_active)


class RobustMuUncertaintySet(BaseMuUncertaintySet):  # type: ignore[misc]
    """A confidence set for the expected returns: calibrated, or proven under one assumption.

    skfolio centres the set on the optimiser's own expected returns, so give this the same prior
    as the optimiser. The set then follows that prior's `RobustMu`, even in a nested prior, with
    its sample weights and its investment horizon. Views move the set, and do not narrow it.

    Parameters
    ----------
    prior_estimator : skfolio.prior.BasePrior, optional
        The optimiser's prior. By default, the set is that of a `RobustMu` on the returns.
    mu_estimator : RobustMu, optional
        The estimator whose uncertainty is measured, in place of the prior's own.
    confidence_level : float
        The coverage.
    shape : {"ellipsoid", "ball", "box"}, optional
        The shape; by default an ellipsoid, or what the assumption proves.
    kurtosis : float, optional
        For a proven set, an upper bound on the returns' kurtosis.
    value_range : tuple, optional
        For a proven box, the lowest and the highest possible return.
    trace, lambda_max : float, optional
        For a proven ball, upper bounds on the covariance's trace and largest eigenvalue.
    covariance : array-like of shape (n_assets, n_assets), optional
        For a proven ellipsoid, a matrix that is at least the covariance in every direction.

    Attributes
    ----------
    uncertainty_set_ : skfolio.uncertainty_set.UncertaintySet
        The set in skfolio's form, for the investable assets.
    confidence_set_ : sdpmean.ConfidenceSet
        The set with its centre, for the assets that have returns. One that the prior moves or
        compounds is calibrated.
    """

    __metadata_request__fit: ClassVar = {"sample_weight": True, "return_distribution": UNUSED}

    def __init__(
        self,
        prior_estimator: BasePrior | None = None,
        mu_estimator: RobustMu | None = None,
        confidence_level: float = 0.95,
        shape: str | None = None,
        *,
        kurtosis: ArrayLike | None = None,
        value_range: tuple[ArrayLike, ArrayLike] | None = None,
        trace: float | None = None,
        lambda_max: float | None = None,
        covariance: ArrayLike | None = None,
    ) -> None:
        super().__init__(prior_estimator=prior_estimator)
        self.mu_estimator = mu_estimator
        self.confidence_level = confidence_level
        self.shape = shape
        self.kurtosis = kurtosis
        self.value_range = value_range
        self.trace = trace
        self.lambda_max = lambda_max
        self.covariance = covariance

    def fit(
        self,
        X: TableLike,
        y: TableLike | None = None,
        return_distribution: ReturnDistribution | None = None,
        sample_weight: ArrayLike | None = None,
        **fit_params: object,
    ) -> Self:
        """Estimate the set.

        Parameters
        ----------
        X : array-like of shape (n_observations, n_assets)
            The returns.
        y : array-like, optional
            Factor returns, for the prior.
        return_distribution : skfolio.prior.ReturnDistribution, optional
            The optimiser's own, which it passes. Its expected returns have to be near the set.
        sample_weight : array-like of shape (n_observations,), optional
            Relative weights, which are also routed to the prior.
        **fit_params
            Routed to the prior.

        Returns
        -------
        RobustMuUncertaintySet
            This estimator.
        """
        if sample_weight is not None:
            fit_params["sample_weight"] = sample_weight
        routed = process_routing(self, "fit", **fit_params)
        if self.prior_estimator is None:
            mu = clone(self.mu_estimator or RobustMu()).fit(X, sample_weight=sample_weight)
            region = self._compute_region(mu)
            is_investable = np.ones(len(region.center), bool)
        else:
            prior = clone(self.prior_estimator).fit(X, y, **routed.prior_estimator.fit)
            self.prior_estimator_ = prior
            region, is_investable = self._follow_prior(prior, X, sample_weight)
        if return_distribution is not None:
            _require_same_prior(return_distribution.mu, region, is_investable)
        self.confidence_set_ = region
        norm = np.inf if region.shape == "box" else 2
        self.uncertainty_set_ = UncertaintySet(1.0, region.geometry[is_investable], norm)
        return self

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the routing of metadata: to the prior, and `sample_weight` to this set too.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRouter
            The router.
        """
        return super().get_metadata_routing().add_self_request(self)

    def _compute_region(self, mu: RobustMu) -> ConfidenceSet:
        options = {name: getattr(self, name) for name in _SET_OPTIONS}
        given = {name: value for name, value in options.items() if value is not None}
        return mu.estimate_.confidence_set(self.confidence_level, **given)

    def _follow_prior(
        self, prior: BasePrior, X: TableLike, sample_weight: ArrayLike | None
    ) -> tuple[ConfidenceSet, Array]:
        """Return the set for a fitted prior, and which of the set's assets are investable."""
        base, distribution = prior, prior.return_distribution_
        while hasattr(base, "prior_estimator_"):
            base = base.prior_estimator_
        own = getattr(base, "mu_estimator_", None)
        own = own if isinstance(own, RobustMu) else None
        is_log_normal = isinstance(base, EmpiricalPrior) and base.is_log_normal
        mu = clone(self.mu_estimator or own or RobustMu(nan_policy="cells"))
        if not isinstance(base, EmpiricalPrior) or distribution.sample_weight is not None:
            # The prior's expected returns are then the mean of its weighted scenarios.
            mu.fit(distribution.returns, sample_weight=distribution.sample_weight)
            is_log_normal = False
        elif own is None or self.mu_estimator is not None:
            mu.fit(np.log1p(X) if is_log_normal else X, sample_weight=sample_weight)
        else:
            mu = own

        region, is_active = self._compute_region(mu), np.isfinite(mu.mu_)
        center = distribution.mu[is_active]
        is_investable = np.isfinite(center + distribution.covariance.diagonal()[is_active])
        if is_log_normal:
            # The derivative of exp(horizon * (mu + variance / 2)) - 1, which the prior reports.
            growth = 1 + np.nan_to_num(base.return_distribution_.mu[is_active])
            scales = region.scales * base.investment_horizon * growth
            scales = np.full(len(scales), scales.max()) if region.shape == "ball" else scales
            region = replace(region, scales=scales)
        if is_log_normal or base is not prior:
            center = np.where(is_investable, center, region.center)
            region = replace(region, center=center, kind="calibrated")
        return region, is_investable


def _select_active_assets(returns: TableLike) -> tuple[TableLike, Array]:
    """Return the assets that have at least two returns, and a mask of them."""
    table = read_table(returns)
    values = to_dense(table.values)
    is_active = np.isfinite(values).sum(axis=0) > 1
    if is_active.all():
        return returns, is_active
    if not is_active.any():
        raise ValueError(f"no asset in X has two returns: its shape is {values.shape}")
    names = table.columns and tuple(compress(table.columns, is_active))
    return Table(values[:, is_active], names, table.unit, table.index), is_active


def _expand_assets(values: Array, is_active: Array) -> Array:
    """Return a vector or a matrix for all assets, with NaN for those that are not active."""
    expanded = np.full((len(is_active),) * values.ndim, np.nan)
    expanded[np.ix_(*[is_active] * values.ndim)] = values
    return expanded


def _require_same_prior(mu: Array, region: ConfidenceSet, is_investable: Array) -> None:
    center, limits = region.center[is_investable], region.half_widths[is_investable]
    if mu.shape != center.shape or not np.allclose(mu, center, atol=_MAX_CENTER_DISTANCE * limits):
        raise ValueError(
            "the optimiser's expected returns lie far outside this set, so it belongs to another "
            "estimate: give RobustMuUncertaintySet the optimiser's prior_estimator"
        )
