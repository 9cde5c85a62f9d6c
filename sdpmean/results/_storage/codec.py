"""Between objects and the JSON nodes of the schema, checking every type in both directions."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import scipy

from sdpmean._data.conversion import is_dask, is_sparse, read_array
from sdpmean._typing import Array
from sdpmean.results._storage.schema import RECORDS, get_key, list_attribute_types

_ARRAYS = "array or list of array"


def _is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or is_dask(value)) and value.dtype.kind in "biuf"


def _has_any_type(value: object, expected: str) -> bool:
    return any(_has_type(value, option) for option in expected.split(" or "))


def _is_flag(value: object) -> bool:
    return isinstance(value, bool | np.bool_)


# The types that are not records, each with the test of a value in memory.
PLAIN: dict[str, Callable[[object], bool]] = {
    "null": lambda value: value is None,
    "flag": _is_flag,
    "integer": lambda value: isinstance(value, Integral) and not _is_flag(value),
    "number": lambda value: isinstance(value, Real) and not _is_flag(value),
    "text": lambda value: isinstance(value, str),
    "labels": lambda value: isinstance(value, tuple),
    "array": _is_array,
    "sparse": is_sparse,
    "row labels": lambda value: isinstance(value, np.ndarray) and value.ndim == 1,
    "named texts": lambda value: (
        isinstance(value, dict) and all(isinstance(text, str) for text in (*value, *value.values()))
    ),
    "named arrays": lambda value: (
        isinstance(value, dict)
        and all(
            isinstance(name, str) and _has_any_type(item, _ARRAYS) for name, item in value.items()
        )
    ),
}


def encode(value: Any, expected: str, arrays: dict[str, Array], path: str = "fit") -> object:
    """Return the node for a value of the expected type, and add its arrays to `arrays`."""
    actual = _match_type(value, expected, path)
    if actual.startswith("list of "):
        return [encode(item, actual.removeprefix("list of "), arrays, path) for item in value]
    if actual in RECORDS:
        node: dict[str, object] = {"record": actual}
        for name, item_type in list_attribute_types(actual).items():
            node[get_key(name)] = encode(getattr(value, name), item_type, arrays, f"{path}.{name}")
        return node
    match actual:
        case "row labels" if value.dtype == object:
            return {"objects": _encode_scalars(tuple(value))}
        case "named texts":
            return {"named": value}
        case "array" | "row labels":
            value = read_array(value, path).values if is_dask(value) else value
            name = next(
                (key for key, stored in arrays.items() if stored is value), f"a{len(arrays)}"
            )
            arrays[name] = value
            return {"array": name}
        case "sparse":
            parts = [
                encode(part, "array", arrays) for part in (value.data, value.indices, value.indptr)
            ]
            return {"csr": [parts, _encode_scalars(value.shape)]}
        case "named arrays":
            return {"named": {name: encode(item, _ARRAYS, arrays) for name, item in value.items()}}
    return _encode_scalars(value)


def decode(node: Any, arrays: Mapping[str, Array]) -> Any:
    """Return the value of a node, or raise `TypeError` or `LookupError` if it breaks the schema."""
    match node:
        case list():
            return tuple(decode(item, arrays) for item in node)
        case {"record": record}:
            values = {}
            for name, item_type in list_attribute_types(record).items():
                values[name] = decode(node[get_key(name)], arrays)
                _match_type(values[name], item_type, f"{record}.{name}")
            return RECORDS[record](**values)
        case {"array": name}:
            return arrays[name]
        case {"objects": labels}:
            return np.fromiter(decode(labels, arrays), object)
        case {"csr": parts}:
            matrix = scipy.sparse.csr_array(*decode(parts, arrays))
            matrix.check_format()
            return matrix
        case {"named": items}:
            return {name: decode(item, arrays) for name, item in items.items()}
    return node


def _match_type(value: object, expected: str, path: str) -> str:
    for option in expected.split(" or "):
        if _has_type(value, option):
            return option
    raise TypeError(f"{path} must be {expected}, not {type(value).__name__}")


def _has_type(value: object, name: str) -> bool:
    if name.startswith("list of "):
        item_type = name.removeprefix("list of ")
        return isinstance(value, tuple) and all(_has_type(item, item_type) for item in value)
    return type(value) is RECORDS[name] if name in RECORDS else bool(PLAIN[name](value))


def _encode_scalars(value: object) -> object:
    """Return JSON's own scalars and lists; a label of any other type, such as a date, is text."""
    if isinstance(value, tuple):
        return [_encode_scalars(item) for item in value]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return float(value) if value.dtype.kind == "f" else value.item()
    return value if value is None or isinstance(value, int | float | str) else str(value)
