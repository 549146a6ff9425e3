"""The settings of every fitting call, checked: the likelihood, the solver and its limits."""

import pickle
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.errors import InputError, ModelError, require_count, unknown
from jaxfit.pipeline.optimizers import Optax, descent_of
from jaxfit.pipeline.stages import Course
from jaxfit.problem.counts import Binomial, NegativeBinomial, Poisson
from jaxfit.problem.likelihoods import LEAST_SQUARES, Likelihood, LogNormal, Relative
from jaxfit.problem.losses import ROBUST, own_loss
from jaxfit.problem.problem import Independent, Problem
from jaxfit.problem.variances import Combined, PowerOfMean, ReweightedRelative
from jaxfit.records import Record
from jaxfit.runtime.devices import Devices, chosen_devices
from jaxfit.solvers import lm, lstsq
from jaxfit.solvers.descent import Descent
from jaxfit.tolerances import POLISHED

LossName: TypeAlias = Literal[
    "squared", "huber", "soft_l1", "cauchy", "arctan", "poisson", "binomial", "negative_binomial"
]
NoiseName: TypeAlias = Literal["constant", "lognormal", "relative", "power", "combined"]

NOISES = {kind.noise: kind for kind in (Likelihood, LogNormal, Relative, PowerOfMean, Combined)}
COUNTS = {kind.family: kind for kind in (Poisson, Binomial, NegativeBinomial)}
SOLVERS = {"lm": Run(1000, POLISHED, lm.minimise), "lstsq": Run(1, 0, lstsq.solve)}
_DESCENT_STEPS, _DESCENT_TOL = 20_000, 1e-5  # first-order methods gain digits slowly


@dataclass(frozen=True)
class Options(Record):
    likelihood: Likelihood = LEAST_SQUARES
    solver: str | Descent = "auto"
    search: bool | str = "auto"
    f_scale: float | None = None
    omit_nan: bool = False
    max_steps: int | None = None
    tol: float | None = None
    dtype: str = "float64"
    seed: int = 0
    devices: Devices | None = None
    backend: str = "auto"
    aic_counts_x_sigma: bool = True  # A result that was saved before format 3 keeps its criteria.

    def solver_for(self, problem: Problem) -> str | Descent:
        """What "auto" means for this problem."""
        if self.solver != "auto":
            return self.solver
        if not isinstance(problem, Independent):
            return "lm"
        curved = not all(problem.curve.linear) and (not problem.is_bounded or problem.curved.any())
        return "lm" if curved or problem.curve.numerical or _beyond_lstsq(problem) else "lstsq"

    def run(self, solver: str, usual_tol: float | None = None) -> Run:
        """With the user's limits, or else the solver's own."""
        run = SOLVERS[solver]
        if self.max_steps is self.tol is usual_tol is None:
            return run
        return run.but(
            max_steps=run.max_steps if self.max_steps is None else int(self.max_steps),
            tol=(usual_tol or run.tol) if self.tol is None else self.tol,
        )

    def course(self, solver: Descent) -> Course:
        """Likewise for an optimizer."""
        max_steps = _DESCENT_STEPS if self.max_steps is None else int(self.max_steps)
        return Course(solver, max_steps, _DESCENT_TOL if self.tol is None else self.tol, self.seed)

    def __reduce__(self) -> tuple:
        """A loss or an optimizer may be a closure, and a device is found again by its number."""
        import cloudpickle

        places = [(device.platform, device.id) for device in self.devices or ()]
        return _unpickle, (cloudpickle.dumps(vars(self) | {"devices": None}), places)


@lru_cache(maxsize=16)
def _load(pickled: bytes) -> Options:
    return Options(**pickle.loads(pickled))


def _unpickle(pickled: bytes, places: list[tuple[str, int]]) -> Options:
    try:
        devices = [d for kind, number in places for d in jax.devices(kind) if d.id == number]
    except RuntimeError:  # A result can be read on a machine that lacks its device.
        devices = []
    return _load(pickled).but(devices=tuple(devices) or None)


def check_options(
    is_censored: bool = False,
    *,
    loss: object = "squared",
    noise: str = "constant",
    correlation: str | None = None,
    absolute_sigma: bool = False,
    solver: object = "auto",
    search: bool | str = "auto",
    f_scale: float | None = None,
    nan_policy: str = "raise",
    max_steps: int | None = None,
    tol: float | None = None,
    dtype: object = "float64",
    seed: int = 0,
    device: object = None,
    backend: str = "auto",
) -> Options:
    _require_among("nan_policy", nan_policy, ("raise", "omit"))
    _require_among("backend", backend, ("auto", "jax"))
    _require_among("absolute_sigma", absolute_sigma, (True, False))
    _require_among("search", search, ("auto", True, False))
    bits = getattr(dtype, "__name__", str(dtype)).replace("float", "") or "64"
    if bits not in ("32", "64"):
        raise unknown("dtype", dtype, ("float64", "float32"))
    if max_steps is not None:
        require_count("max_steps", max_steps, 0)
    require_count("seed", seed, 0)
    if tol is not None and not (isinstance(tol, Real) and 0 <= tol < np.inf):
        raise InputError(f"tol is a distance in standard errors, 0 or more, not {tol!r}.")
    if f_scale is not None and not (isinstance(f_scale, Real) and 0 < f_scale < np.inf):
        raise InputError(f"f_scale must be a positive number, not {f_scale!r}.")
    return Options(
        likelihood=likelihood_of(loss, noise, bool(absolute_sigma), is_censored, correlation),
        solver=solver_of(solver),
        search=search if search == "auto" else bool(search),
        f_scale=f_scale,
        omit_nan=nan_policy == "omit",
        max_steps=max_steps,
        tol=tol,
        dtype=f"float{bits}",
        seed=int(seed),
        devices=chosen_devices(device),
        backend=backend,
    )


def likelihood_of(
    loss: Any, noise: str, known_variance: bool, is_censored: bool, correlation: str | None
) -> Likelihood:
    _require_among("noise", noise, tuple(NOISES))
    if not callable(loss):
        _require_among("loss", loss, ("squared", *ROBUST, *COUNTS))
    if is_serial := correlation is not None:
        _require_among("correlation", correlation, ("ar1",))
    robust = own_loss(loss) if callable(loss) else ROBUST.get(loss)
    if isinstance(loss, str) and loss in COUNTS:
        if noise != "constant":
            raise InputError(f"The {loss} loss sets its own variances. Leave out noise=.")
        if is_censored or is_serial:
            argument = "censored=" if is_censored else "correlation="
            raise InputError(f"{argument} is for normal noise, and the {loss} loss is for counts.")
        return COUNTS[loss]()
    if is_censored and (robust or is_serial):
        other = "A robust loss" if robust else "correlation="
        raise InputError(
            f"{other} needs each row's residual, and a censored row has none. "
            "Leave out either that or censored=."
        )
    if known_variance and NOISES[noise].estimator:
        raise InputError(
            f'noise="{noise}" estimates the size of the noise. Leave out absolute_sigma.'
        )
    has_no_deviance = noise == "relative" and (robust or is_censored or is_serial)
    kind = ReweightedRelative if has_no_deviance else NOISES[noise]
    return kind(robust, known_variance, is_censored, is_serial)


def solver_of(solver: object) -> str | Descent:
    if isinstance(solver, str) and solver in ("auto", *SOLVERS):
        return solver
    return descent_of(solver if isinstance(solver, Optax) else Optax(solver))


def solver_name(solver: str | Descent) -> str:
    if isinstance(solver, str):
        return solver
    return solver.key if isinstance(solver.key, str) else "optax"


def require_suitable(problem: Independent, solver: str | Descent, labels: list[str]) -> None:
    """That the solver can take this problem. `labels` name the entries of theta."""
    data, curve = problem.data, problem.curve
    if data.x_sigma is not None and not (curve.pointwise or curve.numerical):
        raise ModelError("x_sigma needs a model whose value in each row depends on that row alone.")
    if problem.likelihood.is_serial and not curve.pointwise and data.find_order() is not None:
        raise InputError("For this model, correlation= needs the rows in order. Sort them by x.")
    is_rowwise = problem.is_rowwise and not problem.likelihood.is_serial
    if getattr(solver, "batch_size", None) and not is_rowwise:
        raise InputError(
            "batch_size needs a traced, row-by-row model, and no correlation or covariance matrix."
        )
    if solver != "lstsq":
        return
    if problem.curved.any():
        names = ", ".join(np.array(labels)[problem.curved][:10])
        raise ModelError(
            "lstsq needs a model that is linear in its parameters, and this one is "
            f'nonlinear in {names}. Use solver="lm".'
        )
    if obstacle := _beyond_lstsq(problem):
        raise InputError(f'lstsq can\'t honour {obstacle}. Use solver="lm".')


def _beyond_lstsq(problem: Independent) -> str | None:
    if not problem.likelihood.is_least_squares:
        return f"the {problem.likelihood.description}"
    if problem.data.x_sigma is not None:
        return "x_sigma"
    if problem.priors is not None and problem.curved.any():
        return "a nonlinear prior"
    limited = problem.free & (np.isfinite(problem.lower) | np.isfinite(problem.upper))
    return "bounds" if limited.any() else None


def _require_among(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, str | int | np.bool_) or value not in choices:
        raise unknown(name, value, choices)
