"""The library's own NumPy and SciPy solvers."""

from dataclasses import dataclass
from typing import ClassVar

from sdpmean._utils.validation import check_count, check_number
from sdpmean.problems import (
    BlendProblem,
    CalibrationProblem,
    CentralityProblem,
    MedianProblem,
    PairProblem,
    Problem,
    SlabProblem,
    Solution,
    SpectralProblem,
    WeightsProblem,
)
from sdpmean.solvers.native.centrality import solve_centrality
from sdpmean.solvers.native.first_order import solve_first_order
from sdpmean.solvers.native.median import solve_medians
from sdpmean.solvers.native.pairs import solve_pairs
from sdpmean.solvers.native.quadratic import solve_blend, solve_calibration
from sdpmean.solvers.native.slabs import solve_slabs
from sdpmean.solvers.native.spectral import solve_spectral, suits_newton

# About half the gap that the drivers accept, which leaves the rest for the repair of the witnesses.
_MAX_TOL = 0.00201
# The first-order method converges slowly, so it stops just inside the accepted gap.
_MAX_FIRST_ORDER_TOL = 0.0039
_CAPABILITIES = ("solve_batch", "thread_safe", "detects_non_finite")


@dataclass(frozen=True)
class Native:
    """The back end that uses each problem's structure.

    Parameters
    ----------
    tol : float
        The relative gap between proven bounds at which the semidefinite solvers stop; at most
        0.002. The first-order solver stops at four times this, and at most 0.0039, and that
        of the pair SDP at twice this. The geometric median has a `tol` of its own.
    max_iter : int
        The most iterations of one semidefinite or median solve; for the pair SDP, in hundreds.
    """

    tol: float = 8e-4
    max_iter: int = 150
    name: ClassVar[str] = "native"
    thread_safe: ClassVar[bool] = True
    # `solve_batch` raises `FloatingPointError` in its first pass, which saves the caller a scan.
    detects_non_finite: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        # Inherited capabilities would bypass an overriding method, or make claims about it.
        if "solve" in vars(cls) or "solve_batch" in vars(cls):
            for capability in set(_CAPABILITIES) - set(vars(cls)):
                setattr(cls, capability, None)

    def __post_init__(self) -> None:
        check_number("tol", self.tol, 0, _MAX_TOL)
        check_count("max_iter", self.max_iter)

    def solve_batch(self, stack: MedianProblem) -> Solution:
        """Solve a stack of median problems together.

        Parameters
        ----------
        stack : MedianProblem
            Problems of one shape, along the first axis of its arrays.

        Returns
        -------
        Solution
            Its `primal` has one row for each problem.
        """
        return solve_medians(stack.points, stack.weights, stack.tol, self.max_iter)

    def solve(self, problem: Problem) -> Solution:
        """Return the problem's witnesses.

        Parameters
        ----------
        problem : Problem
            One of the problems in `sdpmean.problems`.

        Returns
        -------
        Solution
            The witnesses, which the caller checks.
        """
        match problem:
            case CentralityProblem():
                return solve_centrality(problem, self.tol, self.max_iter)
            case SpectralProblem() | WeightsProblem():
                return self._solve_spectral(problem)
            case PairProblem():
                return solve_pairs(problem, 2 * self.tol, self.max_iter)
            case BlendProblem():
                return solve_blend(problem)
            case CalibrationProblem():
                return solve_calibration(problem, self.max_iter)
            case SlabProblem():
                return solve_slabs(problem)
            case MedianProblem(points, weights, tol):
                shares = weights[None] / weights.sum()
                medians = solve_medians(points[None], shares, tol, self.max_iter)
                return Solution(medians.primal[0], None, medians.iterations)

    def _solve_spectral(self, problem: SpectralProblem | WeightsProblem) -> Solution:
        tol = min(4 * self.tol, _MAX_FIRST_ORDER_TOL)
        if isinstance(problem, WeightsProblem):
            return solve_first_order(problem, problem.tol or tol, problem.max_iter or self.max_iter)
        if self.tol < _MAX_TOL and suits_newton(problem.points):
            return solve_spectral(problem, self.tol, self.max_iter)
        return solve_first_order(problem, tol, self.max_iter)
