"""`estimate` without a contamination: its program, its pass, and ordinary data."""

import pickle

import numpy as np
import pytest
import scipy.optimize

import sdpmean as sm
from sdpmean.problems import BlendProblem, Solution
from sdpmean.solvers import Native, resolve_solver
from sdpmean.solvers._drivers.quadratic import find_best_blend
from tests.fuzzing import draw_case, to_dense
from tests.references import BACK_ENDS, BLOCK_METHODS, norm


@pytest.fixture(scope="module")
def returns():
    return (
        pytest.importorskip("skfolio.datasets")
        .load_sp500_dataset()
        .pct_change()
        .dropna()
        .to_numpy()
    )


@pytest.mark.parametrize("solver", BACK_ENDS)
@pytest.mark.parametrize("d", [1, 3, 30])
def test_find_best_blend_random_problem_matches_scipy(rng, solver, d):
    for _ in range(5):
        moves, credits = rng.normal(size=(7, d)) / np.sqrt(d), rng.normal(size=7)
        moves[0], credits[0] = 0, 0

        def objective(a, moves=moves, credits=credits):
            return norm(a @ moves) ** 2 - 2 * credits @ a

        total = scipy.optimize.LinearConstraint(np.ones(7), 1, 1)
        best = scipy.optimize.minimize(
            objective, np.eye(7)[0], bounds=[(0, 1)] * 7, constraints=total
        )
        coefficients = find_best_blend(moves, credits, resolve_solver(solver))
        assert (coefficients.min() >= 0, coefficients.sum()) == (True, pytest.approx(1))
        assert objective(coefficients) == pytest.approx(best.fun, abs=1e-4)


def test_find_best_blend_two_candidates_equals_positive_part_shrinkage():
    for move, share in [(0.5, 1), (2, 0.25), (1000, 1e-6)]:
        coefficients = find_best_blend(np.array([[0], [move]]), np.array([0, 1.0]), Native())
        assert coefficients[1] == pytest.approx(share, rel=1e-6)


def test_estimate_custom_solver_is_checked_and_may_decline_blend(X):
    class SuboptimalSolver:
        def solve(self, problem):
            return Solution(np.eye(len(problem.credits))[0], status="optimal")

    class DecliningSolver:
        def solve(self, problem):
            if isinstance(problem, BlendProblem):
                raise ValueError("only semidefinite programs")
            return Native().solve(problem)

    with pytest.raises(sm.SolverError, match="of the variance"):
        sm.estimate(X, solver=SuboptimalSolver())
    with pytest.warns(UserWarning, match="only semidefinite programs"):
        np.testing.assert_allclose(sm.estimate(X, solver=DecliningSolver()), sm.estimate(X))


def test_estimate_light_tails_equals_sample_mean(rng):
    X = rng.uniform(size=(3000, 6))
    fit = sm.estimate(X)
    np.testing.assert_allclose(fit.location, X.mean(axis=0), rtol=1e-12)
    assert "all rows have full weight" in str(fit)


def test_estimate_stock_returns_stay_near_sample_mean(returns):
    errors = returns.std(axis=0) / np.sqrt(len(returns))
    moves = ([sm.estimate(x).location[0] for x in returns.T] - returns.mean(axis=0)) / errors
    assert np.abs(moves).max() < 1
    assert abs(moves.mean()) < 0.6


def test_estimate_rolling_windows_change_like_sample_mean(returns):
    windows = [returns[start : start + 252] for start in range(7030, 7090)]
    actual, expected = (
        [f(w).mean() for w in windows] for f in (lambda w: sm.estimate(w).location, np.asarray)
    )
    assert np.abs(np.diff(actual)).max() < 1.5 * np.abs(np.diff(expected)).max()


@pytest.mark.parametrize("d", [1, 4])
def test_estimate_moving_rows_is_continuous(rng, d):
    X, path = rng.standard_t(3, (300, d)), []
    for distance in np.linspace(0, 40, 801):
        X[:9] = distance
        path.append(sm.estimate(X).location)
    assert np.abs(np.diff(path, axis=0)).max() < 5 * 0.05 * 9 / 300


@pytest.mark.parametrize("size", np.geomspace(1e4, 1e6, 9))
def test_estimate_increased_rows_is_monotone(size):
    x = np.random.default_rng(0).lognormal(5, 1.5, 3000)
    before = sm.estimate(x).location[0]
    x[:6] = size
    assert sm.estimate(x).location[0] > before - 0.1 * x[6:].std() / np.sqrt(3000)


@pytest.mark.parametrize("n", [1000, 30_000])
@pytest.mark.parametrize("outlier_count", [1, 6, 18])
def test_estimate_outliers_within_budget_equals_clean_mean(rng, n, outlier_count):
    X = rng.normal(size=(n, 5))
    X[:outlier_count] = 1e6
    fit = sm.estimate(X)
    np.testing.assert_allclose(fit.location, X[outlier_count:].mean(axis=0), atol=0.2 / np.sqrt(n))
    assert (fit.diagnostics.dropped, fit.diagnostics.carriers) == (outlier_count, 0)
    assert np.flatnonzero(fit.weights == 0).tolist() == [*range(outlier_count)]
    assert np.all(fit.intervals().high > X.mean(axis=0))


@pytest.mark.parametrize(
    ("n", "outlier_count", "size"), [(1000, 19, 1e6), (1000, 90, 1e3), (300_000, 30, 1e200)]
)
def test_estimate_outliers_beyond_budget_reports_mean_without_them(rng, n, outlier_count, size):
    X = rng.normal(size=(n, 5))
    X[:outlier_count] = size
    fit = sm.estimate(X)
    assert fit.location == pytest.approx(X.mean(axis=0), rel=0.15)
    assert fit.diagnostics.carriers == outlier_count
    np.testing.assert_allclose(fit.diagnostics.without_carriers, X[outlier_count:].mean(axis=0))
    assert f"only {outlier_count} distant rows dominate the answer" in str(fit)
    assert f"{X[outlier_count:, 0].mean():.4g}" in str(fit)


def test_estimators_tied_values_distinguish_outlier_from_rare_events(rng):
    ones = np.ones(1024)
    ones[-1] = 1e6
    intervals = sm.estimate(ones).intervals()
    assert intervals.low[0] <= 1 < ones.mean() <= intervals.high[0]
    ones[-1] = 1e12
    revenue = np.zeros(5000)
    revenue[:12] = rng.lognormal(3, 1, 12)
    for method in (sm.univariate.catoni, sm.univariate.minsker_ndaoud):
        assert method(ones) == pytest.approx(1)
        assert method(revenue) > 0.3 * revenue.mean()
    assert sm.estimate(revenue).location[0] == pytest.approx(
        revenue.mean(), abs=revenue.std() / 5000**0.5
    )


@pytest.mark.parametrize("method", [*BLOCK_METHODS, sm.trimmed_mean, sm.directional_mean])
def test_summary_missed_rare_events_adds_note(method):
    x = np.zeros(1000)
    x[:5] = 30
    assert "is 0 in all but 5 rows" in str(method(x))
    assert "in all but" not in str(method(x + np.arange(1000) % 7))


@pytest.mark.parametrize("distribution", ["independent", "shared", "correlated"])
def test_estimate_more_rows_than_pilot_beats_sample_mean(rng, distribution):
    def draw_sample():
        if distribution == "independent":
            return rng.standard_t(2.5, (40_000, 8))
        factor = rng.normal(size=(40_000, 1)) * (3 if distribution == "correlated" else 0)
        return (rng.normal(size=(40_000, 8)) + factor) / np.sqrt(rng.chisquare(2.5, (40_000, 1)))

    samples = [draw_sample() for _ in range(12)]
    assert norm([sm.estimate(X) for X in samples]) < 0.75 * norm([X.mean(axis=0) for X in samples])


@pytest.mark.parametrize("n", [300, 300_000])
def test_verify_input_mutated_after_fit_accepts_original(rng, n):
    X = rng.standard_t(3, (n, 4))
    original, fits = X.copy(), [sm.estimate(X), sm.estimate(X, contamination=0.3)]
    fits.append(sm.sdp_mean(X[:41], blocks=41))
    X[:] = 0
    assert all(pickle.loads(pickle.dumps(fit)).verify(original[: fit.info.n_used]) for fit in fits)


def test_repr_certificates_and_sets_are_short(X):
    for method in (sm.estimate, sm.trimmed_mean, sm.geometric_median_of_means):
        fit = method(X)
        for part in (fit.certificate, fit.proof, fit.confidence_set()):
            assert len(repr(part)) < 160


@pytest.mark.parametrize("seed", [186, 339])
def test_estimate_rows_far_beyond_bulk_scale_are_calibrated(seed):
    X = to_dense(draw_case(np.random.default_rng(seed))[1])
    assert sm.estimate(X).verify(X)


def test_estimate_more_rows_than_pilot_reports_shift_in_standard_errors(rng):
    X = rng.standard_t(3, (100_000, 4))
    fit = sm.estimate(X)
    shifts = np.abs(fit.location - X.mean(axis=0)) / (X.std(axis=0) / np.sqrt(len(X)))
    assert fit.diagnostics.shift == pytest.approx(shifts.max(), rel=0.03)


def test_estimate_gross_outliers_equal_deleting_them_first(rng):
    X = rng.standard_t(2.5, (120, 6))
    with_outliers = np.vstack([X, np.full((12, 6), 1e9)])
    np.testing.assert_allclose(sm.estimate(with_outliers).location, sm.estimate(X).location, 1e-9)


def test_find_best_blend_move_with_overflowing_square_gets_no_weight():
    moves = np.array([[0.0, 0.0], [1e200, 1e200], [1.0, 0.0]])
    coefficients = find_best_blend(moves, np.array([0, 0.5, 0.5]), resolve_solver("auto"))
    np.testing.assert_allclose(coefficients, [0.5, 0, 0.5], atol=1e-6)
