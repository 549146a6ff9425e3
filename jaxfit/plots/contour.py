"""The joint confidence regions of two parameters."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from jaxfit.errors import InputError, unknown
from jaxfit.inference.profile import profile_surface
from jaxfit.pipeline.covariance import require_level
from jaxfit.plots.drawing import INK, axes_for, label
from jaxfit.plots.legends import Entries, legend

if TYPE_CHECKING:
    from jaxfit.results.fit import FitResult

_COARSE, _FINE = 15, 51  # points along each side: to find the region, and to draw it
_MOST_WIDENINGS = 7  # a region that is still open then runs off the axes
_WIDER = 1.5


def contour(
    result: "FitResult", names: tuple[str, str], ax: Axes | None, levels: Iterable[float]
) -> Axes:
    levels = sorted({*np.ravel(np.array(levels))}) or [np.nan]
    for level in levels:
        require_level(level)
    places = _places(result, names)
    # The root of twice the quantile of F(2, dof), or of chi-square if the variance is known.
    dof, tails = result._covariance.dof[0], -2 * np.log1p(-np.array(levels))
    heights = np.sqrt(tails if np.isinf(dof) else dof * np.expm1(tails / dof))
    mesh, rise = _region(result, places, heights[-1])
    parameters = result._plan.parameters
    mesh[..., parameters.is_log[places]] = np.exp(mesh[..., parameters.is_log[places]])

    ax, entries, shown = axes_for(ax), Entries(), (mesh[..., 0], mesh[..., 1], rise)
    colours = [to_rgba("C0", alpha) for alpha in np.linspace(0.5, 0.18, len(levels))]
    ax.contourf(*shown, [-1, *heights], colors=colours)
    ax.contour(*shown, heights, colors="C0", linewidths=1)
    for level, colour in zip(levels, colours, strict=True):
        entries.append((ax.fill([], [], color=colour, linewidth=0)[0], f"{100 * level:g}% region"))
    best = parameters.to_own_units(result._fit.fits.theta)[0, places]
    entries.append((ax.plot(*best, "+", color=INK, markersize=9)[0], "estimate"))
    x_limits, y_limits = _view(mesh, rise <= heights[-1]).T
    ax.set(xlim=x_limits, ylim=y_limits)
    ax.locator_params(nbins=6)
    label(ax, *names)
    legend(ax, entries)
    return ax


def _view(mesh: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The lower and upper limits. Where the mesh cuts the region, it runs off the axes."""
    rim = np.pad(np.zeros(np.subtract(inside.shape, 2), bool), 1, constant_values=True)
    shown = mesh[inside] if inside.sum() > 2 else mesh.reshape(-1, 2)
    ends = np.array([shown.min(0), shown.max(0)])
    is_cut = (mesh[inside & rim] == ends[:, None]).any(1)
    return ends + np.where(is_cut, 0, [[-0.1], [0.1]] * np.ptp(ends, axis=0))


def _places(result: "FitResult", names: tuple[str, str]) -> list[int]:
    """In theta."""
    parameters, errors = result._fit.plan.parameters, result._covariance.stderr[0]
    if result._covariance.kind != "standard" or not result.success:
        raise InputError(
            "plot_contour needs a successful fit of one curve, with no shared parameters and with "
            "its standard errors."
        )
    for name in names:
        if name not in parameters.labels:
            raise unknown("parameter", name, parameters.labels)
        if name not in parameters.free_labels:
            raise InputError(f"{name} is tied. Choose among the parameters that it follows.")
        if not 0 < errors[parameters.free_labels.index(name)] < np.inf:
            raise InputError(f"{name} is fixed, exact or undetermined, so it has no region.")
    if names[0] == names[1]:
        raise InputError("plot_contour needs two different parameters.")
    return [parameters.free_labels.index(name) for name in names]


def _region(result: "FitResult", places: list[int], height: float) -> tuple[np.ndarray, np.ndarray]:
    """A mesh that covers the region below this height, and the root of the cost's rise on it."""
    fit, covariance = result._fit, result._covariance
    lower, upper = fit.problem.lower[0, places], fit.problem.upper[0, places]
    # The mesh is sheared along Wald's ellipse, so that it resolves a narrow ridge.
    axes = np.linalg.qr(covariance.root[0, places].T, "r")

    def measured(sides: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.arcsinh(sides / height)
        lines = height * np.sinh(np.linspace(low, high, size))  # finest inside
        steps = np.stack(np.meshgrid(*lines.T, indexing="ij"), -1)
        mesh = np.clip(fit.fits.theta[0, places] + steps @ axes, lower, upper)
        rise = np.sqrt(profile_surface(fit, covariance, places, mesh))
        return mesh, np.fmin(rise, 10 * height)

    sides = 1.25 * height * np.array([[-1.0, -1], [1, 1]])
    for _ in range(_MOST_WIDENINGS):
        mesh, rise = measured(sides, _COARSE)
        inside = (rise < 1.1 * height) & ((mesh > lower) & (mesh < upper)).all(-1)
        is_open = np.array([[inside[end].any(), inside[:, end].any()] for end in (0, -1)])
        if not is_open.any():
            break
        sides[is_open] *= _WIDER
    return measured(sides, _FINE)
