"""The commands. They exit with 0 for a good fit, 1 for a doubtful one and 2 for bad input.

Each imports what it needs when it runs, so that --help and a misspelling don't wait for JAX.
"""
# ruff: noqa: B008 (Typer takes an option's description from its default)

import gc
import io
import os
import re
import sys
import warnings
from json import dumps

import typer

import jaxfit as jf
from jaxfit.cli.options import JSON, Invocation, Query, Texts, add_common_options, option
from jaxfit.errors import printable

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_MODEL = "A built-in (see: jaxfit models) or a formula such as 'a*exp(-k*x) + c'."
_SOLVERS = "auto, lstsq, lm, or an optimizer of Optax such as sgd, adam or lbfgs."
MODEL = option("Model", _MODEL, "--model", "-m", default=...)
BY = option("Model", "Fit each group in this column. Repeat for more.", of="COL")
RANDOM = option(
    "Model", "Vary these between the groups: ka,cl, or '(ka,cl)' to correlate them.", of="NAMES"
)
SHARED = option("Model", "A parameter that all groups have in common.", of="NAME")


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Print the version."),
) -> None:
    """Fit curves to the columns of a table, with no starting values.

    \b
    Examples:
      jaxfit fit run.csv --model power_law --plot fit.png
      jaxfit compare run.csv -x rate -y loss --report ranking.html
    """
    if version or not context.invoked_subcommand:
        print(f"jaxfit {jf.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
@add_common_options
def fit(
    asked: Invocation,
    model: str = MODEL,
    solver: str = option("Model", _SOLVERS, default="auto"),
    by: Texts = BY,
    shared: Texts = SHARED,
    random: Texts = RANDOM,
) -> int:
    """Fit one model, to all rows, to each group, or to a population of groups.

    \b
    Examples:
      jaxfit fit run.csv --model 'a*x^b' --bounds b=0: --save fit.json
      jaxfit fit runs.xlsx -x rate -y loss --model power_law --by run --shared b
      jaxfit fit pk.csv -m 'a*exp(-k*x)' --by subject --random a,k --log a,k
      jaxfit fit all.csv -x v=speed -x L=depth -y loss --model 'k*L*v^n'
    """
    from jaxfit.cli import inputs, outputs

    arguments = inputs.read_arguments(asked, by, shared, random)
    if random:
        return outputs.deliver(asked, jf.fit_mixed(model, solver=solver, **arguments))
    if by:
        groups = jf.fit_groups(
            model, shared=inputs.split_commas(shared), solver=solver, **arguments
        )
        return outputs.deliver(asked, groups)
    return outputs.deliver(asked, jf.fit(model, solver=solver, **arguments))


@app.command()
@add_common_options
def compare(
    asked: Invocation,
    model: Texts = option("Model", f"{_MODEL} Repeat for more.", "--model", "-m"),
    by: Texts = BY,
    shared: Texts = SHARED,
    random: Texts = RANDOM,
    try_shared: Texts = option(
        "Model", "Rank with and without sharing these: b, or a,b. Repeat for more.", of="NAMES"
    ),
) -> int:
    """Rank several models or, with none given, the built-ins that suit the data.

    \b
    Examples:
      jaxfit compare run.csv -x rate -y loss -m quadratic -m power_law
      jaxfit compare runs.csv -m forchheimer -m power_law --by run --try-shared b
    """
    from jaxfit.cli import inputs, outputs

    arguments = inputs.read_arguments(asked, by, shared or try_shared, random, several_noises=True)
    for text in model or ():
        jf.models.as_model(text)  # A misspelt model is bad input, not a failed fit.
    always = inputs.split_commas(shared)
    tried = [inputs.split_commas([*always, names]) for names in try_shared or ()]
    arguments["shared"] = [always, *tried] if tried else always
    return outputs.deliver(asked, jf.compare_models(model or None, **arguments))


@app.command()
@add_common_options
def discover(
    asked: Invocation,
    by: Texts = BY,
    include: Texts = option("Model", "A model of your own to rank with the rest.", of="MODEL"),
    effort: float = option("Model", "1 by default. More searches further.", default=1.0),
) -> int:
    """Find equations for the data, and rank them by description length.

    \b
    Examples:
      jaxfit discover run.csv -x rate -y loss --plot forms.png
      jaxfit discover runs.csv -x rate -y loss --by run --include forchheimer
    """
    from jaxfit.cli import inputs, outputs

    arguments = inputs.read_arguments(asked, by)
    return outputs.deliver(asked, jf.discover(include=include, effort=effort, **arguments))


@app.command()
@add_common_options
def solvers(
    asked: Invocation,
    model: str = MODEL,
    solver: Texts = option("Model", f"{_SOLVERS} Repeat for more."),
    starts: int | None = option("Model", "How many starts: 20 by default."),
    budget: int | None = option("Model", "Give each run this many steps, and rank by the cost."),
) -> int:
    """Race solvers from the same starts, each at its best learning rate.

    \b
    Example:
      jaxfit solvers run.csv --model quadratic --solver sgd --solver lstsq
    """
    from jaxfit.cli import inputs, outputs

    arguments = inputs.read_arguments(asked)
    arguments.update(solvers=inputs.split_commas(solver) or None, starts=starts, budget=budget)
    return outputs.deliver(asked, jf.compare_solvers(model, **arguments))


@app.command(context_settings={"ignore_unknown_options": True})
@add_common_options
def predict(asked: Query) -> int:
    """Evaluate a saved fit with its band, or read unknowns off it.

    \b
    Examples:
      jaxfit predict fit.json 10 20 50 --band prediction
      jaxfit predict standards.json --invert --data plate.csv -y od --out doses.csv
    """
    from jaxfit.cli.prediction import deliver_predictions

    return deliver_predictions(asked)


@app.command()
def models(json: bool = JSON) -> None:
    """List the built-in models. Join their names with + to add them."""
    listed = {
        name: {"equation": model.equation, "doc": model.doc}
        for name, model in jf.models.BUILT_IN.items()
    }
    listed["polynomial(n)"] = {
        "equation": "c0 + c1*x + ... + cn*x**n",
        "doc": "A polynomial of degree n.",
    }
    lines = (f"{name:23} {of['equation']}\n{'':23} {of['doc']}" for name, of in listed.items())
    print(dumps(listed, indent=2) if json else "\n".join(lines))


def run(arguments: list[str]) -> int:
    """The exit status. An error is one line, and never a traceback."""
    try:
        return app(arguments, prog_name="jaxfit", standalone_mode=False, obj=arguments) or 0
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except Exception as error:
        expected = isinstance(error, jf.InputError | jf.ModelError)
        text = str(error) if expected else f"{type(error).__name__}: {error}"
        if describe_usage := getattr(error, "format_message", None):
            text = f"{describe_usage()} See --help."
        text = re.sub(r"\n\s*", "; ", re.sub(r":\n\s*", ": ", text))
        print(f"jaxfit: {printable(text)}", file=sys.stderr)
        return 2


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA logs harmless notes.
    gc.set_threshold(1_000_000)  # More objects than the imports make: scanning those is slow.
    warnings.simplefilter("ignore")  # The verdict is in the output.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
