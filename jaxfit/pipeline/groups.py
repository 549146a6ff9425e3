"""The groups of a table as a source of curves. They may have different models."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxfit.backends.choice import slab_size
from jaxfit.data.columns import is_pandas
from jaxfit.data.constraints import Constraints
from jaxfit.data.curves import Curves
from jaxfit.data.labels import number_groups
from jaxfit.data.predictors import Shape
from jaxfit.errors import InputError, unknown
from jaxfit.models import as_model
from jaxfit.pipeline.plan import ParameterSettings, Plan, Request, make_plan
from jaxfit.pipeline.single import read_rows
from jaxfit.pipeline.sources import Index, Section
from jaxfit.pipeline.tasks import Task
from jaxfit.problem.data import Data
from jaxfit.records import Record

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Groups(Record):
    table: Data[np.ndarray]  # all the rows, as one lane
    keys: "pd.Index"
    order: np.ndarray  # the points, group by group
    sizes: np.ndarray  # in points, with those that are left out
    settings: ParameterSettings

    @property
    def shape(self) -> Shape:
        return (len(self.keys),)

    @property
    def y(self) -> np.ndarray:
        return self.table.y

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

    def read(self, index: Index, plan: Plan) -> tuple[Task, np.ndarray]:
        numbers = np.atleast_1d(np.arange(len(self.keys))[index])
        task = Task.of(plan, self.gather(numbers), self.settings.at(numbers))
        return task, np.zeros(len(numbers), int)

    def gather(self, numbers: np.ndarray) -> Data[np.ndarray]:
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
        return Groups(table, self.keys[numbers], order, sizes, self.settings.at(numbers))

    def release(self) -> None:
        pass


def read_groups(request: Request, by: object) -> tuple[Curves, Groups]:
    """They have no settings yet, as those depend on the model."""
    curves, table = read_rows(request)
    if curves.covariance is not None:
        raise InputError("Groups take sigma as standard deviations, not as a covariance matrix.")
    n = math.prod(curves.points)
    keys, numbers = number_groups(by, request.measurements.data, curves.row_labels, n, "by")
    order, sizes = np.argsort(numbers, kind="stable"), np.bincount(numbers, minlength=len(keys))
    return curves, Groups(
        table, keys, order, sizes, ParameterSettings(Constraints(*np.zeros((3, 1, 0))))
    )


def _plan_groups(
    request: Request, curves: Curves, groups: Groups, numbers: np.ndarray
) -> tuple[Plan, Groups]:
    """The model is traced on the largest of the groups with these numbers."""
    largest = groups.gather(numbers[groups.sizes[numbers].argmax(keepdims=True)])
    plan, settings = make_plan(request, curves, largest, groups.shape, groups.keys)
    return plan, groups.but(settings=settings)


def plan_groups(request: Request, by: object) -> tuple[Groups, list[Section]]:
    """All the groups, and a section for each model. A mapping gives each key its own model."""
    curves, groups = read_groups(request, by)
    if not isinstance(request.model, Mapping):
        numbers = np.arange(len(groups.keys))
        return groups, [Section(*_plan_groups(request, curves, groups, numbers), numbers)]
    if any(
        not hasattr(given, "keys")
        for given in (request.parameters.p0, request.parameters.bounds)
        if given is not None
    ):
        raise InputError('With a model for each group, give p0 and bounds by name: {"k": ...}.')
    sections, used, names = [], set[str](), dict[str, None]()
    for model, numbers in _group_by_model(request.model, groups.keys):
        own, own_names = request.for_model(as_model(model), curves.layout)
        used, names = used | own.mentioned, names | dict.fromkeys(own_names)
        for role in ("p0", "bounds", "fixed", "priors"):
            if (given := getattr(own.parameters, role)) is not None:
                keys = groups.keys[numbers]
                filled = {k: _fill(v, keys, groups.keys) for k, v in given.items()}
                own = own.but(parameters=own.parameters._replace(**{role: filled}))
        plan, every = _plan_groups(own, curves, groups, numbers)
        sections.append(Section(plan, every.only(numbers), numbers))
    for name in request.mentioned - used:
        raise unknown("parameter", name, names)
    return groups, sections


def _group_by_model(
    models: Mapping[Hashable, object], keys: "pd.Index"
) -> list[tuple[object, np.ndarray]]:
    """Each distinct model, with the numbers of its groups."""
    numbers: dict[str | int, list[int]] = {}
    distinct, is_missing = {}, np.ones(len(keys), bool)
    for key, model in models.items():
        number, identity = find_group(key, keys), model if isinstance(model, str) else id(model)
        numbers.setdefault(identity, []).append(number)
        distinct[identity], is_missing[number] = model, False
    if is_missing.any():
        key = keys[is_missing].tolist()[0]
        raise InputError(f"The group {key!r} has no model. Give it one, or leave out its rows.")
    pairs = [(distinct[identity], np.unique(each)) for identity, each in numbers.items()]
    return sorted(pairs, key=lambda pair: pair[1][0])


def find_group(key: Hashable, keys: "pd.Index") -> int:
    key = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    key = np.nan if key is None else key
    number = keys.get_loc(key) if key in keys else None
    if not isinstance(number, int | np.integer):
        raise unknown("group", key, keys)
    return int(number)


def _fill(value: object, own: "pd.Index", keys: "pd.Index") -> object:
    """Values by key need only cover the groups that have the parameter. The rest get stand-ins."""
    if isinstance(value, list | tuple):
        return type(value)(_fill(part, own, keys) for part in value)
    is_by_key = isinstance(value, Mapping) or (is_pandas(value) and value.ndim == 1)
    if not is_by_key or not all(key in value for key in own):
        return value
    return {key: value[key if key in own else own[0]] for key in keys}
