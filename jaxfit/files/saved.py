"""A fit as strict JSON: no pickle, exact floats, a format version and a checksum."""

import hashlib
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from jaxfit.analysis.statistics import Spread
from jaxfit.data.columns import Axis
from jaxfit.data.inputs import Layout, Observations
from jaxfit.errors import InputError, ModelError
from jaxfit.files.output import write_atomically
from jaxfit.fitting.options import Options
from jaxfit.fitting.single import Fit, Task, require_unchanged
from jaxfit.fitting.verdict import Flag, flag_names
from jaxfit.models import as_model
from jaxfit.models.model import Model
from jaxfit.problem.problem import Problem
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.descent import Descent
from jaxfit.solvers.objective import Data
from jaxfit.tracing.forms import Form

FORMAT, FORMAT_VERSION = "jaxfit result", 1
Saved = tuple[Fit, Spread | None]


def save(fit: Fit, spread: Spread | None, path: str | os.PathLike[str]) -> None:
    document = encode(fit, spread)
    text = json.dumps({**document, "sha256": _checksum(document)}, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read(path: str | os.PathLike[str], model: Any) -> Saved:
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not a saved result: it isn't JSON.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a saved jaxfit result. Write one with save() or --save.")
    found = document.get("format_version")
    if isinstance(found, int | float) and found > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {found}, which is newer than this jaxfit. Upgrade jaxfit."
        )
    damaged = InputError(
        f"{path} is damaged: it has changed since it was saved. Use another copy, or fit again."
    )
    if document.pop("sha256", None) != _checksum(document):
        raise damaged
    try:
        return decode(document, model)
    except (InputError, ModelError):
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged from error


def encode(fit: Fit, spread: Spread | None) -> dict[str, Any]:
    require_unchanged(fit)
    (model, parameters, _), observed, problem, start, options = fit.task
    steps = slice(int(fit.outcome.steps[0]) + 1)
    logs = {name: getattr(fit.outcome, name) for name in ("history", "path")}
    outcome = fit.outcome._replace(
        **{name: log[:, steps] for name, log in logs.items() if log is not None}
    )
    layout = observed.layout
    return _plain(
        {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "jaxfit_version": version("jaxfit"),
            "model": {
                "name": model.name,
                "formula": model.formula and model.formula.text,
                "probes": _probes(problem, fit.theta),
            },
            "params": parameters.named(fit.theta),
            "flags": flag_names(fit.flags),
            "options": options._replace(solver=options.solver_name, device=None),
            "layout": {"form": layout.form, "x": layout.x, "y": layout.y},
            "start": start,
            "runaway": fit.runaway,
            "rival": fit.rival,
            "spread": spread,
            "outcome": outcome._replace(memory=None),
            "omitted_rows": [] if observed.kept is None else np.flatnonzero(~observed.kept),
            "data": problem.data,
        }
    )


def decode(document: dict[str, Any], model: Any) -> Saved:
    about, stored = document["model"], document["layout"]
    if model is None and about["formula"] is None:
        raise InputError(
            f"This result was fitted with the Python function {about['name']}. Pass it as model=."
        )
    model = (
        Model(as_model(about["formula"]), name=about["name"]) if model is None else as_model(model)
    )
    form = Form(stored["form"]["kind"], tuple(stored["form"]["names"]))
    layout = Layout(form, tuple(Axis(**axis) for axis in stored["x"]), stored["y"])
    data = Data(**_arrays(document["data"]))
    data = data._replace(count=int(data.count))
    outcome, params = Outcome(**_arrays(document["outcome"])), _arrays(document["params"])
    options = Options(**document["options"])
    if options.solver not in ("lm", "lstsq"):
        options = options._replace(solver=Descent(options.solver, _not_saved, True, None))

    bound = model.bind(form, params, data.x)
    problem = Problem(bound.curve, data, options.loss)
    if bound.parameters.names != tuple(params):
        raise ModelError(
            f"The saved result has the parameters {list(params)}, "
            f"but this model has {list(bound.parameters.names)}."
        )
    probes = np.array(about["probes"], float)
    scale = np.nanmax(abs(probes), 1, keepdims=True, initial=0, where=np.isfinite(probes))
    if not np.isclose(
        _probes(problem, outcome.theta[0]), probes, 1e-6, 1e-7 * scale, equal_nan=True
    ).all():
        raise ModelError(
            f"This model doesn't give the values that {about['name']} gave when it was saved."
        )

    omitted, kept = document["omitted_rows"], None
    if omitted:
        kept = ~np.isin(np.arange(data.count + len(omitted)), omitted)
    extras = _arrays({name: document[name] for name in ("start", "runaway", "rival")})
    task = Task(bound, Observations(layout, data, kept), problem, extras["start"], options)
    flags = sum(int(Flag[name.upper()]) for name in document["flags"])
    fit = Fit(
        task,
        outcome,
        flags,
        None if extras["runaway"] is None else extras["runaway"] > 0,
        extras["rival"],
    )
    if document["spread"] is None:
        return fit, None
    parts = _arrays({**document["spread"], "kind": None})
    return fit, Spread(
        parts["root"],
        parts["null"],
        parts["lost"] > 0,
        float(parts["dof"]),
        document["spread"]["kind"],
    )


def _probes(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Values at the optimum and just beside it, by which to recognise the model again."""
    x = problem.data.x
    x = x[:, :: -(-x.shape[1] // 64)] if problem.curve.pointwise else x
    return problem.curve.values(np.asarray(x, float), np.outer([1, 1.001], theta))


def _plain(value: Any) -> Any:
    """As JSON's own types. It has no infinity or NaN, so those become text."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, np.ndarray | np.generic):
        if np.isfinite(np.asarray(value)).all():
            return value.tolist()
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def _arrays(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: None if value is None else np.array(value, float) for name, value in fields.items()
    }


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _not_saved(rate: Any) -> Any:
    raise InputError("A saved result doesn't hold its optimizer.")
