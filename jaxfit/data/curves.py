"""A batch's arrays, in memory or not, and how they are read a slab at a time."""

import math
import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.backends.xla.plans import is_cpu
from jaxfit.data.columns import Axis, as_numbers, is_pandas, look_up
from jaxfit.data.constraints import constraints
from jaxfit.data.inputs import (
    Layout,
    check_combination,
    per_predictor,
    rules,
    split_predictors,
    weights,
    whitening,
)
from jaxfit.errors import InputError
from jaxfit.fitting.options import Options
from jaxfit.fitting.starts import with_solver
from jaxfit.models import as_model
from jaxfit.models.model import Bound
from jaxfit.problem.problem import Problem
from jaxfit.solvers.objective import Data


class Curves(NamedTuple):
    """Each array has one axis, if all curves share it, or else the batch's axes before that."""

    y: Any
    x: list
    sigma: Any
    x_sigma: list | None
    start: Any
    lower: Any
    upper: Any


class Setup(NamedTuple):
    """What all the curves have in common."""

    bound: Bound
    layout: Layout
    options: Options
    whiten: np.ndarray | None


def batch_from(
    model: Any,
    x: Any,
    y: Any,
    options: Options,
    data: Any,
    sigma: Any,
    x_sigma: Any,
    p0: Any,
    bounds: Any,
    fixed: Any,
) -> tuple[Setup, Curves]:
    y, sigma = _stored(look_up(y, data, "Y"), Axis("Y"))[0], look_up(sigma, data, "sigma")
    if y.ndim == 0 or y.shape[-1] < 2 or 0 in y.shape:
        raise InputError(
            f"Y has the shape {y.shape}. Its last axis must hold curves of two or more points."
        )
    lead, n = tuple(y.shape[:-1]), y.shape[-1]

    form, given, axes = split_predictors(x, data, y.shape)
    read = [_column(column, axis, y.shape, True) for column, axis in zip(given, axes, strict=True)]
    columns, layout = [column for column, _ in read], Layout(form, tuple(a for _, a in read), "y")
    whiten = whitening(np.asarray(sigma, float)) if np.shape(sigma) == (n, n) != y.shape else None
    check_combination(options, sigma, x_sigma, whiten)
    if sigma is not None:
        sigma = _column(sigma, Axis("sigma"), y.shape)[0] if whiten is None else None
    if x_sigma is not None:
        x_sigma = [_column(s, Axis("x_sigma"), y.shape)[0] for s in per_predictor(x_sigma, form)]

    first = np.array([c[(0,) * (c.ndim - 1)] for c in columns], float)
    bound = as_model(model).bind(form, p0, np.nan_to_num(first), lead)
    _, lower, upper = limits = constraints(bound, p0, bounds, fixed, lead)
    outline = Data(first, None, n, x_sigma=x_sigma, whiten=whiten, lower=lower, upper=upper)
    options = with_solver(options, bound, Problem(bound.curve, outline, options.loss))
    vectors = (a if a is None or a.ndim == 1 else a.reshape(*lead, -1) for a in limits)
    return Setup(bound, layout, options, whiten), Curves(y, columns, sigma, x_sigma, *vectors)


def _column(value: Any, axis: Axis, like: tuple, is_x: bool = False) -> tuple[Any, Axis]:
    """Of the shape (n,), if all curves share it, or else `like` Y."""
    array, axis = _stored(value, axis, is_x)
    shape, n = tuple(array.shape), like[-1]
    if not is_x and shape == like[:-1] and shape not in ((), (n,)):  # one value for each curve
        array, shape = array[..., None], (*shape, 1)
    if shape == like:
        return array, axis
    pairs = zip(shape[::-1], like[::-1], strict=False)
    fits = len(shape) <= len(like) and all(size in (1, wanted) for size, wanted in pairs)
    if not fits or (is_x and shape[-1:] != (n,)):
        raise InputError(
            f"{axis.label} has the shape {shape}. It must be ({n},), or {like} like Y."
        )
    if not hasattr(array, "dask"):
        array = np.ma.filled(np.ma.asarray(array, float), np.nan)
    if math.prod(shape[:-1]) == 1:
        return np.broadcast_to(array.reshape(-1), n), axis
    return np.broadcast_to(array, like), axis


def _stored(value: Any, axis: Axis, times: bool = False) -> tuple[Any, Axis]:
    """An array of numbers, left where it is."""
    if isinstance(value, jax.Array) and all(map(is_cpu, value.devices())):
        value = np.asarray(value)
    numeric = getattr(getattr(value, "dtype", None), "kind", "?") in "fiub"
    if numeric and value.shape and not is_pandas(value):
        return value, axis
    return as_numbers(value, axis, times)


def slabs(lead: tuple[int, ...], size: int) -> Iterator[tuple]:
    """Indexes that cover a batch, each of at most `size` curves, by plain slicing."""
    if not lead:
        yield ()
        return
    axis = next(i for i in range(len(lead)) if math.prod(lead[i + 1 :]) <= size)
    step = size // math.prod(lead[axis + 1 :])
    for outer in np.ndindex(lead[:axis]):
        for start in range(0, lead[axis], step):
            yield (*outer, slice(start, start + step))


def read_slab(setup: Setup, curves: Curves, index: tuple) -> tuple[Problem, np.ndarray, np.ndarray]:
    """The problem, each lane's start, and which lanes hold bad values."""
    options, masks = setup.options, []

    def read(array: Any) -> Any:
        part = array[:] if array.ndim == 1 else array[index]
        if np.ma.is_masked(part):
            masks.append(part.mask.reshape(-1, part.shape[-1]))
        part = part if isinstance(part, jax.Array) else np.asarray(part)
        return part if array.ndim == 1 else part.reshape(-1, part.shape[-1])

    def stacked(columns: list) -> Any:
        columns = [np.asarray(c, float) for c in columns]
        if len(columns) == 1:
            return columns[0][..., None, :]
        return np.stack(np.broadcast_arrays(*columns), -2)

    slab = jax.tree.map(read, curves)
    y, n = slab.y.reshape(-1, slab.y.shape[-1]), slab.y.shape[-1]
    data = Data(stacked(slab.x), y, n, None, slab.x_sigma and stacked(slab.x_sigma), setup.whiten)
    data = data._replace(scale=options.f_scale, lower=slab.lower, upper=slab.upper)
    dropped = np.logical_or.reduce(np.broadcast_arrays(*masks)) if masks else np.False_
    wrong: Any = np.False_
    # On an accelerator, y stays there, and the kernel finds what is wrong with it.
    stays = isinstance(y, jax.Array) and options.nan_policy == "raise"
    seen = data._replace(y=np.zeros(n)) if stays else data
    for _, values, valid, _ in rules(setup.layout, seen, slab.sigma, options):
        if not valid.all():
            wrong = wrong | ~valid
            if options.nan_policy == "omit":
                dropped = dropped | np.isnan(values)
    if slab.sigma is not None:
        data = data._replace(weight=weights(slab.sigma))
    if dropped.any() and setup.whiten is None:
        data = data._replace(
            weight=np.where(dropped, 0, 1.0 if data.weight is None else data.weight)
        )
    wrong = wrong & ~dropped if setup.whiten is None else wrong | dropped
    invalid = np.broadcast_to(wrong.any(-1) if wrong.ndim else False, len(y))
    problem = Problem(setup.bound.curve, data, options.loss, options.dtype, options.device)
    return problem, np.broadcast_to(slab.start, (len(y), slab.start.shape[-1])), invalid


def release(curves: Curves) -> None:
    """Let go of the pages that a memory map has read, or they count as the process's memory."""
    for array in jax.tree.leaves(curves):
        mapped = getattr(array, "_mmap", None)
        if mapped is not None and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
            mapped.madvise(mmap.MADV_DONTNEED)
