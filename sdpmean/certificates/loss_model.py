"""A user's CVXPY model, and bounds on its subgradients that need only its values.

For a convex function, every subgradient's j-th entry lies between the backward and the forward
difference quotient along coordinate j, for any step. That holds at kinks, and for every atom.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sdpmean._data.conversion import to_dense
from sdpmean._typing import Array
from sdpmean._utils.linalg import compute_norm
from sdpmean.certificates.constraints import is_in_cone
from sdpmean.certificates.program import ProgramCertificate, compute_digest, compute_largest_moment
from sdpmean.certificates.verification import Verification

if TYPE_CHECKING:
    import cvxpy as cp

type Loss = Callable[[Array], cp.Expression]
# For each constraint, the values of its dual variables.
type Multipliers = tuple[tuple[Array, ...], ...]

# A step may lower the Lagrangian by this share of the change that it causes in the terms.
_DESCENT_TOLERANCE = 1e-2
# The relative error in the objective and the constraints that first-order solvers leave.
_SOLVER_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class LossModel:
    """A loss, a regulariser and constraints, and all their variables as one vector."""

    loss: Loss
    regularizer: cp.Expression
    constraints: tuple[cp.Constraint, ...]
    variables: tuple[cp.Variable, ...]

    def get_solution(self) -> Array:
        """Return the variables' values, with NaN where there are none."""
        return self._flatten([np.nan if v.value is None else v.value for v in self.variables])

    def set_solution(self, solution: Array) -> None:
        """Give the variables these values, even outside their bounds."""
        start = 0
        for variable in self.variables:
            value = np.zeros(variable.shape)
            is_free = _find_free_entries(variable)
            value[is_free] = solution[start : (start := start + np.count_nonzero(is_free))]
            variable.save_value(value if is_free.all() else np.where(is_free, value, value.T))

    @contextmanager
    def preserve_values(self) -> Iterator[None]:
        """Restore the variables' values on exit."""
        values = [variable.value for variable in self.variables]
        try:
            yield
        finally:
            for variable, value in zip(self.variables, values, strict=True):
                variable.save_value(value)

    def evaluate_steps(
        self, evaluate: Callable[[], Array], solution: Array, steps: Array
    ) -> tuple[Array, Array, Array]:
        """Return values at the solution, and their changes on a step back and a step forward.

        The changes have a column for each coordinate, and are not finite outside the domain.
        """

        def evaluate_at(index: int, step: float) -> Array:
            point = solution.copy()
            point[index] += step
            self.set_solution(point)
            return np.ravel(evaluate())

        with self.preserve_values(), np.errstate(all="ignore"):
            values = evaluate_at(0, 0)
            backward = np.array([evaluate_at(j, -step) - values for j, step in enumerate(steps)])
            forward = np.array([evaluate_at(j, step) - values for j, step in enumerate(steps)])
        return values, backward.T, forward.T

    def certify(
        self,
        rows: Array,
        weights: Array,
        solution: Array,
        multipliers: Multipliers,
        steps: Array,
        corrupted_count: int,
    ) -> tuple[ProgramCertificate, float, Verification]:
        """Return the certificate, the objective, and checks of feasibility and optimality."""
        losses, used_weights = self.loss(rows[weights > 0]), weights[weights > 0]
        values, backward, forward = self.evaluate_steps(
            lambda: np.append(losses.value, self._evaluate_penalties(multipliers)), solution, steps
        )
        count = len(used_weights)
        factors = np.append(used_weights, np.ones(len(values) - count))
        objective = float(factors[: count + 1] @ values[: count + 1])
        with np.errstate(invalid="ignore"):
            slopes, widths = (forward - backward) / (2 * steps), (forward + backward) / (2 * steps)
        # Beside the edge of a domain a slope has no bound.
        widths = np.where(np.isfinite(widths), np.abs(widths), np.inf)
        slopes[np.isinf(widths)] = 0
        spread = compute_largest_moment(
            slopes[:count] - used_weights @ slopes[:count], used_weights
        )
        spread += compute_largest_moment(widths[:count], used_weights)

        # The multiplier of a variable's own bound is the slope that points beyond it.
        gradient = factors @ slopes
        lower, upper = (
            self._flatten([variable.get_bounds()[side] for variable in self.variables])
            for side in range(2)
        )
        distances = np.where(gradient > 0, solution - lower, upper - solution)
        bound_slopes = np.where(distances < steps, gradient, 0)
        gap = np.abs(bound_slopes) @ np.minimum(distances, steps) - values[count + 1 :].sum()
        residual = compute_norm(np.abs(gradient - bound_slopes) + factors @ widths)
        certificate = ProgramCertificate(
            weights, corrupted_count, spread, residual, max(float(gap), 0), compute_digest(rows)
        )

        changes = np.stack([backward, forward])
        is_feasible = np.stack([solution - steps >= lower, solution + steps <= upper])
        is_feasible &= np.isfinite(changes).all(axis=1)
        changes = np.where(is_feasible[:, None], changes, 0)
        descent, change = -(factors @ changes).min(), (factors @ np.abs(changes)).max()
        noise = _SOLVER_TOLERANCE * (factors @ np.abs(values))
        checks = Verification.of(
            "no step along a coordinate lowers the Lagrangian",
            descent <= _DESCENT_TOLERANCE * change + noise,
            f"the largest decrease is {descent:.3g}, of a change of {change:.3g}",
        )
        checks += Verification.of("complementary slackness", gap <= change + noise, f"{gap:.3g}")
        is_bounded = np.maximum(lower - solution, solution - upper) <= _compute_tolerance(
            [solution]
        )
        checks += Verification.of("the variables are within their bounds", is_bounded.all())
        return certificate, objective, checks + self._check_constraints(solution, multipliers)

    def _evaluate_penalties(self, multipliers: Multipliers) -> list[float]:
        """Return the regulariser, and then each constraint's term in the Lagrangian."""
        import cvxpy as cp

        terms = [np.sum(self.regularizer.value)]
        upper_bounds = cp.constraints.Inequality, cp.constraints.Equality, cp.Zero, cp.NonPos
        for constraint, duals in zip(self.constraints, multipliers, strict=True):
            is_upper_bound = isinstance(constraint, upper_bounds)
            parts = [constraint.expr] if is_upper_bound else constraint.args
            pairs = zip(parts, duals, strict=True)
            pairing = sum(np.vdot(to_dense(part.value), dual) for part, dual in pairs)
            terms.append(pairing if is_upper_bound else -pairing)
        return terms

    def _check_constraints(self, solution: Array, multipliers: Multipliers) -> Verification:
        import cvxpy as cp

        is_primal_feasible = is_dual_feasible = True
        with self.preserve_values(), np.errstate(all="ignore"):
            self.set_solution(solution)
            for constraint, duals in zip(self.constraints, multipliers, strict=True):
                is_primal_feasible &= _is_satisfied(constraint)
                if isinstance(constraint, cp.constraints.Cone):
                    pairs = zip(duals, constraint.args, strict=True)
                    constants = [cp.Constant(dual.reshape(side.shape)) for dual, side in pairs]
                    is_dual_feasible &= _is_satisfied(constraint._dual_cone(*constants))
                elif not isinstance(constraint, cp.constraints.Equality | cp.Zero):
                    is_dual_feasible &= -duals[0].min() <= _compute_tolerance(duals)
        checks = Verification.of("the solution meets the constraints", is_primal_feasible)
        return checks + Verification.of("the multipliers are in the dual cones", is_dual_feasible)

    def _flatten(self, values: Sequence[Array | float]) -> Array:
        pairs = zip(self.variables, values, strict=True)
        return np.concatenate(
            [np.broadcast_to(x, v.shape)[_find_free_entries(v)] for v, x in pairs]
        )


def _find_free_entries(variable: cp.Variable) -> Array:
    """Return a mask of all entries, or of the upper triangle of a symmetric variable."""
    is_free = np.ones(variable.shape, bool)
    return np.triu(is_free) if variable.attributes["symmetric"] else is_free


def _is_satisfied(constraint: cp.Constraint) -> bool:
    """Return whether a constraint holds at the variables' values, with no solver."""
    import cvxpy as cp

    sides = [to_dense(side.value) for side in constraint.args]
    tolerance = _compute_tolerance(sides)
    # CVXPY would solve a projection problem for the residuals of the first three cones.
    match constraint:
        case cp.ExpCone():
            cone_type, exponents = "exponential", [0, 0, 0]
        case cp.PowCone3D(alpha=alpha):
            cone_type, exponents = "power", [alpha.value, 1 - alpha.value, 0]
        case cp.PowConeND(alpha=alpha, axis=axis):
            cone_type, exponents = "power", [*np.moveaxis(alpha.value, axis, 0), 0]
            sides = [*np.moveaxis(sides[0], axis, 0), sides[1]]
        case _:
            return bool(np.max(constraint.violation()) <= tolerance)
    slacks, powers = np.reshape(np.broadcast_arrays(*sides, *exponents), (2, len(sides), -1)).mT
    tolerances = np.full(len(sides), tolerance)
    return all(is_in_cone(cone_type, s, tolerances, p) for s, p in zip(slacks, powers, strict=True))


def _compute_tolerance(values: Sequence[Array]) -> float:
    return float(_SOLVER_TOLERANCE * (1 + max(np.abs(value).max() for value in values)))
