"""`fit_batch`: many curves of one length."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.api.adapters import from_xarray, is_xarray, lazy_table
from jaxfit.backends.xla.plans import slab_size
from jaxfit.data.curves import Curves, Setup, batch_from, read_slab, release, slabs
from jaxfit.errors import InputError
from jaxfit.fitting.many import unusable
from jaxfit.fitting.options import options_from
from jaxfit.fitting.verdict import FAILURES
from jaxfit.results.fit import FitResult, read_only
from jaxfit.results.many import N_EXTRAS, ManyResults, fit_slab
from jaxfit.runtime.threads import cores, in_threads, progress_bar

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SLABS_MAPPED = 16  # at once; releasing a memory map's pages takes time in its whole size


def fit_batch(
    model: Any,
    x: Any,
    Y: Any,
    *,
    data: Any = None,
    p0: Any = None,
    sigma: Any = None,
    x_sigma: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    dim: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> "BatchResult":
    """Fit each curve along the last axis of `Y`. It takes the keyword arguments of `fit`.

    `x`, `sigma`, `p0`, `bounds` and `fixed` are shared, or given for each curve. `Y` may be a
    memory map, or an HDF5, Zarr, JAX or Dask array, or an xarray `DataArray`, which is fitted along
    `dim`. `progress` turns the progress bar on or off.
    """
    checked, template = options_from(options), None
    given = (sigma, x_sigma, p0, bounds, fixed)
    if is_xarray(Y):
        template, x, Y, given = from_xarray(x, Y, dim, given)
    setup, curves = batch_from(model, x, Y, checked, data, *given)
    lazy = hasattr(curves.y, "dask")
    table = (
        lazy_table(fit_curves, setup, curves)
        if lazy
        else read_only(fit_curves(setup, curves, progress))
    )
    result = BatchResult(setup, curves, table, template)
    result._warn()
    return result


def fit_curves(
    setup: Setup, curves: Curves, progress: bool | None = False, workers: int | None = None
) -> np.ndarray:
    """The table of results, with the batch's axes last."""
    lead, n = tuple(curves.y.shape[:-1]), curves.y.shape[-1]
    shape = (2 * setup.bound.parameters.size + N_EXTRAS, *lead)
    _require_memory(8 * math.prod(shape), math.prod(lead))
    table, size = np.empty(shape), slab_size(n, setup.bound.parameters.size, setup.options.device)

    if (
        setup.options.solver == "lstsq"
    ):  # so little work for each curve that a slab's overhead shows
        size *= 4

    def fit_one_slab(index: tuple) -> int:
        problem, start, invalid = read_slab(setup, curves, index)
        target = table[(slice(None), *index)]
        target[:] = fit_slab(problem, start, unusable(problem, invalid), setup.options).reshape(
            target.shape
        )
        return len(start)

    # On an accelerator, the threads overlap one slab's transfers with another's compute.
    workers = workers or min(cores(), -(-math.prod(lead) // size), 4 if size > 1 << 15 else 32)
    workers = 1 if setup.bound.curve.numerical else workers  # It would only contend for the GIL.
    with progress_bar(math.prod(lead), progress) as advance:
        counts = in_threads(fit_one_slab, slabs(lead, size), workers)
        for done, count in enumerate(counts, 1):
            advance(count)
            if done % _SLABS_MAPPED == 0:
                release(curves)
    return table


def _require_memory(needed: int, n_curves: int) -> None:
    limits = (
        [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")] if hasattr(os, "sysconf") else []
    )
    container = Path("/sys/fs/cgroup/memory.max")
    if (
        needed > 1 << 28
        and container.exists()
        and (limit := container.read_text().strip()).isdigit()
    ):
        limits.append(int(limit))
    if limits and needed > 0.8 * min(limits):
        raise InputError(
            f"The results for {n_curves:,} curves need {needed / 1e9:,.1f} GB, and the memory is "
            f"{min(limits) / 1e9:,.1f} GB. Fit the batch in parts, or pass a Dask array."
        )


class BatchResult(ManyResults):
    """Arrays with the batch's shape. `result[i]` is one curve's `FitResult`."""

    _curves: Curves
    _template: Any

    def __init__(self, setup: Setup, curves: Curves, table: Any, template: Any) -> None:
        vars(self).update(_setup=setup, _curves=curves, _table=table, _template=template)

    def _shaped(self, array: Any) -> Any:
        if self._template is None:
            return array
        extra = [f"index_{i}" for i in range(array.ndim - len(self.shape))]
        return type(self._template)(array, self._template.coords, [*self._template.dims, *extra])

    def compute(self, **options: Any) -> "BatchResult":
        """Run a lazy result, once for all of its arrays. The options are Dask's."""
        if not hasattr(self._table, "dask"):
            return self
        result = BatchResult(
            self._setup, self._curves, read_only(self._table.compute(**options)), self._template
        )
        result._warn()
        return result

    def __getitem__(self, index: Any) -> FitResult:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.shape) or not all(isinstance(i, int | np.integer) for i in index):
            raise InputError(
                f"Choose one curve, with an integer for each axis of the shape {self.shape}."
            )
        column = np.asarray(self._table[(slice(None), *index)])
        return self._one(read_slab(self._setup, self._curves, index)[0].take(0), column)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each curve."""
        import pandas as pd

        axes = [
            pd.RangeIndex(size, name=f"axis_{i}" if len(self.shape) > 1 else None)
            for i, size in enumerate(self.shape)
        ]
        if self._template is not None:
            axes = [self._template.get_index(dim).rename(dim) for dim in self._template.dims]
        index = pd.MultiIndex.from_product(axes) if len(axes) > 1 else axes[0] if axes else None
        return pd.DataFrame(self._columns([axis.name for axis in axes]), index)

    def _preview(self) -> "pd.DataFrame":
        import pandas as pd

        labels = pd.Index(self._setup.bound.parameters.labels, name="parameter")
        columns = ["5%", "median", "95%"]
        if hasattr(self._table, "dask") or not (good := self._flags & FAILURES == 0).any():
            return pd.DataFrame(np.nan, labels, columns)
        return pd.DataFrame(
            [np.quantile(self._table[j][good], [0.05, 0.5, 0.95]) for j in range(len(labels))],
            labels,
            columns,
        )

    def plot(self, ax: Any = None, **options: Any) -> "Figure":
        """A map of each parameter for a 2-D batch, and otherwise histograms."""
        from jaxfit.plots.many import batch

        return batch(self.compute(), ax, **options)
