"""The geometric median's certificate: a subgradient is nearly zero."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from sdpmean._data.conversion import describe_invalid_weights, find_complete_rows, to_dense
from sdpmean._data.linear_operator import CenteredPointsOperator, center_points
from sdpmean._data.point_batch import PointSets, compute_shares, upscale_tiny_points
from sdpmean._typing import Array, DataLike, Matrix
from sdpmean._utils.linalg import EPS, compute_row_norms, divide_or_zero
from sdpmean.certificates.verification import Verification

# Two ways of summing the same unit vectors may differ by this much.
_SUMMATION_SLACK = 1e-11
# `verify` allows at most this much residual as rounding; a certificate has to state any more.
MAX_ROUNDING_RESIDUAL = 1e-6
# A weight over a smaller distance could overflow, so such a point counts as at the location.
_MIN_DISTANCE = 1e-300
# The location's rounding matters only to points within this many of its rounding errors.
_NEAR_ROUNDINGS = 1e9
# The objective, and with it the gap, is recomputed to this relative accuracy.
_GAP_TOLERANCE = 1e-6


@dataclass(frozen=True)
class MedianSubgradient:
    """The subgradients at one location per problem, with weights that sum to 1.

    Attributes
    ----------
    offsets : CenteredPointsOperator
        The points less the location.
    irls_weights : ndarray of shape (problems, n)
        Weight over distance; 0 for the points at the location.
    descent : ndarray of shape (problems, d)
        The weighted sum of the unit vectors toward the other points: the negative gradient.
    coincident_weight : ndarray of shape (problems,)
        The weight of the points at the location, whose subgradients cancel that much of it.
    rounding : ndarray of shape (problems,)
        The distance within which floating point cannot resolve the location.
    """

    offsets: CenteredPointsOperator
    irls_weights: Array
    descent: Array
    coincident_weight: Array
    rounding: Array

    @classmethod
    def compute(
        cls,
        location: Array,
        points: Matrix,
        weights: Array,
        resolution: float | Array = _MIN_DISTANCE,
    ) -> MedianSubgradient:
        """Compute them by direct differences."""
        offsets = center_points(points, location)
        rounding = EPS * compute_row_norms(location)
        if np.any((offsets.norms > 0) & (offsets.norms < _NEAR_ROUNDINGS * rounding[:, None])):
            # A constant column is matched exactly, however large it is.
            low, high = to_dense(points.min(axis=-2)), to_dense(points.max(axis=-2))
            rounding = EPS * compute_row_norms(location * ((low != location) | (high != location)))
        rounding += resolution
        apart = offsets.norms > rounding[:, None]
        irls_weights = divide_or_zero(weights * apart, offsets.norms)
        coincident_weight = (weights * ~apart).sum(axis=1)
        descent = offsets.rmatvec(irls_weights)
        return cls(offsets, irls_weights, descent, coincident_weight, rounding)

    @property
    def residual(self) -> Array:
        """The norm of the smallest subgradient."""
        return np.maximum(compute_row_norms(self.descent) - self.coincident_weight, 0)

    @property
    def allowance(self) -> Array:
        """The most that rounding the location can add to the residual."""
        return 2 * self.rounding * self.irls_weights.sum(axis=1) + 8 * EPS


def _compute_subgradient(
    centers: Array, points: Matrix, shares: Array
) -> tuple[MedianSubgradient, Array]:
    """Return the subgradients, and the factors by which tiny problems were scaled up for them."""
    points, factors = upscale_tiny_points(points)
    spacing = np.finfo(np.float64).smallest_subnormal * factors * centers.shape[1]
    location, resolution = centers * factors[:, None], np.maximum(spacing, _MIN_DISTANCE)
    return MedianSubgradient.compute(location, points, shares, resolution), factors


def compute_irls_shares(weights: Array, distances: Array) -> Array:
    """Return weight over distance, summing to 1; a point at the median takes all of it."""
    shares = np.maximum(distances, _MIN_DISTANCE)
    np.divide(weights, shares, out=shares)
    shares /= shares.sum(axis=1, keepdims=True)
    return shares


def compute_objective_gap(residual: Array, objective: Array) -> Array:
    """Bound the excess over the least sum of distances.

    The minimiser lies within twice the mean distance, and the slope is at most the residual.
    """
    return 2 * residual * objective


@dataclass(frozen=True, eq=False, repr=False)
class MedianCertificate:
    """Proof that a point minimises the weighted sum of distances, to a tolerance.

    For a stack of problems, `residual` and `gap` are arrays of the stack's shape, NaN where a
    problem had no rows.

    Attributes
    ----------
    center : ndarray of shape (..., d)
        The point.
    residual : float or ndarray
        The norm of the smallest subgradient there, over the total weight. 0 at an exact median.
    gap : float or ndarray
        A bound on the weighted sum of distances less its minimum, in the data's units.
    weights : ndarray or None
        The weights of the points.
    omit : bool
        Whether rows with missing cells were dropped.
    """

    center: Array
    residual: float | Array
    gap: float | Array
    weights: Array | None = None
    omit: bool = False

    def verify(self, points: DataLike) -> Verification:
        """Check the residual and the gap from the points, with no solver.

        Parameters
        ----------
        points : array-like of shape (..., n, d)
            The points whose median was taken; for a block fit, ``fit.block_means(X)``.

        Returns
        -------
        Verification
            Truthy only if both hold for every problem, to within 1e-6 in the residual.
        """
        sets = PointSets.read(points, None, self.omit)
        shape, stack = sets.values.shape, sets.stack_shape
        shapes = self.center.shape, np.shape(self.residual), np.shape(self.gap)
        fits = shapes == ((*stack, shape[-1]), stack, stack)
        outcome = Verification.of("shape", fits, f"points {shape}, center {self.center.shape}")
        if self.weights is not None:
            fault = describe_invalid_weights(self.weights, shape[:-1])
            outcome += Verification.of("weights", not fault, fault)
        if not outcome:
            return outcome
        (measured, allowance, objective), has_rows = self._measure(sets)
        excused = np.minimum(allowance, MAX_ROUNDING_RESIDUAL) + _SUMMATION_SLACK
        proven = np.maximum(measured - excused, 0)
        gap = compute_objective_gap(proven, objective) * (1 - _GAP_TOLERANCE)
        defined = np.array_equal(np.isfinite(self.center).all(axis=-1), has_rows)
        detail = f"{measured[has_rows].max(initial=0):.3g} at the worst"
        return (
            outcome
            + Verification.of("center is finite wherever there are rows", defined)
            + Verification.of("residual", np.all((proven <= self.residual)[has_rows]), detail)
            + Verification.of("gap", np.all((gap <= self.gap)[has_rows]))
        )

    def add_rounding_error(self, sets: PointSets) -> MedianCertificate:
        """Return the claim, weakened wherever rounding the centre costs more than is allowed."""
        measured, allowance, objective = self._measure(sets)[0]
        if not (coarse := allowance > MAX_ROUNDING_RESIDUAL).any():
            return self
        residual = np.where(coarse, np.minimum(measured + allowance, 1), self.residual)
        gap = np.where(coarse, compute_objective_gap(residual, objective), self.gap)
        return replace(self, residual=residual[()], gap=gap[()])

    def _measure(self, sets: PointSets) -> tuple[Array, Array]:
        """Return the residuals, allowances and objectives in one array, and which have rows."""
        centers = self.center.reshape(-1, self.center.shape[-1])
        measures, has_rows = np.full((3, len(centers)), np.nan), np.zeros(len(centers), bool)
        with np.errstate(all="ignore"):
            batches = PointSets(sets.values, self.weights, self.omit).iter_batches()
            for indices, points, weights, _ in batches:
                shares, totals = compute_shares(weights)
                subgradient, factors = _compute_subgradient(centers[indices], points, shares)
                objective = np.vecdot(shares, subgradient.offsets.norms) * totals / factors
                measures[:, indices] = subgradient.residual, subgradient.allowance, objective
                has_rows[indices] = True
        return measures.reshape(3, *sets.stack_shape), has_rows.reshape(sets.stack_shape)

    def __repr__(self) -> str:
        return f"MedianCertificate({self.describe()})"

    def describe(self, points: str = "points") -> str:
        """Return the claim in words."""
        worst = np.fmax.reduce(np.ravel(self.residual))
        return f"minimises the sum of distances to the {points}, with residual {worst:.2g}"


@dataclass(frozen=True, eq=False)
class MedianDuals(Mapping[str, Array]):
    """The dual vectors of a geometric median, built on request since they are as large as the data.

    ``duals["distance"]`` has one vector per row, pointing from the median to the row, no longer
    than the row's weight. The vectors sum to zero.
    """

    points: PointSets
    certificate: MedianCertificate

    def __iter__(self) -> Iterator[str]:
        yield "distance"

    def __len__(self) -> int:
        return 1

    def __getitem__(self, name: str) -> Array:
        if name != "distance":
            raise KeyError(name)
        if not self.certificate.verify(self.points.values):
            raise ValueError("the points have been modified since their median was taken")
        n, d = self.points.values.shape[-2:]
        centers = self.certificate.center.reshape(-1, d)
        vectors = np.zeros((len(centers), n, d))
        for indices, points, weights, omitted_count in self.points.iter_batches():
            shares, totals = compute_shares(weights)
            subgradient, factors = _compute_subgradient(centers[indices], points, shares)
            offsets = (to_dense(points) - centers[indices, None]) * factors[:, None, None]
            duals = subgradient.irls_weights[..., None] * offsets
            # Points at the median cancel what they can; what is left is spread over all.
            descent = subgradient.descent
            scales = np.maximum(compute_row_norms(descent), subgradient.coincident_weight)
            canceled = divide_or_zero(descent, scales[:, None])
            duals -= (shares * (subgradient.irls_weights == 0))[..., None] * canceled[:, None]
            excess = duals.sum(axis=1, keepdims=True)
            duals -= shares[..., None] * excess
            duals /= 1 + compute_row_norms(excess)[..., None]
            rows = np.arange(n)
            if omitted_count and not self.points.stack_shape:
                rows = rows[find_complete_rows(self.points.values)]
            vectors[np.ix_(indices, rows)] = duals * totals[:, None, None]
        return vectors.reshape(self.points.values.shape)
