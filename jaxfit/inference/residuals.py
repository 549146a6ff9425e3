"""What one fit's residuals say of its model and of its noise."""

import numpy as np

from jaxfit.errors import InputError
from jaxfit.inference.comparison import FTest, f_test
from jaxfit.inference.sandwich import apply_loss_weights, measure_influence
from jaxfit.inference.statistics import deviance, rank_of
from jaxfit.pipeline.tasks import Fit
from jaxfit.search.survey import Survey
from jaxfit.tolerances import FAINT

_PATTERNED = 6.2  # over sqrt(n): how far below 2 chance takes Durbin-Watson once in a thousand fits
_PLAIN = 3.1  # standard deviations of a correlation, which chance passes once in 500 fits
_UNEVEN = 2  # the ratio of the noise in two thirds of the rows, past which intervals suffer
_FEWEST_ROWS, _MOST_RANKED = 12, 4096
_OVERDISPERSED = 1.3  # times the known variance, past which a 95% interval covers under 92%


def _are_readable(fit: Fit) -> bool:
    """Whether they are more than rounding, and not too many to look through."""
    return bool(fit.fits.rss[0] > FAINT * fit.fits.rounding[0]) and not fit.problem.is_long


def pattern(fit: Fit) -> float | None:
    """The Durbin-Watson statistic, if neighbouring residuals are clearly alike."""
    if not _are_readable(fit):
        return None
    residuals, live = fit.problem.residuals(fit.fits.theta), fit.problem.data.live()
    orders = [residuals[live]]
    if fit.plan.layout.outputs.count == 1:
        orders.append(Survey(fit.problem.data, residuals).signal[0, : live.sum()])
    statistic = min((np.diff(r) ** 2).sum() / (r @ r) for r in orders)
    return float(statistic) if statistic < min(1, 2 - _PATTERNED / np.sqrt(live.sum())) else None


@np.errstate(all="ignore")
def unevenness(fit: Fit) -> float | None:
    """How many times larger the noise is in one third of the rows, if it plainly follows a trend.

    The rows are taken in order of the curve's size, of each predictor, and of each output's noise.
    """
    problem, theta = fit.problem, fit.fits.theta
    rows = np.flatnonzero(problem.data.live()[0])
    if problem.likelihood.is_discrete or len(rows) < _FEWEST_ROWS or not _are_readable(fit):
        return None
    rows = np.random.default_rng(0).permutation(rows)[:_MOST_RANKED]  # which breaks ties too
    seen, x = measure_influence(fit), np.asarray(problem.data.x[0], float)
    sizes = abs(apply_loss_weights(problem, seen.residuals / np.sqrt(seen.one_less_leverage)))[
        0, rows
    ]
    keys = [abs(problem.curve.values(x, theta[0]))[rows], *x[:, rows]]
    if fit.plan.layout.outputs.count > 1:
        runs = keys[-1].astype(int)
        keys[-1] = (np.bincount(runs, sizes) / np.bincount(runs))[runs]
    roots, third, ratios = sizes ** (2 / 3), len(rows) // 3, [1.0]  # The roots are nearly normal.
    for key in keys:
        order = key.argsort(kind="stable")
        trend = np.fmax.reduce(abs(np.corrcoef([roots, key, order.argsort()])[0, 1:]))
        if np.arctanh(trend) * np.sqrt(len(rows) - 3) > _PLAIN:
            ratio = np.linalg.norm(sizes[order[-third:]]) / np.linalg.norm(sizes[order[:third]])
            ratios += [ratio, 1 / ratio]
    return float(max(ratios)) if max(ratios) > _UNEVEN else None


def overdispersion(fit: Fit) -> float | None:
    """The variance over what is known of it, if it is plainly too large."""
    from scipy.special import chdtrc

    problem, fits = fit.problem, fit.fits
    if not problem.likelihood.known_variance or problem.likelihood.loss is not None:
        return None
    cost, dof = float(deviance(fit)[0]), float(fits.used[0] - rank_of(fit)[0])
    # Pearson's sum is wild for sparse counts, and the deviance biased, so both must agree.
    cost = (
        min(cost, (problem.residuals(fits.theta) ** 2).sum())
        if problem.likelihood.is_discrete
        else cost
    )
    is_plain = dof > 0 and cost > _OVERDISPERSED * dof and chdtrc(dof, cost) < 1e-3
    return cost / dof if is_plain else None


@np.errstate(all="ignore")
def lack_of_fit(fit: Fit) -> FTest:
    """The residuals' means at each x, against their scatter about those means."""
    problem, theta = fit.problem.on_host(), fit.fits.theta
    data, live = problem.data, problem.data.live()[0]
    if data.whiten is not None or data.x_sigma is not None:
        raise InputError(
            "lack_of_fit needs independent replicates at exact x: no x_sigma or covariance matrix."
        )
    weight = np.ones(1) if data.weight is None else data.weight
    excess, gain = problem.likelihood.standardised(
        problem.curve.values(data.x, theta), data.y, weight
    )
    excess = apply_loss_weights(problem, excess)  # An outlier would pass for pure error.
    excess, gain = (array[0, live] for array in np.broadcast_arrays(excess, gain))
    places = np.unique(data.x[0][:, live], axis=1, return_inverse=True)[1].ravel()
    count, rank = places.max() + 1, float(rank_of(fit)[0])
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
