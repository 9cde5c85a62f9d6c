"""The estimators that intersect slabs over a net of directions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from sdpmean._data.accumulator import BlockMeans
from sdpmean._data.conversion import read_vector, require_in_range
from sdpmean._data.partition import Partition
from sdpmean._data.planning import open_input, plan_partition
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.adaptive.estimate import fit_samples
from sdpmean._estimators.pipeline import Fit, build_estimate
from sdpmean._typing import Array, DataLike, NanPolicy, RowMetadata, Seed, TableLike
from sdpmean._utils.linalg import compute_norm
from sdpmean._utils.validation import check_choice
from sdpmean.certificates.slabs import SlabCertificate, compute_violations
from sdpmean.exceptions import SolverError
from sdpmean.problems import SlabProblem
from sdpmean.results.diagnostics import Anchoring
from sdpmean.results.estimate import Estimate
from sdpmean.slabs.bounds import (
    Bounds,
    Levels,
    choose_levels,
    compute_required_widening,
    intersect_levels,
    make_center_fitter,
    normalize_directions,
)
from sdpmean.slabs.families import SLAB_FAMILIES, choose_trim
from sdpmean.slabs.halving import search_levels
from sdpmean.slabs.plan import NetPlan, check_norm
from sdpmean.slabs.rule import SlabRule, select_source
from sdpmean.solvers import SolverChoice, SolverDispatcher, resolve_solver
from sdpmean.solvers._drivers.median import find_starting_point
from sdpmean.solvers._drivers.slabs import find_least_widening


def tournament_mean(
    X: DataLike | BlockMeans,
    *,
    blocks: int | None = None,
    keys: RowMetadata = None,
    weights: RowMetadata = None,
    directions: int | TableLike | None = None,
    norm: float | TableLike = 2,
    anchor: str | TableLike = "auto",
    delta: float = 0.01,
    contamination: float = 0.0,
    solver: SolverChoice = "auto",
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> Estimate:
    """Estimate the mean by the median-of-means tournament of Lugosi and Mendelson.

    The answer is close, along every direction of a net, to the median of the block means. With
    the default net it is the tournament's exact winner in one dimension, in two with up to 601
    blocks, in the maximum norm, and in the 1-norm up to ten dimensions.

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
    directions : int or array-like of shape (m, d), optional
        A number of directions to sample, or the net itself, which is used as given and must span
        the columns. By default a sampled net is refined on the data.
    norm : {2, 1, numpy.inf} or array-like of shape (d, d)
        The norm of the error. A positive definite matrix A stands for sqrt(x' A^-1 x).
    anchor : {"auto", "slabs", "estimate"} or array-like of shape (d,)
        The answer is the point of the last slabs that is nearest this: the least-squares fit to
        the slabs' centres, the answer of `estimate`, or your own point. "auto" is "slabs".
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
        With a slab certificate and a `polytope`. `diagnostics` reports the anchor.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    dispatcher = resolve_solver(solver, (SlabProblem,))
    error_norm = check_norm(norm)
    source = open_input(X, options, weights=weights, keys=keys, blocks=blocks)
    partition = plan_partition(source, options, blocks=blocks)
    return _fit_slabs("tournament", partition, options, directions, error_norm, anchor, dispatcher)


def trimmed_mean(
    X: DataLike | BlockMeans,
    *,
    directions: int | TableLike | None = None,
    norm: float | TableLike = 2,
    anchor: str | TableLike = "auto",
    delta: float = 0.01,
    contamination: float = 0.0,
    solver: SolverChoice = "auto",
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> Estimate:
    """Estimate the mean by the multivariate trimmed mean of Lugosi and Mendelson.

    Along each direction, each half of the rows is clipped at the other half's quantiles, widened
    by a margin Q. The margin halves until no point agrees with all directions' means.

    Parameters
    ----------
    X : data
        Rows of samples: an array, a table, a sparse matrix, a Dask collection, batches that
        can be read again.
    directions : int or array-like of shape (m, d), optional
        A number of directions to sample, or the net itself, which is used as given and must span
        the columns. By default a sampled net is refined on the data.
    norm : {2, 1, numpy.inf} or array-like of shape (d, d)
        The norm of the error. A positive definite matrix A stands for sqrt(x' A^-1 x).
    anchor : {"auto", "slabs", "estimate"} or array-like of shape (d,)
        The definition accepts any point of the last slabs, and the answer is the one nearest this:
        the least-squares fit to the slabs' centres, the answer of `estimate`, or your own point.
        "auto" is "estimate" with a contamination, which biases the centres, and else "slabs".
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
        With a slab certificate and a `polytope`. `diagnostics` reports the anchor.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    dispatcher = resolve_solver(solver, (SlabProblem,))
    error_norm = check_norm(norm)
    source = open_input(X, options, multipass_reason="trimmed_mean")
    partition = plan_partition(source, options, certifies_only=True)
    return _fit_slabs("trimmed", partition, options, directions, error_norm, anchor, dispatcher)


def directional_mean(
    X: DataLike | BlockMeans,
    *,
    directions: int | TableLike | None = None,
    anchor: str | TableLike = "auto",
    delta: float = 0.01,
    contamination: float = 0.0,
    solver: SolverChoice = "auto",
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> Estimate:
    """Estimate the mean so that the error in each direction follows that direction's spread.

    Each slab is centred on a trimmed mean of the projections. Its half-width is
    ``rho + sqrt(psi_n) * (sqrt(2 ln(1/delta) / n) + 3 * contamination)``, where psi_n is a trimmed
    estimate of the variance.

    Parameters
    ----------
    X : data
        Rows of samples: an array, a table, a sparse matrix, a Dask collection, batches that
        can be read again.
    directions : int or array-like of shape (m, d), optional
        A number of directions to sample, or the net itself, which is used as given and must span
        the columns. By default a sampled net is whitened, and refined on the data.
    anchor : {"auto", "slabs", "estimate"} or array-like of shape (d,)
        The answer is the point of the last slabs that is nearest this: the least-squares fit to
        the slabs' centres, the answer of `estimate`, or your own point. "auto" is "estimate" with a
        contamination, and otherwise "slabs".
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
        With a slab certificate and a `polytope`. `diagnostics` reports the anchor.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    dispatcher = resolve_solver(solver, (SlabProblem,))
    source = open_input(X, options, multipass_reason="directional_mean")
    partition = plan_partition(source, options, certifies_only=True)
    return _fit_slabs("directional", partition, options, directions, 2.0, anchor, dispatcher)


def _fit_slabs(
    kind: str,
    partition: Partition,
    options: FitOptions,
    directions: int | TableLike | None,
    norm: float | TableLike,
    anchor: str | TableLike,
    solver: SolverDispatcher,
) -> Estimate:
    """Measure slabs on a net, search them, add violated directions, and search again."""
    means, anchor_source, point, status = partition.blocks.means, "given", None, None
    if not isinstance(anchor, str):
        unit = partition.sampling.unit
        point = read_vector(anchor, "anchor", means.shape[1], partition.columns, unit)
        require_in_range(point, "anchor")
    elif (anchor_source := check_choice("anchor", anchor, "auto", "slabs", "estimate")) == "auto":
        anchor_source = "estimate" if options.contamination and kind != "tournament" else "slabs"
    rows, origin = select_source(kind, partition), find_starting_point(means, solver)
    trim = choose_trim(kind, rows.row_count, options)
    measure_slabs = partial(SLAB_FAMILIES[kind], rows, origin, trim, options)

    with rows.limit_blas_threads():
        plan = NetPlan(kind, rows, means, origin, directions, norm, options.seed)
        if anchor_source == "estimate":
            adaptive = fit_samples(partition, options, solver)
            point, status = adaptive.location, adaptive.status
        bounds = measure_slabs(plan.directions, plan.compute_dual_norms(plan.directions))
        for round_index in range(plan.round_count + 1):
            certificate, multipliers, levels, target = _search(kind, bounds, plan, point, solver)
            if round_index == plan.round_count:
                break
            feasible_levels = levels._replace(floor=_get_last_level(certificate))
            refined = _refine(bounds, feasible_levels, certificate.center, plan, measure_slabs)
            if refined is None:
                break
            bounds = refined

    settings = options.delta, options.contamination, options.seed
    rule = SlabRule(kind, origin, bounds.sizes, trim, *settings, *levels)
    duals = {"lower": np.maximum(multipliers, 0), "upper": np.maximum(-multipliers, 0)}
    binding = np.flatnonzero(np.abs(multipliers) > 1e-6 * np.abs(multipliers).max())
    location, point = certificate.center, target if point is None else point
    report = Anchoring(anchor_source, point, compute_norm(location - point), binding)
    fit = Fit(f"{kind}_mean", location, certificate, duals, None, report, rule, status=status)
    return build_estimate(partition, fit, options, solver)


def _search(
    kind: str, bounds: Bounds, plan: NetPlan, anchor: Array | None, solver: SolverDispatcher
) -> tuple[SlabCertificate, Array, Levels, Array]:
    """Search toward the anchor or the slabs' centres; return the levels and that point too."""
    origin, fit_center = bounds.origin, make_center_fitter(bounds, plan.whitened_basis)
    if anchor is not None and len(plan.basis) < len(origin):
        # No slab constrains the part of the anchor outside the data's span.
        anchor = origin + plan.normals @ (anchor - origin) @ plan.basis
    # The levels never depend on the anchor, so a poor one cannot widen the last of them.
    default = None
    if kind == "tournament" and plan.is_exact:
        default = _minimize_widening(bounds, fit_center(0.0), plan.basis, solver)
    levels = bounds.levels or choose_levels(bounds, fit_center(0.0) if default is None else default)
    # At scale 0 the slabs are one point, which the default finds exactly.
    target = anchor if anchor is not None and levels.scale else default
    get_anchor = fit_center if target is None else lambda _: target
    if (result := search_levels(bounds, levels, get_anchor, plan.basis, solver)) is None:
        raise SolverError("even the widest slabs are empty: try fewer directions or another solver")
    return *result, levels, get_anchor(levels.compute_values()[_get_last_level(result[0])])


def _get_last_level(certificate: SlabCertificate) -> int:
    return min(step.level for step in certificate.history if step.feasible)


def _minimize_widening(
    bounds: Bounds, start: Array, basis: Array, solver: SolverDispatcher
) -> Array:
    """Return a point that minimises rho, preferring `start` if it does so up to rounding."""
    units, origin = normalize_directions(bounds), bounds.origin
    best = find_least_widening(units, *bounds.sides(0.0), start - origin, solver, basis)
    if best.point is None or best.widening >= compute_required_widening(bounds, start) * (1 - 1e-9):
        return start
    return origin + best.point


def _refine(
    bounds: Bounds,
    levels: Levels,
    point: Array,
    plan: NetPlan,
    measure_slabs: Callable[[Array, Array], Bounds],
) -> Bounds | None:
    """Return the bounds with further slabs that exclude the point, or None if none is found."""
    centers = np.add(*bounds.sides(levels.compute_values()[levels.floor])) / 2
    net = plan.propose_directions(normalize_directions(bounds), centers, point - bounds.origin)
    if not len(net):
        return None
    proposed = measure_slabs(net, np.ones(len(net)))
    *_, (lower, upper) = intersect_levels(proposed, levels)
    if not (is_violated := compute_violations(net, lower, upper, point) > 0).any():
        return None

    def compute_sides(value: float) -> tuple[Array, Array]:
        (low, high), (new_low, new_high) = bounds.sides(value), proposed.sides(value)
        return np.append(low, new_low[is_violated]), np.append(high, new_high[is_violated])

    directions = np.vstack([bounds.directions, net[is_violated]])
    sizes = np.append(bounds.sizes, proposed.sizes[is_violated])
    return replace(bounds, directions=directions, sizes=sizes, sides=compute_sides)
