"""Three ways to compress the rows of [J r] into a small factor, and to solve with it.

A factor has shape (p + 1, p + 1, lanes), and the residual is its last column. Loops over the
parameters are left rolled, so compile time doesn't grow with their number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.tolerances import WIDE
from jaxfit.tracing.curve import Columns

Partial = Array | list[list[Array]]  # a factor of the rows so far
_UNROLLED = 8  # columns; past this, a separate sum for each pair takes too long to compile


class DampedStep(NamedTuple):
    """The minimiser of |J step + r|^2 + sum(damping * step^2)."""

    step: Array
    gain: Array  # how far that sum falls
    variance: Array  # the diagonal of the inverse Hessian; zero for a column left out
    root: Any = None  # the inverse Hessian is the sum of root[k] root[k]'


class Factorisation:
    """By default the factor is R, of [J r] = QR, stored column by column."""

    def empty(self, size: int, lanes: int, dtype: np.dtype) -> Any:
        return jnp.zeros((size, size, lanes), dtype)

    def add(self, partial: Any, columns: Columns, residual: Array) -> Any:
        """Take in some more rows."""
        return self.triangle(jnp.concatenate([partial, _stack(columns, residual)], axis=1))

    def finish(self, partial: Any) -> Array:
        return partial

    def triangle(self, columns: Array) -> Array:
        raise NotImplementedError

    def squared_norms(self, factor: Array) -> Array:
        return (factor * factor).sum(1)

    def gradient(self, factor: Array) -> Array:
        return (factor[:-1] * factor[-1]).sum(1)

    def solve(self, factor: Array, damping: Array, free: Array, noise: Array | float) -> DampedStep:
        """Solve for the `free` columns, less any within `noise` of depending on earlier ones."""
        raise NotImplementedError


class Gram(Factorisation):
    """The normal equations: the fastest over many lanes, but they square the condition number.

    The factor is [J r]'[J r], and sweeping J's columns inverts it in place (Goodnight, 1979).
    """

    def empty(self, size: int, lanes: int, dtype: np.dtype) -> Any:
        if size > _UNROLLED:
            return super().empty(size, lanes, dtype)
        return [[jnp.zeros(lanes, dtype)] * (i + 1) for i in range(size)]

    def add(self, partial: Any, columns: Columns, residual: Array) -> Any:
        if len(partial) > _UNROLLED:
            stacked = lax.optimization_barrier(
                stack_rows([*columns, residual], residual.shape[1]).reshape(-1, *residual.shape)
            )
            if stacked.shape[1] > 8:
                return partial + (stacked * stacked[:, None]).sum(2)
            return partial + sum(row * row[:, None] for row in stacked.swapaxes(0, 1))
        # Without the barrier, XLA evaluates the model again inside every product.
        every = lax.optimization_barrier([*columns, residual])
        return [
            [total + (every[i] * every[j]).sum(0) for j, total in enumerate(row)]
            for i, row in enumerate(partial)
        ]

    def finish(self, partial: Any) -> Array:
        size = len(partial)
        if size > _UNROLLED:
            return partial
        entries = [partial[max(i, j)][min(i, j)] for i in range(size) for j in range(size)]
        return stack_rows(entries, len(entries[0])).reshape(size, size, -1)

    def squared_norms(self, factor: Array) -> Array:
        return _diagonal(factor)

    def gradient(self, factor: Array) -> Array:
        return factor[-1, :-1]

    def solve(self, factor: Array, damping: Array, free: Array, noise: Array | float) -> DampedStep:
        size = len(factor)
        index = lax.broadcasted_iota(np.int32, (size, 1), 0)
        floor = jnp.where(free, noise * _diagonal(factor)[:-1], np.inf)

        def sweep(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            matrix, gain = carry
            row = at_index(matrix, k)
            pivot = at_index(row, k) + at_index(damping, k)
            inverse = jnp.where(pivot > at_index(floor, k), 1 / pivot, 0)
            row = jnp.where(index == k, -1, row)
            row, scaled = lax.optimization_barrier((row, row * inverse))
            rest = jnp.where((index == k) | (index == k)[:, None], 0, matrix)
            return rest - row[:, None] * scaled, gain + row[-1] * scaled[-1]

        swept, gain = lax.fori_loop(0, size - 1, sweep, (factor, jnp.zeros_like(factor[0, 0])))
        return DampedStep(-swept[-1, :-1], gain, -_diagonal(swept)[:-1])


class GramSchmidt(Factorisation):
    """QR by modified Gram-Schmidt, which is stable on [J r] (Björck, 1967), in plain arithmetic."""

    def triangle(self, columns: Array) -> Array:
        return _orthogonalise(columns, jnp.zeros_like(columns[:, 0]))[0]

    def solve(self, factor: Array, damping: Array, free: Array, noise: Array | float) -> DampedStep:
        floor = jnp.where(free, noise**2 * self.squared_norms(factor)[:-1], np.inf)
        _, mix, inverses, gain = _orthogonalise(_damp(factor, damping), floor)
        root = mix[:-1, :-1] * jnp.sqrt(inverses)[:, None]
        return DampedStep(mix[-1, :-1], gain, (root * root).sum(0), root)


class Householder(Factorisation):
    """LAPACK's QR, by reflections (Golub, 1965): for the `lstsq` reference and for wide models."""

    def triangle(self, columns: Array) -> Array:
        return jnp.linalg.qr(columns.T, mode="r").T

    def solve(self, factor: Array, damping: Array, free: Array, noise: Array | float) -> DampedStep:
        norms = self.squared_norms(factor)[:-1]

        def reduced(keep: Array) -> Array:
            kept = jnp.where(jnp.concatenate([keep, jnp.ones_like(keep[:1])])[:, None], factor, 0)
            return self.triangle(_damp(kept, jnp.where(keep, damping, 1)))

        as_it_is = free.all() & (damping == 0).all()
        first = lax.cond(as_it_is, lambda: factor, lambda: reduced(free))
        keep = free & (_diagonal(first)[:-1] ** 2 > noise**2 * norms)
        triangle = lax.cond(jnp.all(keep == free), lambda: first, lambda: reduced(keep))
        upper, projected = triangle[:-1, :-1].T, triangle[-1, :-1]
        identity = jnp.broadcast_to(jnp.eye(len(norms), dtype=factor.dtype), upper.shape)
        right = jnp.concatenate([identity, projected.T[..., None]], axis=-1)
        solved = jnp.where(keep, jax.scipy.linalg.solve_triangular(upper, right).T, 0)
        root = solved[:-1]
        return DampedStep(-solved[-1], (projected**2).sum(0), (root * root).sum(0), root)


GRAM, GRAM_SCHMIDT, HOUSEHOLDER = Gram(), GramSchmidt(), Householder()


def stable_factorisation(n_parameters: int) -> Factorisation:
    return GRAM_SCHMIDT if n_parameters <= WIDE else HOUSEHOLDER


def stack_rows(arrays: Sequence[Array], lanes: int) -> Array:
    """Join arrays as (values, lanes), by copies: XLA's concatenate branches on every element."""
    parts = [lax.reshape(a, (a.size // a.shape[-1], a.shape[-1])) for a in arrays]
    stacked, at = jnp.zeros((sum(map(len, parts)), lanes), parts[0].dtype), 0
    for part in parts:
        part = lax.broadcast_in_dim(part, (len(part), lanes), (0, 1))
        corner = (np.int32(at), np.int32(0))
        stacked = lax.dynamic_update_slice(stacked, part, corner, allow_negative_indices=False)
        at += len(part)
    return stacked


def _stack(columns: Columns, residual: Array) -> Array:
    if isinstance(columns, Sequence):
        return jnp.stack([*columns, residual])
    return jnp.concatenate([columns, residual[None]])


def at_index(array: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(array, k, keepdims=False, allow_negative_indices=False)


def _diagonal(matrix: Array) -> Array:
    return matrix.reshape(-1, matrix.shape[-1])[:: len(matrix) + 1]


def _identity(columns: int, rows: int) -> Array:
    shape = (columns, rows, 1)
    return lax.broadcasted_iota(np.int32, shape, 0) == lax.broadcasted_iota(np.int32, shape, 1)


def _damp(factor: Array, damping: Array) -> Array:
    penalty = jnp.where(_identity(len(factor), len(damping)), jnp.sqrt(damping), 0)
    return jnp.concatenate([factor, penalty], axis=1)


def _orthogonalise(columns: Array, floor: Array) -> tuple[Array, Array, Array, Array]:
    """Take each column whose squared length exceeds its `floor` out of the later ones.

    Returns R, each result as a mix of the columns, the inverse squared lengths, and how much of
    the last column's squared length went.
    """
    size, _, lanes = columns.shape
    index = lax.broadcasted_iota(np.int32, (size, 1), 0)

    def remove(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        columns, triangle, mix, inverses, gain = carry
        column = at_index(columns, k)
        dots = (columns * column).sum(1)
        pivot = at_index(dots, k)
        inverse = jnp.where(pivot <= at_index(floor, k), 0, 1 / pivot)
        share = jnp.where(index > k, dots * inverse, 0)[:, None]
        row = jnp.where(index >= k, dots * jnp.sqrt(inverse), 0)
        return (
            columns - share * column,
            jnp.where(index == k, row[:, None], triangle),
            mix - share * at_index(mix, k),
            jnp.where(index[: len(floor)] == k, inverse, inverses),
            gain + row[-1] ** 2,
        )

    zeros = jnp.zeros((size, size, lanes), columns.dtype)
    start = (columns, zeros, zeros + _identity(size, size), jnp.zeros_like(floor), zeros[0, 0])
    return lax.fori_loop(0, len(floor), remove, start)[1:]
