"""Seeded hashes of indices and keys: the same in every process and NumPy version."""

import numpy as np

from sdpmean._typing import Array

# Below this many labels, a count times the top 40 bits of a hash fits in 64 bits.
_COUNT_BITS = 24
MAX_MULTIPLIED_COUNT = 2**_COUNT_BITS


def hash_codes(codes: Array, seed: int) -> Array:
    """Map 64-bit codes to pseudo-random ones, by the SplitMix64 construction."""
    state = codes.astype(np.uint64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(seed % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state ^= state >> np.uint64(31)
    return state


def assign_hashed_labels(codes: Array, count: int, seed: int) -> Array:
    """Give each code an independent, uniform label below `count`."""
    hashes = hash_codes(codes, seed)
    if count >= MAX_MULTIPLIED_COUNT:
        return (hashes % np.uint64(count)).astype(np.int64)
    # Multiplying the top bits is as uniform as a remainder, and much faster.
    hashes >>= np.uint64(_COUNT_BITS)
    hashes *= np.uint64(count)
    hashes >>= np.uint64(64 - _COUNT_BITS)
    return hashes.view(np.int64)


def make_permutation(codes: Array, seed: int) -> Array:
    """Return a random ordering of distinct codes."""
    return np.argsort(hash_codes(codes, seed))


def assign_balanced_labels(codes: Array, count: int, seed: int) -> Array:
    """Assign distinct codes at random to `count` groups whose sizes differ by at most one."""
    labels = np.empty(len(codes), np.int64)
    labels[make_permutation(codes, seed)] = np.arange(len(codes)) % count
    return labels


def sample_indices(total: int, size: int, seed: int) -> Array:
    """Return `size` distinct random indices below `total`, in order, or all there are."""
    if total <= size:
        return np.arange(total)
    if total <= 4 * size:
        return np.sort(make_permutation(np.arange(total), seed)[:size])
    # The sample is the first `size` distinct draws of one sequence.
    indices, draw_count = np.empty(0, np.int64), 0
    while missing_count := size - len(indices):
        draws = assign_hashed_labels(draw_count + np.arange(missing_count), total, seed)
        indices, draw_count = np.sort(np.append(indices, draws)), draw_count + missing_count
        indices = indices[np.append(True, indices[1:] > indices[:-1])]
    return indices
