"""From the `directions` and `norm` options to a first net, its coordinates and its refinement."""

from itertools import product
from numbers import Integral, Real

import numpy as np

from sdpmean._data.conversion import read_points, read_square
from sdpmean._data.row_source import RowSource
from sdpmean._typing import Array, TableLike
from sdpmean._utils.linalg import (
    compute_principal_axes,
    compute_row_norms,
    divide_or_zero,
    normalize_rows,
)
from sdpmean._utils.robust import (
    clip_row_norms,
    compute_robust_scales,
    compute_whitening,
    sort_deviations,
)
from sdpmean._utils.validation import check_count
from sdpmean.slabs import nets

_MAX_DIMENSION = 1000  # Each level solves a dense problem in this many variables.
_MAX_EXACT_BLOCKS = 601  # The exact tournament in the plane takes cubic time.
_MAX_SIGN_DIMENSION = 10  # The dual ball of the 1-norm has 2^d vertices.
_MAX_CONDITION = 1e5  # Whitening comes from a Gram matrix, which squares the condition number.
_MIN_SCALE = 1e-290  # Whitening a column of smaller scale could overflow.
# The subsample that gives the eigenvectors has several rows per column, within 128 MB.
_MIN_SAMPLE_ROWS, _ROWS_PER_COLUMN, _MAX_SAMPLE_CELLS = 4096, 8, 2**24
# Random directions fill the angles between the axes and eigenvectors. In high dimension they are
# nearly orthogonal to every direction that matters, so their number is capped for passes over rows.
_RANDOM_PER_DIMENSION, _MIN_RANDOM_COUNT, _MAX_RANDOM_COUNT = 4, 32, 128
# A few gross outliers can be too few to show in the eigenvectors, so each gets its own direction.
_FARTHEST_ROW_COUNT = 16
# Smaller entries of a unit direction are set to 0. They barely turn it, but a Farkas vector would
# have to cancel them, which takes more precision than solvers have.
_MIN_ENTRY = 1e-3
# A refinement round costs two passes over the rows, but next to nothing on block means.
_ROW_ROUNDS, _BLOCK_ROUNDS = 2, 6
_EXACT_ROUNDS = 60  # Only a safeguard: the exact tournament stops when no slab is violated.
# A refinement round combines this many of the most violated directions, and draws as many again
# at about 17 degrees from the top few. It then costs little beside the first pass.
_PROPOSAL_COUNT, _PERTURBED_COUNT, _PERTURBATION = 16, 4, 0.3
# Slabs with far smaller residuals are those of columns in small units. Mixed into a proposal, such
# a column would be moved to absorb the error of a wide one.
_MIN_VIOLATION_RATIO = 0.1


def check_norm(norm: float | str | TableLike) -> float | TableLike:
    """Return the order of the error's norm or, for sqrt(x' A^-1 x), the matrix A as it is."""
    if isinstance(norm, Real | float | str):
        if norm not in (1, 2, np.inf, "inf"):
            raise ValueError(f"norm must be 1, 2, numpy.inf or a matrix: got {norm!r}")
        return float(norm)
    matrix = read_points(norm, "norm")
    tolerance = 1e-12 * np.abs(matrix).max()
    if len(matrix) != matrix.shape[1] or not np.allclose(matrix, matrix.T, 1e-8, tolerance):
        raise ValueError(f"norm must be a symmetric square matrix: got shape {matrix.shape}")
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError as error:
        raise ValueError("norm must be a positive definite matrix") from error
    return norm


class NetPlan:
    """A fit's net, planned on a subsample of its rows or, for the tournament, on the block means.

    Attributes
    ----------
    directions : ndarray of shape (m, d)
        The first net.
    normals, basis : ndarray of shape (rank, d)
        The coordinates u = normals @ (x - origin), with x = origin + u @ basis, in which
        directions are drawn and distances measured.
    whitened_basis : ndarray of shape (rank, d)
        The basis of the least-squares fit to the slabs' centres.
    round_count : int
        How many times the net may be refined.
    is_exact : bool
        Whether the refined net stands for every direction that the answer must satisfy.
    """

    def __init__(
        self,
        kind: str,
        rows: RowSource,
        means: Array,
        origin: Array,
        directions: TableLike | None,
        norm: float | TableLike,
        seed: int,
    ) -> None:
        d = len(origin)
        self._order = norm if isinstance(norm, float) else 2
        self._matrix = None
        if not isinstance(norm, float):
            self._matrix = read_square(norm, "norm", d, rows.columns)
        offsets = spanning = means - origin
        if kind != "tournament" or len(means) > _MIN_SAMPLE_ROWS:
            size = min(max(_MIN_SAMPLE_ROWS, _ROWS_PER_COLUMN * d), _MAX_SAMPLE_CELLS // d + 1)
            offsets = rows.sample_rows(size, seed) - origin
        # A sampled net stays in the data's span, which keeps constant columns and linear relations.
        # The block means show any direction that a subsample misses.
        is_subsample = len(offsets) < rows.row_count
        spanning = np.vstack([offsets, spanning]) if is_subsample else offsets
        is_given = directions is not None and not isinstance(directions, Integral)
        varying = spanning.any(axis=0) | is_given
        varying[0] |= not varying.any()
        may_reduce = not is_given and (not is_subsample or d <= _MAX_DIMENSION)
        self.normals, self.basis = self._find_coordinates(spanning, varying, may_reduce)
        whitened_normals, self.whitened_basis = self._whiten(offsets)
        if kind == "directional":
            self.normals, self.basis = whitened_normals, self.whitened_basis

        self.round_count, self.is_exact = 0, True
        if directions is not None and is_given:
            self.directions = nets.read_net(directions, d, rows.columns)
            if (rank := np.linalg.matrix_rank(normalize_rows(self.directions))) < d:
                raise ValueError(
                    f"directions span {rank} of {d} dimensions, so the mean is not determined"
                )
            return
        self._points, self._rng = offsets @ self.normals.T, np.random.default_rng(seed)
        count = None if directions is None else check_count("directions", directions)
        net = self._choose_net(kind, count)
        nets.require_small_net(len(net), d)
        self.directions = self._map_to_columns(net)

    def compute_dual_norms(self, directions: Array) -> Array:
        """Return the dual norm of each direction."""
        if self._matrix is not None:
            return compute_row_norms(directions @ np.linalg.cholesky(self._matrix))
        if self._order == 2:
            return compute_row_norms(directions)
        return np.linalg.norm(directions, np.inf if self._order == 1 else 1, axis=1)

    def propose_directions(self, units: Array, centers: Array, offset: Array) -> Array:
        """Return directions whose slabs may exclude the point at `offset` from the origin.

        `units` and `centers` describe the present slabs, along directions of dual norm 1.
        """
        if self.is_exact:
            return self._map_to_columns(self._align(self._points - self.normals @ offset))
        net = units @ self.basis.T
        residuals = (centers - units @ offset) / compute_row_norms(net)
        # Slabs that the point touches tie, and rounding must not decide their order.
        violations = np.round(divide_or_zero(np.abs(residuals), np.abs(residuals).max()), 3)
        worst = np.argsort(-violations, kind="stable")[:_PROPOSAL_COUNT]
        worst = worst[violations[worst] >= _MIN_VIOLATION_RATIO * violations.max()]
        signed = normalize_rows(net[worst]) * np.sign(residuals[worst])[:, None]
        perturbed = signed[np.arange(_PROPOSAL_COUNT) % min(_PERTURBED_COUNT, len(signed))]
        perturbed += _PERTURBATION * self._draw_directions(_PROPOSAL_COUNT)
        proposed = self._align(np.vstack([signed.cumsum(axis=0)[1:], perturbed]), _MIN_ENTRY)
        return self._map_to_columns(proposed)

    def _find_coordinates(
        self, offsets: Array, varying: Array, may_reduce: bool
    ) -> tuple[Array, Array]:
        """Return normals and a basis for the varying columns or, if it may, the offsets' span."""
        sample, d = offsets[:, varying], np.count_nonzero(varying)
        may_reduce = may_reduce and self._order == 2 and self._matrix is None
        if (min(sample.shape) if may_reduce else d) > _MAX_DIMENSION:
            raise ValueError(
                f"slab estimators are limited to {_MAX_DIMENSION} columns (or, in the Euclidean "
                f"norm, rows), and X has {d}: use sdpmean.estimate"
            )
        if may_reduce:
            scales = compute_robust_scales(sort_deviations(sample))
            axes = compute_principal_axes(normalize_rows(divide_or_zero(sample, scales)))[1]
        if may_reduce and 0 < len(axes) < d:
            normals = basis = np.linalg.qr((axes * scales).T)[0].T
        elif self._matrix is None:
            normals = basis = np.eye(d)
        else:
            root = np.linalg.cholesky(self._matrix[np.ix_(varying, varying)])
            normals, basis = np.linalg.inv(root), root.T
        embedded = np.zeros((2, len(basis), len(varying)))
        embedded[..., varying] = normals, basis
        return embedded[0], embedded[1]

    def _whiten(self, offsets: Array) -> tuple[Array, Array]:
        """Return normals and a basis in which the offsets are isotropic, if they are enough."""
        if len(offsets) <= 2 * len(self.basis):
            return self.normals, self.basis
        sample = offsets @ self.normals.T
        scales = compute_robust_scales(sort_deviations(sample))
        whitening = compute_whitening(clip_row_norms(divide_or_zero(sample, scales)))
        is_singular = whitening.shape[1] < len(self.basis) or scales.min() < _MIN_SCALE
        if is_singular or np.linalg.cond(whitening) > _MAX_CONDITION:
            return self.normals, self.basis
        return whitening.T / scales @ self.normals, np.linalg.inv(whitening) * scales @ self.basis

    def _choose_net(self, kind: str, count: int | None) -> Array:
        """Return the first net in the plan's coordinates, and set how it is refined."""
        points, rank = self._points, len(self.basis)
        if count is not None and count < rank:
            raise ValueError(f"directions must be at least {rank}, to span the data: got {count}")
        if count is not None and self._order != np.inf:
            return self._align(nets.net(rank, count, rng=self._rng))
        # The extreme points of the dual ball, up to sign, if they are few.
        if self._order == np.inf or rank == 1:
            return np.eye(rank)
        if self._order == 1 and rank <= _MAX_SIGN_DIMENSION:
            return np.array([(1.0, *signs) for signs in product((1.0, -1.0), repeat=rank - 1)])
        if kind == "tournament" and rank == 2 and len(points) <= _MAX_EXACT_BLOCKS:
            self.round_count = _EXACT_ROUNDS
            return nets.find_median_breakpoints(points)

        self.is_exact = False
        self.round_count = _BLOCK_ROUNDS if kind == "tournament" else _ROW_ROUNDS
        count = _RANDOM_PER_DIMENSION * rank + _MIN_RANDOM_COUNT
        if kind != "tournament" and self._order == 2:
            count = min(count, _MAX_RANDOM_COUNT)
        # In high dimension a purely random net misses the one direction that matters.
        self._deviations, self._eigenvectors = compute_principal_axes(clip_row_norms(points))
        farthest = points[np.argsort(-compute_row_norms(points))[:_FARTHEST_ROW_COUNT]]
        vectors = [self._eigenvectors, farthest, self._draw_directions(count)]
        if self._order != 1:
            vectors.insert(0, np.eye(rank))
        return self._align(np.vstack(vectors), _MIN_ENTRY)

    def _draw_directions(self, count: int) -> Array:
        if self._order == 1:
            return nets.net(len(self.basis), count, rng=self._rng)
        # These have the covariance of the points. Along uniform directions, the search would move
        # low-variance columns far beyond their noise to fit the errors of high-variance ones.
        coefficients = self._rng.normal(size=(count, len(self.basis))) @ self._eigenvectors.T
        return normalize_rows(coefficients * self._deviations @ self._eigenvectors)

    def _align(self, vectors: Array, min_entry: float = 0) -> Array:
        """Return the extreme point of the dual ball that is best aligned with each vector but 0."""
        vectors = vectors[vectors.any(axis=1)]
        net = np.where(vectors < 0, -1.0, 1.0) if self._order == 1 else normalize_rows(vectors)
        return np.where(np.abs(net) < min_entry, 0.0, net)

    def _map_to_columns(self, net: Array) -> Array:
        """Map directions from the plan's coordinates to the data's, with dual norm 1."""
        directions = net @ self.normals
        return directions / self.compute_dual_norms(directions)[:, None]
