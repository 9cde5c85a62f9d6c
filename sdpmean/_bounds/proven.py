"""From a spectral certificate and the user's assumption to a distance from the true mean."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import scipy

from sdpmean._bounds.kurtosis import plan_kurtosis_radius
from sdpmean._bounds.theorem import Design, Sums, Values
from sdpmean._bounds.variance import VarianceBound, compute_cauchy_schwarz_radius
from sdpmean._data.sampling import Sampling
from sdpmean._typing import Array
from sdpmean._utils.validation import check_number, derive_seed
from sdpmean.certificates.filtered import FilteredWeighting
from sdpmean.certificates.spectral import MAX_CORRELATED_COLUMNS, SpectralCertificate

# Where the units are a random sample, this share of delta bounds the corrupted ones among them.
_SAMPLING_SHARE = 0.1
# Whoever knows this seed, that of the default `rng`, can aim corrupted rows at a subsample.
_DEFAULT_SEED = derive_seed(0)


def build_design(
    sampling: Sampling, sizes: Array, delta: float, is_used: Array | slice = slice(None)
) -> tuple[Design, float]:
    """Return the design of the used units, which have these sizes, and what is left of delta."""
    corrupted = sampling.bad
    if (share := sampling.share_in_units) < 1:
        corrupted = compute_binomial_bound(corrupted, share, delta * _SAMPLING_SHARE)
        delta *= 1 - _SAMPLING_SHARE
    totals = squares = fourths = sizes
    if sampling.keys is not None or sampling.weights is not None:
        totals, squares, fourths = (sampling.sum_mass_powers(p)[is_used] for p in (1, 2, 4))
    # A unit whose size was capped scales all of its rows alike.
    masses = sizes / sizes.mean()
    variances = squares * (masses / totals) ** 2
    moments = 3 * float(variances @ variances), float(fourths @ (masses / totals) ** 4)
    return Design(masses, float(variances.sum()), corrupted, *moments), delta


def build_member_design(sampling: Sampling) -> Design:
    """Return the design whose units are all the rows or keys."""
    count, masses = sampling.independent, sampling.compute_member_masses()
    if masses is None:
        return Design(np.broadcast_to(1.0, count), count, sampling.bad, 3 * count, count)
    fourth_mass = float(np.sum(masses**4))
    return Design(masses, float(masses @ masses), sampling.bad, 3 * fourth_mass, fourth_mass)


def compute_weight_inflation(sampling: Sampling) -> float:
    """Return the factor from a bound on the table's covariance to one on the weighted terms'.

    All of the table's variance may lie in its heaviest rows, in events that the sample has missed.
    """
    masses = None if sampling.weights is None else sampling.compute_member_masses()
    return 1.0 if masses is None else float(masses.max() ** 2 / np.mean(masses**2))


def compute_binomial_bound(trials: int, probability: float, delta: float) -> int:
    """Return what a binomial count, or a hypergeometric one, exceeds with probability <= delta.

    This inverts Chernoff's bound, which Hoeffding showed to hold without replacement too.
    """

    def is_unlikely(count: int) -> bool:
        share = count / trials
        rates = scipy.special.rel_entr([share, 1 - share], [probability, 1 - probability])
        return bool(trials * rates.sum() >= -math.log(delta))

    counts = range(math.floor(trials * probability) + 1, trials + 1)
    return counts.start + bisect_left(counts, True, key=is_unlikely) - 1


def compute_weight_sums(design: Design, weights: Array, *norms: float) -> Sums:
    """Return what the theorem needs of these weights, given the norms of their moments."""
    masses, clean_count = weights * design.masses, len(weights) - design.corrupted
    clean_mass = np.partition(masses, clean_count - 1)[:clean_count].sum()
    sums = Sums((1 - weights).sum(), masses.sum(), masses @ design.masses, *norms)
    return sums._replace(clean_mass=clean_mass)


def read_variance_bounds(trace: object, lambda_max: object, d: int) -> tuple[float, float]:
    """Return the top eigenvalue and the trace, each tightened by the other; one may be None."""
    top, total = (
        math.inf if value is None else check_number(name, value, 0, math.inf, include_low=True)
        for name, value in (("lambda_max", lambda_max), ("trace", trace))
    )
    return min(top, total), min(total, d * top)


def prove_variance_radius(
    proof: SpectralCertificate,
    sampling: Sampling,
    delta: float,
    top: float,
    trace: float,
    whitening: Array | None = None,
) -> float:
    """Return the radius under bounds that were fixed before the data was seen."""
    design, delta, candidates = _measure_proof(proof, sampling, delta, whitening)
    if top == 0:
        is_refuted = not design.corrupted and all(sums.root_trace > 0 for sums in candidates)
        radius = _minimize_radius(candidates, partial(compute_cauchy_schwarz_radius, design))
    else:
        bound, scale = VarianceBound(design, delta, trace / top), math.sqrt(top)
        is_refuted = all(bound.is_refuted(sums.divide_by(scale)) for sums in candidates)
        radius = _minimize_radius(
            candidates, lambda sums: scale * bound.compute_radius(sums.divide_by(scale))
        )
    if is_refuted:
        raise ValueError(
            "the rows vary far more than these bounds on the covariance allow: give them in "
            "the data's units squared, or state a contamination"
        )
    return radius


def prove_adaptive_radius(
    proof: SpectralCertificate,
    sampling: Sampling,
    choose_bounds: Callable[[float, float], tuple[float, float]],
) -> tuple[float, float, float]:
    """Return a radius, and the roots of a top eigenvalue and a trace under which it holds.

    `choose_bounds` gives those, both positive, from their values under the first weights.
    """
    design, delta, candidates = _measure_proof(proof, sampling, sampling.delta)
    first, d = candidates[0], len(proof.center)
    root = math.sqrt(design.variance * (1 - first.dropped_count / len(design.masses)))
    root_top, root_trace = choose_bounds(first.root_top / root, first.root_trace / root)
    bound, trace = VarianceBound(design, delta, math.sqrt(d)), (root_trace / root_top) ** 2

    def compute_radius(sums: Sums) -> float:
        return root_top * bound.compute_worst_case_radius(sums.divide_by(root_top), 1, trace, d)

    return _minimize_radius(candidates, compute_radius), root_top, root_trace


def prove_kurtosis_radius(
    proof: SpectralCertificate,
    sampling: Sampling,
    delta: float,
    kurtosis: float,
    whitening: Array | None = None,
    is_used: Array | slice = slice(None),
) -> float:
    """Return the radius under a bound on the kurtosis, for a proof about the used units."""
    design, delta, candidates = _measure_proof(proof, sampling, delta, whitening, is_used)
    fourth_moment = design.bound_fourth_moment(kurtosis)
    compute_radius = plan_kurtosis_radius(design, delta, fourth_moment, len(proof.center))
    radius = _minimize_radius(candidates, compute_radius)
    if math.isinf(radius):
        raise make_unbounded_error(
            f"kurtosis={kurtosis:g}", design, sampling, "trace= and lambda_max="
        )
    return radius


def make_unbounded_error(
    assumption: str, design: Design, sampling: Sampling, alternative: str
) -> ValueError:
    """Return the error for an assumption from which these units prove no bound."""
    cause = "there are too few of them"
    if design.corrupted:
        cause += f", or contamination={sampling.contamination} is too large"
    return ValueError(
        f"{assumption} proves no bound from these {len(design.masses)} units, since {cause}: "
        f"give {alternative} instead"
    )


def _measure_proof(
    proof: SpectralCertificate,
    sampling: Sampling,
    delta: float,
    whitening: Array | None = None,
    is_used: Array | slice = slice(None),
) -> tuple[Design, float, list[Sums]]:
    """Return the design, what is left of delta, and the sums of each weighting; or raise."""
    sampling.require_provable()
    if filters := cast("tuple[FilteredWeighting, ...]", proof.filters):
        design, candidates = build_member_design(sampling), []
        for kept in filters:
            dropped_count = len(design.masses) * (1 - kept.weights[0])
            clean_mass = kept.mass - design.corrupted * design.masses.max()
            norms = kept.upper_bounds(proof, whitening)
            candidates.append(Sums(dropped_count, kept.mass, kept.square_mass, *norms, clean_mass))
        return design, delta, candidates
    is_public_subsample = sampling.share_in_units < 1 and sampling.blocking.seed == _DEFAULT_SEED
    if is_public_subsample and len(proof.center) > MAX_CORRELATED_COLUMNS:
        raise ValueError(
            f"with a contamination and over {MAX_CORRELATED_COLUMNS} columns this proof rests on "
            "a subsample, which the default rng makes predictable: fit again with a private rng"
        )
    design, delta = build_design(sampling, proof.sizes, delta, is_used)
    if 2 * design.corrupted >= len(proof.sizes):
        raise ValueError(
            f"contamination={sampling.contamination} is too close to a half for a proof: it "
            f"could corrupt {design.corrupted} of the {len(proof.sizes)} units sampled"
        )
    candidates = [
        compute_weight_sums(design, weighting.weights, *weighting.upper_bounds(proof, whitening))
        for weighting in proof.weightings
    ]
    return design, delta, candidates


def _minimize_radius(candidates: list[Sums], compute_radius: Callable[[Sums], Values]) -> float:
    return float(min(sums.offset + compute_radius(sums) for sums in candidates))
