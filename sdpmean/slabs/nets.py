"""Direction nets: a user's own, a uniform one, and the exact one of the tournament in the plane."""

import numpy as np

from sdpmean._data.conversion import find_label_order, read_points
from sdpmean._data.row_source import CHUNK_CELLS
from sdpmean._typing import Array, Columns, Seed, TableLike
from sdpmean._utils.linalg import compute_row_norms, make_slices, normalize_rows
from sdpmean._utils.validation import check_count, make_generator

MAX_NET_CELLS = 2**25  # 256 MB


def net(d: int, count: int, *, rng: Seed = 0) -> Array:
    """Draw directions uniformly from the unit sphere.

    Parameters
    ----------
    d : int
        The dimension.
    count : int
        The number of directions. A slab serves a direction and its opposite alike.
    rng : int or numpy.random.Generator
        The source of the directions.

    Returns
    -------
    ndarray of shape (count, d)
        Unit vectors.
    """
    require_small_net(check_count("count", count), check_count("d", d))
    return normalize_rows(make_generator(rng).normal(size=(count, d)))


def read_net(directions: TableLike, d: int | None = None, columns: Columns = None) -> Array:
    """Return a copy of a user's directions, with X's d `columns` in X's order, if given."""
    array = np.array(read_points(directions, "directions"))
    if d not in (None, array.shape[1]):
        raise ValueError(f"directions must have {d} columns, like X: got shape {array.shape}")
    require_small_net(*array.shape)
    if not array.any(axis=1).all():
        raise ValueError(f"directions has a zero row at index {np.argmin(array.any(axis=1))}")
    return array[:, find_label_order(getattr(directions, "columns", None), columns, "directions")]


def require_small_net(count: int, d: int) -> None:
    """Refuse a net above MAX_NET_CELLS."""
    if count * max(d, 32) > MAX_NET_CELLS:
        raise ValueError(
            f"a net of {count} directions in {d} dimensions exceeds the limit of "
            f"{MAX_NET_CELLS:,} cells: give fewer directions, or use sdpmean.estimate"
        )


def find_median_breakpoints(points: Array) -> Array:
    """Return the directions in the plane at which the points' median projection changes index.

    Between two of them the median is one point's projection, so the tournament's objective peaks
    at one of these directions or at one that points from the location to a block.
    """
    k = len(points)
    first, second = np.triu_indices(k, 1)
    normals = normalize_rows((points[first] - points[second]) @ np.array([[0.0, 1.0], [-1.0, 0.0]]))
    sizes = compute_row_norms(points)
    # The nearer point of a pair has the more accurate projection.
    nearer = np.where(sizes[first] < sizes[second], first, second)
    breakpoints = [np.eye(2)]
    for tile in make_slices(len(normals), CHUNK_CELLS // k):
        values = normals[tile] @ points.T
        tie = values[np.arange(len(values)), nearer[tile], None]
        slack = 1e-12 * (sizes + sizes[nearer[tile], None])
        outside = np.maximum((values < tie - slack).sum(axis=1), (values > tie + slack).sum(axis=1))
        breakpoints.append(normals[tile][(outside <= k // 2) & normals[tile].any(axis=1)])
    return np.unique(np.vstack(breakpoints), axis=0)
