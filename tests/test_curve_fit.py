import numpy as np
import pytest
import scipy.optimize
from helpers import decay, noisy
from pytest import approx

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"p0": [2, 1, 0], "method": "dogbox", "jac": "3-point"},
        {"sigma": 1 + X, "absolute_sigma": True},
        {"sigma": np.eye(len(X)) + 0.5},
        {"sigma": 0.3},
        {"absolute_sigma": True},
        {"bounds": (0.6, 10)},
        {"bounds": scipy.optimize.Bounds([0, 0, 0], [2.5, 9, 9])},
        {"loss": "soft_l1", "method": "trf"},
        {"loss": "huber", "f_scale": 0.05, "method": "trf"},
        {"maxfev": 1000},
    ],
    ids=lambda options: "-".join(options),
)
def test_results_match_scipy(options):
    ours, theirs = (
        jf.curve_fit(decay, X, Y, **options),
        scipy.optimize.curve_fit(decay, X, Y, **options),
    )
    assert ours[0] == approx(theirs[0], rel=1e-4) and ours[1] == approx(theirs[1], rel=2e-3)


def test_any_xdata_and_defaults_beyond_p0():
    def model(setup, a, k, c=1.0):
        return decay(setup["t"], a, k, c)

    expected = scipy.optimize.curve_fit(model, {"t": X}, Y, [1, 1])[0]
    assert jf.curve_fit(model, {"t": X}, Y, [1, 1])[0] == approx(expected, rel=1e-5)


def test_exceptions_and_warnings_are_scipys():
    with pytest.raises(RuntimeError, match="Optimal parameters not found"):
        jf.curve_fit(decay, X, Y, [1, 5, 0], maxfev=3)
    with pytest.raises(TypeError, match="must not exceed"):
        jf.curve_fit(decay, X[:2], Y[:2])
    with pytest.raises(ValueError, match="infs or NaNs"):
        jf.curve_fit(decay, X, Y * np.nan)
    with pytest.warns(scipy.optimize.OptimizeWarning):
        assert np.isinf(jf.curve_fit(lambda x, a, b: a * x, X, Y)[1]).all()
