"""The weights and the certificate of `aggregate`."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import sdpmean as sm
from sdpmean._estimators.aggregate_weights import cap_counts


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def compute_spread(rows, weights=None):
    rows = rows.astype(float)
    weights = np.full(len(rows), 1 / len(rows)) if weights is None else weights
    return np.linalg.norm(np.sqrt(weights)[:, None] * (rows - weights @ rows), 2)


@pytest.mark.parametrize("use_counts", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_error_bound_holds_for_every_subset(seed, use_counts):
    U = draw_normal(9, 1 + 4 * seed, seed=seed)
    U[: seed % 4] += seed
    counts = np.arange(1, 10) ** 2 if use_counts else None
    result = sm.aggregate(U, faulty=seed % 4 + 1, weights=counts)
    assert result.verify(U)
    assert result.certificate.spread == pytest.approx(compute_spread(U, result.weights), rel=1e-4)
    for rows in map(list, combinations(range(9), 8 - seed % 4)):
        error = np.linalg.norm(result.value - U[rows].mean(axis=0))
        assert error <= result.certificate.error_bound(compute_spread(U[rows]))


def test_error_bound_is_attained():
    # Even weights on 0, 0, 0, 1 have mean 1/4, and the three zeros have no spread.
    certificate = sm.AggregateCertificate(np.full(4, 0.25), 1, np.sqrt(3) / 4)
    assert certificate.error_bound(0) == pytest.approx(0.25)


@pytest.mark.parametrize("shape", [(25, 10), (25, 3000), (7, 500), (200, 50)])
@pytest.mark.parametrize("seed", range(3))
def test_aggregate_clean_updates_keeps_even_weights(shape, seed):
    result = sm.aggregate(draw_normal(*shape, seed=seed), faulty=shape[0] // 5)
    assert np.allclose(result.weights, 1 / shape[0], rtol=1e-12)


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("shift", [0.2, 0.5, 1, 2, 5, 1e3, 1e30, np.inf, np.nan])
def test_aggregate_shifted_cluster_has_error_below_spread(shift, noise):
    U = draw_normal(25, 3000)
    U[:5] = shift + noise * U[:5]
    result = sm.aggregate(U, faulty=5)
    assert np.linalg.norm(result.value - U[5:].mean(axis=0)) < 0.8 * compute_spread(U[5:])
    assert result.verify(U)


@pytest.mark.parametrize("shift", [0.5, 1, 3, 8])
@pytest.mark.parametrize(("count", "faulty"), [(11, 5), (25, 12), (25, 10), (25, 7), (5, 2)])
def test_aggregate_many_faulty_has_bounded_error(count, faulty, shift):
    U = draw_normal(count, 600)
    U[:faulty] += shift
    error = np.linalg.norm(sm.aggregate(U, faulty=faulty).value - U[faulty:].mean(axis=0))
    assert error < 2 * compute_spread(U[faulty:])


def test_aggregate_influence_falls_with_distance():
    errors = []
    for shift in (0.5, 1.0, 2.0):
        U = draw_normal(25, 100)
        U[:5] += shift
        errors.append(np.linalg.norm(sm.aggregate(U, faulty=5).value - U[5:].mean(axis=0)))
    assert errors[2] < errors[0] / 3


def test_aggregate_small_shift_in_many_dimensions_loses_weight():
    U = draw_normal(25, 3000)
    U[:5] += 0.4
    assert sm.aggregate(U + 1, faulty=5).weights[:5].sum() < 0.05


def draw_label_sorted(mean_scale=0.05):
    """Return 20 updates in 10 tight pairs, whose mean is far shorter than their spread."""
    offsets = draw_normal(10, 2000).repeat(2, axis=0) + 0.3 * draw_normal(20, 2000, seed=1)
    return offsets - offsets.mean(axis=0) + mean_scale * draw_normal(2000, seed=2)


def disguise(update):
    offsets = draw_normal(5, 2000, seed=3)
    return update + offsets - offsets.mean(axis=0)


def test_aggregate_label_sorted_updates_keep_even_weights():
    assert np.allclose(sm.aggregate(draw_label_sorted(), faulty=4).weights, 1 / 20)


def test_aggregate_far_honest_pair_keeps_influence():
    U = draw_label_sorted(0) * np.linspace(0.6, 1.6, 20)[:, None] + 2
    U[:2] += 12 * (U[:2] - 2)
    assert sm.aggregate(U, faulty=5).weights[:2].sum() > 0.005


def test_aggregate_disguised_workers_who_dominate_the_mean_lose_weight():
    honest = draw_label_sorted()
    U = np.vstack([disguise(honest.mean(axis=0) - 0.7), honest])
    assert sm.aggregate(U, faulty=5).weights[:5].sum() < 0.03


def test_aggregate_one_far_update_is_clipped_at_three_median_distances():
    U = np.r_[np.linspace(-1, 1, 40), 2.5][:, None]
    weights = sm.aggregate(U, faulty=8).weights
    assert weights[-1] / weights[0] == pytest.approx(3 * 0.53 / 2.5, rel=0.1)


def test_aggregate_slowed_common_descent_keeps_honest_weights_even():
    honest = draw_label_sorted()
    U = np.vstack([disguise(-3 * honest.mean(axis=0)), honest])
    weights = sm.aggregate(U, faulty=5).weights
    assert np.allclose(weights[5:], weights.max())


def test_aggregate_exactly_cancelled_mean_still_moves():
    honest = draw_label_sorted()
    U = np.vstack([disguise(-4 * honest.mean(axis=0)), honest])
    assert np.linalg.norm(U.mean(axis=0)) < 1e-4
    assert np.linalg.norm(sm.aggregate(U, faulty=5).value) > np.linalg.norm(honest.mean(axis=0))


def test_aggregate_opposite_outliers_are_clipped():
    U = draw_normal(25, 500)
    U[:2] += 5
    U[2:4] -= 5
    result = sm.aggregate(U, faulty=5)
    assert result.weights[:4].max() < 0.4 * result.weights[4:].min()
    assert result.certificate.spread < 0.7 * compute_spread(U)


def test_aggregate_mimicked_worker_counts_once():
    U = draw_normal(25, 500)
    U[20:] = U[0]
    assert np.allclose(sm.aggregate(U, faulty=5).value, U[:20].mean(axis=0), atol=1e-5)


def test_aggregate_many_equal_honest_workers_keep_their_weight():
    U = draw_normal(25, 500)
    U[:8] = 0
    assert sm.aggregate(U, faulty=5).weights[:8].sum() >= 8 / 25 - 1e-12


@pytest.mark.parametrize("is_disguised", [False, True])
@pytest.mark.parametrize("factor", [5, 10, 20, 100])
def test_aggregate_reversed_mean_inside_spread_keeps_direction(factor, is_disguised):
    noise = draw_normal(25, 3000)
    mean = 0.05 * draw_normal(3000, seed=1)
    honest = mean + noise[5:] - noise[5:].mean(axis=0)
    faulty = -factor * mean + is_disguised * (noise[:5] - noise[:5].mean(axis=0))
    value = sm.aggregate(np.vstack([faulty, honest]), faulty=5).value
    assert value @ mean > 0.45 * mean @ mean


@pytest.mark.parametrize("scale", [1e-30, 1, 1e25])
@pytest.mark.parametrize("looks_central", [False, True])
def test_aggregate_float32_offset_and_scale_stays_accurate(scale, looks_central):
    U = scale * (1 + 1e-4 * draw_normal(11, 60_000))
    U[0] = np.median(U, axis=0) if looks_central else 1e30
    U[0, -1] = 1e30
    result = sm.aggregate(U, faulty=2)
    assert result.weights[0] == 0
    expected_spread = compute_spread(U[1:], result.weights[1:])
    assert result.certificate.spread == pytest.approx(expected_spread, rel=1e-4, abs=0)
    assert np.allclose(result.value / scale, result.weights[1:] @ U[1:] / scale, rtol=2e-7, atol=0)
    assert result.verify(U)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_aggregate_extreme_float64_scale_is_equivariant(scale):
    U = draw_normal(11, 40).astype(float)
    U[:2] += 3
    expected, result = sm.aggregate(U, faulty=2), sm.aggregate(U * scale, faulty=2)
    assert np.allclose(result.weights, expected.weights)
    assert result.certificate.spread / scale == pytest.approx(expected.certificate.spread)


def test_aggregate_far_update_that_looks_central_keeps_spread_accurate():
    U = draw_normal(11, 60_000)
    U[0], U[0, -1] = 0, 1e8
    result = sm.aggregate(U, faulty=2)
    expected_spread = compute_spread(U[1:], result.weights[1:])
    assert result.certificate.spread == pytest.approx(expected_spread, rel=1e-4)


@pytest.mark.parametrize("scale", [1, 1e-30])
def test_aggregate_agreeing_majority_is_exact(scale):
    U = np.tile(scale * draw_normal(50), (7, 1))
    U[2] *= np.float32(1.5)
    result = sm.aggregate(U, faulty=1)
    assert np.array_equal(result.value, U[0])
    assert result.verify(U)


def test_aggregate_no_faulty_gives_weighted_mean():
    U, counts = draw_normal(7, 50), [1, 0, 3, 10**6, 5, 6, 7]
    U[1:3] = 100
    assert np.allclose(sm.aggregate(U, faulty=0).value, U.mean(axis=0))
    result = sm.aggregate(U, faulty=0, weights=counts)
    assert np.allclose(result.value, np.average(U, axis=0, weights=counts), atol=1e-6)
    assert np.array_equal(sm.aggregate(U[:1], faulty=0).value, U[0])


def test_aggregate_moderate_counts_are_not_capped():
    counts = np.arange(90, 115)
    result = sm.aggregate(draw_normal(25, 500), faulty=5, weights=counts)
    assert np.allclose(result.weights, counts / counts.sum())


def test_aggregate_inflated_counts_hold_bounded_share():
    U, counts = draw_normal(25, 500), [10**12] * 5 + [100] * 20
    assert sm.aggregate(U, faulty=5, weights=counts).weights[:5].sum() <= 10 / 35 + 1e-12
    U[:5] += 2
    assert sm.aggregate(U, faulty=5, weights=counts).weights[:5].sum() < 0.02


@pytest.mark.parametrize("seed", range(40))
def test_cap_counts_matches_bisection(seed):
    rng = np.random.default_rng(seed)
    counts = np.ceil(rng.lognormal(0, seed % 4, rng.integers(3, 30)))
    faulty = int(rng.integers(1, (len(counts) + 1) // 2))
    low, high = counts.min(), counts.max()
    for _ in range(80):
        middle = (low + high) / 2
        capped = np.sort(np.minimum(counts, middle))
        is_bounded = capped[-faulty:].sum() / capped.sum() <= 2 * faulty / (
            len(counts) + 2 * faulty
        )
        low, high = (middle, high) if is_bounded else (low, middle)
    assert np.allclose(cap_counts(counts, faulty), np.minimum(counts, low) / low)


def test_aggregate_too_few_positive_counts_ignores_counts():
    result = sm.aggregate(draw_normal(5, 500), faulty=1, weights=[9, 0, 0, 0, 0])
    assert np.allclose(result.weights, 0.2)


@pytest.mark.parametrize("variance_noise", [0, 0.05])
@pytest.mark.parametrize("share_layer", [False, True])
def test_aggregate_batch_norm_buffers_hide_no_attack(share_layer, variance_noise):
    rng = np.random.default_rng(0)
    weights = 1 + 0.01 * rng.normal(size=(10, 4, 5))
    large = 1000 + 50 * rng.normal(size=(10, 8))
    small = 0.001 * (1 + variance_noise * rng.normal(size=(10, 8)))
    weights[0] *= -5
    small[1, 0] = -9
    buffers = [np.hstack([large, small])] if share_layer else [large, small]
    models = [list(layers) for layers in zip(weights, *buffers, strict=True)]
    result = sm.aggregate(models, faulty=2)
    assert np.allclose(result.value[0], 1, atol=0.02)
    assert result.value[-1].min() > 0.0009
    assert result.verify(models)


def test_aggregate_frozen_layer_stays_exact():
    frozen, large = draw_normal(30, 2), 1000 * draw_normal(9, 30, seed=1)
    models = [[frozen, *layers] for layers in zip(draw_normal(9, 30), large, strict=True)]
    models[4][0] = frozen + 50
    assert np.array_equal(sm.aggregate(models, faulty=2).value[0], frozen)


def test_aggregate_layers_changed_by_one_worker_each_are_averaged():
    U = np.eye(7)[:, :, None] * [1.0, 2.0]
    result = sm.aggregate([list(layers) for layers in U], faulty=2)
    assert np.allclose(result.value, U.mean(axis=0))
    assert result.certificate.spread == pytest.approx(compute_spread(U.reshape(7, -1)))


def test_verify_altered_result_fails():
    U = draw_normal(9, 40)
    U[0] = 1e6
    result = sm.aggregate(U, faulty=2)
    assert result.verify(U)
    for change in (
        {"spread": 0.99 * result.certificate.spread},
        {"weights": 2 * result.weights},
        {"weights": np.roll(result.weights, 1)},
        {"faulty": 5},
    ):
        assert not replace(result, certificate=replace(result.certificate, **change)).verify(U)
    assert not replace(result, value=result.value + 0.01).verify(U)
    assert not replace(result, rejected={3: "is None"}).verify(U)
    assert not any(result.verify(other) for other in (U + 1, U[:8], U[:, 1:], U * np.nan))


def test_aggregate_repeated_layer_is_not_filtered_twice():
    U = draw_normal(11, 100)
    U[0] *= 4
    single, repeated = sm.aggregate(U, faulty=2), sm.aggregate([[x, x] for x in U], faulty=2)
    assert single.weights[0] < 0.8 / 11
    assert np.allclose(repeated.weights, single.weights, rtol=0.05)
