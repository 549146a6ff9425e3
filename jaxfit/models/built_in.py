"""The built-in models. To add one, add an entry here.

A built-in needs no hand-written guess: the start search reads one from its formula.
"""

from functools import lru_cache

from jaxfit.errors import InputError
from jaxfit.models.definitions import ModelPart, Spline, Written
from jaxfit.models.formula import Formula
from jaxfit.models.model import Model

BUILT_IN: dict[str, Model] = {}
MAX_DEGREE = 60


def _entry(name: str, formula: str, doc: str, **peak: str) -> None:
    """A peak gives formulas for those of its center, height, fwhm and area that have one."""
    BUILT_IN[name] = Model(ModelPart(Written(Formula(formula)), name, doc, peak=peak or None))


_entry("constant", "c", "A level, or the baseline in a sum of models.")
_entry("linear", "a*x + b", "A straight line.")
_entry("quadratic", "a*x**2 + b*x + c", "A parabola.")
_entry("cubic", "a*x**3 + b*x**2 + c*x + d", "A polynomial of degree three.")
_entry("forchheimer", "a*x + b*x**2", "Viscous plus inertial loss in porous flow.")
_entry("logarithmic", "a*log(x) + b", "Equal steps for equal ratios of x.")
_entry("power_law", "a*x**b", "A straight line on log-log axes.")
_entry("power_law_offset", "a*x**b + c", "A power law above a floor.")
_entry(
    "broken_power_law",
    "a*(x/x_break)**where(x < x_break, b1, b2)",
    "Two power laws that meet at (x_break, a).",
)
_entry("exponential", "a*exp(b*x)", "Growth or decay at the rate b.")
_entry("exponential_decay", "a*exp(-k*x) + c", "Decay at the rate k towards c.")
_entry("exponential_growth", "a*exp(k*x) + c", "Growth at the rate k from c.")
_entry(
    "double_exponential", "a1*exp(-k1*x) + a2*exp(-k2*x) + c", "A slow and a fast decay towards c."
)
_entry("stretched_exponential", "a*exp(-(x/tau)**beta)", "Relaxation with a spread of rates.")
_entry("saturating_exponential", "a*(1 - exp(-k*x))", "A first-order rise from zero to a.")
_entry("logistic", "a/(1 + exp(-k*(x - x0)))", "A symmetric S from zero to a.")
_entry("gompertz", "a*exp(-exp(-k*(x - x0)))", "An S that bends early, at x0.")
_entry("hill", "bottom + (top - bottom)/(1 + (ec50/x)**n)", "Dose and response, half way at ec50.")
_entry("michaelis_menten", "vmax*x/(km + x)", "Saturation, half way at km.")
_entry("weibull", "a*(1 - exp(-(x/scale)**shape))", "A cumulative Weibull curve.")
_entry("arrhenius", "a*exp(-ea/(8.314462618*x))", "A rate at x kelvin, with ea in joules per mole.")
_entry(
    "gaussian",
    "a*exp(-(x - mu)**2/(2*sigma**2))",
    "A normal peak of height a.",
    center="mu",
    height="a",
    fwhm="sqrt(8*log(2))*abs(sigma)",
    area="sqrt(2*pi)*a*abs(sigma)",
)
_entry(
    "gaussian_2d",
    "a*exp(-((x1 - mu1)**2 + (x2 - mu2)**2)/(2*sigma**2)) + c",
    "A round spot on a background, with two predictors.",
)
_entry(
    "lorentzian",
    "a/(1 + ((x - mu)/gamma)**2)",
    "A peak of height a and half-width gamma.",
    center="mu",
    height="a",
    fwhm="2*abs(gamma)",
    area="pi*a*abs(gamma)",
)
_entry(
    "voigt",
    "area*voigt(x - mu, sigma, gamma)",
    "A Gaussian blurred by a Lorentzian.",
    center="mu",
    height="area*voigt(0, sigma, gamma)",
    area="area",
)
_entry(
    "pseudo_voigt",
    "a*(eta/(1 + (2*(x - mu)/fwhm)**2) + (1 - eta)*exp(-log(2)*(2*(x - mu)/fwhm)**2))",
    "A peak of height a, of which the share eta is Lorentzian and the rest Gaussian.",
    center="mu",
    height="a",
    fwhm="abs(fwhm)",
    area="a*abs(fwhm)/2*(eta*pi + (1 - eta)*sqrt(pi/log(2)))",
)
_entry(
    "fano",
    "a*(q + (x - mu)/gamma)**2/(1 + ((x - mu)/gamma)**2)",
    "A resonance of half-width gamma and asymmetry q, in a continuum of height a.",
    center="mu + gamma/q",
    height="a*(1 + q**2)",
)
_entry(
    "emg",
    "area*emg(x - mu, sigma, tau)",
    "A Gaussian with an exponential tail, which leads if tau is negative.",
    area="area",
)
_entry("sine", "a*sin(2*pi*f*x + phi) + c", "An oscillation at the frequency f.")
_entry(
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


def spline(knots: object) -> Model:
    """A cubic spline, as for a background. It is linear in `s0`, `s1`, ..., one for each knot."""
    return Model(ModelPart(Spline.through(knots), "spline", "A cubic spline."))
