"""One estimate for each group of rows."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import cast

import narwhals as nw
import numpy as np

from sdpmean._data.conversion import MAX_DENSIFIED_CELLS, Table, is_dask, is_sparse, wrap_frame
from sdpmean._data.labels import factorize_labels
from sdpmean._data.partition import Partition
from sdpmean._data.planning import open_input, plan_partition
from sdpmean._data.row_source import RowSource, get_row_labels
from sdpmean._data.sampling import FitOptions
from sdpmean._data.sources import drop_columns, is_batches, open_with_metadata
from sdpmean._estimators.adaptive.estimate import (
    Constraints,
    apply_constraints,
    build_fit,
    fit_samples,
    map_to_rows,
)
from sdpmean._estimators.group_means import fit_group_means
from sdpmean._estimators.pipeline import Fit, build_estimate, get_corruption, select_samples
from sdpmean._typing import Array, CellsPolicy, RowMetadata, Seed, TableLike
from sdpmean.exceptions import SolverError
from sdpmean.results.diagnostics import Blend, Info
from sdpmean.results.estimate import Estimate
from sdpmean.results.groups import Groups
from sdpmean.solvers import SolverChoice, SolverDispatcher, resolve_solver


@dataclass(frozen=True)
class _Group:
    """A group's rows: their positions in X, their total weight, and how they are read."""

    positions: Array
    mass: float
    source: RowSource
    partition: Partition


def estimate_groups(
    X: TableLike,
    by: TableLike | Hashable | list[Hashable],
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
) -> Groups:
    """Estimate the mean of each group of rows.

    Outliers are detected once, among the residuals from each group's median. Each answer is a
    weighted mean of its own group's rows. Averaged by the kept rows' counts, the answers give that
    of `estimate` on the whole table, unless that takes a difference between groups for outliers.

    Parameters
    ----------
    X : array, or a pandas, Polars or Arrow table
        Rows of samples, in memory.
    by : array-like, str or list of str
        A label for each row, or the names of the columns that hold the labels. Rows with a
        missing label form the group None.
    delta : float
        The failure probability of each group's `Estimate.error_bound`.
    contamination : float
        An upper bound, below 0.5, on the share of the table's rows that may be arbitrary. A
        group's proven bounds assume that it holds within that group.
    weights : array-like or str, optional
        A non-negative relative weight for each row of X, or the name of their column.
    keys : array-like or str, optional
        A label for each row of X, or the name of their column. Rows with one key may be
        correlated, and `Estimate.compare` pairs the keys that two groups share.
    serial : bool
        Whether each group's rows are consecutive in time, and may be autocorrelated.
    constraints : callable, optional
        From a CVXPY variable of shape (d,) to convex constraints, which every group has to meet.
    solver : str or Solver
        "auto", "native", the name of an installed CVXPY solver, or a solver object.
    nan_policy : {"raise", "omit", "cells"}
        "omit" equals deleting the rows with NaN or infinity first. With "cells", each column uses
        the cells that it has.
    rng : int or numpy.random.Generator
        The source of the random blocks.

    Returns
    -------
    Groups
        A mapping from label to `Estimate`, whose `dropped` refers to the rows of X. A group that
        cannot be estimated, such as one without complete rows, has the location NaN and a note
        that says why.

    Examples
    --------
    >>> import pandas as pd, sdpmean as sm
    >>> orders = pd.DataFrame({"shop": ["a", "a", "b"], "spend": [1.0, 3.0, 7.0]})
    >>> sm.estimate_groups(orders, "shop").to_pandas()["spend"].to_dict()
    {'a': 2.0, 'b': 7.0}
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng, serial=serial, cells=True)
    dispatcher = resolve_solver(solver)
    source, by_names, members = _open_table(X, by, weights, keys, options)
    # Whatever fails on the whole table is not the fault of one group, so it raises.
    partition = plan_partition(source, options, certifies_only=True)
    table_fit = fit_samples(partition, options, dispatcher)
    if constraints is not None:
        apply_constraints(table_fit, partition, constraints)

    groups, estimates = {}, {}
    metadata = _expand_metadata(source)
    for label, positions in members.items():
        try:
            groups[label] = _open_group(source, positions, metadata, options)
        except ValueError as error:
            estimates[label] = _build_failure(source.table, error)
    fits = _fit_groups([*groups.values()], source, table_fit.location, options, dispatcher)
    for (label, group), fit in zip(groups.items(), fits, strict=True):
        own_dispatcher = resolve_solver(solver)
        own_dispatcher.usage.update(dispatcher.usage)
        try:
            fit = _map_to_table(map_to_rows(fit, group.partition, group.source), group, source)
            if constraints is not None:
                fit = apply_constraints(fit, group.partition, constraints)
            estimates[label] = build_estimate(group.partition, fit, options, own_dispatcher)
        except (ValueError, SolverError) as error:
            estimates[label] = _build_failure(source.table, error)
    counts = [groups[label].source.row_count if label in groups else 0 for label in members]
    return Groups({label: estimates[label] for label in members}, by_names, source.columns, counts)


def _open_table(
    X: TableLike, by: object, weights: object, keys: object, options: FitOptions
) -> tuple[RowSource, tuple[Hashable, ...], dict[Hashable, Array]]:
    """Return all rows, the names of the columns of labels, and each label's positions."""
    if is_dask(X) or is_batches(X):
        raise TypeError("X must be one table in memory: compute it, or join its batches")
    named_columns = _get_label_columns(X, by)
    labels = {f"by[{name!r}]": column for name, column in named_columns.items()} or {"by": by}
    by_names = tuple(named_columns)
    data = drop_columns(X, tuple(name for name in by_names if not isinstance(name, str)))  # type: ignore[misc]
    metadata = labels | {"weights": weights, "keys": keys}
    rows, aligned = open_with_metadata(data, metadata, omit=False)
    source = open_input(rows.table, options, weights=aligned["weights"], keys=aligned["keys"])
    source = replace(
        cast("RowSource", source), table=rows.table, metadata_columns=rows.metadata_columns
    )
    return source, by_names, _split_rows([aligned[name] for name in labels], rows.row_count)


def _get_label_columns(X: TableLike, by: object) -> dict[Hashable, object]:
    """Return the columns that `by` names, as row metadata; none if it has a label for each row."""
    frame = wrap_frame(X, "X")
    if np.iterable(by) and not isinstance(by, str | list | tuple):
        return {}
    names = [*by] if isinstance(by, list | tuple) else [by]
    if isinstance(frame, nw.DataFrame) and 0 < len({*names} & {*frame.columns}) == len(names):
        # Only text can name a column as metadata, and pandas has other names too.
        return {
            name: name if isinstance(name, str) else frame.get_column(name).to_native()  # type: ignore[arg-type]
            for name in names
        }
    if not isinstance(by, list | tuple) or len(by) != np.shape(cast("Array", X))[0]:
        raise ValueError(f"by must name columns of X, or give a label for each row: got {by!r:.80}")
    return {}


def _split_rows(label_columns: list[object], row_count: int) -> dict[Hashable, Array]:
    """Return the positions of the rows of each distinct label, or tuple of labels, in order."""
    if not row_count:
        raise ValueError("X is empty: it has no rows")
    factors = [factorize_labels(column, row_count, "by") for column in label_columns]
    order = np.lexsort([codes for _, codes in reversed(factors)])
    is_last = np.any([np.diff(codes[order]) for _, codes in factors], axis=0)
    members: dict[Hashable, Array] = {}
    for positions in np.split(order, np.flatnonzero(is_last) + 1):
        labels = tuple(distinct[codes[positions[0]]] for distinct, codes in factors)
        members[labels if len(labels) > 1 else labels[0]] = positions
    return members


def _expand_metadata(source: RowSource) -> dict[str, Array]:
    """Return the validated weights and key codes that the source has, for every row of X."""
    is_used, metadata = source.find_used_rows(), {}
    has_zero_weights = source.row_count + source.omitted_count < len(is_used)
    if source.weights is not None or has_zero_weights:
        metadata["weights"] = np.zeros(len(is_used))
        metadata["weights"][is_used] = source.get_weights()
    if source.key_codes is not None:
        metadata["keys"] = np.zeros(len(is_used), np.uint64)
        metadata["keys"][is_used] = source.key_codes[source.keys]
    return metadata


def _open_group(
    whole: RowSource, positions: Array, metadata: dict[str, Array], options: FitOptions
) -> _Group:
    table = replace(whole.table, values=whole.table.values[positions], index=None)
    weights, keys = (
        metadata[name][positions] if name in metadata else None for name in ("weights", "keys")
    )
    source = cast("RowSource", open_input(table, options, weights=weights, keys=keys))
    source.metadata_columns = whole.metadata_columns
    partition = plan_partition(source, options, certifies_only=True)
    mass = source.row_count if weights is None else weights.sum()
    return _Group(positions, mass, source, partition)


def _fit_groups(
    groups: list[_Group],
    whole: RowSource,
    table_location: Array,
    options: FitOptions,
    solver: SolverDispatcher,
) -> Iterable[Fit]:
    """Return the groups' fits, in terms of their samples: rows or key means."""
    is_too_large = whole.row_count * whole.column_count > MAX_DENSIFIED_CELLS
    if not groups or (is_sparse(whole.table.values) and is_too_large):
        # Residuals are dense, so here the groups cannot share them.
        return [fit_samples(group.partition, options, solver) for group in groups]
    samples, names = zip(*(select_samples(group.partition) for group in groups), strict=True)
    group_weights = np.array([group.mass for group in groups], float)
    means = fit_group_means(
        [*samples],
        group_weights,
        table_location,
        options,
        solver,
        costs_by_weight=names[0] == "rows",
    )
    return [
        build_fit(mean, name, get_corruption(rows, name, group.partition.sampling)[1], options)
        for mean, name, rows, group in zip(means, names, samples, groups, strict=True)
    ]


def _map_to_table(fit: Fit, group: _Group, whole: RowSource) -> Fit:
    """Express positions within a group as positions in X or, for dropped rows, as its labels."""
    report, dropped = cast("Blend", fit.diagnostics), group.positions[fit.dropped]
    if len(dropped):
        dropped = get_row_labels(whole.table.index, dropped)
    report = replace(report, suspects=group.positions[report.suspects])
    return replace(fit, dropped=dropped, diagnostics=report)


def _build_failure(table: Table, error: Exception) -> Estimate:
    return Estimate(
        method="estimate",
        location=np.full(table.values.shape[1], np.nan),
        certificate=None,
        duals={},
        weights=None,
        info=Info("none", 0, 0),
        columns=table.columns,
        evidence=None,
        proof=None,
        notes=(str(error),),
    )
