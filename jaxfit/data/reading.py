"""Reading curves as lanes: which rows count, which values are wrong, and the weights."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_

import jax
import numpy as np

from jaxfit.data.columns import Stored, load
from jaxfit.data.curves import Curves
from jaxfit.data.predictors import Shape
from jaxfit.errors import InputError
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood, namespace
from jaxfit.runtime.compile import float64

SlabIndex = tuple[int | slice, ...]


@dataclass(frozen=True)
class Fault:
    """Values that can't be fitted."""

    label: str
    values: np.ndarray  # (lanes, rows)
    wrong: np.ndarray
    wanted: str

    def error(self, curves: Curves) -> InputError:
        """For one curve."""
        flat, count = int(np.argmax(self.wrong)), int(self.wrong.sum())
        value = np.broadcast_to(self.values, self.wrong.shape)[0, flat]
        row, index = flat % math.prod(curves.points), curves.row_labels
        where = f"row {row}"
        if index is not None and len(index) == math.prod(curves.points):
            if index.name:
                where = f"{index.name} {index[row]}"
            elif str(index[row]) != str(row):
                where += f" (index {index[row]})"
        where += f" and {count - 1} more" if count > 1 else ""
        if np.isnan(value):
            return InputError(
                f'{self.label} is NaN in {where}. To leave such rows out, set nan_policy="omit".'
            )
        return InputError(f"{self.label} is {value:g} in {where}. It must be {self.wanted}.")


def read(
    curves: Curves, index: SlabIndex, likelihood: Likelihood, omit_nan: bool
) -> tuple[Data[np.ndarray], list[Fault]]:
    """A row gets no weight if it is masked, NaN under `omit_nan`, or of infinite sigma.

    A y that is on an accelerator stays there, with its faults and the weights of its gaps.
    """
    if type(curves.y) is np.ndarray:
        return _read(curves, index, likelihood, omit_nan)
    with float64():
        return _read(curves, index, likelihood, omit_nan)


def _read(
    curves: Curves, index: SlabIndex, likelihood: Likelihood, omit_nan: bool
) -> tuple[Data[np.ndarray], list[Fault]]:
    reader = _SlabReader(curves, index)
    x, y = reader.predictors(curves.x), reader.like_y(curves.y)
    x_sigma = None if curves.x_sigma is None else reader.predictors(curves.x_sigma, numbered=False)
    sigma = None if curves.sigma is None else np.asarray(reader.like_y(curves.sigma))
    trials = None if curves.trials is None else np.asarray(reader.like_y(curves.trials))

    limits = None if curves.limits is None else reader.limits(curves.limits)
    if limits is not None:  # What lies past a limit may be anything, such as zero or infinity.
        y = _clip_to_limits(y, limits)

    left_out = reader.masks
    if sigma is not None and not is_finite(sigma):
        left_out.append(sigma == np.inf)
    checks = _find_faults(curves, x, y, sigma, x_sigma, trials, likelihood)
    if limits is not None:
        lower, upper = limits.swapaxes(0, 1)
        checks = [Fault("The lower limit", lower, lower >= upper, "below the upper one"), *checks]
    faults = [fault for fault in checks if fault.wrong.any()]
    if omit_nan:
        left_out += [namespace(fault.values).isnan(fault.values) for fault in faults]
    weight = None
    if sigma is not None or not likelihood.is_least_squares:
        with np.errstate(all="ignore"):
            y, weight = likelihood.encoded(y, sigma, trials)
            if limits is not None:  # One that is outside the range of y is none.
                limits = np.fmax(likelihood.encoded(limits, None, None)[0], -np.inf)
    if left_out and (out := reduce(or_, left_out)).any():
        weight = namespace(out).where(out, np.zeros(1), 1.0 if weight is None else weight)
        faults = [Fault(f.label, f.values, f.wrong & ~out, f.wanted) for f in faults]
        faults = [fault for fault in faults if fault.wrong.any()]
    return Data(x, y, np.array([y.shape[-1]]), weight, x_sigma, limits=limits), faults


def _clip_to_limits(y: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """A y that is a limit as float32 rounds it is at that limit, too."""
    xp, (lower, upper) = namespace(y), limits.swapaxes(0, 1)
    with np.errstate(over="ignore"):
        for limit in (lower, upper):
            if ((rounded := limit.astype(np.float32).astype(float)) != limit).any():
                y = xp.where((y == rounded) & np.isfinite(rounded), limit, y)
    return xp.clip(y, lower, upper)


def _find_faults(
    curves: Curves,
    x: np.ndarray,
    y: np.ndarray,
    sigma: np.ndarray | None,
    x_sigma: np.ndarray | None,
    trials: np.ndarray | None,
    likelihood: Likelihood,
) -> Iterator[Fault]:
    layout = curves.layout
    if not is_finite(x):
        for i, axis in enumerate(layout.x):
            yield Fault(axis.label, x[:, i], ~np.isfinite(x[:, i]), "finite")
    if not is_finite(y):
        yield Fault(layout.y, y, ~namespace(y).isfinite(y), "finite")
    if sigma is not None and np.count_nonzero(is_positive := sigma > 0) < sigma.size:
        yield Fault(curves.sigma_label, sigma, ~is_positive, "positive")
    for spread in () if x_sigma is None else x_sigma.swapaxes(0, 1):
        yield Fault("x_sigma", spread, ~((spread >= 0) & (spread < np.inf)), "zero or more")
    if trials is not None:
        yield Fault("trials", trials, ~((trials >= 0) & (trials < np.inf)), "zero or more")
    for rule in likelihood.rules(y, trials):
        yield Fault(layout.y, y, *rule)


def is_finite(values: np.ndarray) -> bool:
    """Whether they all are."""
    if values.dtype.kind != "f":
        return True
    xp = namespace(values)  # `all` would take longer, which a small fit would feel.
    return xp.count_nonzero(xp.isfinite(values)) == values.size


class _SlabReader:
    """Reads one slab of each array as (lanes, rows), and collects their masks."""

    def __init__(self, curves: Curves, index: SlabIndex) -> None:
        self.points, self.outputs, self.index = curves.points, curves.layout.outputs, index
        self.masks: list[np.ndarray] = []

    def predictors(self, columns: tuple[Stored, ...], numbered: bool = True) -> np.ndarray:
        parts = [np.asarray(self._read_slab(column, ()), float) for column in columns]
        x = parts[0][:, None] if len(parts) == 1 else np.stack(np.broadcast_arrays(*parts), 1)
        x = self.outputs.repeated(x)
        if not numbered and self.outputs.count > 1:
            x[:, -1] = 0
        return x

    def limits(self, both: tuple[Stored, ...]) -> np.ndarray:
        """As (lanes, 2, rows). A missing limit is an infinite one."""
        lower, upper = (np.asarray(self.like_y(limit), float) for limit in both)
        return np.stack(np.broadcast_arrays(np.fmax(lower, -np.inf), np.fmin(upper, np.inf)), 1)

    def like_y(self, array: Stored) -> np.ndarray:
        part = self._read_slab(array, self.outputs.shape)
        if self.outputs.count == 1:
            return part
        part = np.asarray(part)
        if part.dtype.kind == "c":  # NumPy's NaN has an imaginary part of 0, which is no datum.
            part = np.where(np.isnan(part), complex(np.nan, np.nan), part)
        return self.outputs.flattened(part)

    def _read_slab(self, array: Stored, outputs: Shape) -> np.ndarray:
        """An array on an accelerator stays there."""
        shared = len(array.shape) == len(self.points) + len(outputs)
        part = array[...] if shared else array[self.index]
        shape = (-1, math.prod(self.points), *outputs)
        if type(part) is not np.ndarray and not isinstance(part, jax.Array):
            part = load(part)
            if np.ma.is_masked(part):
                mask = np.ma.getmaskarray(part).reshape(shape)
                runs = self.outputs
                self.masks.append(runs.flattened(mask) if outputs else np.tile(mask, runs.count))
            part = np.asarray(part)
        return part.reshape(shape)


def slabs(lead: Shape, size: int, chunks: Shape = ()) -> Iterator[SlabIndex]:
    """Indexes that cover a batch, each of about `size` curves at most, in whole `chunks`."""
    steps = list(chunks[: len(lead)] or [1] * len(lead))
    for axis in reversed(range(len(lead))):
        steps[axis] = min(lead[axis], steps[axis] * max(size // math.prod(steps), 1))
    counts = [-(-length // step) for length, step in zip(lead, steps, strict=True)]
    for corner in np.ndindex(*counts):
        yield tuple(slice(i * step, (i + 1) * step) for i, step in zip(corner, steps, strict=True))


def release(curves: Curves) -> None:
    """Let go of the pages that a memory map has read, or they count as the process's memory."""
    for array in (curves.y, curves.sigma, *curves.x):
        mapped = getattr(array, "_mmap", None)
        if (
            mapped is not None
            and getattr(array, "mode", "") != "c"
            and hasattr(mmap, "MADV_DONTNEED")
        ):
            mapped.madvise(mmap.MADV_DONTNEED)


def invert_cholesky(covariance: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The inverse Cholesky factor among the `live` rows, and zero for the others."""
    from scipy.linalg import solve_triangular

    whiten, among = np.zeros(covariance.shape), np.ix_(live, live)
    covariance = covariance[among]
    with np.errstate(all="ignore"):
        scale = np.sqrt(np.diag(covariance))
        symmetric = (abs(covariance - covariance.T) <= 1e-6 * np.outer(scale, scale)).all()
    try:
        if symmetric:
            factor = np.linalg.cholesky(covariance)
            whiten[among] = solve_triangular(factor, np.eye(len(scale)), lower=True)
            return whiten
    except np.linalg.LinAlgError:
        pass
    raise InputError(
        "As a covariance matrix, sigma must be finite, symmetric and positive definite."
    )
