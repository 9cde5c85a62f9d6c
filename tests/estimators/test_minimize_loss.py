from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sdpmean as sm


def draw_rows(seed=0, row_count=300):
    """Three predictors and a response, with every true slope 1."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    return np.column_stack([X, X.sum(axis=1) + rng.standard_t(3, row_count)])


def make_loss(slopes, atom=cp.square):
    return lambda rows: atom(rows[:, :3] @ slopes - rows[:, 3])


def solve_plain(loss, rows, constraints=(), regularizer=0, weights=None):
    objective = cp.mean(loss(rows)) if weights is None else weights @ loss(rows)
    return cp.Problem(cp.Minimize(objective + regularizer), [*constraints]).solve("CLARABEL")


@pytest.mark.parametrize(
    ("atom", "solver"),
    [
        (cp.square, "auto"),
        (cp.square, "OSQP"),
        (cp.huber, "SCS"),
        (cp.abs, "HIGHS"),
        (cp.abs, sm.solvers.Cvxpy("CLARABEL", max_iter=100)),
    ],
)
def test_minimize_loss_solution_and_duals_match_weighted_program(atom, solver):
    rows, slopes = draw_rows(), cp.Variable(3)
    rows[:12] += [20, 0, 0, -50]
    loss, penalty = make_loss(slopes, atom), 0.05 * cp.norm1(slopes)
    constraints = [slopes[0] <= 0.5, slopes[1] == 2 * slopes[2]]
    fit = sm.minimize_loss(
        loss, rows, constraints=constraints, regularizer=penalty, contamination=0.05, solver=solver
    )
    assert fit.verify(rows)
    assert set(range(12)) <= set(fit.dropped)
    actual = [fit.value, *slopes.value, *(c.dual_value for c in constraints)]
    value = solve_plain(loss, rows, constraints, penalty, fit.weights)
    assert_allclose(actual, [value, *slopes.value, *(c.dual_value for c in constraints)], atol=2e-3)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: cp.SOC(cp.Constant(1), x),
        lambda x: cp.norm(x) <= 1,
        lambda x: cp.NonNeg(0.5 - x),
        lambda x: cp.Zero(cp.sum(x)),
        lambda x: cp.ExpCone(x[0], cp.Constant(1), 2 - x[1]),
        lambda x: cp.PowCone3D(1 - x[0], 1 - x[1], x[2], 0.3),
        lambda x: cp.PowConeND(1 - x[:2], x[2], np.array([0.3, 0.7])),
        lambda x: cp.bmat([[1 - x[0], x[1]], [x[1], 1]]) >> 0,
    ],
)
def test_minimize_loss_active_cone_has_small_residual(build):
    rows, slopes = draw_rows(), cp.Variable(3)
    fit = sm.minimize_loss(make_loss(slopes), rows, constraints=build(slopes))
    assert fit.certificate.residual < 0.02
    assert fit.verify(rows)
    negated = tuple(tuple(-dual for dual in duals) for duals in fit.multipliers)
    assert not replace(fit, multipliers=negated).verify(rows)


def test_minimize_loss_active_variable_bounds_have_small_residual():
    rows, slopes = draw_rows() * [1, -1, 1, 1], cp.Variable(3, bounds=[0, 0.5])
    fit = sm.minimize_loss(make_loss(slopes), rows)
    assert_allclose(slopes.value, [0.5, 0, 0.5], atol=1e-6)
    assert fit.certificate.residual < 0.02


def test_minimize_loss_symmetric_variable_recovers_precision():
    rows = np.random.default_rng(0).normal(size=(400, 2)) @ [[1, 0.5], [0, 1]]
    expected = np.linalg.inv(rows[5:].T @ rows[5:] / 395)
    rows[:5] = 1e4
    precision = cp.Variable((2, 2), symmetric=True)
    fit = sm.minimize_loss(
        lambda r: cp.sum(cp.multiply(r @ precision, r), axis=1),
        rows,
        regularizer=-cp.log_det(precision),
    )
    assert_allclose(precision.value, expected, atol=0.15)
    assert fit.verify(rows)


@pytest.mark.parametrize("contamination", [0, 0.05])
@pytest.mark.parametrize("mean_weight", [0, 0.01, 1])
def test_minimize_loss_clean_cvar_keeps_tail(contamination, mean_weight):
    returns = np.random.default_rng(0).standard_t(4, (300, 4)) * [0.01, 0.02, 0.01, 0.03]
    holdings, threshold = cp.Variable(4, nonneg=True), cp.Variable()
    constraints = [cp.sum(holdings) == 1]

    def loss(rows):
        losses = -rows @ holdings
        return mean_weight * losses + threshold + cp.pos(losses - threshold) / 0.05

    expected = solve_plain(loss, returns, constraints)
    fit = sm.minimize_loss(loss, returns, constraints=constraints, contamination=contamination)
    assert loss(returns).value.mean() < 1.03 * expected
    assert fit.value > 0.85 * expected


@pytest.mark.parametrize(
    ("signal", "poisoned_count", "scale", "contamination"),
    [(1, 0, 1, 0), (2, 0, 1, 0), (2, 0, 1, 0.2), (2, 0, 1, 0.1), (6, 0, 1, 0.1), (1, 40, 6, 0.04)],
)
def test_minimize_loss_logistic_matches_clean_fit(signal, poisoned_count, scale, contamination):
    rng, slopes = np.random.default_rng(0), cp.Variable(6)
    X = rng.normal(size=(1000, 6))
    rows = np.column_stack([X, np.where(rng.logistic(size=1000) < signal * X.sum(axis=1), 1, -1)])

    def loss(rows):
        return cp.logistic(-cp.multiply(rows[:, -1], rows[:, :-1] @ slopes))

    solve_plain(loss, rows[poisoned_count:])
    expected = slopes.value
    rows[:poisoned_count] *= [*[scale] * 6, -1]
    sm.minimize_loss(loss, rows, contamination=contamination)
    assert np.linalg.norm(slopes.value - expected) < 0.2 * np.linalg.norm(expected)


def test_minimize_loss_series_with_gross_outlier_reports_label():
    demand = pd.Series([*range(101), 1e12], index=range(1000, 1102))
    order = cp.Variable()
    fit = sm.minimize_loss(lambda d: cp.maximum(order - d, 3 * (d - order)), demand)
    assert order.value == pytest.approx(75, abs=1)
    assert fit.dropped.tolist() == [1101]


@pytest.mark.parametrize("atom", [cp.square, cp.abs])
def test_minimize_loss_exact_fit_verifies(atom):
    rows, slopes = draw_rows(), cp.Variable(3)
    rows[:, 3] = rows[:, 0]
    fit = sm.minimize_loss(make_loss(slopes, atom), rows, contamination=0.05)
    assert_allclose(slopes.value, [1, 0, 0], atol=1e-6)
    assert fit.verify(rows)


def test_minimize_loss_zero_solution_with_zero_losses_verifies():
    returns, stakes = np.random.default_rng(0).normal(-0.02, 0.05, (200, 3)), cp.Variable(3)
    fit = sm.minimize_loss(lambda r: -cp.log(1 + r @ stakes), returns, constraints=[stakes >= 0])
    assert_allclose(stakes.value, 0, atol=1e-5)
    assert fit.verify(returns)


def test_minimize_loss_unconverged_solver_raises():
    slopes = cp.Variable(3, value=np.zeros(3))
    solver = sm.solvers.Cvxpy("SCS", eps_abs=1, eps_rel=1)
    with pytest.raises(sm.SolverError, match="not optimal"):
        sm.minimize_loss(make_loss(slopes, cp.abs), draw_rows(), solver=solver)
    assert not slopes.value.any()


def test_verify_edited_result_fails():
    rows, slopes = draw_rows(), cp.Variable(3)
    fit = sm.minimize_loss(make_loss(slopes), rows, contamination=0.05)
    claim, weights = fit.certificate, np.roll(fit.weights, 1)
    for edit in (
        {"value": 0.9 * fit.value},
        {"weights": weights},
        {"weights": weights, "certificate": replace(claim, weights=weights)},
        {"certificate": replace(claim, spread=0.99 * claim.spread)},
        {"certificate": replace(claim, residual=0.0)},
    ):
        assert not replace(fit, **edit).verify(rows), edit
    assert not fit.verify(rows + 1e-9)
    slopes.value = slopes.value + 0.01
    assert not fit.verify(rows)
    moved = replace(fit, solution=slopes.value, value=fit.weights @ make_loss(slopes)(rows).value)
    assert not moved.verify(rows)
    fit.restore_variables()
    assert fit.verify(rows)


def test_bound_excess_loss_adversarial_subsets_holds():
    rows, slopes = draw_rows(), cp.Variable(3)
    loss, constraints = make_loss(slopes, cp.abs), [cp.sum(slopes) <= 2]
    fit = sm.minimize_loss(loss, rows, constraints=constraints, contamination=0.1)
    losses, solution, ratios = loss(rows).value, slopes.value, []
    gradients = rows[:, :3] * np.sign(rows[:, :3] @ solution - rows[:, 3])[:, None]
    covariance = np.cov(gradients.T, aweights=fit.weights, ddof=0)
    assert 1 <= fit.certificate.spread / np.linalg.eigvalsh(covariance)[-1] ** 0.5 < 1.3
    for direction in np.vstack([np.eye(3), -np.eye(3)]):
        subset = np.argsort(gradients @ direction)[30:]
        excess = losses[subset].mean() - solve_plain(loss, rows[subset], constraints)
        spread = np.linalg.eigvalsh(np.cov(gradients[subset].T, ddof=0))[-1] ** 0.5
        distance = np.linalg.norm(slopes.value - solution)
        ratios.append(excess / fit.certificate.bound_excess_loss(spread, distance))
    assert 0.05 < max(ratios) <= 1


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: {"loss": make_loss(x, cp.sqrt)}, ValueError, "loss is not convex"),
        (lambda x: {"loss": make_loss(x, cp.sum_squares)}, ValueError, r"shape \(300,\): got \(\)"),
        (lambda x: {"loss": lambda rows: rows[:, 0]}, TypeError, "must return a CVXPY"),
        (lambda x: {"loss": lambda rows: rows[:, :3] @ x}, ValueError, "unbounded"),
        (lambda x: {"loss": lambda rows: cp.abs(x[0] - np.ones(300))}, ValueError, "subset"),
        (lambda x: {"loss": lambda rows: rows @ cp.Variable(4)}, ValueError, "creates variables"),
        (lambda x: {"loss": make_loss(cp.Variable(3, integer=True))}, ValueError, "integer"),
        (lambda x: {"constraints": [x >= 1, x <= 0]}, ValueError, "infeasible"),
        (lambda x: {"constraints": [cp.norm(x) >= 1]}, ValueError, r"constraints\[0\] is not"),
        (lambda x: {"constraints": [True]}, TypeError, r"constraints\[0\] must be"),
        (lambda x: {"regularizer": -cp.norm(x)}, ValueError, "regularizer must be a convex"),
        (lambda x: {"rows": np.full((9, 4), np.nan)}, ValueError, "rows has a missing value"),
        (lambda x: {"solver": "native"}, ValueError, "CVXPY solver"),
        (lambda x: {"solver": "SCIPY"}, sm.SolverError, "solver SCIPY failed"),
    ],
)
@pytest.mark.parametrize("contamination", [0, 0.1])
def test_minimize_loss_bad_input_names_cause(build, error, message, contamination):
    slopes = cp.Variable(3)
    arguments = {"loss": make_loss(slopes), "rows": draw_rows()} | build(slopes)
    with pytest.raises(error, match=message):
        sm.minimize_loss(**arguments, contamination=contamination)
