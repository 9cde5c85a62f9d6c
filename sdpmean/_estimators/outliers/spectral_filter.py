"""The spectral filter, which drops the rows that lead the top eigenvectors.

A set of kept rows is judged by ``top eigenvalue * (2 o + dropped + L) / kept^2``, which is about
the squared radius that the proof would give it, with o corrupted rows and L = ln(1/delta).
"""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from sdpmean._estimators.outliers.projections import LEADING_AXES
from sdpmean._estimators.outliers.status import (
    AMBIGUOUS_DROPPED,
    RejectionRule,
    count_affordable_rows,
)
from sdpmean._typing import Array
from sdpmean._utils.linalg import RowSpace, compute_column_medians, compute_row_norms

# The filter stops at the first rows within this factor of its best objective. Trimming a Gaussian
# sample gains less than this, so clean rows stay.
_OBJECTIVE_SLACK = 1.1
# Axes count by this power of their variance, so that many nearly equal ones cost no more steps.
_AXIS_WEIGHT_POWER = 4
# The first step drops this part of what the budget allows.
_FIRST_STEP_DIVISOR = 16


def run_spectral_filter(
    scores: Array, columns: Array, costs: Array, budget: float, fixed_cost: float
) -> list[RejectionRule]:
    """Drop more and more rows within a budget, and return the rules up to the best step.

    `scores` holds the normal scores of these columns, and `fixed_cost` is the part of the
    objective's second factor that the filter does not control.
    """
    space = RowSpace.from_rows(scores)
    points = space.coordinates
    total, gram = points.sum(axis=0), points.T @ points

    def evaluate(is_kept: Array) -> tuple[float, Array]:
        # Normal scores are bounded, so subtracting the dropped rows' moments loses no accuracy.
        dropped = points[~is_kept]
        count = len(points) - len(dropped)
        mean = (total - dropped.sum(axis=0)) / count
        covariance = (gram - dropped.T @ dropped) / count - np.outer(mean, mean)
        variances, axes = np.linalg.eigh(covariance)
        variances = np.maximum(variances[-LEADING_AXES:], 1e-300)
        factor = axes[:, -LEADING_AXES:] * (variances / variances[-1]) ** (_AXIS_WEIGHT_POWER / 2)
        return variances[-1] * (fixed_cost + len(dropped)) / count**2, factor

    is_kept, max_dropped = np.ones(len(points), bool), count_affordable_rows(costs, budget)
    objective, factor = evaluate(is_kept)
    best_case = _find_best_case(points @ factor / np.linalg.norm(factor), max_dropped, fixed_cost)
    if objective <= _OBJECTIVE_SLACK * best_case:
        return []
    objectives, steps = [objective], []
    while True:
        images = points @ factor
        center = compute_column_medians(images[is_kept])
        rule = RejectionRule(columns, factor, center, status=AMBIGUOUS_DROPPED)
        distances = compute_row_norms(images - center)
        thresholds = _list_thresholds(distances, is_kept, costs, budget)
        if not len(thresholds):
            break
        # Each step drops as many rows again as those before it.
        step_size = max(np.count_nonzero(~is_kept), 1 + max_dropped // _FIRST_STEP_DIVISOR)
        thresholds = thresholds[:step_size]
        steps.append((rule, is_kept, distances, thresholds))
        is_kept = is_kept & (distances <= thresholds[-1])
        objective, factor = evaluate(is_kept)
        objectives.append(objective)
    enough = _OBJECTIVE_SLACK * min(objectives)
    steps = steps[: int(np.argmax(np.array(objectives) <= enough))]
    if not steps:
        return []

    # The last step may have gone further than it had to.
    rule, is_kept, distances, thresholds = steps.pop()
    index = bisect_left(
        thresholds[:-1], True, key=lambda t: evaluate(is_kept & (distances <= t))[0] <= enough
    )
    cuts = [*((step[0], step[3][-1]) for step in steps), (rule, thresholds[index])]
    return [
        replace(rule, transform=space.lift(np.asarray(rule.transform).T).T, threshold=threshold)
        for rule, threshold in cuts
    ]


def _find_best_case(images: Array, max_dropped: int, fixed_cost: float) -> float:
    """Return the least objective if the images' total variance were all that had to shrink.

    That variance is a weighted mean over the leading axes, and so at most the top eigenvalue.
    """
    offsets = images - compute_column_medians(images)
    squares = np.einsum("ij,ij->i", offsets, offsets)
    order, counts = np.argsort(squares), np.arange(1, len(offsets) + 1)
    means = offsets[order].cumsum(axis=0) / counts[:, None]
    variances = squares[order].cumsum() / counts - np.einsum("ij,ij->i", means, means)
    objectives = variances * (fixed_cost + len(offsets) - counts) / counts**2
    return float(objectives[-1 - max_dropped :].min())


def _list_thresholds(distances: Array, is_kept: Array, costs: Array, budget: float) -> Array:
    """Return the descending thresholds that stay within the budget, and split no tie."""
    rows = np.flatnonzero(is_kept)
    rows = rows[np.argsort(-distances[rows])]
    ordered, spent = distances[rows], costs[~is_kept].sum() + costs[rows].cumsum()
    is_allowed = (ordered[:-1] > ordered[1:] * (1 + 1e-9)) & (spent[:-1] <= budget)
    is_allowed[len(distances) // 2 - np.count_nonzero(~is_kept) :] = False
    return ((ordered[:-1] + ordered[1:]) / 2)[is_allowed]
