"""Evidence on curves taken together: their likelihood, and the test of what they share."""

from collections.abc import Iterable

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.errors import InputError
from jaxfit.inference.comparison import FTest, f_test
from jaxfit.inference.statistics import Criteria, criteria, rank_of, squares_of
from jaxfit.pipeline.fits import FAILURES, Flag
from jaxfit.pipeline.lanes import fit_lanes
from jaxfit.pipeline.probes import MEASURE
from jaxfit.pipeline.rank import invert_jacobian, prior_share
from jaxfit.pipeline.shared.curves import CurveSet
from jaxfit.pipeline.shared.fit import SharedFit, fit_shared
from jaxfit.pipeline.tasks import Fit
from jaxfit.tolerances import EXACT

SIGNIFICANT = 0.05


@np.errstate(all="ignore")
def whole_criteria(fits: Iterable[Fit], joint: SharedFit | None) -> Criteria:
    """Of all the curves as one lane, with one variance whether or not they share anything else."""
    sums, curves = np.zeros(4), 0
    for fit in fits:
        likelihood, used, rank = fit.task.problem.likelihood, fit.fits.used, rank_of(fit)
        squares, each = squares_of(fit, rank), criteria(fit).log_likelihood
        if not likelihood.known_variance:  # Each curve's own variance is taken out again.
            each = each + used * np.log(squares / used) / 2
        sums += [np.sum(array) for array in (each, squares, rank, used)]
        curves += len(used)
    if not curves:
        return Criteria(*np.full((3, 1), np.nan))
    log_likelihood, squares, rank, used = sums[:, None]
    if joint:
        rank, curves = used - joint.covariance.dof, 1
        if likelihood.loss is not None and not likelihood.known_variance:
            squares = joint.whole.dispersion * joint.covariance.dof
    if not likelihood.known_variance:
        log_likelihood = log_likelihood - used * np.log(squares / used) / 2
    noise = (not likelihood.known_variance) + curves * len(likelihood.parameter_names)
    return Criteria(log_likelihood, rank + noise, used)


@np.errstate(all="ignore")
def sharing_test(fit: SharedFit) -> FTest:
    """Against separate fits, under the same weights."""
    joint, likelihood = fit.problem, fit.problem.likelihood
    if likelihood.loss is not None or any(fits.has(FAILURES).any() for fits in fit.fits):
        raise InputError("The test needs a successful shared fit, and a loss that isn't robust.")
    cost, dof = map(float, np.sum([_apart(part) for part in joint.parts], 0))
    if fit.covariance.dof - dof < 0.5 or (dof < 0.5 and not likelihood.known_variance):
        raise InputError("There are no degrees of freedom to test the sharing with.")
    floor = EXACT * fit.whole.rounding[0]  # Exact fits differ only by rounding.

    def against(shared_cost: float) -> FTest:
        return f_test(
            shared_cost, fit.covariance.dof, max(cost, floor), dof, likelihood.known_variance
        )

    if not (test := against(fit.whole.cost[0])).p_value < SIGNIFICANT:
        return test
    # The curves mustn't be blamed for a shared fit that was kept from its optimum.
    options = joint.parts[0].plan.options.but(search=True, max_steps=None, solver="lm")
    best = fit_shared(joint.with_parts(part.but(start=part.theta) for part in joint.parts), options)
    return against(np.fmin(fit.whole.cost[0], best.whole.cost[0]))


def _apart(part: CurveSet) -> tuple[float, float]:
    """The cost and the degrees of freedom of separate fits."""
    problem, options = part.problem, part.plan.options.but(solver="lm", max_steps=None)
    near, best = (fit_lanes(problem, part.theta, options.but(search=s)) for s in (False, True))
    # What a search finds in noise is no evidence that a faint curve differs from the rest.
    theta = np.where(best.has(Flag.NO_SIGNAL)[:, None], near.theta, best.theta)
    best = solve(problem, theta, MEASURE.but(stable=True))
    inverse = invert_jacobian(problem, best)
    dof = best.used - inverse.rank + prior_share(problem, best.theta, inverse.root)
    return best.cost.sum(), dof.sum()
