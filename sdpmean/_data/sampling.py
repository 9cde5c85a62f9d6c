"""The options that all estimators of a mean share, and what a fit remembers of its partition."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from sdpmean._data.block_means import BlockRule, is_valid_rule, label_rows
from sdpmean._data.sources import normalize_weights
from sdpmean._typing import Array
from sdpmean._utils.hashing import assign_balanced_labels
from sdpmean._utils.linalg import find_kth_largest
from sdpmean._utils.robust import OUTLIER_DISTANCE_RATIO
from sdpmean._utils.validation import (
    check_choice,
    check_flag,
    check_number,
    compute_default_block_count,
    derive_seed,
    floor_fraction,
)

# With fewer blocks than this per corrupted row, a median of them is badly biased.
_BLOCKS_PER_CORRUPTED_ROW = 4


@dataclass(frozen=True)
class FitOptions:
    """The validated options that all estimators of a mean share."""

    delta: float
    contamination: float
    omit: bool
    seed: int
    allows_missing_cells: bool = False
    serial: bool = False

    @classmethod
    def validate(
        cls,
        delta: object,
        contamination: object,
        nan_policy: object,
        rng: object,
        *,
        serial: object = False,
        cells: bool = False,
    ) -> Self:
        """Check the options as the user gave them; `cells` allows that `nan_policy`."""
        policies = ("raise", "omit", "cells") if cells else ("raise", "omit")
        policy = check_choice("nan_policy", nan_policy, *policies)
        return cls(
            check_number("delta", delta, 0, 1),
            check_number("contamination", contamination, 0, 0.5, include_low=True),
            policy == "omit",
            derive_seed(rng),
            policy == "cells",
            check_flag("serial", serial),
        )

    def count_corrupted(self, member_count: float) -> int:
        """Return how many of this many rows or keys may be arbitrary."""
        return floor_fraction(self.contamination, member_count)

    def choose_block_count(self, member_count: float = math.inf) -> int:
        """Return the default number of blocks: odd, and set by n, delta and contamination alone."""
        count = compute_default_block_count(self.delta)
        if self.contamination:
            count = max(count, _BLOCKS_PER_CORRUPTED_ROW * self.count_corrupted(member_count))
        count = int(min(count | 1, member_count))
        # An odd count gives a unique median, unless it loses the clean majority.
        if count % 2 or count == 2 or 2 * self.count_corrupted(count) >= count - 1:
            return count
        return count - 1


@dataclass(frozen=True, eq=False)
class Sampling:
    """Enough to rebuild a fit's blocks and units, and to count what a bound needs.

    Attributes
    ----------
    blocking : BlockRule
        The rule that made the blocks of the estimator and its certificate.
    units : BlockRule or None
        The rule that made the finer units of the proof; None in a format 1 file.
    keys : ndarray or None
        Each row's key, numbered from 0.
    omit : bool
        Whether rows with missing cells were dropped.
    rows : int
        The number of rows used.
    delta : float
        The failure probability.
    contamination : float
        The stated share of arbitrary rows or, with keys, of arbitrary keys.
    weights : ndarray or None
        The weight of each row used, with mean 1.
    mask : ndarray or None
        Which rows of X were used, if weights or keys were given and some were left out.
    side_columns : tuple of str
        The columns of X that are not data.
    fill : ndarray or None
        What stands in the missing cells of each column, under ``nan_policy="cells"``.
    serial : bool
        Whether the rows may be autocorrelated.
    unit : str or None
        The physical unit of X, if it had one.
    key_codes : ndarray or None
        The sorted 64-bit code of each key; None in a file of format 1 or 2.
    weights_column, keys_column : str or None
        Which of `side_columns` held the weights, and which the keys.
    """

    blocking: BlockRule
    units: BlockRule | None
    keys: Array | None
    omit: bool
    rows: int
    delta: float
    contamination: float
    weights: Array | None = None
    mask: Array | None = None
    side_columns: tuple[str, ...] = ()
    fill: Array | None = None
    serial: bool = False
    unit: str | None = None
    key_codes: Array | None = None
    weights_column: str | None = None
    keys_column: str | None = None

    @property
    def effective(self) -> float:
        """The number of equally weighted rows or keys that would give as little noise."""
        if self.keys is None and self.weights is None:
            return float(self.rows)
        masses = self.cap_gross_masses(self._compute_masses())
        return float(masses.sum() ** 2 / (masses @ masses))

    @property
    def independent(self) -> int:
        """The number of keys or, without keys, of rows."""
        return self.rows if self.keys is None else int(self.keys.max()) + 1

    @property
    def bad(self) -> int:
        """How many of those may be arbitrary."""
        return floor_fraction(self.contamination, self.independent)

    @property
    def unit_name(self) -> str:
        """What the proof's units are, in the plural."""
        units = self.units or self.blocking
        if units.scheme == "rows":
            return "rows"
        return "keys" if self.keys is not None and units.count == self.independent else "blocks"

    @property
    def share_in_units(self) -> float:
        """The probability that a given row is in one of the proof's units."""
        units = self.units
        return units.count / units.drawn_from if units and units.drawn_from else 1.0

    @property
    def is_consistent(self) -> bool:
        """Whether the options are in range, and each rule gives every row one block."""
        keys, weights, mask = self.keys, self.weights, self.mask
        return (
            0 < self.delta < 1
            and 0 <= self.contamination < 0.5
            and (keys is None or (keys.shape == (self.rows,) and keys.dtype.kind == "u"))
            and (weights is None or (weights.shape == (self.rows,) and bool(np.all(weights > 0))))
            and (
                mask is None or (mask.dtype == bool and mask.ndim == 1 and mask.sum() == self.rows)
            )
            and all(
                is_valid_rule(rule, self.independent, has_keys=keys is not None)
                for rule in (self.blocking, self.units or self.blocking)
            )
            and {self.weights_column, self.keys_column} <= {None, *self.side_columns}
            and self._has_seeded_rules()
        )

    @property
    def is_provable(self) -> bool:
        """Whether `require_provable` passes."""
        return (
            not (self.blocking.scheme == "accumulated by key" or self.serial) and self.fill is None
        )

    def cap_masses(self, masses: Array) -> Array:
        """Lower the `bad` largest masses to the next, since a corrupted key may have any size."""
        if self.keys is None or not 0 < self.bad < len(masses):
            return masses
        return np.minimum(masses, find_kth_largest(masses, self.bad))

    def cap_gross_masses(self, masses: Array) -> Array:
        """Cap only the masses far above the cap, which could outweigh all the other keys."""
        capped = self.cap_masses(masses)
        return np.where(masses > OUTLIER_DISTANCE_RATIO * capped, capped, masses)

    def compute_member_masses(self) -> Array | None:
        """Return the capped mass of each row or key over the average; None if all are equal."""
        return (
            self.weights
            if self.keys is None
            else normalize_weights(self.cap_masses(self._compute_masses()))
        )

    def sum_mass_powers(self, power: int) -> Array:
        """Return, for each unit, the sum over its rows or keys of their masses to a power."""
        units = self.units or self.blocking
        labels = label_rows(units, self.rows) if units.labels is None else units.labels
        inside = labels < units.count
        sums = np.bincount(labels[inside], self._compute_masses()[inside] ** power)
        return sums[np.bincount(labels[inside]) > 0]

    def require_provable(self) -> None:
        """Refuse a proven bound where the theorem does not apply to this fit."""
        if self.blocking.scheme == "accumulated by key":
            raise ValueError(
                "a proven bound counts independent keys, which a keyed BlockMeans cannot do in "
                "fixed memory: pass the rows with keys=, or use a calibrated confidence set"
            )
        if self.serial:
            raise ValueError(
                "a proven bound needs independent rows, which serial=True denies: use intervals, "
                "or give keys for periods that are long enough to be independent"
            )
        if self.fill is not None:
            raise ValueError(
                "a proven bound needs whole rows, and cells are missing: use intervals, or "
                "nan_policy='omit'"
            )

    def _has_seeded_rules(self) -> bool:
        """Return whether the rules share one seed, and their labels are those that it gives."""
        rules, codes = (self.blocking, self.units or self.blocking), self.key_codes
        if rules[0].seed != rules[1].seed or codes is None:
            return rules[0].seed == rules[1].seed
        return (
            self.keys is not None
            and codes.shape == (self.independent,)
            and codes.dtype == np.uint64
            and bool(np.all(codes[1:] > codes[:-1]))
            and all(
                np.array_equal(
                    np.asarray(rule.labels), assign_balanced_labels(codes, rule.count, rule.seed)
                )
                for rule in rules
            )
        )

    def _compute_masses(self) -> Array:
        if self.keys is not None:
            return np.bincount(self.keys, self.weights).astype(float)
        return np.ones(self.rows) if self.weights is None else self.weights
