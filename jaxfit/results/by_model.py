"""The result for groups that have different models."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.lib.recfunctions import repack_fields

from jaxfit.data.predictors import Shape
from jaxfit.errors import InputError
from jaxfit.inference.intervals import Delta, Method
from jaxfit.models.quantities import expression
from jaxfit.pipeline.groups import Groups
from jaxfit.pipeline.many import Estimates
from jaxfit.pipeline.sources import Index
from jaxfit.pipeline.tasks import Fit
from jaxfit.results.fit import FitResult
from jaxfit.results.groups import GroupResult
from jaxfit.results.many import Values

if TYPE_CHECKING:
    import pandas as pd


class GroupsByModel(GroupResult):
    """It has a `GroupResult` for each model. Where a group lacks a parameter, that is NaN."""

    _members: list[GroupResult]

    def __init__(self, groups: Groups, members: list[GroupResult]) -> None:
        self.__dict__.update(_members=members, _source=groups)
        columns = {label: j for j, label in enumerate(self._labels)}

        names = [each.name for each in members[0]._plan.options.likelihood.estimators]

        def widened(member: GroupResult) -> dict[str, Any]:
            """With a column for each model's parameters."""
            own, places = member._reported, [columns[label] for label in member._labels]
            values, stderr = np.full((2, len(member), len(columns)), np.nan)
            values[:, places], stderr[:, places] = own.values, own.stderr
            noise = None if own.noise is None or not names else repack_fields(own.noise[names])
            return vars(own.but(values=values, stderr=stderr, noise=noise))

        estimates = Estimates(**self._merged(widened))
        super().__init__(members[0]._plan, groups, estimates, members[0]._joint)
        self.__dict__.update(_reported=estimates)

    def _merged(self, get: Callable[[GroupResult], dict[str, Any]]) -> dict[str, Any]:
        """Each member's arrays by name, with an entry for every group."""
        merged: dict[str, Any] = {}
        for member in self._members:
            for name, tree in get(member).items():
                if name not in merged:
                    merged[name] = jax.tree.map(self._blank, tree)
                for whole, part in zip(*map(jax.tree.leaves, (merged[name], tree)), strict=True):
                    if whole.shape[1:] != part.shape[1:]:
                        raise InputError(f"{name} has a different shape in each model. Rename one.")
                    whole[member._numbers] = part
        return merged

    def _blank(self, like: np.ndarray) -> np.ndarray:
        shape = (len(self.keys), *like.shape[1:])
        return np.full(shape, 0 if like.dtype.kind == "i" else np.nan, like.dtype)

    def _stacked(self, frames: list["pd.DataFrame"], members: list[GroupResult]) -> "pd.DataFrame":
        import pandas as pd

        numbers = (
            m._numbers.repeat(len(f) // len(m)) for f, m in zip(frames, members, strict=True)
        )
        order = np.argsort(np.concatenate(list(numbers)), kind="stable")
        return pd.concat(frames).iloc[order].reset_index(drop=True)

    @property
    def _labels(self) -> list[str]:
        return list(dict.fromkeys(name for member in self._members for name in member._labels))

    @property
    def equation(self) -> str:
        """The models."""
        return "; ".join(member.equation for member in self._members)

    @property
    def params(self) -> dict[str, Values]:
        """The estimates by name."""
        return self._merged(lambda member: member.params)

    @property
    def stderr(self) -> dict[str, Values]:
        """Their standard errors."""
        return self._merged(lambda member: member.stderr)

    def _gather(self, function: Callable[[Fit], np.ndarray], tail: Shape = ()) -> np.ndarray:
        return self._merged(lambda member: {"": member._gather(function, tail)})[""]

    def predict(self, x: object) -> Values:
        """Each group's curve at new values of x, which may have a row for each group."""

        def points(member: GroupResult, x: Any) -> object:
            if isinstance(x, dict):
                return {name: points(member, column) for name, column in x.items()}
            if len(self._plan.layout.x) > 1 and isinstance(x, tuple | list):
                return [points(member, column) for column in x]
            is_own = np.ndim(x) == 2 and len(x) == len(self) and not hasattr(x, "columns")
            return np.asarray(x)[member._numbers] if is_own else x

        return self._merged(lambda member: {"": member.predict(points(member, x))})[""]

    def confint(
        self, level: float = 0.95, method: Method = "auto", *, n_samples: int = 2000, seed: int = 0
    ) -> "pd.DataFrame":
        """A row for each group and each parameter of its model."""
        members = self._members
        frames = [m.confint(level, method, n_samples=n_samples, seed=seed) for m in members]
        return self._stacked(frames, members)

    def derive(
        self, quantity: str | Callable[..., object], level: float = 0.95, *, method: Delta = "auto"
    ) -> "pd.DataFrame":
        """A formula or function of the parameters, for the groups whose models have those."""
        needed = set(expression(quantity, tuple(self.params)).names)
        able = [m for m in self._members if needed <= set(m.params)] or self._members
        return self._stacked(
            [member.derive(quantity, level, method=method) for member in able], able
        )

    def _each_fit(self) -> Iterator[Fit]:
        return (fit for member in self._members for fit in member._each_fit())

    def _one(self, index: Index) -> FitResult:
        (number,) = np.ravel(index)
        member = next(member for member in self._members if number in member._numbers)
        return member._one(np.flatnonzero(member._numbers == number))
