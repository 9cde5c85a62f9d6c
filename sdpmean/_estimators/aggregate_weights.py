"""The weights of `aggregate`: even, or the example counts, until a test finds evidence of attack.

Every test reads a Gram matrix, so none depends on the size of the model. They are heuristics,
tuned on training runs; the certificate is computed afterwards, from the weights alone.
"""

import numpy as np

from sdpmean._data.model_updates import ModelUpdates
from sdpmean._typing import Array
from sdpmean._utils.linalg import TINY, compute_clip_factors, divide_or_zero, find_kth_largest
from sdpmean.certificates.aggregate import center_gram, compute_spread

# Updates closer than this times the median nearest-neighbour distance are duplicates. Honest
# workers with the same labels are rarely so close.
DUPLICATE_DISTANCE_RATIO = 0.125
# With fewer entries, independent updates coincide by chance.
MIN_DUPLICATE_ENTRIES = 16
# Offsets are clipped at this many median distances, so that a few honest workers with hard data
# keep some influence at any distance. At 2, the clipping itself costs 10 points of accuracy.
CLIP_RATIO = 3.0
# Reweighting steps toward Huber's mean, which is the centre of that clipping.
HUBER_ITERATIONS = 3
# Squared distances that vary by under this share are those of noise in many dimensions. The f
# largest are then outliers this many deviations above the rest; Gaussian noise gives 2.3.
MAX_DISTANCE_VARIATION, MIN_DISTANCE_Z_SCORE = 0.025, 5.0
# Squared distances count as at least this share of their median, so that having close neighbours,
# as workers with the same labels do, lowers no score much.
MIN_SQUARE_RATIO = 0.9
# The outliers' weights fall from this share of `MIN_DISTANCE_Z_SCORE` on.
DISTANCE_ONSET = 0.6
# The deviation of fewer distances than this is too uncertain.
MIN_DISTANCE_COUNT = 12
# Multiples of the largest shift of the mean that f workers with the core's spread could cause.
# Honest label-sorted gradients reach 1. Layers in their own units have heavier tails.
SHIFT_TOLERANCES = (1.05, 1.5)
# The top eigenvalue may be this many times the core's. Honest label-sorted gradients reach 5.
MAX_VARIANCE_RATIO = 8.0
# Outliers at r times a tolerance keep r^-4 of their weight, so their influence falls with r.
REDESCENT_POWER = 4
# A filter step spares a worker with half the top score: it loses 1/8 of its weight.
SCORE_POWER = 3
# A step removes only part of each outlier's weight; this power of what is left removes the rest.
COMPLETION_POWER = 3
# Each step costs one eigendecomposition, and removes at least this share of the budget.
MIN_STEP_SHARE = 1 / 8
# From this share of faulty workers, the filter thins an honest cluster along with a faulty one of
# similar size, so a concentration step, as in the MCD estimator, completes the core.
CONCENTRATION_FAULTY_SHARE = 0.3
# Squared distances below this, in units of the radius, are float32 rounding.
ROUNDING_VARIANCE = 1e-6
# Workers oppose the rest if their projections on its mean lie this many deviations below it...
MIN_Z_SCORE = 3.0
# ...and would cancel this share of it with all norms clipped at the median. Without the clipping,
# two honest workers with hard data would qualify.
MIN_CANCELLED_SHARE = 0.9
# This many deviations suffice alone. Honest label-sorted gradients reach 10.
MIN_Z_SCORE_ALONE = 12.0
# Their weights are then lowered until they cancel this share, which keeps training at 80% speed.
ALLOWED_CANCELLED_SHARE = 0.2
# Workers dominate if the median projection on the mean is under this share of the average one, and
# theirs are this multiple of it. Honest label-sorted gradients reach a median of 0.54.
MIN_MEDIAN_PROJECTION, MIN_DOMINANT_PROJECTION = 0.5, 2.0
# Dominance and stalls leave this share of a weight, so that hard honest data is still learned.
MIN_FACTOR = 0.1
# A mean is short below this many median distances. A bias of that length does no harm in training.
SHORT_MEAN_RATIO = 0.12
# Training has stalled if the deviation of the projections is this multiple of their average.
MAX_PROJECTION_VARIATION = 4.0
# It is only slow if the ratio is under this without the f lowest. Honest workers reach 1.3.
MAX_DESCENT_VARIATION = 1.4
# A stall raises the weight to be removed to this multiple of f, since f would be split between
# the faulty workers and the honest ones that they cancel.
STALL_BUDGET_RATIO = 1.5
# Even weights on f + 1 workers leave 1 / (f + 1) outside any f. This share of that is required.
MIN_UNCONTESTED_WEIGHT = 0.25


def compute_base_weights(updates: ModelUpdates) -> Array:
    """Return the capped counts, with 0 for invalid and far updates."""
    is_used = updates.find_usable()
    faulty = count_remaining_faulty(updates, is_used)
    weights = is_used.astype(float)
    weights[is_used] = cap_counts(updates.counts[is_used], faulty)
    return weights


def count_remaining_faulty(updates: ModelUpdates, weights: Array) -> int:
    """Bound the faulty workers with weight. A far update may be honest, so it frees no budget."""
    return min(updates.faulty - len(updates.rejected), (int(np.count_nonzero(weights)) - 1) // 2)


def cap_counts(counts: Array, faulty: int) -> Array:
    """Cap the counts so that any f of the n workers hold at most 2f / (n + 2f) of the total."""
    positive_count = np.count_nonzero(counts)
    if positive_count <= 2 * faulty:
        return np.ones(len(counts))
    ordered = np.sort(counts)[::-1][:positive_count]
    ratio = 2 * faulty / positive_count
    if ordered[:faulty].sum() <= ratio * ordered[faulty:].sum():
        return counts / ordered[0]
    # With the k largest capped at c, top f = ratio * the rest is linear in c. The solution is the
    # first that is at least the next count.
    for k in range(1, positive_count):
        slope = min(k, faulty) - ratio * max(k - faulty, 0)
        cap = (ratio * ordered[max(k, faulty) :].sum() - ordered[k:faulty].sum()) / slope
        if cap >= ordered[k]:
            break
    return np.minimum(counts, cap) / cap


def share_among_duplicates(updates: ModelUpdates, weights: Array) -> Array:
    """Give each group of nearly equal updates the weight of one update."""
    faulty, used = count_remaining_faulty(updates, weights), np.flatnonzero(weights)
    if not faulty or sum(updates.floating_sizes.values()) < MIN_DUPLICATE_ENTRIES:
        return weights
    squares = _compute_squared_distances(updates.grams[-1][np.ix_(used, used)])
    typical = np.median(np.partition(squares, 1)[:, 1])
    threshold = max(DUPLICATE_DISTANCE_RATIO**2 * typical, ROUNDING_VARIANCE)
    group_sizes = np.ones(len(weights))
    group_sizes[used] = (squares <= threshold).sum(axis=1)
    # A group of over f + 1 holds two honest workers, so equality is no evidence in this round.
    return weights / group_sizes if group_sizes.max() <= faulty + 1 else weights


def filter_round(
    updates: ModelUpdates, base: Array, weights: Array, short_mean_factor: float = 0.0
) -> Array:
    """Lower `weights` on one round's evidence.

    If the mean is short, the tests of its direction leave `short_mean_factor` of each weight.
    """
    faulty, prior = count_remaining_faulty(updates, base), weights
    if not faulty:
        return weights
    for gram, tolerance in zip(updates.grams, SHIFT_TOLERANCES, strict=False):
        weights = np.minimum(weights, _filter_outliers(gram[:-1, :-1], prior, faulty, tolerance))
    # With fewer entries than workers, a mean is short, and its projections uneven, by chance.
    is_wide = sum(updates.floating_sizes.values()) > len(base)
    floor = MIN_FACTOR * prior
    for gram in updates.grams:
        products = gram[:-1, :-1] - gram[-1, :-1] - gram[:-1, -1:] + gram[-1, -1]
        filtered = weights
        # Outliers can dominate the unfiltered mean, and the filtered one can cancel to 0.
        weights = _limit_opposition(products, weights, base, faulty)
        # Rescaling the layers inflates small ones, in which a few honest workers dominate.
        is_comparable = is_wide and gram is updates.grams[0]
        if is_comparable:
            weights = _limit_dominance(products, weights, faulty, floor)
        weights = _limit_opposition(products, weights, weights, faulty)
        if is_comparable and _is_stalled(products, weights, faulty):
            spent = np.sum(1 - weights[base > 0] / base[base > 0])
            count = max(STALL_BUDGET_RATIO * faulty - spent, 1)
            weights = _remove_spread(gram[:-1, :-1], weights, count, floor)
        if _is_short(products, filtered):
            weights = np.maximum(weights, short_mean_factor * filtered)
    weights = _keep_signs(updates.minima, weights, faulty)
    return _widen_support(updates.grams[0], weights, base, updates)


def _filter_outliers(gram: Array, weights: Array, faulty: int, tolerance: float) -> Array:
    """Remove weight along the top eigenvectors, until the mean is close to that of a core.

    The core is what a spectral filter leaves after removing the weight of f workers. Removing a
    share e of any distribution moves its mean by at most sqrt(e / (1 - e)) spreads, so a larger
    shift is evidence of outliers. The first step of the filter within that shift is returned.
    """
    used = np.flatnonzero(weights)
    gram, total = gram[np.ix_(used, used)], weights.sum()
    share = min(np.sort(weights)[-faulty:].sum() / total, 0.5)
    distance_factors = _limit_distances(gram, faulty)
    gram, clip_factors = _clip_offsets(gram, weights[used])
    steps = _run_spectral_filter(gram, weights[used], share * total)
    if faulty >= CONCENTRATION_FAULTY_SHARE * len(used):
        steps.append(_concentrate(gram, weights[used], steps[-1][1]))
    core_variance, core = min(steps, key=lambda step: step[0])
    core_variance = max(core_variance, ROUNDING_VARIANCE)
    max_squared_shift = tolerance**2 * share / (1 - share) * core_variance
    previous, residual_share = weights[used], 0.0
    for variance, current in steps:
        difference = current / current.sum() - core / core.sum()
        squared_excess = max(
            difference @ gram @ difference / max_squared_shift,
            variance / (MAX_VARIANCE_RATIO * core_variance),
        )
        if squared_excess <= 1:
            break
        previous, residual_share = current, squared_excess ** (-REDESCENT_POWER / 2)
    factors = [(each / weights[used]) ** COMPLETION_POWER for each in (current, previous)]
    filtered = np.zeros(len(weights))
    filtered[used] = weights[used] * (factors[0] + residual_share * (factors[1] - factors[0]))
    filtered[used] *= clip_factors * distance_factors
    return filtered


def _clip_offsets(gram: Array, weights: Array) -> tuple[Array, Array]:
    """Return the inner products of clipped offsets from Huber's mean, and factors for weights."""
    factors = np.ones(len(weights))
    for _ in range(HUBER_ITERATIONS):
        centered = center_gram(gram, weights * factors / (weights @ factors))
        distances = np.sqrt(centered.diagonal().clip(ROUNDING_VARIANCE))
        factors = compute_clip_factors(distances, CLIP_RATIO * np.median(distances))
    return centered * np.outer(factors, factors), factors


def _limit_distances(gram: Array, faulty: int) -> Array:
    """Return factors for the f farthest updates, if all others are about equally far apart."""
    count = len(gram) - faulty
    if count < MIN_DISTANCE_COUNT:
        return np.ones(len(gram))
    squares = _compute_squared_distances(gram)
    squares = squares.clip(MIN_SQUARE_RATIO * np.median(squares))
    np.fill_diagonal(squares, 0)
    is_core = np.isin(np.arange(len(gram)), np.argsort(squares.sum(axis=1))[:count])
    # Unlike the distance from the core's mean, this does not favour the updates in the core.
    scores = squares @ is_core / (count - is_core)
    nearest, farthest = np.split(np.sort(scores), [count])
    center, deviation = nearest.mean(), max(nearest.std(), ROUNDING_VARIANCE)
    limit = MIN_DISTANCE_Z_SCORE * deviation
    if deviation > MAX_DISTANCE_VARIATION * center or farthest.mean() < center + limit:
        return np.ones(len(gram))
    return compute_clip_factors(scores - center, DISTANCE_ONSET * limit) ** REDESCENT_POWER


def _compute_squared_distances(gram: Array) -> Array:
    return gram.diagonal() + gram.diagonal()[:, None] - 2 * gram


def _run_spectral_filter(gram: Array, weights: Array, budget: float) -> list[tuple[float, Array]]:
    """Return the top eigenvalue and the weights at each step, until `budget` is removed."""
    steps, remaining = [], budget
    while True:
        shares = weights / weights.sum()
        products = center_gram(gram, shares) * np.sqrt(shares)
        eigenvalues, eigenvectors = np.linalg.eigh(np.sqrt(shares)[:, None] * products)
        steps.append((float(eigenvalues[-1]), weights))
        if remaining <= 0 or eigenvalues[-1] <= ROUNDING_VARIANCE:
            return steps
        # The score of y is y' S^4 y for the covariance S: all the large eigenvalues count.
        scores = (products @ eigenvectors) ** 2 @ (eigenvalues.clip(0) / eigenvalues[-1]) ** 3
        order = np.argsort(-scores)
        cutoff = scores[order[weights[order].cumsum().searchsorted(MIN_STEP_SHARE * budget)]]
        removed = weights * (scores / np.maximum(scores, max(cutoff, TINY))) ** SCORE_POWER
        weights = weights - removed * remaining / max(removed.sum(), remaining)
        weights = weights.clip(0)
        remaining = remaining - removed.sum() if removed.any() else 0


def _concentrate(gram: Array, weights: Array, core: Array) -> tuple[float, Array]:
    """Return the top eigenvalue and the weights of a core as heavy, nearest to this one's mean."""
    order = np.argsort(center_gram(gram, core / core.sum()).diagonal())
    nearer_weight = weights[order].cumsum() - weights[order]
    nearest = np.zeros(len(weights))
    nearest[order] = np.clip(core.sum() - nearer_weight, 0, weights[order])
    return compute_spread(gram, nearest / nearest.sum()) ** 2, nearest


def _project_on_mean(products: Array, weights: Array) -> Array:
    """Return projections on the weighted mean, with average 1; or zeros if it is only rounding."""
    shares = weights / weights.sum()
    projections = np.where(weights > 0, products @ shares, 0)
    squared_norm = shares @ projections
    return projections / squared_norm if squared_norm > ROUNDING_VARIANCE else 0 * weights


def _limit_opposition(products: Array, weights: Array, unfiltered: Array, faulty: int) -> Array:
    """Lower the weights of up to f workers that together cancel the others' mean.

    Near convergence the honest mean is far shorter than the spread, so workers who reverse it are
    no outliers in distance. They are in their projections on the mean, where honest ones agree.
    `products` are taken about the origin. The evidence is taken under `unfiltered` weights.
    """
    on_mean = _project_on_mean(products, unfiltered)
    on_mean *= np.sign(unfiltered @ np.sign(on_mean))
    lowest = np.argsort(on_mean)[:faulty]
    suspects = lowest[on_mean[lowest] < 0]
    rest = weights.copy()
    rest[suspects] = 0
    on_rest = products @ rest
    progress, cancelled = rest @ on_rest, -weights[suspects] @ on_rest[suspects]
    if not 0 < ALLOWED_CANCELLED_SHARE * progress < cancelled:
        return weights
    rest_mean = np.average(on_mean, weights=rest)
    deviation = np.sqrt(np.average((on_mean - rest_mean) ** 2, weights=rest))
    gap = rest_mean - np.average(on_mean[suspects], weights=unfiltered[suspects])
    norms = np.sqrt(products.diagonal().clip(0))
    clipped = on_rest * compute_clip_factors(norms, max(np.median(norms[weights > 0]), TINY))
    clipped_share = divide_or_zero(-unfiltered[suspects] @ clipped[suspects], rest @ clipped)
    min_z_score = MIN_Z_SCORE if clipped_share >= MIN_CANCELLED_SHARE else MIN_Z_SCORE_ALONE
    if gap < min_z_score * deviation:
        return weights
    return rest + (weights - rest) * ALLOWED_CANCELLED_SHARE * progress / cancelled


def _limit_dominance(products: Array, weights: Array, faulty: int, floor: Array) -> Array:
    """Lower the weights of up to f workers to `floor` if they alone gain from the mean."""
    projections = _project_on_mean(products, weights)
    median = np.quantile(projections, 0.5, weights=weights, method="inverted_cdf")
    threshold = max(find_kth_largest(projections, faulty), MIN_DOMINANT_PROJECTION)
    is_dominant = (projections > threshold) & (median < MIN_MEDIAN_PROJECTION)
    return np.where(is_dominant, np.minimum(weights, floor), weights)


def _is_stalled(products: Array, weights: Array, faulty: int) -> bool:
    """Return whether a step along the mean harms some workers about as much as it helps others."""
    projections = _project_on_mean(products, weights)
    variance = np.average((projections - 1) ** 2, weights=weights)
    highest = np.sort(projections[weights > 0])[faulty:]
    if not projections.any() or not highest.size:
        return True
    is_common_descent = highest.std() < MAX_DESCENT_VARIATION * highest.mean()
    return bool(variance > MAX_PROJECTION_VARIATION**2 and not is_common_descent)


def _is_short(products: Array, weights: Array) -> bool:
    shares = weights / weights.sum()
    typical_square = np.median(products.diagonal()[weights > 0])
    return bool(shares @ products @ shares < SHORT_MEAN_RATIO**2 * typical_square)


def _remove_spread(gram: Array, weights: Array, count: float, floor: Array) -> Array:
    """Filter out the weight of `count` workers with no further evidence, down to `floor`.

    This moves the model, so that the honest mean grows and those who cancel it become outliers.
    """
    used = np.flatnonzero(weights)
    budget = min(count * np.median(weights[used]), weights.sum() / 2)
    _, core = _run_spectral_filter(gram[np.ix_(used, used)], weights[used], budget)[-1]
    filtered = weights.copy()
    filtered[used] *= (core / weights[used]) ** COMPLETION_POWER
    return np.maximum(filtered, np.minimum(weights, floor))


def _widen_support(gram: Array, weights: Array, base: Array, updates: ModelUpdates) -> Array:
    """Mix in the n - f nearest updates if f workers hold nearly all weight, which proves nothing.

    The tests' removals add up, so this can happen where f is close to n / 2.
    """
    weights, faulty = weights / weights.sum(), updates.faulty
    if np.sort(weights)[:-faulty].sum() >= MIN_UNCONTESTED_WEIGHT / (faulty + 1):
        return weights
    used = np.flatnonzero(base)
    nearest = used[np.argsort(gram.diagonal()[used])[: updates.worker_count - faulty]]
    weights[nearest] += 1 / len(nearest)
    return weights / 2


def _keep_signs(minima: list[Array], weights: Array, faulty: int) -> Array:
    """Drop workers who could make a vector negative that is non-negative in all others.

    A variance of 0.001 can share a layer with one of 1000, where no distance reveals its sign.
    """
    for _ in range(faulty):
        for smallest in minima:
            smallest = np.where(weights > 0, smallest, 0)
            is_negative = smallest < 0
            is_minority = is_negative.sum() <= min(
                faulty, (int(np.count_nonzero(weights)) - 1) // 2
            )
            if is_minority and weights @ smallest < 0:
                weights = np.where(is_negative, 0, weights)
                break
        else:
            break
    return weights
