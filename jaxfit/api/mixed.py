"""`fit_mixed`."""

import warnings
from collections.abc import Sequence
from typing import TypeAlias, Unpack

from jaxfit.api.arguments import Columns, FitArguments, ModelLike, spell_out
from jaxfit.errors import FitWarning
from jaxfit.pipeline.fits import WARNED
from jaxfit.pipeline.mixed.fit import fit_population
from jaxfit.pipeline.plan import Request
from jaxfit.results.mixed import MixedResult

Random: TypeAlias = str | Sequence[str | Sequence[str]]


@spell_out("x_sigma", "f_scale")
def fit_mixed(
    model: ModelLike,
    x: Columns,
    y: Columns,
    *,
    by: Columns,
    random: Random | None = None,
    **arguments: Unpack[FitArguments],
) -> MixedResult:
    """Fit a population of curves by its marginal likelihood.

    The other arguments are those of `fit`. `p0`, `bounds` and `priors` are on the population's
    values.

    Args:
        by: The groups, as in `fit_groups`.
        random: The parameters that vary normally between the groups. Those in one tuple are
            correlated, as in `["ka", ("cl", "v")]`. The default is all of them, uncorrelated.

    Example:
        >>> y = [1.1, 1.9, 3.0, 2.1, 3.9, 6.1, 2.9, 6.1, 9.0]
        >>> runs = fit_mixed("a*x", [1, 2, 3] * 3, y, by=list("pppqqqrrr"))
        >>> round(runs.params["a"], 1), round(runs.random_sd["a"], 1)
        (2.0, 0.8)
    """
    fit = fit_population(Request.of(model, x, y, arguments), by, random)
    if fit.flags & WARNED:
        warnings.warn(fit.message, FitWarning, stacklevel=2)
    return MixedResult(fit)
