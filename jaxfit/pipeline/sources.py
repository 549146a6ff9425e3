"""Many curves, read a slab at a time: a batch along an array's axes, or the groups of a table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from jaxfit.backends.choice import slab_size
from jaxfit.data.columns import Given, as_array
from jaxfit.data.constraints import Constraints
from jaxfit.data.curves import Curves, curves_from
from jaxfit.data.labels import along, group_numbers
from jaxfit.data.predictors import Shape, common_shape
from jaxfit.data.reading import SlabIndex, read, release, slabs
from jaxfit.errors import InputError
from jaxfit.pipeline.fits import Flag, where
from jaxfit.pipeline.request import Beliefs, Plan, Request, prepared
from jaxfit.pipeline.single import read_table_of
from jaxfit.pipeline.tasks import Slab
from jaxfit.problem.data import Data
from jaxfit.records import Record

if TYPE_CHECKING:
    import pandas as pd

Index: TypeAlias = SlabIndex | np.ndarray  # of an array with the source's shape


class Source(Protocol):
    @property
    def shape(self) -> Shape: ...

    def indexes(self, plan: Plan) -> Iterator[Index]:
        """Those of slabs that cover it."""

    def slab(self, index: Index, plan: Plan) -> Slab: ...

    def release(self) -> None:
        """Let go of what reading has left in memory."""


@dataclass(frozen=True)
class Batch(Record):
    curves: Curves
    beliefs: Beliefs
    mask: Given = None  # True for the curves to fit

    @property
    def shape(self) -> Shape:
        return self.curves.lead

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
        # HDF5 and Zarr decompress a whole chunk to give any part of it.
        chunks = getattr(curves.y, "chunks", None) or ()
        return slabs(curves.lead, size, () if hasattr(curves.y, "dask") else chunks)

    def slab(self, index: Index, plan: Plan) -> Slab:
        assert isinstance(index, tuple)
        data, faults = read(self.curves, index, plan.options.likelihood, plan.options.omit_nan)
        flags = np.zeros(len(data.y), int)
        if faults:
            invalid = reduce(np.logical_or, (fault.wrong.any(-1) for fault in faults))
            flags |= where(invalid, Flag.INVALID_DATA)
        if self.mask is not None:
            flags = np.where(np.ravel(self.mask[index]), flags, int(Flag.SKIPPED))
        return Slab(data, self.beliefs.at(index), flags)

    def release(self) -> None:
        release(self.curves)


def batch_from(request: Request, mask: Given = None) -> tuple[Plan, Batch]:
    curves = curves_from(request.measurements, batch=True)
    lead, labels = curves.lead, curves.curve_labels
    corner = (0,) * len(lead)
    x = [np.ma.getdata(c if c.ndim == len(curves.points) else c[corner]) for c in curves.x]
    x = curves.layout.outputs.repeated(np.array(x, float).reshape(1, len(x), -1))
    first = Data(x, x[:, 0], np.array([x.shape[-1]]), weight=x[:, 0])
    plan, beliefs = prepared(request, curves, first, lead, labels)
    return plan, Batch(
        curves, beliefs, None if mask is None else _mask(along(mask, labels, "mask"), lead)
    )


def _mask(mask: Given, lead: Shape) -> Given:
    mask = mask if hasattr(mask, "dask") else np.ma.filled(as_array(mask, "mask"), False).copy()
    if mask.dtype.kind not in "biu" or common_shape(mask.shape, lead) != lead:
        raise InputError(
            f"mask must be True or False for each curve, in the shape {lead}, and not {mask.dtype} "
            f"of the shape {mask.shape}. To leave out points, pass Y as a masked array."
        )
    return np.broadcast_to(mask, lead)


@dataclass(frozen=True)
class Groups(Record):
    table: Data[np.ndarray]  # all the rows, as one lane
    keys: "pd.Index"
    order: np.ndarray  # the points, group by group
    sizes: np.ndarray  # in points, with those that are left out
    beliefs: Beliefs

    @property
    def shape(self) -> Shape:
        return (len(self.keys),)

    @property
    def n_omitted(self) -> int:
        return int((~self.table.live()).sum())

    def used(self) -> np.ndarray:
        """How many rows count in each group."""
        by_point = self.table.live().reshape(-1, len(self.order)).sum(0)
        return np.add.reduceat(by_point[self.order], np.cumsum(self.sizes) - self.sizes)

    def indexes(self, plan: Plan) -> Iterator[Index]:
        curve, runs = plan.traced.curve, plan.layout.outputs.count
        # Where padding is allowed, groups within a factor of two or four in size lie side by side.
        padded = curve.pointwise or curve.numerical
        classes = np.ceil(np.log2(np.maximum(self.sizes, 64))) if padded else self.sizes
        for size in np.unique(classes):
            alike = np.flatnonzero(classes == size)
            alike = alike[np.argsort(self.sizes[alike], kind="stable")]
            rows = runs * int(self.sizes[alike[-1]])
            most = slab_size(rows, plan.parameters.size, plan.options.devices, len(alike))
            yield from np.array_split(alike, -(-len(alike) // most))

    def slab(self, index: Index, plan: Plan) -> Slab:
        numbers = np.atleast_1d(np.arange(len(self.keys))[index])
        return Slab(self.gathered(numbers), self.beliefs.at(numbers), np.zeros(len(numbers), int))

    def gathered(self, numbers: np.ndarray) -> Data[np.ndarray]:
        """These groups as lanes. Each is padded with its last row."""
        n, sizes = len(self.order), self.sizes[numbers, None]
        counts = sizes * (self.table.y.shape[-1] // n)
        run, point = np.divmod(np.minimum(np.arange(counts.max()), counts - 1), sizes)
        firsts = np.cumsum(self.sizes) - self.sizes
        rows = run * n + self.order[firsts[numbers, None] + point]

        def lanes(array: np.ndarray) -> np.ndarray:
            return np.moveaxis(array[0][..., rows], -2, 0)

        data = self.table.map_rows(lanes).but(count=counts[:, 0])
        same = {
            name: a[:1]
            for name, a in vars(data).items()
            if name != "y" and a is not None and (a == a[0]).all()
        }
        return data.but(**same)

    def only(self, numbers: np.ndarray) -> "Groups":
        """These groups, whose numbers ascend, as a table of their own."""
        n, sizes, ends = len(self.order), self.sizes[numbers], np.cumsum(self.sizes)[numbers]
        points = self.order[np.arange(sizes.sum()) + np.repeat(ends - np.cumsum(sizes), sizes)]
        rows = np.add.outer(np.arange(0, self.table.y.shape[-1], n), points).ravel()
        table = self.table.map_rows(lambda array: array[..., rows]).but(count=np.array([len(rows)]))
        order = np.arange(len(points))
        return Groups(table, self.keys[numbers], order, sizes, self.beliefs.at(numbers))

    def release(self) -> None:
        pass


def groups_from(request: Request, by: Given) -> tuple[Plan, Groups]:
    curves, groups = read_groups(request, by)
    return prepared_groups(request, curves, groups, np.arange(len(groups.keys)))


def read_groups(request: Request, by: Given) -> tuple[Curves, Groups]:
    """They have no beliefs yet, as those depend on the model."""
    curves, table = read_table_of(request)
    if curves.covariance is not None:
        raise InputError("Groups take sigma as standard deviations, not as a covariance matrix.")
    n = math.prod(curves.points)
    keys, numbers = group_numbers(by, request.measurements.data, curves.row_labels, n, "by")
    order, sizes = np.argsort(numbers, kind="stable"), np.bincount(numbers, minlength=len(keys))
    return curves, Groups(table, keys, order, sizes, Beliefs(Constraints(*np.zeros((3, 1, 0)))))


def prepared_groups(
    request: Request, curves: Curves, groups: Groups, numbers: np.ndarray
) -> tuple[Plan, Groups]:
    """The model is traced on the largest of the groups with these numbers."""
    largest = groups.gathered(numbers[groups.sizes[numbers].argmax(keepdims=True)])
    plan, beliefs = prepared(request, curves, largest, groups.shape, groups.keys)
    return plan, groups.but(beliefs=beliefs)
