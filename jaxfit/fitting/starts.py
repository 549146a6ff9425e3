"""Before a solver runs: which one it is, and where it starts."""

import numpy as np

from jaxfit.errors import InputError, ModelError
from jaxfit.fitting.options import Options
from jaxfit.fitting.verdict import free_parameters
from jaxfit.models.model import Bound
from jaxfit.problem.problem import Problem
from jaxfit.search.search import guess, search
from jaxfit.solvers.descent import Descent


def with_solver(options: Options, bound: Bound, problem: Problem) -> Options:
    """Settle what "auto" means for this problem, and check that the solver can take it."""
    data, curve, solver = problem.data, problem.curve, options.solver
    if data.x_sigma is not None and not (curve.pointwise or curve.numerical):
        raise ModelError("x_sigma needs a model whose value in each row depends on that row alone.")
    if getattr(solver, "batch_size", None) and not (curve.pointwise and data.whiten is None):
        raise InputError("batch_size needs a traced, row-by-row model and no covariance matrix.")
    if solver not in ("auto", "lstsq"):
        return options
    if solver == "auto" and data.lower is None and not all(curve.linear):
        return options._replace(solver="lm")

    curved, obstacle = nonlinear_parameters(problem), _beyond_lstsq(problem)
    if solver == "auto":
        iterative = curved.any() or obstacle or curve.numerical
        return options._replace(solver="lm" if iterative else "lstsq")
    if curved.any():
        names = ", ".join(np.array(bound.parameters.labels)[curved][:10])
        raise ModelError(
            "lstsq needs a model that is linear in its parameters, and this one is "
            f'nonlinear in {names}. Use solver="lm".'
        )
    if obstacle:
        raise InputError(f'lstsq can\'t honour {obstacle}. Use solver="lm".')
    return options


def _beyond_lstsq(problem: Problem) -> str | None:
    if problem.loss != "squared":
        return f"the {problem.loss} loss"
    if problem.data.x_sigma is not None:
        return "x_sigma"
    limited = free_parameters(problem) & np.isfinite(np.array(problem.bounds()))
    return "bounds" if limited.any() else None


def nonlinear_parameters(problem: Problem) -> np.ndarray:
    """Those that are free in any lane, and that no closed form gives."""
    return np.logical_not(problem.curve.linear) & np.atleast_2d(free_parameters(problem)).any(0)


def first_start(
    problem: Problem, start: np.ndarray, options: Options
) -> tuple[np.ndarray, np.ndarray | None]:
    """Fill in what is missing from `start`. A search gives the first lane's runners-up too."""
    lower, upper = problem.bounds()
    missing, zeros = np.isnan(start), np.broadcast_to(np.clip(0, lower, upper), start.shape)
    if options.solver == "lstsq":
        return zeros, None
    if not nonlinear_parameters(problem).any() and problem.loss != "poisson":
        return np.where(missing, zeros, start), None
    if isinstance(options.solver, Descent):
        guessed = np.where(missing, guess(problem, start, options.seed), start)
        return feasible(problem, guessed), None
    if options.search is False:
        return np.where(missing, np.clip(1, lower, upper), start), None
    found = search(problem, start, options.seed)
    return feasible(problem, found[:, 0]), found[0, 1:]


def feasible(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Where a least-squares start gives a negative Poisson mean, raise its linear parameters."""
    if problem.loss != "poisson":
        return theta
    means = problem.curve.values(np.asarray(problem.data.x, float), theta)
    raised = (means <= 0).any(-1, keepdims=True) & np.array(problem.curve.linear)
    return np.clip(np.where(raised, abs(theta), theta), *problem.bounds())
