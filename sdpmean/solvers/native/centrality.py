"""A primal-dual interior-point method for the smallest certifiable radius.

With M = [1 - c | diag(c) Y], the certificate's side of the problem is

    maximise  nu * budget - t   (which is 1 / radius^2)
    subject to  S = diag(t, I) - nu M'M  positive semidefinite,  nu * c >= 0,

convex in (nu c, t, nu). Its dual variable is the moment matrix P. A relative change of c_i moves
S by a rank-one matrix, up to a term that t absorbs, so the Newton system is one Hadamard product
of side k + 2 and no matrix of side k + d is ever formed.
"""

import math

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import EPS, compute_clip_factors, compute_row_norms
from sdpmean.certificates.centrality import compute_attained_counts
from sdpmean.problems import CentralityProblem, Solution
from sdpmean.solvers.native.interior import (
    Change,
    InteriorPoint,
    solve_factored,
    symmetrize,
)

# The update of c divides by the relative size of nu, which therefore keeps a tenth of its value.
_MAX_NU_DECREASE = 0.9
# The first iterate was tuned for few iterations, on Gaussian, skewed, clustered and real points.
# Its c falls with this power of the distance, and spends this share of the budget that is left.
_INITIAL_DECAY, _INITIAL_BUDGET_SHARE = 1.5, 0.5
# Then t takes this share of the rest, and nu stays this factor inside the cone.
_INITIAL_T_SHARE, _INITIAL_MARGIN = 0.3, 1.15
# Few multipliers end at 0, so the duals of that bound start at this share of their central value.
_INITIAL_DUAL_SHARE = 0.1


def solve_centrality(problem: CentralityProblem, tol: float, max_iter: int) -> Solution:
    """Iterate until the radius is within `tol` of the certificate's own lower bound."""
    iterate = _CentralityIterate(problem)
    iterations, status = iterate.run(tol, max_iter)
    return Solution(iterate.P, iterate.c, iterations, status)


def _choose_initial_multipliers(points: Array, budget: float) -> Array:
    """Return a positive c with |1 - c|^2 below the budget."""
    # Fewer than `budget` points lie beyond distance 1, so any decay from there on is feasible.
    c = compute_clip_factors(compute_row_norms(points), 1.0) ** _INITIAL_DECAY
    spent = (1 - c) @ (1 - c)
    target = spent + _INITIAL_BUDGET_SHARE * (budget - spent)
    # The smaller root of |1 - factor * c|^2 = target.
    total, square = c.sum(), c @ c
    return c * (total - math.sqrt(total**2 - square * (len(c) - target))) / square


class _CentralityIterate(InteriorPoint):
    """The variables (c, t, nu), with s = nu * c. The changes of c and of nu are relative."""

    def __init__(self, problem: CentralityProblem) -> None:
        self.points, self.budget = problem.points, problem.budget
        self.lifted = np.column_stack([np.ones(len(self.points)), -self.points])
        self.c = _choose_initial_multipliers(self.points, self.budget)
        clipped, shortfall = self.c[:, None] * self.points, 1 - self.c
        spent, coupling = shortfall @ shortfall, shortfall @ clipped
        t_slack = _INITIAL_T_SHARE * (self.budget - spent)
        schur_complement = clipped.T @ clipped + np.outer(coupling, coupling) / t_slack
        self.nu = 1 / (_INITIAL_MARGIN * float(np.linalg.eigvalsh(schur_complement)[-1]))
        self.t = self.nu * (spent + t_slack)
        self._update_slacks()
        gap = 1 / self.W[0, 0]
        self.P, self.z = gap * self.W, _INITIAL_DUAL_SHARE * gap / self.s

    def _update_slacks(self) -> None:
        root = math.sqrt(self.nu)
        # These three differ only in their first column.
        self.scaled = (root * self.c)[:, None] * self.lifted
        self.rank_one, rows = self.scaled.copy(), self.scaled.copy()
        self.rank_one[:, 0] -= root / 2
        rows[:, 0] -= root
        self.gram = rows.T.dot(rows)
        self.diagonal = np.ones(len(self.gram))
        self.diagonal[0] = self.t
        self.S, self.s = np.diag(self.diagonal) - self.gram, self.nu * self.c
        self.W = symmetrize(np.linalg.inv(self.S))

    def build_newton_matrix(self) -> Array:
        P, W, D, rank_one, k = self.P, self.W, self.diagonal, self.rank_one, len(self.c)
        left, right, products = 2 * rank_one.dot(P), rank_one.dot(W), self.z * self.s
        system = np.zeros((k + 2, k + 2))
        np.multiply((2 * left).dot(rank_one.T), right.dot(rank_one.T), out=system[:k, :k])
        curvature = np.vecdot(left + math.sqrt(self.nu) * P[0], self.scaled)
        np.einsum("ii->i", system)[:k] += curvature + products
        system[k, :k] = -left[:, 0] * right[:, 0]
        system[k, k] = P[0, 0] * W[0, 0]
        # The Gram matrix is diag(D) - S, so its products with W = 1 / S are free.
        system[k + 1, :k] = np.vecdot(left, right * D - rank_one) + products
        system[k + 1, k] = P[0, 0] - (P[0] * D).dot(W[0])
        system[k + 1, k + 1] = (
            D.dot((P * W).dot(D) - P.diagonal()) - np.vdot(P, self.gram) + products.sum()
        )
        return system

    def solve_newton_system(
        self, factor: Array, target: Array, scalar_target: Array
    ) -> tuple[Array, Change]:
        k, rank_one = len(self.c), self.rank_one
        right = np.empty(k + 2)
        right[:k] = scalar_target + self.nu / 2 - 2 * np.vecdot(rank_one.dot(target), rank_one)
        right[k] = target[0, 0] - 1
        right[k + 1] = scalar_target.sum() + self.nu * self.budget - np.vdot(target, self.gram)
        change = solve_factored(factor, right)
        dc, dnu = change[:k], float(change[k + 1])
        matrix = (rank_one.T * (-2 * dc)).dot(rank_one) - dnu * self.gram
        matrix[0, 0] += change[k]
        change[k] -= self.nu * dc.sum() / 2
        max_length = min(1, _MAX_NU_DECREASE / max(-dnu, EPS))
        # The exact term is divided by 1 + length * dnu; its worst value keeps a trial feasible.
        moved = (dc / math.sqrt(min(1, 1 + max_length * dnu)))[:, None] * self.scaled
        return change, Change(matrix, dc + dnu, moved.T.dot(moved), max_length)

    def move_variables(self, change: Array) -> None:
        dc, dt, dnu = change[:-2], float(change[-2]), float(change[-1])
        self.c = self.c * (1 + dc / (1 + dnu))
        self.t += dt
        self.nu *= 1 + dnu
        self._update_slacks()

    def has_converged(self, tol: float) -> bool:
        # By a Schur complement, t could fall by 1 / W[0, 0].
        value = self.nu * self.budget - self.t + 1 / self.W[0, 0]
        if value <= 0:
            return False
        radius = np.array([(1 - tol) / math.sqrt(value)])
        return bool(compute_attained_counts(self.points, self.P, radius)[0] >= self.budget)
