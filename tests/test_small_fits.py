"""The quick ways that a lone fit takes give what the general ones do."""

import warnings

import numpy as np
import pytest

import jaxfit as jf

X = np.linspace(0.1, 10, 40)
START = [3.0, 0.5, 1.0]


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def curves(count, noise):
    return decay(X, *START) + noise * np.random.default_rng(0).normal(size=(count, len(X)))


@pytest.mark.parametrize("sigma", [None, 0.3, 30.0])
def test_a_lone_fit_has_the_flags_of_its_lane(sigma):
    """With errors that dwarf the curve there is no signal, however small the residuals are."""
    Y = curves(12, np.geomspace(0.01, 3, 12)[:, None])
    given = {} if sigma is None else {"sigma": np.full(len(X), sigma), "absolute_sigma": True}
    with warnings.catch_warnings(action="ignore"):
        batch = jf.fit_batch(decay, X, Y, p0=START, **given)
        alone = [jf.fit(decay, X, y, p0=START, **given) for y in Y]
    assert [fit.flags for fit in alone] == [batch[i].flags for i in range(len(Y))]
    assert ("no_signal" in alone[0].flags) == (sigma == 30)


@pytest.mark.parametrize("last", [0.1, np.inf])
def test_lists_are_read_as_tuples_are(last):
    columns = X, curves(1, 0.1)[0], np.append(np.linspace(0.05, 0.2, len(X) - 1), last)
    quick, general = (
        jf.fit(decay, x, y, sigma=sigma, p0=START)
        for x, y, sigma in (map(list, columns), map(tuple, columns))
    )
    assert (quick.params, quick.stderr) == (general.params, general.stderr)
    assert quick.dof == len(X) - 3 - (last == np.inf)


def test_curve_fit_takes_a_backend():
    popt, _ = jf.curve_fit(lambda x, a, b: a * x + b, X, 2 * X + np.cos(9 * X), backend="jax")
    assert popt == pytest.approx(np.polyfit(X, 2 * X + np.cos(9 * X), 1))
    with pytest.raises(jf.InputError, match="backend"):
        jf.curve_fit(decay, X, decay(X, *START), backend="fortran")


def test_a_kept_plan_follows_each_call():
    level = [0.0]

    def shifted(x, a, k):
        return decay(x, a, k, level[0])

    y = decay(X, *START)
    for _ in range(4):
        jf.fit(shifted, X, y - 1, p0=[2, 1])
    assert jf.fit(shifted, X, y - 1, p0=[2, 1], fixed={"k": 0.4}).params["k"] == 0.4
    with pytest.raises(jf.InputError, match="infinite"):
        jf.fit(shifted, X, y, p0=[2, np.inf])
    level[0] = 1.0
    assert jf.fit(shifted, X, y, p0=[2, 1]).params == pytest.approx({"a": 3, "k": 0.5})


def test_a_lone_line_has_the_doubts_of_its_lane():
    noise = np.random.default_rng(1).normal(size=(3, len(X)))
    Y = 9 * X + np.array([noise[0], noise[1].cumsum(), noise[2] * X**2 / 20])
    batch = jf.fit_batch("a*x + b", X, Y)
    alone = [jf.fit("a*x + b", X, y).flags for y in Y]
    assert alone == [batch[i].flags for i in range(len(Y))]
    assert "correlated_residuals" in alone[1]
    assert "uneven_noise" in alone[2]
