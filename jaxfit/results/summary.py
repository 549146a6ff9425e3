"""What printing one fit shows."""

from collections.abc import Iterator

import numpy as np

from jaxfit.errors import printable
from jaxfit.inference import intervals
from jaxfit.inference.widening import is_widened
from jaxfit.inference.wording import align_rows, describe_scales, to_its_error
from jaxfit.pipeline.corrections import find_correction
from jaxfit.pipeline.covariance import add_ties
from jaxfit.pipeline.tasks import Fit
from jaxfit.results.statistics import FitStatistics

_MOST_PRINTED = 40  # parameters
_LONGEST_CALL = 100  # characters; past this, the table below names the parameters better
_ENOUGH_FOR_TWO_PARTS = 45  # points; with 30, a 95% interval can cover 90%
_ENOUGH_FOR_A_POWER = 100  # points; with fewer, 95% intervals can cover under 92%


def heading(result: FitStatistics) -> str:
    model = result.model
    name = f"{model.name}: " if model.formula and model.name != model.equation else ""
    is_long_call = not model.formula and len(model.equation) > _LONGEST_CALL
    return f"{name}{result._fit.plan.layout.y} = {model.name if is_long_call else model.equation}"


def text(result: FitStatistics, notes: list[str]) -> str:
    fit, covariance = result._fit, result._choose_covariance("auto", 0.95)
    parameters, errors = fit.plan.parameters, {"stderr": result._errors}
    if is_widened(fit):
        widened = add_ties(fit, covariance).stderr[0]
        errors["widened"] = parameters.report_errors(widened, result._entries)
    limits = parameters.report(intervals.wald(fit, covariance, 0.95)[:, 0])
    labels, rows = parameters.labels, [["", "value", *errors, "95% lower", "95% upper"]]
    free = np.append(fit.problem.free[0], True)[parameters.positions]
    columns = (
        labels[:_MOST_PRINTED],
        result._values,
        np.transpose([*errors.values()]),
        limits.T,
        free,
    )
    for label, value, own, ends, is_free in zip(*columns, strict=False):
        value, *ends = (to_its_error(number, own[0]) for number in (value, *ends))
        cells = [*(f"{error:.3g}" for error in own), *ends]
        rows.append([label, value, *(cells if is_free else ["fixed"] + [""] * (len(cells) - 1))])
    lines = [heading(result), "", *align_rows(rows)]
    if len(labels) > _MOST_PRINTED:
        lines.append(f"... and {len(labels) - _MOST_PRINTED} more: see table()")
    return "\n".join(map(printable, [*lines, "", *notes]))


def notes(result: FitStatistics) -> list[str]:
    fit = result._fit
    likelihood, ties = fit.task.problem.likelihood, fit.plan.parameters.tied
    counts = {"censored": result.n_censored, "omitted": result.n_omitted}
    omitted = "".join(f" ({count} {kind})" for kind, count in counts.items() if count)
    course = f"{result.n_points} points{omitted}, {result.dof} degrees of freedom"
    course += f", solver {result.solver}"
    course += f", {likelihood.description}" * bool(likelihood.description)
    course += f" (the curve to the power {result.noise_power:.3g})" * (
        likelihood.mean_power is None
    )
    quality = f"RSS {result.rss:.6g}, RMSE {result.rmse:.4g}, R2 {result.r2:.6g}"
    quality = f"Deviance {result.deviance:.6g}" if likelihood.is_discrete else quality
    lines = [course, f"{quality}, AICc {result.aicc:.6g}"]
    if likelihood.estimators and likelihood.mean_power is not None:
        found = (f"{name} = {value:.4g}" for name, value in result.noise_params.items())
        lines.append(f"Noise: {', '.join(found)}.")
    if ties:
        lines.append(f"Tied: {'; '.join(f'{name} = {tie}' for name, tie in ties.items())}.")
    if fit.plan.prior_keys:
        lines.append(f"Priors: {'; '.join(_priors(fit))}.")
    lines += describe_scales(fit.plan)
    if result._covariance.kind != "standard":
        lines.append(f"The standard errors are {result._covariance.kind}.")
    if is_widened(fit):
        reason = "the error of rho" if likelihood.is_serial else "what is flagged below"
        lines.append(f"The limits are widened for {reason}. stderr is the textbook's.")
    if result.success:
        lines += _caveats(fit)
    return [*lines, result.message]


def _priors(fit: Fit) -> Iterator[str]:
    priors, keys, first = fit.task.problem.priors, fit.plan.prior_keys, 0
    assert priors is not None and priors.data.weight is not None
    for key, shape in zip(keys, fit.plan.parameters.prior_curve(keys)[2], strict=True):
        rows = slice(first, first := first + int(np.prod(shape)))
        pair = priors.data.y[0, rows], 1 / priors.data.weight[0, rows]
        mean, sd = ("(various)" if np.ptp(part) else f"{part[0]:.6g}" for part in pair)
        yield f"{key} = {mean} +/- {sd}"


def _caveats(fit: Fit) -> Iterator[str]:
    """The reasons, beside its flags, why its intervals may not hold their level."""
    likelihood, used = fit.task.problem.likelihood, fit.fits.used[0]
    if likelihood.mean_power is None and used < _ENOUGH_FOR_A_POWER:
        yield "The noise's power is estimated from few points, so these errors may be too small."
    if likelihood.noise == "combined" and used < _ENOUGH_FOR_TWO_PARTS:
        yield "The noise's parts are estimated from few points, so these errors may be too small."
    if find_correction(fit) is None:
        return
    if fit.problem.likelihood.is_discrete:
        yield "Some means are at their limit, so these errors are rough. Prefer profile intervals."
    else:
        yield (
            "f_scale is far below the noise, so the fit rests on a few points. Its errors assume "
            "normal noise, and its intervals may not hold their level. Raise or omit f_scale."
        )
