"""The slab certificate: a point inside every slab, and proof that narrower ones hold none."""

from dataclasses import dataclass

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import EPS, compute_row_norms, divide_or_zero, normalize_rows
from sdpmean.certificates.verification import Verification

# A point may miss a slab by this share of its width, which a solver's refinement step attains.
_WIDTH_TOLERANCE = 1e-9
# Directions count as linearly dependent below this relative singular value.
_RANK_TOLERANCE = 1e-11
# A Farkas vector is rejected if exact cancellation changes it by more than this share.
_MAX_REPAIR = 1e-6


@dataclass(frozen=True)
class Level:
    """One step of the 2^i search.

    Attributes
    ----------
    level : int
        The exponent i.
    width : float
        The half-width that this level gives a slab of unit normal, beyond any fixed part.
    feasible : bool
        Whether this level's slabs, intersected with all wider levels', share a point.
    """

    level: int
    width: float
    feasible: bool


@dataclass(frozen=True, eq=False, repr=False)
class SlabCertificate:
    """Proof that a point lies in every slab, and that the next narrower level is empty.

    It covers the net in `directions`, not the whole sphere.

    Attributes
    ----------
    center : ndarray of shape (d,)
        The point.
    directions : ndarray of shape (m, d)
        The net.
    lower, upper : ndarray of shape (m,)
        The bounds on ``directions @ center`` at the narrowest level that is not empty.
    farkas : ndarray of shape (m,) or None
        Weights, of absolute sum 1, under which the directions cancel but the next level's bounds
        do not: positive on lower bounds and negative on upper ones. None if the search reached
        its floor.
    empty_lower, empty_upper : ndarray of shape (m,) or None
        The bounds of that next level.
    history : tuple of Level
        The search, widest level first.
    """

    center: Array
    directions: Array
    lower: Array
    upper: Array
    farkas: Array | None
    empty_lower: Array | None
    empty_upper: Array | None
    history: tuple[Level, ...]

    @property
    def conflicts(self) -> Array:
        """The indices of the directions that cannot all be met at the next level."""
        if self.farkas is None or self.empty_lower is None or self.empty_upper is None:
            return np.empty(0, int)
        return np.flatnonzero((self.farkas != 0) | (self.empty_lower > self.empty_upper))

    def verify(self, points: object = None) -> Verification:
        """Check the point and the emptiness against the stored bounds, with no solver.

        Parameters
        ----------
        points : None
            Not accepted: `Estimate.verify` rebuilds the bounds from the data.

        Returns
        -------
        Verification
            Truthy only if both claims hold, up to rounding.
        """
        if points is not None:
            raise TypeError("to check slabs against data, call fit.verify(X), which rebuilds them")
        m, next_level = len(self.lower), (self.farkas, self.empty_lower, self.empty_upper)
        has_empty_level = any(part is not None for part in next_level)
        vectors = (self.lower, self.upper, *(next_level if has_empty_level else ()))
        is_complete = (
            self.directions.shape == (m, *self.center.shape)
            and all(np.shape(vector) == (m,) for vector in vectors)
            and [level.feasible for level in self.history]
            == [True] * max(len(self.history) - has_empty_level, 1) + [False] * has_empty_level
        )
        verification = Verification.of(
            "the certificate is complete, and matches its history", is_complete
        )
        if not verification:
            return verification
        is_contained = is_inside(self.directions, self.lower, self.upper, self.center)
        verification += Verification.of("the point lies in every slab", is_contained, f"{m} slabs")
        if self.farkas is None or self.empty_lower is None or self.empty_upper is None:
            return verification
        widening = compute_proven_widening(
            self.directions, self.empty_lower, self.empty_upper, self.farkas
        )
        return verification + Verification.of(
            "the next level is empty", widening > 0, f"by {widening:.3g}"
        )

    def __repr__(self) -> str:
        return f"SlabCertificate({self.describe()})"

    def describe(self, points: str = "points") -> str:
        """Return the claim as text.

        Parameters
        ----------
        points : str
            The name of the certified points. This claim does not use it.
        """
        stop_reason = "the search reached its floor"
        if self.farkas is not None:
            stop_reason = f"at half the width, {len(self.conflicts)} of them conflict"
        count = len(self.lower)
        return f"lies in the slabs of {count} directions (the net, not the sphere); {stop_reason}"


def compute_rounding_error(directions: Array, point: Array) -> Array:
    """Return the rounding error of each product in ``directions @ point``."""
    return 4 * EPS * (np.abs(directions) @ np.abs(point))


def compute_violations(directions: Array, lower: Array, upper: Array, point: Array) -> Array:
    """Return by how much the point misses each slab, beyond rounding."""
    products, width = directions @ point, upper - lower
    finite_width = np.where(np.isfinite(width), np.abs(width), 0)
    tolerance = compute_rounding_error(directions, point) + _WIDTH_TOLERANCE * finite_width
    return np.maximum(lower - products, products - upper) - tolerance


def is_inside(directions: Array, lower: Array, upper: Array, point: Array) -> bool:
    """Return whether the point lies in every slab, up to rounding."""
    return bool(np.all(compute_violations(directions, lower, upper, point) <= 0))


def repair_farkas(directions: Array, weights: Array, support: Array) -> Array:
    """Return the nearest weights on the slabs in a mask under which the directions cancel."""
    repaired = np.zeros(len(weights))
    # With rows and columns at unit scale, a column in small units is not mistaken for zero.
    active = divide_or_zero(directions[support], np.abs(directions[support]).max(axis=0, initial=0))
    norms = compute_row_norms(active)
    normals, scaled_weights = normalize_rows(active), weights[support] * norms
    repaired[support] = divide_or_zero(
        scaled_weights - normals @ np.linalg.lstsq(normals, scaled_weights, _RANK_TOLERANCE)[0],
        norms,
    )
    return repaired


def compute_proven_widening(directions: Array, lower: Array, upper: Array, farkas: Array) -> float:
    """Return a widening that the slabs provably need before they meet; positive if they are empty.

    If sum y_j v_j = 0, then any x has 0 = sum y_j <v_j, x>, which is at least the sum of y_j
    times the lower bound where y_j > 0 and the upper bound where y_j < 0.
    """
    crossing = float((lower - upper).max()) / 2
    if not np.isfinite(farkas).all() or not farkas.any():
        return crossing
    weights = repair_farkas(directions, farkas, farkas != 0)
    total = np.abs(weights).sum()
    if np.abs(weights - farkas).sum() > _MAX_REPAIR * total:
        return min(crossing, 0.0)
    active = weights != 0
    terms = weights[active] * np.where(weights > 0, lower, upper)[active]
    return max(crossing, float((terms.sum() - 4 * EPS * np.abs(terms).sum()) / total))
