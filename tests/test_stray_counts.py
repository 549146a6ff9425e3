"""One count far out in a tail, against likelihoods that are written in logarithms."""

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, special, stats

import jaxfit as jf

LOGIT = (special.log_expit, lambda z: special.log_expit(-z))
PROBIT = (special.log_ndtr, lambda z: special.log_ndtr(-z))


def minimise(cost, start):
    return optimize.minimize(cost, start, method="Nelder-Mead", tol=1e-9)


@pytest.mark.parametrize(
    ("form", "logs", "far"),
    [
        ("expit(a + b*x)", LOGIT, 60),
        ("exp(a + b*x)/(1 + exp(a + b*x))", LOGIT, 60),
        ("(1 + erf((a + b*x)/sqrt(2)))/2", PROBIT, 15),
        (
            "1 - exp(-exp(a + b*x))",
            (lambda z: np.log(-np.expm1(-np.exp(z))), lambda z: -np.exp(z)),
            9,
        ),
    ],
)
def test_one_wrong_label_far_out(form, logs, far):
    x = np.append(np.linspace(-3, 3, 3000), far)
    y = np.random.default_rng(0).random(len(x)) < np.exp(logs[0](2 * x))
    y[-1] = False

    def cost(p):
        return -(logs[0](p[0] + p[1] * x[y]).sum() + logs[1](p[0] + p[1] * x[~y]).sum())

    best, result = minimise(cost, [0.1, 0.5]), jf.fit(form, x, y * 1, loss="binomial", trials=1)
    assert result.fitted[-1] > 1 - 1e-9
    assert result.success and list(result.params.values()) == approx(best.x, rel=1e-4, abs=1e-5)
    assert result.aic == approx(2 * best.fun + 4)


@pytest.mark.parametrize("far", [9, 60])
def test_one_stray_count_beside_a_peak(far):
    x, form = np.append(np.linspace(-6, 6, 120), far), "a*exp(-(x - m)**2/(2*s**2))"
    y = np.random.default_rng(0).poisson(2000 * np.exp(-(x**2) / 2))
    y[-1] = 1

    def cost(p):
        logarithm = np.log(p[0]) - (x - p[1]) ** 2 / (2 * p[2] ** 2)
        return -(y * logarithm - np.exp(logarithm) - special.gammaln(y + 1)).sum()

    best, result = minimise(cost, [2000, 0.01, 1]), jf.fit(form, x, y, loss="poisson")
    batch = jf.fit_batch(form, x, [y, y], loss="poisson", p0=[1800, 0.1, 0.9])
    assert result.success and list(result.params.values()) == approx(best.x, rel=1e-5, abs=1e-6)
    assert result.aic == approx(2 * best.fun + 6) and batch[0].flags == result.flags
    assert batch[0].params == approx(result.params, rel=1e-4, abs=1e-4)
    limit = result.confint(method="profile").loc["s", "upper"]
    rise = minimise(lambda p: cost([*p, limit]), best.x[:2]).fun - best.fun
    assert 2 * rise == approx(stats.chi2.ppf(0.95, 1), rel=0.01)
    assert np.isfinite(result.confint()[["lower", "upper"]].to_numpy()).all()
