"""Proven intervals and boxes: their inequalities term by term, their coverage and their width."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats

import sdpmean as sm
from sdpmean._bounds import betting, columns
from sdpmean._bounds.kurtosis import plan_lower_tail
from sdpmean._bounds.proven import build_member_design
from tests.references import MEAN_METHODS

STARS = [0.1, 0.05, 0.1, 0.25, 0.5]


def draw_ratings(rng, size):
    return rng.choice(5, size, p=STARS) + 1.0


def get_half_widths(intervals):
    return (intervals.high - intervals.low) / 2


def audit_columns(x, **options):
    evidence = sm.audit(x, [np.mean(x)], **options).evidence
    return evidence.column_proof, build_member_design(evidence.sampling)


@pytest.fixture
def skewed(rng):
    """Weighted rows with a contamination, so that no term of an inequality is 0."""
    s = rng.uniform(0.3, 2, 3000)
    x = rng.normal(size=3000) + s
    return x, s / s.mean(), *audit_columns(x, weights=s, contamination=0.002)


def test_solve_radius_balances_the_inequality_on_the_rows(skewed):
    x, s, certificate, design = skewed
    event = columns._plan_event(design, 0.02, 1.0)
    y, w = certificate.standardize(x), x >= certificate.lower[1]
    below, between, _ = certificate.split_sums(1, 0)
    moments, theta, sigma = columns.compute_moments(certificate, between, below[0]), 0.1, 1.3
    radius = columns._solve_radius(event, moments, (theta, sigma))
    a, c, m = event.a, event.c, np.average(y, weights=w * s)
    f, h = -np.log(1 - 1 / (4 * a)), 1 / (4 * c)
    terms = [theta * s * (sign * (y - m) + radius) for sign in (1, -1)]
    lower_side = min(w @ (z - c * z**2) for z in terms) - f * np.sum(~w)
    assert np.sum(~w) == 3
    assert lower_side == pytest.approx(
        a * (s @ s) * (theta * sigma) ** 2 - np.log(0.02) + 6 * (f + h)
    )


def test_bound_deviations_solves_the_lower_tail_at_the_largest_error(rng):
    s = rng.uniform(0.3, 2, 1000)
    x, s = rng.uniform(-1, 1, 1000) + s, s / s.mean()
    x[:2] = 1e6
    certificate, design = audit_columns(x, weights=s, contamination=0.002)
    event = columns._plan_event(design, 0.02, 1.0)
    sigma = columns._bound_deviations(certificate, event, 0.004, np.array([6.0]))[0]
    floor, drop_cost = plan_lower_tail(design, 0.004, 6 * np.sum(s**4))
    constant = event.a * (s @ s) / event.beta + event.cost + 2 * event.f
    y, s, divisor = certificate.standardize(x[2:]), s[2:], floor - 2 * drop_cost
    y -= np.average(y, weights=s)
    least = np.sqrt(np.sum((s * y) ** 2) / divisor)

    def compute_excess(error):
        terms = [event.beta**-0.5 * s * (sign * y / least + error) for sign in (1, -1)]
        return min(np.sum(z - event.c * z**2) for z in terms) - constant

    error = scipy.optimize.brentq(compute_excess, 0, 1)
    squares = max(np.sum((s * (y + sign * error * sigma)) ** 2) for sign in (1, -1))
    assert divisor * sigma**2 == pytest.approx(squares, rel=1e-7)


def test_plan_events_probabilities_sum_to_delta(skewed):
    design = skewed[-1]
    main, grid = (
        np.exp(design.corrupted * (event.f + 1 / (4 * event.c)) - event.cost)
        for event in columns._plan_events(design, 0.1)
    )
    assert 2 * (main + 4096 * grid) == pytest.approx(0.1)


@pytest.mark.parametrize("corrupted", [0, 2])
@pytest.mark.parametrize("bound", [0.1, 0.7, 1.1, 5.0])
def test_prove_variance_limits_is_the_worst_case_over_the_true_deviation(rng, bound, corrupted):
    x = np.r_[np.full(corrupted, -1e6), rng.choice([-1.0, 1.0], 2000 - corrupted)]
    certificate, design = audit_columns(x, contamination=corrupted / 2000)
    main, grid = columns._plan_events(design, 0.05)
    moments, radii = (
        columns.compute_moments(certificate, certificate.split_sums(corrupted, 0)[1], corrupted),
        [],
    )
    for sigma in np.geomspace(1e-2, 1, 40) * bound / certificate.scales:
        cases = [(main, main.beta**-0.5 / sigma), *((grid, 2.0**j) for j in range(-8, 4))]
        solutions = (columns._solve_radius(e, moments, (t, sigma)) for e, t in cases)
        radii.append(min(solutions))
    low = columns.prove_variance_limits(certificate, design, 0.05, np.array([bound]))[0]
    assert 1 - 1e-9 <= (moments.offset - certificate.standardize(low)) / max(radii) < 1.15


def test_prove_kurtosis_limits_reserves_the_share_of_the_variance(rng):
    certificate, design = audit_columns(rng.normal(size=2000))
    kurtosis, main = np.array([10.0]), columns._plan_events(design, 0.046)[0]
    sigma = columns._bound_deviations(certificate, main, 0.004, kurtosis) * certificate.scales
    np.testing.assert_allclose(
        columns.prove_kurtosis_limits(certificate, design, 0.05, kurtosis),
        columns.prove_variance_limits(certificate, design, 0.046, sigma),
    )


def test_bound_mean_log_is_valid_and_exact_on_two_points(rng):
    for z in (*rng.uniform(-0.9, 3, (50, 7)), np.repeat([-0.5, 2.0], [30, 4])):
        bound = betting.bound_mean_log(z.mean(), np.mean(z**2), z.min())
        assert bound <= np.log1p(z).mean() + 1e-12
    assert bound == pytest.approx(np.log1p(z).mean())


def compute_log_capitals(x, s, m, log_term):
    stakes = np.sqrt(2 * log_term / (s @ s * m * (1 - m))) / betting._RHOS
    return np.log1p(np.outer(np.minimum(stakes, 0.9 / (s.max() * m)), s * (x - m))).sum(axis=1)


@pytest.mark.parametrize("corrupted", [0, 10])
def test_prove_range_limits_flags_match_the_exact_product(rng, corrupted):
    x = (rng.random(1000) < 0.2).astype(float)
    x[: corrupted // 2] = -9
    certificate, design = audit_columns(x, contamination=corrupted / 1000)
    x = x.clip(0, 1)
    low, high = betting.prove_range_limits(certificate, design, 0.05, (np.zeros(1), np.ones(1)))
    for values, m in ((np.sort(x), low[0]), (np.sort(1 - x), 1 - high[0])):
        values[1000 - corrupted :] = 0
        capital = betting._PRIOR @ np.exp(
            compute_log_capitals(values, np.ones(1000), m, np.log(40))
        )
        assert capital == pytest.approx(40, rel=1e-4)
    assert betting._PRIOR.sum() == pytest.approx(1)


def test_make_capital_weighted_rows_use_their_own_moments(rng):
    x = rng.random(1000)
    s = (1 + x) / np.mean(1 + x)
    capital = betting._make_capital(*audit_columns(x, weights=s), np.zeros(1), np.ones(1))
    stakes = np.minimum(np.sqrt(2 * 3.0 / (s @ s * 0.25)) / betting._RHOS, 1.8 / s.max())
    z = np.outer(s * (x - 0.5), stakes)
    lowest = stakes * s.max() * (x.min() - 0.5)
    expected = 1000 * betting.bound_mean_log(z.mean(axis=0), np.mean(z**2, axis=0), lowest)
    np.testing.assert_allclose(capital(np.array([0.5]), 0, 3.0)[:, 0], expected, rtol=1e-6)


def test_prove_range_limits_weighted_junk_stays_below_the_clean_product(rng):
    s = rng.uniform(0.3, 2, 1000)
    s /= s.mean()
    x = rng.beta(2, 1, 1000) * s / s.max()
    heaviest = np.argsort(-s)[:10]
    x[heaviest], observed = 0, x.copy()
    observed[heaviest] = np.repeat([-99, 99], [2, 8])
    certificate, design = audit_columns(observed, weights=s, contamination=0.01)
    low = betting.prove_range_limits(certificate, design, 0.05, (np.zeros(1), np.ones(1)))[0][0]
    assert 40 <= betting._PRIOR @ np.exp(compute_log_capitals(x, s, low, np.log(40))) < 4e3


def test_prove_difference_limits_match_the_exact_joint_product(rng, monkeypatch):
    monkeypatch.setattr(betting, "_CELL_COUNT", 2048)
    x, y = (rng.random(1500) < 0.3) * 1.0, (rng.random(500) < 0.2) * 1.0
    samples, bounds = (audit_columns(x), audit_columns(y)), (np.zeros(1), np.ones(1))
    low = betting.prove_difference_limits(*samples, 0.05, bounds)[0][0]
    log_term, capitals = np.log(2 / 0.0475), []
    first, second = (np.ravel(betting.prove_range_limits(*s, 0.00125, bounds)) for s in samples)
    for m in np.linspace(max(second[0], first[0] - low), min(second[1], first[1] - low), 40):
        logs = compute_log_capitals(x, np.ones(1500), m + low, log_term / 4)
        logs += compute_log_capitals(1 - y, np.ones(500), 1 - m, 3 * log_term / 4)
        capitals.append(betting._PRIOR @ np.exp(logs))
    assert 0.999 <= min(capitals) / np.exp(log_term) < 1.05


@pytest.mark.parametrize("contamination", [0, 0.005])
@pytest.mark.parametrize("assumption", ["kurtosis", "value_range"])
def test_intervals_rare_spikes_hold_at_level(rng, assumption, contamination):
    """Each column is one trial, from which the adversary deletes spikes."""
    p, n = (0.1 if assumption == "kurtosis" else 0.01), 1000
    X = (rng.random((n, 500)) < p).astype(float)
    X[X.cumsum(axis=0) <= n * contamination] = 0
    option = {"kurtosis": 1 / (p * (1 - p)) - 3, "value_range": (0, 1)}[assumption]
    fit = sm.audit(X, X.mean(axis=0), contamination=contamination)
    result = fit.intervals(0.7, **{assumption: option})
    ratios = (p - result.estimate) / (result.high - result.estimate)
    assert 0.2 < np.quantile(ratios, 0.85) < 1


def test_intervals_and_box_meet_their_width_targets(rng):
    X, ratings = (
        rng.normal(size=(3000, 20)) * np.geomspace(1e-3, 1e3, 20),
        draw_ratings(rng, (2, 2500)),
    )
    fit, (a, b) = sm.estimate(X), map(sm.estimate, ratings)
    errors = X.std(axis=0) / 3000**0.5
    ratios = {
        1.6: get_half_widths(fit.intervals(kurtosis=10)) / (1.96 * errors),
        1.2: fit.confidence_set(shape="box", kurtosis=10).half_widths
        / (np.log(800) * 2) ** 0.5
        / errors,
        1.5: get_half_widths(a.intervals(value_range=(1, 5))) / (1.96 * ratings[0].std() / 50),
        1.55: get_half_widths(a.compare(b, value_range=(1, 5)))
        / (1.96 * np.hypot(*ratings.std(axis=1)) / 50),
    }
    for target, ratio in ratios.items():
        assert 0.88 * target < np.median(ratio) < target


@pytest.mark.parametrize("method", MEAN_METHODS)
def test_confidence_set_box_is_the_intervals_at_delta_over_d(rng, method, tmp_path):
    X = draw_ratings(rng, (9000, 2))
    method(X).save(tmp_path / "fit")
    fit = sm.load(tmp_path / "fit")
    assert fit.verify(X)
    for option in ({"kurtosis": [5, 9]}, {"value_range": (1, [5, 6])}):
        box, result = fit.confidence_set(0.9, shape="box", **option), fit.intervals(0.95, **option)
        expected = np.maximum(result.high - fit.location, fit.location - result.low)
        np.testing.assert_allclose(box.half_widths, expected)
        assert (box.kind, box.shape, result.kind) == ("proven", "box", "proven")
        assert box.contains(np.full(2, np.arange(1, 6) @ STARS))


def test_intervals_large_array_uses_every_row(rng):
    X = (rng.random((600_000, 2)) < 0.001).astype(float)
    fit, errors = sm.estimate(X), (X.var(axis=0) / len(X)) ** 0.5
    X[-1, 1] = 2
    assert np.all(get_half_widths(fit.intervals(value_range=(0, 1))) < 1.6 * 1.96 * errors)
    with pytest.raises(ValueError, match=r"column 1 has values from 0\.0 to 2\.0"):
        sm.estimate(X).intervals(value_range=(0, 1))


def test_intervals_contamination_covers_junk_up_to_its_count(rng):
    x = draw_ratings(rng, 2000)
    x[:20] = np.repeat([-1, 99], [5, 15])
    for option in ({"value_range": (1, 5)}, {"kurtosis": 4}):
        result = sm.estimate(x, contamination=0.01).intervals(**option)
        assert 3.5 < result.low[0] < 4 < result.high[0] < 4.5
    x[:21] = 99
    with pytest.raises(ValueError, match=r"more lie outside.*than the 20"):
        sm.estimate(x, contamination=0.01).intervals(value_range=(1, 5))


def test_intervals_informative_weights_and_keys_hold_the_weighted_mean(rng):
    sizes = rng.integers(1, 5, 10_000)
    x, keys = (rng.random(10_000) < sizes / 5) * 1.0, np.repeat(np.arange(10_000), sizes)
    by_weight = sm.estimate(x, weights=sizes).intervals(value_range=(0, 1))
    by_key = sm.estimate(x[keys], keys=keys).intervals(value_range=(0, 1))
    assert 0.57 < by_weight.low[0] < 0.6 < by_weight.high[0] < 0.63
    np.testing.assert_allclose([by_key.low, by_key.high], [by_weight.low, by_weight.high])


def test_compare_shared_keys_and_lift_use_the_union_bound(rng):
    keys, (x, y) = np.arange(2000), draw_ratings(rng, (2, 2000))
    a, b = sm.estimate(x, keys=keys), sm.estimate(y, keys=keys)
    first, second = (fit.intervals(0.975, value_range=(1, 5)) for fit in (a, b))
    paired = a.compare(b, value_range=(1, 5))
    assert paired.low == pytest.approx(first.low - second.high)
    assert a.compare(sm.estimate(y, keys=keys + 2000), value_range=(1, 5)).low > paired.low
    lift = a.compare(b, value_range=(1, 5), relative=True)
    assert lift.high == pytest.approx(first.high / second.low - 1)
    assert a.compare(sm.estimate(y - 4), kurtosis=5, relative=True).high == np.inf


def test_intervals_p_value_is_the_least_level_that_excludes_zero(rng):
    x = scipy.stats.zscore(rng.normal(size=3000))
    result = sm.estimate(x[:, None] + [0, 0.06, -1]).intervals(kurtosis=10)
    assert result.p_value == pytest.approx([1, 0.05, 1e-5])


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_intervals_rescaled_and_constant_columns_are_equivariant(rng, scale):
    X = np.column_stack([rng.normal(size=1000), np.full(1000, 7.0)])
    fit, scaled = sm.estimate(X), sm.estimate(X * scale)
    assert scaled.verify(X * scale)
    assert fit.intervals(kurtosis=4).low[1] == 7
    assert scaled.intervals(kurtosis=4).low / scale == pytest.approx(fit.intervals(kurtosis=4).low)
    result = scaled.intervals(value_range=(-9 * scale, 9 * scale))
    assert result.low / scale == pytest.approx(fit.intervals(value_range=(-9, 9)).low)


def test_intervals_series_options_are_matched_by_label(rng):
    fit = sm.estimate(pd.DataFrame(rng.random((500, 2)) * [1, 100], columns=["a", "b"]))
    labelled = fit.intervals(value_range=(0, pd.Series({"b": 100, "a": 1})))
    np.testing.assert_array_equal(labelled.high, fit.intervals(value_range=(0, [1, 100])).high)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"value_range": 5}, TypeError, "pair"),
        ({"value_range": (5, 1)}, ValueError, "low < high"),
        ({"value_range": (0, np.inf)}, ValueError, "value_range is NaN or infinite"),
        ({"value_range": (0, [1, 2])}, ValueError, r"shape \(4,\)"),
        ({"value_range": (0, 1)}, ValueError, "outside value_range"),
        ({"value_range": (-99, 99), "kurtosis": 3}, ValueError, "alone"),
        ({"kurtosis": 0.5}, ValueError, "kurtosis must lie"),
        ({"kurtosis": 100}, ValueError, "too few"),
    ],
)
def test_intervals_invalid_assumption_raises(X, options, error, message):
    with pytest.raises(error, match=message):
        sm.estimate(X).intervals(**options)


def test_intervals_serial_rows_raise(X):
    with pytest.raises(ValueError, match="serial=True"):
        sm.estimate(X, serial=True).intervals(kurtosis=3)


def test_audit_large_data_gives_tighter_range_interval_than_estimate(rng, monkeypatch):
    monkeypatch.setattr("sdpmean._estimators.pipeline._MAX_COLUMN_PASS_CELLS", 2**20)
    X = rng.integers(1, 6, (600_000, 2)).astype(float)
    fit = sm.estimate(X)
    assert fit.verify(X)
    blocks, rows = (f.intervals(value_range=(1, 5)) for f in (fit, sm.audit(X, fit.location)))
    assert np.all((blocks.low < rows.low) & (rows.low < 3) & (rows.high > 3))
    assert np.all(rows.high < blocks.high)
