"""The estimators that solve semidefinite programs on block means."""

import numpy as np

from sdpmean._data.accumulator import BlockMeans
from sdpmean._data.partition import Partition
from sdpmean._data.planning import open_input, plan_partition
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.pipeline import FRACTION, MAX_SOLVED_BLOCKS, Fit, build_estimate
from sdpmean._typing import Array, DataLike, NanPolicy, RowMetadata, Seed
from sdpmean._utils.robust import subsample_rows
from sdpmean._utils.validation import check_choice
from sdpmean.certificates.centrality import CentralityCertificate
from sdpmean.problems import CentralityProblem, PairProblem, SpectralProblem
from sdpmean.results.diagnostics import Descent, Reweighting
from sdpmean.results.estimate import Estimate
from sdpmean.solvers import SolverChoice, SolverDispatcher, resolve_solver
from sdpmean.solvers._drivers.centrality import MAX_POINTS, solve_certificate
from sdpmean.solvers._drivers.median import find_starting_point
from sdpmean.solvers._drivers.spectral import Reweighted, find_pair_weights, find_spectral_center

MAX_PAIR_BLOCKS = 101
_REQUIRED = (CentralityProblem, SpectralProblem, PairProblem)
_MAX_STEPS = 30
# A step has to gain this share of the objective: smaller gains only chase the blocks' noise.
_MIN_RELATIVE_GAIN = 0.005
# The weights may leave out this share of the blocks, for those that are far by chance.
_MIN_EXCLUDED_SHARE = 0.3
# With many corrupted blocks, they may also leave out this part of the slack below a half.
_SLACK_SHARE = 0.2
# The start is found on a subsample of this many blocks.
_START_BLOCKS = 2**14


def sdp_mean(
    X: DataLike | BlockMeans,
    *,
    blocks: int | None = None,
    keys: RowMetadata = None,
    weights: RowMetadata = None,
    method: str = "descent",
    delta: float = 0.01,
    contamination: float = 0.0,
    solver: SolverChoice = "auto",
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> Estimate:
    """Estimate the mean as a point that an SDP certifies central among block means.

    The SDP is Hopkins's, as tightened by Cherapanamjeri, Flammarion and Bartlett.

    Parameters
    ----------
    X : data
        Rows of samples: an array, a table, a sparse matrix, a Dask collection, batches or a
        `BlockMeans`.
    blocks : int, optional
        The number of blocks. By default about 8 ln(1/delta), or four per contaminated row if
        that is more. ``blocks=len(X)`` takes the rows as ready-made block means.
    keys : array-like or str, optional
        A label for each row, or the name of their column. Rows with one label share a block, and
        `contamination` is then a share of keys.
    weights : array-like or str, optional
        A non-negative weight for each row, or the name of their column. They act within blocks.
    method : {"descent", "joint"}
        "descent" moves from the geometric median along the SDP's worst direction while the
        radius falls. Beyond 2500 blocks it solves the spectral relaxation of that SDP, as
        `spectral_mean` does. "joint" solves the pair SDP, one convex program, and takes up to
        101 blocks.
    delta : float
        The failure probability of `Estimate.error_bound`.
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary.
    solver : str or Solver
        "auto", "native", the name of an installed CVXPY solver, or a solver object.
    nan_policy : {"raise", "omit"}
        "omit" equals deleting the rows with NaN or infinity first.
    rng : int or numpy.random.Generator
        The source of the random blocks.

    Returns
    -------
    Estimate
        With a centrality certificate and one weight per block. The descent's directions and
        radii are in `diagnostics`.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    dispatcher = resolve_solver(solver, _REQUIRED)
    is_joint = check_choice("method", method, "descent", "joint") == "joint"
    limit = (MAX_PAIR_BLOCKS, "the pair SDP") if is_joint else None
    source = open_input(X, options, weights=weights, keys=keys, blocks=blocks)
    partition = plan_partition(source, options, blocks=blocks, limit=limit)
    means = partition.blocks.means
    if is_joint:
        start, share = find_starting_point(means, dispatcher), _choose_excluded_share(partition)
        result = find_pair_weights(means, start, share, dispatcher)
        fit = _certify_weights("sdp_mean", means, result, dispatcher)
    elif len(means) > MAX_POINTS:
        fit = _fit_spectral("sdp_mean", partition, dispatcher)
    else:
        fit = _fit_descent(means, dispatcher)
    return build_estimate(partition, fit, options, dispatcher)


def _fit_descent(means: Array, solver: SolverDispatcher) -> Fit:
    path = _descend(means, solver)
    weights = path[-1].multipliers ** 2
    descent = Descent(
        np.array([step.center for step in path]),
        np.array([step.radius for step in path]),
        np.array([step.direction for step in path]),
    )
    return Fit("sdp_mean", path[-1].center, path[-1], {}, weights / weights.sum(), descent)


def _descend(points: Array, solver: SolverDispatcher) -> list[CentralityCertificate]:
    """Step to the points' median along the worst direction, halving a step that gains nothing."""
    first = solve_certificate(points, find_starting_point(points, solver), FRACTION, solver)
    path = [first]
    while len(path) <= _MAX_STEPS:
        current = path[-1]
        step = float(np.median((points - current.center) @ current.direction))
        for trial in (step, step / 2):
            # A step changes the radius by about its own length at most.
            if abs(trial) <= 10 * _MIN_RELATIVE_GAIN * current.radius:
                return path
            center = current.center + trial * current.direction
            candidate = solve_certificate(points, center, FRACTION, solver)
            if candidate.radius < (1 - _MIN_RELATIVE_GAIN) * current.radius:
                path.append(candidate)
                break
        else:
            break
    return path


def spectral_mean(
    X: DataLike | BlockMeans,
    *,
    blocks: int | None = None,
    keys: RowMetadata = None,
    weights: RowMetadata = None,
    delta: float = 0.01,
    contamination: float = 0.0,
    solver: SolverChoice = "auto",
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> Estimate:
    """Estimate the mean by reweighting block means until no direction has a large variance.

    Parameters
    ----------
    X : data
        Rows of samples: an array, a table, a sparse matrix, a Dask collection, batches or a
        `BlockMeans`.
    blocks : int, optional
        The number of blocks. By default about 8 ln(1/delta), or four per contaminated row if
        that is more. ``blocks=len(X)`` takes the rows as ready-made block means.
    keys : array-like or str, optional
        A label for each row, or the name of their column. Rows with one label share a block, and
        `contamination` is then a share of keys.
    weights : array-like or str, optional
        A non-negative weight for each row, or the name of their column. They act within blocks.
    delta : float
        The failure probability of `Estimate.error_bound`.
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary.
    solver : str or Solver
        "auto", "native", the name of an installed CVXPY solver, or a solver object.
    nan_policy : {"raise", "omit"}
        "omit" equals deleting the rows with NaN or infinity first.
    rng : int or numpy.random.Generator
        The source of the random blocks.

    Returns
    -------
    Estimate
        With a centrality certificate. `weights` has one entry per block, near 0 for those that
        were left out; with ``blocks=len(X)`` it has one per row.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    dispatcher = resolve_solver(solver, _REQUIRED)
    source = open_input(X, options, weights=weights, keys=keys, blocks=blocks)
    partition = plan_partition(source, options, blocks=blocks)
    fit = _fit_spectral("spectral_mean", partition, dispatcher)
    return build_estimate(partition, fit, options, dispatcher)


def _fit_spectral(method: str, partition: Partition, solver: SolverDispatcher) -> Fit:
    means, share = partition.blocks.means, _choose_excluded_share(partition)
    if min(means.shape) > MAX_POINTS:
        raise ValueError(
            f"{method} is limited to {MAX_POINTS} blocks or {MAX_POINTS} columns, and there are "
            f"{len(means)} and {means.shape[1]}: use sdpmean.estimate"
        )
    subsample = subsample_rows(means, _START_BLOCKS)
    start = find_starting_point(subsample, solver)
    if len(subsample) < len(means):
        start = find_spectral_center(subsample, start, share, solver).location
    return _certify_weights(
        method, means, find_spectral_center(means, start, share, solver), solver
    )


def _choose_excluded_share(partition: Partition) -> float:
    corrupted_share = partition.sampling.bad / len(partition.blocks.sizes)
    return max(_MIN_EXCLUDED_SHARE, corrupted_share + _SLACK_SHARE * (0.5 - corrupted_share))


def _certify_weights(
    method: str, means: Array, result: Reweighted, solver: SolverDispatcher
) -> Fit:
    certificate = solve_certificate(
        means,
        result.location,
        FRACTION,
        solver if len(means) <= MAX_SOLVED_BLOCKS else None,
        result.weights / result.weights.max(),
    )
    duals, report = {"spectrum": result.density_factor}, Reweighting(result.share, result.deviation)
    return Fit(method, result.location, certificate, duals, result.weights, report)
