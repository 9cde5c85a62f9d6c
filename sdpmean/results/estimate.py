"""The result of every multivariate estimator."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from sdpmean._data.partition import rebuild_partition
from sdpmean._typing import Array, Columns, DataLike
from sdpmean._utils.validation import check_choice, check_flag, check_number
from sdpmean.certificates.centrality import CentralityCertificate
from sdpmean.certificates.median import MedianCertificate
from sdpmean.certificates.slabs import SlabCertificate
from sdpmean.certificates.spectral import SpectralCertificate
from sdpmean.certificates.verification import Verification
from sdpmean.results import proven, summary
from sdpmean.results._storage import files
from sdpmean.results.confidence import ConfidenceSet
from sdpmean.results.diagnostics import Diagnostics, Info
from sdpmean.results.evidence import Evidence, run_checks
from sdpmean.results.intervals import Intervals, compare_means, compute_intervals
from sdpmean.results.metrics import Metrics, derive_metrics
from sdpmean.results.spread import add_unseen_events, build_calibrated_set, subtract_spreads
from sdpmean.results.verification import iterate_checks
from sdpmean.slabs.polytope import Polytope

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A location with a certificate that can be checked from the data.

    Certificates, proofs and reports are computed when they are first read, from the fit's own
    summaries or copy of the data.

    Attributes
    ----------
    method : str
        The name of the function that made it.
    location : ndarray of shape (d,)
        The estimate, in the order of X's columns; of shape (..., d) for a stack of medians.
    certificate : CentralityCertificate, MedianCertificate or SlabCertificate
        What was proved about the data; None only for a group that could not be estimated.
    duals : mapping of str to ndarray
        Multipliers by constraint name, with the same signs on every back end.
    weights : ndarray or None
        The influence of each row or block, summing to 1, where the method has such a thing. For
        `estimate`, the location is ``weights @ X``.
    info : Info
        The solver, its iterations, `n_used` and the number of blocks.
    columns : tuple or None
        X's column names.
    diagnostics : Anchoring, Blend, Descent, Reweighting or None
        What the method did on the way.
    evidence : Evidence or None
        What `verify`, `error_bound` and `confidence_set` rest on; None for a geometric median.
    proof : SpectralCertificate or None
        The weights from which proven bounds follow; None for a geometric median, and for a fit
        from a format 1 file.
    notes : tuple of str
        What the summary points out about the data.
    dropped : ndarray
        The rows that `estimate` dropped as outliers: their labels in a pandas index without
        repeats, and otherwise their positions in X.
    """

    method: str
    location: Array
    certificate: CentralityCertificate | MedianCertificate | SlabCertificate | None
    duals: Mapping[str, object]
    weights: Array | None
    info: Info
    columns: Columns = None
    diagnostics: Diagnostics | None = None
    # These have no default, which as a class attribute would hide a missing one from __getattr__.
    evidence: Evidence | None = field(kw_only=True)
    proof: SpectralCertificate | None = field(kw_only=True)
    notes: tuple[str, ...] = field(kw_only=True)
    dropped: Array = field(default_factory=lambda: np.empty(0, int))

    @classmethod
    def from_builder(cls, builder: object, **attributes: object) -> Self:  # noqa: D102
        estimate = object.__new__(cls)
        vars(estimate).update(attributes, _builder=builder)
        return estimate

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name in self.__dataclass_fields__ and (builder := vars(self).get("_builder")):
                return getattr(builder, name)
            raise AttributeError(f"'Estimate' object has no attribute {name!r}")

    def computed(self) -> Self:
        """Compute every attribute now, which releases the data that they were to be made from.

        Returns
        -------
        Estimate
            This fit.
        """
        vars(self).update({entry.name: getattr(self, entry.name) for entry in fields(self)})
        vars(self).pop("_builder", None)
        return self

    def __getstate__(self) -> dict[str, object]:
        return vars(self.computed())

    def verify(self, X: DataLike) -> Verification:
        """Recompute the certificates, the proofs and the standard errors from X, with no solver.

        Parameters
        ----------
        X : data
            The data that was fitted, in any supported form. Weights and keys need not be given
            again, but if X has the columns that held them, those are checked too.

        Returns
        -------
        Verification
            Truthy only if every check holds; its `repr` lists them.
        """
        return run_checks(iterate_checks(self.computed(), X))

    def block_means(self, X: DataLike) -> Array:
        """Rebuild the points of the centrality certificate.

        Parameters
        ----------
        X : data
            The data that was fitted.

        Returns
        -------
        ndarray of shape (blocks, d)
            The block means, in the order of the multipliers.
        """
        return rebuild_partition(self._get_evidence("block_means").sampling, X).blocks.means

    def unit_means(self, X: DataLike) -> Array:
        """Rebuild the points of the proof: rows, keys' means or fine block means.

        Parameters
        ----------
        X : data
            The data that was fitted.

        Returns
        -------
        ndarray of shape (units, d)
            The points, in the order of the proof's weights.
        """
        return rebuild_partition(self._get_evidence("unit_means").sampling, X).units.means

    def error_bound(
        self,
        *,
        trace: float | None = None,
        lambda_max: float | None = None,
        kurtosis: float | None = None,
        homoscedastic: bool = False,
    ) -> float:
        """Return a distance to the true mean that holds with probability 1 - delta.

        It assumes independent rows with one mean, apart from the stated contamination, and one
        of two things about their distribution, which must be chosen without looking at the data.

        With `weights`, `trace` and `lambda_max` bound the covariance of the whole table, weighted
        or not. With `keys` alone, they must hold for the means of the keys of every size.

        Parameters
        ----------
        trace, lambda_max : float, optional
            Upper bounds on the trace of the covariance and on its largest eigenvalue. Either
            implies a bound on the other.
        kurtosis : float, optional
            In place of those, an upper bound on the fourth moment over the squared variance, in
            every direction: 3 for Gaussian rows. It needs no scale, but the rows or keys must
            have one covariance, and meet this bound, whatever their weight.
        homoscedastic : bool
            With `weights`, whether the bounds on the covariance hold for the rows of every weight,
            and not only for the table as a whole. The result is then smaller by a factor of up to
            the largest weight over their root mean square.

        Returns
        -------
        float
            The proven Euclidean distance.

        Raises
        ------
        ValueError
            If the assumption is too weak for this much data, or the data refutes it.
        """
        evidence = self._get_evidence("error_bound")
        delta, bounds = evidence.sampling.delta, (trace, lambda_max, kurtosis)
        return proven.prove_radius(evidence, self.proof, delta, *bounds, homoscedastic)

    def confidence_set(
        self,
        level: float = 0.95,
        *,
        shape: str | None = None,
        trace: float | None = None,
        lambda_max: float | None = None,
        kurtosis: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        value_range: tuple[ArrayLike, ArrayLike] | None = None,
        homoscedastic: bool = False,
    ) -> ConfidenceSet:
        """Return a set about the location that should hold the true mean.

        With one assumption on the distribution the set is proven; without any it is calibrated.

        Parameters
        ----------
        level : float
            The coverage.
        shape : {"ellipsoid", "ball", "box"}, optional
            A calibrated set is an ellipsoid by default. A proven "ellipsoid" follows the standard
            deviation in each direction, plus a floor from all but the ln(1 / (1 - level)) largest
            eigenvalues. A proven "box" holds for all columns at once, whatever their units.
        trace, lambda_max : float, optional
            Upper bounds on the covariance's trace and top eigenvalue; see `error_bound` for their
            meaning with weights or keys. They prove a ball, by default, or a box.
        kurtosis : float or array-like of shape (d,), optional
            An upper bound on the kurtosis. In every direction it proves a ball, by default, or
            without a contamination an ellipsoid. A box needs it only of each column.
        covariance : array-like of shape (d, d), optional
            A matrix that is at least the covariance in every direction, matched by label if it is
            a frame. It proves any shape, and by default an ellipsoid of its own shape.
        value_range : pair, optional
            The least and the greatest possible value, each for all columns or for each. It proves
            a box.
        homoscedastic : bool
            With `weights`, whether the bounds on the covariance hold for the rows of every weight,
            and not only for the table as a whole. The result is then smaller by a factor of up to
            the largest weight over their root mean square.

        Returns
        -------
        ConfidenceSet
            Its `kind` says whether it is proven or calibrated.

        Raises
        ------
        ValueError
            If the assumption cannot prove this shape from this much data, or the data refutes it.
        """
        evidence, center = self._get_evidence("confidence_set"), self.location.copy()
        level, calibrated_shape = _check_set_options(level, "ellipsoid" if shape is None else shape)
        assumptions = {
            "trace": trace,
            "lambda_max": lambda_max,
            "kurtosis": kurtosis,
            "covariance": covariance,
            "value_range": value_range,
        }
        if all(value is None for value in assumptions.values()):
            spread = add_unseen_events(evidence.spread, evidence.margins)
            region = build_calibrated_set(spread, center, level, calibrated_shape, self.columns)
        else:
            region = proven.prove_set(
                evidence,
                lambda: self.proof,
                center,
                self.columns,
                level,
                shape,
                assumptions,
                homoscedastic,
            )
        return replace(region, unit=evidence.sampling.unit)

    def polytope(self) -> Polytope:
        """Return the points that a slab estimator's definition accepts; not a confidence set.

        Returns
        -------
        Polytope
            The narrowest slabs that share a point, with the methods of a confidence set.
        """
        if not isinstance(c := self.certificate, SlabCertificate):
            raise ValueError(f"polytope is for slab estimators, and this fit is by {self.method}")
        return Polytope(
            self.location.copy(), c.directions, c.lower, c.upper, self.columns, self.info.unit
        )

    def difference_set(
        self, other: Estimate, level: float = 0.95, *, shape: str = "ellipsoid"
    ) -> ConfidenceSet:
        """Return a calibrated set for this mean less another, as in an A/B test.

        Parameters
        ----------
        other : Estimate
            A fit to independent rows with the same columns.
        level : float
            The coverage.
        shape : {"ellipsoid", "ball", "box"}
            The shape.

        Returns
        -------
        ConfidenceSet
            Centred on ``self.location - other.location``.
        """
        own, theirs = self._require_comparable(other, "difference_set")
        spreads = (add_unseen_events(arm.spread, arm.margins) for arm in (own, theirs))
        spread, center = subtract_spreads(*spreads), self.location - other.location
        region = build_calibrated_set(
            spread, center, *_check_set_options(level, shape), self.columns
        )
        return replace(region, unit=own.sampling.unit)

    def intervals(
        self,
        level: float = 0.95,
        *,
        value_range: tuple[ArrayLike, ArrayLike] | None = None,
        kurtosis: ArrayLike | None = None,
    ) -> Intervals:
        """Return an interval and a p-value for each column's mean: calibrated, or proven.

        Parameters
        ----------
        level : float
            The coverage of each interval by itself. For intervals that hold together, use
            ``confidence_set(shape="box")``.
        value_range : pair, optional
            The least and the greatest possible value, each for all columns or for each. It proves
            the intervals for the weighted mean of any independent rows or keys. Rows, or keys'
            means, outside it are refused, unless the contamination covers them.
        kurtosis : float or array-like of shape (d,), optional
            In place of that, an upper bound on each column's kurtosis. It proves the intervals
            under the assumptions of `error_bound`.

        Returns
        -------
        Intervals
            It prints as a table.
        """
        level = check_number("level", level, 0, 1)
        evidence = self._get_evidence("intervals")
        result = compute_intervals(self.location.copy(), evidence.margins, level, self.columns)
        return proven.prove_intervals(result, (evidence,), kurtosis, value_range)

    def compare(
        self,
        other: Estimate,
        level: float = 0.95,
        *,
        relative: bool = False,
        value_range: tuple[ArrayLike, ArrayLike] | None = None,
        kurtosis: ArrayLike | None = None,
    ) -> Intervals:
        """Return an interval and a p-value for this mean less another, as in an A/B test.

        Parameters
        ----------
        other : Estimate
            A fit with the same columns, to independent rows. If both fits have keys, those that
            they share are paired.
        level : float
            The coverage of each interval by itself.
        relative : bool
            Whether to give the lift (this - other) / abs(other), with Fieller's interval, which is
            unbounded where the other mean may be 0.
        value_range : pair, optional
            The least and the greatest possible value in both samples, each for all columns or for
            each. It proves the intervals, as in `intervals`.
        kurtosis : float or array-like of shape (d,), optional
            In place of that, an upper bound on each column's kurtosis in both samples.

        Returns
        -------
        Intervals
            Welch's intervals, with an allowance for skew and for events that a small arm missed;
            or proven ones.
        """
        own, theirs = self._require_comparable(other, "compare")
        result = compare_means(
            (self.location, other.location),
            (own.margins, theirs.margins),
            check_number("level", level, 0, 1),
            self.columns or other.columns,
            relative=check_flag("relative", relative),
        )
        return proven.prove_intervals(result, (own, theirs), kurtosis, value_range, relative)

    def derive_metrics(self, function: Callable[[Array], object]) -> Metrics:
        """Return functions of the means, such as revenue per visit, ready for intervals.

        Parameters
        ----------
        function : callable
            From the vector of means, which can be indexed by position or by column name, to a
            number, a sequence of numbers, or a dict of them. It has to be smooth near the means.

        Returns
        -------
        Metrics
            With `intervals` and `compare`, by the delta method.

        Examples
        --------
        >>> import numpy as np, sdpmean as sm
        >>> X = np.random.default_rng(0).exponential([30, 3], size=(5000, 2))
        >>> sm.estimate(X).derive_metrics(lambda mean: mean[0] / mean[1]).value.round()
        array([10.])
        """
        margins = self._get_evidence("derive_metrics").margins
        return derive_metrics(function, self.location, margins, self.columns)

    def to_pandas(self) -> pd.Series | pd.DataFrame:
        """Return the location labelled by X's columns.

        Returns
        -------
        pandas.Series or pandas.DataFrame
            A frame, with one row per problem, for a stack of medians.
        """
        import pandas as pd

        labels = None if self.columns is None else list(self.columns)
        if self.location.ndim == 1:
            return pd.Series(self.location, index=labels, name=self.method, copy=True)
        return pd.DataFrame(self.location.reshape(-1, self.location.shape[-1]), copy=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to one file, atomically, for `sdpmean.load`.

        Parameters
        ----------
        path : str or path-like
            The file's name, used as given. An existing file is replaced.

        Raises
        ------
        TypeError
            If the fit holds something that `sdpmean.load` could not read back.
        """
        files.save(SimpleNamespace(**vars(self.computed())), path)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> Array:
        return np.array(self.location, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return summary.format_text(self, *self._get_summary_inputs())

    def _repr_html_(self) -> str:
        return summary.format_html(self, *self._get_summary_inputs())

    def _get_summary_inputs(self) -> tuple[Info, Evidence | None]:
        if builder := vars(self).get("_builder"):
            return builder.build_current_info(), builder
        return self.info, self.evidence

    def _require_comparable(self, other: Estimate, method: str) -> tuple[Evidence, Evidence]:
        if not isinstance(other, Estimate):
            raise TypeError(f"other must be an Estimate, not {type(other).__name__}")
        names = [[*map(str, fit.columns)] for fit in (self, other) if fit.columns]
        if names[:1] != names[-1:] or self.location.shape != other.location.shape:
            raise ValueError("other must have the same columns, in the same order")
        own, theirs = self._get_evidence(method), other._get_evidence(method)
        if len(units := {own.sampling.unit, theirs.sampling.unit} - {None}) > 1:
            raise ValueError(
                f"the fits are in {sorted(map(str, units))}: convert the data to one unit"
            )
        return own, theirs

    def _get_evidence(self, method: str) -> Evidence:
        """Return the evidence or the builder, which has its parts and computes only those read."""
        if builder := vars(self).get("_builder"):
            return cast("Evidence", builder)
        if self.evidence is not None:
            return self.evidence
        if self.certificate is None:
            raise ValueError(f"{method} needs an estimate, but there is none: {self.notes[0]}")
        raise ValueError(
            f"{method} is for estimates of a mean, and the rows' geometric median is not one: "
            "use sdpmean.estimate or sdpmean.geometric_median_of_means"
        )


def load(path: str | os.PathLike[str]) -> Estimate:
    """Read a fit that `Estimate.save` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or path-like
        The file.

    Returns
    -------
    Estimate
        The whole fit, ready for `verify`.

    Raises
    ------
    ValueError
        If the file is damaged, is not a saved fit, or comes from a newer release.
    """
    return Estimate(**vars(files.load(path)))


def _check_set_options(level: float, shape: str) -> tuple[float, str]:
    return (
        check_number("level", level, 0, 1),
        check_choice("shape", shape, "ellipsoid", "ball", "box"),
    )
