"""What a solution of a weighted program proves about the plain program on any n - o rows."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.least_squares import compute_predictions, compute_residuals
from sdpmean._utils.linalg import TINY, compute_norm, divide_or_zero, make_cache_slices
from sdpmean._utils.validation import check_number
from sdpmean.certificates.aggregate import AggregateCertificate
from sdpmean.certificates.eigenvalue import compute_top_eigenvalue
from sdpmean.certificates.verification import Verification

# A recomputed number may exceed its claim by this share of the gradients' spread.
_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class ProgramCertificate:
    """Weights on the rows, the spread of their gradients, and how nearly optimal the solution is.

    Its bounds hold for every set of n - o rows. For a regression, gradients and distances are in
    coordinates in which the weighted design has the identity as its second moment.

    Attributes
    ----------
    weights : ndarray of shape (n,)
        Non-negative, with sum 1.
    corrupted_count : int
        The number o of rows that may be arbitrary.
    spread : float
        A bound on the weighted gradients' standard deviation along any direction.
    residual : float
        A bound on the norm of the weighted Lagrangian's gradient at the solution.
    gap : float
        The constraints' complementarity gap, in the units of the loss.
    digest : str
        The SHA-256 hash of the rows.
    """

    weights: Array
    corrupted_count: int
    spread: float
    residual: float
    gap: float
    digest: str

    @property
    def factor(self) -> float:
        """sqrt(1/a - 1), where a is the least weight shared with an even mix of n - o rows."""
        return AggregateCertificate(self.weights, self.corrupted_count, self.spread).factor

    def bound_excess_loss(self, spread: float, distance: float) -> float:
        """Bound how much lower the objective on any n - o rows can be than at the solution.

        Parameters
        ----------
        spread : float
            A bound on the standard deviation of those rows' gradients along every direction.
        distance : float
            A bound on the distance from the solution to the feasible point that it is compared to.

        Returns
        -------
        float
            ``(factor * (self.spread + spread) + residual) * distance + gap``.
        """
        distance = check_number("distance", distance, 0, math.inf)
        return self._bound_gradient(spread) * distance + self.gap

    def bound_distance(self, spread: float, curvature: float) -> float:
        """Bound the distance from a feasible solution to the minimiser on any n - o rows.

        Parameters
        ----------
        spread : float
            A bound on the standard deviation of those rows' gradients along every direction.
        curvature : float
            A lower bound on the eigenvalues of the Hessian of those rows' objective.

        Returns
        -------
        float
            With no gap, ``(factor * (self.spread + spread) + residual) / curvature``.
        """
        curvature = check_number("curvature", curvature, 0, math.inf)
        slope = self._bound_gradient(spread)
        return (slope + math.hypot(slope, 2 * math.sqrt(curvature * self.gap))) / (2 * curvature)

    def check_claims(self, recomputed: ProgramCertificate) -> Verification:
        """Compare this certificate with one that was computed again.

        Parameters
        ----------
        recomputed : ProgramCertificate
            From the rows, and the result's weights and solution.

        Returns
        -------
        Verification
            Truthy only if the weights are the same, and no claim is too small.
        """
        checks = Verification.of(
            "the weights are those of the certificate",
            self.weights.shape == recomputed.weights.shape
            and np.allclose(self.weights, recomputed.weights, rtol=1e-12, atol=0)
            and 0 <= 2 * self.corrupted_count < len(self.weights),
        )
        for name in ("spread", "residual", "gap"):
            actual, claimed = getattr(recomputed, name), getattr(self, name)
            slack = _TOLERANCE * (claimed if name == "gap" else recomputed.spread)
            detail = f"it is {actual:.6g}, and {claimed:.6g} is claimed"
            checks += Verification.of(name, actual <= claimed + slack, detail)
        return checks

    def _bound_gradient(self, spread: float) -> float:
        spread = check_number("spread", spread, 0, math.inf, include_low=True)
        return self.factor * (self.spread + spread) + self.residual

    def __repr__(self) -> str:
        row_count = len(self.weights)
        return (
            f"On any {row_count - self.corrupted_count} of the {row_count} rows, the objective's "
            f"gradient at the solution is at most {self.factor:.3g} * ({self.spread:.3g} + s) + "
            f"{self.residual:.3g}, where s is the largest standard deviation of their gradients "
            "along a direction."
        )


def check_inputs(
    claim: ProgramCertificate, weights: Array, row_count: int, *data: Array
) -> Verification:
    """Check that the data is that of a certificate, with one weight per row on the simplex."""
    checks = Verification.of(
        "one weight per row, non-negative with sum 1",
        weights.shape == (row_count,) and weights.min() >= 0 and abs(weights.sum() - 1) < 1e-9,
    )
    is_same_data = compute_digest(*data) == claim.digest
    return checks + Verification.of("the rows are those of the fit", is_same_data)


def compute_digest(*arrays: Array) -> str:
    """Return the SHA-256 hash of some float64 arrays."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, "<f8"))
    return digest.hexdigest()


def compute_largest_moment(points: Array, weights: Array) -> float:
    """Return the largest weighted root mean square of the points along a direction."""
    scale = float(max(points.max(initial=0), -points.min(initial=0)))
    if not 0 < scale < math.inf:
        return 0.0 if scale == 0 else math.inf
    if not 1e-100 < scale < 1e100:  # The squares would leave the range of float64.
        return scale * compute_largest_moment(points / scale, weights)
    return math.sqrt(max(compute_top_eigenvalue(points, weights), 0))


def certify_least_squares(
    X: Array,
    y: Array,
    sample_weights: Array,
    weights: Array,
    coefficients: Array,
    corrupted_count: int,
    basis: Array,
) -> ProgramCertificate:
    """Certify coefficients for the mean of the losses ``sample_weights * residuals**2 / 2``.

    `basis` is the first result of `factor_design` for these weights.
    """
    # A sample weight is a part of its row's loss, so the certificate has the remaining factor.
    shares = divide_or_zero(weights, sample_weights)
    shares /= shares.sum()
    with np.errstate(over="ignore", invalid="ignore"):
        residuals = np.where(weights > 0, compute_residuals(X, y, coefficients) * sample_weights, 0)
    scale, roots = float(np.abs(residuals).max(initial=TINY)), np.sqrt(shares)
    factors = roots * residuals / scale
    mean, moment = np.zeros(basis.shape[1]), np.zeros((basis.shape[1],) * 2)
    for rows in make_cache_slices(X):
        with np.errstate(over="ignore", invalid="ignore"):
            part = compute_predictions(X[rows], basis)
        part[weights[rows] == 0] = 0
        part *= factors[rows, None]
        mean += roots[rows] @ part
        moment += part.T @ part
    variance = np.linalg.eigvalsh(moment - np.outer(mean, mean)).max(initial=0)
    spread, residual = scale * math.sqrt(variance), scale * compute_norm(mean)
    digest = compute_digest(X, y, sample_weights)
    return ProgramCertificate(shares, corrupted_count, spread, residual, 0.0, digest)
