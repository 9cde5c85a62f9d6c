"""Order statistics and clipped sums of the rows' projections, in passes whose results merge."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from sdpmean._data.block_means import make_labeler
from sdpmean._data.planning import make_block_rule
from sdpmean._data.row_source import CHUNK_CELLS, Chunk, RowSource
from sdpmean._typing import Array
from sdpmean._utils.hashing import assign_hashed_labels
from sdpmean._utils.linalg import divide_or_zero, make_slices

# Saved fits are verified by recomputing their quantiles, so these two must not change.
# Deeper quantiles come from a subsample, which bounds the memory per direction.
_MAX_EXACT_RANK = 256
# A rank in a subsample is raised by this many standard deviations, so that it is deep enough.
_RANK_MARGIN = 5

# A pilot pass reads one row in this many, and its quantiles delimit the candidates for the tails.
_PILOT_STRIDE = 16
# The candidates stay in memory, so a pilot is used only if they are under one row in this many.
_MIN_ROWS_PER_CANDIDATE = 64
# Margins below the data's scale that one pass sums: a few more than a search has levels.
_HALVING_COUNT = 18
# Matrix products are inefficient on smaller tiles than this many rows and directions.
_MIN_TILE_ROWS, _MIN_TILE_DIRECTIONS = 4096, 256
_MAX_CHUNK_CELLS = 2**22  # 32 MB
# The float32 prefilter selects rows for this many directions at once. With fewer, the copies
# cost more than the products; with more, most rows are in some direction's tail.
_PREFILTER_DIRECTIONS = 32
# With fewer columns or directions, the float64 product costs less than converting the rows.
_MIN_PREFILTER_SIZE = 40

# From a chunk to each group's index and centred rows.
type _Splitter = Callable[[Chunk], Iterator[tuple[int, Array]]]
# Projections outside their limits: flat indices into (group, direction), and values.
type _TailValues = tuple[Array, Array]


@dataclass(frozen=True)
class Tails:
    """Per group and direction, the values with about `count` of the group's rows outside each."""

    low: Array
    high: Array
    count: int
    max_abs: float
    sum_at_margins: Callable[[Array], Array]
    cache: dict[float, Array] = field(default_factory=dict)

    def compute_clipped_sums(self, margin: float) -> Array:
        """Return the sums with each group clipped to the other's, or its own, quantiles +- Q."""
        if margin not in self.cache:
            # A search halves the margin, so all its later values are summed along with this one.
            scale = float((self.high - self.low).max()) or margin
            octaves = max(math.frexp(margin)[1] - math.frexp(scale)[1], 0)
            margins = np.ldexp(margin, np.arange(1 - octaves - _HALVING_COUNT, 1))
            self.cache.update(zip(margins.tolist(), self.sum_at_margins(margins), strict=True))
        return self.cache[margin]


def compute_tails(
    rows: RowSource, origin: Array, directions: Array, count: int, *, group_count: int, seed: int
) -> Tails:
    """Split the rows into 1 or 2 random groups, and find quantiles with `count` rows outside."""
    labeler = make_labeler(make_block_rule(rows.row_count, group_count, seed), rows.row_count)
    group_size = rows.row_count / group_count

    def split_chunk(chunk: Chunk, stride: int = 1) -> Iterator[tuple[int, Array]]:
        """Yield each group's centred rows, among a random one in `stride` of the chunk's."""
        labels = labeler(chunk)
        if stride > 1:
            is_drawn = assign_hashed_labels(chunk.indices, stride, seed + 1) == 0
            labels = np.where(is_drawn, labels, -1)
        for group in range(group_count):
            if (members := np.flatnonzero(labels == group)).size:
                offsets = chunk.values.take(members, axis=0)
                offsets -= origin
                yield group, offsets

    def find_quantiles(rank: int, stride: int) -> tuple[Array, Array, float]:
        subsampler = partial(split_chunk, stride=stride)
        return _find_order_statistics(rows, subsampler, group_count, directions, rank, stride)

    # The raised rank of a subsample must stay well short of the median.
    ranks_to_median = group_size / 2 - count
    max_stride = max(ranks_to_median**2 / (2 * _RANK_MARGIN) ** 2 / count, 1)
    stride = int(min(math.ceil((count + 1) / _MAX_EXACT_RANK), max_stride))
    rank = count
    if stride > 1:
        rank = math.ceil(count / stride + _RANK_MARGIN * math.sqrt(count / stride))
    elif ranks_to_median > _MIN_ROWS_PER_CANDIDATE * _PILOT_STRIDE * count:
        low, high, max_abs = find_quantiles(count, _PILOT_STRIDE)
        return _refine_pilot(rows, split_chunk, directions, count, low, high, max_abs)
    low, high, max_abs = find_quantiles(rank, stride)

    def sum_at_margins(margins: Array) -> Array:
        limits = low[::-1], high[::-1]
        to_bins = partial(_bin_excesses, *limits, margins)
        sums, bins = _sum_clipped(rows, split_chunk, directions, *limits, rank * stride, to_bins)
        return _add_excesses(sums, bins, margins)

    return Tails(low, high, rank * stride, max_abs, sum_at_margins)


def _refine_pilot(
    rows: RowSource,
    split: _Splitter,
    directions: Array,
    count: int,
    low: Array,
    high: Array,
    max_abs: float,
) -> Tails:
    """Collect the values outside a pilot's quantiles, which include the exact quantiles."""
    high = np.tile(high.min(axis=0), (len(high), 1))
    low = np.minimum(low.max(axis=0), high)
    candidate_count = _PILOT_STRIDE * (count + 1)
    sums, parts = _sum_clipped(
        rows, split, directions, low, high, candidate_count, lambda tail: [tail]
    )
    cells, values = map(np.concatenate, zip(*parts, strict=True))
    pilot_clipped = np.clip(values, low.take(cells), high.take(cells))

    ordered = values[np.lexsort((values, cells))]
    cell_counts = np.bincount(cells, minlength=low.size)
    stops = cell_counts.cumsum()
    full = np.flatnonzero(cell_counts > count)
    low.flat[full] = np.minimum(ordered[stops[full] - cell_counts[full] + count], low.flat[full])
    high.flat[full] = np.maximum(ordered[stops[full] - 1 - count], high.flat[full])
    clipped = np.clip(values, low[::-1].take(cells), high[::-1].take(cells))
    sums += np.bincount(cells % len(sums), clipped - pilot_clipped, len(sums))
    tail = cells[clipped != values], values[clipped != values]

    def sum_at_margins(margins: Array) -> Array:
        return _add_excesses(sums, _bin_excesses(low[::-1], high[::-1], margins, tail), margins)

    return Tails(low, high, count, max(max_abs, np.abs(values).max(initial=0)), sum_at_margins)


def _find_order_statistics(
    rows: RowSource, split: _Splitter, group_count: int, directions: Array, rank: int, stride: int
) -> tuple[Array, Array, float]:
    """Make one pass for each group's two values at `rank`, and the largest absolute value."""

    def select_lowest(values: Array) -> Array:
        if values.shape[-1] > rank + 1:
            values.partition(rank, axis=-1)
        return values[..., : rank + 1]

    def summarize(chunk: Chunk) -> Array:
        tails = np.full((2, group_count, len(directions), rank + 1), np.inf)
        for group, offsets in split(chunk):
            for tile in make_tiles(directions, len(offsets)):
                values = directions[tile] @ offsets.T
                for side in range(2):
                    tails[side, group, tile, : len(offsets)] = select_lowest(values)
                    np.negative(values, out=values)
        return tails

    def merge(first: Array, second: Array) -> Array:
        return select_lowest(np.concatenate([first, second], axis=-1))

    tails = rows.reduce(summarize, merge, min_rows=_choose_chunk_rows(rows, stride), dense=True)
    low, high = np.sort([tails[0].max(axis=-1), -tails[1].max(axis=-1)], axis=0)
    return low, high, float(-tails.min())


def _sum_clipped[T: (Array, list[_TailValues])](
    rows: RowSource,
    split: _Splitter,
    directions: Array,
    low: Array,
    high: Array,
    tail_count: int,
    summarize_tail: Callable[[_TailValues], T],
) -> tuple[Array, T]:
    """Make one pass for the clipped sums, and add up a summary of the values that were clipped.

    About `tail_count` rows of a group are expected beyond each limit.
    """
    # The prefilter pays only if it rules out most rows.
    selected_share = 2 * tail_count * len(low) * _PREFILTER_DIRECTIONS / rows.row_count
    prefilters = selected_share < 0.5 and min(directions.shape) >= _MIN_PREFILTER_SIZE
    project = _project_candidates if prefilters else _project_all

    def summarize(chunk: Chunk) -> tuple[Array, T]:
        sums, cells, tail_values = np.zeros(len(directions)), [], []
        for group, offsets in split(chunk):
            for tile, values, other_sums in project(offsets, directions, low[group], high[group]):
                below, above = low[group, tile], high[group, tile]
                indices = np.flatnonzero((values < below[:, None]) | (values > above[:, None]))
                in_tile, outside = indices // max(values.shape[1], 1), values.take(indices)
                values.put(indices, np.clip(outside, below[in_tile], above[in_tile]))
                sums[tile] += values @ np.ones(values.shape[1]) + other_sums
                cells.append(group * len(directions) + tile.start + in_tile)
                tail_values.append(outside)
        return sums, summarize_tail((np.concatenate(cells), np.concatenate(tail_values)))

    def merge(first: tuple[Array, T], second: tuple[Array, T]) -> tuple[Array, T]:
        return first[0] + second[0], first[1] + second[1]

    return rows.reduce(summarize, merge, min_rows=_choose_chunk_rows(rows, 1), dense=True)


def _project_all(
    offsets: Array, directions: Array, low: Array, high: Array
) -> Iterator[tuple[slice, Array, Array | float]]:
    """Yield each tile of directions, the projections of all rows, and 0 for the other rows."""
    for tile in make_tiles(directions, len(offsets)):
        yield tile, directions[tile] @ offsets.T, 0.0


def _project_candidates(
    offsets: Array, directions: Array, low: Array, high: Array
) -> Iterator[tuple[slice, Array, Array | float]]:
    """Yield each tile, the projections of rows that may be outside, and the sum of the others'.

    A float32 product, twice as fast, proves most rows to be inside the limits. They are not
    clipped, so the sum of their projections is the projection of their sum.
    """
    d = directions.shape[1]
    with np.errstate(all="ignore"):
        # Affine maps that send each direction's limits to -1 and 1, with entries of at most 1.
        maps = np.column_stack([directions, -(low + high) / 2])
        maps = divide_or_zero(maps, (high - low)[:, None] / 2)
        column_scales = np.abs(maps).max(axis=0)
        maps = divide_or_zero(maps, column_scales).astype(np.float32)
        points = np.empty((len(offsets), d + 1), np.float32)
        np.multiply(offsets, column_scales[:d], out=points[:, :d], casting="same_kind")
        points[:, d] = column_scales[d]
        # The standard bound on the rounding error of an inner product, with a factor 2 to spare.
        safe_limit = 1 - (d + 4) * np.finfo(np.float32).eps * (np.abs(points).sum(axis=1) + 1)
        tiles = make_slices(len(maps), _PREFILTER_DIRECTIONS)
        is_inside = []
        for wide_tile in make_slices(len(maps), _MIN_TILE_DIRECTIONS):
            magnitudes = maps[wide_tile] @ points.T
            np.abs(magnitudes, out=magnitudes)
            magnitudes[low[wide_tile] == high[wide_tile]] = np.inf
            for tile in make_slices(len(magnitudes), _PREFILTER_DIRECTIONS):
                is_inside.append(magnitudes[tile].max(axis=0) < safe_limit)
    for tile, mask, total in zip(tiles, is_inside, np.array(is_inside) @ offsets, strict=True):
        yield tile, directions[tile] @ offsets[~mask].T, directions[tile] @ total


def _bin_excesses(low: Array, high: Array, margins: Array, tail: _TailValues) -> Array:
    """Sum the excesses over the limits, and their signs, by direction and by size."""
    cells, values = tail
    excesses = values - np.clip(values, low.take(cells), high.take(cells))
    shape = low.shape[1], len(margins) + 1
    # The margins double, so an exponent counts those below an excess faster than a search.
    mantissa, exponent = math.frexp(margins[-1] or math.ulp(0))
    counts = np.frexp(excesses / mantissa)[1] + (len(margins) - 1 - exponent)
    bins = cells % shape[0] * shape[1] + counts.clip(0, len(margins))
    sums = [np.bincount(bins, term, math.prod(shape)) for term in (excesses, np.sign(excesses))]
    return np.reshape(sums, (2, *shape))


def _add_excesses(sums: Array, bins: Array, margins: Array) -> Array:
    """Return the sums at each margin, which admits the smaller excesses and clips the others."""
    excesses, signs = bins
    still_clipped = signs[:, :0:-1].cumsum(axis=1)[:, ::-1]
    return (sums[:, None] + excesses[:, :-1].cumsum(axis=1) + margins * still_clipped).T


def _choose_chunk_rows(rows: RowSource, stride: int) -> int:
    return min(_MIN_TILE_ROWS * stride, _MAX_CHUNK_CELLS // rows.column_count)


def make_tiles(directions: Array, row_count: int) -> list[slice]:
    """Slice the directions so that their projections stay in cache, if the product allows it."""
    min_step = min(directions.shape[1], _MIN_TILE_DIRECTIONS)
    return make_slices(len(directions), max(CHUNK_CELLS // (2 * row_count) + 1, min_step))
