"""The native backend: its functions against SciPy's, and its fits against XLA's."""

import ctypes
import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from jaxfit.backends.backend import Run
from jaxfit.backends.native import backend, ir, machine
from jaxfit.backends.native.backend import NATIVE
from jaxfit.backends.native.call import ABREAST, Call
from jaxfit.backends.native.lowering import OPERATIONS, apply
from jaxfit.backends.xla.backend import XLA
from jaxfit.problem import whitening
from jaxfit.problem.counts import Binomial, Poisson
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import LEAST_SQUARES, Likelihood, LogNormal, Relative
from jaxfit.problem.losses import ROBUST, own_loss
from jaxfit.problem.problem import Block, Independent, unbounded
from jaxfit.runtime import compile
from jaxfit.solvers import lstsq
from jaxfit.solvers.linalg import GRAM
from jaxfit.solvers.objective import KernelBlock, Space
from jaxfit.tracing.forms import ONE_OUTPUT, SINGLE
from jaxfit.tracing.operations import ELEMENTWISE
from jaxfit.tracing.trace import trace

EPS = np.finfo(float).eps
RUN = Run(200, 1e-8)
NO_DETAIL = dict.fromkeys(["factor", "history", "path"])
EDGES = [
    0,
    5e-324,
    1e-310,
    1e-200,
    1e-17,
    0.5,
    1,
    2,
    3,
    26.6,
    709.7,
    710.3,
    745,
    1e15,
    1e300,
    np.inf,
]
EDGES = np.array([*EDGES, *np.negative(EDGES), np.nan])


def natively(name, *args):
    """An operation on flat arrays."""
    module, size = ir.Module(), -(-len(args[0]) // machine.WIDTH)
    with module.function("apply", *[ir.INDEX] * (len(args) + 1)) as identities:
        out, *given = (ir.numpy_data(each).viewed(ir.FLOATS) for each in identities)
        for i in ir.loop(size):
            result, lanes = apply(name, *(array[i] for array in given)), out.at(i).viewed(ir.SCALAR)
            for lane in range(machine.WIDTH):
                lanes[lane] = result.lane(lane)
    library, arrays = (
        machine.Library(str(module)),
        [np.resize(a, size * machine.WIDTH) for a in args],
    )
    function = ctypes.CFUNCTYPE(None, *[ctypes.py_object] * (len(args) + 1))
    function(library.address("apply"))(out := np.empty(size * machine.WIDTH), *arrays)
    return out[: len(args[0])]


def everywhere(seed, count=2000):
    random = np.random.default_rng(seed)
    sizes = 10 ** np.concatenate([random.uniform(-3, 3, count), random.uniform(-320, 308, count)])
    return np.concatenate([random.uniform(-7, 7, count), sizes * random.choice([-1, 1], 2 * count)])


UNARY = """exp exp2 expm1 log log1p sin cos tan atan sinh cosh tanh erf erfc erfcx logistic sqrt
rsqrt cbrt asin acos asinh acosh atanh abs sign floor ceil lgamma digamma erf_inv bessel_i0e j0"""


@pytest.mark.parametrize("name", UNARY.split())
@np.errstate(all="ignore")
def test_a_function_is_right_over_its_whole_domain(name):
    x = np.concatenate([EDGES, everywhere(0)])
    got, wanted = natively(name, x), ELEMENTWISE[name](x)
    finite = np.isfinite(wanted)
    assert_array_equal(got[~finite], wanted[~finite])
    # These square or scale x first, which costs what rounding x itself does.
    condition = {"erfc": x * x, "erfcx": np.minimum(x, 0) ** 2, "exp2": abs(x)}.get(name, 0)
    allowed = (16 + 2 * np.minimum(condition, 1e3)) * EPS * abs(wanted) + 1e-307 * (name == "erfc")
    assert (abs(got - wanted) <= allowed + 1e-323)[finite].all()


@np.errstate(all="ignore")
def test_exp_without_this_processors_instructions(monkeypatch):
    monkeypatch.setattr("jaxfit.backends.native.vector_math.FEATURES", {})
    x = np.concatenate([EDGES, everywhere(1), np.linspace(-750, 712, 999)])
    assert_allclose(natively("exp", x), np.exp(x), rtol=4 * EPS, atol=1e-323)


@pytest.mark.parametrize("name", ["pow", "atan2", "rem", "max", "min", "jv"])
@np.errstate(all="ignore")
def test_a_function_of_two_arguments(name):
    x, y = (np.append(a, everywhere(seed)) for seed, a in enumerate(np.meshgrid(EDGES, EDGES)))
    if name == "jv":
        x, y = x.clip(-50, 50), y.clip(-50, 50)
    got, wanted = natively(name, x, y), ELEMENTWISE[name](x, y)
    finite = np.isfinite(wanted)
    assert_array_equal(got[~finite], wanted[~finite])
    condition = abs(np.log(abs(wanted))).clip(1, 750) if name == "pow" else 1
    assert (abs(got - wanted) <= 4 * EPS * condition * abs(wanted) + 1e-322)[finite].all()


@np.errstate(all="ignore")
def test_the_faddeeva_function():
    random = np.random.default_rng(0)
    x = np.concatenate([random.uniform(-12, 12, 4000), everywhere(2), [np.inf, -np.inf, 0, 1]])
    y = np.concatenate([10 ** random.uniform(-8, 1.5, 2000), random.uniform(-3, 3, 2000)])
    y = np.concatenate([y, abs(everywhere(3)), [1, 1, 0, 0]])
    z = x.astype(complex)
    z.imag = y
    wanted = special.wofz(z)
    real, imaginary = (natively(f"faddeeva_{part}_part", x, y) for part in ("real", "imag"))
    assert_allclose(real + 1j * imaginary, wanted, rtol=2e-13, atol=1e-307)
    assert_allclose(real[y >= 0], wanted.real[y >= 0], rtol=1e-11, atol=1e-307)
    assert np.isnan(
        natively("faddeeva_real_part", np.array([np.nan, 1]), np.array([1, np.nan]))
    ).all()


def test_every_operation_has_a_value_in_numpy():
    assert OPERATIONS.keys() <= ELEMENTWISE.keys()


def decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def peak(x, a, m, s, c):
    return a * jnp.exp(-(((x - m) / s) ** 2)) + c


def saturation(x, a, b, n):
    return a * x**n / (b + x**n) + 0.1


def blurred(x, a, k, c):
    return jnp.convolve(a * jnp.exp(-k * x), np.array([0.2, 0.5, 0.3]))[: len(x)] ** 1.5 + c


def waves(x, *b):
    return sum(a * jnp.cos(i * x * b[0]) for i, a in enumerate(b[1:]))


TRUTH = {
    decay: [0.6, 0.7, 0.2],
    peak: [0.6, 2.5, 0.8, 0.2],
    saturation: [0.7, 2, 1.5],
    blurred: [0.7, 0.5, 0.2],
    waves: [0.8, 0.5, *[0.03] * 8],
}


def curve_of(model, p, x):
    return trace(model, SINGLE, [()] * p, x[None], ONE_OUTPUT)


def simulated(model, rows, lanes=19, likelihood=LEAST_SQUARES, messy=False, seed=0):
    """A problem and its starts. If `messy`, each lane has its own x, count, weights and bounds."""
    random, truth = np.random.default_rng(seed), np.array(TRUTH[model])
    p, x = len(truth), np.linspace(0, 5, rows)
    curve = curve_of(model, p, x)
    x = x + random.uniform(0, 0.1, (lanes, 1, 1)) if messy else x[None, None]
    mean = curve.values(x, np.tile(truth, (lanes, 1)))
    y, weight = mean * (1 + 0.03 * random.normal(size=mean.shape)), None
    lower, upper, count = np.full((1, p), -np.inf), np.full((1, p), np.inf), np.array([rows])
    if messy:
        weight = random.uniform(1, 2, y.shape) * (random.random(y.shape) > 0.1)
        count = rows - random.integers(0, rows // 5, lanes) * curve.pointwise
        y[(weight == 0) | (np.arange(rows) >= count[:, None])] = np.nan
        lower, upper = np.tile(lower, (lanes, 1)), np.tile(upper, (lanes, 1))
        upper[::3, 1] = 0.99 * truth[1]
        lower[::4, 0] = upper[::4, 0] = truth[0]
    scale = np.array([0.02]) if likelihood.loss else None
    data = Data(
        x, np.log(y) if isinstance(likelihood, LogNormal) else y, count, weight, scale=scale
    )
    starts = truth * random.uniform(0.97, 1.03, (lanes, p))
    return Independent(Block(curve, data, likelihood), lower, upper), starts


def with_x_sigma(problem):
    return problem.with_data(x_sigma=np.full_like(problem.data.x, 0.3))


def with_covariance(problem):
    lags = abs(np.subtract.outer(*[np.arange(problem.data.y.shape[-1])] * 2))
    covariance = np.where(lags[0] < 30, 1 / (1 + lags), 0) * (lags[0] < 30)[:, None] + 0.5**lags
    return problem.with_data(whiten=np.tril(np.linalg.inv(np.linalg.cholesky(covariance)))[None])


def with_ar1(problem):
    return problem.with_data(rho=np.linspace(-0.5, 0.9, len(problem.data.y)))


@dataclass(frozen=True)
class Scaled(Likelihood):
    """Its weights come in two factors: one for each row, and one for each lane."""

    def terms(self, fitted, rows):
        return super().terms(fitted, rows._replace(weight=rows.limits[1] * rows.scale))


def with_priors(problem):
    curve = curve_of(lambda i, a, k, c: jnp.where(i == 0, k, a * c), 3, np.arange(2.0))
    data = Data(np.array([[[0.0, 1]]]), np.array([[0.6, 0.1]]), np.array([2]), np.ones((1, 2)))
    return problem.but(priors=Block(curve, data))


def assert_alike(ours, theirs):
    assert_allclose(ours.theta, theirs.theta, rtol=1e-7, atol=1e-10)
    for name in ("variance", "cost", "rss", "total", "used", "dispersion", "rounding", "inflation"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6, err_msg=name)
    for name in ("autocorrelation", "serial", "trends", "pearson", "pearson_dof"):
        if getattr(theirs, name) is not None:
            close = 1e-4 if name == "autocorrelation" else 0.02  # Slabs lose a pair of neighbours.
            assert_allclose(getattr(ours, name), getattr(theirs, name), atol=close, err_msg=name)
    assert (ours.distance < 1e-6).all()
    ours, theirs = (each.factor.mT @ each.factor for each in (ours, theirs))
    sizes = np.sqrt(np.diagonal(theirs, 0, 1, 2))
    assert (abs(ours - theirs) <= 1e-6 * sizes[:, None] * sizes[..., None]).all()


@pytest.mark.parametrize(
    ("model", "rows", "likelihood", "messy", "change"),
    [
        (decay, 20, LEAST_SQUARES, True, with_priors),
        (decay, 45, LEAST_SQUARES, True, with_x_sigma),
        (peak, 531, Likelihood(ROBUST["huber"]), True, None),
        (decay, 33, Likelihood(own_loss(lambda r: jnp.logaddexp(r, -r))), False, None),
        (saturation, 23, LogNormal(), True, None),
        (saturation, 64, Poisson(), False, None),
        (decay, 21, Binomial(), True, None),
        (peak, 40, Relative(), False, None),
        (blurred, 70, LEAST_SQUARES, True, None),
        (decay, 70, Likelihood(ROBUST["huber"]), True, with_ar1),
        (decay, 300, LEAST_SQUARES, False, with_covariance),
        (waves, 100, LEAST_SQUARES, True, None),
    ],
)
def test_native_and_xla_give_the_same_answers(model, rows, likelihood, messy, change):
    problem, starts = simulated(model, rows, 11, likelihood, messy, seed=rows)
    problem, run = change(problem) if change else problem, RUN.but(detail=True)
    assert NATIVE.supports(problem, run)
    expected = XLA.solve(problem, starts, run.but(stable=True))
    for stable in (False, True):
        found = NATIVE.solve(problem, starts, run.but(stable=stable))
        assert_alike(found, expected)
        assert_array_equal(found.history[range(11), found.steps.astype(int)], found.cost)
        assert_alike(
            NATIVE.solve(problem, starts, RUN.but(stable=stable)).but(factor=found.factor), expected
        )


@pytest.mark.parametrize("messy", [False, True])
@pytest.mark.parametrize("rows", [70, 700])
def test_ar1_is_the_dense_whitening_of_its_covariance(rows, messy):
    problem, starts = simulated(decay, rows, 3, messy=messy)
    if messy:
        problem.data.weight[:, 20:45] = 0  # a gap that spans whole vectors
    problem, starts = with_ar1(problem), starts.clip(problem.lower, problem.upper)
    data, found = problem.data, NATIVE.solve(problem, starts, Run(0, 0, detail=True))
    plain = problem.with_data(rho=None)
    both = np.concatenate([plain.measured.jacobian(starts), -plain.residuals(starts)[:, None]], 1)
    both[:, :-1] *= problem.free[..., None]
    for lane, live in enumerate(np.broadcast_to(data.live(), data.y.shape)):
        places = np.flatnonzero(live)
        root = np.linalg.cholesky(data.rho[lane] ** abs(places - places[:, None]))
        white = np.linalg.solve(root, both[lane][:, live].T)
        assert_allclose(found.factor[lane].T @ found.factor[lane], white.T @ white, atol=1e-8)
        assert_allclose(-problem.residuals(starts)[lane, live], white[:, -1], atol=1e-12)
        assert_allclose(whitening.log_determinant(data)[lane], -np.log(root.diagonal()).sum())
    again = whitening.unwhiten(data, problem.residuals(starts))
    assert_allclose(again, plain.residuals(starts), atol=1e-12)


def test_every_solver_fits_ar1_noise_alike():
    problem, starts = simulated(decay, 40, 3)
    problem = with_ar1(problem).holding(np.array([False, True, False]), np.array(TRUTH[decay]))
    problem = problem.with_data(weight=1.0 * (np.arange(40) % 7 != 3)[None])
    found, closed = NATIVE.solve(problem, starts, RUN), lstsq.solve(problem, starts, False)
    for name in ("theta", "rss", "total", "serial", "trends"):
        assert_allclose(getattr(closed, name), getattr(found, name), 1e-6, 1e-9, err_msg=name)
    with jax.enable_x64(True):
        data = problem.data.map(lambda a: jnp.moveaxis(jnp.asarray(a, float), 0, -1))
        space = Space(problem.lower.T, problem.upper.T, np.zeros((3, 1), bool), 0.0, GRAM)
        block = KernelBlock(problem.curve.in_kernel(()), data, LEAST_SQUARES)
        gradient = jax.jit(lambda theta: block.cost_and_gradient(space, theta)[1])(starts.T)
    expected = -np.vecdot(problem.measured.jacobian(starts), problem.residuals(starts)[:, None])
    assert_allclose(gradient.T, expected)


@pytest.mark.parametrize(("solver", "rows"), [(NATIVE, 40), (NATIVE, 300), (XLA, 40)])
def test_a_likelihood_reads_its_own_arrays(solver, rows):
    (problem, starts), random = simulated(decay, rows), np.random.default_rng(0)
    limits, scale = random.uniform(1, 2, (19, 2, rows)), random.uniform(1, 2, 19)
    own = problem.with_likelihood(Scaled()).with_data(limits=limits, scale=scale)
    expected = ((problem.residuals(starts) * limits[:, 1] * scale[:, None]) ** 2).sum(1)
    assert_allclose(solver.solve(own, starts, Run(0, 0)).cost, expected)


@pytest.mark.parametrize("rows", [200, 3000])
def test_qr_keeps_its_digits_after_a_peaks_far_tail(rows):
    problem, thetas = simulated(peak, rows)
    thetas[:, 2] = np.geomspace(0.05, 0.3, len(thetas))
    factor = NATIVE.solve(problem, thetas, Run(0, 0, detail=True, stable=True)).factor
    slopes = problem.curve.gradients(problem.data.x[0], thetas)[0]
    whole = np.concatenate([slopes, -problem.residuals(thetas)[:, None]], 1)
    assert_allclose(factor.mT @ factor, whole @ whole.mT, atol=1e-10)


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("rows", [ABREAST + 20, 600])
def test_a_lanes_digits_depend_on_nothing_else(rows, stable, monkeypatch):
    problem, starts = simulated(peak, rows, 70, Likelihood(ROBUST["huber"]), messy=True)
    problem.data.y[5], problem.data.y[6], starts[7], starts[8::9] = np.nan, 0, np.inf, 3
    run = RUN.but(stable=stable)
    monkeypatch.setattr(backend, "_SHARE", 1)
    together = NATIVE.solve(problem, starts, run)
    for lanes in [np.random.default_rng(0).permutation(70)[:13], *np.arange(10)[:, None]]:
        apart = NATIVE.solve(problem.take(lanes), starts[lanes], run)
        if len(lanes) == 1:  # With no padding, and in detail.
            count = problem.data.count[lanes[0]]
            alone = problem.take(lanes).data.map_rows(lambda array, n=count: array[..., :n])
            alone = problem.take(lanes).with_data(**vars(alone))
            apart = NATIVE.solve(alone, starts[lanes], run.but(detail=True)).but(**NO_DETAIL)
        for name, values in vars(together.take(lanes)).items():
            assert_array_equal(getattr(apart, name), values, err_msg=name)


@pytest.mark.parametrize("likelihood", [LEAST_SQUARES, Likelihood(ROBUST["huber"])])
def test_slabs_give_the_answer_of_the_whole(likelihood, monkeypatch):
    problem, starts = simulated(decay, 30_001, 2, likelihood, messy=True)
    problem, run = with_priors(problem), RUN.but(detail=True)
    whole = NATIVE.solve(problem, starts, run)
    monkeypatch.setattr(backend, "_SLAB", 1 << 14)
    assert_alike(NATIVE.solve(problem, starts, run), whole)


def test_qr_keeps_the_digits_that_the_normal_equations_lose():
    x, truth = np.linspace(1, 2, 300), np.arange(1.0, 9)
    curve = curve_of(lambda x, *b: sum(c * x**i for i, c in enumerate(b)), 8, x)
    data = Data(x[None, None], np.polyval(truth[::-1], x)[None], np.array([300]))
    problem = Independent(Block(curve, data), np.full((1, 8), -np.inf), np.full((1, 8), np.inf))
    wanted = np.linalg.qr(np.vander(x, 8, increasing=True), "r")
    for detail in (False, True):
        found = NATIVE.solve(problem, np.zeros((1, 8)), RUN.but(stable=True, detail=detail))
        assert_allclose(found.theta[0], truth, rtol=1e-5)
        assert_allclose(found.variance[0], (np.linalg.inv(wanted) ** 2).sum(1), rtol=1e-6)


@pytest.mark.parametrize("stable", [False, True])
def test_a_wide_model_is_solved_natively(stable):
    x, random = np.linspace(0, np.pi, 400), np.random.default_rng(0)
    curve = curve_of(lambda x, *b: sum(c * jnp.cos(i * x) for i, c in enumerate(b)), 37, x)
    design, y = np.cos(x[:, None] * np.arange(37)), random.normal(size=(3, 400))
    problem = Independent(Block(curve, Data(x[None, None], y, np.array([400]))), *unbounded(37))
    found = NATIVE.solve(problem, np.zeros((3, 37)), RUN.but(stable=stable, detail=True))
    assert_allclose(found.theta, np.linalg.lstsq(design, y.T)[0].T, atol=1e-12)
    assert_allclose(found.variance[0], np.linalg.inv(design.T @ design).diagonal())
    assert_allclose((found.factor.mT @ found.factor)[0, :-1, :-1], design.T @ design, atol=1e-10)


def test_no_steps_only_measures_and_no_limit_sizes_a_buffer():
    problem, starts = simulated(decay, 20)
    measured = NATIVE.solve(problem, starts, Run(0, 0))
    assert_array_equal(measured.theta, starts)
    assert_allclose(measured.rss, (problem.residuals(starts) ** 2).sum(1))
    assert NATIVE.solve(problem, starts, Run(10**12, 1e-6, detail=True)).history.shape[1] <= 1024


def test_any_layout_or_dtype_is_converted_and_a_wrong_shape_is_refused():
    problem, starts = simulated(decay, 20)
    y = (1000 * problem.data.y).astype(np.uint16)
    expected = NATIVE.solve(problem.with_data(y=y.astype(float)), starts, RUN).theta
    for same in (y, np.asfortranarray(y, ">f8"), np.repeat(y, 2, 1)[:, ::2]):
        found = NATIVE.solve(problem.with_data(y=same, count=np.array([10**9])), starts, RUN)
        assert_array_equal(found.theta, expected)
    for wrong in ({"y": y[:5]}, {"x": problem.data.x[..., 1:]}, {"weight": y[0]}):
        with pytest.raises(ValueError, match="Expected 19 lanes"):
            NATIVE.solve(problem.with_data(**wrong), starts, RUN)


def test_what_it_cannot_write_is_left_to_xla():
    problem, _ = simulated(decay, 20)
    sorting = curve_of(lambda x, a, k, c: jnp.sort(decay(x, a, k, c)), 3, problem.data.x[0, 0])
    branching = own_loss(lambda r: jax.lax.while_loop(lambda a: a > 9, jnp.sqrt, r * r))
    assert not NATIVE.supports(problem.but(measured=problem.measured.but(curve=sorting)), RUN)
    assert not NATIVE.supports(problem.with_likelihood(Likelihood(branching)), RUN)
    assert not NATIVE.supports(simulated(decay, 600)[0].with_data(whiten=np.eye(600)[None]), RUN)


def test_threads_compile_and_solve_at_once_with_no_help_from_xla(compilations):
    problem, starts = simulated(peak, 30, likelihood=Likelihood(ROBUST["cauchy"]))
    compilations.clear()

    def solve(_):
        with jax.disable_jit():
            return NATIVE.solve(problem, starts, RUN).theta

    with ThreadPoolExecutor(4) as pool:
        first, *rest = pool.map(solve, range(8))
    assert all((theta == first).all() for theta in rest) and not compilations
    assert_allclose(first, np.tile(TRUTH[peak], (19, 1)), rtol=0.1)
    assert np.float64(1e-300) * 1e-10 > 0  # The processor's mode is as it was.


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_compiles_and_solves():
    problem, starts = simulated(decay, 20, likelihood=Likelihood(ROBUST["arctan"]))
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(0 if (NATIVE.solve(problem, starts, RUN).distance < 1e-6).all() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_interrupts_a_long_call():
    problem, starts = simulated(decay, 100_000, lanes=1)
    call = Call(problem, np.repeat(starts, 100_000, 0), RUN)  # several minutes' work
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        call.finish(range(100_000))


def test_a_kernel_is_freed_once_others_have_taken_its_place():
    library = weakref.ref(machine.kept(object(), machine.Library, ""))
    assert library() is not None
    compile._slot.cache_clear()
    gc.collect()
    assert library() is None
