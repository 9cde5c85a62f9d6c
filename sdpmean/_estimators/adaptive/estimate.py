"""The recommended estimator."""

from collections.abc import Callable
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from typing import TYPE_CHECKING, cast

import numpy as np

from sdpmean._data.accumulator import BlockMeans
from sdpmean._data.block_means import label_rows
from sdpmean._data.partition import Partition
from sdpmean._data.planning import open_input, plan_partition
from sdpmean._data.row_source import RowSource, get_row_labels
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.adaptive.mean import WeightedMean, fit_adaptive_mean
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED
from sdpmean._estimators.pipeline import (
    MAX_WEIGHTED_ROWS,
    Fit,
    build_estimate,
    get_corruption,
    select_samples,
)
from sdpmean._typing import Array, CellsPolicy, DataLike, RowMetadata, Seed
from sdpmean._utils.linalg import compute_norm, divide_or_zero
from sdpmean.results.diagnostics import Blend
from sdpmean.results.estimate import Estimate
from sdpmean.results.margins import compute_margins
from sdpmean.solvers import SolverChoice, SolverDispatcher, resolve_solver
from sdpmean.solvers._drivers.projection import project_onto_constraints

if TYPE_CHECKING:
    import cvxpy as cp

type Constraints = Callable[[cp.Variable], cp.Constraint | list[cp.Constraint]]


def estimate(
    X: DataLike | BlockMeans,
    *,
    delta: float = 0.01,
    contamination: float = 0.0,
    weights: RowMetadata = None,
    keys: RowMetadata = None,
    serial: bool = False,
    constraints: Constraints | None = None,
    solver: SolverChoice = "auto",
    nan_policy: CellsPolicy = "raise",
    rng: Seed = 0,
) -> Estimate:
    """Estimate the mean, adapting to the data's tails, skew and scale.

    Outliers are dropped, within the stated `contamination`. One quadratic program then blends the
    mean of the other rows with clipped means, as far as that lowers the estimated error, and
    another finds weights on the rows that give this blend. The answer is ``weights @ X``, and does
    not depend on the columns' units. These steps are heuristics, on which no proof rests.

    Parameters
    ----------
    X : data
        Rows of samples: an array or memory map, a pandas, Polars or Arrow table, a SciPy sparse
        matrix, a Dask array or frame, batches (an iterable, or a function that returns one), or
        a `BlockMeans`. One-dimensional data is n samples of one coordinate.
    delta : float
        The failure probability of `Estimate.error_bound`. Gross outliers with the weight of about
        4 ln(1/delta) average rows are dropped even without `contamination`.
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary. At 0 the target
        is the mean of the distribution of all rows, tail included. With `weights` it is a share
        of the total weight too, and with `keys` a share of the keys.
    weights : array-like or str, optional
        A non-negative weight for each row, or the name of the column that holds them. The target
        is the weighted mean. Weights are relative, and do not count as repeated rows.
    keys : array-like or str, optional
        A label for each row, or the name of their column. Rows with one label may be correlated,
        so the independent units are the keys. A pandas Series is matched to X's index.
    serial : bool
        Whether the rows are consecutive in time. Intervals and calibrated sets then allow for
        autocorrelation, and there is no proven bound.
    constraints : callable, optional
        From a CVXPY variable of shape (d,) to convex constraints on it. The answer is then the
        nearest point that meets them, in units of each column's standard error, found by Clarabel.
        The evidence is for that point. ``duals["side"]`` has each constraint's multipliers, for
        half the squared distance.
    solver : str or Solver
        "auto", "native", the name of an installed CVXPY solver, or a solver object. It gets every
        problem that it supports, and ``info.solvers`` says which solver solved what.
    nan_policy : {"raise", "omit", "cells"}
        "omit" equals deleting the rows with NaN or infinity first. With "cells", each column uses
        the cells that it has, which must be missing at random; there is then no proven bound.
    rng : int or numpy.random.Generator
        The source of the random blocks. The same data and options give the same answer.

    Returns
    -------
    Estimate
        With a verified centrality certificate, one weight per row, and the rows that were dropped.

    Raises
    ------
    ValueError, TypeError
        For bad input, naming the cause.
    SolverError
        If the certificate cannot be verified.

    Examples
    --------
    >>> import numpy as np, sdpmean as sm
    >>> X = np.random.default_rng(0).standard_t(2.1, size=(1000, 5))
    >>> fit = sm.estimate(X)
    >>> bool(fit.verify(X))
    True
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng, serial=serial, cells=True)
    dispatcher = resolve_solver(solver)
    source = open_input(X, options, weights=weights, keys=keys)
    partition = plan_partition(source, options, certifies_only=True)
    fit = fit_samples(partition, options, dispatcher)
    if isinstance(source, RowSource):
        fit = map_to_rows(fit, partition, source)
    if constraints is not None:
        fit = apply_constraints(fit, partition, constraints)
    return build_estimate(partition, fit, options, dispatcher)


def fit_samples(partition: Partition, options: FitOptions, solver: SolverDispatcher) -> Fit:
    """Return the weighted mean of the independent samples: rows, key means or block means."""
    samples, name = select_samples(partition)
    corrupted_count, costs = get_corruption(samples, name, partition.sampling)
    with samples.limit_blas_threads():
        mean = fit_adaptive_mean(samples, options, solver, corrupted_count, costs)
    return build_fit(mean, name, costs, options)


def build_fit(mean: WeightedMean, name: str, costs: Array | None, options: FitOptions) -> Fit:
    """Return the fit for a weighted mean of samples, whose plural is `name`."""
    notes: tuple[str, ...] = ()
    if mean.report.dropped and not options.contamination:
        is_dropped = mean.status >= AMBIGUOUS_DROPPED
        share = np.average(is_dropped, weights=costs)
        suggestion = min(float(Context(1, ROUND_CEILING).create_decimal(f"{2 * share:.6g}")), 0.49)
        notes = (
            f"contamination=0 says that all {name} are genuine, so the intervals hold the dropped "
            f"ones too; contamination={suggestion:g} would exclude them",
        )
    report = replace(mean.report, unit=name)
    return Fit(
        "estimate", mean.location, None, {}, mean.weights, report, None, notes, status=mean.status
    )


def map_to_rows(fit: Fit, partition: Partition, source: RowSource) -> Fit:
    """Express the weights and the dropped samples in terms of the rows of X."""
    weights, report = np.asarray(fit.weights), cast("Blend", fit.diagnostics)
    is_dropped, suspects = np.asarray(fit.status) >= AMBIGUOUS_DROPPED, report.suspects
    if report.unit != "rows":
        if source.keys is None and source.row_count > MAX_WEIGHTED_ROWS:
            return fit
        # A sample's rows share its weight in proportion to their own.
        labels = source.keys
        if labels is None:
            labels = label_rows(
                partition.sampling.units or partition.sampling.blocking, source.row_count
            )
            labels = (np.bincount(labels) > 0).cumsum()[labels] - 1
        weight_sums = np.bincount(labels, source.weights)
        weights, is_dropped = (
            (weights / weight_sums)[labels] * source.get_weights(),
            is_dropped[labels],
        )
        suspects = np.array([np.argmax(labels == suspect) for suspect in suspects], int)

    dropped = np.flatnonzero(is_dropped)
    skips_rows = source.mask is not None or source.omitted_count > 0
    if skips_rows and not source.is_one_shot:
        positions = np.flatnonzero(is_used := source.find_used_rows())
        dropped, suspects = positions[dropped], positions[suspects]
        if not source.omitted_count:  # The other rows have weight 0, and keep an entry.
            used_weights, weights = weights, np.zeros(len(is_used))
            weights[positions] = used_weights
    if len(dropped):
        dropped = get_row_labels(source.read_index(), dropped)
    return replace(
        fit, weights=weights, dropped=dropped, diagnostics=replace(report, suspects=suspects)
    )


def apply_constraints(fit: Fit, partition: Partition, constraints: Constraints) -> Fit:
    """Move the location to the nearest point that meets the constraints, in standard errors."""
    is_kept = np.asarray(fit.status) < AMBIGUOUS_DROPPED
    errors = compute_margins(select_samples(partition)[0], [is_kept], partition.sampling).errors[0]
    location, multipliers, certificate = project_onto_constraints(fit.location, constraints, errors)
    distance = compute_norm(divide_or_zero(location - fit.location, errors))
    note = f"the constraints moved the answer by {distance:.3g} standard errors"
    return replace(
        fit,
        location=location,
        duals={"side": multipliers},
        notes=(*fit.notes, note),
        constraints=certificate,
    )
