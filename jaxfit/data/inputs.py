"""The one input check: from what a user passes to `Data`, for one curve or a slab of them."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jaxfit.data.columns import Axis, aligned, as_numbers, is_mapping, is_pandas, label_of, look_up
from jaxfit.errors import InputError
from jaxfit.fitting.options import Options
from jaxfit.solvers.objective import Data, map_rows
from jaxfit.tracing.forms import Form


class Layout(NamedTuple):
    """How the columns were given, and what they are called."""

    form: Form
    x: tuple[Axis, ...]
    y: str


class Observations(NamedTuple):
    layout: Layout
    data: Data
    kept: np.ndarray | None = None  # which of the rows given are in `data`, if not all
    index: Any = None  # their labels, if they came from pandas

    @property
    def n_omitted(self) -> int:
        return 0 if self.kept is None else int((~self.kept).sum())


def split_predictors(x: Any, table: Any, shape: tuple[int, ...]) -> tuple[Form, list, list[Axis]]:
    """The form of x, and its columns with their names. `shape` is that of y."""
    if (
        isinstance(x, list | tuple)
        and x
        and all(isinstance(name, str) for name in x)
        and table is not None
    ):
        x = {name: name for name in x}
    if is_mapping(x):
        names = tuple(map(str, x.keys()))
        if not names:
            raise InputError("x holds no predictors.")
        given = [x[key] for key in x.keys()]  # noqa: SIM118
        axes = [Axis(label_of(column, name)) for column, name in zip(given, names, strict=True)]
        return Form("named", names), [look_up(column, table, "x") for column in given], axes
    if (
        isinstance(x, tuple | list)
        and x
        and np.ndim(x[0])
        and (isinstance(x, tuple) or np.shape(x[0]) == shape)
    ):
        kind, columns = "tuple" if isinstance(x, tuple) else "rows", list(x)
    else:
        axis, x = Axis(label_of(x, "x")), look_up(x, table, "x")
        if not hasattr(x, "shape"):
            x, axis = as_numbers(x, axis, times=True)
        kind = _kind(x.shape, shape)
        if kind == "single":
            return Form("single", (axis.label,)), [x], [axis]
        x = x if isinstance(x, np.ndarray) or kind == "rows" else np.asarray(x)
        columns = [x[i] for i in range(len(x))] if kind == "rows" else list(np.moveaxis(x, -1, 0))
    names = tuple(f"x{i + 1}" for i in range(len(columns)))
    return (
        Form(kind, names),
        columns,
        [Axis(label_of(c, n)) for c, n in zip(columns, names, strict=True)],
    )


def _kind(x: tuple[int, ...], y: tuple[int, ...]) -> str:
    if x == y or len(x) < 2:
        return "single"
    sizes = (np.prod(y), y[-1])  # a batch's curves may share their x
    if len(x) == len(y) and all(a in (1, b) for a, b in zip(x, y, strict=True)):
        return "single"
    if np.prod(x[1:]) in sizes:
        return "rows"
    return "columns" if np.prod(x[:-1]) in sizes else "single"


def observations(
    x: Any, y: Any, table: Any, sigma: Any, x_sigma: Any, options: Options
) -> Observations:
    """Check one curve's data. Rows that are masked, or NaN under "omit", are left out."""
    y_label, sigma_label = label_of(y, "y"), label_of(sigma, "sigma")
    y, sigma = look_up(y, table, "y"), look_up(sigma, table, "sigma")
    index = y.index if is_pandas(y) else None
    values, _ = as_numbers(y, Axis(y_label))
    shape, n = values.shape, values.size
    if n < 2:
        raise InputError(
            f"{y_label} {'has only one value' if n else 'is empty'}. A fit needs at least two."
        )
    form, columns, axes = split_predictors(x, table, shape)
    masks = [y.mask.ravel()] if np.ma.is_masked(y) else []

    def read(column: Any, axis: Axis, times: bool = False) -> tuple[np.ndarray, Axis]:
        nonlocal index
        if is_pandas(column):
            column = aligned(column, index, axis.label)
            index = column.index if index is None else index
        array, axis = as_numbers(column, axis, times)
        if array.size != n:
            if array.ndim != len(shape) or array.ndim < 2 or not _broadcasts(array.shape, shape):
                raise _mismatch(axis.label, array.shape, y_label, shape)
            array = np.broadcast_to(array, shape)
        elif array.shape != shape and array.squeeze().ndim > 1 < values.squeeze().ndim:
            raise _mismatch(axis.label, array.shape, y_label, shape)
        if np.ma.is_masked(column):
            masks.append(column.mask.ravel())
        return array.reshape(-1), axis

    def spread(value: Any, label: str) -> np.ndarray:
        if np.ndim(value):
            return read(value, Axis(label))[0]
        return np.broadcast_to(as_numbers(value, Axis(label))[0], n)

    columns, axes = zip(
        *(read(c, axis, True) for c, axis in zip(columns, axes, strict=True)), strict=True
    )  # type: ignore[assignment]
    data = Data(
        columns[0][None] if len(columns) == 1 else np.array(columns, float), values.reshape(-1), n
    )
    covariance, deviations = None, None
    if sigma is not None:
        if np.shape(sigma) == (n, n):
            covariance = as_numbers(sigma, Axis(sigma_label))[0]
        else:
            deviations = spread(sigma, sigma_label)
    if x_sigma is not None:
        each = per_predictor(x_sigma, form)
        data = data._replace(
            x_sigma=np.array([spread(look_up(s, table, "x_sigma"), "x_sigma") for s in each])
        )
    check_combination(options, sigma, x_sigma, covariance)

    layout = Layout(form, tuple(axes), y_label)
    kept = ~reduce(np.logical_or, masks) if masks else None
    for label, column, valid, wanted in rules(layout, data, deviations, options, sigma_label):
        if np.count_nonzero(valid) < n:
            wrong = ~valid if kept is None else ~valid & kept
            if options.nan_policy == "omit":
                missing = np.isnan(column)
                wrong, kept = wrong & ~missing, ~missing if kept is None else kept & ~missing
            if wrong.any():
                raise _bad_value(label, column, wrong, wanted, index)
    if deviations is not None:
        data = data._replace(weight=weights(deviations))
    if kept is not None:
        data = map_rows(lambda a: a[..., kept], data)._replace(count=int(kept.sum()))
        if data.count < 2:
            raise InputError(
                f"Only {data.count} of the {n} rows have values for all of "
                f"{', '.join(axis.label for axis in axes)} and {y_label}. A fit needs two."
            )
    if covariance is not None:
        data = data._replace(
            whiten=whitening(covariance if kept is None else covariance[kept][:, kept])
        )
    return Observations(layout, data, kept, index)


def rules(
    layout: Layout, data: Data, deviations: Any, options: Options, sigma_label: str = "sigma"
) -> Any:
    """Each column's name and values, which of those are valid, and what they must be."""
    for i, axis in enumerate(layout.x):
        column = data.x[..., i, :]
        yield axis.label, column, np.isfinite(column), "finite"
        if data.x_sigma is not None:
            spread = data.x_sigma[..., i, :]
            yield "x_sigma", spread, (spread >= 0) & (spread < np.inf), "zero or more"
    yield layout.y, data.y, np.isfinite(data.y), "finite"
    if options.loss == "poisson":
        yield layout.y, data.y, ~(data.y < 0), "a count, zero or more, for the Poisson loss"
    if deviations is not None:
        yield (
            sigma_label,
            deviations,
            (deviations > 0) & (deviations < np.inf),
            "positive and finite",
        )


def weights(deviations: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.divide(1, deviations, dtype=float)


def check_combination(options: Options, sigma: Any, x_sigma: Any, covariance: Any) -> None:
    if options.absolute_sigma and sigma is None and options.loss != "poisson":
        raise InputError("absolute_sigma=True needs sigma, the standard deviations of y.")
    if options.loss == "poisson" and (sigma is not None or x_sigma is not None):
        raise InputError("The Poisson loss sets its own variances. Leave out sigma and x_sigma.")
    if x_sigma is not None and (sigma is None or covariance is not None):
        raise InputError(
            "x_sigma needs sigma too, as one standard deviation of y or one for each row."
        )


def per_predictor(x_sigma: Any, form: Form) -> list:
    if is_mapping(x_sigma) and set(x_sigma.keys()) <= set(form.names):
        return [x_sigma.get(name, 0.0) for name in form.names]
    if len(form.names) == 1 and not is_mapping(x_sigma):
        return [x_sigma]
    if is_mapping(x_sigma) or not hasattr(x_sigma, "__len__") or len(x_sigma) != len(form.names):
        raise InputError(f"x_sigma needs an entry for each predictor: {', '.join(form.names)}.")
    return list(x_sigma)


def whitening(covariance: np.ndarray) -> np.ndarray:
    from scipy.linalg import solve_triangular

    with np.errstate(all="ignore"):
        scale = np.sqrt(np.diag(covariance))
        symmetric = (abs(covariance - covariance.T) <= 1e-6 * np.outer(scale, scale)).all()
    try:
        if symmetric:
            return solve_triangular(np.linalg.cholesky(covariance), np.eye(len(scale)), lower=True)
    except np.linalg.LinAlgError:
        pass
    raise InputError(
        "As a covariance matrix, sigma must be finite, symmetric and positive definite."
    )


def new_points(layout: Layout, x: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    """New values of x as (predictors, rows), and the shape that results for them should take."""
    form, k = layout.form, len(layout.x)
    if is_mapping(x):
        names = ("x",) if k == 1 and "x" in x else form.names
        keys = [name if name in x else a.label for name, a in zip(names, layout.x, strict=True)]
        columns = [look_up(key, x, "x") for key in keys]
    elif form.kind == "single" or (k == 1 and np.ndim(x) < 2):
        columns = [x]
    else:
        columns = (
            list(np.moveaxis(np.asarray(x), -1, 0) if form.kind == "columns" else x)
            if np.iterable(x)
            else []
        )
        if len(columns) != k:
            raise InputError(
                f"The model has {k} predictors. Give them as in the fit, or as a mapping."
            )
    arrays = []
    for column, axis in zip(columns, layout.x, strict=True):
        if axis.origin and np.asarray(column).dtype.kind == "U":
            column = np.asarray(column, "M8[us]")
        array, read_as = as_numbers(column, axis, times=True)
        if read_as != axis:
            raise InputError(
                f"{axis.label} was not fitted as dates or durations. Give it as in the fit."
            )
        arrays.append(array)
    if not _broadcasts(*(a.shape for a in arrays)):
        raise InputError(f"The predictors have different shapes: {[a.shape for a in arrays]}.")
    stacked = np.array(np.broadcast_arrays(*arrays), float)
    return stacked.reshape(k, -1), stacked.shape[1:]


def row_labels(labels: Any, observed: Observations, role: str) -> Any:
    """Columns of labels as a DataFrame, with a row for each row that was given."""
    import pandas as pd

    frame = pd.DataFrame(aligned(labels, observed.index, role))
    n = observed.data.count + observed.n_omitted
    if len(frame) != n:
        raise InputError(f"{role} has {len(frame)} labels, but there are {n} rows.")
    return frame.reset_index(drop=True)


def cluster_codes(labels: Any, observed: Observations) -> np.ndarray:
    if isinstance(labels, str):
        raise InputError(f"cluster takes the labels themselves, as in cluster=df[{labels!r}].")
    frame = row_labels(labels, observed, "cluster")
    frame = frame if observed.kept is None else frame[observed.kept]
    if frame.isna().any(axis=None):
        raise InputError("Some cluster labels are missing. Give every row one.")
    return frame.groupby(list(frame.columns), observed=True).ngroup().to_numpy()


def _broadcasts(*shapes: tuple[int, ...]) -> bool:
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        return False
    return True


def _mismatch(label: str, shape: tuple, y_label: str, y_shape: tuple) -> InputError:
    def size(shape: tuple) -> str:
        return f"length {shape[0]}" if len(shape) == 1 else f"the shape {shape}"

    hint = " For many curves, use fit_batch." if len(y_shape) > 1 else ""
    return InputError(
        f"{label} has {size(shape)}, but {y_label} has {size(y_shape)}. They must match.{hint}"
    )


def _bad_value(
    label: str, column: np.ndarray, wrong: np.ndarray, wanted: str, index: Any
) -> InputError:
    row, count = int(wrong.argmax()), int(wrong.sum())
    where = f"row {row}"
    if (
        index is not None
        and len(index) == len(wrong)
        and (index.name or str(index[row]) != str(row))
    ):
        where = f"{index.name} {index[row]}" if index.name else f"{where} (index {index[row]})"
    more = f" and {count - 1} more" if count > 1 else ""
    if np.isnan(column[row]):
        return InputError(
            f'{label} is NaN in {where}{more}. To leave such rows out, set nan_policy="omit".'
        )
    return InputError(f"{label} is {column[row]:g} in {where}{more}. It must be {wanted}.")
