"""A model as a curve in theta, with the user's function to check it against."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxfit.models.definitions import Combination, Term
from jaxfit.models.formula import Formula
from jaxfit.models.parameters import ParameterMap
from jaxfit.tracing.checked import Checked, Trace, find_curve, rows_are_independent
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import Form, Outputs, Region

if TYPE_CHECKING:
    from jaxfit.models.model import Model

# For a model that follows a live function: its frozen copy, as of each trace.
_AS_TRACED: "weakref.WeakKeyDictionary[Trace, Model]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Component:
    """One part of a sum, as a curve in the whole model's theta."""

    curve: Curve
    names: tuple[str, ...]  # its parameters, as the whole model calls them
    # If it is a known peak: formulas for those of center, height, fwhm and area that have one.
    peak: Mapping[str, str] | None


class TracedModel:
    """`model` is frozen. The checks call `source`, which may follow the user's live function."""

    def __init__(self, source: "Model", parameters: ParameterMap, found: Checked) -> None:
        self._source, self._checked = source, found
        self.parameters = parameters
        self.curve: Curve = found.curve
        self.form: Form = source._form
        self.outputs: Outputs = found.subject.outputs
        self.obstacle: str = found.obstacle  # what stopped the trace, if anything did
        self.slack: float = found.trace.slack  # of its range: how far the function may be from it
        self.model = source
        if source.is_live:
            if found.curve.numerical or found.trace not in _AS_TRACED:
                _AS_TRACED[found.trace] = source.frozen()
            self.model = _AS_TRACED[found.trace]

    def matches(self, x: np.ndarray, theta: np.ndarray, live: np.ndarray | None = None) -> bool:
        """Whether the curve is the user's function, at a sample of these lanes and rows.

        x is (lanes or 1, predictors, rows), theta is (lanes, p), and `live` marks the rows that
        count. Derivatives are checked too, until they have once been confirmed.
        """
        return self._checked.matches(x, theta, live)

    def fallback(self, x: np.ndarray) -> "TracedModel":
        """After a mismatch: a new trace, and then the host. After that it raises a ModelError."""
        return TracedModel(self._source, self.parameters, self._checked.fallback(x))

    def on(self, x: np.ndarray) -> "TracedModel":
        """For another lane's x, which may have another number of rows."""
        found = self._checked.on(x)
        return self if found is self._checked else TracedModel(self._source, self.parameters, found)

    @property
    def covariate_rows(self) -> slice:
        """Their places in x, among the predictors."""
        return slice(len(self.form.names), len(self.form.names) + self.parameters.n_covariates)

    def untransform(self) -> "TracedModel":
        """With no log scales or covariates."""
        parameters, x = self.parameters, np.delete(self._checked.x, self.covariate_rows, 0)
        *sides, backend = vars(self._checked.region).values()
        start, lower, upper = (parameters.to_own_units(s)[: parameters.plain.size] for s in sides)
        region = Region(start, lower, upper, backend)
        return self._source.trace(self.form, parameters.plain, x, region, self.outputs)

    def frozen(self) -> "TracedModel":
        """With a copy of the function as it is now, for checks and fallbacks that come later."""
        model = self._source.frozen()
        subject = model.subject(self.parameters, self.outputs)
        return TracedModel(model, self.parameters, self._checked.but(subject=subject))

    @property
    def token(self) -> str:
        """Text that differs when the frozen function's state, the ties or the arrangement do."""
        return f"{self.model.token}-{self.parameters.token}-{self.form}-{self.outputs}"

    def __reduce__(self) -> tuple:
        where = self._checked.x, self._checked.region
        return self.model.trace, (self.form, self.parameters, *where, self.outputs)

    def rows_are_independent(self, x: np.ndarray, theta: np.ndarray) -> bool:
        """Whether each value depends on its own row of x alone. They are one lane's."""
        if self.curve.pointwise:
            return True
        subject = self.model.subject(self.parameters, self.outputs)
        return rows_are_independent(subject, x, theta)

    def components(self, x: np.ndarray, theta: np.ndarray) -> dict[str, Component]:
        """Each part of a sum by name, checked at one lane's x and theta. Any other model is one."""
        part = self.model.part
        if isinstance(part.definition, Combination) and part.definition.sign == "+":
            terms = part.definition.terms(self.form)
            return {term.title: self._component(term, x, theta) for term in terms}
        return {part.label or part.name: Component(self.curve, self.parameters.names, part.peak)}

    def _component(self, term: Term, x: np.ndarray, theta: np.ndarray) -> Component:
        definition, names = term.part.definition, tuple(term.names.values())
        subject = self._checked.subject.but(
            function=self.parameters.bind(definition.function(self.form), names, self.form)[0],
            plain=definition.is_plain and self.parameters.is_plain,
        )
        found = find_curve(subject, (self._checked.key, term.title), x, self._checked.region)
        peak = term.part.peak
        if peak is not None:
            peak = {
                measure: Formula(text).substituted(term.names) for measure, text in peak.items()
            }
        return Component(found.verify(x, theta[None]).curve, names, peak)
