"""A fit in a few lines of text, or as a small table in a notebook."""

import textwrap
from decimal import ROUND_CEILING, Context
from html import escape
from typing import Any

import numpy as np

from sdpmean._bounds.proven import prove_adaptive_radius
from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_norm
from sdpmean.certificates.spectral import SpectralCertificate
from sdpmean.results.diagnostics import Blend, Info
from sdpmean.results.evidence import Evidence
from sdpmean.results.formatting import (
    TextTable,
    append_column,
    build_column_table,
    format_count,
    format_html_rows,
    format_text_table,
    get_column_name,
)
from sdpmean.results.intervals import get_counts

# A summary fits on a screen of 100 characters: it lists this many columns or rows, and medians.
_MAX_LISTED, _MAX_LISTED_MEDIANS = 10, 4
_LABEL_WIDTH, _TEXT_WIDTH = 13, 86

# An `Estimate`, whose module imports this one.
type Fit = Any


def format_text(fit: Fit, info: Info, evidence: Evidence | None) -> str:
    """Return the summary that `print` shows."""
    table, facts = _summarize(fit, info, evidence)
    lines = [_format_title(fit, info, evidence), format_text_table(table, indent="  ")]
    for label, text in facts:
        first, *rest = (
            part for line in text.splitlines() for part in textwrap.wrap(line, _TEXT_WIDTH)
        )
        lines.append(f"  {label}:".ljust(_LABEL_WIDTH) + first)
        lines += [" " * _LABEL_WIDTH + line for line in rest]
    return "\n".join(lines)


def format_html(fit: Fit, info: Info, evidence: Evidence | None) -> str:
    """Return the summary that a notebook shows, with all of the user's text escaped."""
    table, facts = _summarize(fit, info, evidence)
    rows = "".join(
        f"<tr><th>{label}</th><td style='text-align:left'>{escape(line)}</td></tr>"
        for label, text in facts
        for line in text.splitlines()
    )
    caption = f"<caption>{escape(_format_title(fit, info, evidence))}</caption>"
    return f"<table>{caption}{format_html_rows(table)}</table><table>{rows}</table>"


def _format_title(fit: Fit, info: Info, evidence: Evidence | None) -> str:
    *stack, d = fit.location.shape
    parts = [f"{' x '.join(map(str, stack))} medians"] if stack else []
    parts.append(f"{format_count(info.n_used, 'row')} of {format_count(d, 'column')}")
    parts[-1] += f" in {info.unit}" if info.unit else ""
    if evidence:
        sampling = evidence.sampling
        if sampling.keys is not None:
            parts.append(format_count(sampling.independent, "key"))
        if sampling.weights is not None or sampling.keys is not None:
            parts.append(f"effective sample size {sampling.effective:,.0f}")
        if sampling.serial:
            parts.append("autocorrelated")
        if sampling.fill is not None:
            parts.append("with missing cells")
    if info.omitted:
        parts.append(f"{info.omitted:,} more omitted for missing cells")
    others = [problem for problem, name in info.solvers.items() if name != info.solver]
    solver = f"{info.solver} (native for {', '.join(others)})" if others else info.solver
    return f"{fit.method}: {', '.join(parts)}; solver {solver}"


def _summarize(
    fit: Fit, info: Info, evidence: Evidence | None
) -> tuple[TextTable, list[tuple[str, str]]]:
    """Return the table of the columns, and the labelled facts below it."""
    report = fit.diagnostics
    facts = [("heuristic", report.describe())] if report else []
    if len(fit.dropped):
        facts.append(("dropped", _describe_dropped_rows(fit)))
    facts += [("note", note) for note in fit.notes]
    if evidence is None:
        facts += [("certified", fit.certificate.describe("points"))] if fit.certificate else []
        return _build_median_table(fit), facts

    intervals = fit.intervals()
    entries = {"estimate": fit.location, "low 95%": intervals.low, "high 95%": intervals.high}
    # Ambiguous rows widen the intervals, but the estimate has the digits of the kept rows.
    table = build_column_table(fit.columns, entries, evidence.margins.errors[0], _MAX_LISTED)
    if isinstance(report, Blend) and report.without_carriers is not None:
        cells = [f"{value:.4g}" for value in report.without_carriers[:_MAX_LISTED]]
        append_column(table, f"without {report.carriers:,} {report.unit}", cells)
    if (constant := np.flatnonzero(intervals.standard_error == 0)).size:
        names = [get_column_name(fit.columns, j) for j in constant[:_MAX_LISTED].tolist()]
        text = f"{_join_names(names, len(constant))}: the sample shows no noise in these columns"
        facts.append(("constant", text))
    if fit.proof:
        facts.append(("proved", _describe_proof(fit.proof, evidence)))
    # The radius of `estimate` takes an SDP that costs more than the fit, and no bound rests on it.
    if isinstance(report, Blend):
        claim = f"fit.certificate has its radius of centrality among the {info.blocks} block means"
    else:
        claim = fit.certificate.describe("block means")
    return table, [*facts, ("certified", claim)]


def _build_median_table(fit: Fit) -> TextTable:
    medians = fit.location.reshape(-1, fit.location.shape[-1])[:_MAX_LISTED_MEDIANS]
    entries = {f"median {index}": median for index, median in enumerate(medians)}
    if fit.location.ndim == 1:
        entries = {"median" if fit.certificate else "estimate": fit.location}
    return build_column_table(fit.columns, entries, np.zeros(medians.shape[1]), _MAX_LISTED)


def _join_names(names: list[str], total_count: int) -> str:
    remainder = f" and {total_count - len(names):,} more" if total_count > len(names) else ""
    return ", ".join(names) + remainder


def _describe_dropped_rows(fit: Fit) -> str:
    labels: Array = fit.dropped[:_MAX_LISTED]
    if labels.dtype.kind == "M":
        labels = np.datetime_as_string(labels, unit="auto")
    noun = "row" if len(fit.dropped) == 1 else "rows"
    text = f"{noun} {_join_names([*map(str, labels)], len(fit.dropped))}"
    if isinstance(fit.diagnostics, Blend) and fit.diagnostics.unit != "rows":
        text += f": all rows of the dropped {fit.diagnostics.unit}"
    return text


def _describe_proof(proof: SpectralCertificate, evidence: Evidence) -> str:
    """State the bound for a distribution that spreads as much as the genuine rows do."""
    sampling, margins = evidence.sampling, evidence.margins
    # The proof's weights discount the tails, so alone they understate the sample's deviations.
    reading = 0 if sampling.bad else -1
    deviations = margins.errors[reading] * np.sqrt(get_counts(margins)[reading])

    def choose_bounds(deviation: float, spread: float) -> tuple[float, float]:
        if not deviations.any():
            raise ValueError("the sample shows no noise: give error_bound an assumption")
        deviation, spread = max(deviation, deviations.max()), max(spread, compute_norm(deviations))
        return _round_up(deviation), _round_up(spread)

    try:
        radius, deviation, spread = prove_adaptive_radius(proof, sampling, choose_bounds)
    except ValueError as error:
        return f"no distance, as {error}"
    radius = _round_up(radius)
    members = "rows" if sampling.keys is None else "keys"
    exception = f", at most {sampling.bad:,} of them are corrupted," if sampling.bad else ""
    owner = "their" if sampling.keys is None else "their means'"
    extent = f" in any direction and {spread:g} in all" if len(proof.center) > 1 else ""
    if sampling.keys is not None or sampling.effective < sampling.independent:
        extent += ", whatever their weight"
    return (
        f"with probability {100 * (1 - sampling.delta):.10g}% the true mean is within {radius:g}, "
        f"if the {sampling.independent:,} {members} are independent{exception} and {owner} true "
        f"standard deviation is at most {deviation:g}{extent}, about what the data shows"
    )


def _round_up(value: float) -> float:
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(value))
