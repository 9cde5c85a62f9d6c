"""Confidence sets that work with NumPy vectors and inside CVXPY problems."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from sdpmean._data.convex_set import ConvexSet
from sdpmean._typing import Array, Columns
from sdpmean._utils.linalg import EPS, compute_norm, compute_row_norms, divide_or_zero

if TYPE_CHECKING:
    import cvxpy as cp

# In units of the set's size: how far a point may lie off a flat set, and beyond the boundary.
_FLATNESS_TOLERANCE, _BOUNDARY_TOLERANCE = 1e-6, 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class ConfidenceSet(ConvexSet):
    """The points ``center + scales * (u @ axes)`` for u in a unit ball.

    Attributes
    ----------
    center : ndarray of shape (d,)
        The centre, which is the fit's location.
    scales : ndarray of shape (d,)
        A factor for each column.
    axes : ndarray of shape (r, d) or None
        Orthogonal semi-axes, in units of `scales`. None stands for the identity.
    shape : {"ellipsoid", "ball", "box"}
        u ranges over the cube for a box, and over the Euclidean ball otherwise.
    kind : {"proven", "calibrated"}
        Whether the coverage is a theorem under the user's assumption, or an
        approximation that simulations support.
    level : float
        The nominal coverage.
    columns : tuple or None
        The column names. A pandas Series is matched to them by its labels.
    unit : str or None
        The physical unit, if X had one. A point in another unit is refused.
    """

    center: Array
    scales: Array
    axes: Array | None
    shape: str
    kind: Literal["proven", "calibrated"]
    level: float
    columns: Columns = None
    unit: str | None = None

    @property
    def half_widths(self) -> Array:
        """How far the set extends from its centre along each column."""
        return self.scales if self.axes is None else self.scales * compute_row_norms(self.axes.T)

    @property
    def radius(self) -> float:
        """The greatest distance from the centre to a point of the set."""
        if self.axes is not None:
            return float(np.linalg.norm(self.geometry, 2))
        return compute_norm(self.scales) if self.shape == "box" else float(self.scales.max())

    @property
    def geometry(self) -> Array:
        """The matrix G, of shape (d, r), such that the set is ``center + G @ u``."""
        return np.diag(self.scales) if self.axes is None else (self.axes * self.scales).T

    def _contains_point(self, point: Array) -> bool:
        offset = point - self.center
        offset[np.abs(offset) <= 4 * EPS * np.abs(self.center)] = 0
        if offset[self.scales == 0].any():
            return False
        if self.axes is not None:
            scaled = divide_or_zero(offset, self.scales)
            residual = scaled - (self._inverse_axes @ scaled) @ self.axes
            if compute_norm(residual) > _FLATNESS_TOLERANCE:
                return False
        return self.gauge(offset) <= 1 + _BOUNDARY_TOLERANCE

    def gauge(self, offset: Array) -> float:
        """Return the factor by which the set must grow to reach an offset from its centre.

        Parameters
        ----------
        offset : ndarray of shape (d,)
            The offset. Its part in directions where the set is flat is ignored.

        Returns
        -------
        float
            At most 1 for an offset that stays inside.
        """
        u = divide_or_zero(offset, self.scales)
        u = u if self.axes is None else self._inverse_axes @ u
        return float(np.abs(u).max()) if self.shape == "box" else compute_norm(u)

    def _build_constraints(self, offset: cp.Expression) -> list[cp.Constraint]:
        import cvxpy as cp

        u = cp.multiply(divide_or_zero(1.0, self.scales), offset)
        flat = [offset[self.scales == 0] == 0] if not self.scales.all() else []
        if self.axes is not None:
            # Inverting thin axes would give the solver coefficients of very different sizes.
            scaled, u = u, cp.Variable(len(self.axes))
            flat.append(scaled[self.scales > 0] == u @ self.axes[:, self.scales > 0])
        return [cp.norm(u, "inf" if self.shape == "box" else 2) <= 1, *flat]

    def __repr__(self) -> str:
        return (
            f"ConfidenceSet({self.kind} {100 * self.level:g}% {self.shape}, "
            f"d={len(self.center)}, radius={self.radius:.4g})"
        )

    @property
    def _inverse_axes(self) -> Array:
        axes = np.asarray(self.axes)
        return axes / np.vecdot(axes, axes)[:, None]

    def _compute_extent(self, w: Array) -> float:
        image = self.scales * w if self.axes is None else w @ self.geometry
        return float(np.abs(image).sum()) if self.shape == "box" else compute_norm(image)

    def _build_extent(self, w: cp.Expression) -> cp.Expression:
        import cvxpy as cp

        image = cp.multiply(self.scales, w) if self.axes is None else self.geometry.T @ w
        return cp.norm(image, 1 if self.shape == "box" else 2)
