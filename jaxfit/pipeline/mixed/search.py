"""The search for a population's start, from its curves' pooled fit and from their lone fits."""

from itertools import combinations, islice
from typing import TYPE_CHECKING

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.pipeline.lanes import complete_start
from jaxfit.pipeline.mixed.newton import Point
from jaxfit.pipeline.mixed.population import SHAPES
from jaxfit.pipeline.probes import is_clean
from jaxfit.pipeline.shared.problem import Shared
from jaxfit.pipeline.shared.proposals import FINAL
from jaxfit.problem.data import Data
from jaxfit.problem.problem import Independent, Problem
from jaxfit.search.candidates import draw_typical
from jaxfit.search.search import Starts, search
from jaxfit.tolerances import RIDGE
from jaxfit.tracing.graph import Graph

if TYPE_CHECKING:
    from jaxfit.pipeline.mixed.problem import Marginal

_SAMPLE_GROUPS, _SAMPLE_ROWS = 64, 600  # the least of each that a sample has
_LONE_FITS = 12
_MIRROR_STARTS, _MIRROR_ROWS, _MOST_MIRRORS = 24, 64, 5
_WILD = 20.0  # the most that such a start scales a parameter by
_SAME = 1e-5  # relatively; the curves of mirror images differ by less
_CLEAR = 10  # in log-likelihood: a sample that prefers one optimum by this much speaks for all
_JUDGING_NODES = 4
_SIGNIFICANT = 1.92  # a chi-square of 3.84
_AS_GOOD = 0.5  # a chi-square of 1
_TIE = 0.05  # two rough descents to one optimum differ by less
_LEAST_SPREAD = 1e-3  # of a start, relatively; zero would be a saddle
_WIDEST_LOG = 0.7  # a starting spread; with more, groups could reach another branch


def search_population(
    problem: "Marginal", known: np.ndarray, seed: int, incumbent: np.ndarray | None
) -> Starts:
    """A sample of the groups judges the proposals. If it can't choose, all the groups do."""
    sample, p = _sample_groups(problem), problem.effects.p
    given = [_descend(sample, theta) for theta in (() if incumbent is None else incumbent)]
    found = given + _explore(sample, known[None, :p], seed, given)
    least, finalists = min(point.cost for point in found), list[Point]()
    for point in found:
        is_new = not any(abs(point.cost - other.cost) < _TIE for other in finalists)
        finalists += [point] * (is_new and not point.cost > least + _CLEAR)
    keeps_start = bool(given) and finalists[0] is given[0]
    best, rival = _prefer(problem, finalists, keeps_start), np.full((1, len(known)), np.nan)
    if len(finalists) > 1 and (sample is problem or not keeps_start or best is not finalists[0]):
        finalists = [_polish(problem, point.theta) for point in finalists]
        best = _prefer(problem, finalists, keeps_start)
        for other in finalists:
            is_distinct = not np.allclose(other.theta[:p], best.theta[:p], _TIE, 0)
            if is_distinct and other.cost < best.cost + _AS_GOOD:
                rival[0] = other.theta
    if incumbent is not None and keeps_start and best is finalists[0]:
        return Starts(incumbent, rival)
    if len(best.scores) == problem.n_groups:
        problem.visited[best.theta.tobytes()] = best
    return Starts(best.theta[None], rival)


def _prefer(problem: "Marginal", points: list[Point], is_given: bool) -> Point:
    """The best, unless it is no clear gain on the user's start or on the branch as written.

    Those come first. Chance alone often favours a mirror image a little.
    """
    best = _choose(points)
    branch = _count_reversals(problem, best.theta)
    for point in points:
        margin = _AS_GOOD if is_given and point is points[0] else 0
        if _count_reversals(problem, point.theta) != branch:
            margin = _SIGNIFICANT
        if point.cost <= best.cost + margin:
            return point
    return best


def _polish(problem: "Marginal", theta: np.ndarray) -> Point:
    """With some nodes. On sparse data, Laplace's approximation can't rank close optima."""
    nodes = np.full(problem.n_groups, _JUDGING_NODES) if problem.effects.has_quadrature else None
    start = problem.evaluate(theta, problem.revisit(problem.begin(theta)), nodes)
    return problem.descend_roughly(start, nodes=nodes).point


def _explore(problem: "Marginal", known: np.ndarray, seed: int, given: list[Point]) -> list[Point]:
    """The optima from each proposal and from the best's mirror images, the conventional first."""
    pooled, options = pool_groups(problem), problem.parts[0].plan.options
    start = complete_start(pooled, known, options.but(search="auto", solver="lm", seed=seed))[0]
    starts = [start_from(problem, solve(pooled, start, FINAL).theta[0])]
    starts += _propose_from_lone_fits(problem, known, seed)
    found = [_descend(problem, start) for start in starts]
    mirrors = _find_mirrors(problem, _choose(given + found).theta[: problem.effects.p], seed)
    found += [_descend(problem, start_from(problem, mean)) for mean in mirrors]
    return sorted(found, key=lambda point: _count_reversals(problem, point.theta))


def _descend(problem: "Marginal", theta: np.ndarray) -> Point:
    """And on again, if some groups then have better modes."""
    end = problem.descend_roughly(problem.begin(theta)).point
    if end.cost == np.inf:
        return end
    again = problem.evaluate(end.theta, problem.revisit(end))
    return problem.descend_roughly(again).point if again.cost < end.cost - _TIE else end


def _choose(points: list[Point]) -> Point:
    """The first of those that tie for the best."""
    least = min(point.cost for point in points)
    return next(point for point in points if point.cost <= least + _TIE)


def _count_reversals(problem: "Marginal", theta: np.ndarray) -> int:
    """Differences of parameters that are negative. One who writes ka - ke means ka to be larger."""
    member = problem.members[0]
    if not isinstance(graph := member.curve, Graph):
        return 0
    differences = [node for node in graph.nodes if node.op == "sub" and not node.on_x]
    values = graph.evaluate(differences, member.data.x[0, :, :1], theta[: problem.effects.p])
    return int((values < 0).sum())


def start_from(problem: "Marginal", mean: np.ndarray) -> np.ndarray:
    """A theta in which the noise and the effects share what this mean leaves unexplained."""
    effects = problem.effects
    theta = np.r_[
        mean, np.zeros(len(effects.pairs[0])), [SHAPES.get(n, 1.0) for n in effects.noise_names]
    ]
    noise, squares, norms = effects.unpack(theta).noise, 0.0, np.zeros(effects.p)
    for cohort in problem.cohorts:
        phi = np.broadcast_to(mean + cohort.offsets, (len(cohort.numbers), effects.p))
        residuals, columns = cohort.standardise(cohort.linearise(phi), noise)
        squares, norms = squares + np.nansum(residuals**2), norms + np.nansum(columns**2, (0, 2))
    spreads = np.sqrt(squares / len(effects.random) / norms)
    spreads = np.where((spreads > 0) & (spreads < np.inf), spreads, (abs(mean) + 1e-3) / 10)
    is_log = problem.parts[0].plan.parameters.is_log
    spreads = np.where(is_log, np.minimum(spreads, _WIDEST_LOG), spreads)
    theta[effects.spreads] = np.diag(spreads[effects.random])[effects.pairs]
    if effects.has_scale:
        theta[effects.spreads.stop] = np.sqrt(squares / problem.n_rows) / 2
    return np.clip(theta, problem.lower[0], problem.upper[0])


def _sample_groups(problem: "Marginal") -> "Marginal":
    share = max(_SAMPLE_GROUPS / problem.n_groups, _SAMPLE_ROWS / problem.n_rows)
    if share > 1 / 2:
        return problem
    chosen = problem.split(np.random.default_rng(0).random(problem.n_groups) < share)
    triples = zip(problem.parts, problem.cohorts, map(np.flatnonzero, chosen), strict=True)
    pairs = [
        (part.take(lanes), cohort.take(lanes)) for part, cohort, lanes in triples if len(lanes)
    ]
    parts, cohorts = zip(*pairs, strict=True)
    return problem.but(parts=parts, cohorts=cohorts, visited={}, assessed={})


def pool_groups(problem: "Marginal") -> Problem:
    """With nothing random. Rows that don't depend on each other make one curve."""
    first, p = problem.members[0], problem.effects.p
    bounds = {"lower": problem.lower[:, :p], "upper": problem.upper[:, :p]}
    if not first.curve.pointwise:
        return Shared.of(problem.parts, p).but(**bounds)
    x, y, weight = [], [], []
    for member, cohort in zip(problem.members, problem.cohorts, strict=True):
        data, live = member.data, cohort.live
        x.append(np.broadcast_to(data.x.swapaxes(0, 1), (data.x.shape[1], *live.shape))[:, live])
        y.append(data.y[live])
        weight.append(np.broadcast_to(data.weights, live.shape)[live])
    x, y, weight = (np.concatenate(arrays, -1)[None] for arrays in (x, y, weight))
    data = Data(x, y, np.array([y.size]), None if (weight == 1).all() else weight)
    return first.with_data(**vars(data)).but(**bounds).in_order()


def _take_longest(problem: "Marginal", count: int) -> Independent:
    """Up to so many groups with the most rows. One group can't tell slopes, so those are zero."""
    used = [cohort.used for cohort in problem.cohorts]
    best = int(np.argmax([np.sort(rows)[-count:].sum() for rows in used]))
    lone = problem.members[best].take(np.argsort(-used[best], kind="stable")[:count])
    is_slope = np.arange(problem.effects.p) >= problem.parts[0].plan.parameters.plain.size
    return lone.holding(is_slope, np.clip(0, lone.lower, lone.upper))


def _propose_from_lone_fits(problem: "Marginal", known: np.ndarray, seed: int) -> list[np.ndarray]:
    """Their median and spread, on the most central one's branch. Pooling blurs a moving peak."""
    lone = _take_longest(problem, _LONE_FITS)
    rows = np.broadcast_to(lone.data.live().sum(-1), len(lone.data.y))
    if not len(lanes := np.flatnonzero(rows > lone.n_free)):
        return []
    lone = lone.take(lanes)
    given = np.where(lone.free, known, lone.lower) * np.ones((len(lanes), 1))
    fits = solve(lone, search(lone, given, seed).theta, FINAL)
    if not len(thetas := fits.theta[is_clean(fits)]):
        return []
    gaps = (abs(thetas - thetas[:, None]) / (np.median(abs(thetas), 0) + 1e-300)).sum(-1)
    central = np.clip(thetas[np.median(gaps, 1).argmin()], lone.lower, lone.upper)
    again = solve(lone, np.broadcast_to(central, fits.theta.shape), FINAL)
    is_as_good = again.cost <= fits.cost + fits.dispersion
    thetas = np.where(is_as_good[:, None], again.theta, fits.theta)[is_clean(fits)]
    effects, median = problem.effects, np.median(thetas, 0)
    theta = start_from(
        problem, np.clip(median, problem.lower[0, : effects.p], problem.upper[0, : effects.p])
    )
    if len(thetas) > 1 and problem.cohorts[0].block.likelihood.is_least_squares:
        spreads = np.fmax(np.quantile(abs(thetas - median), 0.75, 0), _LEAST_SPREAD * abs(median))
        theta[effects.spreads] = np.diag(spreads[effects.random])[effects.pairs]
        theta[effects.spreads.stop :] = np.sqrt(np.median(fits.dispersion))
    return [problem.box.clip(theta)]


def _find_mirrors(problem: "Marginal", mean: np.ndarray, seed: int) -> list[np.ndarray]:
    """Other means that draw the same curve. With random effects, they make other models.

    They are fits to that curve, from starts in which parameters have traded places or been scaled.
    """
    lone, pooled = _take_longest(problem, 1), pool_groups(problem)
    if isinstance(pooled, Independent):
        rows = pooled.data.map_rows(lambda a: a[..., :: -(-a.shape[-1] // _MIRROR_ROWS)])
        lone = lone.with_data(**vars(rows.but(count=np.array([rows.y.size]))))
    parameters, mean = problem.parts[0].plan.parameters, np.clip(mean, lone.lower, lone.upper)
    lone = lone.with_data(y=(curve := lone.measured.values(mean)))
    if not lone.curved.any() or not np.isfinite(curve).all():
        return []
    factors = _WILD ** np.random.default_rng(seed).uniform(-1, 1, (_MIRROR_STARTS, mean.size))
    starts = [parameters.to_own_units(mean) * np.where(lone.curved, factors, 1)]
    for i, j in islice(combinations(np.flatnonzero(lone.curved), 2), _MIRROR_STARTS):
        starts.append(parameters.to_own_units(mean).copy())
        starts[-1][0, [i, j]] = starts[-1][0, [j, i]]
    starts = np.clip(np.nan_to_num(parameters.to_theta(np.vstack(starts))), lone.lower, lone.upper)
    fits, found = solve(lone, starts, FINAL), [mean[0]]
    for theta in fits.theta[(fits.rss <= _SAME**2 * fits.total) & (fits.inflation < RIDGE)]:
        sizes = abs(parameters.to_own_units(np.array([theta, *found])))
        if not np.isclose(sizes[0], sizes[1:], 1e3 * _SAME, 0).all(1).any():
            found.append(theta)
    return found[1 : 1 + _MOST_MIRRORS]


def list_typical(problem: "Marginal") -> np.ndarray:
    first = problem.members[0].take(slice(1))
    return np.array([start_from(problem, mean) for mean in draw_typical(first, first.lower[0])[:3]])
