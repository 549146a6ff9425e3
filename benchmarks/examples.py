"""The examples' jobs, warm, against lmfit or SciPy; and batches with ties, complex y or noise.

python benchmarks/examples.py [--only NAME ...] [--curves N]

The peer always starts within 10% of the truth. jaxfit runs from those starts, and from none.
"""

import argparse
import sys
import warnings
from pathlib import Path

import lmfit
import numpy as np
from common import print_machine, seconds
from scipy.integrate import odeint
from scipy.interpolate import CubicSpline
from scipy.optimize import least_squares

import jaxfit as jf

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
RESAMPLES = 200


def near(**truth):
    return {name: value * (1.1, 0.9)[i % 2] for i, (name, value) in enumerate(truth.items())}


def scaling_law():
    """The fit and its bootstrap."""
    from scaling_law import LAW, runs

    start, columns = near(E=1.69, A=406, a=0.34, B=411, b=0.28), runs.to_numpy().T
    options = {"noise": "lognormal", "loss": "huber", "f_scale": 0.0135}

    def ours(p0):
        result = jf.fit(LAW, ["N", "D"], "Loss", data=runs, p0=p0, **options)
        result.confint(method="bootstrap", n_samples=RESAMPLES)
        return result.params["b"]

    def residuals(p, n, d, loss):
        return np.log((p[0] + p[1] / n ** p[2] + p[3] / d ** p[4]) / loss)

    def solved(p, rows):
        return least_squares(residuals, p, loss="huber", f_scale=0.0135, x_scale="jac", args=rows).x

    def scipy():
        best = solved(list(start.values()), tuple(columns))
        for rows in np.random.default_rng(0).integers(len(runs), size=(RESAMPLES, len(runs))):
            solved(best, tuple(columns[:, rows]))
        return best[4]

    return start, ours, scipy


def xps_doublets():
    """The fit, and the peaks' areas with their errors."""
    from xps_doublets import KNOTS, SPLITTING, STATES, counts, energy, model, tied

    start = near(eta=0.3, **{f"s{i}_background": 1400 for i in range(len(KNOTS))})
    for state, (position, height, width) in STATES.items():
        start |= near(**{f"a_{state}": height, f"fwhm_{state}": width})
        start[f"mu_{state}"] = position + 0.1
    basis = CubicSpline(KNOTS, np.eye(len(KNOTS)))(energy)

    def ours(p0):
        result = jf.fit(model, energy, counts, tied=tied, loss="poisson", p0=p0)
        return result.peaks()["area"].iloc[0]

    def residuals(parameters):
        p = parameters.valuesdict()
        mean = basis @ [p[f"s{i}_background"] for i in range(len(KNOTS))]
        for state in STATES:
            for shift, share in (0, 1), (SPLITTING, 0.5):
                u = (2 * (energy - p[f"mu_{state}"] - shift) / p[f"fwhm_{state}"]) ** 2
                mean += share * p[f"a_{state}"] * (p["eta"] / (1 + u) + (1 - p["eta"]) * 0.5**u)
        deviance = 2 * (mean - counts + counts * np.log(counts / mean))
        return np.sign(mean - counts) * np.sqrt(abs(deviance))

    def with_lmfit():
        shape = "(eta*pi + (1 - eta)*sqrt(pi/log(2)))/2"
        areas = {f"area_{s}": {"expr": f"a_{s}*fwhm_{s}*{shape}"} for s in STATES}
        parameters = lmfit.create_params(**start, **areas)
        return lmfit.minimize(residuals, parameters, scale_covar=False).params["area_sulfide"].value

    return start, ours, with_lmfit


def impedance():
    from impedance import frequency, randles, sigma, z

    start = near(r_solution=20, r_transfer=250, q=2e-5, alpha=0.88, warburg=90)

    def ours(p0):
        return jf.fit(randles, frequency, z, sigma=sigma, p0=p0).params["q"]

    def residuals(p):
        return ((randles(frequency, *p) - z) / sigma).view(float)

    def scipy():
        return least_squares(residuals, list(start.values()), method="lm", x_scale="jac").x[2]

    return start, ours, scipy


def kinetics():
    from kinetics import amounts, change, species, time

    start = near(a0=1, k1=0.35, k2=0.3, k3=0.08)

    def ours(p0):
        return jf.fit(species, time, amounts, p0=p0).params["k3"]

    def residuals(p):
        found = odeint(change, [p[0], 0, 0], time, (p[1:],), tfirst=True, rtol=1e-8, atol=1e-10)
        return (found - amounts).ravel()

    def scipy():
        return least_squares(residuals, list(start.values()), method="lm").x[3]

    return start, ours, scipy


def transient_spectra():
    """SciPy gets the amplitudes in closed form, as a specialist would write it, and no errors."""
    from transient_spectra import DECAYS, delay, spectra

    start = near(tau1=2.5, tau2=40)

    def ours(p0):
        result = jf.fit_batch(DECAYS, {"t": delay}, spectra, shared=list(start), p0=p0)
        return result.params["tau1"][0]

    def residuals(lifetimes):
        basis = np.exp(-delay[:, None] / lifetimes)
        return (basis @ np.linalg.lstsq(basis, spectra.T)[0] - spectra.T).ravel()

    def scipy():
        return least_squares(residuals, list(start.values()), method="lm").x[0]

    return start, ours, scipy


def plate():
    """The fits and the EC50s' profile intervals. lmfit is spared the inactive compounds."""
    from plate import dose, ec50, plate, response, slope, top

    start = near(bottom=1 + 0 * top[:, 0], top=top[:, 0] + 1, ec50=ec50[:, 0], n=slope[:, 0])

    def ours(p0):
        fits = jf.fit_groups("hill", "Dose (µM)", "Response (%)", data=plate, by="Compound", p0=p0)
        return fits.confint(method="profile").query("parameter == 'ec50'")["upper"].iloc[0]

    def residuals(parameters, y):
        bottom, top, ec50, n = parameters.valuesdict().values()
        return bottom + (top - bottom) * dose**n / (ec50**n + dose**n) - y

    def upper_limit(i):
        parameters = lmfit.create_params(**{name: values[i] for name, values in start.items()})
        minimizer = lmfit.Minimizer(residuals, parameters, fcn_args=(response[i],))
        return lmfit.conf_interval(minimizer, minimizer.leastsq(), ["ec50"], [0.95])["ec50"][-1][1]

    def with_lmfit():
        limits = [upper_limit(i) for i in np.flatnonzero(top)]
        return limits[0]

    return start, ours, with_lmfit


JOBS = [scaling_law, xps_doublets, impedance, kinetics, transient_spectra, plate]


def time_job(job):
    start, ours, peer = job()
    times = [seconds(work, 3) for work in (peer, lambda: ours(start), lambda: ours(None))]
    gap = max(abs(ours(p0) / peer() - 1) for p0 in (start, None))
    cells = [f"{1e3 * t:.1f} ms ({times[0] / t:.2f}x)" for t in times[1:]]
    name = "SciPy" if peer.__name__ == "scipy" else "lmfit"
    print(f"| {job.__name__} | {name} {1e3 * times[0]:.1f} ms | {' | '.join(cells)} | {gap:.0e} |")


def time_batches(curves):
    """Each has 128 residuals a curve and three free parameters, and is given no start."""
    random, x = np.random.default_rng(0), np.linspace(0, 10, 128)
    a, k, c = random.uniform([[2], [0.3], [0.5]], [[4], [0.8], [1]], (3, curves))[..., None]
    noise = 0.02 * random.normal(size=(curves, x.size))
    decay, mean = "a*exp(-k*x) + c", a * np.exp(-k * x) + c
    spectrum = a / (1 + 1j * x[::2] / k) + c + noise.view(complex)
    cases = {
        "plain": (decay, x, mean + noise, {}),
        "tied": ("a*exp(-k*x) + c + d", x, mean + noise, {"tied": {"d": "a/10"}}),
        "complex": ("a/(1 + 1j*x/k) + c", x[::2], spectrum, {}),
        **{
            n: (decay, x, mean * np.exp(noise), {"noise": n})
            for n in ("lognormal", "relative", "power")
        },
    }
    print(f"\n| batch of {curves} | time | over plain | converged |\n|---|---|---|---|")
    times = {}
    for name, (*given, options) in cases.items():

        def work(given=given, options=options):
            return jf.fit_batch(*given, **options)

        times[name] = seconds(work, 3)
        ratio, share = times[name] / times["plain"], work().success.mean()
        print(f"| {name} | {1e3 * times[name]:.0f} ms | {ratio:.2f} | {share:.1%} |")


if __name__ == "__main__":
    parser, names = argparse.ArgumentParser(description=__doc__), [job.__name__ for job in JOBS]
    parser.add_argument("--only", nargs="+", choices=[*names, "batches"])
    parser.add_argument("--curves", type=int, default=10_000)
    arguments = parser.parse_args()
    wanted = arguments.only or [*names, "batches"]
    warnings.simplefilter("ignore", jf.FitWarning)  # of the inactive compounds
    print_machine()
    print("\n| job | peer | jaxfit, same starts | jaxfit, no starts | answers differ by |")
    print("|---|---|---|---|---|")
    for job in JOBS:
        if job.__name__ in wanted:
            time_job(job)
    if "batches" in wanted:
        time_batches(arguments.curves)
