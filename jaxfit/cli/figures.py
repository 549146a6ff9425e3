"""The figure of each kind of result."""

import io

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from jaxfit.cli.estimates import Fitted
from jaxfit.cli.options import Request
from jaxfit.plots.drawing import panels
from jaxfit.results.comparison import Comparison, ModelComparison
from jaxfit.results.fit import FitResult
from jaxfit.results.race import SolverComparison

plt.switch_backend("Agg")


def picture(result: Fitted | Comparison, request: Request, kind: str, dpi: int) -> bytes:
    figure, file = _figure(result, request), io.BytesIO()
    figure.savefig(file, format=kind, dpi=dpi)
    plt.close(figure)
    return file.getvalue()


def _figure(result: Fitted | Comparison, request: Request) -> Figure:
    scales = {"logx": request.logx, "logy": request.logy}
    if isinstance(result, SolverComparison):
        has_paths = result._track.optimum.problem.free[0].sum() == 2
        figure, axes = panels(2 + has_paths, (4.4, 3.8))
        for ax, kind in zip(axes, ("steps", "time", "paths"), strict=False):
            result.plot(ax, kind)
        return figure
    if isinstance(result, ModelComparison):
        return result.plot(**scales).figure
    level = request.intervals().level
    if isinstance(result, FitResult):
        return result.plot_diagnostics(level=level, **scales)
    return result.plot(level=level, **scales)
