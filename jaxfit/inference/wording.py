"""A fit in words: its verdict, its equation and its summary."""

from collections.abc import Iterator

import numpy as np

from jaxfit.pipeline.doubts import describe_doubts
from jaxfit.pipeline.fits import DOUBTS, FAILURES, WARNED, Flag, flag_names
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.probes import find_runaways
from jaxfit.pipeline.tasks import Fit
from jaxfit.pipeline.verdict import draws_same_curve, is_far_from_origin
from jaxfit.solvers.assess import Stop

_MOST_NAMED = 12  # parameters in a message
_MEANINGS = {
    Flag.NO_SIGNAL: "they show no signal, as the model would fit pure noise about as well",
    Flag.CORRELATED_RESIDUALS: (
        'the model may be missing something, or the noise call for correlation="ar1"'
    ),
    Flag.UNEVEN_NOISE: 'their scatter is uneven, which sigma= or noise="combined" would model',
    Flag.OVERDISPERSED: (
        'they scatter more than their counts or sigma allow. Counts take loss="negative_binomial", '
        "and sigma can go without absolute_sigma"
    ),
}


def deserves_warning(fit: Fit) -> bool:
    flags, rival = int(fit.fits.flags[0]), fit.fits.rival
    if rival is None or flags & WARNED or not flags & Flag.AMBIGUOUS:
        return bool(flags & WARNED)
    return not draws_same_curve(fit.problem, fit.fits, rival)[0]


def message(fit: Fit) -> str:
    flags, fits = Flag(int(fit.fits.flags[0])), fit.fits
    is_closed = fit.plan.options.solver_for(fit.task.problem) == "lstsq"
    parts = [_verdict(fit, flags, is_closed)]
    if flags & FAILURES and is_far_from_origin(fit.problem)[0]:
        parts.append("x lies far from zero, which float64 may not cope with. Subtract an origin.")
    if Flag.UNIDENTIFIABLE in flags:
        lost = _names(fit, np.isinf(fits.variance))
        parts.append(f"Unidentifiable: the data can't determine {lost}. Fix or remove a parameter.")
        parts += ["This is the minimum-norm solution."] * is_closed
    if Flag.NO_DOF in flags:
        parts.append("No degrees of freedom are left to judge the fit by. Add data.")
    other = "" if fits.rival is None else f" ({values_of(fit, fits.rival)})"
    if Flag.LEFT_OPTIMUM in flags:
        parts.append(
            f"p0 led to another optimum{other}, and this one ({values_of(fit, fits.theta)}) fits "
            "better. To stay there, pass search=False or bounds."
        )
    elif Flag.RESTARTED in flags:
        parts.append("Restarted: a search found a better fit than the one from p0.")
    if Flag.AMBIGUOUS in flags:
        parts.append(
            f"Ambiguous: another solution fits equally well{other}. Choose with p0 or bounds."
        )
    if Flag.NO_SIGNAL in flags:
        parts.append("No signal: the model would fit pure noise about as well.")
    if flags & DOUBTS:
        parts += describe_doubts(fit.problem, fits, flags)
    if Flag.AT_BOUND in flags:
        parts.append(_at_bound(fit))
    if Flag.NUMERICAL_DERIVATIVES in flags:
        reason = fit.plan.traced.obstacle.rstrip(".")
        parts.append(f"The derivatives were numerical, as JAX can't trace the model: {reason}.")
    return " ".join(parts)


def tally_doubts(flags: np.ndarray) -> Iterator[str]:
    """A sentence for each flag on the residuals that any of many fits has."""
    for flag, meaning in _MEANINGS.items():
        if count := np.count_nonzero(flags & flag.value):
            yield f"{count} flagged {flag_names(flag)[0]}: {meaning}."


def _verdict(fit: Fit, flags: Flag, is_closed: bool) -> str:
    fits = fit.fits
    steps = f"{int(fits.steps[0])} step{'' if fits.steps[0] == 1 else 's'}"
    if Flag.DIVERGED in flags:
        return f"Diverged after {steps}; the best point seen is kept. Lower the learning rate."
    if Flag.SETTLED in flags:
        return (
            f"Settled {fits.distance[0]:.2g} standard errors away from the least-squares optimum "
            f"after {steps}, as weight decay, a projection or a fading rate would. These are the "
            "parameters where it settled, so the standard errors don't apply."
        )
    if Flag.NO_FINITE_OPTIMUM in flags:
        runaways = find_runaways(fit.problem, fits)
        vanishes = (runaways & fit.plan.parameters.is_log & (fits.theta < 0)).any()
        names, way = _names(fit, runaways) or "a parameter", "smaller" if vanishes else "larger"
        return (
            f"No finite optimum: the fit is no worse with {names} ever {way}. "
            "Try a simpler model, or bound or fix a parameter."
        )
    if Flag.NOT_CONVERGED in flags and is_closed:
        return (
            f"Not converged: rounding the coefficients moves the fit {fits.distance[0]:.2g} "
            "standard errors from the optimum."
        )
    if Flag.NOT_CONVERGED in flags:
        remedy = (
            "Raise max_steps" if fits.stop[0] == Stop.MAX_STEPS else "Give another p0 or bounds"
        )
        return (
            f"Not converged: stopped after {steps}, {fits.distance[0]:.2g} standard errors "
            f"from a stationary point. {remedy}, or try another solver."
        )
    if flags & FAILURES:
        return (
            "Not a sound fit: part of the model has dropped out. Try a simpler model or another p0."
        )
    return "Solved in closed form." if is_closed else f"Converged in {steps}."


def _at_bound(fit: Fit) -> str:
    if names := _names(fit, fit.problem.at_bounds(fit.fits.theta)):
        return f"At a bound: {names}."
    if fit.fits.noise_by_name.get("alpha") == 0:
        return "The counts show no overdispersion: theta is infinite, and this is the Poisson fit."
    return "At the edge of what the model can draw, as where a mean or a square is zero."


def _names(fit: Fit, which: np.ndarray) -> str:
    labels = np.array(fit.plan.parameters.free_labels)[which[0]]
    return ", ".join(labels[:_MOST_NAMED]) + (", ..." if len(labels) > _MOST_NAMED else "")


def values_of(fit: Fit, theta: np.ndarray) -> str:
    labels, values = fit.plan.parameters.free_labels, fit.plan.parameters.to_own_units(theta[0])
    pairs = zip(labels[:_MOST_NAMED], values, strict=False)
    return ", ".join(f"{label} = {value:.6g}" for label, value in pairs)


def equation(fit: Fit, digits: int = 4) -> str:
    """The model with its fitted values, to more than these digits where the curve needs them."""
    model, parameters, y = fit.plan.traced.model, fit.plan.parameters, fit.plan.layout.y
    if not parameters.all_scalar:
        return f"{y} = {model.equation}"
    theta, factor = fit.fits.theta[0], fit.fits.factor
    assert factor is not None
    with np.errstate(all="ignore"):
        sizes = np.where(parameters.is_log, 1, abs(theta))
        effects = sizes * np.linalg.norm(factor[0, :, :-1], axis=0) / np.sqrt(fit.fits.total[0])
        needed = np.nan_to_num(np.log10(effects) + 3, posinf=0)[parameters.positions]
    shown = np.clip(needed, digits, 16).astype(int)
    triples = zip(parameters.names, parameters.report(parameters.expand(theta)), shown, strict=True)
    values = {name: f"{value:.{count}g}" for name, value, count in triples}
    if not model.formula:
        return f"{y} = {model.name}(x, {', '.join(f'{n}={v}' for n, v in values.items())})"
    return f"{y} = {model.formula.with_values(values)}"


def describe_scales(plan: Plan) -> list[str]:
    """The units of x and y, and what any log scales and covariates make the parameters mean."""
    layout, parameters = plan.layout, plan.parameters
    units = {axis.label: axis.unit for axis in layout.x} | {layout.y: layout.y_unit}
    lines = [f"{label} is in {unit}." for label, unit in units.items() if unit]
    if parameters.log:
        lines.append(f"On a log scale: {', '.join(parameters.log)}.")
    for name, columns in parameters.covariates.items():
        origin = ", ".join(f"{column} = {(*layout.levels[column], 0)[0]}" for column in columns)
        scale = "its logarithm" if name in parameters.log else "it"
        lines.append(f"{name} is given at {origin}. Its slopes and differences add to {scale}.")
    return lines


def align_rows(rows: list[list[str]]) -> list[str]:
    """Text in columns, the first to the left and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def to_its_error(value: float, error: float) -> str:
    """With at least 6 digits, and enough to show its standard error."""
    resolvable = 0 < error < np.inf and 0 < abs(value) < np.inf
    return f"{value:.{int(np.clip(np.log10(abs(value) / error) + 3, 6, 15)) if resolvable else 6}g}"
