"""Apply a one-dimensional estimator along an axis."""

from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sdpmean._data.conversion import OMIT_HINT, is_sparse, read_array, require_finite, to_dense
from sdpmean._typing import Array, NanPolicy, TableLike
from sdpmean._utils.linalg import make_slices
from sdpmean._utils.validation import check_omit_policy

# From finite columns, and their indices among all the series, to one estimate per column.
type Estimator = Callable[[Array, Array], Array]

# A group of columns fits in cache, but is wide enough for its transposed copy to read whole lines.
_GROUP_CELLS, _MIN_GROUP_COLUMNS = 2**17, 8


def apply_along_axis(
    estimator: Estimator, x: TableLike, axis: int | None, nan_policy: NanPolicy
) -> float | Array:
    """Run an estimator on each series of x along an axis."""
    omit = check_omit_policy(nan_policy)
    if is_sparse(x):
        raise TypeError("x is sparse: pass dense columns, or use sdpmean.estimate")
    table = read_array(x, "x")
    values = table.values.ravel() if axis is None else table.values
    if values.ndim == 0 or values.size == 0:
        raise ValueError(f"x is empty or a scalar: it has shape {values.shape}")
    series = np.moveaxis(values, normalize_axis_index(axis or 0, values.ndim), 0)
    columns = to_dense(series.reshape(len(series), -1))

    with np.errstate(all="ignore"):
        is_finite = np.isfinite(columns.sum(axis=0))
        if is_finite.all():
            return estimator(columns, np.arange(len(is_finite))).reshape(series.shape[1:])[()]
        if not omit:
            if table.values.ndim > 2 and not (finite := np.isfinite(table.values)).all():
                position = np.argwhere(~finite)[0].tolist()
                raise ValueError(f"x has NaN or infinity at index {position}{OMIT_HINT}")
            rows = table.values.reshape(len(table.values), -1)
            require_finite(rows, "x", table.columns, hint=OMIT_HINT)
        result = np.full(len(is_finite), np.nan)
        if is_finite.any():
            result[is_finite] = estimator(columns[:, is_finite], np.flatnonzero(is_finite))
        for index in np.flatnonzero(~is_finite):
            column = columns[np.isfinite(columns[:, index]), index]
            if column.size:
                result[index] = estimator(column[:, None], np.array([index]))[0]
            elif values.ndim == 1:
                raise ValueError("x is empty: it has no finite values")
    return result.reshape(series.shape[1:])[()]


def apply_to_column_groups(estimator: Estimator, columns: Array, indices: Array) -> Array:
    """Run an estimator on a few columns at a time, each copied to a row that it may reorder."""
    groups = make_slices(columns.shape[1], max(_GROUP_CELLS // len(columns), _MIN_GROUP_COLUMNS))
    return np.concatenate(
        [estimator(np.array(columns[:, g].T, order="C"), indices[g]) for g in groups]
    )


def partition_tails(series: Array, t: int) -> None:
    """Reorder each row in place so that its t + 1 lowest values come first and highest last."""
    series.partition(t, axis=1)
    if series.shape[1] > 2 * t + 1:
        series[:, t + 1 :].partition(-t - 1, axis=1)


def require_size(method: str, n: int, required_count: int) -> None:
    """Refuse a sample that is too small for the estimator's bound."""
    if n < required_count:
        raise ValueError(
            f"{method} needs at least {required_count} values with these options, but x has {n}"
        )
