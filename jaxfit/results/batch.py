"""`BatchResult`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import numpy as np

from jaxfit.data.predictors import Shape
from jaxfit.data.xarrays import is_xarray
from jaxfit.errors import InputError
from jaxfit.inference.intervals import Delta, Intervals, Method
from jaxfit.inference.prediction import Estimate
from jaxfit.pipeline.fits import FAILURES
from jaxfit.pipeline.many import Estimates
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.shared.fit import SharedFit
from jaxfit.pipeline.sources import Batch
from jaxfit.results.fit import FitResult
from jaxfit.results.many import ManyResults, Values

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from jaxfit.plots.many import Where


class Interval(NamedTuple):
    """The limits of a parameter, for each curve."""

    lower: Values
    upper: Values


class BatchResult(ManyResults[Batch]):
    """Arrays with the batch's shape. `result[i]` is one curve's `FitResult`."""

    _template: Values  # for xarray, an array with the results' coordinates

    def __init__(
        self,
        plan: Plan,
        batch: Batch,
        estimates: Estimates,
        template: Values,
        joint: SharedFit | None = None,
    ) -> None:
        super().__init__(plan, batch, estimates, joint)
        self.__dict__["_template"] = template

    def _shaped(self, array: np.ndarray) -> Values:
        if (like := self._template) is None:
            return array

        def labelled(leaf: np.ndarray) -> Values:
            extra = [f"index_{i}" for i in range(leaf.ndim - len(self.shape))]
            return type(like)(leaf, like.coords, [*like.dims, *extra])

        return jax.tree.map(labelled, array)

    @property
    def _point_axes(self) -> int:
        return len(self._source.curves.points)

    def _along_x(self, values: np.ndarray, x: object, shape: Shape) -> Values:
        """For xarray, with the new points' coordinates as well."""
        if (like := self._template) is None:
            return values
        labelled, along = self._shaped(values), like.attrs["along"]
        if is_xarray(x):
            names, coords = x.dims[x.ndim - len(shape) :], x.coords
        elif len(along) == len(shape) == len(self._plan.layout.x) == np.ndim(x) == 1:
            names, coords = along, {along[0]: np.asarray(x)}
        else:
            return labelled
        renamed = labelled.rename(dict(zip(labelled.dims[like.ndim :], names, strict=False)))
        return renamed.assign_coords(coords)

    def derive(
        self, quantity: str | Callable[..., object], level: float = 0.95, *, method: Delta = "auto"
    ) -> Estimate:
        """A formula or function of the parameters. Each field is an array, like one of `params`."""
        return Estimate(*map(self._shaped, self._derived(quantity, level, method)[:4]))

    def confint(
        self, level: float = 0.95, method: Method = "auto", *, n_samples: int = 2000, seed: int = 0
    ) -> dict[str, Interval]:
        """By parameter, `lower` and `upper`, each like its entry in `params`.

        A curve that failed has no profile or bootstrap interval, and gets NaN.
        """
        found = self._report_limits(Intervals(level, method, n_samples, seed))
        lower, upper = self._by_name(found[..., 0]), self._by_name(found[..., 1])
        return {name: Interval(lower[name], upper[name]) for name in lower}

    def compute(self, **options: object) -> "BatchResult":
        """Run a lazy result, once for all of its arrays. The options are Dask's."""
        if not self._is_lazy:
            return self
        import dask

        (arrays,) = dask.compute(vars(self._estimates), **options)
        result = BatchResult(self._plan, self._source, Estimates(**arrays), self._template)
        result._warn()
        return result

    def __getitem__(self, index: int | tuple[int, ...]) -> FitResult:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.shape) or not all(isinstance(i, int | np.integer) for i in index):
            raise InputError(
                f"Choose one curve, with an integer for each axis of the shape {self.shape}."
            )
        return self._one(tuple(range(size)[i] for size, i in zip(self.shape, index, strict=True)))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each curve, under Y's own labels if it has any."""
        import pandas as pd

        if self._is_lazy:
            return self.compute().to_frame()
        if self._template is not None:
            axes = [self._template.get_index(dim).rename(dim) for dim in self._template.dims]
        elif self._source.curves.curve_labels is not None:
            axes = [self._source.curves.curve_labels]
        else:
            names = [f"axis_{i}" if len(self.shape) > 1 else None for i in range(len(self.shape))]
            axes = [
                pd.RangeIndex(size, name=name) for size, name in zip(self.shape, names, strict=True)
            ]
        index = pd.MultiIndex.from_product(axes) if len(axes) > 1 else axes[0] if axes else None
        return pd.DataFrame(self._columns([name for axis in axes for name in axis.names]), index)

    def _preview(self) -> "pd.DataFrame":
        import pandas as pd

        labels = pd.Index(self._plan.parameters.labels, name="parameter")
        columns = ["5%", "median", "95%"]
        if self._is_lazy or not (good := self._estimates.flags & FAILURES == 0).any():
            return pd.DataFrame(np.nan, labels, columns)
        quantiles = np.quantile(self._reported.values[good], [0.05, 0.5, 0.95], axis=0)
        return pd.DataFrame(quantiles.T, labels, columns)

    def plot(
        self,
        ax: "Where" = None,
        *,
        parameters: str | Iterable[str] | None = None,
        kind: Literal["map", "histogram"] | None = None,
    ) -> "Figure":
        """A map of each parameter for a 2-D batch, and otherwise histograms, without the failures.

        `ax` has an Axes for each parameter.
        """
        from jaxfit.plots.many import batch

        return batch(self.compute(), ax, parameters, kind)
