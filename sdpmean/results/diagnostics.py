"""What each method did on the way to its answer. None of it is part of a proof."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from sdpmean._typing import Array
from sdpmean.solvers import Native, SolverDispatcher


@dataclass(frozen=True)
class Info(Mapping[str, object]):
    """Facts about a fit, as attributes or by key.

    Attributes
    ----------
    solver : str
        The name of the back end that was asked for, or "native" if that declined every problem.
    iterations : int
        The solver's iterations, over all its solves.
    n_used : int
        The number of rows used.
    blocks : int or None
        The number of blocks.
    seed : int or None
        The seed derived from `rng`.
    omitted : int
        The number of rows that `nan_policy` dropped.
    unit : str or None
        The physical unit of X, if it had one.
    solvers : dict of str to str
        For each class of problem that was solved, the name of the back end that solved it.
    """

    solver: str
    iterations: int
    n_used: int
    blocks: int | None = None
    seed: int | None = None
    omitted: int = 0
    unit: str | None = None
    solvers: dict[str, str] = field(default_factory=dict, hash=False)

    def __getitem__(self, key: str) -> object:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return (entry.name for entry in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


def build_info(solver: SolverDispatcher, row_count: int, **facts: Any) -> Info:
    """Return the facts about a fit, with the solves that a dispatcher has recorded."""
    is_unused = set(solver.usage.values()) == {Native.name}
    name = Native.name if is_unused else solver.name
    return Info(name, solver.iterations, row_count, solvers=dict(solver.usage), **facts)


@dataclass(frozen=True, eq=False)
class Descent:
    """The accepted steps of `sdp_mean`, from the geometric median to the answer.

    Attributes
    ----------
    centers : ndarray of shape (steps, d)
        The iterates.
    radii : ndarray of shape (steps,)
        The certified radius at each.
    directions : ndarray of shape (steps, d)
        The worst direction at each, along which the next step was tried.
    """

    centers: Array
    radii: Array
    directions: Array

    def describe(self) -> str:
        """Return a line for the summary."""
        steps = len(self.radii) - 1
        if not steps:
            return "no step from the geometric median of the blocks lowered the radius"
        return f"the radius fell from {self.radii[0]:.4g}; steps of descent: {steps}"


@dataclass(frozen=True, eq=False)
class Reweighting:
    """The outcome of spectral reweighting or of the pair SDP.

    Attributes
    ----------
    share : float
        The share of the blocks that the weights could leave out.
    deviation : float
        The square root of the program's top eigenvalue, in the data's units.
    """

    share: float
    deviation: float

    def describe(self) -> str:
        """Return a line for the summary."""
        return (
            f"with {self.share:.0%} of the blocks free to be left out, their largest standard "
            f"deviation is {self.deviation:.4g}"
        )


@dataclass(frozen=True, eq=False)
class Anchoring:
    """How a slab estimator chose among the points of its last slabs.

    Attributes
    ----------
    source : {"slabs", "estimate", "given"}
        Where the anchor came from.
    anchor : ndarray of shape (d,)
        The point to which the answer is the nearest.
    distance : float
        How far the slabs moved the answer from it; 0 if none was binding.
    binding : ndarray
        The indices of the slabs that did so.
    """

    source: str
    anchor: Array
    distance: float
    binding: Array

    def describe(self) -> str:
        """Return a line for the summary."""
        names = {"slabs": "the fit to the slabs' centres", "estimate": "the answer of estimate"}
        anchor = f"the anchor, {names.get(self.source, 'your own point')}"
        if not self.distance:
            return f"no slab was binding, so the answer is {anchor}"
        return (
            f"{len(self.binding)} binding slabs moved the answer {self.distance:.3g} from {anchor}"
        )


@dataclass(frozen=True, eq=False)
class Blend:
    """What `estimate` did to the rows, or to block means where it had no rows.

    Attributes
    ----------
    unit : str
        "rows", "keys" or "blocks".
    dropped, clipped : int
        How many got no weight, and how many were clipped as a whole.
    weight_removed : float
        The share of all weight that moved from some of them to others.
    suspects : ndarray
        The positions in X of those with the least weight, at most five, the farthest first.
    shift : float
        The largest distance in a column from the sample mean to the answer, in standard errors of
        the kept rows' mean; 0 where cells are missing.
    radii : ndarray of shape (j,)
        Where the row candidates clip, in robust scales, starting with the barely clipped mean.
    cell_limits : ndarray of shape (k, d)
        Where the cell candidates clip.
    coefficients : ndarray of shape (j + k,)
        The candidates' shares of the blend.
    in_doubt : int
        How many of the dropped ones may be genuine; intervals and sets allow for those.
    carriers : int
        How many kept ones lie 100 times beyond the others, but exceed the budget for outliers.
    without_carriers : ndarray of shape (d,) or None
        The mean of the others.
    """

    unit: str
    dropped: int
    clipped: int
    weight_removed: float
    suspects: Array
    shift: float
    radii: Array
    cell_limits: Array
    coefficients: Array
    in_doubt: int
    carriers: int
    without_carriers: Array | None

    def describe(self) -> str:
        """Return lines for the summary."""
        lines = _describe_rows(self).splitlines()
        if (share := self.coefficients[len(self.radii) :].sum()) >= 0.005:
            lines.insert(1, f"means with clipped cells make up {share:.0%} of the blend")
        if self.in_doubt:
            lines.append(
                f"{self.in_doubt:,} of the dropped {self.unit} may be genuine, and the intervals "
                "allow for them"
            )
        if self.carriers:
            lines.append(
                f"only {self.carriers:,} distant {self.unit} dominate the answer, which is also "
                "shown without them; if they are errors, state a contamination that covers them"
            )
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Clipping:
    """What `estimate` did, in a format 1 file. It has the first seven attributes of `Blend`.

    Attributes
    ----------
    agreed, chosen : int
        How many of the radii agreed with the widest, and the index of the one that was used.
    """

    unit: str
    dropped: int
    clipped: int
    weight_removed: float
    suspects: Array
    shift: float
    radii: Array
    agreed: int
    chosen: int

    def describe(self) -> str:
        """Return lines for the summary."""
        return _describe_rows(self)


def _describe_rows(report: Blend | Clipping) -> str:
    if not report.dropped and report.weight_removed < 1e-9:
        return f"all {report.unit} have full weight, so the answer is their mean"
    line = (
        f"{report.unit} dropped: {report.dropped:,}; clipped: {report.clipped:,}; "
        f"weight moved: {report.weight_removed:.2%}"
    )
    if len(report.suspects):
        line += f"; positions of the farthest: {', '.join(map(str, report.suspects))}"
    if not report.shift:
        return line
    shift = f"{report.shift:,.0f}" if 100 <= report.shift < 1e9 else f"{report.shift:.3g}"
    return f"{line}\nthe answer is up to {shift} standard errors from the sample mean"


type Diagnostics = Anchoring | Descent | Reweighting | Blend | Clipping
