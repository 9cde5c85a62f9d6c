"""Slabs that widen with one parameter, Q or rho, and the levels of that parameter."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_row_norms
from sdpmean._utils.validation import check_number
from sdpmean.certificates.slabs import compute_rounding_error

# The lowest level, in halvings of the scale: far below any statistical error.
MIN_LEVEL = -14
# A Gram matrix is faster to invert than the net. Below this relative eigenvalue it is too inexact.
_GRAM_TOLERANCE = 1e-12


class Levels(NamedTuple):
    """The values ``scale * 2^i`` of Q or rho, for i from `top` down to `floor`."""

    scale: float
    top: int
    floor: int

    def compute_values(self) -> dict[int, float]:
        """Return each level's value, widest first."""
        return {i: math.ldexp(self.scale, i) for i in range(self.top, self.floor - 1, -1)}

    def limit_to_resolution(self, growth: float, resolution: float) -> Levels:
        """Raise the floor above the levels whose half-width is close to the rounding error."""
        usable = [i for i, q in self.compute_values().items() if growth * q > 4 * resolution]
        return self._replace(floor=min(usable, default=self.top))


@dataclass(frozen=True, eq=False, repr=False)
class Bounds:
    """Slabs on a net, as a function from Q or rho to ``(lower, upper)``.

    Attributes
    ----------
    directions : ndarray of shape (m, d)
        The net.
    sizes : ndarray of shape (m,)
        Each direction's dual norm, by which its slab's width is multiplied.
    origin : ndarray of shape (d,)
        A robust centre, from which the sides were measured.
    sides : callable
        From Q or rho to the sides along unit directions, before they are widened.
    growth : float
        By how much each side moves out, for each unit of Q or rho.
    levels : Levels or None
        The default values for `search`.
    """

    directions: Array
    sizes: Array
    origin: Array
    sides: Callable[[float], tuple[Array, Array]]
    growth: float
    levels: Levels | None = None

    def __call__(self, value: float) -> tuple[Array, Array]:
        """Return the slabs ``lower <= directions @ x <= upper`` at one value of Q or rho.

        Parameters
        ----------
        value : float
            Q or rho, in the data's units.

        Returns
        -------
        tuple of ndarray of shape (m,)
            The lower and the upper bounds.
        """
        value = check_number("Q or rho", value, 0, math.inf, include_low=True)
        (low, high), width = self.sides(value), self.growth * value
        shift = self.directions @ self.origin
        return shift + self.sizes * (low - width), shift + self.sizes * (high + width)

    def __repr__(self) -> str:
        return f"Bounds({len(self.sizes)} slabs in {len(self.origin)} dimensions)"


def intersect_levels(bounds: Bounds, levels: Levels) -> Iterator[tuple[Array, Array]]:
    """Yield each level's slabs, intersected with all wider ones, since they may not be nested."""
    lower, upper = np.array(-np.inf), np.array(np.inf)
    for low, high in map(bounds, levels.compute_values().values()):
        lower, upper = np.maximum(lower, low), np.minimum(upper, high)
        yield lower, upper


def normalize_directions(bounds: Bounds) -> Array:
    """Return the directions, each of dual norm 1."""
    return bounds.directions / bounds.sizes[:, None]


def make_center_fitter(bounds: Bounds, basis: Array) -> Callable[[float], Array]:
    """Return the function from Q or rho to the least-squares fit to the closed slabs' centres.

    A whitening `basis` keeps the errors of high-variance directions out of low-variance ones.
    """

    @cache
    def invert_directions(mask: bytes) -> Callable[[Array], Array]:
        net = normalize_directions(bounds)[np.frombuffer(mask, bool)] @ basis.T
        norms = compute_row_norms(net)
        net /= norms[:, None]
        gram_inverse = np.linalg.pinv(net.T @ net, _GRAM_TOLERANCE, hermitian=True)
        return lambda centers: (centers / norms) @ net @ gram_inverse @ basis

    def fit_center(value: float) -> Array:
        low, high = bounds.sides(value)
        is_closed = np.isfinite(low) & np.isfinite(high)
        centers = (low[is_closed] + high[is_closed]) / 2
        return bounds.origin + invert_directions(is_closed.tobytes())(centers)

    return fit_center


def compute_required_widening(bounds: Bounds, point: Array) -> float:
    """Return the least rho at which slabs with fixed sides contain a point."""
    low, high = bounds.sides(0.0)
    products = normalize_directions(bounds) @ (point - bounds.origin)
    return float(np.maximum(low - products, products - high).max())


def choose_levels(bounds: Bounds, point: Array) -> Levels:
    """Return the levels from the narrowest that contains `point` down to the rounding error."""
    resolution = 1e-13 * np.abs(bounds.sides(0.0)[1]).max()
    resolution += compute_rounding_error(normalize_directions(bounds), bounds.origin).max()
    scale = max(compute_required_widening(bounds, point) * (1 + 1e-10), float(resolution))
    return Levels(scale, 0, MIN_LEVEL).limit_to_resolution(bounds.growth, resolution)
