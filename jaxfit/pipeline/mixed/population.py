"""The parameters of a population, and their places in one vector.

Group i has the model's parameters phi = mean + L u, where u is standard normal. L is a Cholesky
factor of the random effects' covariance, and its signs are free. So a spread of zero and a
correlation of 1 are ordinary minima, at which an entry of L is zero (Bates et al., 2015).

theta holds the mean, the entries of L, the noise's scale, and what shapes the noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.models.parameters import ParameterMap
from jaxfit.problem.likelihoods import Noise

# What shapes the noise is held as a number near 1, with no bounds. These are the starts.
SHAPES = {"power": 0.5, "ratio": np.pi / 4, "alpha": 0.4, "rho": 0.1}
_MOST_EFFECTS = 3  # for quadrature, whose nodes grow as a power of their number
_LEAST_ADDITIVE = 1e-10  # its share of the variance, so that a curve at zero still has some noise


class Population(NamedTuple):
    mean: np.ndarray  # (p,)
    root: np.ndarray  # L, as (p, q)
    noise: Noise


@dataclass(frozen=True)
class Effects:
    """Which of a model's p parameters vary between the groups, and what is fitted of the noise."""

    p: int
    blocks: tuple[tuple[int, ...], ...]  # those in one block are correlated
    noise_names: tuple[str, ...]
    height: float  # a typical y

    @cached_property
    def random(self) -> np.ndarray:
        """The parameter of each of the q effects."""
        return np.concatenate(self.blocks)

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each fitted entry of L or of the covariance, the effects of its row and column."""
        block = np.repeat(np.arange(len(self.blocks)), list(map(len, self.blocks)))
        rows, columns = np.nonzero(np.tril(block == block[:, None]))
        return rows, columns

    @cached_property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Their index in L."""
        return self.random[self.pairs[0]], self.pairs[1]

    @property
    def has_quadrature(self) -> bool:
        return len(self.random) <= _MOST_EFFECTS

    @property
    def has_scale(self) -> bool:
        return "sigma" in self.noise_names

    @property
    def spreads(self) -> slice:
        return slice(self.p, self.p + len(self.pairs[0]))

    @property
    def variances(self) -> slice:
        """The entries of L, and the scale."""
        return slice(self.p, self.spreads.stop + self.has_scale)

    @property
    def size(self) -> int:
        return self.spreads.stop + len(self.noise_names)

    def unpack(self, theta: np.ndarray) -> Population:
        root = np.zeros((self.p, len(self.random)))
        root[self.entries] = theta[self.spreads]
        return Population(theta[: self.p], root, self.read_noise(theta[self.spreads.stop :]))

    def read_noise(self, values: np.ndarray) -> Noise:
        """As the likelihood takes it. The scale in theta is the noise's size at a typical y."""
        noise = dict(zip(self.noise_names, values[:, None], strict=True))
        if "power" in noise:
            noise["sigma"] = noise["sigma"] / self.height ** noise["power"]
        if "ratio" in noise:  # An angle shares the variance out, so either part can be zero.
            additive = np.cos(noise["ratio"]) ** 2 + _LEAST_ADDITIVE
            noise["sigma"] = noise["sigma"] * np.sqrt(additive)
            noise["ratio"] = (np.sin(noise["ratio"]) / self.height) ** 2 / additive
        if "alpha" in noise:
            noise["alpha"] = noise["alpha"] ** 2
        if "rho" in noise:
            noise["rho"] = np.tanh(noise["rho"])
        return noise

    def find_signs(self, theta: np.ndarray) -> np.ndarray:
        """Those that give L a positive diagonal, so that one population has one theta."""
        signs, (rows, columns) = np.ones(self.size), self.pairs
        signs[self.spreads] = np.where(theta[self.spreads][rows == columns] < 0, -1, 1)[columns]
        for j, name in enumerate(self.noise_names, self.spreads.stop):
            signs[j] = -1 if name in ("alpha", "ratio") and theta[j] < 0 else 1
        return signs

    def find_folds(self, theta: np.ndarray) -> np.ndarray:
        """For each entry, the nearest value at which a variance is zero, or else NaN."""
        folds = np.full(self.size, np.nan)
        folds[self.spreads] = 0
        for j, name in enumerate(self.noise_names, self.spreads.stop):
            right_angle = np.round(theta[j] / (np.pi / 2)) * np.pi / 2
            folds[j] = {"alpha": 0, "ratio": right_angle}.get(name, np.nan)
        return folds

    def differentiate_variances(self, theta: np.ndarray) -> np.ndarray:
        """The derivatives of the entries of L L', and of log(scale), by theta's `variances`."""
        (a, b), root = self.pairs, self.unpack(theta).root[self.random]
        chain = np.diag(1 / theta[self.variances])
        left = (a[:, None] == a) * root[b[:, None], b]
        chain[: len(a), : len(a)] = left + (b[:, None] == a) * root[a[:, None], b]
        return chain


def read_random(
    random: object, parameters: ParameterMap, free: np.ndarray
) -> tuple[tuple[int, ...], ...]:
    """The blocks. By default each of the model's own free parameters is one."""
    if random is None:
        blocks = [[j] for j in np.flatnonzero(free[: parameters.plain.size]).tolist()]
    else:
        blocks = []
        for item in list_random(random):
            entries = [j for name in item for j in _find_entries(name, parameters)]
            blocks += [entries] if len(item) > 1 else [[j] for j in entries]
    every = [j for block in blocks for j in block]
    if not every:
        raise InputError("No parameter is random. Name one in random=, or use fit.")
    for j in (j for j in every if every.count(j) > 1):
        raise InputError(f"{parameters.free_labels[j]} is in random= twice. Name it once.")
    return tuple(map(tuple, blocks))


def list_random(random: object) -> list[tuple[str, ...]]:
    """The names, in tuples of those that are correlated. A tuple alone is one of those."""
    is_block = isinstance(random, tuple) and all(isinstance(name, str) for name in random)
    items = [random] if is_block or not isinstance(random, Sequence | np.ndarray) else random
    found = []
    for item in [items] if isinstance(items, str) else items:
        names = tuple(item) if isinstance(item, list | tuple) else (item,)
        if not all(isinstance(name, str) for name in names):
            raise InputError(
                "random takes names, with those that are correlated in a tuple, as in "
                f'["a", ("b", "c")], not {random!r:.40}.'
            )
        found.append(tuple(map(str, names)))
    return found


def _find_entries(name: str, parameters: ParameterMap) -> range:
    if name not in parameters.names:
        raise unknown("random parameter", name, parameters.names)
    if name in parameters.tied:
        raise InputError(f"{name} is tied, so it can't be random. Use those of its tie.")
    return range(parameters.size)[parameters.slices[name]]
