"""Build a problem's formulation, solve it with CVXPY, and read the witnesses back."""

import copy
from dataclasses import replace
from functools import cache

import cvxpy as cp
import numpy as np

from sdpmean import formulations
from sdpmean._utils.linalg import compute_principal_axes, compute_psd_factor
from sdpmean.certificates.eigenvalue import compute_pair_transfers
from sdpmean.exceptions import SolverError
from sdpmean.formulations import Formulation
from sdpmean.formulations.hopkins import compute_certificate_multipliers
from sdpmean.problems import (
    MAX_COEFFICIENTS,
    BlendProblem,
    CalibrationProblem,
    CentralityProblem,
    MedianProblem,
    PairProblem,
    Problem,
    SlabProblem,
    Solution,
    SpectralProblem,
    WeightsProblem,
    is_auxiliary,
)

# CVXPY's own tolerances for these first-order solvers miss the gaps that the drivers accept.
_DEFAULTS: dict[str, dict[str, object]] = {
    "SCS": {"eps_abs": 1e-6, "eps_rel": 1e-6, "max_iters": 20_000},
    "OSQP": {"eps_abs": 1e-9, "eps_rel": 1e-9, "eps_prim_inf": 1e-8, "max_iter": 50_000},
}
# An interior-point solver factors a dense matrix with (side^2 / 2)^2 entries for each cone.
_MAX_CONE_SIDE = {"SCS": 300, "MOSEK": 300}
_DEFAULT_MAX_CONE_SIDE = 101
# Axes thinner than this cannot move a top eigenvalue, and they make Clarabel's first step fail.
_MIN_AXIS_RATIO = 1e-4
# The calibration has a variable for each row. Beyond these counts a solve takes many seconds.
_MAX_CALIBRATION_ROWS = {"HIGHS": 500, "OSQP": 1000}
_DEFAULT_MAX_CALIBRATION_ROWS = 25_000
# One call may pose a dozen auxiliary problems, and SCS takes up to about a second on this size.
_MAX_AUXILIARY_COEFFICIENTS = 10_000


def solve_problem(problem: Problem, name: str, options: dict[str, object]) -> Solution:
    """Return the witnesses that this solver finds."""
    if cause := describe_refusal(problem, name):
        raise ValueError(cause)
    if not isinstance(problem, SpectralProblem | PairProblem):
        return _solve_formulation(problem, name, options)
    sizes, axes = compute_principal_axes(problem.points)
    axes = axes[sizes > _MIN_AXIS_RATIO * sizes.max(initial=0)]
    if len(axes) in (0, problem.points.shape[1]):
        return _solve_formulation(problem, name, options)
    solution = _solve_formulation(replace(problem, points=problem.points @ axes.T), name, options)
    dual = None if solution.dual is None else axes.T @ solution.dual @ axes
    return replace(solution, dual=dual)


def _solve_formulation(problem: Problem, name: str, options: dict[str, object]) -> Solution:
    model = _formulate(problem)
    status, iterations = run_solver(model.problem(), name, options)
    values = {key: v.value for key, v in model.variables.items() if v.value is not None}
    duals = {key: dual for key, dual in model.duals.items() if dual is not None}
    if len(values) < len(model.variables) or len(duals) < len(model.constraints):
        return Solution(None, None, iterations, status)
    match problem:
        case CentralityProblem():
            witnesses = values["moments"], compute_certificate_multipliers(problem.points, duals)
        case MedianProblem():
            witnesses = values["x"], duals["distance"]
        case SpectralProblem() | WeightsProblem():
            witnesses = values["weights"], duals["spectrum"]
        case PairProblem():
            multipliers = duals["spectrum"], duals["dominated"].T, duals["rows"]
            transfers = compute_pair_transfers(
                problem.points, *multipliers, values["weights"].sum()
            )
            return Solution(values["pairs"], duals["spectrum"], iterations, status, transfers)
        case BlendProblem():
            witnesses = values["coefficients"], duals["floor"]
        case CalibrationProblem():
            witnesses = values["weights"], values["slope"]
        case SlabProblem():
            witnesses = values["x"], duals["lower"] - duals["upper"]
    return Solution(*witnesses, iterations, status)


def _formulate(problem: Problem) -> Formulation:
    match problem:
        case CentralityProblem(points, budget):
            origin = np.zeros(points.shape[1])
            return formulations.centrality(points, origin, fraction=budget / len(points))
        case MedianProblem(points, weights):
            return formulations.geometric_median(points, weights=weights)
        case SpectralProblem(points, cap):
            share = 1 - 1 / (cap * len(points))
            return formulations.spectral_center(points, np.zeros(points.shape[1]), share=share)
        case WeightsProblem(points, prices):
            return formulations.spectral_weights(points, np.zeros(points.shape[1]), price=prices)
        case PairProblem(points, share):
            return formulations.pair_sdp(points, share=share)
        case BlendProblem(gram, credits):
            return formulations.blend(compute_psd_factor(gram), credits)
        case CalibrationProblem(points, base_weights, target, ridge):
            return formulations.calibration(points, target, base_weights=base_weights, ridge=ridge)
        case SlabProblem(directions, lower, upper, widen):
            anchor = None if widen else np.zeros(directions.shape[1])
            return formulations.slabs(directions, lower, upper, widen=widen, anchor=anchor)


def describe_refusal(problem: Problem, name: str) -> str | None:
    """Return why a solver cannot take a problem, or None if it can."""
    match problem:
        case BlendProblem():
            program, (count, side) = "quadratic", problem.gram.shape
        case CalibrationProblem():
            program, (count, side) = "quadratic", problem.points.shape
        case SlabProblem():
            program = "linear" if problem.widen else "quadratic"
            count, side = problem.directions.shape
        case MedianProblem():
            program, (count, side) = "second-order cone", problem.points.shape
        case _:
            program, (count, side) = "semidefinite", problem.points.shape
    if not _can_solve(name, program):
        return f"solver {name} cannot take a {program} program: use 'native', 'SCS' or 'CLARABEL'"
    max_rows = _MAX_CALIBRATION_ROWS.get(name, _DEFAULT_MAX_CALIBRATION_ROWS)
    if isinstance(problem, CalibrationProblem) and count > max_rows:
        return f"solver {name} is limited to calibrating {max_rows:,} rows: use solver='native'"
    coefficients = count * side
    if program == "semidefinite":
        max_side = _MAX_CONE_SIDE.get(name, _DEFAULT_MAX_CONE_SIDE)
        if side >= max_side:
            return (
                f"solver {name} is limited to points that span {max_side - 1} dimensions, and "
                f"these span {side}: use solver='native'"
            )
        coefficients *= side // 2 + 1
    limit = _MAX_AUXILIARY_COEFFICIENTS if is_auxiliary(problem) else MAX_COEFFICIENTS
    if coefficients > limit:
        return (
            f"solver {name} is limited to {limit:,} coefficients, and this problem has "
            f"{coefficients:,}: use solver='native'"
        )
    return None


@cache
def _can_solve(name: str, program: str) -> bool:
    """Return whether CVXPY can compile a minimal program of this class for the solver."""
    x = cp.Variable((2, 2))
    objective = {
        "linear": cp.max(x),
        "quadratic": cp.sum_squares(x),
        "second-order cone": cp.norm(x, "fro"),
        "semidefinite": cp.lambda_max(x),
    }[program]
    try:
        cp.Problem(cp.Minimize(objective), [x >= 1]).get_problem_data(name)
    except cp.SolverError:
        return False
    return True


def run_solver(program: cp.Problem, name: str, options: dict[str, object]) -> tuple[str, int]:
    """Solve step by step, since `Problem.solve` warns about statuses that the checks overrule."""
    settings = _DEFAULTS.get(name, {}) | copy.deepcopy(options)
    verbose = settings.pop("verbose", False)
    data, chain, inverse = program.get_problem_data(name, solver_opts=settings)
    try:
        raw = chain.solve_via_data(program, data, False, verbose, settings)
        solution = chain.invert(raw, inverse)
    except Exception as error:
        # Solvers raise their own types; MOSEK does so when it finds no licence.
        raise SolverError(
            f"solver {name} failed. Check its options and, if it needs one, its licence; or use "
            f"solver='native'. It said: {error}"
        ) from error
    if solution.status in cp.settings.SOLUTION_PRESENT:
        program.unpack(solution)
    return solution.status, int(solution.attr.get("num_iters") or 0)
