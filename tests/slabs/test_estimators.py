from dataclasses import replace
from itertools import product

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import sdpmean as sm
from sdpmean._data.block_means import label_rows
from sdpmean._data.conversion import Table
from sdpmean._data.planning import make_block_rule
from sdpmean._data.row_source import RowSource
from sdpmean.certificates.slabs import Level
from sdpmean.slabs.projections import compute_tails
from tests.fuzzing import draw_case
from tests.references import BACK_ENDS, SLAB_METHODS, circle, norm, with_cluster

LP_BACK_ENDS = [*BACK_ENDS, "HIGHS"]


def is_feasible(directions, lower, upper):
    A, b = np.vstack([directions, -directions]), np.concatenate([upper, -lower])
    return scipy.optimize.linprog(np.zeros(A.shape[1]), A, b, bounds=(None, None)).status == 0


@pytest.mark.parametrize("solver", LP_BACK_ENDS)
@pytest.mark.parametrize("scale", [1, 1e-9, 1e12])
def test_intersect_slabs_conflict_gives_farkas_vector_and_widening(solver, scale):
    lower, upper = scale * np.array([-np.inf, 1, -5]), scale * np.array([0, np.inf, 5])
    intersection = sm.intersect_slabs([[1.0], [1.0], [1.0]], lower, upper, solver=solver)
    np.testing.assert_allclose(intersection.farkas, [-0.5, 0.5, 0], atol=1e-5)
    assert intersection.widening == pytest.approx(0.5 * scale, rel=1e-5)


@pytest.mark.parametrize("solver", LP_BACK_ENDS)
def test_intersect_slabs_box_gives_clipped_anchor(solver):
    intersection = sm.intersect_slabs(
        np.eye(3), [0, 0, 0], [1, 1, 1], anchor=[2, 0.5, -3], solver=solver
    )
    np.testing.assert_allclose(intersection.point, [1, 0.5, 0], atol=1e-4)
    np.testing.assert_allclose(intersection.multipliers, [-1, 0, 3], atol=1e-3)


@pytest.mark.parametrize(("n", "trim"), [(9000, 5), (70_000, 5), (9000, 200)])
@pytest.mark.parametrize("ties", [False, True])
def test_compute_tails_clipped_sums_match_definition(rng, n, trim, ties):
    X, directions = rng.standard_t(1.5, size=(n, 3)), rng.normal(size=(70, 3))
    X = np.round(X / 3000) if ties else X
    rows = RowSource(Table(X), omit=False)
    tails = compute_tails(rows, np.zeros(3), directions, trim, group_count=2, seed=5)
    labels = label_rows(make_block_rule(n, 2, 5), n)
    halves = [np.sort(X[labels == half] @ directions.T, axis=0) for half in (0, 1)]
    for q in (256, 8, 0.125, 3.3, 0):
        expected = sum(
            np.clip(values, other[trim] - q, other[-1 - trim] + q).sum(axis=0)
            for values, other in (halves, halves[::-1])
        )
        np.testing.assert_allclose(tails.compute_clipped_sums(q), expected, atol=1e-6)


@pytest.mark.parametrize("case", ["plain", "gross outliers", "near ties", "sparse", "tiny"])
def test_compute_tails_float32_prefilter_matches_sorting(rng, case):
    n, d, trim = 40_000, 40, 3
    X = rng.normal(size=(n, d)) * np.geomspace(1e-6, 1e6, d)
    if case == "gross outliers":
        X[:2], X[2] = 1e200, -1e30
    elif case == "near ties":
        # The values around the quantiles differ by less than the resolution of float32.
        X = rng.normal(size=(n, d))
        X[:, :3] = [30, 70, 110] + np.clip(X[:, :3], -2, 2) + 1e-7 * rng.random((n, 3))
    elif case == "sparse":
        X[20:, 0] = 0
    elif case == "tiny":
        X *= 1e-200
    directions = np.vstack([np.eye(d), rng.normal(size=(30, d))])
    rows = RowSource(Table(X), omit=False)
    tails = compute_tails(rows, np.zeros(d), directions, trim, group_count=1, seed=0)
    ordered = np.sort(directions @ X.T, axis=1)
    low, high = ordered[:, trim, None], ordered[:, -1 - trim, None]
    np.testing.assert_allclose([tails.low.T, tails.high.T], [low, high], rtol=1e-12)
    errors = tails.compute_clipped_sums(0.0) - np.clip(ordered, low, high).sum(axis=1)
    assert np.all(np.abs(errors) <= 1e-9 * (high - low)[:, 0])


@pytest.mark.parametrize("method", SLAB_METHODS)
@pytest.mark.parametrize("scales", [[1e6, 1, 1e-3], np.geomspace(1e6, 1e-3, 8)])
def test_slab_estimator_mixed_units_keeps_each_column_within_its_noise(rng, method, scales):
    # By definition, the tournament's winner can be as noisy as one of its 37 block means.
    sample_size = 2000 / 37 if method is sm.tournament_mean else 2000
    for _ in range(4):
        X = rng.normal(size=(2000, len(scales))) * scales
        assert np.abs(method(X).location / scales).max() < 4 / np.sqrt(sample_size)


def test_tournament_mean_refinement_leaves_thin_column_within_its_noise():
    scales = np.array([1e6, 1, 1e-3])
    X = np.random.default_rng(27).normal(size=(2000, 3)) * scales
    assert np.abs(sm.tournament_mean(X).location / scales).max() < 0.2


@pytest.mark.parametrize("method", SLAB_METHODS)
def test_slab_estimator_subnormal_values_verifies(X, method):
    fit = method(X * 1e-315)
    assert fit.verify(X * 1e-315)
    np.testing.assert_allclose(fit.location / 1e-315, method(X).location, atol=0.2)


@pytest.mark.parametrize("method", [sm.tournament_mean, sm.trimmed_mean])
def test_slab_estimator_labelled_net_and_norm_are_matched_to_columns(X, rng, method):
    frame = pd.DataFrame(X * [1, 3, 9, 27], columns=list("abcd"))
    net, matrix = pd.DataFrame(rng.normal(size=(30, 4)), columns=frame.columns), frame.cov()
    fit = method(frame, directions=net.iloc[:, ::-1], norm=matrix.iloc[::-1, ::-1])
    expected = method(frame, directions=net.to_numpy(), norm=matrix.to_numpy())
    np.testing.assert_allclose(fit.location, expected.location)


def test_tournament_mean_anchor_outside_span_is_projected(rng):
    X = rng.normal(size=(2000, 80))
    fit = sm.tournament_mean(X, anchor=np.full(80, 1e4))
    assert norm(fit) < 3 * np.sqrt(80 / 2000)
    assert fit.verify(X)


def test_directional_mean_axes_are_centered_on_trimmed_means(X):
    certificate = sm.directional_mean(X, directions=np.eye(4)).certificate
    expected = np.sort(X, axis=0)[6:-6].mean(axis=0)
    np.testing.assert_allclose((certificate.lower + certificate.upper) / 2, expected)


def test_directional_mean_scaled_columns_scale_widths(rng):
    scales = np.array([1, 1e-2, 1e-4])
    certificate = sm.directional_mean(
        rng.normal(size=(4000, 3)) * scales, directions=np.eye(3)
    ).certificate
    expected = 2 * scales * np.sqrt(2 * np.log(100) / 4000)
    np.testing.assert_allclose(certificate.upper - certificate.lower, expected, rtol=0.1)


@pytest.mark.parametrize("solver", LP_BACK_ENDS)
@pytest.mark.parametrize("method", [sm.trimmed_mean, sm.tournament_mean])
def test_slab_search_last_level_is_narrowest_feasible(X, method, solver):
    fit = method(X, solver=solver)
    certificate = fit.certificate
    assert is_feasible(certificate.directions, certificate.lower, certificate.upper)
    assert not is_feasible(certificate.directions, certificate.empty_lower, certificate.empty_upper)
    assert not is_feasible(
        certificate.directions[certificate.conflicts],
        certificate.empty_lower[certificate.conflicts],
        certificate.empty_upper[certificate.conflicts],
    )
    assert [step.feasible for step in certificate.history] == [True] * (
        len(certificate.history) - 1
    ) + [False]
    np.testing.assert_allclose(np.diff(np.log2([step.width for step in certificate.history])), -1)
    np.testing.assert_allclose(fit.location, method(X).location, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda certificate: {"center": certificate.center + 1},
        lambda certificate: {"lower": certificate.lower - 0.01},
        lambda certificate: {"upper": certificate.upper + 0.01},
        lambda certificate: {"directions": certificate.directions[::-1]},
        lambda certificate: {"farkas": -certificate.farkas},
        lambda certificate: {"farkas": np.roll(certificate.farkas, 1)},
        lambda certificate: {"farkas": 0 * certificate.farkas},
        lambda certificate: {"farkas": None},
        lambda certificate: {"farkas": None, "history": certificate.history[:-1]},
        lambda certificate: {"empty_lower": certificate.empty_lower + 1},
    ],
)
def test_verify_corrupted_certificate_fails(X, change):
    fit = sm.trimmed_mean(X)
    assert fit.verify(X)
    corrupted = replace(fit.certificate, **change(fit.certificate))
    assert not replace(fit, certificate=corrupted, location=corrupted.center).verify(X)


def compute_tournament_radius(blocks, a):
    """The radius of T_a, by testing candidates against the definition along many rays."""
    rays, low, high = circle(3000), np.zeros(3000), np.full(3000, 30.0)
    values = np.linalg.norm(blocks - a, axis=1)
    for _ in range(25):
        t = (low + high) / 2
        candidates = np.linalg.norm(blocks - (a + t[:, None] * rays)[:, None], axis=2)
        wins = (candidates <= values).sum(axis=1) >= len(blocks) / 2
        low, high = np.where(wins, t, low), np.where(wins, high, t)
    return low.max()


@pytest.mark.parametrize("k", [3, 7, 8, 15])
def test_tournament_mean_plane_is_exact(rng, k):
    blocks = rng.standard_t(4, size=(k, 2))
    fit = sm.tournament_mean(blocks, blocks=k)
    radius = compute_tournament_radius(blocks, fit.location)
    assert radius == pytest.approx(2 * fit.certificate.history[0].width, abs=4e-3)
    candidates = fit.location + np.vstack([0.03 * circle(8), 0.3 * circle(5)])
    assert (
        radius
        <= min(compute_tournament_radius(blocks, candidate) for candidate in candidates) + 4e-3
    )


@pytest.mark.parametrize("k", [9, 10])
def test_tournament_mean_line_or_max_norm_equals_median(rng, k):
    blocks = rng.normal(size=(k, 5))
    fit = sm.tournament_mean(blocks, blocks=k, norm=np.inf)
    np.testing.assert_allclose(fit.location, np.median(blocks, axis=0), atol=1e-12)
    assert sm.tournament_mean(blocks[:, 0], blocks=k).location == pytest.approx(fit.location[:1])


def test_tournament_mean_plane_with_many_blocks_uses_sampled_net(rng):
    X = with_cluster(rng, 2000, 2, 200, 50)
    fit = sm.tournament_mean(X, contamination=0.1)
    assert fit.info.blocks == 801
    assert norm(fit) < 0.5
    assert fit.verify(X)


def test_tournament_mean_directions_below_solver_precision_verifies():
    # Its breakpoints have entries of 1e-11, which HiGHS reads as 0.
    method, X = draw_case(np.random.default_rng(1_007_092))
    assert (method.func, X.shape) == (sm.tournament_mean, (193, 2))
    assert method(X).verify(X)


@pytest.mark.parametrize(
    ("method", "seed"),
    [
        (sm.trimmed_mean, 2348),
        (sm.directional_mean, 5395),
        (sm.trimmed_mean, 11982),
        (sm.directional_mean, 20464),
    ],
)
def test_slab_estimator_slabs_thinner_than_rounding_of_anchor_verifies(monkeypatch, method, seed):
    monkeypatch.setattr("tests.fuzzing.METHODS", [method] * 4)
    call, X = draw_case(np.random.default_rng(seed))
    assert call(X).verify(X)


def test_tournament_mean_one_norm_matches_linear_program(rng):
    blocks, signs, x = (
        rng.normal(size=(9, 3)),
        np.array(list(product((1, -1), repeat=3))),
        cp.Variable(3),
    )
    medians = np.median(blocks @ signs.T, axis=0)
    best = cp.Problem(cp.Minimize(cp.max(signs @ x - medians))).solve(solver="CLARABEL")
    location = sm.tournament_mean(blocks, blocks=9, norm=1).location
    assert (signs @ location - medians).max() == pytest.approx(best, abs=1e-6)


def test_tournament_mean_mahalanobis_norm_equals_whitening(rng):
    blocks, root = rng.normal(size=(9, 2)), np.array([[2.0, 0], [5, 0.1]])
    plain = sm.tournament_mean(blocks, blocks=9).location
    mapped = sm.tournament_mean(blocks @ root.T, blocks=9, norm=root @ root.T).location
    np.testing.assert_allclose(mapped, root @ plain, atol=1e-5)


@pytest.mark.parametrize("error_norm", [1, np.inf, np.diag(np.arange(1.0, 13))])
def test_trimmed_mean_other_norms_verify(rng, error_norm):
    X = rng.standard_t(3, size=(2000, 12))
    fit = sm.trimmed_mean(X, norm=error_norm)
    assert fit.verify(X)
    assert norm(fit) < 0.25


@pytest.mark.parametrize("method", SLAB_METHODS)
def test_slab_estimator_given_net_is_unchanged(X, rng, method):
    net = rng.normal(size=(9, 4))
    np.testing.assert_array_equal(method(X, directions=net).certificate.directions, net)
    assert len(method(X, directions=25).certificate.directions) == 25
    for invalid in (net[:3], net[:, :3], np.vstack([net, np.zeros(4)]), 3, 10**9):
        with pytest.raises(ValueError, match="directions"):
            method(X, directions=invalid)


def test_tournament_mean_default_net_is_refined(rng):
    X = rng.standard_t(3, size=(500, 10))
    assert len(sm.tournament_mean(X).certificate.directions) > 10 + 10 + 16 + 4 * 10 + 32


@pytest.mark.parametrize("n", [2000, 30_000])
@pytest.mark.parametrize("method", [sm.trimmed_mean, sm.directional_mean])
def test_slab_estimator_outlier_cluster_adds_little_error(rng, method, n):
    X = with_cluster(rng, n, 20, n // 20, 2 * np.sqrt(20))
    fit = method(X, contamination=0.05)
    assert norm(fit) < 1.3 * norm(X[n // 20 :].mean(axis=0))
    assert fit.verify(X)


def test_slabs_formulation_from_certificate_constrains_variable(X):
    certificate, x = sm.trimmed_mean(X).certificate, cp.Variable(4)
    model = sm.formulations.slabs(certificate.directions, certificate.lower, certificate.upper, x=x)
    model.problem(penalty=x[0]).solve(solver="HIGHS")
    assert x.value[0] <= certificate.center[0] + 1e-9
    combination = (model.duals["lower"] - model.duals["upper"]) @ certificate.directions
    np.testing.assert_allclose(combination, [1, 0, 0, 0], atol=1e-6)


@pytest.mark.parametrize(
    "invalid", [3, "euclid", np.ones((4, 4)), np.eye(3), np.triu(np.ones((4, 4)))]
)
def test_trimmed_mean_invalid_norm_raises(X, invalid):
    with pytest.raises(ValueError, match="norm must"):
        sm.trimmed_mean(X, norm=invalid)


@pytest.mark.parametrize("method", [sm.trimmed_mean, sm.directional_mean])
def test_slab_estimator_45_percent_outliers_bounds_error(rng, method):
    for _ in range(5):
        X = np.where(rng.permutation(5000) < 2250, 1e8, rng.normal(size=5000))
        assert norm(method(X, contamination=0.45)) < 3


@pytest.mark.parametrize("method", SLAB_METHODS)
def test_slab_estimator_one_hot_columns_sum_to_one(rng, method):
    X = np.eye(4)[rng.integers(4, size=5000)]
    assert method(X).location.sum() == pytest.approx(1, abs=1e-12)
    for directions in (None, rng.normal(size=(30, 4))):
        assert method(X, directions=directions).confidence_set(0.999).contains(np.full(4, 0.25))


def test_verify_farkas_vector_uncancelled_in_small_column_fails():
    directions, lower, upper = (
        np.array([[1, 0], [1, 1e-12]]),
        np.array([-np.inf, 1]),
        np.array([0, np.inf]),
    )
    history = Level(0, 1.0, True), Level(-1, 0.5, False)
    forged = sm.SlabCertificate(
        np.array([0, 2e12]), directions, lower, upper, np.array([-0.5, 0.5]), lower, upper, history
    )
    assert [check.passed for check in forged.verify().checks] == [True, True, False]


@pytest.mark.parametrize("method", [sm.trimmed_mean, sm.directional_mean])
def test_verify_subsampled_proof_passes(rng, method):
    X = rng.normal(size=(100_000, 2))
    assert method(X, contamination=0.1).verify(X)


@pytest.mark.parametrize("method", [sm.tournament_mean, sm.trimmed_mean])
def test_slab_estimator_scales_over_16_decades_verifies(rng, method):
    for _ in range(12):
        X = rng.standard_t(3, (70, 41)) * 10 ** rng.uniform(-8, 8, 41)
        assert method(X).verify(X)
