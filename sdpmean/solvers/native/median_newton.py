"""Newton's method for geometric medians that are ill-conditioned, or at or near a data point.

Every iteration takes direct differences from the current location and works with unit vectors,
so offsets and extreme scales cost no accuracy.
"""

import numpy as np

from sdpmean._data.linear_operator import center_points, select_problems, select_rows
from sdpmean._typing import Array, Matrix
from sdpmean._utils.linalg import EPS, compute_row_norms, divide_or_zero, normalize_rows
from sdpmean.certificates.median import MedianSubgradient

# Iterations to keep going once the residual is small, while Newton's step is still long.
_MAX_EXTRA_ITERATIONS = 4
# Conjugate gradients stop at this squared relative residual, or after this many steps.
_CG_TOLERANCE, _MAX_CG_STEPS = 1e-10, 40
# The line search accepts a slope within these shares of the first; only a full step may overshoot.
_MAX_REMAINING_SLOPE, _MAX_OVERSHOOT_SLOPE = 0.2, 0.1
# It brackets by this factor, for enough trials to cover 60 orders of magnitude and then bisect.
_BRACKET_FACTOR, _MAX_TRIALS, _MIN_BRACKET_WIDTH = 8, 80, 1e-6


def find_median_on_line(points: Matrix, weights: Array, origin: Array) -> Array:
    """Return the weighted median along the points' line; the midpoint, if it is an interval."""
    offsets = center_points(points, origin)
    farthest = select_rows(points, np.argmax(offsets.norms * (weights > 0), axis=1))
    axis = normalize_rows(farthest - origin)
    order = np.argsort(offsets.matvec(axis), axis=1)
    below = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
    slack = weights.shape[1] * EPS
    low, high = (
        select_rows(points, order[np.arange(len(order)), np.argmax(below >= half, axis=1)])
        for half in (0.5 - slack, 0.5 + slack)
    )
    return low + (high - low) / 2


def refine_medians(
    points: Matrix, weights: Array, location: Array, tol: float, max_iter: int
) -> tuple[Array, MedianSubgradient, int]:
    """Return better locations, their subgradients, and the number of iterations."""
    location = location.copy()
    active = np.arange(len(location))
    tested = np.full(len(location), -1)
    small_count = np.zeros(len(location), int)
    iteration = 0
    while active.size and iteration < max_iter:
        iteration += 1
        x, active_weights = location[active], weights[active]
        active_points = select_problems(points, active)
        subgradient = MedianSubgradient.compute(x, active_points, active_weights)
        nearest = np.argmin(np.where(active_weights > 0, subgradient.offsets.norms, np.inf), axis=1)
        if np.any(nearest != tested[active]):
            tested[active] = nearest
            vertex = select_rows(active_points, nearest)
            if (jump := _is_better(vertex, x, subgradient, active_weights)).any():
                x = np.where(jump[:, None], vertex, x)
                subgradient = MedianSubgradient.compute(x, active_points, active_weights)

        direction, newton_length = _compute_newton_step(subgradient)
        residual, harmonic_distance = subgradient.residual, 1 / subgradient.irls_weights.sum(axis=1)
        small = residual <= tol + subgradient.allowance
        small_count[active] += small
        # A small residual says little about the position where the objective is flat.
        close = newton_length <= tol * harmonic_distance + subgradient.rounding
        close &= subgradient.coincident_weight == 0
        done = small & (close | (small_count[active] > _MAX_EXTRA_ITERATIONS))
        done |= residual <= subgradient.allowance
        if not done.all():
            step = _search_line(subgradient, active_weights, direction, newton_length, ~done)
            moved = x + step[:, None] * direction
            done |= (moved == x).all(axis=1)
            x = np.where(done[:, None], x, moved)
        location[active] = x
        active = active[~done]
    if active.size or iteration == 0 or len(x) < len(location):
        subgradient = MedianSubgradient.compute(location, points, weights)
    return location, subgradient, iteration


def _is_better(vertex: Array, x: Array, subgradient: MedianSubgradient, weights: Array) -> Array:
    """Return whether a data point is at least as good as x.

    Newton's method converges slowly toward the kink at such a point, so x jumps to it.
    """
    separation = compute_row_norms(vertex - x)[:, None]
    along, across = _decompose_offsets(subgradient, normalize_rows(vertex - x))
    # Differences of distances, in a form that does not cancel for far points.
    distance_sums = np.hypot(along - separation, across) + subgradient.offsets.norms
    change = np.vecdot(weights, divide_or_zero(separation - 2 * along, distance_sums))
    is_lower = (change < 0) & (subgradient.residual > subgradient.allowance)
    return is_lower | (separation[:, 0] <= subgradient.rounding)


def _decompose_offsets(subgradient: MedianSubgradient, direction: Array) -> tuple[Array, Array]:
    """Split each point's offset into its parts along and across a unit vector."""
    along = subgradient.offsets.matvec(direction)
    cosine = divide_or_zero(along, subgradient.offsets.norms)
    return along, subgradient.offsets.norms * np.sqrt(np.maximum(1 - cosine**2, 0))


def _compute_newton_step(subgradient: MedianSubgradient) -> tuple[Array, Array]:
    """Return Newton's step as a unit vector and a length, by conjugate gradients.

    On a data point the direction is the negative gradient, which is a descent direction.
    """
    offsets, total = subgradient.offsets, subgradient.irls_weights.sum(axis=1)
    shares = divide_or_zero(subgradient.irls_weights, total[:, None])
    inverse, downhill = divide_or_zero(1.0, offsets.norms), normalize_rows(subgradient.descent)
    cg_residual = downhill * (subgradient.coincident_weight == 0)[:, None]
    search, solution = cg_residual, np.zeros_like(cg_residual)
    size = np.vecdot(cg_residual, cg_residual)
    for _ in range(min(cg_residual.shape[1] + 2, _MAX_CG_STEPS)):
        if not (running := size > _CG_TOLERANCE).any():
            break
        product = search - offsets.rmatvec(shares * (offsets.matvec(search) * inverse) * inverse)
        curvature = np.maximum(np.vecdot(search, product), EPS * np.vecdot(search, search))
        cg_step = divide_or_zero(size * running, curvature)[:, None]
        solution = solution + cg_step * search
        cg_residual = cg_residual - cg_step * product
        size, previous = np.vecdot(cg_residual, cg_residual) * running, size
        search = cg_residual + divide_or_zero(size, previous)[:, None] * search
    descends = np.vecdot(solution, subgradient.descent) > 0
    solution = np.where(descends[:, None], solution, downhill)
    length = compute_row_norms(solution) * divide_or_zero(subgradient.residual, total)
    return normalize_rows(solution), length


def _search_line(
    subgradient: MedianSubgradient,
    weights: Array,
    direction: Array,
    initial_step: Array,
    running: Array,
) -> Array:
    """Return a step near the minimum along each direction, by bracketing the slope."""
    along, across = _decompose_offsets(subgradient, direction)
    initial = np.vecdot(subgradient.descent, direction) - subgradient.coincident_weight
    low, high = np.zeros_like(initial_step), np.full_like(initial_step, np.inf)
    step = np.maximum(initial_step, 4 * subgradient.rounding * (subgradient.coincident_weight > 0))
    running = running.copy()
    for attempt in range(_MAX_TRIALS):
        displacements = step[:, None] - along
        slope = np.vecdot(weights, divide_or_zero(displacements, np.hypot(displacements, across)))
        # Past the minimum the objective may have risen, so only Newton's own step may overshoot.
        max_slope = 4 * EPS + (_MAX_OVERSHOOT_SLOPE * initial if attempt == 0 else 0)
        accepted = (slope >= -_MAX_REMAINING_SLOPE * initial - 4 * EPS) & (slope <= max_slope)
        low = np.where(running & (accepted | (slope < 0)), step, low)
        high = np.where(slope > 0, step, high)
        running &= ~accepted & (low < high * (1 - _MIN_BRACKET_WIDTH))
        if not running.any():
            break
        shorter = np.where(low == 0, step / _BRACKET_FACTOR, (low + high) / 2)
        step = np.where(high == np.inf, _BRACKET_FACTOR * step, shorter)
    return low
