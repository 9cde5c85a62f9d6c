"""The two passes over the workers' layers: their inner products, and their weighted sum."""

import itertools
import math
from collections.abc import Iterator, Sequence
from statistics import mode
from typing import Any

import numpy as np
from array_api_compat import (
    array_namespace,
    device,
    is_jax_array,
    is_torch_array,
    is_writeable_array,
)

from sdpmean._typing import Array
from sdpmean._utils.hashing import hash_codes
from sdpmean._utils.linalg import TINY, find_kth_largest

# An array of any array API library. The standard publishes no type for it.
type DeviceArray = Any
# One array of every worker: a list of arrays, or one array with the workers on axis 0.
type Layer = list[DeviceArray] | DeviceArray
type Index = tuple[object, ...]

# Entries per chunk, over all workers. On a CPU, 1 MB of float32 stays in cache. On an
# accelerator, a chunk must take longer to process than its kernels take to launch.
CPU_CHUNK_SIZE = 2**18
ACCELERATOR_CHUNK_SIZE = 2**25
# With fewer entries per worker, matrix products run below their peak rate.
MIN_CHUNK_WIDTH = 2**10
# An update this many times as far from the centre as the nearest n - f gets no weight.
MAX_DISTANCE_RATIO = 10.0
# Squared distances in this range neither underflow nor overflow in float32.
MIN_SAFE_SQUARE, MAX_SAFE_SQUARE = 1e-24, 1e24
# Squared relative distances are clipped here, so that their products are finite in float64.
MAX_RELATIVE_SQUARE = 1e100
# A sketch preserves distances to about 3%. A prime shares no period with a layer's rows.
SKETCH_SIZE = 509
# The layers' Gram matrices and sketches go to the host together, up to this many entries at once.
MAX_TRANSFER_SIZE = 2**18
# Entries of one layer from which a central worker is guessed.
CENTER_SAMPLE_SIZE = 256
# A layer's radius is the smallest about at least this many updates.
MIN_CENTER_CANDIDATES = 32


def get_example(layer: Layer) -> DeviceArray:
    """Return one worker's array, with the dtype that most workers have."""
    if not isinstance(layer, list):
        return layer[0, ...]
    dtypes = [array.dtype for array in layer]
    return layer[dtypes.index(mode(dtypes))]


def measure_layers(
    layers: Sequence[Layer], count: int, faulty: int, sketch: bool
) -> tuple[list[Array], float, list[Array], Array]:
    """Return the `grams`, `radius`, `minima` and `sketches` that `ModelUpdates` describes.

    Invalid updates overflow, so the caller must suppress NumPy's floating-point warnings.
    """
    euclidean, normalized = np.zeros((2, count + 1, count + 1))
    unit, radii, constant_layers = TINY, [], []
    minima, sketches = [], np.zeros((count, SKETCH_SIZE if sketch else 0))
    center = _guess_central_worker(layers)
    for layer, gram, layer_sketches, layer_minima in _reduce_layers(layers, count, center, sketch):
        sketches += layer_sketches
        if layer_minima.size:
            minima.append(layer_minima.copy())
        gram, scales, radius = _correct_gram(layer, gram, center, faulty)
        if radius == np.inf:
            return [euclidean + np.inf], radius, minima, sketches
        if radius:
            gram = _scale_gram(gram, scales / radius)
            radii.append(radius)
            normalized += gram
            # The sum is kept in units of the largest radius, so that it cannot overflow.
            if radius > unit:
                euclidean *= (unit / radius) ** 2
                unit = radius
            gram *= (radius / unit) ** 2
            euclidean += gram
        elif gram.diagonal()[:-1].any():
            constant_layers.append((gram, scales))
    # A layer on which n - f workers agree has no radius, and takes the median one. Several such
    # layers together can still have one.
    max_offsets = np.max([np.zeros(count), *(scales[:-1] for _, scales in constant_layers)], axis=0)
    unit, previous_unit = max(unit, find_kth_largest(max_offsets, faulty)), unit
    euclidean *= (previous_unit / unit) ** 2
    median_radius = sorted(radii)[(len(radii) - 1) // 2] if radii else unit
    for gram, scales in constant_layers:
        euclidean += _scale_gram(gram, scales / unit)
        normalized += _scale_gram(gram, scales / median_radius)
    gram, radius = _normalize_gram(euclidean, faulty)
    grams = [gram, _normalize_gram(normalized, faulty)[0]] if len(layers) > 1 else [gram]
    return grams, radius * unit, minima, sketches


def combine_layer(layer: Layer, weights: Array, is_floating: bool) -> DeviceArray:
    """Return the weighted mean, or else the lower median of the workers with weight."""
    example, workers = get_example(layer), np.flatnonzero(weights)
    xp = array_namespace(example)
    result = xp.empty(example.shape, dtype=example.dtype, device=device(example))
    base, device_weights, parts = int(weights[workers].argmax()), None, []
    for index, rows in _iterate_rows(layer, workers, is_floating=is_floating):
        if is_floating:
            if device_weights is None:
                device_weights = _copy_to_device(weights[workers], rows)
            # Offsets from one update are summed, so that entries on which all agree stay exact.
            part = rows[base, :] + _multiply(device_weights, rows - rows[base, :])
        else:
            part = _compute_lower_median(rows)
        part = xp.astype(xp.asarray(part, device=device(example)), example.dtype, copy=False)
        if is_writeable_array(result):
            result[index] = xp.reshape(part, result[index].shape)
        else:
            parts.append(part)
    return xp.reshape(xp.concat(parts), example.shape) if parts else result


def find_non_finite(layer: Layer, workers: Array) -> Array:
    """Return those of `workers` that have NaN or infinity in a layer."""
    is_finite = []
    for _, rows in _iterate_rows(layer, workers) if len(workers) else ():
        xp = array_namespace(rows)
        is_finite.append(xp.all(xp.isfinite(rows), axis=1))
    return workers[~np.all(_copy_to_host(is_finite), axis=0)] if is_finite else workers


def _copy_to_host(arrays: Sequence[DeviceArray]) -> list[Array]:
    """Copy arrays to NumPy as float64, with one transfer for each run on the same device."""
    copies = []
    for _, run in itertools.groupby(arrays, lambda array: (type(array), str(device(array)))):
        group = list(run)
        xp = array_namespace(group[0])
        joined = xp.concat([xp.reshape(array, (-1,)) for array in group])
        ends = np.cumsum([math.prod(array.shape) for array in group])
        parts = np.split(np.from_dlpack(joined, device="cpu").astype(float), ends[:-1])
        copies += [part.reshape(array.shape) for part, array in zip(parts, group, strict=True)]
    return copies


def _iterate_rows(
    layer: Layer, workers: Array | None = None, *, is_floating: bool = True
) -> Iterator[tuple[Index, DeviceArray]]:
    """Yield consecutive chunks of a layer: an index, and a row for each of `workers` or for all."""
    example = get_example(layer)
    xp, device_name = array_namespace(example), str(device(example)).lower()
    if not is_floating:
        dtype = xp.int8 if example.dtype == xp.bool else example.dtype
    elif example.dtype == xp.float64 or "cuda" in device_name:
        # TF32 and autocast lower the precision of float32 products, but not of float64 ones.
        # `result_type` gives float32 where JAX has float64 disabled.
        dtype = xp.result_type(xp.float64)
    else:
        dtype = xp.float32
    if isinstance(layer, list) and workers is not None:
        layer = [layer[worker] for worker in workers]
    is_cpu_tensor = is_torch_array(example) and "cpu" in device_name
    if is_cpu_tensor and isinstance(layer, list) and {x.dtype for x in layer} == {xp.float32}:
        # Views: NumPy slices and stacks several times faster.
        yield from _iterate_rows([array.numpy() for array in layer])
        return
    count = len(layer) if isinstance(layer, list) else layer.shape[0]
    chunk_size = CPU_CHUNK_SIZE if "cpu" in device_name else ACCELERATOR_CHUNK_SIZE
    for index in _split_shape(example.shape, max(chunk_size // count, MIN_CHUNK_WIDTH)):
        if isinstance(layer, list):
            parts = (array[index] for array in layer)
            block = xp.stack(
                [x if x.dtype == example.dtype else xp.astype(x, dtype) for x in parts]
            )
        else:
            block = layer[:, *index]
        rows = xp.reshape(xp.astype(block, dtype, copy=False), (count, -1))
        if is_cpu_tensor:
            # A view: NumPy is faster on small chunks, and autocast does not apply to it.
            rows = rows.numpy()
        if workers is not None and len(workers) < count:
            rows = _take_rows(rows, workers)
        yield index, rows


def _take_rows(rows: DeviceArray, workers: Array) -> DeviceArray:
    # Indexing is many times faster than `take` on strided NumPy arrays.
    if isinstance(rows, np.ndarray):
        return rows[workers]
    xp = array_namespace(rows)
    return xp.take(rows, xp.asarray(workers.tolist(), device=device(rows)), axis=0)


def _split_shape(shape: tuple[int, ...], width: int) -> Iterator[Index]:
    """Yield indices of consecutive ranges of at most `width` entries, in C order."""
    if math.prod(shape) > width:
        axis = next(k for k in range(len(shape)) if math.prod(shape[k + 1 :]) <= width)
        step = width // math.prod(shape[axis + 1 :])
        for outer in np.ndindex(shape[:axis]):
            for start in range(0, shape[axis], step):
                yield (*outer, slice(start, min(start + step, shape[axis])), ...)
    elif math.prod(shape):
        yield (...,)


def _guess_central_worker(layers: Sequence[Layer]) -> int:
    if not layers:
        return 0
    _, rows = next(_iterate_rows(max(layers, key=lambda x: math.prod(get_example(x).shape))))
    sample = _copy_to_host([rows[:, :: rows.shape[1] // CENTER_SAMPLE_SIZE + 1]])[0]
    return int(_replace_nan(np.abs(sample - _compute_lower_median(sample))).max(axis=1).argmin())


def _reduce_layers(
    layers: Sequence[Layer], count: int, center: int, sketch: bool
) -> Iterator[tuple[Layer, Array, Array, Array]]:
    """Yield each layer with its Gram matrix, its sketches and, for a vector, its minima.

    Offsets are taken from a central update, so that a common part cancels before rounding and a
    far update affects only its own row.
    """
    pending = []
    for position, layer in enumerate(layers):
        shape = get_example(layer).shape
        has_minima = len(layers) > 1 and len(shape) == 1 and shape[0] > 1
        gram = sketches = minima = None
        start = 0
        for _, rows in _iterate_rows(layer):
            xp, offsets = array_namespace(rows), _subtract_center(rows, center)
            product = _multiply(offsets, offsets.T)
            projection = _sketch_rows(rows, start, position) if sketch else rows[:, :0]
            smallest = xp.min(rows, axis=1) if has_minima else product[0, :0]
            gram = product if gram is None else gram + product
            sketches = projection if sketches is None else sketches + projection
            minima = smallest if minima is None else xp.minimum(minima, smallest)
            start += rows.shape[1]
        pending.append((layer, gram, sketches, minima))
        size = len(pending) * count * (count + SKETCH_SIZE if sketch else count)
        if size >= MAX_TRANSFER_SIZE or position == len(layers) - 1:
            copies = iter(_copy_to_host([array for each in pending for array in each[1:]]))
            yield from ((each[0], next(copies), next(copies), next(copies)) for each in pending)
            pending = []


def _correct_gram(
    layer: Layer, gram: Array, center: int | None, faulty: int
) -> tuple[Array, Array, float]:
    """Return an accurate Gram matrix of scaled rows, their scales, and the layer's radius.

    A layer in which `center` is not central, or whose squares leave the range of float32, is read
    again with every row scaled.
    """
    squares = _replace_nan(gram.diagonal()[:-1])
    # The smallest ball that excludes at most f updates, about one of a set with an honest member.
    nearest = np.argsort(squares)[: max(faulty + 1, MIN_CENTER_CANDIDATES)]
    distances = _replace_nan(squares + squares[nearest, None] - 2 * gram[nearest, :-1])
    min_square = np.partition(distances, -1 - faulty)[:, -1 - faulty].min()
    center_square = find_kth_largest(squares, faulty)
    if MIN_SAFE_SQUARE < center_square < min(MAX_SAFE_SQUARE, MAX_DISTANCE_RATIO**2 * min_square):
        return gram, np.ones(len(gram)), math.sqrt(min_square)
    scales = _compute_max_offsets(layer, center)
    if not scales[:-1].any():
        return gram, scales, 0.0
    if find_kth_largest(scales[:-1], faulty) > 0:
        center = None
        scales = _compute_max_offsets(layer, center)
    total = 0
    for _, rows in _iterate_rows(layer):
        offsets = _subtract_center(rows, center)
        offsets /= _copy_to_device(np.where(scales > 0, scales, 1), rows)[:, None]
        total += _multiply(offsets, offsets.T)
    (gram,) = _copy_to_host([total])
    norms = _replace_nan(np.sqrt(gram.diagonal()) * scales)
    return gram, scales, find_kth_largest(norms[:-1], faulty)


def _compute_max_offsets(layer: Layer, center: int | None) -> Array:
    """Return the largest absolute entry of each row of `_subtract_center`; NaN counts as inf."""
    maxima = []
    for _, rows in _iterate_rows(layer):
        xp = array_namespace(rows)
        maxima.append(xp.max(xp.abs(_subtract_center(rows, center)), axis=1))
    return _replace_nan(np.max(_copy_to_host(maxima), axis=0))


def _subtract_center(rows: DeviceArray, center: int | None) -> DeviceArray:
    """Return the offsets of the rows and then of 0, from one row or else from the medians."""
    xp = array_namespace(rows)
    offsets = xp.concat([rows, xp.zeros_like(rows[:1, :])])
    offsets -= _compute_lower_median(rows) if center is None else rows[center, :]
    return offsets


def _sketch_rows(rows: DeviceArray, start: int, seed: int) -> DeviceArray:
    """Sum a layer's segments of `SKETCH_SIZE` entries with random signs, from entry `start`."""
    xp, (count, width) = array_namespace(rows), rows.shape
    first_segment, left = divmod(start, SKETCH_SIZE)
    right = -(left + width) % SKETCH_SIZE
    zeros = xp.zeros((count, SKETCH_SIZE), dtype=rows.dtype, device=device(rows))
    padded = xp.concat([zeros[:, :left], rows, zeros[:, :right]], axis=1)
    segments = xp.reshape(padded, (count, -1, SKETCH_SIZE))
    bits = hash_codes(first_segment + np.arange(segments.shape[1]), seed) % 2
    signs = _copy_to_device(np.where(bits, 1.0, -1.0), rows)
    return _multiply(signs[None, :], segments)[:, 0, :]


def _multiply(left: DeviceArray, right: DeviceArray) -> DeviceArray:
    """Multiply matrices at the full precision of their dtype."""
    if is_torch_array(left):
        import torch

        with torch.autocast(left.device.type, enabled=False):
            return left @ right
    if is_jax_array(left):
        jax_numpy: Any = array_namespace(left)
        return jax_numpy.matmul(left, right, precision="highest")
    return left @ right


def _copy_to_device(values: Array, like: DeviceArray) -> DeviceArray:
    return array_namespace(like).asarray(values.tolist(), dtype=like.dtype, device=device(like))


def _compute_lower_median(rows: DeviceArray) -> DeviceArray:
    """Return the lower median along axis 0. NaN sorts last in every supported library."""
    return array_namespace(rows).sort(rows, axis=0, stable=False)[(rows.shape[0] - 1) // 2, ...]


def _scale_gram(gram: Array, scales: Array) -> Array:
    scaled = gram * scales
    scaled *= scales[:, None]
    return scaled


def _normalize_gram(gram: Array, faulty: int) -> tuple[Array, float]:
    """Return a finite Gram matrix in units of the radius that holds n - f, and that radius."""
    square = find_kth_largest(_replace_nan(gram.diagonal()[:-1]), faulty)
    gram = gram / max(square, TINY)
    is_clipped = ~(gram.diagonal() < MAX_RELATIVE_SQUARE)
    gram[is_clipped] = gram[:, is_clipped] = 0
    gram[is_clipped, is_clipped] = MAX_RELATIVE_SQUARE
    return gram, math.sqrt(square)


def _replace_nan(values: Array) -> Array:
    """Return distances with infinity in place of every non-finite value."""
    return np.where(np.isfinite(values), values, np.inf)
