"""The measurements of one block of residuals."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxfit.records import A, Lanes, record

PER_ROW = ("x", "y", "weight", "x_sigma", "limits", "series")
_ONES = np.ones((1, 1))


class Rows(NamedTuple):
    """What a likelihood reads of `Data` inside a kernel."""

    y: Array
    weight: Array  # ones, if the data have none
    scale: Array | None = None
    limits: Array | None = None


@jax.tree_util.register_dataclass
@record
class Data(Lanes, Generic[A]):
    """The lanes are each array's first axis on the host, and its last inside a kernel.

    That axis has length 1 where all lanes share the array. On the host, y may be of any real dtype,
    and may be a JAX array on an accelerator.
    """

    x: A  # (predictors, rows)
    y: A  # (rows,), as the likelihood has encoded it
    count: A  # rows past this number are padding, which the model doesn't see
    weight: A | None = None  # 1 / sigma; zero leaves out the residual, but the model sees the row
    x_sigma: A | None = None  # like x
    whiten: A | None = None  # (rows, rows): the inverse Cholesky factor of a covariance
    scale: A | None = None  # of the likelihood, if it has one
    limits: A | None = None  # (any, rows): what else the likelihood needs of each row
    rho: A | None = None  # the correlation of adjacent rows, for AR(1) noise
    series: A | None = None  # (rows,): which output each is of, if that noise has several

    def map_rows(self, function: Callable[[A], A]) -> Self:
        """Apply `function` to each array that has a value for every row."""
        arrays = ((name, getattr(self, name)) for name in PER_ROW)
        return self.but(**{name: function(a) for name, a in arrays if a is not None})

    @property
    def weights(self) -> np.ndarray:
        """On the host: `weight`, or ones."""
        return _ONES if self.weight is None else np.asarray(self.weight)

    @property
    def is_all_weighed(self) -> bool:
        """Whether it is known, on the host, that no weight leaves out a row."""
        weight = self.weight
        if type(weight) is np.ndarray:
            return np.count_nonzero(weight) == weight.size
        return weight is None

    def live(self) -> np.ndarray:
        """Which rows count, on the host."""
        live = np.arange(self.y.shape[-1]) < np.asarray(self.count)[:, None]
        return live if self.weight is None else live & np.asarray(self.weight.astype(bool))

    def find_order(self) -> np.ndarray | None:
        """The rows by x, on the host. None if they run that way, or with several predictors."""
        x, series = self.x, self.series
        if series is not None and x.shape[1] == 2:  # Each output's rows stay together.
            falls = (x[:, 0, 1:] < x[:, 0, :-1]) & (series[:, 1:] == series[:, :-1])
            return np.lexsort((x[:, 0], series)) if falls.any() else None
        falls = x.shape[1] == 1 and np.count_nonzero(x[..., 1:] < x[..., :-1])
        if falls == 0 or falls == x.size - len(x):
            return None
        padding = np.arange(x.shape[-1]) >= self.count[:, None]
        return np.argsort(np.where(padding, np.inf, x[:, 0]), -1, kind="stable")

    def reweighted(self, factor: np.ndarray) -> Self:
        """With each weight multiplied, on the host. A row that was left out stays so."""
        weight = self.weight
        return self.but(weight=factor if weight is None else np.where(weight, weight * factor, 0))
