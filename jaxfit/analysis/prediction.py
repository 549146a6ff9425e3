"""Quantities that follow from the parameters: bands, inverses and derived values."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxfit.analysis.statistics import Spread, variance_is_known
from jaxfit.errors import InputError, unknown
from jaxfit.fitting.single import Fit
from jaxfit.models.formula import Formula
from jaxfit.problem.losses import LOSSES
from jaxfit.tracing.forms import SINGLE
from jaxfit.tracing.trace import trace
from jaxfit.tracing.translate import Snapshot

_GRID = 2001


class Estimate(NamedTuple):
    """A value, its standard error and its confidence interval."""

    value: Any
    stderr: Any
    lower: Any
    upper: Any
    extrapolated: Any = False  # an inverse that lies outside the data


def half_width(
    fit: Fit, spread: Spread, x: np.ndarray, kind: str, level: float, sigma: Any
) -> np.ndarray:
    """Of a band at x, which is (predictors, rows). `sigma` is that of new points."""
    if kind not in (kinds := ("confidence", "prediction")):
        raise unknown("kind of band", kind, kinds)
    multiplier = spread.multiplier(level)
    errors = spread.of(fit.problem.curve.gradients(x, fit.theta)[0])
    if kind == "prediction":
        errors = np.hypot(errors, _noise(fit, x, sigma))
    return multiplier * np.where(np.isinf(multiplier), 1, errors)


def _noise(fit: Fit, x: np.ndarray, sigma: Any) -> Any:
    """The standard deviation of a new observation."""
    problem, data = fit.problem, fit.problem.data
    if problem.loss == "poisson":
        return np.sqrt(np.maximum(problem.curve.values(x, fit.theta), 0))
    if sigma is None:
        if data.whiten is not None or (data.weight is not None and np.ptp(data.weight) > 0):
            raise InputError(
                "This fit is weighted, so a prediction band needs the sigma= of the new points."
            )
        sigma = 1 if data.weight is None else 1 / data.weight[0]
    if variance_is_known(fit.task.options):
        return sigma
    if LOSSES[problem.loss].tuning and fit.task.options.f_scale is None:
        return sigma * data.scale / LOSSES[problem.loss].tuning
    return sigma * np.sqrt(fit.outcome.dispersion[0])


def invert(
    fit: Fit, spread: Spread, y: float, level: float, kind: str, sigma: Any, within: Any
) -> Estimate:
    """The x at which the curve is y. The interval runs to where the band leaves y."""
    curve, data = fit.problem.curve, fit.problem.data
    if len(data.x) != 1:
        raise InputError("invert needs a model with one predictor.")

    def miss(x: np.ndarray) -> np.ndarray:
        return curve.values(x[None], fit.theta) - y

    low, high = (float(data.x.min()), float(data.x.max())) if within is None else within
    grid = np.linspace(low, high, _GRID)
    if low > 0:
        grid = np.union1d(grid, np.geomspace(low, high, _GRID))
    roots = _roots(miss, grid)
    if not roots and within is None:
        beyond = (high - low) * np.geomspace(1e-4, 100, _GRID)
        below = low - beyond if low < 0 else np.append(low * np.geomspace(1, 1e-6, _GRID), 0)
        roots = _roots(miss, np.union1d([low, *below], [high, *(high + beyond)]))
    if len(roots) != 1:
        values = miss(grid) + y
        found = f"For x from {low:g} to {high:g} it spans {np.nanmin(values):g} to "
        found += f"{np.nanmax(values):g}."
        if not roots:
            raise InputError(f"There is no root: the curve never reaches y = {y:g}. {found}")
        listed = ", ".join(f"{root:.6g}" for root in roots[:8])
        raise InputError(
            f"There are several roots: y = {y:g} at x = {listed}. "
            "Choose one with within=(low, high)."
        )

    (root,) = roots
    width = partial(half_width, fit, spread, kind=kind, level=level, sigma=sigma)
    point = np.array([[root]])
    with np.errstate(all="ignore"):
        reach = float(width(point)[0] / abs(curve.gradients(point, fit.theta)[1][0, 0]))
        ends = []
        for side in (-1, 1):
            steps = np.append(
                0, np.geomspace(1e-3, 1e6, 400) * (reach if 0 < reach < np.inf else high - low)
            )
            edges = _roots(lambda x: abs(miss(x)) - width(x[None]), root + side * steps, most=1)
            ends.append(edges[0] if edges else side * np.inf if reach else root)
    return Estimate(
        root,
        reach / spread.multiplier(level),
        ends[0],
        ends[1],
        not data.x.min() <= root <= data.x.max(),
    )


def _roots(
    function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, most: int = 9
) -> list[float]:
    """In the grid's order. A pole, where the sign changes too, is left out."""
    with np.errstate(all="ignore"):
        values = function(grid)
        signs, roots = np.sign(values), []
        for i in np.flatnonzero((signs == 0) | np.append(signs[:-1] * signs[1:] < 0, False))[
            : 4 * most
        ]:
            left, right, size = (grid[i], grid[: i + 2][-1], abs(values[i : i + 2]).min())
            last = 0.0
            for _ in range(9 if values[i] else 0):  # each narrows it 64 times
                finer = np.linspace(left, right, 65)
                heights = function(finer)
                j = max(int((np.sign(heights) != signs[i]).argmax()), 1)
                left, right, last = finer[j - 1], finer[j], abs(heights[j - 1 : j + 1]).min()
            if last <= size:
                roots.append(float(left))
    return roots[:most]


def derive(fit: Fit, spread: Spread, quantity: Any, level: float) -> Estimate:
    """A function of the parameters, with its error by the delta method."""
    parameters = fit.task.bound.parameters
    if isinstance(quantity, str):
        function, wanted, by_name = Formula(quantity), Formula(quantity).names, False
    else:
        arguments = inspect.signature(quantity).parameters.values()
        wanted = tuple(
            a.name for a in arguments if a.name in parameters.names or a.default is a.empty
        )
        by_name = len(wanted) != 1 or wanted[0] in parameters.names
        if any(a.kind == a.VAR_KEYWORD for a in arguments):
            wanted, by_name = parameters.names, True
        function, wanted = Snapshot().of(quantity), wanted if by_name else parameters.names
    for name in wanted:
        if name not in parameters.names:
            raise unknown("parameter", name, parameters.names)

    x = np.ones((1, 1))
    of_theta = partial(_of_parameters, function, parameters.names, wanted, by_name)
    curve = trace(of_theta, SINGLE, parameters, x, plain=False)
    value, error = (
        float(curve.values(x, fit.theta)[0]),
        float(spread.of(curve.gradients(x, fit.theta)[0])[0]),
    )
    half = error * spread.multiplier(level)
    return Estimate(value, error, value - half, value + half)


def _of_parameters(
    function: Callable, names: tuple, wanted: tuple, by_name: bool, x: Any, *theta: Any
) -> Any:
    values = {name: value for name, value in zip(names, theta, strict=True) if name in wanted}
    return function(**values) if by_name else function(values)
