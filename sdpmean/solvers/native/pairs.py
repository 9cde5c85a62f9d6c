"""The pair SDP by the primal-dual hybrid gradient method, with Halpern's anchor and restarts.

Every constraint but P >= 0 and 0 <= w <= 1 has a multiplier, so a step costs a few products of
side k and one eigendecomposition. Nothing of side k^2 is ever factored.
"""

from itertools import accumulate, pairwise
from math import prod, sqrt

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_clip_factors, compute_row_norms
from sdpmean._utils.progress import track_progress
from sdpmean.certificates.eigenvalue import (
    compute_pair_dual_bound,
    compute_pair_objective,
    compute_pair_transfers,
    compute_pair_violation,
)
from sdpmean.problems import PairProblem, Solution

# The bounds cost a few steps, so they are checked once in this many.
_STEPS_PER_ROUND = 50
# The step sizes stay this far within the stability limit, which power iteration underestimates.
_STEP_FRACTION, _POWER_ITERATIONS = 0.97, 30
# The anchor restarts once it has served this fraction, inverted, of all steps so far.
_RESTART_DIVISOR = 3


class _Lagrangian:
    """The Lagrangian, over one vector that holds P, w, M, and the three linear multipliers."""

    def __init__(self, problem: PairProblem) -> None:
        self.points, (k, d) = problem.points, problem.points.shape
        self.kept_count = (1 - problem.share) * k
        shapes = (k, k), (k,), (d, d), (k, k), (k,), (1,)
        ends = [*pairwise(accumulate(map(prod, shapes), initial=0))]
        self._layout = [(slice(*end), shape) for end, shape in zip(ends, shapes, strict=True)]
        self.primal, self.dual = slice(ends[2][0]), slice(ends[2][0], None)
        self.start = np.zeros(ends[-1][1])
        pairs, weights, density, *_ = self.split(self.start)
        share = self.kept_count / k
        pairs[:], weights[:], density[:] = share**2, share, np.eye(d) / d
        self.step_sizes = self._choose_step_sizes()

    def split(self, vector: Array) -> list[Array]:
        return [vector[pair_slice].reshape(shape) for pair_slice, shape in self._layout]

    def take_step(self, current: Array) -> tuple[Array, Array]:
        """Return one step's result, and a factor of its density matrix."""
        new = np.empty_like(current)
        pairs, weights, density, dominated, _, total = self.split(new)
        self._apply_adjoint(current, new)
        new[self.primal] = current[self.primal] - self.step_sizes[self.primal] * new[self.primal]
        np.maximum(pairs, 0, out=pairs)
        np.clip(weights, 0, 1, out=weights)

        self._apply_constraints(2 * new[self.primal] - current[self.primal], new)
        total -= self.kept_count
        new[self.dual] = current[self.dual] + self.step_sizes[self.dual] * new[self.dual]
        np.maximum(dominated, 0, out=dominated)
        values, axes = np.linalg.eigh(density)
        values -= ((values[::-1].cumsum() - 1) / np.arange(1, len(values) + 1)).max()
        factor = axes[:, values > 0] * np.sqrt(values[values > 0])
        np.matmul(factor, factor.T, out=density)
        return new, factor

    def _apply_constraints(self, primal: Array, out: Array) -> None:
        """Write the linear part of each constraint in its multiplier's slice."""
        (pair_slice, shape), (weight_slice, _) = self._layout[:2]
        pairs, weights, Y = primal[pair_slice].reshape(shape), primal[weight_slice], self.points
        *_, spectrum, dominated, rows, total = self.split(out)
        np.matmul(Y.T, (self.kept_count * weights)[:, None] * Y - pairs @ Y, out=spectrum)
        np.subtract(pairs, weights[:, None], out=dominated)
        rows[:], total[:] = pairs.sum(axis=1) - self.kept_count * weights, weights.sum()

    def _apply_adjoint(self, dual: Array, out: Array) -> None:
        """Write the gradient in P and w, which is the adjoint of `_apply_constraints`."""
        *_, density, dominated, rows, total = self.split(dual)
        pairs, weights, *_ = self.split(out)
        gram = self.points @ density @ self.points.T
        by_row = dominated + rows[:, None] - gram
        pairs[:] = (by_row + by_row.T) / 2
        weights[:] = self.kept_count * (gram.diagonal() - rows) - dominated.sum(axis=1) + total

    def _choose_step_sizes(self) -> Array:
        """Return step sizes that give each block of constraints about the same norm."""
        step_sizes, k = np.zeros_like(self.start), len(self.points)
        pairs, weights, density, dominated, rows, total = self.split(step_sizes)
        # A far point has a small weight and a steep slope, so its steps are short.
        sizes = compute_clip_factors(compute_row_norms(self.points), 1.0)
        pairs[:], weights[:], density[:] = np.minimum.outer(sizes, sizes), 4 * sizes / k, 1
        density[:] = 4 / self._estimate_squared_norm(step_sizes)
        dominated[:], rows[:], total[:] = 1 / sizes[:, None], 1 / (k * sizes), 1 / weights.sum()
        # P has entries near 1 and M a trace of 1, which sets the ratio of their steps.
        ratio = k * sqrt(density[0, 0]) / 2
        longest = _STEP_FRACTION / sqrt(self._estimate_squared_norm(step_sizes))
        step_sizes[self.primal] *= longest * ratio
        step_sizes[self.dual] *= longest / ratio
        return step_sizes

    def _estimate_squared_norm(self, step_sizes: Array) -> float:
        """Return that of the constraints under these step sizes, by power iteration."""
        vector, size = np.random.default_rng(0).normal(size=len(step_sizes)), 1.0
        for _ in range(_POWER_ITERATIONS):
            self._apply_adjoint(vector * step_sizes, vector)
            self._apply_constraints(vector[self.primal] * step_sizes[self.primal], vector)
            size = sqrt(vector[self.dual] ** 2 @ step_sizes[self.dual])
            vector /= size
        return size


def solve_pairs(problem: PairProblem, tol: float, max_iter: int) -> Solution:
    """Run rounds until the weights are feasible, and meet their dual bound, to within `tol`."""
    lagrangian, points = _Lagrangian(problem), problem.points
    current = anchor = lagrangian.start
    kept_count, steps_since_restart = lagrangian.kept_count, 0
    for rounds in track_progress(range(1, 2 * max_iter + 1), "pair SDP rounds"):
        for _ in range(_STEPS_PER_ROUND):
            new, factor = lagrangian.take_step(current)
            steps_since_restart += 1
            reflected = 2 * new - current
            current = (steps_since_restart * reflected + anchor) / (steps_since_restart + 1)
        pairs, _, density, dominated, rows, _ = lagrangian.split(new)
        transfers = compute_pair_transfers(
            points, density, dominated / kept_count**2, rows / kept_count**2, kept_count
        )
        lower = compute_pair_dual_bound(points @ factor, transfers, kept_count)
        gap_is_small = lower >= (1 - tol) * compute_pair_objective(points, pairs, kept_count)
        if done := gap_is_small and compute_pair_violation(pairs, kept_count) <= tol:
            break
        if _RESTART_DIVISOR * steps_since_restart >= rounds * _STEPS_PER_ROUND:
            current, anchor, steps_since_restart = new, new, 0
    status = "converged" if done else "iteration limit"
    return Solution(pairs, density, rounds * _STEPS_PER_ROUND, status, transfers)
