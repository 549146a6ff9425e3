"""Whitening: the operator W that makes standardised residuals independent.

For a covariance matrix, W is the inverse of its Cholesky factor. For AR(1) noise it takes
e_i to (e_i - phi_i e_j) / sqrt(1 - phi_i^2), where j is the last row before i that counts and
phi_i = rho^(i - j), or zero if there is none (Prais and Winsten, 1954). The rows are taken in the
order of x, which a kernel must be given them in. Each output is a series of its own.

The rows are the last axis here, and values are zero in the rows that don't count.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.problem.data import Data


def couples_rows(data: Data) -> bool:
    """Whether W is more than the identity."""
    return data.whiten is not None or data.rho is not None


def whiten(data: Data[np.ndarray], values: np.ndarray) -> np.ndarray:
    """W times (lanes, ..., rows) values."""
    if data.rho is None:
        return values if data.whiten is None else values @ data.whiten[0].T
    between = tuple(range(1, values.ndim - 1))
    previous, phi, live = (np.expand_dims(a, between) for a in _lags(data))
    before = np.take_along_axis(values, previous, -1)
    return np.where(live, (values - phi * before) / np.sqrt(1 - phi * phi), 0)


def unwhiten(data: Data[np.ndarray], values: np.ndarray) -> np.ndarray:
    """The inverse of `whiten` for (lanes, rows) values, in the rows that count."""
    if data.rho is not None:
        _, phi, live = _lags(data)
        innovations = np.where(live, values * np.sqrt(1 - phi * phi), 0)
        recurrence = np.where(live, phi, 1), innovations
        return live * _in_order(data, _solve_recurrence, *recurrence)
    if data.whiten is None:
        return values
    live, correlated = data.live()[0], np.zeros(values.shape)
    inverse = np.linalg.inv(data.whiten[0][np.ix_(live, live)])
    correlated[..., live] = values[..., live] @ inverse.T
    return correlated


def log_determinant(data: Data[np.ndarray]) -> np.ndarray | float:
    """Of W, for each lane."""
    if data.rho is not None:
        _, phi, live = _lags(data)
        return -(np.log1p(-phi * phi) * live).sum(-1) / 2
    if data.whiten is None:
        return 0.0
    return np.log(data.whiten[0].diagonal()[data.live()[0]]).sum()


def predict_in_kernel(values: Array, live: Array, rho: Array, series: Array | None) -> Array:
    """phi_i times the values in row j, for (any, rows, lanes) values."""
    rows = lax.broadcasted_iota(np.int32, live.shape, 0)
    latest = lax.cummax(jnp.where(live, rows, -1), 0)
    previous = jnp.concatenate([jnp.full_like(latest[:1], -1), latest[:-1]])
    phi = jnp.where(previous < 0, 0, rho ** (rows - previous))
    if series is not None:
        phi *= jnp.take_along_axis(series, jnp.maximum(previous, 0), 0) == series
    return phi * jnp.take_along_axis(values, jnp.maximum(previous, 0)[None], 1)


def find_neighbours(data: Data[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """j and i - j for each row, as (lanes, rows). With no j, the latter is zero."""
    live, order = data.live(), data.find_order()
    rows = np.arange(live.shape[-1])

    def count_back(live: np.ndarray) -> np.ndarray:
        previous = np.roll(np.maximum.accumulate(np.where(live, rows, -1), -1), 1, -1)
        return np.where((previous < 0) | (rows == 0), 0, rows - previous)

    gaps = _in_order(data, count_back, live)
    previous = rows - gaps
    if order is not None:
        previous = np.take_along_axis(order, order.argsort(-1) - gaps, -1)
    if data.series is not None:
        gaps = gaps * (np.take_along_axis(data.series, previous, -1) == data.series)
    return previous, gaps


def correlate_neighbours(rho: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """phi for each row."""
    return (gaps > 0) * (rho[:, None] ** gaps if gaps.max() > 1 else rho[:, None])


def _lags(data: Data[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """j, phi and whether it counts, for each row."""
    assert data.rho is not None
    previous, gaps = find_neighbours(data)
    return previous, correlate_neighbours(data.rho, gaps), data.live()


def _in_order(
    data: Data[np.ndarray], function: Callable[..., np.ndarray], *arrays: np.ndarray
) -> np.ndarray:
    """Apply a function along the rows in the order of x, and put them back."""
    if (order := data.find_order()) is None:
        return function(*arrays)
    found = function(*(np.take_along_axis(array, order, -1) for array in arrays))
    return np.take_along_axis(found, order.argsort(-1), -1)


def _solve_recurrence(factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """e_i = factor_i e_(i-1) + term_i, by doubling each row's reach (Kogge and Stone, 1973)."""
    factors, terms, reach = factors.copy(), terms.copy(), 1
    while reach < terms.shape[-1]:
        terms[..., reach:] += factors[..., reach:] * terms[..., :-reach]
        factors[..., reach:] *= factors[..., :-reach]
        reach *= 2
    return terms
