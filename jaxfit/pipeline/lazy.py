"""A batch held by Dask: a task for each chunk of curves, each fitted as any other batch is."""

import uuid
from functools import partial
from itertools import count, islice
from operator import attrgetter

import jax
import numpy as np

from jaxfit.data.columns import Given
from jaxfit.pipeline.many import Estimates, fit_all
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.sources import Batch
from jaxfit.runtime.devices import default_device, is_cpu


def fit_lazily(plan: Plan, batch: Batch) -> Estimates:
    """With a Dask array in each field. The setup's function must be frozen."""
    import dask.array as da

    if plan.options.devices is None and not is_cpu(default_device()):  # Workers have their own.
        plan = plan.but(options=plan.options.but(devices=(default_device(),)))
    n_lead = len(batch.shape)
    chunks, lead = batch.curves.y.chunks[:n_lead], tuple(range(n_lead))
    arrays, tree = jax.tree.flatten(_arrays_of(batch))
    arguments: list[Given] = []
    others = count(n_lead)  # Each other axis is read whole, under a number of its own.
    for array, is_own in zip(arrays, _are_own(batch, arrays), strict=True):
        own = lead if is_own else ()
        cuts = (*chunks[: len(own)], *[-1] * (array.ndim - len(own)))
        array = (
            array.rechunk(cuts)
            if hasattr(array, "dask")
            else da.from_array(array, cuts, name=False)
        )
        arguments += [array, (*own, *islice(others, array.ndim - len(own)))]

    outline = _with_arrays(batch, jax.tree.map(lambda _: None, _arrays_of(batch)))
    # No name that Dask derives from the arguments would see all that a function reads.
    name, meta = f"jaxfit-{uuid.uuid4().hex}", np.empty((0,) * n_lead, object)
    task = partial(_fit_chunk, plan, outline, tree)
    blocks = da.blockwise(task, lead, *arguments, concatenate=True, meta=meta, name=name)

    def field(name: str, like: np.ndarray) -> Given:
        extra = list(range(n_lead, like.ndim))
        shape = (*chunks, *like.shape[n_lead:])
        return blocks.map_blocks(
            attrgetter(name),
            chunks=shape,
            new_axis=extra or None,
            meta=like[(slice(0),) * like.ndim],
        )

    empty = Estimates.empty(plan, (1,) * n_lead)
    return empty.but(
        **{name: field(name, like) for name, like in vars(empty).items() if like is not None}
    )


def _arrays_of(batch: Batch) -> dict[str, Given]:
    curves, settings = batch.curves, batch.settings
    return {
        "curves": {
            name: getattr(curves, name) for name in ("y", "x", "sigma", "x_sigma", "trials")
        },
        "limits": vars(settings.limits),
        "priors": settings.priors and {"y": settings.priors.y, "weight": settings.priors.weight},
        "mask": batch.mask,
    }


def _are_own(batch: Batch, arrays: list[Given]) -> list[bool]:
    """Which have the batch's axes."""
    curves, lead = batch.curves, batch.shape
    shared = (curves.points, curves.points + curves.layout.outputs.shape)
    by_point = [id(a) for a in jax.tree.leaves(_arrays_of(batch)["curves"])]
    return [
        (a.shape not in shared or a is curves.y)
        if id(a) in by_point
        else a.shape[: len(lead)] == lead
        for a in arrays
    ]


def _with_arrays(batch: Batch, arrays: dict[str, Given]) -> Batch:
    settings, priors = batch.settings, batch.settings.priors
    settings = settings.but(
        limits=settings.limits.but(**arrays["limits"]),
        priors=priors and priors.but(**arrays["priors"]),
    )
    return Batch(batch.curves.but(**arrays["curves"]), settings, arrays["mask"])


def _fit_chunk(plan: Plan, outline: Batch, tree: Given, *arrays: np.ndarray) -> Estimates:
    batch = _with_arrays(outline, tree.unflatten(arrays))
    lead = batch.curves.y.shape[: len(outline.shape)]
    if 0 in lead:
        return Estimates.empty(plan, lead)
    return fit_all(plan, batch.but(curves=batch.curves.but(lead=lead)), workers=1)[1]
