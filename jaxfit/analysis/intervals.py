"""Profile and bootstrap intervals for the parameters. Their refits are lanes."""

import warnings

import numpy as np

from jaxfit.analysis.statistics import Spread, rank_of, standard_errors, variance_is_known
from jaxfit.backends.xla.plans import tiled_plan
from jaxfit.errors import FitWarning
from jaxfit.fitting.pipeline import fit_lanes
from jaxfit.fitting.single import Fit
from jaxfit.fitting.verdict import FAILURES, free_parameters, refit_pinned
from jaxfit.runtime.threads import cores, in_threads

_FARTHEST = 1e7  # standard errors; a profile still low there has no limit


def profile(fit: Fit, spread: Spread, level: float) -> np.ndarray:
    """Where the cost, with the other parameters refitted, has risen by t^2 variances."""
    problem, theta, target = fit.problem, fit.theta, spread.multiplier(level)
    lower, upper = problem.bounds()
    variance = 1 if variance_is_known(fit.task.options) else fit.outcome.dispersion[0]
    limits = np.where(spread.lost, [lower, upper], theta)
    which = np.tile(
        np.flatnonzero(free_parameters(problem) & ~spread.lost & (spread.stderr > 0)), 2
    )
    if not len(which) or fit.outcome.cost[0] <= 1e4 * fit.outcome.rounding[0] * (variance != 1):
        return limits

    # A lane for each parameter and side. Distances are in standard errors.
    side = np.repeat([-1, 1], len(which) // 2)
    pinned, unit = np.eye(len(theta), dtype=bool)[which], side * spread.stderr[which]
    room = (np.where(side < 0, lower[which], upper[which]) - theta[which]) / unit
    near, near_height, near_theta = (
        np.zeros(len(which)),
        np.zeros(len(which)),
        np.tile(theta, (len(which), 1)),
    )
    far, far_height, at = near + np.inf, near + np.inf, np.minimum(target, room)
    going = np.arange(len(which))
    for turn in range(80):
        start = np.where(pinned, (theta[which] + at * unit)[:, None], near_theta)[going]
        refit = refit_pinned(problem, start, pinned[going])
        with np.errstate(all="ignore"):
            height = np.nan_to_num(
                np.sqrt(np.maximum(refit.cost - fit.outcome.cost, 0) / variance),
                nan=np.inf,
                posinf=np.inf,
            )
            inside = height < target
            low, high = going[inside], going[~inside]
            near[low], near_height[low], near_theta[low] = (
                at[low],
                height[inside],
                refit.theta[inside],
            )
            far[high], far_height[high] = at[high], height[~inside]
            open_ended = inside & (at[going] >= np.minimum(room[going], _FARTHEST))
            at[going[open_ended]] = room[going[open_ended]]
            going = going[
                ~(open_ended | (abs(height - target) < 1e-6) | (far - near < 1e-8 * far)[going])
            ]
            if not len(going):
                break
            secant = near + (far - near) * (target - near_height) / (far_height - near_height)
            between = np.where(np.isfinite(far_height) & (turn % 4 != 3), secant, (near + far) / 2)
            outward = near * np.clip(1.02 * target / near_height, 1 + 0.1 * turn**2, 4 + turn)
            at[going] = np.where(np.isinf(far), np.minimum(outward, room), between)[going]
    limits[(side + 1) // 2, which] = np.clip(theta[which] + at * unit, lower[which], upper[which])
    return limits


def bootstrap(fit: Fit, spread: Spread, level: float, samples: int, seed: int) -> np.ndarray:
    """The studentised bootstrap, which unlike the percentile one holds its level on small data."""
    spread.multiplier(level)
    problem = fit.problem.on_host()._replace(capacity=1024)
    options = fit.task.options._replace(
        solver="lstsq" if fit.task.options.solver == "lstsq" else "lm"
    )
    options = options._replace(search=False, max_steps=None, tol=None)
    size = tiled_plan(problem).lanes

    def pivots(first: int) -> np.ndarray:
        count = min(size, samples - first)
        resampled = problem.with_data(**_resample(fit, count, np.random.default_rng([seed, first])))
        _, outcome, flags, _ = fit_lanes(resampled, np.tile(fit.theta, (count, 1)), options)
        with np.errstate(all="ignore"):
            pivot = (outcome.theta - fit.theta) / standard_errors(outcome, flags, options)
        return np.nan_to_num(pivot[flags & FAILURES == 0])

    workers = cores() if samples * len(problem.data.y) > 200_000 else 1
    drawn = np.concatenate(list(in_threads(pivots, range(0, samples, size), workers)))
    if len(drawn) < 0.95 * samples:
        message = f"{samples - len(drawn)} of {samples} resamples failed. Prefer method='profile'."
        warnings.warn(message, FitWarning, stacklevel=3)
    if not len(drawn):
        return np.full((2, len(fit.theta)), np.nan)
    quantiles = np.quantile(drawn, [(1 + level) / 2, (1 - level) / 2], axis=0)
    limits = fit.theta - quantiles * np.where(spread.lost, 0, spread.stderr)
    return np.clip(np.where(spread.lost, [[-np.inf], [np.inf]], limits), *problem.bounds())


def _resample(fit: Fit, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """New data: residuals drawn again or, where the noise is known, noise drawn afresh."""
    problem = fit.problem.on_host()
    data, n = problem.data, len(problem.data.y)
    fitted = problem.curve.values(data.x, fit.theta)
    if problem.loss == "poisson":
        return {"y": random.poisson(fitted, (count, n)).astype(float)}
    changes, known = {}, variance_is_known(fit.task.options)
    if known or data.x_sigma is not None:
        size = 1 if known else np.sqrt(fit.outcome.dispersion[0])
        noise = size * random.standard_normal((count, n))
        if data.x_sigma is not None:
            changes["x"] = data.x + size * data.x_sigma * random.standard_normal(
                (count, *data.x.shape)
            )
    else:
        residuals = problem.residuals(fit.theta)
        residuals = (residuals - residuals.mean()) * np.sqrt(n / max(n - rank_of(fit), 1))
        noise = residuals[random.integers(0, n, (count, n))]
    if data.whiten is not None:
        noise = np.linalg.solve(data.whiten, noise.T).T
    return {**changes, "y": fitted + (noise if data.weight is None else noise / data.weight)}
