"""A fit as strict JSON: no pickle, exact floats, a format version and a checksum."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from jaxfit import __version__
from jaxfit.data.predictors import Layout
from jaxfit.data.times import Axis
from jaxfit.errors import InputError, ModelError
from jaxfit.files import schema
from jaxfit.files.output import write_atomically
from jaxfit.files.schema import FORMAT, VERSION, Document
from jaxfit.models import Model, as_model
from jaxfit.models.effects import add_effects, trace_effects
from jaxfit.pipeline.covariance import Covariance
from jaxfit.pipeline.fits import Fits, Flag, flag_names, pack_noise
from jaxfit.pipeline.options import SOLVERS, Options, likelihood_of, solver_name
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.single import RowSelection, require_unchanged
from jaxfit.pipeline.tasks import Fit, Task, make_block
from jaxfit.problem.data import Data
from jaxfit.problem.losses import ROBUST, Loss
from jaxfit.problem.problem import Block, Independent, unbounded
from jaxfit.solvers.assess import Stop
from jaxfit.solvers.descent import Descent
from jaxfit.tracing.forms import Form, Outputs, Region

Decoded = TypeVar("Decoded")
_PROBED_ROWS = 64


@dataclass(frozen=True)
class Code:
    """What a file can't hold, and so is handed back when it is read."""

    model: object = None
    tied: Mapping[str, object] | None = None
    loss: object = None
    p0: Mapping[str, object] | None = None


def save(fit: Fit, rows: RowSelection, path: str | os.PathLike[str]) -> None:
    if not all(isinstance(key, str) for key in fit.plan.prior_keys):
        raise InputError("A prior on a function can't be saved. Write it as a formula.")
    write(encode(fit, rows), path)


def write(document: Document, path: str | os.PathLike[str]) -> None:
    text = json.dumps({**document, "sha256": _checksum(document)}, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read(
    path: str | os.PathLike[str], code: Code, decode: Callable[[Document, Code], Decoded]
) -> Decoded:
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not a saved result: it isn't JSON.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a saved jaxfit result. Write one with save() or --save.")
    found = document.get("format_version")
    if isinstance(found, int | float) and found > VERSION:
        raise InputError(
            f"{path} has format version {found}, which is newer than this jaxfit. Upgrade jaxfit."
        )
    damaged = InputError(
        f"{path} is damaged: it has changed since it was saved. Use another copy, or fit again."
    )
    if document.pop("sha256", None) != _checksum(document):
        raise damaged
    try:
        return decode(schema.upgrade(document), code)
    except (InputError, ModelError):
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged from error


def encode(fit: Fit, rows: RowSelection) -> Document:
    kept = rows.kept
    require_unchanged(fit)
    plan, problem, fits = fit.plan, fit.task.problem, fit.fits
    model, parameters, likelihood = plan.traced.model, plan.parameters, problem.likelihood
    data = problem.data.map_rows(
        lambda array: np.asarray(array[..., : problem.data.count[0]], float)
    )
    logs = {name: getattr(fits, name) for name in ("history", "path")}
    fits = fits.but(
        **{k: log[:, : int(fits.steps[0]) + 1] for k, log in logs.items() if log is not None}
    )
    options = {
        **{key: getattr(plan.options, name) for key, name in schema.SETTINGS.items()},
        "solver": solver_name(plan.options.solver_for(problem)),
        "loss": likelihood.loss_name,
        "own_loss": likelihood.loss not in (None, *ROBUST.values()),
        "noise": likelihood.noise,
        "absolute_sigma": likelihood.known_variance,
        "censored": likelihood.is_censored,
        "correlation": "ar1" if likelihood.is_serial else None,
    }
    priors = problem.priors and {
        "on": [str(key) for key in plan.prior_keys],
        "mean": problem.priors.data.y[0],
        "weight": encode_lane(problem.priors.data, schema.DATA)["weight"],
    }
    return as_json(
        {
            "format": FORMAT,
            "format_version": VERSION,
            "jaxfit_version": __version__,
            "model": {
                "name": model.name,
                "formula": model.formula and model.formula.text,
                "parts": model.to_document(),
                "probes": _probes(plan, data, fits.theta[0]),
            },
            "params": parameters.report_by_name(fits.theta[0]),
            "log": parameters.log,
            "covariates": dict(parameters.covariates),
            "tied": {
                name: tie.formula and tie.formula.text for name, tie in parameters.tied.items()
            },
            "priors": priors,
            "flags": flag_names(int(fits.flags[0])),
            "stop": Stop(int(fits.stop[0])).name.lower(),
            "options": options,
            "layout": _layout_section(plan.layout),
            "start": fit.task.start[0],
            "bounds": [problem.lower[0], problem.upper[0]] if problem.is_bounded else None,
            "data": encode_lane(data, schema.DATA),
            "rows": {
                "count": data.count[0] if kept is None else len(kept),
                "omitted": [] if kept is None else np.flatnonzero(~kept),
            },
            "outcome": encode_lane(fits, schema.OUTCOME),
            "noise": {name: values[0] for name, values in fits.noise_by_name.items()},
            "spread": fit.covariance
            and {**encode_lane(fit.covariance, schema.SPREAD), "kind": fit.covariance.kind},
        }
    )


def decode(document: Document, code: Code) -> tuple[Fit, RowSelection]:
    layout, about, params = _layout(document["layout"]), document["model"], document["params"]
    model, data = _model(about, code.model), decode_data(document)
    theta, (lower, upper) = (
        decode_lane(document["outcome"], schema.OUTCOME)["theta"][0],
        _bounds(document),
    )
    ties = document["tied"] | dict(code.tied or {})
    structures = {name: _numbers(value) for name, value in params.items()} | dict(code.p0 or {})
    for name in (name for name, given in structures.items() if given is None):
        raise InputError(f"The parameter {name} was an object of its own class. Pass one in p0=.")
    for name in (name for name, tie in ties.items() if tie is None):
        raise InputError(f"The parameter {name} was tied by a Python function. Pass it in tied=.")
    plain = model.parameters(layout.form, structures, (), ties)
    parameters = add_effects(plain, document["log"], document["covariates"], layout.levels)
    if parameters.names != tuple(params) or parameters.size != len(theta):
        raise ModelError(
            f"The saved result has the parameters {list(params)}, "
            f"but this model has {list(parameters.names)}."
        )
    region = Region(theta, lower[0], upper[0])
    traced = trace_effects(model, layout.form, parameters, data.x[0], region, layout.outputs)
    while not traced.matches(data.x, theta[None], data.live()):
        traced = traced.fallback(data.x[0])
    prior_keys = tuple(document["priors"]["on"]) if document["priors"] else ()
    plan = Plan(traced, layout, _options(document["options"], code.loss), None, prior_keys)
    saved = restore(document, plan)

    probes, now = np.array(about["probes"], float), _probes(plan, data, theta)
    probes = probes[:, _probe(probes.shape[1])]  # Version 1 kept every row of some models.
    size = np.nanmax(abs(probes), 1, keepdims=True, initial=0, where=np.isfinite(probes))
    same = np.isclose(now, probes, 1e-6, 1e-7 * size, equal_nan=True)
    beyond_bounds = np.isnan(now[1]) | np.isnan(probes[1])  # where a function isn't called
    if not (same[0].all() and (same[1] | beyond_bounds).all()):
        raise ModelError(
            f"This model doesn't give the values that {about['name']} gave when it was saved."
        )
    return saved


def restore(document: Document, plan: Plan) -> tuple[Fit, RowSelection]:
    """Given all of it that is code."""
    priors = None
    if stored := document["priors"]:
        curve, x, _ = plan.parameters.prior_curve(plan.prior_keys)
        mean, weight = (np.array([stored[key]], float) for key in ("mean", "weight"))
        priors = Block(curve, Data(x[None], mean, np.array([mean.size]), weight))
    measured = make_block(plan, decode_data(document))
    problem = Independent(measured, *_bounds(document), priors, origin=plan.origin)
    fits = Fits(
        **decode_lane(document["outcome"], schema.OUTCOME),
        noise=pack_noise({name: np.array([v], float) for name, v in document["noise"].items()}),
        stop=np.array([Stop[document["stop"].upper()]]),
        flags=np.array([sum(Flag[name.upper()].value for name in document["flags"])]),
    )
    rows, covariance = document["rows"], None
    kept = ~np.isin(np.arange(rows["count"]), rows["omitted"]) if rows["omitted"] else None
    if stored := document["spread"]:
        parts = decode_lane(stored, schema.SPREAD)
        covariance = Covariance(**(parts | {"lost": parts["lost"] > 0}), kind=stored["kind"])
    task = Task(plan, problem, np.array([document["start"]], float))
    return Fit(task, fits, covariance), RowSelection(kept)


def encode_lane(record: object, keys: Mapping[str, str]) -> Document:
    """Of one lane."""
    arrays = {key: getattr(record, name) for key, name in keys.items()}
    return {key: None if array is None else array[0] for key, array in arrays.items()}


def decode_lane(section: Document, keys: Mapping[str, str]) -> dict[str, Any]:
    """The inverse of `encode_lane`."""
    values = {name: section.get(key) for key, name in keys.items()}
    return {name: None if v is None else np.array([v], float) for name, v in values.items()}


def decode_data(document: Document) -> Data[np.ndarray]:
    return Data(
        **decode_lane(document["data"], schema.DATA), count=np.array([len(document["data"]["y"])])
    )


def _bounds(document: Document) -> tuple[np.ndarray, np.ndarray]:
    if document["bounds"] is None:
        return unbounded(len(document["start"]))
    lower, upper = np.array(document["bounds"], float)[:, None]
    return lower, upper


def _layout_section(layout: Layout) -> Document:
    outputs = layout.outputs
    return {
        "form": {"kind": layout.form.kind, "names": layout.form.names},
        "x": [{key: getattr(axis, name) for key, name in schema.AXIS.items()} for axis in layout.x],
        "y": layout.y,
        "y_unit": layout.y_unit,
        "outputs": {
            "shape": outputs.shape,
            "complex": outputs.is_complex,
            "labels": layout.output_labels,
        },
    }


def _layout(section: Document) -> Layout:
    form, outputs = section["form"], section["outputs"]
    axes = (Axis(**{name: axis[key] for key, name in schema.AXIS.items()}) for axis in section["x"])
    return Layout(
        Form(form["kind"], tuple(form["names"])),
        tuple(axis.but(levels=tuple(axis.levels)) for axis in axes),
        section["y"],
        Outputs(tuple(outputs["shape"]), outputs["complex"]),
        tuple(outputs["labels"]),
        section["y_unit"],
    )


def _model(about: Document, given: object) -> Model:
    if given is not None:
        return as_model(given)
    if about["parts"] is not None:
        return Model.from_document(about["parts"])
    if about["formula"] is None:
        raise InputError(
            f"This result was fitted with the Python function {about['name']}. Pass it as model=."
        )
    return Model(as_model(about["formula"]), name=about["name"])


def _options(section: Document, own_loss: object) -> Options:
    loss, solver = section["loss"], section["solver"]
    if section["own_loss"]:
        loss = own_loss or "huber"
    more = section.get("censored", False), section.get("correlation")
    likelihood = likelihood_of(loss, section["noise"], section["absolute_sigma"], *more)
    if section["own_loss"] and own_loss is None:
        likelihood = likelihood.but(loss=Loss(section["loss"], _not_saved, 1.0))
    solver = solver if solver in SOLVERS else Descent(solver, _not_saved, True, None)
    return Options(
        likelihood, solver, **{name: section[key] for key, name in schema.SETTINGS.items()}
    )


def _probes(plan: Plan, data: Data[np.ndarray], theta: np.ndarray) -> np.ndarray:
    """Values at the optimum and just beside it, by which to recognise the model again."""
    x, curve = data.x[0], plan.traced.curve
    rows = _probe(x.shape[1])
    thetas = np.outer([1, 1.001], theta)
    return curve.values(x[:, rows], thetas) if curve.pointwise else curve.values(x, thetas)[:, rows]


def _probe(count: int) -> slice:
    return slice(None, None, -(-count // _PROBED_ROWS))


def _numbers(value: Any) -> Any:
    """A parameter's saved value, as a start of the same structure. None if it was an object."""
    if isinstance(value, dict):
        parts = {key: _numbers(part) for key, part in value.items()}
        return None if any(part is None for part in parts.values()) else parts
    try:
        return None if value is None else np.array(value, float)
    except (TypeError, ValueError):
        return [_numbers(part) for part in value]


def as_json(value: Any) -> Any:
    """As JSON's own types. It has no infinity or NaN, so those become text."""
    if isinstance(value, np.ndarray | np.generic):
        if np.isfinite(np.asarray(value)).all():
            return value.tolist()
        value = value.tolist()
    if isinstance(value, dict):
        return {name: as_json(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(part) for part in value]
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float) else None


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _not_saved(*_: object) -> NoReturn:
    raise InputError(
        "A saved result holds neither its optimizer nor a loss of your own. Pass the loss to load, "
        "as loss=."
    )
