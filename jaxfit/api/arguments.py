"""The types of the public calls' arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import jax
from jax import Array
from numpy.typing import ArrayLike, DTypeLike

from jaxfit.data.columns import Table
from jaxfit.models.model import Model
from jaxfit.pipeline.optimizers import Optax
from jaxfit.pipeline.options import LossName, NoiseName


class Transformation(Protocol):
    """An Optax gradient transformation."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


ModelLike: TypeAlias = str | Callable[..., Any] | Model
Column: TypeAlias = ArrayLike | str  # the values, or their name in `data`
Columns: TypeAlias = Column | Sequence[Column] | Table
Values: TypeAlias = Mapping[str, Any] | Sequence[Any] | ArrayLike  # by name, or in order
Bounds: TypeAlias = Mapping[str, Sequence[Any]] | Sequence[Any]
Ties: TypeAlias = Mapping[str, str | Callable[..., Any]]
Priors: TypeAlias = Mapping[str, Sequence[Any]]
Loss: TypeAlias = LossName | Callable[[Array], Array]
Noise: TypeAlias = NoiseName
Solver: TypeAlias = str | Optax | Transformation | Callable[[Any], Transformation]
Search: TypeAlias = bool | Literal["auto"]
NanPolicy: TypeAlias = Literal["raise", "omit"]
Precision: TypeAlias = DTypeLike
BackendName: TypeAlias = Literal["auto", "jax"]
Device: TypeAlias = str | jax.Device | Sequence[jax.Device]
