import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import sdpmean as sm
from tests.references import MEAN_METHODS

SHAPES = ["ball", "ellipsoid", "box"]


@pytest.mark.parametrize("degenerate", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_confidence_set_support_constraints_and_contains_agree(X, rng, shape, degenerate):
    if degenerate:
        X[:, 2], X[:, 3] = 7.0, X[:, 0] + X[:, 1]
    region, v = sm.estimate(X).confidence_set(shape=shape), rng.normal(size=4)
    mu, w = cp.Variable(4), cp.Variable(4)
    highest = cp.Problem(cp.Maximize(v @ mu), region.constraints(mu)).solve(solver="CLARABEL")
    lowest = cp.Problem(cp.Maximize(region.worst_case(w)), [w == v]).solve(solver="CLARABEL")
    assert region.interval(v) == pytest.approx((lowest, highest), abs=1e-6)
    assert region.support(w).is_convex()
    edge = (mu.value - region.center) * (region.scales > 0)
    assert region.contains(region.center + 0.99 * edge)
    assert not region.contains(region.center + 1.01 * edge)
    if degenerate and shape == "ellipsoid":
        assert not region.contains(region.center + np.array([0, 0, 0, 0.3]))


def test_confidence_set_gaussian_rows_approximates_hotelling(rng):
    X = rng.normal(size=(2000, 3)) @ np.array([[1, 0, 0], [0.9, 0.1, 0], [0, 0, 1e-4]])
    region = sm.estimate(X).confidence_set()
    for v in (*np.eye(3), np.array([1, -9, 0])):
        expected = np.sqrt(scipy.stats.chi2.ppf(0.95, 3) * np.var(X @ v) / 2000)
        assert region.support(v) - v @ region.center == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("method", MEAN_METHODS)
def test_confidence_set_heavy_tails_covers_mean(rng, method, skewed):
    covered = []
    for _ in range(60):
        X = rng.lognormal(size=(1000, 3)) - np.exp(0.5) if skewed else rng.standard_t(3, (1000, 3))
        fit = method(X)
        covered.append([fit.confidence_set(shape=shape).contains(np.zeros(3)) for shape in SHAPES])
    assert np.min(np.mean(covered, axis=0)) >= 0.88
    assert fit.confidence_set(shape="ball").radius < 1


def test_difference_set_unequal_arms_covers_and_adds_variances(rng):
    covered = 0
    for _ in range(60):
        a, b = sm.estimate(rng.normal(size=(900, 2))), sm.estimate(1 + rng.normal(size=(100, 2)))
        region = b.difference_set(a, shape="ball")
        covered += region.contains([1, 1])
    assert covered >= 53
    assert region.radius == pytest.approx(2.45 * np.sqrt(1 / 900 + 1 / 100), rel=0.35)


def test_confidence_set_variance_bounds_give_proven_ball(X):
    fit = sm.estimate(X)
    region = fit.confidence_set(0.99, trace=12, lambda_max=3)
    assert (region.kind, region.shape, fit.confidence_set().kind) == (
        "proven",
        "ball",
        "calibrated",
    )
    assert region.radius == pytest.approx(fit.error_bound(trace=12, lambda_max=3))
    assert fit.confidence_set(0.9, trace=12, lambda_max=3).radius < region.radius


def test_confidence_set_labelled_columns_are_matched(X):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(d=2.0)
    fit = sm.estimate(frame)
    assert fit.confidence_set().contains(fit.to_pandas()[::-1])
    assert "d: the sample shows no noise" in str(fit)
    with pytest.raises(ValueError, match="same columns"):
        fit.difference_set(sm.estimate(frame[list("bacd")]))


@pytest.mark.parametrize("options", [{"level": 95}, {"shape": "cube"}, {"lambda_max": -1}])
def test_confidence_set_invalid_option_error_names_parameter(X, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sm.estimate(X).confidence_set(**options)


def test_confidence_set_constant_column_has_zero_error():
    X = np.random.default_rng(0).standard_t(2.5, (1000, 6))
    X[:, 2] = 0
    fits = sm.estimate(X), sm.estimate(X[X[:, 0].argsort()])
    assert [fit.confidence_set().half_widths[2] for fit in fits] == [0, 0]
    assert fits[0].confidence_set().radius == pytest.approx(fits[1].confidence_set().radius)


def test_confidence_set_rare_categories_covers(rng):
    rates = np.geomspace(1, 0.002, 40)
    rates /= rates.sum()
    samples = [np.eye(40)[rng.choice(40, 1000, p=rates)] for _ in range(30)]
    for shape in ("ellipsoid", "box"):
        assert (
            np.mean([sm.estimate(X).confidence_set(shape=shape).contains(rates) for X in samples])
            > 0.9
        )


@pytest.mark.parametrize("shape", ["ellipsoid", "box"])
def test_confidence_set_constant_column_beside_rare_counts_covers_missed_event(rng, shape):
    rates, sizes = np.array([0.004, 0.004, 0.0005]), np.array([30, 50, 40])
    samples = 7 + sizes * (rng.random((40, 1000, 3)) < rates)
    fits = [sm.estimate(X) for X in samples if X[:, 2].max() == 7]
    assert len(fits) > 15
    assert np.mean([f.confidence_set(shape=shape).contains(7 + sizes * rates) for f in fits]) > 0.9


def test_confidence_set_serial_radius_is_smooth_in_row_count(rng):
    X = rng.normal(size=(900, 20)) + rng.normal(size=(900, 1))
    counts = np.arange(400, 901, 100)
    radii = [sm.estimate(X[:n], serial=True).confidence_set().radius for n in counts] * np.sqrt(
        counts
    )
    assert radii.max() < 1.4 * radii.min()


@pytest.mark.parametrize("serial", [False, True])
def test_confidence_set_column_with_three_cells_raises(X, serial):
    X[4:, 0] = np.nan
    assert sm.estimate(X, nan_policy="cells", serial=serial).confidence_set().scales.all()
    X[3, 0] = np.nan
    with pytest.raises(ValueError, match="4 cells per column"):
        sm.estimate(X, nan_policy="cells", serial=serial).confidence_set()
