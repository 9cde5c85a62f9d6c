"""Functions of a fit's means, such as ratios, with intervals by the delta method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from sdpmean._data.conversion import is_pandas
from sdpmean._typing import Array, Columns
from sdpmean._utils.linalg import EPS, divide_or_zero
from sdpmean._utils.validation import check_flag, check_number
from sdpmean.results.intervals import (
    Intervals,
    compare_means,
    compute_event_sizes,
    compute_intervals,
    get_counts,
)
from sdpmean.results.margins import Margins, summarize_terms

# Central differences step this share of a standard error, or of the mean's rounding if larger.
_RELATIVE_STEP, _ROUNDING_STEP = 1e-3, 1e4 * EPS


@dataclass(frozen=True, eq=False, repr=False)
class Metrics:
    """One or more functions of the means of a fit.

    Attributes
    ----------
    value : ndarray of shape (m,)
        The function at the fit's location.
    names : tuple or None
        The metrics' names, if the function returned a dict or a pandas Series.
    margins : Margins
        The noise of the metrics, to first order in that of the means.
    event_sizes : ndarray of shape (2, m)
        For a metric without noise, its least and greatest change per unit rate of the events that
        a column of only 0, or only 1, may not have shown.
    """

    value: Array
    names: Columns
    margins: Margins
    event_sizes: Array

    def intervals(self, level: float = 0.95) -> Intervals:
        """Return a calibrated interval and a p-value for each metric.

        Parameters
        ----------
        level : float
            The coverage of each interval by itself.

        Returns
        -------
        Intervals
            It prints as a table.
        """
        level = check_number("level", level, 0, 1)
        return compute_intervals(
            self.value.copy(), self.margins, level, self.names, self.event_sizes
        )

    def compare(self, other: Metrics, level: float = 0.95, *, relative: bool = False) -> Intervals:
        """Return an interval and a p-value for each metric less the same metric of another fit.

        Parameters
        ----------
        other : Metrics
            The same metrics of another fit. Keys that both fits share are paired.
        level : float
            The coverage of each interval by itself.
        relative : bool
            Whether to give the lift (this - other) / abs(other), with Fieller's interval.

        Returns
        -------
        Intervals
            It prints as a table.
        """
        if not isinstance(other, Metrics):
            raise TypeError(f"other must come from derive_metrics: got {type(other).__name__}")
        if self.names != other.names or self.value.shape != other.value.shape:
            raise ValueError("other must have the same metrics, in the same order")
        return compare_means(
            (self.value, other.value),
            (self.margins, other.margins),
            check_number("level", level, 0, 1),
            self.names,
            relative=check_flag("relative", relative),
            event_sizes=(self.event_sizes, other.event_sizes),
        )

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return repr(self.intervals())


class _NamedVector(np.ndarray):  # type: ignore[misc]
    """A vector that is indexed by position, and also by the names of X's text-labelled columns."""

    columns: tuple[object, ...] = ()

    def __getitem__(self, key: object) -> object:
        def find_index(name: object) -> object:
            if isinstance(name, str) and name not in self.columns:
                raise ValueError(f"function asks for column {name!r}, which X does not have")
            return self.columns.index(name) if isinstance(name, str) else name

        index = [*map(find_index, key)] if isinstance(key, list) else find_index(key)
        return np.asarray(self)[index]


def derive_metrics(
    function: Callable[[Array], object], location: Array, margins: Margins, columns: Columns
) -> Metrics:
    """Evaluate a function of the means, and map their error terms through its Jacobian."""
    if not callable(function):
        raise TypeError(f"function must be callable: got {type(function).__name__}")
    if margins.terms is None:
        raise ValueError("derive_metrics needs terms that files of format 1 and 2 lack: fit again")

    def evaluate(means: Array) -> tuple[Array, Columns]:
        vector = np.array(means).view(_NamedVector)
        vector.columns = columns or ()
        with np.errstate(all="ignore"):
            result = function(vector)
        names = None
        if isinstance(result, Mapping) or is_pandas(result):
            names, result = tuple(result.keys()), [value for _, value in result.items()]
        values = np.array(result, float, ndmin=1)
        if values.ndim != 1 or not values.size or not np.isfinite(values).all():
            raise ValueError(
                f"function must return finite numbers, in one dimension: got {result!r:.80} "
                f"at the means {np.array2string(means, threshold=6)}"
            )
        return values, names

    value, names = evaluate(location)
    centers, terms, dofs, counts = [], [], [], []
    readings = zip(margins.centers, margins.errors, margins.terms, strict=True)
    for index, (center, errors, own_terms) in enumerate(readings):
        steps = np.maximum(_RELATIVE_STEP * errors, _ROUNDING_STEP * np.abs(center))
        changes = np.zeros((len(center), len(value)))
        for column in np.flatnonzero(errors):
            step = steps * (np.arange(len(center)) == column)
            changes[column] = (evaluate(center + step)[0] - evaluate(center - step)[0]) / 2
        centers.append(evaluate(center)[0])
        terms.append(divide_or_zero(own_terms, steps) @ changes)
        # A metric has the sample size of the shortest column that it depends on.
        is_used = (changes != 0) | ~changes.any(axis=0)
        dofs.append(np.where(is_used, margins.dofs[index, :, None], np.inf).min(axis=0))
        counts.append(np.where(is_used, get_counts(margins)[index, :, None], np.inf).min(axis=0))
    errors, skews = summarize_terms(np.stack(terms))
    parts = np.stack(centers), errors, skews, np.stack(dofs), np.stack(counts), np.stack(terms)
    derived = Margins(*parts, margins.key_codes)
    event_sizes = _map_unseen_events(lambda means: evaluate(means)[0], margins)
    return Metrics(value, names, derived, np.where(errors[-1] == 0, event_sizes, 0))


def _map_unseen_events(function: Callable[[Array], Array], margins: Margins) -> Array:
    """Return the sums of a function's negative and positive slopes in the eventless flags."""
    center, directions = margins.centers[-1], compute_event_sizes(margins)[0]
    value, rate = function(center), 1 / (get_counts(margins)[-1].max() + 1)
    sums = np.zeros((2, len(value)))
    for column in np.flatnonzero(directions):
        moved = center.copy()
        moved[column] += rate * directions[column]
        slopes = (function(moved) - value) / rate
        sums += np.minimum(slopes, 0), np.maximum(slopes, 0)
    return sums
