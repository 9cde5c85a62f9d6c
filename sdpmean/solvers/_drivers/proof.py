"""Find the weights that prove a small error, before the user's assumption is known.

Each vector of weights solves the spectral program at the prices that the theorem would set for
some guess at the covariance. A poor guess or a poor solve only makes the bound wider.
"""

import math
from collections.abc import Iterator

import numpy as np

from sdpmean._bounds.proven import build_design, build_member_design
from sdpmean._bounds.theorem import Design, Inequality, Sums
from sdpmean._data.block_means import Blocks
from sdpmean._data.row_source import RowSource
from sdpmean._data.sampling import Sampling
from sdpmean._data.scaling import Scaling
from sdpmean._typing import Array
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.linalg import (
    RowSpace,
    compute_clip_factors,
    compute_column_medians,
    compute_row_norms,
    find_kth_largest,
)
from sdpmean._utils.robust import OUTLIER_DISTANCE_RATIO
from sdpmean._utils.validation import compute_confidence_count
from sdpmean.certificates.eigenvalue import compute_top_eigenvalue
from sdpmean.certificates.filtered import (
    Ellipsoid,
    FilteredWeighting,
    compute_energies,
    measure_filters,
)
from sdpmean.certificates.spectral import SpectralCertificate, Weighting
from sdpmean.problems import WeightsProblem
from sdpmean.solvers import SolverDispatcher
from sdpmean.solvers.protocol import make_solver_error, read_witness

# The radius moves by about a sixth of the gap. More rounds narrow it by 0.2%, and at most by 3%.
_WEIGHTS_TOL, _WEIGHTS_MAX_ITER = 0.02, 2
# Multiples of the variance measured without the distant units. The first makes up for those units,
# and the second suits a location that drops much.
_GUESSES = (3.0, 0.75)
# Each filter costs a Gram matrix of all the rows, so there is one guess. A larger one keeps
# clusters that the location drops, and a smaller one drops too much of a heavy tail.
_FILTER_GUESSES = (0.75,)
# Medians need only this many units. A covariance needs the first count, or the second per column.
_MEDIAN_UNITS, _COVARIANCE_UNITS, _COVARIANCE_UNITS_PER_COLUMN = 2048, 4096, 16
# A filter is fitted to this many times the units of a covariance, so as to see small clusters.
_FILTER_SAMPLE_FACTOR = 4
# From this ratio of the columns' scales on, the program is also solved in standard units.
_MAX_SCALE_RATIO = 4
# Standardized offsets are clipped here, so that their norms stay finite.
_MAX_OFFSET = 1e290
# Where the units that are left coincide, any small variance is as good a guess as another.
_MIN_VARIANCE = 1e-12
# A filter ignores the directions that have less than this share of the dual's top eigenvalue.
_MIN_DUAL_SHARE = 0.01
# A filter shrinks by this factor more, so that no row lies on its boundary.
_SHRINK_MARGIN = 1 + 1e-6


def build_proof(
    units: Blocks,
    sampling: Sampling,
    center: Array,
    trusted: Array | None,
    filters: tuple[FilteredWeighting, ...],
    solver: SolverDispatcher,
) -> SpectralCertificate:
    """Return the certificate of any point, given any weights that outlier detection gave rows."""
    points, sizes = units.means, sampling.cap_masses(units.sizes)
    if filters:
        # The bounds rest on the filters, so the subsample's weights only report the first.
        is_kept = compute_energies(points, sizes / sizes.mean(), filters[0].ellipsoid) <= 1
        weights = is_kept.astype(float) if is_kept.any() else np.ones(len(sizes))
        weighting = Weighting.measure(points, sizes, weights, center)
        return SpectralCertificate(center, sizes, (weighting,), filters)
    design = build_design(sampling, sizes, sampling.delta)[0]
    solutions = _solve_in_both_units(
        points, design.masses, design, sampling.delta, _GUESSES, solver
    )
    candidates = [weights for weights, _ in solutions]
    if trusted is not None and sampling.unit_name == "rows" and len(trusted) == len(sizes):
        candidates.append(trusted)
    distinct: list[Array] = []
    for weights in (*candidates, np.ones(len(sizes))):
        if weights.any() and not any(np.array_equal(weights, other) for other in distinct):
            distinct.append(weights)
    weightings = tuple(Weighting.measure(points, sizes, w, center) for w in distinct)
    return SpectralCertificate(center, sizes, weightings)


def build_filters(
    rows: RowSource, sampling: Sampling, center: Array, solver: SolverDispatcher
) -> tuple[FilteredWeighting, ...]:
    """Solve the program on a subsample, and extend its weights to all rows through its dual."""
    design = build_member_design(sampling)
    size = _FILTER_SAMPLE_FACTOR * _count_covariance_units(rows.column_count)
    indices = sample_indices(rows.row_count, size, sampling.blocking.seed)
    sample, masses = rows.take(indices), design.masses[indices]
    ellipsoids = []
    for weights, (origin, gains, directions) in _solve_in_both_units(
        sample, masses, design, sampling.delta, _FILTER_GUESSES, solver
    ):
        # A cluster that the program keeps in part lies on the boundary, which a rough dual misses.
        # So the ellipsoid shrinks until it drops as much of the sample as the program does.
        energies = compute_energies(sample, masses, (origin, gains, directions))
        dropped_count = math.floor((1 - weights).sum())
        limit = find_kth_largest(energies, dropped_count - 1) if dropped_count else 1.0
        factor = _SHRINK_MARGIN / math.sqrt(limit) if 0 < limit < 1 else 1.0
        ellipsoids.append((origin, gains * factor, directions))
    if filters := measure_filters(rows, ellipsoids, center):
        return filters
    # Some weighting has to exist, however wide its bound.
    return measure_filters(rows, [_make_point_ellipsoid(sample[0])], center)


def _solve_in_both_units(
    points: Array,
    masses: Array,
    design: Design,
    delta: float,
    guesses: tuple[float, ...],
    solver: SolverDispatcher,
) -> Iterator[tuple[Array, Ellipsoid]]:
    """Yield solutions for all or a subsample of the design's units, in the data's units first."""
    k, sample = len(points), points[:: len(points) // _MEDIAN_UNITS + 1]
    corrupted_count = math.ceil(design.corrupted * k / len(design.masses))
    suspect_count = min(corrupted_count + compute_confidence_count(delta), (k - 1) // 2)
    origin = compute_column_medians(sample)
    offsets, arguments = points - origin, (masses, design, delta, suspect_count, solver)
    for weights, (shift, gains, directions) in _solve_weights(offsets, guesses, *arguments):
        yield weights, (origin + shift, gains, directions)

    # A proven ellipsoid also suffers from outliers that lie in columns with small units.
    rank = len(sample) - 1 - math.ceil(suspect_count / k * len(sample))
    scales = np.partition(np.abs(sample - origin), rank, axis=0)[rank]
    if not scales.any() or scales.max() <= _MAX_SCALE_RATIO * scales[scales > 0].min():
        return
    scales = np.where(scales > 0, scales, scales.max())
    with np.errstate(over="ignore"):
        np.clip(offsets / scales, -_MAX_OFFSET, _MAX_OFFSET, out=offsets)
    for weights, (shift, gains, directions) in _solve_weights(offsets, guesses[:1], *arguments):
        # The program leaves outliers what weight the top eigenvalue hides, which a thin axis shows.
        with np.errstate(over="ignore"):
            yield (
                np.round(weights),
                (origin + shift * scales, np.minimum(gains / scales, _MAX_OFFSET), directions),
            )


def _solve_weights(
    offsets: Array,
    guesses: tuple[float, ...],
    masses: Array,
    design: Design,
    delta: float,
    suspect_count: int,
    solver: SolverDispatcher,
) -> Iterator[tuple[Array, Ellipsoid]]:
    """Yield the weights for each multiple of the units' covariance, and the ellipsoid they fill.

    A unit y keeps its weight where y'My, for the dual matrix M, is below its price.
    """
    (k, d), distances = offsets.shape, compute_row_norms(offsets)
    scale = min(
        find_kth_largest(distances, suspect_count),
        OUTLIER_DISTANCE_RATIO * find_kth_largest(distances, k // 2) or math.inf,
    )
    if not 0 < scale < math.inf:
        yield (distances == 0).astype(float), _make_point_ellipsoid(np.zeros(d))
        return
    # Units beyond this would be dropped at any price, so their true distance does not matter.
    max_distance = OUTLIER_DISTANCE_RATIO * math.sqrt(k)
    space = RowSpace.from_rows(
        Scaling(np.zeros(d), scale).shrink(offsets.copy(), distances, max_distance)[0]
    )
    suspect_share = suspect_count / k if design.corrupted else 0
    center, top, trace = _estimate_moments(space.coordinates, masses, suspect_share)
    points = space.coordinates - center
    points *= masses[:, None]
    squares = compute_row_norms(points) ** 2

    count = len(design.masses)
    sums = Sums(0, count, design.square_mass, math.sqrt(count * top), math.sqrt(count * trace))
    top, trace = top * count / design.variance, trace * count / design.variance
    plan = Inequality.plan(design, delta, top, trace)
    for guess in guesses if design.corrupted else guesses[:1]:
        max_square, slope = plan.rescale(guess).compute_prices(sums, guess * top, guess * trace)
        weights, factor = _solve_program(points, slope * (max_square - squares), solver)
        gains = np.full(d, 1 / (scale * math.sqrt(max_square)))
        directions = space.lift(factor.T).T / math.sqrt(slope)
        yield weights, (scale * space.lift(center), gains, directions)


def _make_point_ellipsoid(point: Array) -> Ellipsoid:
    return point, np.full(len(point), _MAX_OFFSET), np.empty((len(point), 0))


def _solve_program(points: Array, prices: Array, solver: SolverDispatcher) -> tuple[Array, Array]:
    """Return the weights, and a factor of the dual matrix's leading part."""
    weights, is_priced, d = np.zeros(len(points)), prices > 0, points.shape[1]
    if not is_priced.any():
        return weights, np.empty((d, 0))
    points = points if is_priced.all() else points[is_priced]
    problem = WeightsProblem(points, prices[is_priced], _WEIGHTS_TOL, _WEIGHTS_MAX_ITER)
    solution = solver.solve(problem)
    if (primal := read_witness(solution.primal, problem.prices.shape)) is None:
        raise make_solver_error(solver, solution, "it returned no usable weights")
    weights[is_priced] = np.clip(primal, 0, 1)
    if weights.min() == 1 or (dual := read_witness(solution.dual, (d, d))) is None:
        return weights, np.empty((d, 0))
    values, vectors = np.linalg.eigh(dual)
    is_leading = values > _MIN_DUAL_SHARE * abs(values[-1])
    return weights, vectors[:, is_leading] * np.sqrt(values[is_leading])


def _count_covariance_units(column_count: int) -> int:
    return max(_COVARIANCE_UNITS, _COVARIANCE_UNITS_PER_COLUMN * column_count)


def _estimate_moments(
    points: Array, masses: Array, suspect_share: float
) -> tuple[Array, float, float]:
    """Return a centre, a top eigenvalue and a trace that the suspect units cannot dominate."""
    step = len(points) // _count_covariance_units(points.shape[1]) + 1
    sample, masses = points[::step], masses[::step]
    sample = sample * compute_clip_factors(compute_row_norms(sample), 1.0)[:, None]
    weights = np.ones(len(sample))
    if suspect_count := int(suspect_share * len(sample)):
        # A unit is suspect as far as it lies along the axes of large variance.
        offsets = sample - sample.mean(axis=0)
        scores = compute_row_norms(offsets @ (offsets.T @ offsets))
        weights[np.argsort(scores)[-suspect_count:]] = 0
    weights /= weights.sum()
    center = weights @ sample
    sample = (sample - center) * masses[:, None]
    top = max(compute_top_eigenvalue(sample, weights), _MIN_VARIANCE)
    return center, top, max(float(weights @ compute_row_norms(sample) ** 2), top)
