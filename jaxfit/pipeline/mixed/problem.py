"""A population of curves as a problem in its own parameters, with the groups' integrated out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self, TypeVar

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.pipeline.mixed import search
from jaxfit.pipeline.mixed.cohorts import Cohort
from jaxfit.pipeline.mixed.information import Metric, make_metric
from jaxfit.pipeline.mixed.modes import Modes, find_modes, follow_modes, improve_modes
from jaxfit.pipeline.mixed.newton import Box, Point, Progress, descend, factor_hessian, is_long
from jaxfit.pipeline.mixed.population import Effects
from jaxfit.pipeline.mixed.quadrature import Ladder, integrate, integrate_values
from jaxfit.pipeline.probes import Solved
from jaxfit.pipeline.shared.curves import CurveSet
from jaxfit.problem.problem import Block, Independent, Nested
from jaxfit.search.search import Starts
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import STATIONARY

Found = TypeVar("Found")

_MOST_ROUNDS, _ROUND_STEPS, _MOST_STEPS = 6, 60, 300
_LEAST_TOL = STATIONARY / 4  # the modes' own errors hide a shorter distance
_ROUGH = 0.1  # standard errors; Laplace's optimum is seldom nearer than this to the true one
# Of quadrature in the log-likelihood while theta is fitted, over the root of the number of groups.
# The first moves theta by about a tenth of its error, and the second costs little on few rows.
_COARSE, _FINE = 0.06, 1e-3
_MANY_ROWS = 5000  # from here it makes do with fewer nodes
_MOST_NODES = 2200  # in one group, while theta is fitted
_LEAST_BLUR, _MOST_BLUR = 1e-4, 0.02  # of the log-likelihood, that a stall may be put down to


@dataclass(frozen=True)
class Marginal(Nested):
    """The noise is part of its theta, so the pipeline sees the groups under least squares.

    The cost that it reports is n exp(-2 log L / n) for n rows. That is the rss up to a factor if
    nothing is random, and it compares as an rss does.
    """

    lower: np.ndarray
    upper: np.ndarray
    parts: tuple[CurveSet, ...]  # with stand-ins for the likelihood, and every parameter shared
    cohorts: tuple[Cohort, ...]
    priors: Block | None  # on the mean
    visited: dict[bytes, Point] = field(default_factory=dict)  # where minimisations have ended
    assessed: dict[bytes, Solved] = field(default_factory=dict)  # their outcomes, by the bounds too

    @property
    def effects(self) -> Effects:
        return self.cohorts[0].effects

    @property
    def members(self) -> list[Independent]:
        return [part.problem for part in self.parts]

    def with_members(self, members: Sequence[Independent]) -> Self:
        pairs = zip(self.parts, members, strict=True)
        return self.but(parts=tuple(part.but(problem=member) for part, member in pairs))

    @property
    def curved(self) -> np.ndarray:
        return self.free.any(0) & (np.arange(self.effects.size) < self.effects.p)

    @property
    def n_priors(self) -> int:
        return 0 if self.priors is None else self.priors.data.y.shape[-1]

    @property
    def n_groups(self) -> int:
        return sum(len(cohort.numbers) for cohort in self.cohorts)

    @property
    def n_rows(self) -> int:
        return int(sum(cohort.used.sum() for cohort in self.cohorts))

    @property
    def allowed_error(self) -> float:
        """Of quadrature, while theta is fitted."""
        each = np.interp(self.n_rows, [_MANY_ROWS / 10, 2 * _MANY_ROWS], [_FINE, _COARSE])
        return float(each * np.sqrt(self.n_groups))

    @property
    def box(self) -> Box:
        return Box(self.lower[0], self.upper[0])

    def place(self, theta: np.ndarray) -> list[np.ndarray]:
        return [modes.phi for modes in self.begin(theta[0]).modes]

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        return np.array([np.concatenate(self._list_residuals(self.begin(t)), None) for t in theta])

    def _list_residuals(self, point: Point) -> list[np.ndarray]:
        pairs = zip(self.members, point.modes, strict=True)
        return [member.residuals(modes.phi) for member, modes in pairs]

    def search(self, known: np.ndarray, seed: int, incumbent: np.ndarray | None) -> Starts:
        return search.search_population(self, known[0], seed, incumbent)

    def may_hide_optima(self, outcome: Solved) -> bool:
        """Random effects can absorb a wrong mean, and leave no pattern in the residuals."""
        return not self.is_fragile

    def typical(self) -> np.ndarray:
        return search.list_typical(self)

    def residual_dof(self, outcome: Solved) -> np.ndarray:
        return outcome.used - self.n_free

    # Its likelihood.

    def _map(self, work: Callable[..., Found], theta: np.ndarray, *each: Sequence) -> list[Found]:
        return [work(cohort, theta, *own) for cohort, *own in zip(self.cohorts, *each, strict=True)]

    def split(self, array: np.ndarray) -> list[np.ndarray]:
        """An entry for each group, by cohort."""
        return np.split(array, np.cumsum([len(cohort.numbers) for cohort in self.cohorts]))[:-1]

    def begin(self, theta: np.ndarray) -> Point:
        """With no point near it to start from, unless it has been visited."""
        if known := self.visited.get(theta.tobytes()):
            return self.evaluate(theta, known)
        return self._integrate(theta, self._map(find_modes, theta), None)

    def revisit(self, here: Point) -> Point:
        """With any group that has a better mode moved to it. The cost is as it was."""
        return here._replace(modes=self._map(improve_modes, here.theta, here.modes))

    def evaluate(self, theta: np.ndarray, near: Point, nodes: np.ndarray | None = None) -> Point:
        """With so many nodes for each group, or else by Laplace's approximation."""
        is_there = np.array_equal(theta, near.theta)
        modes = near.modes if is_there else self._map(follow_modes, theta, near.modes)
        return self._integrate(theta, modes, nodes)

    def _integrate(self, theta: np.ndarray, modes: list[Modes], nodes: np.ndarray | None) -> Point:
        if any((each.height == -np.inf).any() for each in modes):
            return Point(theta, np.inf, np.zeros(len(theta)), modes, np.zeros((0, len(theta))))
        nodes = np.ones(self.n_groups, int) if nodes is None else nodes
        found = self._map(integrate, theta, modes, self.split(nodes))
        logs, scores = map(np.concatenate, zip(*found, strict=True))
        cost, gradient = self.weigh_priors(theta)
        cost, gradient = cost - logs.sum(), np.where(self.free[0], gradient - scores.sum(0), 0)
        if not np.isfinite(cost + gradient.sum()):
            cost, gradient = np.inf, np.zeros(len(theta))
        return Point(theta, float(cost), gradient, modes, scores)

    def weigh_priors(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Their part in the cost, and in its gradient."""
        mean, gradient = theta[None, : self.effects.p], np.zeros(len(theta))
        if self.priors is None:
            return 0.0, gradient
        residuals = self.priors.residuals(mean)[0]
        gradient[: mean.size] = -self.priors.jacobian(mean)[0] @ residuals
        return float(residuals @ residuals / 2), gradient

    def choose_nodes(
        self, point: Point, tolerance: float, most: int, may_sample: bool = False
    ) -> Ladder:
        """For the groups' errors to add up to this, with at most so many nodes in one group."""

        def evaluate(nodes: np.ndarray) -> np.ndarray:
            each = self.split(nodes)
            return np.concatenate(self._map(integrate_values, point.theta, point.modes, each))

        ladder = Ladder(evaluate, self.n_groups, len(self.effects.random), most)
        return ladder.refine(tolerance, may_sample)

    def sum_squares(self, point: Point) -> tuple[float, float, float]:
        """About the groups' own curves, about one constant, and the products of neighbours."""
        residuals, y, weights = self._list_residuals(point), [], []
        for member, cohort in zip(self.members, self.cohorts, strict=True):
            y.append(member.data.y[cohort.live])
            weights.append(np.broadcast_to(member.data.weights**2, cohort.live.shape)[cohort.live])
        y, weights = np.concatenate(y), np.concatenate(weights)
        return (
            float(sum((r * r).sum() for r in residuals)),
            float(weights @ (y - np.average(y, weights=weights)) ** 2),
            float(sum((r[:, 1:] * r[:, :-1]).sum() for r in residuals)),
        )

    def inform(self, point: Point) -> Metric:
        prior = np.zeros((self.effects.p, 0))
        if self.priors is not None:
            prior = self.priors.jacobian(point.theta[None, : self.effects.p])[0]
        return make_metric(self.cohorts, point.theta, point.modes, prior, self.free[0])

    # Its minimisation.

    def descend_roughly(
        self, here: Point, max_steps: int = _ROUND_STEPS, nodes: np.ndarray | None = None
    ) -> Progress:
        """From a point that has these nodes."""
        if here.cost == np.inf:
            return Progress(here, np.eye(len(here.theta)), 0, Stop.NOT_FINITE)
        start = Progress(here, self.inform(here).matrix, 0, Stop.RUNNING)
        evaluate = partial(self.evaluate, nodes=nodes)
        return descend(evaluate, self.inform, self.box, start, Run(max_steps, _ROUGH))

    @np.errstate(all="ignore")
    def minimise(self, starts: np.ndarray, run: Run) -> Solved:
        run = run.but(max_steps=min(run.max_steps, _MOST_STEPS), tol=max(run.tol, _LEAST_TOL))
        outcomes = []
        for i, start in enumerate(starts):
            one = self.take(slice(i, i + 1))
            bounds = one.lower.tobytes() + one.upper.tobytes()
            known = None if run.max_steps else self.assessed.get(start.tobytes() + bounds)
            outcomes.append(outcome := known or one._minimise(one.box.clip(start), run))
            self.assessed[outcome.theta.tobytes() + bounds] = outcome
        return Outcome.joined(outcomes)

    def _minimise(self, start: np.ndarray, run: Run) -> Solved:
        """Roughly at first. Each round then chooses the nodes, goes on, and takes the Hessian."""
        state = self.descend_roughly(self.begin(start), min(run.max_steps // 2, _ROUND_STEPS))
        root, distance, nodes, fewer, blur = state.metric, np.inf, None, None, _LEAST_BLUR
        for _ in range(0 if state.stop == Stop.NOT_FINITE else _MOST_ROUNDS):
            here = self.revisit(state.point)
            if self.effects.has_quadrature:
                ladder = self.choose_nodes(here, self.allowed_error, _MOST_NODES)
                nodes, blur = ladder.nodes, _LEAST_BLUR + ladder.errors.sum()
                fewer = nodes // 2 if self.n_rows > _MANY_ROWS else nodes
            evaluate = partial(self.evaluate, nodes=nodes)
            state = state._replace(point=evaluate(here.theta, here))
            limits = run.but(max_steps=min(run.max_steps, state.steps + _ROUND_STEPS))
            state = descend(evaluate, self.inform, self.box, state, limits)

            end, coarsely = state.point, partial(self.evaluate, nodes=fewer)
            root, way_down = factor_hessian(
                coarsely, self.box, end, self.inform(end), self.effects.p
            )
            state, move = state._replace(metric=root.T @ root), root @ (end.theta - here.theta)
            distance = self.box.measure_distance(end, state.metric)
            if state.steps >= run.max_steps:
                break
            below = end if way_down is None else evaluate(self.box.clip(end.theta + way_down), end)
            if below.cost < end.cost:
                state, distance = state._replace(point=below), np.inf
                continue
            may_need_nodes = nodes is not None and is_long(move @ move, self.n_groups)
            is_stuck = state.stop == Stop.STALLED and move @ move < blur
            if is_stuck or (distance <= STATIONARY and not may_need_nodes):
                break
        # No step can show a gain that is below the error of quadrature, or of the model's solver.
        blur = _MOST_BLUR if self.is_fragile else min(blur, _MOST_BLUR)
        is_verified = state.stop == Stop.STALLED and distance**2 <= blur
        signs, end = self.effects.find_signs(state.point.theta), state.point
        self.visited[(theta := signs * end.theta).tobytes()] = end
        state = state._replace(point=end._replace(theta=theta))
        return self._assess(state, root * signs, 0.0 if is_verified else distance)

    def _assess(self, state: Progress, root: np.ndarray, distance: float) -> Solved:
        """As `solvers.assess` would, for residuals of the cost's size. R'R is the Hessian."""
        n, free, (rss, total, neighbours) = self.n_rows, self.free[0], self.sum_squares(state.point)
        cost, rss = n * np.exp(2 * state.point.cost / n), rss + 1e-300
        factor = np.zeros((len(free) + 1,) * 2)
        factor[:-1, :-1], factor[-1, -1] = np.linalg.qr(root, "r"), np.sqrt(n)
        factor *= np.sqrt(cost / n) if cost < np.inf else 1
        columns, variance, inflation = factor[:, :-1][:, free], np.where(free, np.inf, 0), np.inf
        if root.any(1).sum() == free.sum():
            variance[free] = (np.linalg.inv(np.linalg.qr(columns, "r")) ** 2).sum(1)
            inflation = np.max(variance[free] * (columns**2).sum(0), initial=1)
        found = {
            "theta": state.point.theta,
            "variance": variance,
            "cost": cost,
            "rss": cost,
            "total": cost * total / rss,
            "used": n,
            "dispersion": cost / n,
            "distance": distance,
            "rounding": cost * np.finfo(float).eps ** 2,
            "inflation": inflation,
            "autocorrelation": neighbours / rss,
            "steps": state.steps,
            "stop": state.stop,
            "factor": factor,
        }
        return Outcome(**{name: np.array([value], float) for name, value in found.items()})
