"""Starts for a model with log scales or covariates, from a search of the model as it was written.

The search reads how a model uses each parameter, which a transform would hide.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.models.effects import TransformedMap
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import alike
from jaxfit.search.rows import make_surrogate

Search: TypeAlias = Callable[[Independent, np.ndarray], np.ndarray]  # from what is known, to theta

_POLISH = Run(100, 1e-3, rough=True)
_MOST_VALUES, _BINS = 8, 4  # a covariate with more values than the first is cut into the second
_MOST_STRATA = 64
_SMALLEST = 1e-100  # in place of zero on a log scale; its square doesn't underflow


def untransform(problem: Independent) -> Independent:
    """The problem in the model's own parameters, with all its rows pooled."""
    assert problem.origin is not None
    traced, prior_keys = problem.origin
    parameters, plain = traced.parameters, traced.untransform()
    data, priors = problem.data, None
    if parameters.n_covariates:  # The priors may be on slopes.
        data = data.but(x=np.delete(data.x, traced.covariate_rows, 1), x_sigma=None)
    elif problem.priors is not None:
        priors = Block(plain.parameters.prior_curve(prior_keys)[0], problem.priors.data)
    lower, upper = (to_plain(problem, side) for side in (problem.lower, problem.upper))
    measured = problem.measured.but(curve=plain.curve, data=data)
    return problem.but(measured=measured, lower=lower, upper=upper, priors=priors, origin=None)


def to_plain(problem: Independent, theta: np.ndarray) -> np.ndarray:
    parameters = _get_map(problem)
    return parameters.to_own_units(theta)[:, : parameters.plain.size]


def from_plain(problem: Independent, values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """With the slopes that are `known`, and zero for the others."""
    parameters, theta = _get_map(problem), np.nan_to_num(known)
    theta[:, : values.shape[1]] = values
    theta = np.where(parameters.is_log, np.maximum(theta, _SMALLEST), theta)
    return np.clip(parameters.to_theta(theta), problem.lower, problem.upper)


def start_with_covariates(
    problem: Independent, known: np.ndarray, incumbent: np.ndarray | None, search: Search
) -> np.ndarray:
    """The better of the fits from no effects at all, and from the strata's separate fits."""
    plain, given = untransform(problem), to_plain(problem, known)
    pooled = from_plain(problem, search(plain, given), known)
    stratified, x = pooled.copy(), problem.data.x
    lanes = np.arange(len(known))
    for some in alike(x.reshape(len(x), -1)) if len(x) > 1 else [lanes]:
        stratified[some] = _regress_strata(problem.take(some), pooled[some], search)
    starts = [pooled, stratified] if incumbent is None else [incumbent, pooled, stratified]
    outcomes = [solve(make_surrogate(problem), theta, _POLISH) for theta in starts]
    best = np.nan_to_num([each.cost for each in outcomes], nan=np.inf).argmin(0)
    return np.array([each.theta for each in outcomes])[best, lanes]


def _regress_strata(problem: Independent, pooled: np.ndarray, search: Search) -> np.ndarray:
    """The two-stage estimate: fit each stratum of the covariates, and regress the fits on them.

    The lanes have their x in common.
    """
    assert problem.origin is not None
    parameters, data, plain = _get_map(problem), problem.data, untransform(problem)
    covariates, p = data.x[0, problem.origin.traced.covariate_rows], parameters.plain.size
    strata = _stratify(covariates, parameters)
    strata = strata[(strata & data.live().any(0)).sum(1) > p]
    if not 1 < len(strata) <= _MOST_STRATA:
        return pooled
    lanes = np.repeat(np.arange(len(pooled)), len(strata))
    each = plain.take(lanes)
    rows = each.data.reweighted(np.tile(strata, (len(pooled), 1)) * 1.0)
    each = each.with_data(y=np.broadcast_to(rows.y, rows.weights.shape), weight=rows.weight)
    depends = np.isin(parameters.free_labels[:p], list(parameters.covariates))
    # A parameter that is held only where the covariates are zero is free in a stratum.
    lower = np.where(depends, np.where(parameters.is_log[:p], 0, -np.inf), each.lower)
    each = each.but(lower=lower, upper=np.where(depends, np.inf, each.upper))
    found = search(each, np.full((len(lanes), p), np.nan))
    found = np.where(parameters.is_log[:p], np.log(np.maximum(found, _SMALLEST)), found)
    found = np.nan_to_num(found).reshape(len(pooled), len(strata), p)

    theta = pooled.copy()
    theta[:, :p] = np.median(found, 1)
    for name in parameters.covariates:
        slopes = [slope for slope in parameters.slopes if slope.parameter == name]
        z = np.array([np.ones(strata.shape[1]), *(slope.design(covariates) for slope in slopes)])
        design = strata @ z.T / strata.sum(1, keepdims=True)
        places = [parameters.slices[n].start for n in (name, *(slope.name for slope in slopes))]
        theta[:, places] = np.linalg.lstsq(design, found[..., places[0]].T)[0].T
    return np.clip(theta, problem.lower, problem.upper)


def _stratify(covariates: np.ndarray, parameters: TransformedMap) -> np.ndarray:
    """(strata, rows): which rows have each setting of the covariates that are in use."""
    keys = []
    for i, is_numeric in {(slope.covariate, slope.level is None) for slope in parameters.slopes}:
        values = covariates[i]
        if is_numeric and len(np.unique(values)) > _MOST_VALUES:
            values = np.digitize(values, np.quantile(values, np.arange(1, _BINS) / _BINS))
        keys.append(values)
    numbers = np.unique(np.reshape(keys, (-1, covariates.shape[1])), axis=1, return_inverse=True)[1]
    return np.arange(min(np.max(numbers) + 1, _MOST_STRATA + 1))[:, None] == numbers


def _get_map(problem: Independent) -> TransformedMap:
    assert problem.origin is not None and isinstance(
        problem.origin.traced.parameters, TransformedMap
    )
    return problem.origin.traced.parameters
