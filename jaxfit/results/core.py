"""What all results share."""

import html
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from jaxfit.data.predictors import Shape
from jaxfit.inference import statistics
from jaxfit.inference.prediction import estimate_sigma
from jaxfit.pipeline.censored import count_censored
from jaxfit.pipeline.fits import FAILURES, Fits, status_of, unpack_noise
from jaxfit.pipeline.many import Estimates
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.tasks import Fit

if TYPE_CHECKING:
    import pandas as pd

Number = TypeVar("Number")
Truth = TypeVar("Truth")
Text = TypeVar("Text")


class Immutable:
    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)


class Result(Immutable, Generic[Number, Truth, Text]):
    """The verdict and statistics of some lanes: plain values for one fit, and arrays for many."""

    _plan: Plan

    @property
    def _lanes(self) -> Fits | Estimates:
        raise NotImplementedError

    def _shaped(self, array: np.ndarray) -> Any:
        """An entry for each lane, in the form that users get."""
        raise NotImplementedError

    def _gather(self, function: Callable[[Fit], np.ndarray], tail: Shape = ()) -> np.ndarray:
        """An array of shape `tail` for each lane, from a function that needs its data."""
        raise NotImplementedError

    @property
    def success(self) -> Truth:
        """True only at a verified stationary point."""
        return self._shaped(self._lanes.flags & FAILURES == 0)

    @property
    def status(self) -> Text:
        """Either "converged" or the name of the first failure."""
        return self._shaped(name_statuses(self._lanes.flags))

    @property
    def n_steps(self) -> Number:
        """The steps of the solver's last run."""
        return self._shaped(self._lanes.steps.astype(np.int32))

    @property
    def noise_power(self) -> Number:
        """The power of the curve that the noise follows: estimated, 1 or 0, as `noise` says."""
        if (power := self._plan.options.likelihood.mean_power) is None:
            return self._shaped(unpack_noise(self._lanes.noise)["power"])
        return self._shaped(0 * self._lanes.rss + power)

    @property
    def noise_params(self) -> dict[str, Number]:
        """What was estimated of the noise. `sigma` is the residuals' standard deviation."""
        likelihood, noise = self._plan.options.likelihood, unpack_noise(self._lanes.noise)
        if "sigma" in likelihood.noise_names and "sigma" not in noise:
            noise["sigma"] = self._sigma
        return {name: self._shaped(each) for name, each in likelihood.report(noise).items()}

    @cached_property
    def _sigma(self) -> np.ndarray:
        return self._gather(estimate_sigma)

    @property
    def n_censored(self) -> Number:
        """How many of the values were at or past a limit."""
        counts = self._gather(lambda fit: count_censored(fit.task.problem))
        return self._shaped(np.nan_to_num(counts).astype(np.int32))

    @property
    def rss(self) -> Number:
        """The sum of the squared residuals, each over its sigma. It leaves out any priors."""
        return self._shaped(self._lanes.rss)

    @property
    def r2(self) -> Number:
        """The share of a constant's `rss` that the model removes."""
        return self._shaped(r_squared(self._lanes))

    @property
    def deviance(self) -> Number:
        """For counts, twice the log-likelihood that the fit falls short of a perfect one.

        In general it is the cost that was minimised, without any priors.
        """
        return self._shaped(self._gather(statistics.deviance))

    @cached_property
    def _criteria(self) -> statistics.Criteria:
        def columns(fit: Fit) -> np.ndarray:
            return np.stack(np.broadcast_arrays(*vars(statistics.criteria(fit)).values()), -1)

        return statistics.Criteria(*np.moveaxis(self._gather(columns, (3,)), -1, 0))

    @property
    def aic(self) -> Number:
        """Akaike's criterion, from the full likelihood of y."""
        return self._shaped(self._criteria.aic)

    @property
    def aicc(self) -> Number:
        """Akaike's criterion, corrected for a small sample."""
        return self._shaped(self._criteria.aicc)

    @property
    def bic(self) -> Number:
        """The Bayesian information criterion."""
        return self._shaped(self._criteria.bic)


def r_squared(lanes: Fits | Estimates) -> np.ndarray:
    return 1 - lanes.rss / np.where(lanes.total > 0, lanes.total, np.nan)


def name_statuses(flags: np.ndarray) -> np.ndarray:
    """Dask's flags stay lazy."""
    if map_blocks := getattr(flags, "map_blocks", None):
        return map_blocks(name_statuses, dtype=object)
    return _statuses()[flags & FAILURES]


@lru_cache
def _statuses() -> np.ndarray:
    return np.array([status_of(flags) for flags in range(FAILURES + 1)], object)


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def as_html(heading: str, table: "pd.DataFrame", notes: list[str]) -> str:
    """For a notebook. MathJax is told to leave a user's dollar signs alone."""
    cells = table.to_html(max_rows=40, float_format="{:.7g}".format)
    text = "<br>".join(map(html.escape, notes))
    body = f"<p><strong>{html.escape(heading)}</strong></p>{cells}<p>{text}</p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
