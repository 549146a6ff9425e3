"""Each group's conditional mode: the u that is most probable, given its rows and the population."""

from dataclasses import dataclass

import numpy as np

from jaxfit.pipeline.mixed.cohorts import Cohort
from jaxfit.records import Lanes

_FEW_DRAWS, _MANY_DRAWS = 16, 256  # pairs, for every group and for those in doubt
_ODDEST = 24  # groups of a cohort, that are in doubt however well they fit
_ODD = 4  # standard deviations of a chi-square
_MOST_STEPS = 60
# The squared length of a last step, in the mode's own errors. Quadrature hardly feels its centre.
_AT_MODE = {True: 1e-7, False: 1e-10}
_NEAR_MODE = 1e-3  # from here a model's own noise may hide what a step gains
_SHORTEST, _LONGEST = 0.25, 3.0  # the range of the secant's factor on a step
_STUCK = 1e-4  # a step that fails even at this share of its length
_RIDGE = 1e-14  # keeps a matrix regular where the prior's part of it is lost in rounding


@dataclass(frozen=True)
class Modes(Lanes):
    """Each group at its own u, with the model linearised there."""

    u: np.ndarray
    phi: np.ndarray
    height: np.ndarray  # log p(y | phi) - |u|**2 / 2
    score: np.ndarray  # g, the gradient of log p(y | phi)
    noise_score: np.ndarray
    columns: np.ndarray  # J, as (lanes, p, rows), in standard deviations of y
    curvature: np.ndarray  # M = J J'
    covariance: np.ndarray  # C = inv(I + L'ML), that of u given y
    slope: np.ndarray  # of the height by u

    @property
    def step(self) -> np.ndarray:
        """Gauss-Newton's."""
        return times(self.covariance, self.slope)


def find_modes(cohort: Cohort, theta: np.ndarray, pairs: int = _FEW_DRAWS) -> Modes:
    """From the best of some draws from the population."""
    mean, root, noise = cohort.effects.unpack(theta)
    draws = np.random.default_rng(0).normal(0, 1.2, (pairs, root.shape[1]))
    draws = np.vstack([np.zeros(root.shape[1]), draws, -draws])[:, None]
    centres = np.broadcast_to(mean + cohort.offsets, (len(cohort.numbers), len(mean)))
    heights = cohort.measure_values(centres + draws @ root.T, noise) - np.vecdot(draws, draws) / 2
    return _climb(cohort, theta, _visit(cohort, theta, draws[heights.argmax(0), 0]))


def follow_modes(cohort: Cohort, theta: np.ndarray, before: Modes) -> Modes:
    """From where the linearised model puts them, in a population near the one of `before`."""
    mean, root, _ = cohort.effects.unpack(theta)
    pull = before.score + times(before.curvature, before.phi - mean - cohort.offsets)
    start = np.linalg.solve(add_prior(before.curvature, root), (pull @ root)[..., None])[..., 0]
    here = _climb(cohort, theta, _visit(cohort, theta, start))
    if len(lost := np.flatnonzero(here.height == -np.inf)):
        return here.put(lost, find_modes(cohort.take(lost), theta))
    return here


def improve_modes(cohort: Cohort, theta: np.ndarray, here: Modes) -> Modes:
    """A group that fits badly, or lies far out, may have missed its peak or be on a mirror branch.

    It tries again from many more draws, and from its mode with each parameter's sign changed.
    """
    (_, root, noise), curve = cohort.effects.unpack(theta), cohort.block.curve
    squares = (cohort.standardise(cohort.linearise(here.phi), noise)[0] ** 2).sum(-1)
    oddness = (squares + np.vecdot(here.u, here.u) - cohort.used) / np.sqrt(2 * cohort.used)
    far_out = np.argsort(-np.vecdot(here.u, here.u))[: 0 if curve.fragile else _ODDEST]
    if not len(lanes := np.union1d(np.flatnonzero(oddness > _ODD), far_out)):
        return here
    part, best = cohort.take(lanes), here.take(lanes)
    trials = [find_modes(part, theta, _FEW_DRAWS if curve.fragile else _MANY_DRAWS)]
    for j, to_u in zip(
        cohort.effects.random, np.linalg.pinv(root[cohort.effects.random]).T, strict=True
    ):
        if (is_contrary := best.phi[:, j] * np.median(here.phi[:, j]) < 0).any():
            u = best.u - np.outer(2 * best.phi[:, j] * is_contrary, to_u)
            trials.append(_climb(part, theta, _visit(part, theta, u)))
    for trial in trials:
        if len(better := np.flatnonzero(trial.height > best.height + _NEAR_MODE)):
            best = best.put(better, trial.take(better))
    return here.put(lanes, best)


def _visit(cohort: Cohort, theta: np.ndarray, u: np.ndarray) -> Modes:
    """At these u, which needn't be the modes. The height is finite only where all else is."""
    mean, root, noise = cohort.effects.unpack(theta)
    phi = mean + cohort.offsets + u @ root.T
    table = cohort.linearise(phi)
    columns = cohort.standardise(table, noise, root)[1]
    curvature = columns @ columns.mT
    value, score, noise_score = cohort.measure(table, theta, curvature)
    is_finite = np.isfinite(
        value + (np.einsum("ijj", curvature) * np.sum(root**2)) ** 2 + np.einsum("ij->i", score)
    )
    if not is_finite.all():
        value[~is_finite], curvature[~is_finite], score[~is_finite] = -np.inf, 0, 0
    height = value - np.vecdot(u, u) / 2
    covariance = np.linalg.inv(add_prior(curvature, root))
    slope = score @ root - u
    return Modes(u, phi, height, score, noise_score, columns, curvature, covariance, slope)


def _climb(cohort: Cohort, theta: np.ndarray, here: Modes) -> Modes:
    """To the modes, by Gauss-Newton with the step lengths of Barzilai and Borwein (1988)."""
    lengths, least = np.ones(len(here.u)), _AT_MODE[cohort.effects.has_quadrature]
    for _ in range(_MOST_STEPS):
        step = here.step
        gain = np.vecdot(step, here.slope)
        going = np.flatnonzero((gain > least) & (lengths > _STUCK) & (here.height > -np.inf))
        if not len(going):
            break
        part = cohort if len(going) == len(lengths) else cohort.take(going)
        step, gain, length = step[going], gain[going], lengths[going]
        trial = _visit(part, theta, here.u[going] + length[:, None] * step)
        is_nearer = (gain < _NEAR_MODE) & (np.vecdot(trial.step, trial.slope) < gain)
        is_better = (trial.height > here.height[going]) | is_nearer & (trial.height > -np.inf)
        secant = length * gain / (gain - np.vecdot(step, trial.slope))
        secant = np.where(secant > 0, secant.clip(_SHORTEST, _LONGEST), 1)
        lengths[going] = np.where(is_better, secant, length * _SHORTEST)
        if not is_better.all():
            going, trial = going[is_better], trial.take(np.flatnonzero(is_better))
        if len(going):
            here = trial if len(going) == len(lengths) else here.put(going, trial)
    return here


def add_prior(curvature: np.ndarray, root: np.ndarray) -> np.ndarray:
    """I + L'ML for each lane, as one product of matrices."""
    q = root.shape[1]
    product = curvature.reshape(len(curvature), -1) @ np.kron(root, root)
    sizes = np.sqrt(abs(curvature.diagonal(0, 1, 2))) @ abs(root)
    product[:, :: q + 1] += 1 + _RIDGE * sizes**2
    return product.reshape(-1, q, q)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...ij,...j->...i", matrices, vectors)
