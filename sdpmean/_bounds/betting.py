"""Limits for the mean of each column with a known range, by betting; see docs/proof.md.

Values are scaled to [0, 1]. The capital at a candidate mean m is an average over stakes lambda of
the product of 1 + lambda s (x - m). It is bounded below from a certificate's moments.
"""

import math
from collections.abc import Callable

import numpy as np

from sdpmean._bounds.columns import compute_moments
from sdpmean._bounds.theorem import Design
from sdpmean._typing import Array
from sdpmean.certificates.columns import ColumnCertificate, move_sums

# Each stake is best where the deviation is rho sqrt(m (1 - m)): rho is 1 for flags, 0.5 to 0.8 for
# ratings, and less for a loose range. A stake wins over half of the best capital within a factor
# 1.4 of its rho, so most of the prior is at 0.7. The rest keeps any other rho within a factor 200.
_RHOS = 2.0 ** np.array([1, 0.5, 0, -0.5, -1, -1.5, -2, -2.5, *range(-3, -15, -1)])
_PRIOR = np.array([0.5, 1, 10, 64, 10, 3, 3, 2.5, *[0.5] * 12]) / 100
# No unit may lose more than this share of the capital. With no events, the width is 1 / 0.9 times
# that of the exact binomial interval.
_MAX_LOSS = 0.9
# This resolves 1e-12 of the range, and a limit lies at least 1 / n of the range from the mean.
_BISECTION_STEPS = 40
# For a difference, this share of delta confines both means to a box, which is searched in cells.
# The cells add about 1.5% to the width.
_BOX_SHARE, _CELL_COUNT = 0.05, 256
# Capitals are capped at exp of this, so that the product of two stays finite.
_MAX_LOG_CAPITAL = 300.0
# The two-point bound divides by the distance from the mean factor to the least one.
_MIN_GAP = 1e-12

type ValueRange = tuple[Array, Array]
# From candidate means, their columns and the L' to plan for, to each stake's log capital.
type Capital = Callable[[Array, int | slice, float], Array]


def prove_range_limits(
    columns: ColumnCertificate, design: Design, delta: float, value_range: ValueRange
) -> tuple[Array, Array]:
    """Return each column's lower and upper limit."""
    low, high = widen_range(columns, value_range)
    from_low, from_high = (
        _find_limits(capital, len(low), delta / 2)
        for capital in _make_capitals(columns, design, (low, high))
    )
    limits = low + (high - low) * from_low, high - (high - low) * from_high
    return np.maximum(limits[0], value_range[0]), np.minimum(limits[1], value_range[1])


def prove_difference_limits(
    first: tuple[ColumnCertificate, Design],
    second: tuple[ColumnCertificate, Design],
    delta: float,
    value_range: ValueRange,
) -> tuple[Array, Array]:
    """Return limits for the first mean less the second, for independent samples."""
    low, high = widen_range(second[0], widen_range(first[0], value_range))
    first_up, first_down = _make_capitals(*first, (low, high))
    second_up, second_down = _make_capitals(*second, (low, high))
    capitals = first_up, second_down, first_down, second_up
    starts = np.array([_find_limits(c, len(low), delta * _BOX_SHARE / 4) for c in capitals])
    ends = 1 - np.roll(starts, 2, axis=0)
    log_term = math.log(2 / (delta * (1 - _BOX_SHARE)))
    # Each sample is planned for its share of the variance of the difference.
    variances = np.array(
        [design.variance / len(design.masses) ** 2 for _, design in (first, second)]
    )
    planned = np.tile(log_term * variances / variances.sum(), 2)

    def find_least_total(column: int, *pair: int) -> float:
        """Return the least sum of two candidate means that their joint capital does not exclude."""
        grids = [np.linspace(starts[i, column], ends[i, column], _CELL_COUNT + 1) for i in pair]
        own, other = (
            np.exp(np.minimum(capitals[i](grid[1:], column, planned[i]), _MAX_LOG_CAPITAL))
            for i, grid in zip(pair, grids, strict=True)
        )
        is_excluded = (own.T * _PRIOR) @ other >= math.exp(log_term)
        totals = grids[0][:-1, None] + grids[1][:-1]
        return float(totals.min(where=~is_excluded, initial=totals[-1, -1]))

    totals = [[find_least_total(j, *pair) for j in range(len(low))] for pair in ((0, 1), (2, 3))]
    return (high - low) * (np.array(totals[0]) - 1), (high - low) * (1 - np.array(totals[1]))


def widen_range(columns: ColumnCertificate, value_range: ValueRange) -> ValueRange:
    """Return the range with room for the rounding of the units and of the cut points."""
    low, high = value_range
    return low - 4 * columns.get_rounding(low), high + 4 * columns.get_rounding(high)


def _find_limits(capital: Capital, column_count: int, delta: float) -> Array:
    """Return a candidate mean for each column at which the capital reaches 1 / delta, or 0."""
    excluded, log_term = np.zeros(column_count), -math.log(delta)
    for step in range(1, _BISECTION_STEPS + 1):
        candidates = excluded + 0.5**step
        log_capitals = np.minimum(
            capital(candidates, slice(None), log_term) - log_term, _MAX_LOG_CAPITAL
        )
        excluded = np.where(_PRIOR @ np.exp(log_capitals) >= 1, candidates, excluded)
    return excluded


def _make_capitals(
    columns: ColumnCertificate, design: Design, value_range: ValueRange
) -> tuple[Capital, Capital]:
    """Return the capitals of the bets on a higher mean: of x, and of 1 - x."""
    low, high = value_range
    with np.errstate(all="ignore"):
        upward = _make_capital(columns, design, low, high)
        return upward, _make_capital(columns.negate(), design, -high, -low)


def _make_capital(columns: ColumnCertificate, design: Design, low: Array, high: Array) -> Capital:
    """Bound the clean units' capital, by moving every suspect value down."""
    floor, ratio = columns.standardize(low), columns.scales / (high - low)
    unit_count, max_mass = len(design.masses), float(design.masses.max())
    cuts, is_in_range = columns.standardize(columns.upper), columns.lower >= low
    # The lower tail is moved to `low` from the first cut point that is in the range.
    lower_level, options = np.argmax(is_in_range, axis=0), []
    for level, cut in enumerate(cuts):
        splits = [columns.split_sums(i, level) for i in range(columns.level_count)]
        below, between, above = np.choose(lower_level, np.array(splits))
        options.append(move_sums(below, floor) + between + move_sums(above, cut))
    # The upper tail is clipped where that leaves the largest sum, without o units at the cut.
    totals = np.array(options)[:, 3] - design.corrupted * max_mass * cuts
    upper_level = np.argmax(np.where(np.isfinite(totals), totals, -np.inf), axis=0)
    moments = compute_moments(columns, np.choose(upper_level, options))
    largest = np.choose(upper_level, cuts)
    mean = np.where(is_in_range.any(axis=0), (moments.offset - floor) * ratio, np.nan)
    least = np.maximum(columns.lower[0] - columns.get_rounding(columns.lower[0]) - low, 0)
    positions = mean, least / (high - low), (largest - floor) * ratio
    second_moments = (moments.root_top * ratio) ** 2, moments.residual_norm * ratio
    stacked = np.stack([*positions, moments.mass, moments.square_mass, *second_moments])

    def compute_log_capitals(m: Array, selected: int | slice, log_term: float) -> Array:
        mean, least, largest, mass, square_mass, scatter, residual = stacked[:, selected]
        with np.errstate(all="ignore"):
            stake = np.sqrt(2 * log_term / (design.variance * m * (1 - m))) / _RHOS[:, None]
            stake = np.minimum(stake, _MAX_LOSS / (max_mass * m))
            # The terms z = lambda s (x - m) have this mean, and at most this second moment.
            first = stake * mass * (mean - m) / unit_count
            squares = scatter + 2 * residual * np.abs(mean - m) + square_mass * (mean - m) ** 2
            second = stake**2 * squares / unit_count
            lowest = stake * max_mass * np.minimum(least - m, 0)
            logs = unit_count * bound_mean_log(first, second, lowest)
            if design.corrupted:
                gain = np.log1p(stake * max_mass * np.maximum(largest - m, 0))
                logs -= design.corrupted * (gain - np.log1p(-stake * max_mass * m))
        return np.nan_to_num(logs, nan=-np.inf)

    return compute_log_capitals


def bound_mean_log(first: Array, second: Array, lowest: Array) -> Array:
    """Return the least mean of ln(1 + z), given the first two moments of z and a lower bound.

    The third derivative is positive, so the least is at two points, one of which is `lowest`.
    """
    variance, gap = np.maximum(second - first**2, 0), np.maximum(first - lowest, _MIN_GAP)
    low_part = variance * np.log1p(first - gap)
    high_part = gap**2 * np.log1p(first + variance / gap)
    return (low_part + high_part) / (variance + gap**2)
