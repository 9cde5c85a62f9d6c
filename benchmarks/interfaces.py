"""Every function through every interface."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import cvxpy as cp
import dask.array
import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
from matplotlib.figure import Figure

import sdpmean as sm
from benchmarks.distributions import draw_student
from benchmarks.harness import Table, measure_peak_memory
from sdpmean.integrations import plots
from sdpmean.integrations.sklearn import RobustCovariance, RobustMean, RobustRegressor

SHAPES = {"Small": (700, 13), "Long": (100_000, 23), "Wide": (300, 700)}
QUICK_SHAPES = {"Small": (100, 3)}
GROWTH = 10
# A call is repeated, up to this many times, while it has taken less than this many seconds in all.
MAX_REPEATS, REPEAT_SECONDS = 5, 0.05
# Longer calls are not run again to measure their memory, or at ten times the size.
MAX_RERUN_SECONDS = 1.5

CONTAINERS = {
    "NumPy": lambda X: X,
    "pandas": pd.DataFrame,
    "sparse": lambda X: scipy.sparse.csr_array(X * (np.abs(X) > 2)),
    "Dask": lambda X: dask.array.from_array(X, chunks=(len(X) // 4, -1), name=False),
}
# These differ from NumPy only in how they are read, which one call shows.
OTHER_CONTAINERS = {
    "float32": lambda X: X.astype(np.float32),
    "Polars": pl.DataFrame,
    "batches": lambda X: np.array_split(X, 20),
}
MEAN_ESTIMATORS = [
    *(sm.estimate, sm.sdp_mean, sm.spectral_mean, sm.geometric_median_of_means),
    *(sm.tournament_mean, sm.trimmed_mean, sm.directional_mean),
]


def make_data_calls(X):
    """Return each call that reads rows, as a function of their container."""
    n, d = X.shape
    indices, y = np.arange(n), X.sum(axis=1) + np.random.default_rng(0).standard_t(4, n)
    net = sm.slabs.net(d, 2 * d)
    plain = [*MEAN_ESTIMATORS, sm.geometric_median, sm.covariance]
    return {
        **{f"`{method.__name__}`": method for method in plain},
        "`estimate`, contamination 0.1": partial(sm.estimate, contamination=0.1),
        "`estimate`, weights": partial(sm.estimate, weights=1 + indices % 3),
        "`estimate`, keys": partial(sm.estimate, keys=indices // 10),
        "`estimate`, serial": partial(sm.estimate, serial=True),
        "`estimate`, constraints": partial(sm.estimate, constraints=lambda mean: mean >= 0),
        "`tournament_mean`, contamination 0.1": partial(sm.tournament_mean, contamination=0.1),
        "`trimmed_mean`, contamination 0.1": partial(sm.trimmed_mean, contamination=0.1),
        "`estimate_groups`, 10 groups": partial(sm.estimate_groups, by=indices % 10),
        "`audit`": partial(sm.audit, location=X.mean(axis=0)),
        "`BlockMeans.update`": lambda data: sm.BlockMeans(101).update(data).means,
        "`fit_regression`": partial(sm.fit_regression, y=y),
        "`fit_regression`, contamination 0.1": partial(sm.fit_regression, y=y, contamination=0.1),
        "`slabs.trimmed_bounds`, 2 d directions": lambda data: sm.slabs.trimmed_bounds(data, net)(
            1
        ),
        "`slabs.directional_bounds`, the same": partial(
            sm.slabs.directional_bounds, directions=net
        ),
        "`slabs.directional_variance`, the same": partial(
            sm.slabs.directional_variance, directions=net
        ),
        **{f"`univariate.{name}`": getattr(sm.univariate, name) for name in sm.univariate.__all__},
    }


def make_array_calls(X, path):
    """Return the other calls, which take arrays or results."""
    n, d = X.shape
    fit, slab_fit = sm.estimate(X).computed(), sm.tournament_mean(X)
    fit.save(path)
    y = X.sum(axis=1) + np.random.default_rng(0).standard_t(4, n)
    regression = partial(sm.fit_regression, X, y)
    means, updates, net = fit.block_means(X), X.T[:25].copy(), sm.slabs.net(d, 2 * d)
    slabs, incomplete = slab_fit.certificate, np.where(np.abs(X) < 0.05, np.nan, X)
    slopes, loss_rows = cp.Variable(min(d, 10)), np.column_stack([X[:, :10], y])[:5000]
    return {
        "`estimate`, missing cells": partial(sm.estimate, incomplete, nan_policy="cells"),
        "`estimate`, `str`": lambda: str(sm.estimate(X)),
        "`estimate`, `.intervals`": lambda: sm.estimate(X).intervals(),
        "`estimate`, `.confidence_set`": lambda: sm.estimate(X).confidence_set(),
        "`estimate`, `.error_bound`": lambda: sm.estimate(X).error_bound(trace=1000),
        "`estimate`, `.computed`": lambda: sm.estimate(X).computed(),
        "`fit_regression`, `.intervals`": lambda: regression().intervals(),
        "`estimate_groups`, `.to_pandas`": lambda: sm.estimate_groups(
            X, np.arange(n) % 10
        ).to_pandas(intervals=True),
        "`.compare`": partial(fit.compare, fit),
        "`.difference_set`": partial(fit.difference_set, fit),
        "`.derive_metrics`": lambda: fit.derive_metrics(lambda m: m[0] / m[1]).intervals(),
        "`.verify`": partial(fit.verify, X),
        "`.save`": partial(fit.save, path),
        "`load`": partial(sm.load, path),
        "`.polytope().interval`": lambda: slab_fit.polytope().interval(np.ones(d)),
        "`Regression.verify`": partial(regression().verify, X, y),
        "`certify`, the fit's blocks": partial(sm.certify, means, fit.location),
        "`slabs.search`, 2 d directions": lambda: sm.slabs.search(
            net, sm.slabs.tournament_bounds(means, net)
        ),
        "`intersect_slabs`": partial(
            sm.intersect_slabs, slabs.directions, slabs.lower, slabs.upper
        ),
        "`aggregate`, up to 25 columns as workers": partial(sm.aggregate, updates, faulty=1),
        "`Aggregator`, the same": partial(sm.Aggregator(faulty=1).aggregate_round, updates),
        "`minimize_loss`, squares on up to 5000 x 10": partial(
            sm.minimize_loss, lambda rows: (rows[:, :-1] @ slopes - rows[:, -1]) ** 2, loss_rows
        ),
        "`plots.weights`": lambda: plots.weights(fit, ax=Figure().subplots()),
        "`plots.worst_direction`": lambda: plots.worst_direction(fit, X, ax=Figure().subplots()),
        "`RobustMean.fit`": partial(RobustMean().fit, X),
        "`RobustCovariance.fit`": partial(RobustCovariance().fit, X),
        "`RobustRegressor.fit`": partial(RobustRegressor().fit, X, y),
    }


def measure_seconds(bench, call):
    """Return the least time of a few runs, or of one if that is long."""
    times = []
    while len(times) < bench.select_size(MAX_REPEATS, 1) and sum(times) < REPEAT_SECONDS:
        times.extend(bench.time_calls(call, repeats=1))
    return float(min(times))


def build_shape_table(bench, title, X, refusals):
    """Time each data call on each container, and add to `refusals` the errors that it raises."""
    table = Table(
        "{}: {:,} x {}".format(title, *X.shape),
        "Milliseconds on rows from t(4), and the peak of allocations for the NumPy array. The "
        "sparse matrix keeps the entries beyond 2, and the Dask array has 4 chunks.",
        ("call", *CONTAINERS, "MB"),
    )
    containers = {name: convert(X) for name, convert in CONTAINERS.items()}
    array_seconds = {}
    for name, call in make_data_calls(X).items():
        cells = []
        for container, data in containers.items():
            try:
                cells.append(1e3 * measure_seconds(bench, partial(call, data)))
            except TypeError as error:
                cells.append("refused")
                refusals[name, container] = str(error)
        array_seconds[name] = cells[0] / 1e3
        is_quick = array_seconds[name] < MAX_RERUN_SECONDS
        table.add(name, *cells, measure_peak_memory(partial(call, X)) / 1e6 if is_quick else "")
    return table, array_seconds


def run_suite(bench):
    rng, shapes = bench.create_rng(), bench.select_size(SHAPES, QUICK_SHAPES)
    samples = {
        title: draw_student(rng, n, d, 4) + rng.normal(size=d) for title, (n, d) in shapes.items()
    }
    refusals, array_seconds = {}, {}
    for title, X in samples.items():
        table, array_seconds[title] = build_shape_table(bench, title, X, refusals)
        yield table

    table = Table("Refusals", "The error of each refused cell.", ("call", "container", "message"))
    for (name, container), message in refusals.items():
        table.add(name, container, message)
    yield table

    title = bench.select_size("Long", "Small")
    n, d = shapes[title]
    X = draw_student(rng, GROWTH * n, d, 4) + rng.normal(size=d)
    table = Table(
        f"Ten times the rows: {len(X):,} x {d}",
        f"NumPy arrays, for the calls that take under {MAX_RERUN_SECONDS} s on {n:,} rows.",
        ("call", "milliseconds", f"over the time on {n:,} rows"),
    )
    for name, call in make_data_calls(X).items():
        if (baseline := array_seconds[title][name]) < MAX_RERUN_SECONDS:
            seconds = measure_seconds(bench, partial(call, X))
            table.add(name, 1e3 * seconds, seconds / baseline)
    yield table

    table = Table(
        "Other calls",
        "Milliseconds on the NumPy arrays. [Formulations](formulations.md) have their own page.",
        ("call", *samples),
    )
    with tempfile.TemporaryDirectory() as directory:
        columns = [make_array_calls(X, Path(directory) / title) for title, X in samples.items()]
        for name in columns[0]:
            table.add(name, *(1e3 * measure_seconds(bench, calls[name]) for calls in columns))
    for container, convert in OTHER_CONTAINERS.items():
        calls = [partial(sm.estimate, convert(X)) for X in samples.values()]
        table.add(f"`estimate`, {container}", *(1e3 * measure_seconds(bench, c) for c in calls))
    yield table

    solvers = ("native", "SCS", "CLARABEL")
    table = Table("By back end", "Milliseconds on the small array.", ("function", *solvers))
    methods = {f"`{method.__name__}`": method for method in [*MEAN_ESTIMATORS, sm.geometric_median]}
    methods['`sdp_mean(method="joint")`'] = partial(sm.sdp_mean, method="joint")
    for name, method in methods.items():
        calls = [partial(method, samples["Small"], solver=solver) for solver in solvers]
        table.add(name, *(1e3 * measure_seconds(bench, call) for call in calls))
    yield table

    imports = (
        partial(subprocess.check_call, [sys.executable, "-c", f"import {name}"])
        for name in ("sdpmean", "scipy.linalg")
    )
    ours, theirs = bench.time_calls(*imports)
    table = Table(
        "Import", "Whole new processes.", ("`import sdpmean`, ms", "over `import scipy.linalg`")
    )
    table.add(1e3 * ours, ours / theirs)
    yield table
