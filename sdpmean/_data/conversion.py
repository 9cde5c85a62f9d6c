"""One array, frame or sparse matrix, read as real numbers without a needless copy."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeIs, cast

import array_api_compat
import narwhals as nw
import numpy as np

from sdpmean._typing import Array, Columns, Matrix

if TYPE_CHECKING:
    import dask.array
    import pandas as pd
    from narwhals.typing import IntoDataFrame, IntoSeries
    from scipy.sparse import csr_array

# Sparse data is made dense only up to 512 MB.
MAX_DENSIFIED_CELLS = 2**26
# Distances between larger values could overflow float64.
MAX_MAGNITUDE = 1e300
OMIT_HINT = "; nan_policy='omit' drops such rows"
_NON_REAL_KINDS = {"c": "complex numbers", "U": "text", "S": "text", "T": "text", "M": "dates"}


@dataclass(frozen=True)
class Table:
    """Real values in their own dtype, with NaN for missing cells, and their labels and unit."""

    values: Matrix
    columns: Columns = None
    unit: str | None = None
    index: pd.Index | None = None


def is_sparse(data: object) -> TypeIs[csr_array]:
    """Return whether this is a SciPy sparse container, without importing SciPy to ask."""
    if type(data) is np.ndarray:
        return False
    # Another thread may be halfway through that import.
    check = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return check is not None and check(data)


def is_pandas(data: object) -> TypeIs[pd.Series | pd.DataFrame]:
    """Return whether this is a pandas Series or DataFrame, without importing pandas."""
    return nw.dependencies.is_pandas_series(data) or nw.dependencies.is_pandas_dataframe(data)


def is_dask(data: object) -> TypeIs[dask.array.Array]:
    """Return whether this is a lazy collection, by Dask's own protocol."""
    return hasattr(data, "__dask_graph__") and (
        hasattr(data, "expr") or data.__dask_graph__() is not None
    )


def to_dense(values: Matrix) -> Array:
    """Return the values as a float64 ndarray."""
    return np.asarray(values.toarray() if is_sparse(values) else values, dtype=np.float64)


def shift_sparse(values: csr_array, origin: Array) -> csr_array:
    """Subtract a row from a CSR array, filling only the columns where that row is not zero."""
    if not origin.any():
        return values
    return values - type(values)(origin[None])[np.zeros(values.shape[0], int)]


def read_array(data: object, name: str) -> Table:
    """Read data with any number of dimensions."""
    if isinstance(data, Table):
        return data
    if is_sparse(data):
        return Table(_read_sparse(data, name))
    if isinstance(data, list | tuple):
        return _read_items(data, name)
    data = data.compute() if is_dask(data) else data
    frame = None if isinstance(data, np.ndarray) else wrap_frame(data, name)
    index = data.index if is_pandas(data) else None
    if isinstance(frame, nw.Series):
        return Table(_read_column(frame, name), (frame.name,) if frame.name else None, None, index)
    if isinstance(frame, nw.DataFrame):
        return Table(_read_frame(frame, name), tuple(frame.columns), None, index)
    return Table(_to_real(data, name), None, read_unit(data))


def wrap_frame(data: object, name: str) -> object:
    """Return a frame or a series of any library as one of Narwhals, and other data as it is."""
    if type(data).__name__.endswith("GroupBy"):
        raise TypeError(
            f"{name} is a GroupBy: call sdpmean.estimate_groups(frame, by) on the frame itself"
        )
    try:
        if type(data).__name__ == "RecordBatch" and hasattr(data, "__arrow_c_stream__"):
            data = nw.from_arrow(data, backend="pyarrow")
        frame = nw.from_native(data, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{name} has columns with the same name. {error}") from error
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame: collect it first")
    return frame


def read_unit(data: object) -> str | None:
    """Return the physical unit of an Astropy, Pint or xarray array."""
    if hasattr(type(data), "dims") and hasattr(data, "attrs") and hasattr(data, "data"):
        return read_unit(data.data) or data.attrs.get("units")
    # Asking the type keeps a column or coordinate of that name from passing for the unit.
    names = [name for name in ("unit", "units") if hasattr(type(data), name)]
    unit = getattr(data, names[0]) if names else None
    return None if unit is None else str(unit)


def read_table(data: object, name: str = "X") -> Table:
    """Read rows of samples; one-dimensional data is a single column."""
    table = read_array(data, name)
    values = table.values[:, None] if table.values.ndim == 1 else table.values
    if values.ndim != 2:
        raise ValueError(f"{name} must have one or two dimensions: got shape {values.shape}")
    if values.shape[1] == 0:
        raise ValueError(f"{name} is empty: it has no columns")
    return Table(values, table.columns, table.unit, table.index)


def read_points(data: object, name: str) -> Array:
    """Read a small, complete, non-empty table as float64."""
    return to_complete_points(read_table(data, name), name)


def to_complete_points(table: Table, name: str) -> Array:
    """Return a table's values as float64, unless there are none or some are missing."""
    row_count, column_count = table.values.shape
    if row_count == 0:
        raise ValueError(f"{name} is empty: it has no rows")
    if is_sparse(table.values) and row_count * column_count > MAX_DENSIFIED_CELLS:
        raise ValueError(
            f"{name} would be made dense, beyond the limit of {MAX_DENSIFIED_CELLS:,} cells"
        )
    require_finite(table.values, name, table.columns)
    return to_dense(table.values)


def read_vector(
    data: object, name: str, size: int, columns: Columns = None, unit: str | None = None
) -> Array:
    """Read `size` finite numbers into a new float64 vector, matching any labels to `columns`."""
    table = read_array(data, name)
    require_same_unit(table.unit, unit, name)
    vector = np.array(to_dense(table.values), ndmin=1)
    if vector.shape != (size,):
        raise ValueError(f"{name} must have shape ({size},): got {vector.shape}")
    if not np.isfinite(vector).all():
        raise ValueError(f"{name} is NaN or infinite at index {np.argmin(np.isfinite(vector))}")
    labels = data.index if is_pandas(data) else getattr(data, "columns", None)
    return vector[find_label_order(labels, columns, name)]


def read_square(data: object, name: str, size: int, columns: Columns = None) -> Array:
    """Read a finite matrix with a row and a column for each of `columns`, matching any labels."""
    matrix = read_points([[data]] if np.isscalar(data) else data, name)
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must have shape {(size, size)}: got {matrix.shape}")
    column_labels = getattr(data, "columns", None)
    row_labels = data.index if is_pandas(data) else column_labels
    matrix = matrix[find_label_order(row_labels, columns, name)]
    return matrix[:, find_label_order(column_labels, columns, name)]


def read_slabs(directions: object, lower: object, upper: object) -> tuple[Array, Array, Array]:
    """Read the slabs ``lower <= directions @ x <= upper``, whose sides may be open."""
    normals = read_points(directions, "directions")
    lower_bounds = read_slab_bounds(lower, "lower", len(normals), -np.inf)
    return normals, lower_bounds, read_slab_bounds(upper, "upper", len(normals), np.inf)


def read_slab_bounds(data: object, name: str, size: int, unbounded: float) -> Array:
    """Read one side of some slabs: finite numbers, or the infinity that leaves that side open."""
    bounds = np.array(to_dense(read_array(data, name).values), ndmin=1)
    read_vector(np.where(bounds == unbounded, 0, bounds), name, size)
    return bounds


def describe_invalid_weights(weights: Array, shape: tuple[int, ...]) -> str:
    """Return what is wrong with these weights for rows of this shape, if anything is."""
    if weights.shape not in (shape, shape[-1:]):
        return f"weights must have one entry per row, {shape}: got {weights.shape}"
    valid = (weights >= 0) & (weights < MAX_MAGNITUDE)
    if not valid.all():
        index = ", ".join(map(str, np.argwhere(~valid)[0]))
        return f"weights must be finite and non-negative: got {weights[~valid][0]} at index {index}"
    return "" if weights.any(axis=-1).all() else "weights are all zero"


def find_complete_rows(values: Matrix) -> Array:
    """Return which rows hold neither NaN nor infinity."""
    if is_sparse(values):
        with np.errstate(invalid="ignore"):
            return np.isfinite(values @ np.zeros(values.shape[1]))
    finite = np.isfinite(values)
    return np.ones(values.shape[:-1], bool) if finite.all() else finite.all(axis=-1)


def require_finite(
    values: Matrix, name: str, columns: Columns = None, start: int = 0, hint: str = ""
) -> None:
    """Raise an error that names the first NaN or infinite cell, if there is one."""
    complete = find_complete_rows(values)
    if complete.all():
        return
    row = int(np.argmin(complete))
    cells = to_dense(values[row : row + 1])[0]
    column = int(np.argmin(np.isfinite(cells)))
    description = "a missing value (NaN)" if np.isnan(cells[column]) else "an infinite value"
    label = repr(columns[column]) if columns else column
    raise ValueError(f"{name} has {description} at row {start + row}, column {label}{hint}")


def require_in_range(values: Matrix, name: str = "X") -> None:
    """Refuse values so close to the largest float that distances between them overflow."""
    if not max(float(values.max()), -float(values.min())) < MAX_MAGNITUDE:
        raise ValueError(
            f"{name} has values beyond the limit of 1e300 in magnitude: rescale them or, if they "
            "mark missing cells, replace them with NaN"
        )


def has_moderate_values(values: Matrix) -> bool:
    """Return whether the squares have a finite sum, which is a fast proof of valid cells."""
    cells = values.data if is_sparse(values) else values
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(np.vdot(cells, cells)))


def require_same_unit(unit: str | None, expected: str | None, name: str) -> None:
    """Refuse data in another physical unit than the expected one, if both are known."""
    if unit and expected and unit != expected:
        raise ValueError(f"{name} is in {unit}, where {expected} is expected: convert it")


def require_same_layout(table: Table, layout: Table | None, name: str) -> Table:
    """Refuse a batch whose columns or unit differ from the earlier ones, and return the layout.

    A layout is a table without rows. It takes the names and the unit of the first batch with any.
    """
    column_count = table.values.shape[1]
    if layout is None:
        index = None if table.index is None else table.index[:0]
        return replace(table, values=table.values[:0].copy(), index=index)
    if column_count != (expected_count := layout.values.shape[1]):
        raise ValueError(f"{name} has {column_count} columns, where {expected_count} are expected")
    for found, expected in zip(table.columns or (), layout.columns or (), strict=False):
        if found != expected:
            raise ValueError(f"{name} has column {found!r} where {expected!r} is expected")
    require_same_unit(table.unit, layout.unit, name)
    return replace(layout, columns=layout.columns or table.columns, unit=layout.unit or table.unit)


def find_label_order(
    labels: Iterable[Hashable] | None, columns: Columns, name: str
) -> list[int] | slice:
    """Return the index of each column among the labels, unless either side has none."""
    if not columns or labels is None:
        return slice(None)
    labels = list(labels)
    if labels == list(range(len(columns))) and set(labels) != set(columns):
        return slice(None)
    # Labels are compared as text, which is how a saved fit keeps dates.
    indices = {str(label): index for index, label in enumerate(labels)}
    if absent := [column for column in columns if str(column) not in indices]:
        raise ValueError(f"{name} is labelled, but has no entry for column {absent[0]!r}")
    return [indices[str(column)] for column in columns]


def _read_items(items: Sequence[object], name: str) -> Table:
    """Read a list, whose items may be labelled rows, masked arrays or arrays with a unit."""
    if not items or not hasattr(items[0], "shape") or isinstance(items[0], np.generic):
        is_masked = any(isinstance(item, np.ma.MaskedArray) for item in items)
        return Table(
            _to_real(np.ma.stack(cast("list[Array]", items)) if is_masked else items, name)
        )
    tables = [read_array(item, name) for item in items]
    if len(units := {table.unit for table in tables}) > 1:
        raise ValueError(f"{name} mixes the units {sorted(map(str, units))}: convert them to one")
    values, columns = [table.values for table in tables], None
    labels = [item.axes[-1] for item in items if is_pandas(item)]
    if len(labels) == len(items) and len({part.shape for part in values}) == 1:
        columns = tuple(labels[0])
        orders = (find_label_order(own, columns, name) for own in labels)
        values = [part[..., order] for part, order in zip(values, orders, strict=True)]
    return Table(_to_real(values, name), columns, units.pop())


def _to_real(data: Any, name: str) -> Array:
    data = data.data if hasattr(type(data), "dims") else data
    data = data.magnitude if hasattr(type(data), "magnitude") else data
    if not isinstance(data, np.ndarray) and array_api_compat.is_array_api_obj(data):
        data = _move_to_host(data)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its rows differ in length") from error
    mask = np.ma.getmask(data)
    if mask is not np.ma.nomask and mask.any():
        values = np.where(mask, np.nan, values)
    if values.dtype == object:
        values = _convert_objects(values, name)
    if values.dtype.kind == "V" and np.can_cast(values.dtype, np.float32):
        values = values.astype(np.float32)
    if values.dtype.kind not in "biuf":
        found = _NON_REAL_KINDS.get(values.dtype.kind, f"values of type {values.dtype}")
        raise TypeError(f"{name} must hold real numbers, but holds {found}")
    return values


def _move_to_host(data: Any) -> object:
    """Return another library's array in a form that NumPy can read, by the array API standard."""
    xp = array_api_compat.array_namespace(data)
    data = data.detach().cpu() if array_api_compat.is_torch_array(data) else data
    if xp.isdtype(data.dtype, "real floating") and data.dtype not in (xp.float32, xp.float64):
        data = xp.astype(data, xp.float32)
    return data if hasattr(data, "__array__") else np.from_dlpack(data, device="cpu")


def _convert_objects(cells: Array, name: str) -> Array:
    values = np.empty(cells.shape)
    for index, cell in np.ndenumerate(cells):
        if cell is None or type(cell).__name__ == "NAType":
            values[index] = np.nan
        elif hasattr(cell, "__float__") and np.ndim(cell) == 0 and np.isreal(cell):
            try:
                values[index] = float(cell)
            except OverflowError:
                raise ValueError(f"{name} has a value that overflows float64 at {index}") from None
        else:
            axes = zip(("row", "column"), index, strict=False)
            position = "".join(f", {axis} {i}" for axis, i in axes).replace(",", " at", 1)
            raise TypeError(f"{name} must hold real numbers, but holds {cell!r:.60}{position}")
    return values


def _read_sparse(data: csr_array, name: str) -> csr_array:
    from scipy.sparse import csr_array

    _to_real(np.empty(0, data.dtype), name)
    matrix = csr_array(data.reshape(-1, 1) if data.ndim == 1 else data, dtype=np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _read_frame(frame: nw.DataFrame[IntoDataFrame], name: str) -> Array:
    dtypes = frame.schema.dtypes()
    if dtypes and all(dtype.is_float() for dtype in dtypes):
        return _to_real(frame.to_numpy(), name)
    values = np.empty((len(frame), len(dtypes)), order="F")
    for index, column in enumerate(frame.iter_columns()):
        values[:, index] = _read_column(column, name)
    return values


def _read_column(column: nw.Series[IntoSeries], name: str) -> Array:
    label = f"column {column.name!r} of {name}"
    # A pandas column of objects passes for text until its cells have been looked at.
    is_narrow_integer = column.dtype.is_integer() and column.dtype not in (nw.Int128, nw.UInt128)
    if is_narrow_integer or column.dtype in (nw.Object, nw.Unknown, nw.String):
        return to_dense(_to_real(column.to_numpy(), label))
    if column.dtype.is_numeric() or column.dtype == nw.Boolean:
        return _to_real(column.cast(nw.Float64).to_numpy(), label)
    raise TypeError(f"{label} has type {column.dtype}, not a number type: drop or convert it")
