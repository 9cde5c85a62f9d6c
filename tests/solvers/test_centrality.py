from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest

import sdpmean as sm
from sdpmean import formulations
from tests.references import BACK_ENDS, exact_count, norm, with_cluster


def solve_model(model):
    return model.problem().solve(solver="CLARABEL")


@pytest.mark.parametrize("seed", range(5))
def test_centrality_forms_agree_and_bound_exact_count(seed):
    points = np.random.default_rng(seed).standard_t(3, size=(9, 2))
    reduced, plain, published = (
        solve_model(formulations.centrality(points, [0.1, 0], radius=1.0, form=form))
        for form in ("reduced", "plain", "hopkins")
    )
    assert reduced == pytest.approx(plain, abs=1e-5)
    assert exact_count(points - [0.1, 0], 1.0) <= plain + 1e-6 <= published + 2e-6


@pytest.mark.parametrize("fraction", [0, 0.25, 0.5, 0.9])
def test_certify_radius_matches_plain_program(rng, fraction):
    points, center = rng.standard_t(2, size=(12, 3)), np.zeros(3)
    certificate = sm.certify(points, center, fraction=fraction)
    above, below = (
        solve_model(
            formulations.centrality(points, center, radius=certificate.radius * f, form="plain")
        )
        for f in (1.0, 0.999)
    )
    assert above - 1e-5 <= int(12 * fraction) + 0.5 <= below
    assert 0.999 * certificate.radius <= certificate.lower_bound <= certificate.radius


@pytest.mark.parametrize("shape", [(25, 6), (10, 300), (15, 1)])
@pytest.mark.parametrize(("far", "scale"), [(1, 1), (1e9, 1), (1, 1e-9), (1e200, 1e50)])
def test_certify_back_ends_agree(rng, shape, far, scale):
    points = rng.normal(size=shape) * scale
    points[0] *= far
    radii = [sm.certify(points, np.zeros(shape[1]), solver=name).radius for name in BACK_ENDS]
    assert max(radii) <= 1.002 * min(radii)


@pytest.mark.parametrize(
    "change",
    [
        lambda c: {"radius": 0.999 * c.radius},
        lambda c: {"radius": 0.0},
        lambda c: {"radius": -c.radius},
        lambda c: {"radius": np.nan},
        lambda c: {"center": c.center + c.radius},
        lambda c: {"center": c.center * np.nan},
        lambda c: {"multipliers": c.multipliers / 2},
        lambda c: {"multipliers": -c.multipliers},
        lambda c: {"multipliers": c.multipliers[1:]},
        lambda c: {"theta": 1.0},
        lambda c: {"theta": c.theta / 3},
        lambda c: {"fraction": 0.3},
    ],
)
def test_verify_modified_certificate_fails(rng, change):
    points = rng.normal(size=(21, 5))
    certificate = sm.certify(points, np.zeros(5))
    assert certificate.verify(points)
    outcome = replace(certificate, **change(certificate)).verify(points)
    assert not outcome
    assert "FAILED" in repr(outcome)


def test_verify_other_points_fail(rng):
    points = rng.normal(size=(21, 5))
    certificate = sm.certify(points, np.zeros(5))
    for other in (1.01 * points, points + 1, points[:-1], points[:, 1:], points * np.nan):
        assert not certificate.verify(other)


def test_certify_majority_at_center_gives_radius_zero():
    points = np.array([[0.0, 0], [0, 0], [0, 0], [1, 2], [3, 1]])
    certificate = sm.certify(points, [0, 0])
    assert certificate.radius == 0
    assert not certificate.verify(points + np.eye(5, 2))
    assert sm.certify(points, [0, 0], fraction=0.2).radius > 1


@pytest.mark.parametrize("shape", [(19, 5), (37, 13), (151, 13)])
def test_certify_typical_points_take_few_iterations(rng, shape):
    with_few_iterations = sm.solvers.Native(max_iter=5)
    certificate = sm.certify(rng.normal(size=shape), np.zeros(shape[1]), solver=with_few_iterations)
    assert certificate.lower_bound > 0.999 * certificate.radius


def test_certify_tied_points_converge():
    points = np.repeat([[0.0], [1.0]], [20, 91], axis=0) * np.ones(6)
    assert sm.certify(points, np.zeros(6)).radius >= np.sqrt(6)


def test_sdp_mean_cluster_beats_geometric_median(rng):
    blocks = with_cluster(rng, 41, 400, 12, 40)
    fit, clean = sm.sdp_mean(blocks, blocks=41), norm(blocks[12:].mean(axis=0))
    assert norm(fit) < 1.05 * clean < 0.5 * norm(sm.geometric_median(blocks))
    descent = fit.diagnostics
    assert np.all(np.diff(descent.radii) < 0)
    assert descent.radii[-1] == fit.certificate.radius
    step = descent.centers[1] - descent.centers[0]
    assert abs(step @ descent.directions[0]) == pytest.approx(norm(step))
    assert fit.weights[:12].sum() < 0.05


def test_centrality_multipliers_agree_across_back_ends(X):
    native, *others = (
        sm.certify(X[:37], X.mean(axis=0), solver=name).multipliers for name in BACK_ENDS
    )
    for other in others:
        np.testing.assert_allclose(other, native, atol=0.05)


def test_central_region_boundary_point_is_central(rng):
    points = rng.normal(size=(15, 2))
    certificate = sm.certify(points, points.mean(axis=0))
    x, radius = cp.Variable(2), 1.5 * certificate.radius
    model = formulations.central_region(points, certificate, x=x, radius=radius)
    model.problem(penalty=-x[0]).solve(solver="CLARABEL")
    assert x.value[0] > certificate.center[0] + 0.1
    moved = replace(
        certificate, center=x.value, radius=radius, theta=model.variables["theta"].value
    )
    assert moved.verify(points)
    assert not replace(moved, center=x.value + np.array([0.05, 0])).verify(points)
    assert exact_count(points - x.value, radius) <= 7


def test_centrality_oversized_input_raises():
    with pytest.raises(ValueError, match=r"limited to 2500 blocks or 2500 columns.*estimate"):
        sm.sdp_mean(np.zeros((2501, 2501)), blocks=2501)
    with pytest.raises(ValueError, match="limited to 2500 points"):
        sm.certify(np.zeros((2501, 1)), [0])
    with pytest.raises(ValueError, match=r"CLARABEL is limited to .* use solver='native'"):
        sm.certify(np.eye(150), np.zeros(150), solver="CLARABEL")


@pytest.mark.parametrize("method", [sm.sdp_mean, sm.spectral_mean, sm.geometric_median_of_means])
def test_block_estimators_subnormal_values_are_equivariant(X, method):
    fit = method(X * 1e-315)
    np.testing.assert_allclose(fit.location / 1e-315, method(X).location, atol=1e-3)
    assert fit.verify(X * 1e-315)
