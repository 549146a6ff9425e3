"""A batch held by Dask: a task for each chunk of curves, each fitted as any other batch is."""

import uuid
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count, islice
from operator import attrgetter
from typing import TypeVar

import jax
import numpy as np

from jaxfit.pipeline.many import Estimates, choose_devices_for, fit_all
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.sources import Batch
from jaxfit.records import Record

R = TypeVar("R", bound=Record)


def fit_lazily(plan: Plan, batch: Batch) -> Estimates:
    """With a Dask array in each field. The plan's function must be frozen."""
    import dask.array as da

    plan = choose_devices_for(plan, batch)  # By the whole. Each worker uses its own of that number.
    curves, n_lead = batch.curves, len(batch.shape)
    chunks, lead = da.asarray(curves.y).chunks[:n_lead], tuple(range(n_lead))
    shared = (curves.points, curves.points + curves.layout.outputs.shape)
    arguments: list[object] = []  # each array, and the numbers of its axes
    others = count(n_lead)  # An axis that isn't the batch's is read whole, under its own number.

    def hand_over(array: np.ndarray, is_by_point: bool) -> int:
        is_own = array.shape not in shared if is_by_point else array.shape[:n_lead] == batch.shape
        own = lead if is_own or array is curves.y else ()
        cuts = (*chunks[: len(own)], *[-1] * (array.ndim - len(own)))
        lazy = array if isinstance(array, da.Array) else da.from_array(array, cuts, name=False)
        arguments.extend([lazy.rechunk(cuts), (*own, *islice(others, array.ndim - len(own)))])
        return len(arguments) // 2 - 1

    task = partial(_fit_chunk, plan, _map_arrays(batch, hand_over))
    # No name that Dask derives from the arguments would see all that a function reads.
    name, meta = f"jaxfit-{uuid.uuid4().hex}", np.empty((0,) * n_lead, object)
    blocks = da.blockwise(task, lead, *arguments, concatenate=True, meta=meta, name=name)

    def field(name: str, like: np.ndarray) -> da.Array:
        shape, extra = (*chunks, *like.shape[n_lead:]), list(range(n_lead, like.ndim)) or None
        meta = like[(slice(0),) * like.ndim]
        return blocks.map_blocks(attrgetter(name), chunks=shape, new_axis=extra, meta=meta)

    empty = Estimates.empty(plan, (1,) * n_lead)
    return empty.but(**{name: field(name, a) for name, a in vars(empty).items() if a is not None})


def _map_arrays(batch: Batch, function: Callable[..., object]) -> Batch:
    """With each array replaced by `function(array, whether it has a value for each point)`."""

    def replace(record: R, names: Iterable[str], is_by_point: bool = False) -> R:
        fields = {name: getattr(record, name) for name in names}
        return record.but(**jax.tree.map(lambda array: function(array, is_by_point), fields))

    limits, priors = batch.settings.limits, batch.settings.priors
    settings = batch.settings.but(
        limits=replace(limits, vars(limits)), priors=priors and replace(priors, ["y", "weight"])
    )
    curves = replace(
        batch.curves, ["y", "x", "sigma", "x_sigma", "trials", "limits"], is_by_point=True
    )
    return replace(batch, ["mask"]).but(curves=curves, settings=settings)


def _fit_chunk(plan: Plan, outline: Batch, *arrays: np.ndarray) -> Estimates:
    """In place of each array, the outline has its number."""
    batch = _map_arrays(outline, lambda number, _: arrays[number])
    lead = batch.curves.y.shape[: len(outline.shape)]
    if 0 in lead:
        return Estimates.empty(plan, lead)
    return fit_all(plan, batch.but(curves=batch.curves.but(lead=lead)), workers=1)[1]
