"""Clipped means of standardized rows, and the blend of them with the least estimated error.

Each candidate is a Huber M-estimator, one Newton step from the columns' medians. They are combined
by Mallows model averaging, in units of each column's standard error.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import (
    apply_to_columns,
    compute_clip_factors,
    compute_principal_axes,
    divide_or_zero,
)
from sdpmean._utils.robust import measure_asymmetry, subsample_rows
from sdpmean.solvers._drivers.quadratic import find_best_blend
from sdpmean.solvers.protocol import SolverDispatcher

# The shares of the rows that the candidates clip, from nearly the mean to nearly a median.
_CLIPPED_SHARES = np.array([0.05, 0.22, 0.7])
# Where the cell candidates clip, in robust scales: about 5% and 22% of a t(3) column.
CELL_LIMITS = np.array([2.3, 1.07])
# A candidate has to save this share of the variance. Light-tailed data then gets exactly its
# sample mean, and daily returns a bias of 0.3 standard errors, where 0.01 gives 0.4.
_MIN_VARIANCE_SAVING = 0.05
# A symmetric column moves at most this many standard errors of the move, since a longer move is
# mostly bias. In a one-sided column, such as one of rare events, all of it is, so the limit is 0.
_MAX_SHIFT_STD_ERRORS = 3.0
# A candidate is summed over all rows only if it has this part of the pilot's clipped share.
_MIN_PILOT_SHARE = 0.15
# The Hessians come from this many cells, or from this many rows if that is more.
_HESSIAN_CELLS, _MIN_HESSIAN_ROWS = 2**17, 64
# The least share of the curvature that clipping may leave, which bounds a Newton step.
_MIN_CURVATURE = 0.1


@dataclass(frozen=True)
class Candidates:
    """The plain mean, then means of clipped rows, then means of clipped cells.

    Attributes
    ----------
    radii, cell_limits : ndarray of shape (j,) and (k,)
        Where the rows and the cells are clipped, in standard units.
    axes : ndarray of shape (r, d)
        The principal axes of the rows' directions.
    axis_gains : ndarray of shape (j, r)
        What each row candidate's inverse Hessian adds along those axes.
    gains : ndarray of shape (1 + j + k, d)
        The inverse Hessians apart from that.
    column_gains : ndarray of shape (1 + j + k, d)
        The inverse Hessians' whole effect on each column's covariance with the plain mean.
    balances : ndarray of shape (d,)
        How symmetric the bulk of each column is, from 0 to 1.
    bulk_scales : ndarray of shape (d,)
        The root mean square of each column's clipped cells, which its outliers do not inflate.
    """

    radii: Array
    cell_limits: Array
    axes: Array
    axis_gains: Array
    gains: Array
    column_gains: Array
    balances: Array
    bulk_scales: Array

    @classmethod
    def fit(
        cls, points: Array, norms: Array, weights: Array, tail_radius: float, cell_limits: Array
    ) -> Self:
        """Choose the radii and measure the Hessians, on a pilot sample in standard units."""
        # A row at the centre is never clipped, so it does not count toward a share.
        ordered = np.sort(norms[(norms > 0) & (weights > 0)])
        ranks = ((1 - _CLIPPED_SHARES) * len(ordered)).astype(int)
        radii = np.minimum(
            [tail_radius, *(ordered[ranks] if len(ordered) else ranks + 1)], tail_radius
        )
        radii *= 1 + 1e-6  # Rows that tie with a radius stay unclipped, however they round.

        shares, magnitudes = weights / (weights.sum() or 1.0), np.abs(points)
        cell_slopes = [1 - shares @ (magnitudes > limit) for limit in cell_limits]
        factors = compute_clip_factors(norms, radii[:, None])
        row_slopes = np.outer(factors @ shares, np.ones(points.shape[1]))
        gains = 1 / np.maximum(
            np.vstack([np.ones(points.shape[1]), row_slopes, *cell_slopes]), 1e-3
        )

        size = max(_HESSIAN_CELLS // points.shape[1], _MIN_HESSIAN_ROWS)
        rows = subsample_rows(np.arange(len(points)), size)
        directions = divide_or_zero(points[rows], norms[rows, None])
        axes = compute_principal_axes(directions)[1]
        squared_cosines, factors = (directions @ axes.T) ** 2, factors[:, rows]
        clipped_shares = factors * shares[rows]
        # A clipped row has no curvature along its own direction.
        losses = divide_or_zero(
            (clipped_shares * (factors < 1)) @ squared_cosines, clipped_shares.sum(axis=1)[:, None]
        )
        excess = 1 / np.maximum(1 - losses, _MIN_CURVATURE) - 1
        moments = (clipped_shares * shares[rows] * norms[rows] ** 2) @ squared_cosines
        column_excess = divide_or_zero((moments * excess) @ axes**2, moments @ axes**2)
        column_gains = gains.copy()
        column_gains[1 : 1 + len(radii)] *= 1 + column_excess
        bulk = points.clip(-CELL_LIMITS[0], CELL_LIMITS[0])
        balances, bulk_scales = 1 - measure_asymmetry(bulk), np.sqrt(shares @ bulk**2)
        return cls(radii, cell_limits, axes, excess, gains, column_gains, balances, bulk_scales)

    def keep_used(self, coefficients: Array) -> Self:
        """Return the cell candidates that a blend uses, and the row candidates if it uses any."""
        row_shares, cell_shares = np.split(coefficients[1:], [len(self.radii)])
        min_share = _MIN_PILOT_SHARE * (1 - coefficients[0])
        keeps_rows = np.full(len(row_shares), row_shares.sum() > min_share)
        keeps_cells = cell_shares > min_share
        is_kept = np.concatenate([[True], keeps_rows, keeps_cells])
        return replace(
            self,
            radii=self.radii[keeps_rows],
            cell_limits=self.cell_limits[keeps_cells],
            axis_gains=self.axis_gains[keeps_rows],
            gains=self.gains[is_kept],
            column_gains=self.column_gains[is_kept],
        )

    def compute_row_factors(self, norms: Array) -> Array:
        """Return the factor on each row, for the plain mean and for each row candidate."""
        with np.errstate(divide="ignore", over="ignore"):
            factors = np.append(np.inf, self.radii)[:, None] * (1 / norms)
        return np.minimum(factors, 1, out=factors)

    def compute_sums(
        self, offsets: Array, norms: Array, weights: Array, scales: Array
    ) -> tuple[Array, Array]:
        """Return each candidate's weighted sum of clipped offsets, and each row candidate's weight.

        `scales` holds the standard units, in the units of the offsets. Both add up across chunks.
        The offsets are clipped in place, at each of the descending cell limits in turn.
        """
        row_weights = self.compute_row_factors(norms)
        row_weights *= weights
        # One product per candidate is several times as fast as one product of thin matrices.
        sums = [candidate_weights.dot(offsets) for candidate_weights in row_weights]
        for limit in self.cell_limits:
            apply_to_columns(np.minimum, offsets, limit * scales, offsets)
            sums.append(
                weights.dot(apply_to_columns(np.maximum, offsets, -limit * scales, offsets))
            )
        return np.array(sums), row_weights.sum(axis=1)

    def compute_covariances(
        self, points: Array, norms: Array, squared_weights: Array, means: Array
    ) -> Array:
        """Return, for each column, the covariance of each candidate's mean with the plain mean."""
        deviations = points - means[0]
        row_weights = squared_weights * self.compute_row_factors(norms)
        products = [row_weights @ (points * deviations)]
        for limit in self.cell_limits:
            products.append(squared_weights @ (points.clip(-limit, limit) * deviations))
        return (np.vstack(products) - means * (squared_weights @ deviations)) * self.column_gains

    def choose(
        self, means: Array, covariances: Array, solver: SolverDispatcher
    ) -> tuple[Array, Array, Array]:
        """Return the coefficients, the blend, and the plain mean's standard errors."""
        steps, row_candidates = means * self.gains, slice(1, 1 + len(self.radii))
        steps[row_candidates] += (steps[row_candidates] @ self.axes.T * self.axis_gains) @ self.axes
        errors = np.sqrt(np.maximum(covariances[0], 0))
        if not (varying_count := np.count_nonzero(errors)):
            return np.eye(len(steps))[0], steps[0], errors

        moves = divide_or_zero(steps - steps[0], errors)
        savings = divide_or_zero(covariances[0] - covariances, errors**2)
        credits = savings.sum(axis=1) / varying_count
        credits[1:] -= 2 * _MIN_VARIANCE_SAVING
        coefficients = find_best_blend(moves / np.sqrt(varying_count), credits, solver)
        # The program minimises the average over the columns, which says little about any one.
        # A move is cut to a limit, and one beyond twice the limit fades out.
        move, noise = coefficients @ moves, np.sqrt(np.maximum(coefficients @ savings, 0))
        limits = _MAX_SHIFT_STD_ERRORS * noise * np.sqrt(self.balances)
        allowed = np.minimum(divide_or_zero(limits, np.abs(move)), 1)
        return coefficients, steps[0] + errors * move * allowed * np.minimum(2 * allowed, 1), errors
