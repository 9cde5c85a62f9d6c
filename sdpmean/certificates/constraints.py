"""Feasibility of a location under conic constraints, checked at each row's own scale."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy
from numpy.typing import ArrayLike

from sdpmean._typing import Array
from sdpmean.certificates.verification import Verification

if TYPE_CHECKING:
    import cvxpy as cp
    from scipy.sparse import csr_array

# A row may be violated by what these errors in its variables could cause: a share of each scale
# for the solver's tolerance, and a share of each value for rounding.
SCALE_TOLERANCE = 1e-7
_ROUNDING_TOLERANCE = 1e-12
# On a curved boundary an interior-point method keeps fewer digits of each value.
_CURVED_TOLERANCE = 1e-9
LINEAR_CONES = ("zero", "nonnegative")


@dataclass(frozen=True, eq=False, repr=False)
class ConstraintCertificate:
    """A location meets constraints, since ``matrix @ x + offset`` lies in a product of cones.

    x is the location followed by `auxiliary`. That the location is the nearest is not claimed.

    Attributes
    ----------
    matrix : scipy.sparse.csr_array of shape (m, d + p)
        The coefficients, in the data's units.
    offset : ndarray of shape (m,)
        The constants.
    cone_types : tuple of str
        "zero", "nonnegative", "power", "exponential" or "semidefinite", for each run of rows.
    cone_sizes : ndarray
        The number of rows in each cone.
    exponents : ndarray of shape (m,)
        In a power cone, the product of the rows raised to their positive exponents bounds the norm
        of the rows of exponent 0. A second-order cone is a special case.
    auxiliary : ndarray of shape (p,)
        The values of the other variables.
    scales : ndarray of shape (d + p,)
        Each variable's unit of tolerance; for the location, the standard errors.
    """

    matrix: csr_array
    offset: Array
    cone_types: tuple[str, ...]
    cone_sizes: Array
    exponents: Array
    auxiliary: Array
    scales: Array

    def verify(self, location: ArrayLike) -> Verification:
        """Check every row to within 1e-7 of its own variables' scales, with no solver.

        Parameters
        ----------
        location : array-like of shape (d,)
            The point.

        Returns
        -------
        Verification
            Truthy only if the point meets every constraint.
        """
        x = np.append(np.asarray(location, dtype=np.float64), self.auxiliary)
        row_counts = {len(self.offset), len(self.exponents), int(self.cone_sizes.sum())}
        is_valid = (
            row_counts == {self.matrix.shape[0]}
            and len(self.cone_types) == len(self.cone_sizes)
            and len(x) == len(self.scales) == self.matrix.shape[1]
            and np.isfinite(np.append(x, self.scales)).all()
        )
        if not is_valid:
            return Verification.of("constraints", False, "a shape differs or a value is not finite")
        slack, tolerance = self.matrix @ x + self.offset, self.compute_tolerances(x)
        violated = [
            f"the {cone_type} cone in rows {rows.start} to {rows.stop - 1} is violated"
            for cone_type, rows in self.iter_cones()
            if not is_in_cone(cone_type, slack[rows], tolerance[rows], self.exponents[rows])
        ]
        return Verification.of("constraints", not violated, violated[0] if violated else "")

    def compute_tolerances(self, x: Array) -> Array:
        """Return the violation that each row is allowed.

        Parameters
        ----------
        x : ndarray of shape (d + p,)
            The location, followed by the other variables.

        Returns
        -------
        ndarray of shape (m,)
            In each row's own units.
        """
        is_linear = np.repeat(np.isin(self.cone_types, LINEAR_CONES), self.cone_sizes)
        relative = np.where(is_linear, _ROUNDING_TOLERANCE, _CURVED_TOLERANCE)
        magnitudes = abs(self.matrix)
        sizes = magnitudes @ np.abs(x) + np.abs(np.nan_to_num(self.offset))
        return SCALE_TOLERANCE * (magnitudes @ self.scales) + relative * sizes

    def iter_cones(self) -> Iterator[tuple[str, slice]]:
        """Yield each cone's type and its rows."""
        stops = self.cone_sizes.cumsum()
        for cone_type, size, stop in zip(self.cone_types, self.cone_sizes, stops, strict=True):
            yield cone_type, slice(stop - size, stop)

    def __repr__(self) -> str:
        return f"ConstraintCertificate({len(self.offset)} conic rows)"


def read_constraints(given: object) -> tuple[cp.Constraint, ...]:
    """Return one constraint or several as a tuple, if each is a convex CVXPY constraint."""
    import cvxpy as cp

    items = tuple(given) if isinstance(given, Iterable) else (given,)
    for index, item in enumerate(items):
        if not isinstance(item, cp.Constraint):
            raise TypeError(f"constraints[{index}] must be a CVXPY constraint: got {item!r:.60}")
        is_integer = cp.Problem(cp.Minimize(0), [item]).is_mixed_integer()
        if is_integer or isinstance(item, cp.FiniteSet) or not item.is_dcp():
            raise ValueError(
                f"constraints[{index}] is not convex by CVXPY's rules (DCP), or has an integer "
                "variable or a FiniteSet"
            )
    return items


def get_triangle_indices(size: int) -> tuple[Array, Array]:
    """Return the matrix entry of each row of a semidefinite cone with this many rows."""
    return np.tril_indices(math.isqrt(2 * size))


def is_in_cone(cone_type: str, slack: Array, tolerance: Array, exponents: Array) -> bool:
    """Return whether the slack is in a cone, once each entry has moved within its tolerance."""
    upper = slack + tolerance
    match cone_type:
        case "zero":
            return bool(np.all(np.abs(slack) <= tolerance))
        case "nonnegative":
            return bool(np.all(upper >= 0))
        case "power":
            bases = exponents > 0
            norm = math.hypot(*np.maximum(np.abs(slack) - tolerance, 0)[~bases])
            return bool(upper[bases].min() >= 0 and np.prod(upper**exponents) >= norm)
        case "exponential":
            # y exp(x / y) <= z, which is not monotone in y.
            y = np.array([max(slack[1] - tolerance[1], 0), upper[1]])
            return bool(scipy.special.rel_entr(y, upper[2]).min() <= tolerance[0] - slack[0])
        case "semidefinite":
            # Entries off the diagonal are stored times sqrt(2). The matrix gets a unit diagonal.
            i, j = get_triangle_indices(len(slack))
            roots = np.sqrt(np.where(upper > 0, upper, 1)[i == j])
            units = roots[i] * roots[j] * np.where(i == j, 1, math.sqrt(2))
            triangle = np.zeros((len(roots), len(roots)))
            triangle[i, j] = np.where(i == j, upper, slack) / units
            allowed = min(np.linalg.norm((tolerance / units)[i != j]), len(roots) * SCALE_TOLERANCE)
            return bool(upper[i == j].min() >= 0 and np.linalg.eigvalsh(triangle)[0] >= -allowed)
    return False
