"""Doubts about the declared noise: which flags a fit's residuals raise, and what to say of them.

The solvers leave the scores of `solvers.diagnostics` in each outcome. A flag is raised on about
1% of the fits whose noise is as declared, or 1.5% for the correlation of a short curve.
"""

from collections.abc import Iterable
from functools import lru_cache, reduce
from operator import gt, or_
from statistics import NormalDist

import numpy as np

from jaxfit.pipeline.fits import Flag, where
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.problem.problem import Independent
from jaxfit.records import box, is_any, take, unbox
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.diagnostics import expect_smoothness
from jaxfit.tolerances import EXACT

_CORRELATE = ' Fit with correlation="ar1" to model that.'
_LEVEL = 0.01
_ONE_SIDED = NormalDist().inv_cdf(1 - _LEVEL)
_SHORT = 60  # rows; fewer often hide a correlation that halves the errors, so their level is higher
_LENIENT = NormalDist().inv_cdf(1 - 1.5 * _LEVEL)
_STRICT = NormalDist().inv_cdf(1 - _LEVEL / 10)  # for a test that heavy tails would raise
_BOWL_SHARE = 0.2  # of the level, for the squares of the predictors, which noise seldom follows
_FEWEST_DOF = 0.3  # below this, the cube root of a chi-square is far from normal
_ROBUST_EFFICIENCY = 0.6  # of a robust estimate of the variance, beside the rss
_ROBUST_ALLOWANCE = 1.1  # the variance that a robust loss's tuning and a few outliers may add
_MOST_BIAS = 0.7  # of a score, per parameter over sqrt(rows); pooling curves doesn't shrink it
_UNEVEN = 0.1  # the log of mean over typical variance: two curves' noise is then 1.6 to 1


def doubt_flags(problem: Independent, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """Unboxed. The problem is as it was solved, with any weights that were estimated."""
    if outcome.serial is None:
        return np.zeros(len(outcome.cost), int)
    (serial,) = unbox(outcome.serial)
    if is_any(is_serial := serial > _LENIENT):  # The few lanes that might be get a closer look.
        lanes = np.flatnonzero(is_serial)
        limit, is_serial = _serial_limit(outcome.used[lanes]), np.zeros(len(outcome.used), bool)
        is_serial[lanes] = _allow_for_roughness(problem, outcome, lanes) > limit
        (is_serial,) = unbox(is_serial)
    flags = where(is_serial, Flag.CORRELATED_RESIDUALS)
    if (trends := _trends(problem, outcome)) is not None:
        scores = trends.tolist()[0] if len(trends) == 1 else trends.T
        is_plain = map(gt, map(abs, scores), _trend_limits(len(scores)))
        flags |= where(reduce(or_, is_plain), Flag.UNEVEN_NOISE)
    if problem.likelihood.known_variance:
        score = _score_chi_square(*unbox(*_chi_square(problem, outcome)))
        flags |= where(score > _ONE_SIDED, Flag.OVERDISPERSED)
    return flags


@np.errstate(all="ignore")
def pooled_doubt_flags(pairs: Iterable[tuple[Independent, Outcome[np.ndarray]]]) -> int:
    """For all the curves of a fit with shared parameters, from the means of their scores."""
    serial, trends, chi_squares, costs = [], [], [], []
    for problem, outcome in pairs:
        if outcome.serial is None:
            continue
        lanes, rows = np.isfinite(outcome.cost) & (outcome.used > 0), outcome.used
        bias = _MOST_BIAS * problem.n_free / np.sqrt(rows)
        scores = _allow_for_roughness(problem, outcome, np.arange(len(rows)))
        serial.append(np.stack([rows, bias, scores], 1)[lanes])
        if (scores := _trends(problem, outcome)) is not None:
            trends.append(np.column_stack([rows, bias, scores])[lanes])
        if problem.likelihood.known_variance:
            chi_squares.append(np.stack(_chi_square(problem, outcome), 1)[lanes])
        else:
            dof = rows - problem.n_free
            is_noisy = lanes & (dof > 0) & (outcome.cost > EXACT * outcome.rounding)
            costs.append(np.stack([outcome.cost, dof], 1)[is_noisy])

    flags = 0
    each = np.vstack([np.empty((0, 3)), *serial])
    if _is_plain_in_pool(each, _serial_limit(each[:, 0].max(initial=0)), two_sided=False):
        flags |= Flag.CORRELATED_RESIDUALS
    for columns in {each.shape[1] for each in trends}:
        alike = np.vstack([each for each in trends if each.shape[1] == columns])
        if _is_plain_in_pool(alike, np.array(_trend_limits(columns - 2)), two_sided=True):
            flags |= Flag.UNEVEN_NOISE
    if costs and _is_unequal(*np.vstack(costs).T):
        flags |= Flag.UNEVEN_NOISE
    each = np.vstack([np.empty((0, 2)), *chi_squares])
    if len(each) and _score_chi_square(*each.sum(0)) > _ONE_SIDED * min(len(each), 2) ** 0.5:
        flags |= Flag.OVERDISPERSED
    return int(flags)


def describe_doubts(
    problem: Independent, outcome: Outcome[np.ndarray], flags: int | None = None
) -> list[str]:
    """A sentence for each doubt of one lane: those among `flags`, or else those that it raises."""
    flags, lines = int(box(doubt_flags(problem, outcome))[0]) if flags is None else flags, []
    if flags & Flag.CORRELATED_RESIDUALS:
        lines.append(
            f"The residuals are patterned (lag-1 correlation {outcome.autocorrelation[0]:.2g}): "
            "the model may be missing something, or the noise may be correlated."
            + _CORRELATE
            * _could_be_serial(problem)
        )
    if flags & Flag.UNEVEN_NOISE:
        lines.append(
            f"The noise is uneven: {_describe_trend(problem, outcome)}. "
            'Fit with sigma= or noise= to model that, as in noise="combined".'
        )
    if flags & Flag.OVERDISPERSED:
        chi_square, dof = _chi_square(problem, outcome)
        ratio = chi_square[0] / max(dof[0], _FEWEST_DOF)
        lines.append(
            f"The residuals' variance is {ratio:.3g} times the one assumed: "
            f"check the model, and the size of the noise.{_suggest_for_excess(problem.likelihood)}"
        )
    return lines


def _serial_limit(rows: np.ndarray) -> np.ndarray:
    return _ONE_SIDED - (rows < _SHORT) * (_ONE_SIDED - _LENIENT)


@np.errstate(all="ignore")
def _allow_for_roughness(
    problem: Independent, outcome: Outcome[np.ndarray], lanes: np.ndarray
) -> np.ndarray:
    """These lanes' serial scores, for curves that may be rough, as a coarsely sampled wave is.

    Fitting lowers the residuals' lag-1 correlation by that of each Jacobian column over n. The
    score takes the columns to be smooth. Where that could decide, the curve stands for them.
    """
    assert outcome.serial is not None
    serial, rows, n_free = outcome.serial[lanes], outcome.used[lanes], problem.n_free
    n_free = take(np.atleast_1d(n_free), lanes)
    reach = (n_free - 1) / np.sqrt(rows)  # in the score, of a unit of their correlation
    excess = serial - _serial_limit(rows)
    if len(near := np.flatnonzero((excess > 0) & (excess < 2 * reach))):
        lanes = lanes[near]
        data, share = problem.take(lanes).on_host().data, outcome.rss[lanes] / outcome.total[lanes]
        y = np.where(live := data.live(), data.y, 0)
        y = np.where(live, y - (y.sum(1) / rows[near])[:, None], 0)
        of_y = np.vecdot(y[:, 1:], y[:, :-1]) / np.vecdot(y, y)
        of_curve = (of_y - share * outcome.autocorrelation[lanes]) / (1 - share)
        assumed = expect_smoothness(n_free, rows)[near] * (data.x.shape[1] == 1)
        serial[near] -= reach[near] * np.fmax(assumed - np.maximum(of_curve, -1), 0)
    return serial


def _could_be_serial(problem: Independent) -> bool:
    likelihood = problem.likelihood
    is_normal = not likelihood.is_discrete and not likelihood.is_censored
    return is_normal and not problem.measured.is_correlated and problem.data.x_sigma is None


def _suggest_for_excess(likelihood: Likelihood) -> str:
    if likelihood.family == "poisson":
        return ' Fit with loss="negative_binomial" to model that.'
    return "" if likelihood.is_discrete else " Leave out absolute_sigma to estimate it."


def _describe_trend(problem: Independent, outcome: Outcome[np.ndarray]) -> str:
    if (trends := _trends(problem, outcome)) is not None:
        evidence = abs(trends[0]) / _trend_limits(trends.shape[1])
        key = int(evidence.argmax())
        if evidence[key] > 1:
            along = "the curve" if key == 0 else "x" if len(evidence) == 3 else "a predictor"
            is_rising = trends[0, key] > 0
            if key and key % 2 == 0:
                return f"it is {'least' if is_rising else 'greatest'} in the middle of {along}"
            return f"it {'grows' if is_rising else 'shrinks'} with {along}"
    return "it differs from place to place"


def _trends(problem: Independent, outcome: Outcome[np.ndarray]) -> np.ndarray | None:
    """A covariance matrix mixes the rows, so that a residual has no place on the curve."""
    return outcome.trends if problem.data.whiten is None else None


@lru_cache
def _trend_limits(keys: int) -> list[float]:
    """The level is shared out, by Bonferroni's rule: the curve has as much as all of x."""
    predictors, line_share = keys // 2, (1 - _BOWL_SHARE) / 2
    shares = [line_share, *[line_share / predictors, _BOWL_SHARE / predictors] * predictors]
    return [NormalDist().inv_cdf(1 - _LEVEL * share / 2) for share in shares]


def _chi_square(problem: Independent, outcome: Outcome[np.ndarray]) -> tuple[np.ndarray, ...]:
    """A statistic that is about chi-square if the variance is as given, and its dof."""
    if outcome.pearson is not None and outcome.pearson_dof is not None:
        return outcome.pearson, outcome.pearson_dof
    dof = outcome.used - np.maximum(problem.n_free - problem.n_priors, 0)
    if problem.likelihood.loss is None:
        return outcome.rss, dof
    dof = _ROBUST_EFFICIENCY * dof
    return outcome.dispersion / _ROBUST_ALLOWANCE * dof, dof


def _score_chi_square(chi_square: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """Its cube root is nearly normal (Wilson and Hilferty, 1931)."""
    enough = np.maximum(dof, _FEWEST_DOF)
    variance = 2 / 9 / enough
    return (np.cbrt(1 + (chi_square - dof) / enough) - 1 + variance) / np.sqrt(variance)


def _is_plain_in_pool(curves: np.ndarray, limits: np.ndarray | float, two_sided: bool) -> bool:
    """Each row of `curves` has a count of rows, a bound on its scores' bias, and those scores.

    They are combined as by Stouffer. Two copies of a curve pass just where that curve does.
    """
    if not len(curves):
        return False
    weights = np.sqrt(curves[:, 0]) / np.sqrt(curves[:, 0]).sum()
    bias, means, error = weights @ curves[:, 1], weights @ curves[:, 2:], np.linalg.norm(weights)
    needed = np.minimum(limits, np.maximum(limits * error * 2**0.5, bias + limits * error))
    return bool(((abs(means) if two_sided else means) > needed).any())


def _is_unequal(cost: np.ndarray, dof: np.ndarray) -> bool:
    """Whether some curves are plainly noisier than others, by Bartlett's test (1937)."""
    if (spare := len(cost) - 1) < 1:
        return False
    correction = 1 + ((1 / dof).sum() - 1 / dof.sum()) / (3 * spare)
    statistic = dof @ np.log(cost.sum() / dof.sum() * dof / cost) / correction
    matters = statistic - spare > _UNEVEN * dof.sum()
    return bool(matters and _score_chi_square(statistic, np.array(spare)) > _STRICT)
