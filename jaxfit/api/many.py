"""Many curves, apart or with shared parameters: a batch of one length, or groups of any sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.api.arguments import Columns, FitArguments, ModelLike, spell_out
from jaxfit.data.xarrays import from_xarray, is_xarray
from jaxfit.errors import InputError
from jaxfit.pipeline.groups import Groups, plan_groups
from jaxfit.pipeline.lazy import fit_lazily
from jaxfit.pipeline.many import Estimates, fit_all
from jaxfit.pipeline.plan import DEFAULTS, Plan, Request
from jaxfit.pipeline.shared.fit import fit_sections, read_shared_names
from jaxfit.pipeline.sources import Section, plan_batch
from jaxfit.results.batch import BatchResult
from jaxfit.results.by_model import GroupsByModel
from jaxfit.results.groups import GroupResult
from jaxfit.tolerances import REFITTED


@spell_out()
def fit_batch(
    model: ModelLike,
    x: Columns | None,
    Y: Columns,
    *,
    mask: ArrayLike | None = None,
    shared: str | Sequence[str] = (),
    dim: str | None = None,
    progress: bool | None = None,
    **arguments: Unpack[FitArguments],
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
    given, template = {**DEFAULTS, **arguments, "x": x, "y": Y, "mask": mask, "dim": dim}, None
    if is_xarray(Y):
        template, given = from_xarray(given)
    request = Request.of(model, given["x"], given["y"], {name: given[name] for name in arguments})
    plan, batch = plan_batch(request, given["mask"])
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


@spell_out()
def fit_groups(
    model: ModelLike | Mapping[Any, ModelLike],
    x: Columns,
    y: Columns,
    *,
    by: Columns,
    shared: str | Sequence[str] = (),
    **arguments: Unpack[FitArguments],
) -> GroupResult:
    """Fit each group of rows. The other arguments are those of `fit`.

    Args:
        model: One for all the groups, or a mapping with one for each key.
        by: A column of `data`, a list of them, or a label for each row. Rows with a missing key
            form a group of their own.
        shared: The parameters that take one value for all the groups.

    Example:
        >>> runs = fit_groups("a*x", [1, 2, 1, 2], [2, 4.1, 3, 6.1], by=["p", "p", "q", "q"])
        >>> round(runs["q"].params["a"])
        3
    """
    result = fit_request(Request.of(model, x, y, arguments), by, shared)
    result._warn()
    return result


def fit_request(request: Request, by: Columns, shared: str | Sequence[str]) -> GroupResult:
    """With no warning."""
    names, (groups, sections) = read_shared_names(shared), plan_groups(request, by)
    fitted, joint = fit_sections(sections, names) if names else (map(_fit_apart, sections), None)
    members = [
        GroupResult(plan, cast(Groups, section.source), estimates, joint, section.numbers)
        for section, (plan, estimates) in zip(sections, fitted, strict=True)
    ]
    return GroupsByModel(groups, members) if isinstance(request.model, Mapping) else members[0]


def _fit_apart(section: Section) -> tuple[Plan, Estimates]:
    plan, options = section.plan, section.plan.options
    if options.tol is None and isinstance(options.solver, str):
        # Beside reading a table, the steps that give a lone fit's digits cost little.
        plan = plan.but(options=options.but(tol=REFITTED))
    plan, estimates = fit_all(plan, section.source)
    return plan.but(options=options), estimates
