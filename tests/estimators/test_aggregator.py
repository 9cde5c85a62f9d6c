"""`Aggregator`: its history of workers, and training under attack."""

import json
import runpy

import numpy as np
import pytest

import sdpmean as sm
from sdpmean._data import update_passes
from sdpmean._data.model_updates import ModelUpdates
from sdpmean._estimators import aggregate as aggregate_module
from tests.references import ROOT


def draw_round(rng, bias=0.0, shape=(25, 600)):
    """Return noisy updates, in which the first five workers have a constant bias."""
    updates = rng.normal(size=shape)
    updates[:5] += bias
    return updates


def minimize_quadratic(attack, round_count, *, sign=1, sample_size=20):
    """Train on 20 honest losses with distant minima, while workers 0 to 4 send `attack`.

    Return the distance to the optimum, relative to the initial one, and each round's weights by id.
    """
    rng, aggregator = np.random.default_rng(0), sm.Aggregator(faulty=5)
    minima, offsets = rng.normal(size=(20, 600)), rng.normal(size=(5, 600))
    minima -= minima.mean(axis=0)
    offsets -= offsets.mean(axis=0)
    model = initial = 0.1 * rng.normal(size=600)
    weights = np.zeros((round_count, 25))
    for index in range(round_count):
        updates = np.vstack([attack(model, index) + offsets, model - minima])
        ids = rng.permutation([*range(5), *5 + rng.choice(20, sample_size, replace=False)])
        result = aggregator.aggregate_round(sign * updates[ids], worker_ids=ids)
        weights[index, ids] = result.weights
        model = model - 0.04 * sign * result.value
    return np.linalg.norm(model) / np.linalg.norm(initial), weights


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("factor", [-2, -4, -6])
def test_aggregate_round_disguised_cancellation_converges(factor, sign):
    error, weights = minimize_quadratic(lambda model, _: factor * model, 80, sign=sign)
    assert error < 0.2
    assert weights[-1, :5].sum() < 0.01


def test_aggregate_round_convergence_keeps_nearly_even_weights():
    error, weights = minimize_quadratic(lambda model, _: model, 120)
    assert error < 0.15
    assert weights.min() > 0.8 / 25


def test_aggregate_round_clean_rounds_keep_even_weights():
    rng, aggregator = np.random.default_rng(0), sm.Aggregator(faulty=5)
    for _ in range(30):
        assert np.allclose(aggregator.aggregate_round(draw_round(rng)).weights, 1 / 25)


def test_aggregate_round_sampled_workers_are_tracked_by_id():
    _, weights = minimize_quadratic(lambda model, _: -4 * model, 60, sample_size=17)
    assert weights[-10:, :5].sum(axis=1).mean() < 0.02


def test_aggregate_round_late_attack_is_filtered_at_once():
    rng, aggregator = np.random.default_rng(0), sm.Aggregator(faulty=5)
    for _ in range(30):
        aggregator.aggregate_round(draw_round(rng))
    assert aggregator.aggregate_round(draw_round(rng, 3.0)).weights[:5].sum() < 0.01


def test_aggregate_round_reformed_workers_regain_weight():
    _, weights = minimize_quadratic(lambda model, index: -4 * model if index < 20 else model, 90)
    assert weights[19, :5].sum() < 0.05
    assert weights[-1, :5].sum() > 0.15


def test_aggregate_round_misleading_history_gives_attackers_no_majority():
    aggregator = sm.Aggregator(faulty=5)
    workers = [{"id": k, "penalty": 6, "averages": np.zeros((2, 509))} for k in range(5)]
    aggregator.load_state_dict({"version": 2, "workers": workers})
    weights = aggregator.aggregate_round(draw_round(np.random.default_rng(0), 0, (11, 600))).weights
    assert weights[6:].sum() < 0.5


def test_aggregate_round_history_against_majority_keeps_bound_finite():
    updates, aggregator = np.array([4, 0, -1, 0, 4, -2, 5.0])[:, None], sm.Aggregator(faulty=3)
    aggregator.aggregate_round(updates[::-1])
    assert aggregator.aggregate_round(updates).certificate.factor < 4


def test_state_dict_json_round_trip_resumes_exactly():
    rng, aggregator = np.random.default_rng(0), sm.Aggregator(faulty=5)
    ids = np.arange(100, 125)
    for index in range(30):
        # Five updates grow along the steps while the others shrink, which earns them a penalty.
        updates = draw_round(rng, 0.08 * index) + 3 - 0.04 * index
        aggregator.aggregate_round(updates, worker_ids=ids)
    assert max(worker["penalty"] for worker in aggregator.state_dict()["workers"]) > 1
    restored = sm.Aggregator(faulty=5)
    restored.load_state_dict(json.loads(json.dumps(aggregator.state_dict())))
    updates = draw_round(rng, 0.3)
    expected = aggregator.aggregate_round(updates, worker_ids=ids)
    assert np.array_equal(restored.aggregate_round(updates, worker_ids=ids).value, expected.value)
    assert restored.state_dict() == aggregator.state_dict()


def test_state_dict_size_is_bounded(monkeypatch):
    monkeypatch.setattr(aggregate_module, "MAX_REMEMBERED_WORKERS", 4)
    rng, aggregator = np.random.default_rng(0), sm.Aggregator(faulty=1)
    for ids in ("abc", "dea"):
        aggregator.aggregate_round(rng.normal(size=(3, 100_000)), worker_ids=list(ids))
    state = aggregator.state_dict()
    assert [worker["id"] for worker in state["workers"]] == list("cdea")
    assert len(json.dumps(state)) < 100_000


@pytest.mark.parametrize(
    "state",
    [
        None,
        {},
        {"version": 1, "workers": []},
        {"version": 2, "workers": [{"id": 0, "penalty": 1, "averages": [0]}]},
        {"version": 2, "workers": [{"id": 0, "penalty": -1, "averages": [[0] * 509] * 2}]},
        {"version": 2, "workers": [{"id": 0, "penalty": 1, "averages": [[np.nan] * 509] * 2}]},
    ],
)
def test_load_state_dict_bad_state_raises(state):
    with pytest.raises(ValueError, match="state is not a result of state_dict"):
        sm.Aggregator(faulty=1).load_state_dict(state)


@pytest.mark.parametrize(
    ("updates", "worker_ids", "message"),
    [
        (np.eye(3), ["a", "b"], "2 entries for 3 updates"),
        (np.eye(3), ["a", "b", "a"], "'a' occurs 2 times"),
        (np.eye(3), "abc", "must be a sequence"),
        (np.eye(3), [[1], [2], [3]], "must be hashable"),
        (np.full((3, 3), np.nan), None, "3 of 3 updates are invalid"),
    ],
)
def test_aggregate_round_error_leaves_state_unchanged(updates, worker_ids, message):
    aggregator = sm.Aggregator(faulty=1)
    aggregator.aggregate_round(np.eye(3))
    state = aggregator.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        aggregator.aggregate_round(updates, worker_ids=worker_ids)
    assert aggregator.state_dict() == state


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, 1e-40])
def test_aggregate_round_extreme_update_keeps_state_finite(value):
    aggregator = sm.Aggregator(faulty=1)
    for updates in (np.zeros((5, 20), np.float32), np.eye(5, 20, dtype=np.float32)):
        updates[0] = value
        assert aggregator.aggregate_round(updates).verify(updates)
    json.dumps(aggregator.state_dict(), allow_nan=False)


def test_model_updates_sketch_keeps_distances_for_any_chunk_size(monkeypatch):
    updates = np.random.default_rng(0).normal(size=(5, 70, 300))
    sketches = []
    for chunk_size in (2**13, 2**20):
        monkeypatch.setattr(update_passes, "CPU_CHUNK_SIZE", chunk_size)
        sketch = ModelUpdates(updates, 1, sketch=True).sketches
        sketches.append(sketch - sketch[0])
    assert np.allclose(*sketches)
    distances = np.linalg.norm((updates - updates[0]).reshape(5, -1), axis=1)
    assert np.allclose(np.linalg.norm(sketches[0], axis=1), distances, rtol=0.12)


def test_aggregator_example_learns_under_attack():
    pytest.importorskip("torch")
    example = runpy.run_path(str(ROOT / "examples/federated.py"))
    aggregator = sm.Aggregator(faulty=5)
    attack = example["ATTACKS"]["-20 x mean"]
    assert example["train"](lambda u: aggregator.aggregate_round(u).value, attack, steps=80) > 0.8
