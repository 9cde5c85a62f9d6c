import cvxpy as cp
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.covariance import ledoit_wolf

import sdpmean as sm
from tests.generators import draw_student


def compute_error(matrix, truth):
    return np.linalg.norm(np.asarray(matrix) - truth, 2) / np.linalg.norm(truth, 2)


@pytest.mark.parametrize("weighted", [False, True])
def test_covariance_light_tails_equals_sample_covariance(rng, weighted):
    X, weights = rng.uniform(size=(2000, 4)) @ rng.normal(size=(4, 4)), rng.random(2000) ** weighted
    np.testing.assert_allclose(
        sm.covariance(X, weights=weights), np.cov(X.T, aweights=weights), rtol=1e-3
    )


def test_covariance_heavy_tails_beats_sample_covariance_without_bias(rng):
    root = rng.normal(size=(10, 10))
    truth, samples = (
        1.8 * root.T @ root,
        [draw_student(rng, 1000, 10, 4.5) @ root for _ in range(60)],
    )
    robust, plain = (
        [f(X) for X in samples] for f in (lambda X: sm.covariance(X).matrix, lambda X: np.cov(X.T))
    )
    assert max(compute_error(m, truth) for m in robust) < 0.7 * max(
        compute_error(m, truth) for m in plain
    )
    assert compute_error(np.mean(robust, axis=0), truth) < 0.06
    assert compute_error(sm.covariance(draw_student(rng, 300_000, 10, 4.5) @ root), truth) < 0.02


@pytest.mark.parametrize(("outlier_count", "contamination"), [(3, 0), (100, 0.05), (100, 0.2)])
def test_covariance_outliers_are_dropped(rng, outlier_count, contamination):
    X = rng.normal(size=(2000, 6))
    X[:outlier_count] += 1e200 if outlier_count == 3 else 10
    actual = sm.covariance(X, contamination=contamination)
    assert (actual.dropped, compute_error(actual, np.cov(X[outlier_count:].T)) < 0.01) == (
        outlier_count,
        True,
    )


@pytest.mark.parametrize("shape", [(2, 3), (20, 50), (300, 5)])
@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_covariance_any_shape_is_semidefinite_and_equivariant(rng, shape, scale):
    X = rng.standard_t(2, shape)
    X[:, 1], X[:, 2] = 4, X[:, 0]
    units = scale * rng.choice([-3, 1e-9, 1e9], shape[1])
    matrix = sm.covariance(units * (X + 7)).matrix / np.outer(units, units)
    np.testing.assert_allclose(matrix, sm.covariance(X).matrix, rtol=1e-6, atol=1e-9)
    assert np.linalg.eigvalsh(matrix)[0] > -1e-12 * matrix.max()
    assert not matrix[1].any()
    np.testing.assert_array_equal(matrix, matrix.T)


def test_covariance_rare_flag_keeps_its_variance(rng):
    X = np.column_stack([rng.normal(size=(3000, 3)), np.arange(3000) < 3])
    assert sm.covariance(X).matrix[3, 3] == pytest.approx(X[:, 3].var(), rel=0.05)


@pytest.mark.parametrize("size", [40, 250])
def test_covariance_skewed_column_keeps_the_variance_of_one_dominant_row(rng, size):
    X = np.column_stack([rng.exponential(size=2000), rng.normal(size=(2000, 2))])
    X[0, 0] = size
    np.testing.assert_allclose(sm.covariance(X).matrix.diagonal(), X.var(axis=0), rtol=0.2)


def test_covariance_clipped_mean_far_from_location_keeps_the_variance(rng):
    X = np.exp(2.5 * rng.normal(size=(400, 1)) + 0.3 * rng.normal(size=(400, 6)))
    assert np.all(sm.covariance(X).matrix.diagonal() > 0.75 * X.var(axis=0))


def test_covariance_result_works_in_cvxpy_and_pandas(X):
    actual, w = sm.covariance(pd.DataFrame(X, columns=list("abcd"))), cp.Variable(4)
    minimum = cp.Problem(cp.Minimize(cp.quad_form(w, actual)), [cp.sum(w) == 1]).solve(
        solver="CLARABEL"
    )
    assert minimum == pytest.approx(1 / np.linalg.inv(actual).sum())
    assert actual.to_pandas().loc["a", "c"] == actual.matrix[0, 2]
    assert "300 rows of 4 columns" in repr(actual)


def test_covariance_any_source_gives_same_answer_or_raises(rng):
    X = rng.standard_t(4, (70_000, 3))
    for source in (da.from_array(X, (9000, 3)), np.array_split(X, 4), scipy.sparse.csr_array(X)):
        np.testing.assert_allclose(sm.covariance(source), sm.covariance(X), rtol=1e-9)
    for source, message in [
        (iter([X]), "several passes"),
        (X[:1], "2 rows"),
        (1e200 * X[:99], "rescale"),
        (np.ones((2, 5001)), "5000"),
    ]:
        with pytest.raises(ValueError, match=message):
            sm.covariance(source)


def test_covariance_heavy_columns_leave_light_variance_unchanged():
    rng = np.random.default_rng(0)
    X = np.c_[rng.lognormal(0, 2, (2000, 2)), rng.normal(size=2000)]
    assert sm.covariance(X).matrix[2, 2] == pytest.approx(X[:, 2].var(), rel=0.1)


@pytest.fixture(scope="module")
def stocks():
    return pytest.importorskip("skfolio.datasets").load_sp500_dataset().pct_change().dropna()


def draw_returns(rng, row_count, column_count):
    return rng.normal(size=(row_count, 1)) + rng.normal(size=(row_count, column_count))


@pytest.mark.parametrize("shape", [(3, 1), (10, 1), (10, 4), (10, 30)])
def test_covariance_small_gaussian_sample_is_unbiased(rng, shape):
    samples = rng.normal(size=(100, *shape))
    variances = [sm.covariance(X).matrix.diagonal() for X in samples]
    assert np.mean(variances) == pytest.approx(samples.var(axis=1, ddof=1).mean(), rel=0.02)


def test_covariance_simulated_crash_keeps_portfolio_variance(rng):
    X = draw_returns(rng, 500, 20)
    X[:15] += 8 * rng.choice([-1, 1], (15, 1))
    assert sm.covariance(X).matrix.sum() == pytest.approx(np.cov(X.T).sum(), rel=0.06)


def test_covariance_stocks_in_2020_keeps_portfolio_variance(stocks):
    returns = stocks["2020":"2021"]
    assert sm.covariance(returns).matrix.sum() > 0.9 * returns.cov().to_numpy().sum()


def test_covariance_short_window_matches_ledoit_wolf_portfolio(stocks):
    returns, realized = stocks.to_numpy(), []
    for end in range(500, len(returns) - 60, 60):
        past = returns[end - 25 : end]
        matrices = np.array([sm.covariance(past).matrix, ledoit_wolf(past)[0]])
        portfolios = np.linalg.pinv(matrices).sum(axis=1).T
        realized.append(returns[end : end + 60] @ (portfolios / portfolios.sum(axis=0)))
    actual, baseline = np.vstack(realized).std(axis=0)
    assert actual < 1.02 * baseline


def test_covariance_shrinkage_moves_only_correlations(rng):
    X = draw_returns(rng, 15, 40)
    none, half, full, auto = (sm.covariance(X, shrinkage=s) for s in (0, 0.5, 1, "auto"))
    np.testing.assert_allclose(half, (none.matrix + full.matrix) / 2, atol=1e-12)
    np.testing.assert_allclose(full.matrix.diagonal(), none.matrix.diagonal())
    np.testing.assert_allclose(auto, sm.covariance(X, shrinkage=auto.shrinkage))
    assert np.linalg.matrix_rank(none) == 14
    assert np.linalg.eigvalsh(auto)[0] > 0.1


@pytest.mark.parametrize("shrinkage", [-0.1, 1.1, np.nan, "oas", None, True])
def test_covariance_invalid_shrinkage_raises(X, shrinkage):
    with pytest.raises((ValueError, TypeError), match="shrinkage"):
        sm.covariance(X, shrinkage=shrinkage)


def test_covariance_late_column_borrows_history_of_others(rng):
    X = draw_returns(rng, 3000, 5)
    X[:2500] += 2 * rng.normal(size=(2500, 1))
    X[:, 4] = X[:, :4].mean(axis=1) + rng.normal(size=3000)
    expected = np.cov(X.T)
    X[:2500, 4] = np.nan
    actual = sm.covariance(X, nan_policy="cells").matrix
    np.testing.assert_allclose(actual[:4, :4], expected[:4, :4], rtol=0.02)
    np.testing.assert_allclose(actual[4], expected[4], rtol=0.15)


@pytest.mark.parametrize("complete_count", [0, 2])
def test_covariance_random_missing_cells_is_consistent(rng, complete_count):
    X = draw_returns(rng, 20_000, 5)
    X[:, complete_count:][rng.random((20_000, 5 - complete_count)) < 0.4] = np.nan
    actual = sm.covariance(np.array_split(X, 3), nan_policy="cells")
    np.testing.assert_allclose(actual, 1 + np.eye(5), rtol=0.07)


@pytest.mark.parametrize("shape", [(12, 30), (40, 8)])
def test_covariance_few_shared_rows_is_semidefinite_and_equivariant(rng, shape):
    X, units = draw_returns(rng, *shape), 10 ** rng.uniform(-9, 9, shape[1])
    X[2:, 1:][rng.random((shape[0] - 2, shape[1] - 1)) < 0.6] = np.nan
    actual, scaled = (sm.covariance(X * u, nan_policy="cells", shrinkage=0) for u in (1, units))
    assert np.linalg.eigvalsh(actual)[0] > -1e-12
    np.testing.assert_allclose(scaled.matrix / np.outer(units, units), actual, atol=1e-6)


def test_covariance_column_with_one_cell_raises(X):
    X[1:, 2] = np.nan
    with pytest.raises(ValueError, match="column 2 has 1"):
        sm.covariance(X, nan_policy="cells")
