"""Many curves, read a slab at a time, as a batch is along an array's axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Protocol, TypeAlias, cast

import numpy as np

from jaxfit.backends.choice import most_searched, slab_size
from jaxfit.data.columns import Stored, as_array
from jaxfit.data.curves import Curves, match_curves
from jaxfit.data.labels import align_to
from jaxfit.data.predictors import Shape, common_shape
from jaxfit.data.reading import SlabIndex, read, release, slabs
from jaxfit.errors import InputError
from jaxfit.pipeline.fits import Flag, where
from jaxfit.pipeline.plan import ParameterSettings, Plan, Request, make_plan
from jaxfit.pipeline.tasks import Task
from jaxfit.problem.data import Data
from jaxfit.records import Record

Index: TypeAlias = SlabIndex | np.ndarray  # of an array with the source's shape


class Source(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def settings(self) -> ParameterSettings: ...

    @property
    def y(self) -> Stored:
        """All the curves' values, wherever they are kept."""

    def indexes(self, plan: Plan) -> Iterator[Index]:
        """Those of slabs that cover it."""

    def read(self, index: Index, plan: Plan) -> tuple[Task, np.ndarray]:
        """A slab's curves, and the flags of those that aren't to be fitted."""

    def release(self) -> None:
        """Let go of what reading has left in memory."""


@dataclass(frozen=True)
class Section(Record):
    """The curves that have one model."""

    plan: Plan
    source: Source
    numbers: np.ndarray  # of its curves, flat and ascending, among all those of the call


@dataclass(frozen=True)
class Batch(Record):
    curves: Curves
    settings: ParameterSettings
    mask: Stored | None = None  # True for the curves to fit

    @property
    def shape(self) -> Shape:
        return self.curves.lead

    @property
    def y(self) -> Stored:
        return self.curves.y

    @property
    def is_lazy(self) -> bool:
        return hasattr(self.curves.y, "dask")

    def indexes(self, plan: Plan) -> Iterator[Index]:
        curves = self.curves
        rows = math.prod(curves.points) * curves.layout.outputs.count
        # A linear model is so little work that a slab's overhead would show.
        times, total = 4 if all(plan.traced.curve.linear) else 1, math.prod(curves.lead)
        size = times * slab_size(
            rows, plan.parameters.size, plan.options.devices, -(-total // times)
        )
        if times == 1 and lacks_start(self):
            size = min(size, most_searched(rows))
        # HDF5 and Zarr decompress a whole chunk to give any part of it.
        chunks = getattr(curves.y, "chunks", None) or ()
        return slabs(curves.lead, size, () if hasattr(curves.y, "dask") else chunks)

    def read(self, index: Index, plan: Plan) -> tuple[Task, np.ndarray]:
        assert isinstance(index, tuple)
        data, faults = read(self.curves, index, plan.options.likelihood, plan.options.omit_nan)
        flags = np.zeros(len(data.y), int)
        if faults:
            invalid = reduce(np.logical_or, (np.asarray(fault.wrong.any(-1)) for fault in faults))
            flags |= where(invalid, Flag.INVALID_DATA)
        if self.mask is not None:
            flags = np.where(np.ravel(self.mask[index]), flags, int(Flag.SKIPPED))
        return Task.of(plan, data, self.settings.at(index)), flags

    def release(self) -> None:
        release(self.curves)


def lacks_start(source: Source) -> bool:
    """Whether its curves need a search, to judge by the first."""
    start = source.settings.limits.start
    return bool(np.isnan(start[(0,) * (start.ndim - 1)]).any())


def plan_batch(request: Request, mask: object = None) -> tuple[Plan, Batch]:
    curves = match_curves(request.measurements, True, request.fewest_points)
    lead, labels = curves.lead, curves.curve_labels
    corner = (0,) * len(lead)
    x = [np.ma.getdata(c if len(c.shape) == len(curves.points) else c[corner]) for c in curves.x]
    x = curves.layout.outputs.repeated(np.array(x, float).reshape(1, len(x), -1))
    first = Data(x, x[:, 0], np.array([x.shape[-1]]), weight=x[:, 0])
    plan, settings = make_plan(request, curves, first, lead, labels)
    return plan, Batch(
        curves, settings, None if mask is None else _read_mask(align_to(mask, labels, "mask"), lead)
    )


def _read_mask(given: object, lead: Shape) -> np.ndarray:
    is_lazy = hasattr(given, "dask")  # NumPy's functions leave it so.
    mask = (
        cast(np.ndarray, given) if is_lazy else np.ma.filled(as_array(given, "mask"), False).copy()
    )
    if mask.dtype.kind not in "biu" or common_shape(mask.shape, lead) != lead:
        raise InputError(
            f"mask must be True or False for each curve, in the shape {lead}, and not {mask.dtype} "
            f"of the shape {mask.shape}. To leave out points, pass Y as a masked array."
        )
    return np.broadcast_to(mask, lead)
