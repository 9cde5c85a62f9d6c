"""The library's one robust scale, standardization, whitening and subsample."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.linalg import (
    EPS,
    TINY,
    allocate_aligned,
    apply_to_columns,
    compute_clip_factors,
    compute_column_medians,
    compute_principal_axes,
    compute_row_norms,
    divide_or_zero,
    find_kth_largest,
)

# A gross outlier lies this many times as far out as a row just below it in rank. A distribution
# with a variance leaves such a gap at most about once in 100^2 samples.
OUTLIER_DISTANCE_RATIO = 100.0
# A scale rests on at least this many non-zero deviations before any are left out as suspect.
MIN_SCALE_COUNT = 5
# In a mostly constant column, a deviation between these fractions of the large ones is what
# cancellation leaves, as in 0.1 + 0.2 - 0.3. Smaller ones are data beside a huge fill value.
_RESIDUE_RANGE = 1e-18, 64 * EPS
# Rows are clipped at this quantile of their norms, which tolerates 30% of outliers.
_CLIP_QUANTILE = 0.7
# Standardized values are clipped here, so that sums of their squares stay in range.
_MAX_STANDARD_VALUE = 1e100


def subsample_rows(rows: Array, size: int, seed: int = 0) -> Array:
    """Return a random subsample of the rows, or the array itself if it has no more."""
    return rows if len(rows) <= size else rows[sample_indices(len(rows), size, seed)]


def sample_stratified(influences: Array, uniform_rows: Array) -> tuple[Array, Array]:
    """Return the rows of a stratified sample, and how many rows each stands for.

    It joins a uniform sample and the most influential rows, which are half as many.
    """
    # Rows that tie with the threshold stay below it, however they round.
    is_tail = influences > find_kth_largest(influences, len(uniform_rows) // 2) * (1 + 1e-9)
    is_sampled, tail_count = is_tail.copy(), np.count_nonzero(is_tail)
    is_sampled[uniform_rows] = True
    rows = np.flatnonzero(is_sampled)
    multiplicity = (len(influences) - tail_count) / (len(rows) - tail_count)
    return rows, np.where(is_tail[rows], 1, multiplicity)


def sort_deviations(offsets: Array, center: Array | float = 0.0) -> Array:
    """Return each column's absolute offsets as an ascending row, with rounding residue set to 0.

    `offsets` has been centred at `center`, and holds 0 for a missing cell.
    """
    deviations = np.abs(offsets.T, order="C")
    deviations.sort(axis=1)
    count = deviations.shape[1]
    deviations[deviations <= 4 * EPS * np.abs(np.reshape(center, (-1, 1)))] = 0
    if (tied := np.flatnonzero(deviations[:, count // 2] == 0)).size:
        part = deviations[tied]
        # A few outliers must not turn the other values into residue, where there are many.
        has_many = np.count_nonzero(part, axis=1) > 2 * MIN_SCALE_COUNT
        large = np.where(has_many, part[:, max(count - 1 - MIN_SCALE_COUNT, 0)], part[:, -1])[
            :, None
        ]
        part[(part > _RESIDUE_RANGE[0] * large) & (part < _RESIDUE_RANGE[1] * large)] = 0
        deviations[tied] = np.sort(part, axis=1)
    return deviations


def compute_robust_scales(deviations: Array, suspect_count: int = 0) -> Array:
    """Return the upper quartile of each row's non-zero entries, or 0 if it has none.

    `deviations` comes from `sort_deviations`. Ties do not count, so the few events of a sparse
    column set their own scale. The `suspect_count` largest are left out where enough remain.
    """
    count = deviations.shape[1]
    nonzero_counts = np.count_nonzero(deviations, axis=1)
    remaining = nonzero_counts - suspect_count
    used_counts = np.where(remaining >= MIN_SCALE_COUNT, remaining, nonzero_counts)
    ranks = np.minimum(count - nonzero_counts + 3 * used_counts // 4, count - 1)
    return deviations[np.arange(len(deviations)), ranks]


def measure_asymmetry(offsets: Array) -> Array:
    """Return how one-sided each column of clipped offsets is, from 0 to 1; 1 if it is all zero."""
    squares = np.einsum("ij,ij->j", offsets, offsets)
    signed = np.abs(np.einsum("ij,ij->j", offsets, np.abs(offsets)))
    return np.where(squares > 0, np.minimum(divide_or_zero(signed, squares), 1), 1.0)


def clip_row_norms(offsets: Array) -> Array:
    """Scale the longest rows down to a common norm, so that none dominates a second moment."""
    norms = compute_row_norms(offsets)
    if not norms.any():
        return offsets
    radius = np.quantile(norms[norms > 0], _CLIP_QUANTILE, method="lower")
    return offsets * compute_clip_factors(norms, radius)[:, None]


def compute_whitening(offsets: Array, max_rank: int | None = None) -> Array:
    """Return W, of shape (d, rank), such that ``offsets @ W`` has the identity as second moment.

    Its columns follow the principal axes of the correlations, so the rank does not depend on the
    columns' units. For a robust result, clip the rows first.
    """
    inverse_scales = divide_or_zero(1.0, compute_row_norms(offsets.T))
    singular_values, axes = compute_principal_axes(offsets * inverse_scales, max_rank)
    return (axes * inverse_scales).T * (np.sqrt(len(offsets)) / singular_values)


@dataclass(frozen=True)
class Standardizer:
    """The map to standard units: each column less its median, over its robust scale.

    A column without a scale, and a missing cell, map to 0.
    """

    center: Array
    inverse_scales: Array
    has_missing: bool = False

    @classmethod
    def fit(cls, rows: Array, suspect_count: int = 0, has_missing: bool = False) -> Self:
        """Measure the columns of some rows, of which `suspect_count` may be outliers."""
        center = compute_column_medians(rows, skip_missing=has_missing)
        offsets = cls(center, center, has_missing).subtract_center(rows)
        scales = compute_robust_scales(sort_deviations(offsets, center), suspect_count)
        return cls(center, invert_scales(scales), has_missing)

    @property
    def scales(self) -> Array:
        """The robust scales, or 0 where a column has none."""
        return divide_or_zero(1, self.inverse_scales)

    def equals(self, other: Standardizer) -> bool:
        """Return whether both are the same map."""
        has_same_scales = np.array_equal(self.inverse_scales, other.inverse_scales)
        return has_same_scales and np.array_equal(self.center, other.center)

    def subtract_center(self, rows: Array) -> Array:
        """Return a new array of the rows' offsets, in the data's units."""
        offsets = apply_to_columns(np.subtract, rows, self.center, allocate_aligned(*rows.shape))
        if self.has_missing:
            offsets[~np.isfinite(offsets)] = 0
        return offsets

    def transform(self, rows: Array) -> tuple[Array, Array]:
        """Return a new array of the rows in standard units, and their norms."""
        points = self.subtract_center(rows)
        with np.errstate(over="ignore"):
            apply_to_columns(np.multiply, points, self.inverse_scales, points)
        norms = compute_row_norms(points)
        if not norms.max() < _MAX_STANDARD_VALUE:
            np.clip(points, -_MAX_STANDARD_VALUE, _MAX_STANDARD_VALUE, out=points)
            norms = compute_row_norms(points)
        norms[norms <= _RESIDUE_RANGE[1]] = 0
        return points, norms


def invert_scales(scales: Array) -> Array:
    """Return the reciprocals, which stay finite for subnormal scales and are 0 for a scale of 0."""
    return (scales > 0) / np.maximum(scales, TINY)
