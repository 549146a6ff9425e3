"""How flat rows are arranged for a model: its predictors going in, and its outputs coming out."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from jax import Array

from jaxfit.records import A, record

Rows = np.ndarray | Array


@dataclass(frozen=True)
class Form:
    """The way that x was given, which is the way that a function receives it."""

    kind: Literal["single", "named", "tuple", "rows", "columns"]  # rows: (k, n); columns: (n, k)
    names: tuple[str, ...]

    def arrange(self, x: Rows) -> Rows | tuple[Rows, ...] | dict[str, Rows]:
        """From an array of (predictors, rows)."""
        if self.kind == "single":
            return x[0]
        if self.kind in ("rows", "columns"):
            return x if self.kind == "rows" else x.T
        parts = tuple(x[i] for i in range(len(self.names)))
        return dict(zip(self.names, parts, strict=True)) if self.kind == "named" else parts


@dataclass(frozen=True)
class Outputs:
    """What a model returns for each point.

    A curve has one real value a row. So several outputs, and the two parts of a complex one, are
    runs of rows, one after another, and x gains a last predictor that numbers the runs.
    """

    shape: tuple[int, ...] = ()
    is_complex: bool = False

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape) * (1 + self.is_complex)

    def repeated(self, x: np.ndarray) -> np.ndarray:
        """(..., k, points) as the curve's x: (..., k + 1, rows), unless there is one output."""
        if self.count == 1:
            return x
        *lead, k, points = x.shape
        runs = np.empty((*lead, k + 1, self.count, points))
        runs[..., :k, :, :], runs[..., k, :, :] = x[..., None, :], np.arange(self.count)[:, None]
        return runs.reshape(*lead, k + 1, self.count * points)

    def points(self, x: A) -> A:
        """The inverse of `repeated`."""
        return x if self.count == 1 else x[..., :-1, : x.shape[-1] // self.count]

    def flattened(self, values: Any) -> Any:
        """(..., points, *shape) as (..., rows). Real values serve both parts of complex outputs."""
        xp = values.__array_namespace__()
        if self.shape:
            lead = values.shape[: -len(self.shape) - 1]
            values = values.reshape(*lead, -1, math.prod(self.shape)).mT.reshape(*lead, -1)
        if not self.is_complex:
            return values
        parts = [values.real, values.imag] if values.dtype.kind == "c" else [values, values]
        return xp.concat(parts, axis=-1)

    def restored(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `flattened`."""
        if self.is_complex:
            real, imaginary = np.split(rows, 2, -1)
            rows = real.astype(complex)
            rows.imag = imaginary
        if not self.shape:
            return rows
        lead = rows.shape[:-1]
        return rows.reshape(*lead, math.prod(self.shape), -1).mT.reshape(*lead, -1, *self.shape)


@record
class Region:
    """Where a user's function may be called, and how. Each array is (p,)."""

    start: np.ndarray  # NaN where none is given; otherwise, probes stay near it
    lower: np.ndarray
    upper: np.ndarray
    backend: str = "auto"  # "jax" rules out machine code for its ODEs


SINGLE = Form("single", ("x",))
ONE_OUTPUT = Outputs()
