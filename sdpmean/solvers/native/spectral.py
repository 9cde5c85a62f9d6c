"""A primal-dual interior-point method for spectral reweighting.

Each weight moves the slack S = level * I - sum w_i y_i y_i' by a rank-one matrix, so the Newton
system is one Hadamard product of side k + 1.
"""

import numpy as np

from sdpmean._typing import Array
from sdpmean.certificates.eigenvalue import compute_dual_bound, compute_top_eigenvalue
from sdpmean.problems import Solution, SpectralProblem
from sdpmean.solvers.native.interior import (
    Change,
    InteriorPoint,
    solve_factored,
    symmetrize,
)

# The first level overstates the top eigenvalue by this factor, to start well inside the cone.
_INITIAL_MARGIN = 1.5
# Newton's system has one row per point. It is cheap up to a fixed count, competitive up to a count
# per column, and too large for memory beyond the last.
_CHEAP_POINT_COUNT, _MAX_POINTS_PER_COLUMN, _MAX_POINT_COUNT = 256, 4, 2500


def suits_newton(points: Array) -> bool:
    """Return whether a Newton step here costs little more than a few first-order ones."""
    k, d = points.shape
    return k <= max(_CHEAP_POINT_COUNT, min(_MAX_POINTS_PER_COLUMN * d, _MAX_POINT_COUNT))


def solve_spectral(problem: SpectralProblem, tol: float, max_iter: int) -> Solution:
    """Iterate until the level is within `tol` of the density matrix's lower bound."""
    iterate = _SpectralIterate(problem)
    iterations, status = iterate.run(tol, max_iter)
    return Solution(iterate.s[: len(problem.points)], iterate.P, iterations, status)


class _SpectralIterate(InteriorPoint):
    """The variables (w, level), with s = (w, cap - w). P is the density matrix."""

    def __init__(self, problem: SpectralProblem) -> None:
        self.problem, (k, d) = problem, problem.points.shape
        self.s = np.repeat([1 / k, problem.cap - 1 / k], k)
        self.level = _INITIAL_MARGIN * compute_top_eigenvalue(problem.points, self.s[:k])
        self.P, self.z = np.eye(d) / d, self.level / d / self.s
        self.S = self._compute_slack(self.s[:k], self.level)

    def _compute_slack(self, weights: Array, level: float) -> Array:
        Y = self.problem.points
        return level * np.eye(Y.shape[1]) - (Y.T * weights) @ Y

    def build_newton_matrix(self) -> Array:
        Y, k = self.problem.points, len(self.problem.points)
        self.W = symmetrize(np.linalg.inv(self.S))
        left, right, ratios = Y @ self.P, Y @ self.W, self.z / self.s
        system = np.zeros((k + 1, k + 1))
        np.multiply(left @ Y.T, right @ Y.T, out=system[:k, :k])
        np.einsum("ii->i", system)[:k] += ratios[:k] + ratios[k:]
        system[k] = np.append(-np.vecdot(left, right), np.vdot(self.P, self.W))
        return system

    def solve_newton_system(
        self, factor: Array, target: Array, scalar_target: Array
    ) -> tuple[Array, Change]:
        Y, k, ratios = self.problem.points, len(self.problem.points), scalar_target / self.s
        gradient = ratios[:k] - ratios[k:] - np.vecdot(Y @ target, Y)
        change = solve_factored(factor, np.append(gradient, np.trace(target) - 1))
        sum_correction = solve_factored(factor, np.append(np.ones(k), 0.0))
        change -= sum_correction * change[:k].sum() / sum_correction[:k].sum()
        relative = np.append(change[:k], -change[:k]) / self.s
        return change, Change(self._compute_slack(change[:k], change[k]), relative)

    def move_variables(self, change: Array) -> None:
        self.s = self.s + np.append(change[:-1], -change[:-1])
        self.level += change[-1]
        self.S = self._compute_slack(self.s[: len(self.problem.points)], self.level)

    def has_converged(self, tol: float) -> bool:
        Y = self.problem.points
        forms = np.vecdot(Y @ self.P, Y) / np.trace(self.P)
        return compute_dual_bound(self.problem, forms) >= (1 - tol) * self.level
