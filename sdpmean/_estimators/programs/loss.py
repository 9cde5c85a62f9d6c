"""A user's CVXPY program, with a robust mean of the losses as its objective."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from sdpmean._data.conversion import MAX_DENSIFIED_CELLS
from sdpmean._data.row_source import get_row_labels
from sdpmean._data.sampling import FitOptions
from sdpmean._estimators.outliers.status import AMBIGUOUS_DROPPED
from sdpmean._estimators.programs.reweighting import (
    WeightedSolver,
    find_central_rows,
    find_row_weights,
    normalize,
    trim_rows,
)
from sdpmean._typing import Array, Seed, TableLike
from sdpmean._utils.linalg import compute_column_medians, divide_or_zero
from sdpmean._utils.robust import subsample_rows
from sdpmean.certificates.constraints import read_constraints
from sdpmean.certificates.loss_model import Loss, LossModel
from sdpmean.exceptions import SolverError
from sdpmean.results.programs import DELTA, LossMinimum, read_loss_rows
from sdpmean.solvers import Cvxpy

if TYPE_CHECKING:
    import cvxpy as cp

# The first fit uses this many rows, or this many for each variable if that is more.
_START_ROWS, _START_ROWS_PER_VARIABLE = 400, 20
# A trimmed fit that shrinks the losses' median deviation below this ratio has overfitted.
_MIN_LOSS_SCALE_RATIO = 0.03
# A difference step changes the losses by this share of their deviation: far above a solver's
# error, and far below the scale of their curvature.
_STEP_SHARE = 1e-3
# Even where all losses are equal, a step exceeds a solver's absolute and relative error.
_MIN_STEP, _MIN_RELATIVE_STEP = 1e-6, 1e-7
# A step is rescaled by at most this factor at a time, until it is within the second of its target.
_MAX_STEP_FACTOR, _STEP_TOLERANCE, _MAX_STEP_UPDATES = 1e4, 10, 5
# Values that differ by less than this share of the losses are tied but for rounding.
_TIE_TOLERANCE = 1e-12
# The loss of a row whose domain excludes the solution.
_INFINITE_LOSS = 1e100
_SUPPORTED_ATTRIBUTES = {"nonneg", "nonpos", "pos", "neg", "bounds", "symmetric"}


def minimize_loss(
    loss: Loss,
    rows: TableLike,
    *,
    constraints: cp.Constraint | Iterable[cp.Constraint] = (),
    regularizer: cp.Expression | None = None,
    contamination: float = 0.0,
    solver: str | Cvxpy = "auto",
    rng: Seed = 0,
) -> LossMinimum:
    """Minimise a robust mean of convex losses, one for each row.

    The program is solved a few times, without outliers and then with the weights that `estimate`
    gives the rows' gradients. Like ``Problem.solve``, this sets the values of the variables and
    the dual values of the constraints.

    Parameters
    ----------
    loss : callable
        From a NumPy array of rows to a CVXPY vector with one convex (DCP) loss per row. It is
        called on subsets, so all per-row data must be in `rows`, and its variables must be
        created outside it.
    rows : array-like
        An array or a data frame. `loss` gets it as float64, with the same number of dimensions.
    constraints : list of cvxpy.Constraint
        Convex constraints on the variables.
    regularizer : cvxpy.Expression, optional
        A convex scalar that is added to the mean loss.
    contamination : float
        An upper bound, below 0.5, on the share of rows that may be arbitrary. At 0 the target is
        the expected loss, tail included, and only a few gross outliers are dropped.
    solver : str or sdpmean.solvers.Cvxpy
        An installed CVXPY solver, by name or with options. "auto" is Clarabel.
    rng : int or numpy.random.Generator
        The source of subsamples.

    Returns
    -------
    LossMinimum
        With the objective's value, one weight per row, and a certificate.

    Raises
    ------
    ValueError, TypeError
        For bad input, and for a program that the solver finds infeasible or unbounded.
    SolverError
        If the solver fails, or its answer does not pass the checks of optimality.

    Examples
    --------
    >>> import cvxpy as cp, numpy as np, sdpmean as sm
    >>> demand = np.append(np.arange(101.0), [1e6] * 4)
    >>> order = cp.Variable()
    >>> fit = sm.minimize_loss(lambda d: cp.maximum(order - d, 3 * (d - order)), demand)
    >>> round(float(order.value)), fit.dropped.tolist()
    (75, [101, 102, 103, 104])
    """
    options = FitOptions.validate(DELTA, contamination, "raise", rng)
    backend = _resolve_backend(solver)
    data, index = read_loss_rows(rows)
    model = _build_model(loss, data, regularizer, constraints)
    all_losses, features = loss(data), data.reshape(len(data), -1)
    count = options.count_corrupted(len(data))
    steps, last_weights, last_result = np.empty(0), np.empty(0), None

    def solve(weights: Array) -> tuple[Array, Array, Array]:
        nonlocal steps, last_weights, last_result
        if last_result is None or not np.array_equal(weights, last_weights):
            _solve_weighted(model, data, weights, backend)
            steps, last_result = _differentiate(model, all_losses, weights, steps)
            last_weights = weights
        return last_result

    with model.preserve_values():
        start = np.ones(len(data), bool)
        if count:
            start = _find_start(solve, features, len(model.get_solution()), options)
        weights, status = find_row_weights(solve, features, np.ones(len(data)), start, options)
        solve(weights)
        solution = model.get_solution()
    multipliers = tuple(
        tuple(np.array(dual.value, float) for dual in constraint.dual_variables)
        for constraint in model.constraints
    )
    certificate, value, checks = model.certify(data, weights, solution, multipliers, steps, count)
    if not checks:
        raise SolverError(
            f"solver {backend.name} returned a point that is not optimal. Scale the rows and the "
            f"variables to about 1, or tighten its tolerances with solvers.Cvxpy. {checks}",
            solution,
        )
    model.set_solution(solution)
    dropped = get_row_labels(index, np.flatnonzero(status >= AMBIGUOUS_DROPPED))
    return LossMinimum(value, solution, weights, dropped, certificate, multipliers, steps, model)


def _find_start(solve: WeightedSolver, features: Array, size: int, options: FitOptions) -> Array:
    """Return a mask of the rows with typical losses, under a fit on some central rows."""
    ones = np.ones(len(features))
    is_central = find_central_rows(features, ones, options)
    subset_size = max(_START_ROWS, _START_ROWS_PER_VARIABLE * size)
    subset = subsample_rows(np.flatnonzero(is_central), subset_size, options.seed)
    try:
        losses = solve(np.isin(np.arange(len(ones)), subset) / len(subset))[0]
        start = trim_rows(np.abs(losses - np.median(losses)), ones, options)
        trimmed_losses = solve(normalize(ones * start))[0]
    except ValueError, SolverError:
        # A part of the rows may leave the program unbounded. If all do, the next solve says so.
        return np.ones(len(ones), bool)
    # Without its errors a classification is separable, and then every error looks gross.
    before, after = (np.median(np.abs(x - np.median(x))) for x in (losses, trimmed_losses))
    return is_central if after < _MIN_LOSS_SCALE_RATIO * before else start


def _resolve_backend(solver: object) -> Cvxpy:
    if isinstance(solver, Cvxpy):
        return solver
    if not isinstance(solver, str) or solver.lower() == "native":
        raise ValueError(f"solver must be 'auto', or name a CVXPY solver: got {solver!r}")
    return Cvxpy("CLARABEL" if solver.lower() == "auto" else solver)


def _build_model(loss: Loss, rows: Array, regularizer: object, constraints: object) -> LossModel:
    """Return the model, or raise an error that names the part that is not a convex program."""
    import cvxpy as cp

    if not callable(loss):
        raise TypeError(f"loss must be a function of the rows, not {type(loss).__name__}")
    losses = _build_losses(loss, rows)
    if len(rows) > 2:
        try:
            subset_losses = _build_losses(loss, rows[1:])
        except ValueError as error:
            raise ValueError(
                f"loss must work on a subset of the rows, so all per-row data has to be in rows. "
                f"On {len(rows) - 1} of {len(rows)} rows: {error}"
            ) from error
        if {v.id for v in subset_losses.variables()} != {v.id for v in losses.variables()}:
            raise ValueError("loss creates variables on each call: create them outside it")

    penalty = cp.Constant(0) if regularizer is None else regularizer
    if not isinstance(penalty, cp.Expression):
        raise TypeError(f"regularizer must be a CVXPY expression, not {type(penalty).__name__}")
    if not penalty.is_scalar() or not penalty.is_convex():
        raise ValueError(
            f"regularizer must be a convex scalar: got a {penalty.curvature} expression of shape "
            f"{penalty.shape}"
        )
    items = read_constraints(constraints)
    variables = cp.Problem(cp.Minimize(cp.sum(losses) + penalty), [*items]).variables()
    for variable in variables:
        attributes = variable.attributes.items()
        names = {name for name, value in attributes if value is not None and value is not False}
        if unsupported := names - _SUPPORTED_ATTRIBUTES:
            raise ValueError(
                f"variable {variable.name()} has the attribute {min(unsupported)}, which is not "
                "supported: variables must be real and continuous, with any structure but "
                "symmetry and bounds stated in constraints, such as X >> 0"
            )
    if (size := sum(variable.size for variable in variables)) * len(rows) > MAX_DENSIFIED_CELLS:
        raise ValueError(
            f"the gradients of {len(rows):,} rows in {size:,} variables exceed the limit of "
            f"{MAX_DENSIFIED_CELLS:,} cells"
        )
    return LossModel(loss, penalty, items, tuple(variables))


def _build_losses(loss: Loss, rows: Array) -> cp.Expression:
    import cvxpy as cp

    losses, row_count = loss(rows), len(rows)
    if not isinstance(losses, cp.Expression):
        raise TypeError(f"loss must return a CVXPY expression, not {type(losses).__name__}")
    if losses.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"loss must return one loss per row, of shape ({row_count},): got {losses.shape}"
        )
    if not losses.variables():
        raise ValueError("loss does not depend on any CVXPY variable")
    if not losses.is_convex():
        raise ValueError(f"loss is not convex by CVXPY's rules (DCP): it is {losses.curvature}")
    return losses


def _solve_weighted(model: LossModel, rows: Array, weights: Array, backend: Cvxpy) -> None:
    """Solve the program on the rows with weight. At weight 0, a far row would still harm it."""
    import cvxpy as cp

    from sdpmean.solvers.cvxpy_route import run_solver

    is_used = weights > 0
    mean_loss = weights[is_used] @ cp.vec(model.loss(rows[is_used]), order="F")
    program = cp.Problem(cp.Minimize(mean_loss + model.regularizer), [*model.constraints])
    try:
        with np.errstate(invalid="ignore"):  # CVXPY multiplies infinite bounds by 0.
            status, _ = run_solver(program, backend.name, backend.options)
    except (SolverError, cp.SolverError) as error:
        raise SolverError(f"solver {backend.name} failed: {error.__cause__ or error}") from error
    if status in cp.settings.INF_OR_UNB:
        raise ValueError(
            f"solver {backend.name} reports that the program is {status.replace('_', ' ')} on "
            f"{np.count_nonzero(is_used)} of the {len(rows)} rows: check the constraints, the "
            "regularizer and the scale of the rows"
        )
    if status not in cp.settings.SOLUTION_PRESENT or not np.isfinite(model.get_solution()).all():
        raise SolverError(f"solver {backend.name} ended with status {status}, and no solution")


def _differentiate(
    model: LossModel, losses: cp.Expression, weights: Array, steps: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """Return steps that suit each coordinate's scale, and each row's loss, gradient and curvature.

    `steps` are those of an earlier solution, or empty.
    CVXPY's `Expression.grad` is missing for some atoms, and None on the edge of a domain.
    """
    solution, is_used = model.get_solution(), weights > 0
    floors = _MIN_STEP + _MIN_RELATIVE_STEP * np.abs(solution)
    updated = steps if len(steps) else _STEP_SHARE * np.maximum(np.abs(solution), _STEP_SHARE)
    for _ in range(_MAX_STEP_UPDATES):
        steps = np.maximum(updated, floors)
        values, backward, forward = model.evaluate_steps(lambda: losses.value, solution, steps)
        values = np.where(np.isfinite(values), values, np.inf).clip(-_INFINITE_LOSS, _INFINITE_LOSS)
        target = _STEP_SHARE * (weights @ np.abs(values - np.median(values)))
        changes = weights[is_used] @ (np.abs(backward[is_used]) + np.abs(forward[is_used])) / 2
        ratios = np.where(changes == 0, 1, np.nan_to_num(divide_or_zero(target, changes)))
        updated = np.maximum(steps * ratios.clip(1 / _MAX_STEP_FACTOR, _MAX_STEP_FACTOR), floors)
        if not target or np.abs(np.log(updated / steps)).max() < np.log(_STEP_TOLERANCE):
            break

    noise = _TIE_TOLERANCE * (np.abs(values) + weights @ np.abs(values))[:, None]
    with np.errstate(all="ignore"):
        slopes = forward - backward
        slopes -= compute_column_medians(slopes, skip_missing=True)
        differences = np.stack([slopes, forward + backward])
        # A piecewise linear loss gives many rows one gradient, which rounding must not split.
        differences[~np.isfinite(differences) | (abs(differences) <= noise)] = 0
        scaled = divide_or_zero(differences, (weights @ np.abs(differences))[:, None])
    gradients, curvatures = scaled.clip(-_INFINITE_LOSS, _INFINITE_LOSS)
    return steps, (values, gradients, np.abs(curvatures).sum(axis=1))
