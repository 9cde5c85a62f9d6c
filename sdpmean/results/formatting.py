"""Small tables of numbers, one row for each column of the data, as text or as HTML."""

import math
import sys
from html import escape
from itertools import zip_longest

from sdpmean._typing import Array, Columns

type TextTable = list[list[str]]  # A header, then rows that start with their label.

# Fixed-point notation is used where the last digit has one of these exponents, and every digit
# before the point is exact in float64.
_FIXED_EXPONENTS, _MAX_FIXED_VALUE = range(-7, 7), 1e15


def get_column_name(columns: Columns, index: int) -> str:
    """Return a column's own name, or else its position."""
    return str(columns[index]) if columns else f"column {index}"


def format_count(count: int, noun: str) -> str:
    """Write a count with its noun, in the plural unless the count is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_value(value: float, error: float) -> str:
    """Write a value to the second digit of its standard error, or to six digits without one."""
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.6g}"
    exponent = math.floor(math.log10(error)) - 1
    if exponent in _FIXED_EXPONENTS and abs(value) < _MAX_FIXED_VALUE:
        return f"{round(value, -exponent) + 0.0:,.{max(-exponent, 0)}f}"
    decimal_count = math.floor(math.log10(abs(value) or error)) - exponent
    return f"{value:.{min(max(decimal_count, 0), sys.float_info.dig + 1)}e}"


def build_column_table(
    columns: Columns, entries: dict[str, Array], errors: Array, max_rows: int
) -> TextTable:
    """Return the entries of the first columns, each with as many digits as its error warrants."""
    table = [["", *entries]]
    for j, error in enumerate(errors[:max_rows].tolist()):
        cells = (format_value(float(values[j]), error) for values in entries.values())
        table.append([get_column_name(columns, j), *cells])
    if len(errors) > max_rows:
        table.append([f"and {len(errors) - max_rows:,} more"])
    return table


def append_column(table: TextTable, header: str, cells: list[str]) -> None:
    """Add a column to a table, in place."""
    for row, cell in zip(table, [header, *cells], strict=False):
        row.append(cell)


def format_text_table(table: TextTable, indent: str = "") -> str:
    """Align the labels left and the numbers right."""
    table = [[" ".join(cell.split()) for cell in row] for row in table]
    first, *widths = (max(map(len, cells)) for cells in zip_longest(*table, fillvalue=""))
    lines = (
        [label.ljust(first), *(cell.rjust(w) for cell, w in zip(cells, widths, strict=False))]
        for label, *cells in table
    )
    return "\n".join(indent + "  ".join(line).rstrip() for line in lines)


def format_html_rows(table: TextTable) -> str:
    """Return the rows of an HTML table, with all text escaped."""
    header, *rows = ([escape(cell) for cell in row] for row in table)
    lines = ["".join(f"<th>{cell}</th>" for cell in header)]
    lines += [f"<th>{row[0]}</th>" + "".join(f"<td>{c}</td>" for c in row[1:]) for row in rows]
    return "".join(f"<tr>{line}</tr>" for line in lines)
