"""Coverage of confidence sets."""

from functools import cache

import numpy as np

import sdpmean as sm
from benchmarks.distributions import DISTRIBUTIONS, make_real_scenarios, make_synthetic_scenario
from benchmarks.harness import Table, compute_error

SHAPES = ("ball", "ellipsoid", "box")


@cache
def make_scenarios():
    synthetic = [
        make_synthetic_scenario(distribution, 1000, d, rotate=False)
        for distribution in DISTRIBUTIONS
        for d in (2, 20)
    ]
    return synthetic + make_real_scenarios(1000)


def measure_coverage(rng, index):
    scenario = make_scenarios()[index]
    X, mean = scenario.draw(rng)
    fit = sm.estimate(X)
    regions = [fit.confidence_set(0.95, shape=shape) for shape in SHAPES]
    regions.append(fit.confidence_set(0.95, trace=scenario.trace, lambda_max=scenario.lambda_max))
    covered = [region.contains(mean) for region in regions]
    return [*covered, regions[0].radius, regions[-1].radius, compute_error(fit, mean)]


def measure_size_changes(rng, index):
    X, _ = make_scenarios()[index].draw(rng)
    outliers = np.vstack([X, np.full((3, X.shape[1]), 1e12)])
    fits = (sm.estimate(rows, contamination=0.01) for rows in (X, outliers, X[X[:, 0].argsort()]))
    sizes = [fit.confidence_set().radius for fit in fits]
    return np.abs(np.array(sizes[1:]) / sizes[0] - 1)


CLEAN_DISTRIBUTIONS = {
    "Gaussian": lambda rng, n: rng.normal(size=(n, 3)),
    "t(3)": lambda rng, n: rng.standard_t(3, (n, 3)),
    "exponential": lambda rng, n: rng.exponential(size=(n, 3)) - 1,
    "lognormal(1)": lambda rng, n: rng.lognormal(size=(n, 3)) - np.exp(0.5),
    "a tenth not zero": lambda rng, n: (
        (rng.random((n, 1)) < 0.1) * rng.exponential(size=(n, 1)) - 0.1
    ),
}


def check_coverage_with_contamination(rng, distribution, n, contamination):
    X = CLEAN_DISTRIBUTIONS[distribution](rng, n)
    fit = sm.estimate(X, contamination=contamination)
    return [fit.confidence_set(shape=shape).contains(np.zeros(X.shape[1])) for shape in SHAPES]


def run_suite(bench):
    table = Table(
        "Sets from `estimate` at a nominal 95%",
        "n = 1000, 200 draws, columns not rotated. Coverage is in percent. Radii are medians, "
        "over the true 95th-percentile error. The proven ball is given the distribution's true "
        "covariance. In one column of the email counts, 9 rows of 3921 carry a third of the mean. "
        "A draw without any shows no sign of them, and its sets then miss.",
        ("distribution", *SHAPES, "proven ball", "radius", "proven radius"),
    )
    for index, scenario in enumerate(make_scenarios()):
        results = bench.run_trials(measure_coverage, index, count=200)
        radii = np.median(results[:, 4:6], axis=0) / np.quantile(results[:, 6], 0.95)
        table.add(scenario.name, *100 * results[:, :4].mean(axis=0), *radii)
    yield table

    shares = bench.select_size((0, 0.01, 0.1, 0.2, 0.4), (0.1,))
    table = Table(
        "Clean rows with a stated contamination",
        "The coverage in percent of the worst of the three shapes, over 150 draws, by the stated "
        "share. The last distribution has one column and the others three.",
        ("distribution", "n", *map(str, shares)),
    )
    for distribution in CLEAN_DISTRIBUTIONS:
        for n in bench.select_size((30, 100, 1000), (30,)):
            results = (
                bench.run_trials(check_coverage_with_contamination, distribution, n, e, count=150)
                for e in shares
            )
            table.add(distribution, n, *(100 * covered.mean(axis=0).min() for covered in results))
    yield table

    changes = np.vstack(
        [bench.run_trials(measure_size_changes, i, count=10) for i in range(len(make_scenarios()))]
    )
    table = Table(
        "Stability of the ellipsoid's size",
        "The largest change in percent, over 10 draws of each distribution above, with "
        "`contamination=0.01`. Without one, a set has to hold the mean of the rows at 1e12 too.",
        ("three more rows at 1e12", "rows sorted by a column"),
    )
    table.add(*100 * changes.max(axis=0))
    yield table
