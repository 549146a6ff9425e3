"""The arguments that every fitting call takes. `fit` describes them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

import jax
from jax import Array
from numpy.typing import ArrayLike, DTypeLike

from jaxfit.data.columns import Table
from jaxfit.models.model import Model
from jaxfit.pipeline.optimizers import Optax, Optimizer
from jaxfit.pipeline.options import LossName, NoiseName
from jaxfit.pipeline.plan import DEFAULTS

Call = TypeVar("Call", bound=Callable[..., object])
ModelLike: TypeAlias = str | Callable[..., object] | Model
Column: TypeAlias = ArrayLike | str  # the values, or their name in `data`
Columns: TypeAlias = Column | Sequence[Column] | Table
Values: TypeAlias = Mapping[str, Any] | Sequence[Any] | ArrayLike  # by name, or in order
Pairs: TypeAlias = Mapping[str, Sequence[Any]]
Bounds: TypeAlias = Pairs | Sequence[Any]
Ties: TypeAlias = Mapping[str, str | Callable[..., object]]
Names: TypeAlias = str | Sequence[str]
Loss: TypeAlias = LossName | Callable[[Array], Array]
Solver: TypeAlias = Optimizer | Optax


class FitArguments(TypedDict, total=False):
    data: Table | None
    p0: Values | None
    sigma: Columns | None
    absolute_sigma: bool
    bounds: Bounds | None
    fixed: Mapping[str, Any] | None
    tied: Ties | None
    priors: Pairs | None
    log: Names | None
    covariates: Mapping[str, Names] | None
    loss: Loss
    noise: NoiseName | Sequence[NoiseName]
    correlation: Literal["ar1"] | None
    censored: tuple[Column | None, Column | None] | None
    trials: Column | None
    solver: Solver
    search: bool | Literal["auto"]
    nan_policy: Literal["raise", "omit"]
    max_steps: int | None
    tol: float | None
    dtype: DTypeLike
    seed: int
    x_sigma: Columns | None
    f_scale: float | None
    device: str | jax.Device | Sequence[jax.Device] | None
    backend: Literal["auto", "jax"]


def spell_out(*but: str) -> Callable[[Call], Call]:
    """Show a call's `**arguments` one by one, `but` for these, to `help` and to notebooks."""

    def decorate(call: Call) -> Call:
        signature, kind = inspect.signature(call), inspect.Parameter.KEYWORD_ONLY
        common = [
            inspect.Parameter(name, kind, default=DEFAULTS[name], annotation=annotation)
            for name, annotation in FitArguments.__annotations__.items()
            if name not in but
        ]
        *own, _ = signature.parameters.values()
        call.__dict__["__signature__"] = signature.replace(parameters=own + common)
        return call

    return decorate
