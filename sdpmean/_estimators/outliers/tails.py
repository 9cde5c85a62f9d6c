"""Tests for outliers in the tails of some scores: a gap, a dip, or a tail without a mean.

Each test reads heights, h = ln(deviation from the median + scale). On that scale the spacings of
a tail with index alpha are exponential: the one below the k-th largest has mean 1 / (k alpha).
Each takes one descending row of scores per tail, and a row of `sizes` for each of those. It returns
the logarithm of the p-value for the groups of so many largest scores.
"""

from collections.abc import Iterator

import numpy as np
import scipy

from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED, AMBIGUOUS_KEPT, INLIER, OUTLIER
from sdpmean._typing import Array
from sdpmean._utils.linalg import divide_or_zero, find_kth_largest
from sdpmean._utils.robust import MIN_SCALE_COUNT, sort_deviations

# The false-alarm rate of each test in each tail. Below the second rate a group is ambiguous.
FALSE_ALARM_RATE, _AMBIGUOUS_RATE = 1e-4, 0.02
# Of the group sizes within this factor of each other, only the one at the widest gap is tested.
_SIZE_RATIO = 1.2
# A lattice leaves gaps of its own. A gap counts only beyond the first height over the number of
# distinct values just below it, or beyond the second if that is less.
_FREE_GAP_STEPS, _MAX_FREE_GAP = 12.0, np.log(2)
# The same for a group no larger than the ties below it, which may be one more repeated value.
_FREE_GAP_AMONG_TIES = np.log(4)
# A lattice blurred by noise or by another column has no ties, and shows in two wide gaps below the
# tested one. That then counts only beyond this multiple of the narrower, as steps widen outward.
_LATTICE_STEP_RATIO = 2.0
# Such a step spans this many mean spacings, where the widest of k exponential ones spans ln k.
_MIN_STEP_SPACINGS = 16.0
# A Gaussian's decile deviates 1.9 times as far as its quartile, and few real ones this many.
_MAX_DECILE_RATIO = 16.0
# The density test compares the middle half of a group with the rows on either side of its cut:
# this part of the group's size. A wide window has more rows, and a narrow one sees a deeper dip.
_DIP_WINDOW_DIVISORS = 4, 32
# It asks whether the group is over this many times as dense as the dip, since real tables often
# have shallow second modes.
_MIN_DENSITY_RATIO = 10.0


def find_tail_groups(
    scores: Array, max_size: int, dip_widths: Array, test_counts: Array
) -> Iterator[tuple[int, int, float, float, int]]:
    """Yield the row of scores, sign, influence, threshold and status of each group.

    For each row of scores, `dip_widths` has the least width of a dip, in scales, and `test_counts`
    divides the false-alarm rates. A group's influence is its size times its gap's relative width.
    """
    ordered, count = np.sort(scores, axis=1), scores.shape[1]
    centers = (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
    ordered -= centers[:, None]
    deviations = sort_deviations(ordered.T, centers)
    descending = np.concatenate([ordered[:, ::-1], -ordered])
    min_scales = _compute_opposite_scales(descending)

    def compute_scales(sizes: Array) -> Array:
        scales = compute_group_scales(deviations, sizes.reshape(2, len(scores), -1))
        return np.maximum(scales.reshape(sizes.shape), min_scales)

    top = np.maximum(descending[:, : max_size + 1], 0)
    heights = np.log(top / compute_scales(np.ones((len(top), 1), int)) + 1)
    sizes = _choose_sizes(heights)
    scales = compute_scales(sizes)
    gaps = compute_gaps(descending, sizes, scales)

    strict = np.log(FALSE_ALARM_RATE / np.tile(test_counts, 2))[:, None]
    log_p = _compute_gap_log_p(descending, sizes, scales, gaps)
    lenient = strict + np.log(_AMBIGUOUS_RATE / FALSE_ALARM_RATE)
    statuses = np.where(log_p < lenient, AMBIGUOUS_KEPT, INLIER)
    statuses[log_p < strict] = OUTLIER
    # A dip is significant at several cuts around it, of which the widest gap is the best.
    log_p = _compute_dip_log_p(descending, sizes, scales, gaps, np.tile(dip_widths, 2)[:, None])
    dips = gaps * (log_p < strict)
    has_dip = dips.any(axis=1)
    statuses[has_dip, dips[has_dip].argmax(axis=1)] = OUTLIER
    log_p = _compute_tail_index_log_p(heights, sizes) * (gaps > 0)
    is_heavy = (log_p < strict).any(axis=1) & (statuses < OUTLIER).all(axis=1)
    statuses[is_heavy, log_p[is_heavy].argmin(axis=1)] = AMBIGUOUS_DROPPED

    for tail, cut in zip(*np.nonzero(statuses), strict=True):
        index, sign = int(tail) % len(scores), 1 if tail < len(scores) else -1
        size = sizes[tail, cut]
        threshold = sign * centers[index] + descending[tail, size - 1 : size + 1].mean()
        influence = size * np.expm1(gaps[tail, cut])
        yield index, sign, float(influence), float(threshold), int(statuses[tail, cut])


def compute_group_scales(deviations: Array, sizes: Array) -> Array:
    """Return twice the median non-zero deviation below each group; infinity if none remains.

    `deviations` has one ascending row of absolute deviations per tail.
    """
    count = deviations.shape[1]
    remaining = count - np.argmax(deviations > 0, axis=1, keepdims=True) - sizes
    ranks = np.minimum(count - 1 - sizes - remaining // 2, count - 1)
    medians = _get_entries(deviations, ranks)
    # Fewer than `MIN_SCALE_COUNT` values determine a scale poorly, so it is inflated.
    shortfall = np.maximum(MIN_SCALE_COUNT / np.maximum(remaining, 1), 1)
    return np.where((remaining > 0) & (medians > 0), 2 * medians * shortfall**1.5, np.inf)


def compute_gaps(descending: Array, sizes: Array, scales: Array) -> Array:
    """Return the difference in height between the last row of each group and the next row."""
    above = np.maximum(_get_entries(descending, sizes - 1), 0)
    below = np.maximum(_get_entries(descending, sizes), 0)
    return np.log1p((above - below) / (below + scales))


def _get_entries(rows: Array, ranks: Array) -> Array:
    return rows[np.arange(len(rows))[:, None], ranks]


def _compute_opposite_scales(descending: Array) -> Array:
    """Return the lower decile's deviation, limited by the quartile's in case it is an outlier.

    As a floor, it keeps a tight cluster at the median from making the others look distant.
    """
    count = descending.shape[1]
    quartile, decile = -descending[:, 3 * count // 4], -descending[:, 9 * count // 10]
    return np.minimum(decile, _MAX_DECILE_RATIO * quartile)[:, None]


def _choose_sizes(heights: Array) -> Array:
    """Return, for each tail and each range of group sizes, the size at the widest gap."""
    spacings = heights[:, :-1] - heights[:, 1:]
    start, columns = 0, []
    while start < spacings.shape[1]:
        stop = max(int(_SIZE_RATIO * start), start + 1)
        columns.append(start + 1 + spacings[:, start:stop].argmax(axis=1))
        start = stop
    return np.array(columns).T


def _compute_gap_log_p(descending: Array, sizes: Array, scales: Array, gaps: Array) -> Array:
    """Test whether a tail with a variance, whose index is at least 2, could leave each gap."""
    ends = np.minimum(3 * sizes + 2 * MIN_SCALE_COUNT, descending.shape[1] - 1)
    counts_below, result = ends - sizes + 1, np.zeros(gaps.shape)
    # No gap counts that would not count without ties, so only some tails are searched for ties.
    is_wide = gaps > np.minimum(_FREE_GAP_STEPS / counts_below, _MAX_FREE_GAP)
    if not (tails := np.flatnonzero(is_wide.any(axis=1))).size:
        return result
    sizes, gaps, ends, counts_below = sizes[tails], gaps[tails], ends[tails], counts_below[tails]
    # Ties make each distinct value count several times, below the gap as well as above it.
    top = descending[tails, : ends.max() + 1]
    distinct = np.cumsum(np.diff(top, axis=1, prepend=np.inf) < -1e-9 * np.abs(top), axis=1)
    distinct_above = _get_entries(distinct, sizes - 1)
    distinct_below = np.maximum(_get_entries(distinct, ends) - distinct_above, 1)
    free_gaps = np.minimum(_FREE_GAP_STEPS / distinct_below, _MAX_FREE_GAP)
    for cut in zip(*np.nonzero((gaps > free_gaps) & (free_gaps < _MAX_FREE_GAP)), strict=True):
        tail = tails[cut[0]]
        step = _measure_lattice_step(descending[tail], sizes[cut], scales[tail, cut[1]])
        if step > free_gaps[cut]:
            free_gaps[cut] = min(_LATTICE_STEP_RATIO * step, _MAX_FREE_GAP)
    evidence = np.maximum(
        np.maximum(sizes * distinct_below / counts_below, 1) * (gaps - free_gaps),
        sizes * (gaps - _FREE_GAP_AMONG_TIES),
    )
    # A fill value repeats. Beyond a wide gap, each repeat is as unlikely as a tie below the gap.
    tie_rates = 1 - distinct_below / (counts_below + 1)
    repeats = (sizes - distinct_above) * (gaps > _FREE_GAP_AMONG_TIES)
    result[tails] = repeats * np.log(tie_rates) - 2 * np.maximum(evidence, 0)
    return result


def _measure_lattice_step(descending: Array, size: int, scale: float) -> float:
    """Return the second widest gap below a group, or 0 if a continuous tail could leave it."""
    # The wide gaps next to the cut belong to the same dip.
    below = descending[size + size // _DIP_WINDOW_DIVISORS[0] :]
    spacings = -np.diff(np.log1p(np.maximum(below, 0) / scale))
    step = find_kth_largest(spacings, 1)
    return step if step > _MIN_STEP_SPACINGS * spacings[:size].mean() else 0.0


def _compute_tail_index_log_p(heights: Array, sizes: Array) -> Array:
    """Test whether each group's Hill estimate could come from a tail with a mean, of index 1."""
    means = _get_entries(heights.cumsum(axis=1), sizes - 1) / sizes
    # Chernoff's bound for a sum of `sizes` standard exponentials.
    ratios = np.maximum(means - _get_entries(heights, sizes), 1)
    return sizes * (1 - ratios + np.log(ratios))


def _compute_dip_log_p(
    descending: Array, sizes: Array, scales: Array, gaps: Array, min_widths: Array
) -> Array:
    """Test whether the density could rise again inside each group, as no unimodal one does."""
    result = np.zeros(gaps.shape)
    for divisor in _DIP_WINDOW_DIVISORS:
        windows = sizes // divisor
        # On a lattice every step is a dip, so the window around a cut must span a few scales.
        firsts, lasts = sizes - 1 - windows, sizes + windows
        widths = _get_entries(descending, firsts) - _get_entries(descending, lasts)
        cuts = np.nonzero((widths > scales * min_widths) & (windows > 1))
        if not len(cuts[0]):
            break  # Each window lies inside the one before.
        size, window, quarter = sizes[cuts], windows[cuts], sizes[cuts] // 4
        ranks = np.array([firsts[cuts], lasts[cuts], size - 2 - 3 * quarter, size - 1 - quarter])
        heights = np.log(np.maximum(descending[cuts[0], np.maximum(ranks, 0)], 0) + scales[cuts])
        across, inside = heights[0] - heights[1], heights[2] - heights[3]
        share = divide_or_zero(inside, inside + across / _MIN_DENSITY_RATIO)
        p_values = scipy.special.betainc(2 * quarter + 1, 2 * window + 1, share)
        # The cut belongs at a spacing that is at least the window's average.
        is_cut = (gaps[cuts] * (2 * window + 1) >= across) & (across > 0)
        result[cuts] = np.minimum(result[cuts], np.log(np.maximum(p_values, 1e-300)) * is_cut)
    return result
