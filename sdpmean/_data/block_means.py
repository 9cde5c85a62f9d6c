"""Block means: how rows are assigned to blocks, summed and merged."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from sdpmean._data.conversion import (
    OMIT_HINT,
    has_moderate_values,
    is_sparse,
    require_finite,
    require_in_range,
    shift_sparse,
    to_dense,
)
from sdpmean._data.row_source import CHUNK_CELLS, MAX_THREADED_CHUNK_CELLS, Chunk, RowSource
from sdpmean._typing import Array, Matrix
from sdpmean._utils.hashing import (
    MAX_MULTIPLIED_COUNT,
    assign_balanced_labels,
    assign_hashed_labels,
    sample_indices,
)
from sdpmean._utils.linalg import (
    allocate_aligned,
    apply_to_columns,
    divide_or_zero,
    make_slices,
    round_row_count,
)

type BlockLabeler = Callable[[Chunk], Array]

# 2 GB of float64.
MAX_BLOCK_CELLS = 2**28
# Rows that show a chunk's offset. Golden-ratio spacing cannot alias with periodic data.
_PROBE_POSITIONS = np.arange(32) * (np.sqrt(5) - 1) / 2 % 1
# A column whose range is below this share of its magnitude is shifted before it is summed.
_MAX_RELATIVE_RANGE = 1e-2
# A chunk's summary has one row per block, so a chunk has to be this many times as long.
_CHUNK_ROWS_PER_BLOCK = 8


@dataclass(frozen=True)
class Blocks:
    """The mean of each block, and its number of rows or their total weight."""

    means: Array
    sizes: Array

    def merge(self, other: Blocks, *, overwrite: bool = False) -> Blocks:
        """Return the blocks of both, which with `overwrite` reuse the other's memory."""
        # Merging means, not sums, keeps large offsets accurate and constant columns exact.
        sizes = self.sizes + other.sizes
        means = np.subtract(other.means, self.means, out=other.means if overwrite else None)
        means *= divide_or_zero(other.sizes, sizes)[:, None]
        means += self.means
        return Blocks(means, sizes)

    def drop_empty(self) -> Blocks:
        """Return the blocks that hold a row."""
        is_used = self.sizes > 0
        return self if is_used.all() else Blocks(self.means[is_used], self.sizes[is_used])


@dataclass(frozen=True, eq=False)
class BlockRule:
    """All that is needed to put the same rows into the same blocks again.

    Attributes
    ----------
    scheme : str
        "rows": each row is a block. "balanced": a random split into equal blocks. "hashed": a
        hash of the row's index. "keyed": the stored `labels`. "accumulated" and "accumulated
        by key": known only to a `BlockMeans` that was merged, or given keys.
    count : int
        The number of blocks.
    seed : int
        The seed of the split or the hash.
    labels : ndarray or None
        Each key's block.
    drawn_from : int or None
        If set, there were this many rows or hashed blocks, and a random `count` were kept.
    """

    scheme: str
    count: int
    seed: int
    labels: Array | None = None
    drawn_from: int | None = None


def is_same_rule(first: BlockRule, second: BlockRule) -> bool:
    """Return whether two rules are one object, or are equal and hold no labels."""
    has_no_labels = first.labels is None and second.labels is None
    return first is second or (has_no_labels and vars(first) == vars(second))


def is_valid_rule(rule: BlockRule, member_count: int, *, has_keys: bool) -> bool:
    """Return whether the rule gives each of so many rows or keys one block."""
    if rule.count < 1 or has_keys != (rule.scheme == "keyed") or has_keys == (rule.labels is None):
        return False
    if rule.labels is not None:
        has_shape = rule.labels.shape == (member_count,) and rule.labels.dtype.kind == "u"
        return has_shape and rule.labels.max() < rule.count and rule.drawn_from is None
    if rule.scheme == "rows":
        return rule.count <= member_count == (rule.drawn_from or rule.count)
    if rule.drawn_from is not None:
        return rule.scheme == "hashed" and rule.drawn_from >= rule.count
    return rule.scheme in ("balanced", "hashed", "accumulated", "accumulated by key")


def is_refinement(fine: BlockRule, coarse: BlockRule) -> bool:
    """Return whether each fine block of rows lies within one coarse block."""
    split = replace(coarse, count=coarse.count * max(fine.count // coarse.count, 1))
    # For more blocks the hash takes a remainder, whose blocks do not nest.
    return is_same_rule(fine, split) and not fine.drawn_from and fine.count < MAX_MULTIPLIED_COUNT


def make_labeler(rule: BlockRule, row_count: float) -> BlockLabeler:
    """Return the function that gives the blocks of a chunk's rows; `count` or more for none."""
    if rule.scheme == "hashed":
        total, seed = rule.drawn_from or rule.count, rule.seed
        return lambda chunk: assign_hashed_labels(chunk.indices, total, seed)
    if (key_labels := rule.labels) is not None:
        return lambda chunk: key_labels[chunk.keys].astype(np.int64)
    if rule.scheme == "rows":
        labels = np.full(int(row_count), rule.count)
        labels[sample_indices(len(labels), rule.count, rule.seed)] = np.arange(rule.count)
    else:
        labels = assign_balanced_labels(np.arange(int(row_count)), rule.count, rule.seed)
    return lambda chunk: labels[chunk.rows]


def label_rows(rule: BlockRule, row_count: int) -> Array:
    """Return the block of each row, for a rule without keys."""
    return make_labeler(rule, row_count)(Chunk(np.empty((row_count, 0)), 0))


def _apply_rule(rule: BlockRule, source: RowSource) -> Blocks:
    """Make one pass for the means of all blocks, empty ones included."""
    if rule.scheme != "rows":
        row_count = source.row_count if rule.scheme == "balanced" else np.inf
        return compute_block_means(source, make_labeler(rule, row_count), rule.count)
    indices = sample_indices(source.row_count, rule.count, rule.seed)
    sizes = np.ones(rule.count, np.int64) if source.weights is None else source.weights[indices]
    return Blocks(source.take(indices), sizes)


def apply_rules(coarse: BlockRule, fine: BlockRule, source: RowSource) -> tuple[Blocks, Blocks]:
    """Return the non-empty blocks of two rules, from one pass if the fine blocks nest."""
    if fine.drawn_from or fine.scheme == "rows":
        source.require_finite()  # Otherwise the pass that sums every row finds invalid cells.
    all_parts = _apply_rule(fine, source)
    parts = all_parts.drop_empty()
    if is_same_rule(fine, coarse):
        return parts, parts
    if is_refinement(fine, coarse):
        indices = np.arange(fine.count)
        is_hashed = coarse.scheme == "hashed"
        parents = indices // (fine.count // coarse.count) if is_hashed else indices % coarse.count
    elif fine.scheme == "rows" and not (fine.drawn_from or coarse.drawn_from):
        parents = label_rows(coarse, fine.count)
    else:
        return _apply_rule(coarse, source).drop_empty(), parts
    parents = parents[all_parts.sizes > 0]
    return _average_by_label(parts.means, parents, coarse.count, parts.sizes).drop_empty(), parts


def compute_block_means(source: RowSource, labeler: BlockLabeler, count: int) -> Blocks:
    """Make one pass for the weighted means of the rows that share a label."""
    name, columns, is_in_memory = source.name, source.columns, source.is_in_memory

    def summarize(chunk: Chunk) -> Blocks:
        blocks = _average_by_label(chunk.values, labeler(chunk), count, chunk.weights)
        # A missing cell shows in its block's mean, so clean data is never scanned for one.
        if not has_moderate_values(blocks.means):
            require_finite(chunk.values, name, columns, chunk.start, OMIT_HINT)
            require_in_range(blocks.means, name)
        return blocks

    # Summing needs no temporaries, so chunks are longer than usual, and views longer still.
    min_rows = max(_CHUNK_ROWS_PER_BLOCK * count, 4 * CHUNK_CELLS // max(source.column_count, 16))
    if source.is_contiguous and count * source.column_count > CHUNK_CELLS // 2:
        min_rows = max(min_rows, min(4 * min_rows, MAX_THREADED_CHUNK_CELLS // source.column_count))
    # Dask may run a merge again, so there it must leave its inputs as they are.
    return source.reduce(
        summarize, lambda a, b: a.merge(b, overwrite=is_in_memory), min_rows=min_rows
    )


def sum_by_label(values: Matrix, labels: Array, weights: Array, count: int) -> Array:
    """Return the weighted sum of the rows that carry each label, in one read of the rows."""
    row_count = len(labels)
    membership = scipy.sparse.csc_array(
        (weights, labels, np.arange(row_count + 1)), shape=(count, row_count)
    )
    return to_dense(membership @ values)


def _average_by_label(values: Matrix, labels: Array, count: int, weights: Array | None) -> Blocks:
    """Return the block means of one chunk. Rows labelled `count` or higher are left out."""
    if labels.max() >= count:
        inside = np.flatnonzero(labels < count)
        values, labels = values[inside], labels[inside]
        weights = None if weights is None else weights[inside]
        if not len(inside):
            return Blocks(np.zeros((count, values.shape[1])), np.zeros(count, np.int64))
    sizes = np.bincount(labels, weights, count)
    shares = divide_or_zero(1.0, sizes)[labels] * (1 if weights is None else weights)
    with np.errstate(invalid="ignore", over="ignore"):
        origin = _find_offset(values)
        if not origin.any():
            return Blocks(sum_by_label(values, labels, shares, count), sizes)
        # The shifted rows are a copy, so they are taken a part at a time.
        step = round_row_count(max(4 * count, 2 * CHUNK_CELLS // len(origin)))
        means = np.zeros((count, len(origin)))
        for rows in make_slices(len(labels), len(labels) if is_sparse(values) else step):
            means += sum_by_label(_shift(values[rows], origin), labels[rows], shares[rows], count)
        means[sizes > 0] += origin
    return Blocks(means, sizes)


def _shift(values: Matrix, origin: Array) -> Matrix:
    if is_sparse(values):
        return shift_sparse(values, origin)
    return apply_to_columns(np.subtract, values, origin, allocate_aligned(*values.shape))


def _find_offset(values: Matrix) -> Array:
    """Return a value of each column that is far from 0 for its range, and 0 for the others."""
    if (row_count := values.shape[0]) > len(_PROBE_POSITIONS):
        values = values[(_PROBE_POSITIONS * row_count).astype(int)]
    probes = to_dense(values)
    low, high = probes.min(axis=0), probes.max(axis=0)
    return np.where(high - low < _MAX_RELATIVE_RANGE * np.abs(low), low, 0.0)
