"""The column certificate: each column's moments, in bins that separate its tails."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sdpmean._data.block_means import Blocks
from sdpmean._data.partition import Partition, as_source
from sdpmean._data.row_source import Chunk, RowSource
from sdpmean._typing import Array
from sdpmean._utils.linalg import TINY, allocate_aligned, apply_to_columns, divide_or_zero
from sdpmean._utils.robust import compute_robust_scales, sort_deviations
from sdpmean.certificates.spectral import ROUNDING, TOLERANCE
from sdpmean.certificates.verification import Verification

# NumPy reduces slowly along short rows, so up to this many rows are joined into one.
_JOINED_ROWS = 64
# Cut points are the order statistics of this many cells, and of at least this many rows. Without
# cut points, a few rows are enough for an origin that keeps the squares from cancelling.
_SAMPLE_CELLS, _MIN_SAMPLE_ROWS, _ORIGIN_ROWS = 2**18, 1024, 256
# Data of up to this many times that sample is sorted whole, so that its cut points are exact.
_MAX_SORTED_RATIO = 4
# A sample's count of corrupted units seldom exceeds its mean by this many standard deviations.
_TAIL_DEVIATIONS = 3


@dataclass(frozen=True, eq=False)
class ColumnCertificate:
    """Sums over the units of each column, from which proven intervals and boxes follow.

    Attributes
    ----------
    origin, scales : ndarray of shape (d,)
        The sums are of y = (x - origin) / scales.
    lower, upper : ndarray of shape (levels, d)
        Each column's extremes, and then cut points ever further inside them. They divide the
        column into 2 levels - 1 bins. Without a contamination there are no cut points.
    sums : ndarray of shape (6, 2 levels - 1, d)
        For each bin in rising order, the sums of 1, s, s^2, s y, s^2 y and s^2 y^2, where s is
        a unit's mass.
    sizes : ndarray of shape (k,) or None
        The sizes of the units, if these are the spectral certificate's. None says that the units
        are all the rows or keys.
    """

    origin: Array
    scales: Array
    lower: Array
    upper: Array
    sums: Array
    sizes: Array | None

    @property
    def level_count(self) -> int:
        """The number of cut points in each tail, plus 1."""
        return len(self.lower)

    def measure(self, units: RowSource) -> ColumnCertificate:
        """Make one pass for the extremes and the sums of these units, at the same cut points."""
        low, high, sums = units.reduce(partial(_summarize_chunk, self), _merge, dense=True)
        lower, upper = np.vstack([low, self.lower[1:]]), np.vstack([high, self.upper[1:]])
        return replace(self, lower=lower, upper=upper, sums=sums)

    def verify(self, units: RowSource) -> Verification:
        """Recompute the extremes and the sums from the units, whose weights are their masses."""
        shape, d = (self.level_count, units.column_count), units.column_count
        is_well_formed = (
            self.origin.shape == self.scales.shape == (d,)
            and self.lower.shape == self.upper.shape == shape
            and self.sums.shape == (6, 2 * self.level_count - 1, d)
            and np.all((self.scales > 0) & np.isfinite(self.scales) & np.isfinite(self.origin))
            and np.all(np.diff(np.vstack([self.lower[1:], self.upper[:0:-1]]), axis=0) >= 0)
        )
        if not is_well_formed:
            return Verification.of("shape of the column certificate", False)
        actual = self.measure(units)
        with np.errstate(all="ignore"):
            stored_means, actual_means = average_sums(self.sums), average_sums(actual.sums)
            is_close = np.abs(stored_means - actual_means) <= self.compute_slack(actual_means[2])
        # A bin whose squares overflow enters no bound.
        is_overflowed = np.isinf(self.sums[5]) & np.isinf(actual.sums[5])
        agrees = (
            np.allclose(self.sums[:3], actual.sums[:3], TOLERANCE, TOLERANCE * units.row_count)
            and np.all(is_close | is_overflowed)
            and np.all(np.abs(self.lower - actual.lower) <= self.get_rounding(actual.lower))
            and np.all(np.abs(self.upper - actual.upper) <= self.get_rounding(actual.upper))
        )
        return Verification.of("extremes and moments of the columns", agrees)

    def get_rounding(self, values: Array) -> Array:
        """Return how far the order of summation may move a unit at these values."""
        return ROUNDING * np.abs(values) + ROUNDING * self.scales

    def refutes_range(self, low: Array, high: Array, corrupted_count: int) -> Array:
        """Return which columns have more than `corrupted_count` units outside a range."""
        total = np.zeros(len(low))
        for tail, limit in ((self, low), (self.negate(), -high)):
            # A unit lies at each extreme and cut point, and the last leaves too many beyond it.
            bin_counts = tail.sums[0, : self.level_count]
            counts = 1 + bin_counts.cumsum(axis=0) - bin_counts
            counts[-1] = corrupted_count + 1
            is_outside = tail.lower + 2 * self.get_rounding(tail.lower) < limit
            total += (counts * is_outside).max(axis=0)
        return total > corrupted_count

    def negate(self) -> ColumnCertificate:
        """Return the certificate of -x, whose lower limits are minus the upper limits of x."""
        signs = np.array([1, 1, 1, -1, -1, 1])[:, None, None]
        sums = signs * self.sums[:, ::-1]
        return replace(self, origin=-self.origin, lower=-self.upper, upper=-self.lower, sums=sums)

    def standardize(self, values: Array) -> Array:
        """Return values of x as values of y."""
        return (values - self.origin) / self.scales

    def split_sums(self, lower_level: int, upper_level: int) -> tuple[Array, Array, Array]:
        """Return the sums below one cut point, between it and another, and above that."""
        parts = np.split(self.sums, [lower_level, self.sums.shape[1] - upper_level], axis=1)
        below, between, above = (part.sum(axis=1) for part in parts)
        return below, between, above

    def compute_slack(self, size: Array) -> Array:
        """Return how far rounding and underflow may move a mean of values of y of this size."""
        rounding = self.get_rounding(self.origin) / self.scales + math.sqrt(TINY)
        return TOLERANCE * size + rounding * (self.lower[0] < self.upper[0])


def move_sums(sums: Array, value: Array) -> Array:
    """Return the sums of the same units if each had y equal to `value`."""
    count, mass, square_mass = sums[:3]
    value = np.where(count > 0, value, 0)
    moments = mass * value, square_mass * value, square_mass * value**2
    return np.stack([count, mass, square_mass, *moments])


def certify_columns(partition: Partition, *, reads_members: bool) -> ColumnCertificate:
    """Return the certificate of all the rows or keys or, without `reads_members`, of the units."""
    sampling, sample = partition.sampling, partition.units.means
    units, sizes = partition.members if reads_members else None, None
    if units is None:
        sizes = sampling.cap_masses(partition.units.sizes)
        units = as_source(Blocks(sample, sizes))
    elif sampling.bad:
        size = max(_SAMPLE_CELLS // units.column_count, _MIN_SAMPLE_ROWS)
        size = units.row_count if units.row_count <= _MAX_SORTED_RATIO * size else size
        sample = units.sample_rows(size, sampling.blocking.seed)
    tail_count = sampling.bad
    if not tail_count:
        sample = sample[:: len(sample) // _ORIGIN_ROWS + 1]
    elif len(sample) < units.row_count:
        # A sample's cut point should leave all the corrupted units beyond it.
        expected = tail_count * len(sample) / units.row_count
        tail_count = math.ceil(expected + _TAIL_DEVIATIONS * math.sqrt(expected))
    tail_counts = sorted({tail_count // 2, tail_count} - {0})
    return _fit_cut_points(sample, tail_counts, sizes).measure(units)


def _fit_cut_points(
    sample: Array, tail_counts: list[int], sizes: Array | None
) -> ColumnCertificate:
    """Return a certificate without sums, whose cut points leave these counts in each tail."""
    ordered, middle = np.sort(sample, axis=0), (len(sample) - 1) // 2
    origin, ranks = ordered[middle], np.minimum([0, *tail_counts], middle)
    scales = compute_robust_scales(sort_deviations(sample - origin, origin), int(ranks[-1]))
    # Any positive scale is valid for a column that is constant in the sample.
    scales = np.where(scales > 0, scales, np.abs(origin))
    scales = np.where(scales > TINY, scales, 1.0)
    plan = ColumnCertificate(
        origin, scales, ordered[ranks], ordered[-1 - ranks], np.empty(0), sizes
    )
    # No unit lies on a cut point, where rounding would decide its bin.
    lower, upper = plan.lower, plan.upper
    lower, upper = lower - 2 * plan.get_rounding(lower), upper + 2 * plan.get_rounding(upper)
    return replace(plan, lower=lower, upper=upper)


def average_sums(sums: Array) -> Array:
    """Return the mean of y weighted by s, and its mean and root mean square weighted by s^2."""
    means = divide_or_zero(sums[3:], sums[[1, 2, 2]])
    means[2] = np.sqrt(means[2])
    return means


def _summarize_chunk(plan: ColumnCertificate, chunk: Chunk) -> tuple[Array, Array, Array]:
    """Return the extremes and the sums."""
    x, (k, d), s = np.asarray(chunk.values), chunk.values.shape, chunk.weights
    labels = _label_cells(plan, x) if plan.level_count > 1 else None

    def sum_bins(values: Array | None, factors: Array | None = None) -> Array:
        """Return each bin's sum of the cells' values times the rows' factors; None is all ones."""
        if labels is None:
            factors = np.ones(k) if factors is None else factors
            return np.full((1, d), factors.sum() if values is None else factors @ values)
        if factors is not None:
            values = factors.repeat(d) if values is None else values * factors[:, None]
        terms = None if values is None else values.ravel()
        return np.bincount(labels, terms, (2 * plan.level_count - 1) * d).reshape(-1, d)

    with np.errstate(over="ignore", invalid="ignore"):
        y = apply_to_columns(np.subtract, x, plan.origin, allocate_aligned(k, d))
        apply_to_columns(np.multiply, y, 1 / plan.scales, y)
        counts, totals = sum_bins(None), sum_bins(y, s)
        if s is None:
            sums = [counts, counts, counts, totals, totals, sum_bins(np.square(y, out=y))]
        else:
            sums = [counts, sum_bins(None, s), sum_bins(None, s**2), totals, sum_bins(y, s**2)]
            sums.append(sum_bins(np.square(y, out=y), s**2))
    joined = x.reshape(-1, math.gcd(k, _JOINED_ROWS) * d)
    low, high = joined.min(axis=0).reshape(-1, d), joined.max(axis=0).reshape(-1, d)
    return low.min(axis=0), high.max(axis=0), np.array(sums)


def _label_cells(plan: ColumnCertificate, x: Array) -> Array:
    """Return each cell's index in a flattened array of shape (bins, d)."""
    bins = np.zeros(x.shape, np.uint8)
    for lower, upper in zip(plan.lower[1:], plan.upper[1:], strict=True):
        bins += (x >= lower).view(np.uint8)
        bins += (x > upper).view(np.uint8)
    labels = np.multiply(bins, x.shape[1], dtype=np.intp)
    labels += np.arange(x.shape[1])
    return labels.ravel()


def _merge(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    with np.errstate(over="ignore", invalid="ignore"):
        sums = first[2] + second[2]
    return np.minimum(first[0], second[0]), np.maximum(first[1], second[1]), sums
