import tracemalloc

import numpy as np
import pytest

import sdpmean as sm
from tests.generators import ATTACKS, CLEAN_DISTRIBUTIONS, DISTRIBUTIONS, make_cluster
from tests.references import norm, with_cluster


@pytest.mark.parametrize(
    ("distribution", "max_ratio"), [("Gaussian", 1.05), ("t(2.1)", 0.6), ("shared lognormal", 1.15)]
)
def test_estimate_any_tail_bounds_error_over_sample_mean(rng, distribution, max_ratio):
    samples = [DISTRIBUTIONS[distribution](rng, 1000, 20) for _ in range(20)]
    errors = np.mean([(norm(sm.estimate(X)), norm(X.mean(axis=0))) for X in samples], axis=0)
    assert errors[0] < max_ratio * errors[1]


def test_estimate_small_skewed_column_is_unbiased(rng):
    returns = rng.standard_t(4.5, size=20_000)
    fit = sm.estimate(np.column_stack([returns, 1e-6 * np.abs(returns)]))
    assert fit.location[1] == pytest.approx(1e-6 * np.abs(returns).mean(), rel=0.01)


def test_estimate_gross_outliers_are_reported(X):
    X[[7, 99, 200]] = 1e12
    X[3] = np.nan
    fit = sm.estimate(X, nan_policy="omit")
    assert np.flatnonzero(fit.weights == 0).tolist() == [6, 98, 199]
    assert set(fit.diagnostics.suspects[:3]) == {7, 99, 200}
    assert fit.diagnostics.shift > 1e9
    assert "rows dropped: 3;" in str(fit)
    assert "1 more omitted" in str(fit)


@pytest.mark.parametrize("distribution", CLEAN_DISTRIBUTIONS)
@pytest.mark.parametrize(("outlier_count", "distance"), [(0, 0), (100, 10), (200, 1000), (400, 10)])
def test_estimate_tight_cluster_matches_clean_error(rng, distribution, outlier_count, distance):
    X = CLEAN_DISTRIBUTIONS[distribution](rng)
    X[:outlier_count] = make_cluster(rng, X[:outlier_count], distance)
    fit = sm.estimate(X, contamination=0.2)
    assert norm(fit) < 1.15 * norm(X[outlier_count:].mean(axis=0))
    assert fit.verify(X)


def test_estimate_cluster_in_low_variance_direction_is_dropped(rng):
    X = CLEAN_DISTRIBUTIONS["eigenvalues 1/i"](rng)
    X[:200] = make_cluster(rng, X[:200], 2.28)
    assert not sm.estimate(X, contamination=0.2).weights[:200].any()


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize(("share", "distance"), [(0.05, 8), (0.2, 4), (0.2, 30)])
def test_estimate_any_attack_has_bounded_error(rng, attack, share, distance):
    X, outlier_count = CLEAN_DISTRIBUTIONS["Gaussian"](rng), int(2000 * share)
    X[:outlier_count] = ATTACKS[attack](rng, X[:outlier_count], distance)
    assert (
        norm(sm.estimate(X, contamination=0.2).location - X[outlier_count:].mean(axis=0))
        < 2 * share**0.5
    )


def test_estimate_more_rows_than_pilot_drops_outliers(rng):
    X = with_cluster(rng, 300_000, 5, 30_000, 8)
    X[-8:] = 1e7
    fit = sm.estimate(X, contamination=0.2)
    assert norm(fit) < 0.015
    assert fit.verify(X)
    assert norm(fit) < fit.error_bound(trace=5, lambda_max=1) < 10


def test_estimate_wide_data_bounds_peak_memory(rng):
    X = with_cluster(rng, 100, 20_000, 10, 400)
    tracemalloc.start()
    fit = sm.estimate(X, contamination=0.2)
    assert fit.confidence_set().contains(np.zeros(20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * X.nbytes
    assert norm(fit) < 1.05 * norm(X[10:].mean(axis=0))


@pytest.mark.parametrize(("n", "d"), [(1000, 1), (200, 400), (30_000, 3)])
@pytest.mark.parametrize("share", [0.38, 0.45])
def test_estimate_cluster_near_half_of_rows_is_dropped(rng, n, d, share):
    X = with_cluster(rng, n, d, int(share * n), 200)
    assert norm(sm.estimate(X, contamination=0.45)) < 2 * np.sqrt(d / n) + 0.1


def test_estimate_balanced_flags_drops_no_rows(rng):
    assert sm.estimate(rng.random((2000, 5)) < 0.5, contamination=0.2).diagnostics.dropped == 0


@pytest.mark.parametrize(
    ("n", "d", "outlier_count", "contamination"), [(2000, 2, 3, 0), (200, 60, 20, 0.1)]
)
def test_estimate_mixed_scales_drops_outliers_in_small_column(
    rng, n, d, outlier_count, contamination
):
    X = rng.normal(size=(n, d))
    X[:, 0] *= 1e9
    X[:outlier_count, -1] = 1e4
    assert abs(sm.estimate(X, contamination=contamination).location[-1]) < 0.25


def test_estimate_tied_rows_keeps_events_and_drops_gross_outliers():
    X = np.zeros(2000)
    X[10:12] = 1
    assert sm.estimate(X).location[0] == pytest.approx(0.001)
    X[:3] = 1e12
    assert sm.estimate(X).location[0] == pytest.approx(0.001, rel=0.01)


@pytest.mark.parametrize(("n", "rate"), [(50, 0.15), (100, 0.15), (1000, 0.01), (1000, 0.003)])
def test_estimate_rare_one_sided_jumps_keeps_coverage_and_accuracy(rng, n, rate):
    samples = rng.normal(size=(200, n)) + 20 * ((rng.random((200, n)) < rate) - rate)
    fits = [sm.estimate(x) for x in samples]
    assert np.mean([fit.confidence_set().contains([0]) for fit in fits]) >= 0.88
    assert norm(fits) < 1.25 * norm(samples.mean(axis=1))


def test_intervals_lazy_fit_skips_certificate_solve(X, monkeypatch):
    monkeypatch.setattr("sdpmean._estimators.pipeline.solve_certificate", None)
    fit = sm.estimate(X)
    assert (fit.intervals().standard_error > 0).all()
    assert fit.error_bound(trace=100) > 0
    with pytest.raises(TypeError, match="not callable"):
        _ = fit.certificate


def test_estimate_mean_beyond_range_of_standard_units_equals_weighted_mean(rng):
    x = 1e-300 * rng.normal(size=1000)
    x[:100] = 1e200
    fit = sm.estimate(x)
    assert fit.location[0] == pytest.approx(1e199)
    assert fit.weights @ x == pytest.approx(1e199)
