"""The Python blocks of the current and released docs, the docstring examples and examples/."""

import doctest
import re
import runpy
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from importlib import import_module

import pytest
from matplotlib import pyplot

import sdpmean as sm
from sdpmean.results._storage.schema import RECORDS, get_key, list_attribute_types
from tests.references import MEAN_METHODS, MODULES, ROOT

# The `test` extra does not install these. `.ci/run` reruns the skipped tests with them.
OPTIONAL_LIBRARIES = {"flwr", "skfolio", "torch"}


@contextmanager
def skip_if_optional_library_is_missing():
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_LIBRARIES:
            raise
        pytest.skip(f"{error.name} is not installed")


def collect_programs():
    """Return each page's Python blocks as one program. Identical programs are listed once."""
    paths_by_source = {}
    for path in sorted(ROOT.glob("tests/fixtures/released_docs/*/*.txt")):
        paths_by_source[path.read_text(encoding="utf-8")] = path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        blocks = re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)
        if blocks:
            paths_by_source["\n".join(blocks)] = path
    return [
        pytest.param(source, id=f"{path.parent.name}/{path.name}".removeprefix(f"{ROOT.name}/"))
        for source, path in paths_by_source.items()
    ]


@pytest.mark.parametrize("source", collect_programs())
def test_documented_program_runs(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with skip_if_optional_library_is_missing():
        exec(source, {})
    pyplot.close("all")


@pytest.mark.parametrize(
    "module", [name for name, path in MODULES.items() if ">>>" in path.read_text(encoding="utf-8")]
)
def test_docstring_examples_pass(module):
    with skip_if_optional_library_is_missing():
        result = doctest.testmod(import_module(module))
    assert result.attempted > 0
    assert result.failed == 0


def test_file_format_page_matches_schema():
    text = (ROOT / "docs" / "file-format.md").read_text(encoding="utf-8")
    documented = {
        record: dict(re.findall(r"`(\w+)`: ([^;]+)", keys))
        for record, keys in re.findall(r"^\| (\w+) \| (`\w+`: .*) \|$", text, re.MULTILINE)
    }
    assert documented == {
        record: {get_key(name): value for name, value in list_attribute_types(record).items()}
        for record in RECORDS
    }


@pytest.mark.parametrize(
    ("script", "expected_text"),
    [
        ("quickstart", "Verification passed"),
        ("portfolio", "best worst-case mean"),
        ("gradients", "honest workers only"),
        ("ab_test", "p-value"),
        ("treatment_effect", "Verification passed"),
        ("cvar_portfolio", "Verification passed"),
        ("newsvendor", "Verification passed"),
        ("audit", "True"),
        ("trimmed_from_parts", "Verification passed"),
        ("own_estimator", "Verification passed"),
        ("rolling_median", "compiled once"),
    ],
)
def test_example_prints_expected_text(script, expected_text, capsys):
    with skip_if_optional_library_is_missing():
        runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    output = capsys.readouterr().out
    assert expected_text in output
    assert not re.search("FAILED|False|nan", output)


def test_result_types_are_exported(X):
    public = {getattr(m, name) for m in (sm, sm.results, sm.slabs) for name in m.__all__}

    def iterate_types(value):
        if isinstance(value, tuple | list):
            for item in value:
                yield from iterate_types(item)
        elif is_dataclass(value):
            yield type(value)
            yield from iterate_types([getattr(value, field.name) for field in fields(value)])

    fits = [method(X) for method in (*MEAN_METHODS, sm.geometric_median)]
    fits.append(sm.load(ROOT / "tests/fixtures/format_1/estimate.npz"))
    others = fits[0].verify(X), fits[0].intervals(), sm.intersect_slabs([[1]], [0], [1])
    assert set(iterate_types([*fits, *others])) <= public
