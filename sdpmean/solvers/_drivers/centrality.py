"""Certify a centre: the smallest radius by a solver, or a valid one by a single eigenvalue."""

import numpy as np

from sdpmean._data.conversion import read_table, read_vector, require_in_range, to_complete_points
from sdpmean._data.scaling import Scaling
from sdpmean._typing import Array, TableLike
from sdpmean._utils.linalg import (
    RowSpace,
    compute_clip_factors,
    compute_row_norms,
    find_kth_largest,
    normalize_rows,
)
from sdpmean._utils.validation import check_number
from sdpmean.certificates.centrality import (
    CentralityCertificate,
    compute_allowed_count,
    compute_proven_radius,
    compute_radius_lower_bound,
)
from sdpmean.exceptions import SolverError
from sdpmean.problems import CentralityProblem
from sdpmean.solvers import SolverChoice, SolverDispatcher, resolve_solver
from sdpmean.solvers.protocol import (
    ACCEPTED_GAP,
    make_solver_error,
    read_witness,
)

# The native semidefinite solvers factor a dense matrix of this side at every iteration.
MAX_POINTS = 2500
# A point this many scales away gets a multiplier of nearly 0, so it is clipped to that distance.
_MAX_SCALED_DISTANCE = 1e7


def certify(
    points: TableLike, center: TableLike, *, fraction: float = 0.5, solver: SolverChoice = "auto"
) -> CentralityCertificate:
    """Find the smallest radius at which an SDP proves a point central.

    The SDP is Hopkins's, as tightened by Cherapanamjeri, Flammarion and Bartlett.

    Parameters
    ----------
    points : array-like of shape (k, d)
        At most 2500 points, typically block means.
    center : array-like of shape (d,)
        Any point, such as another library's estimate.
    fraction : float
        The share of the points that may lie beyond the radius in any one direction.
    solver : str or Solver
        The back end.

    Returns
    -------
    CentralityCertificate
        Already verified. On the native solver its radius is within 0.1% of the optimum.

    Raises
    ------
    SolverError
        If the solver's witnesses do not prove a radius close to the optimum.
    """
    fraction = check_number("fraction", fraction, 0, 1, include_low=True)
    backend = resolve_solver(solver, (CentralityProblem,))
    table = read_table(points, "points")
    if (count := table.values.shape[0]) > MAX_POINTS:
        raise ValueError(
            f"certify is limited to {MAX_POINTS} points, not {count}: pass block means of the rows"
        )
    points = to_complete_points(table, "points")
    center = read_vector(center, "center", points.shape[1], table.columns)
    require_in_range(points, "points")
    require_in_range(center, "center")
    return require_verified(solve_certificate(points, center, fraction, backend), points)


def require_verified(certificate: CentralityCertificate, points: Array) -> CentralityCertificate:
    """Return the certificate after checking it on the real points."""
    if not (outcome := certificate.verify(points)):
        raise SolverError(f"the certificate failed its own check; try another solver\n{outcome}")
    return certificate


def solve_certificate(
    points: Array,
    center: Array,
    fraction: float,
    solver: SolverDispatcher | None,
    trust: Array | None = None,
) -> CentralityCertificate:
    """Return a certificate, still to be verified.

    Without a solver the multipliers clip the far points, and the radius is not the smallest.
    `trust`, with an entry in [0, 1] for each point, then offers a second choice of multipliers.
    """
    k, d = points.shape
    allowed = compute_allowed_count(fraction, k)
    offsets = points - center
    distances = compute_row_norms(offsets)
    scale = find_kth_largest(distances, allowed)
    if scale == 0:
        at_center = (distances == 0).astype(float)
        return CentralityCertificate(center, 0.0, fraction, at_center, 0.5, 0.0, np.zeros(d))
    offsets, clip_factors = Scaling(center, scale).shrink(offsets, distances, _MAX_SCALED_DISTANCE)
    span = RowSpace.from_rows(offsets)
    reduced, budget = span.coordinates, allowed + 0.5

    if solver is None:
        clipping = compute_clip_factors(distances * clip_factors, scale)
        choices = [clipping] if trust is None else [clipping, clipping * trust]
        claims = [(compute_proven_radius(reduced, c, budget), c) for c in choices]
        (radius, theta, axis), c = min(claims, key=lambda claim: claim[0][0])
        lower = 0.0
    else:
        solution = solver.solve(CentralityProblem(reduced, budget))
        dual = read_witness(solution.dual, (k,))
        moments = read_witness(solution.primal, (1 + reduced.shape[1],) * 2)
        if dual is None or moments is None:
            raise make_solver_error(solver, solution, "it returned no usable witnesses")
        c = np.maximum(dual, 0)
        radius, theta, _ = compute_proven_radius(reduced, c, budget)
        if not np.isfinite(radius):
            raise make_solver_error(solver, solution, "its multipliers prove no radius")
        lower = compute_radius_lower_bound(reduced, moments, budget, radius)
        axis = np.linalg.eigh(moments[1:, 1:])[1][:, -1]

    projections = np.sort(reduced @ axis)
    if projections[-1 - allowed] < -projections[allowed]:
        axis = -axis
    direction = normalize_rows(span.lift(axis))
    certificate = CentralityCertificate(
        center, radius * scale, fraction, c * clip_factors, theta, lower * scale, direction
    )
    if solver is not None and lower < (1 - ACCEPTED_GAP) * radius:
        reason = f"the radius lies between {lower * scale:.6g} and {radius * scale:.6g}"
        raise make_solver_error(solver, solution, reason, certificate)
    return certificate
