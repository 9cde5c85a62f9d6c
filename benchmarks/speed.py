"""Speed against plain passes, by call, and on two threads."""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import sdpmean as sm
from benchmarks.distributions import draw_student
from benchmarks.harness import Table, measure_peak_memory

DISTRIBUTIONS = {
    "Gaussian": lambda rng, n, d: rng.normal(size=(n, d)),
    "t(2.1)": lambda rng, n, d: draw_student(rng, n, d, 2.1),
    "independent t(3) columns": lambda rng, n, d: rng.standard_t(3, (n, d)),
}


def compare_with_plain_pass(bench, rng):
    table = Table(
        "`estimate` against one plain pass",
        "One thread. The certificate and the proof are made when they are first read, from "
        "summaries, and are not in these times.",
        ("rows", "distribution", "baseline", "ms", "times the baseline"),
    )
    baselines = {100: ("`X.mean(0)`", lambda X: X.mean(axis=0)), 1: ("`np.median`", np.median)}
    for d, (name, baseline) in baselines.items():
        for distribution, draw in DISTRIBUTIONS.items():
            X = draw(rng, bench.select_size(10**6, 100), d) + rng.normal(size=d)
            ours, plain = bench.time_calls(partial(sm.estimate, X), partial(baseline, X), repeats=9)
            table.add(f"{len(X):,} x {d}", distribution, name, 1e3 * ours, ours / plain)
    return table


def time_with_contamination(bench, rng):
    table = Table(
        "`estimate` with a contamination",
        "One thread, and rows from t(2.1). The proof is made when `error_bound` first reads it.",
        (
            "rows",
            "ms at 0",
            "ms at 0.2",
            "and with its `error_bound`",
            "times `X.mean(0)` at 0",
            "at 0.2",
        ),
    )

    def fit_and_bound(X):
        return sm.estimate(X, contamination=0.2).error_bound(trace=21 * X.shape[1])

    for n, d in bench.select_size([(700, 13), (2000, 100), (10**6, 100), (500, 10**4)], [(50, 99)]):
        X = draw_student(rng, n, d, 2.1) + rng.normal(size=d)
        calls = [partial(sm.estimate, X, contamination=share) for share in (0, 0.2)]
        calls += [partial(fit_and_bound, X), partial(X.mean, axis=0)]
        *ours, plain = bench.time_calls(*calls, repeats=3)
        table.add(f"{n:,} x {d:,}", *(1e3 * np.array(ours)), *(ours[:2] / plain))
    return table


def time_each_call(bench, rng):
    table = Table(
        "Time and memory by call",
        "One thread, and rows from t(4). Memory is the peak of NumPy's allocations.",
        ("call", "rows", "ms", "MB"),
    )

    def add_row(name, X, function, repeats):
        call = partial(function, X)
        memory = measure_peak_memory(call)
        (seconds,) = bench.time_calls(call, repeats=repeats)
        table.add(name, "{:,} x {:,}".format(*X.shape), 1e3 * seconds, memory / 1e6)

    def draw_rows(n, d):
        return (
            draw_student(rng, bench.select_size(n, 100), bench.select_size(d, 3), 4) + rng.normal()
        )

    small, large = draw_rows(700, 13), draw_rows(300_000, 43)
    add_row("`estimate`", small, sm.estimate, 201)
    add_row("and its summary", small, lambda X: str(sm.estimate(X)), 201)
    add_row("and its certificate", small, lambda X: sm.estimate(X).certificate, 201)
    add_row("`estimate`", large, sm.estimate, 3)
    box = partial(sm.Estimate.confidence_set, shape="box", lambda_max=2)
    add_row("and a proven box", large, lambda X: box(sm.estimate(X)), 3)
    for method in (sm.trimmed_mean, sm.directional_mean):
        add_row(f"`{method.__name__}`", large, method, 3)
        add_row("its `verify`", large, method(large).verify, 3)
    for k, d in bench.select_size([(45, 13), (45, 45), (101, 13), (101, 101)], [(9, 3)]):
        joint = partial(sm.sdp_mean, blocks=k, method="joint")
        add_row(f"the pair SDP, {k} blocks", draw_rows(20 * k, d), joint, 1)
    for method in (sm.sdp_mean, sm.spectral_mean):
        name = f"`{method.__name__}`, 25 blocks"
        add_row(name, draw_rows(25, 10**6), partial(method, blocks=25), 3)
    return table


def compare_thread_counts(bench, rng):
    table = Table(
        "Two threads against one",
        "Rows from t(4), with the limit set by threadpoolctl.",
        ("call", "input", "one, ms", "two, ms", "times faster", "same bits"),
    )

    def run_with_threads(count, method, X):
        with threadpool_limits(count):
            return np.asarray(method(X))

    shapes = {
        (10**6, 100): (sm.sdp_mean, sm.estimate),
        (10**7, 1): (sm.estimate,),
        (300_000, 43): (sm.trimmed_mean, sm.directional_mean, sm.covariance),
        (100_000, 50, 6): (sm.geometric_median,),
    }
    for (n, *rest), methods in shapes.items():
        shape = bench.select_size(n, 100), *rest
        X = draw_student(rng, int(np.prod(shape[:-1])), shape[-1], 4).reshape(shape)
        for method in methods:
            calls = [partial(run_with_threads, count, method, X) for count in (1, 2)]
            same = "yes" if np.array_equal(*(call() for call in calls)) else "no"
            one, two = bench.time_calls(*calls, repeats=7)
            size = " x ".join(f"{side:,}" for side in shape)
            table.add(f"`{method.__name__}`", size, 1e3 * one, 1e3 * two, one / two, same)
    return table


def run_suite(bench):
    measures = (
        compare_with_plain_pass,
        time_with_contamination,
        time_each_call,
        compare_thread_counts,
    )
    for measure in measures:
        yield measure(bench, bench.create_rng())
