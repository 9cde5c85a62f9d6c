"""What ties an estimate of a mean to its sample, and the check of all of it."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from sdpmean._bounds.centrality import CentralityBound
from sdpmean._data.block_means import Blocks
from sdpmean._data.partition import DataMismatchError, Partition, as_source, rebuild_partition
from sdpmean._data.row_source import RowSource
from sdpmean._data.sampling import Sampling
from sdpmean._typing import Array
from sdpmean._utils.linalg import divide_or_zero
from sdpmean.certificates.centrality import CentralityCertificate
from sdpmean.certificates.columns import ColumnCertificate
from sdpmean.certificates.constraints import ConstraintCertificate
from sdpmean.certificates.filtered import needs_filters, verify_filters
from sdpmean.certificates.median import MedianCertificate
from sdpmean.certificates.slabs import SlabCertificate
from sdpmean.certificates.spectral import ROUNDING, SpectralCertificate, can_split, verify_split
from sdpmean.certificates.verification import Verification
from sdpmean.results.margins import Margins, compute_margins
from sdpmean.results.spread import Spread, add_unseen_events, compute_spread
from sdpmean.slabs.rule import SlabRule

# Sizes are sums of weights, whose rounding depends on the order of summation.
_SIZE_TOLERANCE = 1e-13
# Margins may differ by this many standard errors, which no printed interval shows.
_MARGIN_TOLERANCE = 1e-6

type Certificate = CentralityCertificate | MedianCertificate | SlabCertificate


@dataclass(frozen=True, eq=False)
class Evidence:
    """What ties an estimate of a mean to its sample, and to the distribution behind that.

    Attributes
    ----------
    sampling : Sampling
        How the blocks and the proof's units were made.
    centrality : CentralityCertificate
        The location's centrality among the blocks.
    spread : Spread
        The location's noise, from which calibrated sets follow.
    slabs : SlabRule or None
        How a slab estimator's slabs were made.
    centrality_bound : CentralityBound or None
        What a fit from a format 1 file has in place of a proof.
    margins : Margins
        Each column's noise, from which intervals follow.
    constraints : ConstraintCertificate or None
        The side constraints that the location has to meet.
    readings : ndarray of shape (readings, samples) or None
        Which rows, keys or units each reading of the margins takes as genuine.
    column_proof : ColumnCertificate or None
        The columns' moments, from which proven intervals and boxes follow.
    split_proof : tuple of SpectralCertificate
        The moments of a pilot sample and of the other units, from which the ellipsoid under a
        kurtosis follows. It is empty where that cannot be proved. A file of format 1 or 2 has
        none of these three.
    """

    sampling: Sampling
    centrality: CentralityCertificate
    spread: Spread
    slabs: SlabRule | None = None
    centrality_bound: CentralityBound | None = None
    margins: Margins = field(kw_only=True)
    constraints: ConstraintCertificate | None = None
    readings: Array | None = None
    column_proof: ColumnCertificate | None = None
    split_proof: tuple[SpectralCertificate, ...] = ()

    def verify(
        self, X: object, certificate: Certificate, proof: SpectralCertificate | None
    ) -> Verification:
        """Rebuild the blocks and units from the data, and check every claim on them."""
        return run_checks(iterate_evidence_checks(self, X, certificate, proof))


def run_checks(checks: Iterable[Verification]) -> Verification:
    """Collect checks up to the first failure, since each may rely on those before it."""
    outcome = Verification(())
    for check in checks:
        outcome += check
        if not check:
            break
    return outcome


def iterate_evidence_checks(
    evidence: Evidence, X: object, certificate: Certificate, proof: SpectralCertificate | None
) -> Generator[Verification, None, Partition | None]:
    """Yield the checks of the evidence, and return the partition that they were made on."""
    sampling, columns, slabs = evidence.sampling, evidence.column_proof, evidence.slabs
    is_consistent = sampling.is_consistent and _has_records(evidence, certificate, proof)
    yield Verification.of("the record of the blocks is consistent", is_consistent)
    reason = "verifying slabs" if slabs and slabs.reads_rows else ""
    has_row_proof = bool(proof and proof.filters) or bool(columns and columns.sizes is None)
    try:
        keeps_rows = has_row_proof or _has_member_readings(evidence)
        partition = rebuild_partition(sampling, X, reason, keeps_rows=keeps_rows)
    except DataMismatchError as error:
        yield Verification.of("the data is the fit's", False, str(error))
        return None
    if certificate is not evidence.centrality:
        yield evidence.centrality.verify(partition.blocks.means)
    if not isinstance(certificate, SlabCertificate):
        yield certificate.verify(partition.blocks.means)
    elif slabs is not None:
        yield certificate.verify()
        yield slabs.verify(certificate, partition)
    if isinstance(certificate, MedianCertificate):
        yield Verification.of("the blocks have equal weights", certificate.weights is None)
    if evidence.constraints is not None:
        yield evidence.constraints.verify(evidence.centrality.center)
    if evidence.centrality_bound is not None:
        yield evidence.centrality_bound.verify(sampling, partition.blocks.sizes)
    if proof is not None:
        yield from _check_proofs(evidence, proof, partition)
    if evidence.readings is not None:
        yield from _check_margins(evidence, evidence.readings, partition)
    return partition


def _has_records(
    evidence: Evidence, certificate: Certificate, proof: SpectralCertificate | None
) -> bool:
    """Return whether the fit has just the records that its format and its options call for."""
    sampling, d = evidence.sampling, evidence.centrality.center.size
    is_format_3 = evidence.margins.terms is not None
    # Format 1 kept each row's block as its key, and had no weights.
    has_format_1_sampling = (
        sampling.weights is None
        and sampling.mask is None
        and (sampling.keys is None or sampling.independent <= sampling.blocking.count)
    )
    return (
        (proof is None) == (sampling.units is None) == (evidence.centrality_bound is not None)
        and (proof is not None or (has_format_1_sampling and not is_format_3))
        and isinstance(certificate, SlabCertificate) == (evidence.slabs is not None)
        and (evidence.readings is not None) == is_format_3
        and (sampling.key_codes is not None) == (is_format_3 and sampling.keys is not None)
        and (evidence.column_proof is not None) == (is_format_3 and sampling.is_provable)
        and bool(proof and proof.filters) == (is_format_3 and needs_filters(sampling, d))
        and bool(evidence.split_proof) == (is_format_3 and can_split(sampling, d))
    )


def _has_member_readings(evidence: Evidence) -> bool:
    """Return whether the margins come from all the rows or keys, and not from the units."""
    sampling, units = evidence.sampling, evidence.sampling.units
    if evidence.readings is None or units is None or sampling.keys is not None:
        return evidence.margins.key_codes is not None
    is_accumulated = units.scheme.startswith("accumulated")
    return evidence.readings.shape[-1:] == (sampling.rows,) and not is_accumulated


def _check_proofs(
    evidence: Evidence, proof: SpectralCertificate, partition: Partition
) -> Iterator[Verification]:
    sampling, units, columns = evidence.sampling, partition.units, evidence.column_proof
    # Format 2 did not cap the masses. Its bounds are wider for that, and as valid.
    sizes = units.sizes if evidence.readings is None else sampling.cap_masses(units.sizes)

    def check_sizes(stored: Array) -> Verification:
        is_same = stored.shape == sizes.shape and np.allclose(stored, sizes, _SIZE_TOLERANCE, 0)
        return Verification.of("sizes of the proof's units", is_same)

    yield check_sizes(proof.sizes)
    yield proof.verify(units.means)
    if evidence.split_proof:
        yield verify_split(evidence.split_proof, proof, units.means, sampling.blocking.seed)
    if proof.filters:
        yield verify_filters(proof, cast("RowSource", partition.source))
    if columns is not None and columns.sizes is None:
        yield columns.verify(cast("RowSource", partition.members))
    elif columns is not None and columns.sizes is not None:
        yield check_sizes(columns.sizes)
        yield Verification.of("the columns' units hold every row", sampling.share_in_units == 1)
        yield columns.verify(as_source(Blocks(units.means, sizes)))


def _check_margins(
    evidence: Evidence, readings: Array, partition: Partition
) -> Iterator[Verification]:
    sampling, stored, samples = evidence.sampling, evidence.margins, as_source(partition.units)
    if _has_member_readings(evidence) and partition.source is not None:
        rows = replace(partition.source, fill=None, has_missing=sampling.fill is not None)
        samples = Partition(sampling, rows).key_means or rows
    # Which samples a contamination excludes is heuristic, but without one all must count.
    yield Verification.of(
        "the readings are masks of the samples",
        readings.dtype == bool
        and readings.shape[1:] == (samples.row_count,)
        and len(readings) > 0
        and readings.any(axis=1).all()
        and (sampling.contamination or readings[-1].all()),
    )
    margins = compute_margins(samples, list(readings), sampling)
    yield Verification.of("standard errors and skews", _are_margins_close(stored, margins))
    spread = compute_spread(stored, evidence.centrality.center, serial=sampling.serial)
    spreads = (add_unseen_events(own, stored) for own in (evidence.spread, spread))
    yield Verification.of("the joint noise", _are_spreads_close(*spreads))


def _are_margins_close(stored: Margins, actual: Margins) -> bool:
    """Compare margins in units of standard errors, allowing for the rounding of the means."""
    if any(
        np.shape(value) != np.shape(getattr(actual, name)) for name, value in vars(stored).items()
    ):
        return False
    slack = _MARGIN_TOLERANCE * actual.errors + ROUNDING * np.abs(actual.centers)
    # The skew of a column that varies only by rounding is arbitrary.
    skew_slack = 8 * divide_or_zero(slack, actual.errors)
    return bool(
        np.all(np.abs(stored.centers - actual.centers) <= slack)
        and np.all(np.abs(stored.errors - actual.errors) <= slack)
        and np.all(np.abs(np.asarray(stored.terms) - actual.terms) <= slack[:, None])
        and np.all(np.abs(stored.skews - actual.skews) <= skew_slack)
        and np.allclose(stored.dofs, actual.dofs, _MARGIN_TOLERANCE, _MARGIN_TOLERANCE)
        and np.allclose(np.asarray(stored.counts), np.asarray(actual.counts), _MARGIN_TOLERANCE, 0)
        and np.array_equal(np.asarray(stored.key_codes), np.asarray(actual.key_codes))
    )


def _are_spreads_close(stored: Spread, actual: Spread) -> bool:
    """Compare two spreads of the same margins. A factor is unique only up to a rotation."""
    if stored.factor.shape[1:] != actual.factor.shape[1:]:
        return False
    # Two Gram matrices that agree on the rows of both factors are equal.
    probes = np.vstack([stored.factor, actual.factor]).T
    own, other = (spread.factor.T @ (spread.factor @ probes) for spread in (stored, actual))
    # The tails are shares of order 1, and may be 0 but for rounding.
    floors = {"errors": 0, "dof": 0, "bias": 0, "column_tails": 1, "length_tail": 1}
    return np.allclose(own, other, _MARGIN_TOLERANCE, _MARGIN_TOLERANCE) and all(
        np.shape(value := getattr(stored, name)) == np.shape(expected := getattr(actual, name))
        and np.allclose(value, expected, _MARGIN_TOLERANCE, _MARGIN_TOLERANCE * floor)
        for name, floor in floors.items()
    )
