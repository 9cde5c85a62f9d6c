import json
import subprocess
import sys
from dataclasses import fields, is_dataclass, make_dataclass, replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import sdpmean as sm
from sdpmean.results._storage.schema import RECORDS, list_attribute_types
from tests.references import MEAN_METHODS, ROOT

FIXTURES = ROOT / "tests" / "fixtures"
NAMES = [method.__name__ for method in (*MEAN_METHODS, sm.geometric_median)]


def assert_same(a, b):
    if is_dataclass(a):
        assert type(a) is type(b)
        for field in fields(a):
            assert_same(getattr(a, field.name), getattr(b, field.name))
    elif isinstance(a, tuple):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif scipy.sparse.issparse(a):
        assert (a != b).nnz == 0
    else:
        np.testing.assert_equal(a, b)


@pytest.mark.parametrize("method", [*MEAN_METHODS, sm.geometric_median])
def test_save_round_trip_keeps_every_value(X, tmp_path, method):
    for data in (pd.DataFrame(X, columns=["é", 2, ("a", 1), "</b>"]), scipy.sparse.csr_array(X)):
        fit = method(data)
        fit.save(tmp_path / "fit")
        loaded = sm.load(str(tmp_path / "fit"))
        assert_same(fit, loaded)
        assert loaded.verify(data)
        assert str(loaded) == str(fit)
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]


def test_load_format_1_verifies_without_cvxpy():
    script = (
        "import sys; sys.modules['cvxpy'] = sys.modules['scs'] = None\n"
        "import numpy as np, sdpmean as sm\n"
        "X = np.loadtxt('tests/fixtures/rows.csv', delimiter=',')\n"
        "fits = [sm.load(f'tests/fixtures/format_1/{name}.npz') for name in sys.argv[1:]]\n"
        "print(all(fit.verify(X) for fit in fits))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *NAMES], cwd=ROOT, capture_output=True, text=True
    )
    assert result.stdout.strip() == "True", result.stderr


def iterate_leaves(node, arrays):
    """Every value in a file's document, whatever the keys above it are called."""
    match node:
        case {"array": name}:
            yield arrays[name].tobytes()
        case dict():
            for key, item in node.items():
                if key not in ("class", "record", "version"):
                    yield from iterate_leaves(item, arrays)
        case list():
            for item in node:
                yield from iterate_leaves(item, arrays)
        case _:
            yield repr(node)


def read_contents(path):
    with np.load(path) as archive:
        return set(iterate_leaves(json.loads(archive["document"].tobytes()), archive))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format_1/*.npz")), ids=lambda p: p.stem)
def test_load_format_1_keeps_every_value_and_its_bound(path, tmp_path):
    fit = sm.load(path)
    fit.save(tmp_path / "again")
    # That median's rounding was beyond what is now excused, so its residual and gap are restated.
    assert len(read_contents(path) - read_contents(tmp_path / "again")) == 2 * (
        path.stem == "offset_median"
    )
    assert_same(fit, sm.load(tmp_path / "again"))
    if fit.evidence:
        released = json.loads((path.parent / "error_bounds.json").read_text())[path.stem]
        assert fit.error_bound(trace=9, lambda_max=3) == pytest.approx(released, rel=1e-12)


FORMAT_2_OPTIONS = {"plain": [], "weighted": ["w"], "keyed": ["k"], "weighted_keyed": ["w", "k"]}


@pytest.mark.parametrize("name", FORMAT_2_OPTIONS)
def test_load_format_2_verifies_and_keeps_its_bound(name, tmp_path):
    path, side_columns = FIXTURES / "format_2" / f"{name}.npz", FORMAT_2_OPTIONS[name]
    frame = pd.DataFrame(np.loadtxt(FIXTURES / "rows.csv", delimiter=",")).rename(columns=str)
    sides = pd.DataFrame({"w": frame.index % 4, "k": frame.index**2 % 83})[side_columns]
    fit = sm.load(path)
    assert fit.verify(frame.join(sides))
    for column in side_columns:
        assert not fit.verify(frame.join(sides).assign(**{column: sides[column].to_numpy()[::-1]}))
    expected = json.loads((path.parent / "error_bounds.json").read_text())[name]
    radius = fit.error_bound(trace=9, lambda_max=3, homoscedastic=True)
    assert radius == pytest.approx(expected, rel=1e-9)
    fit.save(tmp_path / "again")
    assert read_contents(path) <= read_contents(tmp_path / "again")
    with pytest.raises(ValueError, match=r"format 1 or 2.*audit"):
        fit.intervals(kurtosis=3)


@pytest.mark.parametrize(("actual", "claimed"), [(2, 1), (3, 1), (3, 2), (1, 2), (2, 3)])
def test_load_relabelled_version_raises(X, tmp_path, actual, claimed):
    paths = {1: FIXTURES / "format_1" / "estimate.npz", 2: FIXTURES / "format_2" / "plain.npz"}
    sm.estimate(X).save(path := tmp_path / "fit.npz")
    with np.load(paths.get(actual, path)) as archive:
        arrays = dict(archive)
    document = json.loads(arrays["document"].tobytes()) | {"version": claimed}
    np.savez(path, **arrays | {"document": np.frombuffer(json.dumps(document).encode(), np.uint8)})
    with pytest.raises(ValueError, match="damaged"):
        sm.load(path)


def test_save_document_names_no_class(X, tmp_path):
    sm.trimmed_mean(X).save(tmp_path / "fit")
    with np.load(tmp_path / "fit") as archive:
        text = archive["document"].tobytes().decode()
    assert not [holder for holder in RECORDS.values() if f'"{holder.__name__}"' in text]


def test_list_attribute_types_fit_covers_every_attribute():
    assert [*list_attribute_types("fit")] == [field.name for field in fields(sm.Estimate)]


@pytest.mark.parametrize("name", ["plain", "contaminated", "weighted_keyed"])
def test_load_format_3_verifies_and_keeps_every_value(name, tmp_path):
    path, X = (
        FIXTURES / "format_3" / f"{name}.npz",
        np.loadtxt(FIXTURES / "rows.csv", delimiter=","),
    )
    fit = sm.load(path)
    assert fit.verify(X)
    assert not fit.verify(1.01 * X)
    fit.save(tmp_path / "again")
    assert read_contents(path) == read_contents(tmp_path / "again")


def test_save_unloadable_fit_raises(X, tmp_path):
    fit = sm.sdp_mean(X)
    for change, path in [
        ({"diagnostics": make_dataclass("Mine", ["steps"])(3)}, "fit.diagnostics"),
        ({"duals": {1: np.ones(2)}}, "fit.duals"),
        ({"weights": np.array([{}])}, "fit.weights"),
        ({"info": replace(fit.info, iterations="many")}, "fit.info.iterations"),
    ]:
        with pytest.raises(TypeError, match=f"not saved: {path} must be"):
            replace(fit, **change).save(tmp_path / "fit")
    assert not list(tmp_path.iterdir())


def test_save_custom_label_becomes_text(X, tmp_path):
    labels = [make_dataclass("Asset", ["code"], frozen=True)(code) for code in "abcd"]
    sm.estimate(pd.DataFrame(X, columns=labels)).save(tmp_path / "fit")
    assert sm.load(tmp_path / "fit").columns == tuple(map(str, labels))


def test_load_wrong_type_raises(X, tmp_path):
    path = tmp_path / "fit.npz"
    sm.sdp_mean(X).save(path)
    with np.load(path) as archive:
        arrays = dict(archive)
    document = json.loads(arrays["document"].tobytes())
    document["fit"]["certificate"]["radius"] = "small"
    np.savez(path, **arrays | {"document": np.frombuffer(json.dumps(document).encode(), np.uint8)})
    with pytest.raises(ValueError, match=r"damaged.*centrality.radius must be number"):
        sm.load(path)


def test_load_damaged_file_raises_or_is_unchanged(X, tmp_path, rng):
    path, fit = tmp_path / "fit", sm.sdp_mean(X)
    fit.save(path)
    intact = path.read_bytes()
    for content in (b"", b"not a fit", intact[:-30], intact[: len(intact) // 2]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            sm.load(path)
    refused = 0
    for position in rng.integers(len(intact), size=200):
        path.write_bytes(
            intact[:position] + bytes([intact[position] ^ 0x55]) + intact[position + 1 :]
        )
        try:
            assert_same(fit, sm.load(path))
        except ValueError as error:
            refused += "damaged" in str(error)
    assert refused > 100


def test_load_newer_foreign_or_pickled_file_raises(tmp_path):
    path = tmp_path / "fit.npz"
    np.savez(path, document=np.frombuffer(json.dumps({"version": 4}).encode(), np.uint8))
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        sm.load(path)
    for content in ({"other": np.ones(3)}, {"document": np.array([{}], object)}):
        np.savez(path, **content)
        with pytest.raises(ValueError, match="not a saved sdpmean fit"):
            sm.load(path)


def test_save_failure_keeps_old_file(X, tmp_path, monkeypatch):
    path = tmp_path / "fit"
    path.write_bytes(b"old")

    def raise_disk_full(_):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        sm.estimate(X).save(path)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("fit", b"old")]
