"""What only a population's verdict has, and that verdict in words."""

from collections.abc import Iterator

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.pipeline.doubts import pooled_doubt_flags
from jaxfit.pipeline.fits import FAILURES, Fits, Flag
from jaxfit.pipeline.mixed.newton import Point
from jaxfit.pipeline.mixed.problem import Marginal
from jaxfit.pipeline.mixed.search import pool_groups
from jaxfit.pipeline.noise import hold_noise
from jaxfit.pipeline.probes import EVALUATE
from jaxfit.problem.problem import Independent
from jaxfit.search.evidence import no_signal
from jaxfit.solvers.assess import Stop

_VANISHED = 0.03  # standard errors from zero; the likelihood there is within 0.0005
_CLEAR = 4  # in log-likelihood; an effect that adds this much is a signal in itself
_FEWEST_SPARE = 4  # rows of a group beyond its effects; with fewer its residuals tell nothing
_PROMISED = 0.05  # of log_marginal
_MOST_NAMED = 12
_REMARKS = {
    Flag.NO_DOF: "No degrees of freedom are left to judge the fit by. Add data.",
    Flag.NO_SIGNAL: "No signal: the model would fit pure noise about as well.",
    Flag.CORRELATED_RESIDUALS: "The residuals about the groups' own curves are patterned: the "
    'model may be missing something, or the noise may need correlation="ar1".',
    Flag.UNEVEN_NOISE: "The noise is uneven. Fit with sigma= or noise= to model that.",
    Flag.OVERDISPERSED: "The residuals scatter more than their counts, or their sigma, allow.",
    Flag.NUMERICAL_DERIVATIVES: "The derivatives were numerical, as JAX can't trace the model.",
}


def judge(problem: Marginal, fits: Fits, here: Point) -> tuple[np.ndarray, int]:
    """theta with any variance that has all but vanished at zero, and the flags."""
    effects, theta, flags = problem.effects, fits.theta[0].copy(), int(fits.flags[0])
    assert fits.factor is not None
    folds = effects.find_folds(theta)
    norms = np.linalg.norm(fits.factor[0, :, :-1], axis=0) / np.sqrt(fits.dispersion)
    distances = np.where(np.isfinite(fits.variance[0]), abs(theta - folds) * norms, np.inf)
    has_vanished, (rows, columns) = distances < _VANISHED, effects.pairs
    # An entry off the diagonal is a correlation, which may be small by chance.
    is_null = has_vanished[effects.spreads][rows == columns]
    has_vanished[effects.spreads] &= is_null[rows] | is_null[columns]
    theta[has_vanished] = folds[has_vanished]
    flags |= Flag.AT_BOUND if has_vanished.any() else 0
    if problem.n_groups == 1:
        flags = flags & ~Flag.AT_BOUND | Flag.DEGENERATE | Flag.UNIDENTIFIABLE
    if _lacks_signal(problem, here):
        flags |= Flag.NO_SIGNAL
    return theta, int(flags if flags & FAILURES else flags | _find_doubts(problem, here))


def _lacks_signal(problem: Marginal, here: Point) -> bool:
    """Whether the groups differ by no more than chance, and their one curve shows no signal."""
    theta = here.theta.copy()
    theta[problem.effects.spreads] = 0
    if not problem.evaluate(theta, here).cost < here.cost + _CLEAR * len(problem.effects.random):
        return False
    pooled, mean = pool_groups(problem), theta[None, : problem.effects.p]
    if not isinstance(pooled, Independent):
        return False
    return bool(no_signal(pooled, solve(pooled, mean, EVALUATE))[0])


def _find_doubts(problem: Marginal, here: Point) -> int:
    """From the residuals about each group's own curve.

    A mode takes less than a degree of freedom for each effect. So that no doubt comes of that,
    patterns allow for all of them, and overdispersion for none.
    """
    effects, free, held = problem.effects, [], []
    is_random, noise = (
        np.isin(np.arange(effects.p), effects.random),
        effects.unpack(here.theta).noise,
    )
    for member, cohort, modes in zip(problem.members, problem.cohorts, here.modes, strict=True):
        lanes = np.flatnonzero(cohort.used >= len(effects.random) + _FEWEST_SPARE)
        if len(lanes):
            phi, own = modes.phi[lanes], member.but(measured=cohort.block).take(lanes)
            own = hold_noise(own, phi, noise).but(lower=phi, upper=phi)
            held += [(own, solve(own, phi, EVALUATE))] * own.likelihood.known_variance
            own = own.but(
                lower=np.where(is_random, -np.inf, phi), upper=np.where(is_random, np.inf, phi)
            )
            free.append((own, solve(own, phi, EVALUATE)))
    patterns = pooled_doubt_flags(free) & ~Flag.OVERDISPERSED
    return int(patterns | pooled_doubt_flags(held) & Flag.OVERDISPERSED)


def describe(problem: Marginal, fits: Fits, theta: np.ndarray, error: float) -> Iterator[str]:
    """Sentences. `error` is that of the quadrature."""
    effects, flags = problem.effects, Flag(int(fits.flags[0]))
    parameters, lost = problem.parts[0].plan.parameters, np.isinf(fits.variance[0])
    labels = np.array(parameters.free_labels)
    if problem.n_groups == 1:
        yield "There is only one group, so no spread between groups can be estimated. Use fit."
        return
    yield _describe_end(fits, flags)
    if lost[: effects.p].any():
        names = _join(labels[lost[: effects.p]])
        yield f"Unidentifiable: the data can't determine {names}. Fix or remove a parameter."
    if lost[effects.spreads].any():
        names = _join(labels[np.unique(effects.entries[0][lost[effects.spreads]])])
        other = "apart, or from none"
        other = "from the noise" if lost[effects.spreads.stop :].any() else other
        yield (
            f"Unidentifiable: the data can't tell the random effects on {names} {other}. "
            "Make fewer parameters random, or give the groups more rows."
        )
    elif flags & FAILURES and max(c.used.max() for c in problem.cohorts) <= len(effects.random):
        yield "No group has more rows than random effects, so the data can't tell them from noise."
    if fits.rival is not None and flags & (Flag.LEFT_OPTIMUM | Flag.AMBIGUOUS):
        values = parameters.to_own_units(fits.rival[0, : effects.p])
        other = _join(
            [f"{label} = {value:.6g}" for label, value in zip(labels, values, strict=True)]
        )
        if Flag.AMBIGUOUS in flags:
            yield f"Ambiguous: another solution fits about as well ({other}). Choose with p0."
        else:
            yield f"p0 led to another optimum ({other}), and this one fits better."
            yield "To stay there, pass search=False or bounds."
    elif Flag.RESTARTED in flags:
        yield "Restarted: a search found a better fit than the one from p0."
    if Flag.AT_BOUND in flags:
        bounds = list(_list_bounds(problem, theta, labels)) or ["a parameter's slope is zero"]
        yield f"At a bound: {_join(bounds)}."
    yield from (remark for flag, remark in _REMARKS.items() if flag in flags)
    if error > _PROMISED:
        yield f"Some groups' effects are far from normal, so log_marginal may be {error:.1g} off."


def _describe_end(fits: Fits, flags: Flag) -> str:
    steps = f"{int(fits.steps[0])} step{'' if fits.steps[0] == 1 else 's'}"
    if Flag.NO_FINITE_OPTIMUM in flags:
        return (
            "No finite optimum: the fit is no worse as a parameter grows without limit. "
            "Try a simpler model, or bound or fix a parameter."
        )
    if Flag.NOT_CONVERGED in flags:
        is_cut_short = fits.stop[0] == Stop.MAX_STEPS
        return (
            f"Not converged: stopped after {steps}, {fits.distance[0]:.2g} standard errors from a "
            f"stationary point. {'Raise max_steps' if is_cut_short else 'Give another p0'}, or "
            "make fewer parameters random."
        )
    if flags & FAILURES:
        return "Not a sound fit: part of the model has dropped out. Try a simpler model."
    return f"Converged in {steps}."


def _list_bounds(problem: Marginal, theta: np.ndarray, labels: np.ndarray) -> Iterator[str]:
    effects, is_bound = problem.effects, problem.at_bounds(theta[None])[0]
    root = effects.unpack(theta).root[effects.random]
    yield from labels[is_bound[: effects.p]]
    for j, (label, row) in enumerate(zip(labels[effects.random], root, strict=True)):
        if not row.any():
            yield f"the spread of {label} is zero"
        elif row[j] == 0:
            yield f"the effect on {label} is perfectly correlated with those before it"
    if is_bound[effects.p :].any():
        yield "the noise is zero"
    if (theta == effects.find_folds(theta))[effects.variances.stop :].any():
        yield "a part of the noise's variance is zero"


def _join(names: np.ndarray | list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
