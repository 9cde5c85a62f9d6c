"""Workers' updates: validated, split into layers that stay on their device, and measured."""

import copy
import math
import re
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, ValuesView
from functools import lru_cache
from numbers import Integral, Number, Real
from statistics import mode
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj, is_torch_array

from sdpmean._data.update_passes import (
    MAX_DISTANCE_RATIO,
    MAX_RELATIVE_SQUARE,
    DeviceArray,
    Layer,
    combine_layer,
    find_non_finite,
    get_example,
    measure_layers,
)
from sdpmean._typing import Array

# An array, or nested dicts and sequences of arrays.
type Update = Any
type Path = tuple[Hashable, ...]
type Signature = dict[Path, tuple[Hashable, ...]]

# The weights take time cubic in the number of workers: about 20 s at this limit.
MAX_WORKERS = 2500
# Counts below this have a finite sum.
MAX_EXAMPLE_COUNT = 1e300
MAX_WORKERS_IN_MESSAGE = 9
SIGNATURE_FIELDS = ("shape", "entries of kind", "array library", "device", "labels")


class ModelUpdates:
    """The updates that have the majority's structure, and what one pass over them measures.

    Attributes
    ----------
    worker_count : int
        The number of updates, malformed ones included.
    rejected : dict
        Why each invalid update is invalid, by index.
    workers : ndarray of shape (n,)
        The indices of the well-formed updates. The attributes below hold only these.
    grams : list of ndarray of shape (n + 1, n + 1)
        Inner products of the offsets from a central point, in units of the radius that holds all
        but f of them. The last row is the zero update. The first matrix is Euclidean. For several
        layers there is a second, with each layer divided by its own radius.
    radius : float
        The unit of the first matrix.
    minima : list of ndarray of shape (n,)
        Each worker's smallest entry, for every one-dimensional layer among several.
    sketches : ndarray of shape (n, SKETCH_SIZE)
        A fixed random projection of the updates. It has no columns unless `sketch` is true.
    """

    def __init__(
        self,
        updates: Update,
        faulty: int,
        weights: Iterable[float] | None = None,
        *,
        sketch: bool = False,
    ) -> None:
        if is_matrix := _is_array(updates):
            if hasattr(weights, "reindex") and hasattr(updates, "loc"):
                weights = weights.reindex(updates.index)  # type: ignore[union-attr]
            updates = _convert_array(updates, ())
            self.worker_count = updates.shape[0] if updates.ndim else 0
        else:
            updates, weights = _split_pairs(updates, weights)
            self.worker_count = len(updates)
        _check_worker_count(self.worker_count, faulty)
        self.faulty = faulty
        self.rejected: dict[int, str] = {}
        counts = self._read_counts(weights)
        self._template: dict[Path, Update] = {(): updates}
        self.workers = np.arange(self.worker_count)
        self.layers: dict[Path, Layer] = {(): updates} if is_matrix else self._read_layers(updates)
        self.counts = counts[self.workers]
        examples = {path: get_example(layer) for path, layer in self.layers.items()}
        self.floating_sizes = {
            path: size
            for path, example in examples.items()
            if _get_kind(example.dtype) == "float" and (size := math.prod(example.shape))
        }
        self._measure(sketch)

    @property
    def is_valid(self) -> Array:
        """For each of `workers`, whether it is not rejected."""
        return ~np.isin(self.workers, list(self.rejected))

    def find_usable(self) -> Array:
        """Return for each of `workers` whether it is valid, and not far in any Gram matrix."""
        is_usable = self.is_valid
        for gram in self.grams:
            is_near = is_usable & (gram.diagonal()[:-1] <= MAX_DISTANCE_RATIO**2)
            is_usable = is_near if is_near.any() else is_usable
        return is_usable

    def reject(self, reasons: Mapping[int, str]) -> None:
        """Count these workers as faulty, and raise if that makes more than `faulty`."""
        self.rejected = dict(sorted({**reasons, **self.rejected}.items()))
        if len(self.rejected) > self.faulty:
            listed = list(self.rejected.items())[:MAX_WORKERS_IN_MESSAGE]
            raise ValueError(
                f"{len(self.rejected)} of {self.worker_count} updates are invalid, and faulty is "
                f"{self.faulty}: " + "; ".join(f"worker {k} {reason}" for k, reason in listed)
            )

    def combine_layers(self, weights: Array) -> Iterator[tuple[Path, DeviceArray]]:
        """Yield each layer of the result: a weighted mean, or the lower median of integers."""
        for path, layer in self.layers.items():
            is_floating = path in self.floating_sizes
            yield path, combine_layer(layer, weights if is_floating else self.is_valid, is_floating)

    def combine_updates(self, weights: Array) -> Update:
        """Return the combined layers in the majority's containers, key order and labels."""
        return _build_node(self._template, (), dict(self.combine_layers(weights)))

    def read_arrays(self, update: Update) -> dict[Path, DeviceArray]:
        """Return the arrays of one more update, with their labels in the majority's order."""
        nodes = _flatten(update).items()
        aligned = {path: _align_labels(node, self._template.get(path)) for path, node in nodes}
        return _read_leaves(aligned)[0]

    def _read_counts(self, weights: Iterable[float] | None) -> Array:
        if weights is None:
            return np.ones(self.worker_count)
        if isinstance(weights, Mapping | str) or not np.iterable(weights):
            raise TypeError(f"weights must be a sequence of example counts: got {weights!r}")
        values = list(weights)
        if len(values) != self.worker_count:
            raise ValueError(f"weights has {len(values)} entries for {self.worker_count} updates")
        counts = np.array([_convert_count(value) for value in values])
        invalid = np.flatnonzero(np.isnan(counts)).tolist()
        self.reject({k: f"has the example count {values[k]!r} in weights" for k in invalid})
        if not (counts > 0).any():
            raise ValueError("weights are all zero")
        return np.nan_to_num(counts)

    def _read_layers(self, updates: Sequence[Update]) -> dict[Path, Layer]:
        nodes, arrays, signatures, reasons = {}, {}, {}, {}
        for worker, update in enumerate(updates):
            try:
                nodes[worker] = _flatten(update)
                arrays[worker], signatures[worker] = _read_leaves(nodes[worker])
            except (TypeError, ValueError, RecursionError) as error:
                reasons[worker] = f"is unreadable: {error}"
        self.reject(reasons)
        expected = dict(mode(frozenset(each.items()) for each in signatures.values()))
        self.reject(
            {k: _describe_mismatch(s, expected) for k, s in signatures.items() if s != expected}
        )
        workers = [worker for worker, signature in signatures.items() if signature == expected]
        layouts: list[Hashable] = [
            tuple((path, type(node), _get_labels(node)) for path, node in nodes[worker].items())
            for worker in workers
        ]
        self.workers = np.array(workers)
        self._template = nodes[workers[layouts.index(mode(layouts))]]
        layers: dict[Path, Layer] = {}
        for path, template in self._template.items():
            if _get_labels(template):
                aligned = (_align_labels(nodes[k][path], template) for k in workers)
                layers[path] = [_convert_array(leaf, path) for leaf in aligned]
            elif path in expected:
                layers[path] = [arrays[k][path] for k in workers]
        return layers

    def _measure(self, sketch: bool) -> None:
        """Measure the floating-point layers, and reject the updates that hold NaN or infinity."""
        layers = {path: self.layers[path] for path in self.floating_sizes}
        faulty = self.faulty - (self.worker_count - len(self.workers))
        with np.errstate(all="ignore"):
            self.grams, self.radius, self.minima, self.sketches = measure_layers(
                list(layers.values()), len(self.workers), faulty, sketch
            )
        suspects = np.flatnonzero(self.grams[0].diagonal()[:-1] >= MAX_RELATIVE_SQUARE)
        reasons = {}
        for path, layer in layers.items():
            found = find_non_finite(layer, suspects)
            for worker in self.workers[found].tolist():
                reasons[worker] = f"has NaN or infinity in {_format_path(path)}"
            suspects = np.setdiff1d(suspects, found) if len(found) else suspects
        self.reject(reasons)
        if self.radius == np.inf:
            raise ValueError("updates differ by more than their dtype can hold: scale them down")


def _format_path(path: Path) -> str:
    """Name a layer for a message."""
    return f"layer {'.'.join(map(str, path))!r}" if path else "the array"


def _check_worker_count(worker_count: int, faulty: int) -> None:
    if not worker_count:
        raise ValueError("updates is empty: give one update per worker")
    if 2 * faulty >= worker_count:
        raise ValueError(f"faulty must be under half of the {worker_count} updates: got {faulty}")
    if worker_count > MAX_WORKERS:
        raise ValueError(
            f"updates is limited to {MAX_WORKERS} workers, and there are {worker_count}: for rows "
            "of data, use sdpmean.estimate"
        )


def _split_pairs(
    updates: Update, weights: Iterable[float] | None
) -> tuple[list[Update], Iterable[float] | None]:
    """Separate the counts from the updates, if most are Flower's `(layers, count)` pairs."""
    if isinstance(updates, Mapping | str) or not np.iterable(updates):
        raise TypeError(
            "updates must be a matrix or a sequence with one update per worker, not "
            + type(updates).__name__
        )
    items: list[Update] = list(updates)
    pairs: list[Update] = [
        item if type(item) is tuple and len(item) == 2 else (None, None) for item in items
    ]
    pair_count = sum(
        isinstance(count, Integral) and not isinstance(layers, Number) for layers, count in pairs
    )
    if 2 * pair_count <= len(items):
        return items, weights
    if weights is not None:
        raise ValueError("weights must be None, since updates are (layers, count) pairs")
    return [layers for layers, _ in pairs], [count for _, count in pairs]


def _convert_count(value: Any) -> float:
    """Return an example count as a float, or NaN if it is not a non-negative number."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, Real) and 0 <= value < MAX_EXAMPLE_COUNT:  # type: ignore[operator]
        return float(value)
    return math.nan


def _is_array(node: object) -> bool:
    return hasattr(node, "__array__") or is_array_api_obj(node) or hasattr(node, "toarray")


def _is_container(node: object) -> bool:
    """Return whether a node holds other nodes. A sequence of numbers is an array."""
    if isinstance(node, list | tuple):
        return not all(isinstance(item, Number) for item in node)
    return isinstance(node, Mapping)


def _flatten(node: Update, path: Path = ()) -> dict[Path, Update]:
    """Return every container and leaf of an update, by the keys and indices that lead to it."""
    if _is_array(node):
        return {path: node}
    if isinstance(node, Iterator | ValuesView):
        node = list(node)
        # `named_parameters()` yields (name, tensor) pairs.
        if node and all(isinstance(item, tuple) and isinstance(item[0], str) for item in node):
            node = dict(node)
    nodes = {path: node}
    for key in _get_keys(node) if _is_container(node) else ():
        nodes.update(_flatten(node[key], (*path, key)))
    return nodes


def _get_keys(container: Update) -> Iterable[Hashable]:
    return container.keys() if isinstance(container, Mapping) else range(len(container))


def _build_node(nodes: dict[Path, Update], path: Path, arrays: dict[Path, DeviceArray]) -> Update:
    node = nodes[path]
    if node is None:
        return None
    if path in arrays:
        if _get_labels(node):
            return type(node)(arrays[path], *node.axes)
        if isinstance(node, np.generic):
            return arrays[path][()]
        return arrays[path].tolist() if isinstance(node, Number | Sequence) else arrays[path]
    children = {key: _build_node(nodes, (*path, key), arrays) for key in _get_keys(node)}
    if isinstance(node, dict):
        # A copy keeps the class, and the layer versions that a state dict carries.
        node = copy.copy(node)
        node.update(children)
        return node
    if isinstance(node, Mapping):
        return children
    return getattr(node, "_make", type(node))(children.values())


def _read_leaves(nodes: dict[Path, Update]) -> tuple[dict[Path, DeviceArray], Signature]:
    """Return an update's arrays, and what must equal the other workers': `SIGNATURE_FIELDS`."""
    if nodes[()] is None:
        raise TypeError("it is None")
    arrays = {}
    signature: Signature = {}
    for path, node in nodes.items():
        # None holds no entries, like the gradient of a frozen layer.
        if node is None or _is_container(node):
            continue
        array = arrays[path] = _convert_array(node, path)
        labels: Hashable = tuple(map(frozenset, _get_labels(node)))
        if hasattr(node, "indexes"):
            # An xarray object is not reordered, so its order must be the majority's too.
            labels = tuple((dim, *node.indexes.get(dim, ())) for dim in node.dims)
        library = type(array).__module__.partition(".")[0]
        device = getattr(array, "device", None)
        signature[path] = (tuple(array.shape), _get_kind(array.dtype), library, str(device), labels)
    return arrays, signature


def _describe_mismatch(signature: Signature, expected: Signature) -> str:
    if missing := sorted(map(_format_path, expected.keys() - signature.keys())):
        return f"lacks {missing[0]}"
    path = next(path for path in signature if signature[path] != expected.get(path))
    if path not in expected:
        return f"has an extra {_format_path(path)}"
    fields = zip(SIGNATURE_FIELDS, signature[path], expected[path], strict=True)
    name, own, usual = next(field for field in fields if field[1] != field[2])
    own, usual = reprlib.repr(own), reprlib.repr(usual)
    return f"has {name} {own} in {_format_path(path)}, where most have {usual}"


def _get_labels(node: Update) -> tuple[tuple[Hashable, ...], ...]:
    """Return the labels along each axis of a pandas object, and () for anything else."""
    return tuple(map(tuple, node.axes)) if hasattr(node, "axes") else ()


def _align_labels(node: Update, template: Update) -> Update:
    if _get_labels(template) and _get_labels(node) not in ((), _get_labels(template)):
        return node.reindex_like(template)
    return node


def _convert_array(leaf: Update, path: Path) -> DeviceArray:
    """Return a leaf as a dense array of real numbers, in its own library."""
    if is_torch_array(leaf):
        array = (leaf.detach() if leaf.requires_grad else leaf).to_dense()
    elif hasattr(leaf, "to") and (unit := getattr(leaf, "unit", getattr(leaf, "units", None))):
        raise TypeError(f"{_format_path(path)} has the unit {unit}: pass plain numbers in one unit")
    elif np.ma.is_masked(leaf):
        array = leaf.filled(np.nan)
    elif hasattr(type(leaf), "toarray"):
        array = leaf.toarray()
    elif isinstance(leaf, np.ndarray | np.generic) or not is_array_api_obj(leaf):
        array = np.asarray(leaf)
    else:
        array = leaf
    if _get_kind(array.dtype) is None:
        found = f"{type(leaf).__name__} of dtype {array.dtype}"
        raise TypeError(f"updates must hold real numbers, and {_format_path(path)} is a {found}")
    return array


@lru_cache(typed=True)
def _get_kind(dtype: Hashable) -> str | None:
    # By name, because `isdtype` does not know NumPy's bfloat16.
    names = re.fullmatch(r"(?:\w+\.)?[bu]?(float|int|bool)\w*", getattr(dtype, "name", str(dtype)))
    return names[1] if names else None
