"""Tries every atom at many sites in many forms, by a few matrix products.

Near the data, a form is linear in any sum within it: f + s (new sum - old sum), where s is the
slope of f by that sum. So the best new term there is the answer of a linear regression, and the
atom g lowers the residual sum of squares by (t.g)**2 / (g.g), once the columns that are fitted
beside it have been projected out of g and the target t.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxfit.discovery.forms import Place, Sum, multiply
from jaxfit.discovery.interpreter import solve
from jaxfit.discovery.library import Atlas, Family
from jaxfit.discovery.sample import WorkingData
from jaxfit.runtime.threads import cores, in_threads

_INDEPENDENT = 1e-11  # the least share of a column's square that the others must leave
_GRID_ERROR = 3e-3  # the share of the rss that the right family may leave, between grid points
_PER_SITE = 3  # families of each size that may go on from one site
_SIZES = 4  # that share a shortlist with the best of all
_THREADS = 4  # More would wait for the interpreter's lock.
_SCORES = 1 << 21  # that a thread holds at once


class Site(NamedTuple):
    """The sum at `place` is to be the `kept` terms, and a new one: `prefix` times an atom."""

    place: Place
    kept: Sequence[Family]
    prefix: Family
    target: np.ndarray  # what the sum should be, times the weighted slope
    columns: Sequence[np.ndarray]  # that slope times the prefix, each kept term, and any others
    cost: float  # of the rest of the form
    n_constants: int
    series: int = 0  # Sites of one series differ only in a grid point, and their best counts.


def screen(
    sites: Sequence[Site], library: Atlas, sample: WorkingData, count: int
) -> Iterator[tuple[Sum, float]]:
    """So many of the most promising forms, each with the rss that is predicted of it."""
    sites = sorted(sites, key=lambda site: len(site.columns))
    size = max(_SCORES // (4 * library.atoms[:, 0].size), 1)
    chunks = [sites[i : i + size] for i in range(0, len(sites), size)]
    scores = in_threads(partial(best_atoms, library=library), chunks, min(cores(), _THREADS))
    rss, before, points = map(np.concatenate, zip(*scores, strict=True))
    k = np.add.outer([site.n_constants for site in sites], library.n_constants)
    costs = np.add.outer([site.cost for site in sites], library.costs) + k
    costs[np.outer([not site.place.above for site in sites], ~library.is_finite)] = np.inf
    costs[k > sample.most_constants] = np.inf
    # At one site, families that are within the grid's error of each other go by their cost.
    lengths = sample.rough_misfit(rss + _GRID_ERROR * before[:, None]) + costs
    is_leader = _leaders(lengths, library.n_constants)
    lengths = np.where(is_leader, sample.rough_misfit(rss) / 2 + costs, np.inf)
    series = np.array([site.series for site in sites])
    for alike in (series == number for number in np.unique(series[series > 0])):
        lengths[alike] = np.where(lengths[alike] > lengths[alike].min(0), np.inf, lengths[alike])
    chosen = _shortlist(lengths, k, count)
    picks = [(sites[i], family, points[i, family]) for i, family in zip(*chosen, strict=True)]
    return zip(_forms_of(picks, library) if picks else (), rss[chosen].tolist(), strict=True)


def _forms_of(picks: list[tuple[Site, int, np.ndarray]], library: Atlas) -> Iterator[Sum]:
    """From sites, families and grid points. The coefficients of each new sum are fitted."""
    columns = []
    for site, family, points in picks:
        atom = library.atoms[np.arange(len(points)), :, library.runs[family].start + points]
        slope, *kept = site.columns[: 1 + len(site.kept)]
        columns.append([site.target, slope * atom, *kept])
    table = _pad(columns)
    normal = table[:, :, 1:] @ table.mT
    coefficients = solve(normal[..., 1:], normal[..., :1]).transpose(1, 2, 0, 3)
    for (site, family, points), (new, *others) in zip(picks, coefficients, strict=True):
        term = multiply(new, site.prefix + library.atom(family, points))
        yield site.place.replaced([term, *map(multiply, others, site.kept)])


def _leaders(lengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which families are among the best of their size at each site."""
    is_leader = np.zeros(lengths.shape, bool)
    for alike in (sizes == size for size in np.unique(sizes)):
        place = min(_PER_SITE, alike.sum()) - 1
        last = np.partition(lengths[:, alike], place, axis=1)[:, place, None]
        is_leader[:, alike] = lengths[:, alike] <= last
    return is_leader


def _shortlist(lengths: np.ndarray, k: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The best of each size. A form with more constants hides the grid's coarseness better."""
    sites, families = np.nonzero(lengths < np.inf)
    order = lengths[sites, families].argsort(kind="stable")
    sites, families = sites[order], families[order]
    sizes, places_in_size = k[sites, families], np.zeros(len(sites))
    for size in np.unique(sizes):
        places_in_size[sizes == size] = np.arange((sizes == size).sum())
    chosen = np.minimum(np.arange(len(sites)), _SIZES * places_in_size).argsort(kind="stable")
    chosen = chosen[:count]
    return sites[chosen], families[chosen]


@np.errstate(all="ignore")
def best_atoms(sites: Sequence[Site], library: Atlas) -> tuple[np.ndarray, ...]:
    """For each site: each family's least rss, that with no atom, and the grid points by group."""
    columns = _pad([site.columns for site in sites])  # (groups, sites, columns, rows)
    slope, target = columns[:, :, 0].copy(), np.stack([site.target for site in sites], 1)
    slope /= abs(slope).max(-1, keepdims=True)
    basis = _orthonormal(columns[:, :, 1:])
    target -= ((basis @ target[..., None]).mT @ basis)[:, :, 0]
    columns[:, :, 0] = target
    columns *= slope[:, :, None]
    dots = columns.reshape(len(columns), -1, columns.shape[-1]) @ library.atoms
    dots = np.square(dots, out=dots).reshape(*columns.shape[:3], -1)
    whole = slope**2 @ library.squares
    gains = dots[:, :, 0] / ((1 + _INDEPENDENT) * whole - dots[:, :, 1:].sum(2) + 1e-300)
    points = np.zeros((*gains.shape[:2], len(library.runs)), np.int32)
    for family in np.flatnonzero(library.n_constants > 1):
        points[..., family] = gains[..., library.runs[family]].argmax(-1)
    gains = np.take_along_axis(gains, points + [run.start for run in library.runs], -1)
    before = np.vecdot(target, target)
    rss = abs(before[..., None] - gains).sum(0)
    return np.fmin(rss, np.inf), before.sum(0), points.transpose(1, 2, 0)


def _pad(columns: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    groups, rows = columns[0][0].shape
    table = np.zeros((len(columns), max(map(len, columns)), groups, rows))
    for i, own in enumerate(columns):
        table[i, : len(own)] = own
    table[~np.isfinite(table)] = 0
    return np.ascontiguousarray(table.transpose(2, 0, 1, 3))


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """In place, by Gram and Schmidt. A column that depends on those before it becomes zero."""
    for j in range(columns.shape[2]):
        column, before = columns[:, :, j, None], columns[:, :, :j]
        whole = np.vecdot(column, column)
        for _ in range(2):  # The second pass removes the first one's rounding.
            column -= column @ before.mT @ before
        left = np.vecdot(column, column)
        column *= np.where(left > _INDEPENDENT * whole, left**-0.5, 0)[..., None]
    return columns
