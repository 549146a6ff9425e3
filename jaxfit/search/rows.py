"""The rows that a search works on: few enough, and with a cost that is always finite."""

import numpy as np

from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.problem.problem import Block, Independent
from jaxfit.search.survey import is_placed, median, sums_by_cell

_MOST_BINNED_PREDICTORS = 3  # with more, a cell is too wide for its mean to stand for it
_FINER = 8  # runs in a bin, and rows in a run, from which averaging in two steps is quicker
_SPIKE = 4  # standard deviations from its neighbours' median, past which a point is an outlier
_LOSS_SCALE = 3  # standard deviations; a generous scale, so that a poor start isn't all outliers


def make_surrogate(problem: Independent) -> Independent:
    """A problem with nearly the same optimum, by least squares or by its robust loss."""
    problem, loss = problem.on_host(), problem.likelihood.loss
    data = problem.likelihood.surrogate(problem.data).but(limits=None, rho=None, series=None)
    if loss and data.scale is None:
        data = data.but(scale=_LOSS_SCALE * _estimate_noise(data))
    # Priors can't be weighed against data whose variance is still unknown.
    priors = problem.priors if problem.likelihood.known_variance else None
    measured = Block(problem.curve, data, Likelihood(loss))
    return problem.but(measured=measured, priors=priors, dtype="float64")


def _estimate_noise(data: Data[np.ndarray]) -> np.ndarray:
    """Each lane's standard deviation, in sigmas: `median|y[i+1] - y[i]| / (0.6745 sqrt(2))`."""
    live, weight = data.live(), 1 if data.weight is None else data.weight[:, 1:]
    jumps, paired = abs(np.diff(data.y)) * weight, live[:, 1:] & live[:, :-1]
    # Most jumps are zero in coarsely rounded data.
    floor = 1e-2 * np.where(paired, jumps, 0).sum(-1) / np.maximum(paired.sum(-1), 1)
    noise = np.maximum(median(jumps, paired) / (0.6745 * 2**0.5), floor)
    return np.where((noise > 0) & (noise < np.inf), noise, 1)


def despike(problem: Independent) -> Independent:
    """Under a robust loss, Hampel's filter: an outlier becomes the median of five points."""
    data = problem.data
    if problem.likelihood.loss is None or data.y.shape[-1] < 5:
        return problem
    padded = np.pad(np.where(data.live(), data.y, np.nan), [(0, 0), (2, 2)], constant_values=np.nan)
    around = np.lib.stride_tricks.sliding_window_view(padded, 5, -1).reshape(-1, 5)
    usual = median(around, ~np.isnan(around)).reshape(len(padded), -1)
    spikes = abs(data.y - usual) * data.weights > _SPIKE * _estimate_noise(data)[:, None]
    return problem.with_data(y=np.where(spikes, usual, data.y))


def sample_rows(problem: Independent, rows: int) -> Independent:
    """On the host, with one row at random from each of so many equal stretches."""
    data, n = problem.data, problem.data.y.shape[-1]
    chosen = ((np.arange(rows) + np.random.default_rng(0).random(rows)) * (n / rows)).astype(int)
    data = data.but(count=np.searchsorted(chosen, data.count))
    return problem.with_data(**vars(data.map_rows(lambda array: np.asarray(array)[..., chosen])))


def bin_rows(problem: Independent, rows: int) -> Independent:
    """On the host, with neighbouring rows averaged in any lane that has more than `rows`.

    Unlike a sample, this keeps all of a faint signal. The likelihood must be a normal one.
    """
    problem = problem.on_host()
    data = problem.data
    if data.count.max() <= rows or not problem.curve.pointwise or data.whiten is not None:
        return problem
    data = _average_runs(data, _FINER * rows)
    placed = is_placed(data)
    each = zip(np.broadcast_to(data.x, (len(placed), *data.x.shape[1:])), placed, strict=True)
    cells = np.array([_assign_cells(x, usable, rows) for x, usable in each])

    def mean(values: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = sums_by_cell(cells, mass, rows + 1)[:, :rows]
        sums = sums_by_cell(cells, np.where(mass > 0, values * mass, 0), rows + 1)[:, :rows]
        return sums / np.where(total > 0, total, np.nan), total

    x = np.stack([mean(each, placed * 1.0)[0] for each in data.x.swapaxes(0, 1)], 1)
    y, mass = mean(data.y, np.where(data.live(), data.weights**2, 0))
    count = np.where(cells < rows, cells, 0).max(-1) + 1
    return problem.with_data(x=x, y=y, weight=np.sqrt(mass), count=count, x_sigma=None)


def _average_runs(data: Data[np.ndarray], runs: int) -> Data[np.ndarray]:
    """Long data that are in order, averaged over runs of rows. That takes no copy of them."""
    x, n = data.x, data.y.shape[-1]
    is_plain = x.shape[1] == 1 and data.weight is None and data.count.min() == n
    if n < _FINER * runs or not is_plain or not (x[..., 1:] >= x[..., :-1]).all():
        return data
    firsts = np.arange(runs) * n // runs
    sizes = np.diff(firsts, append=n)
    x, y = (np.add.reduceat(array, firsts, -1) / sizes for array in (x, data.y))
    return Data(x, y, np.array([runs]), np.sqrt(sizes)[None], scale=data.scale)


def _assign_cells(x: np.ndarray, usable: np.ndarray, rows: int) -> np.ndarray:
    """For each row of one lane's x, its cell in a grid of quantiles, or `rows` to leave it out."""
    kept, cells = np.flatnonzero(usable), np.zeros(len(usable), int)
    chosen = np.random.default_rng(0).choice(kept, min(len(kept), 4 * rows), replace=False)
    if len(kept) <= rows or len(x) > _MOST_BINNED_PREDICTORS:
        chosen = np.sort(chosen[:rows])
        cells += rows
        cells[chosen] = np.arange(len(chosen))
        return cells
    levels = [np.unique(predictor[chosen]) for predictor in x]
    room, sizes = rows, [0] * len(x)
    for done, i in enumerate(np.argsort([len(each) for each in levels])):
        sizes[i] = min(len(levels[i]), int(room ** (1 / (len(x) - done))))
        room //= sizes[i]
    for predictor, values, size in reversed(list(zip(x, levels, sizes, strict=True))):
        edges = values[np.arange(1, size) * len(values) // size]
        cells = cells * size + np.searchsorted(edges, predictor, "right")
    return np.where(usable, cells, rows)


def collapse_lanes(array: np.ndarray) -> np.ndarray:
    """With one lane, if all are the same."""
    pairs = (array[:1], array[-1:]), (array[1:], array[:-1])  # The first is the quicker to fail.
    is_one = all(((a == b) | (a != a) & (b != b)).all() for a, b in pairs)
    return array[:1] if is_one else array
