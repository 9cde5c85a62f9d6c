"""The last step of every estimator of a mean, from a partition and a fit to an `Estimate`.

Each estimator calls `open_input`, `plan_partition`, its own fit and then `build_estimate`.
"""

import math
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np

from sdpmean._data.conversion import MAX_DENSIFIED_CELLS, is_sparse
from sdpmean._data.partition import Partition, as_source
from sdpmean._data.row_source import RowSource
from sdpmean._data.sampling import FitOptions, Sampling
from sdpmean._estimators.outliers.detection import detect_outliers
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED, list_readings
from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_column_medians
from sdpmean._utils.robust import subsample_rows
from sdpmean._utils.validation import compute_confidence_count
from sdpmean.certificates.centrality import CentralityCertificate
from sdpmean.certificates.columns import ColumnCertificate, certify_columns
from sdpmean.certificates.constraints import ConstraintCertificate
from sdpmean.certificates.filtered import FilteredWeighting, needs_filters
from sdpmean.certificates.spectral import SpectralCertificate, can_split, certify_split
from sdpmean.exceptions import SolverError
from sdpmean.results.diagnostics import Blend, Diagnostics, Info, build_info
from sdpmean.results.estimate import Estimate
from sdpmean.results.evidence import Certificate, Evidence
from sdpmean.results.formatting import get_column_name
from sdpmean.results.margins import Margins, compute_margins
from sdpmean.results.spread import Spread, compute_spread
from sdpmean.slabs.rule import SlabRule
from sdpmean.solvers import SolverDispatcher, resolve_solver
from sdpmean.solvers._drivers.centrality import require_verified, solve_certificate
from sdpmean.solvers._drivers.proof import build_filters, build_proof

# A central point leaves at most this share of the blocks beyond its radius, as a median does.
FRACTION = 0.5
# Beyond this many blocks the SDP would cost more than all the rest, for a slightly smaller radius.
MAX_SOLVED_BLOCKS = 151
# For data that is not in memory, the most rows that get a weight each without a contamination.
MAX_WEIGHTED_ROWS = 2**26
# The pass for the columns' moments adds 40% to a plain estimate, or about 40 ms at this size.
_MAX_COLUMN_PASS_CELLS = 2**24
# With a contamination the passes for the evidence cost several times as much as a copy of the rows.
# So a fit holds a copy of up to 1 GiB, and makes those passes only if the evidence is read.
_MAX_HELD_CELLS = 2**27


@dataclass(frozen=True)
class Fit:
    """What an estimator found. `Estimate` and `Evidence` describe the fields of the same names.

    Without a `certificate`, one of centrality is solved for on first use. `status` holds the
    outlier status of each of the partition's samples, if the estimator has detected outliers.
    """

    method: str
    location: Array
    certificate: Certificate | None = None
    duals: Mapping[str, object] = field(default_factory=dict)
    weights: Array | None = None
    diagnostics: Diagnostics | None = None
    slabs: SlabRule | None = None
    notes: tuple[str, ...] = ()
    dropped: Array = field(default_factory=lambda: np.empty(0, int))
    status: Array | None = None
    constraints: ConstraintCertificate | None = None


def select_samples(partition: Partition) -> tuple[RowSource, str]:
    """Return the independent samples, and their name: key means, rows or fine block means."""
    source, sampling = partition.source, partition.sampling
    if partition.key_means is not None:
        return partition.key_means, "keys"
    if source is not None:
        if is_sparse(source.table.values):
            is_affordable = sampling.rows * source.column_count <= MAX_DENSIFIED_CELLS
        else:
            is_affordable = source.is_in_memory or sampling.rows <= MAX_WEIGHTED_ROWS
        if is_affordable or sampling.contamination or sampling.serial or source.has_missing:
            return source, "rows"
    return as_source(partition.units), sampling.unit_name


def get_corruption(samples: RowSource, name: str, sampling: Sampling) -> tuple[int, Array | None]:
    """Return how many samples may be corrupted, and what each counts toward that.

    Rows count by their weight. One corrupted key or row spoils its mean whatever that weighs.
    """
    is_subsample = samples.row_count < sampling.independent
    count = math.ceil(sampling.bad * sampling.share_in_units) if is_subsample else sampling.bad
    return count, samples.weights if name == "rows" else None


def build_estimate(
    partition: Partition, fit: Fit, options: FitOptions, solver: SolverDispatcher
) -> Estimate:
    """Return the result, which computes each piece of its evidence when that is first read."""
    if isinstance(fit.certificate, CentralityCertificate):
        require_verified(fit.certificate, partition.blocks.means)
    builder = EstimateBuilder(partition, fit, options, solver)
    if partition.source and solver.is_default and builder.reads_rows and _should_copy(partition):
        if len(partition.units.sizes) == partition.sampling.rows:
            partition.means = None  # These units may be a view of X.
        partition.source, partition.owns_source = partition.source.copy_to_memory(), True
    if fit.status is not None:
        samples = select_samples(partition)[0]
        needs_rows = fit.status.any() or options.serial or samples.has_missing
        if partition.owns_source or samples is not partition.source:
            builder.samples = samples, fit.status
        elif needs_rows or options.contamination:
            builder.readings = np.array(list_readings(fit.status))
            builder.margins = compute_margins(samples, list(builder.readings), partition.sampling)
        if partition.source is not None and partition.source.has_missing:
            partition.fill_missing(fit.location)
    if not partition.owns_source and builder.reads_rows:
        _ = builder.column_proof, builder.filters
    partition.detach()
    estimate = Estimate.from_builder(
        builder,
        method=fit.method,
        location=np.array(fit.location),
        weights=fit.weights,
        columns=partition.columns,
        diagnostics=fit.diagnostics,
        dropped=fit.dropped,
    )
    # A solver that the caller named may fail, which must show in this call.
    return estimate if solver.is_default else estimate.computed()


def _should_copy(partition: Partition) -> bool:
    """Return whether the rows are contaminated, dense, in main memory, and few enough to copy."""
    source = cast("RowSource", partition.source)
    is_contaminated = partition.sampling.bad and not source.has_missing
    if partition.owns_source or not is_contaminated or not source.is_in_memory:
        return False
    buffer: object = source.table.values
    while isinstance(buffer, np.ndarray):
        buffer = buffer.base
    is_resident = not is_sparse(source.table.values) and not isinstance(buffer, mmap.mmap)
    return is_resident and source.row_count * source.column_count <= _MAX_HELD_CELLS


@dataclass(eq=False)
class EstimateBuilder:
    """The attributes of an `Estimate` that are computed on first use, from the fit's own data."""

    partition: Partition
    fit: Fit
    options: FitOptions
    solver: SolverDispatcher

    @property
    def sampling(self) -> Sampling:
        """How the blocks and the units were made."""
        return self.partition.sampling

    @cached_property
    def certificate(self) -> Certificate:
        """The estimator's own certificate or, without one, that of centrality."""
        if self.fit.certificate is not None:
            return self.fit.certificate
        if len(self.partition.blocks.sizes) <= MAX_SOLVED_BLOCKS:
            try:
                return self._certify_centrality(self.solver)
            except SolverError:
                # With the default solver, a failed solve only costs tightness.
                if not self.solver.is_default:
                    raise
        return self._certify_centrality(None)

    @cached_property
    def duals(self) -> Mapping[str, object]:
        """The estimator's multipliers, with those of a centrality certificate."""
        if isinstance(self.certificate, CentralityCertificate):
            return {"margin": self.certificate.multipliers, **self.fit.duals}
        return self.fit.duals

    @cached_property
    def proof(self) -> SpectralCertificate:
        """The weights for proven bounds, among which are those that outlier detection chose."""
        status, units, kept = self.fit.status, self.partition.units, None
        if status is not None and self.sampling.bad and self.sampling.keys is None:
            kept = (status < AMBIGUOUS_DROPPED).astype(float)
        return build_proof(
            units, self.sampling, self.fit.location, kept, self.filters, self._proof_solver
        )

    @property
    def reads_rows(self) -> bool:
        """Whether proofs need the rows, and not only the units.

        A subsample always does. A block estimator otherwise reads its data only once, and sparse
        data is not made dense, so these prove their columns' means from the units. So does a
        large plain estimate, for speed.
        """
        source, sampling = self.partition.source, self.sampling
        if source is None or sampling.keys is not None:
            return False
        estimates_from_rows = self.fit.certificate is None and not is_sparse(source.table.values)
        is_plain = self.fit.method != "audit" and not sampling.bad and source.weights is None
        is_costly = is_plain and sampling.rows * source.column_count > _MAX_COLUMN_PASS_CELLS
        return (estimates_from_rows and not is_costly) or sampling.share_in_units < 1

    @cached_property
    def filters(self) -> tuple[FilteredWeighting, ...]:
        """Weightings of all the rows, where the units are a subsample."""
        source, location = self.partition.source, self.fit.location
        if source is None or not needs_filters(self.sampling, len(location)):
            return ()
        return build_filters(source, self.sampling, location, self._proof_solver)

    @cached_property
    def column_proof(self) -> ColumnCertificate | None:
        """The columns' moments."""
        if not self.sampling.is_provable:
            return None
        reads_members = self.reads_rows or self.sampling.keys is not None
        return certify_columns(self.partition, reads_members=reads_members)

    @cached_property
    def split_proof(self) -> tuple[SpectralCertificate, ...]:
        """The moments of a pilot sample of the units, and of the others."""
        units, location = self.partition.units, self.fit.location
        if not can_split(self.sampling, len(location)):
            return ()
        return certify_split(units.means, units.sizes, location, self.sampling.blocking.seed)

    @cached_property
    def samples(self) -> tuple[RowSource, Array]:
        """The independent samples that are still at hand, and their outlier status."""
        samples, name = select_samples(self.partition)
        count, costs = get_corruption(samples, name, self.sampling)
        return samples, detect_outliers(samples, count, self.options, costs)

    @cached_property
    def readings(self) -> Array:
        """The masks of the samples that may be genuine."""
        return np.array(list_readings(self.samples[1]))

    @cached_property
    def margins(self) -> Margins:
        """Each column's noise."""
        return compute_margins(self.samples[0], list(self.readings), self.sampling)

    @cached_property
    def spread(self) -> Spread:
        """The joint noise."""
        return compute_spread(self.margins, self.fit.location, serial=self.sampling.serial)

    @cached_property
    def evidence(self) -> Evidence:
        """All that ties the estimate to its data."""
        centrality = self.certificate
        if not isinstance(centrality, CentralityCertificate):
            centrality = self._certify_centrality(None)
        return Evidence(
            self.sampling,
            centrality,
            self.spread,
            self.fit.slabs,
            margins=self.margins,
            constraints=self.fit.constraints,
            readings=self.readings,
            column_proof=self.column_proof,
            split_proof=self.split_proof,
        )

    @cached_property
    def info(self) -> Info:
        """The sizes, and the solves up to the certificate; with a named solver, all solves."""
        _ = self.certificate, self.solver.is_default or self.proof
        return self.build_current_info()

    def build_current_info(self) -> Info:
        """Return the sizes, and the solves so far."""
        sampling, partition = self.sampling, self.partition
        return build_info(
            self.solver,
            sampling.rows,
            blocks=len(partition.blocks.sizes),
            seed=sampling.blocking.seed,
            omitted=partition.omitted_count,
            unit=sampling.unit,
        )

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What the summary points out about the data."""
        own = () if isinstance(self.fit.diagnostics, Blend) else self._describe_block_limits()
        return (*own, *self.partition.notes, *self.fit.notes)

    @property
    def _proof_solver(self) -> SolverDispatcher:
        # A default solver is not shared, so that `info` does not depend on what was read first.
        return resolve_solver("auto") if self.solver.is_default else self.solver

    def _certify_centrality(self, solver: SolverDispatcher | None) -> CentralityCertificate:
        means = self.partition.blocks.means
        return require_verified(
            solve_certificate(means, self.fit.location, FRACTION, solver), means
        )

    def _describe_block_limits(self) -> Iterator[str]:
        """Yield notes on data that an estimator which outvotes or trims rows cannot handle."""
        sampling, units = self.sampling, self.partition.units.means
        covered = round(sampling.bad * sampling.share_in_units)
        rejected = int(np.count_nonzero(self.proof.weights < 0.5))
        if rejected > 2 * (covered + compute_confidence_count(sampling.delta)):
            yield (
                f"{rejected} of {len(units)} {sampling.unit_name} are outliers, where "
                f"contamination={sampling.contamination:g} covers {covered}: the tail is very "
                "heavy, or more of the data is corrupted"
            )
        medians = compute_column_medians(subsample_rows(units, 2048))
        event_counts = np.count_nonzero(units != medians, axis=0)
        is_missed = np.abs(self.fit.location - medians) < np.abs((units - medians).mean(axis=0)) / 2
        missed = np.flatnonzero((2 * event_counts < len(units)) & is_missed).tolist()
        if missed and self.fit.method != "audit":
            more = f" (and {len(missed) - 1} more columns)" if len(missed) > 1 else ""
            yield (
                f"{get_column_name(self.partition.columns, missed[0])}{more} is "
                f"{medians[missed[0]]:g} in all but {event_counts[missed[0]]} "
                f"{sampling.unit_name}, too few for {self.fit.method} to tell from errors: if they "
                "are genuine rare events, use sdpmean.estimate"
            )
