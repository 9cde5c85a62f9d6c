import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import sdpmean as sm
from sdpmean.results.spread import compute_spread
from tests.references import MEAN_METHODS, ROOT


@pytest.mark.parametrize("n", [40, 30_000])
def test_intervals_skewed_column_extends_student_on_one_side(rng, n):
    X = rng.exponential(size=(n, 2)) * [1, -1]
    intervals, student = sm.estimate(X).intervals(0.9), scipy.stats.ttest_1samp(X, 0)
    low, high = student.confidence_interval(0.9)
    np.testing.assert_allclose(intervals.standard_error, scipy.stats.sem(X))
    np.testing.assert_allclose([intervals.low[0], intervals.high[1]], [low[0], high[1]])
    assert (intervals.high[0] > high[0], intervals.low[1] < low[1]) == (True, True)


@pytest.mark.parametrize("event_count", [0, 1, 5, 40])
def test_intervals_flag_upper_end_matches_wilson(event_count):
    wilson = scipy.stats.binomtest(event_count, 2000).proportion_ci(method="wilson")
    intervals = sm.estimate(np.arange(2000) < event_count).intervals()
    assert intervals.high[0] == pytest.approx(wilson.high, rel=0.01)
    assert intervals.low[0] <= wilson.low


@pytest.mark.parametrize("method", MEAN_METHODS)
def test_intervals_stated_cluster_covers_for_every_estimator(rng, method):
    covered = []
    for X in rng.normal(size=(8, 2000, 4)):
        X[:40] += 40
        intervals = method(X, contamination=0.05).intervals()
        covered.extend((intervals.low < 0) & (intervals.high > 0))
        assert intervals.standard_error == pytest.approx(np.full(4, 2000**-0.5), rel=0.1)
    assert np.mean(covered) >= 0.85


@pytest.mark.parametrize("method", MEAN_METHODS)
def test_intervals_rare_events_hold_sample_mean(rng, method):
    scores = np.where(np.arange(400) < 8, 0.9, 0.0003) * rng.uniform(0.9, 1.1, 400)
    flags, mixed_scales = np.arange(2000) < 10, rng.normal(size=(500, 3)) * [1e6, 1, 1e-3]
    for X in (scores, flags, mixed_scales):
        intervals, mean = method(X).intervals(), X.mean(axis=0)
        assert np.all((intervals.low < mean) & (mean < intervals.high))


@pytest.mark.parametrize("shift", [-2.4, -2.0, -1.3, -1.1])
def test_intervals_level_of_p_value_ends_at_zero(rng, shift):
    fit = sm.estimate(rng.lognormal(size=200) + shift)
    at_p_value = fit.intervals(1 - fit.intervals().p_value[0])
    assert min(abs(at_p_value.low[0]), abs(at_p_value.high[0])) < 1e-4


@pytest.mark.parametrize("method", MEAN_METHODS)
def test_intervals_gross_outliers_contain_estimate(X, method):
    X[:2] = 1e9
    intervals = method(X).intervals()
    assert np.all((intervals.low <= intervals.estimate) & (intervals.estimate <= intervals.high))
    assert intervals.standard_error == pytest.approx(scipy.stats.sem(X))


def test_intervals_format_1_file_contain_sample_mean():
    rows = np.loadtxt(ROOT / "tests/fixtures/rows.csv", delimiter=",")
    intervals = sm.load(ROOT / "tests/fixtures/format_1/estimate.npz").intervals()
    assert np.all((intervals.low < rows.mean(axis=0)) & (rows.mean(axis=0) < intervals.high))


def test_intervals_table_is_labelled_rounded_and_escaped(rng):
    frame = pd.DataFrame({"<b>spend": 12345.678 + 100 * rng.normal(size=400), "fee": 2.0})
    intervals = sm.estimate(frame).intervals()
    assert intervals.to_pandas().loc["fee"].tolist() == [2, 0, 2, 2, 0]
    assert str(intervals).splitlines()[1].split()[:2] == [
        "<b>spend",
        f"{intervals.estimate[0]:,.1f}",
    ]
    assert "<b>" not in intervals._repr_html_()
    assert "<0.0001" in str(intervals)


def test_intervals_single_row_is_unbounded(X):
    intervals = sm.estimate(X[:1]).intervals()
    assert (intervals.low[0], intervals.high[0], intervals.p_value[0]) == (-np.inf, np.inf, 1)


def test_intervals_invalid_argument_error_names_cause(X):
    with pytest.raises(ValueError, match="level"):
        sm.estimate(X).intervals(95)
    with pytest.raises(ValueError, match="same columns"):
        sm.estimate(X).compare(sm.estimate(X[:, 1:]))
    with pytest.raises(ValueError, match="geometric median"):
        sm.geometric_median(X).intervals()


@pytest.mark.parametrize("outlier_count", [3, 40])
def test_summary_assumed_deviation_covers_that_of_genuine_rows(rng, outlier_count):
    x = np.where(np.arange(2000) < outlier_count, 1e6, rng.normal(size=2000))
    for contamination, genuine in ((0, x), (0.05, x[outlier_count:])):
        text = " ".join(str(sm.estimate(x, contamination=contamination)).split())
        deviation = float(re.search(r"deviation is at most (\S+),", text)[1])
        assert genuine.std() <= deviation < 1.3 * genuine.std()


def test_summary_single_row_claims_no_distance():
    text = str(sm.estimate([1.0]))
    assert "1 row of 1 column" in text
    assert "no distance" in text


def test_summary_dropped_rows_are_named_by_date_and_key(rng):
    series = pd.Series(rng.normal(size=400), pd.date_range("2020", periods=400))
    series.iloc[1] = 1e9
    assert "row 2020-01-02\n" in str(sm.estimate(series))
    keyed = sm.estimate(series.to_numpy(), keys=np.arange(400) // 2)
    assert "rows 0, 1: all rows of the dropped keys" in str(keyed)


def test_intervals_serial_short_history_equals_column_alone(rng):
    X = rng.normal(size=(2000, 2))
    X[:-30, 0] = np.nan
    actual = sm.estimate(X, serial=True, nan_policy="cells").intervals()
    expected = sm.estimate(X[-30:, 0], serial=True).intervals()
    assert (actual.low[0], actual.high[0]) == pytest.approx((expected.low[0], expected.high[0]))


def test_compute_spread_bias_of_overflowing_size_in_standard_errors_is_kept(rng):
    margins = sm.estimate(1e-300 * rng.normal(size=100)).evidence.margins
    assert compute_spread(margins, np.array([1e100]), serial=False).bias == 1e100
