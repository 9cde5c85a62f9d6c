"""The inequality behind the proven balls and ellipsoids, in the letters of docs/proof.md.

Nothing here reads data. The free parameters are chosen from the design and the bounds alone,
because the theorem holds only for parameters that were fixed before the data was seen.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from sdpmean._typing import Array

type Values = Array | float

# For each a, the least c with exp(y - c y^2) <= 1 + y + a y^2 for all y, rounded up.
LEAST_C = {
    **{1 / 3: 1 / 6, 0.4: 0.1246, 0.5: 0.0979, 0.7: 0.0761, 1.0: 0.0628, 1.5: 0.0531},
    **{3.0: 0.0429, 10.0: 0.0330, 100.0: 0.0236, 1e4: 0.0156},
}
# The pairs (a, c) to choose from. The least c is best for clean data, and a c near a / 2 is best
# under contamination.
INFLUENCE_PARAMETERS = [
    (a, c)
    for a, least in LEAST_C.items()
    for c in sorted({least, 2 * least, *(max(least, a * ratio) for ratio in (0.1, 0.3, 0.5))})
]
# Factors on the closed-form beta, which ignores the quadratic term and so is too small for small k.
_BETA_FACTORS = (0.6, 1.0, 1.6, 4.0)
_CANDIDATES = np.array(
    [(a, c, factor) for a, c in INFLUENCE_PARAMETERS for factor in _BETA_FACTORS]
).T[..., None, None]
# Without replaced units a larger c only adds to the radius.
_CLEAN_CANDIDATES = _CANDIDATES[:, np.isin(_CANDIDATES[1, :, 0, 0], [*LEAST_C.values()])]
# Factors on the closed-form z, which the truncated posterior and the quadratic term both lower.
_PLANNING_Z_FACTORS = 1.3 ** np.arange(-6, 3)
# Every z is valid, so it is searched for: on this range, and then in steps of 5% between the
# neighbours of the best grid point.
_Z_RANGE = 0.02, 1e5
_Z_GRID, _FINE_Z_GRID = np.geomspace(*_Z_RANGE, 40), np.geomspace(*_Z_RANGE, 80)
_REFINING_Z_FACTORS = 1.05 ** np.arange(-8, 9)


@dataclass(frozen=True)
class Design:
    """The units as they are known before their values are seen.

    Attributes
    ----------
    masses : ndarray
        s: each unit's number of rows or total weight, over the average.
    variance : float
        V: the second moments of the terms s (x - mu) add up to V times the covariance.
    corrupted : int
        o: the most units that can have been replaced.
    gaussian_moment, fourth_mass : float
        Q for a kurtosis of 3, and what Q gains for each further 1: the sum of the fourth powers
        of the masses of the rows or keys.
    """

    masses: Array
    variance: float
    corrupted: int
    gaussian_moment: float = math.nan
    fourth_mass: float = math.nan

    @cached_property
    def square_mass(self) -> float:
        """The sum of s^2."""
        return float(np.einsum("i,i", self.masses, self.masses))

    def bound_fourth_moment(self, kurtosis: float) -> float:
        """Return Q, the sum over the units of E <s (x - mu), u>^4 where the variance is 1."""
        return self.gaussian_moment + (kurtosis - 3) * self.fourth_mass


class Sums(NamedTuple):
    """What the inequality needs to know of one vector of weights w, or of each column's."""

    dropped_count: Values  # sum (1 - w)
    mass: Values  # sum w s
    square_mass: Values  # sum w s^2
    root_top: Values  # The square root of lmax(S), for S = sum w s^2 (x - m)(x - m)'.
    root_trace: Values  # The square root of Tr S.
    residual_norm: Values = 0.0  # |b|, for b = sum w s^2 (x - m), which is 0 for equal masses.
    offset: Values = 0.0  # The distance from m to the proof's centre; for a column, m itself.
    clean_mass: float = math.nan  # A lower bound on sum w s over the units that were not replaced.

    def divide_by(self, scale: float) -> Sums:
        """Return the sums of the data divided by `scale`."""
        return self._replace(
            root_top=self.root_top / scale,
            root_trace=self.root_trace / scale,
            residual_norm=self.residual_norm / scale,
        )


@dataclass(frozen=True)
class Inequality:
    """One choice of the theorem's parameters, or arrays of them that broadcast together."""

    design: Design
    log_term: float
    a: Values
    c: Values
    beta: Values

    @classmethod
    def plan(cls, design: Design, delta: float, top: float, trace: float) -> Inequality:
        """Return the parameters that give the least radius on typical data with these bounds."""
        unit_count, log_term = len(design.masses), -math.log(delta)
        kept_share = 1 - design.corrupted / unit_count
        sample_deviation = top**0.5 + (trace / unit_count) ** 0.5
        typical = Sums(
            dropped_count=design.corrupted,
            mass=kept_share * unit_count,
            square_mass=kept_share * design.square_mass,
            root_top=math.sqrt(kept_share * design.variance) * sample_deviation,
            root_trace=math.sqrt(kept_share * design.variance * trace),
        )
        a, c, factor = _CANDIDATES if design.corrupted else _CLEAN_CANDIDATES
        # With a Gaussian posterior and no quadratic term, the best beta and z have closed forms.
        cost = log_term + design.corrupted * (2 * compute_psi_floor(a) + compute_psi_ceiling(c))
        top_term = design.variance * a * top + c * typical.root_top**2
        trace_term = design.variance * a * trace + c * typical.root_trace**2
        beta = factor * np.sqrt(2 * trace_term * top_term / cost)
        z = np.sqrt(beta * cost / top_term) * _PLANNING_Z_FACTORS
        radii = cls(design, log_term, a, c, beta).solve_roots(typical, top, trace, z)
        best = np.argmin(radii.min(axis=-1))
        return cls(design, log_term, a[best].item(), c[best].item(), beta[best].item())

    @property
    def f(self) -> Values:
        """The cost of a dropped unit."""
        return compute_psi_floor(self.a)

    @property
    def cost(self) -> Values:
        """L + o (f + h): the cost of the level and of the replaced units."""
        return self.log_term + self.design.corrupted * (self.f + compute_psi_ceiling(self.c))

    def rescale(self, factor: Values) -> Inequality:
        """Return the parameters that suit variances `factor` times as large."""
        return replace(self, beta=self.beta * factor)

    def compute_radius(self, sums: Sums, top: Values, trace: Values) -> Array:
        """Return the least proven distance from the weighted mean; infinity if there is none.

        The arguments and beta broadcast to a shape (..., cases, 1). One z and one radius must
        serve all the cases, and the result has the shape (...).
        """
        z = self._search_z(sums, top, trace, _Z_GRID)
        return self.solve_roots(sums, top, trace, z * _REFINING_Z_FACTORS).min(axis=-1)

    def compute_prices(self, sums: Sums, top: float, trace: float) -> tuple[float, float]:
        """Return (r, p): dropping a unit y costs as much as p (r - |y|^2) more of lmax(S)."""
        z = self._search_z(sums, top, trace, _FINE_Z_GRID).item()
        max_square = self.beta * self.f / self.c
        return float(max_square), float(1 / (z * z + z * _compute_inverse_mills_ratio(z)))

    def solve_roots(self, sums: Sums, top: Values, trace: Values, z: Array) -> Array:
        """Return, for each z on the last axis, the least radius that every case excludes."""
        a, c, beta, design = self.a, self.c, self.beta, self.design
        r = _compute_inverse_mills_ratio(z)
        with np.errstate(all="ignore"):
            e1, v = (z + r) / np.sqrt(beta), (z * z + z * r) / beta
            e2 = v + 1 / beta
            top_term = a * design.variance * top + c * np.square(sums.root_top)
            trace_term = a * design.variance * trace + c * np.square(sums.root_trace)
            divergence = z * z / 2 + z * r - scipy.special.log_ndtr(z)
            cost = trace_term / beta + self.cost + self.f * sums.dropped_count
            constant = v * top_term + divergence + cost
            linear = sums.mass * e1 - 2 * c * e2 * sums.residual_norm
            smaller, larger = solve_quadratic(linear, c * sums.square_mass * e2, constant)
            least = np.atleast_2d(smaller).max(axis=-2)
            is_excluded = (least > 0) & (least < np.atleast_2d(larger).min(axis=-2))
            return np.where(is_excluded, least, np.inf)

    def _search_z(self, sums: Sums, top: Values, trace: Values, grid: Array) -> Array:
        return grid[self.solve_roots(sums, top, trace, grid).argmin(axis=-1)][..., None, None]


def solve_quadratic(linear: Values, quadratic: Values, constant: Values) -> tuple[Array, Array]:
    """Return both roots of ``linear R - quadratic R^2 = constant``; NaN if they are complex."""
    with np.errstate(invalid="ignore"):
        total = np.asarray(linear + np.sqrt(linear**2 - 4 * quadratic * constant))
    return 2 * constant / total, total / (2 * quadratic)


def compute_psi_floor(a: Values) -> Values:
    """Return f: the influence function psi is at least -f."""
    return -np.log1p(-1 / (4 * a))


def compute_psi_ceiling(c: Values) -> Values:
    """Return h: psi is at most h."""
    return 1 / (4 * c)


def _compute_inverse_mills_ratio(z: Values) -> Array:
    return np.exp(-z * z / 2) / (math.sqrt(2 * math.pi) * scipy.special.ndtr(z))
