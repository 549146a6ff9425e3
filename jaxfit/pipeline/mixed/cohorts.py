"""Groups that lie side by side as lanes: the likelihood of their rows, given their parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxfit.pipeline.mixed.population import Effects
from jaxfit.problem.likelihoods import Noise
from jaxfit.problem.problem import Block
from jaxfit.records import LaneIndex, take

_IN_CACHE = 1 << 15  # values of the curve that are worked on at once
_MARGIN = 0.2  # of a count, at most
_NUDGE = 1e-4  # of a central difference, in standard deviations or relatively


class Slopes(NamedTuple):
    """Log-densities, as (..., lanes), with their derivatives on one more axis."""

    value: np.ndarray
    by_phi: np.ndarray
    by_noise: np.ndarray


@dataclass(frozen=True)
class Cohort:
    block: Block
    numbers: np.ndarray  # of its groups, among all
    offsets: np.ndarray  # (lanes or 1, p): how far a value fixed for each group is from the mean
    effects: Effects

    def take(self, lanes: LaneIndex) -> "Cohort":
        block = self.block.but(data=self.block.data.take(lanes))
        return Cohort(block, self.numbers[lanes], take(self.offsets, lanes), self.effects)

    @cached_property
    def live(self) -> np.ndarray:
        return np.broadcast_to(self.block.data.live(), self.block.data.y.shape)

    @cached_property
    def used(self) -> np.ndarray:
        return self.live.sum(-1)

    @cached_property
    def _is_plain(self) -> bool:
        return self.block.likelihood.is_least_squares and not self.block.is_correlated

    @cached_property
    def _log_weights(self) -> np.ndarray:
        weights = np.where(self.live, self.block.data.weights, 1)
        return np.log(weights).sum(-1) - self.used * np.log(2 * np.pi) / 2

    @cached_property
    def _is_full(self) -> bool:
        return bool(self.live.all())

    def _mask(self, values: np.ndarray) -> np.ndarray:
        """Of (..., lanes, any, rows) values."""
        return values if self._is_full else np.where(self.live[:, None], values, 0)

    def split_nodes(self, count: int) -> Iterator[slice]:
        step = max(_IN_CACHE // self.live.size, 1)
        return (slice(first, first + step) for first in range(0, count, step))

    def log_density(self, fitted: np.ndarray, noise: Noise) -> np.ndarray:
        """log p(y | phi), from the curve as (..., lanes, rows)."""
        if self._is_plain:
            return self._as_normal(fitted[..., None, :], noise).value
        return _or_impossible(
            self.block.likelihood.log_density(self.block.data, fitted, noise).sum(-1)
        )

    def measure_values(self, phi: np.ndarray, noise: Noise) -> np.ndarray:
        """The same at (nodes, lanes, p) parameters."""
        fitted = (self.block.values(phi[some]) for some in self.split_nodes(len(phi)))
        return np.concatenate([self.log_density(each, noise) for each in fitted])

    def _as_normal(self, table: np.ndarray, noise: Noise) -> Slopes:
        """The usual case of `measure`, in closed form."""
        data, sigma = self.block.data, noise["sigma"][0] if noise else 1.0
        table = self._mask(table)
        residuals = self._mask(data.y[:, None])[:, 0] - table[..., 0, :]
        weighted = residuals if data.weight is None else residuals * data.weight**2
        squares = np.einsum("...r,...r", weighted, residuals) / sigma**2
        by_phi = np.einsum("...pr,...r->...p", table[..., 1:, :], weighted) / sigma**2
        value = _or_impossible(self._log_weights - self.used * np.log(sigma) - squares / 2)
        return Slopes(value, by_phi, ((squares - self.used) / sigma)[..., None][..., : len(noise)])

    def measure(self, table: np.ndarray, theta: np.ndarray, curvature: np.ndarray) -> Slopes:
        """From the curve and its derivatives, (..., lanes, 1 + p, rows).

        A likelihood need only give its density, which is differenced along the curve's tangents.
        """
        values = theta[self.effects.spreads.stop :]
        noise = self.effects.read_noise(values)
        if self._is_plain:
            return self._as_normal(table, noise)
        fitted, tangents = table[..., 0, :], np.moveaxis(table[..., 1:, :], -2, 0)
        nudges = _NUDGE / np.sqrt(curvature.diagonal(0, 1, 2).T + 1e-200)
        by_phi = np.zeros((*fitted.shape[:-1], len(nudges)))
        for j, (nudge, tangent) in enumerate(zip(nudges, tangents, strict=True)):
            move = nudge[:, None] * tangent
            rise = self.log_density(fitted + move, noise) - self.log_density(fitted - move, noise)
            by_phi[..., j] = np.where(np.isfinite(rise), rise, 0) / (2 * nudge)
        by_noise = np.zeros((*fitted.shape[:-1], len(values)))
        for j, move in enumerate(np.diag(nudge_noise(self.effects, theta, _NUDGE))):
            up, down = (self.effects.read_noise(values + way * move) for way in (1, -1))
            rise = self.log_density(fitted, up) - self.log_density(fitted, down)
            by_noise[..., j] = rise / (2 * move[j])
        return Slopes(self.log_density(fitted, noise), by_phi, by_noise)

    def standardise(
        self, table: np.ndarray, noise: Noise, root: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and J, both in standard deviations, as the solver would weigh them.

        A count's weight has no limit at the edge of its range. So with L as `root`, its mean is
        kept from there by a part of the distance that the effects move it.
        """
        likelihood, fitted = self.block.likelihood, table[:, 0]
        if likelihood.is_discrete and root is not None:
            reach = np.linalg.norm(root.T @ table[:, 1:], axis=1)
            margin = _MARGIN * np.fmin(reach, self.block.data.weights**-2.0)
            fitted = np.clip(
                fitted, likelihood.mean_range[0] + margin, likelihood.mean_range[1] - margin
            )
        held, data = likelihood.hold(self.block.data, fitted, noise)
        excess, gain = held.linearise(data, fitted)
        sigma = noise.get("sigma", 1.0)
        residuals = held.whiten(data, self._mask(excess[:, None] / -sigma))[:, 0]
        return residuals, held.whiten(data, self._mask(table[:, 1:] * (gain / sigma)[:, None]))

    def linearise(self, phi: np.ndarray) -> np.ndarray:
        return self.block.curve.linearised(self.block.data.x, phi)


def nudge_noise(effects: Effects, theta: np.ndarray, size: float) -> np.ndarray:
    """A step for each of the noise's entries of theta. That of the scale is relative."""
    steps = np.full(effects.size, size)
    steps[effects.variances] *= theta[effects.variances]
    return steps[effects.spreads.stop :]


def _or_impossible(log_density: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(log_density), log_density, -np.inf)
