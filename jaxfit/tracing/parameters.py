"""Named values, laid end to end in theta."""

import math
from functools import cached_property
from typing import Any

import numpy as np


class Parameters:
    """Named scalars and arrays, laid end to end in theta."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.shapes, self.names = shapes, tuple(shapes)
        ends = np.cumsum([0, *map(math.prod, shapes.values())]).tolist()
        self.slices = {name: slice(*ends[i : i + 2]) for i, name in enumerate(shapes)}
        self.size: int = ends[-1]
        self.all_scalar = not any(shapes.values())

    @cached_property
    def labels(self) -> list[str]:
        """A name for each entry of theta."""
        pairs = (
            (name, index) for name, shape in self.shapes.items() for index in np.ndindex(shape)
        )
        return [f"{name}{list(index) or ''}" for name, index in pairs]

    def split(self, theta: Any) -> dict[str, Any]:
        """By name. Any leading axes stay in front."""
        lead = theta.shape[:-1]
        return {n: theta[..., self.slices[n]].reshape(lead + s) for n, s in self.shapes.items()}

    def named(self, theta: np.ndarray) -> dict[str, Any]:
        """By name, as Python floats and arrays of their own."""
        if self.all_scalar:
            return dict(zip(self.names, theta.tolist(), strict=True))
        return {name: a.copy() if a.ndim else a.item() for name, a in self.split(theta).items()}
