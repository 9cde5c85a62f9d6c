"""The slabs of the three estimators: sections 3.1, 3.2 and 4 of Lugosi's survey."""

import math
from dataclasses import replace

import numpy as np

from sdpmean._data.conversion import read_vector
from sdpmean._data.row_source import CHUNK_CELLS, RowSource
from sdpmean._data.sampling import FitOptions
from sdpmean._data.sources import open_source
from sdpmean._typing import Array, DataLike, NanPolicy, Seed, TableLike
from sdpmean._utils.hashing import make_permutation
from sdpmean._utils.linalg import compute_column_medians, compute_row_norms, make_slices
from sdpmean._utils.validation import compute_confidence_count
from sdpmean.certificates.slabs import compute_rounding_error
from sdpmean.slabs.bounds import MIN_LEVEL, Bounds, Levels, choose_levels, make_center_fitter
from sdpmean.slabs.nets import read_net
from sdpmean.slabs.projections import compute_tails, make_tiles

# The origin only limits cancellation, so the medians of a small subsample suffice.
_ORIGIN_CELLS, _MIN_ORIGIN_ROWS = 2**17, 99
# With contamination, slabs narrower than the bias that it can cause need not contain the mean.
_MIN_CONTAMINATED_LEVEL = -2
# Where the two quantiles tie away from the origin, this share of their size is the scale.
_MIN_RELATIVE_SCALE = 1e-6
# Saved fits are verified by recomputing their slabs, so these three must not change.
_VARIANCE_ROWS = 4096  # psi_n is needed only up to a constant factor.
_TRIMMED_PAIRS_FACTOR = 2.5  # Up to twice the contamination of the pairs is corrupted.
_BIAS_FACTOR = 3  # The allowance for bias, in standard deviations per unit of contamination.


def tournament_bounds(points: TableLike, directions: TableLike) -> Bounds:
    """Return the slabs within rho of the points' median along each direction.

    Parameters
    ----------
    points : array-like of shape (k, d)
        Block means.
    directions : array-like of shape (m, d)
        The net. A slab's width is multiplied by the length of its direction.

    Returns
    -------
    Bounds
        A function from rho to ``(lower, upper)``.
    """
    options = FitOptions.validate(0.5, 0, "raise", 0)
    return _attach_levels(
        _measure_medians(*_read_inputs("tournament", points, directions, options))
    )


def trimmed_bounds(
    X: DataLike,
    directions: TableLike,
    *,
    delta: float = 0.01,
    contamination: float = 0.0,
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> Bounds:
    """Return Gamma(Q): the points within 2 epsilon Q of U_Q along each direction.

    The rows are split into two halves. U_Q is the mean of all the projections, with each half
    clipped at the other's (t + 1)-th lowest value less Q and (t + 1)-th highest plus Q. Here t is
    ln(1/delta) rounded up, plus a half's corrupted rows, and epsilon = 4 (t + 1) / n.

    Parameters
    ----------
    X : data
        Rows of samples, in any form that `estimate` takes and that can be read again.
    directions : array-like of shape (m, d)
        The net. Q and a slab's width are multiplied by the length of its direction.
    delta : float
        The failure probability.
    contamination : float
        An upper bound on the share of rows that may be arbitrary.
    nan_policy : {"raise", "omit"}
        Whether a row with NaN or infinity is an error or is dropped.
    rng : int or numpy.random.Generator
        The seed of the split into halves.

    Returns
    -------
    Bounds
        A function from Q to ``(lower, upper)``. Its slabs are not nested. With a contamination of
        over 250 rows in a half, or with few rows, it reads X again for each Q that is not a
        halving of an earlier one.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    return _measure_clipped_means(*_read_inputs("trimmed", X, directions, options))


def directional_bounds(
    X: DataLike,
    directions: TableLike,
    *,
    variances: TableLike | None = None,
    delta: float = 0.01,
    contamination: float = 0.0,
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> Bounds:
    """Return E_rho: the points near a trimmed mean along each direction, by its own spread.

    The half-width is ``rho + sqrt(psi_n) * (sqrt(2 ln(1/delta) / n) + 3 * contamination)``. The
    mean leaves out, on each side, ln(1/delta) rounded up, one more, and the corrupted rows.

    Parameters
    ----------
    X : data
        Rows of samples, in any form that `estimate` takes and that can be read again. For the
        survey's smoothing, pass means of small blocks.
    directions : array-like of shape (m, d)
        The net. rho is multiplied by the length of each direction.
    variances : array-like of shape (m,), optional
        psi_n, such as `directional_variance` of an independent sample. By default, that of X.
    delta : float
        The failure probability.
    contamination : float
        An upper bound on the share of rows that may be arbitrary.
    nan_policy : {"raise", "omit"}
        Whether a row with NaN or infinity is an error or is dropped.
    rng : int or numpy.random.Generator
        The seed of the subsamples.

    Returns
    -------
    Bounds
        A function from rho to ``(lower, upper)``.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    rows, origin, trim, _, net, sizes = _read_inputs("directional", X, directions, options)
    deviations = None
    if variances is not None:
        values = read_vector(variances, "variances", len(net))
        if values.min() < 0:
            raise ValueError(f"variances must be non-negative: got {values.min()}")
        deviations = np.sqrt(values) / sizes
    bounds = _measure_trimmed_means(rows, origin, trim, options, net, sizes, deviations)
    return _attach_levels(bounds)


def directional_variance(
    X: DataLike,
    directions: TableLike,
    *,
    delta: float = 0.01,
    contamination: float = 0.0,
    nan_policy: NanPolicy = "raise",
    rng: Seed = 0,
) -> Array:
    """Return psi_n, a trimmed estimate of the variance along each direction.

    Up to 4096 random rows are paired. psi_n is the mean of half the squared differences, with the
    largest ln(1/delta), and a share of 2.5 times the contamination, counted as 0. So it is biased
    low on heavy tails, by a bounded factor.

    Parameters
    ----------
    X : data
        Rows of samples, in any form that `estimate` takes and that can be read again.
    directions : array-like of shape (m, d)
        The directions, of any length.
    delta : float
        The failure probability.
    contamination : float
        An upper bound on the share of rows that may be arbitrary.
    nan_policy : {"raise", "omit"}
        Whether a row with NaN or infinity is an error or is dropped.
    rng : int or numpy.random.Generator
        The seed of the subsample and its pairing.

    Returns
    -------
    ndarray of shape (m,)
        The estimated variance of ``X @ direction``.
    """
    options = FitOptions.validate(delta, contamination, nan_policy, rng)
    rows, *_, net, _ = _read_inputs("directional", X, directions, options)
    return _compute_deviations(rows, options, net) ** 2


def choose_trim(kind: str, row_count: int, options: FitOptions) -> int:
    """Return how many rows are clipped or dropped on each side of a direction."""
    if kind == "tournament":
        return 0
    group_count = 2 if kind == "trimmed" else 1

    def compute_trim(n: int) -> int:
        count = options.count_corrupted(n)
        # Either half may get more than its share of those rows: allow 4 standard deviations.
        extra = min(count, math.ceil(count / 2 + 2 * count**0.5)) if group_count > 1 else count + 1
        return compute_confidence_count(options.delta) + extra

    required_count = row_count
    while required_count // group_count <= 2 * compute_trim(required_count):
        required_count += 1 + required_count // 1000
    if required_count > row_count:
        raise ValueError(
            f"{kind}_mean needs at least {required_count} rows at delta={options.delta} and "
            f"contamination={options.contamination}, but X has {row_count}"
        )
    return compute_trim(row_count)


def _read_inputs(
    kind: str, X: DataLike, directions: TableLike, options: FitOptions
) -> tuple[RowSource, Array, int, FitOptions, Array, Array]:
    """Validate a user's data and net, and return the arguments of a function in SLAB_FAMILIES."""
    rows = open_source(X, omit=options.omit, multipass_reason=f"{kind}_bounds")
    rows.require_finite()
    subsample = rows.sample_rows(
        _ORIGIN_CELLS // rows.column_count + _MIN_ORIGIN_ROWS, options.seed
    )
    trim = choose_trim(kind, rows.row_count, options)
    net = read_net(directions, rows.column_count, rows.columns)
    return rows, compute_column_medians(subsample), trim, options, net, compute_row_norms(net)


def _attach_levels(bounds: Bounds) -> Bounds:
    """Return slabs with fixed sides, with default levels for `search`."""
    center = make_center_fitter(bounds, np.eye(len(bounds.origin)))(0.0)
    return replace(bounds, levels=choose_levels(bounds, center))


def _measure_medians(
    rows: RowSource, origin: Array, trim: int, options: FitOptions, directions: Array, sizes: Array
) -> Bounds:
    """Return the slabs within rho of the median of the block means."""
    k, units = rows.row_count, directions / sizes[:, None]
    offsets, (low, high) = rows.take(np.arange(k)) - origin, np.empty((2, len(units)))
    for tile in make_tiles(units, k):
        values = units[tile] @ offsets.T
        values.partition(k // 2, axis=1)
        # A point loses to one that beats it on half the blocks, so each side takes the farther
        # of the two medians.
        low[tile], high[tile] = values[:, k // 2], values[:, : (k + 1) // 2].max(axis=1)
    return Bounds(directions, sizes, origin, lambda _: (low, high), 1.0)


def _measure_clipped_means(
    rows: RowSource, origin: Array, trim: int, options: FitOptions, directions: Array, sizes: Array
) -> Bounds:
    """Return the slabs within 2 epsilon Q of U_Q."""
    n, units = rows.row_count, directions / sizes[:, None]
    tails = compute_tails(rows, origin, units, trim, group_count=2, seed=options.seed)
    epsilon = 4 * (trim + 1) / n

    def compute_sides(margin: float) -> tuple[Array, Array]:
        means = tails.compute_clipped_sums(margin) / n
        return means, means

    # Taking the scale from the data makes the search equivariant. At the top level nothing
    # is clipped, so every slab is centred on the sample mean.
    levels = Levels(0.0, 0, 0)
    min_scale = _MIN_RELATIVE_SCALE * np.abs(tails.high).max()
    if scale := float(max((tails.high - tails.low).max(), min_scale)):
        top = max(math.ceil(math.log2(2 * tails.max_abs) - math.log2(scale)), 0)
        levels = Levels(scale, top, _MIN_CONTAMINATED_LEVEL if options.contamination else MIN_LEVEL)
    levels = levels.limit_to_resolution(2 * epsilon, compute_rounding_error(units, origin).max())
    return Bounds(directions, sizes, origin, compute_sides, 2 * epsilon, levels)


def _measure_trimmed_means(
    rows: RowSource,
    origin: Array,
    trim: int,
    options: FitOptions,
    directions: Array,
    sizes: Array,
    deviations: Array | None = None,
) -> Bounds:
    """Return the slabs about trimmed means. `deviations` may give the square roots of psi_n."""
    n, units = rows.row_count, directions / sizes[:, None]
    tails = compute_tails(rows, origin, units, trim, group_count=1, seed=options.seed)
    tail_sums = tails.count * (tails.low[0] + tails.high[0])
    trimmed_means = (tails.compute_clipped_sums(0.0) - tail_sums) / (n - 2 * tails.count)
    if deviations is None:
        deviations = _compute_deviations(rows, options, units)
    factor = math.sqrt(-2 * math.log(options.delta) / n) + _BIAS_FACTOR * options.contamination
    sides = trimmed_means - factor * deviations, trimmed_means + factor * deviations
    return Bounds(directions, sizes, origin, lambda _: sides, 1.0)


def _compute_deviations(rows: RowSource, options: FitOptions, directions: Array) -> Array:
    """Return the root of psi_n: the mean square of pair differences, less the largest ones."""
    sample = rows.sample_rows(_VARIANCE_ROWS, options.seed + 2)
    pair_count = len(sample) // 2
    order = make_permutation(np.arange(len(sample)), options.seed + 3)
    differences = sample[order[:pair_count]] - sample[order[pair_count : 2 * pair_count]]
    differences /= math.sqrt(2)
    trim = compute_confidence_count(options.delta)
    trim += math.ceil(_TRIMMED_PAIRS_FACTOR * options.contamination * pair_count)
    kept_count = max(pair_count - trim, pair_count // 4 + 1)
    deviations = np.empty(len(directions))
    for tile in make_slices(len(directions), CHUNK_CELLS // pair_count + 1):
        magnitudes = np.partition(np.abs(directions[tile] @ differences.T), kept_count - 1, axis=1)
        deviations[tile] = compute_row_norms(magnitudes[:, :kept_count]) / math.sqrt(pair_count)
    return deviations


# For each `SlabRule.kind`, the function that measures its slabs.
SLAB_FAMILIES = {
    "tournament": _measure_medians,
    "trimmed": _measure_clipped_means,
    "directional": _measure_trimmed_means,
}
