"""The containers, libraries and malformed updates that `aggregate` reads."""

import tracemalloc
from collections import OrderedDict

import array_api_strict as strict
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from astropy import units

import sdpmean as sm
from sdpmean._data import update_passes
from tests.estimators.test_aggregate import compute_spread, draw_normal


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("is_writeable", [True, False])
@pytest.mark.parametrize("xp", [np, strict])
def test_aggregate_every_container_gives_weighted_mean(xp, is_writeable, monkeypatch):
    monkeypatch.setattr(update_passes, "is_writeable_array", lambda _: is_writeable)
    U = draw_normal(7, 90_002)
    U[1] += 30
    U[2, 5] = np.nan
    expected = U[[0, 3, 4, 5, 6]].mean(axis=0)
    rows = [xp.asarray(row) for row in U]
    layers = [[xp.reshape(row[2:], (2, 300, 150)), row[:2]] for row in rows]
    dicts = [OrderedDict(b=b, a={"deep": a}) for a, b in layers]
    dicts[3].move_to_end("b")
    containers = xp.asarray(U), rows, layers, dicts
    results = [sm.aggregate(updates, faulty=2) for updates in containers]
    assert all(result.verify(updates) for result, updates in zip(results, containers, strict=True))
    matrix, vector, listed, named = (result.value for result in results)
    assert type(named) is OrderedDict
    assert type(matrix) is type(rows[0])
    for value in matrix[2:], vector[2:], listed[0], named["a"]["deep"]:
        assert value.dtype == xp.float32
        assert np.allclose(np.from_dlpack(value).ravel(), expected[2:], atol=1e-5)


def test_aggregate_accelerator_keeps_device_and_transfers_twice(monkeypatch):
    device, transfers, from_dlpack = strict.Device("device1"), [], np.from_dlpack

    def record_transfer(array, **options):
        transfers.append(array.shape)
        return from_dlpack(array, **options)

    monkeypatch.setattr(np, "from_dlpack", record_transfer)
    updates = [[strict.asarray(x, device=device) for x in row] for row in draw_normal(5, 20, 900)]
    result = sm.Aggregator(faulty=1).aggregate_round(updates)
    assert {layer.device for layer in result.value} == {device}
    assert len(transfers) == 2


def test_aggregate_integers_and_python_numbers_keep_their_types():
    updates = [
        {"w": [float(k), 1.0], "n": np.int64(2**60 + k), "on": np.array([k > 0]), "rate": 0.1}
        for k in range(4)
    ]
    updates.append({"w": [1.0, 1.0], "n": np.int64(-1), "on": np.array([False]), "rate": 0.1})
    value = sm.aggregate(updates, faulty=1).value
    assert [type(entry) for entry in value.values()] == [list, np.int64, np.ndarray, float]
    assert (value["n"], value["on"].tolist(), value["rate"]) == (2**60 + 1, [True], 0.1)
    assert updates[0]["w"] == [0.0, 1.0]


def test_aggregate_flower_pairs_are_weighted_by_count():
    pairs = [([np.array([0.0])], 99), ([np.array([1.0])], 1)]
    result = sm.aggregate(pairs, faulty=0)
    assert result.value == [pytest.approx(0.01)]
    assert result.verify(pairs)
    with pytest.raises(ValueError, match="weights must be None"):
        sm.aggregate(pairs, faulty=0, weights=[1, 1])


@pytest.mark.parametrize("count", [-1, np.nan, np.inf, None, "9", 10**400], ids=range(6))
def test_aggregate_invalid_count_counts_as_faulty(count):
    U = draw_normal(3, 4)
    result = sm.aggregate(U, faulty=1, weights=[count, 1, 3])
    assert result.weights.tolist() == [0, 0.25, 0.75]
    assert result.verify(U)
    with pytest.raises(ValueError, match=r"worker 0 has the example count .* in weights"):
        sm.aggregate(U, faulty=0, weights=[count, 1, 3])


def make_cycle():
    cycle = {}
    cycle["w"] = cycle
    return cycle


@pytest.mark.parametrize(
    ("malformed", "reason"),
    [
        ({"w": np.zeros(4)}, r"has shape \(4,\) in layer 'w', where most have \(3,\)"),
        ({"w": np.zeros(3, int)}, "has entries of kind 'int' in layer 'w'"),
        ({"w": strict.zeros(3)}, "has array library 'array_api_strict' in layer 'w'"),
        ({"w": np.zeros(3), "v": np.zeros(1)}, "has an extra layer 'v'"),
        ({}, "lacks layer 'w'"),
        ({"w": None}, "lacks layer 'w'"),
        (None, "is unreadable: it is None"),
        ({"w": "text"}, "is unreadable: .* layer 'w' is a str"),
        (make_cycle(), "is unreadable: maximum recursion"),
        ({"w": np.full(3, np.inf)}, "has NaN or infinity in layer 'w'"),
        ({"w": np.ma.masked_equal([0.0, 1, 2], 1)}, "has NaN or infinity in layer 'w'"),
    ],
)
def test_aggregate_malformed_update_counts_as_faulty(malformed, reason):
    updates = [malformed, {"w": np.zeros(3)}, {"w": np.ones(3)}]
    result = sm.aggregate(updates, faulty=1)
    assert result.value["w"].tolist() == [0.5] * 3
    assert list(result.rejected) == [0]
    assert result.verify(updates)
    with pytest.raises(ValueError, match=f"faulty is 0: worker 0 {reason}"):
        sm.aggregate(updates, faulty=0)


def test_aggregate_key_order_follows_majority():
    updates = [{"a": np.ones(2), "b": np.ones(2), "frozen": None} for _ in range(3)]
    updates[0] = OrderedDict(b=np.full(2, 1e9), a=np.ones(2), extra={})
    value = sm.aggregate(updates, faulty=1).value
    assert (type(value), list(value), value["frozen"]) == (dict, ["a", "b", "frozen"], None)


def test_aggregate_series_are_matched_by_label():
    updates = [pd.Series({"a": 1.0, "b": 10.0 + k}) for k in range(4)]
    updates[0] = updates[0][::-1]
    updates.append(pd.Series({"a": 1.0, "c": 10.0}))
    result = sm.aggregate(updates, faulty=1)
    pd.testing.assert_series_equal(result.value, pd.Series({"a": 1.0, "b": 11.5}))
    assert "has labels" in result.rejected[4]
    assert result.verify(updates)


def test_aggregate_reordered_data_array_is_rejected():
    update = xarray.DataArray([1.0, 2.0], {"name": ["a", "b"]})
    with pytest.raises(ValueError, match="worker 2 has labels"):
        sm.aggregate([update, update, update[::-1]], faulty=0)


def test_aggregate_series_of_counts_is_matched_to_frame_rows():
    frame = pd.DataFrame({"x": [0.0, 1.0]}, index=["p", "q"])
    result = sm.aggregate(frame, faulty=0, weights=pd.Series({"q": 1, "p": 3}))
    assert result.value.tolist() == [0.25]


@pytest.mark.parametrize("updates", [[[1.0] * units.m, [1.0] * units.km], np.eye(2) * units.m])
def test_aggregate_quantities_are_refused(updates):
    with pytest.raises((TypeError, ValueError), match="has the unit m"):
        sm.aggregate(updates, faulty=0)


def test_aggregate_scipy_sparse_matches_dense():
    U = draw_normal(5, 4, 3)
    value = sm.aggregate([scipy.sparse.csr_array(x) for x in U], faulty=1).value
    assert np.array_equal(value, sm.aggregate(U, faulty=1).value)


@pytest.mark.parametrize(
    ("updates", "options", "message"),
    [
        (np.eye(4), {"faulty": 2}, "under half of the 4 updates: got 2"),
        (np.eye(4), {"faulty": -1}, "at least 0: got -1"),
        (np.eye(4), {"faulty": 0.2}, "whole number of workers: got 0.2"),
        ([], {}, "empty"),
        ({"w": np.eye(3)}, {}, "one update per worker, not dict"),
        (np.eye(3) * 1j, {}, "real numbers"),
        (np.zeros((2501, 1)), {}, "limited to 2500"),
        (np.eye(3), {"weights": [1, 2]}, "weights has 2 entries for 3 updates"),
        (np.eye(3), {"weights": [0, 0, 0]}, "weights are all zero"),
        (np.eye(3), {"weights": 5}, "weights must be a sequence"),
        (np.float32([[-3e38], [3e38]]), {}, "more than their dtype can hold"),
    ],
)
def test_aggregate_bad_argument_raises(updates, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sm.aggregate(updates, **{"faulty": 0} | options)


def test_aggregate_transposed_layers_are_not_copied():
    updates = [[layer.T] for layer in draw_normal(9, 1000, 1000)]
    tracemalloc.start()
    sm.aggregate(updates, faulty=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * updates[0][0].nbytes


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_aggregate_torch_state_dicts_and_generators_work(torch, dtype):
    torch.manual_seed(0)
    nn, dtype = torch.nn, getattr(torch, dtype)
    models = [nn.Sequential(nn.Linear(9, 4), nn.BatchNorm1d(4)).to(dtype) for _ in range(7)]
    models[2][0].bias.data[0] = torch.nan
    states = [model.state_dict() for model in models]
    result = sm.aggregate(states, faulty=2)
    assert result.weights[2] == 0
    assert result.verify(states)
    assert [v.dtype for v in result.value.values()] == [v.dtype for v in states[0].values()]
    weight = sm.aggregate([model.parameters() for model in models], faulty=2).value[0]
    named = sm.aggregate((model.named_parameters() for model in models), faulty=2).value
    assert torch.equal(weight, named["0.weight"])
    assert torch.allclose(weight, result.value["0.weight"], atol=1e-2)
    assert not weight.requires_grad
    models[0].load_state_dict(result.value)


def test_aggregate_torch_sparse_gradients_match_dense(torch):
    gradients = []
    for worker in range(5):
        embedding = torch.nn.Embedding(6, 3, sparse=True)
        embedding(torch.tensor([0, worker])).sum().backward()
        gradients.append(embedding.weight.grad)
    expected = torch.stack([gradient.to_dense() for gradient in gradients]).mean(0)
    assert torch.allclose(sm.aggregate(gradients, faulty=0).value, expected)


@pytest.mark.parametrize("use_torch_kernels", [False, True])
def test_aggregate_in_autocast_keeps_full_precision(torch, use_torch_kernels, monkeypatch):
    if use_torch_kernels:
        monkeypatch.setattr(torch.Tensor, "numpy", lambda tensor: tensor)
    U = draw_normal(9, 5000)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = sm.Aggregator(faulty=2).aggregate_round(torch.from_numpy(U))
    assert np.allclose(result.value.tolist(), result.weights @ U, atol=1e-6, rtol=0)
    assert result.certificate.spread == pytest.approx(compute_spread(U, result.weights), rel=1e-5)
