"""Find rejection rules on a pilot sample, and apply them to all rows within one budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from sdpmean._data.conversion import is_sparse
from sdpmean._data.row_source import Chunk, RowSource
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.outliers import projections, tails
from sdpmean._estimators.outliers.spectral_filter import run_spectral_filter
from sdpmean._estimators.outliers.status import (
    AMBIGUOUS_DROPPED,
    AMBIGUOUS_KEPT,
    INLIER,
    OUTLIER,
    RejectionRule,
    count_affordable_rows,
    select_columns,
)
from sdpmean._typing import Array
from sdpmean._utils.hashing import sample_indices
from sdpmean._utils.linalg import EPS, make_slices
from sdpmean._utils.robust import Standardizer
from sdpmean._utils.validation import compute_confidence_count

# With more columns than this, the false-alarm rates fall in proportion.
_UNCORRECTED_COLUMNS = 30
# The least width of a dip, in scales. Real columns have wide ones, their projections have
# narrower ones, and normal scores hardly any.
_COLUMN_DIP_WIDTH, _PROJECTION_DIP_WIDTH, _SCORE_DIP_WIDTH = 2.25, 1.5, 0.5
# The pilot has this many rows, rows per column or cells, whichever is most.
_PILOT_ROWS, _PILOT_ROWS_PER_COLUMN, _PILOT_CELLS = 8192, 50, 2**17
_MAX_PILOT_CELLS = 2**27
# So many scores are tested at a time, which keeps their temporaries in cache.
_TESTED_CELLS = 2**16
# A group can distort those with under this share of its influence, so they are tested again.
_MIN_INFLUENCE_SHARE = 0.5
# Groups of up to this multiple of the budget are reported, as ambiguous. Two samples of one
# distribution then never differ in that one excludes a group and the other has not noticed it.
_SEARCH_RATIO = 2
# Only the most influential groups are compared in pairs, which takes quadratic time.
_MAX_COMPARED_GROUPS = 128

# A group's influence, its size times its gap's relative width, and the rule that rejects it.
type Group = tuple[float, RejectionRule]


@dataclass
class _Search:
    """The state of the search on the pilot.

    Attributes
    ----------
    costs : ndarray
        What dropping each row takes from the budget.
    budget : float
        The most that may be dropped.
    is_rejected : ndarray
        Which rows the rules drop so far.
    rules : list of RejectionRule
        Those rules, the most influential group first.
    """

    costs: Array
    budget: float
    is_rejected: Array
    rules: list[RejectionRule] = field(default_factory=list)

    @property
    def remaining_budget(self) -> float:
        return self.budget - float(self.costs[self.is_rejected].sum())

    def accept(self, groups: list[Group], points: Array, min_influence_share: float) -> bool:
        """Reject disjoint groups within the budget, by influence; return whether any was."""
        earlier, top_influence = self.is_rejected.copy(), 0.0
        for influence, rule in sorted(groups, key=lambda group: -group[0]):
            if influence < min_influence_share * top_influence:
                break
            members = rule.rejects(points) & ~earlier
            is_new = members.any() and not (members & self.is_rejected).any()
            if is_new and self.costs[members].sum() <= self.remaining_budget:
                self.is_rejected |= members
                self.rules.append(rule)
                top_influence = max(top_influence, influence)
        return top_influence > 0

    def drop_groups(self, points: Array, columns: Array, uses_ranks: bool) -> list[RejectionRule]:
        """Drop groups until none is left, and return rules for those that stay as ambiguous."""
        limit = min(_SEARCH_RATIO * self.budget, (float(self.costs.sum()) - 1) / 2)
        max_count = count_affordable_rows(self.costs, limit)
        while True:
            kept = points[~self.is_rejected] if self.is_rejected.any() else points
            max_size = min(max_count, (len(points) - 1) // 2) - (len(points) - len(kept))
            groups = [*_find_groups(kept, columns, max_size, uses_ranks)] if max_size > 0 else []
            groups = _demote_dependent_groups(groups, kept, columns)
            # A tail is judged as a whole only once no group stands apart from it.
            if not any(
                self.accept(
                    [g for g in groups if g[1].status == status], points, _MIN_INFLUENCE_SHARE
                )
                for status in (OUTLIER, AMBIGUOUS_DROPPED)
            ):
                break
        ambiguous = _Search(self.costs, limit, self.is_rejected.copy())
        ambiguous.accept(groups, points, 0.0)
        return [replace(rule, status=AMBIGUOUS_KEPT) for rule in ambiguous.rules]


def detect_outliers(
    source: RowSource, corrupted_count: float, options: FitOptions, costs: Array | None = None
) -> Array:
    """Return each row's status, given that up to `corrupted_count` rows may be arbitrary.

    `costs` says how much each row counts toward that number; by default, 1.
    """
    n, d = source.row_count, source.column_count
    if not corrupted_count:
        return np.zeros(n, np.int8)
    size = min(n, max(_PILOT_ROWS, _PILOT_ROWS_PER_COLUMN * d, _PILOT_CELLS // d))
    if size * d > _MAX_PILOT_CELLS and (not source.is_in_memory or is_sparse(source.table.values)):
        raise ValueError(
            f"contamination needs {size} dense rows of {d} columns in memory, above the limit of "
            f"{_MAX_PILOT_CELLS:,} cells: reduce the columns, or load X as one dense array"
        )
    costs, rows = np.ones(n) if costs is None else costs, sample_indices(n, size, options.seed)
    pilot, pilot_count = source.take(rows), corrupted_count * size / n
    search = _Search(
        costs[rows], compute_budget(pilot_count, costs[rows].sum()), np.zeros(size, bool)
    )
    standardizer = Standardizer.fit(pilot, int(search.budget), source.has_missing)
    points, norms = standardizer.transform(pilot)

    columns = projections.find_continuous_columns(points)
    ambiguous = search.drop_groups(points, columns, uses_ranks=False)
    scores, table = None, None
    if len(columns) > 1:
        # In normal scores a long tail is invisible, but a cluster across columns is not.
        is_kept = ~search.is_rejected
        kept = points[is_kept].T[columns]
        scores = np.zeros((size, len(columns)))
        scores[is_kept] = projections.compute_normal_scores(kept).T
        fixed_cost = 2 * pilot_count + compute_confidence_count(options.delta)
        _search_scores(search, scores, fixed_cost)
        if size < n and any(rule.uses_ranks for rule in search.rules):
            table = projections.make_score_table(kept.T, scores[is_kept])

    rules = [*search.rules, *ambiguous]

    def match_chunk(chunk: Chunk) -> Array:
        points, norms = standardizer.transform(chunk.values)
        scores = None
        if table is not None:
            scores = projections.look_up_scores(select_columns(points, columns), table)
        return np.column_stack([_match_rules(rules, points, scores), norms])

    if size < n:
        matches, norms = source.collect(match_chunk).T
        rules, matches = _add_distant_groups(rules, matches.astype(int), norms)
    else:
        matches = _match_rules(rules, points, scores)
    return _assign_status(rules, matches, norms, costs, corrupted_count)


def compute_budget(corrupted_count: float, total_cost: float) -> float:
    """Return the most to drop: the corrupted rows, and three deviations of such a count."""
    budget = math.ceil(corrupted_count + 3 * math.sqrt(corrupted_count))
    return min(budget, (float(total_cost) - 1) / 2)


def _search_scores(search: _Search, scores: Array, fixed_cost: float) -> None:
    """Drop clusters in the normal scores, and then what the spectral filter finds there."""
    columns = np.arange(scores.shape[1])
    search.drop_groups(scores, columns, uses_ranks=True)
    is_kept = ~search.is_rejected
    fixed_cost += np.count_nonzero(search.is_rejected)
    rules = run_spectral_filter(
        scores[is_kept], columns, search.costs[is_kept], search.remaining_budget, fixed_cost
    )
    search.rules += [replace(rule, uses_ranks=True) for rule in rules]


def _find_groups(points: Array, columns: Array, max_size: int, uses_ranks: bool) -> Iterator[Group]:
    """Yield the influence and the rule of each separated group, in a column or across them."""
    rules, scores = projections.propose_projections(points, columns)
    dip_widths = np.full(len(rules), _SCORE_DIP_WIDTH if uses_ranks else _PROJECTION_DIP_WIDTH)
    test_counts = np.ones(len(rules))
    if not uses_ranks:
        column_count, scores = points.shape[1], np.vstack([scores, points.T])
        dip_widths = np.append(dip_widths, np.full(column_count, _COLUMN_DIP_WIDTH))
        test_count = max(column_count / _UNCORRECTED_COLUMNS, 1)
        test_counts = np.append(test_counts, np.full(column_count, test_count))
    for part in make_slices(len(scores), _TESTED_CELLS // len(points) + 1):
        for offset, sign, influence, threshold, status in tails.find_tail_groups(
            scores[part], max_size, dip_widths[part], test_counts[part]
        ):
            if (index := part.start + offset) < len(rules):
                rule = rules[index]
            else:
                rule = RejectionRule(np.array([index - len(rules)]), np.ones(1), 0.0)
            rule = replace(rule, threshold=threshold, status=status, uses_ranks=uses_ranks)
            if rule.transform is not None and rule.transform.ndim == 1:
                yield influence, replace(rule, transform=sign * rule.transform)
            elif sign > 0:  # The lower tail of a distance is the centre.
                yield influence, rule


def _demote_dependent_groups(groups: list[Group], points: Array, columns: Array) -> list[Group]:
    """Rank last each group in a discrete column whose scale comes from another group alone.

    Corrupted rows may hold 0.02 in a column of flags, and the genuine 1s then look distant.
    `columns` lists the continuous columns.
    """
    result = sorted(groups, key=lambda group: -group[0])
    rules = [rule for _, rule in result[:_MAX_COMPARED_GROUPS]]
    discrete = [index for index, rule in enumerate(rules) if rule.columns[0] not in columns]
    if not discrete:
        return groups
    is_outside = ~np.array([rule.rejects(points) for rule in rules])
    for index in discrete:
        influence, rule = result[index]
        values, in_neither = points[:, rule.columns[0]], is_outside & is_outside[index]
        differs = values != values[in_neither.argmax(axis=1), None]
        in_other_only = ~is_outside & is_outside[index]
        # Without the other group the rest is constant, and that group mostly holds other values.
        is_constant = ~(in_neither & differs).any(axis=1)
        is_distinct = 2 * (in_other_only & differs).sum(axis=1) > in_other_only.sum(axis=1)
        if (is_constant & is_distinct).any():
            result[index] = influence * EPS, rule
    return result


def _match_rules(rules: list[RejectionRule], points: Array, scores: Array | None) -> Array:
    """Return the index of the first rule that rejects each row, or the number of rules."""
    matches = np.full(len(points), len(rules))
    for index, rule in reversed([*enumerate(rules)]):
        matches[rule.rejects(scores if rule.uses_ranks and scores is not None else points)] = index
    return matches


def _get_status(rules: list[RejectionRule], matches: Array) -> Array:
    return np.array([*(rule.status for rule in rules), INLIER], np.int8)[matches]


def _add_distant_groups(
    rules: list[RejectionRule], matches: Array, norms: Array
) -> tuple[list[RejectionRule], Array]:
    """Add, as the first rule, one for outliers that are too rare to have been in the pilot."""
    rows = np.flatnonzero(_get_status(rules, matches) < AMBIGUOUS_DROPPED)
    max_size = min(10 * len(norms) // _PILOT_ROWS, (len(rows) - 1) // 2)
    limits = np.array([_COLUMN_DIP_WIDTH]), np.ones(1)
    groups = tails.find_tail_groups(norms[None, rows], max_size, *limits) if max_size > 0 else ()
    thresholds = [t for _, sign, _, t, status in groups if sign > 0 and status == OUTLIER]
    rule = RejectionRule(np.empty(0), None, 0.0, min(thresholds, default=np.inf))
    matches = matches + 1
    matches[rows[norms[rows] > rule.threshold]] = 0
    return [rule, *rules], matches


def _assign_status(
    rules: list[RejectionRule], matches: Array, norms: Array, costs: Array, corrupted_count: float
) -> Array:
    """Spend the budget on the rules in order, and within a rule on the farthest rows first."""
    status = _get_status(rules, matches)
    rows = np.flatnonzero(status >= AMBIGUOUS_DROPPED)
    rows = rows[np.lexsort([-norms[rows], matches[rows]])]
    spent = costs[rows].cumsum()
    # A group that exceeds the stated count may be genuine, or may be kept in another sample.
    exceeding_rules = matches[rows[spent > corrupted_count * (1 + 1e-9)]]
    status[rows[matches[rows] >= exceeding_rules.min(initial=len(rules))]] = AMBIGUOUS_DROPPED
    status[rows[spent > compute_budget(corrupted_count, costs.sum()) * (1 + 1e-9)]] = AMBIGUOUS_KEPT
    return status
