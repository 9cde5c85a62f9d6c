"""The check of a whole fit: its evidence, and what it reports of its data."""

from collections.abc import Iterator

import numpy as np

from sdpmean._data.conversion import read_table, read_unit
from sdpmean._data.partition import Partition, as_source
from sdpmean._data.row_source import Chunk
from sdpmean._typing import Array, Columns, DataLike
from sdpmean._utils.linalg import EPS, compute_column_medians
from sdpmean._utils.robust import subsample_rows
from sdpmean.certificates.centrality import CentralityCertificate
from sdpmean.certificates.median import MedianCertificate, MedianDuals
from sdpmean.certificates.spectral import TOLERANCE
from sdpmean.certificates.verification import Verification
from sdpmean.results.evidence import iterate_evidence_checks
from sdpmean.results.summary import Fit

# This many units give the medians' magnitude.
_MEDIAN_ROWS = 256


def iterate_checks(fit: Fit, X: DataLike) -> Iterator[Verification]:
    """Yield the checks of an `Estimate`, whose module imports this one, for `run_checks`."""
    certificate, evidence = fit.certificate, fit.evidence
    claims = [certificate, fit.proof, evidence and evidence.centrality]
    is_centered = all(np.array_equal(c.center, fit.location, equal_nan=True) for c in claims if c)
    yield Verification.of("the certificates are for this location", is_centered)
    if evidence is not None and certificate is not None:
        if partition := (yield from iterate_evidence_checks(evidence, X, certificate, fit.proof)):
            yield from _check_report(fit, partition)
    elif isinstance(certificate, MedianCertificate) and isinstance(fit.duals, MedianDuals):
        yield from _check_median(fit, X)
    else:
        yield Verification.of("the fit has its evidence", False)


def _check_median(fit: Fit, X: DataLike) -> Iterator[Verification]:
    certificate, points, info = fit.certificate, fit.duals.points, fit.info
    is_same = (
        np.array_equal(certificate.weights, points.weights) and certificate.omit == points.omit
    )
    yield Verification.of("the certificate has the fit's own weights", is_same)
    if info.unit and (unit := read_unit(X)):
        yield Verification.of("X has the fit's unit", unit == info.unit, unit)
    yield certificate.verify(X)
    if fit.location.ndim == 1:
        table, skips_rows = read_table(X), points.weights is not None or points.omit
        yield _verify_names(fit.columns, table.columns, len(fit.location))
        has_count = info.n_used + info.omitted == table.values.shape[0]
        yield Verification.of("the counts in info", has_count or skips_rows)


def _check_report(fit: Fit, partition: Partition) -> Iterator[Verification]:
    """Check the column names, the counts in `info`, and the duals and weights."""
    sampling, info, evidence = partition.sampling, fit.info, fit.evidence
    yield _verify_names(fit.columns, partition.columns, len(fit.location))
    expected = sampling.rows, len(partition.blocks.sizes), sampling.blocking.seed, sampling.unit
    # Format 1 did not count omitted rows, and X may be given without them.
    has_omitted_count = partition.omitted_count > 0 and fit.proof is not None
    yield Verification.of(
        "the counts in info",
        (info.n_used, info.blocks, info.seed, info.unit) == expected
        and (info.omitted == partition.omitted_count or not has_omitted_count)
        and (info.omitted == 0 or sampling.omit),
    )
    if isinstance(fit.certificate, CentralityCertificate):
        is_same = np.array_equal(fit.duals.get("margin"), fit.certificate.multipliers)
        yield Verification.of("the duals are the certificate's multipliers", is_same)
    is_weighted_mean = fit.method == "estimate" and evidence.readings is not None
    if is_weighted_mean and evidence.constraints is None and sampling.fill is None:
        yield from _check_weights(fit.weights, fit.location, partition)


def _verify_names(stored: Columns, actual: Columns, column_count: int) -> Verification:
    """Compare column names as text, which is how a file keeps dates. Unnamed data passes."""
    is_same = stored is None or (
        len(stored) == column_count and (not actual or [*map(str, stored)] == [*map(str, actual)])
    )
    return Verification.of("X has the fit's column names", is_same)


def _check_weights(weights: Array, location: Array, partition: Partition) -> Iterator[Verification]:
    """Check that the weights are a distribution over the rows, whose mean is the location."""
    source, mask = partition.source, partition.sampling.mask
    if mask is not None and np.shape(weights) == mask.shape:
        weights = weights[mask]
    has_unit_weights = np.shape(weights) == partition.units.sizes.shape
    if source is None or (has_unit_weights and len(partition.units.sizes) < source.row_count):
        source = as_source(partition.units)
        if not has_unit_weights:
            return  # An iterator's rows are no longer at hand.
    is_valid = np.shape(weights) == (source.row_count,) and weights.min() >= 0
    yield Verification.of("the weights sum to 1", is_valid and abs(weights.sum() - 1) <= TOLERANCE)

    def summarize(chunk: Chunk) -> Array:
        own = weights[chunk.rows]
        return np.stack([own @ chunk.values, own @ abs(chunk.values)])

    mean, size = source.reduce(summarize, np.add)
    # The location is summed as offsets from the medians, so it carries their rounding too.
    medians = compute_column_medians(subsample_rows(partition.units.means, _MEDIAN_ROWS))
    is_close = np.abs(mean - location) <= TOLERANCE * size + 16 * EPS * np.abs(medians)
    yield Verification.of("the location is weights @ X", is_close.all())
