"""The settings that every fitting call takes, and the solvers by name."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from jaxfit.backends.xla.plans import chosen_devices
from jaxfit.errors import InputError, unknown
from jaxfit.problem.losses import LOSSES
from jaxfit.solvers.descent import Descent
from jaxfit.tracing.fingerprint import fingerprint

# The rates suit the preconditioned problem, whose optimum is always about one unit away.
OPTIMIZERS: dict[str, Callable[[Any, Any], Any]] = {
    "sgd": lambda optax, rate: optax.sgd(0.2 if rate is None else rate),
    "adam": lambda optax, rate: optax.adam(0.05 if rate is None else rate, b1=0.7, b2=0.9),
    "lbfgs": lambda optax, rate: optax.lbfgs(rate),
}
SOLVERS = ("auto", "lstsq", "lm", *OPTIMIZERS)


@dataclass(frozen=True)
class Optax:
    """An Optax transformation as a solver.

    With `precondition=False` it sees the model's own parameters and the mean of half the squared
    residuals. `batch_size` makes each step use that many random rows.
    """

    transformation: Any
    precondition: bool = True
    batch_size: int | None = None

    def __post_init__(self) -> None:
        given = self.transformation
        named = isinstance(given, str) and given in OPTIMIZERS
        if not named and not (hasattr(given, "init") and hasattr(given, "update")):
            raise InputError(
                f"A solver is one of {', '.join(SOLVERS)} or an Optax transformation such as "
                f"optax.adam(1e-2), not {given!r}."
            )
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, 1)

    def solver(self) -> Descent:
        given = self.transformation
        if isinstance(given, str):
            return Descent(
                given, lambda rate: _named(given, rate), self.precondition, self.batch_size
            )
        key = fingerprint(given) or object()
        return Descent(key, lambda _: given, self.precondition, self.batch_size)


def _named(name: str, rate: Any) -> Any:
    import optax

    return OPTIMIZERS[name](optax, rate)


class Options(NamedTuple):
    solver: Any = "auto"  # once checked: "auto", "lstsq", "lm" or a Descent
    search: Any = "auto"
    loss: str = "squared"
    f_scale: float | None = None
    absolute_sigma: bool = False
    nan_policy: str = "raise"
    max_steps: int | None = None
    tol: float | None = None
    dtype: Any = "float64"
    seed: int = 0
    device: Any = None

    def checked(self) -> "Options":
        if self == DEFAULTS:
            return self
        for name, choices in (
            ("loss", LOSSES),
            ("nan_policy", ("raise", "omit")),
            ("search", ("auto", True, False)),
        ):
            if getattr(self, name) not in tuple(choices):
                raise unknown(name, getattr(self, name), choices)
        dtype = getattr(self.dtype, "__name__", str(self.dtype)).replace("float", "") or "64"
        if dtype not in ("32", "64"):
            raise unknown("dtype", self.dtype, ("float64", "float32"))
        if self.max_steps is not None:
            require_count("max_steps", self.max_steps, 0)
        require_count("seed", self.seed, 0)
        if self.tol is not None and not (
            isinstance(self.tol, Real) and 0 <= float(self.tol) < np.inf
        ):
            raise InputError(f"tol is a distance in standard errors, 0 or more, not {self.tol!r}.")
        if self.f_scale is not None and not (
            isinstance(self.f_scale, Real) and 0 < float(self.f_scale) < np.inf
        ):
            raise InputError(f"f_scale must be a positive number, not {self.f_scale!r}.")
        search = self.search if self.search == "auto" else bool(self.search)
        return self._replace(
            solver=_solver(self.solver),
            search=search,
            dtype=f"float{dtype}",
            device=chosen_devices(self.device),
        )

    @property
    def solver_name(self) -> str:
        if not isinstance(self.solver, Descent):
            return self.solver
        return self.solver.key if isinstance(self.solver.key, str) else "optax"


DEFAULTS = Options()


def options_from(keywords: dict[str, Any]) -> Options:
    for name in keywords.keys() - Options._fields:
        hint = " Give standard deviations as sigma=." if name == "weights" else ""
        raise InputError(f"{unknown('argument', name, Options._fields)}{hint}")
    return Options(**keywords).checked()


def _solver(solver: Any) -> Any:
    if isinstance(solver, str):
        if solver not in SOLVERS:
            raise unknown("solver", solver, SOLVERS)
        if solver not in OPTIMIZERS:
            return solver
    if isinstance(solver, Descent):
        return solver
    return (solver if isinstance(solver, Optax) else Optax(solver)).solver()


def require_count(name: str, value: Any, least: int) -> None:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or not least <= value < 2**31:
        raise InputError(f"{name} must be a whole number from {least} to 2**31, not {value!r}.")
