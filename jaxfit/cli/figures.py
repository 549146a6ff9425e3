"""The figure of each kind of result."""

import io
from typing import cast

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
    logx, logy = request.logx, request.logy
    if isinstance(result, SolverComparison):
        has_paths = result._track.optimum.problem.free[0].sum() == 2
        figure, axes = panels(2 + has_paths, (4.4, 3.8))
        result.plot(axes[0], "steps")
        result.plot(axes[1], "time")
        if has_paths:
            result.plot(axes[2], "paths")
        return figure
    if isinstance(result, ModelComparison):
        return cast(Figure, result.plot(logx=logx, logy=logy).figure)
    level = request.intervals().level
    if isinstance(result, FitResult):
        return result.plot_diagnostics(level=level, logx=logx, logy=logy)
    assert not isinstance(result, Comparison)
    return result.plot(level=level, logx=logx, logy=logy)
