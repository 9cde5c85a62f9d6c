"""The spectral certificate: weights under which the data has a small top eigenvalue."""

import math
from dataclasses import dataclass

import numpy as np

from sdpmean._data.conversion import read_table, to_dense
from sdpmean._data.sampling import Sampling
from sdpmean._typing import Array, TableLike
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.linalg import (
    EPS,
    TINY,
    compute_norm,
    compute_row_norms,
    compute_smaller_gram,
    divide_or_zero,
)
from sdpmean.certificates.verification import Verification

# Wider certificates leave out the correlations, which only a proven ellipsoid needs.
MAX_CORRELATED_COLUMNS = 1000
# Two ways of summing may differ by this share. `verify` allows it, and every bound adds it.
TOLERANCE = 1e-11
# Block means are rounded at the magnitude of the centre, once for each level of their merges.
ROUNDING = 64 * EPS
# The pilot has this many times sqrt(k) units. More would fit the shape better, but would move the
# mean of the other units further from the location.
_PILOT_FACTOR = 2.0


@dataclass(frozen=True, eq=False, repr=False)
class Weighting:
    """One vector of weights w, and the moments of the units under it.

    With s a unit's number of rows over the average number, the weighted mean is
    m = sum w s x / sum w s, and the scatter matrix is S = sum w s^2 (x - m)(x - m)'.

    Attributes
    ----------
    weights : ndarray of shape (k,)
        A number in [0, 1] for each unit.
    offset : ndarray of shape (d,)
        m less the certificate's centre.
    deviation : float
        The square root of the top eigenvalue of S.
    scales : ndarray of shape (d,)
        The square roots of the diagonal of S.
    correlation : ndarray of shape (d, d) or None
        S in units of `scales`; None beyond 1000 columns.
    lean : ndarray of shape (d,)
        sum w s^2 (x - m), which is 0 if the units are equal in size.
    """

    weights: Array
    offset: Array
    deviation: float
    scales: Array
    correlation: Array | None
    lean: Array

    @classmethod
    def measure(cls, points: Array, sizes: Array, weights: Array, center: Array) -> Weighting:
        """Compute the moments under these weights, at the cost of one eigenvalue."""
        masses, (k, d) = sizes / sizes.mean(), points.shape
        rows = points - center
        offset = (weights * masses / (weights @ masses)) @ rows
        roots = np.sqrt(weights) * masses
        rows -= offset
        rows *= roots[:, None]
        lean, scales = roots @ rows, compute_row_norms(rows.T)
        correlation = None
        if d <= MAX_CORRELATED_COLUMNS:
            normalized = divide_or_zero(rows, scales)
            correlation = normalized.T @ normalized
        if correlation is not None and d <= k:
            deviation = compute_top_deviation(scales, correlation)
        else:
            rows /= (unit := scales.max(initial=TINY))
            deviation = unit * _compute_root_eigenvalue(compute_smaller_gram(rows))
        return cls(weights, offset, float(deviation), scales, correlation, lean)

    def has_shape(self, k: int, d: int) -> bool:
        """Return whether every array suits k units of d columns."""
        return (
            self.weights.shape == (k,)
            and self.offset.shape == self.scales.shape == self.lean.shape == (d,)
            and np.asarray(self.correlation).shape
            == ((d, d) if d <= MAX_CORRELATED_COLUMNS else ())
        )

    def agrees_with(self, measured: Weighting, proof: SpectralCertificate) -> bool:
        """Return whether these are the measured moments, up to the stated slack."""
        offset_slack, scale_slack, lean_slack = self._compute_slack(proof)
        pairs: list[tuple[Array | float, Array | float, Array | float]] = [
            (self.offset, measured.offset, offset_slack),
            (self.deviation, measured.deviation, compute_norm(scale_slack)),
            (self.scales, measured.scales, scale_slack),
            (self.lean, measured.lean, lean_slack),
        ]
        if self.correlation is not None and measured.correlation is not None:
            relative = divide_or_zero(scale_slack, self.scales)
            pairs.append((self.correlation, measured.correlation, relative + relative[:, None]))
        return all(np.all(np.abs(stored - actual) <= slack) for stored, actual, slack in pairs)

    def upper_bounds(
        self, proof: SpectralCertificate, whitening: Array | None = None
    ) -> tuple[float, float, float, float]:
        """Bound the roots of S's top eigenvalue and trace, and the lengths of lean and offset.

        With `whitening`, these are the bounds for the units multiplied by that matrix.
        """
        offset_slack, scale_slack, lean_slack = self._compute_slack(proof)
        if whitening is None:
            values = compute_row_norms(np.array([self.scales, self.lean, self.offset]))
            slacks = compute_row_norms(np.array([scale_slack, lean_slack, offset_slack]))
            root_trace, residual_norm, distance = values + slacks
            return self.deviation + slacks[0], root_trace, residual_norm, distance
        if self.correlation is None:
            raise ValueError(
                f"covariance= is limited to {MAX_CORRELATED_COLUMNS} columns: give trace= and "
                "lambda_max= for a ball"
            )
        with np.errstate(over="ignore", invalid="ignore"):
            image, gain = whitening * self.scales, np.abs(whitening)
            scatter = image @ self.correlation @ image.T
            size = compute_norm(gain @ (self.scales + scale_slack))
            excess = 4 * size * compute_norm(gain @ scale_slack)
            if not np.isfinite(scatter.sum() + excess):
                return np.inf, np.inf, np.inf, np.inf
        return (
            math.hypot(_compute_root_eigenvalue(scatter), math.sqrt(excess)),
            float(np.sqrt(max(np.trace(scatter), 0) + excess)),
            compute_norm(whitening @ self.lean) + compute_norm(gain @ lean_slack),
            compute_norm(whitening @ self.offset) + compute_norm(gain @ offset_slack),
        )

    def __repr__(self) -> str:
        return f"Weighting({self.weights.sum():.6g} of {len(self.weights)} units kept)"

    def compute_visible_scales(self, proof: SpectralCertificate) -> Array:
        """Return the scales, with 0 for a column whose scale is only rounding error."""
        return np.where(self.scales > self._compute_slack(proof)[1], self.scales, 0)

    def _compute_slack(self, proof: SpectralCertificate) -> tuple[Array, Array, Array]:
        """Return, by column, how far rounding may move the offset, the scales and the lean."""
        root = self._compute_root_mass(proof)
        # The mean of a constant column is exact.
        rounding = ROUNDING * (np.abs(proof.center) * (self.scales > 0) + np.abs(self.offset))
        slack = rounding + TOLERANCE * self.scales / root
        return slack, slack * root, slack * root**2

    def _compute_root_mass(self, proof: SpectralCertificate) -> float:
        """Return the square root of sum w s^2."""
        return float(np.sqrt(self.weights @ proof.sizes**2.0)) / proof.sizes.mean()


@dataclass(frozen=True, eq=False, repr=False)
class SpectralCertificate:
    """Proof that weighted means of the data lie near a point, and that their covariance is small.

    The units are the rows, the keys or random blocks of them. Which weights prove the smallest
    error depends on the level and on the assumption, so there may be a few vectors of them.

    Attributes
    ----------
    center : ndarray of shape (d,)
        The point.
    sizes : ndarray of shape (k,)
        The number of rows in each unit, or their total weight. With keys and a contamination of
        o, the o largest are lowered to the next.
    weightings : tuple of Weighting
        The weights and their moments. The first suits the data's own covariance.
    filters : tuple of Weighting
        Where the units are a subsample, weightings of all the rows, on which the bounds then
        rest. `Estimate.verify` checks these.
    """

    center: Array
    sizes: Array
    weightings: tuple[Weighting, ...]
    filters: tuple[Weighting, ...] = ()

    @property
    def weights(self) -> Array:
        """The first vector of weights."""
        return self.weightings[0].weights

    def verify(self, points: TableLike) -> Verification:
        """Recompute the moments from the units, with one eigenvalue for each vector of weights.

        Parameters
        ----------
        points : array-like of shape (k, d)
            The units; for a fit, ``fit.unit_means(X)``. `Estimate.verify` also checks `sizes`.

        Returns
        -------
        Verification
            Truthy only if every stored moment is that of the points.
        """
        points = to_dense(read_table(points, "points").values)
        k, d = points.shape
        has_shapes = (self.sizes.shape, self.center.shape) == ((k,), (d,)) and all(
            w.has_shape(k, d) for w in self.weightings
        )
        outcome = Verification.of(
            "shape of the proof", has_shapes and self.weightings, f"{k} units"
        )
        if not outcome:
            return outcome
        in_range = (
            np.isfinite(points).all()
            and np.isfinite(self.center).all()
            and np.all(self.sizes > 0)
            and all(w.weights.min() >= 0 and 0 < w.weights.max() <= 1 for w in self.weightings)
        )
        outcome += Verification.of("weights lie in [0, 1]", in_range)
        if not outcome:
            return outcome
        with np.errstate(all="ignore"):
            agrees = all(
                w.agrees_with(Weighting.measure(points, self.sizes, w.weights, self.center), self)
                for w in self.weightings
            )
        return outcome + Verification.of("weighted means and top eigenvalues", agrees)

    def __repr__(self) -> str:
        kept = ", ".join(f"{w.weights.sum():.6g}" for w in self.weightings)
        return f"SpectralCertificate({len(self.sizes)} units, of which the weights keep {kept})"


def compute_top_deviation(scales: Array, correlation: Array) -> float:
    """Return the root of a scatter matrix's top eigenvalue, with no overflow in the squares."""
    relative = scales / (unit := scales.max(initial=TINY))
    return unit * _compute_root_eigenvalue(correlation * np.outer(relative, relative))


def _compute_root_eigenvalue(matrix: Array) -> float:
    """Return the root of the top eigenvalue; NaN unless the matrix is finite."""
    is_finite = np.isfinite(matrix).all()
    return math.sqrt(max(np.linalg.eigvalsh(matrix)[-1], 0)) if is_finite else math.nan


def can_split(sampling: Sampling, column_count: int) -> bool:
    """Return whether a pilot sample can choose the shape of a proven ellipsoid."""
    has_clean_pilot = sampling.is_provable and not sampling.bad and sampling.independent > 1
    return has_clean_pilot and column_count <= MAX_CORRELATED_COLUMNS


def select_pilot(unit_count: int, seed: int) -> Array:
    """Return the mask of the units that choose the shape of an ellipsoid, whatever their values."""
    size = min(math.ceil(_PILOT_FACTOR * math.sqrt(unit_count)), unit_count // 2)
    return np.isin(np.arange(unit_count), sample_indices(unit_count, size, seed))


def certify_split(
    points: Array, sizes: Array, center: Array, seed: int
) -> tuple[SpectralCertificate, ...]:
    """Return certificates of the pilot units and of the others, each with all weights at 1."""
    is_pilot, parts = select_pilot(len(points), seed), []
    for mask in (is_pilot, ~is_pilot):
        weighting = Weighting.measure(points[mask], sizes[mask], np.ones(mask.sum()), center)
        parts.append(SpectralCertificate(center, sizes[mask], (weighting,)))
    return tuple(parts)


def verify_split(
    split: tuple[SpectralCertificate, ...], proof: SpectralCertificate, points: Array, seed: int
) -> Verification:
    """Check the result of `certify_split`, for a proof whose centre and sizes are verified."""
    is_pilot = select_pilot(len(points), seed)
    agrees = len(split) == 2 and all(
        np.array_equal(part.center, proof.center)
        and np.array_equal(part.sizes, proof.sizes[mask])
        and part.verify(points[mask])
        and np.all(part.weights == 1)
        and not part.filters
        for part, mask in zip(split, (is_pilot, ~is_pilot), strict=True)
    )
    return Verification.of("moments of the pilot units and of the others", agrees)
