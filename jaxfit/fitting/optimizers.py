"""Optax's optimizers as solvers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxfit.errors import InputError, require_count
from jaxfit.solvers.descent import Descent
from jaxfit.tracing.capture import fingerprint

# The rates suit the preconditioned problem, whose optimum is always about one unit away.
OPTIMIZERS: dict[str, Callable[[Any, Any], Any]] = {
    "sgd": lambda optax, rate: optax.sgd(0.2 if rate is None else rate),
    "adam": lambda optax, rate: optax.adam(0.05 if rate is None else rate, b1=0.7, b2=0.9),
    "lbfgs": lambda optax, rate: optax.lbfgs(rate),
}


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
                f"A solver is one of auto, lstsq, lm, {', '.join(OPTIMIZERS)} or an Optax transformation such as "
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
