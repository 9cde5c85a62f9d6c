from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest

import sdpmean as sm
from sdpmean.solvers._drivers.projection import project_onto_constraints

POINT, ERRORS = np.array([1.0, 2.0, 3.0]), np.array([0.1, 0.2, 0.05])
UNITS = np.array([1e8, 1, 1e-3])
# Each set is written for a mean m whose columns are multiplied by u, and excludes POINT * u.
SETS = {
    "box": lambda m, u: [m >= 1.5 * u, m <= np.array([np.inf, 2.5, 2.5]) * u],
    "simplex": lambda m, u: [cp.sum(m / u) == 1, m >= 0],
    "norm": lambda m, u: [cp.norm(m / u) <= 1],
    "norm1": lambda m, u: [cp.norm1(m / u) <= 2],
    "square": lambda m, u: [cp.square(m) <= 2 * u**2],
    "quad_form": lambda m, u: [cp.quad_form(m, np.diag(u**-2.0)) <= 4],
    "seventh_power": lambda m, u: [cp.power(m, 7) <= 30 * u**7],
    "logarithm": lambda m, u: [cp.sum(cp.log(m)) >= 3 + np.log(u).sum()],
    "power_cone": lambda m, u: [cp.PowCone3D(*(m / u), 0.3)],
    "power_cone_nd": lambda m, u: [cp.PowConeND((m / u)[:2], (m / u)[2], np.array([0.3, 0.7]))],
    "eigenvalue": lambda m, u: [cp.lambda_max(cp.diag(m / u) + np.ones((3, 3))) <= 4],
}


@pytest.mark.parametrize("name", SETS)
def test_projection_mixed_units_matches_unit_scale_reference(name):
    mean = cp.Variable(3)
    objective = cp.Minimize(cp.sum_squares((mean - POINT) / (10 * ERRORS)))
    cp.Problem(objective, SETS[name](mean, np.ones(3))).solve(solver="CLARABEL")
    location, _, certificate = project_onto_constraints(
        POINT * UNITS, lambda m: SETS[name](m, UNITS), ERRORS * UNITS
    )
    np.testing.assert_allclose(location / UNITS, mean.value, atol=2e-4)
    assert certificate.verify(location)
    assert not certificate.verify(location + 1e-4 * (POINT * UNITS - location))


def test_projection_inactive_constraints_return_point(rng):
    for _ in range(10):
        point = rng.uniform(0.1, 5, 3) * UNITS
        location, duals, _ = project_onto_constraints(
            point, lambda m: [m >= 0, cp.norm(m / UNITS) <= 99], ERRORS * UNITS
        )
        np.testing.assert_array_equal(location, point)
        assert not any(dual.any() for dual in duals)


def test_projection_bounds_hold_exactly_with_duals_in_user_units():
    point, scales = np.array([-1, 2, -3]) * UNITS, ERRORS * UNITS
    location, (dual,), certificate = project_onto_constraints(point, lambda m: m >= 0, scales)
    assert np.all(location >= 0)
    np.testing.assert_allclose(location / UNITS, [0, 2, 0], atol=1e-9)
    np.testing.assert_allclose(dual * UNITS, [100, 0, 1200], atol=1e-5)
    for violation in np.diag(1e-5 * scales)[[0, 2]]:
        assert not certificate.verify(location - violation)


def test_projection_sum_moves_columns_in_proportion_to_variance():
    scales = np.array([1, 0.1, 1e-3])
    location, (dual,), _ = project_onto_constraints(POINT, lambda m: cp.sum(m) == 1, scales)
    assert dual == pytest.approx(5 / (scales @ scales))
    np.testing.assert_allclose((POINT - location) / scales**2, dual, rtol=1e-6)


@pytest.mark.parametrize(("limit", "expected"), [(9, 3), (2, 2)])
def test_projection_auxiliary_variable_has_user_units(limit, expected):
    a = cp.Variable()
    location, _, certificate = project_onto_constraints(
        POINT + 1e9, lambda m: [m[2] == a, a <= limit + 1e9], ERRORS
    )
    assert (a.value - 1e9, location[2] - 1e9) == pytest.approx((expected, expected), abs=1e-4)
    assert not replace(certificate, auxiliary=certificate.auxiliary - 1).verify(location)


@pytest.mark.parametrize(
    ("scales", "constraints", "expected"),
    [
        ([0, 1, 1], lambda m: [cp.sum(m) == 2, m >= 0, m[0] >= 1], [1, 0, 1]),
        ([0, 1, 1], lambda m: [cp.sum(m) == 10, m[1:] <= 4], [2, 4, 4]),
        ([0, 0, 0], lambda m: [m <= 2], [1, 2, 2]),
        ([np.inf, 1, 1], lambda m: [cp.sum(m) <= 2], [-3, 2, 3]),
        ([np.inf, 1, 0], lambda m: [m >= 0, m[1] <= 1], [1, 1, 3]),
    ],
)
def test_projection_zero_and_infinite_scales_set_priority(scales, constraints, expected):
    location, _, certificate = project_onto_constraints(POINT, constraints, np.array(scales, float))
    np.testing.assert_allclose(location, expected, atol=1e-5)
    assert certificate.verify(location)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (lambda m: [m >= 1, m <= 0], "admit no point"),
        (lambda m: [m[2] >= 1e-3, m[2] <= 0.999e-3], "admit no point"),
        (lambda m: [m[0] >= np.inf], "admit no point"),
        (lambda m: [cp.norm(m) >= 1], "convex"),
        (lambda m: [cp.FiniteSet(m[0], [1, 2])], "FiniteSet"),
        (lambda m: [m[0] == cp.Variable(integer=True)], "integer"),
        (lambda m: [True], "must be a CVXPY constraint"),
        (lambda m: None, "must be a CVXPY constraint"),
        ([], "must be a function"),
    ],
)
def test_projection_invalid_constraints_raise(constraints, message):
    with pytest.raises((ValueError, TypeError), match=message):
        project_onto_constraints(POINT * UNITS, constraints, ERRORS * UNITS)


def test_projection_unfinished_solve_raises(monkeypatch):
    monkeypatch.setattr("sdpmean.solvers._drivers.projection._SETTINGS", {"max_iter": 1})
    with pytest.raises(sm.SolverError, match="nearest"):
        project_onto_constraints(POINT, lambda m: [cp.norm(m) <= 1], ERRORS)


def test_estimate_constraints_give_nearest_point_and_saved_duals(X, tmp_path):
    free = sm.estimate(X).location
    fit = sm.estimate(X, constraints=lambda x: [x >= 0, x[2] == 1])
    np.testing.assert_array_equal(fit.location[[0, 2, 3]], [free[0], 1, free[3]])
    assert 0 <= fit.location[1] < 1e-9
    fit.save(tmp_path / "fit")
    floor, pinned = sm.load(tmp_path / "fit").duals["side"]
    assert min(floor[1], pinned) > 1
    assert fit.verify(X)
    np.testing.assert_array_equal(sm.estimate(X, constraints=lambda x: []), free)
