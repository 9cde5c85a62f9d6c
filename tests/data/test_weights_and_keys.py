"""Weights, keys, missing cells and time series."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.signal

import sdpmean as sm
from tests.references import BLOCK_METHODS, norm

WEIGHTED_METHODS = [sm.estimate, *BLOCK_METHODS]


@pytest.mark.parametrize("method", WEIGHTED_METHODS)
def test_weights_constant_or_zero_equal_unweighted_or_deleted_rows(X, rng, method):
    np.testing.assert_array_equal(method(X, weights=np.full(300, 0.3)), method(X))
    weights = rng.random(300) * (rng.random(300) < 0.8)
    X[weights == 0] = np.nan
    fit, kept = method(X, weights=weights), weights > 0
    np.testing.assert_array_equal(fit, method(X[kept], weights=weights[kept]))
    assert fit.verify(X)
    assert f"effective sample size {weights.sum() ** 2 / (weights @ weights):.0f}" in str(fit)


@pytest.mark.parametrize("n", [3000, 400_000])
@pytest.mark.parametrize("method", WEIGHTED_METHODS)
def test_weights_correlated_with_data_give_weighted_mean(rng, tmp_path, method, n):
    X = rng.uniform(size=(n, 3))
    weights = X[:, 0] ** 3
    method(X, weights=weights).save(tmp_path / "fit")
    fit, mean = sm.load(tmp_path / "fit"), np.average(X, axis=0, weights=weights)
    errors = np.sqrt(weights**2 @ (X - mean) ** 2) / weights.sum()
    assert np.all(np.abs(fit.location - mean) < 3 * errors)
    np.testing.assert_allclose(fit.intervals().standard_error, errors, rtol=0.06)
    assert fit.verify(X)


@pytest.mark.parametrize(("n", "contamination"), [(2000, 0), (50_000, 0), (300_000, 0.05)])
def test_error_bound_weights_scale_with_kish_sample_size(rng, n, contamination):
    X, weights = rng.normal(size=(n, 2)), rng.exponential(size=n)
    fits = [sm.estimate(X, weights=w, contamination=contamination) for w in (weights, None)]
    assert fits[0].verify(X)
    for assumption in ({"trace": 2, "lambda_max": 1}, {"kurtosis": 3})[: 1 if contamination else 2]:
        radii = [fit.error_bound(**assumption, homoscedastic=True) for fit in fits]
        assert radii[0] / radii[1] == pytest.approx(np.sqrt(2), rel=0.12)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(299), "one entry per row"),
        (-np.ones(300), "non-negative"),
        (np.zeros(300), "all zero"),
        ("w", "names no column"),
    ],
)
def test_weights_invalid_error_names_cause(X, weights, message):
    with pytest.raises(ValueError, match=message):
        sm.estimate(X, weights=weights)


def test_weights_unsupported_configuration_raises(X, rng):
    with pytest.raises(ValueError, match="weights act within blocks"):
        sm.sdp_mean(X, weights=rng.random(300), blocks=300)
    with pytest.raises(ValueError, match="cannot be used with an iterator"):
        sm.estimate(iter([X]), weights=rng.random(300))


@pytest.mark.parametrize("weighted", [False, True])
def test_intervals_keys_match_cluster_robust_errors(rng, weighted):
    keys = rng.integers(200, size=6000)
    X, weights = (
        rng.uniform(size=(200, 2))[keys] + rng.uniform(size=(6000, 2)),
        rng.random(6000) ** weighted,
    )
    fit = sm.estimate(X, keys=keys, weights=weights)
    residuals = weights[:, None] * (X - np.average(X, axis=0, weights=weights))
    sandwich = [norm(np.bincount(keys, column)) / weights.sum() for column in residuals.T]
    np.testing.assert_allclose(fit.intervals().standard_error, sandwich, rtol=0.01)
    np.testing.assert_allclose(fit.weights @ X, fit.location, atol=2e-3)
    assert fit.verify(X)
    assert "200 keys are independent" in " ".join(str(fit).split())


def test_estimate_contaminated_keys_are_dropped_whole(rng):
    keys, X = np.arange(5000) // 50, rng.normal(size=(5000, 3))
    X[100:600] += 5
    fit = sm.estimate(X, keys=keys, contamination=0.1)
    np.testing.assert_array_equal(np.flatnonzero(fit.weights == 0), np.arange(100, 600))
    assert "keys dropped: 10;" in str(fit)
    assert set(fit.diagnostics.suspects) < set(range(100, 600, 50))


@pytest.mark.parametrize("method", [sm.estimate, sm.sdp_mean])
def test_metadata_any_source_gives_same_location(rng, method):
    frame = pd.DataFrame(rng.normal(size=(70_000, 2)), columns=["x", "y"])
    frame = frame.assign(
        w=rng.integers(0, 4, 70_000), user=rng.integers(900, size=70_000).astype(str)
    )
    frame.loc[5, "x"] = np.nan
    expected = method(
        frame[["x", "y"]].to_numpy(),
        weights=frame.w.to_numpy(),
        keys=[*frame.user],
        nan_policy="omit",
    )
    lazy, shuffled = dd.from_pandas(frame, npartitions=4), frame.sample(frac=1, random_state=0)
    for X, weights, keys in [
        (frame, "w", "user"),
        (pl.from_pandas(frame), "w", "user"),
        (lambda: pa.table(frame).to_batches(9000), "w", "user"),
        (lazy, "w", "user"),
        (lazy[["x", "y"]], lazy.w, lazy.user),
        (frame[["x", "y"]], shuffled.w, shuffled.user),
        (
            da.from_array(frame[["x", "y"]].to_numpy(), 9000),
            da.from_array(frame.w.to_numpy()),
            frame.user,
        ),
    ]:
        fit = method(X, weights=weights, keys=keys, nan_policy="omit")
        np.testing.assert_allclose(fit.location, expected.location, atol=1e-9)
        assert fit.verify(X)
        assert fit.info.omitted == 1


def test_weights_series_with_other_labels_raises(X):
    with pytest.raises(ValueError, match="no entry for row"):
        sm.estimate(pd.DataFrame(X), weights=pd.Series(1.0, np.arange(300) + 1))


@pytest.mark.parametrize("step", ["shuffle", "merge", "set_index"])
def test_keys_shuffled_dask_frame_stay_aligned(rng, step):
    keys = rng.integers(60, size=4000)
    frame = pd.DataFrame({"x": rng.normal(size=60)[keys], "k": keys, "j": np.arange(4000) % 7})
    lazy = dd.from_pandas(frame, npartitions=8)
    lazy = {
        "shuffle": lambda: lazy.shuffle("j"),
        "merge": lambda: lazy.merge(
            dd.from_pandas(pd.DataFrame({"j": range(7)}), 5), broadcast=False
        ),
        "set_index": lambda: lazy.set_index("j"),
    }[step]()
    fit = sm.sdp_mean(lazy[["x"]], keys=lazy.k)
    np.testing.assert_allclose(fit.location, sm.sdp_mean(frame[["x"]], keys=keys).location)
    assert fit.verify(lazy[["x"]])
    assert sm.sdp_mean(lazy[["x"]]).verify(lazy[["x"]])


@pytest.mark.parametrize("n", [2000, 300_000])
@pytest.mark.parametrize("options", [{}, {"contamination": 0.05}, {"keys": True}])
def test_estimate_missing_cells_match_column_means(rng, n, options):
    frame = pd.DataFrame(rng.uniform(size=(n, 4)) + 5)
    frame.iloc[: 7 * n // 8, 0] = np.nan
    frame = frame.mask(rng.random((n, 4)) < 0.1)
    options = {"keys": np.arange(n) % 500} if "keys" in options else options
    expected, errors = frame[: n - 40].mean(), frame.sem()
    if "contamination" in options:
        frame[n - 40 :] += 500
    fit = sm.estimate(frame, nan_policy="cells", **options)
    assert np.all(np.abs(fit.location - expected) < errors)
    np.testing.assert_allclose(fit.intervals().standard_error, errors, rtol=0.12)
    assert fit.verify(frame)
    with pytest.raises(ValueError, match="cells are missing"):
        fit.error_bound(trace=1)


def test_estimate_cells_policy_complete_data_proves_and_empty_column_raises(X):
    assert sm.estimate(X, nan_policy="cells").error_bound(trace=12) == sm.estimate(X).error_bound(
        trace=12
    )
    X[:, 2] = np.nan
    with pytest.raises(ValueError, match="column 2 of X has no value"):
        sm.estimate(X, nan_policy="cells")
    with pytest.raises(ValueError, match="nan_policy"):
        sm.sdp_mean(X, nan_policy="cells")


@pytest.mark.parametrize(
    ("n", "coefficient"), [(2000, 0), (2000, 0.7), (2000, 0.95), (50_000, 0.7)]
)
def test_intervals_serial_rows_match_long_run_errors(rng, n, coefficient):
    X = scipy.signal.lfilter([1], [1, -coefficient], rng.normal(size=(n, 24)), axis=0)
    fit = sm.estimate(X, serial=True)
    assert fit.intervals().standard_error.mean() == pytest.approx(
        1 / (1 - coefficient) / np.sqrt(n), rel=0.1
    )
    assert fit.confidence_set(0.999).contains(np.zeros(24))
    assert fit.verify(X)
    assert "serial=True denies" in " ".join(str(fit).split())
