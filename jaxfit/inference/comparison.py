"""Evidence for choosing between models: cross-validation, nesting and F-tests."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.errors import InputError
from jaxfit.inference.sandwich import apply_loss_weights
from jaxfit.inference.statistics import rank_of
from jaxfit.models import BUILT_IN, SUITS, Model
from jaxfit.pipeline.lanes import fit_lanes
from jaxfit.pipeline.options import Options
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import LEAST_SQUARES
from jaxfit.search.survey import Survey
from jaxfit.tolerances import EXACT

_IMITATED = 1e-10  # of a curve's variance; a model that leaves less can draw it
# The parameters that must be positive for a built-in to be what its name says.
_POSITIVE = {
    **dict.fromkeys(("exponential_decay", "exponential_growth"), ("k",)),
    **dict.fromkeys(("saturating_exponential", "damped_sine"), ("k",)),
    "double_exponential": ("k1", "k2"),
    "stretched_exponential": ("tau", "beta"),
    "michaelis_menten": ("km",),
    "arrhenius": ("ea",),
}
_PLAINLY = 2.0  # standard errors; nearer to zero than this, a value has no sign
_FOLD_VALUES = 1 << 22  # in the folds that are fitted at once


class FTest(NamedTuple):
    """Where the variance is known, it is a likelihood-ratio test, and `dof[1]` is infinite."""

    statistic: float
    p_value: float
    dof: tuple[float, float]


def f_test(
    simple_cost: float, simple_dof: float, cost: float, dof: float, known_variance: bool
) -> FTest:
    """F = (the fall in cost per extra parameter) / (the larger model's cost / its dof)."""
    from scipy.special import chdtrc, fdtrc

    extra = simple_dof - dof
    with np.errstate(all="ignore"):
        gain = np.float64(max(simple_cost - cost, 0))
        if known_variance:
            return FTest(float(gain / extra), float(chdtrc(extra, gain)), (extra, np.inf))
        statistic = gain / extra / (np.float64(cost) / dof)
    return FTest(float(statistic), float(fdtrc(extra, dof, statistic)), (extra, dof))


@np.errstate(all="ignore")
def lack_of_fit(fit: Fit) -> FTest:
    """The residuals' means at each x, against their scatter about those (Fisher, 1922)."""
    problem, theta = fit.problem.on_host(), fit.fits.theta
    data, live = problem.data, problem.data.live()[0]
    if problem.measured.is_correlated or data.x_sigma is not None or problem.likelihood.is_censored:
        raise InputError(
            "lack_of_fit needs independent, measured replicates at exact x: no x_sigma, covariance "
            "matrix, correlation or censoring."
        )
    fitted = problem.measured.values(theta)
    excess, gain = problem.likelihood.standardised(fitted, data.y, data.weights)
    excess = apply_loss_weights(problem, excess)  # An outlier would pass for pure error.
    excess, gain = (array[0, live] for array in np.broadcast_arrays(excess, gain))
    places = np.unique(data.x[0][:, live], axis=1, return_inverse=True)[1].ravel()
    count, rank = int(np.max(places)) + 1, float(rank_of(fit)[0])
    if count == len(places):
        raise InputError("lack_of_fit needs replicates, and no value of x is repeated.")
    if count <= rank:
        raise InputError(
            f"lack_of_fit needs more distinct values of x ({count}) than parameters ({rank:g})."
        )
    means = np.bincount(places, gain * excess) / np.bincount(places, gain**2)
    pure = ((excess - gain * means[places]) ** 2).sum()
    dof = float(len(places) - count)
    return f_test(excess @ excess, len(places) - rank, pure, dof, known_variance=False)


def is_nested(simple: Fit, larger: Fit) -> bool:
    """Whether the larger model can draw the simpler one's curve."""
    curve = simple.problem.curve.values(np.asarray(simple.problem.data.x, float), simple.fits.theta)
    problem = larger.task.problem.with_likelihood(LEAST_SQUARES).with_data(y=curve, scale=None)
    options = Options(solver="lm", search=True)
    imitation = fit_lanes(problem.but(priors=None), larger.fits.theta, options, detail=True)
    return bool(imitation.rss <= _IMITATED * imitation.total + EXACT * imitation.rounding)


def cross_validated_rmse(fit: Fit, folds: int) -> float:
    """The error on held-out points, weighted like `rmse`. Each refit starts from the full fit."""
    problem, outputs = fit.task.problem.on_host(), fit.plan.layout.outputs
    data, live = problem.data, problem.data.live()
    if fit.problem.measured.is_correlated:
        return np.nan  # Correlated rows can't be held out from each other.
    options = fit.plan.options.but(search=False, max_steps=100, tol=1e-4)
    options = options if options.solver in ("auto", "lstsq") else options.but(solver="lm")
    points, used = outputs.points(data.x[0]), live.reshape(outputs.count, -1).any(0)
    order = np.lexsort((data.y[0, : len(used)], *points, ~used))
    fold = np.tile(np.argsort(order) % folds, outputs.count)  # so that each spans the range
    is_counts = problem.likelihood.is_discrete  # whose rss isn't scaled by the variance
    scored = problem.with_likelihood(LEAST_SQUARES) if is_counts else fit.problem
    numbers, total = np.arange(min(folds, used.sum())), 0.0
    for some in np.array_split(
        numbers, min(len(numbers), -(-len(numbers) * fold.size // _FOLD_VALUES))
    ):
        held = fold == some[:, None]
        rest = problem.with_data(weight=data.reweighted(1.0 * ~held).weight)
        refits = fit_lanes(rest, np.repeat(fit.fits.theta, len(some), 0), options)
        total += (scored.residuals(refits.theta)[held] ** 2).sum()
    return float(np.sqrt(total / live.sum()))


def find_misnomers(
    model: Model, params: Mapping[str, ArrayLike], stderr: Mapping[str, ArrayLike]
) -> dict[str, np.ndarray]:
    """For each parameter that a built-in's name makes positive, which fits plainly don't."""
    is_built_in = model.name in _POSITIVE and model.equation == BUILT_IN[model.name].equation
    names = _POSITIVE[model.name] if is_built_in else ()
    return {n: np.asarray(params[n]) < -_PLAINLY * np.asarray(stderr[n]) for n in names}


def find_suitable_models(data: Data[np.ndarray]) -> list[Model]:
    """The built-ins whose domain and general shape match one curve."""
    if data.x.shape[1] != 1:
        raise InputError("With several predictors or outputs, list the models to compare.")
    live = data.live()[0]
    x, y, n = data.x[..., live], np.asarray(data.y[:, live], float), int(live.sum())
    survey = Survey(Data(x, y, np.array([n])), y)
    smooth = np.array([part.mean() for part in np.array_split(survey.signal[0], min(n, 40))])
    span, ends = np.ptp(smooth), smooth[[0, -1]]
    peak = max(smooth.max() - ends.max(), ends.min() - smooth.min()) > 0.3 * span
    crossings = np.count_nonzero(
        np.diff(np.sign(survey.centred[0][abs(survey.centred[0]) > 0.5 * survey.centred.std()]))
    )
    traits = {"any", *(["peak"] if peak else ["trend"])}
    if crossings >= 3 and survey.has_wave()[0]:
        traits.add("wave")
    if "trend" in traits and x.min() >= 0:
        traits |= {"from zero", *(["positive"] if x.min() > 0 else [])}
    models = [BUILT_IN[name] for name, trait in SUITS.items() if trait in traits]
    models += [BUILT_IN["exponential_growth"]] * (not peak)
    models += [BUILT_IN[name] + BUILT_IN["constant"] for name in ("gaussian", "lorentzian") if peak]
    return [model for model in models if len(model.param_names) <= max(n - 3, 2)]
