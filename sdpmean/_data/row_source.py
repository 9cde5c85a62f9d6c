"""Rows that are read in chunks, so that one piece of code serves memory, disk and clusters."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np

from sdpmean._data.conversion import (
    OMIT_HINT,
    Table,
    find_complete_rows,
    has_moderate_values,
    is_sparse,
    require_finite,
    require_in_range,
    require_same_layout,
    to_dense,
)
from sdpmean._typing import Array, Columns, Matrix
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.linalg import make_slices
from sdpmean._utils.parallel import limit_blas_threads, map_in_threads
from sdpmean._utils.progress import track_progress

if TYPE_CHECKING:
    import pandas as pd

# 2 MB of float64, so that a chunk and its temporaries stay in cache.
CHUNK_CELLS = 2**18
# Narrow chunks stop at this length, so that their per-row temporaries stay in cache too.
_MAX_CHUNK_ROWS = 2**15
# A frame's columns lie on different pages, and copying more of them at once is 6 times as slow.
_TRANSPOSED_COLUMNS = 256
# Larger chunks are left to the BLAS threads, one chunk at a time.
MAX_THREADED_CHUNK_CELLS = 16 * CHUNK_CELLS


class Chunk(NamedTuple):
    """Non-empty float64 rows, C-ordered or CSR, that follow `start` used rows."""

    values: Matrix
    start: int
    weights: Array | None = None
    keys: Array | None = None

    @property
    def rows(self) -> slice:
        """The chunk's part of an array with one entry per used row."""
        return slice(self.start, self.start + self.values.shape[0])

    @property
    def indices(self) -> Array:
        """Each row's index among the used rows."""
        return np.arange(self.start, self.start + self.values.shape[0])

    def take(self, indices: Array) -> Array:
        """Return a dense copy of the chunk's rows among some sorted indices of used rows."""
        first, last = indices.searchsorted([self.rows.start, self.rows.stop])
        return to_dense(self.values[indices[first:last] - self.start])


@dataclass(eq=False)
class RowSource:
    """A sequence of tables with the same columns, and the metadata of their rows.

    Indices count only the used rows, so omitting a row equals deleting it first.

    Attributes
    ----------
    table : Table
        The data if it is in memory, and otherwise an empty table with its layout.
    batches : callable or None
        Starts a pass over the tables of a stream.
    omit : bool
        Whether rows with a missing cell are left out.
    name : str
        The argument's name, for error messages.
    is_one_shot : bool
        Whether the stream can be read only once.
    has_missing : bool
        Whether missing cells were found, and are allowed by ``nan_policy="cells"``.
    mask : ndarray or None
        Which input rows are used. It includes the effect of `omit`.
    fill : ndarray or None
        Values for the missing cells of each column.
    weights, keys : ndarray or None
        For each used row, its weight, with mean 1, and the index of its key in `key_codes`.
    key_codes : ndarray or None
        The sorted 64-bit codes of the distinct keys.
    metadata_columns : dict of str to str
        For "weights", "keys" and any other metadata, the column of X that held it.
    notes : tuple of str
        What the summary should say about how X was read.
    counts : tuple of int or None
        The numbers of used and of omitted rows, once they are known.
    """

    table: Table
    batches: Callable[[], Iterable[Table]] | None = None
    omit: bool = False
    name: str = "X"
    is_one_shot: bool = False
    has_missing: bool = False
    mask: Array | None = None
    fill: Array | None = None
    weights: Array | None = None
    keys: Array | None = None
    key_codes: Array | None = None
    metadata_columns: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    counts: tuple[int, int] | None = None

    @property
    def column_count(self) -> int:
        """The number of columns."""
        return self.table.values.shape[1]

    @property
    def columns(self) -> Columns:
        """The column names."""
        return self.table.columns

    @property
    def is_in_memory(self) -> bool:
        """Whether `table` holds all the rows."""
        return self.batches is None

    @property
    def is_uncounted_stream(self) -> bool:
        """Whether counting the rows would take a pass over a stream."""
        return self.counts is None and not self.is_in_memory

    @property
    def is_contiguous(self) -> bool:
        """Whether chunks are views of the input."""
        values = self.table.values
        is_filtered = self.omit or self.mask is not None or self.fill is not None
        if is_filtered or not isinstance(values, np.ndarray):
            return False
        return values.dtype == np.float64 and values.flags.c_contiguous

    @property
    def row_count(self) -> int:
        """The number of used rows, which costs a pass if none has been made."""
        self.counts = self.counts or self._count_rows()
        return self.counts[0]

    @property
    def omitted_count(self) -> int:
        """The number of rows that `nan_policy` leaves out."""
        self.counts = self.counts or self._count_rows()
        return self.counts[1]

    def get_weights(self) -> Array:
        """Return the weight of each used row."""
        return np.ones(self.row_count) if self.weights is None else self.weights

    def select_rows(self, mask: Array, omitted_count: int) -> Self:
        """Return the source that uses the input rows in a mask, none of which `omit` rejects."""
        counts = int(np.count_nonzero(mask)), omitted_count
        return replace(self, omit=False, mask=None if mask.all() else mask, counts=counts)

    def reduce[T](
        self,
        summarize: Callable[[Chunk], T],
        merge: Callable[[T, T], T],
        *,
        min_rows: int = 1,
        dense: bool = False,
    ) -> T:
        """Make one pass: summarize each chunk, and merge the summaries in order.

        A chunk has `min_rows` rows where its table does. With `dense`, none is sparse.
        """
        values = self.table.values
        # Rows that surely fit one chunk skip the generators, which would cost more than the sums.
        if 0 < values.size <= _MAX_CHUNK_ROWS and self.is_contiguous:
            return summarize(Chunk(values, 0, self.weights, self.keys))
        chunks = track_progress(self._iterate_chunks(min_rows, dense), "reading rows")
        with map_in_threads(summarize, chunks, self._supports_threads(min_rows)) as summaries:
            for first in summaries:
                return reduce(merge, summaries, first)
        raise self.make_empty_error()

    def collect(self, function: Callable[[Chunk], Array], *, dense: bool = True) -> Array:
        """Make one pass, and concatenate the arrays that a function gives for the chunks."""
        return np.concatenate(self.reduce(lambda chunk: [function(chunk)], add, dense=dense))

    def take(self, indices: Array) -> Array:
        """Return the rows at sorted indices, dense. The result may be a view of the input."""
        values = self.table.values
        if not self.is_in_memory or self.row_count != values.shape[0]:
            return self.collect(lambda chunk: chunk.take(indices), dense=False)
        return self._to_filled(values if len(indices) == self.row_count else values[indices])

    def sample_rows(self, size: int, seed: int) -> Array:
        """Return a random subsample of the rows, or all of them if they are no more."""
        return self.take(sample_indices(self.row_count, size, seed))

    def copy_to_memory(self) -> RowSource:
        """Read the used rows into a dense copy, in one pass."""
        # A stream may refill its buffer before the chunks are concatenated.
        values = self.collect(lambda c: c.values if self.is_in_memory else c.values.copy())
        table = Table(values, self.columns, self.table.unit)
        counts = len(values), self.omitted_count
        return replace(
            self, table=table, batches=None, omit=False, is_one_shot=False, mask=None, counts=counts
        )

    def find_used_rows(self) -> Array:
        """Return, for each input row, whether it is used."""
        if self.mask is not None:
            return self.mask
        if not self.omit:
            return np.ones(self.row_count, bool)
        unfiltered = replace(self, omit=False, counts=None)
        return unfiltered.collect(lambda chunk: find_complete_rows(chunk.values), dense=False)

    def read_index(self) -> pd.Index | None:
        """Return the pandas index of all input rows, if every table has one."""
        if self.is_in_memory or self.is_one_shot or self.table.index is None:
            return None if self.is_one_shot else self.table.index
        return concatenate_indexes([table.index for table in self._iterate_tables()])

    def require_finite(self) -> None:
        """Make one pass, and raise for the first cell that is missing or out of range."""
        name, columns = self.name, self.columns

        def check_chunk(chunk: Chunk) -> None:
            if not has_moderate_values(chunk.values):
                require_finite(chunk.values, name, columns, chunk.start, OMIT_HINT)
                require_in_range(chunk.values, name)

        self.reduce(check_chunk, lambda *_: None)

    def limit_blas_threads(self, min_rows: int = 1) -> AbstractContextManager[object]:
        """Keep BLAS on one thread between passes too, since it rounds differently on more."""
        if self._supports_threads(min_rows) and self.row_count * self.column_count > CHUNK_CELLS:
            return limit_blas_threads()
        return nullcontext()

    def make_empty_error(self) -> ValueError:
        """Return the error for a source without rows."""
        detail = " that are free of NaN and infinity" if self.omit else ""
        return ValueError(f"{self.name} is empty: it has no rows{detail}")

    def slice_metadata(self, input_rows: slice, used_rows: slice) -> RowSource:
        """Return the settings for one table of the source, without any data."""
        return RowSource(
            Table(np.empty((0, self.column_count)), self.columns, self.table.unit),
            omit=self.omit,
            mask=None if self.mask is None else self.mask[input_rows],
            fill=self.fill,
            weights=None if self.weights is None else self.weights[used_rows],
            keys=None if self.keys is None else self.keys[used_rows],
        )

    def split_table(self, table: Matrix, start: int, min_rows: int, dense: bool) -> Iterator[Chunk]:
        """Cut the table to which this source's mask, weights and keys belong."""
        row_count, cells_per_row = table.shape
        keeps_sparse = is_sparse(table) and not dense and self.fill is None
        if keeps_sparse:
            cells_per_row = 1 + table.size // max(row_count, 1)
        step = max(min_rows, min(CHUNK_CELLS // cells_per_row, _MAX_CHUNK_ROWS), 1)
        used_count = 0
        for rows in make_slices(row_count, step):
            values = table[rows] if keeps_sparse else self._to_filled(table[rows])
            if self.omit or self.mask is not None:
                is_used = find_complete_rows(values) if self.mask is None else self.mask[rows]
                values = values if is_used.all() else values[np.flatnonzero(is_used)]
            if values.shape[0]:
                used = slice(used_count, used_count + values.shape[0])
                weights = None if self.weights is None else self.weights[used]
                keys = None if self.keys is None else self.keys[used]
                yield Chunk(values, start + used_count, weights, keys)
                used_count = used.stop

    def _to_filled(self, values: Matrix) -> Array:
        values = values.toarray() if is_sparse(values) else values
        values = _to_row_major(values)
        return values if self.fill is None else np.where(np.isfinite(values), values, self.fill)

    def _supports_threads(self, min_rows: int) -> bool:
        # A stream may refill its buffer while a thread still reads it.
        return self.is_in_memory and min_rows * self.column_count <= MAX_THREADED_CHUNK_CELLS

    def _count_rows(self) -> tuple[int, int]:
        if self.is_in_memory and not self.omit:
            return self.table.values.shape[0], 0
        used_count = sum(chunk.values.shape[0] for chunk in self._iterate_chunks(1, dense=False))
        return self.counts or (used_count, 0)

    def _iterate_tables(self) -> Iterator[Table]:
        if self.batches is None:
            yield self.table
            return
        for index, table in enumerate(track_progress(self.batches(), "reading batches")):
            if table.values.shape[0]:
                self.table = require_same_layout(table, self.table, f"batch {index} of X")
                yield table

    def _iterate_chunks(self, min_rows: int, dense: bool) -> Iterator[Chunk]:
        used_count = input_count = 0
        for table in self._iterate_tables():
            input_rows = slice(input_count, input_count + table.values.shape[0])
            part = self.slice_metadata(input_rows, slice(used_count, None))
            for chunk in part.split_table(table.values, used_count, min_rows, dense):
                yield chunk
                used_count += chunk.values.shape[0]
            input_count = input_rows.stop
        self.counts = self.counts or (used_count, input_count - used_count)
        if self.counts[0] != used_count:
            raise ValueError(
                f"X gave {self.counts[0]} rows on one pass and {used_count} on another"
            )


def _to_row_major(values: Array) -> Array:
    if values.flags.c_contiguous:
        return values.astype(np.float64, copy=False)
    result = np.empty(values.shape)
    for columns in make_slices(values.shape[1], _TRANSPOSED_COLUMNS):
        result[:, columns] = values[:, columns]
    return result


def add_elementwise[T: tuple[object, ...]](first: T, second: T) -> T:
    """Merge two summaries that are tuples, by adding arrays and concatenating lists."""
    return cast("T", tuple(map(add, first, second, strict=True)))


def get_row_labels(index: pd.Index | None, positions: Array) -> Array:
    """Return the labels at these positions, or the positions if labels cannot identify a row."""
    return index[positions].to_numpy() if index is not None and index.is_unique else positions


def concatenate_indexes(indexes: list[pd.Index | None]) -> pd.Index | None:
    """Join the indexes of consecutive tables, unless a table has none."""
    first, *others = indexes
    return None if first is None or any(index is None for index in others) else first.append(others)
