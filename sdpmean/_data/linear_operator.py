"""Stacks of points less an origin, as linear operators that need no float64 copy."""

from collections.abc import Iterable
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from sdpmean._data.conversion import is_sparse, shift_sparse, to_dense
from sdpmean._data.row_source import CHUNK_CELLS
from sdpmean._typing import Array, Matrix
from sdpmean._utils.linalg import compute_norm, compute_row_norms, make_slices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Throughout, `points` is an ndarray of shape (problems, n, d), or one problem as a CSR array.

# NumPy is slow along rows as short as this, so they are stored column by column.
MAX_NARROW_COLUMNS = 12
# Norms between these limits have squares that neither overflow nor underflow.
MIN_SAFE_NORM, MAX_SAFE_NORM = 1e-140, 1e140
# A tile of wider rows would hold too few of them for a matrix product.
_MAX_TILE_COLUMNS = 2**14
# BLAS interleaves rows of these lengths, which halves its speed on memory that is not in cache.
_ROW_BY_ROW_COLUMNS = range(25, 1000)
# A larger problem is read in tiles. In float64 it is still shifted as a whole up to more cells.
_MAX_UNTILED_CELLS, _MAX_COPIED_FLOAT64_CELLS = 2**20, 2**25
# The expansion of |y - origin|^2 cancels for a distance below this share of |origin|.
_MIN_EXPANDED_DISTANCE = 1e-2


class CenteredPointsOperator:
    """The offsets y_i of each problem's points: `rows`, less `origin` if a single problem has one.

    Sparse rows cannot be shifted in memory. A large dense problem is converted and shifted a
    cache-sized tile at a time.
    """

    def __init__(
        self, rows: Matrix, origin: Array | None = None, *, uncached: bool = False
    ) -> None:
        n, d = rows.shape[-2:]
        self.rows, self.origin = rows, origin
        self._multiply = (
            _multiply_row_by_row if uncached and d in _ROW_BY_ROW_COLUMNS else np.matvec
        )
        self._tiles = [(slice(None), slice(None))]
        if rows.ndim == 3 and len(rows) == 1 and rows.size > _MAX_UNTILED_CELLS:
            width = min(d, max(CHUNK_CELLS // n, _MAX_TILE_COLUMNS))
            self._tiles = [*product(make_slices(n, CHUNK_CELLS // width), make_slices(d, width))]

    @cached_property
    def norms(self) -> Array:
        """The offsets' norms, of shape (problems, n)."""
        if self.origin is not None and is_sparse(self.rows):
            return _compute_sparse_distances(self.rows, self.origin)[None]
        norms = np.empty(self.rows.shape[:2])
        for rows, columns in self._tiles:
            part = compute_row_norms(self._read_tile(rows, columns))
            norms[:, rows] = np.hypot(norms[:, rows], part) if columns.start else part
        return norms

    def matvec(self, vectors: Array) -> Array:
        """Return <y_i, v>, for one vector per problem."""
        if is_sparse(self.rows):
            return (self.rows @ vectors[0] - vectors[0] @ self.origin)[None]
        if len(self._tiles) == 1:
            return self._multiply(self.rows, vectors)
        products = np.zeros(self.rows.shape[:2])
        for rows, columns in self._tiles:
            products[:, rows] += self._multiply(self._read_tile(rows, columns), vectors[:, columns])
        return products

    def rmatvec(self, coefficients: Array) -> Array:
        """Return sum c_i y_i, for one row of coefficients per problem."""
        if is_sparse(self.rows):
            return (coefficients[0] @ self.rows - coefficients.sum() * self.origin)[None]
        total = np.zeros((len(self.rows), self.rows.shape[2]))
        for rows, columns in self._tiles:
            total[:, columns] += np.vecmat(coefficients[:, rows], self._read_tile(rows, columns))
        return total

    def split_rows(self) -> Iterable[tuple[slice, CenteredPointsOperator]]:
        """Return parts that stay in cache from their `matvec` to their `rmatvec`."""
        if len(self._tiles) == 1 or self.rows.shape[2] > _MAX_TILE_COLUMNS:
            return [(slice(None), self)]
        # Conversion brings a tile into the cache, and a view does not.
        is_view = self.origin is None and self.rows.dtype == np.float64
        uncached = is_view and self.rows.flags.c_contiguous
        return (
            (rows, CenteredPointsOperator(self._read_tile(rows, columns), uncached=uncached))
            for rows, columns in self._tiles
        )

    def compute_gram(self) -> Array | None:
        """Return the inner products of one dense problem's offsets, if they are in range.

        Their diagonal then serves as `norms`, which saves a pass.
        """
        _, n, d = self.rows.shape
        tiles = (self._read_tile(slice(None), part)[0] for part in make_slices(d, CHUNK_CELLS // n))
        gram = np.asarray(sum(tile @ tile.T for tile in tiles))
        norms = np.sqrt(gram.diagonal())
        if not np.all((norms > MIN_SAFE_NORM) & (norms < MAX_SAFE_NORM)):
            return None
        self.norms = norms[None]
        return gram

    def _read_tile(self, rows: slice, columns: slice) -> Array:
        tile = self.rows[:, rows, columns].astype(np.float64, copy=self.origin is not None)
        if self.origin is not None:
            tile -= self.origin[columns]
        return tile


def _multiply_row_by_row(rows: Array, vectors: Array) -> Array:
    return np.vecdot(rows, vectors[:, None])


def center_points(points: Matrix, origin: Array) -> CenteredPointsOperator:
    """Return the points less an origin of shape (problems, d); one of zeros may save a copy."""
    if is_sparse(points):
        # Columns that are mostly filled can be shifted outright, which spares them cancellation.
        filled = 2 * np.bincount(points.indices, minlength=points.shape[1]) > points.shape[0]
        return CenteredPointsOperator(shift_sparse(points, origin[0] * filled), origin[0] * ~filled)
    count, n, d = points.shape
    suits_blas, is_shifted = points.dtype == np.float64 and points.flags.forc, origin.any()
    max_copied_cells = _MAX_COPIED_FLOAT64_CELLS if suits_blas else _MAX_UNTILED_CELLS
    if (count == 1 and points.size > max_copied_cells) or (suits_blas and not is_shifted):
        return CenteredPointsOperator(points, origin[0] if is_shifted else None)
    if d <= min(MAX_NARROW_COLUMNS, n):
        columns = np.subtract(points.mT, origin[..., None], dtype=np.float64, order="C")
        return CenteredPointsOperator(columns.mT)
    return CenteredPointsOperator(np.subtract(points, origin[:, None], dtype=np.float64))


def select_rows(points: Matrix, rows: Array) -> Array:
    """Return one given row of each problem, as float64."""
    return to_dense(points[rows] if is_sparse(points) else points[np.arange(len(rows)), rows])


def select_problems(points: Matrix, indices: Array) -> Matrix:
    """Return some of the problems, without a copy if that is all of them."""
    return points if is_sparse(points) or len(indices) == len(points) else points[indices]


def _compute_sparse_distances(points: csr_array, origin: Array) -> Array:
    origin_norm = compute_norm(origin)
    with np.errstate(over="ignore", invalid="ignore"):
        squares = points.power(2).sum(axis=1) - 2 * (points @ origin) + np.square(origin_norm)
        distances = np.sqrt(squares)
    smallest = max(_MIN_EXPANDED_DISTANCE * origin_norm, MIN_SAFE_NORM)
    is_accurate = (distances > smallest) & np.isfinite(squares)
    is_empty = np.diff(points.indptr) == 0
    distances[is_empty] = origin_norm
    rows = np.flatnonzero(~is_accurate & ~is_empty)
    for part in make_slices(len(rows), CHUNK_CELLS // len(origin) + 1):
        distances[rows[part]] = compute_row_norms(to_dense(points[rows[part]]) - origin)
    return distances
