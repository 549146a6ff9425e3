"""What a solver minimises, inside a kernel, where the lanes are the last axis.

Weights, masks, errors in x and the likelihood all rescale the residuals and the Jacobian here, so
the solvers see plain least squares.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood, Terms
from jaxfit.records import Record
from jaxfit.solvers.diagnostics import (
    MOST_PREDICTORS,
    Pearson,
    Scatter,
    pearson_terms,
    sum_powers,
    sum_scatter,
)
from jaxfit.solvers.linalg import Factorisation, Partial
from jaxfit.tracing.curve import Columns, KernelCurve

Carry = TypeVar("Carry")
_OUTLYING = 2  # scales of a robust loss; a residual counts as at most this toward a trend
_PROJECTION_STEPS = 12  # for errors in x; each at least halves the way to the nearest point


@dataclass(frozen=True)
class Space(Record):
    """All that a solver's step knows of a problem. So one compiled step serves many models."""

    lower: Array  # (p, lanes)
    upper: Array
    linear: Array | np.ndarray  # (p, 1): the parameters in which the curve is jointly linear
    rank_noise: Array | float  # the relative size below which a column's own part is lost
    algebra: Factorisation

    @property
    def free(self) -> Array:
        return self.lower < self.upper

    def clip(self, theta: Array) -> Array:
        return jnp.clip(theta, self.lower, self.upper)

    def movable(self, theta: Array, gradient: Array) -> Array:
        """The parameters that are neither fixed nor pressed against a bound."""
        return self.free & ~jnp.where(gradient > 0, theta <= self.lower, theta >= self.upper)


class Sums(NamedTuple):
    """Over the measured rows."""

    rss: Array
    neighbours: Array  # of the products of adjacent residuals
    weight: Array | None = None  # of a robust loss, as are the next two
    influence: Array | None = None  # of the squared slopes of the loss
    curvature: Array | None = None
    pairs: Array | None = None  # of the squared products of adjacent residuals
    scatter: Scatter | None = None  # for any noise but counts
    pearson: Pearson | None = None  # for counts


class SumsLayout(NamedTuple):
    """Which sums a block has."""

    is_robust: bool
    is_discrete: bool
    predictors: int  # that are tested for a trend

    @classmethod
    def of(cls, likelihood: Likelihood, predictors: int) -> "SumsLayout":
        tested = min(predictors, MOST_PREDICTORS)
        return cls(likelihood.loss is not None, likelihood.is_discrete, tested)

    def sums(self, fill: Array) -> Sums:
        sums = Sums(*[fill] * (5 if self.is_robust else 2), pairs=fill)
        if self.is_discrete:
            return sums._replace(pearson=Pearson(fill, fill))
        by_predictor = ((fill, fill),) * self.predictors
        return sums._replace(scatter=Scatter(fill, fill, fill, (fill, fill, fill), by_predictor))

    def moments(self, fill: Array) -> "Moments":
        return Moments(fill, fill, fill, fill, ((fill,) * 4,) * self.predictors)


class Linearisation(NamedTuple):
    factor: Array  # of [J r]
    cost: Array
    sums: Sums


class Tally(NamedTuple):
    """A linearisation of the rows so far."""

    partial: Partial
    cost: Array
    sums: Sums
    last: Array  # the latest row's residual


class Moments(NamedTuple):
    used: Array  # rows
    weight: Array  # the sum of the squared weights
    mean: Array  # of y
    total: Array  # the weighted sum of squares about that mean
    powers: tuple[tuple[Array, ...], ...] = ()  # the sums of each tested predictor's first four

    @property
    def size(self) -> Array:
        return self.total + self.weight * self.mean**2


@dataclass(frozen=True)
class KernelBlock(Record):
    """A block of residuals. A backend may override `fold`, to visit the rows in its own way."""

    curve: KernelCurve
    data: Data[Array]
    likelihood: Likelihood
    stride: int | None = None  # rows at a time, or all of them

    def fold(self, add: Callable[[Carry, Data[Array], Array], Carry], start: Carry) -> Carry:
        """Call `add(carry, rows, live)` on each run of rows that holds data."""
        stride = self.stride or len(self.data.y)
        count = self.data.count.astype(np.int32)

        def visit(i: Array | int, carry: Carry) -> Carry:
            def cut(array: Array) -> Array:
                return lax.dynamic_slice_in_dim(
                    array, i * stride, stride, array.ndim - 2, allow_negative_indices=False
                )

            rows = self.data.map_rows(cut) if self.stride else self.data
            live = lax.broadcasted_iota(np.int32, (stride, 1), 0) + i * stride < count
            if self.curve.numerical:
                rows = rows.but(x=jnp.where(live, rows.x, np.nan))
            return add(carry, rows, live if rows.weight is None else live & (rows.weight != 0))

        if self.stride is None:
            return visit(0, start)
        runs = lax.div(count.max() + stride - 1, np.int32(stride))
        return lax.fori_loop(np.int32(0), runs, visit, start)

    @property
    def layout(self) -> SumsLayout:
        return SumsLayout.of(self.likelihood, len(self.predictors(self.data)))

    def predictors(self, rows: Data[Array]) -> Array:
        """x as the user gave it."""
        return rows.x

    def first_row(self) -> tuple[Array, Array]:
        """Its y and its predictors."""
        return self.data.y[0], self.data.x[:, 0]

    def preceding(self, last: Array, residual: Array) -> Array:
        """The residual before each of these, which follow the `last`."""
        return jnp.concatenate([last[None], residual[:-1]])

    def tallied(self, space: Space, theta: Array, start: Tally) -> Tally:
        derivatives = self.curve.linearised(theta, space.lower, space.upper)

        def add(tally: Tally, rows: Data[Array], live: Array) -> Tally:
            live = jnp.broadcast_to(live, (len(live), theta.shape[1]))
            x, shift, weight = self._nearest_points(rows, theta)
            fitted, columns = derivatives(x)
            terms = self._terms(fitted + shift, rows, weight, live)
            if rows.whiten is not None:
                stacked = jnp.stack(jnp.broadcast_arrays(live, *columns)[1:])
                columns = _whitened(rows, stacked, live)
            residual = jnp.where(live, terms.residual, 0)
            columns = _rescaled(columns, terms.gain, live, space.free)
            products = residual * self.preceding(tally.last, residual)
            sums = self._sum_rows(rows, live, fitted, terms, products)
            return Tally(
                space.algebra.add(tally.partial, columns, residual),
                tally.cost + jnp.where(live, terms.cost, 0).sum(0),
                jax.tree.map(jnp.add, tally.sums, sums),
                residual[-1],
            )

        return self.fold(add, start)

    def cost_and_gradient(self, space: Space, theta: Array) -> tuple[Array, Array]:
        def add(carry: tuple[Array, Array], rows: Data[Array], live: Array) -> tuple[Array, Array]:
            x, shift, weight = self._nearest_points(rows, theta)
            fitted, pull = self.curve.pullback(x, theta, space.lower, space.upper)
            terms = self._terms(fitted + shift, rows, weight, live)
            slope = jnp.where(live, terms.residual * terms.gain, 0)
            if rows.whiten is not None:
                slope = rows.whiten[..., 0].T @ slope
            return carry[0] + jnp.where(live, terms.cost, 0).sum(0), carry[1] + pull(slope)

        return self.fold(add, (jnp.zeros_like(theta[0]), jnp.zeros_like(theta)))

    def moments(self, lanes: int) -> Moments:
        # Sums about a value from the data keep their digits when y has a large offset.
        first, weight = self.data.y[0], self.data.weight
        origin = jnp.where(jnp.isfinite(first) & (weight is None or weight[0] != 0), first, 0)

        def add(sums: Moments, rows: Data[Array], live: Array) -> Moments:
            unit = jnp.ones_like(rows.y) if rows.weight is None else rows.weight
            unit = self.likelihood.level_weight(rows.y, unit)
            y = (rows.y - origin) * unit
            if rows.whiten is not None:
                unit, y = _whitened(rows, unit, live), _whitened(rows, y, live)
            parts = (jnp.ones_like(y), unit * unit, unit * y, y * y)
            powers = sum_powers(self._offsets(rows, live), _total)
            more = Moments(*(jnp.where(live, part, 0).sum(0) for part in parts), powers)
            return jax.tree.map(jnp.add, sums, more)

        empty = self.layout.moments(jnp.zeros(lanes, origin.dtype))
        used, units, first, second, powers = self.fold(add, empty)
        shift = jnp.where(units > 0, first / units, 0)
        return Moments(used, units, origin + shift, jnp.maximum(second - first * shift, 0), powers)

    def _sum_rows(
        self, rows: Data[Array], live: Array, fitted: Array, terms: Terms, products: Array
    ) -> Sums:
        """`products` are those of each residual with the one before."""

        def total(part: Array) -> Array:
            return jnp.where(live, part, 0).sum(0)

        sums = Sums(total(terms.square), _total(products), pairs=_total(products, products))
        if self.likelihood.is_discrete:
            weight = jnp.ones((1, 1), fitted.dtype) if rows.weight is None else rows.weight
            pearson = pearson_terms(self.likelihood, fitted, rows.y, weight)
            return sums._replace(pearson=jax.tree.map(total, pearson))
        size = abs(terms.residual)
        if (loss := terms.robust) is not None:
            influence, curvature = total(loss.weight**2 * terms.square), total(loss.curvature)
            sums = sums._replace(
                weight=total(loss.weight), influence=influence, curvature=curvature
            )
            size = jnp.minimum(jnp.sqrt(terms.square), _OUTLYING * rows.scale)
        root = jnp.where(live, jnp.sqrt(size), 0)
        level = jnp.where(live, abs(fitted) - abs(_finite(self.first_row()[0])), 0)
        return sums._replace(scatter=sum_scatter(root, level, self._offsets(rows, live), _total))

    def _offsets(self, rows: Data[Array], live: Array) -> list[Array]:
        """Each tested predictor, less its first value. The last may number the outputs."""
        x, first = self.predictors(rows), self.first_row()[1]
        tested = range(len(x) - self.layout.predictors, len(x))
        return [jnp.where(live, x[j] - _finite(first[j]), 0) for j in tested]

    def _terms(self, fitted: Array, rows: Data[Array], weight: Array, live: Array) -> Terms:
        if rows.whiten is None:
            return self.likelihood.terms(fitted, rows.y, weight, rows.scale)
        residual = _whitened(rows, fitted - rows.y, live)
        return self.likelihood.terms(residual, jnp.zeros_like(rows.y), weight, rows.scale)

    def _nearest_points(
        self, rows: Data[Array], theta: Array
    ) -> tuple[Array, Array | float, Array]:
        """Where to evaluate the curve, what to add to its values, and the residuals' weights.

        With errors in x, each point slides to the nearest place on the curve. Its distance from
        the tangent there is its orthogonal distance.
        """
        weight = jnp.ones((1, 1), theta.dtype) if rows.weight is None else rows.weight
        if (x_sigma := rows.x_sigma) is None:
            return rows.x, 0.0, weight
        y_variance = weight**-2

        def tangent(offset: Array) -> _Tangent:
            fitted, slopes = self.curve.slopes(rows.x + offset, theta)
            slopes = jnp.where(x_sigma > 0, slopes, 0)
            variance = y_variance + ((slopes * x_sigma) ** 2).sum(0)
            shift = -(slopes * offset).sum(0)
            target = slopes * x_sigma**2 * (rows.y - fitted - shift) / variance
            slid = jnp.where(x_sigma > 0, offset / x_sigma, 0)
            distance = (fitted - rows.y) ** 2 / y_variance + (slid**2).sum(0)
            return _Tangent(offset, distance, target, shift, variance)

        def slide(_: Array, carry: tuple[_Tangent, Array]) -> tuple[_Tangent, Array]:
            here, stride = carry
            there = tangent(here.offset + stride * (here.target - here.offset))
            closer = there.distance <= here.distance * (1 + 1e-12)
            return select(closer, there, here), jnp.where(closer, stride, stride / 2)

        here = tangent(jnp.zeros((*rows.x.shape[:2], theta.shape[1]), theta.dtype))
        found, _ = lax.fori_loop(0, _PROJECTION_STEPS, slide, (here, jnp.ones_like(here.distance)))
        return rows.x + found.offset, found.shift, lax.rsqrt(found.variance)


class _Tangent(NamedTuple):
    offset: Array  # of the point along x
    distance: Array  # squared, from the observation
    target: Array  # the offset that is nearest on this tangent
    shift: Array
    variance: Array


@dataclass(frozen=True)
class Objective(Record):
    space: Space
    measured: KernelBlock
    priors: KernelBlock | None = None

    def linearise(self, theta: Array) -> Linearisation:
        algebra, (p, lanes), zero = self.space.algebra, theta.shape, jnp.zeros_like(theta[0])
        sums = self.measured.layout.sums(zero)
        empty = Tally(algebra.empty(p + 1, lanes, theta.dtype), zero, sums, zero)
        whole = measured = self.measured.tallied(self.space, theta, empty)
        if self.priors is not None:
            so_far = measured._replace(sums=self.priors.layout.sums(zero))
            whole = self.priors.tallied(self.space, theta, so_far)
        return Linearisation(algebra.finish(whole.partial), whole.cost, measured.sums)

    def cost_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        """The cost and half its gradient, with no Jacobian."""
        cost, gradient = self.measured.cost_and_gradient(self.space, theta)
        if self.priors is not None:
            penalty, pull = self.priors.cost_and_gradient(self.space, theta)
            cost, gradient = cost + penalty, gradient + pull
        return cost, jnp.where(self.space.free, gradient, 0)

    def moments(self, lanes: int) -> Moments:
        return self.measured.moments(lanes)


def _total(*factors: Array) -> Array:
    """Their product, summed over the rows."""
    return reduce(jnp.multiply, factors).sum(0)


def _finite(value: Array) -> Array:
    return jnp.where(jnp.isfinite(value), value, 0)


def _whitened(rows: Data[Array], values: Array, live: Array) -> Array:
    assert rows.whiten is not None
    return rows.whiten[..., 0] @ jnp.where(live, values, 0)


def _rescaled(columns: Columns, gain: Array, live: Array, free: Array) -> Columns:
    # `where` and not a product: a fixed parameter's derivative may be NaN.
    if not isinstance(columns, Sequence):
        return jnp.where(live & free[:, None], columns * gain, 0)
    return [jnp.where(live & free[j], column * gain, 0) for j, column in enumerate(columns)]


def select(condition: Array, if_true: Carry, if_false: Carry) -> Carry:
    """`where`, lane by lane, over two trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
