"""`fit_batch`: many curves of one length."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Never

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.api.arguments import (
    BackendName,
    Bounds,
    Column,
    Columns,
    Device,
    Loss,
    ModelLike,
    NanPolicy,
    Noise,
    Precision,
    Priors,
    Search,
    Solver,
    Table,
    Ties,
    Values,
)
from jaxfit.data.xarrays import from_xarray, is_xarray
from jaxfit.errors import InputError
from jaxfit.pipeline.lazy import fit_lazily
from jaxfit.pipeline.many import fit_all
from jaxfit.pipeline.plan import Request
from jaxfit.pipeline.shared.fit import fit_sections, read_shared_names
from jaxfit.pipeline.sources import Section, plan_batch
from jaxfit.results.batch import BatchResult


def fit_batch(
    model: ModelLike,
    x: Columns | None,
    Y: Columns,
    *,
    mask: ArrayLike | None = None,
    shared: str | Sequence[str] = (),
    dim: str | None = None,
    progress: bool | None = None,
    data: Table | None = None,
    p0: Values | None = None,
    sigma: Columns | None = None,
    absolute_sigma: bool = False,
    bounds: Bounds | None = None,
    fixed: Mapping[str, Any] | None = None,
    tied: Ties | None = None,
    priors: Priors | None = None,
    loss: Loss = "squared",
    noise: Noise = "constant",
    trials: Column | None = None,
    solver: Solver = "auto",
    search: Search = "auto",
    nan_policy: NanPolicy = "raise",
    max_steps: int | None = None,
    tol: float | None = None,
    dtype: Precision = "float64",
    seed: int = 0,
    x_sigma: Columns | None = None,
    f_scale: float | None = None,
    device: Device | None = None,
    backend: BackendName = "auto",
    **others: Never,
) -> BatchResult:
    """Fit each curve along the last axis of `Y`. The other arguments are those of `fit`.

    `x`, `sigma`, `trials`, `p0`, `bounds`, `fixed` and `priors` are given once, or for each curve.

    Args:
        x: Where it is a grid with the shape of `Y`'s last axes, each image is one curve.
        Y: An array, a memory map, or an HDF5, Zarr, JAX, Dask or xarray array.
        mask: True for the curves to fit. The others get NaN and the status "skipped".
        shared: The parameters that take one value for all the curves.
        dim: For an xarray `DataArray`, the dimension to fit along.
        progress: Turns the progress bar on or off.

    Example:
        >>> batch = fit_batch("a*x", [1, 2, 3], [[2, 4, 6.1], [3, 6, 9.1]])
        >>> batch.params["a"].round()
        array([2., 3.])
    """
    arguments, template = {**locals(), "y": Y}, None
    if is_xarray(Y):
        template, arguments = from_xarray(arguments)
    plan, batch = plan_batch(Request.of(model, arguments), arguments["mask"])
    names, joint = read_shared_names(shared), None
    if batch.is_lazy and names:
        raise InputError("shared= needs all the curves in memory at once. Pass Y.compute().")
    if batch.is_lazy:
        plan = plan.but(traced=plan.traced.frozen())
        return BatchResult(plan, batch, fit_lazily(plan, batch), template)
    if names:
        section = Section(plan, batch, np.arange(math.prod(batch.shape)))
        [(plan, estimates)], joint = fit_sections([section], names)
    else:
        plan, estimates = fit_all(plan, batch, progress)
    result = BatchResult(plan, batch, estimates, template, joint)
    result._warn()
    return result
