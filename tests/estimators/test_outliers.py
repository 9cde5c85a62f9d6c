"""`estimate` with a contamination."""

import math

import numpy as np
import pytest
import scipy.stats

import sdpmean as sm
from sdpmean._estimators.outliers.projections import compute_normal_scores
from tests.generators import DISTRIBUTIONS, measure_far_cluster_error
from tests.references import norm


def test_estimate_forty_percent_outliers_are_dropped(rng):
    X = rng.normal(size=(300, 5))
    X[:120] = [1e6, 0, 0, 0, 0]
    fit = sm.estimate(X, contamination=0.4)
    np.testing.assert_array_equal(fit.weights == 0, np.arange(300) < 120)
    assert fit.intervals().standard_error == pytest.approx(np.full(5, 180**-0.5), rel=0.2)


@pytest.mark.parametrize("contamination", [0.05, 0.3])
def test_estimate_rare_flags_leave_budget_for_outliers(rng, contamination):
    X = np.hstack([rng.normal(size=(2000, 10)), rng.random((2000, 30)) < 0.01])
    X[:100, 0] += 20
    fit = sm.estimate(X, contamination=contamination)
    np.testing.assert_allclose(fit.location, X[100:].mean(axis=0), atol=1e-3)


def test_estimate_distant_cluster_in_mixed_table_has_small_error():
    seeds = [*range(25), 116, 143, 186, 391, 547, 1547]
    seeds += [1_000_510, 1_000_848, 1_000_933, 1_000_964]
    assert max(measure_far_cluster_error(np.random.default_rng(seed))[1] for seed in seeds) < 1


@pytest.mark.parametrize("rate", [0.057, 0.01])
def test_estimate_flag_with_any_seed_equals_rate(rate):
    x = np.random.default_rng(0).random(50_000) < rate
    for seed in range(4):
        assert sm.estimate(x, contamination=0.05, rng=seed).location[0] == pytest.approx(x.mean())


@pytest.mark.parametrize("rate", [0.057, 0.053, 0.02])
def test_intervals_ambiguous_rows_contain_sample_mean(rate):
    x = 7.0 * (np.random.default_rng(0).random(50_000) < rate)
    fit = sm.estimate(x, contamination=0.05)
    assert fit.intervals().low[0] < x.mean() < fit.intervals().high[0]
    assert fit.confidence_set().contains([x.mean()])
    assert len(np.unique(fit.weights[x > 0].round(12))) == 1


def test_estimate_clean_rows_are_kept(rng):
    wide = np.random.default_rng(75).normal(size=(25, 10_000))
    assert sm.estimate(wide, contamination=0.2).diagnostics.dropped <= 1
    small = [sm.estimate(rng.normal(size=(30, 3)), contamination=0.2) for _ in range(40)]
    assert np.mean([fit.diagnostics.dropped for fit in small]) < 1
    classes = np.eye(50)[rng.integers(50, size=2000)]
    np.testing.assert_allclose(sm.estimate(classes, contamination=0.2), classes.mean(axis=0))


@pytest.mark.parametrize(
    ("distribution", "mean", "n", "contamination"),
    [("normal", 0, 30, 0.2), ("exponential", 1, 30, 0.2), ("lognormal", np.exp(0.5), 100, 0.1)],
)
def test_confidence_set_overstated_contamination_covers_mean(
    rng, distribution, mean, n, contamination
):
    samples = getattr(rng, distribution)(size=(100, n, 3))
    sets = [sm.estimate(X, contamination=contamination).confidence_set() for X in samples]
    assert np.mean([region.contains(np.full(3, mean)) for region in sets]) >= 0.9


@pytest.mark.parametrize(("n", "contamination"), [(3_000_000, 1e-6), (200_000, 1e-3), (500, 0.02)])
def test_estimate_excess_outliers_drops_within_budget(rng, n, contamination):
    X, outlier_count = rng.pareto(2.5, (n, 2)), round(n * contamination)
    X[: 4 * outlier_count + 20] += 30 + 30 * rng.random((4 * outlier_count + 20, 2))
    dropped = sm.estimate(X, contamination=contamination).diagnostics.dropped
    assert dropped <= math.ceil(outlier_count + 3 * math.sqrt(outlier_count))


def test_estimate_competing_groups_drops_most_harmful_first(rng):
    X = rng.normal(size=(2000, 4))
    X[:180, 0] += 9
    X[180:260, 1] += 500
    fit = sm.estimate(X, contamination=0.09)
    assert not fit.weights[180:260].any()


def test_estimate_outliers_outside_pilot_are_dropped(rng):
    X = rng.normal(size=(1_000_000, 4))
    X[:40], X[40:50] = 1e7, 200
    for source in (X, np.array_split(X, 9)):
        fit = sm.estimate(source, contamination=4e-5)
        assert (norm(fit) < 0.005, fit.diagnostics.dropped) == (True, 50)


def test_compute_normal_scores_with_and_without_ties_matches_scipy(rng):
    columns = np.array([rng.normal(size=500), rng.poisson(3, 500), rng.normal(size=500).round(1)])
    expected = scipy.stats.norm.ppf((scipy.stats.rankdata(columns, axis=1) - 0.5) / 500)
    np.testing.assert_allclose(compute_normal_scores(columns), expected, atol=1e-12)


def test_estimate_cluster_seen_only_in_ranks_is_dropped_outside_pilot(rng):
    latent = rng.normal(size=(60_000, 20))
    latent[:6000] += 1.5
    is_dropped = sm.estimate(np.exp(2 * latent), contamination=0.1).weights == 0
    assert is_dropped[:6000].mean() > 0.95
    assert is_dropped[6000:].mean() < 0.01


def test_estimate_tied_group_above_stated_share_is_dropped_as_ambiguous(rng):
    X = rng.normal(size=(1000, 2))
    X[:74] = [1000.0, 0]
    fit = sm.estimate(X, contamination=0.05)
    assert not fit.weights[:74].any()
    assert fit.intervals().high[0] > 74


@pytest.mark.parametrize("distribution", ["lognormal(1.5)", "shared lognormal"])
def test_estimate_overstated_contamination_on_skewed_rows_bounds_error(rng, distribution):
    samples = [DISTRIBUTIONS[distribution](rng, 2000, 5) for _ in range(20)]
    errors = np.median(
        [[norm(sm.estimate(X, contamination=e)) for e in (0, 0.2)] for X in samples], 0
    )
    assert errors[1] < 3 * errors[0]


def test_estimate_repeated_code_is_outlier_where_distinct_values_are_ambiguous(rng):
    x = rng.exponential(size=2000)
    x[:2] = 14 * x.max()
    assert sm.estimate(x, contamination=0.005).dropped.tolist() == [0, 1]
    x[0] *= 1.01
    assert not len(sm.estimate(x, contamination=0.005).dropped)


def test_estimate_cluster_inside_shell_of_clean_rows_is_dropped(rng):
    X = rng.normal(size=(1000, 50))
    X[:200] = 4 / np.sqrt(50) + 0.01 * X[:200]
    assert set(range(200)) <= set(sm.estimate(X, contamination=0.2).dropped)


@pytest.mark.parametrize("row_count", [300, 3000, 100_000])
@pytest.mark.parametrize(("share", "shift"), [(0.1, 7), (0.1, 10), (0.03, 14)])
def test_estimate_shifted_copy_in_one_column_is_dropped(rng, row_count, share, shift):
    X, bad_count = rng.normal(size=(row_count, 5)), int(share * row_count)
    X[:bad_count, 0] += shift
    location = sm.estimate(X, contamination=0.1).location
    assert location[0] == pytest.approx(X[bad_count:, 0].mean(), abs=0.03)


def test_estimate_smooth_tail_across_columns_is_filtered(rng):
    X = rng.normal(size=(2000, 50))
    X[:200] += rng.uniform(0, 1.5, (200, 1))
    clean_mean = X[200:].mean(axis=0)
    error = norm(sm.estimate(X, contamination=0.1).location - clean_mean)
    assert error < 0.4 * norm(X.mean(axis=0) - clean_mean)


@pytest.mark.parametrize("case", ["rounded copy", "jittered counts"])
def test_estimate_blurred_lattice_drops_no_rows(rng, case):
    if case == "rounded copy":
        prices = rng.lognormal(size=50_000)
        X = np.column_stack([prices, np.round(1.1 * prices, 2)])
    else:
        X = rng.poisson(3, 5000) + 0.01 * rng.normal(size=5000)
    assert len(sm.estimate(X, contamination=0.05).dropped) == 0


def test_estimate_cluster_beyond_blurred_lattice_is_dropped(rng):
    x = rng.poisson(3, 5000) + 0.01 * rng.normal(size=5000)
    x[:200] = rng.normal(25, 0.1, 200)
    np.testing.assert_array_equal(sm.estimate(x, contamination=0.05).dropped, np.arange(200))
