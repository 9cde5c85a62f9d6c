"""From a stated assumption and a fit's certificates, to proven sets and intervals."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from sdpmean._bounds.betting import prove_difference_limits, prove_range_limits, widen_range
from sdpmean._bounds.columns import prove_kurtosis_limits, prove_variance_limits
from sdpmean._bounds.ellipsoid import (
    compute_directional_shape,
    prove_covariance_ellipsoid,
    prove_kurtosis_ellipsoid,
    require_semidefinite,
)
from sdpmean._bounds.proven import (
    build_design,
    build_member_design,
    compute_weight_inflation,
    make_unbounded_error,
    prove_kurtosis_radius,
    prove_variance_radius,
    read_variance_bounds,
)
from sdpmean._bounds.theorem import Design
from sdpmean._data.conversion import read_square, read_vector
from sdpmean._typing import Array, Columns
from sdpmean._utils.validation import check_flag, check_number
from sdpmean.certificates.columns import ColumnCertificate
from sdpmean.certificates.spectral import MAX_CORRELATED_COLUMNS, SpectralCertificate
from sdpmean.results.confidence import ConfidenceSet
from sdpmean.results.evidence import Evidence
from sdpmean.results.formatting import get_column_name
from sdpmean.results.intervals import Intervals

# The shapes that each assumption proves. The first is the default.
_SHAPES = {
    "trace": ("ball", "box"),
    "lambda_max": ("ball", "box"),
    "covariance": ("ellipsoid", "ball", "box"),
    "kurtosis": ("ball", "ellipsoid", "box"),
    "value_range": ("box",),
}
# A proven p-value is one of these or 1 - level, since each costs another set of intervals.
_P_VALUES = (0.5, 0.2, 0.1, 0.05, 0.01, 1e-3, 1e-5)

# From a failure probability to each column's lower and upper limit.
type Limits = Callable[[float], tuple[Array, Array]]


def prove_set(
    evidence: Evidence,
    get_proof: Callable[[], SpectralCertificate | None],
    center: Array,
    names: Columns,
    level: float,
    shape: str | None,
    assumptions: dict[str, object],
    homoscedastic: bool,
) -> ConfidenceSet:
    """Return a proven set. A box needs no spectral certificate, so that is not always read."""
    chosen, delta, d, axes = _choose_shape(shape, assumptions), 1 - level, len(center), None
    trace, lambda_max, covariance, kurtosis, value_range = map(assumptions.get, _SHAPES)
    inflation, variances = _choose_inflation(evidence, homoscedastic), None
    if covariance is not None:
        covariance = read_square(covariance, "covariance", d, names)
        require_semidefinite(covariance)
        variances = inflation * covariance.diagonal()
    elif trace is not None or lambda_max is not None:
        variances = np.full(d, inflation * read_variance_bounds(trace, lambda_max, d)[0])

    if chosen == "box":
        low, high = _make_limits(evidence, names, kurtosis, value_range, variances)(delta / d)
        _require_finite(low, high, names, evidence)
        scales = np.maximum(np.abs(center - low), np.abs(high - center))
    elif chosen == "ball":
        if covariance is not None:
            trace, lambda_max = covariance.trace(), np.linalg.eigvalsh(covariance)[-1]
        bounds = trace, lambda_max, kurtosis
        scales = np.full(d, prove_radius(evidence, get_proof(), delta, *bounds, homoscedastic))
    elif covariance is None:
        scales, axes = _prove_kurtosis_ellipsoid(evidence, d, delta, kurtosis)
    else:
        matrix = covariance if shape is None else compute_directional_shape(covariance, delta)
        proof = _require(get_proof())
        scales, axes = prove_covariance_ellipsoid(
            proof, evidence.sampling, delta, inflation * covariance, matrix
        )
    return ConfidenceSet(center, scales, axes, chosen, "proven", level, names)


def _choose_shape(shape: str | None, assumptions: dict[str, object]) -> str:
    """Return the shape to prove from the one assumption that is not None, or raise."""
    given = [name for name, value in assumptions.items() if value is not None]
    if len(given) > 1 and given != ["trace", "lambda_max"]:
        raise ValueError(f"give one assumption alone, not {' and '.join(given)}")
    if shape is not None and shape not in _SHAPES[given[0]]:
        usable = " or ".join(name for name, shapes in _SHAPES.items() if shape in shapes)
        raise ValueError(f"shape={shape!r} cannot be proved from {given[0]}: give {usable}")
    return shape or _SHAPES[given[0]][0]


def prove_radius(
    evidence: Evidence,
    proof: SpectralCertificate | None,
    delta: float,
    trace: object,
    lambda_max: object,
    kurtosis: object,
    homoscedastic: bool,
) -> float:
    """Return the radius of a proven ball about the location."""
    sampling = evidence.sampling
    if (kurtosis is None) == (trace is None and lambda_max is None):
        raise ValueError("give either kurtosis, or trace and lambda_max or one of those")
    if kurtosis is not None:
        return prove_kurtosis_radius(_require(proof), sampling, delta, _check_kurtosis(kurtosis))
    center = proof.center if proof else evidence.centrality.center
    top, total = read_variance_bounds(trace, lambda_max, len(center))
    if proof is None and (bound := evidence.centrality_bound):
        total = total if trace is None else float(cast("float", trace))
        return bound.radius(evidence.centrality, sampling, top, total, delta)
    inflation = _choose_inflation(evidence, homoscedastic)
    return prove_variance_radius(
        _require(proof), sampling, delta, inflation * top, inflation * total
    )


def _choose_inflation(evidence: Evidence, homoscedastic: bool) -> float:
    is_homoscedastic = check_flag("homoscedastic", homoscedastic)
    return 1.0 if is_homoscedastic else compute_weight_inflation(evidence.sampling)


def _prove_kurtosis_ellipsoid(
    evidence: Evidence, d: int, delta: float, kurtosis: object
) -> tuple[Array, Array]:
    """Return the scales and axes of the ellipsoid of (4.4), from a kurtosis alone."""
    sampling, bound = evidence.sampling, _check_kurtosis(kurtosis)
    sampling.require_provable()
    if sampling.bad:
        raise ValueError(
            f"with contamination={sampling.contamination}, kurtosis proves no ellipsoid, since the "
            "rows that shape it may be corrupted: give covariance=, or shape='box' or 'ball'"
        )
    if d > MAX_CORRELATED_COLUMNS or sampling.independent < 2:
        raise ValueError(
            f"a proven ellipsoid needs at least 2 rows and at most {MAX_CORRELATED_COLUMNS} "
            f"columns, and X has {sampling.independent} and {d}: use shape='box' or 'ball'"
        )
    return prove_kurtosis_ellipsoid(_require(evidence.split_proof or None), sampling, delta, bound)


def _make_limits(
    evidence: Evidence,
    names: Columns,
    kurtosis: object,
    value_range: object,
    variances: Array | None = None,
) -> Limits:
    """Return the function that proves each column's limits from the one assumption given."""
    if kurtosis is not None and value_range is not None:
        raise ValueError("give one assumption alone, not kurtosis and value_range")
    columns, design = _get_column_proof(evidence)
    if variances is not None:
        return lambda delta: prove_variance_limits(columns, design, delta, np.sqrt(variances))
    if value_range is not None:
        bounds = _read_value_range(value_range, evidence, names)
        return lambda delta: prove_range_limits(columns, design, delta, bounds)
    values = _read_per_column(kurtosis, "kurtosis", len(columns.origin), names, None)
    _check_kurtosis(values.min())
    return lambda delta: prove_kurtosis_limits(columns, design, delta, values)


def _make_comparison_limits(
    own: Evidence,
    other: Evidence,
    names: Columns,
    kurtosis: object,
    value_range: object,
    relative: bool,
) -> Limits:
    """Return the function that proves limits for one mean less another, or for the lift."""
    first, second = (_make_limits(arm, names, kurtosis, value_range) for arm in (own, other))
    own_keys, other_keys = own.sampling.key_codes, other.sampling.key_codes
    is_paired = (
        own_keys is not None and other_keys is not None and np.isin(own_keys, other_keys).any()
    )
    if value_range is not None and not (is_paired or relative):
        samples = _get_column_proof(own), _get_column_proof(other)
        bounds = _read_value_range(value_range, own, names)
        return lambda delta: prove_difference_limits(*samples, delta, bounds)

    def combine_limits(delta: float) -> tuple[Array, Array]:
        """Combine two intervals by the union bound, which holds under any dependence."""
        ends, baselines = np.array(first(delta / 2)), np.array(second(delta / 2))
        if not relative:
            return ends[0] - baselines[1], ends[1] - baselines[0]
        # Away from a baseline of 0, the lift is monotone in each mean.
        has_sign = (baselines[0] > 0) | (baselines[1] < 0)
        with np.errstate(all="ignore"):
            corners = ends[:, None] / np.abs(baselines) - np.sign(baselines)
        low = np.where(has_sign, np.fmin.reduce(corners, axis=(0, 1)), -np.inf)
        return low, np.where(has_sign, np.fmax.reduce(corners, axis=(0, 1)), np.inf)

    return combine_limits


def prove_intervals(
    calibrated: Intervals,
    arms: tuple[Evidence, ...],
    kurtosis: object,
    value_range: object,
    relative: bool = False,
) -> Intervals:
    """Return the intervals of one fit or of a comparison, proven if there is an assumption."""
    if kurtosis is None and value_range is None:
        return calibrated
    center, delta, names = calibrated.estimate, 1 - calibrated.level, calibrated.columns
    if len(arms) == 1:
        limits = _make_limits(arms[0], names, kurtosis, value_range)
    else:
        limits = _make_comparison_limits(arms[0], arms[1], names, kurtosis, value_range, relative)
    low, high = limits(delta)
    if not relative:
        _require_finite(low, high, names, min(arms, key=lambda arm: arm.sampling.effective))
    low, high = np.fmin(low, center), np.fmax(high, center)
    # A column stops at the first interval that holds 0, so no level needs a correction.
    p_value, is_rejected = np.ones(len(center)), np.ones(len(center), bool)
    others = (p for p in _P_VALUES if not math.isclose(p, delta))
    for value in sorted([delta, *others], reverse=True):
        lower, upper = (low, high) if value == delta else limits(value)
        is_rejected &= (np.minimum(lower, center) > 0) | (np.maximum(upper, center) < 0)
        p_value[is_rejected] = value
        if not is_rejected.any():
            break
    return replace(calibrated, low=low, high=high, p_value=p_value, kind="proven")


def _require[T](certificate: T | None) -> T:
    if certificate is None:
        raise ValueError(
            "this fit comes from a file of format 1 or 2, which holds no proof of this kind: "
            "call sdpmean.audit(X, fit.location)"
        )
    return certificate


def _require_finite(low: Array, high: Array, names: Columns, evidence: Evidence) -> None:
    if (is_unbounded := ~(np.isfinite(low) & np.isfinite(high))).any():
        name = get_column_name(names, int(np.argmax(is_unbounded)))
        assumption = f"the kurtosis or variance given for {name}"
        design, alternative = _get_column_proof(evidence)[1], "value_range=, or trace= for a ball,"
        raise make_unbounded_error(assumption, design, evidence.sampling, alternative)


def _check_kurtosis(kurtosis: object) -> float:
    return check_number("kurtosis", kurtosis, 1, math.inf, include_low=True)


def _get_column_proof(evidence: Evidence) -> tuple[ColumnCertificate, Design]:
    sampling = evidence.sampling
    sampling.require_provable()
    columns = _require(evidence.column_proof)
    if columns.sizes is None:
        return columns, build_member_design(sampling)
    return columns, build_design(sampling, columns.sizes, sampling.delta)[0]


def _read_per_column(value: object, name: str, d: int, names: Columns, unit: str | None) -> Array:
    """Read one number for all columns, or one for each."""
    if isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not bool")
    if getattr(value, "ndim", 1) == 0 or np.isscalar(value):
        return read_vector(value, name, 1, None, unit).repeat(d)
    return read_vector(value, name, d, names, unit)


def _read_value_range(
    value_range: object, evidence: Evidence, names: Columns
) -> tuple[Array, Array]:
    """Return each column's range, unless more units lie outside it than may be corrupted."""
    if not isinstance(value_range, tuple | list | np.ndarray) or len(value_range) != 2:
        raise TypeError(f"value_range must be a pair (low, high): got {value_range!r}")
    columns, sampling = _require(evidence.column_proof), evidence.sampling
    d = len(columns.origin)
    low, high = (
        _read_per_column(end, "value_range", d, names, sampling.unit) for end in value_range
    )
    if not np.all(low < high):
        j = int(np.argmin(low < high))
        raise ValueError(f"value_range must have low < high: got ({low[j]:g}, {high[j]:g})")
    is_refuted = columns.refutes_range(*widen_range(columns, (low, high)), sampling.bad)
    if is_refuted.any():
        j = int(np.argmax(is_refuted))
        has_rows = sampling.keys is None and (columns.sizes is None or sampling.unit_name == "rows")
        subject = "values" if has_rows else "key or block means"
        raise ValueError(
            f"{get_column_name(names, j)} has {subject} from {columns.lower[0, j]} to "
            f"{columns.upper[0, j]}, and more lie outside value_range=({low[j]}, {high[j]}) than "
            f"the {sampling.bad} that contamination={sampling.contamination:g} allows"
        )
    return low, high
