"""What a solver minimises, inside a kernel, where the lanes are the last axis.

Weights, masks, errors in x and the likelihood all rescale the residuals and the Jacobian here, so
the solvers see plain least squares.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.problem.counts import Counts
from jaxfit.problem.data import Data, Rows
from jaxfit.problem.estimators import Autocorrelation
from jaxfit.problem.likelihoods import Likelihood, Terms
from jaxfit.problem.whitening import couples_rows, predict_in_kernel
from jaxfit.records import Record
from jaxfit.solvers.diagnostics import (
    MOST_PREDICTORS,
    Pearson,
    TrendSums,
    Values,
    finite_or_zero,
    pearson_terms,
    sum_powers,
    sum_scatter,
)
from jaxfit.solvers.linalg import Factorisation, Partial
from jaxfit.solvers.orthogonal import find_feet
from jaxfit.tracing.curve import Columns, KernelCurve

Carry = TypeVar("Carry")
_OUTLYING = 2  # scales of a robust loss; a residual counts as at most this toward a trend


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

    rss: Values
    neighbours: Values  # of the products of adjacent residuals
    weight: Values | None = None  # of a robust loss, as are the next two
    influence: Values | None = None  # of the squared slopes of the loss
    curvature: Values | None = None
    pairs: Values | None = None  # of the squared products of adjacent residuals
    scatter: TrendSums | None = None  # for any noise but counts
    pearson: Pearson | None = None  # for counts
    scores: tuple[Values, ...] = ()  # for the noise's estimator


class SumsLayout(NamedTuple):
    """Which sums a block has."""

    is_robust: bool
    is_discrete: bool
    predictors: int  # that are tested for a trend
    scores: int = 0

    @classmethod
    def of(cls, likelihood: Likelihood, predictors: int) -> "SumsLayout":
        tested = min(predictors, MOST_PREDICTORS)
        return cls(likelihood.loss is not None, likelihood.is_discrete, tested, likelihood.n_scores)

    def sums(self, fill: Values) -> Sums:
        sums = Sums(
            *[fill] * (5 if self.is_robust else 2), pairs=fill, scores=(fill,) * self.scores
        )
        if self.is_discrete:
            return sums._replace(pearson=Pearson(fill, fill))
        by_predictor = ((fill, fill),) * self.predictors
        return sums._replace(scatter=TrendSums(fill, fill, fill, (fill, fill, fill), by_predictor))

    def moments(self, fill: Values) -> "Moments":
        return Moments(fill, fill, fill, fill, ((fill,) * 4,) * self.predictors)


class Linearisation(NamedTuple):
    factor: Values  # of [J r]
    cost: Values
    sums: Sums


class Tally(NamedTuple):
    """A linearisation of the rows so far."""

    partial: Partial
    cost: Array
    sums: Sums
    last: Array  # the latest row's residual


class Moments(NamedTuple):
    used: Values  # rows
    weight: Values  # the sum of the squared weights
    mean: Values  # of y
    total: Values  # the weighted sum of squares about that mean
    powers: tuple[tuple[Values, ...], ...] = ()  # the sums of each tested predictor's first four

    @property
    def size(self) -> Values:
        return self.total + self.weight * self.mean**2

    def pool(self, other: "Moments", where: Callable = np.where) -> "Moments":
        """Those of both sets of rows (Chan, Golub and LeVeque, 1983)."""
        both = add_up([self, other])
        gap = where(other.weight > 0, other.mean - self.mean, 0)
        shift = gap * where(other.weight > 0, other.weight / both.weight, 0)
        return both._replace(mean=self.mean + shift, total=both.total + shift * (gap * self.weight))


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
        return SumsLayout.of(self.likelihood, len(self.first_row()[1]))

    def first_row(self) -> tuple[Array, Array]:
        """Its y and its tested predictors."""
        return self.data.y[0], self.data.x[-MOST_PREDICTORS:, 0]

    def preceding(self, last: Array, residual: Array) -> Array:
        """The residual before each of these, which follow the `last`."""
        return jnp.concatenate([last[None], residual[:-1]])

    def predict(self, rows: Data[Array], values: Array, live: Array, of_moments: bool) -> Array:
        """What AR(1) noise leads one to expect of each row's values, from the rows before."""
        assert rows.rho is not None
        return predict_in_kernel(values, live, rows.rho, rows.series)

    def whiten(
        self, rows: Data[Array], values: Array, live: Array, of_moments: bool = False
    ) -> Array:
        """W times (any, rows, lanes) values, which are zero in the rows that don't count."""
        if rows.whiten is not None:
            return rows.whiten[..., 0] @ values
        return self._innovate(rows, values, live, of_moments)[0]

    def _innovate(
        self, rows: Data[Array], values: Array, live: Array, of_moments: bool
    ) -> tuple[Array, Array, Array]:
        """Under AR(1) noise: the whitened values, phi, and what was expected of each value."""
        with_ones = jnp.concatenate([live[None].astype(values.dtype), values])
        phi, expected = jnp.split(self.predict(rows, with_ones, live, of_moments), [1])
        return (values - expected) * lax.rsqrt(1 - phi * phi), phi[0], expected

    def linearise_rows(self, space: Space, theta: Array) -> Callable:
        """The map from some rows to the curve, its derivatives, and those rows as weighted."""
        derivatives = self.curve.linearised(theta, space.lower, space.upper)

        def at(rows: Data[Array]) -> tuple[Array, Columns, Data[Array]]:
            rows, shift = self._at_feet(rows, theta)
            fitted, columns = derivatives(rows.x)
            return fitted + shift, columns, rows

        return at

    def tally(self, space: Space, theta: Array, start: Tally) -> Tally:
        """Add its rows at theta."""
        linearise, (first_y, first_x) = self.linearise_rows(space, theta), self._origin()

        def add(tally: Tally, given: Data[Array], live: Array) -> Tally:
            live = jnp.broadcast_to(live, (len(live), theta.shape[1]))
            fitted, columns, rows = linearise(given)
            if couples_rows(rows):
                terms, columns = self._whitened_terms(fitted, columns, rows, live, space.free)
            else:
                terms = self.likelihood.terms(fitted, _as_rows(rows))
            residual = jnp.where(live, terms.residual, 0)
            products = residual * self.preceding(tally.last, residual)
            sums = _sum_terms(terms, products, live)
            if isinstance(self.likelihood, Counts):
                pearson = pearson_terms(
                    self.likelihood, self.likelihood.mean_of(fitted), _as_rows(rows)
                )
                sums = sums._replace(pearson=_sum_live(pearson, live))
            else:
                level = jnp.where(live, abs(fitted) - abs(first_y), 0)
                root = jnp.where(live, jnp.sqrt(_size(terms, rows)), 0)
                scatter = sum_scatter(root, level, _offsets(given, first_x, live), _total)
                sums = sums._replace(scatter=scatter)
            columns, scores = _rescale(columns, terms.gain, live, space.free), terms.scores
            if terms.coupling is not None:
                scores += tuple(column * terms.coupling for column in columns)
            sums = sums._replace(scores=_sum_live(scores, live))
            return Tally(
                space.algebra.add(tally.partial, columns, residual),
                tally.cost + _sum_live(terms.cost, live),
                add_up([tally.sums, sums]),
                residual[-1],
            )

        return self.fold(add, start)

    def cost_and_gradient(self, space: Space, theta: Array) -> tuple[Array, Array]:
        """The cost and half its gradient, J'r, in reverse mode."""

        def add(carry: tuple[Array, Array], rows: Data[Array], live: Array) -> tuple[Array, Array]:
            rows, shift = self._at_feet(rows, theta)
            fitted, pull = self.curve.pullback(rows.x, theta, space.lower, space.upper)
            live = jnp.broadcast_to(live, (len(live), theta.shape[1]))
            if couples_rows(rows):
                excess, gain = self.likelihood.standardised(fitted + shift, rows.y, _weight(rows))
                whiten = partial(self.whiten, rows, live=live)
                (excess,), transpose = jax.vjp(whiten, jnp.where(live, excess, 0)[None])
                terms = self._loss_terms(excess, rows)
                slope = (
                    transpose(jnp.where(live, terms.residual * terms.gain, 0)[None])[0][0] * gain
                )
            else:
                terms = self.likelihood.terms(fitted + shift, _as_rows(rows))
                slope = terms.residual * terms.gain
            return carry[0] + _sum_live(terms.cost, live), carry[1] + pull(
                jnp.where(live, slope, 0)
            )

        return self.fold(add, (jnp.zeros_like(theta[0]), jnp.zeros_like(theta)))

    def moments(self, lanes: int) -> Moments:
        """Of its rows, whatever the parameters."""
        first_y, first_x = self._origin()

        def add(sums: Moments, rows: Data[Array], live: Array) -> Moments:
            unit = self.likelihood.level_weight(rows.y, _weight(rows) * jnp.ones_like(rows.y))
            y = (rows.y - first_y) * unit
            if couples_rows(rows):
                live = jnp.broadcast_to(live, (len(live), lanes))
                both = jnp.stack([jnp.where(live, unit, 0), jnp.where(live, y, 0)])
                unit, y = self.whiten(rows, both, live, of_moments=True)
            parts = _sum_live((jnp.ones_like(y), unit * unit, unit * y, y * y), live)
            powers = sum_powers(_offsets(rows, first_x, live), _total)
            return add_up([sums, Moments(*parts, powers)])

        empty = self.layout.moments(jnp.zeros(lanes, first_y.dtype))
        used, units, first, second, powers = self.fold(add, empty)
        shift = jnp.where(units > 0, first / units, 0)
        return Moments(used, units, first_y + shift, jnp.maximum(second - first * shift, 0), powers)

    def _origin(self) -> tuple[Array, Array]:
        """Sums about values from the data keep their digits when those have a large offset."""
        return jax.tree.map(finite_or_zero, self.first_row())

    def _whitened_terms(
        self, fitted: Array, columns: Columns, rows: Data[Array], live: Array, free: Array
    ) -> tuple[Terms, Columns]:
        """Standardise the residuals and the Jacobian, whiten them, and then apply any loss."""
        excess, gain = self.likelihood.standardised(fitted, rows.y, _weight(rows))
        both = jnp.stack([jnp.where(live, excess, 0), *_rescale(columns, gain, live, free)])
        if not self.likelihood.n_scores or rows.rho is None:
            excess, *columns = self.whiten(rows, both, live)
            return self._loss_terms(excess, rows), columns
        (excess, *columns), phi, expected = self._innovate(rows, both, live, False)
        gap = 1 if rows.weight is None else jnp.log(abs(phi)) / jnp.log(abs(rows.rho))
        before, slope = jnp.where(phi == 0, 0, jnp.stack([expected[0] / phi, gap * phi / rows.rho]))
        scores = Autocorrelation.score(both[0], before, phi, slope)
        return self._loss_terms(excess, rows)._replace(scores=scores), columns

    def _loss_terms(self, excess: Array, rows: Data[Array]) -> Terms:
        zero = jnp.zeros((1, 1), excess.dtype)
        return Likelihood(self.likelihood.loss).terms(excess, Rows(zero, zero + 1, rows.scale))

    def _at_feet(self, rows: Data[Array], theta: Array) -> tuple[Data[Array], Array | float]:
        """With errors in x, the rows at their feet, and what to add to the curve there."""
        if rows.x_sigma is None:
            return rows, 0.0
        x = jnp.broadcast_to(rows.x, (*rows.x.shape[:2], theta.shape[1]))
        slopes_at = partial(self.curve.slopes, theta=theta)
        x, shift, weight = find_feet(slopes_at, x, rows.y, _weight(rows), rows.x_sigma)
        return rows.but(x=x, weight=weight), shift


@dataclass(frozen=True)
class Objective(Record):
    space: Space
    measured: KernelBlock
    priors: KernelBlock | None = None

    def linearise(self, theta: Array) -> Linearisation:
        algebra, (p, lanes), zero = self.space.algebra, theta.shape, jnp.zeros_like(theta[0])
        sums = self.measured.layout.sums(zero)
        empty = Tally(algebra.empty(p + 1, lanes, theta.dtype), zero, sums, zero)
        whole = measured = self.measured.tally(self.space, theta, empty)
        if self.priors is not None:
            so_far = measured._replace(sums=self.priors.layout.sums(zero))
            whole = self.priors.tally(self.space, theta, so_far)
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


def _sum_live(parts: Carry, live: Array) -> Carry:
    return jax.tree.map(lambda part: jnp.where(live, part, 0).sum(0), parts)


def _sum_terms(terms: Terms, products: Array, live: Array) -> Sums:
    """`products` are those of each residual with the one before."""
    sums = Sums(_sum_live(terms.square, live), _total(products), pairs=_total(products, products))
    if (loss := terms.robust) is None:
        return sums
    parts = _sum_live((loss.weight, loss.weight**2 * terms.square, loss.curvature), live)
    return sums._replace(weight=parts[0], influence=parts[1], curvature=parts[2])


def _size(terms: Terms, rows: Data[Array]) -> Array:
    """Of each residual, toward a trend."""
    if terms.robust is None or rows.scale is None:
        return abs(terms.residual) if terms.size is None else terms.size
    return jnp.minimum(jnp.sqrt(terms.square), _OUTLYING * rows.scale)


def _offsets(rows: Data[Array], first: Array, live: Array) -> list[Array]:
    """The tested predictors, less their `first` values. The last may number the outputs."""
    x = rows.x if vars(rows).get("predictors") is None else vars(rows)["predictors"]
    return [jnp.where(live, x[j] - first[j], 0) for j in range(-len(first), 0)]


def _weight(rows: Data[Array]) -> Array:
    return jnp.ones((1, 1), rows.y.dtype) if rows.weight is None else rows.weight


def _as_rows(rows: Data[Array]) -> Rows:
    return Rows(rows.y, _weight(rows), rows.scale, rows.limits)


def _rescale(columns: Columns, gain: Array, live: Array, free: Array) -> Columns:
    # `where` and not a product: a fixed parameter's derivative may be NaN.
    if not isinstance(columns, Sequence):
        return jnp.where(live & free[:, None], columns * gain, 0)
    return [jnp.where(live & free[j], column * gain, 0) for j, column in enumerate(columns)]


def add_up(trees: Sequence[Carry]) -> Carry:
    """Leaf by leaf."""
    return reduce(partial(jax.tree.map, operator.add), trees)


def select(condition: Array, if_true: Carry, if_false: Carry) -> Carry:
    """`where`, lane by lane, over two trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
