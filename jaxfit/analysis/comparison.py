"""Evidence for choosing between models: cross-validation, nesting and the F-test."""

from typing import NamedTuple

import numpy as np

from jaxfit.data.inputs import Observations
from jaxfit.errors import InputError, ModelError
from jaxfit.fitting.pipeline import fit_lanes
from jaxfit.fitting.single import Fit, fit_one
from jaxfit.models import BUILT_IN, SUITS
from jaxfit.models.model import Model
from jaxfit.problem.problem import Problem
from jaxfit.search.survey import Survey
from jaxfit.solvers.objective import map_rows


class FTest(NamedTuple):
    """Where the variance is known, it is a likelihood-ratio test, and `dof[1]` is infinite."""

    statistic: float
    p_value: float
    dof: tuple[float, float]


def f_test(
    simple_cost: float, simple_dof: float, cost: float, dof: float, known_variance: bool
) -> FTest:
    from scipy.special import chdtrc, fdtrc

    extra = simple_dof - dof
    with np.errstate(all="ignore"):
        gain = np.float64(max(simple_cost - cost, 0))
        if known_variance:
            return FTest(float(gain / extra), float(chdtrc(extra, gain)), (extra, np.inf))
        statistic = gain / extra / (np.float64(cost) / dof)
    return FTest(float(statistic), float(fdtrc(extra, dof, statistic)), (extra, dof))


def is_nested(simple: Fit, larger: Fit) -> bool:
    """Whether the larger model can draw the simpler one's curve."""
    curve = simple.problem.curve.values(np.asarray(simple.problem.data.x, float), simple.theta)
    problem = larger.problem._replace(loss="squared").with_data(y=curve, scale=None)
    options = larger.task.options._replace(solver="lm", search=True, loss="squared", max_steps=None)
    try:
        imitation = fit_one(
            larger.task._replace(problem=problem, start=larger.theta, options=options)
        ).outcome
    except (InputError, ModelError):
        return False
    return bool(imitation.rss[0] <= 1e-10 * imitation.total[0] + 1e4 * imitation.rounding[0])


def cross_validated_rmse(fit: Fit, folds: int) -> float:
    """The error on held-out rows, weighted like `rmse`. Each refit starts from the full fit."""
    problem, n = fit.problem, int(fit.problem.data.count)
    if problem.data.whiten is not None:
        return np.nan  # Correlated rows can't be held out from each other.
    options = fit.task.options._replace(search=False, max_steps=100, tol=1e-4)
    options = options._replace(solver="lstsq" if options.solver == "lstsq" else "lm")
    fold = np.empty(n, int)
    fold[np.lexsort((problem.data.y, *problem.data.x))] = (
        np.arange(n) % folds
    )  # so each spans the range
    weight, total = (
        np.broadcast_to(1.0 if problem.data.weight is None else problem.data.weight, n),
        0.0,
    )
    for held in (fold == k for k in range(min(folds, n))):
        theta = fit_lanes(_without(problem, held), fit.theta[None], options).outcome.theta[0]
        with np.errstate(all="ignore"):
            fitted = problem.curve.values(np.asarray(problem.data.x, float), theta)
            total += (((problem.data.y - fitted) * weight)[held] ** 2).sum()
    return float(np.sqrt(total / n))


def _without(problem: Problem, held: np.ndarray) -> Problem:
    data = problem.data
    if not problem.curve.pointwise and not problem.curve.numerical:
        return problem.with_data(weight=~held * (1.0 if data.weight is None else data.weight))
    return problem._replace(
        data=map_rows(lambda a: a[..., ~held], data)._replace(count=int((~held).sum()))
    )


def suitable_models(observed: Observations) -> list[Model]:
    """The built-ins whose domain and general shape match the data."""
    data, n = observed.data, int(observed.data.count)
    if len(data.x) != 1:
        raise InputError("With several predictors, list the models to compare.")
    survey = Survey(Problem(None, data), np.asarray(data.y, float))  # type: ignore[arg-type]
    smooth = np.array([part.mean() for part in np.array_split(survey.signal[0], min(n, 40))])
    span, ends = np.ptp(smooth), smooth[[0, -1]]
    peak = max(smooth.max() - ends.max(), ends.min() - smooth.min()) > 0.3 * span
    crossings = np.count_nonzero(
        np.diff(np.sign(survey.centred[0][abs(survey.centred[0]) > 0.5 * survey.centred.std()]))
    )
    traits = {"any", *(["peak"] if peak else ["trend"])}
    if crossings >= 3 and survey.has_wave[0]:
        traits.add("wave")
    if "trend" in traits and data.x.min() >= 0:
        traits |= {"from zero", *(["positive"] if data.x.min() > 0 else [])}
    models = [BUILT_IN[name] for name, trait in SUITS.items() if trait in traits]
    models += [BUILT_IN[name] + BUILT_IN["constant"] for name in ("gaussian", "lorentzian") if peak]
    return [model for model in models if len(model.param_names) <= max(n - 3, 2)]
