"""What outlier detection says of a row, and the rules from which that follows."""

from dataclasses import dataclass

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_row_norms

# A row's status. The estimate drops the last two; intervals hold with and without the middle two.
INLIER, AMBIGUOUS_KEPT, AMBIGUOUS_DROPPED, OUTLIER = range(4)


@dataclass(frozen=True)
class RejectionRule:
    """Give a status to the rows whose score exceeds a threshold.

    The score is ``points[:, columns] @ transform - center`` for a vector as the transform, and the
    norm of that for a matrix or for None, which stands for the identity. The points are the
    standardized rows or, with `uses_ranks`, their normal scores.
    """

    columns: Array
    transform: Array | None
    center: Array | float
    threshold: float = np.inf
    status: int = OUTLIER
    uses_ranks: bool = False

    def compute_scores(self, points: Array) -> Array:
        """Return each row's score."""
        points = select_columns(points, self.columns)
        images = (points if self.transform is None else points @ self.transform) - self.center
        return images if images.ndim == 1 else compute_row_norms(images)

    def rejects(self, points: Array) -> Array:
        """Return which rows exceed the threshold."""
        return self.compute_scores(points) > self.threshold


def select_columns(points: Array, columns: Array) -> Array:
    """Return some columns, without a copy if they are as many as there are."""
    return points[:, columns] if len(columns) < points.shape[1] else points


def count_affordable_rows(costs: Array, budget: float) -> int:
    """Return the most rows that a budget could pay for, which are the cheapest."""
    return int(np.searchsorted(np.sort(costs).cumsum(), budget, side="right"))


def list_readings(status: Array) -> list[Array]:
    """Return masks of the genuine rows: without the ambiguous ones and, if any exist, with them."""
    strict, lenient = status == INLIER, status < OUTLIER
    return [strict] if np.array_equal(strict, lenient) else [strict, lenient]
