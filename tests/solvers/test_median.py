import tracemalloc
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse

import sdpmean as sm
from tests.references import BACK_ENDS, median_in_long_double, norm


def make_triangle(degrees):
    half = np.radians(degrees) / 2
    return np.array([[0, 0], [np.cos(half), np.sin(half)], [np.cos(half), -np.sin(half)]])


def compute_fermat_point(degrees):
    half = np.radians(degrees) / 2
    return [np.cos(half) - np.sin(half) / np.sqrt(3), 0]


@pytest.mark.parametrize("solver", BACK_ENDS)
@pytest.mark.parametrize(
    ("points", "weights", "expected", "tolerance"),
    [
        ([[0, 0], [1, 0], [0, 1]], None, [(3 - np.sqrt(3)) / 6] * 2, 1e-9),
        ([[0, 0], [1, 0], [-1, 0.5]], None, [0, 0], 0),
        (make_triangle(119.9), None, compute_fermat_point(119.9), 1e-9),
        (make_triangle(120.1), None, [0, 0], 0),
        ([[0, 0], [1, 0.1], [1, -0.1], [1, 0], [-3, 0]], None, [1 - 0.1 / np.sqrt(3), 0], 1e-9),
        ([0, 0, 0, 10, 20], None, [0], 0),
        ([0, 10, 20], [3, 1, 1], [0], 0),
        ([[0, 0], [1, 0], [0, 1], [9e99, 9]], [1, 1, 1, 0], [(3 - np.sqrt(3)) / 6] * 2, 1e-9),
        ([[2, 5]], None, [2, 5], 0),
    ],
)
def test_median_small_cases_match_closed_form(points, weights, expected, tolerance, solver):
    fit = sm.geometric_median(points, weights=weights, solver=solver)
    assert norm(fit.location - expected) <= tolerance
    assert fit.verify(points)


def test_median_segment_of_minimisers_gives_midpoint(rng):
    assert sm.geometric_median([[0, 0], [1, 1], [2, 2], [200, 200]]).location.tolist() == [1.5, 1.5]
    values = rng.normal(size=100)
    assert sm.geometric_median(values).location[0] == pytest.approx(np.median(values), abs=1e-15)


@pytest.mark.parametrize("offset", [1, 1e6])
@pytest.mark.parametrize("shape", [(2, 3), (12, 6), (4, 20)])
def test_median_segment_beside_weightless_row_gives_midpoint(rng, shape, offset):
    positions, axes = rng.normal(size=(40, shape[0], 1)), rng.normal(size=(40, 1, shape[1]))
    lines = positions * axes + offset
    stack = np.concatenate([rng.normal(size=axes.shape), lines], axis=1)
    weights = np.arange(shape[0] + 1) > 0
    singles = [sm.geometric_median(points, weights=weights).location for points in stack]
    for locations in (singles, sm.geometric_median(stack, weights=weights).location):
        np.testing.assert_allclose(locations, np.median(lines, axis=1), rtol=0, atol=1e-8)


def make_hard_cases():
    rng = np.random.default_rng(3)
    line = rng.normal(size=(200, 1)) * rng.normal(size=10) + 1e-4 * rng.normal(size=(200, 10))
    clusters = 1e-3 * rng.normal(size=(200, 5)) + np.repeat([[0], [1]], [101, 99], axis=0)
    far, far32 = rng.normal(size=(30, 5)), rng.normal(size=(30, 5)).astype(np.float32)
    far[0], far32[15] = 1e20, 1e30
    probes_far = rng.normal(size=(31, 5))
    probes_far[[0, 15, 30]] = 1e25
    narrow = rng.normal(size=(500, 20)) * np.arange(1.0, 21) ** -3
    return [line, clusters, far, far32, probes_far, narrow]


@pytest.mark.parametrize("solver", BACK_ENDS)
@pytest.mark.parametrize("points", make_hard_cases())
def test_median_hard_cases_match_extended_precision(points, solver):
    fit = sm.geometric_median(points, solver=solver)
    reference = median_in_long_double(points, fit.location + 1e-6)
    assert norm(fit.location - reference) < 1e-9 * np.median(
        np.linalg.norm(points - reference, axis=1)
    )
    assert fit.verify(points)


@pytest.mark.parametrize("points", [make_triangle(121), make_triangle(100), make_hard_cases()[1]])
def test_median_duals_are_feasible_and_close_gap(points):
    weights = np.linspace(1, 1.01, len(points))
    fit = sm.geometric_median(points, weights=weights)
    vectors, objective = (
        fit.duals["distance"],
        weights @ np.linalg.norm(points - fit.location, axis=1),
    )
    assert norm(vectors.sum(axis=0)) < 1e-12
    assert np.all(np.linalg.norm(vectors, axis=1) <= weights * (1 + 1e-12))
    assert abs(objective - np.sum(vectors * points)) <= fit.certificate.gap + 1e-12


def test_median_formulation_matches_native(X):
    fit, model = sm.geometric_median(X), sm.formulations.geometric_median(X)
    model.problem().solve(solver="CLARABEL")
    np.testing.assert_allclose(model.variables["x"].value, fit.location, atol=1e-4)
    np.testing.assert_allclose(model.duals["distance"], fit.duals["distance"], atol=1e-3)


def test_median_formulation_accepts_expression_and_constraints():
    t = cp.Variable()
    model = sm.formulations.geometric_median([[0, 1], [4, -1]], x=cp.hstack([t, 0]))
    model.problem().solve(solver="CLARABEL")
    assert t.value == pytest.approx(2, abs=1e-3)
    model.problem([t <= 1]).solve(solver="CLARABEL")
    assert t.value == pytest.approx(1, abs=1e-5)


def test_median_verify_moved_location_fails(X):
    X[0], X[:, 3] = 1e20, 1e18
    fit = sm.geometric_median(X)
    assert fit.verify(X)
    moved = fit.location + np.array([1e-6, 0, 0, 0])
    assert not replace(fit, location=moved).verify(X)
    assert not replace(fit.certificate, center=moved).verify(X)
    assert not replace(fit.certificate, center=moved, residual=1.0, gap=0.0).verify(X)
    assert not replace(fit.certificate, center=moved * np.nan).verify(X)
    assert not fit.verify(X[1:])


def test_median_duals_modified_points_raise(X):
    fit = sm.geometric_median(X)
    X += 1
    with pytest.raises(ValueError, match="modified"):
        fit.duals["distance"]


@pytest.mark.parametrize("shape", [(3, 4, 5, 2), (2, 6, 30, 6), (2, 2, 4, 1)])
def test_median_stack_equals_loop(rng, shape):
    stack, weights = rng.standard_t(2, size=shape), rng.random(shape[:-1])
    stack[0, 0] = np.nan
    stack[1, 1, 0, 0] = np.inf
    fit = sm.geometric_median(stack, weights=weights, nan_policy="omit")
    assert np.isnan(fit.location[0, 0]).all()
    for index in list(np.ndindex(shape[:2]))[1:]:
        kept = np.isfinite(stack[index]).all(axis=1)
        single = sm.geometric_median(stack[index][kept], weights=weights[index][kept])
        np.testing.assert_allclose(fit.location[index], single.location, atol=1e-8)
    assert fit.verify(stack)
    assert fit.duals["distance"].shape == shape
    with pytest.raises(ValueError, match=r"points\[0, 0\].*row 0, column 0"):
        sm.geometric_median(stack)


@pytest.mark.parametrize("weights_shape", [(50,), (300, 50)])
def test_median_narrow_stack_converges_in_few_iterations(rng, weights_shape):
    stack, weights = rng.normal(size=(300, 50, 6)) + 1e4, rng.uniform(0.5, 1, weights_shape)
    fit = sm.geometric_median(stack, weights=weights)
    offsets = stack - fit.location[:, None]
    units = offsets / np.linalg.norm(offsets, axis=2, keepdims=True)
    gradients = (weights[..., None] * units).sum(axis=1) / weights.sum(axis=-1, keepdims=True)
    assert np.linalg.norm(gradients, axis=1).max() < 1.1e-10
    assert fit.info.iterations <= 7


def test_median_wide_stack_of_unequal_difficulty_equals_loop(rng):
    stack, weights = rng.normal(size=(12, 40, 20)), rng.uniform(0.5, 1, (12, 40))
    stack[::3] *= np.arange(1.0, 21) ** -2
    singles = [sm.geometric_median(stack[i], weights=weights[i]).location for i in range(12)]
    np.testing.assert_allclose(sm.geometric_median(stack, weights=weights), singles, atol=1e-8)


def measure_peak_memory(job):
    tracemalloc.start()
    result = job()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, size


def test_median_float32_memory_map_is_not_copied(rng, tmp_path):
    np.save(tmp_path / "wide.npy", rng.standard_normal((50, 200_000), np.float32) + 3)
    points = np.load(tmp_path / "wide.npy", mmap_mode="r")
    fit, size = measure_peak_memory(lambda: sm.geometric_median(points))
    assert size < points.nbytes / 2
    units = points - fit.location
    assert norm((units / np.linalg.norm(units, axis=1, keepdims=True)).mean(axis=0)) < 1e-9
    assert fit.verify(points)


def test_median_sparse_points_stay_sparse(rng):
    points = scipy.sparse.random_array((5000, 20_000), density=1e-3, rng=rng, format="csr")
    fit, size = measure_peak_memory(lambda: sm.geometric_median(points))
    assert size < 20e6
    assert fit.verify(points)


@pytest.mark.parametrize("weights", [[1, -1, 1], [0, 0, 0], [1, np.nan, 1], [1, 1]])
def test_median_invalid_weights_raise(weights):
    with pytest.raises(ValueError, match="weights"):
        sm.geometric_median(np.eye(3), weights=weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(30_000, 80), (300, 8000), (40, 60_000), (140, 20_000)])
def test_median_large_points_have_zero_gradient(rng, shape, dtype):
    points = rng.standard_normal(shape, dtype) * rng.uniform(1, 5, (shape[0], 1)).astype(dtype)
    points[0] *= 1e20
    fit = sm.geometric_median(points)
    offsets = points - fit.location
    assert norm((offsets / np.linalg.norm(offsets, axis=1, keepdims=True)).mean(axis=0)) < 2e-10
    assert fit.info.iterations <= (2 if shape[0] == 40 else 8)


@pytest.mark.parametrize(("scale", "far"), [(1, 1e200), (1e-160, 1), (1e-161, 1)])
def test_median_extreme_scales_are_equivariant(rng, scale, far):
    points = rng.normal(size=(40, 5))
    points[1] *= far
    expected = sm.geometric_median(np.where(np.abs(points) > 1e100, points * 1e-188, points))
    assert norm(sm.geometric_median(points * scale).location / scale - expected.location) < 1e-9


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("weights_shape", [(12,), (150, 12)])
def test_median_long_stack_with_degenerate_problems_equals_loop(rng, weights_shape, scale):
    stack, weights = rng.standard_t(2, size=(150, 12, 3)), rng.uniform(0.5, 1, weights_shape)
    stack[0] = 1
    stack[1, :9] = stack[1, 0]
    stack[2] = np.outer(rng.normal(size=12), [1, 2, 3])
    stack[3, 0] *= 1e9
    fit = sm.geometric_median(stack * scale, weights=weights)
    rows = zip(stack, np.broadcast_to(weights, (150, 12)), strict=True)
    singles = [sm.geometric_median(points, weights=row) for points, row in rows]
    np.testing.assert_allclose(fit.location / scale, [s.location for s in singles], atol=1e-7)
    np.testing.assert_allclose(fit.weights, [s.weights for s in singles], atol=1e-6)
    assert fit.verify(stack * scale)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_median_subnormal_points_are_equivariant(X, convert):
    points, expected = convert(X * 1e-315), sm.geometric_median(X)
    fit = sm.geometric_median(points)
    np.testing.assert_allclose(fit.location / 1e-315, expected.location, atol=1e-7)
    np.testing.assert_allclose(fit.duals["distance"], expected.duals["distance"], atol=1e-6)
    assert fit.verify(points)
    assert not replace(fit.certificate, center=1.01 * fit.location).verify(points)
