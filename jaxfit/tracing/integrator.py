"""An adaptive solver of y' = f(t, y, q), with the derivatives of y by its inputs.

It is written for one lane, in JAX, so that both XLA and the native backend compile it. A lane takes
explicit steps until it proves stiff, and linearly implicit ones from then on. Steps end on each
time that is wanted. The source throughout is Hairer and Wanner (1996), Solving Ordinary
Differential Equations II, sections IV.2 and IV.7.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, Node, hoist, in_jax, merge_nodes
from jaxfit.tracing.switches import find_jumps, find_wait, list_switches

_MOST_STEPS, _MORE_FOR_EACH_TIME = 50_000, 100  # a lane that needs more is NaN from there on
# So is one that chatters at a pole: so many rejections, of steps below this share of its time.
_MOST_STUMBLES, _TINY = 100, 1e-6
_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.1, 6.0  # of the next step, as usual
_LOOSER = 1e3  # the derivatives' tolerance: they set the steps only where y is at rest
# One that swells far past its natural size, as in a relaxation oscillator's jump, cancels after.
_FINEST = 1e-10  # So a stiff lane holds it to that size, down to this share of itself.
# At our tolerances an explicit step times the fastest rate is near 0.1, unless that rate has died
# away and still holds the steps back. So many such steps in a row make a lane stiff.
_HELD_BACK, _STIFF_AFTER = 0.6, 6
_OVERSHOOT = 1e-4  # of a step, past a known switch: enough to feel a pulse, and not to jump it
_INSTANT = 1e-13  # of the time: a jump from rest is placed no more finely, whatever the error
_NUDGE = 1e-6  # of a step, in the differences that give the implicit method its second derivatives

# Dormand and Prince's pair of orders 5 and 4 (1980). Its last stage is the result.
_EXPLICIT_TIMES = (0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
_EXPLICIT = (
    (),
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_EXPLICIT_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

# RODAS, a Rosenbrock method of orders 4 and 3. For each stage: c, d, and its rows of a and of e.
_GAMMA = 0.25
_OVERSTATED = 0.2  # its estimate is of the lower order's error, which is many times the result's
_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895)
_LAST = (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136)
_IMPLICIT = (
    (0, _GAMMA, (), ()),
    (0.386, -0.1043, (1.544,), (-5.6688,)),
    (
        0.21,
        0.1035,
        (0.9466785280815826, 0.2557011698983284),
        (-2.430093356833875, -0.2063599157091915),
    ),
    (
        0.63,
        -0.0362,
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    ),
    (1, 0, _FIFTH, (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616)),
    (1, 0, (*_FIFTH, 1), (*_LAST, -6.058818238834054)),
)


@dataclass(frozen=True)
class System:
    """An initial value problem, whose inputs are t0, the d entries of y0, and then those of q."""

    key: tuple  # that of each graph
    rates: tuple[Graph, ...] = field(compare=False)  # f, with x as (t, *y) and theta as q
    rtol: float
    atol: tuple[float, ...]
    longest: float  # of the steps
    by: tuple[int, ...] = ()  # the inputs by which y's derivatives are wanted

    @cached_property
    def at_switches(self) -> tuple[Entry, list[Entry]]:
        """The wait for the next, and what a step across one adds to Z."""
        rates = merge_nodes([graph.value for graph in self.rates])
        return find_wait(rates), find_jumps(rates, self.by, self.rates[0].p)

    def augment(self) -> list[Entry]:
        """The rates of Z = [y S], row by row, where S' = (df/dy) S + df/dq. Here x is (t, *Z.T)."""
        d, entries = len(self.rates), []
        for graph in self.rates:
            entries.append(graph.value)
            for column, i in enumerate(self.by, 1):
                terms = (s * Node("x", column * d + j) for j, s in enumerate(graph.slopes[1:], 1))
                entries.append(sum(terms, graph.columns[i - d - 1] if i > d else 0.0))
        return entries


class Integration(NamedTuple):
    """How far a lane has come."""

    t: Array  # NaN once it has failed
    z: Array  # (d, 1 + directions): y, and beside it its derivatives
    step: Array  # the size of the next
    steps_left: Array
    stumbles: Array  # rejections, since its steps became tiny
    stiffness: Array  # the number of steps in a row that were held back


class Integrator:
    """The solver for one system, at one lane's inputs."""

    def __init__(self, system: System, inputs: Array) -> None:
        d, self.system, self.inputs = len(system.rates), system, inputs
        self._rates = self._bind(system.augment())
        self._jacobian = self._bind([s for graph in system.rates for s in graph.slopes[1:]])
        wait, jumps = system.at_switches
        self._wait, self._jumps = self._bind([wait] * d), self._bind(jumps) if jumps else None
        self._instant = _INSTANT * any(list_switches(graph.nodes) for graph in system.rates)
        # A derivative's natural unit is y's over its input's, as in CVODES.
        sizes = [jnp.where(inputs[i] == 0, 1, abs(inputs[i])) for i in system.by]
        self._units = jnp.stack([jnp.ones((), inputs.dtype), *(1 / size for size in sizes)])
        self._slack = np.array([1, *[_LOOSER] * len(sizes)], inputs.dtype)
        self._atol = np.broadcast_to(system.atol, d).astype(inputs.dtype)[:, None]
        least = 20 * float(jnp.finfo(inputs.dtype).eps)
        self._rtol, self._finest = max(system.rtol, least), max(min(system.rtol, _FINEST), least)

    def _bind(self, entries: list[Entry]) -> Callable[..., Array]:
        """Entries as a function of t, Z and any more numbers, with a row for each of Z's."""
        d, number = len(self.system.rates), self.inputs.dtype.type
        q = jnp.unstack(self.inputs)[1 + d :]
        at = hoist(merge_nodes(entries), q, partial(in_jax, number=number))

        def matrix(t: Array, z: Array, *more: Array) -> Array:
            values = at([t, *jnp.unstack(z.T.ravel()), *more])
            return jnp.stack([number(v) if type(v) is float else v for v in values]).reshape(d, -1)

        return jax.jit(matrix)

    def start(self) -> Integration:
        """At t0. To start later is to start from y0 - f dt."""
        d, number = len(self.system.rates), self.inputs.dtype.type
        t, y = self.inputs[0], self.inputs[1 : 1 + d, None]
        seeds = np.arange(1, 1 + d)[:, None] == np.array(self.system.by, int)
        z = jnp.concatenate([y, seeds.astype(number)], 1)
        if 0 in self.system.by:
            z = jnp.concatenate([y, -self._rates(t, z)[:, :1], z[:, 2:]], 1)
        return Integration(t, z, *jnp.unstack(np.array([np.inf, _MOST_STEPS, 0, 0], number)))

    def advance(self, here: Integration, target: Array) -> tuple[Integration, Array]:
        """On to a time. Also gives Z there, which is NaN if the lane didn't arrive."""
        here = here._replace(steps_left=here.steps_left + _MORE_FOR_EACH_TIME)
        for is_implicit in (False, True):
            is_due = partial(self._is_due, is_implicit, target)
            here = lax.while_loop(is_due, partial(self._step, is_implicit, target), here)
        return here, jnp.where(here.t == target, here.z, np.nan)

    def _is_due(self, is_implicit: bool, target: Array, here: Integration) -> Array:
        is_stiff = here.stiffness >= _STIFF_AFTER
        return (abs(target - here.t) > 0) & (is_stiff if is_implicit else ~is_stiff)

    def _step(self, is_implicit: bool, target: Array, here: Integration) -> Integration:
        """Try a step, and size the next as h (tolerance / error)^(1 / order)."""
        t, z, gap = here.t, here.z, target - here.t
        size = jnp.minimum(lax.stop_gradient(here.step), self.system.longest)
        wait = lax.stop_gradient(self._wait(t, z)[0, 0] + _OVERSHOOT * jnp.minimum(size, abs(gap)))
        reach = jnp.minimum(size, wait + self._instant * abs(t))
        arrives = abs(gap) <= reach
        h = jnp.where(arrives, gap, jnp.where(gap > 0, reach, -reach))
        new, error, pace = (self._implicit if is_implicit else self._explicit)(t, z, h)

        largest = jnp.maximum(abs(z), abs(new))
        allowed = (self._atol + self._rtol * largest[:, :1]) * self._units
        finest = self._finest if is_implicit else self._rtol * self._slack
        allowed = jnp.maximum(allowed * self._slack, finest * largest)
        excess = (abs(error) / allowed).max()
        is_forced = ~(excess <= 1) & (abs(h) < self._instant * abs(t))
        is_good = (excess <= 1) | is_forced
        if self._jumps:
            new += self._jumps(t, z, jnp.where(arrives, target, t + h), *jnp.unstack(new[:, 0]))
        growth = _SAFETY * (excess + 1e-10) ** (-1 / 4 if is_implicit else -1 / 5)
        growth = jnp.where(growth > _MOST_SHRINKING, growth, _MOST_SHRINKING)
        step = jnp.maximum(abs(h) * jnp.minimum(growth, _MOST_GROWTH), self._instant / 2 * abs(t))

        held_back = jnp.where(pace > _HELD_BACK, here.stiffness + 1, 0)
        is_tiny = abs(h) < _TINY * (abs(t - self.inputs[0]) + _TINY * abs(gap))
        has_failed = (here.steps_left <= 0) | (t + h == t) | (here.stumbles >= _MOST_STUMBLES)
        has_failed |= is_forced & ~(excess < np.inf)
        t = jnp.where(is_good, jnp.where(arrives, target, t + h), t)
        there = Integration(
            t=jnp.where(has_failed, np.nan, t),
            z=jnp.where(is_good, new, z),
            step=jnp.where(is_good & (abs(h) < size) & (growth > 1), jnp.maximum(step, size), step),
            steps_left=here.steps_left - 1,
            stumbles=jnp.where(is_tiny, here.stumbles + jnp.where(excess <= 1, 0.0, 1.0), 0),
            stiffness=jnp.where(is_good & ~arrives, held_back, here.stiffness),
        )
        # In native code, all lanes go round for as long as any is due.
        return jax.tree.map(
            partial(jnp.where, self._is_due(is_implicit, target, here)), there, here
        )

    def _explicit(self, t: Array, z: Array, h: Array) -> tuple[Array, Array, Array | float]:
        """The new Z, its error, and h times the fastest rate, from the two stages at t + h."""
        points, slopes = [], []
        for c, weights in zip(_EXPLICIT_TIMES, _EXPLICIT, strict=True):
            points.append(z + h * _combine(weights, slopes) if weights else z)
            slopes.append(self._rates(t + c * h, points[-1]))
        scale = 1 / (self._atol + self._rtol * abs(z[:, :1]))
        rise, run = (abs((a[-1] - a[-2])[:, :1] * scale).max() for a in (slopes, points))
        return points[-1], h * _combine(_EXPLICIT_ERROR, slopes), abs(h) * rise / run

    def _implicit(self, t: Array, z: Array, h: Array) -> tuple[Array, Array, Array | float]:
        """Likewise, by (I / (gamma h) - J) k = F(t + c h, Z + sum a k) + sum e k / h + d h dF/dt.

        F's Jacobian J is block triangular with df/dy on its diagonal, so one inverse serves.
        """
        inverse = _invert(1 / (_GAMMA * h) * np.eye(len(z), dtype=z.dtype) - self._jacobian(t, z))
        first, stages = self._rates(t, z), []
        drift = (self._rates(t + _NUDGE * h, z) - first) * (1 / _NUDGE)

        def solve(columns: Array) -> Array:
            return (inverse[:, :, None] * columns).sum(1)

        for c, d, a, e in _IMPLICIT:
            point = z + _combine(a, stages) if a else z
            right = self._rates(t + c * h, point) + _combine(e, stages) * (1 / h) if a else first
            right = right + d * drift if d else right
            k = solve(right[:, :1])
            if self.system.by:
                nudged = jnp.concatenate([z[:, :1] + _NUDGE * k, z[:, 1:]], 1)
                coupling = (self._rates(t, nudged) - first) * (1 / _NUDGE)
                k = jnp.concatenate([k, solve((right + coupling)[:, 1:])], 1)
            stages.append(k)
        return point + stages[-1], stages[-1] * _OVERSTATED, np.inf


def _combine(weights: Sequence[float], arrays: Sequence[Array]) -> Array:
    first, *others = (weight * a for weight, a in zip(weights, arrays, strict=True) if weight)
    return sum(others, first)


def _invert(matrix: Array) -> Array:
    """By Gauss-Jordan elimination. A small pivot spoils the step, and a shorter step has none."""
    for k, is_pivot in enumerate(np.eye(len(matrix), dtype=bool)):
        row = jnp.where(is_pivot, 1, matrix[k]) * (1 / matrix[k, k])
        others = jnp.where(is_pivot, 0, matrix) - matrix[:, k, None] * row
        matrix = jnp.where(is_pivot[:, None], row, others)
    return matrix


def integrate(system: System, inputs: Array, times: Array) -> Array:
    """Z at each time, as (times, d, 1 + directions)."""
    integrator = Integrator(system, inputs)
    return lax.scan(integrator.advance, integrator.start(), times)[1]
