"""The exchange with a back end: what it provides, which problems it gets, and its answers."""

import warnings
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from sdpmean._typing import Array
from sdpmean.exceptions import SolverError
from sdpmean.problems import Problem, Solution, is_auxiliary
from sdpmean.solvers.cvxpy_backend import Cvxpy
from sdpmean.solvers.native import Native


@runtime_checkable
class Solver(Protocol):
    """Anything with a `solve` method can be passed as ``solver=``.

    These members are optional:

    - ``name``: a string for summaries and error messages.
    - ``supports(problem) -> bool``: whether to send it this problem. The native solver gets the
      others, unless the problem defines the estimator, which raises `ValueError`.
    - ``solve_batch(stack) -> Solution``: solves a `MedianProblem` that holds a stack of them.
    - ``thread_safe = True``: `solve_batch` may run in several threads.
    """

    def solve(self, problem: Problem) -> Solution:
        """Return the witnesses that the problem's class describes.

        Parameters
        ----------
        problem : Problem
            One of the problems in `sdpmean.problems`. A solver without `supports` may decline it
            by raising `ValueError`, which is reported in a warning.

        Returns
        -------
        Solution
            The witnesses, which the caller checks.
        """
        ...


type SolverChoice = str | Solver

# The most that the proven bounds of a solve may differ by, relatively.
ACCEPTED_GAP = 4e-3
_NATIVE = Native()


class SolverDispatcher:
    """The solver of one call: the user's back end wherever it is able, and otherwise the native.

    Attributes
    ----------
    name : str
        The name of the user's back end.
    last_name : str
        The name of the back end that solved the latest problem.
    is_default : bool
        Whether the option was "auto".
    iterations : int
        The total over all solves so far.
    usage : dict of str to str
        For each class of problem so far, the name of its solver; comma-joined if there were two.
    """

    def __init__(
        self, backend: Solver, required: tuple[type, ...] = (), *, is_default: bool = False
    ) -> None:
        self._backend = backend
        self._required = required
        self._warned: set[type] = set()
        self.name = self.last_name = _get_name(backend)
        self.is_default = is_default
        self.iterations = 0
        self.usage: dict[str, str] = {}

    def select_backend(self, problem: Problem) -> Solver:
        """Return the back end for a problem, or raise if the user's declines a required one."""
        supports = getattr(self._backend, "supports", None)
        if supports is None or supports(problem):
            return self._backend
        if not self._is_required(problem):
            return _NATIVE
        if describe_refusal := getattr(self._backend, "describe_refusal", None):
            raise ValueError(describe_refusal(problem))
        raise ValueError(
            f"solver {self.name} does not support this {type(problem).__name__}, which this "
            "function requires: use solver='native'"
        )

    def solve(self, problem: Problem) -> Solution:
        """Return the selected back end's witnesses, and record the solve."""
        backend = self.select_backend(problem)
        try:
            solution = backend.solve(problem)
        except ValueError as error:
            declares_support = backend is _NATIVE or getattr(backend, "supports", None)
            if declares_support or self._is_required(problem):
                raise
            self._warn_of_fallback(problem, error)
            backend = _NATIVE
            solution = backend.solve(problem)
        if not isinstance(solution, Solution):
            raise TypeError(f"solver {self.name} must return a Solution: got {solution!r}")
        self.record(type(problem), backend, solution.iterations)
        return solution

    def record(self, problem_type: type, backend: Solver, iterations: int) -> None:
        """Add a solve to `iterations` and `usage`."""
        self.iterations += iterations
        self.last_name = _get_name(backend)
        previous = self.usage.setdefault(problem_type.__name__, self.last_name)
        if previous in (self.name, Native.name) and previous != self.last_name:
            self.usage[problem_type.__name__] = f"{self.name}, {Native.name}"

    def _is_required(self, problem: Problem) -> bool:
        return isinstance(problem, self._required) and not is_auxiliary(problem)

    def _warn_of_fallback(self, problem: Problem, error: ValueError) -> None:
        if type(problem) not in self._warned:
            self._warned.add(type(problem))
            warnings.warn(
                f"solver {self.name} raised {error!r} on a {type(problem).__name__}, so the native "
                "solver solved it. Define supports(problem) to decline a problem without this "
                "warning, and to let such errors propagate",
                stacklevel=3,
            )


def resolve_solver(option: SolverChoice, required: tuple[type, ...] = ()) -> SolverDispatcher:
    """Return a new dispatcher for the `solver` option.

    `required` lists the classes of problem that must not fall back to the native solver.
    """
    if isinstance(option, str):
        backend = _NATIVE if option.lower() in ("auto", Native.name) else Cvxpy(option)
        return SolverDispatcher(backend, required, is_default=option.lower() == "auto")
    if isinstance(option, type) or not isinstance(option, Solver):
        raise TypeError(f"solver must be a name, or an object with a solve method: got {option!r}")
    return SolverDispatcher(option, required)


def read_witness(value: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Return a witness as float64, or None if it is absent, misshapen or not finite."""
    if value is None or np.shape(value) != shape:
        return None
    array = np.asarray(value, dtype=np.float64)
    return array if np.isfinite(array).all() else None


def make_solver_error(
    solver: SolverDispatcher, solution: Solution, reason: str, best: object = None
) -> SolverError:
    """Return the error for an answer that did not pass its check."""
    name = solver.last_name
    status = f" (its status: {solution.status})" if solution.status else ""
    other = "'CLARABEL'" if name == "native" else "'native'"
    return SolverError(
        f"solver {name} gave no verified answer{status}: {reason}. "
        f"Allow it more iterations or a tighter tolerance, or try solver={other}",
        best,
    )


def _get_name(backend: Solver) -> str:
    return str(getattr(backend, "name", type(backend).__name__))
