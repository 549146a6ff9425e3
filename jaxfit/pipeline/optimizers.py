"""Optax's optimizers as solvers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeAlias

import jax
import numpy as np
from jax.errors import ConcretizationTypeError

from jaxfit.data.constraints import Constraints
from jaxfit.errors import InputError, require_count, unknown
from jaxfit.models.parameters import ParameterMap
from jaxfit.models.structures import Tensor, Tree
from jaxfit.pipeline.probes import is_clean
from jaxfit.pipeline.stages import Course, descend
from jaxfit.problem.problem import Independent
from jaxfit.search.evidence import leaves_signal
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.descent import Descent, ParameterTree
from jaxfit.solvers.transformations import OWN_STEP, SOME_RATE, describe, named_optimizers
from jaxfit.tolerances import STATIONARY
from jaxfit.tracing.capture import fingerprint


class Transformation(Protocol):
    """An Optax gradient transformation."""

    @property
    def init(self) -> Callable[..., object]: ...

    @property
    def update(self) -> Callable[..., object]: ...


Optimizer: TypeAlias = str | Transformation | Callable[[Any], Transformation]
Precondition: TypeAlias = bool | Literal["diagonal"]

_WHITENED_RATE = 0.1
_OWN_SCALE = ("adadelta", "cocob", "dadapt_adamw", "dog", "dowg", "prodigy")  # their rate is 1
_USUAL_RATES = np.array([1, 1e-1, 1e-2, 1e-3])  # those that a person would try
_SLOPPY = 1e5  # a variance inflation from which a model, like a network, tends to have many optima


@dataclass(frozen=True)
class Optax:
    """An Optax optimizer as a solver. It minimises the mean of half the squared residuals.

    Args:
        transformation: A transformation, the name of any optimizer in Optax, or a function from a
            learning rate to a transformation. For the last two, jaxfit chooses the rate.
        precondition: The optimizer's coordinates. False: the parameters, as a dict by name.
            "diagonal": each times the size of its Jacobian column at the start. True: whitened by
            the Gauss-Newton Hessian, in stages. By default a transformation runs as written, and
            the others get True in a fit and "diagonal" in a race.
        batch_size: Each step sees this many random rows.
    """

    transformation: Any
    precondition: Precondition | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        given = self.transformation
        if isinstance(given, str):
            if given not in named_optimizers():
                raise unknown("solver", given, ("auto", "lm", "lstsq", *named_optimizers()))
        elif not _is_transformation(given) and not _makes_one(given):
            raise InputError(
                "A solver is a name, an Optax transformation such as optax.adam(1e-2), or a "
                f"function from a learning rate to one, not {given!r:.80}."
            )
        require_precondition(self.precondition)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, 1)


def require_precondition(given: object) -> None:
    if not (given is None or isinstance(given, bool) or str(given) == "diagonal"):
        raise unknown("precondition", given, (False, "diagonal", True))


def _is_transformation(given: object) -> bool:
    return hasattr(given, "init") and hasattr(given, "update")


def _makes_one(given: Any) -> bool:
    try:
        return _is_transformation(given(SOME_RATE))
    except TypeError:
        return False


def label_of(solver: Any) -> str:
    """What runs, in a few words."""
    if isinstance(solver, Optax):
        coordinates = {False: "unscaled", "diagonal": "diagonal", True: "whitened"}
        notes = [
            coordinates.get(solver.precondition),
            f"batch {solver.batch_size}" if solver.batch_size else None,
        ]
        return ", ".join(filter(None, [label_of(solver.transformation), *notes]))
    if isinstance(solver, str):
        return solver
    if _is_transformation(Optax(solver).transformation):
        return describe(solver)
    name = getattr(solver, "__name__", "")
    return name if name.isidentifier() else describe(solver(SOME_RATE), with_rate=False)


def descent_of(
    optimizer: Optax, asked: Precondition | None = None, usual: Precondition = True
) -> Descent:
    """Its own preconditioning, or that `asked` for. `usual` is for one whose rate we choose."""
    given, is_written = optimizer.transformation, _is_transformation(optimizer.transformation)
    precondition = asked if optimizer.precondition is None else optimizer.precondition
    if precondition is None:
        precondition = False if is_written else usual
    if isinstance(given, str):
        make = named_optimizers()[given]
        return Descent(given, make, precondition, optimizer.batch_size, given not in OWN_STEP)
    key, make = fingerprint(given) or object(), (lambda _: given) if is_written else given
    return Descent(key, make, precondition, optimizer.batch_size, not is_written)


def on_parameters(solver: Descent, parameters: ParameterMap, limits: Constraints) -> Descent:
    """It is to see a dict of the parameters that aren't tied or, failing that, nor fixed."""
    places, fixed = {}, (limits.lower >= limits.upper).reshape(-1, parameters.size).all(0)
    for name, part in parameters.arguments.free.items():
        if isinstance(part, Tree):  # As Equinox filters a module, what isn't fitted is None.
            slots = tuple(slot if isinstance(slot, Tensor) else None for slot in part.slots)
            part = replace(part, slots=slots)
        places[name] = part.built(np.arange(parameters.size)[parameters.slices[name]])
    moving = {name: at for name, at in places.items() if not fixed[parameters.slices[name]].all()}
    layouts = (_layout(tree) for tree in (places, moving or places))
    return solver.but(layouts=tuple(dict.fromkeys(layouts)))


def _layout(places: object) -> ParameterTree:
    leaves, definition = jax.tree.flatten(places)
    return ParameterTree(
        definition, tuple((int(a.flat[0]) if a.size else 0, a.shape) for a in leaves)
    )


def driven(problem: Independent, starts: np.ndarray, course: Course) -> Outcome[np.ndarray]:
    """`descend`, in whichever way the optimizer allows."""
    solver = course.solver
    try:
        return descend(problem, starts, course)
    except InputError as refusal:
        if solver.takes_rate and isinstance(refusal.__cause__, ConcretizationTypeError):
            return _rate_by_rate(problem, starts, course)
        if len(solver.layouts) == 1:
            raise
    return driven(problem, starts, course.but(solver=solver.but(layouts=solver.layouts[1:])))


def _rate_by_rate(problem: Independent, starts: np.ndarray, course: Course) -> Outcome[np.ndarray]:
    """With a kernel for each, since it wants its rate as a number, as some schedules do."""
    solver, parts = course.solver, []
    rates, seeds = (np.broadcast_to(a, len(starts)) for a in (course.rate, course.seed))
    for lanes in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(rates)) + 1):
        made = solver.make(rate := float(rates[lanes[0]]))
        own = solver.but(key=(solver.key, rate), make=lambda _, t=made: t, takes_rate=False)
        own_course = course.but(solver=own, rate=rate, seed=seeds[lanes])
        parts.append(driven(problem.take(lanes), starts[lanes], own_course))
    return Outcome.joined(parts)


def optimize(problem: Independent, starts: np.ndarray, course: Course) -> Outcome[np.ndarray]:
    """A fit's descent. Where we choose the rate, it is no worse than the plain optimizer."""
    solver = course.solver
    is_ours = solver.takes_rate or isinstance(solver.key, str)
    if not is_ours:
        return driven(problem, starts, course)
    if not solver.whitens:
        return _at_usual_rates(problem, starts, course)
    rate = 1.0 if solver.key in _OWN_SCALE else _WHITENED_RATE
    outcome = driven(problem, starts, course.but(rate=rate))
    doubtful = ~is_clean(outcome)
    if problem.curved.any():
        doubtful |= (outcome.inflation > _SLOPPY) | leaves_signal(problem, outcome)
    elif problem.likelihood.loss is None:
        doubtful = ~(outcome.distance <= course.tol)
    if not len(lanes := np.flatnonzero(doubtful & np.isfinite(outcome.cost))):
        return outcome
    plain = course.but(solver=solver.but(precondition=False))
    other = _at_usual_rates(problem.take(lanes), starts[lanes], plain)
    margin = STATIONARY**2 * other.dispersion + other.rounding
    better = np.flatnonzero(other.cost + margin < outcome.cost[lanes])
    return outcome.put(lanes[better], other.take(better)) if len(better) else outcome


def _at_usual_rates(
    problem: Independent, starts: np.ndarray, course: Course
) -> Outcome[np.ndarray]:
    """Each lane's best."""
    rates = _USUAL_RATES if course.solver.takes_rate else _USUAL_RATES[:1]
    lanes = np.tile(np.arange(len(starts)), len(rates))
    course = course.but(rate=np.repeat(rates, len(starts)), keep_best=True)
    outcome = driven(problem.take(lanes), starts[lanes], course)
    winners = np.nan_to_num(outcome.cost, nan=np.inf).reshape(len(rates), -1).argmin(0)
    return outcome.take(winners * len(starts) + np.arange(len(starts)))
