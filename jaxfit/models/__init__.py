"""The built-in models. To add one, add an entry here.

A built-in needs no hand-written guess: the start search reads one from its formula.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from jaxfit.errors import InputError, ModelError, unknown
from jaxfit.models.model import Model
from jaxfit.tracing.fingerprint import fingerprint
from jaxfit.tracing.forms import SINGLE

BUILT_IN: dict[str, Model] = {}
MAX_DEGREE = 60


def _entry(name: str, formula: str, doc: str) -> Model:
    return BUILT_IN.setdefault(name, Model(formula, name=name, doc=doc))


constant = _entry("constant", "c", "A level, or the baseline in a sum of models.")
linear = _entry("linear", "a*x + b", "A straight line.")
quadratic = _entry("quadratic", "a*x**2 + b*x + c", "A parabola.")
cubic = _entry("cubic", "a*x**3 + b*x**2 + c*x + d", "A polynomial of degree three.")
forchheimer = _entry("forchheimer", "a*x + b*x**2", "Viscous plus inertial loss in porous flow.")
logarithmic = _entry("logarithmic", "a*log(x) + b", "Equal steps for equal ratios of x.")
power_law = _entry("power_law", "a*x**b", "A straight line on log-log axes.")
power_law_offset = _entry("power_law_offset", "a*x**b + c", "A power law above a floor.")
broken_power_law = _entry(
    "broken_power_law",
    "a*(x/x_break)**where(x < x_break, b1, b2)",
    "Two power laws that meet at (x_break, a).",
)
exponential = _entry("exponential", "a*exp(b*x)", "Growth or decay at the rate b.")
exponential_decay = _entry("exponential_decay", "a*exp(-k*x) + c", "Decay at the rate k towards c.")
exponential_growth = _entry("exponential_growth", "a*exp(k*x) + c", "Growth at the rate k from c.")
double_exponential = _entry(
    "double_exponential", "a1*exp(-k1*x) + a2*exp(-k2*x) + c", "A slow and a fast decay towards c."
)
stretched_exponential = _entry(
    "stretched_exponential", "a*exp(-(x/tau)**beta)", "Relaxation with a spread of rates."
)
saturating_exponential = _entry(
    "saturating_exponential", "a*(1 - exp(-k*x))", "A first-order rise from zero to a."
)
logistic = _entry("logistic", "a/(1 + exp(-k*(x - x0)))", "A symmetric S from zero to a.")
gompertz = _entry("gompertz", "a*exp(-exp(-k*(x - x0)))", "An S that bends early, at x0.")
hill = _entry(
    "hill", "bottom + (top - bottom)/(1 + (ec50/x)**n)", "Dose and response, half way at ec50."
)
michaelis_menten = _entry("michaelis_menten", "vmax*x/(km + x)", "Saturation, half way at km.")
weibull = _entry("weibull", "a*(1 - exp(-(x/scale)**shape))", "A cumulative Weibull curve.")
arrhenius = _entry(
    "arrhenius", "a*exp(-ea/(8.314462618*x))", "A rate at x kelvin, with ea in joules per mole."
)
gaussian = _entry("gaussian", "a*exp(-(x - mu)**2/(2*sigma**2))", "A normal peak of height a.")
gaussian_2d = _entry(
    "gaussian_2d",
    "a*exp(-((x1 - mu1)**2 + (x2 - mu2)**2)/(2*sigma**2)) + c",
    "A round spot on a background, with two predictors.",
)
lorentzian = _entry(
    "lorentzian", "a/(1 + ((x - mu)/gamma)**2)", "A peak of height a and half-width gamma."
)
voigt = _entry("voigt", "area*voigt(x - mu, sigma, gamma)", "A Gaussian blurred by a Lorentzian.")
sine = _entry("sine", "a*sin(2*pi*f*x + phi) + c", "An oscillation at the frequency f.")
damped_sine = _entry(
    "damped_sine", "a*exp(-k*x)*sin(2*pi*f*x + phi) + c", "An oscillation that dies at the rate k."
)


# What the data must be like for `compare_models` to try a model unasked.
SUITS = {
    **dict.fromkeys(("linear", "quadratic", "cubic"), "any"),
    **dict.fromkeys(("exponential", "exponential_decay", "logistic", "gompertz"), "trend"),
    **dict.fromkeys(("power_law", "power_law_offset", "forchheimer", "hill"), "from zero"),
    **dict.fromkeys(
        ("michaelis_menten", "saturating_exponential", "double_exponential"), "from zero"
    ),
    **dict.fromkeys(("logarithmic", "arrhenius"), "positive"),
    **dict.fromkeys(("gaussian", "lorentzian"), "peak"),
    **dict.fromkeys(("sine", "damped_sine"), "wave"),
}


@lru_cache
def polynomial(degree: int) -> Model:
    """`c0 + c1*x + c2*x**2 + ...`"""
    if degree not in range(MAX_DEGREE + 1):
        raise InputError(
            f"A polynomial's degree is a whole number up to {MAX_DEGREE}, not {degree!r}."
        )
    terms = ["c0", "c1*x", *(f"c{i}*x**{i}" for i in range(2, int(degree) + 1))][: int(degree) + 1]
    return Model(" + ".join(terms), name=f"polynomial({degree})", doc="A polynomial.")


def as_model(model: Any) -> Model:
    """Any `model` argument as a Model. One that has been seen before keeps its traces."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str):
        return _from_text(model.strip())
    held = [] if (key := fingerprint(model)) is None else _holder(key)
    if not held:
        held.append(Model(model))
    return held[0]


def shared_copy(model: Model) -> Model:
    """For a Model that has just been unpickled, an earlier copy, which has its traces."""
    key = (
        model.formula.text
        if model.formula
        else fingerprint((model.function_of(SINGLE), model.param_names))
    )
    held = [] if key is None else _holder(key)
    if not held:
        held.append(model)
    return held[0]


@lru_cache(maxsize=128)
def _holder(key: Hashable) -> list[Model]:
    return []


@lru_cache(maxsize=128)
def _from_text(text: str) -> Model:
    terms = [term.strip() for term in text.split("+", 20)]
    named = [model for term in terms if (model := _by_name(term))]
    if len(named) == len(terms):
        return sum(named[1:], named[0])
    if text.isidentifier() and len(text) > 3:
        raise ModelError(str(unknown("model", text, BUILT_IN)))
    return Model(text)


def _by_name(text: str) -> Model | None:
    degree = text.removeprefix("polynomial(").removesuffix(")")
    if degree.isdecimal() and len(degree) < 9 and text == f"polynomial({degree})":
        return polynomial(int(degree))
    return BUILT_IN.get(text)
