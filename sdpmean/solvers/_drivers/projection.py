"""The nearest point, in standard errors, that meets a user's CVXPY constraints.

CVXPY compiles the constraints once, in the user's units. Each solve then gets that cone program
centred at the latest point and scaled to a radius about it, which shrinks to one standard error.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import scipy

from sdpmean._data.conversion import to_dense
from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_norm, divide_or_zero
from sdpmean.certificates.constraints import (
    LINEAR_CONES,
    SCALE_TOLERANCE,
    ConstraintCertificate,
    read_constraints,
)
from sdpmean.exceptions import SolverError
from sdpmean.solvers._drivers.cone_scaling import build_row_transform, infer_scales

if TYPE_CHECKING:
    import cvxpy as cp
    from cvxpy.reductions.solvers.solver import Solver

type ConstraintBuilder = Callable[[cp.Variable], cp.Constraint | Iterable[cp.Constraint]]

_SETTINGS = {"tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-12}
# A solve is accurate to about the root of its gap, well inside the next radius.
_RADIUS_RATIO = 1e-3
_SUBUNIT_RADIUS_RATIO = 0.1
# Enough to shrink a radius of 1e18 standard errors, with two solves to spare.
_MAX_SOLVES = 9
# The accepted relative error in stationarity and in complementarity.
_KKT_TOLERANCE = 1e-6
# A move of fewer standard errors than this is the solver's noise.
_NEGLIGIBLE_MOVE = 1e-9
# A column with no usable standard error is measured in this share of its value.
_FALLBACK_SCALE = 1e-4


def project_onto_constraints(
    point: Array, constraints: ConstraintBuilder, scales: Array
) -> tuple[Array, tuple[Array, ...], ConstraintCertificate]:
    """Minimise ``sum(((x - point) / scales) ** 2) / 2``; return x, the duals and a certificate.

    Columns of scale 0 move only if nothing else is feasible, and those of infinite scale move
    before any other. The constraints' own variables get their values.
    """
    program = _ConeProgram(constraints, len(point))
    is_regular = (scales > 0) & np.isfinite(scales)
    units = np.where(is_regular, scales, _FALLBACK_SCALE * np.abs(point))
    x = np.append(point, program.certificate.auxiliary)
    units = program.infer_scales(x, units, 1)[: len(point)]
    multipliers = np.zeros(len(program.certificate.offset))
    fixed = np.zeros(len(point), bool)
    for columns in (scales == 0, is_regular, ~np.isfinite(scales)):
        if columns.any():
            x, found = program.minimize_move(x, point, units, columns, fixed)
            multipliers = found if columns is is_regular else multipliers
            fixed |= columns
    x[: len(point)] = program.clip_to_bounds(x)[: len(point)]
    return x[: len(point)], program.unpack(x, multipliers), program.certify(x, units)


class _ConeProgram:
    """Compiled constraints on x, which is the mean followed by all other variables."""

    def __init__(self, build: ConstraintBuilder, dimension: int) -> None:
        import cvxpy as cp

        mean = cp.Variable(dimension, name="mean")
        self.dimension = dimension
        if not callable(build):
            raise TypeError("constraints must be a function of a CVXPY variable: lambda x: x >= 0")
        self.constraints = [
            item.tree_copy(forms) if (forms := _rescale_forms(item.args)) else item
            for item in read_constraints(build(mean))
        ]
        # This objective only marks the mean's columns in the compiled program.
        objective = cp.Minimize(cp.sum(mean))
        self.problem = cp.Problem(objective, [*self.constraints, cp.Constant(0) <= 1])
        self.data, self.chain, self.inverse = self.problem.get_problem_data(
            _make_solver(), solver_opts={}
        )
        self.order = np.argsort(self.data["c"] == 0, kind="stable")
        matrix, dims = -scipy.sparse.csr_array(self.data["A"])[:, self.order], self.data["dims"]

        # CVXPY writes uv >= |w|^2 as |(u - v, 2w)| <= u + v, which cancels unless u and v have
        # one scale. The rotation recovers u and v; applied twice, it doubles those rows.
        rotation = scipy.sparse.eye_array(matrix.shape[0], format="lil")
        cones = [("zero", np.zeros(dims.zero)), ("nonnegative", np.zeros(dims.nonneg))]
        start = dims.zero + dims.nonneg
        for size in dims.soc:
            exponents, pair = np.eye(1, size)[0], slice(start, start + 2)
            if size > 2 and len(set(columns := matrix[pair].indices)) < len(columns):
                rotation[pair, pair], exponents[:2] = [[1, 1], [1, -1]], 0.5
            cones.append(("power", exponents))
            start += size
        cones += [("semidefinite", np.zeros(side * (side + 1) // 2)) for side in dims.psd]
        cones += [("exponential", np.zeros(3))] * dims.exp
        cones += [("power", np.array([alpha, 1 - alpha, 0])) for alpha in dims.p3d]
        self.rotation = rotation.tocsr()
        self.inverse_rotation = self.rotation / abs(self.rotation).sum(axis=1)[:, None]
        self.certificate = ConstraintCertificate(
            self.rotation @ matrix,
            self.rotation @ self.data["b"],
            tuple(cone_type for cone_type, _ in cones),
            np.array([len(exponents) for _, exponents in cones]),
            np.concatenate([exponents for _, exponents in cones]),
            np.zeros(matrix.shape[1] - dimension),
            np.ones(matrix.shape[1]),
        )
        self.row_types = np.repeat(self.certificate.cone_types, self.certificate.cone_sizes)
        self.is_linear = np.isin(self.row_types, LINEAR_CONES)

    def certify(self, x: Array, units: Array) -> ConstraintCertificate:
        """Return the certificate at x, with the scales that the mean's units imply."""
        scales = self.infer_scales(x, units, SCALE_TOLERANCE)
        return replace(self.certificate, auxiliary=x[self.dimension :], scales=scales)

    def minimize_move(
        self, x: Array, point: Array, units: Array, columns: Array, fixed: Array
    ) -> tuple[Array, Array]:
        """Return a feasible x whose `columns` are nearest to the point, and the multipliers."""
        radius = self._estimate_distance(x, units)
        if not np.isfinite(radius):
            raise ValueError("constraints admit no point: one of them asks for an infinite value")
        best, status, is_final = None, "", False
        for _ in range(_MAX_SOLVES):
            unmoved = x.copy()
            unmoved[: self.dimension][columns] = point[columns]
            if self._is_feasible(unmoved, units):
                return unmoved, np.zeros(len(self.row_types))
            if is_final:
                break
            x, multipliers, is_optimal, status = self._solve(
                x, point, radius, units, columns, fixed
            )
            if "Infeasible" in status or not np.isfinite(x).all():
                break
            if is_optimal and self._is_feasible(x, units):
                best, is_final = (x, multipliers), radius <= 1
            elif best:
                break
            # A constraint may be curved on a smaller scale than a standard error.
            radius = max(radius * _RADIUS_RATIO, min(radius * _SUBUNIT_RADIUS_RATIO, 1))
        if best:
            return best
        if "PrimalInfeasible" in status:
            raise ValueError("constraints seem to admit no point: the solver found them infeasible")
        raise SolverError(f"constraints: no point was verified as the nearest (status {status})")

    def clip_to_bounds(self, x: Array) -> Array:
        """Return x with its bounds on single variables met exactly, so that ``x >= 0`` holds."""
        matrix, x = self.certificate.matrix, x.copy()
        (rows,) = np.nonzero(self.is_linear & (np.diff(matrix.indptr) == 1))
        entries = matrix.indptr[rows]
        columns, coefficients = matrix.indices[entries], matrix.data[entries]
        binding = (self.row_types[rows] == "zero") | (self._compute_slack(x)[rows] < 0)
        x[columns[binding]] = (0 - self.certificate.offset[rows] / coefficients)[binding]
        return x

    def unpack(self, x: Array, multipliers: Array) -> tuple[Array, ...]:
        """Set the values of the user's variables, and return each constraint's duals."""
        values = x[np.argsort(self.order)]
        raw = SimpleNamespace(
            status="Solved", x=values, z=multipliers, obj_val=0.0, solve_time=0.0, iterations=0
        )
        self.problem.unpack(self.chain.invert(raw, self.inverse))
        duals = [constraint.dual_value for constraint in self.constraints]
        # A cone has one array for each argument, which are joined end to end.
        return tuple(
            np.concatenate([*map(np.ravel, dual)]) if isinstance(dual, list) else np.array(dual)
            for dual in duals
        )

    def _compute_slack(self, x: Array) -> Array:
        return self.certificate.matrix @ x + self.certificate.offset

    def infer_scales(self, x: Array, units: Array, radius: float) -> Array:
        """Return each variable's change per unit of the mean, over moves of `radius` units."""
        scales = np.pad(radius * units, (0, len(x) - self.dimension))
        return infer_scales(self.certificate, self._compute_slack(x), scales) / radius

    def _is_feasible(self, x: Array, units: Array) -> bool:
        return bool(self.certify(x, units).verify(x[: self.dimension]))

    def _estimate_distance(self, x: Array, units: Array) -> float:
        """Return the largest slack that may have to change, in units of its row's scale."""
        slack = self._compute_slack(x)
        slack = np.where(self.row_types == "nonnegative", np.minimum(slack, 0), slack)
        row_scales = abs(self.certificate.matrix) @ self.infer_scales(x, units, 1)
        return float(divide_or_zero(np.abs(slack), row_scales).max(initial=1))

    def _solve(
        self, x: Array, point: Array, radius: float, units: Array, columns: Array, fixed: Array
    ) -> tuple[Array, Array, bool, str]:
        """Return the next x, its multipliers, whether the KKT conditions hold, and a status."""
        d, slack = self.dimension, self._compute_slack(x)
        scales = radius * self.infer_scales(x, units, radius)
        scales[:d][fixed] = 0
        matrix = self.certificate.matrix @ scipy.sparse.diags_array(scales)
        row_scales = abs(matrix).sum(axis=1)
        # A linear row that holds whatever the step would leave no interior, and no bounded dual.
        holds = np.where(self.row_types == "zero", -np.abs(slack), slack)
        holds = holds >= -self.certify(x, units).compute_tolerances(x)
        is_idle = self.is_linear & holds & ((row_scales == 0) | np.isinf(slack))
        sizes = np.where(is_idle, np.inf, np.abs(slack) + row_scales)
        transform = self.inverse_rotation @ build_row_transform(self.certificate, sizes)
        b = transform @ np.where(is_idle, 0, slack) + (is_idle & (self.row_types == "nonnegative"))
        A = -(transform @ matrix).tocsc()
        curvature = np.pad(columns | fixed, (0, len(x) - d)).astype(float)
        linear = np.pad(columns * (x[:d] - point) / (radius * units), (0, len(x) - d))
        P = scipy.sparse.diags_array(curvature, format="csc")
        data = self.data | {"P": P, "c": linear, "A": A, "b": b}
        raw = self.chain.solver.solve_via_data(data, False, False, dict(_SETTINGS))

        step, dual = np.array(raw.x), np.array(raw.z)
        gradient = curvature * step + linear
        distance = max(compute_norm(gradient), 1)
        is_optimal = (
            compute_norm(gradient + A.T @ dual) <= _KKT_TOLERANCE * distance
            and abs((b - A @ step) @ dual) <= _KKT_TOLERANCE * distance
        )
        x = x + scales * step
        x[:d] = np.where(np.abs(x[:d] - point) <= _NEGLIGIBLE_MOVE * units, point, x[:d])
        multipliers = radius**2 * (self.rotation.T @ (transform.T @ dual))
        return x, multipliers, is_optimal, str(raw.status)


def _make_solver() -> Solver:
    """Return Clarabel without its n-dimensional power cone, which aborts at tight tolerances."""
    import cvxpy as cp
    from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL

    cones = [cone for cone in CLARABEL.SUPPORTED_CONSTRAINTS if cone is not cp.PowConeND]
    members = {"SUPPORTED_CONSTRAINTS": cones, "name": lambda _: "CLARABEL_3D"}
    return type("Clarabel3D", (CLARABEL,), members)()


def _rescale_forms(expressions: list[cp.Expression]) -> dict[int, cp.Expression]:
    """Map the id of each quadratic form to an equal one whose matrix has a unit diagonal.

    CVXPY drops a matrix's small eigenvalues, and with them the columns that have large units.
    """
    import cvxpy as cp

    forms = {}
    for expression in expressions:
        if isinstance(expression, cp.atoms.QuadForm) and expression.args[1].is_constant():
            vector, matrix = expression.args[0], to_dense(expression.args[1].value)
            roots = np.sqrt(np.abs(matrix.diagonal())).reshape(vector.shape)
            correlation = divide_or_zero(matrix, np.outer(roots, roots))
            forms[id(expression)] = cp.quad_form(cp.multiply(roots, vector), correlation)
        else:
            forms |= _rescale_forms(expression.args)
    return forms
