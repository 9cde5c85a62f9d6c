"""The inequality, against reference values, its derivation and worst-case distributions."""

import numpy as np
import pytest
import scipy.stats

import sdpmean as sm
from sdpmean._bounds.kurtosis import plan_kurtosis_radius, plan_lower_tail
from sdpmean._bounds.proven import compute_binomial_bound, compute_weight_sums
from sdpmean._bounds.theorem import LEAST_C, Design, Inequality, Sums
from sdpmean._bounds.variance import VarianceBound, compute_cauchy_schwarz_radius
from sdpmean.certificates.spectral import Weighting
from tests.generators import make_hard_distributions
from tests.references import norm


def make_design(n, corrupted=0):
    return Design(np.ones(n), n, corrupted)


def make_sums(n, kept, top, trace, corrupted=0):
    return Sums(n - kept, kept, kept, top**0.5, trace**0.5, clean_mass=kept - corrupted)


@pytest.mark.parametrize(("a", "c"), LEAST_C.items())
def test_least_c_is_valid_and_within_one_percent(a, c):
    z = np.concatenate([-np.geomspace(1e-3, 100, 20_000), np.geomspace(1e-3, 1e3, 20_000)])
    assert np.all(z - c * z**2 <= np.log1p(z + a * z**2) + 1e-16)
    assert np.any(z - 0.99 * c * z**2 > np.log1p(z + a * z**2))


@pytest.mark.parametrize(
    ("n", "kept", "top_s", "trace_s", "o", "top", "trace", "delta", "a", "c", "beta", "expected"),
    [
        (1000, 1000, 1000, 20_000, 0, 1, 20, 0.05, 1 / 3, 1 / 6, 1800, 0.2195),
        (2000, 1800, 2700, 180_000, 200, 1, 100, 0.05, 0.5, 0.15, 4000, 1.860),
        (37, 32, 5, 20, 0, 0.1, 0.5, 0.01, 1 / 3, 1 / 6, 3, 0.5578),
    ],
)
def test_compute_radius_matches_reference_values(
    n, kept, top_s, trace_s, o, top, trace, delta, a, c, beta, expected
):
    inequality = Inequality(make_design(n, o), -np.log(delta), a, c, beta)
    radius = inequality.compute_radius(make_sums(n, kept, top_s, trace_s), top, trace)
    assert radius.item() == pytest.approx(expected, rel=2e-3)


def test_solve_roots_matches_numerical_integration(rng):
    """Integrate each side over the posterior numerically, so that no term can be omitted."""
    k, o, top, trace, log_term, a, c, beta, z = 60, 2, 1.3, 1.3, 2.0, 0.5, 0.2, 40.0, 1.1
    sizes, weights = rng.integers(1, 9, k), rng.random(k) ** 0.1
    masses, x = sizes / sizes.mean(), rng.normal(size=(k, 1)) / 2 - 0.1 * sizes[:, None]
    design, weighting = Design(masses, 17.0, o), Weighting.measure(x, sizes, weights, np.zeros(1))
    sums = compute_weight_sums(
        design, weights, weighting.deviation, norm(weighting.scales), norm(weighting.lean)
    )
    radius = (
        Inequality(design, log_term, a, c, beta).solve_roots(sums, top, trace, np.array([z])).item()
    )

    posterior = scipy.stats.truncnorm(-z, np.inf, z / beta**0.5, beta**-0.5)
    divergence = posterior.expect(
        lambda t: posterior.logpdf(t) - scipy.stats.norm.logpdf(t, 0, beta**-0.5), ub=3
    )
    f, h = -np.log(1 - 1 / (4 * a)), 1 / (4 * c)
    upper_side = a * 17.0 * top * posterior.moment(2) + divergence + log_term + o * (f + h)

    def integrate_lower_side(sign):
        def evaluate_terms(t):
            y = t * masses * (sign * (x[:, 0] - weighting.offset[0]) + radius)
            return weights @ (y - c * y**2) - f * (1 - weights).sum()

        return posterior.expect(evaluate_terms, ub=3)

    assert min(integrate_lower_side(1), integrate_lower_side(-1)) == pytest.approx(
        upper_side, rel=1e-6
    )


@pytest.mark.parametrize("name", make_hard_distributions(100))
def test_error_bound_rare_spikes_holds_at_level(rng, name):
    draw, contamination = make_hard_distributions(100)[name]
    ratios = []
    for _ in range(60):
        X = draw(rng)
        fit = sm.audit(X, [X.mean()], delta=0.3, contamination=contamination)
        ratios.append(norm(fit) / fit.error_bound(trace=1))
    assert 0.05 < np.quantile(ratios, 0.7) < 1


def test_variance_bound_event_probabilities_sum_to_delta():
    bound = VarianceBound(make_design(500), 0.1, 4.0)
    markov = (bound.compute_markov_radius(make_sums(500, 500, 0, 0), 4.0) ** -2 * 4.0).item()
    total = np.exp(-bound.main.log_term) + 32 * np.exp(-bound.fallback.log_term) + markov
    assert total == pytest.approx(0.1)
    assert np.exp(-bound.main.log_term) > 0.097


@pytest.mark.parametrize("corrupted", [0, 20])
def test_compute_worst_case_radius_covers_every_smaller_covariance(rng, corrupted):
    n, d = 1000, 50
    bound = VarianceBound(make_design(n, corrupted), 0.05, d**0.5)
    sums = make_sums(n, n, 1.2 * n, 9 * n, corrupted)
    worst, radii = bound.compute_worst_case_radius(sums, 1.5, 12.0, d), []
    for top in [1.5, *1.5 * 10 ** rng.uniform(-6, 0, 40)]:
        trace = min(12.0, top * d ** (1 if top == 1.5 else rng.random()))
        scale = np.sqrt(top * trace / d**0.5)
        grid = bound.fallback.rescale(scale * 4.0 ** np.arange(32)[:, None, None])
        events = bound.main.rescale(scale), grid
        theorem = min(event.compute_radius(sums, top, trace).min() for event in events)
        radii.append(min(theorem, bound.compute_markov_radius(sums, trace)))
    assert max(radii) <= worst * (1 + 1e-3) <= 1.1 * max(radii)


@pytest.mark.parametrize("corrupted", [0, 4])
def test_plan_lower_tail_single_spike_is_valid_and_near_sharp(corrupted):
    n, kurtosis, delta = 1000, 10, 0.016
    variance_floor, drop_cost = plan_lower_tail(make_design(n, corrupted), delta, n * kurtosis)
    # The worst distribution has one spike, and dropped and replaced rows are taken from that.
    spike_count = scipy.stats.binom.ppf(delta, n, 1 / kurtosis)
    for dropped_count in (0, 10):
        quantile = kurtosis * (spike_count - corrupted - dropped_count)
        assert 0.5 * quantile < variance_floor - drop_cost * dropped_count <= quantile
    if not corrupted:
        assert variance_floor / n == pytest.approx(1 - np.sqrt(20 * np.log(62.5) / n))


def test_plan_kurtosis_radius_is_fixed_point_including_error():
    n, d, design = 400, 3, make_design(400)
    sums = make_sums(n, n, 1.1 * n, 3 * n)
    t = plan_kurtosis_radius(design, 0.05, n * 10, d)(sums)
    divisor = plan_lower_tail(design, 0.05 * 0.08, n * 10)[0] / n
    top, trace = (1.1 + t * t) / divisor, (3 + t * t) / divisor
    bound = VarianceBound(design, 0.05 * (1 - 2 * 0.08), d**0.5)
    expected = bound.compute_worst_case_radius(sums, top, trace, d)
    assert expected <= t * 1.002 <= 1.02 * expected


def test_compute_cauchy_schwarz_radius_identical_clean_units_is_attained():
    x = np.repeat([0.0, 1.0], [990, 10])
    sums = make_sums(1000, 1000, 1000 * x.var(), 1000 * x.var(), 10)
    assert (
        x.mean()
        <= compute_cauchy_schwarz_radius(make_design(1000, 10), sums, 0.0)
        <= 1.01 * x.mean()
    )


@pytest.mark.parametrize(
    ("trials", "probability"), [(3, 0.5), (100, 0.01), (40_000, 0.3), (0, 0.2)]
)
def test_compute_binomial_bound_is_valid_and_near_sharp(trials, probability):
    bound = compute_binomial_bound(trials, probability, 1e-3)
    distribution = scipy.stats.binom(trials, probability)
    assert distribution.isf(1e-3) <= bound <= min(distribution.isf(1e-5), trials)
