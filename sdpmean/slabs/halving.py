"""The adaptive 2^i search, for the trimmed mean's Q and the other estimators' rho."""

import math
from collections.abc import Callable

import numpy as np

from sdpmean._data.conversion import read_slabs, read_vector
from sdpmean._typing import Array, TableLike
from sdpmean._utils.progress import track_progress
from sdpmean._utils.validation import check_number
from sdpmean.certificates.slabs import Level, SlabCertificate
from sdpmean.exceptions import SolverError
from sdpmean.problems import SlabProblem
from sdpmean.slabs.bounds import Bounds, Levels, intersect_levels, make_center_fitter
from sdpmean.slabs.nets import read_net
from sdpmean.solvers import SolverChoice, SolverDispatcher, resolve_solver
from sdpmean.solvers._drivers.slabs import find_nearest_point

# Without a suggested floor, the search stops at about 1e-9 times its start.
_DEFAULT_HALVINGS = 30


def search(
    directions: TableLike,
    bounds: Callable[[float], tuple[TableLike, TableLike]],
    *,
    start: float | None = None,
    floor: float | None = None,
    anchor: TableLike | None = None,
    solver: SolverChoice = "auto",
) -> SlabCertificate:
    """Halve the slabs' parameter, intersecting as it goes, until no point is left.

    Slabs contain a point that misses none by more than rounding and 1e-9 of its width. They count
    as empty once a Farkas vector proves that they need a widening beyond rounding.

    Parameters
    ----------
    directions : array-like of shape (m, d)
        The net.
    bounds : callable
        From a positive number to ``(lower, upper)``, the bounds on ``directions @ x``. An infinite
        bound leaves a side open.
    start : float, optional
        The first value, whose slabs must share a point. The library's own bounds suggest one.
    floor : float, optional
        No smaller value is tried. By default the bounds' suggestion, or 2^-30 times `start`.
    anchor : array-like of shape (d,), optional
        The point returned is the nearest to this one. By default, to the least-squares fit to
        the centres of the last slabs that are not empty.
    solver : str or Solver
        The back end. Levels that contain the anchor need none.

    Returns
    -------
    SlabCertificate
        Verified. Its `center` is the point, and its `history` lists the levels.
    """
    net, backend = read_net(directions), resolve_solver(solver, (SlabProblem,))
    if not callable(bounds):
        raise TypeError(f"bounds must be a function of one number, not {type(bounds).__name__}")
    m, d = net.shape
    if isinstance(bounds, Bounds):
        slabs = bounds
    else:
        slabs = Bounds(net, np.ones(m), np.zeros(d), lambda q: read_slabs(net, *bounds(q))[1:], 0.0)
    if not np.array_equal(slabs.directions, net):
        raise ValueError("bounds.directions differs from directions")
    levels = _read_levels(start, floor, slabs.levels)
    point = None if anchor is None else read_vector(anchor, "anchor", d)
    get_anchor = make_center_fitter(slabs, np.eye(d)) if point is None else lambda _: point
    if (result := search_levels(slabs, levels, get_anchor, None, backend)) is None:
        raise ValueError("the slabs at start share no point: start from a larger value")
    return result[0]


def _read_levels(start: float | None, floor: float | None, suggested: Levels | None) -> Levels:
    values = [*suggested.compute_values().values()] if suggested else [None]
    if start is None and floor is None and suggested:
        return suggested
    start = check_number("start", values[0] if start is None else start, 0, math.inf)
    if floor is None:
        floor = min(values[-1] or math.ldexp(start, -_DEFAULT_HALVINGS), start)
    if check_number("floor", floor, 0, math.inf) > start:
        raise ValueError(f"floor must be at most start, {start}: got {floor}")
    mantissa, exponent = math.frexp(start)
    floor_mantissa, floor_exponent = math.frexp(floor)
    lowest_level = floor_exponent - 1 if mantissa >= floor_mantissa else floor_exponent
    return Levels(2 * mantissa, exponent - 1, lowest_level)


def search_levels(
    bounds: Bounds,
    levels: Levels,
    get_anchor: Callable[[float], Array],
    basis: Array | None,
    solver: SolverDispatcher,
) -> tuple[SlabCertificate, Array] | None:
    """Return the certificate and the multipliers of the narrowest non-empty level, if any is.

    The point is the one nearest that level's anchor, in the coordinates of `basis`.
    """
    history: list[Level] = []
    last = None
    empty_level: tuple[Array | None, Array | None, Array | None] = None, None, None
    steps = zip(levels.compute_values().items(), intersect_levels(bounds, levels), strict=True)
    for (level, value), (lower, upper) in track_progress(steps, "slab levels"):
        anchor = get_anchor(value).copy()
        found = find_nearest_point(bounds.directions, lower, upper, anchor, solver, basis)
        # A user's function includes the growth in its sides, and its value is the half-width.
        history.append(Level(level, (bounds.growth or 1) * value, found.point is not None))
        if found.point is None:
            empty_level = found.farkas, lower, upper
            break
        last = found.point, lower, upper, found.multipliers
    if last is None:
        return None
    point, lower, upper, multipliers = last
    certificate = SlabCertificate(point, bounds.directions, lower, upper, *empty_level, (*history,))
    if not (verification := certificate.verify()):
        raise SolverError(f"the slabs failed verification; try another solver\n{verification}")
    return certificate, multipliers
