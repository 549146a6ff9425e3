"""The noise behind correlated residuals, as an AR(1) process: R[i, j] = rho**|i - j|.

The residuals are (I - B'B) e, for the noise e and an orthonormal basis B of the Jacobian. The fit
has thus taken up much of a slow noise. So each estimate here matches a sum that the residuals show
to the one that they would be expected to show (Durbin and Watson, Biometrika 37, 1950).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfit.inference.sandwich import Influence

_FEWEST_SPANS = 2  # of the correlation, 1 / (1 - rho), in the rows: they can't show a longer one
_STEPS = 4  # each takes off most of the bias that is left in rho
_FEWEST_BLOCKS = 6  # beyond one for each parameter
_PLAIN_DRIFT = 2  # times the slow power of AR(1); that many blocks seldom show more by chance


class Autoregression(NamedTuple):
    """For each lane."""

    rho: np.ndarray
    variance: np.ndarray  # at which AR(1) has the slow power that the residuals show
    dof: np.ndarray  # on which that rests


def fit_autoregression(parts: Sequence[Influence], pooled: bool) -> list[Autoregression]:
    """`pooled` curves have one correlation, and one amount of drift."""

    def ratios(pairs: list[np.ndarray]) -> list[np.ndarray]:
        """Of (2, lanes) sums."""
        whole = np.sum([pair.sum(-1, keepdims=True) for pair in pairs], 0)
        pairs = [np.broadcast_to(whole, pair.shape) for pair in pairs] if pooled else pairs
        return [np.nan_to_num(above / below, posinf=0) for above, below in pairs]

    seen = [np.array([_lagged(r.scores, r.scores), np.vecdot(r.scores, r.scores)]) for r in parts]
    shown = ratios(seen)
    rhos = list(map(_limit, parts, shown))
    expected = list(map(_expect_lagged_and_squared, parts, rhos))
    for _ in range(_STEPS):
        gaps = map(np.subtract, shown, ratios(expected))
        rhos = list(map(_limit, parts, map(np.add, rhos, gaps)))
        expected = list(map(_expect_lagged_and_squared, parts, rhos))
    variances = [shows[1] / should[1] for shows, should in zip(seen, expected, strict=True)]
    drifts = ratios(list(map(_measure_drift, parts, rhos, variances)))
    return list(map(_allow_for_drift, parts, rhos, variances, drifts))


def _limit(rows: Influence, rho: np.ndarray) -> np.ndarray:
    return rho.clip(0, (1 - _FEWEST_SPANS / rows.live.sum(-1)).clip(0))


def _expect_lagged_and_squared(rows: Influence, rho: np.ndarray) -> np.ndarray:
    """The sums of the residuals' adjacent products and of their squares, for unit variance."""
    basis, live = rows.basis, rows.live
    spread = correlate(basis, rho) * live[:, None]
    taken = basis @ spread.mT
    squares = live.sum(-1) - np.trace(taken, 0, 1, 2)
    lagged = rho * _lagged(1.0 * live, 1.0 * live) + _lagged(taken @ basis, basis).sum(-1)
    lagged -= (_lagged(basis, spread) + _lagged(spread, basis)).sum(-1)
    return np.array([lagged, squares])


def _count_spare_blocks(rows: Influence) -> np.ndarray:
    return np.maximum(np.cbrt(rows.live.sum(-1)) // 1, _FEWEST_BLOCKS)


def _measure_drift(rows: Influence, rho: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The squared sums of long blocks of residuals: as they are, and as AR(1) expects them.

    White noise on top of a slow drift hides that drift from the lag-1 correlation, but not from
    these (Ibragimov and Mueller, J. Bus. Econ. Stat. 28, 2010).
    """
    basis, live = rows.basis, rows.live
    blocks = _count_spare_blocks(rows) + rows.basis.any(-1).sum(-1)
    block = ((live.cumsum(-1) - 1).clip(0) * (blocks / live.sum(-1))[:, None]).astype(int)
    most = int(blocks.max(initial=0))
    places = (block + most * np.arange(len(block))[:, None]).ravel()

    def add_up(values: np.ndarray) -> np.ndarray:
        """(lanes, any, rows) to (lanes, any, blocks)."""
        sums = [np.bincount(places, a.ravel(), most * len(block)) for a in values.swapaxes(0, 1)]
        return np.reshape(sums, (len(sums), len(block), most)).swapaxes(0, 1)

    spread = correlate(basis, rho) * live[:, None]
    sums, sizes = add_up(np.stack([rows.scores, 1.0 * live], 1)).swapaxes(0, 1)
    of_basis, r = add_up(basis), rho[:, None]
    of_noise = sizes * (1 + r) / (1 - r) - 2 * r * (1 - r**sizes) / (1 - r) ** 2
    taken = (of_basis * (2 * add_up(spread) - basis @ spread.mT @ of_basis)).sum(1)
    return np.array([(sums**2).sum(-1) / variance, (of_noise - taken).sum(-1)])


def _allow_for_drift(
    rows: Influence, rho: np.ndarray, variance: np.ndarray, drift: np.ndarray
) -> Autoregression:
    # The slow power goes as (1 - rho)**-2, and rho has the variance (1 - rho**2) / n.
    dof = rows.live.sum(-1) * (1 - rho) / (1 + rho) / 2
    dof = np.where(drift > _PLAIN_DRIFT, np.minimum(dof, _count_spare_blocks(rows)), dof)
    return Autoregression(rho, variance * np.maximum(drift, 1), dof)


def _lagged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(first[..., 1:], second[..., :-1])


def correlate(values: np.ndarray, rho: np.ndarray) -> np.ndarray:
    """R times (lanes, any, rows) values. R's inverse is tridiagonal, so that is one quick solve.

    It is L D L', where L has -rho below a unit diagonal, and D is 1 / (1 - rho**2) but for a last
    1. The lanes are laid end to end.
    """
    from scipy.linalg import get_lapack_funcs

    if not values.size or values.shape[-1] == 1:
        return values
    lanes, columns, rows = values.shape
    below = -rho[:, None] * (np.arange(rows) < rows - 1)
    stacked = np.array(values.swapaxes(0, 1), float, order="C").reshape(columns, -1)
    stacked[~np.isfinite(stacked)] = 0  # It would spoil the other lanes.
    (solve,) = get_lapack_funcs(["pttrs"], [stacked])
    found = solve(1 / (1 - below.ravel() ** 2), below.ravel()[:-1], stacked.T, overwrite_b=True)[0]
    return found.T.reshape(columns, lanes, rows).swapaxes(0, 1)
