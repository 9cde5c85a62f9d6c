"""Calibrated intervals and p-values for means, their differences and their relative lifts."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import scipy

from sdpmean._typing import Array, Columns
from sdpmean._utils.linalg import divide_or_zero
from sdpmean.results.formatting import (
    TextTable,
    append_column,
    build_column_table,
    format_html_rows,
    format_text_table,
)
from sdpmean.results.margins import Margins, compute_key_correlations

if TYPE_CHECKING:
    import pandas as pd

_ENTRIES = ("estimate", "standard_error", "low", "high", "p_value")
_SHOWN_COLUMNS = 50
# With fewer degrees of freedom there is no estimate of the variance.
_MIN_DOF = 1e-3
# An arm may share the other's distribution unless its variance is less probable than this there.
_POOLING_LEVEL = 1e-3
# The limits that keep a t statistic's square, and an expected count of events, finite.
_MAX_T_STATISTIC, _MIN_SQUARED_SKEW = 1e150, 1e-6
# Smaller p-values print as a bound, since the tail approximation has no digits there.
_MIN_PRINTED_P_VALUE = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Intervals:
    """An interval for each column's mean, or for a difference of means. Each holds by itself.

    Attributes
    ----------
    estimate : ndarray of shape (d,)
        The fit's location, or the difference of two.
    standard_error : ndarray of shape (d,)
        That of the plain mean of the rows that may be genuine.
    low, high : ndarray of shape (d,)
        The ends of Student's interval about that mean, with the end on the skewed side moved out
        as in a score interval. They always include `estimate`.
    p_value : ndarray of shape (d,)
        For a mean of 0, two-sided: 1 less the level at which the interval would reach 0.
    level : float
        The nominal coverage.
    columns : tuple or None
        The column names.
    kind : {"calibrated", "proven"}
        Whether the coverage is an approximation that simulations support, or a theorem under the
        stated assumption. A proven p-value is rounded up to one of a few conventional levels.
    """

    estimate: Array
    standard_error: Array
    low: Array
    high: Array
    p_value: Array
    level: float
    columns: Columns = None
    kind: str = "calibrated"

    def to_pandas(self) -> pd.DataFrame:
        """Return the intervals as a frame.

        Returns
        -------
        pandas.DataFrame
            One row for each column of the data.
        """
        import pandas as pd

        labels = None if self.columns is None else list(self.columns)
        return pd.DataFrame({name: getattr(self, name) for name in _ENTRIES}, index=labels)

    def __repr__(self) -> str:
        return format_text_table(self._build_table())

    def _repr_html_(self) -> str:
        return f"<table>{format_html_rows(self._build_table())}</table>"

    def _build_table(self) -> TextTable:
        percent = f"{100 * self.level:g}%"
        entries = {
            "estimate": self.estimate,
            "std. error": self.standard_error,
            f"low {percent}": self.low,
            f"high {percent}": self.high,
        }
        table = build_column_table(self.columns, entries, self.standard_error, _SHOWN_COLUMNS)
        cells = [
            f"{p:.2g}" if p >= _MIN_PRINTED_P_VALUE else f"<{_MIN_PRINTED_P_VALUE:g}"
            for p in self.p_value[:_SHOWN_COLUMNS]
        ]
        append_column(table, "p-value", cells)
        return table


def compute_intervals(
    estimate: Array,
    margins: Margins,
    level: float,
    columns: Columns,
    event_sizes: Array | None = None,
) -> Intervals:
    """Return intervals for means or, given the effects of unseen events on them, for metrics."""
    if event_sizes is None:
        event_sizes = compute_event_sizes(margins)
    margins = _add_unseen_events(margins, event_sizes, level)
    return _cover_readings(estimate, margins, level, columns)


def compare_means(
    estimates: tuple[Array, Array],
    margins: tuple[Margins, Margins],
    level: float,
    columns: Columns,
    *,
    relative: bool,
    event_sizes: tuple[Array, Array] | None = None,
) -> Intervals:
    """Return intervals for the first mean less the second or, if `relative`, for that lift."""
    # One arm's events show their size in the other. Only where neither has any is it taken as 1.
    sizes = event_sizes or [*map(compute_event_sizes, margins)]
    is_eventless = sizes[0].any(axis=0) & sizes[1].any(axis=0)
    correlations = compute_key_correlations(*margins)
    first, second = (
        _add_unseen_events(margins[arm], sizes[arm] * is_eventless, level) for arm in (0, 1)
    )
    own, other = np.indices((len(first.centers), len(second.centers))).reshape(2, -1)
    correlations = correlations[own % len(correlations), other % correlations.shape[1]]
    first, second = _select_readings(first, own), _select_readings(second, other)
    first, second = _add_pooled_readings(first, second)
    correlations = np.vstack([correlations] * 2)

    difference = estimates[0] - estimates[1]
    intervals = _cover_readings(difference, _subtract(first, second, correlations), level, columns)
    if not relative:
        return intervals
    with np.errstate(all="ignore"):
        lift = difference / np.abs(estimates[1])
        errors, low, high = _compute_fieller_bounds(first, second, correlations, level)
    low, high = np.fmin(low.min(axis=0), lift), np.fmax(high.max(axis=0), lift)
    return replace(intervals, estimate=lift, standard_error=errors.max(axis=0), low=low, high=high)


def find_eventless_flags(margins: Margins) -> Array:
    """Return which columns hold only 0, or only 1, and so may be flags whose event was not seen."""
    center = margins.centers[-1]
    return (margins.errors[-1] == 0) & ((center == 0) | (center == 1))


def compute_event_sizes(margins: Margins) -> Array:
    """Return one row with each column's unseen event: 1 or -1 for an eventless flag, or else 0."""
    return np.where(find_eventless_flags(margins), np.sign(0.5 - margins.centers[-1:]), 0)


def get_counts(margins: Margins) -> Array:
    """Return the effective sample sizes, for which older files have only the dofs."""
    return margins.dofs + 1 if margins.counts is None else margins.counts


def _select_readings(margins: Margins, indices: Array) -> Margins:
    parts = margins.centers, margins.errors, margins.skews, margins.dofs, get_counts(margins)
    return Margins(*(part[indices] for part in parts))


def _add_unseen_events(margins: Margins, event_sizes: Array, level: float) -> Margins:
    """Repeat the readings for each row of `event_sizes`, at the upper Wilson limit of the rate."""
    if not event_sizes.any():
        return margins
    count = len(margins.centers)
    repeated = _select_readings(margins, np.tile(np.arange(count), 1 + len(event_sizes)))
    square = scipy.special.ndtri((1 + level) / 2) ** 2
    rate = square / (get_counts(margins) + square)
    repeated.centers[count:] += np.concatenate(rate * event_sizes[:, None])
    return repeated


def _add_pooled_readings(first: Margins, second: Margins) -> tuple[Margins, Margins]:
    """Repeat each pair of readings as if both arms had one distribution, where they may have.

    A small arm often has not yet shown the rare values that make up the large arm's variance.
    """
    counts = np.maximum(np.stack([get_counts(first), get_counts(second)]), 1)
    deviations = np.stack([first.errors, second.errors]) * np.sqrt(counts)
    skews = np.stack([first.skews, second.skews]) * np.sqrt(counts)
    scale = deviations.max(axis=0)
    ratios, shares = divide_or_zero(deviations, scale), counts / counts.sum(axis=0)
    variance = (shares * ratios**2).sum(axis=0)
    event_size = scale * divide_or_zero((shares * ratios**3 * skews).sum(axis=0), variance)

    # The narrower arm would hold a Poisson number of the wider one's events, halved for safety.
    is_first_wider = deviations[0] >= deviations[1]
    wider_skew = np.where(is_first_wider, *skews)
    expected = np.where(is_first_wider, *counts[::-1]) / np.maximum(
        2 * wider_skew**2, _MIN_SQUARED_SKEW
    )
    probability = scipy.special.gammaincc(expected * ratios.min(axis=0) ** 2 + 1, expected)
    is_pooled = probability > _POOLING_LEVEL

    def pool_arm(arm: Margins, count: Array) -> Margins:
        # Half of an event is the continuity correction, which cancels between equal arms.
        center = arm.centers + event_size / 2 * (1 / count - 1 / counts.max(axis=0))
        pooled = center, scale * np.sqrt(variance / count), 0.0, first.dofs + second.dofs
        own = arm.centers, arm.errors, arm.skews, arm.dofs
        pairs = zip(own, pooled, strict=True)
        return Margins(*(np.vstack([a, np.where(is_pooled, b, a)]) for a, b in pairs))

    return pool_arm(first, counts[0]), pool_arm(second, counts[1])


def _subtract(
    first: Margins, second: Margins, correlations: Array, factor: Array | float = 1.0
) -> Margins:
    """Return the margins of ``first - factor * second``, reading by reading, with Welch's dofs."""
    scale = np.hypot(first.errors, factor * second.errors)
    own, other = divide_or_zero(first.errors, scale), divide_or_zero(factor * second.errors, scale)
    min_dofs = np.minimum(first.dofs, second.dofs)
    welch = divide_or_zero(
        1.0, divide_or_zero(own**4, first.dofs) + divide_or_zero(other**4, second.dofs)
    )
    # Arms that share their keys have the dofs of a paired test.
    dofs = np.where((correlations == 0) & (min_dofs > 0), np.maximum(welch, min_dofs), min_dofs)
    return Margins(
        first.centers - factor * second.centers,
        scale * np.sqrt(np.maximum(1 - 2 * correlations * own * other, 0)),
        first.skews * own**3 - second.skews * other**3,
        dofs,
    )


def _compute_quantiles(margins: Margins, level: float) -> tuple[Array, Array]:
    """Return how many standard errors an interval extends below and above its centre.

    On the skewed side the variance grows with the mean, as that of a count does, so the
    distance x solves x^2 = t^2 (1 + skew * x). For a flag this is Wilson's interval.
    """
    t = scipy.special.stdtrit(np.maximum(margins.dofs, 1), (1 + level) / 2)
    half = t * np.abs(margins.skews) / 2
    extended = t * (half + np.hypot(half, 1))
    return np.where(margins.skews < 0, extended, t), np.where(margins.skews > 0, extended, t)


def _cover_readings(estimate: Array, margins: Margins, level: float, columns: Columns) -> Intervals:
    """Return the shortest intervals that hold the estimate and those of every reading."""
    centers, errors, is_known = margins.centers, margins.errors, margins.dofs > _MIN_DOF
    below, above = _compute_quantiles(margins, level)
    low = np.where(is_known, centers - errors * below, -np.inf).min(axis=0)
    high = np.where(is_known, centers + errors * above, np.inf).max(axis=0)

    with np.errstate(over="ignore"):
        distance = np.minimum(divide_or_zero(np.abs(centers), errors), _MAX_T_STATISTIC)
    distance[errors == 0] = _MAX_T_STATISTIC
    skew_toward_zero = np.maximum(-margins.skews * np.sign(centers), 0)
    t = distance / np.sqrt(1 + skew_toward_zero * distance)
    p_values = np.where(is_known, 2 * scipy.special.stdtr(np.maximum(margins.dofs, 1), -t), 1)
    p_values[np.sign(centers) * np.sign(estimate) <= 0] = 1
    return Intervals(
        estimate,
        np.where(is_known, errors, np.inf).max(axis=0),
        np.minimum(low, estimate),
        np.maximum(high, estimate),
        p_values.max(axis=0),
        level,
        columns,
    )


def _compute_fieller_bounds(
    first: Margins, second: Margins, correlations: Array, level: float
) -> tuple[Array, Array, Array]:
    """Return the standard errors and the ends of (first - second) / abs(second), by reading.

    The ratio r is accepted where ``first - r * second`` is within its own interval of 0.
    """
    size, sign = np.abs(second.centers), np.sign(second.centers)
    ratio = first.centers / size
    residual = _subtract(first, second, correlations, ratio * sign)
    errors, baseline_errors = residual.errors / size, second.errors / size
    cross = baseline_errors * (ratio * baseline_errors - sign * correlations * first.errors / size)
    ends = []
    for side, t in zip((-1, 1), _compute_quantiles(residual, level), strict=True):
        curvature = 1 - (t * baseline_errors) ** 2
        step = (
            t * (t * cross + side * np.sqrt((t * cross) ** 2 + curvature * errors**2)) / curvature
        )
        is_bounded = (curvature > 0) & (residual.dofs > _MIN_DOF)
        ends.append(np.where(is_bounded, ratio - sign + step, side * np.inf))
    return np.where(np.isnan(errors), np.inf, errors), ends[0], ends[1]
