import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import decay, noisy, peak, problem_of, quietly, values
from pytest import approx
from scipy.special import voigt_profile

import jaxfit as jf
from jaxfit.runtime.tiles import map_lanes
from jaxfit.search.breakpoints import is_near_breakpoint
from jaxfit.search.rows import bin_rows
from jaxfit.search.scoring import Atoms, Shortlist, Target, score_atoms

X = np.linspace(0, 10, 100)


@pytest.fixture(autouse=True)
def _no_warnings():
    with quietly():
        yield


def doublet(x, a1, m1, s1, a2, m2, s2, c):
    return peak(x, a1, m1, s1, c) + peak(x, a2, m2, s2, 0)


def simulated(function, ranges, count, x=X, seed=0):
    """True parameters (p, count), their curves, and a generator for the noise."""
    random = np.random.default_rng(seed)
    truth = random.uniform(*np.transpose(ranges), (count, len(ranges)))
    return truth.T, np.array([function(x, *row) for row in truth]), random


def misses(model, x, y, truth, start=None, **options):
    """How many curves end above their fits from the truth, by 0.01 in chi-square."""
    best = jf.fit_batch(model, x, y, p0=list(truth), search=False, **options)
    found = jf.fit_batch(model, x, y, p0=start, **options)
    if options.get("loss") in ("poisson", "binomial"):
        return np.sum(~(found.deviance < best.deviance + 0.01))
    return np.sum(~(found.rss < best.rss * (1 + 0.01 / y.shape[1])))


@pytest.mark.parametrize("mode", ["clean", "faint", "weights", "rough", "batch"])
def test_random_problems_are_solved(mode):
    problems = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/random_problems.py"))
    forms = {f: ranges for f, ranges in problems["DEVELOPMENT"].items() if ranges.count(";") < 4}
    total, solved, silent = problems["score"](forms, 1 + (mode != "batch"), seed=7, mode=mode)
    assert total >= 30 and solved >= 0.99 * total and silent == 0


@pytest.mark.parametrize("start", [None, [3, 5, 0.2, 0]])
def test_faint_narrow_peaks_are_found(start):
    truth, clean, random = simulated(peak, [(2, 5), (1, 9), (0.1, 0.3), (-1, 1)], 400)
    assert misses(peak, X, clean + random.normal(size=clean.shape), truth, start) <= 4


def test_each_curve_may_have_its_own_x_weights_gaps_and_bounds():
    truth, _, random = simulated(peak, [(4, 9), (1, 9), (0.3, 0.6), (-1, 1)], 40)
    x = np.sort(random.uniform(0, 10, (40, 100)))
    sigma = np.where(random.random(x.shape) < 0.5, 20.0, 1.0)
    y = peak(x, *truth[..., None]) + sigma * random.normal(size=x.shape)
    y[random.random(x.shape) < 0.1] = np.nan
    bounds = {"mu": (truth[1] - 4, truth[1] + 3), "a": (0, None)}
    assert misses(peak, x, y, truth, sigma=sigma, bounds=bounds, nan_policy="omit") == 0


@pytest.mark.parametrize(
    ("model", "ranges", "own_x"),
    [
        (peak, [(0, 2), (1, 9), (0.1, 0.6), (-1, 1)], False),
        (peak, [(0, 20), (1, 9), (0.1, 0.6), (-1, 1)], True),
        (doublet, [(0, 9), (2, 5), (0.3, 0.6), (0, 9), (4, 7), (0.3, 0.6), (0, 1)], False),
    ],
)
def test_a_curve_fares_the_same_alone_and_among_any_others(model, ranges, own_x):
    _, clean, random = simulated(model, ranges, 150)
    y = clean + random.normal(size=clean.shape)
    x = np.broadcast_to(X + own_x * random.random((150, 1)), y.shape)
    whole, some = jf.fit_batch(model, x, y), random.permutation(150)[:20]
    few = jf.fit_batch(model, x[some], y[some])
    alone = [jf.fit(model, x[i], y[i]) for i in some]
    assert few.rss == approx(whole.rss[some], rel=1e-9)
    assert [fit.rss for fit in alone] == approx(few.rss, rel=1e-6)
    for flag in ("no_signal", "ambiguous"):
        assert [flag in fit.flags for fit in alone] == list(whole.flagged(flag)[some])


def test_a_bound_on_the_sign_of_a_peak_is_kept_to():
    x, y = noisy(doublet, [-9, 3, 0.3, 1, 7, 0.2, 0], 100, 0.1)
    assert jf.fit(peak, x, y, bounds={"a": (0, None), "s": (0.05, 0.5)}).params["mu"] == approx(
        7, 0.02
    )


def test_overlapping_peaks_are_told_apart():
    ranges = [(1, 2), (3.5, 4.5), (0.3, 0.7), (0.5, 2), (5, 6), (0.3, 0.7), (0, 1)]
    truth, clean, random = simulated(doublet, ranges, 100)
    assert misses(doublet, X, clean + 0.03 * random.normal(size=clean.shape), truth) <= 1


def test_a_start_that_loses_one_of_two_waves_is_searched_past():
    x, y = noisy(lambda x: np.sin(x) + 0.5 * np.sin(6.3 * x), [])  # 4 rows a turn show no pattern
    result = jf.fit("a*sin(w*x + p) + b*sin(v*x + q)", x, y, p0=[1, 1, 0, 0.5, 9, 0])
    assert [result.params["w"], result.params["v"]] == approx([1, 6.3], abs=0.02)


@pytest.mark.parametrize("form", ["a*exp(-abs(x-m)/w)+c", "a*exp(-((x-m)/s)**2)*cos(w*(x-m))+c"])
def test_the_deepest_dip_of_a_rippled_cost_is_found(form):
    problems = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/random_problems.py"))
    total, solved, _ = problems["score"]({form: problems["DEVELOPMENT"][form]}, 30, 5, "batch")
    assert solved >= total - 1


def test_five_voigt_peaks_on_a_line():
    x, random = np.linspace(0, 100, 1200), np.random.default_rng(0)
    centres = [12.5, 30.4, 37.9, 60.5, 82.5]
    widths, areas = random.uniform(0.4, 1.4, (5, 2)), random.uniform(5, 30, 5)
    y = sum(a * voigt_profile(x - m, *w) for a, m, w in zip(areas, centres, widths, strict=True))
    result = jf.fit("voigt + " * 5 + "linear", x, y + 0.01 * x + random.normal(1, 0.05, len(x)))
    assert values(result.params)[1:20:4] == approx(centres, abs=0.05) and not result.flags


@pytest.mark.parametrize("unit", [1e-6, 1e5])
@pytest.mark.parametrize("model", ["voigt", "pseudo_voigt", "emg"])
def test_line_shapes_are_found_in_any_units(model, unit):
    x = unit * X
    truth = {"mu": 6 * unit, "sigma": 0.2 * unit, "gamma": 0.2 * unit, "tau": 0.5 * unit}
    truth |= {"area": unit, "a": 1, "eta": 0.4, "fwhm": 0.6 * unit}
    shape = jf.models.as_model(model)
    truth = {name: truth[name] for name in shape.param_names}
    assert jf.fit(model, x, shape(x, **truth)).params == approx(truth, rel=1e-6)


@pytest.mark.parametrize("heights", [(1, 2), (3, 20)])
def test_counts_down_to_a_dark_background(heights):
    truth, clean, random = simulated(peak, [heights, (1, 9), (0.2, 0.7), (0.05, 0.3)], 100)
    assert misses(peak, X, random.poisson(clean), truth, loss="poisson") <= 1


def test_a_robust_search_is_not_drawn_to_outliers():
    truth, clean, random = simulated(peak, [(1, 2), (1, 9), (0.3, 0.5), (0, 1)], 30)
    y = clean + random.normal(0, 0.1, clean.shape) + 30 * (random.random(clean.shape) < 0.03)
    assert jf.fit_batch(peak, X, y, loss="cauchy").params["mu"] == approx(truth[1], abs=0.1)


def test_an_impedance_spectrum():
    model, w = "r0 + r1/(1 + 1j*x*r1*c1) + r2/(1 + 1j*x*r2*c2)", np.geomspace(0.1, 1e5, 40)
    truth = [10, 100, 3e-6, 300, 1e-3]
    found = jf.fit(model, w, jf.models.as_model(model)(w, *truth)).params
    arcs = sorted([(found["r1"], found["c1"]), (found["r2"], found["c2"])])
    assert [found["r0"], *arcs[0], *arcs[1]] == approx(truth)


def test_decays_under_a_convolution_come_out_in_order():
    response = np.exp(-((X[:20] - 1) ** 2) / 0.1)

    def model(t, a, fast, b, slow):
        return np.convolve(a * np.exp(-t / fast) + b * np.exp(-t / slow), response)[: len(t)]

    truth, clean, _ = simulated(model, [(1, 2), (0.3, 0.6), (1, 2), (2, 4)], 8)
    assert values(jf.fit_batch(model, X, clean).params) == approx(truth, rel=1e-5)


def test_a_function_on_the_host_is_searched_within_its_bounds():
    def model(x, a, mu, s):
        if not (1 <= float(a) <= 9 and float(s) >= 0.05):
            raise SystemExit  # The library would swallow an Exception.
        return np.array(peak(x, float(a), float(mu), float(s), 0).tolist())

    x, y = noisy(peak, [3, 7, 0.4, 0], noise=0)
    result = jf.fit(model, x, y, bounds={"a": (1, 9), "s": (0.05, None)})
    assert "numerical_derivatives" in result.flags and values(result.params) == approx([3, 7, 0.4])


def test_mirror_solutions_are_flagged_and_all_take_one_branch():
    def model(t, ka, ke, v):
        return ka / (v * (ka - ke)) * (np.exp(-ke * t) - np.exp(-ka * t))

    t = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    truth, clean, random = simulated(model, [(0.6, 3), (0.05, 0.15), (0.05, 2)], 30, t)
    y = clean * random.normal(1, 0.01, clean.shape)
    batch = jf.fit_batch(model, t, y)
    assert batch.flagged("ambiguous").all() and values(batch.params) == approx(truth, rel=0.15)


@pytest.mark.parametrize(("height", "width"), [(0.3, 0.1), (4, 3e-4)])
def test_a_faint_or_a_narrow_peak_in_long_data(height, width):
    x, y = noisy(peak, [height, 7.14, width, 0], 100_000, 1)
    best = jf.fit(peak, x, y, p0=[height, 7.14, width, 0], search=False)
    assert jf.fit(peak, x, y).rss <= best.rss + 0.01


@pytest.mark.parametrize("start", [None, [1, 1500.003, 0, 0]])
def test_a_wave_too_fast_for_the_bins(start):
    x, y = noisy(lambda x: np.sin(2 * np.pi * 1500 * x), [], 70_000, 1)
    assert jf.fit("sine", x, y, p0=start).params["f"] == approx(1500, abs=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_wave_faster_than_the_mean_spacing_of_random_times(seed):
    random, wave = np.random.default_rng(seed), "a*sin(1.485*w*t + p) + c"
    t, site = np.sort(random.uniform(0, 300, 70)), random.integers(0, 2, 70)
    y = 25 * np.sin(1.485 * t + 1) + random.normal(0, 2, 70)
    results = [
        jf.fit(wave, {"t": t[::2]}, y[::2]),
        jf.fit(wave + " + b*t", {"t": t}, y + 0.3 * t),
        jf.fit(wave + " + b*site", {"site": site, "t": t}, y + 40 * site),
        jf.fit_groups(wave, {"t": t}, y + 40 * site, by=site, shared=["a", "w", "p"]),
    ]
    assert all(result.params["w"] == approx(1, abs=2e-3) for result in results)


def test_two_peaks_with_one_shared_parameter():
    y = doublet(X, 3, 3, 0.5, 2, 7, 0.8, 1) + np.random.default_rng(0).normal(0, 0.05, (3, 100))
    assert jf.fit_batch(doublet, X, y, shared="c").params["c"] == approx(1, abs=0.02)


def test_bins_keep_a_linear_fit():
    x = np.repeat(np.arange(50.0), 40)
    random = np.random.default_rng(0)
    y, weight = random.normal(x), random.choice([0, 0.3, 2], (1, len(x)))
    data = bin_rows(problem_of("linear", x, y, weight=weight), 600).data
    live = data.live()[0]
    found = np.polyfit(data.x[0, 0, live], data.y[0, live], 1, w=data.weight[0, live])
    assert live.sum() == 50 and found == approx(np.polyfit(x, y, 1, w=weight[0]))


def test_an_atoms_gain_is_that_of_least_squares():
    random = np.random.default_rng(0)
    y, weight = random.normal(size=(3, 100)), random.uniform(0, 2, (3, 100))
    columns = random.normal(size=(1, 2, 5, 100))
    target = Target(y * weight, weight, (X * weight, weight), None, np.ones(1))
    gains, before = score_atoms(Atoms.of(columns.copy(), np.zeros((1, 1, 5))), target)
    for lane, atom in np.ndindex(3, 5):
        design = np.c_[X, X**0, columns[0, :, atom].T] * weight[lane, :, None]
        rss = np.linalg.lstsq(design, y[lane] * weight[lane])[1][0]
        assert before[lane] - gains[lane, atom] == approx(rss)


@pytest.mark.parametrize(
    ("model", "n", "shape", "options"),
    [
        (peak, 100, lambda x: peak(x, 1, 4, 0.4, 0), {}),
        (peak, 100, lambda x: peak(x, 1, 4, 0.4, 0), {"loss": "poisson"}),
        (peak, 100, lambda x: peak(x, 1, 4, 0.4, 0), {"loss": "cauchy"}),
        ("gaussian + linear", 100, lambda x: peak(x, 1, 4, 0.4, 0), {}),
        (decay, 8, lambda x: np.exp(-x / 2), {}),
        ("sine", 60, lambda x: np.sin(4 * x), {}),
    ],
)
def test_no_signal_sorts_noise_from_signal(model, n, shape, options):
    x, random = np.linspace(0, 10, n), np.random.default_rng(1)
    has_signal = np.arange(250) < 50
    mean = 50 + x * (model == "gaussian + linear") * 5
    mean = mean + has_signal[:, None] * shape(x) / np.std(shape(x)) * 14 * (50 / n) ** 0.5
    flagged = jf.fit_batch(model, x, random.poisson(mean), **options).flagged("no_signal")
    assert not flagged[has_signal].any() and 0.93 <= flagged[~has_signal].mean() <= 1


@pytest.mark.parametrize("y", [np.zeros(100), np.full(100, 3.0), np.arange(100) % 2])
@pytest.mark.parametrize("model", [peak, doublet])
def test_curves_with_no_feature_end_finite(model, y):
    result = jf.fit(model, X, y)
    assert "no_signal" in result.flags and result.rss <= 100 * np.var(y) + 1e-20


def test_an_onset_under_a_convolution_is_found_from_a_start():
    response = np.array([0.6, 0.3, 0.1])

    def model(t, a, onset):
        return np.convolve(a * np.sqrt(np.clip(t - onset, 0, None)), response)[: len(t)]

    _, clean, random = simulated(model, [(1, 1.2), (5, 6)], 30)
    y = clean + random.normal(0, 0.15, clean.shape)
    grid = np.array([model(X, 1, onset) for onset in np.linspace(4, 7, 3001)])
    least = (y * y).sum(1) - ((y @ grid.T) ** 2 / (grid * grid).sum(1)).max(1)
    assert (jf.fit_batch(model, X, y, p0=[1, 5.5]).rss <= least + 0.02 * 0.15**2).all()


def notch(f, f0, q, qc, a, phase):
    return a * np.exp(1j * phase) * (1 - q / qc / (1 + 2j * q * (f - f0) / f0))


def tuned(f, f0, q, a, c):
    return a / (1 + 4 * q**2 * (f / f0 - 1) ** 2) + c


@pytest.mark.parametrize(("model", "rest"), [(notch, [2e6, 0.04, -2]), (tuned, [2, 1])])
def test_a_narrow_resonance_far_from_the_origin(model, rest):
    f = 4e9 + np.linspace(-2e4, 2e4, 151)
    for offset in (-9e3, 1e3, 7e3):
        truth = [4e9 + offset, 1e6, *rest]
        assert values(jf.fit(model, f, model(f, *truth)).params) == approx(truth, rel=1e-6)


@pytest.mark.parametrize(
    "box", ["where(abs(x - m) <= w/2, a, 0)", lambda x, a, lo, hi: a * ((x > lo) & (x < hi))]
)
def test_both_edges_of_a_box_are_in_their_best_gaps(box):
    y = peak(X, 2.5, 6, 0.9, 0) + np.random.default_rng(0).normal(0, 0.2, (12, 100))
    sums, (i, j) = np.cumsum(np.pad(y, [(0, 0), (1, 0)]), 1), np.triu_indices(101, 1)
    least = (y * y).sum(1) - ((sums[:, j] - sums[:, i]) ** 2 / (j - i)).max(1)
    assert jf.fit_batch(box, X, y).rss == approx(least, rel=1e-4)
    assert jf.fit(box, X, y[0]).rss == approx(least[0], rel=1e-4)


def test_a_guard_is_a_breakpoint_only_where_it_may_act():
    x, y = noisy(decay, [3, 0.5, 1])
    problem = problem_of(lambda x, a, k, c: a * np.exp(np.clip(-k * x, -30, 30)) + c, x, y)
    theta = np.array([[3, 0.5, 1], [3, 0.5, 1], [3, 5, 1], [3, -5, 1]])
    variance = np.outer([1e-4, 1, 1e-4, 1e-4], np.ones(3))
    outcome = SimpleNamespace(theta=theta, variance=variance, dispersion=np.ones(4))
    assert list(is_near_breakpoint(problem, outcome)) == [False, True, True, True]


@pytest.mark.parametrize(
    "form", ["exp(a*exp(p*x) + b/(x + q) + c)", "c*exp(a*exp(p*x) + b/(x + q))"]
)
def test_a_sum_inside_an_exponential(form):
    x = np.linspace(0.2, 60, 60)
    mean = 10 * x / (2 + x + x**2 / 15)
    y = mean * np.random.default_rng(0).normal(1, 0.02, (8, 60))
    truth = {"a": 2, "p": -0.02, "b": -1.4, "q": 0.4, "c": 0.5}
    best = jf.fit_batch(form, x, y, p0=truth, sigma=0.02 * mean, search=False)
    assert (jf.fit_batch(form, x, y, sigma=0.02 * mean).rss < best.rss + 0.01).all()


@pytest.mark.parametrize("slope", [1.5, -1.5])
@pytest.mark.parametrize("form", ["hill", "bottom + (top - bottom)/(1 + 10**(n*log10(ec50/x)))"])
def test_the_slope_of_a_dose_response_has_the_sign_and_top_is_above_bottom(form, slope):
    x, truth = np.geomspace(0.01, 100, 20), {"bottom": 2, "top": 5, "ec50": 3, "n": slope}
    assert jf.fit(form, x, jf.models.hill(x, **truth)).params == approx(truth)


def test_a_width_stays_positive_in_a_falling_sigmoid():
    found = jf.fit("a + (b - a)/(1 + exp((m - x)/w))", X, 5 - 3 / (1 + np.exp(2 * (4 - X))))
    assert found.params == approx({"a": 5, "b": 2, "m": 4, "w": 0.5})


@pytest.mark.parametrize("limits", [None, (np.zeros((1, 1)), np.ones((1, 1)))])
def test_a_device_chooses_the_atoms_that_the_host_does(limits):
    random = np.random.default_rng(0)
    atoms = Atoms.of(random.normal(size=(1, 2, 64, 20)), random.random((1, 2, 64)))
    y, standing = random.normal(size=(2, 50, 20))
    arrays = (
        atoms,
        Target(y, np.ones((1, 20)), (np.ones((1, 20)), standing), limits, np.full(1, 3.0)),
    )
    shortlist = Shortlist(3, narrowness=0.3)
    chosen = shortlist(arrays)
    assert (chosen[:, -1] < 0).any() and (chosen[:, -1] >= 0).any()
    assert (map_lanes(shortlist, arrays, (jax.devices()[0],)) == chosen).all()


def test_a_dozen_peaks_of_which_some_overlap():
    random, x = np.random.default_rng([12, 5]), np.linspace(0, 12, 600)
    centres = np.arange(12) + random.uniform(0.1, 0.9, 12)
    heights, widths = 0.4 * 25 ** random.random(12), random.uniform(0.04, 0.2, 12)
    y = (heights / (1 + ((x[:, None] - centres) / widths) ** 2)).sum(1)
    found = jf.fit(" + ".join(["lorentzian"] * 12), x, y + random.normal(0, 0.05, 600))
    assert values(found.params)[1::3] == approx(centres, abs=0.04)


@pytest.mark.parametrize(("rows", "matrix"), [(70_000, False), (50, True)])
def test_a_jump_is_placed_in_long_data_and_under_a_covariance_matrix(rows, matrix):
    x, y = noisy(lambda x: 3.0 * (x > 4.321), [], rows, 0.2)
    found = jf.fit("where(x > m, a, c)", x, y, sigma=np.eye(rows) if matrix else None)
    assert np.searchsorted(x, found.params["m"], "right") == np.searchsorted(x, 4.321)
