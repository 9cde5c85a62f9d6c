"""Per-row labels: aligning series by index, and numbering keys and groups without loss."""

import hashlib
import sys
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING

import narwhals as nw
import numpy as np

from sdpmean._data.conversion import is_pandas
from sdpmean._typing import Array

if TYPE_CHECKING:
    import pandas as pd
    from narwhals.typing import IntoSeries

# Integers within this multiple of their count are numbered by a table, which avoids a sort.
_MAX_DENSE_RANGE_RATIO = 4


def align_series(series: object, index: pd.Index | None, name: str) -> object:
    """Return a pandas Series in the order of X's index, and anything else as it is."""
    if index is None or not is_pandas(series) or series.index.equals(index):
        return series
    hint = f"make {name} a column of X, or pass {name}.to_numpy() to match by position"
    if not series.index.is_unique:
        raise ValueError(f"{name} has repeated labels, in another order than X's: {hint}")
    if len(series) == len(index) and not index.is_unique:
        raise ValueError(f"the index of X has repeated labels, and that of {name} has none: {hint}")
    positions = series.index.get_indexer(index)
    if (positions < 0).any():
        absent = index[np.argmin(positions)]
        raise ValueError(f"{name} is labelled, but has no entry for row {absent!r} of X: {hint}")
    return series.iloc[positions]


def factorize_labels(labels: object, size: int, name: str) -> tuple[list[Hashable], Array]:
    """Return the distinct labels in their own order, and each row's index among them.

    Missing labels become None, which comes last.
    """
    series = _wrap_series(labels)
    if series is not None:
        values, is_missing = _read_series(series)
    elif isinstance(labels, list | tuple):
        # NumPy would turn a list of large integers into floats, and one with NaN into text.
        values, is_missing = np.fromiter(labels, object), np.zeros(len(labels), bool)
    else:
        values, is_missing = np.asarray(labels), np.ma.getmaskarray(np.ma.asanyarray(labels))
        values = values[~is_missing] if is_missing.any() else values
    if is_missing.shape != (size,):
        raise ValueError(
            f"{name} must give one label to each of {size} rows: got shape {is_missing.shape}"
        )

    try:
        unique, inverse = _find_unique(values)
    except TypeError as error:
        raise TypeError(f"{name} must hold hashable labels, such as tuples: {error}") from error
    order = [*range(len(unique))]
    if values.dtype.kind not in "biuU":
        order = [index for index in order if not _is_missing(unique[index])]
    if (ranks := _get_category_ranks(series)) is not None:
        order.sort(key=lambda index: ranks[unique[index]])
    elif values.dtype == object:
        with suppress(TypeError):  # Labels of mixed types keep the order of first appearance.
            order = sorted(order, key=unique.__getitem__)
    distinct = [unique[index] for index in order]
    if len(order) == len(unique) == 0 or len(order) < len(unique) or is_missing.any():
        distinct.append(None)

    numbers = np.full(len(unique), len(order))
    numbers[order] = np.arange(len(order))
    row_numbers = np.full(size, len(order))
    row_numbers[~is_missing] = numbers[inverse]
    return distinct, row_numbers


def encode_keys(keys: object, mask: Array) -> tuple[Array, Array]:
    """Return the sorted codes of the masked rows' keys, and each such row's index among them.

    A code has 64 bits, and is the same for equal keys whatever container holds them.
    """
    distinct, row_numbers = factorize_labels(keys, len(mask), "keys")
    if distinct[-1] is None and (is_missing := (row_numbers == len(distinct) - 1) & mask).any():
        raise ValueError(f"keys has a missing label at row {np.argmax(is_missing)}")
    row_numbers = row_numbers if mask.all() else row_numbers[mask]
    used = np.flatnonzero(np.bincount(row_numbers, minlength=len(distinct)))
    codes = _encode_labels([distinct[index] for index in used.tolist()])
    numbers = np.zeros(len(distinct), np.min_scalar_type(len(used)))
    codes, numbers[used] = np.unique(codes, return_inverse=True)
    return codes, numbers[row_numbers]


def _wrap_series(labels: object) -> nw.Series[IntoSeries] | None:
    """Return any library's column, whose own dtype is exact where NumPy's may not be."""
    library = type(labels).__module__.partition(".")[0]
    if library == "pandas" and getattr(labels, "ndim", 0) == 1:
        pandas = sys.modules["pandas"]
        is_nested = isinstance(labels, pandas.MultiIndex)
        labels = pandas.Series([*labels] if is_nested else labels)  # type: ignore[misc]
    elif library == "pyarrow" and isinstance(labels, sys.modules["pyarrow"].Array):
        labels = sys.modules["pyarrow"].chunked_array([labels])
    series = nw.from_native(labels, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def _read_series(series: nw.Series[IntoSeries]) -> tuple[Array, Array]:
    """Return the labels that are not null, and which rows are null."""
    is_missing, present = series.is_null().to_numpy(), series.drop_nulls()
    dtype = series.dtype
    is_naive_time = isinstance(dtype, nw.Datetime) and dtype.time_zone is None
    if is_naive_time or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)):
        return present.to_numpy(), is_missing
    values = np.fromiter(present.to_list(), object)
    if isinstance(dtype, nw.Datetime) and not is_pandas(series.to_native()):
        # Python's datetime stops at microseconds, so finer instants stay NumPy's, in UTC.
        instants = present.to_numpy()
        for row in np.flatnonzero(instants != instants.astype("datetime64[us]")):
            values[row] = instants[row]
    return values, is_missing


def _get_category_ranks(series: nw.Series[IntoSeries] | None) -> dict[Hashable, int] | None:
    if series is None:
        return None
    native = series.to_native()
    if is_pandas(native) and native.dtype == "category":
        return {label: rank for rank, label in enumerate(native.cat.categories)}
    if isinstance(series.dtype, nw.Enum):
        return {label: rank for rank, label in enumerate(series.dtype.categories)}
    return None


def _find_unique(values: Array) -> tuple[list[Hashable], Array]:
    """Return the distinct values as Python objects, and each value's index among them."""
    if values.dtype == object:
        first_rows: dict[Hashable, int] = {}
        rows = map(first_rows.setdefault, values.tolist(), range(len(values)), strict=True)
        inverse = _find_unique(np.fromiter(rows, np.int64, len(values)))[1]
        return [*first_rows], inverse
    if values.dtype.kind in "iu" and values.itemsize >= 4 and values.size:
        lowest = values.min()
        extent = int(values.max()) - int(lowest)
        if extent <= _MAX_DENSE_RANGE_RATIO * len(values):
            offsets, is_used = (values - lowest).astype(np.int64), np.zeros(extent + 1, bool)
            is_used[offsets] = True
            unique = np.flatnonzero(is_used).astype(values.dtype) + lowest
            return unique.tolist(), (is_used.cumsum() - 1)[offsets]
    unique, inverse = np.unique(values, return_inverse=True)
    if values.dtype.kind != "M":
        return unique.tolist(), inverse
    pairs = zip(unique, unique.astype("datetime64[us]"), strict=True)
    return [coarse.item() if coarse == exact else exact for exact, coarse in pairs], inverse


def _is_missing(label: object) -> bool:
    return label is None or type(label).__name__ == "NAType" or label != label


def _encode_labels(labels: list[Hashable]) -> Array:
    with suppress(OverflowError):
        if {*map(type, labels)} == {int}:
            return np.array(labels, np.int64).view(np.uint64)
    return np.fromiter(map(_encode_label, labels), np.uint64, len(labels))


def _encode_label(label: object) -> int:
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    if isinstance(label, int | np.integer) and -(2**63) <= int(label) < 2**64:
        return int(label) % 2**64
    if isinstance(label, datetime) and label.tzinfo:
        label = label.astimezone(UTC).replace(tzinfo=None)
    if isinstance(label, date | np.datetime64):
        instant = np.datetime64(label.isoformat()) if isinstance(label, date) else label
        microseconds = instant.astype("datetime64[us]")
        if microseconds == instant:
            return int(microseconds.astype(np.uint64))
        label = instant
    return int.from_bytes(hashlib.blake2b(str(label).encode(), digest_size=8).digest())
