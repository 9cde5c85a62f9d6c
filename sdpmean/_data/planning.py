"""From X and the common options to a partition: how many blocks and units, and of which kind."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sdpmean._data.accumulator import BlockMeans
from sdpmean._data.block_means import (
    MAX_BLOCK_CELLS,
    BlockRule,
    Blocks,
    apply_rules,
)
from sdpmean._data.conversion import MAX_DENSIFIED_CELLS, is_sparse
from sdpmean._data.partition import Partition
from sdpmean._data.row_source import RowSource
from sdpmean._data.sampling import FitOptions, Sampling
from sdpmean._data.sources import SHORT_STREAM_ROWS, open_source
from sdpmean._typing import Array
from sdpmean._utils.hashing import assign_balanced_labels
from sdpmean._utils.validation import check_count

# Hashed blocks with fewer rows than this are too unequal in size.
_MIN_HASHED_BLOCK_ROWS = 64
# A fit may hold a copy of this many cells, so as to compute its evidence only if it is read.
MAX_COPIED_CELLS = 2**20
# With at most one unit in this many corrupted, the proof is about as tight as on single rows.
_UNITS_PER_CORRUPTED_ROW = 50
# Without a contamination, a few thousand units leave the proof tight and cost 2 MB.
_CLEAN_UNIT_CELLS, _CLEAN_UNIT_RANGE = 2**18, (1024, 4096)
# The most cells in the units, without and with a contamination.
_MAX_CLEAN_UNIT_CELLS, _MAX_UNIT_CELLS = 2**24, 2**25
# With a contamination, the units that are held of a stream, of an array, and per column.
_MAX_STREAM_UNITS, _MAX_ARRAY_UNITS, _UNITS_PER_COLUMN = 2**15, 2**17, 2000
# A subsample of this many units over (1 - 2 contamination)^2 has a clean majority by 10 deviations.
_MAJORITY_UNITS = 100
# A caller that only certifies on the blocks keeps a subsample of about this many cells.
_CERTIFIED_CELLS, _CERTIFIED_BLOCK_RANGE = 2**21, (4001, 2**15)


def open_input(
    X: object,
    options: FitOptions,
    *,
    weights: object = None,
    keys: object = None,
    blocks: object = None,
    multipass_reason: str = "",
) -> RowSource | BlockMeans:
    """Validate and align the input of an estimator of a mean. A `BlockMeans` is left as it is."""
    if options.serial and keys is not None:
        raise ValueError("give serial=True or keys, not both: different keys are independent")
    if options.serial or options.allows_missing_cells:
        multipass_reason = "serial=True" if options.serial else "nan_policy='cells'"
    if isinstance(X, BlockMeans):
        if multipass_reason:
            raise TypeError(f"{multipass_reason} needs the rows themselves, not a BlockMeans")
        if blocks not in (None, X.blocks) or keys is not None or weights is not None:
            raise ValueError("X is a BlockMeans, whose blocks, keys and weights are already fixed")
        return X
    if isinstance(X, Iterator) and options.contamination and blocks is None:
        multipass_reason = multipass_reason or "contamination, which sets the number of blocks,"
    source = open_source(
        X,
        weights=weights,
        keys=keys,
        omit=options.omit,
        serial=options.serial,
        multipass_reason=multipass_reason,
    )
    source.has_missing = options.allows_missing_cells and _has_missing_cells(source)
    return source


def plan_partition(
    source: RowSource | BlockMeans,
    options: FitOptions,
    *,
    blocks: object = None,
    limit: tuple[int, str] | None = None,
    certifies_only: bool = False,
) -> Partition:
    """Choose the blocks and the units, and validate every cell.

    `limit` is the most blocks that the caller's method can take, with the method's name.
    `certifies_only` says that the caller estimates from the rows. Very many blocks are then
    subsampled, and small data is copied so that its block means can wait until they are read.
    """
    block_count = None if blocks is None else check_count("blocks", blocks)
    if isinstance(source, BlockMeans):
        return _plan_from_accumulator(source, options, limit)
    needs_count = block_count is not None or options.contamination > 0
    member_count = _count_members(source, needs_count)
    block_count = _choose_block_count(block_count, source, member_count, options, certifies_only)
    _require_within_limit(limit, block_count, options)
    certified_count = int(np.clip(_CERTIFIED_CELLS // source.column_count, *_CERTIFIED_BLOCK_RANGE))
    if certifies_only and source.key_codes is None and block_count > certified_count:
        blocking = _make_subsample_rule(member_count, block_count, certified_count, options.seed)
    else:
        blocking = make_block_rule(member_count, block_count, options.seed, source.key_codes)
    _require_memory(blocking, source)
    units = _plan_units(blocking, source, member_count, options)

    rows, means = source, None
    is_small = source.is_in_memory and math.prod(source.table.values.shape) <= MAX_COPIED_CELLS
    if certifies_only and is_small:
        rows = source.copy_to_memory()
        if not source.has_missing:
            rows.require_finite()
    elif not source.has_missing:
        means = apply_rules(blocking, units, source)
    sampling = Sampling(
        blocking=blocking,
        units=units,
        keys=source.keys,
        omit=options.omit,
        rows=source.row_count,
        delta=options.delta,
        contamination=options.contamination,
        weights=source.weights,
        mask=source.mask,
        side_columns=tuple(dict.fromkeys(source.metadata_columns.values())),
        weights_column=source.metadata_columns.get("weights"),
        keys_column=source.metadata_columns.get("keys"),
        serial=options.serial,
        unit=source.table.unit,
        key_codes=source.key_codes,
    )
    if not blocking.drawn_from:
        _require_clean_majority(len(means[0].sizes) if means else blocking.count, sampling)
    return Partition(
        sampling,
        None if source.is_one_shot else rows,
        source.columns,
        source.omitted_count,
        source.notes,
        means,
        owns_source=rows is not source,
    )


def make_block_rule(
    member_count: float, count: int, seed: int, key_codes: Array | None = None
) -> BlockRule:
    """Choose how to split rows, or keys, into blocks. An uncounted stream has infinitely many."""
    if key_codes is not None:
        labels = assign_balanced_labels(key_codes, count, seed).astype(np.min_scalar_type(count))
        return BlockRule("keyed", count, seed, labels)
    if count == member_count:
        return BlockRule("rows", count, seed)
    # A hash needs no count and no memory.
    is_short = member_count < max(SHORT_STREAM_ROWS, _MIN_HASHED_BLOCK_ROWS * count)
    return BlockRule("balanced" if is_short else "hashed", count, seed)


def _has_missing_cells(source: RowSource) -> bool:
    """Return whether any cell is missing, and refuse a column that has none left."""
    counts: Array = source.reduce(lambda c: np.isfinite(c.values).sum(axis=0), np.add, dense=True)
    if not counts.all():
        column = int(np.argmin(counts))
        label = repr(source.columns[column]) if source.columns else column
        raise ValueError(f"column {label} of X has no value that is not missing")
    return bool(counts.min() < source.row_count)


def _count_members(source: RowSource, needs_count: bool) -> float:
    """Return the number of keys or rows; infinity for a stream that need not be counted."""
    may_skip_count = source.is_one_shot or not needs_count
    if source.key_codes is None and source.is_uncounted_stream and may_skip_count:
        return math.inf
    count = source.row_count if source.key_codes is None else len(source.key_codes)
    if count == 0:
        raise source.make_empty_error()
    return count


def _choose_block_count(
    count: int | None,
    source: RowSource,
    member_count: float,
    options: FitOptions,
    certifies_only: bool,
) -> int:
    """Return the number of blocks, or say why the rows cannot fill them."""
    has_keys = source.key_codes is not None
    # Weights act within blocks, so a block estimator needs several rows in each.
    needs_multirow_blocks = source.weights is not None and not has_keys and not certifies_only
    if count is None:
        count = options.choose_block_count(member_count)
        if needs_multirow_blocks:
            corrupted_count = options.count_corrupted(member_count)
            count = min(count, max(source.row_count // 4 - 1, 2 * corrupted_count) | 1)
    if count > member_count and not has_keys and count <= len(source.find_used_rows()):
        count = source.row_count  # The caller counted rows that were then left out.
    if count > member_count:
        available = f"{member_count} {'distinct keys' if has_keys else 'rows'}"
        raise ValueError(
            f"blocks={count} needs at least {count} rows or keys, but X has {available}"
        )
    if needs_multirow_blocks and 2 * count > source.row_count:
        raise ValueError(
            f"weights act within blocks, and {count} blocks of {source.row_count} rows have fewer "
            "than 2 rows each: use fewer blocks, or sdpmean.estimate"
        )
    return count


def _make_subsample_rule(row_count: float, count: int, kept_count: int, seed: int) -> BlockRule:
    """Split the rows into very many blocks, and keep a random subsample of those."""
    if 2 * count >= row_count:
        return BlockRule("rows", kept_count, seed, drawn_from=int(row_count))
    return BlockRule("hashed", kept_count, seed, drawn_from=count)


def _plan_units(
    blocking: BlockRule, source: RowSource, member_count: float, options: FitOptions
) -> BlockRule:
    """Choose the proof's units from the sizes alone: as few as leave the bound tight."""
    d, seed, key_codes = source.column_count, options.seed, source.key_codes
    target_count = int(np.clip(_CLEAN_UNIT_CELLS // d, *_CLEAN_UNIT_RANGE))
    target_count = max_count = min(target_count, _MAX_CLEAN_UNIT_CELLS // d)
    if member_count < math.inf and (corrupted_count := options.count_corrupted(member_count)):
        target_count = max(target_count, _UNITS_PER_CORRUPTED_ROW * corrupted_count)
        # A subsample must show the covariance well, and keep a clear majority of clean units.
        majority_count = math.ceil(_MAJORITY_UNITS / (1 - 2 * options.contamination) ** 2)
        held_count = _MAX_ARRAY_UNITS if source.is_in_memory else _MAX_STREAM_UNITS
        max_count = max(held_count, _UNITS_PER_COLUMN * d, majority_count)
        max_count = min(max_count, _MAX_UNIT_CELLS // d)
    max_count = max(max_count, min(blocking.count, _MAX_STREAM_UNITS))
    if key_codes is not None:
        target_count = max_count = max(min(target_count, _MAX_UNIT_CELLS // d), blocking.count)

    if member_count <= min(max(2 * target_count, blocking.count), max_count):
        return make_block_rule(member_count, int(member_count), seed, key_codes)
    if target_count > max_count:
        return _make_subsample_rule(member_count, target_count, max_count, seed)
    if blocking.drawn_from:
        return make_block_rule(member_count, target_count, seed)
    count = blocking.count * max(target_count // blocking.count, 1)
    if key_codes is None:
        return replace(blocking, count=count)
    return make_block_rule(member_count, count, seed, key_codes)


def _plan_from_accumulator(
    accumulator: BlockMeans, options: FitOptions, limit: tuple[int, str] | None
) -> Partition:
    if not accumulator.n:
        raise ValueError("X is empty: this BlockMeans holds no rows")
    if accumulator.keyed and options.contamination:
        raise ValueError(
            "contamination refers to keys, and a BlockMeans cannot count its keys in fixed "
            "memory: pass the rows with keys=, or one mean per key"
        )
    blocks, rule = Blocks(accumulator.means, accumulator.sizes), accumulator.blocking
    sampling = Sampling(
        rule, rule, None, accumulator.omit, accumulator.n, options.delta, options.contamination
    )
    _require_within_limit(limit, len(blocks.sizes), options)
    _require_clean_majority(len(blocks.sizes), sampling)
    return Partition(
        sampling, None, accumulator.columns, accumulator.omitted, means=(blocks, blocks)
    )


def _require_memory(blocking: BlockRule, source: RowSource) -> None:
    densifies = is_sparse(source.table.values)
    max_cells = MAX_DENSIFIED_CELLS if densifies else MAX_BLOCK_CELLS
    is_copy = densifies or blocking.scheme != "rows"
    if is_copy and blocking.count * source.column_count > max_cells:
        raise ValueError(
            f"{blocking.count} dense block means of {source.column_count} columns exceed the limit "
            f"of {max_cells:,} cells: use fewer blocks or a smaller contamination"
        )


def _require_within_limit(limit: tuple[int, str] | None, count: int, options: FitOptions) -> None:
    if limit and count > limit[0]:
        cause = f" for contamination={options.contamination}" if options.contamination else ""
        raise ValueError(
            f"{limit[1]} is limited to {limit[0]} blocks, and there would be {count}{cause}: "
            "use fewer blocks, or sdpmean.estimate, which has no such limit"
        )


def _require_clean_majority(count: int, sampling: Sampling) -> None:
    if 2 * sampling.bad >= count:
        members = "rows" if sampling.keys is None else "keys"
        raise ValueError(
            f"contamination={sampling.contamination} allows {sampling.bad} corrupted {members}, "
            f"which could reach half of the {count} blocks: at least {2 * sampling.bad + 1} blocks "
            "are needed. Use more blocks, or give sdpmean.estimate rows that it can read again"
        )
