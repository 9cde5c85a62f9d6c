"""The public parts of the slab estimators, anchors and polytopes."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.optimize

import sdpmean as sm
from tests.references import SLAB_METHODS, norm, with_cluster


def test_net_many_directions_are_isotropic():
    net = sm.slabs.net(3, 20_000, rng=1)
    np.testing.assert_allclose(np.linalg.norm(net, axis=1), 1)
    np.testing.assert_allclose(net.T @ net / 20_000, np.eye(3) / 3, atol=0.01)
    np.testing.assert_array_equal(net, sm.slabs.net(3, 20_000, rng=1))


@pytest.mark.parametrize(
    ("method", "bounds"),
    [
        (sm.trimmed_mean, sm.slabs.trimmed_bounds),
        (sm.directional_mean, sm.slabs.directional_bounds),
    ],
)
@pytest.mark.parametrize("contamination", [0, 0.02])
def test_search_public_bounds_match_estimator(X, method, bounds, contamination):
    net = 3 * sm.slabs.net(4, 60)
    fit = method(X, directions=net, contamination=contamination, anchor=np.zeros(4))
    rule = fit.evidence.slabs
    start, floor = (np.ldexp(rule.scale, level) for level in (rule.top, rule.floor))
    family = bounds(X, net, contamination=contamination)
    certificate = sm.slabs.search(net, family, start=start, floor=floor)
    assert len(certificate.history) == len(fit.certificate.history)
    np.testing.assert_allclose(
        [certificate.lower, certificate.upper], [fit.certificate.lower, fit.certificate.upper]
    )
    assert norm(sm.slabs.search(net, family).center - X.mean(axis=0)) < 0.3


def test_bounds_half_widths_match_documentation(X):
    net = np.eye(4)
    psi = sm.slabs.directional_variance(X, net, contamination=0.02)
    lower, upper = sm.slabs.directional_bounds(X, net, contamination=0.02)(0.25)
    np.testing.assert_allclose(
        (upper - lower) / 2, 0.25 + np.sqrt(psi) * (np.sqrt(2 * np.log(100) / 300) + 0.06)
    )
    lower, upper = sm.slabs.directional_bounds(X, net, variances=np.zeros(4))(0.25)
    np.testing.assert_allclose(upper - lower, 0.5)
    lower, upper = sm.slabs.trimmed_bounds(X, net)(1e4)
    np.testing.assert_allclose((upper - lower) / 2, 2 * (4 * 6 / 300) * 1e4)
    np.testing.assert_allclose((upper + lower) / 2, X.mean(axis=0))


def test_tournament_bounds_surround_medians_of_projections(X):
    points, net = X[:21], 3 * sm.slabs.net(4, 20)
    bounds = sm.slabs.tournament_bounds(points, net)
    medians = np.median(points @ net.T, axis=0)
    np.testing.assert_allclose(bounds(0.5), [medians - 1.5, medians + 1.5])
    assert sm.slabs.search(net, bounds).history


def test_directional_variance_gross_outliers_are_ignored(rng):
    X, net = rng.normal(size=(4000, 2)) * [1, 5], np.array([[2.0, 0], [1, 1]])
    X[:2] = [[1e9], [-1e9]]
    np.testing.assert_allclose(sm.slabs.directional_variance(X, net), [4, 26], rtol=0.1)


def test_search_moving_slabs_are_intersected():
    def get_moving_bounds(q):
        return [q - 0.2 * q], [q + 0.2 * q]

    certificate = sm.slabs.search([[1.0]], get_moving_bounds, start=1, floor=1e-3)
    assert [(step.level, step.feasible) for step in certificate.history] == [(0, True), (-1, False)]
    assert (
        certificate.lower,
        certificate.upper,
        certificate.empty_lower,
        certificate.empty_upper,
    ) == pytest.approx((0.8, 1.2, 0.8, 0.6))


def test_search_conflict_or_floor_stops():
    def get_disjoint_bounds(rho):
        return [-np.inf, 3 - rho], [rho, np.inf]

    certificate = sm.slabs.search([[1.0], [1.0]], get_disjoint_bounds, start=16)
    assert [step.width for step in certificate.history] == [16, 8, 4, 2, 1]
    np.testing.assert_allclose(certificate.farkas, [-0.5, 0.5])
    assert (
        sm.slabs.search([[1.0], [1.0]], get_disjoint_bounds, start=12, floor=3).history[-1].width
        == 3
    )
    for options, message in [
        ({"start": 1}, "larger"),
        ({"start": 4, "floor": 5}, "floor"),
        ({}, "start"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sm.slabs.search([[1.0], [1.0]], get_disjoint_bounds, **options)


@pytest.mark.parametrize("method", SLAB_METHODS)
@pytest.mark.parametrize("contamination", [0, 0.05])
def test_slab_estimator_distant_anchor_is_corrected(rng, method, contamination):
    X = with_cluster(rng, 2000, 5, round(2000 * contamination), 1000)
    fit = method(X, contamination=contamination, anchor=np.full(5, 1e4))
    assert norm(fit) < 0.15 + 2.5 * np.sqrt(contamination)
    assert fit.verify(X)
    assert fit.diagnostics.distance == pytest.approx(norm(fit.location - 1e4))
    slabs, binding = fit.certificate, fit.diagnostics.binding
    products = slabs.directions[binding] @ fit.location
    slacks = np.minimum(products - slabs.lower[binding], slabs.upper[binding] - products)
    assert len(binding)
    assert slacks.max() < 1e-6
    assert "binding slabs moved the answer" in str(fit)


def test_summary_feasible_anchor_reports_no_binding_slab(rng):
    X = with_cluster(rng, 2000, 5, 100, 1000)
    fit = sm.directional_mean(X, contamination=0.05)
    assert "no slab was binding" in str(fit)
    np.testing.assert_array_equal(fit.diagnostics.anchor, sm.estimate(X, contamination=0.05))
    unanchored = sm.directional_mean(X, contamination=0.05, anchor="slabs")
    assert (unanchored.diagnostics.source, norm(unanchored) < 0.4) == ("slabs", True)
    with pytest.raises(ValueError, match="anchor"):
        sm.trimmed_mean(X, anchor="median")


@pytest.mark.parametrize("method", SLAB_METHODS)
@pytest.mark.parametrize("is_degenerate", [False, True])
def test_polytope_numpy_and_cvxpy_forms_agree(X, rng, method, is_degenerate):
    if is_degenerate:
        X[:, 2], X[:, 3] = 7.0, X[:, 0] + 2 * X[:, 1]
    region, v = method(X).polytope(), rng.normal(size=4)
    mu, w = cp.Variable(4), cp.Variable(4)
    highest = cp.Problem(cp.Maximize(v @ mu), region.constraints(mu)).solve(solver="CLARABEL")
    lowest = cp.Problem(cp.Maximize(region.worst_case(w)), [w == v]).solve(solver="CLARABEL")
    assert region.interval(v) == pytest.approx((lowest, highest), abs=1e-6)
    if is_degenerate:
        assert region.interval([1, 2, 1, -1]) == pytest.approx((7, 7))
        assert not region.contains(region.center + np.array([0, 0, 1, 0]))
        return
    sides = (
        np.vstack([region.directions, -region.directions]),
        np.append(region.upper, -region.lower),
    )
    assert scipy.optimize.linprog(v, *sides, bounds=(None, None)).fun == pytest.approx(lowest)
    assert region.contains(region.center + 0.99 * (mu.value - region.center))
    assert not region.contains(mu.value + 1e-3 * v)
