"""Optax's optimizers against loops written by hand, and the race between them."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from helpers import DECAY, decay, noisy, values
from pytest import approx

import jaxfit as jf
from jaxfit.pipeline.optimizers import label_of

X, Y = noisy(decay, [3, 0.5, 1])
START = {"a": 2.0, "k": 1.0, "c": 0.5}
LINE = np.linspace(0, 1, 30)
ON_LINE = 2 * LINE - 1 + np.random.default_rng(0).normal(0, 0.05, 30)
DESIGN = np.vander(LINE, 2)

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")


def half_mean_square(params):
    return jnp.mean((params["a"] * jnp.exp(-params["k"] * X) + params["c"] - Y) ** 2) / 2


def by_hand(transformation, steps, loss=half_mean_square, start=START, project=lambda p: p):
    """The losses and the last parameters of a textbook loop."""
    transformation = optax.with_extra_args_support(transformation)

    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        extras = {"value": value, "grad": grad, "value_fn": loss}
        updates, state = transformation.update(grad, state, params, **extras)
        return (project(optax.apply_updates(params, updates)), state), value

    def loop(params):
        return jax.lax.scan(step, (params, transformation.init(params)), length=steps)

    with jax.enable_x64(True):
        (params, _), losses = jax.jit(loop)(jax.tree.map(lambda a: np.asarray(a, float), start))
        return jax.device_get((losses, params))


OPTIMIZERS = {
    "nesterov": optax.sgd(0.05, momentum=0.9, nesterov=True),
    "adamw": optax.adamw(0.02, weight_decay=0.3, mask={"a": True, "k": False, "c": True}),
    "lion": optax.lion(0.01),
    "lamb": optax.lamb(0.01, weight_decay=0.1),
    "polyak": optax.polyak_sgd(),
    "schedule": optax.adam(optax.warmup_cosine_decay_schedule(0, 0.1, 10, 50)),
    "multi_transform": optax.multi_transform(
        {"fast": optax.rmsprop(0.01), "slow": optax.sgd(0.1), "still": optax.set_to_zero()},
        {"a": "fast", "k": "slow", "c": "still"},
    ),
    "projection": optax.chain(optax.sgd(3.0), optax.clip(0.6), optax.keep_params_nonnegative()),
    "random": optax.noisy_sgd(0.05, key=3),
    "line search": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15)),
    "contrib": optax.contrib.prodigy(),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_transformation_runs_step_for_step_as_by_hand(name):
    losses, params = by_hand(OPTIMIZERS[name], 40)
    result = jf.fit(DECAY, X, Y, p0=START, solver=OPTIMIZERS[name], max_steps=40)
    assert result.history[:-1] == approx(losses, rel=1e-8)
    assert result.params == approx({key: float(a) for key, a in params.items()}, rel=1e-8)


def test_a_long_run_goes_on_across_stages_and_is_projected_onto_its_bounds():
    def project(params):
        return params | {"k": jnp.maximum(params["k"], 0.7)}

    slow = optax.adam(2e-4)
    losses, _ = by_hand(slow, 5000, project=project)
    result = jf.fit(DECAY, X, Y, p0=START, solver=slow, max_steps=5000, bounds={"k": (0.7, None)})
    assert result.history[:-1] == approx(losses, rel=1e-9) and result.params["k"] == 0.7


def test_a_pytree_is_seen_with_its_own_structure():
    def model(x, net, offset):
        return jax.vmap(net)(x[:, None])[:, 0] + offset

    def loss(params):
        net = eqx.combine(params["net"], rest)
        return jnp.mean((model(LINE, net, params["offset"]) - ON_LINE) ** 2) / 2

    net = eqx.nn.MLP(1, 1, 2, 1, jnp.tanh, use_final_bias=False, key=jax.random.key(0))
    arrays, rest = eqx.partition(net, eqx.is_array)
    matrices = optax.adamw(
        0.05, weight_decay=1, mask=lambda p: jax.tree.map(lambda a: a.ndim > 1, p)
    )
    losses, _ = by_hand(matrices, 30, loss, {"net": arrays, "offset": 0.0})
    start = {"net": net, "offset": 0.0}
    result = jf.fit(model, LINE, ON_LINE, p0=start, solver=matrices, max_steps=30)
    assert result.history[:-1] == approx(losses, rel=1e-8)


DECAYING = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5))


@pytest.mark.parametrize("start", [[0, 0], np.linalg.lstsq(DESIGN, ON_LINE)[0]], ids=["0", "best"])
def test_weight_decay_on_a_line_settles_at_the_ridge_solution(start):
    ridge = np.linalg.solve(DESIGN.T @ DESIGN / 30 + 0.1 * np.eye(2), DESIGN.T @ ON_LINE / 30)
    with pytest.warns(jf.FitWarning, match="Settled .* away from the least-squares optimum"):
        result = jf.fit("linear", LINE, ON_LINE, p0=start, solver=DECAYING, max_steps=2**31 - 1)
    assert values(result.params) == approx(ridge, rel=1e-12)
    assert result.status == "settled" and not result.success
    batch = jf.fit_batch("linear", LINE, [ON_LINE, 2 * ON_LINE], p0=start, solver=DECAYING)
    assert batch.params["a"] == approx([ridge[0], 2 * ridge[0]])
    assert list(batch.status) == ["settled"] * 2


def test_a_slow_run_has_not_settled():
    result = jf.fit("quadratic", 1 + LINE / 1e3, ON_LINE, solver=optax.sgd(0.1))
    assert result.status == "not_converged" and "Raise max_steps" in result.message


def test_fixed_and_tied_parameters_do_not_decay():
    options = {"fixed": {"c": -1.0}, "tied": {"b": "2*a"}}
    column = LINE**2 + 2 * LINE
    ridge = np.mean(column * (ON_LINE + 1)) / (np.mean(column**2) + 0.1)
    for solver in (
        DECAYING,
        *(optax.masked(DECAYING, m) for m in ({"a": True}, {"a": True, "c": True})),
    ):
        result = jf.fit("quadratic", LINE, ON_LINE, solver=solver, **options)
        assert result.params == approx({"a": ridge, "b": 2 * ridge, "c": -1})


@pytest.mark.parametrize(
    ("solver", "name"),
    [
        (optax.lookahead(optax.sgd(0.1), 5, 0.5), "lookahead"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "differentially_private"),
        (optax.multi_transform({"all": optax.sgd(0.1)}, {"slope": "all"}), "partition"),
    ],
)
def test_what_cannot_be_driven_is_refused_by_name(solver, name):
    with pytest.raises(jf.InputError, match=f"can't drive .*{name}"):
        jf.fit("linear", LINE, ON_LINE, solver=solver)


@pytest.mark.parametrize("solver", ["rmsprop", "lion", "adagrad", "adamw", optax.adabelief])
def test_named_optimizers_need_no_tuning_in_any_units(solver):
    expected = jf.fit(DECAY, 1e5 * X, 1e-9 * Y)
    result = jf.fit(DECAY, 1e5 * X, 1e-9 * Y, solver=solver)
    assert result.success and result.params == approx(expected.params, rel=1e-5, abs=0)


def test_adam_by_name_is_no_worse_than_plain_adam_on_a_network():
    def network(x, w, b, v, c):
        return jnp.tanh(x[:, None] * w + b) @ v + c

    x = np.linspace(-3, 3, 60)
    for seed in range(3):
        random = np.random.default_rng(seed)
        y = np.sin(2 * x) + random.normal(0, 0.05, 60)
        start = dict(zip("wbv", random.normal(0, 0.5, (3, 6)), strict=True), c=0.0)
        named, plain = (
            jf.fit(network, x, y, p0=start, solver=solver, max_steps=3000)
            for solver in ("adam", optax.adam(0.01))
        )
        assert named.rss <= plain.rss * (1 + 1e-6) and named.rmse < 0.06


COUNTS = np.random.default_rng(0).binomial(50, decay(X, 0.6, 0.5, 0.2))


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        (DECAY, Y, {"priors": {"k": (0.6, 0.01)}}),
        (DECAY, Y, {"noise": "lognormal"}),
        (DECAY, Y, {"noise": "relative"}),
        (DECAY, Y, {"noise": "power"}),
        (DECAY, Y, {"sigma": 0.05, "x_sigma": 0.1}),
        (DECAY, COUNTS, {"loss": "binomial", "trials": 50}),
        ("a*exp(-k*x) + c*1j", Y - 1 + 1j * Y[::-1], {}),
    ],
    ids=["priors", "lognormal", "relative", "power", "x_sigma", "binomial", "complex"],
)
def test_every_kind_of_problem_reaches_the_optimum_of_lm(model, y, options):
    expected, result = (jf.fit(model, X, y, solver=name, **options) for name in ("lm", "adam"))
    assert result.success and result.params == approx(expected.params, rel=1e-5)
    assert result.stderr == approx(expected.stderr, rel=1e-4)


def test_a_minibatch_history_is_of_all_the_rows():
    solver = jf.Optax(optax.sgd(0.2), batch_size=2)
    result = jf.fit("linear", LINE, ON_LINE, solver=solver, max_steps=500)
    least = np.linalg.lstsq(DESIGN, ON_LINE)[1][0] / 60
    assert least <= result.history.min() < 1.1 * least
    assert result.history[[0, -1]] == approx([np.mean(ON_LINE**2) / 2, result.rss / 60])


def steps_by_hand(start, rate, target=1e-6):
    """Of gradient descent on a line, with each column scaled to a root mean square of 1."""
    scale, least = np.sqrt(np.mean(DESIGN**2, 0)), np.linalg.lstsq(DESIGN, ON_LINE)[1][0]
    features, weights = DESIGN / scale, start * scale
    for step in range(301):
        residuals = features @ weights - ON_LINE
        if residuals @ residuals <= least * (1 + target):
            return step
        weights = weights - rate * features.T @ residuals / 30
    return np.nan


@pytest.fixture(scope="module")
def race():
    solvers = ["sgd", optax.adam, optax.adamw(0.01, weight_decay=0.5), "lm", "lstsq"]
    rates = [0.01, 0.5, 0.9, 1.5]
    return jf.compare_solvers(
        "linear", LINE, ON_LINE, solvers=solvers, learning_rates=rates, starts=7, max_steps=300
    )


def test_a_race_counts_exact_steps_and_reports_the_best_rate(race):
    runs, starts = race.runs.query("solver == 'sgd'"), race.starts.to_numpy()
    expected = [steps_by_hand(starts[run.start], run.learning_rate) for run in runs.itertuples()]
    assert list(runs["steps_to_target"]) == approx(expected, nan_ok=True) and len(runs) == 28
    assert set(runs["status"]) == {"max_steps", "solved", "diverged"}
    row = race.table.loc["sgd"]
    assert (row["precondition"], row["learning_rate"], row["solved"]) == ("diagonal", 0.9, 1)
    assert row["steps_to_target"] == np.median(expected[14:21]) and row["seconds_to_target"] > 0
    assert race.table.loc["lstsq", "steps_to_target"] == 1 and race["sgd"].success
    assert list(race) == ["sgd", "adam", "adamw(0.01, weight_decay=0.5)", "lm", "lstsq"]
    assert [race[label].history[0] for label in race] == approx([race["lm"].history[0]] * 5)


def test_the_plots_draw_the_tables_medians(race):
    steps = race.table["steps_to_target"]["sgd"]
    x, gaps = race.plot().lines[0].get_data()
    assert x[np.argmax(gaps <= 1e-6)] == steps + 1
    assert race.plot(kind="rates").lines[0].get_ydata()[2] == steps
    plt.close("all")


@pytest.mark.parametrize("max_steps", [100, 101])
def test_passing_through_the_target_is_not_solving(max_steps):
    """Steps of one size land on the mean of y at every other step."""
    hopper = optax.chain(optax.scale_by_sign(), optax.scale(-0.25))
    y = 1 + 1e-5 + np.tile([-0.1, 0.1], 10)
    race = jf.compare_solvers(
        "constant", np.arange(20), y, p0=[0], solvers=[hopper], max_steps=max_steps
    )
    assert race.table["solved"].iloc[0] == 0


def test_a_budget_ranks_by_the_final_cost():
    start = {"solvers": ["sgd", "lm"], "starts": [[0, 0]], "precondition": False}
    race = jf.compare_solvers(
        "linear", LINE, ON_LINE, learning_rates=[0.01, 0.1, 50], budget=7, **start
    )
    design, theta = np.c_[LINE, np.ones(len(LINE))], np.zeros(2)
    for _ in range(7):
        theta -= 0.1 * design.T @ (design @ theta - ON_LINE) / len(LINE)
    ratio = np.sum((design @ theta - ON_LINE) ** 2) / np.linalg.lstsq(design, ON_LINE)[1][0]
    assert list(race) == ["lm", "sgd"] and list(race.table["cost_ratio"]) == approx([1, ratio])
    assert "after 7 steps" in str(race) and race.plot(kind="rates").lines and race.plot().lines
    plt.close("all")
    blown = jf.compare_solvers("linear", LINE, ON_LINE, learning_rates=[50], **start)
    assert list(blown.table["diverged"]) == [1, 0] and "diverged from 100%" in str(blown)


@pytest.mark.parametrize("p0", [None, [3, 0.5, 1]])
def test_no_drawn_start_is_near_the_optimum_or_out_of_bounds(p0):
    race = jf.compare_solvers(DECAY, X, Y, solvers=["lm"], starts=50, p0=p0, bounds={"c": (0.5, 9)})
    starts, best = race.starts.to_numpy(), values(race.reference)
    assert (abs(starts / best - 1) > 0.1).all() and (starts[:, 2] >= 0.5).all()
    assert min(np.sum((decay(X, *start) - Y) ** 2) for start in starts) > 50 * race["lm"].rss


def test_given_starts_and_bad_arguments():
    def raced(**options):
        return jf.compare_solvers(DECAY, X, Y, **{"solvers": ["lm"]} | options)

    assert raced(p0=START).start == START == raced(starts=[START, START]).start
    assert raced(starts=[[2, 1], [1, 1]], fixed={"c": 0.5}).start == START
    for bad in ({"starts": 0}, {"starts": [[1, 2]]}, {"target": 0}, {"precondition": "full"}):
        with pytest.raises(jf.InputError, match=next(iter(bad))):
            raced(**bad)


def test_labels_say_what_ran():
    labels = {
        "adam(0.01)": optax.adam(0.01),
        "adam(0.01, b1=0.8)": optax.adam(0.01, b1=0.8),
        "momentum(0.1, decay=0.5)": optax.sgd(0.1, momentum=0.5),
        "clip + adam(schedule, max_delta=2)": optax.chain(optax.clip(2.0), optax.adam(abs)),
        "lion": lambda rate: optax.lion(rate),
        "sgd, unscaled, batch 8": jf.Optax("sgd", False, 8),
    }
    assert list(map(label_of, labels.values())) == list(labels)


def test_a_rate_may_be_needed_as_a_number():
    def warmed_up(rate):
        return optax.sgd(rate if rate < 1 else 0.5)

    race = jf.compare_solvers("linear", LINE, ON_LINE, solvers=[warmed_up], learning_rates=[0.5, 2])
    first, second = race.runs["steps_to_target"].to_numpy().reshape(2, -1)
    assert list(first) == list(second)


def test_the_default_rates_suit_any_units():
    race = jf.compare_solvers(
        "linear", 1e4 * LINE, 1e7 * ON_LINE, solvers=["sgd", "adam"], starts=4
    )
    assert list(race.table["solved"]) == [1, 1]


def test_plots_and_the_performance_profile(race):
    kinds = ("steps", "time", "rates", "paths")
    assert [len(race.plot(kind=kind).lines) for kind in kinds] == [5, 5, 2, 7]
    other = jf.compare_solvers(DECAY, X, Y, solvers=["lm", "lstsq"], starts=3)
    profile = jf.performance_profile({"line": race, "decay": other})
    assert list(profile.table.loc["sgd"]) == [race.table["steps_to_target"]["sgd"], np.inf]
    assert list(profile.table.loc["lstsq"]) == [1, np.inf] and profile.table["decay"]["lm"] == 1
    assert [line.get_ydata()[-1] for line in profile.plot().lines] == [0.5, 0.5, 0, 1, 0.5]
    plt.close("all")


def test_a_race_pickles():
    solvers = ["sgd", optax.sgd(0.5), "lm"]
    race = jf.compare_solvers(lambda x, a, b: a * x + b, LINE, ON_LINE, solvers=solvers, starts=2)
    again = pickle.loads(pickle.dumps(race))
    assert str(again) == str(race) and again.runs.equals(race.runs)
    assert again["sgd"].params == race["sgd"].params
    plt.close(again.plot(kind="paths").figure)
