"""A fit in words: its verdict, its equation and its summary."""

import numpy as np

from jaxfit.fitting.single import Fit, draws_same_curve
from jaxfit.fitting.verdict import FAILURES, Flag, at_bounds, is_far_from_origin
from jaxfit.solvers.assess import Stop

WARNED = FAILURES | int(Flag.UNIDENTIFIABLE | Flag.NO_DOF)


def deserves_warning(fit: Fit) -> bool:
    if fit.rival is None or fit.flags & WARNED:
        return bool(fit.flags & WARNED)
    return not draws_same_curve(fit.problem, fit.outcome, fit.rival[None])[0]


def message(fit: Fit) -> str:
    flags, outcome = Flag(fit.flags), fit.outcome
    labels = np.array(fit.task.bound.parameters.labels)

    def names(which: np.ndarray) -> str:
        return ", ".join(labels[which][:12]) + (", ..." if which.sum() > 12 else "")

    steps = f"{int(outcome.steps[0])} step{'' if outcome.steps[0] == 1 else 's'}"
    if Flag.DIVERGED in flags:
        parts = [f"Diverged after {steps}; the best point seen is kept. Lower the learning rate."]
    elif Flag.NO_FINITE_OPTIMUM in flags and fit.runaway is not None:
        parts = [
            f"No finite optimum: the fit is no worse with {names(fit.runaway)} ever larger. "
            "Try a simpler model, or bound or fix a parameter."
        ]
    elif Flag.NOT_CONVERGED in flags:
        remedy = (
            "Raise max_steps,"
            if outcome.stop[0] == Stop.MAX_STEPS
            else "Give another p0 or bounds,"
        )
        parts = [
            f"Not converged: stopped after {steps}, {outcome.distance[0]:.2g} standard errors "
            f"from a stationary point. {remedy} or try another solver."
        ]
    elif flags & FAILURES:
        parts = [
            "Not a sound fit: part of the model has dropped out. Try a simpler model or another p0."
        ]
    else:
        parts = [
            "Solved in closed form."
            if fit.task.options.solver == "lstsq"
            else f"Converged in {steps}."
        ]

    if flags & FAILURES and is_far_from_origin(fit.problem):
        parts.append("x lies far from zero, which float64 may not cope with. Subtract an origin.")
    if Flag.UNIDENTIFIABLE in flags:
        shortest = (
            " This is the minimum-norm solution." if fit.task.options.solver == "lstsq" else ""
        )
        lost = names(np.isinf(outcome.variance[0]))
        parts.append(
            f"Unidentifiable: the data can't determine {lost}. Fix or remove a parameter.{shortest}"
        )
    if Flag.NO_DOF in flags:
        parts.append("No degrees of freedom are left to judge the fit by. Add data.")
    if Flag.AMBIGUOUS in flags and fit.rival is not None:
        other = ", ".join(
            f"{label} = {value:.6g}" for label, value in zip(labels, fit.rival, strict=True)
        )
        parts.append(
            f"Ambiguous: another solution fits equally well ({other}). Choose with p0 or bounds."
        )
    if Flag.AT_BOUND in flags:
        parts.append(f"At a bound: {names(at_bounds(fit.problem, fit.theta))}.")
    if Flag.RESTARTED in flags:
        parts.append("Restarted: a search found a better fit than the one from p0.")
    if Flag.NUMERICAL_DERIVATIVES in flags:
        parts.append("JAX can't trace the model, so its derivatives were numerical.")
    return " ".join(parts)


def equation(fit: Fit, digits: int = 4) -> str:
    """The model with its fitted values, to more than these digits where the curve needs them."""
    model, parameters, _ = fit.task.bound
    y = fit.task.observed.layout.y
    if not parameters.all_scalar:
        return f"{y} = {model.equation}"
    norms = np.linalg.norm(fit.outcome.factor[0, :, :-1], axis=0)
    with np.errstate(all="ignore"):
        needed = np.log10(abs(fit.theta) * norms / np.sqrt(fit.outcome.total[0])) + 3
    shown = np.clip(np.nan_to_num(needed, posinf=0), digits, 16).astype(int)
    values = {n: f"{v:.{d}g}" for n, v, d in zip(parameters.names, fit.theta, shown, strict=True)}
    if not model.formula:
        return f"{y} = {model.name}(x, {', '.join(f'{n}={v}' for n, v in values.items())})"
    return f"{y} = {model.formula.with_values(values)}"


def aligned_rows(rows: list[list[str]]) -> list[str]:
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
