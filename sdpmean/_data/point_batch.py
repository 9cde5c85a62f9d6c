"""Weighted point sets, single or stacked, as the geometric median takes them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sdpmean._data.conversion import (
    OMIT_HINT,
    Table,
    describe_invalid_weights,
    find_complete_rows,
    is_dask,
    is_sparse,
    read_array,
    require_finite,
    require_in_range,
    to_dense,
)
from sdpmean._data.labels import align_series
from sdpmean._data.linear_operator import select_problems
from sdpmean._data.row_source import CHUNK_CELLS
from sdpmean._typing import Array, Columns, DataLike, Matrix, TableLike
from sdpmean._utils.linalg import make_slices

# A batch's indices in the stack, its points and weights, and the number of rows that were omitted.
type Batch = tuple[Array, Matrix, Array, int]

# A problem with no larger value is scaled up by this power of two, clear of subnormal numbers.
_TINY_MAGNITUDE, _UPSCALING = 1e-250, 2.0**830


@dataclass(frozen=True, eq=False)
class PointSets:
    """The user's points, not copied, with their weights and the policy for missing cells."""

    values: Matrix
    weights: Array | None
    omit: bool
    columns: Columns = None

    @classmethod
    def read(cls, points: DataLike, weights: TableLike | None, omit: bool) -> PointSets:
        """Check the shapes and the weights."""
        # A stack is solved a part at a time, so a lazy one need never be whole in memory.
        lazy = is_dask(points) and getattr(points, "ndim", 0) > 2
        table = Table(getattr(points, "data", points)) if lazy else read_array(points, "points")
        values = table.values[:, None] if table.values.ndim == 1 else table.values
        if values.ndim < 2 or 0 in values.shape:
            raise ValueError(f"points is empty, or not of shape (..., n, d): got {values.shape}")
        if weights is not None:
            aligned = read_array(align_series(weights, table.index, "weights"), "weights")
            weights = to_dense(aligned.values).copy()
            if fault := describe_invalid_weights(weights, values.shape[:-1]):
                raise ValueError(fault)
        return cls(values, weights, omit, table.columns)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The shape of the stack; empty for a single problem."""
        return tuple(self.values.shape[:-2])

    @property
    def problem_count(self) -> int:
        """The number of problems."""
        return math.prod(self.stack_shape)

    def iter_batches(self, *, scan: bool = True) -> Iterator[Batch]:
        """Yield the problems that have a row left, in batches of a few megabytes.

        Without `scan` the points are not checked for missing cells, which the caller will detect.
        """
        n = self.values.shape[-2]
        all_weights = np.ones((1, n)) if self.weights is None else self.weights.reshape(-1, n)
        if not self.stack_shape:
            yield self._read_single(all_weights, scan)
            return
        all_weights = np.broadcast_to(all_weights, (self.problem_count, n))
        for indices, points in self._iter_slices():
            weights = all_weights[indices[0] : indices[-1] + 1]
            if not scan:
                yield indices, points, weights, 0
                continue
            complete = find_complete_rows(points)
            if not complete.all():
                if not self.omit:
                    first = int(np.argmin(complete.all(axis=1)))
                    index = [int(i) for i in np.unravel_index(indices[first], self.stack_shape)]
                    require_finite(points[first], f"points{index}", hint=OMIT_HINT)
                # A row of weight 0 counts for nothing, but its values have to be finite.
                placeholders = points[np.arange(len(points)), complete.argmax(axis=1)]
                points = np.where(complete[..., None], points, placeholders[:, None])
                weights = weights * complete
                has_rows = weights.any(axis=1)
                indices, points, weights = indices[has_rows], points[has_rows], weights[has_rows]
            if len(indices):
                require_in_range(points, "points")
                yield indices, points, weights, int((~complete).sum())

    def _iter_slices(self) -> Iterator[tuple[Array, Array]]:
        """Yield the indices of consecutive problems of a stack, and their points."""
        n, d = self.values.shape[-2:]
        stack, start = self.values.reshape(-1, n, d), 0
        blocks = stack.rechunk({1: -1, 2: -1}).blocks if is_dask(stack) else [stack]
        for block in blocks:
            points = read_array(block, "points").values
            for part in make_slices(len(points), 2 * CHUNK_CELLS // (n * d) + 1):
                yield start + np.arange(len(points))[part], points[part]
            start += len(points)

    def _read_single(self, weights: Array, scan: bool) -> Batch:
        values = self.values
        if scan:
            step = values.shape[0] if is_sparse(values) else CHUNK_CELLS // values.shape[1] + 1
            parts = make_slices(values.shape[0], step)
            complete = np.concatenate([find_complete_rows(values[part]) for part in parts])
            if not complete.all():
                if not self.omit:
                    require_finite(values, "points", self.columns, hint=OMIT_HINT)
                values, weights = values[complete], weights[:, complete]
                if not weights.any():
                    raise ValueError("points has no weighted row that is free of NaN and infinity")
            require_in_range(values, "points")
        points = values if is_sparse(values) else values[None]
        return np.zeros(1, int), points, weights, self.values.shape[0] - values.shape[0]


def compute_shares(weights: Array) -> tuple[Array, Array]:
    """Return each problem's weights over their total, and the totals."""
    # Weights that all problems share are one broadcast row, which is cheap to read again.
    distinct = weights[:1] if weights.strides[0] == 0 else weights
    totals = distinct.sum(axis=1)
    shares = distinct / totals[:, None]
    if len(shares) < len(weights):
        shares = np.broadcast_to(shares, weights.shape)
    return shares, totals


def upscale_tiny_points(points: Matrix) -> tuple[Matrix, Array]:
    """Return a batch with its problems of nearly subnormal values scaled up, and the factors."""
    if is_sparse(points):
        is_tiny = 0 < float(np.abs(points.data).max(initial=0)) < _TINY_MAGNITUDE
        return (points * _UPSCALING, np.full(1, _UPSCALING)) if is_tiny else (points, np.ones(1))
    factors = np.ones(len(points))
    # One cell rules out most problems, and one row nearly all the others.
    if points.dtype == np.float64 and np.abs(points[:, 0, 0]).min() < _TINY_MAGNITUDE:
        (indices,) = np.nonzero(np.abs(points[:, 0]).max(axis=1) < _TINY_MAGNITUDE)
        candidates = select_problems(points, indices)
        largest = np.maximum(candidates.max(axis=(1, 2)), -candidates.min(axis=(1, 2)))
        factors[indices[(largest > 0) & (largest < _TINY_MAGNITUDE)]] = _UPSCALING
        if factors.max() > 1:
            points = points * factors[:, None, None]
    return points, factors
