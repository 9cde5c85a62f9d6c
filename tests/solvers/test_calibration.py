import numpy as np
import pytest

import sdpmean as sm
from sdpmean.problems import Solution
from sdpmean.solvers import resolve_solver
from sdpmean.solvers._drivers.quadratic import find_calibration

RIDGE = 0.02


def make_problem(rng, n, d):
    """Return heavy-tailed points with collinear and zero columns, and some tiny or zero weights."""
    points = rng.standard_t(2, size=(n, d))
    points[:, 0], points[:, 1] = points[:, 2], 0
    base_weights = rng.exponential(size=n)
    base_weights[:2] = 0, 1e-12
    return points, base_weights / base_weights.sum(), 8 * rng.normal(size=d) / np.sqrt(n)


def compute_weights(points, base_weights, target, solver="native"):
    intercept, slope = find_calibration(points, base_weights, target, RIDGE, resolve_solver(solver))
    return base_weights * np.maximum(1 + intercept + points @ slope, 0), intercept, slope


@pytest.mark.parametrize("solver", ["CLARABEL", "SCS", "HIGHS"])
@pytest.mark.parametrize("shape", [(60, 5), (12, 40)])
def test_find_calibration_back_ends_agree(rng, shape, solver):
    problem = make_problem(rng, *shape)
    native, other = compute_weights(*problem)[0], compute_weights(*problem, solver)[0]
    assert np.count_nonzero(native == 0) > 1
    np.testing.assert_allclose(other, native, atol=2e-4)
    assert (native.sum(), other.sum()) == pytest.approx((1, 1), abs=1e-12)


@pytest.mark.parametrize("shape", [(60, 5), (12, 40)])
def test_calibration_formulation_duals_match_native(rng, shape):
    points, base_weights, target = make_problem(rng, *shape)
    weights, intercept, slope = compute_weights(points, base_weights, target)
    model = sm.formulations.calibration(points, target, base_weights=base_weights, ridge=RIDGE)
    model.problem().solve(solver="CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12)
    np.testing.assert_allclose(model.variables["weights"].value, weights, atol=1e-5)
    np.testing.assert_allclose(model.duals["target"], -2 * slope, atol=1e-3)
    assert model.duals["total"] == pytest.approx(-2 * intercept, rel=1e-3)


def test_find_calibration_no_zero_weight_takes_one_step(rng):
    points, target = rng.normal(size=(700, 13)), 0.01 * rng.normal(size=13)
    solver = resolve_solver("native")
    slope = find_calibration(points, np.full(700, 1 / 700), target, RIDGE, solver)[1]
    covariance = np.cov(points.T, ddof=0) + RIDGE * np.eye(13)
    np.testing.assert_allclose(slope, np.linalg.solve(covariance, target - points.mean(axis=0)))
    assert solver.iterations == 1


@pytest.mark.parametrize("distance", [1e2, 1e4, 1e6])
def test_find_calibration_far_rows_meet_stationarity(rng, distance):
    points, base_weights, target = make_problem(rng, 300, 8)
    points[2:20] *= np.geomspace(1, distance, 18)[:, None]
    weights, _, slope = compute_weights(points, base_weights, target)
    np.testing.assert_allclose(weights @ points + RIDGE * slope, target, atol=1e-4)


def test_find_calibration_wrong_multipliers_raise(rng):
    class ZeroDualSolver:
        def solve(self, problem):
            return Solution(problem.base_weights, np.zeros_like(problem.target), status="optimal")

    with pytest.raises(sm.SolverError, match="duality gap"):
        compute_weights(*make_problem(rng, 60, 5), ZeroDualSolver())


def test_find_calibration_too_many_rows_for_highs_uses_native(rng):
    solver = resolve_solver("HIGHS")
    find_calibration(*make_problem(rng, 600, 3), RIDGE, solver)
    assert solver.usage == {"CalibrationProblem": "native"}


def test_find_calibration_target_outside_hull_converges(rng):
    # Full Newton steps cycle on some of these, where most weights end at 0.
    for _ in range(30):
        points, target = rng.standard_t(2, size=(40, 30)), rng.normal(size=30)
        weights, _, slope = compute_weights(points, np.full(40, 1 / 40), target)
        np.testing.assert_allclose(weights @ points + RIDGE * slope, target, atol=1e-7)
