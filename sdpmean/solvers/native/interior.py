"""Mehrotra's predictor-corrector method, for one matrix inequality and some scalar ones."""

from abc import ABC, abstractmethod
from itertools import count
from typing import NamedTuple

import numpy as np
import scipy

from sdpmean._typing import Array
from sdpmean._utils.linalg import EPS
from sdpmean._utils.progress import track_progress

# Iterates stop this share of the way to the boundary, which keeps them inside the cone.
_STEP_FRACTION = 0.98
# The centring parameter of Mehrotra's rule never falls below this, which keeps iterates central.
_MIN_CENTERING = 0.02
# A step is shortened by a factor until it is feasible, or negligible. The predictor's length only
# sets the centring, so a coarser search serves.
_PREDICTOR_BACKTRACK, _CORRECTOR_BACKTRACK, _MIN_STEP = 0.7, 0.9, 1e-8
# A positive scalar keeps at least the rest of its value.
_MAX_SCALAR_DECREASE = 0.9999
# Separate step lengths for the slacks and their duals need under ten iterations, but on degenerate
# points they can cycle. After this many, both take this share of the shorter.
_MAX_UNDAMPED_ITERATIONS, _DAMPING = 25, 0.7


class Change(NamedTuple):
    """How a matrix and some positive scalars move along a step of length a, up to `max_length`.

    The matrix gains ``a * matrix - a**2 * quadratic_term``, and the scalars are multiplied by
    ``1 + a * relative``.
    """

    matrix: Array
    relative: Array
    quadratic_term: Array | None = None
    max_length: float = 1.0

    def find_length(self, start: Array, backtrack: float) -> float:
        """Return about the longest feasible step, by trial factors: eigenvalues cost more."""
        length = min(self.max_length, _MAX_SCALAR_DECREASE / max(-self.relative.min(), EPS))
        while length > _MIN_STEP:
            trial = start + length * self.matrix
            if self.quadratic_term is not None:
                trial -= length**2 * self.quadratic_term
            if _try_cholesky(trial) is not None:
                return length
            length *= backtrack
        return 0.0


class InteriorPoint(ABC):
    """Strictly feasible slacks S and s with their duals P and z; W is the inverse of S.

    A subclass has the variables that determine the slacks, and their Newton system.
    """

    S: Array
    W: Array
    s: Array
    P: Array
    z: Array

    @abstractmethod
    def build_newton_matrix(self) -> Array:
        """Return the lower triangle of the HKM system."""

    @abstractmethod
    def solve_newton_system(
        self, factor: Array, target: Array, scalar_target: Array
    ) -> tuple[Array, Change]:
        """Return the changes of variables and slacks that send P to `target`, and z s to its."""

    @abstractmethod
    def move_variables(self, change: Array) -> None:
        """Apply a change of the variables, and update the slacks."""

    @abstractmethod
    def has_converged(self, tol: float) -> bool:
        """Return whether the certificate's own bounds agree to this tolerance."""

    def run(self, tol: float, max_iter: int) -> tuple[int, str]:
        """Improve the iterate in place, and return the number of iterations and how they ended."""
        for iteration in track_progress(count(1), "interior-point iterations"):
            factor = _try_cholesky(self.build_newton_matrix())
            moved = factor is not None and self._take_step(factor, iteration)
            if self.has_converged(tol):
                return iteration, "converged"
            if not moved or iteration == max_iter:
                break
        return iteration, "iteration limit" if moved else "stalled"

    def _take_step(self, factor: Array, iteration: int) -> bool:
        """Take a corrected step, and return whether its length was positive."""
        variables, slack, dual = self._find_direction(factor, *self._predict_targets(factor))
        slack_length = _STEP_FRACTION * slack.find_length(self.S, _CORRECTOR_BACKTRACK)
        dual_length = _STEP_FRACTION * dual.find_length(self.P, _CORRECTOR_BACKTRACK)
        if iteration > _MAX_UNDAMPED_ITERATIONS:
            slack_length = dual_length = _DAMPING * min(slack_length, dual_length)
        self.P = self.P + dual_length * dual.matrix
        self.z = self.z * (1 + dual_length * dual.relative)
        self.move_variables(slack_length * variables)
        return max(slack_length, dual_length) > 0

    def _predict_targets(self, factor: Array) -> tuple[Array, Array]:
        """Return the corrector's targets, from a predictor that aims at a gap of 0."""
        P, S, products = self.P, self.S, self.z * self.s
        _, slack, dual = self._find_direction(factor, np.zeros(P.shape), np.zeros(len(products)))
        slack_length = slack.find_length(S, _PREDICTOR_BACKTRACK)
        dual_length = dual.find_length(P, _PREDICTOR_BACKTRACK)
        gap = np.vdot(P, S) + products.sum()
        predicted_gap = np.vdot(P + dual_length * dual.matrix, S + slack_length * slack.matrix)
        predicted_gap += products.dot(
            (1 + dual_length * dual.relative) * (1 + slack_length * slack.relative)
        )
        centering = max(_MIN_CENTERING, (predicted_gap / gap) ** 2)
        target_gap = centering * gap / (len(products) + len(P))
        second_order = dual.matrix.dot(slack.matrix)
        if slack.quadratic_term is not None:
            second_order -= P.dot(slack.quadratic_term)
        target = target_gap * self.W - second_order.dot(self.W)
        return target, target_gap - products * dual.relative * slack.relative

    def _find_direction(
        self, factor: Array, target: Array, scalar_target: Array
    ) -> tuple[Array, Change, Change]:
        """Return the changes of the variables, of the slacks and of the duals."""
        variables, slack = self.solve_newton_system(factor, target, scalar_target)
        matrix = symmetrize(target - self.P.dot(slack.matrix).dot(self.W)) - self.P
        relative = scalar_target / (self.z * self.s) - 1 - slack.relative
        return variables, slack, Change(matrix, relative)


def solve_factored(factor: Array, right: Array) -> Array:
    """Solve LL'x = right, with BLAS calls too small to wake SciPy's thread pool."""
    solve = scipy.linalg.blas.dtrsv
    return solve(factor.T, solve(factor.T, right, trans=1))


def symmetrize(matrix: Array) -> Array:
    """Return the symmetric part."""
    return (matrix + matrix.T) / 2


def _try_cholesky(matrix: Array) -> Array | None:
    """Return the lower Cholesky factor, or None if the matrix is not positive definite."""
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return None
