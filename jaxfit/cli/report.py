"""The HTML report: one page that needs no network and no other file."""

import base64
import hashlib
import io
import platform
import shlex
import sys
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd

from jaxfit import __version__
from jaxfit.cli.options import Request
from jaxfit.plots.drawing import panels
from jaxfit.results.fit import FitResult
from jaxfit.results.race import SolverComparison

matplotlib.use("Agg")


def figure_of(result: Any, request: Request) -> Any:
    scales = {"logx": request.logx, "logy": request.logy}
    if isinstance(result, SolverComparison):
        kinds = ["steps", "time", "paths"][: 3 if result.starts.shape[1] == 2 else 2]
        figure, axes = panels(len(kinds), (4.4, 3.8))
        for ax, kind in zip(axes, kinds, strict=True):
            result.plot(ax, kind)
        return figure
    return (
        result.plot_diagnostics(**scales)
        if isinstance(result, FitResult)
        else result.plot(**scales).figure
    )


def page(request: Request, result: Any, table: pd.DataFrame, best: FitResult | None) -> str:
    sections = []
    if result is not best:
        sections.append(
            _section(
                "Comparison" if best else "Groups",
                result,
                table.drop(columns="message", errors="ignore"),
                request,
            )
        )
    if best is not None:
        sections.append(
            _section("Estimates" if result is best else "The best fit", best, best.table(), request)
        )
    source = Path(request.file).expanduser()
    settings = {
        "Command": shlex.join(["jaxfit", *sys.argv[1:]]),
        "SHA-256 of the file": hashlib.sha256(source.read_bytes()).hexdigest()
        if source.is_file()
        else "not a file",
        "Loss and seed": f"{request.loss}, {request.seed}",
        "Versions": ", ".join(
            [f"jaxfit {__version__}", f"Python {platform.python_version()}"]
            + [f"{name} {version(name)}" for name in ("jax", "optax", "numpy", "pandas")]
        ),
    }
    template = jinja2.Template(
        files("jaxfit.cli").joinpath("report.html").read_text("utf-8"), autoescape=True
    )
    return template.render(title=source.name, sections=sections, settings=settings)


def _section(heading: str, result: Any, table: pd.DataFrame, request: Request) -> dict[str, Any]:
    picture = io.BytesIO()
    figure_of(result, request).savefig(picture, format="png", dpi=150)
    one = isinstance(result, FitResult)
    notes = result._notes()
    return {
        "heading": heading,
        "sound": result.success
        if one
        else table["success"].any()
        if table.index.name
        else table["success"].all(),
        "verdict": notes.pop(-1 if one else 0) if notes else "Every solver converged.",
        "equation": result.equation if one else getattr(result, "equation", ""),
        "notes": notes,
        "table": table.to_html(
            border=0,
            index=bool(table.index.name),
            index_names=False,
            float_format="{:.7g}".format,
            max_rows=2000,
        ),
        "picture": base64.b64encode(picture.getvalue()).decode(),
    }
