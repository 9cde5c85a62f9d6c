"""Proven bounds through the public interface."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import sdpmean as sm
from sdpmean._bounds.proven import build_design
from sdpmean._data.sources import open_source
from sdpmean._utils.hashing import sample_indices
from sdpmean.certificates.filtered import measure_filters
from sdpmean.certificates.spectral import Weighting
from tests.references import BLOCK_METHODS, MEAN_METHODS, ROOT, norm, with_cluster


def compute_gaussian_bound(n, trace, top=1.0):
    return np.sqrt(trace / n) + np.sqrt(2 * top * np.log(20) / n)


def get_radius(fit, **bounds):
    return fit.confidence_set(0.95, **bounds).radius


@pytest.mark.parametrize(("n", "d"), [(250, 1), (250, 125), (1000, 20), (70_000, 8)])
@pytest.mark.parametrize("decay", [0, 2])
def test_confidence_set_gaussian_rows_matches_gaussian_bound(rng, n, d, decay):
    spectrum = np.arange(1.0, d + 1) ** -decay
    X, best = rng.normal(size=(n, d)) * spectrum**0.5, compute_gaussian_bound(n, spectrum.sum())
    fit = sm.estimate(X)
    assert 0.9 * best < get_radius(fit, trace=spectrum.sum(), lambda_max=1) < 1.2 * best
    if n >= 1000:
        assert best < get_radius(fit, kurtosis=10) < 1.35 * best


@pytest.mark.parametrize("method", MEAN_METHODS)
def test_confidence_set_every_estimator_with_outliers_is_tight(rng, method):
    X = rng.standard_t(5, size=(4000, 3)) * 0.6**0.5
    X[:8] = 1e4
    fit = method(X, contamination=0.002)
    assert isinstance(fit.proof, sm.SpectralCertificate)
    assert fit.proof.verify(fit.unit_means(X))
    assert not fit.proof.weights[:8].any()
    for bound in (get_radius(fit, trace=3, lambda_max=1), get_radius(fit, kurtosis=9) / 1.6):
        assert norm(fit) < bound < 3 * (compute_gaussian_bound(4000, 3) + 0.002**0.5)


@pytest.mark.parametrize(("n", "distance"), [(2000, 3), (2000, 100), (150_000, 4), (150_000, 8)])
def test_confidence_set_contaminated_grows_as_square_root(rng, n, distance):
    X = with_cluster(rng, n, 10, n // 10, distance)
    fit = sm.estimate(X, contamination=0.1)
    assert fit.verify(X)
    assert (
        2
        < get_radius(fit, trace=10, lambda_max=1) / (compute_gaussian_bound(n, 10) + 0.1**0.5)
        < 3.4
    )


def test_build_design_subsample_inflates_corrupted_count(rng):
    fit = sm.estimate(da.from_array(rng.normal(size=(100_000, 2))), contamination=0.1)
    design, delta = build_design(fit.evidence.sampling, fit.proof.sizes, 0.05)
    expected = 0.1 * len(design.masses)
    assert len(design.masses) < 40_000
    assert 2.5 < (design.corrupted - expected) / (0.9 * expected) ** 0.5 < 4
    assert delta == pytest.approx(0.045)


@pytest.mark.parametrize("is_aimed", [False, True])
def test_error_bound_corrupted_subsample_holds_through_all_rows(rng, is_aimed, tmp_path):
    X = rng.normal(size=(400_000, 3)) * [1, 1, 0.01]
    rule = sm.audit(X, np.zeros(3), contamination=0.1).evidence.sampling.units
    sample = sample_indices(len(X), rule.count, rule.seed)
    X[sample[:40_000] if is_aimed else slice(40_000), 0] += 10
    sm.audit(X, [10, 0, 0] if is_aimed else [0, 0, 0], contamination=0.1).save(tmp_path / "fit")
    fit = sm.load(tmp_path / "fit")
    assert fit.verify(da.from_array(X, chunks=(70_000, 3)))
    assert norm(fit) + 0.3 < get_radius(fit, trace=2.1, lambda_max=1) < norm(fit) + 1.2
    assert fit.confidence_set(shape="box", lambda_max=1).contains(np.zeros(3))
    kept = fit.proof.filters[0]
    for change in ({"mass": kept.mass + 1}, {"gains": 2 * kept.gains}, {"deviation": 1.0}):
        assert not replace(
            fit, proof=replace(fit.proof, filters=(replace(kept, **change),))
        ).verify(X)
    assert not replace(fit, proof=replace(fit.proof, filters=())).verify(X)


def test_measure_filters_matches_weighting_of_the_kept_rows(rng):
    X, s, center = rng.normal(size=(500, 3)), rng.uniform(0.5, 1.5, 500), rng.normal(size=3)
    origin, gains, directions = (
        rng.normal(size=3) / 3,
        np.array([0.3, 0.2, 0.1]),
        rng.normal(size=(3, 1)),
    )
    rows = open_source(X, weights=s)
    (actual,) = measure_filters(rows, [(origin, gains, directions)], center)
    y = (X - origin) * gains * rows.weights[:, None]
    is_kept = (y**2).sum(axis=1) + (y @ directions)[:, 0] ** 2 <= 1
    expected = Weighting.measure(X, s, is_kept * 1.0, center)
    assert 0.5 < actual.weights[0] == is_kept.mean() < 1
    for name in ("offset", "deviation", "scales", "correlation", "lean"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name))
    fit = sm.audit(X, center, weights=s, contamination=0.01)
    radii = [
        replace(fit, proof=replace(fit.proof, **change)).error_bound(trace=3)
        for change in ({"filters": (actual,)}, {"weightings": (expected,)})
    ]
    assert radii[0] == pytest.approx(radii[1])


def test_error_bound_huge_corrupted_key_has_capped_mass(rng):
    X, keys = np.r_[rng.normal(size=2000), np.full(5000, 50.0)], np.minimum(np.arange(7000), 2000)
    fit = sm.audit(X, [0], keys=keys, contamination=0.001)
    assert fit.verify(X)
    expected = sm.audit(X[:2001], [0], contamination=0.001).error_bound(trace=1)
    assert fit.error_bound(trace=1) == pytest.approx(expected)
    assert fit.confidence_set(shape="box", kurtosis=4).radius < 0.25
    X[2000:] = 1
    fit = sm.estimate(X, keys=keys, contamination=0.001)
    assert fit.verify(X)
    assert fit.error_bound(trace=1) < 1.1 * expected


def test_error_bound_heavy_rows_with_more_variance_holds_for_the_table_variance(rng):
    is_heavy = np.arange(2000) < 40
    weights, misses = np.where(is_heavy, 20.0, 1.0), []
    for _ in range(20):
        # The table's variance is 0.98, nearly all from an event that most samples lack.
        x = np.where(is_heavy, 70 * (rng.random(2000) < 0.01) - 0.7, rng.normal(0, 0.1, 2000))
        fit = sm.audit(x, [np.average(x, weights=weights)], weights=weights, delta=0.05)
        radii = [
            fit.error_bound(trace=1),
            get_radius(fit, covariance=[[1]]),
            get_radius(fit, shape="box", lambda_max=1),
            fit.error_bound(trace=1, homoscedastic=True),
        ]
        misses.append(norm(fit) > np.array(radii))
    assert np.sum(misses, axis=0)[:3].max() <= 1
    assert np.sum(misses, axis=0)[3] > 5


def test_confidence_set_homoscedastic_weights_match_kish_sample_size(rng):
    weights = rng.lognormal(0, 0.5, 5000)
    fit = sm.estimate(rng.normal(size=(5000, 2)), weights=weights)
    expected = compute_gaussian_bound(weights.sum() ** 2 / (weights @ weights), 2)
    radius = get_radius(fit, trace=2, lambda_max=1, homoscedastic=True)
    assert radius == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("container", ["array", "memory map"])
def test_estimate_long_contaminated_defers_passes_unless_rows_are_on_disk(rng, tmp_path, container):
    original = rng.normal(size=(150_000, 10))
    np.save(tmp_path / "rows.npy", original)
    X = np.load(tmp_path / "rows.npy", mmap_mode="r+" if container == "memory map" else None)
    fit = sm.estimate(X, contamination=0.1)
    assert ("filters" in vars(fit._builder)) == (container == "memory map")
    X[:] = 0
    assert fit.proof.filters
    assert fit.verify(original)


def test_centrality_bound_subsample_reserves_half_of_delta():
    fit = sm.load(ROOT / "tests" / "fixtures" / "format_1" / "thinned.npz")
    X = np.random.RandomState(0).standard_normal((100_000, 2))
    assert fit.verify(X)
    with pytest.raises(ValueError, match=r"level must be below 0\.995"):
        fit.confidence_set(0.996, trace=2)
    bound = fit.evidence.centrality_bound
    for change in ({"corrupted": int(0.97 * bound.corrupted)}, {"smallest_block": 2.0}):
        evidence = replace(fit.evidence, centrality_bound=replace(bound, **change))
        assert not replace(fit, evidence=evidence).verify(X)
    with pytest.raises(ValueError, match=r"format 1.*audit"):
        fit.error_bound(kurtosis=3)


@pytest.mark.parametrize("method", [sm.estimate, *BLOCK_METHODS])
def test_error_bound_stream_and_dask_match_array(rng, method):
    X = rng.normal(size=(70_000, 3)) + 1e9
    expected = sm.audit(X, X.mean(axis=0)).error_bound(kurtosis=5)
    for source in (iter(np.array_split(X, 9)), da.from_array(X, chunks=(9000, 3))):
        fit = method(source)
        assert fit.verify(X)
        assert fit.error_bound(kurtosis=5) == pytest.approx(expected, rel=0.45)
    fit = method(sm.BlockMeans(101).update(X))
    assert get_radius(fit, trace=3, lambda_max=1) < 1.5 * compute_gaussian_bound(70_000, 3)


def test_error_bound_repeated_rows_count_once_per_key(rng):
    users = rng.normal(size=(740, 2))
    keys = np.repeat(np.arange(740), 5)
    by_key = sm.audit(users[keys], [0, 0], keys=keys)
    for bounds in ({"trace": 2}, {"kurtosis": 4}):
        assert by_key.error_bound(**bounds) == pytest.approx(
            sm.audit(users, [0, 0]).error_bound(**bounds)
        )
    assert by_key.verify(users[keys])
    assert "740 keys are independent" in " ".join(str(by_key).split())


def test_confidence_set_unequal_keys_matches_kish_sample_size(rng):
    sizes = np.ceil(rng.lognormal(0, 1, 20_000)).astype(int)
    keys = np.repeat(np.arange(20_000), sizes)
    X = rng.normal(size=(20_000, 2))[keys]
    fit = sm.audit(X, X.mean(axis=0), keys=keys)
    effective = sizes.sum() ** 2 / (sizes @ sizes)
    assert get_radius(fit, trace=2, lambda_max=1) == pytest.approx(
        compute_gaussian_bound(effective, 2), rel=0.06
    )


def test_notes_outliers_above_contamination_are_reported(rng):
    fit = sm.sdp_mean(with_cluster(rng, 2000, 3, 100, 1e5), contamination=0.01)
    assert "100 of 2000 rows are outliers, where contamination=0.01 covers 20" in fit.notes[0]


@pytest.mark.parametrize("bad", [0, 100])
def test_confidence_set_covariance_matches_whitened_ball(rng, bad):
    root = np.array([[1e3, 0, 0], [9e2, 50, 0], [0, 0, 1e-4]])
    white = rng.normal(size=(2000, 3))
    white[:bad, 2] = 30
    X, covariance, names = white @ root.T, root @ root.T, list("abc")
    fit = sm.estimate(pd.DataFrame(X, columns=names), contamination=bad / 2000)
    region = fit.confidence_set(covariance=covariance)
    assert (region.kind, region.shape) == ("proven", "ellipsoid")
    assert region.contains(np.zeros(3))
    whitened_fit = sm.audit(white, np.linalg.solve(root, fit.location), contamination=bad / 2000)
    for v in (*np.eye(3), np.array([0.9, -1, 0])):
        half_width = (region.support(v) - v @ fit.location) / np.sqrt(v @ covariance @ v)
        assert half_width == pytest.approx(
            get_radius(whitened_fit, trace=3, lambda_max=1), rel=0.05 if bad else 1e-3
        )
    labelled = pd.DataFrame(covariance, names, names).iloc[::-1, [1, 0, 2]]
    np.testing.assert_array_equal(fit.confidence_set(covariance=labelled).scales, region.scales)


def test_confidence_set_singular_covariance_is_flat(rng):
    X = np.column_stack([np.eye(3)[rng.integers(3, size=3000)], np.full(3000, 7.0)])
    covariance = np.pad(np.eye(3) / 3 - 1 / 9, (0, 1))
    region = sm.audit(X, X.mean(axis=0)).confidence_set(covariance=covariance)
    assert region.contains([1 / 3, 1 / 3, 1 / 3, 7])
    assert region.half_widths[3] == 0
    assert region.support([1, 1, 1, 0]) == pytest.approx(1, abs=1e-4)
    assert region.half_widths[0] == pytest.approx(
        (2 / 9) ** 0.5 * compute_gaussian_bound(3000, 2), rel=0.05
    )


def test_audit_distant_location_adds_its_distance(X):
    frame = pd.DataFrame(X, columns=list("abcd"))
    near, far = sm.audit(frame, frame.mean()[::-1]), sm.audit(X, X.mean(axis=0) + 5)
    np.testing.assert_allclose(near.location, X.mean(axis=0))
    assert near.verify(X)
    assert far.verify(X)
    assert far.error_bound(trace=12) == pytest.approx(near.error_bound(trace=12) + 10, rel=0.01)
    assert far.confidence_set(shape="box").contains(X.mean(axis=0))
    with pytest.raises(ValueError, match=r"location must have shape \(4,\)"):
        sm.audit(X, [1, 2])


@pytest.mark.parametrize("scale", [1e-140, 1e3, 1e140])
def test_error_bound_rescaled_data_is_equivariant(X, scale):
    fit, scaled = sm.estimate(X), sm.estimate(scale * X)
    assert scaled.error_bound(kurtosis=5) / scale == pytest.approx(fit.error_bound(kurtosis=5))
    assert scaled.error_bound(trace=12 * scale**2) / scale == pytest.approx(
        fit.error_bound(trace=12)
    )


def test_error_bound_zero_variance_or_few_rows_is_finite(X):
    constant = np.full((100, 2), 3.0)
    assert sm.estimate(constant).error_bound(trace=0) == 0
    assert sm.estimate(np.tile(constant, (9, 1))).error_bound(kurtosis=3) == 0
    constant[:5] = 9
    assert sm.audit(constant, [3, 4], contamination=0.05).error_bound(
        lambda_max=0
    ) == pytest.approx(1)
    for n in (1, 2, 5):
        assert np.sqrt(1 / n / 0.01) / 4 < sm.estimate(X[:n, 0]).error_bound(trace=1) < 200


def test_error_bound_understated_trace_follows_sample_variance(rng):
    fit = sm.estimate(rng.normal(size=(50, 2)))
    assert 0.2 < fit.error_bound(trace=1e-3) < 1


@pytest.mark.parametrize(("n", "contamination"), [(100_000, 0.499999), (50_000, 0.49)])
def test_error_bound_contamination_near_half_is_finite(rng, n, contamination):
    X = rng.normal(size=(n, 2))
    fit = sm.estimate(X, contamination=contamination)
    assert fit.verify(X)
    assert norm(fit) < fit.error_bound(trace=2) < np.inf


def test_summary_radius_is_at_least_error_bound(rng):
    fit = sm.estimate(rng.normal(size=(1000, 4)) * 50)
    words = str(fit).partition("proved:")[2].replace(",", "").split()
    stated, deviation, spread = (
        float(words[words.index(word) + shift])
        for word, shift in (("within", 1), ("any", -2), ("all", -2))
    )
    assert (deviation, spread) == pytest.approx((53, 100), rel=0.11)
    assert 1 <= stated / fit.error_bound(trace=spread**2, lambda_max=deviation**2) < 1.15


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: sm.geometric_median(X).error_bound(trace=1), "not one"),
        (lambda X: sm.sdp_mean(X).error_bound(), "give either"),
        (lambda X: sm.sdp_mean(X).error_bound(trace=1, kurtosis=3), "give either"),
        (lambda X: sm.sdp_mean(X).error_bound(trace=-1), "trace"),
        (lambda X: sm.sdp_mean(X).error_bound(kurtosis=0.5), "kurtosis"),
        (lambda X: sm.sdp_mean(X).error_bound(kurtosis=100), "too few"),
        (lambda X: sm.sdp_mean(X, contamination=0.1).error_bound(kurtosis=9), "too large"),
        (lambda X: sm.sdp_mean(X).error_bound(trace=0), "vary far more"),
        (lambda X: sm.sdp_mean(X).error_bound(trace=1e-6), "vary far more"),
        (lambda X: sm.sdp_mean(X).confidence_set(covariance=np.eye(3)), "shape"),
        (lambda X: sm.sdp_mean(X).confidence_set(covariance=np.eye(4) - 0.5), "semidefinite"),
        (lambda X: sm.sdp_mean(X).confidence_set(covariance=np.diag([1, 1, 0, 1])), "column 2"),
        (lambda X: sm.sdp_mean(X).confidence_set(covariance=np.eye(4), trace=4), "alone"),
        (
            lambda X: sm.sdp_mean(sm.BlockMeans(9).update(X, range(300))).error_bound(trace=1),
            "independent keys",
        ),
    ],
)
def test_proven_bound_invalid_assumption_raises(X, call, message):
    with pytest.raises(ValueError, match=message):
        call(X)


def test_summary_outliers_with_overflowing_squares_gives_no_warning(rng):
    X = rng.normal(size=(200, 3))
    X[:3] = 1e289
    assert "proved" in str(sm.estimate(X, contamination=0.1))
