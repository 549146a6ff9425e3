"""The verdict on a joint fit, and each curve's uncertainty in it."""

from dataclasses import dataclass

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.covariance import Covariance, unit_spread
from jaxfit.pipeline.edges import MEASURE
from jaxfit.pipeline.fits import Fits, Flag, where
from jaxfit.pipeline.joint.noise import robust_variances
from jaxfit.pipeline.joint.parts import Part
from jaxfit.pipeline.joint.problem import Joint
from jaxfit.pipeline.precision import from_factor
from jaxfit.pipeline.support import supported
from jaxfit.pipeline.tasks import Task
from jaxfit.pipeline.verdict import judged
from jaxfit.records import Record
from jaxfit.search.evidence import no_signal
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import REFITTED, STATIONARY

_NO_DOF = 0.01  # priors leave fractions
_ROUNDING = 1e-7  # of a shared parameter's effect; an own one that takes up less is independent
_PATIENT = Run(1000, REFITTED, detail=True, stable=True)


@dataclass(frozen=True)
class Judged(Record):
    joint: Joint  # as the solver saw it, at its optimum
    whole: Fits  # of the shared parameters
    common: Covariance  # theirs
    fits: list[Fits]  # of each part's curves
    spreads: list[Covariance]
    dof: float  # of the residuals
    rise: float  # in the cost, that is worth one standard error

    def as_solved(self, number: int) -> Fit:
        """Of the part with this number."""
        part = self.joint.parts[number]
        return Fit(Task(part.plan, part.problem, part.theta), self.fits[number])


def judged_jointly(joint: Joint, outcome: Outcome[np.ndarray], flags: Flag, probe: bool) -> Judged:
    """The shared parameters are judged as one fit's are, and then each curve's own."""
    whole = judged(joint, outcome, outcome.theta, probe)
    if not np.array_equal(whole.theta, outcome.theta):
        joint = joint.refitted(whole.theta[0])[0]
    each = [_Own(part, flags, probe) for part in joint.parts]
    joint = joint.with_parts(own.part for own in each)
    common = _common_spread(joint, whole, each)
    units = [own.spread(common) for own in each]
    dof = sum(own.spare(unit) for own, unit in zip(each, units, strict=True))
    dof -= np.count_nonzero(common.root.any(1))

    known = joint.likelihood.known_variance
    variance = whole.rss[0] / max(dof, 0.5)
    rise = 1 if known else variance
    if joint.likelihood.loss is not None:
        variance, rise = robust_variances(joint, whole, max(dof, 1))
    flags |= Flag(int(whole.flags[0])) & ~(Flag.NO_DOF | Flag.NUMERICAL_DERIVATIVES)
    flags |= Flag.NO_DOF if dof < _NO_DOF else Flag(0)

    def scaled(unit: Covariance, free: np.ndarray) -> Covariance:
        if not known and flags & Flag.NO_DOF:
            every = np.broadcast_to(free, unit.lost.shape)
            unit = unit.but(null=np.eye(free.shape[1]) * every[:, None], lost=every)
        root = unit.root * (1 if known else np.sqrt(variance))
        return unit.but(root=root, dof=np.full(len(root), np.inf if known else dof), kind="joint")

    whole = whole.but(flags=np.array([flags.value]), dispersion=np.array([variance]))
    return Judged(
        joint,
        whole,
        scaled(common, joint.free),
        [own.verdict(whole) for own in each],
        [scaled(unit, own.part.problem.free) for own, unit in zip(each, units, strict=True)],
        dof,
        rise,
    )


class _Own:
    """One part's curves, with the shared parameters held. Its spreads are for a variance of 1."""

    def __init__(self, part: Part, flags: Flag, probe: bool) -> None:
        held = part.held
        outcome = solve(held, part.theta, MEASURE.but(stable=True))
        if probe and len(lanes := np.flatnonzero(outcome.distance > STATIONARY)):
            outcome = outcome.put(lanes, solve(held.take(lanes), part.theta[lanes], _PATIENT))
        self.fits = judged(held, outcome, part.theta, probe)
        self.part = part = part.but(theta=self.fits.theta)
        self.measured = solve(part.problem, part.theta, MEASURE.but(stable=True))
        task, own, factor = (
            Task(part.plan, part.problem, part.theta),
            self.fits,
            self.measured.factor,
        )
        if held.likelihood.is_discrete:  # On an edge, counts claim more than they can support.
            lone = Fits.of(self.measured, own.flags | flags.value)
            own = own.but(factor=(factor := supported(Fit(task, lone)).fits.factor))
        assert factor is not None
        self.unit = unit_spread(Fit(task.but(problem=held), own))
        factor = np.nan_to_num(factor, posinf=0, neginf=0)
        basis, rest = factor[..., :-1] @ self.unit.root, factor[..., np.append(part.shared, True)]
        along = basis.mT @ rest
        self.rows = (rest - basis @ along).reshape(-1, rest.shape[-1])
        self.norms = np.linalg.norm(factor[..., :-1], axis=1)
        # How each parameter follows the shared ones.
        self.coupling = np.eye(len(part.shared))[:, part.shared] - self.unit.root @ along[..., :-1]

    def spread(self, common: Covariance) -> Covariance:
        places = self.part.places[self.part.shared]
        mine = common.but(
            root=common.root[:, places], null=common.null[:, places], lost=common.lost[:, places]
        )
        follows = abs(self.coupling) * self.norms[..., None]
        follows = follows >= _ROUNDING * self.norms[:, None, self.part.shared]
        carried = mine.of(self.coupling * follows)
        return self.unit.but(
            root=np.concatenate([self.unit.root, carried.root], -1),
            null=np.concatenate([self.unit.null, carried.null], -1),
            lost=self.unit.lost | carried.lost,
        )

    def spare(self, unit: Covariance) -> float:
        """The rows, less the own parameters, plus as many parameters as the priors determine."""
        spare, priors = float(np.sum(self.unit.dof)), self.part.problem.priors
        if priors is None or priors.data.weight is None:
            return spare
        slopes = priors.curve.gradients(priors.data.x, self.part.theta)[0]
        carried = unit.root[..., self.unit.root.shape[-1] :]
        return spare + ((carried.mT @ (slopes * priors.data.weight[:, None])) ** 2).sum()

    def verdict(self, whole: Fits) -> Fits:
        fits, count = self.fits, len(self.fits.cost)
        empty = no_signal(self.part.problem, self.measured) & np.isfinite(fits.cost)
        own = fits.flags & ~Flag.NO_DOF.value  # One curve needs no spare row of its own.
        return fits.but(
            flags=own | whole.flags | where(empty, Flag.NO_SIGNAL),
            dispersion=whole.dispersion.repeat(count),
            steps=whole.steps.repeat(count),
        )


def _common_spread(joint: Joint, whole: Fits, each: list[_Own]) -> Covariance:
    """Unlike a step, the errors allow for own parameters that are at their bounds."""
    factor, squared_norms = whole.factor, np.zeros(whole.theta.shape[1])
    if (
        factor is None
        or joint.likelihood.is_discrete
        or any(own.fits.has(Flag.AT_BOUND).any() for own in each)
    ):
        for own in each:
            shared = own.part.shared
            squared_norms[own.part.places[shared]] += (own.norms[:, shared] ** 2).sum(0)
        factor = joint.triangle([own.rows for own in each], squared_norms)[None]
    seen = from_factor(factor, joint.free, joint.curve.numerical)
    if (faint := np.isinf(whole.variance) & ~seen.lost).any():
        seen = from_factor(factor, joint.free, joint.curve.numerical, faint)
    return Covariance(seen.root, seen.null * seen.lost[..., None], seen.lost, np.zeros(1))
