"""Limits for each column's mean from a bound on its variance or kurtosis; see docs/proof.md.

The theorem is applied with t = +theta and t = -theta, so no posterior is needed. Every step is a
quadratic equation, solved for all columns at once. An event is an `Inequality` whose beta stands
for 1 / tau^2, and theta is tau / sigma.
"""

import math
from itertools import product

import numpy as np

from sdpmean._bounds.kurtosis import VARIANCE_SHARE, plan_lower_tail
from sdpmean._bounds.theorem import (
    INFLUENCE_PARAMETERS,
    Design,
    Inequality,
    Sums,
    Values,
    solve_quadratic,
)
from sdpmean._typing import Array
from sdpmean._utils.linalg import divide_or_zero
from sdpmean.certificates.columns import ColumnCertificate, average_sums, move_sums

# This share of delta goes to the grid theta = 2^j, and costs the main event 0.3% of the width.
_GRID_SHARE = 0.02
# So many powers of 2 span every theta that a float64 scale times a float64 ratio can give.
_GRID_SIZE = 4096
# The main event serves standard deviations from sigma_1 to the bound, and the grid those below.
# These are the choices of sigma_1 over the bound, and that at which the two meet on clean data.
_SPLITS = np.array([1 / 2, 1 / 3, 1 / 4, 1 / 5, 1 / 6, 1 / 9])
_TYPICAL_SPLIT = 1 / 5
# Factors on the closed-form tau, which ignores the quadratic term and so is too large for small k.
_TAU_FACTORS = np.array([1.0, 0.8, 0.6, 0.4])[:, None]


def compute_moments(columns: ColumnCertificate, sums: Array, dropped_count: Values = 0) -> Sums:
    """Return the centred moments for sums of shape (6, ...), with the slack of `verify`.

    The offset is a lower bound on m, and the upper bounds also hold with it in place of m.
    """
    count, mass, square_mass = sums[:3]
    mean, square_mean, root_mean_square = average_sums(sums)
    # By Cauchy and Schwarz, this bounds the three averages, and those of their bins' slack.
    size = root_mean_square * np.sqrt(count * square_mass) / mass
    slack = columns.compute_slack(size)
    variance = root_mean_square**2 - 2 * mean * square_mean + mean**2
    # Expanding it in errors of `slack`, and of twice that in m, gives at most this excess.
    root = np.sqrt(square_mass * (variance + 12 * slack * (size + slack)))
    residual = square_mass * (np.abs(square_mean - mean) + 3 * slack)
    return Sums(dropped_count, mass, square_mass, root, root, residual, mean - slack)


def prove_variance_limits(
    columns: ColumnCertificate, design: Design, delta: float, deviations: Array
) -> tuple[Array, Array]:
    """Return each column's limits, given bounds on the standard deviations in the data's units."""
    with np.errstate(all="ignore"):
        return _prove_limits(columns, _plan_events(design, delta), deviations / columns.scales)


def prove_kurtosis_limits(
    columns: ColumnCertificate, design: Design, delta: float, kurtosis: Array
) -> tuple[Array, Array]:
    """Return each column's limits, which are infinite where the kurtosis allows no bound."""
    with np.errstate(all="ignore"):
        events = _plan_events(design, delta * (1 - VARIANCE_SHARE))
        deviations = _bound_deviations(columns, events[0], delta * VARIANCE_SHARE, kurtosis)
        return _prove_limits(columns, events, deviations)


def _prove_limits(
    columns: ColumnCertificate, events: tuple[Inequality, Inequality], deviations: Array
) -> tuple[Array, Array]:
    low = _prove_lower_limits(columns, *events, deviations)
    return low, -_prove_lower_limits(columns.negate(), *events, deviations)


def _plan_events(design: Design, delta: float) -> tuple[Inequality, Inequality]:
    """Return the main event and that of the grid, which fail on each side with delta / 2."""
    main = _plan_event(design, delta / 2 * (1 - _GRID_SHARE), 1.0)
    return main, _plan_event(design, delta / 2 * _GRID_SHARE / _GRID_SIZE, _TYPICAL_SPLIT)


def _plan_event(design: Design, delta: float, sigma: float) -> Inequality:
    """Return the best parameters for a true deviation of sigma, on data whose own is 1."""
    a, c = np.transpose(INFLUENCE_PARAMETERS)
    cost = Inequality(design, -math.log(delta), a, c, math.nan).cost
    variance_term = design.variance * (a * sigma**2 + c)
    tau = np.sqrt(cost / variance_term) * _TAU_FACTORS
    linear, quadratic = tau * len(design.masses), c * tau**2 * design.square_mass
    radii = solve_quadratic(linear, quadratic, cost + tau**2 * variance_term)[0]
    factor, best = np.unravel_index(np.argmin(np.nan_to_num(radii, nan=np.inf)), radii.shape)
    return Inequality(design, -math.log(delta), a[best], c[best], tau[factor, best] ** -2)


def _compute_terms(event: Inequality, sums: Sums, sigma: Values) -> tuple[Values, Values]:
    """Return the right side's coefficient of theta^2, and its constant."""
    variance_term = event.a * event.design.variance * sigma**2 + event.c * sums.root_top**2
    return variance_term, event.cost + event.f * sums.dropped_count


def _solve_radius(event: Inequality, sums: Sums, *cases: tuple[Values, Values]) -> Array:
    """Return the least distance that the inequality excludes at every (theta, sigma) given."""
    roots = []
    for theta, sigma in cases:
        variance_term, cost = _compute_terms(event, sums, sigma)
        linear = theta * sums.mass - 2 * event.c * theta**2 * sums.residual_norm
        quadratic = event.c * theta**2 * sums.square_mass
        roots.append(solve_quadratic(linear, quadratic, theta**2 * variance_term + cost))
    smaller, larger = np.max(roots, axis=0)[0], np.min(roots, axis=0)[1]
    return np.where((smaller > 0) & (smaller < larger), smaller, np.inf)


def _bound_deviations(
    columns: ColumnCertificate, main: Inequality, delta: float, kurtosis: Array
) -> Array:
    """Return an upper bound on each column's standard deviation, in units of its scale."""
    design, (values, index) = main.design, np.unique(kurtosis, return_inverse=True)
    tails = [plan_lower_tail(design, delta, design.bound_fourth_moment(value)) for value in values]
    variance_floor, drop_cost = np.array(tails)[index].T
    bounds = []
    for levels in product(range(columns.level_count), repeat=2):
        below, between, above = columns.split_sums(*levels)
        sums = compute_moments(columns, between, below[0] + above[0])
        divisor = variance_floor - drop_cost * sums.dropped_count
        # Where sigma^2 >= S / divisor, the main event bounds |m - mu| by `error` times sigma.
        residual = divide_or_zero(sums.residual_norm * np.sqrt(divisor), sums.root_top)
        relative = sums._replace(root_top=np.sqrt(divisor), residual_norm=residual)
        error = _solve_radius(main, relative, (main.beta**-0.5, 1.0))
        # The lower tail then reads leading sigma^2 <= 2 linear sigma + S.
        leading, linear = divisor - sums.square_mass * error**2, sums.residual_norm * error
        root = (linear + np.sqrt(linear**2 + leading * sums.root_top**2)) / leading
        bounds.append(np.where((leading > 0) & (root >= 0), root, np.inf))
    return np.min(bounds, axis=0)


def _prove_lower_limits(
    columns: ColumnCertificate, main: Inequality, grid: Inequality, deviations: Array
) -> Array:
    """Return the best limit over the ways to drop a lower tail and to clip an upper tail."""
    totals, dropped_counts = [], []
    for lower_level, upper_level in product(range(columns.level_count), repeat=2):
        below, between, above = columns.split_sums(lower_level, upper_level)
        totals.append(between + move_sums(above, columns.standardize(columns.upper[upper_level])))
        dropped_counts.append(below[0])
    sums = compute_moments(columns, np.stack(totals, axis=1), np.array(dropped_counts))

    def solve_on_grid(sigma: Array) -> Array:
        variance_term, cost = _compute_terms(grid, sums, sigma)
        theta = np.sqrt(cost / variance_term)
        # Some power of 2 lies between these two values of theta.
        ends = (theta / math.sqrt(2), sigma), (theta * math.sqrt(2), sigma)
        return _solve_radius(grid, sums, *ends)

    splits, tau = deviations * _SPLITS[:, None, None], main.beta**-0.5
    largest = deviations + np.zeros_like(splits)
    radii = _solve_radius(main, sums, (tau / splits, splits), (tau / largest, largest))
    radii = np.maximum(radii, solve_on_grid(splits))
    radii = np.minimum(radii.min(axis=0), solve_on_grid(deviations))
    # Without any variance, one clean unit among those that are left is the mean.
    has_clean_unit = len(main.design.masses) - sums.dropped_count > main.design.corrupted
    radii[(sums.root_top == 0) & (deviations == 0) & has_clean_unit] = 0
    limits = np.fmax.reduce(sums.offset - radii, initial=-np.inf)
    return columns.origin + columns.scales * limits
