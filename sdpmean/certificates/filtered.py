"""Weights for more rows than a fit can hold: 1 inside an ellipsoid, and 0 outside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sdpmean._data.row_source import Chunk, RowSource
from sdpmean._data.sampling import Sampling
from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_row_norms, divide_or_zero
from sdpmean.certificates.spectral import (
    MAX_CORRELATED_COLUMNS,
    TOLERANCE,
    SpectralCertificate,
    Weighting,
    compute_top_deviation,
)
from sdpmean.certificates.verification import Verification

# The `origin`, `gains` and `directions` of a `FilteredWeighting`.
type Ellipsoid = tuple[Array, Array, Array]


@dataclass(frozen=True, eq=False, repr=False)
class FilteredWeighting(Weighting):
    """A weighting of all the rows. Its `weights` has one entry: the share of them that is kept.

    With y = (x - origin) * gains, a row of mass s is kept if s^2 (|y|^2 + |y @ directions|^2) <= 1.

    Attributes
    ----------
    origin, gains : ndarray of shape (d,)
    directions : ndarray of shape (d, r)
    mass, square_mass : float
        The sums of s and of s^2 over the kept rows.
    """

    origin: Array
    gains: Array
    directions: Array
    mass: float
    square_mass: float

    @property
    def ellipsoid(self) -> Ellipsoid:
        """The origin, the gains and the directions."""
        return self.origin, self.gains, self.directions

    def _compute_root_mass(self, proof: SpectralCertificate) -> float:
        return float(np.sqrt(self.square_mass))


def needs_filters(sampling: Sampling, column_count: int) -> bool:
    """Return whether the units are a subsample, and a Gram matrix of all rows is affordable."""
    is_subsample = sampling.is_provable and sampling.share_in_units < 1
    return is_subsample and column_count <= MAX_CORRELATED_COLUMNS


def measure_filters(
    rows: RowSource, ellipsoids: Sequence[Ellipsoid], center: Array
) -> tuple[FilteredWeighting, ...]:
    """Make one pass for the moments of the rows in each ellipsoid that holds any."""
    summarize = partial(_summarize_chunk, ellipsoids)
    totals = rows.reduce(summarize, np.add, min_rows=4 * rows.column_count, dense=True)
    return tuple(
        _build_weighting(ellipsoid, total, rows.row_count, center)
        for ellipsoid, total in zip(ellipsoids, totals, strict=True)
        if total[0, 0]
    )


def verify_filters(proof: SpectralCertificate, rows: RowSource) -> Verification:
    """Recompute the proof's filtered weightings from all the rows."""
    d = rows.column_count
    stored = [w for w in proof.filters if isinstance(w, FilteredWeighting) and w.has_shape(1, d)]
    if len(stored) < len(proof.filters) or not all(
        w.origin.shape == w.gains.shape == w.directions.shape[:-1] == (d,) for w in stored
    ):
        return Verification.of("shape of the filters", False)
    with np.errstate(all="ignore"):
        actual = measure_filters(rows, [w.ellipsoid for w in stored], proof.center)
        agrees = len(actual) == len(stored) and all(
            own.agrees_with(other, proof)
            and own.weights[0] == other.weights[0]
            and np.allclose(
                [own.mass, own.square_mass], [other.mass, other.square_mass], TOLERANCE, 0
            )
            for own, other in zip(stored, actual, strict=True)
        )
    return Verification.of("moments of all the rows that the filters keep", agrees)


def compute_energies(points: Array, masses: Array, ellipsoid: Ellipsoid) -> Array:
    """Return s^2 (|y|^2 + |y @ directions|^2) for each row, which is at most 1 if it is kept."""
    return _transform_rows(points, masses, ellipsoid)[1]


def _transform_rows(
    points: Array, masses: Array | None, ellipsoid: Ellipsoid
) -> tuple[Array, Array]:
    """Return s y for each row, and the rows' energies."""
    origin, gains, directions = ellipsoid
    with np.errstate(over="ignore", invalid="ignore"):
        terms = points - origin
        terms *= gains
        if masses is not None:
            terms *= masses[:, None]
        return terms, compute_row_norms(terms) ** 2 + compute_row_norms(terms @ directions) ** 2


def _summarize_chunk(ellipsoids: Sequence[Ellipsoid], chunk: Chunk) -> Array:
    """Return, for each ellipsoid, the Gram matrix of the kept rows' (1, s, s y)."""
    grams = []
    for ellipsoid in ellipsoids:
        terms, energies = _transform_rows(np.asarray(chunk.values), chunk.weights, ellipsoid)
        is_kept = energies <= 1
        terms[~is_kept] = 0
        leading = np.stack([is_kept, is_kept * (1.0 if chunk.weights is None else chunk.weights)])
        cross = leading @ terms
        grams.append(np.block([[leading @ leading.T, cross], [cross.T, terms.T @ terms]]))
    return np.array(grams)


def _build_weighting(
    ellipsoid: Ellipsoid, gram: Array, row_count: int, center: Array
) -> FilteredWeighting:
    origin, gains, _ = ellipsoid
    mass, square_mass = float(gram[0, 1]), float(gram[1, 1])
    if not np.all(gains > 0):
        gram = gram * np.nan  # A column without a gain would seem to be constant.
    mean = gram[0, 2:] / mass
    lean = gram[1, 2:] - square_mass * mean
    scatter = gram[2:, 2:] - np.outer(mean, gram[1, 2:]) - np.outer(lean, mean)
    roots = np.sqrt(np.maximum(scatter.diagonal(), 0))
    correlation = divide_or_zero(divide_or_zero(scatter, roots), roots[:, None])
    scales = roots / gains
    moments = compute_top_deviation(scales, correlation), scales, correlation, lean / gains
    offset = origin - center + mean / gains
    return FilteredWeighting(
        gram[0, :1] / row_count, offset, *moments, *ellipsoid, mass, square_mass
    )
