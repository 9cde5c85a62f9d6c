"""The centrality certificate, and both bounds on the smallest certifiable radius.

Write y_i for the points less the centre. For any c_i >= 0, (1 + c_i (<y_i, u>/r - 1))^2 is at
least 1 wherever <y_i, u> >= r. Summed over i, these squares are a quadratic form in (1, u), so
the number of such points is at most the top eigenvalue of F'F, for any theta in (0, 1) and

    F = [ (1 - c) / sqrt(theta) | diag(c) Y / (r sqrt(1 - theta)) ].
"""

from dataclasses import dataclass

import numpy as np

from sdpmean._data.conversion import read_table, to_dense
from sdpmean._typing import Array, TableLike
from sdpmean._utils.linalg import TINY, compute_psd_factor, compute_smaller_gram
from sdpmean._utils.validation import floor_fraction
from sdpmean.certificates.verification import Verification

# Counts are whole numbers, so any bound below allowed + 1 proves the claim. The radius is fitted to
# allowed + 1/2, and `verify` lets rounding add this much.
_RELATIVE_COUNT_ERROR, _MAX_COUNT_ERROR = 1e-4, 0.25
# The line search zooms in on a logarithmic grid, to three digits of a flat minimum.
_GRID, _GRID_RADII = np.linspace(-1, 1, 41), (20, 1, 0.05)
# The claim divides by theta.
_MIN_THETA = 1e-9
# The relative gaps at which a lower bound is tried, eight to a decade.
_TRIAL_GAPS = np.geomspace(1e-7, 0.99, 57)


@dataclass(frozen=True, eq=False, repr=False)
class CentralityCertificate:
    """Proof that in no direction do more than `fraction` of the points lie beyond `radius`.

    Attributes
    ----------
    center : ndarray of shape (d,)
        The point from which the radius is measured.
    radius : float
        The certified radius.
    fraction : float
        The share of points that may lie beyond it.
    multipliers : ndarray of shape (k,)
        One non-negative number per point: near 1 for a point that the proof counts as close,
        and near 0 for one that it counts as far.
    theta : float
        The split, in (0, 1), between the constant and the linear part of the proof.
    lower_bound : float
        The solve's own lower bound on the least radius that the program can certify; 0 if there
        was no solve. Its witness is not kept, so it is a report and not part of the claim.
    direction : ndarray of shape (d,)
        A unit vector along which the points extend farthest; zero at radius 0. A guide for
        inspection that the proof does not use.
    """

    center: Array
    radius: float
    fraction: float
    multipliers: Array
    theta: float
    lower_bound: float
    direction: Array

    @property
    def allowed(self) -> int:
        """The number of points that may lie beyond the radius."""
        return compute_allowed_count(self.fraction, len(self.multipliers))

    def verify(self, points: TableLike) -> Verification:
        """Check the claim from the points, with one eigenvalue and no solver.

        Parameters
        ----------
        points : array-like of shape (k, d)
            The points that were certified; for a fit, ``fit.block_means(X)``.

        Returns
        -------
        Verification
            Truthy only if the claim is proved.
        """
        points = to_dense(read_table(points, "points").values)
        c, shape = self.multipliers, (*self.multipliers.shape, *self.center.shape)
        outcome = Verification.of(
            "shape", points.shape == shape, f"{points.shape} points, certified {shape}"
        ) + Verification.of(
            "witness in range",
            np.all(c >= 0)
            and 0 < self.theta < 1
            and 0 <= self.lower_bound <= self.radius
            and 0 <= self.fraction < 1,
            "multipliers >= 0, 0 < theta < 1, radius >= lower_bound >= 0",
        )
        if not outcome:
            return outcome
        with np.errstate(all="ignore"):
            bound = self._compute_count_bound(points - self.center)
        budget = self.allowed + 0.5
        limit = budget + min(_MAX_COUNT_ERROR, _RELATIVE_COUNT_ERROR * budget)
        detail = f"at most {bound:.6g} of {len(c)} in any direction, where {self.allowed} may be"
        return outcome + Verification.of("points beyond the radius", bound <= limit, detail)

    def __repr__(self) -> str:
        return f"CentralityCertificate({self.describe()})"

    def describe(self, points: str = "points") -> str:
        """Return the claim in words."""
        return (
            f"in no direction do more than {self.allowed} of the {len(self.multipliers)} {points} "
            f"lie beyond {self.radius:.4g}"
        )

    def _compute_count_bound(self, offsets: Array) -> float:
        if self.radius == 0:
            return float(np.count_nonzero(offsets.any(axis=1)))
        c = self.multipliers
        factor = np.empty((len(c), 1 + offsets.shape[1]))
        factor[:, 0] = (1 - c) / np.sqrt(self.theta)
        np.multiply(offsets, c[:, None], out=factor[:, 1:])
        factor[:, 1:] /= self.radius * np.sqrt(1 - self.theta)
        gram = compute_smaller_gram(factor)
        return float(np.linalg.eigvalsh(gram)[-1]) if np.isfinite(gram).all() else np.inf


def compute_allowed_count(fraction: float, k: int) -> int:
    """Return how many of k points make up at most this fraction."""
    return min(floor_fraction(fraction, k), k - 1)


def compute_proven_radius(points: Array, c: Array, budget: float) -> tuple[float, float, Array]:
    """Return the least radius that multipliers prove, its theta, and the widest direction.

    With B = diag(c) Y and a = 1 - c, the bound holds when [a | B]'[a | B] <= diag(t, s I), where
    t = budget * theta and s = radius^2 * (budget - t). Each s has a least t, by a Schur
    complement, which leaves a search along one line.
    """
    with np.errstate(all="ignore"):
        scaled, shortfall = c[:, None] * points, 1 - c
        gram = scaled.T @ scaled
        if not np.isfinite(gram).all():
            return np.inf, 0.5, np.zeros(points.shape[1])
        squares, axes = np.linalg.eigh(gram)
        couplings = (shortfall @ scaled @ axes) ** 2
        exponent, spent = 0.0, shortfall @ shortfall
        for grid_radius in _GRID_RADII:
            exponents = exponent + grid_radius * _GRID
            s = squares[-1] * (1 + np.exp(exponents))
            t = np.maximum(
                spent + (couplings / (s[:, None] - squares)).sum(axis=1), _MIN_THETA * budget
            )
            radii = np.where(t < budget, np.sqrt(s / (budget - t)), np.inf)
            best = radii.argmin()
            exponent = exponents[best]
    return float(radii[best]), float(t[best] / budget), axes[:, -1]


def compute_attained_counts(points: Array, moments: Array, radii: Array) -> Array:
    """Return the relaxed count that a positive semidefinite moment matrix attains at each radius.

    No multipliers can prove a radius at which this count exceeds the budget. Each point adds
    Cantelli's bound on the chance that a random direction with these moments puts it beyond.
    """
    spread = moments.trace() - moments[0, 0]
    mean = points @ moments[1:, 0] / np.sqrt(moments[0, 0] * spread)
    variance = np.maximum(np.vecdot(points @ moments[1:, 1:], points) / spread - mean**2, TINY)
    shortfall = np.maximum(radii[:, None] - mean, 0)
    return (variance / (variance + shortfall**2)).sum(axis=1)


def compute_radius_lower_bound(points: Array, moments: Array, budget: float, upper: float) -> float:
    """Return a radius, close under `upper` if possible, that no multipliers can prove."""
    factor = compute_psd_factor(moments)
    moments = factor @ factor.T
    if not moments[0, 0] * moments.diagonal()[1:].max() > 0:
        return 0.0
    radii = upper * (1 - _TRIAL_GAPS)
    too_small = compute_attained_counts(points, moments, radii) >= budget
    return float(radii[too_small].max(initial=0.0))
