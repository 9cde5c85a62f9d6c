import pickle
from dataclasses import replace

import numpy as np
import pytest

import sdpmean as sm
from sdpmean.problems import BlendProblem, MedianProblem, PairProblem, Solution, WeightsProblem
from sdpmean.solvers import Cvxpy, Native, Solver, available, resolve_solver
from tests.references import BLOCK_METHODS, MEAN_METHODS, joint, norm


class CountingSolver:
    def __init__(self):
        self.calls = 0

    def solve(self, problem):
        self.calls += 1
        return Native().solve(problem)


class WrongWitnessSolver:
    """Reports success, with witnesses of the right shape and the wrong values."""

    def solve(self, problem):
        solution = Native().solve(problem)
        primal, dual = (
            None if w is None else np.ones_like(w) for w in (solution.primal, solution.dual)
        )
        return Solution(primal, dual, status="optimal")


@pytest.mark.parametrize("method", [sm.estimate, sm.geometric_median, *BLOCK_METHODS])
def test_estimators_custom_solver_is_used(X, method):
    solver = CountingSolver()
    assert isinstance(solver, Solver)
    fit = method(X, solver=solver)
    assert solver.calls
    assert fit.info.solver == fit.info["solver"] == "CountingSolver"
    np.testing.assert_allclose(fit.location, method(X).location, atol=1e-8)


@pytest.mark.parametrize("method", [sm.estimate, sm.geometric_median, joint, *BLOCK_METHODS])
def test_estimators_false_optimal_status_raises(X, method):
    with pytest.raises(sm.SolverError, match=r"no verified answer.*optimal.*try solver="):
        method(X, solver=WrongWitnessSolver())


def test_solver_error_unfinished_solve_has_best_iterate(rng):
    points = rng.normal(size=(30, 8))
    with pytest.raises(sm.SolverError, match="iteration limit") as caught:
        sm.certify(points, np.zeros(8), solver=Native(max_iter=2))
    assert pickle.loads(pickle.dumps(caught.value)).best.verify(points)
    with pytest.raises(sm.SolverError):
        sm.certify(points, np.zeros(8), solver=Cvxpy("SCS", max_iters=2))
    with pytest.raises(sm.SolverError) as caught:
        sm.geometric_median(points, solver=Native(max_iter=1))
    assert norm(caught.value.best) < 2


def test_certify_tighter_tolerance_is_met(rng):
    certificate = sm.certify(rng.normal(size=(30, 8)), np.zeros(8), solver=Native(tol=1e-5))
    assert certificate.lower_bound > (1 - 2e-5) * certificate.radius


def test_resolve_solver_unusable_option_raises(X):
    assert {"native", "SCS", "CLARABEL", "HIGHS"} <= set(available())
    with pytest.raises(ValueError, match="HIGHS cannot take"):
        sm.sdp_mean(X, solver="highs")
    with pytest.raises(ValueError, match="'nonesuch' is unknown"):
        sm.estimate(X, solver="nonesuch")
    with pytest.raises(TypeError, match="solver must be"):
        sm.estimate(X, solver=Native)


def test_mosek_agrees_or_reports_missing_licence(X):
    mosek = pytest.importorskip("mosek")
    assert all(method(X).info.solver != "MOSEK" for method in (joint, *MEAN_METHODS))
    parameters = {"MSK_IPAR_INTPNT_MAX_ITERATIONS": 200}
    solver = Cvxpy("MOSEK", mosek_params=parameters)
    try:
        with mosek.Env() as environment:
            environment.checkoutlicense(mosek.feature.pts)
    except mosek.Error:
        with pytest.raises(sm.SolverError, match=r"MOSEK failed.*licence"):
            sm.estimate(X, solver=solver)
    else:
        radius = sm.estimate(X, solver=solver).certificate.radius
        assert radius == pytest.approx(sm.estimate(X).certificate.radius, rel=5e-3)
    assert parameters == {"MSK_IPAR_INTPNT_MAX_ITERATIONS": 200}


@pytest.mark.parametrize("method", [sm.estimate, sm.geometric_median, *BLOCK_METHODS])
def test_estimators_native_subclass_is_called(X, method):
    problems = []

    class RecordingNative(Native):
        def solve(self, problem):
            problems.append(problem)
            return super().solve(problem)

    np.testing.assert_allclose(
        method(X, solver=RecordingNative()).location, method(X).location, atol=1e-8
    )
    assert problems


def test_pair_sdp_suboptimal_weights_raise(X):
    class UniformPairSolver:
        def solve(self, problem):
            if not isinstance(problem, PairProblem):
                return Native().solve(problem)
            solution, k = Cvxpy("SCS").solve(problem), len(problem.points)
            return replace(solution, primal=np.full((k, k), (1 - problem.share) ** 2))

    with pytest.raises(sm.SolverError, match="bounds on the top eigenvalue differ"):
        joint(X, blocks=15, solver=UniformPairSolver())


BLEND = BlendProblem(np.eye(2), np.zeros(2))


class MedianOnlySolver(CountingSolver):
    def supports(self, problem):
        return isinstance(problem, MedianProblem)


class RaisingSolver:
    def solve(self, problem):
        raise ValueError("operands could not be broadcast")


def test_dispatcher_declined_problem_goes_to_native(X):
    backend = MedianOnlySolver()
    solver = resolve_solver(backend)
    blend = solver.solve(BLEND)
    median = solver.solve(MedianProblem(X, np.ones(len(X)), 1e-9))
    np.testing.assert_allclose(blend.primal, 0.5)
    assert backend.calls == 1
    assert solver.usage == {"BlendProblem": "native", "MedianProblem": "MedianOnlySolver"}
    assert solver.iterations == blend.iterations + median.iterations > 0
    assert not solver.is_default
    assert resolve_solver("auto").is_default


def test_dispatcher_declined_required_problem_raises(X):
    with pytest.raises(
        ValueError, match="MedianOnlySolver does not support this CentralityProblem"
    ):
        sm.sdp_mean(X, solver=MedianOnlySolver())


def test_dispatcher_error_with_supports_propagates():
    backend = RaisingSolver()
    backend.supports = lambda _: True
    with pytest.raises(ValueError, match="broadcast"):
        resolve_solver(backend).solve(BLEND)


def test_dispatcher_error_without_supports_warns_unless_required():
    solver = resolve_solver(RaisingSolver())
    with pytest.warns(UserWarning, match="broadcast.*supports"):
        solver.solve(BLEND)
    assert solver.usage == {"BlendProblem": "native"}
    with pytest.raises(ValueError, match="broadcast"):
        resolve_solver(RaisingSolver(), (BlendProblem,)).solve(BLEND)


def test_dispatcher_large_auxiliary_problem_lists_both_solvers(rng):
    solver = resolve_solver("SCS", (WeightsProblem,))
    for count in (20, 5000, 20):
        solver.solve(WeightsProblem(rng.normal(size=(count, 3)), np.ones(count), tol=0.1))
    assert solver.usage == {"WeightsProblem": "SCS, native"}


def test_sdp_mean_custom_solver_gets_starting_point_and_proof(X):
    kinds = set()

    class RecordingSolver:
        def solve(self, problem):
            kinds.add(type(problem).__name__)
            return Native().solve(problem)

    sm.sdp_mean(X, contamination=0.02, solver=RecordingSolver()).error_bound(trace=12)
    assert kinds == {"MedianProblem", "CentralityProblem", "WeightsProblem"}


def test_geometric_median_solve_batch_is_used_and_checked(rng):
    class BatchSolver(RaisingSolver):
        def __init__(self, shift):
            self.shift = shift

        def solve_batch(self, stack):
            return Solution(Native().solve_batch(stack).primal + self.shift)

    stack = rng.normal(size=(6, 20, 3))
    stack[2, 4, 1] = np.nan
    fit = sm.geometric_median(stack, solver=BatchSolver(1e-4), nan_policy="omit")
    np.testing.assert_allclose(fit, sm.geometric_median(stack, nan_policy="omit"), atol=1e-9)
    with pytest.raises(sm.SolverError, match="residual at its point"):
        sm.geometric_median(stack, solver=BatchSolver(1.0), nan_policy="omit")
    with pytest.raises(sm.SolverError, match=r"no finite points of shape \(6, 3\)"):
        sm.geometric_median(stack, solver=BatchSolver(np.nan), nan_policy="omit")
