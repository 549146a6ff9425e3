"""Every expected value for the head-loss data."""

import numpy as np
import optax
import pytest
from helpers import values
from pytest import approx

import jaxfit as jf

# params, errors, RSS, AICc, y(50) with its two half-widths, x(0.5) with its interval
EXPECTED = {
    "quadratic": (
        [1.027399071359817e-4, 3.482459515141031e-3, -1.677868378939088e-2],
        [7.947396810618e-6, 6.029984032284e-4, 9.484892015025e-3],
        *(3.569027196535252e-3, -98.2413, (0.414194060, 0.009982975, 0.033198042)),
        (55.97121399, 55.3145, 56.6290),
    ),
    "power_law": (
        [6.403355673978092e-4, 1.656130753085222],
        [8.682307718699e-5, 3.313874739375e-2],
        *(2.821852345332809e-3, -105.9615, (0.416988519, 0.008378070, 0.028444205)),
        (55.79284499, 55.2330, 56.3550),
    ),
    "a*x + b*x**2": (
        [2.581177895212219e-3, 1.127984235259294e-4],
        [3.421370242234e-4, 5.889984660454e-6],
        *(4.267068099893705e-3, -98.1044, (0.411054954, 0.009762437, 0.034822475)),
        (56.11283539, 55.4572, 56.7769),
    ),
}


@pytest.mark.parametrize("solver", ["auto", "lm", "sgd", "adam", "lbfgs"])
@pytest.mark.parametrize("model", ["quadratic", "power_law"])
def test_every_solver_reaches_the_optimum(run1, model, solver):
    params, errors, rss, *_ = EXPECTED[model]
    result = jf.fit(model, *run1, solver=solver)
    assert result.success and not result.flags and result.check().agrees
    assert result.rss == approx(rss, rel=1e-9)
    assert values(result.params) == approx(params, rel=1e-5)
    assert values(result.stderr) == approx(errors, rel=1e-5)


@pytest.mark.parametrize("sigma", [None, 0.3])
@pytest.mark.parametrize("model", EXPECTED)
def test_criteria_bands_and_inverse(run1, model, sigma):
    *_, aicc, (centre, confidence, prediction), inverse = EXPECTED[model]
    result = jf.fit(model, *run1, sigma=sigma)
    assert result.aicc == approx(aicc, abs=1e-4)
    assert result.predict(50.0) == approx(centre, abs=1e-9)
    for kind, half in ("confidence", confidence), ("prediction", prediction):
        assert result.band(50.0, kind) == approx((centre - half, centre + half), abs=2e-9)
    root = result.invert(0.5)
    assert (root.value, root.lower, root.upper) == approx(inverse, abs=1e-4)


def test_ranking(run1):
    ranking = jf.compare_models(list(EXPECTED), *run1)
    assert list(ranking.table.index) == ["power_law", "quadratic", "a*x + b*x**2"]
    assert list(ranking.table["delta_aicc"]) == approx([0, 7.7202, 7.8571], abs=1e-3)
    assert ranking.best.params["b"] == approx(1.656130753)


def test_profile_intervals(run1):
    limits = jf.fit("power_law", *run1).confint(method="profile").to_numpy()
    assert limits == approx(np.array([[4.8044e-4, 8.4510e-4], [1.58823, 1.72625]]), rel=2e-5)


def test_plain_descent_stops_short(run1):
    x, y = run1
    ranges = np.array([np.ptp(x**2), np.ptp(x), 1])
    with pytest.warns(jf.FitWarning, match="Not converged"):
        result = jf.fit(
            lambda x, a, b, c: a * x**2 / ranges[0] + b * x / ranges[1] + c,
            *run1,
            solver=jf.Optax(optax.sgd(0.01), precondition=False),
            max_steps=2000,
        )
    assert values(result.params) / ranges == approx([7.50051503e-5, 5.02500874e-3, -1.99291575e-2])
    assert not result.success and not result.check().agrees
    assert result.check().rss_ratio == approx(2.4254, abs=1e-4)
    assert len(result.history) == 2001 and result.history[0] == approx(np.mean(y**2) / 2)


def test_exponents_by_run_and_shared(crf):
    options = {"data": crf, "by": ["d", "depth"]}
    apart = jf.fit_groups("power_law", "rate", "loss", **options).to_frame()
    exponents = [1.656131, 1.474936, 1.557985, 1.535780, 1.481054, 1.492762]
    assert list(apart["b"]) == approx([*exponents, 2.059725, 1.761785, 1.698160], abs=1e-6)
    joint = jf.fit_groups("power_law", "rate", "loss", shared=["b"], **options)
    assert list(joint.shared.loc["b"][:2]) == approx([1.5495155, 0.0094326], abs=1e-7)
    assert joint.total_rss == approx(0.02745406410732, rel=1e-10)


def test_ergun_with_clustered_errors(crf):
    formula = "k1*1.004e-6*L*v*(1-p)**2/(9.81*p**3*d**2) + k2*L*v**2*(1-p)/(9.81*p**3*d)"
    result = jf.fit(formula, ["v", "L", "p", "d"], "loss", data=crf)
    assert values(result.params) == approx([325.813453572, 3.442409028])
    assert values(result.stderr) == approx([7.573837606, 0.227899713])
    assert "correlated_residuals" in result.flags
    clustered = result.with_robust_errors(cluster=crf[["d", "depth"]])
    assert values(clustered.stderr) == approx([22.16, 0.746], rel=5e-4)


def test_a_hopeless_start_is_restarted(run1):
    result = jf.fit("a*(exp(b*x) - 1)", *run1, p0=[1, 1])
    assert result.success and values(result.params) == approx([0.207459, 0.021627], abs=1e-6)
