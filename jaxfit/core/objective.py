"""What a solver minimises: a curve against data, a block of rows at a time.

Weights, masks, errors in x and the loss all rescale the residuals and the Jacobian here, so the
solvers see plain least squares.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.core.linalg import Columns, Factorisation
from jaxfit.core.losses import LOSSES

PER_ROW = ("x", "y", "weight", "x_sigma")
_PROJECTION_STEPS = 12


class Curve(Protocol):
    """A model on lanes: x is (predictors, rows, lanes) and theta is (p, lanes)."""

    linear: tuple[bool, ...]  # parameters in which it is jointly linear
    numerical: bool  # evaluated on the host, which skips rows and lanes that are NaN

    def linearised(self, theta: Array, free: Any) -> Callable[[Array], tuple[Array, Columns]]:
        """The map from x to the values and their derivatives. Only the `free` ones matter."""

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        """The values, and their derivatives by each predictor."""

    def pullback(self, x: Array, theta: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The values, and the map from r to J'r."""


class Data(NamedTuple):
    """In a kernel, the lanes are a last axis, of length 1 where all lanes share an array.

    On the host they are a first axis, which a shared array lacks.
    """

    x: Any  # (predictors, rows)
    y: Any  # (rows,)
    count: Any  # rows past this number are padding
    weight: Any = None  # 1 / sigma for each row; zero leaves the row out
    x_sigma: Any = None
    whiten: Any = None  # (rows, rows): the inverse Cholesky factor of a covariance
    scale: Any = None  # of a robust loss
    lower: Any = None  # (p,); equal bounds fix a parameter
    upper: Any = None


class Linearisation(NamedTuple):
    factor: Any  # of [J r]
    cost: Array
    sums: tuple[Array, ...]  # for a loss other than the squared: r^2, w, (w r)^2 and curvature


class Moments(NamedTuple):
    used: Array  # rows
    weight: Array  # the sum of the squared weights
    mean: Array  # of y
    total: Array  # the weighted sum of squares about that mean

    @property
    def size(self) -> Array:
        return self.total + self.weight * self.mean**2


@dataclass(frozen=True)
class Objective:
    curve: Curve
    data: Data
    loss: str
    factorisation: Factorisation
    block: int | None  # rows at a time, or all of them

    @property
    def free(self) -> Any:
        return True if self.data.lower is None else self.data.lower < self.data.upper

    @property
    def linear(self) -> Any:
        linear = self.curve.linear
        return (np.array(linear) if isinstance(linear, tuple) else linear)[:, None]

    def clip(self, theta: Array) -> Array:
        if self.data.lower is None:
            return theta
        return jnp.clip(theta, self.data.lower, self.data.upper)

    def movable(self, theta: Array, gradient: Array) -> Array:
        """The parameters that are neither fixed nor pressed against a bound."""
        if self.data.lower is None:
            return jnp.ones(theta.shape, bool)
        pressed = jnp.where(gradient > 0, theta <= self.data.lower, theta >= self.data.upper)
        return self.free & ~pressed

    def linearise(self, theta: Array) -> Linearisation:
        size, lanes = theta.shape
        squared = self.loss == "squared"
        derivatives = self.curve.linearised(theta, self.free)

        def add(carry: Any, rows: Data, live: Array) -> Any:
            partial, sums = carry
            x, shift, weight = self._nearest_points(rows, theta)
            fitted, columns = derivatives(x)
            residual = fitted + shift - rows.y
            if rows.whiten is not None:
                stacked = jnp.stack(jnp.broadcast_arrays(*columns, residual))
                whitened = jnp.einsum("ij,kjl->kil", rows.whiten[..., 0], stacked)
                columns, residual = whitened[:-1], whitened[-1]
            residual = jnp.broadcast_to(residual * weight, (len(live), lanes))
            if not squared:
                cost, w, curvature = LOSSES[self.loss].terms(residual, rows.y, rows.scale)
                parts = (cost, residual**2, w, (w * residual) ** 2, curvature)
                sums = [s + jnp.where(live, p, 0).sum(0) for s, p in zip(sums, parts, strict=True)]
                residual, weight = residual * jnp.sqrt(w), weight * jnp.sqrt(w)
            live = jnp.broadcast_to(live, residual.shape)
            columns = self._rescaled(columns, weight, live)
            return self.factorisation.add(partial, columns, jnp.where(live, residual, 0)), sums

        empty = self.factorisation.empty(size + 1, lanes, theta.dtype)
        zeros = [] if squared else [jnp.zeros(lanes, theta.dtype)] * 5
        partial, sums = self._fold(add, (empty, zeros))
        factor = self.factorisation.finish(partial)
        cost = self.factorisation.squared_norms(factor)[-1] if squared else sums[0]
        return Linearisation(factor, cost, tuple(sums[1:]))

    def cost_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        """The cost and half its gradient, with no Jacobian."""

        def add(carry: Any, rows: Data, live: Array) -> Any:
            x, shift, weight = self._nearest_points(rows, theta)
            fitted, pull = self.curve.pullback(x, theta)
            residual = (fitted + shift - rows.y) * weight
            if rows.whiten is not None:
                residual = rows.whiten[..., 0] @ residual
            terms = LOSSES[self.loss].terms(residual, rows.y, rows.scale)
            slope = jnp.where(live, terms.weight * residual * weight, 0)
            if rows.whiten is not None:
                slope = rows.whiten[..., 0].T @ slope
            return carry[0] + jnp.where(live, terms.cost, 0).sum(0), carry[1] + pull(slope)

        cost, gradient = self._fold(add, (jnp.zeros_like(theta[0]), jnp.zeros_like(theta)))
        return cost, jnp.where(self.free, gradient, 0)

    def moments(self, lanes: int) -> Moments:
        # Sums about a value from the data keep their digits when y has a large offset.
        first = self.data.y[0]
        origin = jnp.where(jnp.isfinite(first), first, 0)

        def add(sums: Any, rows: Data, live: Array) -> Any:
            unit = jnp.ones_like(rows.y) if rows.weight is None else rows.weight
            y = (rows.y - origin) * unit
            if rows.whiten is not None:
                unit, y = rows.whiten[..., 0] @ unit, rows.whiten[..., 0] @ y
            parts = (jnp.ones_like(y), unit * unit, unit * y, y * y)
            return [s + jnp.where(live, p, 0).sum(0) for s, p in zip(sums, parts, strict=True)]

        used, units, first, second = self._fold(add, [jnp.zeros(lanes, origin.dtype)] * 4)
        shift = jnp.where(units > 0, first / units, 0)
        return Moments(used, units, origin + shift, jnp.maximum(second - first * shift, 0))

    def _fold(self, add: Callable[[Any, Data, Array], Any], start: Any) -> Any:
        """Run over the blocks that hold data, so padding costs nothing and changes no digit."""
        block = self.block or len(self.data.y)
        count = self.data.count.astype(np.int32)

        def visit(i: Any, carry: Any) -> Any:
            def cut(array: Array) -> Array:
                return lax.dynamic_slice_in_dim(
                    array, i * block, block, array.ndim - 2, allow_negative_indices=False
                )

            rows = map_rows(cut, self.data) if self.block else self.data
            live = lax.broadcasted_iota(np.int32, (block, 1), 0) + i * block < count
            if rows.weight is not None:
                live &= rows.weight != 0
            if self.curve.numerical:
                rows = rows._replace(x=jnp.where(live, rows.x, np.nan))
            return add(carry, rows, live)

        if self.block is None:
            return visit(0, start)
        return lax.fori_loop(
            np.int32(0), lax.div(count.max() + block - 1, np.int32(block)), visit, start
        )

    def _rescaled(self, columns: Columns, weight: Any, live: Array) -> Columns:
        # `where` and not a product: a fixed parameter's derivative may be NaN.
        free = jnp.broadcast_to(self.free, (len(columns), live.shape[-1]))
        if not isinstance(columns, Sequence):
            return jnp.where(live & free[:, None], columns * weight, 0)
        return [jnp.where(live & free[j], column * weight, 0) for j, column in enumerate(columns)]

    def _nearest_points(self, rows: Data, theta: Array) -> tuple[Array, Any, Any]:
        """Where to evaluate the curve, what to add to its values, and the residuals' weights.

        With errors in x, each point slides to the nearest place on the curve. Its distance from
        the tangent there is its orthogonal distance.
        """
        if rows.x_sigma is None:
            return rows.x, 0.0, 1.0 if rows.weight is None else rows.weight
        y_variance = 1.0 if rows.weight is None else rows.weight**-2

        def tangent(offset: Array) -> tuple[Array, ...]:
            fitted, slopes = self.curve.slopes(rows.x + offset, theta)
            slopes = jnp.where(rows.x_sigma > 0, slopes, 0)
            variance = y_variance + ((slopes * rows.x_sigma) ** 2).sum(0)
            shift = -(slopes * offset).sum(0)
            target = slopes * rows.x_sigma**2 * (rows.y - fitted - shift) / variance
            slid = jnp.where(rows.x_sigma > 0, offset / rows.x_sigma, 0)
            distance = (fitted - rows.y) ** 2 / y_variance + (slid**2).sum(0)
            return offset, distance, target, shift, variance

        def slide(_: Array, carry: Any) -> Any:
            here, stride = carry
            there = tangent(here[0] + stride * (here[2] - here[0]))
            closer = there[1] <= here[1] * (1 + 1e-12)
            return select(closer, there, here), jnp.where(closer, stride, stride / 2)

        here = tangent(jnp.zeros((*rows.x.shape[:2], theta.shape[1]), theta.dtype))
        found, _ = lax.fori_loop(0, _PROJECTION_STEPS, slide, (here, jnp.ones_like(here[1])))
        offset, _, _, shift, variance = found
        return rows.x + offset, shift, lax.rsqrt(variance)


def map_rows(function: Callable[[Any], Any], data: Data) -> Data:
    """Apply `function` to each array that has a value for every row."""
    arrays = ((name, getattr(data, name)) for name in PER_ROW)
    return data._replace(**{name: function(a) for name, a in arrays if a is not None})


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`where`, lane by lane, over two trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
