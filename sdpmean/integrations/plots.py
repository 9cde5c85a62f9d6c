"""Plots of a fit's certificate, weights and intervals. Needs the `plot` extra."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from sdpmean._data.conversion import read_points
from sdpmean._typing import Array, DataLike
from sdpmean._utils.linalg import compute_row_norms
from sdpmean.certificates.centrality import CentralityCertificate
from sdpmean.certificates.slabs import SlabCertificate
from sdpmean.results.estimate import Estimate
from sdpmean.results.formatting import get_column_name

_BASE_COLOR, _HIGHLIGHT_COLOR, _GUIDE_COLOR = "tab:blue", "tab:red", "0.75"
_MAX_POINTS = 5000  # More markers overlap, and make vector output slow.
_MAX_COLUMNS = 100  # More labels do not fit on a page.
_LOW_WEIGHT = 0.1  # Relative weights below this are highlighted.
# Beyond this many certified radii, a linear axis would hide the points near the centre.
_MAX_LINEAR_RANGE = 20


def worst_direction(
    fit: Estimate | CentralityCertificate, X: DataLike, *, ax: Axes | None = None
) -> Axes:
    """Plot the certified points along their worst direction, with the certified radius.

    Parameters
    ----------
    fit : Estimate or CentralityCertificate
        A fit of a mean, or the result of `certify`.
    X : data
        The data that was fitted, or the points that were certified.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    if isinstance(fit, CentralityCertificate):
        certificate, points = fit, read_points(X, "X")
    else:
        points = fit.block_means(X)
        centrality = fit.evidence and fit.evidence.centrality
        certificate = _require_certificate(centrality, CentralityCertificate)
    projections = np.sort((points - certificate.center) @ certificate.direction)[::-1]
    ranks, radius = np.arange(1, len(projections) + 1), certificate.radius
    ax = _get_axes(ax)
    colors = np.where(projections > radius, _HIGHLIGHT_COLOR, _BASE_COLOR)
    ax.scatter(projections, ranks, s=14, c=colors)
    ax.axvline(0, color=_GUIDE_COLOR, zorder=0)
    ax.axvline(radius, color="black", label=f"certified radius {radius:.3g}")
    ax.axhline(certificate.allowed + 0.5, c="black", ls=":", label="most that may lie beyond it")
    if np.abs(projections).max() > _MAX_LINEAR_RANGE * radius > 0:
        ax.set_xscale("symlog", linthresh=2 * radius, linscale=3)
    ax.set(xlabel="distance along the worst direction", ylabel="points at least this far")
    ax.legend(loc="upper right")
    return ax


def slabs(fit: Estimate, *, ax: Axes | None = None) -> Axes:
    """Plot a two-dimensional fit's slabs, and the sides that conflict at the next level.

    Parameters
    ----------
    fit : Estimate
        A fit with a slab certificate and two columns.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    certificate = _require_certificate(fit.certificate, SlabCertificate)
    center, normals = certificate.center, certificate.directions
    if len(center) != 2:
        raise ValueError(f"slabs can be drawn in two dimensions, and this fit has {len(center)}")
    norms = compute_row_norms(normals)
    half_range = 1.5 * float(np.median((certificate.upper - certificate.lower) / norms)) or 1.0

    ax = _get_axes(ax)

    def draw_sides(lower: Array, upper: Array, mask: Array, **style: str | float) -> None:
        units = np.vstack([normals / norms[:, None]] * 2)[mask]
        distances = ((np.array([lower, upper]) - normals @ center) / norms).ravel()[mask]
        midpoints = center + distances[:, None] * units
        half_segments = 3 * half_range * units @ np.array([[0, 1], [-1, 0]])
        segments = np.stack([midpoints - half_segments, midpoints + half_segments], axis=1)
        ax.add_collection(LineCollection(list(segments))).set(**style)

    sides = certificate.lower, certificate.upper, np.arange(2 * len(norms))
    draw_sides(*sides, color=_GUIDE_COLOR, linewidth=0.7, label="sides of the slabs")
    farkas, lower, upper = certificate.farkas, certificate.empty_lower, certificate.empty_upper
    if farkas is not None and lower is not None and upper is not None:
        is_crossed = (lower > upper) & ~farkas.any()
        mask = np.append((farkas > 0) | is_crossed, (farkas < 0) | is_crossed)
        draw_sides(
            lower, upper, mask, color=_HIGHLIGHT_COLOR, label="in conflict at half the width"
        )
    grid = np.meshgrid(*(np.linspace(c - half_range, c + half_range, 200) for c in center))
    violation = np.full(grid[0].shape, -np.inf)
    for normal, low, high in zip(normals, certificate.lower, certificate.upper, strict=True):
        products = normal[0] * grid[0] + normal[1] * grid[1]
        violation = np.maximum.reduce([violation, low - products, products - high])
    if violation.min() < 0:
        ax.contourf(*grid, violation, [violation.min(), 0], colors=_BASE_COLOR, alpha=0.25)
    ax.plot(*center, "o", color=_BASE_COLOR, label="estimate")
    ax.set(xlim=(grid[0].min(), grid[0].max()), ylim=(grid[1].min(), grid[1].max()))
    ax.set_xlabel(get_column_name(fit.columns, 0), parse_math=False, usetex=False)
    ax.set_ylabel(get_column_name(fit.columns, 1), parse_math=False, usetex=False)
    ax.locator_params(nbins=5)
    ax.legend(loc="upper right")
    return ax


def search(fit: Estimate, *, ax: Axes | None = None) -> Axes:
    """Plot the levels of the 2^i search, and which of them were empty.

    Parameters
    ----------
    fit : Estimate
        A fit with a slab certificate.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    history = _require_certificate(fit.certificate, SlabCertificate).history
    ax = _get_axes(ax)
    for feasible, style, label in ((True, "o", "slabs meet"), (False, "X", "proved empty")):
        if steps := [(step.level, step.width) for step in history if step.feasible == feasible]:
            color = _BASE_COLOR if feasible else _HIGHLIGHT_COLOR
            ax.plot(*zip(*steps, strict=True), style, color=color, label=label)
    if history[-1].width > 0:
        ax.set_yscale("log")
    limits = history[0].level + 1, history[-1].level - 1
    ax.set(xlabel="level i", ylabel="half-width", xlim=limits)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


def weights(fit: Estimate, *, ax: Axes | None = None) -> Axes:
    """Plot the weight of each row or block, relative to the largest.

    Parameters
    ----------
    fit : Estimate
        A single fit that has weights. Of more than 5000, the lowest in each run of rows is drawn.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    if fit.weights is None or fit.weights.ndim != 1:
        raise ValueError(f"this {fit.method} fit has no single row of weights to draw")
    starts = np.arange(0, len(fit.weights), len(fit.weights) // _MAX_POINTS + 1)
    relative = np.minimum.reduceat(fit.weights, starts) / fit.weights.max()
    ax = _get_axes(ax)
    colors = np.where(relative < _LOW_WEIGHT, _HIGHLIGHT_COLOR, _BASE_COLOR)
    ax.scatter(starts, relative, s=10, c=colors)
    per_row = fit.evidence is None or len(fit.weights) == fit.info.n_used
    ax.set(xlabel="row" if per_row else "block", ylabel="relative weight", ylim=(-0.05, 1.05))
    return ax


def intervals(fit: Estimate, level: float = 0.95, *, ax: Axes | None = None) -> Axes:
    """Plot each column's estimate, with calibrated intervals that hold together.

    Parameters
    ----------
    fit : Estimate
        A fit of a mean with at most 100 columns.
    level : float
        The joint coverage.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    box = fit.confidence_set(level, shape="box")
    if (d := len(box.center)) > _MAX_COLUMNS:
        raise ValueError(f"intervals can label at most {_MAX_COLUMNS} columns: fit has {d}")
    ax = _get_axes(ax, height=max(4.8, 0.18 * d))
    ax.errorbar(box.center, np.arange(d), xerr=box.half_widths, fmt="o", ms=4, color=_BASE_COLOR)
    names = [get_column_name(fit.columns, index) for index in range(d)]
    ax.set_yticks(range(d), names, parse_math=False, usetex=False)
    ax.set(ylim=(d - 0.5, -0.5), xlabel=f"mean, with simultaneous {100 * level:g}% intervals")
    return ax


def _get_axes(ax: Axes | None, height: float = 4.8) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def _require_certificate[C](certificate: object, certificate_type: type[C]) -> C:
    if not isinstance(certificate, certificate_type):
        raise ValueError(f"this plot needs a fit with a {certificate_type.__name__}")
    return certificate
