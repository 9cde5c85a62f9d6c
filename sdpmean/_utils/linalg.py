"""Linear algebra that stays accurate at extreme scales.

Factorisations go through NumPy, not SciPy. Each ships its own BLAS thread pool, and a loop that
alternates between the two spends most of its time waiting for the other's threads.
"""

import math
from dataclasses import dataclass

import numpy as np

from sdpmean._typing import Array

EPS = float(np.finfo(np.float64).eps)
TINY = float(np.finfo(np.float64).tiny)
# Squares below this may have lost digits to underflow.
_MIN_SAFE_SQUARE = 1e-280
# `np.vecdot` makes one BLAS call per row, which beats `np.einsum` only on longer rows than this.
_MIN_VECDOT_LENGTH = 24
# 256 kB of float64, so that a slice and its temporaries stay in the L2 cache.
_CACHE_CELLS = 2**15
_CACHE_LINE_BYTES = 64
# NumPy's inner loop is efficient from this length on, so shorter rows are joined into runs.
_MIN_LOOP_LENGTH, _ROWS_PER_RUN = 1024, 64


def compute_row_norms(rows: Array) -> Array:
    """Return Euclidean norms along the last axis, with no overflow or underflow in the squares."""
    with np.errstate(over="ignore", invalid="ignore"):
        is_long = rows.shape[-1] > _MIN_VECDOT_LENGTH
        squares = np.vecdot(rows, rows) if is_long else np.einsum("...i,...i", rows, rows)
        result = np.asarray(np.sqrt(squares))
        mask = (squares < _MIN_SAFE_SQUARE) | (squares == np.inf)
        if np.count_nonzero(mask):
            # A mask over several axes is slow to index with.
            indices = np.unravel_index(np.flatnonzero(mask), mask.shape) if mask.ndim else mask
            if (extreme_rows := rows[indices]).any():
                scales = np.abs(extreme_rows).max(axis=-1, initial=TINY, keepdims=True)
                result[indices] = scales[..., 0] * np.linalg.norm(extreme_rows / scales, axis=-1)
    return result


def compute_norm(vector: Array) -> float:
    """Return the Euclidean norm of one vector."""
    return float(compute_row_norms(vector[None])[0])


def divide_or_zero(numerator: Array | float, denominator: Array | float) -> Array:
    """Divide, giving 0 wherever the denominator is 0."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def normalize_rows(rows: Array) -> Array:
    """Scale each row to length 1, leaving zero rows as they are."""
    return divide_or_zero(rows, compute_row_norms(rows)[..., None])


def compute_clip_factors(distances: Array, radius: Array | float) -> Array:
    """Return the factors that clip points at these distances to a positive radius."""
    return radius / np.maximum(distances, radius)


def find_kth_largest(values: Array, k: int) -> float:
    """Return the value that has k others above it."""
    return float(np.partition(values, -1 - k)[-1 - k])


def compute_column_medians(points: Array, *, skip_missing: bool = False) -> Array:
    """Return each column's median; with `skip_missing`, that of its finite cells, or 0 for none.

    `np.median` is slower than a sort on short columns.
    """
    ordered, columns = np.array(points.T, order="C"), np.arange(points.shape[1])
    counts = np.full(len(columns), len(points))
    if skip_missing:
        missing = ~np.isfinite(ordered)
        counts -= missing.sum(axis=1)
        ordered[missing] = np.where(counts > 0, np.nan, 0).repeat(len(points) - counts)
    ordered.sort(axis=1)
    low, high = ordered[columns, (counts - 1) // 2], ordered[columns, counts // 2]
    return low + (high / 2 - low / 2)


def compute_second_moment(points: Array, weights: Array) -> Array:
    """Return sum w_i y_i y_i' for non-negative weights, a cache-sized part at a time."""
    total, roots = np.zeros((points.shape[1],) * 2), np.sqrt(weights)[:, None]
    for rows in make_cache_slices(points):
        part = points[rows] * roots[rows]
        total += part.T @ part
    return total


def make_slices(size: int, step: int) -> list[slice]:
    """Split a range into slices of `step` items."""
    return [slice(start, start + step) for start in range(0, size, max(step, 1))]


def make_cache_slices(points: Array) -> list[slice]:
    """Cut the rows into parts whose temporaries stay in cache, if products stay efficient so."""
    return make_slices(len(points), max(_CACHE_CELLS // points.shape[1], 4 * points.shape[1]))


def allocate_aligned(row_count: int, column_count: int) -> Array:
    """Return an array that starts on a cache line, so that no vector load crosses two."""
    size, itemsize = row_count * column_count, np.dtype(float).itemsize
    buffer = np.empty(size + _CACHE_LINE_BYTES // itemsize)
    start = -buffer.__array_interface__["data"][0] % _CACHE_LINE_BYTES // itemsize
    return buffer[start : start + size].reshape(row_count, column_count)


def round_row_count(row_count: int) -> int:
    """Round a number of rows to one that suits `apply_to_columns`."""
    return row_count - row_count % _ROWS_PER_RUN or max(row_count, 1)


def apply_to_columns(operation: np.ufunc, rows: Array, operands: Array, out: Array) -> Array:
    """Combine each column with its operand, into a C-ordered array.

    NumPy is slow along short rows, so runs of them are joined.
    """
    run_length = math.gcd(len(rows), _ROWS_PER_RUN) if len(operands) < _MIN_LOOP_LENGTH else 1
    repeated = operands[None].repeat(run_length, axis=0).ravel()
    shape = -1, len(repeated)
    operation(rows.reshape(shape), repeated, out=out.reshape(shape, copy=False))
    return out


def compute_smaller_gram(matrix: Array) -> Array:
    """Return the smaller of M'M and MM', which share their non-zero eigenvalues."""
    return matrix.T @ matrix if matrix.shape[1] <= len(matrix) else matrix @ matrix.T


def compute_principal_axes(rows: Array, max_count: int | None = None) -> tuple[Array, Array]:
    """Return the singular values above rounding, largest first, and their right vectors as rows."""
    scale = float(np.abs(rows).max(initial=TINY))
    scaled = rows / scale
    squares, vectors = np.linalg.eigh(compute_smaller_gram(scaled))
    keep = np.flatnonzero(squares > squares[-1] * len(squares) * 8 * EPS)[::-1][:max_count]
    axes = vectors[:, keep].T
    if rows.shape[1] > len(rows):
        axes = normalize_rows(axes @ scaled)
    return np.sqrt(squares[keep]) * scale, axes


def compute_psd_factor(matrix: Array) -> Array:
    """Return F such that FF' is the nearest positive semidefinite matrix."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * np.sqrt(np.maximum(values, 0))


def factor_gram(gram: Array) -> Array:
    """Return rows with these inner products, in as few columns as rounding allows."""
    norms, factor = _factor_normalized_gram(gram)
    return norms * factor


def _factor_normalized_gram(gram: Array) -> tuple[Array, Array]:
    """Return the rows' norms and unit vectors, so that a large row does not round others away."""
    # A square that has begun to underflow would give wrong cosines.
    norms = np.sqrt(np.where(gram.diagonal() > _MIN_SAFE_SQUARE, gram.diagonal(), 0))[:, None]
    factor = compute_psd_factor(divide_or_zero(gram, norms * norms.T))
    squares = (factor**2).sum(axis=0)
    return norms, factor[:, squares >= squares[-1] * len(gram) * EPS]


@dataclass(frozen=True)
class RowSpace:
    """Rows in orthonormal coordinates of their own span, with no more columns than rows.

    The basis is ``mixing.T @ rows``. Both are None where the rows are their own coordinates.
    """

    coordinates: Array
    rows: Array | None = None
    mixing: Array | None = None

    @classmethod
    def from_rows(cls, rows: Array) -> RowSpace:
        """Reduce rows whose squares are in range, keeping every inner product."""
        if rows.shape[1] <= len(rows):
            return cls(rows)
        norms, factor = _factor_normalized_gram(rows @ rows.T)
        return cls(norms * factor, rows, divide_or_zero(factor, (factor**2).sum(axis=0) * norms))

    def lift(self, vectors: Array) -> Array:
        """Map vectors in these coordinates back to the rows' own space."""
        if self.rows is None or self.mixing is None:
            return vectors
        return vectors @ self.mixing.T @ self.rows
