"""The L-BFGS inverse Hessian, for a stack of problems with one row each."""

from collections import deque

import numpy as np

from sdpmean._typing import Array
from sdpmean._utils.linalg import divide_or_zero

# Past steps, the decrease of the search direction over each, and the inverse of their product.
History = deque[tuple[Array, Array, Array]]


def append_curvature_pair(history: History, step: Array, change: Array) -> None:
    """Add a pair, which is ignored in a problem where its curvature is not positive."""
    curvature = np.vecdot(step, change, keepdims=True)
    history.append((step, change, divide_or_zero(curvature > 0, curvature)))


def apply_inverse_hessian(vectors: Array, curvature: Array | float, history: History) -> Array:
    """Return the step for each vector, from a first Hessian of `curvature` times the identity."""
    result, coefficients = vectors.copy(), []
    for step, change, factor in reversed(history):
        coefficients.append(factor * np.vecdot(step, result, keepdims=True))
        result -= coefficients[-1] * change
    result /= curvature
    for step, change, factor in history:
        result += (coefficients.pop() - factor * np.vecdot(change, result, keepdims=True)) * step
    return result
