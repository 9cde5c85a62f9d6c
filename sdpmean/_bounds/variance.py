"""Radii from bounds on the covariance, whether these were fixed in advance or read off the data.

Three events share the failure probability. The theorem at the planned parameters takes nearly
all of it. The theorem on a fallback grid of larger beta serves data with more variance than was
planned for. Markov's inequality for the sum of squares serves variances near 0.
"""

import math

import numpy as np

from sdpmean._bounds.theorem import Design, Inequality, Sums, Values
from sdpmean._typing import Array

# The shares of delta. Together they cost the planned event 2% of delta, or 0.3% of the radius.
_FALLBACK_SHARE, _MARKOV_SHARE = 0.019, 0.001
# The grid spans variances up to 4^31 times the planned one, and the radius is flat within a step.
_FALLBACK_COUNT, _FALLBACK_RATIO = 32, 4.0
# The cells of g = sqrt(lam T), as log2 of its largest value over theirs. They are narrow at the
# top, where the worst case usually lies, and one octave wide from there on.
_NARROW_CELL_OCTAVES = np.arange(0, 2, 0.25)
# With this many more octaves, Markov's bound on the last cell is well below the others' radii.
_EXTRA_OCTAVES = 5


class VarianceBound:
    """The three events, planned for a distribution with top eigenvalue 1 and this trace."""

    def __init__(self, design: Design, delta: float, trace: float) -> None:
        self.design, self.delta, self.trace = design, delta, trace
        main_delta = delta * (1 - _FALLBACK_SHARE - _MARKOV_SHARE)
        self.main = Inequality.plan(design, main_delta, 1, trace)
        self.fallback = Inequality.plan(design, delta * _FALLBACK_SHARE / _FALLBACK_COUNT, 1, trace)

    def is_refuted(self, sums: Sums) -> bool:
        """Return whether Tr S of clean units breaks Markov's inequality at the planned trace."""
        limit = math.sqrt(self.design.variance * self.trace / (self.delta * _MARKOV_SHARE))
        return not self.design.corrupted and sums.root_trace > limit

    def compute_radius(self, sums: Sums) -> float:
        """Return the radius if the planned bounds hold."""
        grid = self.fallback.rescale(_FALLBACK_RATIO ** np.arange(_FALLBACK_COUNT)[:, None, None])
        return min(
            float(self.main.compute_radius(sums, 1, self.trace).min()),
            float(grid.compute_radius(sums, 1, self.trace).min()),
            float(self.compute_markov_radius(sums, self.trace)),
        )

    def compute_worst_case_radius(self, sums: Sums, top: float, trace: float, d: int) -> float:
        """Return a radius for any distribution within these bounds, which may depend on the data.

        The parameters are planned for the true g = sqrt(top eigenvalue * trace), which is not
        random. It is not known either, so the radius is the worst over all its values, in cells.
        """
        top, trace = min(top, trace), min(trace, d * top)
        octaves = math.log2(len(self.design.masses) * math.sqrt(d) / (self.delta * _MARKOV_SHARE))
        steps = np.concatenate([_NARROW_CELL_OCTAVES, np.arange(2, octaves + _EXTRA_OCTAVES)])
        edges = math.sqrt(top * trace) * 2.0 ** -steps[:, None, None]
        high, low = edges[:-1], edges[1:]

        # Within a cell, the worst distribution is at an end of the arc on which g is largest.
        max_top, max_trace = np.minimum(top, high), np.minimum(trace, high * math.sqrt(d))
        tops = np.hstack([max_top, np.minimum(top, high**2 / max_trace)] * 2)
        traces = np.hstack([np.minimum(trace, high**2 / max_top), max_trace] * 2)
        # The inequality is concave in 1 / sqrt(beta), so it holds between two ends where it holds.
        scales = np.hstack([high, high, low, low]) / math.sqrt(self.trace)

        radii = self.main.rescale(scales).compute_radius(sums, tops, traces)
        with np.errstate(over="ignore"):
            ratios = sums.root_top * sums.root_trace / self.design.variance / high
        index = np.round(np.log(np.maximum(ratios, 1)) / math.log(_FALLBACK_RATIO))
        factors = _FALLBACK_RATIO ** np.minimum(index, _FALLBACK_COUNT - 1)
        fallback = self.fallback.rescale(scales * factors)
        radii = np.minimum(radii, fallback.compute_radius(sums, tops, traces))
        radii = np.minimum(radii, self.compute_markov_radius(sums, max_trace.ravel()))
        below_cells = self.compute_markov_radius(sums, float(low.min()) * math.sqrt(d))
        return float(max(radii.max(), below_cells))

    def compute_markov_radius(self, sums: Sums, trace: Values) -> Array:
        """Return the radius from Markov's inequality, for a covariance with this trace."""
        sum_of_squares = self.design.variance * trace / (self.delta * _MARKOV_SHARE)
        return compute_cauchy_schwarz_radius(self.design, sums, sum_of_squares)


def compute_cauchy_schwarz_radius(
    design: Design, sums: Sums, sum_of_squares: Values = 0.0
) -> Array:
    """Return the radius that follows from a bound on the clean units' sum of s^2 |x - mu|^2.

    Their sum of w s (x - mu) is bounded by that. Their sum of w s (x - m) is minus that of the
    o replaced units, which lmax(S) bounds. The two differ by `clean_mass` times m - mu.
    """
    clean_part = np.sqrt(len(design.masses) * np.asarray(sum_of_squares))
    total = clean_part + math.sqrt(design.corrupted) * sums.root_top
    return total / sums.clean_mass if sums.clean_mass > 0 else np.full_like(total, np.inf)
