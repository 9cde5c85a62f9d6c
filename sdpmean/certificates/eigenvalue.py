"""Both bounds on the programs that minimise a top eigenvalue, from repaired witnesses."""

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_second_moment, make_cache_slices
from sdpmean.problems import SpectralProblem, WeightsProblem


def repair_weights(problem: SpectralProblem, weights: Array) -> Array:
    """Return feasible weights that are close to nearly feasible ones."""
    weights = np.clip(weights, 0, problem.cap)
    missing = 1 - weights.sum()
    if missing <= 0:
        return weights / weights.sum()
    headroom = problem.cap - weights
    return weights + missing * headroom / max(headroom.sum(), missing)


def compute_top_eigenvalue(points: Array, weights: Array) -> float:
    """Return the top eigenvalue of sum w_i y_i y_i'."""
    return float(np.linalg.eigvalsh(compute_second_moment(points, weights))[-1])


def compute_quadratic_forms(points: Array, factor: Array) -> Array:
    """Return y'My for each point, where the density matrix M is FF' scaled to trace 1."""
    forms, factor = np.empty(len(points)), factor / np.linalg.norm(factor)
    for rows in make_cache_slices(points):
        images = points[rows] @ factor
        np.einsum("ij,ij->i", images, images, out=forms[rows])
    return forms


def compute_dual_bound(problem: SpectralProblem | WeightsProblem, forms: Array) -> float:
    """Return the least objective if sum w_i y_i'My_i, which is no larger, were the eigenvalue."""
    if isinstance(problem, WeightsProblem):
        return float(np.minimum(problem.prices, forms).sum())
    return float(_minimize_weighted_mean(forms, problem.cap))


def _minimize_weighted_mean(values: Array, cap: float) -> Array:
    """Return the least weighted mean along the last axis, for weights of at most `cap`."""
    whole = min(int(1 / cap), values.shape[-1] - 1)
    ordered = np.partition(values, whole)
    return cap * ordered[..., :whole].sum(axis=-1) + (1 - cap * whole) * ordered[..., whole]


def compute_pair_objective(points: Array, pairs: Array, kept_count: float) -> float:
    """Return the pair SDP's objective at symmetric pair weights."""
    laplacian = np.diag(pairs.sum(axis=1)) - pairs
    return float(np.linalg.eigvalsh(points.T @ laplacian @ points)[-1]) / kept_count**2


def compute_pair_violation(pairs: Array, kept_count: float) -> float:
    """Return the most by which symmetric, non-negative pair weights break a constraint."""
    w = pairs.sum(axis=1) / kept_count
    return max((pairs - w[:, None]).max(), w.max() - 1, abs(w.sum() / kept_count - 1))


def compute_pair_transfers(
    points: Array, density: Array, dominated: Array, rows: Array, kept_count: float
) -> Array:
    """Return the multipliers of symmetry, from those of P_ij <= w_i and of the rows' sums."""
    # The model writes each row's sum as its weight, which shifts that row's multiplier.
    by_row = dominated + (rows - np.vecdot(points @ density, points) / kept_count**2)[:, None]
    return (by_row.T - by_row) / 2


def compute_pair_dual_bound(images: Array, transfers: Array, kept_count: float) -> float:
    """Bound the pair SDP from below, given the points times a factor of a density matrix.

    Under that matrix the objective is the weighted mean of half the squared distances. Adding an
    antisymmetric matrix changes nothing for symmetric weights. Without the symmetry, each row
    takes its cheapest pairs, and the cheapest rows are taken.
    """
    gram = images @ images.T
    costs = (gram.diagonal() + gram.diagonal()[:, None]) / 2 - gram
    costs += kept_count**2 * (transfers - transfers.T) / 2
    return float(
        _minimize_weighted_mean(_minimize_weighted_mean(costs, 1 / kept_count), 1 / kept_count)
    )
