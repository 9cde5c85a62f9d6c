"""The convex problems as plain data, and the witnesses that a solver returns for each.

Centrality, spectral and pair problems reach a solver centred, scaled to about 1 and reduced to
their span. Nothing in a solution is trusted: bounds are recomputed from its witnesses.
"""

from dataclasses import dataclass

from sdpmean._typing import Array, Matrix

# The largest problem for a general solver, whose time and memory grow faster than its size.
MAX_COEFFICIENTS = 2_000_000


@dataclass(frozen=True)
class CentralityProblem:
    """Find the smallest radius at which the relaxed count of points beyond 0 is at most `budget`.

    Witnesses: `primal` is the moment matrix [[1, v'], [v, V]], and `dual` holds the points'
    multipliers c.
    """

    points: Array
    budget: float


@dataclass(frozen=True)
class MedianProblem:
    """Minimise the weighted sum of distances to the points, down to a residual of `tol`.

    An `auxiliary` median is only the starting point of another search.

    ``solve_batch`` gets a stack. Its `points` have shape (problems, n, d), in the data's own units
    and dtype, or are the CSR array of one sparse problem. Each row of its `weights` sums to 1, and
    may hold zeros.

    Witness: `primal` is the minimiser; for a stack, one in each row.
    """

    points: Matrix
    weights: Array
    tol: float
    auxiliary: bool = False


@dataclass(frozen=True)
class SpectralProblem:
    """Minimise the top eigenvalue of sum w_i y_i y_i' over weights in [0, cap] that sum to 1.

    Witnesses: `primal` is w, and `dual` is the density matrix M of the eigenvalue constraint.
    """

    points: Array
    cap: float


@dataclass(frozen=True)
class WeightsProblem:
    """Minimise the top eigenvalue of sum w_i y_i y_i', plus sum price_i (1 - w_i), over [0, 1]^k.

    With `tol` the problem is auxiliary: that relative gap suffices, within `max_iter` iterations
    of a first-order method, and any witnesses are accepted.

    Witnesses: `primal` is w, and `dual` is the density matrix M of the eigenvalue constraint.
    """

    points: Array
    prices: Array
    tol: float | None = None
    max_iter: int | None = None


@dataclass(frozen=True)
class PairProblem:
    """The pair SDP, which may distrust `share` of the points.

    Witnesses: `primal` is the matrix P of pair weights, and `dual` is the density matrix M.
    `transfers` is an antisymmetric matrix of multipliers for the symmetry of P.
    """

    points: Array
    share: float


@dataclass(frozen=True)
class BlendProblem:
    """Minimise ``a @ gram @ a - 2 * credits @ a`` over the simplex.

    Witness: `primal` is a.
    """

    gram: Array
    credits: Array


@dataclass(frozen=True)
class CalibrationProblem:
    """Minimise sum (w_i - u_i)^2 / u_i + |Z'w - target|^2 / ridge over the simplex.

    Z is `points`, and u is `base_weights`, which sums to 1; w_i is 0 wherever u_i is.

    Witnesses: `primal` is w, and `dual` is the b in w = u * max(0, 1 + a + Z b).
    """

    points: Array
    base_weights: Array
    target: Array
    ridge: float


@dataclass(frozen=True)
class SlabProblem:
    """Find the point of least norm with ``lower <= directions @ x <= upper``.

    With `widen`, find instead a point that needs the least widening of all the slabs.

    Witnesses: `primal` is the point, if there is one. `dual` has one entry per slab, positive
    on a lower bound and negative on an upper one; if there is no point, it is a Farkas vector.
    """

    directions: Array
    lower: Array
    upper: Array
    widen: bool = False


type Problem = (
    CentralityProblem
    | MedianProblem
    | SpectralProblem
    | WeightsProblem
    | PairProblem
    | SlabProblem
    | BlendProblem
    | CalibrationProblem
)


def is_auxiliary(problem: Problem) -> bool:
    """Return whether a problem only guides a search, so that a rough solution suffices.

    Parameters
    ----------
    problem : Problem
        One of the problems in this module.

    Returns
    -------
    bool
        True for a starting point, and for a weights problem that has a `tol`.
    """
    if isinstance(problem, WeightsProblem):
        return problem.tol is not None
    return isinstance(problem, MedianProblem) and problem.auxiliary


@dataclass(frozen=True)
class Solution:
    """A solver's witnesses, as its problem describes them; None where it found none.

    Attributes
    ----------
    primal, dual : ndarray or None
        The witnesses.
    iterations : int
        The solver's own count.
    status : str
        The solver's own verdict, quoted in error messages and used for nothing else.
    transfers : ndarray or None
        The third witness of the pair SDP.
    """

    primal: Array | None
    dual: Array | None = None
    iterations: int = 0
    status: str = ""
    transfers: Array | None = None
