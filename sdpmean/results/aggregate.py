"""The result of combining workers' updates."""

from dataclasses import dataclass, field

import numpy as np
from array_api_compat import array_namespace

from sdpmean._data.model_updates import ModelUpdates, Update
from sdpmean._data.update_passes import MAX_DISTANCE_RATIO, DeviceArray
from sdpmean._typing import Array
from sdpmean.certificates.aggregate import AggregateCertificate, compute_spread
from sdpmean.certificates.verification import Verification

# An upper estimate of the relative error that float32 inner products leave in the spread.
SPREAD_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Aggregate:
    """A combined update, with its certificate.

    Attributes
    ----------
    value : array, list or dict
        In the structure, types and device of one update.
    certificate : AggregateCertificate
        Bounds the error of the floating-point entries, taken together as one vector.
    rejected : dict of int to str
        The index of each invalid update, and why it is invalid.
    """

    value: Update
    certificate: AggregateCertificate
    rejected: dict[int, str] = field(default_factory=dict)

    @property
    def weights(self) -> Array:
        """One weight per update, as a NumPy array with sum 1."""
        return self.certificate.weights

    def verify(self, updates: Update) -> Verification:
        """Recompute the value and the spread from the updates, with no solver.

        Parameters
        ----------
        updates : matrix or sequence
            The updates that were combined. Generators must be created again.

        Returns
        -------
        Verification
            Truthy only if every check holds.
        """
        weights, claim = self.weights, self.certificate
        try:
            source = ModelUpdates(updates, claim.faulty)
            source.reject(self.rejected)
            arrays = source.read_arrays(self.value)
        except ValueError as error:
            return Verification.of("enough updates are valid", False, str(error))
        checks = Verification.of(
            "one weight per update, non-negative with sum 1",
            weights.shape == (source.worker_count,)
            and weights.min() >= 0
            and abs(weights.sum() - 1) < 1e-12,
        )
        if not checks:
            return checks
        gram = source.grams[0][:-1, :-1]
        usable = source.workers[source.is_valid & (gram.diagonal() <= MAX_DISTANCE_RATIO**2)]
        checks += Verification.of(
            "invalid and far updates have no weight", not np.delete(weights, usable).any()
        )
        if not checks:
            return checks
        weights = weights[source.workers]
        spread = source.radius * compute_spread(gram, weights)
        detail = f"it is {spread:.6g}, and {claim.spread:.6g} is claimed"
        checks += Verification.of("spread", spread <= claim.spread * (1 + SPREAD_TOLERANCE), detail)
        is_equal = len(arrays) == len(source.layers) and all(
            _is_close(arrays.get(path), expected, SPREAD_TOLERANCE * spread)
            for path, expected in source.combine_layers(weights)
        )
        return checks + Verification.of("the value is the weighted mean", is_equal)

    def __repr__(self) -> str:
        reduced = np.flatnonzero(self.weights < 0.5 * self.weights.max()).tolist()
        lines = [
            f"Aggregate of {len(self.weights)} updates; under half weight: {reduced or 'none'}",
            *(f"Worker {worker} {reason}." for worker, reason in self.rejected.items()),
            str(self.certificate),
        ]
        return "\n".join(lines)


def _is_close(actual: DeviceArray, expected: DeviceArray, tolerance: float) -> bool:
    if actual is None or actual.shape != expected.shape:
        return False
    xp = array_namespace(expected)
    if xp.all(actual == expected):
        return True
    if not tolerance or not xp.isdtype(expected.dtype, "real floating"):
        return False
    dtype = xp.result_type(expected.dtype, xp.float32)
    # Scaled first, since the squares of extreme errors would leave the dtype's range.
    with np.errstate(all="ignore"):
        error = (xp.astype(actual, dtype) - xp.astype(expected, dtype)) / tolerance
        return bool(xp.sum(error**2) <= 1)
