"""`MixedResult`."""

import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.errors import InputError, printable, unknown
from jaxfit.inference import population
from jaxfit.inference.curves import Placement
from jaxfit.inference.intervals import Delta
from jaxfit.inference.population import Widened
from jaxfit.inference.prediction import Band, Estimate
from jaxfit.inference.wording import align_rows
from jaxfit.models.model import Model
from jaxfit.pipeline.censored import count_censored
from jaxfit.pipeline.covariance import Covariance
from jaxfit.pipeline.fits import FAILURES, flag_names, status_of
from jaxfit.pipeline.groups import Groups, find_group
from jaxfit.pipeline.mixed.fit import MixedFit
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.single import RowSelection
from jaxfit.results import summary
from jaxfit.results.core import Immutable, as_html
from jaxfit.results.fit import FitResult

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from jaxfit.plots.many import Where

_ALL = object()  # for group=, as None may be a key


class _Typical(FitResult):
    """The curve of a group with no random effects, with the population's intervals."""

    _whole: MixedFit

    def __init__(self, whole: MixedFit) -> None:
        super().__init__(whole.typical, RowSelection())
        vars(self).update(_whole=whole)

    def _choose_covariance(self, method: Delta, level: float, unbound: bool = True) -> Covariance:
        if method not in ("auto", "wald"):
            raise unknown("method for a population", method, ("auto", "wald"))
        return Widened.of(self._whole, level, method == "auto")

    def _band(self, at: Placement, wanted: Band, method: Delta = "auto") -> Estimate:
        found = super()._band(at, replace(wanted, kind="confidence"), method)
        if wanted.kind == "confidence":
            return found
        lower, upper = population.predict_new_group(self._whole, at, wanted)[:, None]
        return found._replace(lower=lower, upper=upper)


class MixedResult(Immutable):
    """A population's values and spreads, and its groups' own. Print it for a summary.

    `result[key]` is one group's `FitResult`, at its conditional modes.
    """

    _fit: MixedFit
    _plan: Plan
    _source: Groups
    _typical: _Typical

    def __init__(self, fit: MixedFit) -> None:
        vars(self).update(
            _fit=fit, _plan=fit.typical.plan, _source=fit.groups, _typical=_Typical(fit)
        )

    @property
    def model(self) -> Model:
        """The model, frozen as it was when it was fitted."""
        return self._typical.model

    @property
    def params(self) -> dict[str, Any]:
        """The population's values. On a log scale, that is the median of the groups'."""
        return self._typical.params

    @property
    def stderr(self) -> dict[str, Any]:
        """From the curvature of the marginal likelihood."""
        return self._typical.stderr

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the population's values, in the order of `table()`."""
        return self._typical.cov

    @property
    def corr(self) -> np.ndarray:
        """Their correlations."""
        return self._typical.corr

    @property
    def equation(self) -> str:
        """The model with the population's values."""
        return self._typical.equation

    @cached_property
    def _random(self) -> list[str]:
        return [self._plan.parameters.free_labels[j] for j in self._fit.effects.random]

    @property
    def random_sd(self) -> dict[str, float]:
        """The spread of each random parameter between the groups, or that of its logarithm."""
        spreads = population.correlate_effects(self._fit, self._fit.theta)[0]
        return dict(zip(self._random, spreads.tolist(), strict=True))

    @property
    def random_corr(self) -> "pd.DataFrame":
        """The correlations of the random effects."""
        import pandas as pd

        correlations = population.correlate_effects(self._fit, self._fit.theta)[1]
        return pd.DataFrame(correlations, pd.Index(self._random), pd.Index(self._random))

    @property
    def shrinkage(self) -> dict[str, float]:
        """1 - the spread of the groups' modes / `random_sd`. Near 1, a group's rows tell little."""
        return dict(zip(self._random, self._fit.shrinkage.tolist(), strict=True))

    @property
    def noise_params(self) -> dict[str, float]:
        """What was estimated of the noise within the groups, by maximum likelihood."""
        return population.report_noise(self._fit, self._fit.theta)

    @property
    def log_marginal(self) -> float:
        """The log-likelihood of y, with the random effects integrated out. It has no priors."""
        return self._fit.log_marginal

    @property
    def aic(self) -> float:
        """Akaike's criterion. The spreads, correlations and noise count as parameters."""
        return 2 * (self._fit.n_parameters - self.log_marginal)

    @property
    def aicc(self) -> float:
        """Akaike's criterion, corrected for a small number of rows."""
        k, spare = self._fit.n_parameters, self.n_points - self._fit.n_parameters - 1
        return self.aic + 2 * k * (k + 1) / spare if spare > 0 else np.inf

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, for the number of rows."""
        return float(self._fit.n_parameters * np.log(self.n_points) - 2 * self.log_marginal)

    @property
    def success(self) -> bool:
        """True only at a verified stationary point."""
        return not self._fit.flags & FAILURES

    @property
    def status(self) -> str:
        """Either "converged" or the name of the first failure."""
        return status_of(self._fit.flags)

    @property
    def flags(self) -> frozenset[str]:
        """All that the verdict found. A spread of zero, or a correlation of 1, is "at_bound"."""
        return frozenset(flag_names(self._fit.flags))

    @property
    def message(self) -> str:
        """The verdict in words, with what to do about it."""
        return self._fit.message

    @property
    def keys(self) -> "pd.Index":
        """The groups, in order."""
        return self._source.keys

    @cached_property
    def n_points(self) -> int:
        """The number of residuals in all the groups."""
        return int(self._source.used().sum())

    @property
    def n_censored(self) -> int:
        """How many of the values were at or past a limit."""
        table = self._source.table
        return int(count_censored(self._fit.typical.task.problem.with_data(**vars(table)))[0])

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.keys)

    def __getitem__(self, key: Hashable) -> FitResult:
        number = find_group(key, self.keys)
        if not self._source.used()[number]:
            raise InputError(f"The group {key!r} has no rows. Its values are the population's.")
        return self._one(number)

    def _one(self, number: int, is_typical: bool = False) -> FitResult:
        return FitResult(self._fit.take_group(number, is_typical), RowSelection())

    def to_frame(self) -> "pd.DataFrame":
        """A row for each group: its keys, and its conditional modes with their errors."""
        fit, parameters, frame = self._fit, self._plan.parameters, self.keys.to_frame(index=False)
        entries, jacobian = parameters.expand(fit.own), parameters.jacobian(fit.own)
        lost = np.isinf(self._typical._errors)
        errors = np.where(lost, np.inf, np.linalg.norm(jacobian @ fit.own_root, axis=-1))
        values, errors = parameters.report(entries).T, parameters.report_errors(errors, entries).T
        pairs = []
        for label, value, error in zip(parameters.labels, values, errors, strict=True):
            pairs += [(label, value), (f"{label}_stderr", error)]
        for name, column in (*pairs, ("n_points", self._source.used())):
            frame = frame.assign(**{f"fit_{name}" if name in frame else name: column})
        return frame

    def confint(self, level: float = 0.95, method: Delta = "auto") -> "pd.DataFrame":
        """Intervals for the population's values, which allow for few groups.

        "auto" is "wald", widened if the fit's flags doubt its noise.
        """
        self._typical._choose_covariance(method, level)
        return self._typical.confint(level, method)

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Each of the population's values, with its standard error and interval."""
        return self._typical.table(level)

    def spreads(self, level: float = 0.95) -> "pd.DataFrame":
        """Each spread, correlation and property of the noise, with its interval."""
        import pandas as pd

        pairs = (
            (self._random[b], self._random[a])
            for a, b in zip(*self._fit.effects.pairs, strict=True)
        )
        names = [f"sd({a})" if a == b else f"corr({a}, {b})" for a, b in pairs]
        index = pd.Index([*names, *self.noise_params], name="spread")
        cells = population.limit_spreads(self._fit, level)
        return pd.DataFrame(cells, index, pd.Index(["value", "lower", "upper"]))

    def derive(
        self, quantity: str | Callable[..., object], level: float = 0.95, *, method: Delta = "auto"
    ) -> Estimate:
        """A formula or function of the population's values, as in `FitResult.derive`."""
        plain = FitResult(self._fit.typical, RowSelection()).derive(quantity, level)
        return self._typical.derive(quantity, level, method=method)._replace(stderr=plain.stderr)

    def predict(self, x: object, group: Hashable = _ALL) -> np.ndarray:
        """The typical curve, which has no random effects, or else one group's own."""
        return self._choose_curve(group).predict(x)

    def band(
        self,
        x: object,
        kind: str = "confidence",
        level: float = 0.95,
        sigma: ArrayLike | None = None,
        *,
        trials: ArrayLike | None = None,
        group: Hashable = _ALL,
        method: Delta = "auto",
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `FitResult.band`. With no group, a "prediction" band is for the y of a new group."""
        return self._choose_curve(group).band(x, kind, level, sigma, trials=trials, method=method)

    def _choose_curve(self, group: Hashable) -> FitResult:
        is_typical = group is _ALL or (
            group is None and not self.keys.to_frame().isna().any(axis=None)
        )
        return self._typical if is_typical else self[group]

    def plot(
        self,
        ax: "Where" = None,
        *,
        most: int = 16,
        logx: bool = False,
        logy: bool = False,
        **options: Any,
    ) -> "Figure":
        """The first `most` groups' data, each with its own curve and the population's.

        Each has a panel or, given one `ax`, they share it. The options are `FitResult.plot`'s.
        """
        from jaxfit.plots.fit import look_of
        from jaxfit.plots.mixed import draw_population

        return draw_population(self, ax, most, (logx, logy), look_of(**options))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit and its data as JSON, for `jaxfit.load`."""
        from jaxfit.files.mixed import encode_population
        from jaxfit.files.saved import write

        write(encode_population(self._fit), path)

    def _notes(self) -> list[str]:
        fit, (fewest, most) = self._fit, self._fit.nodes
        counts = {"censored": self.n_censored, "omitted": self._source.n_omitted}
        rows = "".join(f" ({count} {kind})" for kind, count in counts.items() if count)
        course = [f"{len(self)} groups", f"{self.n_points} points{rows}"]
        course += filter(None, [self._plan.options.likelihood.description])
        nodes = f"{fewest} to {most}" if fewest < most else most
        rule = f"adaptive Gauss-Hermite quadrature with {nodes} nodes for each effect"
        rule = rule if most > 1 else "Laplace's approximation"
        lines = [", ".join(course), f"Log-likelihood {self.log_marginal:.7g}, by {rule}"]
        lines.append(f"AIC {self.aic:.6g}, BIC {self.bic:.6g}")
        if logged := [name for name in self._plan.parameters.log if name in self._random]:
            lines.append(f"On a log scale, with their spreads: {', '.join(logged)}.")
        if fit.sandwich is not None:
            lines.append("The intervals are widened for the doubts about the noise.")
        return [*lines, self.message]

    def _list_spreads(self) -> list[str]:
        shrinkage = {f"sd({name})": f"{share:.0%}" for name, share in self.shrinkage.items()}
        rows = [["", "value", "95% lower", "95% upper", "shrinkage"]]
        for name, *numbers in self.spreads().itertuples():
            rows.append([name, *(f"{number:.4g}" for number in numbers), shrinkage.get(name, "")])
        return align_rows(rows)

    def __repr__(self) -> str:
        spreads = list(map(printable, self._list_spreads()))
        return summary.text(self._typical, [*spreads, "", *self._notes()])

    def _repr_html_(self) -> str:
        values = as_html(summary.heading(self._typical), self.table(), [])
        return values + as_html("Spreads", self.spreads(), self._notes())

    def __reduce__(self) -> tuple:
        from jaxfit.files.mixed import encode_population

        plan = self._plan.but(traced=self._plan.traced.frozen())
        return _unpickle, (encode_population(self._fit), plan, self.keys)


def _unpickle(document: dict[str, Any], plan: Plan, keys: "pd.Index") -> MixedResult:
    from jaxfit.files.mixed import restore_population
    from jaxfit.files.saved import restore

    fit = restore_population(document, restore(document, plan)[0])
    return MixedResult(fit.but(groups=fit.groups.but(keys=keys)))
