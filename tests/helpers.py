import warnings

import numpy as np
from scipy.optimize import curve_fit

import jaxfit as jf

DECAY = "a*exp(-k*x) + c"


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def peak(x, a, mu, s, c):
    return a * np.exp(-((x - mu) ** 2) / (2 * s**2)) + c


def noisy(function, truth, n=40, noise=0.05, seed=0, curves=()):
    x = np.linspace(0, 10, n)
    return x, function(x, *truth) + noise * np.random.default_rng(seed).normal(size=(*curves, n))


def values(named):
    return np.array(list(named.values()))


def scipy_fit(function, x, y, p0, **options):
    """Tightly converged estimates and errors."""
    popt, pcov = curve_fit(function, x, y, p0, xtol=1e-14, ftol=1e-14, gtol=1e-14, **options)
    return popt, np.sqrt(np.diag(pcov))


def assert_matches(result, expected, rtol=1e-5):
    np.testing.assert_allclose(values(result.params), expected[0], rtol)
    np.testing.assert_allclose(values(result.stderr), expected[1], 20 * rtol)


def quietly():
    return warnings.catch_warnings(action="ignore", category=jf.FitWarning)


def problem_of(model, x, y, **data):
    """What the backends solve, with no bounds. x and y are for one curve, or for each."""
    from jaxfit.models import as_model
    from jaxfit.problem.data import Data
    from jaxfit.problem.problem import Block, Independent
    from jaxfit.tracing.forms import SINGLE, Region

    x, y, model = np.atleast_2d(x)[:, None] * 1.0, np.atleast_2d(y), as_model(model)
    parameters = model.parameters(SINGLE, None)
    far = np.full((1, parameters.size), np.inf)
    curve = model.trace(SINGLE, parameters, x[0], Region(np.ones(far.size), -far[0], far[0])).curve
    return Independent(
        Block(curve, Data(x, y, **{"count": np.array([y.shape[1]])} | data)), -far, far
    )
