"""The stored settings of a fit's slabs, and their verification against the data."""

from dataclasses import dataclass

import numpy as np

from sdpmean._data.conversion import Table
from sdpmean._data.partition import Partition
from sdpmean._data.row_source import RowSource
from sdpmean._data.sampling import FitOptions
from sdpmean._typing import Array
from sdpmean.certificates.slabs import SlabCertificate, compute_rounding_error
from sdpmean.certificates.verification import Verification
from sdpmean.slabs.bounds import MIN_LEVEL, Levels, intersect_levels
from sdpmean.slabs.families import SLAB_FAMILIES

# Another BLAS or chunking sums in another order. Stored bounds may differ from rebuilt ones by
# these shares of their slab's width and of the largest side.
_WIDTH_TOLERANCE, _SIDE_TOLERANCE = 1e-7, 1e-10


def select_source(kind: str, partition: Partition) -> RowSource:
    """Return the points that a family measures: the rows, or the block means."""
    if kind != "tournament" and partition.source:
        return partition.source
    return RowSource(Table(partition.blocks.means, partition.columns))


@dataclass(frozen=True, eq=False)
class SlabRule:
    """The settings that, with the data and the net, determine every level's slabs.

    Attributes
    ----------
    kind : {"trimmed", "directional", "tournament"}
        The estimator.
    origin : ndarray of shape (d,)
        A robust centre, subtracted before projecting.
    sizes : ndarray of shape (m,)
        Each direction's dual norm, by which its slab's width is multiplied.
    trim : int
        How many rows are clipped or dropped on each side of a direction.
    delta, contamination : float
        The failure probability, and the stated share of arbitrary rows.
    seed : int
        The seed of the split into halves, and of the subsamples.
    scale : float
        The value of Q or rho at level 0.
    top, floor : int
        The widest and the narrowest level.
    """

    kind: str
    origin: Array
    sizes: Array
    trim: int
    delta: float
    contamination: float
    seed: int
    scale: float
    top: int
    floor: int

    @property
    def reads_rows(self) -> bool:
        """Whether the slabs need the rows, and not only block means."""
        return self.kind != "tournament"

    def verify(self, certificate: SlabCertificate, partition: Partition) -> Verification:
        """Rebuild the slabs from the data, and compare them with a verified certificate's."""
        directions, sampling = certificate.directions, partition.sampling
        is_consistent = (
            self.kind in SLAB_FAMILIES
            and (self.delta, self.contamination) == (sampling.delta, sampling.contamination)
            and directions.shape == (*self.sizes.shape, *self.origin.shape)
            and np.all(self.sizes > 0)
            and np.isfinite([*self.origin, self.scale]).all()
            and self.scale >= 0
            and (not self.reads_rows or 0 < self.trim < sampling.rows / 2)
            and MIN_LEVEL <= self.floor <= self.top <= 1024 - np.frexp(self.scale)[1]
        )
        verification = Verification.of("the rule for the slabs is that of the fit", is_consistent)
        if not verification:
            return verification
        options = FitOptions(self.delta, self.contamination, sampling.omit, self.seed)
        rows, measure_slabs = select_source(self.kind, partition), SLAB_FAMILIES[self.kind]
        bounds = measure_slabs(rows, self.origin, self.trim, options, directions, self.sizes)
        levels = Levels(self.scale, self.top, self.top - len(certificate.history) + 1)
        values = levels.compute_values()
        verification += Verification.of(
            "the search halved the width, down to an empty level or to its floor",
            [(step.level, step.width) for step in certificate.history]
            == [(level, bounds.growth * value) for level, value in values.items()]
            and levels.floor >= self.floor
            and (certificate.farkas is not None or levels.floor == self.floor),
        )
        if not verification:
            return verification
        stored = [(certificate.lower, certificate.upper)]
        if certificate.empty_lower is not None and certificate.empty_upper is not None:
            stored.append((certificate.empty_lower, certificate.empty_upper))
        rebuilt = np.array([*intersect_levels(bounds, levels)][-len(stored) :])
        largest_side = np.abs(bounds.sides(values[levels.floor + len(stored) - 1])[1]).max()
        tolerance = _WIDTH_TOLERANCE * np.abs(rebuilt[0, 1] - rebuilt[0, 0])
        tolerance += 4 * compute_rounding_error(directions, self.origin)
        tolerance += _SIDE_TOLERANCE * self.sizes * largest_side
        is_equal = np.all(np.abs(stored - rebuilt) <= tolerance)
        return verification + Verification.of("the slabs are those of the data", is_equal)
